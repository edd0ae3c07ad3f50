"""A particle filter over a twin's parameters, which drift slowly and now and then step.

A particle is one history of steps. Given that history the parameters are taken as Gaussian, and are updated by an
iterated Kalman step (Chen and Liu, 2000), so that a few particles do even where the data is very sharp. All is in the
prior's unit cube.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from twinrig.calibration.fit.least_squares import PRIOR_PRECISION
from twinrig.calibration.model import Floats, Model

Indices = NDArray[np.intp]
# The errors at each point, over their deviation, for a twin that carries on from each of those particles.
Errors = Callable[[Floats, Indices], Floats]
PARTICLES = 16
DRIFT_SHARE = 0.015  # of a value, in a second; it grows with the root of the time
STEPS_PER_S = 0.002  # of each parameter
_TEMPER = 0.35  # of the weights by which branches are kept, so that a faint step lives long enough to prove itself
_KEPT_SHARE = 0.5  # of a draw's distance from the mean; the particle's own covariance has the rest of the spread
_ITERATIONS, _NUDGE, _EDGE = 3, 1e-4, 1e-6
_DEVIATES = np.linspace(-5.0, 5.0, 2001)


def points_of(model: Model, values: Floats) -> Floats:
    """The inverse of `model.values`."""
    shares = ndtr(_DEVIATES)
    pairs = zip(model.priors.values(), values.T, strict=True)
    return np.stack([np.interp(own, prior.quantile(shares), shares) for prior, own in pairs], axis=1)


def linearised(errors: Errors, points: Floats, parents: Indices) -> tuple[Floats, Floats]:
    """At each point the errors, and a row for each coordinate of how it lessens them."""
    count, size = points.shape
    nudges = _NUDGE * np.clip(np.minimum(points, 1 - points), 1e-2, None) * np.where(points < 0.5, 1, -1)
    tried = points[:, None] + np.eye(size + 1, size, -1) * nudges[:, None]
    found = errors(tried.reshape(-1, size), np.repeat(parents, size + 1)).reshape(count, size + 1, -1)
    return found[:, 0], (found[:, :1] - found[:, 1:]) / nudges[:, :, None]


def _times(matrices: Floats, vectors: Floats) -> Floats:
    return np.asarray((matrices @ vectors[..., None])[..., 0])


def _inverse(matrices: Floats) -> Floats:
    return np.asarray(np.linalg.inv(matrices), np.float64)


def _least_in_cube(precision: Floats, pull: Floats) -> Floats:
    """Where x'Px/2 - pull'x is least. A coordinate that would leave the cube is held at its wall."""
    for _ in range(3):
        points = np.linalg.solve(precision, pull[..., None])[..., 0]
        inside = np.clip(points, _EDGE, 1 - _EDGE)
        holds = 1e6 * np.einsum("...ii->...i", precision) * (np.abs(points - inside) > _EDGE)
        precision, pull = precision + holds[..., None] * np.eye(pull.shape[-1]), pull + holds * inside
    return np.asarray(inside)


def _cost(misses: Floats, offsets: Floats, precision: Floats) -> Floats:
    return np.asarray(np.sum(misses**2, axis=-1) + np.sum(offsets * _times(precision, offsets), axis=-1))


def _log_evidence(cost: Floats, before: Floats, after: Floats) -> Floats:
    """By Laplace's method, from the precisions before and after the data."""
    return np.asarray(0.5 * (np.linalg.slogdet(before)[1] - np.linalg.slogdet(after)[1] - cost))


def descend(
    errors: Errors, parents: Indices, points: Floats, centres: Floats, precision: Floats, iterations: int
) -> tuple[Floats, Floats, Floats]:
    """From each point toward the mode of the errors and a Gaussian prior: the points, their precisions and costs."""
    stride = np.ones((len(points), 1))
    best, goal, after, least = points, points, precision, np.full(len(points), np.inf)
    for _ in range(iterations):
        misses, slopes = linearised(errors, points, parents)
        cost, information = _cost(misses, points - centres, precision), slopes @ slopes.transpose(0, 2, 1)
        pull = _times(precision, centres) + _times(information, points) + _times(slopes, misses)
        is_better = (cost < least)[:, None]
        best, least = np.where(is_better, points, best), np.minimum(cost, least)
        after = np.where(is_better[..., None], precision + information, after)
        goal = np.where(is_better, _least_in_cube(precision + information, pull), goal)
        stride = np.where(is_better, 1.0, stride / 3)
        points = best + stride * (goal - best)
    return best, after, least


