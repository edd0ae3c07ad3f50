"""Builds the graph of blocks for a scenario on a rig. Each feature's wiring stands beside its blocks."""
