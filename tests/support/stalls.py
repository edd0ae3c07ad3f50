"""A pytest plugin. A real-time test that fails while a virtual machine's host takes its cores away is run again."""

import contextlib
import os
import time
from pathlib import Path

import pytest

SHORTEST_WATCHDOG_S = 0.1  # of the shipped rigs
_USUAL_SHARE = 0.005  # of the time, which even a quiet host takes in moments too short to matter
_BEFORE_S = pytest.StashKey[float]()
_WAITED_S = pytest.StashKey[float]()
PROBE_S, _WAIT_FOR_ONE_TRY_S, _WAIT_IN_ALL_S = 3.0, 120.0, 600.0


class LeftRunning(AssertionError):
    """No stall explains this, so it is never given another try."""


@contextlib.contextmanager
def must_stop():
    """Around every assertion, in real time, that a motor was stopped."""
    try:
        yield
    except AssertionError as error:
        raise LeftRunning(str(error)) from error


def stolen_s():
    """Summed over the cores, since boot. It stays at 0 on a computer that is no virtual machine."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def _stalled_s():
    return stolen_s() - _USUAL_SHARE * time.monotonic()


def _was_stalled(item):
    return lambda error: (
        not isinstance(error, LeftRunning) and _stalled_s() - item.stash[_BEFORE_S] >= SHORTEST_WATCHDOG_S
    )


def wait_for_calm(patience_s):
    """Stalls come in spells of minutes, which would use up every try. Returns the time that it took."""
    began_s = time.monotonic()
    while time.monotonic() - began_s < patience_s:
        before_s, end_s = stolen_s(), time.monotonic() + PROBE_S
        while time.monotonic() < end_s:
            time.sleep(0.0005)  # time is only stolen from a core that wants to run
        if stolen_s() - before_s < SHORTEST_WATCHDOG_S / 2:
            break
    return time.monotonic() - began_s


def pytest_collection_modifyitems(config, items):
    if not config.pluginmanager.has_plugin("rerunfailures") or config.getoption("usepdb"):
        return
    config.option.rerun_show_tracebacks = True
    for item in items:
        if item.get_closest_marker("realtime"):
            item.add_marker(pytest.mark.flaky(reruns=2, condition=_was_stalled(item)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if getattr(item, "execution_count", 1) > 1:
        waited_s = item.config.stash.get(_WAITED_S, 0.0)
        item.config.stash[_WAITED_S] = waited_s + wait_for_calm(min(_WAIT_FOR_ONE_TRY_S, _WAIT_IN_ALL_S - waited_s))
    item.stash[_BEFORE_S] = _stalled_s()
