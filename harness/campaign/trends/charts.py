"""Charts over nights, thinned so that a year of a hundred tests still makes a small page."""

import itertools
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from twinrig.report.charts import GREY, NAVY, ORANGE, RED, Chart, bars, chart, curve, dots, rule

_WHOLE_NIGHTS, _STRETCHES = 60, 30  # the last nights are all drawn, and earlier ones by the worst of each stretch
_MOST_MARKS, _NAMED_MARKS, _NAME_LETTERS = 8, 3, 18
_PURPLE = "#7a1f6e"
_DATES = {"type": "date", "tickformat": "%e %b", "hoverformat": "%Y-%m-%d %H:%M", "nticks": 7}

Part = Mapping[str, Any]


def figure(document: Part, owner: Part, series: Part) -> Chart:
    """`owner` is the test or the rig that has the series."""
    dates, is_margin = _dates(document, owner), series["kind"] == "margin"
    usual = median(series["middle"])
    kept = [
        max(stretch, key=lambda n: -series["low"][n] if is_margin else abs(series["middle"][n] - usual))
        for stretch in _stretches(len(series["points"]))
    ]
    middle, low, high = ([float(f"{series[key][n]:.5g}") for n in kept] for key in ("middle", "low", "high"))
    trace = dots("", [dates[series["points"][n]] for n in kept], middle, NAVY, size=4)
    trace |= {"mode": "lines+markers", "line": {"color": "#aab2bd", "width": 1}}
    if low != high:
        up, down = ([float(f"{abs(a - b):.2g}") for a, b in zip(ends, middle, strict=True)] for ends in (high, low))
        trace["error_y"] = {"array": up, "arrayminus": down, "color": "#7fa6d1", "thickness": 1, "width": 0}
    traces, marks = [trace], _marks(owner, dates)
    if drift := series["drift"]:
        ends = [drift["level"] - drift["slope_per_night"] * (drift["nights"] - 1), drift["level"]]
        traces.append(curve("", [dates[at] for at in drift["points"]], ends, RED if drift["flagged"] else ORANGE))
    if step := series["step"]:
        colour = RED if step["flagged"] else ORANGE
        traces.append(curve("", [dates[step["point"]]] * 2, [step["before"], step["after"]], colour, width=3))
    marks["shapes"] += [rule("y", 0)] * is_margin
    return chart(traces, _DATES, {"rangemode": "tozero"} if is_margin else {}, **marks)


def verdicts(document: Part, owner: Part) -> Chart:
    """Runs a night, as the mean of each stretch."""
    dates, points = _dates(document, owner), owner["points"]
    stretches = _stretches(len(dates))
    days = [dates[stretch[-1]][:10] for stretch in stretches]
    traces = []
    for key, colour in (("failed", RED), ("undelivered", "#e0a526"), ("passed", "#a9d3b6")):
        means = [round(sum(points[key][n] for n in stretch) / len(stretch), 2) for stretch in stretches]
        if shown := [(day, mean) for day, mean in zip(days, means, strict=True) if mean]:
            x, y = zip(*shown, strict=True)
            traces.append(bars(x, y, colour, name=key, showlegend=True, width=0.8 * 86_400_000))
    return chart(traces, _DATES, {"rangemode": "tozero"}, barmode="stack", **_marks(owner, dates))


def _dates(document: Part, owner: Part) -> list[str]:
    return [document["nights"][number]["began"][:16] for number in owner["points"]["night"]]


def _stretches(count: int) -> list[range]:
    early = max(count - _WHOLE_NIGHTS, 0)
    edges = sorted({early * number // _STRETCHES for number in range(_STRETCHES)} | set(range(early, count + 1)))
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def _marks(owner: Part, dates: Sequence[str]) -> dict[str, Any]:
    flashed = [change for change in owner["changes"] if change["firmware"] is not None][-_MOST_MARKS:]
    edited = [change for change in owner["changes"] if "the scenario" in change["changes"]][-_NAMED_MARKS:]
    shapes = [rule("x", dates[change["point"]], _PURPLE, width=1, dash="dot") for change in flashed]
    shapes += [rule("x", dates[change["point"]], GREY, width=1, dash="dash") for change in edited]
    names = [
        {
            "text": change["firmware"][-_NAME_LETTERS:],
            "x": dates[change["point"]],
            "bgcolor": "#fffc",
            "xanchor": "right" if change["point"] > 0.7 * len(dates) else "left",
            **{"yref": "paper", "y": 0, "yshift": 12 * row, "showarrow": False, "font": {"color": _PURPLE}},
        }
        for row, change in enumerate(flashed[-_NAMED_MARKS:])
    ]
    return {"shapes": shapes, "annotations": names}
