"""A smooth model of the gap between bench and simulation, which says nothing far from the runs.

It is a Student-t process: a Gaussian one whose amplitude is unknown, so that few runs give wide intervals. Its reach
and the scatter between repeats are averaged over a few values, each weighted by how well it explains the runs.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import softmax, stdtr, stdtrit

from twinrig.studies.envelope import Flags, Floats

CLASSES = ("believable", "doubtful", "contradicted", "unknown")
BELIEVABLE, DOUBTFUL, CONTRADICTED, UNKNOWN = range(4)
_REACHES = (0.15, 0.3, 0.6)  # in spans of a variable. The last is a limit: no agreement vouches for the whole envelope
_SCATTERS = (0.002, 0.03, 0.3)  # the variance between repeats, over that of the smooth part
_PRIOR_RUNS = 2  # what the amplitude that is assumed beforehand is worth
_LEAST_FAMILIARITY = 0.5


@dataclass(frozen=True)
class Forecast:
    """Of one more run at each place."""

    gap: Floats
    scale: Floats
    freedom: int
    familiarity: Floats  # 1 at a run, and 0 far from all: the share of the smooth part that the runs pin down

    @property
    def doubt(self) -> Floats:
        """Half of the 95% interval."""
        return np.asarray(self.scale * stdtrit(self.freedom, 0.975))

    @property
    def is_familiar(self) -> Flags:
        return self.familiarity >= _LEAST_FAMILIARITY

    def chance_of_reversal(self, margins: Floats) -> Floats:
        """That the bench falls on the other side of the cliff."""
        return np.asarray(stdtr(self.freedom, -np.where(margins < 0, -1, 1) * (margins + self.gap) / self.scale))


@dataclass(frozen=True)
class GapModel:
    scales: Floats  # for each variable, the change that counts as a distance of 1
    places: Floats  # of the runs whose gap was measured
    gaps: Floats
    trips: Floats  # the places of failures that simulation missed and that have no margin
    amplitude: float  # before any run

    def distances(self, values: Floats, others: Floats) -> Floats:
        return np.asarray(cdist(values / self.scales, others / self.scales))

    def forecast(self, values: Floats) -> Forecast:
        among, to_runs = self.distances(self.places, self.places), self.distances(values, self.places)
        freedom, identity, evidence, fits = _PRIOR_RUNS + len(self.gaps), np.eye(len(self.gaps)), [], []
        for reach, scatter in itertools.product(_REACHES, _SCATTERS):
            alike, across = _matern(among / reach), _matern(to_runs / reach)
            inverse = np.linalg.inv(alike + scatter * identity)
            squares = _PRIOR_RUNS * self.amplitude**2 + self.gaps @ inverse @ self.gaps
            evidence.append(0.5 * np.linalg.slogdet(inverse)[1] - 0.5 * freedom * np.log(squares))
            pinned = np.sum(across @ inverse * across, axis=1)
            fits.append((across @ inverse @ self.gaps, squares / freedom * (1 + scatter - pinned), pinned))
        weights, (means, variances, pinned) = softmax(evidence), np.array(fits).transpose(1, 0, 2)
        gap = weights @ means
        return Forecast(gap, np.sqrt(weights @ (variances + (means - gap) ** 2)), freedom, weights @ pinned)

    def classes(self, values: Floats, margins: Floats) -> NDArray[np.intp]:
        """Each world's place in CLASSES, given its simulated margin."""
        forecast, is_safe = self.forecast(values), margins >= 0
        kept = np.where(is_safe, 1, -1) * (margins + forecast.gap)
        to_trip = self.distances(values, self.trips).min(axis=1, initial=np.inf)
        cases = [
            (is_safe & (to_trip < _REACHES[0]), CONTRADICTED),
            (is_safe & (to_trip < _REACHES[1]), DOUBTFUL),
            (~forecast.is_familiar | np.isnan(margins), UNKNOWN),
            (kept > forecast.doubt, BELIEVABLE),
            (kept < -forecast.doubt, CONTRADICTED),
        ]
        return np.select([holds for holds, _ in cases], [found for _, found in cases], DOUBTFUL)


def _matern(distances: Floats) -> Floats:
    """Of order 5/2, which allows for the kinks that a least margin has better than a Gaussian would."""
    scaled = np.sqrt(5) * distances
    return np.asarray((1 + scaled + scaled**2 / 3) * np.exp(-scaled))
