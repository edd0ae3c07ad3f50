"""What a run's report draws: which signals share a panel, thinned to a size that a browser can hold.

What lies behind every plot of a run: its faults' windows, and marks for what happened.
"""

import base64
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from twinrig.analysis.judge import checks, shadow
from twinrig.analysis.judge.temporal import Values
from twinrig.analysis.judge.values import known_values
from twinrig.analysis.run import Run
from twinrig.loop.axis import MEASURED
from twinrig.record.reader import RunFolder

_RESOLUTION = 2000  # pauses and marks that are closer than this part of the run would not show apart
_POINTS_PER_WINDOW, _POINTS_PER_MARK = 2, 3  # how many of a line's points weigh as much
_COARSEST = 20

_MOST_POINTS, _FEWEST_POINTS = 12_000, 60  # in one line
_TIMELINE_SHARE = 1 / 16  # of the points
_MOST_MARGINS = 48  # that are drawn
_BOOKKEEPING = ("authority.context.", "authority.events.", "authority.refused", "authority.level", "effect.")
_MOTION = ("position", "velocity", "torque")
# The role of a line, and its name in the legend. Readback comes last, so that it is drawn on top.
_BESIDE_READBACK = {
    "command": "command",
    "sent": "sent",
    "seen": "seen by the policy",
    "ahead": "twin, ahead",
    "twin": "twin",
}


def fault_windows(record: RunFolder, name: str, resolution: int = _RESOLUTION) -> dict[str, Any]:
    """How often it `opened`, and its `windows` as start and end times, with the pauses that would not show closed."""
    times, period_s = record.running["time"], record.plan["period_s"]
    edges = np.flatnonzero(np.diff(record.running[f"fault.{name}.active"] != 0, prepend=False, append=False))
    if not len(edges):
        return {"name": name, "opened": 0, "windows": []}
    starts_s, ends_s = times[edges[::2]], times[edges[1::2] - 1] + period_s
    apart = starts_s[1:] - ends_s[:-1] > times[-1] / resolution
    windows = np.column_stack([starts_s[np.r_[True, apart]], ends_s[np.r_[apart, True]]])
    return {"name": name, "opened": len(starts_s), "windows": windows.round(9).tolist()}


def _happenings(result: dict[str, Any]) -> Iterator[tuple[float | None, str]]:
    yield from ((event["time_s"], f"{event['event']} of {event['axis']}") for event in result["events"])
    yield from ((action["time_s"], action["name"]) for action in result["actions"])
    for taken in result.get("authority", {}).get("withdrawals", []):
        yield taken["time_s"], f"authority {taken['level']}"


def _marks(result: dict[str, Any], end_s: float, most: int) -> list[dict[str, Any]]:
    """If there are too many, the first in each short stretch stands for the others."""
    timed = sorted((at_s, name) for at_s, name in _happenings(result) if at_s is not None)
    stretches: dict[int, list[tuple[float, str]]] = {}
    for number, (at_s, name) in enumerate(timed):
        stretches.setdefault(number if len(timed) <= most else int(most * at_s / end_s), []).append((at_s, name))
    return [
        {"name": name + (f" and {len(others)} more" if others else ""), "at_s": at_s}
        for (at_s, name), *others in stretches.values()
    ]


