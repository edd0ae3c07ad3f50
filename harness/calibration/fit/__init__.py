"""Estimating a twin's parameters and their uncertainty."""
