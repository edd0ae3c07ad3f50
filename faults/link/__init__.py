"""Faults in the frames on a link."""
