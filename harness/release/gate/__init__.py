"""Decides whether the evidence supports a release. Start with `decision.py`."""
