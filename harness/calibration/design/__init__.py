"""Experiment design: choosing the excitation that is expected to narrow a posterior the most."""
