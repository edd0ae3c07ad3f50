"""The covariance of a fit, from residuals that are correlated in time and from run-to-run variation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft, linalg, optimize

from twinrig.calibration.fit.least_squares import PRIOR_PRECISION, Residuals, orthonormal_basis
from twinrig.calibration.model import Floats

_MAX_AR_ORDER = 30


@dataclass(frozen=True)
class Projection:
    """One recording's residuals, projected onto the few directions in which the parameters change them."""

    basis: Floats
    residuals: Floats  # at the best fit
    jacobian: Floats  # of the components with respect to each coordinate
    covariance: Floats  # of the components

    def total_covariance(self, run_to_run_sd: Floats) -> Floats:
        """Return the covariance with run-to-run variation of the parameters added."""
        return self.covariance + (self.jacobian * run_to_run_sd**2) @ self.jacobian.T


def project_residuals(layout: Residuals, residuals: Floats, jacobian: Floats, *, correlated: bool = True) -> Projection:
    """Project the residuals onto the span of their Jacobian, and estimate the covariance of the components.

    In each direction the larger of two estimates is used. The autoregressive one has low variance, and is valid for
    stationary noise. The Newey-West one is also valid for residuals that depend on the motion, such as model error.
    """
    norms = np.linalg.norm(jacobian, axis=0)
    basis = orthonormal_basis(jacobian[:, norms > 0] / norms[norms > 0])
    covariance = np.eye(basis.shape[1])  # the residuals are weighted to unit variance
    if correlated and basis.size:
        masks = [layout.signal_of == signal for signal in layout.rows]
        stationary = sum(
            (_autoregressive_covariance(basis[mask], residuals[mask]) for mask in masks), 1e-3 * covariance
        )
        scores = np.zeros((layout.recording.rows, basis.shape[1]))
        np.add.at(scores, layout.row_of, basis * residuals[:, None])
        correlation_rows = max(
            autocorrelation_time(residuals[mask]) * len(scores) / max(mask.sum(), 1) for mask in masks
        )
        ratios, directions = linalg.eigh(_newey_west(scores, min(4 * correlation_rows, len(scores) / 8)), stationary)
        vectors = stationary @ directions
        covariance = (vectors * np.maximum(ratios, 1.0)) @ vectors.T
    return Projection(basis, residuals, basis.T @ jacobian, covariance)


def autocovariance(values: Floats) -> Floats:
    """Return the autocovariance about zero. The mean is kept, because a constant bias is fully correlated."""
    size = fft.next_fast_len(2 * len(values))
    return np.asarray(fft.irfft(np.abs(fft.rfft(values, size)) ** 2, size)[: len(values)] / len(values))


def autocorrelation_time(values: Floats) -> float:
    """Return the integrated autocorrelation time in samples, summed up to the first negligible lag."""
    lagged = autocovariance(values) if len(values) else np.zeros(1)
    if lagged[0] <= 0:
        return 1.0
    end = int(np.argmax(np.append(lagged, 0.0) <= 0.02 * lagged[0]))
    return float(2 * lagged[:end].sum() / lagged[0] - 1)


def _autoregressive_covariance(basis: Floats, residuals: Floats) -> Floats:
    """Return the covariance of the components under an autoregressive noise model, with its order chosen by BIC."""
    count, lagged = len(residuals), autocovariance(residuals) if len(residuals) else np.zeros(1)
    if lagged[0] <= 0:
        return np.zeros((basis.shape[1],) * 2)
    best = (count * math.log(lagged[0]), np.zeros(0), lagged[0])
    for order in range(1, min(_MAX_AR_ORDER, count // 20) + 1):
        coefficients = linalg.solve_toeplitz(lagged[:order], lagged[1 : order + 1])
        variance = max(lagged[0] - coefficients @ lagged[1 : order + 1], 1e-12 * lagged[0])
        if (criterion := count * math.log(variance) + order * math.log(count)) < best[0]:
            best = (criterion, coefficients, variance)
    size = fft.next_fast_len(2 * count)
    spectrum = best[2] / np.abs(fft.fft(np.append(1.0, -best[1]), size)) ** 2
    transformed = fft.fft(basis, size, axis=0)
    return np.asarray((transformed.conj().T * spectrum @ transformed).real / size)


def _newey_west(scores: Floats, width_rows: float) -> Floats:
    """Return the Newey-West (1987) covariance. Sums over a sliding window give the Bartlett weights."""
    width = max(round(width_rows), 1)
    totals = np.cumsum(np.pad(scores, ((width, width - 1), (0, 0))), axis=0)
    sums = totals[width:] - totals[:-width]
    return np.asarray(sums.T @ sums / width)


def estimate_run_to_run_sd(projections: Sequence[Projection], scales: Floats) -> Floats:
    """Estimate each coordinate's run-to-run standard deviation by restricted maximum likelihood.

    A penalty keeps each estimate from growing far beyond its entry in `scales`.
    """

    def cost(logs: Floats) -> float:
        run_to_run_sd = scales * np.exp(logs)
        precision, gradient, total = PRIOR_PRECISION * np.eye(len(scales)), np.zeros(len(scales)), 0.0
        for projection in projections:
            covariance = projection.total_covariance(run_to_run_sd)
            components = projection.basis.T @ projection.residuals
            solved = np.linalg.solve(covariance, np.column_stack([projection.jacobian, components]))
            precision += projection.jacobian.T @ solved[:, :-1]
            gradient += projection.jacobian.T @ solved[:, -1]
            total += components @ solved[:, -1] + np.linalg.slogdet(covariance)[1]
        total += np.linalg.slogdet(precision)[1] - gradient @ np.linalg.solve(precision, gradient)
        return float(0.5 * total + 2.0 * np.exp(logs).sum())

    bounds = [(-14.0, 2.0)] * len(scales)
    solutions = [optimize.minimize(cost, np.full(len(scales), start), bounds=bounds) for start in (-6.0, -2.0)]
    return np.asarray(scales * np.exp(min(solutions, key=lambda solution: solution.fun).x))
