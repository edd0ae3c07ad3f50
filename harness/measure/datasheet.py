"""Runs the standard tests on one axis, and collects their results in a datasheet."""

import dataclasses
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

from twinrig.analysis.run import Run
from twinrig.config.document import suggest
from twinrig.config.units import show
from twinrig.config.yaml_tree import dump_tree
from twinrig.measure.actuator import Actuator
from twinrig.measure.bench import Bench, RunNotValid, RunOne, TestsEnded
from twinrig.measure.catalogue import TEST_OF, TESTS, si_unit_of
from twinrig.measure.estimate import Estimate, NotApplicable
from twinrig.measure.spec import Spec, limits_of
from twinrig.record.analyses.datasheet import (
    DATASHEET_FILE,
    DatasheetDocument,
    Device,
    MissingQuantity,
    Outcome,
    QuantityResult,
    TestOutcome,
)
from twinrig.record.events import DeviceIdentified, Measured
from twinrig.record.verdict import Verdict
from twinrig.report.rendering import write_page
from twinrig.runner.options import Options
from twinrig.schema.rig import Rig, is_rig_override, load_rig
from twinrig.sdk.link import SOURCES
from twinrig.util.atomic import writing
from twinrig.util.documents import file_stem, write_file
from twinrig.util.errors import FileError, NotMeasurable

PAGE_FILE, TWIN_FILE = "datasheet.html", "twin.yaml"


@dataclasses.dataclass(frozen=True)
class Request:
    """What to measure. With no `tests`, they are those that the spec limits, or else all that the rig can do."""

    options: Options
    axis: str | None = None
    tests: Collection[str] = ()
    spec: Spec | None = None
    serial_number: str | None = None


def _choose_actuator(rig: Rig, given: str | None) -> Actuator:
    candidates = [name for name, axis in rig.axes.items() if axis.is_controlled and not axis.shaft]
    if given is None and len(candidates) != 1:
        raise FileError(
            f"--axis is missing, and {rig.name} has {len(candidates)} axes to test. {suggest('', candidates)}"
        )
    if given and given not in candidates:
        problem = (
            "is a load motor, or is not driven by twinrig" if given in rig.axes else f"is not an axis of {rig.name}"
        )
        raise FileError(f"--axis {given}: {problem}. {suggest(given, candidates)}")
    if rig.axes[name := given or candidates[0]].is_linear:
        raise FileError(
            f"{name} is linear, and `measure` tests only rotary axes. Describe it at its shaft, without `lead`."
        )
    with rig.document.locating():
        rig.check_stands_alone(name)
    return Actuator(rig, name)


def _check_request(request: Request) -> None:
    for name in request.tests:
        if name not in TESTS:
            hint = f"The test {TEST_OF[name]} gives it." if name in TEST_OF else suggest(name, TESTS)
            raise FileError(f"--tests {name}: is not a standard test. {hint}")
    for change in request.options.overrides:
        if not is_rig_override(change) and change.partition("=")[0].strip() != "rate":
            raise FileError(f"--set {change}: `measure` writes its own scenarios. Set `rate`, or a key of the rig.")


def measure(
    request: Request, run_one: RunOne, on_test: Callable[[str], object] = lambda name: None
) -> DatasheetDocument:
    """Run the tests. Raises FileError, before anything moves, if the request or the rig is wrong."""
    _check_request(request)
    options, spec = request.options, request.spec
    rig = load_rig(options.rig, options.form, filter(is_rig_override, options.overrides))
    actuator = _choose_actuator(rig, request.axis)
    required = set(request.tests) or {TEST_OF[name] for name in (spec.limits if spec else ())}
    chosen = set(required or TESTS)
    if chosen & {"friction", "inertia", "cogging"} and not TESTS["torque_constant"].lacks(actuator):
        chosen.add("torque_constant")  # or a unit's values would depend on which other tests were chosen
    if request.serial_number:
        options = dataclasses.replace(options, labels={**options.labels, "serial": request.serial_number})
    with tempfile.TemporaryDirectory(prefix="twinrig-measure-") as folder:
        collected = _Collection(Bench(actuator, options, Path(folder), run_one), spec)
        for name in (name for name in TESTS if name in chosen):
            collected.add_test(name, on_test)
    return collected.document(request, required)


