"""Executes one run. `sequencer.py` shows the order, from locking the rig to closing the record."""
