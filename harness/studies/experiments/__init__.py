"""The two shipped experiments about the method."""
