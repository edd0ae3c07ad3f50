"""Collects or runs a campaign's pytest tests, in the child process. The project's own options and fixtures apply."""

import os
import re
from collections.abc import Sequence

import pytest

from twinrig.campaign.child.launcher import ChildReply, ChildRequest
from twinrig.campaign.results.model import NOT_RUN
from twinrig.record.verdict import Verdict
from twinrig.runner.live.pytest_outcome import CURRENT_TEST, NO_RUN_PROPERTY

_COLLECTED = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


class _ResultCollector:
    """A pytest plugin that records what was collected and reported. With `only`, no other test is run."""

    def __init__(self, request: ChildRequest, only: str | None = None) -> None:
        self._request, self._only = request, only
        self.node_ids: list[str] = []
        self.deselected: list[str] = []
        self.skipped_files: list[str] = []
        self.reports: list[pytest.TestReport] = []
        self.run_folders: set[str] = set()
        self.failed_in_body = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        """Override the project's options: no parallel runs, no selection by earlier results, and the campaign's rig."""
        options = self._request.options
        vars(config.option).update(numprocesses=None, dist="no", tx=[], xmlpath=None, lf=False, stepwise=False)
        vars(config.option).update(twinrig_as=options.form, twinrig_arm=options.arm)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self.deselected += map(_absolute_node_id, items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if test := CURRENT_TEST.get():
            self.run_folders |= {str(folder.absolute()) for folder in test.verdicts}
        if call.when == "call" and call.excinfo and not call.excinfo.errisinstance(pytest.xfail.Exception):
            self.failed_in_body = call.excinfo.errisinstance((AssertionError, pytest.fail.Exception))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self._only in (None, _absolute_node_id(item))]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.node_ids = [_absolute_node_id(item) for item in session.items]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self.skipped_files.append(f"{report.nodeid} is skipped as a whole ({_skip_reason(report)})")

    def pytest_runtest_logstart(self) -> None:
        self._request.files.start_marker.touch()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)


def _absolute_node_id(item: pytest.Item) -> str:
    """Return the node id with an absolute path. The path in pytest's own id depends on its other arguments."""
    return f"{item.path.resolve()}::{item.nodeid.partition('::')[2]}"


def _call_pytest(request: ChildRequest, collector: _ResultCollector, arguments: Sequence[str]) -> int:
    options = request.options
    values = [("rig", options.rig), ("seed", options.seed), ("runs", options.runs), ("require", options.require)]
    values += [("set", override) for override in options.overrides]
    values += [("label", f"{key}={value}") for key, value in options.labels.items()]
    flags = [f"--twinrig-{name}={value}" for name, value in values if value is not None]
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    return int(pytest.main([*flags, "--twinrig-wait", "--color=no", *arguments], plugins=[collector]))


def collect(request: ChildRequest) -> ChildReply:
    collector = _ResultCollector(request)
    status = _call_pytest(request, collector, ["--collect-only", "-qq", *request.targets])
    for message in collector.skipped_files:  # its tests would otherwise be left out unnoticed
        print(f"{message}. Fix that, or list only the other files.")
    if status not in _COLLECTED or collector.skipped_files:
        return ChildReply()
    return ChildReply(node_ids=collector.node_ids, deselected=collector.deselected)


def run_test(request: ChildRequest) -> ChildReply:
    """Run one test. pytest is given its file, since not every parametrised id can be given on the command line."""
    (node_id,) = request.targets
    collector = _ResultCollector(request, only=node_id)
    reply = _reply_of(collector, _call_pytest(request, collector, [node_id.partition("::")[0]]))
    reply.run_folders = sorted(collector.run_folders)
    return reply


def _reply_of(collector: _ResultCollector, status: int) -> ChildReply:
    # `report.failed` is not enough, since a retry plugin gives a failure an outcome of its own.
    if failed := next((report for report in collector.reports if not (report.passed or report.skipped)), None):
        crash = getattr(failed.longrepr, "reprcrash", None)
        message = (crash.message if crash else failed.longreprtext).strip() or "it failed"
        if NO_RUN_PROPERTY in dict(failed.user_properties):
            return ChildReply(outcome=NOT_RUN, reason=message.removeprefix("Failed: "))
        return ChildReply(outcome=_verdict_of(failed, message), reason=message, is_error=failed.when != "call")
    if skipped := next((report for report in collector.reports if report.skipped), None):
        if hasattr(skipped, "wasxfail"):
            reason = f"it is marked xfail: {skipped.wasxfail}"
            return ChildReply(outcome=NOT_RUN, reason=reason, is_expected=collector.failed_in_body)
        return ChildReply(outcome=NOT_RUN, reason=f"pytest skipped it: {_skip_reason(skipped)}")
    if status == pytest.ExitCode.OK and any(report.when == "call" for report in collector.reports):
        return ChildReply(outcome=Verdict.PASS)
    if collector.node_ids:
        return ChildReply(outcome=Verdict.ABORTED, reason=f"pytest ended early, with exit code {status}")
    return ChildReply(refusal="pytest no longer collects it")


def _verdict_of(failed: pytest.TestReport, message: str) -> Verdict:
    """Return the verdict by pytest's report alone. The verdicts of the test's runs may replace it."""
    if failed.when == "teardown" or re.match(r"Failed: Timeout \(?>\d", message):
        return Verdict.ABORTED
    return Verdict.FAIL if failed.when == "call" else Verdict.BLOCKED


def _skip_reason(report: pytest.CollectReport | pytest.TestReport) -> str:
    return str(report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr).removeprefix("Skipped: ")
