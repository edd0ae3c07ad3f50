"""The driver for a drive whose messages are described, and mapped to setpoints and feedback, as data."""
