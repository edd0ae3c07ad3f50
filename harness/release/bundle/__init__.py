"""Signed archives of a release's evidence."""
