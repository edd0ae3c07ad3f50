"""Reduces a failing scenario to the fewest and mildest faults that still break the same check.

The search is greedy: no single fault of the result can go, but another order might find a smaller one.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from twinrig.analysis.run import Run
from twinrig.graph.build import build_graph
from twinrig.record.result import RunResult
from twinrig.record.verdict import Verdict
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario, scenario_from
from twinrig.sdk.fault import Fault
from twinrig.tools.replay.recording import refuse_if_external, window_edges_s
from twinrig.tools.replay.scratch import simulate
from twinrig.util.errors import FileError

FaultKeys = dict[str, Any]  # as in the file
_RESOLUTION = 0.03  # of a severity, relative to its size
_MAX_HALVINGS = 20
_DIGITS = 3


@dataclass(frozen=True)
class Shrunk:
    scenario: Scenario
    result: RunResult  # of running it
    culprit: str | None  # what stays broken; None if the scenario did not fail, and so is as it was
    runs: int


def shrink(scenario: Scenario, rig: Rig, on_progress: Callable[[str], None] | None = None) -> Shrunk:
    """Raises FileError."""
    refuse_if_external(scenario, "Try fewer faults on the rig, with --set.")
    result = simulate(scenario, rig)
    if result.verdict != Verdict.FAIL:
        return Shrunk(scenario, result, None, 1)
    search = _Search(scenario, rig, result, on_progress or (lambda _: None))
    search.drop_faults()
    while True:
        for index in range(len(search.scenario.faults)):
            search.shorten(index)
        for index in range(len(search.scenario.faults)):
            search.soften(index)
        if not search.drop_faults():
            return Shrunk(search.scenario, search.result, search.culprit, search.runs)


def with_demands_timed(scenario: Scenario, run: Run) -> Scenario:
    """Each time that a test injected a fault becomes a fault with a start and a duration."""
    faults: list[FaultKeys] = []
    for fault, keys in zip(scenario.faults, scenario.keys.faults, strict=True):
        was_recorded = fault.on_demand and f"fault.{fault.label}.active" in run.signals
        if not (edges_s := window_edges_s(run, fault.label) if was_recorded else []):
            faults.append(keys)
        for number, start_s in enumerate(edges_s[::2]):
            timed = {key: value for key, value in keys.items() if key not in ("on_demand", "duration")}
            timed |= {"start": _seconds(start_s)} | ({"name": f"{fault.label}_{number + 1}"} if number else {})
            closed_s = edges_s[2 * number + 1 : 2 * number + 2]
            faults.append(timed | {"duration": _seconds(closed_s[0] - start_s)} if closed_s else timed)
    return _with_faults(scenario, faults)


def _with_faults(scenario: Scenario, faults: list[FaultKeys]) -> Scenario:
    document = scenario.document.copy()
    document.tree["faults"] = faults
    return scenario_from(document)


def _seconds(time_s: float) -> str:
    return f"{time_s:.9f}".rstrip("0").rstrip(".") + " s"


def _broken(result: RunResult) -> Iterator[str]:
    """Yield what failed, with the check that failed earliest first."""
    checks = sorted((one for one in result.checks if one.failed), key=lambda one: one.first_failed_at_s or 0.0)
    yield from (check.name for check in checks)
    yield from (measurement.name for measurement in result.measurements if measurement.failed)
    yield from (f"the expected {one.event} of {one.axis}" for one in result.expect if not one.passed)


class _Search:
    """Holds the mildest scenario that is known to fail. Only one that has been run, and failed, replaces it."""

    def __init__(self, scenario: Scenario, rig: Rig, result: RunResult, on_progress: Callable[[str], None]) -> None:
        self.scenario, self.result, self.runs = scenario, result, 1
        self.culprit = next(_broken(result))
        self._rig, self._on_progress = rig, on_progress
        self._period_s = scenario.period_ns / 1e9

    def drop_faults(self) -> bool:
        """Whether any could go. Large groups are tried first, so that many idle faults cost few runs."""
        before = size = len(self.scenario.faults)
        while size:
            count, first = len(self.scenario.faults), 0
            while first < len(faults := self.scenario.keys.faults):
                if not self._adopts(faults[:first] + faults[first + size :], "dropping faults"):
                    first += size
            size = size // 2 or int(0 < len(self.scenario.faults) < count)
        return len(self.scenario.faults) < before

    def shorten(self, index: int) -> None:
        """The end of its window, then the start, to the tick. A window that repeats keeps its phase."""
        fault, period_s = self.scenario.faults[index], self._period_s
        if fault.when is not None and math.isinf(fault.duration):
            return  # it lasts as long as its condition
        ticks = math.ceil(min(fault.duration, self.scenario.keys.duration - fault.start) / period_s - 1e-6)
        ticks = self._fewest(ticks, lambda kept: self._changes(index, duration=_seconds(kept * period_s)))
        if fault.when is None and math.isinf(fault.every):
            end_s = fault.start + ticks * period_s
            self._fewest(
                ticks,
                lambda kept: self._changes(
                    index, start=_seconds(end_s - kept * period_s), duration=_seconds(kept * period_s)
                ),
            )

    def soften(self, index: int) -> None:
        placed = build_graph(self.scenario, self._rig).binding.faults[index]
        for key, (value, harmless, unit) in placed.fault.levels(self._rig, placed.axes).items():
            self._bisect(index, placed.fault, key, value, harmless, unit)

    def _bisect(self, index: int, fault: Fault, key: str, failing: float, harmless: float, unit: str) -> None:
        is_whole = isinstance(getattr(fault, key, None), int)

        def fails_at(value: float) -> bool:
            return self._changes(index, **{key: f"{value:.12g} {unit}".rstrip()})

        if failing == harmless or (math.isfinite(harmless) and fails_at(harmless)):
            return
        passing = harmless
        for _ in range(_MAX_HALVINGS):
            # A limit with no harmless value is doubled until it passes.
            middle = (failing + passing) / 2 if math.isfinite(passing) else 2 * failing or math.copysign(1, passing)
            middle = round(middle) if is_whole else float(f"{middle:.{_DIGITS}g}")
            size = min(abs(failing), abs(failing - harmless))
            if (
                not min(failing, passing) < middle < max(failing, passing)
                or abs(failing - passing) < _RESOLUTION * size
            ):
                return
            failing, passing = (middle, passing) if fails_at(middle) else (failing, middle)

    @staticmethod
    def _fewest(failing: int, fails_with: Callable[[int], bool]) -> int:
        passing = 0
        while failing - passing > 1:
            middle = (failing + passing) // 2
            failing, passing = (middle, passing) if fails_with(middle) else (failing, middle)
        return failing

    def _changes(self, index: int, **keys: str) -> bool:
        faults = list(self.scenario.keys.faults)
        faults[index] = faults[index] | keys
        return self._adopts(faults, f"{self.scenario.faults[index].label}.{next(iter(keys))}")

    def _adopts(self, faults: list[FaultKeys], doing: str) -> bool:
        self._on_progress(f"run {self.runs + 1}, {len(self.scenario.faults)} faults left: {doing}")
        try:
            candidate = _with_faults(self.scenario, faults)
            result = simulate(candidate, self._rig)
        except FileError:  # a value is out of its range, or a check names the fault that was dropped
            return False
        self.runs += 1
        if still_fails := result.verdict == Verdict.FAIL and self.culprit in _broken(result):
            self.scenario, self.result = candidate, result
        return still_fails
