"""Collects `*.scenario.yaml`, and offers the `bench` fixture. Loading it imports nothing heavy."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from twinrig.analysis.summary import properties_of
from twinrig.record.verdict import Verdict
from twinrig.runner.live.lost_failures import collecting_thread_errors, is_harmless_result, reporting_result
from twinrig.runner.live.pytest_outcome import CURRENT_TEST, NO_RUN_PROPERTY, TestOutcome
from twinrig.runner.options import HELP, Options, parse_labels, prepare_cases
from twinrig.util.errors import Blocked, FileError
from twinrig.util.python_tests import python_test_digest
from twinrig.util.reason_codes import ReasonCode
from twinrig.util.signals import describe_interruption, terminate_on_signals

if TYPE_CHECKING:
    from twinrig.analysis.run import Run
    from twinrig.api import Bench
    from twinrig.graph.build import RunGraph
    from twinrig.record.result import RunResult

_OPTIONS = pytest.StashKey[Options]()
_BENCH = pytest.StashKey["Bench"]()
_FIXTURE_RUNS = pytest.StashKey[dict[str, dict[Path, Verdict]]]()
_OUTCOME = pytest.StashKey[TestOutcome]()
_FAILED_VERDICT = pytest.StashKey[Verdict]()
_CASE_RESULTS = pytest.StashKey[list["RunResult"]]()
_COLLECTED = pytest.StashKey[list[dict[str, Any]]]()


_FLAG, _REPEATED = {"action": "store_true"}, {"action": "append", "default": [], "metavar": "KEY=VALUE"}
_OPTION_SETTINGS: dict[str, dict[str, Any]] = {
    "rig": {"metavar": "RIG"},
    "runs": {"default": "runs", "metavar": "DIR"},
    "as": {"metavar": "FORM"},
    "arm": _FLAG,
    "seed": {"type": int, "metavar": "N"},
    "set": _REPEATED,
    "label": _REPEATED,
    "require": {"metavar": "SOURCE"},
    "wait": _FLAG,
    "control": _FLAG,
}
_PATH_OPTIONS = ("rig", "runs")  # known early, or pytest would look for a conftest.py beside their values


def _add_option(parser: pytest.Parser, name: str, spelling: str, help_text: str) -> None:
    group = parser.getgroup("twinrig", "hardware-in-the-loop scenarios")
    with contextlib.suppress(ValueError, argparse.ArgumentError):
        group.addoption(spelling, dest=f"twinrig_{name}", help=help_text, **_OPTION_SETTINGS[name])


def pytest_addoption(parser: pytest.Parser) -> None:
    for name in _OPTION_SETTINGS:
        _add_option(parser, name, f"--twinrig-{name}", f"--{name}, for a project that has its own of that name.")
    for name in _PATH_OPTIONS:
        _add_option(parser, name, f"--{name}", HELP[name])


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser) -> Generator[None, Any, Any]:
    """Add the short options after the project's own, so that it keeps a name as common as --seed."""
    result = yield
    for name in _OPTION_SETTINGS:
        _add_option(parser, name, f"--{name}", HELP[name])
    return result


def pytest_configure(config: pytest.Config) -> None:
    given, here = config.option, config.invocation_params.dir
    rig = here / given.twinrig_rig if given.twinrig_rig and (here / given.twinrig_rig).is_file() else given.twinrig_rig
    try:
        config.stash[_OPTIONS] = Options(
            rig,
            given.twinrig_as,
            given.twinrig_arm,
            given.twinrig_seed,
            given.twinrig_set,
            parse_labels(given.twinrig_label),
            here / given.twinrig_runs,
            given.twinrig_require,
            # Workers of pytest-xdist take turns at a rig.
            given.twinrig_wait or hasattr(config, "workerinput"),
            given.twinrig_control,
        )
    except FileError as error:
        raise pytest.UsageError(str(error)) from error


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> ScenarioFile | None:
    return (
        ScenarioFile.from_parent(parent, path=file_path)
        if file_path.name.lower().endswith((".scenario.yaml", ".scenario.yml"))
        else None
    )


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator[ScenarioItem]:
        from twinrig.runner.compilation import compile_run

        try:
            graphs = prepare_cases(self.path, self.config.stash[_OPTIONS])
            for graph in () if self.config.option.collectonly else graphs:
                compile_run(graph, _progress(self.config))  # now, so that a test's time-out is not spent on it
        except FileError as error:
            raise self.CollectError(str(error)) from error
        for graph in graphs:
            yield ScenarioItem.from_parent(self, name=graph.scenario.title, graph=graph)


