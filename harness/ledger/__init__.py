"""The append-only ledger of runs, analyses and authority."""
