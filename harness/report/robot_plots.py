"""The plots of a robot's run: a grid of joints for each quantity, and one plot for each vector."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinrig.analysis.judge import checks
from twinrig.analysis.judge.temporal import Values
from twinrig.analysis.judge.values import known_values
from twinrig.analysis.run import Run
from twinrig.config.expressions import names_in
from twinrig.loop.arrays import port_of
from twinrig.loop.axis import original_signal, seen_signal
from twinrig.record.plan import RunPlan
from twinrig.report.playback import packed
from twinrig.report.plots import Line, Panel, axis_panels, downsample, is_auxiliary, margin_panels

_MAX_POINTS, _MIN_POINTS = 6000, 60  # in one line
_FOLDED_FRACTION = 0.2  # of the points, for the plots in collapsed sections
_MAX_ROWS = 6  # of a grid, if more columns can achieve it
_COPIES = {"sent": "command", "seen": "readback"}  # roles that are drawn only if they differ from that other one


@dataclass(frozen=True)
class Grid:
    """One quantity of some axes, with a panel for each."""

    title: str
    panels: list[Panel]

    @property
    def columns(self) -> int:
        """Prefer full rows, and then rows whose names begin alike, so that each limb has a row of its own."""
        count = len(self.panels)
        fitting = [columns for columns in (3, 4, 5, 6) if count <= _MAX_ROWS * columns] or [6]
        names = [panel.title for panel in self.panels]

        def merit(columns: int) -> tuple[bool, int]:
            rows = (names[first : first + columns] for first in range(0, count, columns))
            return count % columns == 0, min(map(_shared_letters, rows))

        return max(count, 2) if count <= 4 else max(fitting, key=merit)

    @property
    def legend(self) -> dict[str, str]:
        return {line.role: line.name for panel in self.panels for line in panel.lines if line.role != "low"}


def _shared_letters(names: Sequence[str]) -> int:
    """Return the length of the text with which all the names begin."""
    differs = [len(set(letters)) > 1 for letters in zip(*names, strict=False)]
    return [*differs, True].index(True)


def is_robot(plan: RunPlan) -> bool:
    return bool(plan.plant or plan.groups)


def axis_sets(plan: RunPlan) -> dict[str, list[str]]:
    """Return each axis once: under the largest group that it completes, in that group's order, or else under ""."""
    sets, left = {}, dict.fromkeys(plan.axes)
    for name, members in sorted(plan.groups.items(), key=lambda pair: -len(pair[1])):
        if all(axis in left for axis in members):
            sets[name] = members
            left = {axis: None for axis in left if axis not in members}
    in_order = dict.fromkeys([*(axis for members in plan.groups.values() for axis in members), *left])
    return sets | ({"": [axis for axis in in_order if axis in left]} if left else {})


