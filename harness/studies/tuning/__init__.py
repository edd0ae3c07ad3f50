"""Tuning a policy's parameters over an envelope."""
