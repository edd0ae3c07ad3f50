"""A Rao-Blackwellised particle filter for parameters that drift slowly and occasionally step.

A particle is one history of steps. Given that history, the parameters are Gaussian and are updated by an iterated
Kalman step (Chen and Liu, 2000), so a few particles are enough even for very informative data. All coordinates are
those of the prior's unit cube.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from twinrig.calibration.fit.least_squares import PRIOR_PRECISION
from twinrig.calibration.model import Floats, Model

Indices = NDArray[np.intp]
# Returns the normalised residuals at each point, simulated from the state of the particle with the matching index.
ResidualFunction = Callable[[Floats, Indices], Floats]
PARTICLES = 16
_RELATIVE_DRIFT = 0.015  # relative to the value, over one second. It grows with the square root of time
_STEPS_PER_S = 0.002  # the prior rate of steps in each parameter
_TEMPERING = 0.35  # the exponent on the resampling weights, so that a small step survives until data confirms it
_SHRINKAGE = 0.5  # of a draw's distance from the mean. The particle's covariance supplies the rest of the variance
_ITERATIONS, _DIFFERENCE_STEP, _MARGIN = 3, 1e-4, 1e-6
_DEVIATES = np.linspace(-5.0, 5.0, 2001)


def _to_unit_cube(model: Model, values: Floats) -> Floats:
    """Map parameter values to the unit cube. This is the inverse of `model.values`."""
    probabilities = ndtr(_DEVIATES)
    pairs = zip(model.priors.values(), values.T, strict=True)
    return np.stack(
        [np.interp(column, prior.quantile(probabilities), probabilities) for prior, column in pairs], axis=1
    )


def _linearise(evaluate: ResidualFunction, points: Floats, parents: Indices) -> tuple[Floats, Floats]:
    """Return the residuals at each point, and their negative Jacobian with one row per coordinate."""
    count, size = points.shape
    steps = _DIFFERENCE_STEP * np.clip(np.minimum(points, 1 - points), 1e-2, None) * np.where(points < 0.5, 1, -1)
    perturbed = points[:, None] + np.eye(size + 1, size, -1) * steps[:, None]
    residuals = evaluate(perturbed.reshape(-1, size), np.repeat(parents, size + 1)).reshape(count, size + 1, -1)
    return residuals[:, 0], (residuals[:, :1] - residuals[:, 1:]) / steps[:, :, None]


def _multiply(matrices: Floats, vectors: Floats) -> Floats:
    return np.asarray((matrices @ vectors[..., None])[..., 0])


def _inverse(matrices: Floats) -> Floats:
    return np.asarray(np.linalg.inv(matrices), np.float64)


def _minimise_in_cube(precision: Floats, linear_term: Floats) -> Floats:
    """Minimise x'Px/2 - b'x within the unit cube. A penalty holds each coordinate that would leave it at its bound."""
    for _ in range(3):
        points = np.linalg.solve(precision, linear_term[..., None])[..., 0]
        inside = np.clip(points, _MARGIN, 1 - _MARGIN)
        penalties = 1e6 * np.einsum("...ii->...i", precision) * (np.abs(points - inside) > _MARGIN)
        precision = precision + penalties[..., None] * np.eye(linear_term.shape[-1])
        linear_term = linear_term + penalties * inside
    return np.asarray(inside)


def _cost(residuals: Floats, offsets: Floats, precision: Floats) -> Floats:
    return np.asarray(np.sum(residuals**2, axis=-1) + np.sum(offsets * _multiply(precision, offsets), axis=-1))


def _log_evidence(cost: Floats, prior_precision: Floats, posterior_precision: Floats) -> Floats:
    """Return the log marginal likelihood by Laplace's method, from the prior and posterior precisions."""
    return np.asarray(0.5 * (np.linalg.slogdet(prior_precision)[1] - np.linalg.slogdet(posterior_precision)[1] - cost))


def gauss_newton(
    evaluate: ResidualFunction, parents: Indices, points: Floats, centres: Floats, precision: Floats, iterations: int
) -> tuple[Floats, Floats, Floats]:
    """Take damped Gauss-Newton steps from each point toward the posterior mode, under a Gaussian prior.

    Returns the best points, their posterior precisions and their costs.
    """
    step_length = np.ones((len(points), 1))
    best, target, posterior_precision, best_cost = points, points, precision, np.full(len(points), np.inf)
    for _ in range(iterations):
        residuals, jacobian = _linearise(evaluate, points, parents)
        cost, information = _cost(residuals, points - centres, precision), jacobian @ jacobian.transpose(0, 2, 1)
        linear_term = _multiply(precision, centres) + _multiply(information, points) + _multiply(jacobian, residuals)
        is_better = (cost < best_cost)[:, None]
        best, best_cost = np.where(is_better, points, best), np.minimum(cost, best_cost)
        posterior_precision = np.where(is_better[..., None], precision + information, posterior_precision)
        target = np.where(is_better, _minimise_in_cube(precision + information, linear_term), target)
        step_length = np.where(is_better, 1.0, step_length / 3)
        points = best + step_length * (target - best)
    return best, posterior_precision, best_cost