class _Collection:
    """The outcomes of the tests so far."""

    def __init__(self, bench: Bench, spec: Spec | None) -> None:
        self._bench, self._spec = bench, spec
        self._results: dict[str, QuantityResult] = {}
        self._missing: dict[str, str] = {}  # the reason, by quantity
        self._tests: list[TestOutcome] = []
        self._not_valid: set[str] = set()  # the tests that did not take place
        self._has_ended = False

    def add_test(self, name: str, on_test: Callable[[str], object]) -> None:
        test, outcome = TESTS[name], TestOutcome(name=name, outcome="done")
        if lacking := test.lacks(self._bench.actuator):
            outcome.outcome, outcome.reason = "not possible", f"the rig lacks {', and '.join(lacking)}"
        elif self._has_ended:
            outcome.outcome, outcome.reason = "not run", "the tests were stopped before it"
        else:
            on_test(name)
            for quantity, found in self._measure(name).items():
                if isinstance(found, Estimate):
                    self._results[quantity] = self._store(quantity, found)
                    continue
                self._missing[quantity] = getattr(found, "problem", str(found))
                if not isinstance(found, NotApplicable):
                    outcome.outcome, outcome.reason = "not measured", outcome.reason or self._missing[quantity]
                if isinstance(found, RunNotValid):
                    self._not_valid.add(name)
        self._missing = dict.fromkeys(test.units.keys() - self._results.keys(), outcome.reason) | self._missing
        self._tests.append(outcome)

    def _measure(self, name: str) -> Mapping[str, Estimate | Exception]:
        try:
            found = TESTS[name].measure(self._bench)
        except (NotMeasurable, TestsEnded) as reason:
            self._has_ended = isinstance(reason, TestsEnded)
            return dict.fromkeys(TESTS[name].units, reason)
        return {quantity: found[quantity] for quantity in TESTS[name].units}

    def _store(self, name: str, estimate: Estimate) -> QuantityResult:
        """Add the value to its run, from which it reaches `compare`, trends and the gate."""
        limits, run, value, unit = limits_of(name, self._spec), estimate.run, estimate.value, si_unit_of(name)
        display_units = {unit: limits.display_unit}
        run.amend(
            Measured.of(name=name, value=value, unit=unit, min=limits.min, max=limits.max, display_units=display_units)
        )
        return QuantityResult.of(
            **dict(limits),
            value=value,
            low=value - estimate.uncertainty,
            high=value + estimate.uncertainty,
            unit=unit,
            passed=run.evaluation.measurements[-1].passed,
            at=estimate.at,
            run=str(run.path),
        )

    def document(self, request: Request, required: Collection[str]) -> DatasheetDocument:
        bench, spec, actuator = self._bench, self._spec, self._bench.actuator
        devices, runs = _devices_of(bench.runs), bench.runs
        serial_number = request.serial_number or next(
            (d.serial_number for d in devices if d.name == actuator.name), None
        )
        for name in (spec.limits.keys() if spec else set()) - self._results.keys() - self._missing.keys():
            self._missing[name] = f"--tests leaves out {TEST_OF[name]}"
        verdict, reasons = self._decide(required, devices)
        return DatasheetDocument.create(
            name=" ".join(filter(None, [spec.name if spec else actuator.name, serial_number])),
            rig=actuator.rig.name,
            axis=actuator.name,
            serial_number=serial_number,
            source=min((run.source for run in runs), key=SOURCES.index, default="simulated"),
            spec=spec.name if spec else None,
            labels=request.options.labels,
            verdict=verdict,
            reasons=reasons,
            results=self._results,
            missing={
                name: MissingQuantity(**dict(limits_of(name, spec)), reason=self._missing[name])
                for name in TEST_OF
                if name in self._missing
            },
            tests=self._tests,
            devices=devices,
            notes=list(self._notes()),
            twin=dict(sorted(bench.twin.items(), key=lambda pair: pair[0] != "inertia"))
            if "inertia" in bench.twin
            else {},
            figures=[figure._asdict() for figure in bench.figures],
            runs=[
                {"path": str(run.path), "scenario": run.evaluation.scenario, "verdict": run.evaluation.verdict}
                | {"duration_s": _rig_time_s(run)}
                for run in runs
            ],
            bench_time_s=sum(map(_rig_time_s, runs)),
        )

    def _decide(self, required: Collection[str], devices: list[Device]) -> tuple[Outcome, list[str]]:
        """Return the verdict and its reasons. A unit passes only if each limit of its spec was measured and met."""
        failures = [
            f"{name} is {show(result.value, result.display_unit)}, and must be {result.describe_limits()}"
            for name, result in self._results.items()
            if result.passed is False
        ]
        limited = self._spec.limits if self._spec else {}
        gaps = [f"{name} was not measured: {self._missing[name]}" for name in limited if name in self._missing]
        gaps += [
            f"{name} is {result.describe_value()}, which is too uncertain to show that it is {result.describe_limits()}"
            for name, result in self._results.items()
            if result.passed and result.is_unresolved
        ]
        gaps += [
            f"the test {test.name} gave no result: {test.reason}"
            for test in self._tests
            if not limited.keys() & TESTS[test.name].units.keys()
            and (test.name in self._not_valid or (test.outcome != "done" and test.name in required))
        ]
        if len({device.name for device in devices}) < len(devices):
            gaps.append("a device's serial number or firmware changed between the tests")
        if not (self._results or gaps):
            gaps.append("the rig can do none of the tests")
        if self._has_ended:
            last = self._bench.runs[-1].evaluation
            return "blocked" if last.verdict == Verdict.BLOCKED else "aborted", [*last.reasons, *failures]
        return "fail" if failures else "invalid" if gaps else "pass" if limited else "measured", failures + gaps

    def _notes(self) -> Iterator[str]:
        actuator = self._bench.actuator
        if self._results.keys() & {"inertia", "coulomb_friction", "cogging_torque"}:
            if "torque_scale" not in self._results:
                yield "Inertia, friction and cogging rest on the drive's own torque, which no sensor checked."
            if actuator.load:
                yield f"Inertia, friction and cogging include those of the load motor, {actuator.load}."
        if not actuator.is_continuous and self._results.keys() & {"velocity_bandwidth", "velocity_rise_time"}:
            yield "Within position limits the velocity loop is tested about rest, where friction makes it slower."
        if "max_torque" in self._results:
            yield "The highest torque and power are those within the rig's limits, and may be below the motor's."
        for name in (name for name, result in self._results.items() if result.is_marginal):
            yield f"A limit of {name} lies within its uncertainty."


