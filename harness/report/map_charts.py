"""The charts of a map's page, and the parts of them that a transfer's page shares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from twinrig.analysis.acceptance import CANDIDATE
from twinrig.config.units import DisplayUnit
from twinrig.record.analyses import map as records
from twinrig.record.analyses.map import MapDocument, Plane, PlaneAxis, PolicyResult, ProposedRun, Sweep
from twinrig.record.analyses.transfer import TransferPlane
from twinrig.report import charts
from twinrig.report.charts import Chart, Trace

# For the templates.
model_label = records.model_label

Grid = Sequence[Sequence[float | None]] | NDArray[np.float64]
_OUTCOME_COLOURS = {
    "done_well": "#3f8fc4",
    "done_wastefully": "#a6cee3",
    "partly_done": "#b9c0ca",
    "recovered": "#f2b64f",
    "failed": "#b2182b",
}
_MARGIN_COLOURS = [[0, "#b2182b"], [0.5, "#f9c9b4"], [0.5, "#eef5fa"], [1, "#3f8fc4"]]  # with a step at zero
_NOT_USEFUL_COLOUR = "rgba(176,182,190,0.85)"


def in_unit(value: float | None, unit: DisplayUnit) -> float | None:
    """Convert a value from SI to a display unit."""
    return None if value is None else value / unit.scale


class PlaneView:
    """A map's plane in display units, on which traces are drawn."""

    def __init__(self, plane: Plane | TransferPlane, units: Mapping[str, DisplayUnit]) -> None:
        self._x, self._y, self._units = plane.x, plane.y, units

    def convert(self, x: ArrayLike, y: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        return self._convert(self._x, x), self._convert(self._y, y)

    def locate(self, points: Sequence[Mapping[str, float]]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the coordinates of points that are given as values of all variables."""
        return self.convert([point[self._x.key] for point in points], [point[self._y.key] for point in points])

    def heat_map(self, grid: Grid, colours: list[Any], **options: Any) -> Trace:
        # A discrete variable repeats its values along the axis, and a heat map needs them to be unique.
        x, y = self.convert(self._x.values, self._y.values)
        (x, columns), (y, rows) = np.unique(x, return_index=True), np.unique(y, return_index=True)
        return charts.heatmap(x, y, np.array(grid, float)[np.ix_(rows, columns)], colours, **options)

    def boundary(self, margins: Grid, name: str = "boundary") -> list[Trace]:
        """Draw the pass/fail boundary, if it crosses the plane. A margin of zero passes, and an unknown one fails."""
        nodes = self.heat_map(margins, [])
        known = np.nan_to_num(nodes["z"], nan=-1.0)
        return (
            [charts.contour_line(name, nodes["x"], nodes["y"], known, -1e-12)] if known.min() < 0 <= known.max() else []
        )

    def numbered(self, name: str, runs: Sequence[ProposedRun]) -> Trace:
        x, y = self.locate([run.values for run in runs])
        edge, numbers = {"color": charts.NAVY, "width": 1}, [str(n + 1) for n in range(len(runs))]
        marks = charts.dots(name, x, y, "#ffd23f", [run.name for run in runs], size=15, line=edge)
        return marks | {"mode": "markers+text", "text": numbers, "textfont": {"size": 9}}

    def chart(self, traces: Sequence[Trace]) -> Chart:
        return charts.chart(traces, self._axis(self._x), self._axis(self._y))

    def _convert(self, axis: PlaneAxis, values: ArrayLike) -> NDArray[np.float64]:
        return np.array(values, np.float64) / self._units[axis.key].scale

    def _axis(self, axis: PlaneAxis) -> dict[str, Any]:
        values = self._convert(axis, axis.values)
        return charts.axis(axis.key, self._units[axis.key].name, range=[values.min(), values.max()])


def region(mapped: MapDocument, policy: str) -> Chart:
    """Draw a policy's acceptance region. All policies use the colour scale of the policy under study."""
    assert mapped.plane
    plane, is_candidate = mapped.plane, mapped.policies[policy].role == "candidate"
    view, grid = PlaneView(plane, mapped.variable_units), plane.policies[policy]
    limit = float(np.quantile(np.nan_to_num(np.abs(np.array(plane.policies[CANDIDATE].margin, float))), 0.9)) or 1.0
    traces = [view.heat_map(grid.margin, _MARGIN_COLOURS, zmin=-limit, zmax=limit)]
    if (is_not_useful := np.array(grid.safe) > np.array(grid.useful)).any():
        grey = [[0, _NOT_USEFUL_COLOUR], [1, _NOT_USEFUL_COLOUR]]
        traces.append(view.heat_map(np.where(is_not_useful, 1.0, np.nan), grey, showscale=False, hoverinfo="skip"))
        traces.append(charts.swatch("not useful", _NOT_USEFUL_COLOUR))
    traces += view.boundary(grid.margin)
    x, y = view.convert(plane.overlay.x, plane.overlay.y)
    violated = np.array(plane.overlay.violated, bool) & is_candidate  # the overlay has only that policy's results
    traces.append(charts.dots("samples", x[~violated], y[~violated], charts.NAVY, size=3, opacity=0.5))
    if violated.any():
        traces.append(charts.dots("violations", x[violated], y[violated], "#000", size=6, symbol="x"))
    if is_candidate and mapped.candidates:
        traces.append(view.numbered("candidates", mapped.candidates))
    return view.chart(traces)


def sweep(mapped: MapDocument, swept: Sweep) -> Chart:
    """Draw the margin against one variable, on the same scale as the other sweeps."""
    margins = [margin for other in mapped.sensitivity for margin in other.margins if margin is not None]
    low, high = min([0.0, *margins]), max([0.0, *margins])
    padding, unit = 0.08 * (high - low) or 1.0, mapped.unit_of(swept.key, swept.unit)
    line = charts.curve("", np.array(swept.values) / unit.scale, np.array(swept.margins, float))
    return charts.chart(
        [line | {"mode": "lines+markers", "marker": {"size": 4}}],
        {"ticksuffix": f" {unit.name}".rstrip(), "nticks": 5},
        {"range": [low - padding, high + padding]},
        shapes=[charts.rule("y", 0)],
        margin={"l": 44, "r": 10, "t": 4, "b": 22},
    )


def outcomes(policies: Mapping[str, PolicyResult]) -> Chart:
    """Draw a stacked bar of each policy's outcomes."""
    traces = []
    for outcome, colour in _OUTCOME_COLOURS.items():
        shares = [100 * policy.outcomes[outcome] / policy.episode_count for policy in policies.values()]
        counts = [f"{policy.outcomes[outcome]} of {policy.episode_count}" for policy in policies.values()]
        labels = {"name": outcome.replace("_", " "), "showlegend": True, "hovertext": counts, "hoverinfo": "text+name"}
        traces.append(charts.bars(shares, list(range(len(policies))), colour, orientation="h", **labels))
    margin = {"l": 52, "r": 24, "t": 28, "b": 20}
    percent = {"range": [0, 100], "ticksuffix": " %"}
    return charts.chart(traces, percent, charts.rows_axis(list(policies)), barmode="stack", margin=margin)
