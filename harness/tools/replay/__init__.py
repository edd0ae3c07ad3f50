"""Repeating a recorded run: replay, shrink and the negative control."""