class _MatrixInvalid(AssertionError):
    """The cases of a matrix passed, but do not test a fault. That is not a failure of the last case's run."""


class ScenarioItem(pytest.Item):
    def __init__(self, *, graph: RunGraph, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.graph = graph

    def runtest(self) -> None:
        from twinrig.analysis.validity.matrix import ineffective_matrices
        from twinrig.api import ExpectedVerdict

        result = _make_bench(self).start_graph(self.graph, ExpectedVerdict()).wait().evaluation
        assert self.parent
        cases = self.parent.stash.setdefault(_CASE_RESULTS, [])
        cases.append(result)
        for message in ineffective_matrices(cases).values():
            self.stash[_FAILED_VERDICT] = Verdict.INVALID
            raise _MatrixInvalid(message)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, AssertionError | Blocked | pytest.fail.Exception):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


@pytest.fixture
def bench(request: pytest.FixtureRequest) -> Iterator[Bench]:
    """Runs scenarios on the rig that --rig names: `bench.run(path)`, or `bench.start(path)` and then `.wait()`."""
    made = _make_bench(request.node)
    with terminate_on_signals():
        try:
            yield made
        finally:  # runs that another fixture began in its teardown
            _close_runs(request.node, None)


def _make_bench(item: pytest.Item) -> Bench:
    from twinrig.api import Bench

    options = item.config.stash[_OPTIONS]
    if isinstance(item, pytest.Function):
        options = dataclasses.replace(options, test=_name_of(item), test_sha256=_digest_of(item))
    item.stash[_BENCH] = Bench(options, item.path.parent, _progress(item.config))
    return item.stash[_BENCH]


def _name_of(item: pytest.Function) -> str:
    return f"{item.path.name}::{item.nodeid.partition('::')[2]}"


def _digest_of(item: pytest.Function) -> str:
    return _cached_digest(item.session, item.path, item.originalname)


@functools.cache  # for each session, since that runs the code as it was when collected
def _cached_digest(session: pytest.Session, path: Path, name: str) -> str:
    return python_test_digest(path, name, session.config.rootpath)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    report = yield
    if isinstance(collector, pytest.File) and _may_run_scenarios(collector):
        _note_collected(collector.config, kind="file", name=collector.path.name, is_collected=report.passed)
    return report


def _may_run_scenarios(file: pytest.File) -> bool:
    if not _lists_tests(file.config):
        return False
    return isinstance(file, ScenarioFile) or bool(re.search(rb"def \w+\([^)]*\bbench\b", file.path.read_bytes()))


def pytest_itemcollected(item: pytest.Item) -> None:
    """Note each test before any is deselected, so that the release gate can tell if it never ran."""
    if not _lists_tests(item.config):
        return
    if isinstance(item, ScenarioItem) and (scenario := item.graph.scenario).definition:
        keys = {"name": scenario.name, "sha256": scenario.definition.sha256, "requirements": scenario.keys.requirements}
        _note_collected(item.config, kind="scenario", **keys)
    elif isinstance(item, pytest.Function) and "bench" in item.fixturenames:
        _note_collected(item.config, kind="function", name=_name_of(item), sha256=_digest_of(item))


def _lists_tests(config: pytest.Config) -> bool:
    return "build" in config.stash[_OPTIONS].labels and not config.option.collectonly


def _note_collected(config: pytest.Config, **test: Any) -> None:
    if test not in (tests := config.stash.setdefault(_COLLECTED, []))[-1:]:  # the cases of a matrix are one test
        tests.append(test)


def pytest_collection_finish(session: pytest.Session) -> None:
    if tests := session.config.stash.get(_COLLECTED, None):
        from twinrig.record.collection import write_collection

        options = session.config.stash[_OPTIONS]
        try:
            write_collection(options.runs, options.labels["build"], tests)
        except FileError as error:
            raise pytest.UsageError(str(error)) from error


