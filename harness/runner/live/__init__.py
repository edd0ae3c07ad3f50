"""Runs that a Python test controls."""
