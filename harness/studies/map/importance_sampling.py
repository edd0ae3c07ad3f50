"""The probability of a violation that plain draws would hardly ever meet, by adaptive importance sampling.

Wide draws find the regions of failure, a mixture of bells is moved onto them, and a fresh sample from that mixture
gives the estimate. Since the mixture is fixed by then, the estimate has no bias and its error can be measured.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from twinrig.analysis.intervals import weighted_interval
from twinrig.studies.batch.episodes import Episodes
from twinrig.studies.envelope import Envelope, Floats, ParameterSamples

Trial = Callable[[ParameterSamples, str, Floats], Episodes]  # worlds, stage and weights
_SCALES = (2.0, 3.0, 4.5)
_ENOUGH_FAILURES = 40
_BELLS, _ROUNDS, _DESCENTS = 6, 3, 6
_SETTLED_FAILURES, _MORE_ROUNDS, _MOST_TIMES = 80, 6, 4
_ALIKE = 0.75  # the cosine between two bells that are on one region
_WIDE_SHARE, _PLAIN_SHARE = 0.1, 0.05
_log_sum = np.logaddexp.reduce


@dataclass(frozen=True)
class Mixture:
    """Of round normal bells."""

    centres: Floats
    scales: Floats
    shares: Floats

    @classmethod
    def around(cls, centres: Floats, scale: float = 1.0, shares: Floats | None = None) -> "Mixture":
        equal = np.full(len(centres), 1 / len(centres))
        return cls(centres, np.full(len(centres), scale), equal if shares is None else shares)

    def defended(self, scale: float) -> "Mixture":
        """With a wide bell that may meet a region that was missed, and the target itself, which bounds every weight."""
        centres = np.vstack([self.centres, np.zeros((2, self.centres.shape[1]))])
        shares = np.append(self.shares * (1 - _WIDE_SHARE - _PLAIN_SHARE), [_WIDE_SHARE, _PLAIN_SHARE])
        return Mixture(centres, np.append(self.scales, [scale, 1.0]), shares)

    def distinct_centres(self) -> Floats:
        """Of those that lie in one direction, the heaviest."""
        kept: list[Floats] = []
        for centre in self.centres[np.argsort(-self.shares, kind="stable")]:
            if all(centre @ other < _ALIKE * np.linalg.norm(centre) * np.linalg.norm(other) for other in kept):
                kept.append(centre)
        return np.array(kept)

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Floats, Floats]:
        """Points, and the logarithm of the standard normal density over this one's."""
        dimensions, bells = self.centres.shape[1], rng.choice(len(self.shares), count, p=self.shares)
        points = self.centres[bells] + self.scales[bells, None] * rng.standard_normal((count, dimensions))
        logs = (
            np.log(self.shares)
            - dimensions * np.log(self.scales)
            - 0.5 * _squares(points, self.centres) / self.scales**2
        )
        return points, -0.5 * np.sum(points**2, axis=1) - _log_sum(logs, axis=1)


@dataclass(frozen=True)
class Sampled:
    points: Floats
    logs: Floats
    episodes: Episodes
    weights: Floats  # whose mean over the violations is their probability

    @property
    def terms(self) -> Floats:
        return self.weights * self.episodes.violated

    @property
    def interval(self) -> tuple[float, float, float]:
        return weighted_interval(self.terms)

    @property
    def effective_failures(self) -> float:
        return _effective_count(self.logs[self.episodes.violated])


