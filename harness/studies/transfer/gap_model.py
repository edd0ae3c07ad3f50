"""A regression model of the gap between the margin on a rig and the simulated margin.

It is a Student-t process: a Gaussian process with an unknown amplitude, so that few runs give wide intervals. It is
averaged over a few length scales and noise ratios, each weighted by its marginal likelihood. Far from the runs it
makes no prediction.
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
# In spans of a variable. The largest is capped so that local agreement never validates the whole envelope.
_LENGTH_SCALES = (0.15, 0.3, 0.6)
_NOISE_RATIOS = (0.002, 0.03, 0.3)  # the variance between repeated runs, over the variance of the process
_PRIOR_RUNS = 2  # the weight of the prior amplitude
_MIN_EXPLAINED = 0.5


@dataclass(frozen=True)
class Prediction:
    """The Student-t distribution of the gap of one more run, at each of some points."""

    gap: Floats
    scale: Floats
    degrees_of_freedom: int
    explained: Floats  # the share of the process variance that the runs explain: 1 at a run, and 0 far from all

    @property
    def half_width(self) -> Floats:
        """The half-width of the 95% prediction interval."""
        return np.asarray(self.scale * stdtrit(self.degrees_of_freedom, 0.975))

    @property
    def is_near_runs(self) -> Flags:
        return self.explained >= _MIN_EXPLAINED

    def reversal_probability(self, margins: Floats) -> Floats:
        """Return the probability that the rig passes where simulation fails, or fails where it passes."""
        signs = np.where(margins < 0, -1, 1)
        return np.asarray(stdtr(self.degrees_of_freedom, -signs * (margins + self.gap) / self.scale))


@dataclass(frozen=True)
class GapModel:
    scales: Floats  # for each variable, the change that counts as a distance of 1
    points: Floats  # of the runs that have a gap
    gaps: Floats
    trips: Floats  # the points of failures that simulation missed, and that have no margin
    prior_amplitude: float

    def distances(self, values: Floats, others: Floats) -> Floats:
        return np.asarray(cdist(values / self.scales, others / self.scales))

    def predict(self, values: Floats) -> Prediction:
        between_runs, to_runs = self.distances(self.points, self.points), self.distances(values, self.points)
        degrees, identity, log_likelihoods, fits = _PRIOR_RUNS + len(self.gaps), np.eye(len(self.gaps)), [], []
        for length, noise in itertools.product(_LENGTH_SCALES, _NOISE_RATIOS):
            precision = np.linalg.inv(_matern(between_runs / length) + noise * identity)
            cross = _matern(to_runs / length)
            squares = _PRIOR_RUNS * self.prior_amplitude**2 + self.gaps @ precision @ self.gaps
            log_likelihoods.append(0.5 * np.linalg.slogdet(precision)[1] - 0.5 * degrees * np.log(squares))
            explained = np.sum(cross @ precision * cross, axis=1)
            fits.append((cross @ precision @ self.gaps, squares / degrees * (1 + noise - explained), explained))
        weights, (means, variances, explained) = softmax(log_likelihoods), np.array(fits).transpose(1, 0, 2)
        gap = weights @ means
        return Prediction(gap, np.sqrt(weights @ (variances + (means - gap) ** 2)), degrees, weights @ explained)

    def classify(self, values: Floats, margins: Floats) -> NDArray[np.intp]:
        """Return each point's index into CLASSES, given its simulated margin."""
        prediction, is_safe = self.predict(values), margins >= 0
        agreement = np.where(is_safe, 1, -1) * (margins + prediction.gap)
        to_trip = self.distances(values, self.trips).min(axis=1, initial=np.inf)
        cases = [
            (is_safe & (to_trip < _LENGTH_SCALES[0]), CONTRADICTED),
            (is_safe & (to_trip < _LENGTH_SCALES[1]), DOUBTFUL),
            (~prediction.is_near_runs | np.isnan(margins), UNKNOWN),
            (agreement > prediction.half_width, BELIEVABLE),
            (agreement < -prediction.half_width, CONTRADICTED),
        ]
        return np.select([condition for condition, _ in cases], [index for _, index in cases], DOUBTFUL)


def _matern(distances: Floats) -> Floats:
    """Return the Matérn 5/2 kernel. It fits the kinks of a minimum over margins better than a Gaussian kernel."""
    scaled = np.sqrt(5) * distances
    return np.asarray((1 + scaled + scaled**2 / 3) * np.exp(-scaled))
