"""Collects `*.scenario.yaml`, and offers the `bench` fixture. Loading it imports nothing heavy."""

from __future__ import annotations

import argparse
import contextlib
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from twinrig.bench.interrupts import describe_interruption, ending_on_signals
from twinrig.bench.options import HELP, Options, parse_labels, prepare_cases
from twinrig.evidence.properties import properties_of
from twinrig.evidence.verdict import Verdict
from twinrig.files.errors import Blocked, FileError

if TYPE_CHECKING:
    from twinrig.api import Bench
    from twinrig.bench.assembly.run import Assembly

_OPTIONS = pytest.StashKey[Options]()
_BENCH = pytest.StashKey["Bench"]()
_WENT_RED = pytest.StashKey[str]()


_FLAG, _REPEATED = {"action": "store_true"}, {"action": "append", "default": [], "metavar": "KEY=VALUE"}
_SHAPES: dict[str, dict[str, Any]] = {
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
_TAKE_PATHS = ("rig", "runs")  # known early, or pytest would look for a conftest.py beside their values


def _add_option(parser: pytest.Parser, name: str, spelling: str, help_text: str) -> None:
    group = parser.getgroup("twinrig", "hardware-in-the-loop scenarios")
    with contextlib.suppress(ValueError, argparse.ArgumentError):
        group.addoption(spelling, dest=f"twinrig_{name}", help=help_text, **_SHAPES[name])


def pytest_addoption(parser: pytest.Parser) -> None:
    for name in _SHAPES:
        _add_option(parser, name, f"--twinrig-{name}", f"--{name}, for a project that has its own of that name.")
    for name in _TAKE_PATHS:
        _add_option(parser, name, f"--{name}", HELP[name])


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser) -> Generator[None, Any, Any]:
    """After the project's own options, which keep a name as common as --seed."""
    result = yield
    for name in _SHAPES:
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
        from twinrig.bench.compilation import compile_run

        try:
            assemblies = prepare_cases(self.path, self.config.stash[_OPTIONS])
            for assembly in () if self.config.option.collectonly else assemblies:
                compile_run(assembly, _progress(self.config))  # now, so that a test's time-out is not spent on it
        except FileError as error:
            raise self.CollectError(str(error)) from error
        for assembly in assemblies:
            yield ScenarioItem.from_parent(self, name=assembly.scenario.title, assembly=assembly)


class ScenarioItem(pytest.Item):
    def __init__(self, *, assembly: Assembly, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._assembly = assembly

    def runtest(self) -> None:
        from twinrig.api import Wanted

        _make_bench(self)._start(self._assembly, Wanted()).wait()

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
    with ending_on_signals():
        try:
            yield made
        finally:  # runs that another fixture began in its teardown
            _close_runs(request.node, None)


def _make_bench(item: pytest.Item) -> Bench:
    from twinrig.api import Bench

    item.stash[_BENCH] = Bench(item.config.stash[_OPTIONS], item.path.parent, _progress(item.config))
    return item.stash[_BENCH]


def _progress(config: pytest.Config) -> Any:
    def announce(_name: str, done: int, total: int) -> None:
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        if terminal and done == 0 and total > 1:
            terminal.write_line(f"twinrig: compiling {total} blocks, once; this can take a minute")

    return announce


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    try:
        return (yield)
    except BaseException as error:
        _close_runs(item, error)
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    with ending_on_signals() if isinstance(item, ScenarioItem) else contextlib.nullcontext():
        try:
            result = yield
        except BaseException as error:
            _close_runs(item, error)
            raise
        _close_runs(item, None)
    return result


def _close_runs(item: pytest.Item, error: BaseException | None) -> None:
    """Raises if a run was not as its test expected, and the test has not failed for that or any other reason."""
    __tracebackhide__ = True
    if _BENCH not in item.stash:
        return
    from twinrig.api import FAILED_MEANWHILE, RunNotPassed
    from twinrig.bench.wording import STOPPED_BY_OPERATOR

    interruption = assertion = None
    is_bailing_out = isinstance(error, pytest.skip.Exception | pytest.xfail.Exception)
    is_timeout = isinstance(error, pytest.fail.Exception) and re.match(r"Timeout \(?>\d", str(error))
    if error and not is_bailing_out and not isinstance(error, RunNotPassed):
        if isinstance(error, AssertionError | pytest.fail.Exception) and not is_timeout:
            assertion = str(error).strip() or "an assertion failed"
        else:
            interruption = describe_interruption(error)
    closed = item.stash[_BENCH]._close(item.nodeid, interruption, assertion)
    for finished, _ in closed:
        item.user_properties += properties_of(finished.result)
    if any(STOPPED_BY_OPERATOR in finished.reasons for finished, _ in closed):
        item.session.shouldfail = "the rig was stopped by `twinrig stop`"
    if isinstance(error, Blocked | FileError):
        item.stash[_WENT_RED] = Verdict.BLOCKED
    if unexpected := [(finished, wanted) for finished, wanted in closed if not wanted.is_met_by(finished)]:
        worst, wanted = max(unexpected, key=lambda pair: pair[0].verdict.exit_code)
        aborts = [event["reason"] for event in worst.record.events_of("aborted")]
        only_failed = aborts == [FAILED_MEANWHILE] and worst.result["stop"]["confirmed"]
        item.stash[_WENT_RED] = Verdict.FAIL if only_failed or worst.verdict == Verdict.PASS else worst.verdict
        if error is None or is_bailing_out:
            raise RunNotPassed(worst, wanted)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    verdict = item.stash.get(_WENT_RED, None)
    if verdict and (call.when == "call" or not report.passed):
        if report.passed:
            report.longrepr = f"An earlier try of this test was {verdict}, and no retry turns red to green."
        # A test that ran and failed may be marked xfail. One that did not happen may not.
        if report.passed or verdict != Verdict.FAIL:
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        if verdict != Verdict.FAIL and call.when == "call":
            report.when = "setup"  # pytest and its JUnit file count a failure outside the call as an error
    return report


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    reports = [report for group in terminalreporter.stats.values() for report in group]
    properties = [pair for r in reports if getattr(r, "when", "") == "teardown" for pair in r.user_properties]
    if sources := [value for key, value in properties if key == "twinrig.source"]:
        options = config.stash[_OPTIONS]
        counts = ", ".join(f"{sources.count(source)} {source}" for source in dict.fromkeys(sources))
        rig = f"on {options.rig}" if options.rig else "on the shipped rig `sim`, since no --rig was given"
        terminalreporter.write_line(f"twinrig runs: {counts}; {rig}; kept in {options.runs}")
