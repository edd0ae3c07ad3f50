"""Faults in the graph."""
