"""The acceptance region on a grid of two variables, found by refining the grid along the region's boundary."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import RegularGridInterpolator

from twinrig.config.units import Quantity
from twinrig.record.analyses.map import Overlay, Plane, PlaneAxis, PolicyGrid
from twinrig.studies.batch.episodes import Episodes
from twinrig.studies.envelope import Flags, Floats, ParameterSamples
from twinrig.studies.map.effort import COARSEST_CELLS, StageSizes
from twinrig.studies.sampler import Sampler
from twinrig.util.rounding import round_significant

# Takes the rows and columns of some nodes. Returns their margins, and numbers that are positive where they are useful.
Probe = Callable[[NDArray[np.intp], NDArray[np.intp]], tuple[Floats, Floats]]
_VIOLATED, _NOT_USEFUL, _ACCEPTED = range(3)
_PADDING = 0.35  # of the envelope's span, added on each side so that a boundary just outside the envelope is visible
_OVERLAY_POINTS = 600


@dataclass(frozen=True)
class Grid:
    margin: Floats  # interpolated between the simulated nodes
    usefulness: Floats
    is_simulated: Flags

    @property
    def classes(self) -> NDArray[np.intp]:
        return np.select([self.margin < 0, self.usefulness <= 0], [_VIOLATED, _NOT_USEFUL], _ACCEPTED)


def search_grid(size: int, probe: Probe, *, full: bool = False) -> Grid:
    """Classify a square grid, from coarse to fine.

    Each level starts as an interpolation of the level before. Nodes are then simulated until every change of class
    lies between two simulated nodes. An island that fits between the nodes of the coarsest level can be missed.
    """
    grid = Grid(np.zeros((size, size)), np.zeros((size, size)), np.zeros((size, size), bool))
    stride = 1 if full else 1 << max(((size - 1) // COARSEST_CELLS).bit_length() - 1, 0)
    lines = np.zeros(0, np.intp)
    while stride:
        coarser, lines = lines, np.unique(np.append(np.arange(0, size, stride), size - 1))
        nodes = np.ix_(lines, lines)
        for values in (grid.margin, grid.usefulness) if len(coarser) else []:
            interpolate = RegularGridInterpolator((coarser, coarser), values[np.ix_(coarser, coarser)])
            interpolated = interpolate(tuple(np.meshgrid(lines, lines, indexing="ij")))
            values[nodes] = np.where(grid.is_simulated[nodes], values[nodes], interpolated)
        pending = _on_boundary(grid.classes[nodes]) if len(coarser) else np.ones((len(lines),) * 2, bool)
        while (pending := pending & ~grid.is_simulated[nodes]).any():
            rows, columns = (lines[indices] for indices in np.nonzero(pending))
            grid.margin[rows, columns], grid.usefulness[rows, columns] = probe(rows, columns)
            grid.is_simulated[rows, columns] = True
            pending = _on_boundary(grid.classes[nodes])
        stride //= 2
    return grid


def _on_boundary(classes: NDArray[np.generic]) -> Flags:
    """Return whether each node has a neighbour of another class."""
    padded = np.pad(classes, 1, "edge")
    neighbours = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    return np.asarray(np.any([other != classes for other in neighbours], axis=0))


class PlaneSearch:
    """The search of the study's `plane`, or else of the plane of the two most influential variables.

    A node's margin is the worst over a few fixed samples of the other variables. They are the same for every node and
    every policy.
    """

    def __init__(self, sampler: Sampler, ranked: list[str]) -> None:
        envelope, given, sizes = sampler.envelope, sampler.study.keys.plane, StageSizes(sampler)
        keys = [given.x, given.y] if given else sorted(ranked[:2], key=envelope.keys.index)
        self._sampler, self._columns = sampler, [envelope.keys.index(key) for key in keys]
        count = sizes.samples_per_node
        _, samples = envelope.draw(sampler.rng("plane"), 4 * count)
        self._background = np.vstack([envelope.nominal, samples.values[~samples.is_out_of_range]])[:count]
        self._size = sizes.grid_nodes
        self._x = self._axis_values(self._columns[0], given.x_range if given else None)
        self._y = self._axis_values(self._columns[1], given.y_range if given else None)

    def _axis_values(self, column: int, ends: tuple[Quantity, Quantity] | None) -> Floats:
        envelope, parameter = self._sampler.envelope, self._sampler.study.job.parameters[column]
        low, high = envelope.quantiles([0.001, 0.999])[:, column]
        padding = _PADDING * (high - low)
        low, high = max(low - padding, parameter.low), min(high + padding, parameter.high)
        values: Floats = np.linspace(ends[0].value if ends else low, ends[1].value if ends else high, self._size)
        if (variable := envelope.variables[column]).is_discrete:
            choices = np.unique([value for one in variable.distributions for value in one.numbers])
            values = choices[np.argmin(np.abs(values[:, None] - choices), axis=1)]
        return values

    def search(self, policy: str) -> tuple[PolicyGrid, list[Episodes]]:
        """Return a policy's grid, and the worst episode of each simulated node."""
        sampler, count, worst = self._sampler, len(self._background), []

        def probe(rows: NDArray[np.intp], columns: NDArray[np.intp]) -> tuple[Floats, Floats]:
            values = np.tile(self._background, (len(rows), 1))
            values[:, self._columns] = np.repeat(np.stack([self._x[columns], self._y[rows]], 1), count, 0)
            numbers = np.resize(sampler.numbers("plane", count), len(values))
            episodes = sampler.simulate(ParameterSamples.of(values), numbers, "plane", policy)
            margins = np.nan_to_num(episodes.margin, posinf=1.0).reshape(-1, count)
            worst.append(episodes[count * np.arange(len(rows)) + margins.argmin(axis=1)])
            # A violation counts as useful here, because the margin already gives that boundary.
            useful = (episodes.useful | episodes.violated).reshape(-1, count).mean(axis=1)
            return margins.min(axis=1), np.where(useful >= 0.5, 1.0, -1.0)

        grid = search_grid(self._size, probe, full=sampler.study.keys.effort.search == "full")
        result = PolicyGrid.of(
            margin=round_significant(grid.margin),
            safe=(grid.margin >= 0).astype(int),
            useful=(grid.classes == _ACCEPTED).astype(int),
            simulated=grid.is_simulated.astype(int),
            episode_count=grid.is_simulated.sum() * count,
            boundary_nodes=_on_boundary(grid.margin >= 0).sum(),
        )
        return result, worst

    def summarise(self, grids: dict[str, PolicyGrid], overlay: Episodes) -> Plane:
        across, up = (self._sampler.envelope.variables[column] for column in self._columns)
        overlay = overlay[:_OVERLAY_POINTS]
        x, y = overlay.samples.values[:, self._columns].T
        return Plane(
            x=PlaneAxis.of(key=across.key, unit=across.unit, values=self._x),
            y=PlaneAxis.of(key=up.key, unit=up.unit, values=self._y),
            samples_per_node=len(self._background),
            overlay=Overlay.of(x=x, y=y, violated=overlay.violated),
            policies=grids,
        )
