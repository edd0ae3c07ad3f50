"""The marks that charts share, in Plotly's terms. The page's script makes text of every label."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from twinrig.util.documents import plain

Chart = dict[str, Any]
Trace = dict[str, Any]
NAVY, BLUE, ORANGE, RED, GREY = "#12284c", "#14508f", "#e4572e", "#bb1f26", "#8a94a3"
RED_TO_BLUE = [[0, "#b2182b"], [0.25, "#ef8a62"], [0.5, "#f7f7f7"], [0.75, "#92c5de"], [1, "#3f8fc4"]]
WHITE_TO_ORANGE = [[0, "#ffffff"], [1, "#d9730d"]]
SERIES_COLOURS = ["#e69f00", "#8e5bd0", "#009e8e", "#d5508a", "#7a9a01", "#3d8fd9"]


def colour_of(number: int) -> str:
    return SERIES_COLOURS[(number - 1) % len(SERIES_COLOURS)] if number else NAVY


def chart(traces: Sequence[Trace], x: Mapping[str, Any], y: Mapping[str, Any], **layout: Any) -> Chart:
    has_legend = any(trace.get("showlegend") for trace in traces)
    return dict(plain({"traces": traces, "layout": {"xaxis": x, "yaxis": y, "showlegend": has_legend, **layout}}))


def axis(name: str = "", unit: str = "", **more: Any) -> dict[str, Any]:
    return {"title": {"text": f"{name} ({unit})" if unit else name, "font": {"size": 11}, "standoff": 4}, **more}


def rows_axis(names: Sequence[str]) -> dict[str, Any]:
    """One row for each name, from the top."""
    return {"tickvals": list(range(len(names))), "ticktext": names, "range": [len(names) - 0.5, -0.5]}


def dots(name: str, x: ArrayLike, y: ArrayLike, colour: str = BLUE, hover: Any = None, **marker: Any) -> Trace:
    """With no name, it has no place in the legend."""
    shown = {"hovertext": hover, "hoverinfo": "text"} if hover else {"hoverinfo": "x+y"}
    marker = {"color": colour, "size": 6, **marker}
    return {"name": name, "showlegend": bool(name), "x": x, "y": y, "mode": "markers", "marker": marker, **shown}


def swatch(name: str, colour: str) -> Trace:
    """Only an entry in the legend."""
    return dots(name, [math.nan], [math.nan], colour, size=11, symbol="square", line={"color": GREY, "width": 0.5})


def curve(name: str, x: ArrayLike, y: ArrayLike, colour: str = BLUE, **line: Any) -> Trace:
    line = {"color": colour, "width": 1.6, **line}
    return {"name": name, "showlegend": bool(name), "x": x, "y": y, "mode": "lines", "line": line}


def bars(x: ArrayLike, y: ArrayLike, colour: Any = BLUE, **more: Any) -> Trace:
    return {"type": "bar", "x": x, "y": y, "marker": {"color": colour}, "showlegend": False, "hoverinfo": "x+y", **more}


def heat(x: ArrayLike, y: ArrayLike, z: ArrayLike, scale: list[Any], **more: Any) -> Trace:
    """`z` has a row for each y."""
    key = {"thickness": 10, "outlinewidth": 0, "exponentformat": "SI", "xpad": 4, "ypad": 0}
    return {"type": "heatmap", "x": x, "y": y, "z": z, "colorscale": scale, "colorbar": key, "name": "", **more}


def outline(
    name: str, x: ArrayLike, y: ArrayLike, z: ArrayLike, level: float, colour: str = NAVY, **line: Any
) -> Trace:
    contours = {"start": level, "end": level, "size": 1, "coloring": "none"}
    trace = {"type": "contour", "name": name, "x": x, "y": y, "z": z, "contours": contours, "autocontour": False}
    return trace | {"line": {"color": colour, "width": 1.8, **line}, "showlegend": bool(name), "hoverinfo": "skip"}


def rule(along: str, at: float | str, colour: str = RED, **line: Any) -> dict[str, Any]:
    """A line right across the chart, where `along` ("x" or "y") has that value."""
    across = "y" if along == "x" else "x"
    ends = {f"{along}0": at, f"{along}1": at, f"{across}0": 0, f"{across}1": 1, f"{across}ref": "paper"}
    return {"type": "line", "line": {"color": colour, "width": 1.5, **line}, **ends}