@dataclass
class ParticleFilter:
    means: Floats
    covariances: Floats
    weights: Floats
    sizes: Floats  # each value, in the cube's units
    rng: np.random.Generator

    @classmethod
    def from_draws(cls, model: Model, draws: Floats, rng: np.random.Generator) -> "ParticleFilter":
        """Shrunk toward their mean, so that the mixture has the posterior's covariance (Liu and West, 2001)."""
        points = points_of(model, draws)
        middle, chosen = points.mean(axis=0), points[rng.choice(len(points), PARTICLES // 2)]
        offsets = _KEPT_SHARE * np.concatenate([chosen - middle, middle - chosen])
        covariance = (1 - _KEPT_SHARE**2) * np.atleast_2d(np.cov(points.T)) + 1e-14 * np.eye(len(middle))
        slopes = (model.values(middle + _EDGE / 10) - model.values(middle)) / (_EDGE / 10)
        sizes = np.minimum(np.sqrt(np.mean(draws**2, axis=0)) / slopes, 1.0)
        means = np.clip(middle + offsets, _EDGE, 1 - _EDGE)
        return cls(means, np.tile(covariance, (PARTICLES, 1, 1)), np.full(PARTICLES, 1 / PARTICLES), sizes, rng)

    @property
    def leader(self) -> int:
        return int(np.argmax(self.weights))

    def update(self, errors: Errors, duration_s: float) -> Indices:
        """Each particle branches: no step, a step in one parameter, or in all. Returns each survivor's parent."""
        count, size = self.means.shape
        stepping = np.vstack([np.zeros(size), np.eye(size), np.ones(size)])
        chance = min(STEPS_PER_S * duration_s, 0.01)
        log_chances = np.log([1.0, *[chance] * size, chance**2])
        variances = (DRIFT_SHARE * self.sizes) ** 2 * duration_s + stepping / PRIOR_PRECISION
        before = _inverse(self.covariances[:, None] + variances[:, :, None] * np.eye(size))
        misses, slopes = (part[:, None] for part in linearised(errors, self.means, np.arange(count)))
        after, means = before + slopes @ slopes.swapaxes(-1, -2), self.means[:, None]
        moves = _least_in_cube(after, _times(after, means) + _times(slopes, misses)) - means
        cost = _cost(misses - _times(slopes.swapaxes(-1, -2), moves), moves, before)
        guessed = _log_evidence(cost, before, after)
        priors = np.log(self.weights + 1e-300)[:, None] + log_chances
        kept, inclusion = _choose(_normalised(_TEMPER * (priors + guessed)).ravel(), self.rng)
        own = parents, _ = np.unravel_index(kept, guessed.shape)
        found = descend(errors, parents, (means + moves)[own], self.means[parents], before[own], _ITERATIONS)
        self.means, self.covariances = found[0], _inverse(found[1])
        self.weights = _normalised(priors[own] + _log_evidence(found[2], before[own], found[1]) - np.log(inclusion))
        return parents

    def quantiles(self, shares: Floats) -> Floats:
        """A row for each share, of the mixture cut off at the cube's walls."""
        sds = np.sqrt(np.maximum(np.einsum("nii->ni", self.covariances), 1e-24))
        below, within = ndtr(-self.means / sds), ndtr((1 - self.means) / sds) - ndtr(-self.means / sds)
        low, high = np.zeros((len(shares), 1, sds.shape[1])), np.ones((len(shares), 1, sds.shape[1]))
        for _ in range(28):
            middle = (low + high) / 2
            is_low = (self.weights @ ((ndtr((middle - self.means) / sds) - below) / within) < shares[:, None])[:, None]
            low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
        return np.asarray((low + high)[:, 0] / 2)


def _normalised(logs: Floats) -> Floats:
    weights = np.exp(logs - logs.max())
    return np.asarray(weights / weights.sum())


def _choose(weights: Floats, rng: np.random.Generator) -> tuple[Indices, Floats]:
    """Which to keep, none twice, and the chance that each had (Fearnhead and Clifford, 2003)."""
    weights = weights + 1e-200
    falling = np.sort(weights)[::-1]
    rests = np.cumsum(falling[::-1])[::-1][:PARTICLES]
    inclusion = np.minimum(weights / np.min(rests / (PARTICLES - np.arange(PARTICLES))), 1.0)
    kept = np.searchsorted(np.cumsum(inclusion), np.arange(PARTICLES) + rng.uniform(1e-6, 1 - 1e-6))
    return kept, inclusion[kept]
