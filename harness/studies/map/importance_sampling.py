"""Adaptive importance sampling, for violation probabilities that are too small for direct Monte Carlo sampling.

It works in the envelope's standard normal space. Samples with inflated variance find the failure regions, a Gaussian
mixture is fitted to those, and a new sample from that proposal distribution gives the estimate. The proposal is fixed
by then, so the estimate is unbiased and its variance can be estimated.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from twinrig.analysis.intervals import weighted_interval
from twinrig.studies.batch.episodes import Episodes
from twinrig.studies.envelope import Envelope, Floats, ParameterSamples

Simulate = Callable[[ParameterSamples, str, Floats], Episodes]  # takes the samples, the stage's name and the weights
_SEARCH_SCALES = (2.0, 3.0, 4.5)  # standard deviations, tried in turn
_ENOUGH_FAILURES, _MIN_FAILURES_TO_FIT = 40, 10
_COMPONENTS, _ADAPTATION_ROUNDS, _DESCENT_STEPS = 6, 3, 6
_TARGET_EFFECTIVE_FAILURES, _MAX_EXTRA_ROUNDS, _MAX_SAMPLE_FACTOR = 80, 6, 4
_SAME_REGION_COSINE = 0.75  # between the centres of two components
_WIDE_FRACTION, _TARGET_FRACTION = 0.1, 0.05  # of the two defensive components
_log_sum_exp = np.logaddexp.reduce


@dataclass(frozen=True)
class Mixture:
    """A mixture of isotropic Gaussian components."""

    centres: Floats
    scales: Floats
    shares: Floats

    @classmethod
    def around(cls, centres: Floats, scale: float = 1.0, shares: Floats | None = None) -> "Mixture":
        equal = np.full(len(centres), 1 / len(centres))
        return cls(centres, np.full(len(centres), scale), equal if shares is None else shares)

    def defensive(self, scale: float) -> "Mixture":
        """Add a wide component, which may hit a missed region, and the target distribution, which bounds weights."""
        centres = np.vstack([self.centres, np.zeros((2, self.centres.shape[1]))])
        shares = np.append(self.shares * (1 - _WIDE_FRACTION - _TARGET_FRACTION), [_WIDE_FRACTION, _TARGET_FRACTION])
        return Mixture(centres, np.append(self.scales, [scale, 1.0]), shares)

    def distinct_centres(self) -> Floats:
        """Return the centres, keeping only the one with the largest share in each direction."""
        kept: list[Floats] = []
        for centre in self.centres[np.argsort(-self.shares, kind="stable")]:
            threshold = _SAME_REGION_COSINE * np.linalg.norm(centre)
            if all(centre @ other < threshold * np.linalg.norm(other) for other in kept):
                kept.append(centre)
        return np.array(kept)

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Floats, Floats]:
        """Return points and their log weights: the log of the standard normal density over the mixture's."""
        dimensions, components = self.centres.shape[1], rng.choice(len(self.shares), count, p=self.shares)
        points = self.centres[components] + self.scales[components, None] * rng.standard_normal((count, dimensions))
        log_densities = (
            np.log(self.shares)
            - dimensions * np.log(self.scales)
            - 0.5 * _squared_distances(points, self.centres) / self.scales**2
        )
        return points, -0.5 * np.sum(points**2, axis=1) - _log_sum_exp(log_densities, axis=1)


@dataclass(frozen=True)
class WeightedSample:
    """The episodes of points that were drawn from a proposal distribution."""

    points: Floats
    log_weights: Floats
    episodes: Episodes
    weights: Floats  # corrected for exclusions

    @property
    def terms(self) -> Floats:
        """The terms whose mean estimates the violation probability."""
        return self.weights * self.episodes.violated

    @property
    def interval(self) -> tuple[float, float, float]:
        return weighted_interval(self.terms)

    @property
    def effective_failures(self) -> float:
        return _effective_size(self.log_weights[self.episodes.violated])


