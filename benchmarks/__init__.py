"""Benchmarks, each measured together with its baseline. `python -m benchmarks --help` lists them."""
