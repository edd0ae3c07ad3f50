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
    waits = []
    monkeypatch.setattr(stalls, "wait_for_calm", lambda patience_s: waits.append(patience_s) or 550)
    pytester.makeini("[pytest]\nmarkers = realtime")
    pytester.makepyfile(TEST.format(mark=mark, failures=failures, block=block))
    done = pytester.runpytest("-p", "rerunfailures", plugins=[stalls])
    assert done.parseoutcomes() == outcomes
    assert "what went wrong" in done.stdout.str()
    assert waits == [120, 50][: outcomes.get("rerun", 0)]


def test_the_next_try_waits_until_the_spell_is_over(monkeypatch):
    readings = iter([0, 1, 1, 2, 2, 2.01, "not asked for"])
    monkeypatch.setattr(stalls, "stolen_s", readings.__next__)
    monkeypatch.setattr(stalls, "PROBE_S", 0)
    stalls.wait_for_calm(60)
    assert next(readings) == "not asked for"
