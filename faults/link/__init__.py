"""Faults that act on the frames of a link."""