def _rig_time_s(run: Run) -> float:
    """Return the time from opening the ports to the end of the stop."""
    return run.record.recorded.last().get("tick.rig_time", 0.0)


def _devices_of(runs: list[Run]) -> list[Device]:
    """Return each drive and instrument once, or again if its identity changed."""
    fields = ("model", "serial_number", "firmware", "source")
    devices = [
        Device(name=event.axis, **{key: value for key in fields if (value := getattr(event, key, None)) is not None})
        for run in runs
        for event in run.record.events_of(DeviceIdentified)
    ]
    return list({device.model_dump_json(): device for device in devices}.values())


def default_folder(document: DatasheetDocument) -> Path:
    """Return a folder for each serial number. A unit without one gets its own, or it would hide the one before it."""
    return Path("datasheets", file_stem(document.serial_number or "") or f"unit-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}")


def set_aside(folder: Path) -> None:
    """Rename an earlier datasheet, so that it is neither lost nor taken for this one. Raises FileError."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in (folder / name for name in (DATASHEET_FILE, PAGE_FILE, TWIN_FILE)):
            if path.is_file():
                written = datetime.fromtimestamp(path.stat().st_mtime, UTC)
                path.rename(path.with_stem(f"{path.stem}-{written:%Y%m%d-%H%M%S-%f}"))


def write_datasheet(document: DatasheetDocument, folder: Path) -> Path:
    """Write the document, its page and the starting twin. Return the page's path. Raises FileError."""
    set_aside(folder)
    document.write(folder / DATASHEET_FILE)
    if document.twin:
        heading = f"# For the axis {document.axis} of the rig. `twinrig calibrate` gives intervals and a validation.\n"
        write_file(folder / TWIN_FILE, heading + dump_tree({"twin": document.twin}))
    return write_page(document, folder / PAGE_FILE)
