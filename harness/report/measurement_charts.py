"""The charts of a run's measurements: Bode plots, fitted lines, order spectra, maps over a grid, and drift."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from twinrig.analysis import frequency
from twinrig.analysis.curves import Line
from twinrig.analysis.judge.measurements import Measurer
from twinrig.analysis.judge.passes import windows_of
from twinrig.analysis.judge.temporal import Values
from twinrig.analysis.summary import display_unit_of
from twinrig.config.expressions import parse_value
from twinrig.config.units import DisplayUnit
from twinrig.record.reader import RunFolder
from twinrig.record.result import MeasurementResult, Series
from twinrig.report import charts
from twinrig.report.charts import Chart
from twinrig.report.plots import downsample
from twinrig.schema.measurement import FREQUENCY_KINDS
from twinrig.util.errors import NotMeasurable

_MAX_POINTS = 2000  # in one trace
_MAX_MEASUREMENTS = 24  # that are drawn


class Figure(NamedTuple):
    title: str
    chart: Chart
    size: str = "medium"


def figures_of(record: RunFolder, measurements: list[MeasurementResult]) -> Iterator[Figure]:
    """Yield the charts of the measurements that have one, those that did not pass first."""
    for one in sorted(measurements, key=lambda one: one.passed is not False)[:_MAX_MEASUREMENTS]:
        if one.series:
            yield _series_figure(record, one, one.series)
        if record.plan.reduction:  # a curve is fitted to every tick of its window
            continue
        with contextlib.suppress(NotMeasurable):
            yield from _curve_figures(record, one)


def _curve_figures(record: RunFolder, one: MeasurementResult) -> Iterator[Figure]:
    if one.kind not in (*FREQUENCY_KINDS, "slope", "order") or not (windows := windows_of(record, one)):
        return
    is_worst = one.series and one.has_limits
    index = one.series.values.index(one.value) if one.series and is_worst else 0
    title = one.name + (f", {'worst' if is_worst else 'first'} pass" if one.series else "")
    measurer = Measurer(record, one).select(windows[index])
    x_unit, y_unit = (
        one.display_unit(parse_value(text, record.running.units).unit)
        for text in (one.against or "time", one.expression)
    )
    if one.kind == "slope":
        yield Figure(
            title, line_chart(measurer.line(), (one.shown("against") or "time", x_unit), (one.shown(), y_unit))
        )
    elif one.kind == "order":
        ripple = measurer.ripple()
        title += f": {one.per_turn or ripple.largest_order():.3g} per turn"
        yield Figure(title, order_chart(*ripple.spectrum(), one.shown(), y_unit))
    else:
        response, marked_hz = measurer.response(), None
        with contextlib.suppress(NotMeasurable):
            marked_hz = measurer.feature().frequency_hz
        what = "loop gain" if one.kind.endswith("_margin") else f"{one.shown()} / {one.shown('input')}"
        yield Figure(f"{title}: {what}", bode_chart(response, marked_hz), "tall")


def bode_chart(response: frequency.FrequencyResponse, marked_hz: float | None) -> Chart:
    """Return gain, phase and coherence above each other. Points with poor coherence are grey."""
    rows = {
        "y": (20 * np.log10(response.gain), charts.axis("gain", "dB", domain=[0.56, 1])),
        "y2": (np.degrees(response.phase_rad), charts.axis("phase", "deg", domain=[0.22, 0.52])),
        "y3": (response.coherence, charts.axis("coherence", domain=[0, 0.17], range=[0, 1.1])),
    }
    traces = []
    for name, (values, _) in rows.items():
        traces.append(charts.curve("", response.frequencies_hz, values, charts.GREY, width=1) | {"yaxis": name})
        traces.append(charts.curve("", response.frequencies_hz, np.where(response.is_coherent, values, np.nan)))
        traces[-1]["yaxis"] = name
    shapes = [charts.rule("x", marked_hz, charts.ORANGE, dash="dash")] if marked_hz else []
    x_axis = charts.axis("frequency", "Hz", type="log", anchor="y3")
    return charts.chart(traces, x_axis, rows["y"][1], yaxis2=rows["y2"][1], yaxis3=rows["y3"][1], shapes=shapes)


def line_chart(line: Line, x: tuple[str, DisplayUnit], y: tuple[str, DisplayUnit]) -> Chart:
    some, ends = slice(None, None, len(line.x) // _MAX_POINTS + 1), np.array([line.x.min(), line.x.max()])
    traces = [
        charts.dots("", line.x[some] / x[1].scale, line.y[some] / y[1].scale, size=6 if len(line.x) < 100 else 3),
        charts.curve("", ends / x[1].scale, (line.intercept + line.slope * ends) / y[1].scale, charts.ORANGE),
    ]
    return charts.chart(traces, charts.axis(x[0], x[1].name), charts.axis(y[0], y[1].name))


def order_chart(orders: Values, amplitudes: Values, name: str, unit: DisplayUnit) -> Chart:
    size = len(orders) // _MAX_POINTS + 1
    peaks = np.arange(0, len(orders) - size + 1, size)
    peaks += amplitudes[: len(peaks) * size].reshape(-1, size).argmax(axis=1)
    trace = charts.curve("", orders[peaks], amplitudes[peaks] / unit.scale)
    return charts.chart([trace], charts.axis("cycles in one turn", type="log"), charts.axis(name, unit.name))


def map_chart(x: Values, y: Values, values: Values, x_title: str, y_title: str) -> Chart:
    """Return a heat map with a number in each cell. Values at the same point are averaged."""
    (xs, columns), (ys, rows) = np.unique(x, return_inverse=True), np.unique(y, return_inverse=True)
    sums, counts = np.zeros((2, len(ys), len(xs)))
    np.add.at(sums, (rows, columns), values)
    np.add.at(counts, (rows, columns), 1)
    numbers = {"texttemplate": "%{z:.3g}"} if sums.size <= 100 else {}
    trace = charts.heatmap(xs, ys, sums / np.where(counts, counts, np.nan), charts.WHITE_TO_ORANGE, **numbers)
    return charts.chart([trace], charts.axis(x_title), charts.axis(y_title))


def _series_figure(record: RunFolder, one: MeasurementResult, series: Series) -> Figure:
    assert record.plan.procedure
    procedure, unit = record.plan.procedure, display_unit_of(one)
    values, axes = np.array(series.values, float) / unit.scale, []
    for name, levels in series.variables.items():
        own = procedure.display_unit(procedure.units[name])
        axes.append((f"{name} ({own.name})" if own.name else name, np.array(levels) / own.scale))
    title = f"{one.name} ({unit.name})" if unit.name else one.name
    if len(axes) == 2:
        return Figure(title, map_chart(axes[0][1], axes[1][1], values, axes[0][0], axes[1][0]), "square")
    is_by_cycle = len(set(series.cycles)) == len(series.cycles)
    counted = ("cycle", np.array(series.cycles)) if is_by_cycle else ("pass", np.arange(1, len(values) + 1))
    x_title, x = axes[0] if len(axes) == 1 else counted
    kept = downsample(values, _MAX_POINTS)
    limits = [charts.rule("y", limit / unit.scale) for limit in (one.min, one.max) if limit is not None]
    trace = charts.dots("", x[kept], values[kept], size=6 if len(kept) < 200 else 3)
    return Figure(title, charts.chart([trace], charts.axis(x_title), charts.axis(unit.name), shapes=limits))
