"""What the pages of posteriors and validations draw."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinrig.report import charts
from twinrig.report.charts import Chart
from twinrig.report.plots import packed_line

Stored = Mapping[str, Any]
_PAIR_DRAWS = 500
_BINS = 24
_GUTTER = 0.1  # of a panel of the pair plot


def pairs(posterior: Stored) -> Chart:
    """Histograms on the diagonal, draws below it, and correlations above."""
    names, matrix = posterior["correlations"]["names"], posterior["correlations"]["matrix"]
    count, traces, notes, layout = len(names), [], [], {}
    draws = [np.array(posterior["draws"][name], float) for name in names]
    rows = np.unique(np.linspace(0, len(draws[0]) - 1, _PAIR_DRAWS).astype(int))
    spans = [[(n + _GUTTER / 2) / count, (n + 1 - _GUTTER / 2) / count] for n in range(count)]
    for row, name in enumerate(names):
        across, down, own = _axis_id("x", row), _axis_id("y", row), _axis_id("y", count + row)
        title = charts.axis(name, posterior["parameters"][name]["unit"] if count < 7 else "", nticks=5)
        height = spans[count - 1 - row]
        layout[_axis_key(across)] = title | {"domain": spans[row], "anchor": "free", "position": 0, "mirror": False}
        layout[_axis_key(down)] = title | {"domain": height, "anchor": "free", "position": 0, "mirror": False}
        layout[_axis_key(own)] = {"domain": height, "anchor": across, "visible": False, "fixedrange": True}
        counts, edges = np.histogram(draws[row], _BINS)
        traces.append(charts.bars((edges[1:] + edges[:-1]) / 2, counts, xaxis=across, yaxis=own))
        for column in range(row):
            cloud = charts.dots("", draws[column][rows], draws[row][rows], size=3, opacity=0.35)
            traces.append(cloud | {"xaxis": _axis_id("x", column), "yaxis": down})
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


def prediction(trace: Stored) -> dict[str, Any]:
    """The signal itself, and the same with the twin's prediction taken away."""
    times, twin = trace["time_s"], np.array(trace["twin"], float)

    def lines(less: Any, names: Mapping[str, tuple[str, str]]) -> dict[str, Any]:
        return {"lines": [packed_line(*names[key], times, np.array(trace[key], float) - less) for key in names]}

    band = {"low": ("95% band", "low"), "high": ("95% band", "high")}
    return {
        "timeline": {"start_s": times[0], "end_s": times[-1]},
        "whole": lines(0, band | {"twin": ("twin", "twin"), "measured": ("measured", "readback")}),
        "residual": lines(twin, band | {"measured": ("measured less twin", "plain")}),
    }


def discrepancy(stored: Stored, part: str) -> Chart:
    """`part` is "mean" or "sd"."""
    values, visited = np.array(stored[part], float).T, np.array(stored["visited"]).T
    x, y = np.linspace(stored["low"], stored["high"], len(values)).T
    if part == "mean":
        surface = charts.heat(x, y, values, charts.RED_TO_BLUE, zmid=0, zsmooth="best")
    else:
        surface = charts.heat(x, y, values, charts.WHITE_TO_ORANGE, zmin=0, zmax=values.max(), zsmooth="best")
    rows, columns = np.nonzero(visited)
    data = charts.dots("where there is data", x[columns], y[rows], charts.NAVY, size=3) | {"hoverinfo": "skip"}
    velocity_unit, torque_unit = stored["units"]
    return charts.chart(
        [surface, data],
        charts.axis("the twin's velocity", velocity_unit, range=x[[0, -1]]),
        charts.axis("its force" if torque_unit == "N" else "its torque", torque_unit, range=y[[0, -1]]),
    )


def regions(rows: Sequence[Stored], velocity_unit: str, limit: float | None) -> Chart:
    middles = [np.mean(row["velocity"]) for row in rows]
    traces = [
        charts.bars(middles, [row["rmse"] for row in rows], name="RMS error", showlegend=True),
        charts.dots("bias", middles, [row["bias"] for row in rows], charts.ORANGE, size=8, symbol="diamond"),
    ]
    if limit is not None:
        ends = [rows[0]["velocity"][0], rows[-1]["velocity"][1]]
        traces.append(charts.curve("tolerance, for the whole", ends, [limit, limit], charts.RED, dash="dash"))
    return charts.chart(traces, charts.axis("the twin's velocity", velocity_unit), {})


def track(found: Stored) -> dict[str, Any]:
    traces, times = found["traces"], found["traces"]["time_s"]
    ends = [0, times[-1]]

    def parameter(name: str) -> dict[str, Any]:
        own, was = traces["parameters"][name], found["parameters"][name]["posterior"]
        edges = packed_line(
            "the posterior's interval",
            "command",
            [*ends, np.nan, *ends],
            [was["low"]] * 2 + [np.nan] + [was["high"]] * 2,
        )
        band = [packed_line("95% interval", end, times, own[end]) for end in ("low", "high")]
        return {"lines": [*band, edges, packed_line("tracked", "readback", times, own["median"])]}

    alarms = [[alarm["time_s"] - found["window_s"], alarm["until_s"]] for alarm in found["alarms"]]
    limit = packed_line("alarm above", "limit", ends, [1, 1])
    return {
        "timeline": {
            "end_s": times[-1],
            "faults": [{"name": "alarm", "windows": alarms}],
            "marks": [{"name": run["data"], "at_s": run["from_s"]} for run in found["runs"][1:]],
        },
        "statistic": {"lines": [limit, packed_line("error", "plain", times, traces["statistic"])]},
        "parameters": {name: parameter(name) for name in traces["parameters"]},
    }
