"""Builders of Plotly traces, axes and shapes. Labels are plain text, which plots.js escapes in the page."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from twinrig.util.documents import plain

# Plotly's own JSON structures.
Chart = dict[str, Any]
Trace = dict[str, Any]
NAVY, BLUE, ORANGE, RED, GREY = "#12284c", "#14508f", "#e4572e", "#bb1f26", "#8a94a3"
RED_TO_BLUE = [[0, "#b2182b"], [0.25, "#ef8a62"], [0.5, "#f7f7f7"], [0.75, "#92c5de"], [1, "#3f8fc4"]]
WHITE_TO_ORANGE = [[0, "#ffffff"], [1, "#d9730d"]]
SERIES_COLOURS = ["#e69f00", "#8e5bd0", "#009e8e", "#d5508a", "#7a9a01", "#3d8fd9"]


def colour_of(number: int) -> str:
    """Return the colour of a series. The first is navy."""
    return SERIES_COLOURS[(number - 1) % len(SERIES_COLOURS)] if number else NAVY


def chart(traces: Sequence[Trace], x: Mapping[str, object], y: Mapping[str, object], **layout: object) -> Chart:
    has_legend = any(trace.get("showlegend") for trace in traces)
    return dict(plain({"traces": traces, "layout": {"xaxis": x, "yaxis": y, "showlegend": has_legend, **layout}}))


def axis(name: str = "", unit: str = "", **options: object) -> dict[str, Any]:
    return {"title": {"text": f"{name} ({unit})" if unit else name, "font": {"size": 11}, "standoff": 4}, **options}


def rows_axis(names: Sequence[str]) -> dict[str, Any]:
    """Return a y axis with one row for each name, from the top down."""
    return {"tickvals": list(range(len(names))), "ticktext": names, "range": [len(names) - 0.5, -0.5]}


def dots(
    name: str, x: ArrayLike, y: ArrayLike, colour: str = BLUE, hover: Sequence[str] | None = None, **marker: object
) -> Trace:
    """Return a scatter trace. One with an empty name is left out of the legend."""
    tooltip = {"hovertext": hover, "hoverinfo": "text"} if hover else {"hoverinfo": "x+y"}
    marker = {"color": colour, "size": 6, **marker}
    return {"name": name, "showlegend": bool(name), "x": x, "y": y, "mode": "markers", "marker": marker, **tooltip}


def swatch(name: str, colour: str) -> Trace:
    """Return a trace that only adds an entry to the legend."""
    return dots(name, [math.nan], [math.nan], colour, size=11, symbol="square", line={"color": GREY, "width": 0.5})


def curve(name: str, x: ArrayLike, y: ArrayLike, colour: str = BLUE, **line: object) -> Trace:
    line = {"color": colour, "width": 1.6, **line}
    return {"name": name, "showlegend": bool(name), "x": x, "y": y, "mode": "lines", "line": line}


def bars(x: ArrayLike, y: ArrayLike, colour: str | Sequence[str] = BLUE, **options: object) -> Trace:
    return {
        "type": "bar",
        "x": x,
        "y": y,
        "marker": {"color": colour},
        "showlegend": False,
        "hoverinfo": "x+y",
        **options,
    }


def heatmap(x: ArrayLike, y: ArrayLike, z: ArrayLike, scale: Sequence[object], **options: object) -> Trace:
    """Return a heat map. `z` has one row for each value of `y`."""
    colour_bar = {"thickness": 10, "outlinewidth": 0, "exponentformat": "SI", "xpad": 4, "ypad": 0}
    return {
        "type": "heatmap",
        "x": x,
        "y": y,
        "z": z,
        "colorscale": scale,
        "colorbar": colour_bar,
        "name": "",
        **options,
    }


def contour_line(
    name: str, x: ArrayLike, y: ArrayLike, z: ArrayLike, level: float, colour: str = NAVY, **line: object
) -> Trace:
    """Return the contour line of `z` at `level`."""
    contours = {"start": level, "end": level, "size": 1, "coloring": "none"}
    trace = {"type": "contour", "name": name, "x": x, "y": y, "z": z, "contours": contours, "autocontour": False}
    return trace | {"line": {"color": colour, "width": 1.8, **line}, "showlegend": bool(name), "hoverinfo": "skip"}


def rule(along: str, at: float | str, colour: str = RED, **line: object) -> dict[str, Any]:
    """Return a line across the whole chart, where the axis `along` ("x" or "y") has the value `at`."""
    across = "y" if along == "x" else "x"
    ends = {f"{along}0": at, f"{along}1": at, f"{across}0": 0, f"{across}1": 1, f"{across}ref": "paper"}
    return {"type": "line", "line": {"color": colour, "width": 1.5, **line}, **ends}
