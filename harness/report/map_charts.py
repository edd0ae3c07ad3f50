"""What the pages of maps draw."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinrig.report import charts
from twinrig.report.charts import Chart, Trace

Stored = Mapping[str, Any]
_OUTCOME_COLOURS = {
    "done_well": "#3f8fc4",
    "done_wastefully": "#a6cee3",
    "partly_done": "#b9c0ca",
    "recovered": "#f2b64f",
    "failed": "#b2182b",
}
_MARGINS = [[0, "#b2182b"], [0.5, "#f9c9b4"], [0.5, "#eef5fa"], [1, "#3f8fc4"]]  # with a step at zero
_IDLE = "rgba(176,182,190,0.85)"


def region(found: Stored, policy: str) -> Chart:
    """Every policy is drawn to the candidate's scale of colour. Only its own episodes say which draws violated."""
    plane, is_candidate = found["plane"], found["policies"][policy]["role"] == "candidate"
    grid = plane["policies"][policy]
    margins = np.abs(np.array(plane["policies"]["policy"]["margin"], float))
    reach = float(np.quantile(np.nan_to_num(margins), 0.9)) or 1.0
    traces = [surface(plane, grid["margin"], _MARGINS, zmin=-reach, zmax=reach)]
    if (is_idle := np.array(grid["safe"]) > np.array(grid["useful"])).any():
        traces.append(
            surface(plane, np.where(is_idle, 1.0, np.nan), [[0, _IDLE], [1, _IDLE]], showscale=False, hoverinfo="skip")
        )
        traces.append(charts.swatch("not useful", _IDLE))
    traces += boundary(plane, grid["margin"])
    x, y = (np.array(plane["overlay"][end], float) for end in "xy")
    violated = np.array(plane["overlay"]["violated"], bool) & is_candidate
    traces.append(charts.dots("drawn worlds", x[~violated], y[~violated], charts.NAVY, size=3, opacity=0.5))
    if violated.any():
        traces.append(charts.dots("violated", x[violated], y[violated], "#000", size=6, symbol="x"))
    if is_candidate and found["candidates"]:
        traces.append(numbered("candidates", plane, found["candidates"]))
    return charts.chart(traces, side(plane["x"]), side(plane["y"]))


def surface(plane: Stored, values: Any, scale: list[Any], **more: Any) -> Trace:
    """A discrete variable repeats its values, of which a heat map can have only one each."""
    (x, columns), (y, rows) = (np.unique(plane[name]["values"], return_index=True) for name in "xy")
    return charts.heat(x, y, np.array(values, float)[np.ix_(rows, columns)], scale, **more)


def boundary(plane: Stored, margins: Any, name: str = "boundary") -> list[Trace]:
    """Nothing, if the whole plane lies on one side of it. A margin of zero is safe, and an unknown one is not."""
    nodes = surface(plane, margins, [])
    known = np.nan_to_num(nodes["z"], nan=-1.0)
    return [charts.outline(name, nodes["x"], nodes["y"], known, -1e-12)] if known.min() < 0 <= known.max() else []


def units(found: Stored) -> dict[str, str]:
    return {key: about["unit"] for key, about in found["envelope"]["variables"].items()}


def side(about: Stored) -> dict[str, Any]:
    return charts.axis(about["key"], about["unit"], range=[min(about["values"]), max(about["values"])])


def numbered(name: str, plane: Stored, candidates: Sequence[Stored]) -> Trace:
    x, y = ([one["values"][plane[end]["key"]] for one in candidates] for end in "xy")
    names, edge = [one["name"] for one in candidates], {"color": charts.NAVY, "width": 1}
    marks = charts.dots(name, x, y, "#ffd23f", names, size=15, line=edge)
    return marks | {"mode": "markers+text", "text": [str(n + 1) for n in range(len(names))], "textfont": {"size": 9}}


def sweep(row: Stored, rows: Sequence[Stored]) -> Chart:
    """To the same scale as the other sweeps."""
    margins = [margin for other in rows for margin in other["margins"] if margin is not None]
    low, high = min([0.0, *margins]), max([0.0, *margins])
    room = 0.08 * (high - low) or 1.0
    line = charts.curve("", row["values"], row["margins"]) | {"mode": "lines+markers", "marker": {"size": 4}}
    return charts.chart(
        [line],
        {"ticksuffix": f" {row['unit']}".rstrip(), "nticks": 5},
        {"range": [low - room, high + room]},
        shapes=[charts.rule("y", 0)],
        margin={"l": 44, "r": 10, "t": 4, "b": 22},
    )


def outcomes(policies: Mapping[str, Stored]) -> Chart:
    traces = []
    for outcome, colour in _OUTCOME_COLOURS.items():
        shares = [100 * policy["outcomes"][outcome] / policy["draws"] for policy in policies.values()]
        counts = [f"{policy['outcomes'][outcome]} of {policy['draws']}" for policy in policies.values()]
        named = {"name": outcome.replace("_", " "), "showlegend": True, "hovertext": counts, "hoverinfo": "text+name"}
        traces.append(charts.bars(shares, list(range(len(policies))), colour, orientation="h", **named))
    margin = {"l": 52, "r": 24, "t": 28, "b": 20}
    percent = {"range": [0, 100], "ticksuffix": " %"}
    return charts.chart(traces, percent, charts.rows_axis(list(policies)), barmode="stack", margin=margin)
