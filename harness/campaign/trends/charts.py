"""Charts of trends. Older points are decimated, so that a year of a hundred tests still makes a small page."""

import itertools
import math
from collections.abc import Sequence
from datetime import datetime
from statistics import median
from typing import Any

from twinrig.campaign.trends.model import MARGIN, SCENARIO_CHANGE, Series, Timeline, TrendsDocument
from twinrig.report.charts import GREY, NAVY, ORANGE, RED, Chart, bars, chart, curve, dots, rule

_RECENT_POINTS, _OLDER_BINS = 60, 30  # recent points are all drawn, and older ones are binned
_MAX_MARKERS, _MAX_LABELS, _MAX_LABEL_LENGTH = 8, 3, 18
_PURPLE = "#7a1f6e"
_MAX_TICKS = 4


def series_chart(document: TrendsDocument, timeline: Timeline, series: Series) -> Chart:
    """Draw a series of a test or a rig in its display unit. A bin is drawn by its worst point."""
    dates, is_margin, scale = _dates(document, timeline), series.kind == MARGIN, series.display_unit.scale
    typical = median(series.median)
    drawn = [
        max(indices, key=lambda index: -series.low[index] if is_margin else abs(series.median[index] - typical))
        for indices in _bins(len(series.points))
    ]
    medians, lows, highs = (
        [float(f"{column[index] / scale:.5g}") for index in drawn]
        for column in (series.median, series.low, series.high)
    )
    trace = dots("", [dates[series.points[index]] for index in drawn], medians, NAVY, size=4)
    trace |= {"mode": "lines+markers", "line": {"color": "#aab2bd", "width": 1}}
    if lows != highs:
        up, down = ([float(f"{abs(a - b):.2g}") for a, b in zip(ends, medians, strict=True)] for ends in (highs, lows))
        trace["error_y"] = {"array": up, "arrayminus": down, "color": "#7fa6d1", "thickness": 1, "width": 0}
    traces, layout = [trace], _change_markers(timeline, dates)
    if drift := series.drift:
        levels = [(drift.level - drift.slope_per_night * (drift.nights - 1)) / scale, drift.level / scale]
        traces.append(curve("", [dates[point] for point in drift.points], levels, RED if drift.flagged else ORANGE))
    if step := series.step:
        levels = [step.before / scale, step.after / scale]
        traces.append(curve("", [dates[step.point]] * 2, levels, RED if step.flagged else ORANGE, width=3))
    if is_margin:
        layout["shapes"].append(rule("y", 0))
    return chart(traces, _date_axis(dates), {"rangemode": "tozero"} if is_margin else {}, **layout)


def verdicts_chart(document: TrendsDocument, timeline: Timeline) -> Chart:
    """Draw the runs per night as bars, stacked by verdict. A bin is drawn by its mean.

    The bars are evenly spaced, since on a time scale the bars of nights that are minutes apart would hide each other.
    """
    dates, points = _dates(document, timeline), timeline.points
    bins = _bins(len(dates))
    bar_dates = [dates[indices[-1]] for indices in bins]
    traces = []
    for name, counts, colour in (
        ("failed", points.failed, RED),
        ("inconclusive", points.inconclusive, "#e0a526"),
        ("passed", points.passed, "#a9d3b6"),
    ):
        means = [round(sum(counts[index] for index in indices) / len(indices), 2) for indices in bins]
        if shown := [(date, mean) for date, mean in zip(bar_dates, means, strict=True) if mean]:
            x, y = zip(*shown, strict=True)
            traces.append(bars(x, y, colour, name=name, showlegend=True))
    distinct = sorted(set(bar_dates))
    ticks = _ticks_at(distinct[:: math.ceil(len(distinct) / _MAX_TICKS)])
    axis = {"type": "category", "categoryorder": "category ascending", **ticks}
    markers = _change_markers(timeline, [date for date, indices in zip(bar_dates, bins, strict=True) for _ in indices])
    return chart(traces, axis, {"rangemode": "tozero"}, barmode="stack", **markers)


def _dates(document: TrendsDocument, timeline: Timeline) -> list[str]:
    """Return when each point's night started, in UTC."""
    return [document.nights[index].started[:19].removesuffix(":00") for index in timeline.points.night]


def _date_axis(dates: Sequence[str]) -> dict[str, Any]:
    """Return a time axis with ticks at a few nights that are well apart."""
    starts = {date: datetime.fromisoformat(date) for date in sorted(dates)}
    ticks, spacing = [min(dates)], (starts[max(dates)] - starts[min(dates)]) / _MAX_TICKS
    for date, start in starts.items():
        if start - starts[ticks[-1]] > spacing:
            ticks.append(date)
    return {"type": "date", "hoverformat": "%Y-%m-%d %H:%M", **_ticks_at(ticks)}


def _ticks_at(dates: Sequence[str]) -> dict[str, Any]:
    """Label each date with its day, and add the year or the time where the labels would be ambiguous without it."""
    starts = [datetime.fromisoformat(date) for date in dates]
    day = "%-d %b" if starts[0].year == starts[-1].year else "%-d %b %Y"
    for label_format in (day, f"{day} %H:%M", f"{day} %H:%M:%S"):
        labels = [start.strftime(label_format) for start in starts]
        if len(set(labels)) == len(labels):
            break
    return {"tickvals": dates, "ticktext": labels}


def _bins(count: int) -> list[range]:
    older = max(count - _RECENT_POINTS, 0)
    edges = sorted({older * number // _OLDER_BINS for number in range(_OLDER_BINS)} | set(range(older, count + 1)))
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def _change_markers(timeline: Timeline, dates: Sequence[str]) -> dict[str, Any]:
    """Return the Plotly layout entries that mark the last firmware changes and scenario edits."""
    firmwares = [(one.point, one.firmware) for one in timeline.changes if one.firmware is not None][-_MAX_MARKERS:]
    edits = [one.point for one in timeline.changes if SCENARIO_CHANGE in one.changes][-_MAX_LABELS:]
    shapes = [rule("x", dates[point], _PURPLE, width=1, dash="dot") for point, _ in firmwares]
    shapes += [rule("x", dates[point], GREY, width=1, dash="dash") for point in edits]
    labels = [
        {
            "text": firmware[-_MAX_LABEL_LENGTH:],
            "x": dates[point],
            "bgcolor": "#fffc",
            "xanchor": "right" if point > 0.7 * len(dates) else "left",
            **{"yref": "paper", "y": 0, "yshift": 12 * row, "showarrow": False, "font": {"color": _PURPLE}},
        }
        for row, (point, firmware) in enumerate(firmwares[-_MAX_LABELS:])
    ]
    return {"shapes": shapes, "annotations": labels}
