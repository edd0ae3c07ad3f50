"""Collects or runs a campaign's pytest tests, in the child process. The project's own options and fixtures apply."""

import os
import re
from collections.abc import Sequence
from typing import Any

import pytest

from twinrig.campaign.child.launcher import BEGUN_SUFFIX, ChildRequest
from twinrig.campaign.results.journal import NOT_RUN
from twinrig.record.verdict import Verdict
from twinrig.runner.live.pytest_outcome import CURRENT_TEST, NO_RUN_PROPERTY

_WHOLE = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


class _ResultCollector:
    """A plug-in. With `only`, no other test is run."""

    def __init__(self, request: ChildRequest, only: str | None = None) -> None:
        self._options, self._only = request.options, only
        self._begun = request.answer.with_suffix(BEGUN_SUFFIX)
        self.deselected: list[str] = []
        self.broke_in_its_body = False
        self.nodes: list[str] = []
        self.run_folders: set[str] = set()
        self.skipped_files: list[str] = []
        self.reports: list[pytest.TestReport] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        """Whatever the project's options say: one test at a time, none left out for an earlier result, and on the
        rig as the campaign has it."""
        vars(config.option).update(numprocesses=None, dist="no", tx=[], xmlpath=None, lf=False, stepwise=False)
        vars(config.option).update(twinrig_as=self._options.form, twinrig_arm=self._options.arm)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self.deselected += map(_node_of, items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if test := CURRENT_TEST.get():
            self.run_folders |= {str(folder.absolute()) for folder in test.verdicts}
        if call.when == "call" and call.excinfo and not call.excinfo.errisinstance(pytest.xfail.Exception):
            self.broke_in_its_body = call.excinfo.errisinstance((AssertionError, pytest.fail.Exception))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self._only in (None, _node_of(item))]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.nodes = [_node_of(item) for item in session.items]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self.skipped_files.append(f"{report.nodeid} is skipped as a whole ({_why_skipped(report)})")

    def pytest_runtest_logstart(self) -> None:
        self._begun.touch()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)


def _node_of(item: pytest.Item) -> str:
    """With an absolute path, since pytest's own depends on what else it was given."""
    return f"{item.path.resolve()}::{item.nodeid.partition('::')[2]}"


def _call_pytest(request: ChildRequest, witness: _ResultCollector, arguments: Sequence[str]) -> int:
    options = request.options
    named = {"rig": options.rig, "seed": options.seed, "runs": options.runs}
    pairs = [*named.items(), ("require", options.require), *(("set", change) for change in options.overrides)]
    pairs += [("label", f"{key}={value}") for key, value in options.labels.items()]
    words = [f"--twinrig-{name}={value}" for name, value in pairs if value is not None]
    words += ["--twinrig-wait", "--color=no"]
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    return int(pytest.main([*words, *arguments], plugins=[witness]))


def collect(request: ChildRequest) -> dict[str, Any]:
    witness = _ResultCollector(request)
    status = _call_pytest(request, witness, ["--collect-only", "-qq", *request.targets])
    for words in witness.skipped_files:  # its tests would otherwise be missing from the night, unnoticed
        print(f"{words}. Mend that, or name the other files.")
    is_whole = status in _WHOLE and not witness.skipped_files
    return {"is_whole": is_whole, "nodes": witness.nodes, "deselected": witness.deselected}


def run_node(request: ChildRequest) -> dict[str, Any]:
    """By its file, since an id with any text in its brackets cannot always be given to pytest."""
    (node,) = request.targets
    witness = _ResultCollector(request, only=node)
    status = _call_pytest(request, witness, [node.partition("::")[0]])
    return _reply_of(witness, status) | {"run_folders": sorted(witness.run_folders)}


def _reply_of(witness: _ResultCollector, status: int) -> dict[str, Any]:
    # A plug-in that retries gives a failure an outcome of its own.
    if failed := next((report for report in witness.reports if not (report.passed or report.skipped)), None):
        crash = getattr(failed.longrepr, "reprcrash", None)
        message = (crash.message if crash else failed.longreprtext).strip() or "it failed"
        if NO_RUN_PROPERTY in dict(failed.user_properties):
            return {"outcome": NOT_RUN, "reason": message.removeprefix("Failed: ")}
        return {"outcome": _outcome_of(failed, message), "reason": message, "is_error": failed.when != "call"}
    if skipped := next((report for report in witness.reports if report.skipped), None):
        if hasattr(skipped, "wasxfail"):
            reason = f"it is marked xfail: {skipped.wasxfail}"
            return {"outcome": NOT_RUN, "reason": reason, "is_expected": witness.broke_in_its_body}
        return {"outcome": NOT_RUN, "reason": f"pytest skipped it: {_why_skipped(skipped)}"}
    if status == pytest.ExitCode.OK and any(report.when == "call" for report in witness.reports):
        return {"outcome": Verdict.PASS}
    if witness.nodes:
        return {"outcome": Verdict.ABORTED, "reason": f"pytest ended early, with the exit code {status}"}
    return {"refusal": "pytest no longer collects it"}


def _outcome_of(failed: pytest.TestReport, message: str) -> Verdict:
    """Unless its runs know better."""
    if failed.when == "teardown" or re.match(r"Failed: Timeout \(?>\d", message):
        return Verdict.ABORTED
    return Verdict.FAIL if failed.when == "call" else Verdict.BLOCKED


def _why_skipped(report: pytest.CollectReport | pytest.TestReport) -> str:
    return str(report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr).removeprefix("Skipped: ")
