"""Decides a run's verdict from its folder alone. Start with `verdict.py`."""
