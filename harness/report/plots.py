"""The plots of a run's page: the panels, the fault windows and event marks behind them, and their downsampling."""

import base64
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from twinrig.analysis.judge import checks, shadow
from twinrig.analysis.judge.temporal import Values
from twinrig.analysis.judge.values import known_values
from twinrig.analysis.run import Run
from twinrig.config.units import DisplayUnit
from twinrig.loop.axis import MEASURED
from twinrig.record.plan import RunPlan
from twinrig.record.reader import RunFolder
from twinrig.record.result import CheckResult, RunResult

_RESOLUTION = 2000  # gaps and marks closer than 1/2000 of the run would overlap on the screen
_POINTS_PER_WINDOW, _POINTS_PER_MARK = 2, 3  # their size in the page, in points of a line
_MIN_RESOLUTION = 20

_MAX_POINTS, _MIN_POINTS = 12_000, 60  # in one line
_TIMELINE_FRACTION = 1 / 16  # of the points
_MAX_MARGINS = 48  # that are drawn
_MAX_STEP_MARKS = 20
_AUXILIARY_PREFIXES = ("authority.context.", "authority.events.", "authority.refused", "authority.level", "effect.")
_MOTION = ("position", "velocity", "torque")
# The role of a line, and its name in the legend. Feedback comes last, so that it is drawn on top.
_ROLES = {
    "command": "command",
    "sent": "sent",
    "seen": "seen by the policy",
    "ahead": "twin, short-term prediction",
    "twin": "twin",
}


def fault_windows(record: RunFolder, name: str, resolution: int = _RESOLUTION) -> dict[str, Any]:
    """Return how often a fault `opened`, and its `windows` as start and end times. Invisible gaps are closed."""
    times, period_s = record.running["time"], record.plan.period_s
    edges = np.flatnonzero(np.diff(record.running[f"fault.{name}.active"] != 0, prepend=False, append=False))
    if not len(edges):
        return {"name": name, "opened": 0, "windows": []}
    starts_s, ends_s = times[edges[::2]], times[edges[1::2] - 1] + period_s
    apart = starts_s[1:] - ends_s[:-1] > times[-1] / resolution
    windows = np.column_stack([starts_s[np.r_[True, apart]], ends_s[np.r_[apart, True]]])
    return {"name": name, "opened": len(starts_s), "windows": windows.round(9).tolist()}


def _timed_events(result: RunResult) -> Iterator[tuple[float | None, str]]:
    yield from ((event.time_s, f"{event.axis}: {event.event}") for event in result.events)
    yield from ((action.time_s, action.name) for action in result.actions)
    for withdrawal in result.authority.withdrawals if result.authority else ():
        yield withdrawal.time_s, f"authority {withdrawal.level}"


def _step_starts(record: RunFolder) -> list[tuple[float, str]]:
    """Return when each step of a procedure first began, for as many as can be read."""
    if record.plan.reduction or not record.plan.procedure:
        return []
    starts, steps = record.step_starts, record.plan.procedure.steps
    numbers, firsts = np.unique(starts["number"].astype(int), return_index=True)
    times_s: dict[str, float] = {}
    for number, at_s in zip(numbers[numbers < len(steps)], starts["first_s"][firsts].tolist(), strict=False):
        times_s.setdefault(steps[number].name, at_s)
    return [(at_s, name) for name, at_s in times_s.items()][:_MAX_STEP_MARKS]


def _marks(run: Run, end_s: float, most: int) -> list[dict[str, Any]]:
    """Return the event marks. If there are too many, those in each short interval are merged."""
    events = [*_timed_events(run.evaluation), *_step_starts(run.record)]
    timed = sorted((at_s, name) for at_s, name in events if at_s is not None)
    buckets: dict[int, list[tuple[float, str]]] = {}
    for number, (at_s, name) in enumerate(timed):
        buckets.setdefault(number if len(timed) <= most else int(most * at_s / end_s), []).append((at_s, name))
    return [
        {"name": name + (f" and {len(others)} more" if others else ""), "at_s": at_s}
        for (at_s, name), *others in buckets.values()
    ]


def timeline_of(run: Run, points: int) -> dict[str, Any]:
    """Return the fault windows and marks for the page's script, in the space of that many points."""
    record, faults = run.record, run.record.plan.faults
    end_s = record.running.last()["time"] + record.plan.period_s
    windows, marks = points // 2 // _POINTS_PER_WINDOW // max(len(faults), 1), points // 2 // _POINTS_PER_MARK
    windows, marks = (min(max(most, _MIN_RESOLUTION), _RESOLUTION) for most in (windows, marks))
    return {
        "end_s": end_s,
        "faults": [fault_windows(record, fault.name, windows) for fault in faults],
        "marks": _marks(run, end_s, marks),
    }


