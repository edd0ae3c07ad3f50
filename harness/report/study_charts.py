"""What the pages of tunings and of the shipped experiments draw."""

import math
from collections.abc import Mapping
from typing import Any

from twinrig.report import charts
from twinrig.report.charts import Chart

Stored = Mapping[str, Any]


def search(tuning: Stored, check: str | None = None) -> Chart:
    """Each seed's best so far, on its own draws: the tail of a check's margin, or else of the objective."""
    traces = []
    for number, seed in enumerate(tuning["seeds"]):
        values = [score["tail_margins"][check] if check else score["tail_objective"] for score in seed["history"]]
        line = charts.curve(f"seed {number + 1}", list(range(len(values))), values, charts.colour_of(number))
        traces.append(line | {"mode": "lines+markers", "marker": {"size": 4}})
    if check:
        ends, reserve = [0, max(len(trace["x"]) for trace in traces) - 1], tuning["checks"][check]["reserve"]
        traces.append(charts.curve("reserve", ends, [reserve] * 2, charts.RED, dash="dash"))
    return charts.chart(traces, charts.axis("generation", tickformat="d"), {})


def clearances(twin: Stored, twins: Mapping[str, Stored]) -> Chart:
    """To the same scale as the other twins."""
    every = [value for one in twins.values() for key in ("believed_m", "real_m") for value in one["sample"][key]]
    sample, ends = twin["sample"], [min(every) - 0.2, max(every) + 0.2]
    traces = [
        charts.dots("in the twin", sample["friction"], sample["believed_m"], charts.ORANGE, size=4),
        charts.dots("in the simulated reality", sample["friction"], sample["real_m"], charts.NAVY, size=4),
    ]
    height = charts.axis("clearance", "m", range=ends)
    return charts.chart(traces, charts.axis("friction"), height, shapes=[charts.rule("y", 0)])


def areas(groups: Mapping[str, Stored]) -> Chart:
    predictors, traces = list(next(iter(groups.values()))["areas"]), []
    for number, name in enumerate(predictors):
        own = [group["areas"][name] for group in groups.values()]
        rows = [row + 0.22 * (number - (len(predictors) - 1) / 2) for row in range(len(own))]
        colour = charts.colour_of(number)
        x = [end for area in own for end in (area["low"], area["high"], math.nan)]
        traces.append(charts.curve("", x, [row for row in rows for _ in range(3)], colour) | {"hoverinfo": "x"})
        traces.append(charts.dots(name, [area["estimate"] for area in own], rows, colour, size=8) | {"hoverinfo": "x"})
    across, down = charts.axis("area under the ROC curve"), charts.rows_axis(list(groups))
    return charts.chart(traces, across, down | {"showgrid": False}, shapes=[charts.rule("x", 0.5, charts.GREY)])
