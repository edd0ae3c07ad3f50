"""Readers and writers of third-party file formats: CSV and DBC."""
