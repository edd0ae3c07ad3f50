"""What the best fit still gets wrong, as a Gaussian process over the twin's velocity and torque.

It is a term of its own (Kennedy and O'Hagan, 2001), fitted after the parameters, and never changes them.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_dilation, map_coordinates

from twinrig.calibration.fit.covariance import correlation_rows
from twinrig.calibration.model import Floats
from twinrig.models.plants.prediction import NORMAL_95
from twinrig.util.rounding import shortened

_NODES = 33  # along each side of the grid, whose middle half holds the data
_LENGTH_NODES = 3.0


@dataclass(frozen=True)
class Discrepancy:
    low: Floats  # the grid's corners, as velocity and torque
    high: Floats
    mean: Floats
    sd: Floats
    visited: NDArray[np.bool_]
    noise: float  # what is left, as the deviation of a normal variable with the same 95% range

    def _nodes(self, places: Floats) -> Floats:
        return np.asarray(np.nan_to_num((places - self.low) / (self.high - self.low) * (len(self.mean) - 1)))

    def at(self, places: Floats) -> tuple[Floats, Floats]:
        """Its mean and deviation, for rows of velocity and torque. Beyond the grid the deviation goes on growing."""
        nodes, middle = self._nodes(places), (len(self.mean) - 1) / 2
        mean, sd = (map_coordinates(grid, nodes.T, order=1, mode="nearest") for grid in (self.mean, self.sd))
        return mean, sd * np.maximum(np.abs(nodes - middle).max(axis=1) / middle, 1.0)

    def is_extrapolating(self, places: Floats) -> NDArray[np.bool_]:
        near = binary_dilation(self.visited, np.ones((3, 3)))
        return np.asarray(map_coordinates(near.astype(float), np.rint(self._nodes(places)).T, order=0) == 0)

    def stored(self) -> dict[str, Any]:
        return asdict(self) | {"mean": shortened(self.mean), "sd": shortened(self.sd), "visited": 1 * self.visited}

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> "Discrepancy":
        low, high, mean, sd = (np.array(stored[name], np.float64) for name in ("low", "high", "mean", "sd"))
        return cls(low, high, mean, sd, np.array(stored["visited"], bool), stored["noise"])


def fit_discrepancy(places: Floats, errors: Floats) -> Discrepancy:
    """Errors are averaged at the nearest node, and weigh as the independent samples that they are worth."""
    least, most = places.min(axis=0), places.max(axis=0)
    span = np.maximum(most - least, 0.1 * np.abs(places).max(axis=0) + 1e-9)
    low, high = (least + most) / 2 - span, (least + most) / 2 + span
    node_of = np.ravel_multi_index(np.rint((places - low) / (high - low) * (_NODES - 1)).astype(int).T, (_NODES,) * 2)
    counts, totals = (np.bincount(node_of, weights, _NODES**2) for weights in (None, errors))
    visited, variance = counts > 0, np.mean(errors**2) + 1e-30
    grid: Floats = np.indices((_NODES, _NODES), np.float64).reshape(2, -1).T - (_NODES - 1) / 2
    quarter = (_NODES - 1) / 4

    def kernel(first: Floats, second: Floats) -> Floats:
        """Bumps near the data, and a slope whose doubt grows without end."""
        squares = np.sum((first[:, None] - second[None]) ** 2, axis=2)
        return np.asarray(np.exp(-0.5 * squares / _LENGTH_NODES**2) + first @ second.T / quarter**2)

    doubts = 1 / np.maximum(counts[visited] / correlation_rows(errors), 1.0)
    crossed = kernel(grid, grid[visited])
    gains = np.linalg.solve(crossed[visited] + np.diag(doubts), crossed.T).T
    mean = gains @ (totals[visited] / counts[visited])
    left = np.maximum(1 + np.sum(grid**2, axis=1) / quarter**2 - np.sum(gains * crossed, axis=1), 0.0)
    shape, sd = (_NODES, _NODES), np.sqrt(variance * left)
    smooth = Discrepancy(low, high, mean.reshape(shape), sd.reshape(shape), visited.reshape(shape), 0.0)
    return replace(smooth, noise=float(np.quantile(np.abs(errors - smooth.at(places)[0]), 0.95) / NORMAL_95))
