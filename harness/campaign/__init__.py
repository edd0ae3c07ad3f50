"""Nightly campaigns: many tests on many rigs, unattended."""
