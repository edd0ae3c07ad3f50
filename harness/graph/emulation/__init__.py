"""Emulated drives and twins in the graph."""
