"""The map of the acceptance region."""
