"""Dynamixel servos with Protocol 2.0."""
