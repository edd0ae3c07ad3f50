"""Campaigns: many tests on many rigs, unattended."""
