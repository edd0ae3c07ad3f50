"""Simulating many episodes at once."""
