"""Trends over campaign runs."""