@dataclass
class ParticleFilter:
    means: Floats
    covariances: Floats
    weights: Floats
    magnitudes: Floats  # each value in cube coordinates
    rng: np.random.Generator

    @classmethod
    def from_draws(cls, model: Model, draws: Floats, rng: np.random.Generator) -> "ParticleFilter":
        """Initialise from posterior draws, shrunk toward their mean to keep the covariance (Liu and West, 2001)."""
        points = _to_unit_cube(model, draws)
        middle, chosen = points.mean(axis=0), points[rng.choice(len(points), PARTICLES // 2)]
        offsets = _SHRINKAGE * np.concatenate([chosen - middle, middle - chosen])
        covariance = (1 - _SHRINKAGE**2) * np.atleast_2d(np.cov(points.T)) + 1e-14 * np.eye(len(middle))
        jacobian = (model.values(middle + _MARGIN / 10) - model.values(middle)) / (_MARGIN / 10)
        magnitudes = np.minimum(np.sqrt(np.mean(draws**2, axis=0)) / jacobian, 1.0)
        means = np.clip(middle + offsets, _MARGIN, 1 - _MARGIN)
        return cls(means, np.tile(covariance, (PARTICLES, 1, 1)), np.full(PARTICLES, 1 / PARTICLES), magnitudes, rng)

    @property
    def leader(self) -> int:
        """The index of the particle with the largest weight."""
        return int(np.argmax(self.weights))

    def update(self, evaluate: ResidualFunction, duration_s: float) -> Indices:
        """Update with one window of data, and return the parent of each surviving particle.

        Each particle branches into: no step, a step in each single parameter, and a step in all of them.
        """
        count, size = self.means.shape
        step_masks = np.vstack([np.zeros(size), np.eye(size), np.ones(size)])
        step_probability = min(_STEPS_PER_S * duration_s, 0.01)
        log_branch_priors = np.log([1.0, *[step_probability] * size, step_probability**2])
        variances = (_RELATIVE_DRIFT * self.magnitudes) ** 2 * duration_s + step_masks / PRIOR_PRECISION
        prior_precision = _inverse(self.covariances[:, None] + variances[:, :, None] * np.eye(size))
        residuals, jacobian = (part[:, None] for part in _linearise(evaluate, self.means, np.arange(count)))
        posterior_precision, means = prior_precision + jacobian @ jacobian.swapaxes(-1, -2), self.means[:, None]
        linear_term = _multiply(posterior_precision, means) + _multiply(jacobian, residuals)
        moves = _minimise_in_cube(posterior_precision, linear_term) - means
        cost = _cost(residuals - _multiply(jacobian.swapaxes(-1, -2), moves), moves, prior_precision)
        linearised_evidence = _log_evidence(cost, prior_precision, posterior_precision)
        log_priors = np.log(self.weights + 1e-300)[:, None] + log_branch_priors
        kept, inclusion = _resample(_normalise(_TEMPERING * (log_priors + linearised_evidence)).ravel(), self.rng)
        branches = parents, _ = np.unravel_index(kept, linearised_evidence.shape)
        self.means, precisions, costs = gauss_newton(
            evaluate, parents, (means + moves)[branches], self.means[parents], prior_precision[branches], _ITERATIONS
        )
        self.covariances = _inverse(precisions)
        self.weights = _normalise(
            log_priors[branches] + _log_evidence(costs, prior_precision[branches], precisions) - np.log(inclusion)
        )
        return parents

    def quantiles(self, probabilities: Floats) -> Floats:
        """Return one row of quantiles per probability, for the mixture truncated to the cube, by bisection."""
        sds = np.sqrt(np.maximum(np.einsum("nii->ni", self.covariances), 1e-24))
        below, within = ndtr(-self.means / sds), ndtr((1 - self.means) / sds) - ndtr(-self.means / sds)
        low, high = np.zeros((len(probabilities), 1, sds.shape[1])), np.ones((len(probabilities), 1, sds.shape[1]))
        for _ in range(28):
            middle = (low + high) / 2
            cumulative = self.weights @ ((ndtr((middle - self.means) / sds) - below) / within)
            is_low = (cumulative < probabilities[:, None])[:, None]
            low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
        return np.asarray((low + high)[:, 0] / 2)


def _normalise(log_weights: Floats) -> Floats:
    weights = np.exp(log_weights - log_weights.max())
    return np.asarray(weights / weights.sum())


def _resample(weights: Floats, rng: np.random.Generator) -> tuple[Indices, Floats]:
    """Resample without duplicates (Fearnhead and Clifford, 2003). Returns the indices and inclusion probabilities."""
    weights = weights + 1e-200
    descending = np.sort(weights)[::-1]
    tail_sums = np.cumsum(descending[::-1])[::-1][:PARTICLES]
    inclusion = np.minimum(weights / np.min(tail_sums / (PARTICLES - np.arange(PARTICLES))), 1.0)
    kept = np.searchsorted(np.cumsum(inclusion), np.arange(PARTICLES) + rng.uniform(1e-6, 1 - 1e-6))
    return kept, inclusion[kept]
