"""Damiao DM-J and DM-H motors."""
