"""The eight questions of the transfer profile."""
