"""A pytest plugin. A real-time test is retried only if one of its runs was `invalid` because the computer was late."""

import contextlib
import json

import pytest

from twinrig.util.reason_codes import ReasonCode

RETRY_DELAY_S = 10
_TIMING_CODES = {ReasonCode.TIMING_BUDGET_EXCEEDED, ReasonCode.RECEIVE_BACKLOG}
_WAS_LATE = pytest.StashKey[bool]()


class LeftRunning(AssertionError):
    """A motor was not stopped. Late ticks do not excuse that, so the test is never retried."""


@contextlib.contextmanager
def must_stop():
    """Put this around every real-time assertion that a motor was stopped."""
    try:
        yield
    except AssertionError as error:
        raise LeftRunning(str(error)) from error


def _has_late_run(folder):
    for path in folder.rglob("run.json"):
        with contextlib.suppress(ValueError):
            result = json.loads(path.read_bytes())
            if result.get("verdict") == "invalid" and _TIMING_CODES.intersection(result.get("reason_codes", ())):
                return True
    return False


def pytest_collection_modifyitems(config, items):
    if not config.pluginmanager.has_plugin("rerunfailures") or config.getoption("usepdb"):
        return
    config.option.rerun_show_tracebacks = True
    for item in (item for item in items if item.get_closest_marker("realtime")):

        def may_retry(error, item=item):
            return item.stash.get(_WAS_LATE, False) and not isinstance(error, LeftRunning)

        item.add_marker(pytest.mark.flaky(reruns=2, reruns_delay=RETRY_DELAY_S, condition=may_retry))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    item.stash[_WAS_LATE] = False
    try:
        return (yield)
    except BaseException:
        folder = getattr(item, "funcargs", {}).get("tmp_path")
        item.stash[_WAS_LATE] = bool(folder and _has_late_run(folder))
        raise
