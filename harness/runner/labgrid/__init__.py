"""Leases of labgrid places."""
