"""A pytest plugin. A real-time test that fails while a virtual machine's host takes its cores away is run again."""

import os
from pathlib import Path

import pytest

SHORTEST_WATCHDOG_S = 0.1  # of the shipped rigs
_BEFORE_S = pytest.StashKey[float]()


class LeftRunning(AssertionError):
    """No stall explains this, so it is never given another try."""


def stolen_s():
    """Summed over the cores, since boot. It stays at 0 on a computer that is no virtual machine."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def _was_stalled(item):
    return lambda error: (
        not isinstance(error, LeftRunning) and stolen_s() - item.stash[_BEFORE_S] >= SHORTEST_WATCHDOG_S
    )


def pytest_collection_modifyitems(config, items):
    if not config.pluginmanager.has_plugin("rerunfailures") or config.getoption("usepdb"):
        return
    config.option.rerun_show_tracebacks = True
    for item in items:
        if item.get_closest_marker("realtime"):
            item.add_marker(pytest.mark.flaky(reruns=2, condition=_was_stalled(item)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    item.stash[_BEFORE_S] = stolen_s()
