"""The general-purpose policies."""