class RobotPlots:
    """The panels of a robot's run that has at least one tick, with about `points` points in all."""

    def __init__(self, run: Run, points: int) -> None:
        self._result, self._record, self._plan = run.evaluation, run.record, run.record.plan
        self._signals, self._times_s = run.signals, run["time"]
        self._names = self._plan.reduction.signals if self._plan.reduction else list(self._signals)
        shadow = self._plan.shadow
        self._placed = {*shadow.compared.values(), *shadow.estimated.values()} if shadow else set[str]()
        self.constants: list[tuple[str, float, str]] = []
        sets = axis_sets(self._plan)
        self.motion = [grid for group, axes in sets.items() for grid in self._motion_grids(group, axes)]
        self.auxiliary_grids = [grid for group, axes in sets.items() for grid in self._auxiliary_grids(group, axes)]
        self.plant: list[Panel] = []
        self.others: list[Panel] = []
        self.auxiliary: list[Panel] = []
        self._sort_vectors()
        self.margins, self.drawn_margins = ([], []) if self._plan.reduction else margin_panels(self._result)
        shown = [*(one for grid in self.motion for one in grid.panels), *self.plant, *self.others, *self.drawn_margins]
        folded = [*(one for grid in self.auxiliary_grids for one in grid.panels), *self.auxiliary]
        self._points = _points_per_line((1 - _FOLDED_FRACTION) * points, shown)
        self._folded_points = min(_points_per_line(_FOLDED_FRACTION * points, folded), self._points)
        self.is_downsampled = len(self._times_s) > self._folded_points

    def unit_name(self, panel: Panel) -> str:
        return (panel.check or self._result).display_unit(panel.unit).name

    def draw(self, panel: Panel, is_folded: bool = False) -> dict[str, Any]:
        """Return a panel's data for the page's script."""
        scale = (panel.check or self._result).display_unit(panel.unit).scale
        most = self._folded_points if is_folded else self._points

        def series(name: str, role: str, times_s: Values, values: Values) -> dict[str, str]:
            kept = downsample(values, most)
            return {"name": name, "role": role, "x": packed(times_s[kept]), "y": packed(values[kept] / scale)}

        if check := panel.check:
            margin = series("margin", "margin", self._times_s, checks.margins_over_time(self._record, check))
            worst = [check.worst_at_s, (check.margin or 0.0) / scale]
            return {"series": [margin], "worst": worst, "failed": check.failed}
        return {"series": [series(line.name, line.role, *self._trace(line.signal)) for line in panel.lines]}

    def _trace(self, signal: str) -> tuple[Values, Values]:
        """With `record`, the line goes through the minimum and maximum of each interval, so that spikes show."""
        if not self._plan.reduction:
            return self._times_s, known_values(self._record, signal)
        extremes = [self._signals[signal + ending] for ending in (".min", ".max", "")]
        return np.repeat(self._times_s, 3), np.column_stack(extremes).ravel()

    def _is_copy(self, signal: str, original: str | None) -> bool:
        signals = self._signals
        return original in signals and np.array_equal(signals[signal], signals[str(original)], equal_nan=True)

    def _constant(self, signals: Sequence[str]) -> float | None:
        """Return the value that all these signals always have, if there is one."""
        endings = (".min", ".max") if self._plan.reduction else ("",)
        first = float(self._signals[signals[0]][0])
        columns = (self._signals[signal + ending] for signal in signals for ending in endings)
        is_same = all((np.isnan(column) if math.isnan(first) else column == first).all() for column in columns)
        return first if is_same else None

    def _motion_grids(self, group: str, axes: list[str]) -> Iterator[Grid]:
        grids: dict[str, list[Panel]] = {}
        for axis in axes:
            for panel in axis_panels(self._record, axis):
                roles = {line.role: line.signal for line in panel.lines}
                self._placed.update(roles.values())
                lines = [
                    line
                    for line in panel.lines
                    if not self._is_copy(line.signal, roles.get(_COPIES.get(line.role, "")))
                ]
                grids.setdefault(panel.title.removeprefix(f"{axis}."), []).append(Panel(axis, panel.unit, lines))
        return (Grid(f"{group}.{quantity}".lstrip("."), panels) for quantity, panels in grids.items())

    def _auxiliary_grids(self, group: str, axes: list[str]) -> Iterator[Grid]:
        fields: dict[str, list[str]] = {}
        for name in (name for axis in axes for name in self._names if name.startswith(f"{axis}.")):
            if name not in self._placed:
                self._placed.add(name)
                fields.setdefault(name.partition(".")[2], []).append(name)
        units = self._signals.units
        for field, names in fields.items():
            if field.startswith("seen.") and all(self._is_copy(name, original_signal(name)) for name in names):
                continue
            if group and len(names) == len(axes) and (value := self._constant(names)) is not None:
                self.constants.append((f"{group}.{field}", value, units[names[0]]))
            elif all(self._constant([name]) is not None for name in names):
                self.constants += [(name, float(self._signals[name][0]), units[name]) for name in names]
            else:
                panels = [Panel(name.partition(".")[0], units[name], [Line(field, name)]) for name in names]
                yield Grid(f"{group}.{field}".lstrip("."), panels)

    def _sort_vectors(self) -> None:
        """Give each remaining vector or signal one panel, which also has its `seen` copy if a fault altered that."""
        vectors: dict[tuple[str, str], list[str]] = {}
        for name in self._names:
            if name not in self._placed and name.partition(".")[0] not in ("time", "tick", "fault"):
                vectors.setdefault((port_of(name), self._signals.units[name]), []).append(name)
        read = self._read_vectors()
        for (vector, unit), names in vectors.items():
            if ".seen." in vector and all(original_signal(name) in self._signals for name in names):
                continue
            lines = [Line(name.removeprefix(vector) or name, name, "member") for name in names]
            for line in list(lines):
                seen = seen_signal(line.signal)
                if seen in self._signals and not self._is_copy(seen, line.signal):
                    lines.insert(lines.index(line), Line(f"{line.name} seen", seen, "altered"))
            is_plant = vector.startswith("plant.")
            if is_plant and vector in read:
                self.plant.append(Panel(vector, unit, lines))
            elif all(self._constant([line.signal]) is not None for line in lines):
                self.constants += [(line.signal, float(self._signals[line.signal][0]), unit) for line in lines]
            else:
                is_folded = is_plant or vector == "policy.answers" or is_auxiliary(self._plan, vector)
                (self.auxiliary if is_folded else self.others).append(Panel(vector, unit, lines))

    def _read_vectors(self) -> set[str]:
        """Return the vectors and signals that the checks, the measurements or the policy read."""
        plan = self._plan
        texts = [text for check in plan.checks for text in (check.expression, check.trigger)]
        texts += [
            text for one in plan.measurements for text in (one.expression, one.when, one.to, one.input, one.against)
        ]
        names = [name for text in texts if text for name in names_in(text)]
        names += [
            *(plan.plant.policy_reads if plan.plant else ()),
            *(name for name in plan.signals if ".seen." in name),
        ]
        return {original_signal(port_of(name)) for name in names}


def _points_per_line(points: float, panels: Sequence[Panel]) -> int:
    lines = sum(len(panel.lines) or 1 for panel in panels)
    return min(max(int(points / max(lines, 1)), _MIN_POINTS), _MAX_POINTS)
