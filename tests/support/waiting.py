"""Waits in real time for another thread or process."""

import time

TIMEOUT_S = 60


def wait_for(condition, what, timeout_s=TIMEOUT_S):
    """Poll `condition` until its result is true, and return that result. Fails after `timeout_s`."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"timed out waiting until {what}"
        time.sleep(0.005)
    return result
