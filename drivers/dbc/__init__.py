"""Drives, sensors, rest-bus simulation and faults for CAN devices that a DBC file describes."""
