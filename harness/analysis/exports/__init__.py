"""Exports of a run's signals and frames."""
