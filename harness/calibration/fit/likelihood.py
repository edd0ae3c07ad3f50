"""How well a point of the prior's cube explains the recordings.

Names the parameters that the data cannot tell apart, and those that it says nothing of.
"""

import numpy as np
from scipy.sparse.csgraph import connected_components

from twinrig.calibration.fit.covariance import run_to_run_spreads, summarise
from twinrig.calibration.fit.least_squares import PRIOR_PRECISION, Fit
from twinrig.calibration.model import Floats

_VAGUE_SHARE = 0.2  # of a value or of its prior's width, as a standard deviation
_UNMOVED_SHARE = 0.7  # of the prior's deviation
_INFLATION = 5.0  # how many times wider than it would be if the others were known


class Likelihood:
    """Gaussian in the errors of real rollouts, so a ridge stays a ridge however it bends.

    Along the few directions in which the parameters move the errors, it has their estimated covariance. Along all
    others it has the largest of those variances.
    """

    def __init__(self, fit: Fit, least_spread: float = 0.0, *, correlated: bool = True) -> None:
        self.fit, point = fit, fit.point
        edges = np.cumsum([len(comparison.samples) for comparison in fit.comparisons])[:-1]
        errors, slopes = np.split(fit.errors(point[None])[0], edges), np.split(fit.slopes(point, central=True), edges)
        parts = zip(fit.comparisons, errors, slopes, strict=True)
        self._summaries = [summarise(*part, correlated=correlated) for part in parts]
        above, below = np.clip(point + 1e-6, 0, 1), np.clip(point - 1e-6, 0, 1)
        self.per_coordinate = (fit.model.values(above) - fit.model.values(below)) / (above - below)
        self.sizes = np.abs(fit.values) / self.per_coordinate  # each value, in the cube's units
        self.spreads = least_spread * self.sizes
        if len(self._summaries) > 1:
            self.spreads = np.maximum(self.spreads, run_to_run_spreads(self._summaries, np.clip(self.sizes, 0.02, 1)))
        covariances = [summary.widened(self.spreads) for summary in self._summaries]
        self._precisions = [np.linalg.inv(covariance) for covariance in covariances]
        self._largest = [np.linalg.eigvalsh(covariance).max(initial=1.0) for covariance in covariances]
        self.evaluations = 0

    @property
    def information(self) -> Floats:
        pairs = zip(self._summaries, self._precisions, strict=True)
        return np.asarray(sum(summary.slopes.T @ precision @ summary.slopes for summary, precision in pairs))

    @property
    def covariance(self) -> Floats:
        """Of the posterior, if it were Gaussian."""
        return np.asarray(np.linalg.inv(self.information + PRIOR_PRECISION * np.eye(len(self.fit.point))), np.float64)

    def __call__(self, points: Floats) -> Floats:
        """Its logarithm, which is also the posterior's, since the prior is flat in the cube."""
        inside = np.all((points > 0) & (points < 1), axis=1)
        logs = np.where(inside, 0.0, -np.inf)
        self.evaluations += int(inside.sum())
        parts = zip(self.fit.comparisons, self._summaries, self._precisions, self._largest, strict=True)
        for comparison, summary, precision, largest in parts if inside.any() else ():
            moved = comparison.errors(points[inside])
            moved -= summary.errors
            along = moved @ summary.basis
            across = np.einsum("ij,ij->i", moved, moved) - np.sum(along**2, axis=1)
            along += summary.errors @ summary.basis
            logs[inside] -= 0.5 * (np.sum(along @ precision * along, axis=1) + across / largest)
        return logs


def find_confounding(likelihood: Likelihood, points: Floats | None = None) -> tuple[list[list[str]], list[str]]:
    """It looks at the data alone: a ridge that the prior's walls cut short is a ridge all the same. The posterior's
    `points` show where the slopes at the best fit promised more than the data holds."""
    names, prior_sd = np.array(likelihood.fit.model.names), PRIOR_PRECISION**-0.5
    precision = likelihood.information + PRIOR_PRECISION * np.eye(len(names))
    covariance = likelihood.covariance
    together, alone = np.sqrt(np.diag(covariance)), np.diag(precision) ** -0.5
    is_uninformed = alone > 0.5 * prior_sd
    is_vague = together > _VAGUE_SHARE * np.clip(likelihood.sizes, 0.05 * prior_sd, prior_sd)
    is_tangled = is_vague & (together > _INFLATION * alone) & ~is_uninformed
    linked = (np.abs(covariance / np.outer(together, together)) > 0.3) & np.outer(is_tangled, is_tangled)
    count, group_of = connected_components(linked)
    if points is not None:
        is_uninformed |= (points.std(axis=0) > _UNMOVED_SHARE * prior_sd) & (np.bincount(group_of)[group_of] == 1)
    groups = [names[group_of == group].tolist() for group in range(count)]
    return [group for group in groups if len(group) > 1], names[is_uninformed].tolist()
