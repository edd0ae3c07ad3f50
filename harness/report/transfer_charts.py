"""What the page of a transferability map draws."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from twinrig.report import charts, map_charts
from twinrig.report.charts import Chart, Trace

Stored = Mapping[str, Any]
_CLASS_COLOURS = {"believable": "#9ccbe6", "doubtful": "#f9d98b", "contradicted": "#e58a80", "unknown": "#eceff3"}
_RUN_MARKS = {
    "passed": (charts.NAVY, "circle"),
    "failed, as foreseen": (charts.NAVY, "x"),
    "missed failure": (charts.RED, "x"),
}


def classes(found: Stored) -> Chart:
    plane, count = found["plane"], len(found["plane"]["classes"])
    colours = [_CLASS_COLOURS[name] for name in plane["classes"]]
    steps = [[(n + end) / count, colour] for n, colour in enumerate(colours) for end in (0, 1)]
    quiet = {"showscale": False, "hoverinfo": "x+y"}
    traces = [map_charts.surface(plane, plane["class"], steps, zmin=-0.5, zmax=count - 0.5, **quiet)]
    traces += [charts.swatch(name, colour) for name, colour in zip(plane["classes"], colours, strict=True)]
    traces += map_charts.boundary(plane, plane["margin"], "simulated cliff")
    traces += [map_charts.numbered("to run next", plane, found["candidates"])] if found["candidates"] else []
    return charts.chart([*traces, *_runs(found)], map_charts.side(plane["x"]), map_charts.side(plane["y"]))


def gap(found: Stored) -> Chart:
    plane = found["plane"]
    reach = float(np.nan_to_num(np.abs(np.array(plane["gap"], float))).max()) or 1.0
    traces = [map_charts.surface(plane, plane["gap"], charts.RED_TO_BLUE, zmin=-reach, zmax=reach, hoverongaps=False)]
    traces += [*map_charts.boundary(plane, plane["margin"], ""), *(run | {"showlegend": False} for run in _runs(found))]
    return charts.chart(traces, map_charts.side(plane["x"]), map_charts.side(plane["y"]))


def _runs(found: Stored) -> list[Trace]:
    traces = []
    for number, (name, (colour, symbol)) in enumerate(_RUN_MARKS.items()):
        if runs := [run for run in found["runs"] if bool(run["failures"]) + bool(run["missed"]) == number]:
            x, y = ([run["values"][found["plane"][side]["key"]] for run in runs] for side in "xy")
            hover, edge = [f"{run['scenario']} ({run['source']})" for run in runs], {"color": "#fff", "width": 1}
            traces.append(charts.dots(name, x, y, colour, hover, size=10, symbol=symbol, line=edge))
    return traces


def margins(found: Stored) -> Chart:
    """On the diagonal, a model was right. Below zero on one axis alone, it was on the wrong side of the cliff."""
    traces, known = [], [0.0]
    for number, model in enumerate(found["models"]):
        runs = [run for run in found["runs"] if None not in (run["margin"], run["margins"][model])]
        x, y = [run["margins"][model] for run in runs], [run["margin"] for run in runs]
        colour, hover = charts.colour_of(number), [run["scenario"] for run in runs]
        traces.append(charts.dots(model, x, y, colour, hover, size=8, symbol="circle-open" if number else "circle"))
        known += x + y
    ends = [min(known), max(known)]
    return charts.chart(
        [charts.curve("", ends, ends, charts.GREY, dash="dot"), *traces],
        charts.axis("simulated margin"),
        charts.axis("margin on the rig"),
        shapes=[charts.rule(along, 0, width=1) for along in "xy"],
    )
