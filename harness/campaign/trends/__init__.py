"""Trends in the results of repeated runs.

The unit of time is the night: one campaign run, or one UTC date for runs outside a campaign. A run is conclusive if it
passed or failed, and inconclusive if it is invalid, blocked or aborted; stored documents call that `undelivered`.
"""
