"""Batch simulation of episodes."""
