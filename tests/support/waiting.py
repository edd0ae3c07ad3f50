"""Waits on the wall clock for what another thread or process does."""

import time

PATIENCE_S = 60


def wait_for(condition, what, timeout_s=PATIENCE_S):
    """Returns what `condition` gave, once that is true."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"timed out waiting until {what}"
        time.sleep(0.005)
    return result