def timeline_of(run: Run, points: int) -> dict[str, Any]:
    """As the page's script takes it. It weighs no more than that many points of a line."""
    record, faults = run.record, run.record.plan["faults"]
    end_s = record.running.last()["time"] + record.plan["period_s"]
    windows, marks = points // 2 // _POINTS_PER_WINDOW // max(len(faults), 1), points // 2 // _POINTS_PER_MARK
    windows, marks = (min(max(most, _COARSEST), _RESOLUTION) for most in (windows, marks))
    return {
        "end_s": end_s,
        "faults": [fault_windows(record, fault["name"], windows) for fault in faults],
        "marks": _marks(run.result, end_s, marks),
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
    check: Mapping[str, Any] | None = None  # its margin is what is drawn


def thin(values: Values, most: int) -> NDArray[np.intp]:
    """At most `most` rows: both ends, and each bucket's lowest, highest and first unknown, so spikes and gaps stay."""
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
    """Over powers of ten, since the tail is what matters. The first bin also holds all that is below it."""
    exponents = np.log10(np.maximum(1e6 * record.running["tick.late"], 0.1))
    edges = np.arange(-8, 8 * max(3, math.floor(exponents.max()) + 1) + 1) / 8
    return {"edges": edges.tolist(), "counts": np.histogram(np.maximum(exponents, -1), edges)[0].tolist()}


def _axis_panels(record: RunFolder, axis: str) -> Iterator[Panel]:
    """The commanded quantity first. A command that the mode ignores is left out, as is a twin that is the axis."""
    signals, plan = record.running, record.plan["axes"][axis]
    for quantity in sorted(_MOTION, key=lambda quantity: quantity != plan["mode"]):
        if (readback := f"{axis}.{quantity}") not in signals:
            continue
        lines = [
            Line(name, signal, role)
            for role, name in _BESIDE_READBACK.items()
            if (signal := f"{axis}.{role}.{quantity}") in signals
            and not (role in ("twin", "ahead") and plan["is_twin"])
            and not (role in ("command", "sent") and quantity != plan["mode"] and not _says_something(signals[signal]))
        ]
        band = [Line("the twin's band", f"{axis}.twin.{quantity}_{end}", end) for end in ("low", "high")]
        lines = band + lines if all(line.signal in signals for line in band) else lines
        yield Panel(readback, signals.units[readback], [*lines, Line("readback", readback, "readback")])


def _divergence_panels(record: RunFolder) -> Iterator[Panel]:
    for name, theirs in record.plan.get("shadow", {}).get("compared", {}).items():
        if _says_something(record.running[name]) or _says_something(record.running[theirs]):
            lines = [Line("candidate", theirs, "seen"), Line("incumbent", name, "sent")]
            yield Panel(name, record.running.units[name], lines)


def _estimate_panels(record: RunFolder) -> Iterator[Panel]:
    """What would have followed had the candidate driven, beside what did."""
    seen = set()
    for name, estimate in record.plan.get("shadow", {}).get("estimated", {}).items():
        if estimate not in seen and name in record.running and _says_something(record.running[estimate]):
            lines = [Line(shadow.LABEL, estimate, "twin"), Line("with the incumbent", name, "readback")]
            yield Panel(name, record.running.units[name], lines)
        seen.add(estimate)


def _says_something(values: Values) -> bool:
    return bool((np.abs(values) > 0).any())


def _sort_others(record: RunFolder, drawn: set[str]) -> tuple[list[Panel], list[Panel], list[tuple[str, float, str]]]:
    """Panels of the world, policy and extra signals; panels of the axes' housekeeping; signals that never changed."""
    main, housekeeping, constants = [], [], []
    for name, unit in record.running.units.items():
        owner, _, rest = name.partition(".")
        if name in drawn or owner in ("time", "tick", "fault"):
            continue
        values = record.running[name]
        if (values == values[0]).all() or np.isnan(values).all():
            constants.append((name, float(values[0]), unit))
        elif (
            name == "policy.time"
            or name.startswith(_BOOKKEEPING)
            or (owner in record.plan["axes"] and _is_housekeeping(rest))
        ):
            housekeeping.append(Panel(name, unit, [Line(name, name)]))
        else:
            main.append(Panel(name, unit, [Line(name, name)]))
    return main, housekeeping, constants


def _is_housekeeping(name: str) -> bool:
    usual = (*MEASURED, *_BESIDE_READBACK, "age", "torque_age", "status_age")
    return name.partition(".")[0] in usual


def packed_line(name: str, role: str, times: ArrayLike, values: ArrayLike, most: int = _MOST_POINTS) -> dict[str, str]:
    """As the page's script takes it."""
    columns = [np.asarray(column, "<f8") for column in (times, values)]
    kept = thin(columns[1], most)
    x, y = (base64.b64encode(column[kept].tobytes()).decode() for column in columns)
    return {"name": name, "role": role, "x": x, "y": y}


class Plots:
    """The panels of a run that has rows, with about `points` points among them."""

    def __init__(self, run: Run, points: int) -> None:
        self._record = record = run.record
        self._times = record.running["time"]
        self.axes = {axis: list(_axis_panels(record, axis)) for axis in record.plan["axes"]}
        motion = [panel for panels in self.axes.values() for panel in panels]
        self.divergences = list(_divergence_panels(record))
        self.estimates = list(_estimate_panels(record))
        drawn = {line.signal for panel in motion + self.divergences for line in panel.lines}
        drawn |= set(record.plan.get("shadow", {}).get("estimated", {}).values())
        self.others, self.housekeeping, self.constants = _sort_others(record, drawn)
        self.margins = [
            Panel(f"margin of {check['name']}", check["unit"], check=check)
            for check in run.result["checks"]
            if check["kind"] != "finally" and check["margin"] is not None
        ]
        worst_first = sorted(self.margins, key=lambda panel: not (panel.check and panel.check["broken"]))
        self.drawn_margins = self.margins if len(self.margins) <= _MOST_MARGINS else worst_first[:_MOST_MARGINS]
        self.timing = Panel("each tick", "s", [Line("work", "tick.work", "twin"), Line("late", "tick.late")])
        panels = [*motion, *self.divergences, *self.estimates, *self.others, *self.housekeeping, self.timing]
        lines = sum(len(panel.lines) for panel in panels) + len(self.drawn_margins)
        self.timeline = timeline_of(run, int(_TIMELINE_SHARE * points))
        self._most = min(_MOST_POINTS, max(_FEWEST_POINTS, int((1 - _TIMELINE_SHARE) * points) // lines))
        self.is_thinned = len(self._times) > self._most

    def draw(self, panel: Panel) -> dict[str, Any]:
        """As the page's script takes it."""
        if check := panel.check:
            line = self._line("margin", "margin", checks.margins_over_time(self._record, check))
            return {"lines": [line], "worst": [check["worst_at_s"], check["margin"]], "broken": check["broken"]}
        return {
            "lines": [self._line(one.name, one.role, known_values(self._record, one.signal)) for one in panel.lines]
        }

    def histogram(self) -> dict[str, list[float]]:
        return lateness_histogram(self._record)

    def _line(self, name: str, role: str, values: Values) -> dict[str, str]:
        return packed_line(name, role, self._times, values, self._most)