def _progress(config: pytest.Config) -> Callable[[str, int, int], None]:
    def announce(_name: str, done: int, total: int) -> None:
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        if terminal and done == 0 and total > 1:
            terminal.write_line(f"twinrig: compiling {total} blocks, once; this can take a minute")

    return announce


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    item.stash[_OUTCOME] = TestOutcome(item.nodeid, item.config.option.twinrig_require)
    CURRENT_TEST.set(item.stash[_OUTCOME])
    try:
        with collecting_thread_errors(item.stash[_OUTCOME].thread_errors):
            return (yield)
    except BaseException as error:
        _close_runs(item, error)
        raise
    finally:
        for name in getattr(item, "fixturenames", ()):
            item.stash[_OUTCOME].verdicts |= item.config.stash.get(_FIXTURE_RUNS, {}).get(name, {})


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Generator[None, Any, Any]:
    """Note the runs that a fixture makes, since they belong to every test that shares it."""
    __tracebackhide__ = True
    test = CURRENT_TEST.get()
    earlier = set(test.verdicts) if test else set()
    try:
        return (yield)
    finally:
        made = {folder: verdict for folder, verdict in test.verdicts.items() if folder not in earlier} if test else {}
        request.config.stash.setdefault(_FIXTURE_RUNS, {})[fixturedef.argname] = made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    with terminate_on_signals() if isinstance(item, ScenarioItem) else contextlib.nullcontext():
        try:
            with _checking_result(item), collecting_thread_errors(item.stash[_OUTCOME].thread_errors):
                result = yield
            _raise_thread_error(item)
        except BaseException as error:
            _close_runs(item, error)
            raise
        _close_runs(item, None)
    if (
        _BENCH in item.stash
        and item.config.stash[_OPTIONS].require
        and "twinrig.path" not in dict(item.user_properties)
    ):
        item.stash[_FAILED_VERDICT] = Verdict.INVALID
        item.user_properties.append((NO_RUN_PROPERTY, True))
        pytest.fail("the test started no run with `bench`, and --require asks for hardware", pytrace=False)
    for folder, reason in item.stash[_OUTCOME].unread.items():
        verdict = item.stash[_FAILED_VERDICT] = item.stash[_OUTCOME].verdicts[folder]
        problem = "the test never read its verdict, or only printed it"
        pytest.fail(f"its run {folder.name} was {verdict}, and {problem}: {reason}", pytrace=False)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    if _OUTCOME not in item.stash:
        return (yield)
    with collecting_thread_errors(item.stash[_OUTCOME].thread_errors):
        result = yield
    _raise_thread_error(item)
    return result


def _has_runs(item: pytest.Item) -> bool:
    return _BENCH in item.stash or bool(item.stash[_OUTCOME].verdicts)


def _raise_thread_error(item: pytest.Item) -> None:
    """Raise the first exception that ended a thread, as if the test itself had raised it."""
    __tracebackhide__ = True
    errors = item.stash[_OUTCOME].thread_errors
    if errors and _has_runs(item):
        first = errors[0]
        errors.clear()
        first.add_note("This was raised in another thread.")
        raise first


@contextlib.contextmanager
def _checking_result(item: pytest.Item) -> Iterator[None]:
    """Fail a test that returns its outcome instead of asserting it."""

    def check(value: object) -> None:
        if _has_runs(item) and not is_harmless_result(value):
            pytest.fail(f"the test returned {value!r}. Use `assert` instead of `return`", pytrace=False)

    if not isinstance(item, pytest.Function) or not inspect.isroutine(test := item.obj):
        yield
        return
    item.obj = reporting_result(test, check)
    try:
        yield
    finally:
        item.obj = test


def _problem_of(error: BaseException) -> tuple[Verdict, str]:
    """Return the verdict that a test's exception gives its runs, and a message."""
    message = str(error).strip()
    if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
        return Verdict.INVALID, f"it was skipped ({message})"
    is_timeout = isinstance(error, pytest.fail.Exception) and re.match(r"Timeout \(?>\d", message)
    if isinstance(error, AssertionError | pytest.fail.Exception) and not is_timeout:
        return Verdict.FAIL, message or "an assertion failed"
    return Verdict.ABORTED, describe_interruption(error)


