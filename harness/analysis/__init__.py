"""Finished runs: their verdicts, summaries, comparisons and exports."""
