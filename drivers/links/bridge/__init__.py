"""Bridges: processes that relay a port which the tick cannot use directly."""
