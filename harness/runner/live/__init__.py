"""Runs that a Python test steers."""
