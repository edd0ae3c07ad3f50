"""Calibrating a twin to recordings, validating it, and tracking its parameters."""
