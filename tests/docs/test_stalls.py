"""What CONTRIBUTING.md says of real-time tests that are run again."""

import itertools

import pytest

from support import stalls

TEST = """
import contextlib, pytest
from support.stalls import must_stop

tries = []

{mark}
def test_it():
    tries.append(None)
    with {block}():
        assert len(tries) > {failures}, "what went wrong"
"""
REALTIME, PLAIN = "@pytest.mark.realtime", "contextlib.nullcontext"


@pytest.mark.parametrize(
    ("mark", "stall_s", "failures", "block", "outcomes"),
    [
        (REALTIME, 0.2, 2, PLAIN, {"rerun": 2, "passed": 1}),
        (REALTIME, 0.2, 3, PLAIN, {"rerun": 2, "failed": 1}),
        (REALTIME, 0.01, 1, PLAIN, {"failed": 1}),
        (REALTIME, 0.2, 1, "must_stop", {"failed": 1}),
        ("", 0.2, 1, PLAIN, {"failed": 1}),
    ],
    ids=["stalled", "always-fails", "not-stalled", "left-running", "virtual-time"],
)
def test_only_a_stall_earns_another_try(pytester, monkeypatch, mark, stall_s, failures, block, outcomes):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(stalls, "stolen_s", itertools.count(5, stall_s).__next__)
    pytester.makeini("[pytest]\nmarkers = realtime")
    pytester.makepyfile(TEST.format(mark=mark, failures=failures, block=block))
    done = pytester.runpytest("-p", "rerunfailures", plugins=[stalls])
    assert done.parseoutcomes() == outcomes
    assert "what went wrong" in done.stdout.str()