class RareSearch:
    def __init__(self, envelope: Envelope, trial: Trial, rng: np.random.Generator, count: int) -> None:
        self._envelope, self._trial, self._rng, self._count = envelope, trial, rng, count
        self._scout_count = max(count // 4, 64)
        self._scouted: list[Sampled] = []

    def estimate(self, plain_points: Floats, plain: Episodes) -> Sampled | None:
        """None if no violation could be found at all."""
        origin = np.zeros((1, self._envelope.dimensions))
        self._scouted = [Sampled(plain_points, np.zeros(len(plain)), plain, np.ones(len(plain)))]
        for scale in _SCALES:
            wide = self._scout(Mixture.around(origin, scale))
            if wide.episodes.violated.sum() >= _ENOUGH_FAILURES:
                break
        for name, margins in wide.episodes.named("check.").items():
            if np.count_nonzero(margins < 0) < _ENOUGH_FAILURES / 4:
                self._descend(name)
        points, logs = self._failures(self._scouted)
        if not len(points):
            return None
        mixture = self._fit(self._spread_out(points), points, logs)
        for _ in range(_ROUNDS):
            points, logs = self._failures([self._scout(mixture.defended(scale))])
            if len(points) >= _ENOUGH_FAILURES / 4:
                mixture = self._fit(mixture.centres, points, logs)
        mixture, promise = self._settle(mixture, scale)
        times = min(math.ceil(_SETTLED_FAILURES / promise), _MOST_TIMES) if promise else 1
        return self._sample(mixture.defended(scale), times * self._count, "rare")

    def _settle(self, mixture: Mixture, scale: float) -> tuple[Mixture, float]:
        """Goes on while the weights are uneven, as they are with many variables. Each bell then needs more points, so
        rounds are pooled, and bells on one region become one. Also gives the effective failures to be expected."""
        first = len(self._scouted) - 1
        for rounds in range(_MORE_ROUNDS + 1):
            latest = self._scouted[first:][-3:]
            promise = _effective_count(self._failures(latest)[1]) * self._count / (len(latest) * self._scout_count)
            points, logs = self._failures(self._scouted[first - 1 :])
            if promise >= _SETTLED_FAILURES or rounds == _MORE_ROUNDS or len(points) < _ENOUGH_FAILURES / 4:
                break
            mixture = self._fit(mixture.distinct_centres(), points, logs)
            self._scout(mixture.defended(scale))
        return mixture, promise

    def _sample(self, mixture: Mixture, count: int, stage: str) -> Sampled:
        points, logs = mixture.draw(self._rng, count)
        worlds = self._envelope.at(points)
        kept = worlds.is_allowed
        kept[0] |= not kept.any()
        # An excluded world is not run. It counts as a term of zero, which the others' weights make up for.
        weights = np.exp(logs[kept]) * kept.mean() / self._envelope.allowed_share
        return Sampled(points[kept], logs[kept], self._trial(worlds[kept], stage, weights), weights)

    def _scout(self, mixture: Mixture) -> Sampled:
        self._scouted.append(self._sample(mixture, self._scout_count, "scout"))
        return self._scouted[-1]

    @staticmethod
    def _failures(samples: list[Sampled]) -> tuple[Floats, Floats]:
        points = np.concatenate([one.points[one.episodes.violated] for one in samples])
        return points, np.concatenate([one.logs[one.episodes.violated] for one in samples])

    def _descend(self, check: str) -> None:
        """Follows one check's margin down, toward a region too small for wide draws, for as long as it falls."""
        latest, level = self._scouted[0], math.inf
        for _ in range(_DESCENTS):
            margins = np.nan_to_num(latest.episodes.named("check.")[check], nan=np.inf)
            before, level = level, np.quantile(margins, 0.1, method="nearest")
            if level < 0 or level >= before or not (margins > level).any():
                return
            points, logs = latest.points[margins <= level], latest.logs[margins <= level]
            centres = self._fit(self._spread_out(points)[:2], points, logs).centres
            latest = self._scout(Mixture.around(centres))

    @staticmethod
    def _spread_out(points: Floats) -> Floats:
        """The likeliest point, and then each time the one that lies in the most unlike direction."""
        lengths = np.linalg.norm(points, axis=1)
        near = points[np.argsort(lengths)[: max(len(points) // 2, _BELLS)]]
        directions, chosen = near / np.linalg.norm(near, axis=1, keepdims=True), [0]
        while len(chosen) < min(_BELLS, len(near)):
            chosen.append(int(np.argmax(_squares(directions, directions[chosen]).min(axis=1))))
        return np.asarray(near[chosen])

    @staticmethod
    def _fit(centres: Floats, points: Floats, logs: Floats) -> Mixture:
        """Each bell moves by its own points alone, and keeps a share however light it is, so no region is dropped."""
        centres, masses = centres.copy(), np.full(len(centres), -np.inf)
        for _ in range(3):
            nearest = np.argmin(_squares(points, centres), axis=1)
            for bell in np.unique(nearest):
                own = logs[nearest == bell]
                powers = (p for p in 0.7 ** np.arange(12) if _effective_count(p * own) >= min(len(own) / 3, 15))
                tempered = next(powers, 0.0) * (own - own.max())
                centres[bell] = np.average(points[nearest == bell], axis=0, weights=np.exp(tempered))
                masses[bell] = _log_sum(own)
        return Mixture.around(centres, 1.0, 0.7 * np.exp(masses - _log_sum(masses)) + 0.3 / len(centres))


def _squares(points: Floats, centres: Floats) -> Floats:
    return np.asarray(np.sum((points[:, None] - centres[None]) ** 2, axis=2))


def _effective_count(logs: Floats) -> float:
    return float(np.exp(2 * _log_sum(logs) - _log_sum(2 * logs))) if len(logs) else 0.0
