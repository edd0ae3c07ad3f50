"""Choosing the next excitation."""
