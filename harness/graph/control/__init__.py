"""Policies, worlds and shadow candidates in the graph."""
