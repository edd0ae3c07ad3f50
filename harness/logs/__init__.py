"""Readers of CSV and CAN logs that other tools recorded."""