class ImportanceSampler:
    def __init__(self, envelope: Envelope, simulate: Simulate, rng: np.random.Generator, count: int) -> None:
        self._envelope, self._simulate, self._rng, self._count = envelope, simulate, rng, count
        self._pilot_count = max(count // 4, 64)
        self._pilots: list[WeightedSample] = []  # the samples that adapt the proposal

    def estimate(self, deviates: Floats, episodes: Episodes) -> WeightedSample | None:
        """Adapt the proposal, starting from Monte Carlo episodes. Return the final sample, or None if none violates."""
        origin = np.zeros((1, self._envelope.dimensions))
        self._pilots = [WeightedSample(deviates, np.zeros(len(episodes)), episodes, np.ones(len(episodes)))]
        for scale in _SEARCH_SCALES:
            wide = self._pilot(Mixture.around(origin, scale))
            if wide.episodes.violated.sum() >= _ENOUGH_FAILURES:
                break
        for name, margins in wide.episodes.group("check.").items():
            if np.count_nonzero(margins < 0) < _MIN_FAILURES_TO_FIT:
                self._descend(name)
        points, log_weights = _failures(self._pilots)
        if not len(points):
            return None
        mixture = _fit_mixture(_start_points(points), points, log_weights)
        for _ in range(_ADAPTATION_ROUNDS):
            points, log_weights = _failures([self._pilot(mixture.defensive(scale))])
            if len(points) >= _MIN_FAILURES_TO_FIT:
                mixture = _fit_mixture(mixture.centres, points, log_weights)
        mixture, expected = self._refine(mixture, scale)
        factor = min(math.ceil(_TARGET_EFFECTIVE_FAILURES / expected), _MAX_SAMPLE_FACTOR) if expected else 1
        return self._sample(mixture.defensive(scale), factor * self._count, "rare")

    def _refine(self, mixture: Mixture, scale: float) -> tuple[Mixture, float]:
        """Keep adapting while the weights are uneven, as they are with many variables.

        Each component then needs more points, so rounds are pooled and components on the same region are merged.
        Return the mixture, and the effective number of failures to expect in the final sample.
        """
        first = len(self._pilots) - 1
        for rounds in range(_MAX_EXTRA_ROUNDS + 1):
            latest = self._pilots[first:][-3:]
            expected = _effective_size(_failures(latest)[1]) * self._count / (len(latest) * self._pilot_count)
            points, log_weights = _failures(self._pilots[first - 1 :])
            is_converged = expected >= _TARGET_EFFECTIVE_FAILURES
            if is_converged or rounds == _MAX_EXTRA_ROUNDS or len(points) < _MIN_FAILURES_TO_FIT:
                break
            mixture = _fit_mixture(mixture.distinct_centres(), points, log_weights)
            self._pilot(mixture.defensive(scale))
        return mixture, expected

    def _descend(self, check: str) -> None:
        """Search for a failure region that is too small for the wide samples, by the cross-entropy method.

        Each step refits to the tenth of the points with the lowest margin of one check, for as long as that falls.
        """
        latest, level = self._pilots[0], math.inf
        for _ in range(_DESCENT_STEPS):
            margins = np.nan_to_num(latest.episodes.columns[f"check.{check}"], nan=np.inf)
            previous, level = level, np.quantile(margins, 0.1, method="nearest")
            if level < 0 or level >= previous or not (margins > level).any():
                return
            points, log_weights = latest.points[margins <= level], latest.log_weights[margins <= level]
            latest = self._pilot(Mixture.around(_fit_mixture(_start_points(points)[:2], points, log_weights).centres))

    def _pilot(self, mixture: Mixture) -> WeightedSample:
        self._pilots.append(self._sample(mixture, self._pilot_count, "scout"))
        return self._pilots[-1]

    def _sample(self, mixture: Mixture, count: int, stage: str) -> WeightedSample:
        points, log_weights = mixture.draw(self._rng, count)
        samples = self._envelope.transform(points)
        kept = samples.is_allowed
        kept[0] |= not kept.any()
        # An excluded sample is not run. Scaling the other weights has the same effect as counting it as a zero term.
        weights = np.exp(log_weights[kept]) * kept.mean() / self._envelope.allowed_share
        return WeightedSample(points[kept], log_weights[kept], self._simulate(samples[kept], stage, weights), weights)


def _failures(samples: list[WeightedSample]) -> tuple[Floats, Floats]:
    """Return the points that violated, and their log weights."""
    points = np.concatenate([sample.points[sample.episodes.violated] for sample in samples])
    return points, np.concatenate([sample.log_weights[sample.episodes.violated] for sample in samples])


def _start_points(points: Floats) -> Floats:
    """Choose initial centres: the most probable point, and then repeatedly the one farthest in direction."""
    lengths = np.linalg.norm(points, axis=1)
    probable = points[np.argsort(lengths)[: max(len(points) // 2, _COMPONENTS)]]
    directions, chosen = probable / np.linalg.norm(probable, axis=1, keepdims=True), [0]
    while len(chosen) < min(_COMPONENTS, len(probable)):
        chosen.append(int(np.argmax(_squared_distances(directions, directions[chosen]).min(axis=1))))
    return np.asarray(probable[chosen])


def _fit_mixture(centres: Floats, points: Floats, log_weights: Floats) -> Mixture:
    """Fit the centres by k-means, with the weights tempered to keep a useful effective sample size.

    Every component keeps a minimum share, so that no failure region is dropped.
    """
    centres, log_masses = centres.copy(), np.full(len(centres), -np.inf)
    for _ in range(3):
        nearest = np.argmin(_squared_distances(points, centres), axis=1)
        for component in np.unique(nearest):
            members = log_weights[nearest == component]
            powers = (p for p in 0.7 ** np.arange(12) if _effective_size(p * members) >= min(len(members) / 3, 15))
            tempered = next(powers, 0.0) * (members - members.max())
            centres[component] = np.average(points[nearest == component], axis=0, weights=np.exp(tempered))
            log_masses[component] = _log_sum_exp(members)
    return Mixture.around(centres, 1.0, 0.7 * np.exp(log_masses - _log_sum_exp(log_masses)) + 0.3 / len(centres))


def _squared_distances(points: Floats, centres: Floats) -> Floats:
    return np.asarray(np.sum((points[:, None] - centres[None]) ** 2, axis=2))


def _effective_size(log_weights: Floats) -> float:
    """Return Kish's effective sample size."""
    return float(np.exp(2 * _log_sum_exp(log_weights) - _log_sum_exp(2 * log_weights))) if len(log_weights) else 0.0
