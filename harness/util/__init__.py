"""Plumbing that knows nothing of rigs: errors, text, files and locks."""
