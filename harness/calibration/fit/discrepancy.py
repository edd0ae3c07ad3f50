"""The model discrepancy: the systematic error of the best fit, as a Gaussian process over velocity and torque.

It is a separate term (Kennedy and O'Hagan, 2001). It is fitted after the parameters, and never changes them.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_dilation, map_coordinates

from twinrig.calibration.fit.covariance import autocorrelation_time
from twinrig.calibration.model import Floats
from twinrig.models.plants.prediction import NORMAL_95
from twinrig.record.analyses.posterior import DiscrepancyGrid
from twinrig.util.rounding import round_significant

_NODES = 33  # along each side of the grid. The data spans its middle half
_LENGTH_SCALE_NODES = 3.0


@dataclass(frozen=True)
class Discrepancy:
    low: Floats  # the grid's corners, as velocity and torque
    high: Floats
    mean: Floats
    sd: Floats
    has_data: NDArray[np.bool_]
    noise: float  # the remaining residual, as the standard deviation of a normal with the same 95% range

    def _nodes(self, operating_points: Floats) -> Floats:
        return np.asarray(np.nan_to_num((operating_points - self.low) / (self.high - self.low) * (len(self.mean) - 1)))

    def at(self, operating_points: Floats) -> tuple[Floats, Floats]:
        """Return the mean and standard deviation at each operating point. The latter keeps growing outside the grid."""
        nodes, middle = self._nodes(operating_points), (len(self.mean) - 1) / 2
        mean, sd = (map_coordinates(grid, nodes.T, order=1, mode="nearest") for grid in (self.mean, self.sd))
        return mean, sd * np.maximum(np.abs(nodes - middle).max(axis=1) / middle, 1.0)

    def is_extrapolating(self, operating_points: Floats) -> NDArray[np.bool_]:
        """Whether each operating point is more than one node away from all calibration data."""
        near = binary_dilation(self.has_data, np.ones((3, 3)))
        return np.asarray(map_coordinates(near.astype(float), np.rint(self._nodes(operating_points)).T, order=0) == 0)

    def to_stored(self, operating_points: Floats, units: list[str]) -> DiscrepancyGrid:
        """Round the grids for storage, and add the RMS discrepancy over the calibration's operating points."""
        return DiscrepancyGrid.of(
            low=self.low,
            high=self.high,
            mean=round_significant(self.mean),
            sd=round_significant(self.sd),
            has_data=self.has_data.astype(int),
            noise=self.noise,
            rms=np.sqrt(np.mean(self.at(operating_points)[0] ** 2)),
            units=units,
        )

    @classmethod
    def from_stored(cls, grid: DiscrepancyGrid) -> "Discrepancy":
        low, high, mean, sd = (np.array(values, np.float64) for values in (grid.low, grid.high, grid.mean, grid.sd))
        return cls(low, high, mean, sd, np.array(grid.has_data, bool), grid.noise)


def fit_discrepancy(operating_points: Floats, residuals: Floats) -> Discrepancy:
    """Fit the Gaussian process to residuals, averaged at the nearest node and weighted by effective sample size."""
    minimum, maximum = operating_points.min(axis=0), operating_points.max(axis=0)
    span = np.maximum(maximum - minimum, 0.1 * np.abs(operating_points).max(axis=0) + 1e-9)
    low, high = (minimum + maximum) / 2 - span, (minimum + maximum) / 2 + span
    nearest = np.rint((operating_points - low) / (high - low) * (_NODES - 1)).astype(int)
    node_of = np.ravel_multi_index(nearest.T, (_NODES,) * 2)
    counts, totals = (np.bincount(node_of, weights, _NODES**2) for weights in (None, residuals))
    has_data, variance = counts > 0, np.mean(residuals**2) + 1e-30
    grid: Floats = np.indices((_NODES, _NODES), np.float64).reshape(2, -1).T - (_NODES - 1) / 2
    quarter = (_NODES - 1) / 4

    def kernel(first: Floats, second: Floats) -> Floats:
        """Add a squared-exponential term for local structure and a linear term, whose variance is unbounded."""
        squares = np.sum((first[:, None] - second[None]) ** 2, axis=2)
        return np.asarray(np.exp(-0.5 * squares / _LENGTH_SCALE_NODES**2) + first @ second.T / quarter**2)

    noise_variances = 1 / np.maximum(counts[has_data] / autocorrelation_time(residuals), 1.0)
    cross_covariance = kernel(grid, grid[has_data])
    gains = np.linalg.solve(cross_covariance[has_data] + np.diag(noise_variances), cross_covariance.T).T
    mean = gains @ (totals[has_data] / counts[has_data])
    prior_variance = 1 + np.sum(grid**2, axis=1) / quarter**2
    posterior_variance = np.maximum(prior_variance - np.sum(gains * cross_covariance, axis=1), 0.0)
    shape, sd = (_NODES, _NODES), np.sqrt(variance * posterior_variance)
    smooth = Discrepancy(low, high, mean.reshape(shape), sd.reshape(shape), has_data.reshape(shape), 0.0)
    unexplained = residuals - smooth.at(operating_points)[0]
    return replace(smooth, noise=float(np.quantile(np.abs(unexplained), 0.95) / NORMAL_95))
