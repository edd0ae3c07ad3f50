"""Tracking a twin's parameters over time."""
