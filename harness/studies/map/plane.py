"""The acceptance region in the plane of two variables.

Classifies a grid while simulating little more than its boundary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import RegularGridInterpolator

from twinrig.studies.batch.episodes import Episodes
from twinrig.studies.envelope import Flags, Floats, ParameterSamples
from twinrig.studies.map.sampler import Sampler
from twinrig.util.rounding import shortened

# For rows and columns of the grid: each node's margin, and a number that is above 0 if it is useful.
Probe = Callable[[NDArray[np.intp], NDArray[np.intp]], tuple[Floats, Floats]]
_COARSE_CELLS = 16

_FINE_NODES, _COARSE_NODES = 129, 33
_COMPANIONS = 8
_REACH = 0.35  # beyond the envelope's own span, on each side, so that a cliff just outside it shows


@dataclass(frozen=True)
class Grid:
    margin: Floats  # between simulated nodes it is interpolated
    usefulness: Floats
    is_simulated: Flags

    @property
    def classes(self) -> NDArray[np.intp]:
        return np.select([self.margin < 0, self.usefulness <= 0], [0, 1], 2)


def search_grid(size: int, probe: Probe, *, full: bool = False) -> Grid:
    """Each finer grid starts as the coarser one's interpolation. Nodes are then simulated until every change of class
    lies between two simulated ones. An island that fits between the nodes of the coarsest grid can be missed."""
    grid = Grid(np.zeros((size, size)), np.zeros((size, size)), np.zeros((size, size), bool))
    stride = 1 if full else 1 << max(((size - 1) // _COARSE_CELLS).bit_length() - 1, 0)
    lines = np.zeros(0, np.intp)
    while stride:
        coarser, lines = lines, np.unique(np.append(np.arange(0, size, stride), size - 1))
        nodes = np.ix_(lines, lines)
        for values in (grid.margin, grid.usefulness) if len(coarser) else []:
            between = RegularGridInterpolator((coarser, coarser), values[np.ix_(coarser, coarser)])
            values[nodes] = np.where(
                grid.is_simulated[nodes], values[nodes], between(tuple(np.meshgrid(lines, lines, indexing="ij")))
            )
        wanted = at_edges(grid.classes[nodes]) if len(coarser) else np.ones((len(lines),) * 2, bool)
        while (wanted := wanted & ~grid.is_simulated[nodes]).any():
            rows, columns = (lines[places] for places in np.nonzero(wanted))
            grid.margin[rows, columns], grid.usefulness[rows, columns] = probe(rows, columns)
            grid.is_simulated[rows, columns] = True
            wanted = at_edges(grid.classes[nodes])
        stride //= 2
    return grid


def at_edges(classes: NDArray[np.generic]) -> Flags:
    """The nodes that have a neighbour of another class."""
    padded = np.pad(classes, 1, "edge")
    neighbours = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    return np.asarray(np.any([other != classes for other in neighbours], axis=0))


class Plane:
    """A node is as good as the worst of its companions: fixed draws of all else, the same for every node and policy."""

    def __init__(self, survey: Sampler, ranked: list[str]) -> None:
        envelope, given, effort = survey.envelope, survey.study.keys.plane, survey.study.keys.effort
        self._survey, self.keys = survey, [given.x, given.y] if given else sorted(ranked[:2], key=envelope.keys.index)
        self.columns = [envelope.keys.index(key) for key in self.keys]
        is_plain = len(envelope.variables) == 2 and not survey.is_random
        count = 1 if is_plain else effort.repeats or _COMPANIONS
        worlds = envelope.draw(survey.rng("plane"), 4 * count)[1]
        self._companions = np.vstack([envelope.nominal, worlds.values[~worlds.is_beyond]])[:count]
        self._size = effort.grid or (_FINE_NODES if count == 1 else _COARSE_NODES)
        ranges = [given.x_range, given.y_range] if given else [None, None]
        self._lines = [self._line(column, ends) for column, ends in zip(self.columns, ranges, strict=True)]

    def _line(self, column: int, ends: Any) -> Floats:
        knob, variable = self._survey.study.subject.knobs[column], self._survey.envelope.variables[column]
        low, high = self._survey.envelope.quantiles([0.001, 0.999])[:, column]
        low, high = max(low - _REACH * (high - low), knob.low), min(high + _REACH * (high - low), knob.high)
        line: Floats = np.linspace(ends[0].value if ends else low, ends[1].value if ends else high, self._size)
        if variable.is_discrete:
            choices = np.unique([value for one in variable.distributions for value in one.numbers])
            line = choices[np.argmin(np.abs(line[:, None] - choices), axis=1)]
        return line

    def search(self, policy: str) -> tuple[dict[str, Any], list[Episodes]]:
        """Its grid, whose rows follow y; and the worst episode of each node that was simulated."""
        survey, count, played = self._survey, len(self._companions), []

        def probe(rows: NDArray[np.intp], columns: NDArray[np.intp]) -> tuple[Floats, Floats]:
            values = np.tile(self._companions, (len(rows), 1))
            values[:, self.columns] = np.repeat(np.stack([self._lines[0][columns], self._lines[1][rows]], 1), count, 0)
            episodes = survey.play(
                ParameterSamples.of(values), np.resize(survey.numbers("plane", count), len(values)), "plane", policy
            )
            margins = np.nan_to_num(episodes.margin, posinf=1.0).reshape(-1, count)
            played.append(episodes[count * np.arange(len(rows)) + margins.argmin(axis=1)])
            # A violation is not useful either, but that boundary is the margin's.
            useful = (episodes.useful | episodes.violated).reshape(-1, count).mean(axis=1)
            return margins.min(axis=1), np.where(useful >= 0.5, 1.0, -1.0)

        grid = search_grid(self._size, probe, full=survey.study.keys.effort.search == "full")
        found = {"margin": shortened(grid.margin), "safe": 1 * (grid.margin >= 0), "useful": 1 * (grid.classes == 2)}
        found |= {"simulated": 1 * grid.is_simulated, "rollouts": int(grid.is_simulated.sum()) * count}
        return found | {"boundary_nodes": int(at_edges(grid.margin >= 0).sum())}, played

    def described(self, overlay: Episodes) -> dict[str, Any]:
        variables = self._survey.envelope.variables
        sides = {
            side: {"key": variables[column].key, "unit": variables[column].unit, "values": line}
            for side, column, line in zip("xy", self.columns, self._lines, strict=True)
        }
        x, y = overlay.worlds.values[:600, self.columns].T
        return sides | {
            "companions": len(self._companions),
            "overlay": {"x": x, "y": y, "violated": overlay.violated[:600]},
        }
