"""Axes that an external controller commands: observed, served and gateway."""
