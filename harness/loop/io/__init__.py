"""Frames, their queues, and the ports that the tick reads and writes."""