def _close_runs(item: pytest.Item, error: BaseException | None) -> None:
    """End the test's runs. Raises if one had an unexpected verdict and the test has not failed already."""
    __tracebackhide__ = True
    if _BENCH not in item.stash:
        return
    from twinrig.api import RunNotPassed
    from twinrig.record.events import RunAborted

    outcome = item.stash[_OUTCOME]
    verdict, message = (
        _problem_of(error) if error and not isinstance(error, RunNotPassed | _MatrixInvalid) else (None, "")
    )
    if verdict == Verdict.FAIL:
        closed = item.stash[_BENCH].close("the test failed while the run was going", ReasonCode.TEST_FAILED_DURING_RUN)
    elif verdict == Verdict.ABORTED:
        closed = item.stash[_BENCH].close(message, ReasonCode.INTERRUPTED)
    else:
        closed = item.stash[_BENCH].close("the test ended without waiting for the run", ReasonCode.RUN_ABANDONED)
    if verdict in (Verdict.FAIL, Verdict.ABORTED):
        outcome.add_problem(verdict, message)
    closed = [(outcome.add_run(finished), expected) for finished, expected in closed]
    for finished, _ in closed:
        item.user_properties += properties_of(finished.evaluation)
    if any(ReasonCode.OPERATOR_STOP in finished.reason_codes for finished, _ in closed):
        item.session.shouldfail = "the rig was stopped by `twinrig stop`"
    if isinstance(error, Blocked | FileError):
        item.stash[_FAILED_VERDICT] = Verdict.BLOCKED
    if unexpected := [(finished, expected) for finished, expected in closed if not expected.is_met_by(finished)]:
        worst, expected = max(unexpected, key=lambda pair: pair[0].verdict.exit_code)
        aborts = [event.code for event in worst.record.events_of(RunAborted)]
        only_failed = aborts == [ReasonCode.TEST_FAILED_DURING_RUN] and worst.evaluation.stop.confirmed
        item.stash[_FAILED_VERDICT] = Verdict.FAIL if only_failed or worst.verdict == Verdict.PASS else worst.verdict
        if error is None or verdict == Verdict.INVALID:
            raise RunNotPassed(worst, expected)
    if verdict == Verdict.INVALID:  # here and not from the report, since a test goes on after a skipped subtest
        outcome.add_problem(verdict, message)


def _unexpected_run(error: BaseException | None) -> Run | None:
    """Return the run of a RunNotPassed. Importing that class would slow down projects that make no runs."""
    module = sys.modules.get("twinrig.runner.live.expected_verdict")
    return error.run if module and isinstance(error, module.RunNotPassed) else None


def _write_report_to_runs(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
    """Write a failure in set-up, the call, a subtest or teardown into the test's runs."""
    outcome, error = item.stash[_OUTCOME], call.excinfo.value if call.excinfo else None
    if (report.passed and not outcome.verdicts) or isinstance(error, _MatrixInvalid):
        return
    if unexpected := _unexpected_run(error):
        # That run already says what went wrong. The test's other runs are part of a test that did not pass.
        if unexpected.verdict == Verdict.PASS:
            outcome.add_problem(Verdict.FAIL, str(error).splitlines()[-1].strip())
        else:
            outcome.add_problem(Verdict.INVALID, f"its run {unexpected.path.name} was {unexpected.verdict}")
    elif error and not isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
        outcome.add_problem(*_problem_of(error))
    elif report.failed:  # by another plug-in, such as one for soft assertions
        outcome.add_problem(Verdict.FAIL, report.longreprtext.strip() or "pytest reported a failure")
    outcome.write_to_runs()
    verdicts = {str(folder): verdict.value for folder, verdict in outcome.verdicts.items()}
    for properties in (item.user_properties, report.user_properties):
        for index, (key, path) in enumerate(properties):
            if key == "twinrig.path" and path in verdicts:
                properties[index - 1] = ("twinrig.verdict", verdicts[str(path)])


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if _OUTCOME in item.stash:
        _write_report_to_runs(item, call, report)
    if call.when == "teardown":
        CURRENT_TEST.set(None)
    verdict = item.stash.get(_FAILED_VERDICT, None)
    if verdict is not None and (call.when == "call" or not report.passed):
        if report.passed:
            report.longrepr = (
                f"An earlier attempt at this test was {verdict}, and a retry cannot turn that into a pass."
            )
        # A test that ran and failed may be marked xfail. One that did not happen may not.
        if report.passed or verdict != Verdict.FAIL:
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        if verdict != Verdict.FAIL and call.when == "call":
            report.when = "setup"  # pytest and its JUnit file count a failure outside the call as an error
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    reports = [report for group in terminalreporter.stats.values() for report in group]
    properties = [pair for r in reports if getattr(r, "when", "") == "teardown" for pair in r.user_properties]
    if sources := [value for key, value in properties if key == "twinrig.source"]:
        options = config.stash[_OPTIONS]
        counts = ", ".join(f"{sources.count(source)} {source}" for source in dict.fromkeys(sources))
        rig = f"on {options.rig}" if options.rig else "on the shipped rig `sim`, since no --rig was given"
        terminalreporter.write_line(f"twinrig runs: {counts}; {rig}; kept in {options.runs}")