@dataclass(frozen=True)
class Line:
    name: str
    signal: str
    role: str = "plain"


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    lines: list[Line] = field(default_factory=list)
    check: CheckResult | None = None  # its margin is what is drawn


def downsample(values: Values, most: int) -> NDArray[np.intp]:
    """Choose at most `most` rows: both ends, and each bucket's minimum, maximum and first NaN, so spikes survive."""
    if len(values) <= most:
        return np.arange(len(values))
    unknown = ~np.isfinite(values)
    size = math.ceil(len(values) / ((most - 2) // (3 if unknown.any() else 2)))

    def in_each_bucket(find: Callable[..., Any], column: NDArray[Any]) -> NDArray[np.intp]:
        whole = len(column) // size * size
        rows = np.arange(0, whole, size) + find(column[:whole].reshape(-1, size), axis=1)
        return np.append(rows, whole + find(column[whole:])) if whole < len(column) else rows

    if unknown.any():
        gaps = in_each_bucket(np.argmax, unknown)
        kept = [gaps[unknown[gaps]], in_each_bucket(np.argmin, np.where(unknown, np.inf, values))]
        kept.append(in_each_bucket(np.argmax, np.where(unknown, -np.inf, values)))
    else:
        kept = [in_each_bucket(np.argmin, values), in_each_bucket(np.argmax, values)]
    return np.unique(np.concatenate([[0, len(values) - 1], *kept]))


def lateness_histogram(record: RunFolder) -> dict[str, list[float]]:
    """Return start latency in logarithmic bins. The first bin also counts everything below it."""
    exponents = np.log10(np.maximum(1e6 * record.running["tick.late"], 0.1))
    edges = np.arange(-8, 8 * max(3, math.floor(exponents.max()) + 1) + 1) / 8
    return {"edges": edges.tolist(), "counts": np.histogram(np.maximum(exponents, -1), edges)[0].tolist()}


def axis_panels(record: RunFolder, axis: str) -> Iterator[Panel]:
    """Yield the commanded quantity first. Leave out unused setpoints, and the twin of a simulated axis."""
    signals, plan = record.running, record.plan.axes[axis]
    for quantity in sorted(_MOTION, key=lambda quantity: quantity != plan.mode):
        if (readback := f"{axis}.{quantity}") not in signals:
            continue
        lines = [
            Line(name, signal, role)
            for role, name in _ROLES.items()
            if (signal := f"{axis}.{role}.{quantity}") in signals
            and not (role in ("twin", "ahead") and plan.is_twin)
            and not (role in ("command", "sent") and quantity != plan.mode and not _is_ever_nonzero(signals[signal]))
        ]
        band = [Line("the twin's band", f"{axis}.twin.{quantity}_{end}", end) for end in ("low", "high")]
        lines = band + lines if all(line.signal in signals for line in band) else lines
        yield Panel(readback, signals.units[readback], [*lines, Line("measured", readback, "readback")])


def _divergence_panels(record: RunFolder) -> Iterator[Panel]:
    for name, candidate in record.plan.shadow.compared.items() if record.plan.shadow else ():
        if _is_ever_nonzero(record.running[name]) or _is_ever_nonzero(record.running[candidate]):
            lines = [Line("candidate", candidate, "seen"), Line("incumbent", name, "sent")]
            yield Panel(name, record.running.units[name], lines)


def _estimate_panels(record: RunFolder) -> Iterator[Panel]:
    """Yield the estimated signals with the candidate in control, beside the measured ones."""
    seen = set()
    for name, estimate in record.plan.shadow.estimated.items() if record.plan.shadow else ():
        if estimate not in seen and name in record.running and _is_ever_nonzero(record.running[estimate]):
            lines = [Line(shadow.LABEL, estimate, "twin"), Line("with the incumbent", name, "readback")]
            yield Panel(name, record.running.units[name], lines)
        seen.add(estimate)


def _is_ever_nonzero(values: Values) -> bool:
    return bool((np.abs(values) > 0).any())


def _sort_others(record: RunFolder, drawn: set[str]) -> tuple[list[Panel], list[Panel], list[tuple[str, float, str]]]:
    """Sort the remaining signals into main panels, auxiliary panels, and constants."""
    main, auxiliary, constants = [], [], []
    for name, unit in record.running.units.items():
        if name in drawn or name.partition(".")[0] in ("time", "tick", "fault"):
            continue
        values = record.running[name]
        if (values == values[0]).all() or np.isnan(values).all():
            constants.append((name, float(values[0]), unit))
        elif is_auxiliary(record.plan, name):
            auxiliary.append(Panel(name, unit, [Line(name, name)]))
        else:
            main.append(Panel(name, unit, [Line(name, name)]))
    return main, auxiliary, constants


def is_auxiliary(plan: RunPlan, name: str) -> bool:
    """Whether a signal's plot belongs in a collapsed section."""
    owner, _, rest = name.partition(".")
    if owner in plan.axes:
        return rest.partition(".")[0] in (*MEASURED, *_ROLES, "age") or rest.endswith("_age")
    is_clock = name in ("policy.time", "step.count", "step.time", "step.looped", "step.done")
    return is_clock or name.startswith(_AUXILIARY_PREFIXES)


def margin_panels(result: RunResult) -> tuple[list[Panel], list[Panel]]:
    """Return the panels of all margins over time, and those that are drawn."""
    margins = [
        Panel(f"margin of {check.name}", check.unit, check=check)
        for check in result.checks
        if check.kind != "finally" and check.margin is not None
    ]
    worst_first = sorted(margins, key=lambda panel: not (panel.check and panel.check.failed))
    return margins, margins if len(margins) <= _MAX_MARGINS else worst_first[:_MAX_MARGINS]


def packed_line(name: str, role: str, times: ArrayLike, values: ArrayLike, most: int = _MAX_POINTS) -> dict[str, str]:
    """Return a downsampled line for the page's script."""
    columns = [np.asarray(column, "<f8") for column in (times, values)]
    kept = downsample(columns[1], most)
    x, y = (base64.b64encode(column[kept].tobytes()).decode() for column in columns)
    return {"name": name, "role": role, "x": x, "y": y}


class Plots:
    """The panels of a run that has at least one tick, with about `points` points in all."""

    def __init__(self, run: Run, points: int) -> None:
        self._result = run.evaluation
        self._record = record = run.record
        self._times = record.running["time"]
        self.axes = {axis: list(axis_panels(record, axis)) for axis in record.plan.axes}
        motion = [panel for panels in self.axes.values() for panel in panels]
        self.divergences = list(_divergence_panels(record))
        self.estimates = list(_estimate_panels(record))
        drawn = {line.signal for panel in motion + self.divergences for line in panel.lines}
        drawn |= set(record.plan.shadow.estimated.values() if record.plan.shadow else ())
        self.others, self.auxiliary, self.constants = _sort_others(record, drawn)
        self.margins, self.drawn_margins = margin_panels(run.evaluation)
        self.timing = Panel(
            "each tick", "s", [Line("execution time", "tick.work", "twin"), Line("start latency", "tick.late")]
        )
        panels = [*motion, *self.divergences, *self.estimates, *self.others, *self.auxiliary, self.timing]
        lines = sum(len(panel.lines) for panel in panels) + len(self.drawn_margins)
        self.timeline = timeline_of(run, int(_TIMELINE_FRACTION * points))
        self._points_per_line = min(_MAX_POINTS, max(_MIN_POINTS, int((1 - _TIMELINE_FRACTION) * points) // lines))
        self.is_downsampled = len(self._times) > self._points_per_line

    def unit_of(self, panel: Panel) -> DisplayUnit:
        """Return the unit in which a panel is drawn, which is the one that the scenario used."""
        if panel is self.timing:
            return DisplayUnit(name="us", scale=1e-6)
        return panel.check.display_unit(panel.unit) if panel.check else self._result.display_unit(panel.unit)

    def draw(self, panel: Panel) -> dict[str, Any]:
        """Return a panel's data for the page's script."""
        scale = self.unit_of(panel).scale
        if check := panel.check:
            line = self._line("margin", "margin", checks.margins_over_time(self._record, check) / scale)
            return {"lines": [line], "worst": [check.worst_at_s, (check.margin or 0.0) / scale], "broken": check.failed}
        lines = [self._line(one.name, one.role, known_values(self._record, one.signal) / scale) for one in panel.lines]
        return {"lines": lines}

    def histogram(self) -> dict[str, list[float]]:
        return lateness_histogram(self._record)

    def _line(self, name: str, role: str, values: Values) -> dict[str, str]:
        return packed_line(name, role, self._times, values, self._points_per_line)
