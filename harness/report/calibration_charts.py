"""The charts on the pages of posteriors, validations and tracks."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from twinrig.record.analyses.posterior import DiscrepancyGrid, PosteriorDocument, PredictionTrace
from twinrig.record.analyses.track import TrackDocument
from twinrig.record.analyses.validation import VelocityRegion
from twinrig.report import charts
from twinrig.report.charts import Chart
from twinrig.report.plots import packed_line

_PAIR_DRAWS = 500
_BINS = 24
_GUTTER = 0.1  # as a share of one panel of the corner plot


def pairs(posterior: PosteriorDocument) -> Chart:
    """Draw a corner plot: histograms on the diagonal, draws below it, and correlation coefficients above it."""
    names, matrix = posterior.correlations.names, posterior.correlations.matrix
    count, traces, notes, layout = len(names), [], [], {}
    draws = [np.array(posterior.draws[name], float) for name in names]
    rows = np.unique(np.linspace(0, len(draws[0]) - 1, _PAIR_DRAWS).astype(int))
    spans = [[(n + _GUTTER / 2) / count, (n + 1 - _GUTTER / 2) / count] for n in range(count)]
    for row, name in enumerate(names):
        x_axis, y_axis, histogram_axis = _axis_id("x", row), _axis_id("y", row), _axis_id("y", count + row)
        title = charts.axis(name, posterior.parameters[name].unit if count < 7 else "", nticks=5)
        height = spans[count - 1 - row]
        layout[_axis_key(x_axis)] = title | {"domain": spans[row], "anchor": "free", "position": 0, "mirror": False}
        layout[_axis_key(y_axis)] = title | {"domain": height, "anchor": "free", "position": 0, "mirror": False}
        layout[_axis_key(histogram_axis)] = {"domain": height, "anchor": x_axis, "visible": False, "fixedrange": True}
        counts, edges = np.histogram(draws[row], _BINS)
        traces.append(charts.bars((edges[1:] + edges[:-1]) / 2, counts, xaxis=x_axis, yaxis=histogram_axis))
        for column in range(row):
            cloud = charts.dots("", draws[column][rows], draws[row][rows], size=3, opacity=0.35)
            traces.append(cloud | {"xaxis": _axis_id("x", column), "yaxis": y_axis})
            place = {"x": np.mean(spans[row]), "y": np.mean(spans[count - 1 - column])}
            notes.append(_correlation_note(matrix[row][column]) | place)
    x, y = layout.pop("xaxis"), layout.pop("yaxis")
    return charts.chart(traces, x, y, annotations=notes, bargap=0.05, **layout)


def _axis_id(letter: str, number: int) -> str:
    return f"{letter}{number + 1 if number else ''}"


def _axis_key(axis_id: str) -> str:
    return f"{axis_id[0]}axis{axis_id[1:]}"


def _correlation_note(value: float | None) -> dict[str, Any]:
    size = abs(value or 0)
    font = {"size": 11 + 11 * size, "color": charts.RED if size >= 0.8 else charts.NAVY if size >= 0.3 else charts.GREY}
    place = {"xref": "paper", "yref": "paper", "xanchor": "center", "yanchor": "middle", "showarrow": False}
    return {"text": "" if value is None else f"{value:+.2f}", "font": font, **place}


def prediction(trace: PredictionTrace) -> dict[str, Any]:
    """Draw a signal with its prediction and band, and a second plot of the residual."""
    times, twin = trace.time_s, np.array(trace.predicted, float)

    def lines(reference: ArrayLike, styles: Mapping[str, tuple[str, str]]) -> dict[str, Any]:
        values = {field: np.subtract(getattr(trace, field), reference) for field in styles}
        return {"lines": [packed_line(*styles[field], times, values[field]) for field in styles]}

    band = {"low": ("95% band", "low"), "high": ("95% band", "high")}
    return {
        "timeline": {"start_s": times[0], "end_s": times[-1]},
        "prediction": lines(0, band | {"predicted": ("twin", "twin"), "measured": ("measured", "readback")}),
        "residual": lines(twin, band | {"measured": ("measured minus twin", "plain")}),
    }


def discrepancy(grid: DiscrepancyGrid, part: Literal["mean", "sd"]) -> Chart:
    """Draw the mean or the standard deviation of the discrepancy as a heat map."""
    values, has_data = np.array(getattr(grid, part), float).T, np.array(grid.has_data).T
    x, y = np.linspace(grid.low, grid.high, len(values)).T
    if part == "mean":
        surface = charts.heatmap(x, y, values, charts.RED_TO_BLUE, zmid=0, zsmooth="best")
    else:
        surface = charts.heatmap(x, y, values, charts.WHITE_TO_ORANGE, zmin=0, zmax=values.max(), zsmooth="best")
    rows, columns = np.nonzero(has_data)
    data = charts.dots("calibration data", x[columns], y[rows], charts.NAVY, size=3) | {"hoverinfo": "skip"}
    velocity_unit, torque_unit = grid.units
    return charts.chart(
        [surface, data],
        charts.axis("predicted velocity", velocity_unit, range=x[[0, -1]]),
        charts.axis("predicted force" if torque_unit == "N" else "predicted torque", torque_unit, range=y[[0, -1]]),
    )


def regions(rows: Sequence[VelocityRegion], velocity_unit: str, limit: float | None) -> Chart:
    """Draw the RMS error and bias by velocity range."""
    centres = [np.mean(row.velocity) for row in rows]
    traces = [
        charts.bars(centres, [row.rmse for row in rows], name="RMS error", showlegend=True),
        charts.dots("bias", centres, [row.bias for row in rows], charts.ORANGE, size=8, symbol="diamond"),
    ]
    if limit is not None:
        ends = [rows[0].velocity[0], rows[-1].velocity[1]]
        traces.append(charts.curve("overall tolerance", ends, [limit, limit], charts.RED, dash="dash"))
    return charts.chart(traces, charts.axis("predicted velocity", velocity_unit), {})


def track(document: TrackDocument) -> dict[str, Any]:
    """Draw the alarm statistic and each parameter over time."""
    traces, times = document.traces, document.traces.time_s
    ends = [0, times[-1]]

    def parameter(name: str) -> dict[str, Any]:
        history, calibrated = traces.parameters[name], document.parameters[name].calibrated
        edges = packed_line(
            "calibrated interval",
            "command",
            [*ends, np.nan, *ends],
            [calibrated.low] * 2 + [np.nan] + [calibrated.high] * 2,
        )
        band = [packed_line("95% interval", end, times, getattr(history, end)) for end in ("low", "high")]
        return {"lines": [*band, edges, packed_line("tracked", "readback", times, history.median)]}

    alarms = [[alarm.time_s - document.window_s, alarm.until_s] for alarm in document.alarms]
    limit = packed_line("alarm threshold", "limit", ends, [1, 1])
    return {
        "timeline": {
            "end_s": times[-1],
            "faults": [{"name": "alarm", "windows": alarms}],
            "marks": [{"name": run.name, "at_s": run.from_s} for run in document.runs[1:]],
        },
        "statistic": {"lines": [limit, packed_line("residual", "plain", times, traces.statistic)]},
        "parameters": {name: parameter(name) for name in traces.parameters},
    }
