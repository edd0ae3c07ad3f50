"""The authority monitor and effects in the graph."""
