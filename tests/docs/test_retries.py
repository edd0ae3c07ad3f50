"""The rule in CONTRIBUTING.md for retrying real-time tests."""

import pytest

from support import retries

TEST = """
import contextlib, json, pytest
from support.retries import must_stop

attempts = []

{mark}
def test_it(tmp_path):
    attempts.append(None)
    (tmp_path / "run.json").write_text(json.dumps(dict(verdict={verdict!r}, reason_codes=[{code!r}])))
    with {block}():
        assert len(attempts) > {failures}, "what went wrong"
"""
REALTIME, PLAIN, LATE = "@pytest.mark.realtime", "contextlib.nullcontext", "timing_budget_exceeded"


@pytest.mark.parametrize(
    ("mark", "verdict", "code", "failures", "block", "outcomes"),
    [
        (REALTIME, "invalid", LATE, 2, PLAIN, {"rerun": 2, "passed": 1}),
        (REALTIME, "invalid", LATE, 3, PLAIN, {"rerun": 2, "failed": 1}),
        (REALTIME, "invalid", "fault_no_effect", 1, PLAIN, {"failed": 1}),
        (REALTIME, "aborted", "axis_tripped", 1, PLAIN, {"failed": 1}),
        (REALTIME, "invalid", LATE, 1, "must_stop", {"failed": 1}),
        ("", "invalid", LATE, 1, PLAIN, {"failed": 1}),
    ],
    ids=["late", "always-fails", "other-reason", "aborted", "left-running", "virtual-time"],
)
def test_only_a_late_run_is_retried(pytester, monkeypatch, mark, verdict, code, failures, block, outcomes):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(retries, "RETRY_DELAY_S", 0)
    pytester.makeini("[pytest]\nmarkers = realtime")
    pytester.makepyfile(TEST.format(mark=mark, verdict=verdict, code=code, failures=failures, block=block))
    done = pytester.runpytest("-p", "rerunfailures", plugins=[retries])
    assert done.parseoutcomes() == outcomes
    assert "what went wrong" in done.stdout.str()
