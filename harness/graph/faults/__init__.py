"""The wiring of faults, and the windows in which they act."""
