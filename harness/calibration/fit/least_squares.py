"""Nonlinear least-squares fitting of a twin's parameters, with multiple start points and a growing horizon."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares
from scipy.stats import qmc

from twinrig.calibration.dataset import Recording
from twinrig.calibration.model import Floats, Model
from twinrig.calibration.rollout import Rollouts

PRIOR_PRECISION = 12.0  # the inverse variance of a uniform distribution from 0 to 1
DEFAULT_HORIZON_S = 0.1
_MIN_HORIZON_ROWS = 10
_MIN_RELATIVE_RMS = 1e-5  # of a signal's RMS. Without a floor, noise-free data would have infinite weight
_MAX_RESIDUAL = 1e6  # replaces the residuals of a simulation that has diverged
_MAX_FREE_RUN_RATIO = 1.3
_HORIZON_GROWTH = 5
_CANDIDATES, _START_POINTS = 128, 3
_VALUES_PER_BATCH = 2**22


class Residuals:
    """The residuals of a model on one recording: every sample of every fitted signal, in one vector.

    Rows before `first_row` are simulated, but have no residuals.
    """

    def __init__(self, model: Model, recording: Recording, horizon_s: float, first_row: int = 0) -> None:
        self.model, self.recording, self.rollouts = model, recording, Rollouts(model, recording, horizon_s)
        self.rows = {
            signal: first_row + np.flatnonzero(np.isfinite(recording.measured[signal][first_row:]))
            for signal in recording.signals
        }
        self.signal_of = np.concatenate([[signal] * len(rows) for signal, rows in self.rows.items()])
        self.row_of = np.concatenate(list(self.rows.values()))
        self.samples = np.concatenate([recording.measured[signal][rows] for signal, rows in self.rows.items()])
        self.weights = np.ones(len(self.samples))
        self._initial_state_bases: list[tuple[slice | NDArray[np.intp], Floats]] = []
        # For a wide posterior, where the sensitivities at the best fit do not apply at other points.
        self.refits_initial_states = False

    def evaluate(self, points: Floats) -> Floats:
        """Return one row of weighted residuals per point, without the part that the initial states could explain."""
        batch_size = max(_VALUES_PER_BATCH // self.recording.rows, 2)
        return np.concatenate(
            [self._evaluate_batch(points[first : first + batch_size]) for first in range(0, len(points), batch_size)]
        )

    def _evaluate_batch(self, points: Floats) -> Floats:
        residuals = self._weighted(points)
        refits = self.refits_initial_states and self._initial_state_bases
        sensitivities = self._state_sensitivities(points, residuals) if refits else None
        for indices, basis in self._initial_state_bases:
            if sensitivities is None:
                residuals[:, indices] -= residuals[:, indices] @ basis @ basis.T
            else:
                for row, sensitivity in zip(residuals, sensitivities, strict=True):
                    point_basis = orthonormal_basis(sensitivity[indices])
                    row[indices] -= point_basis @ (row[indices] @ point_basis)
        return residuals

    def _weighted(self, points: Floats) -> Floats:
        predicted = self.rollouts.predict(self.model.values(points))
        row_count = self.recording.rows
        parts = [predicted[s] if len(rows) == row_count else predicted[s][:, rows] for s, rows in self.rows.items()]
        residuals: Floats = self.samples - (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1))
        residuals *= self.weights
        if not np.abs(residuals).max(initial=0.0) < _MAX_RESIDUAL:
            residuals = np.clip(np.nan_to_num(residuals, nan=_MAX_RESIDUAL), -_MAX_RESIDUAL, _MAX_RESIDUAL)
        return residuals

    def fit_initial_states(self, point: Floats) -> None:
        """Fit each segment's initial state at `point`, since a free run never recovers from noise in it."""
        restarts, residuals = self.rollouts.restarts, self._weighted(point[None])
        sensitivities, self._initial_state_bases = self._state_sensitivities(point[None], residuals)[0], []
        for rows in self.recording.segments:
            indices = np.flatnonzero((rows.start <= self.row_of) & (self.row_of < rows.stop))
            steps = np.linalg.lstsq(sensitivities[indices], residuals[0, indices], rcond=1e-6)[0]
            restarts[rows.start] += steps * self._state_steps
            basis, is_all = orthonormal_basis(sensitivities[indices]), len(indices) == len(self.samples)
            self._initial_state_bases.append((slice(None) if is_all else indices, basis))

    @cached_property
    def _state_steps(self) -> Floats:
        """The finite-difference steps for the initial position and velocity.

        With Coulomb friction, each reversal makes the response a staircase in the initial velocity, and position
        integrates the stairs. The step must then span several of them.
        """
        velocity_step = 1e-2 if "position" in self.rows else 1e-5
        return np.asarray(np.nan_to_num(np.fmax.reduce(np.abs(self.recording.motion))) * [1e-5, velocity_step] + 1e-12)

    def _state_sensitivities(self, points: Floats, residuals: Floats) -> Floats:
        """Return how much each residual decreases for one step in the initial position, and in the initial velocity."""
        restarts, starts = self.rollouts.restarts, self.recording.segment_starts
        sensitivities = np.empty((*residuals.shape, 2))
        for column, step in enumerate(self._state_steps):
            before = restarts[starts, column]
            restarts[starts, column] += step
            sensitivities[..., column] = residuals - self._weighted(points)
            restarts[starts, column] = before
        return sensitivities


def orthonormal_basis(columns: Floats) -> Floats:
    """Return an orthonormal basis of the column space."""
    basis, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return basis[:, singular_values > 1e-6 * singular_values.max(initial=0.0)]


@dataclass
class Fit:
    """A model with its residuals on several recordings, and the best point found so far."""

    model: Model
    residuals: list[Residuals]
    horizon_s: float  # infinite for a free run
    point: Floats

    @classmethod
    def at(cls, model: Model, recordings: Sequence[Recording], horizon_s: float, point: Floats) -> "Fit":
        return cls(model, [Residuals(model, recording, horizon_s) for recording in recordings], horizon_s, point)

    @property
    def values(self) -> Floats:
        return self.model.values(self.point)

    def evaluate(self, points: Floats) -> Floats:
        return np.concatenate([residuals.evaluate(points) for residuals in self.residuals], axis=1)

    def rms_residuals(self, points: Floats) -> dict[str, Floats]:
        """Return each signal's unweighted RMS residual over all recordings, for each point."""
        weights = np.concatenate([residuals.weights for residuals in self.residuals])
        samples = np.concatenate([residuals.samples for residuals in self.residuals])
        signal_of = np.concatenate([residuals.signal_of for residuals in self.residuals])
        squares, rms = (self.evaluate(points) / weights) ** 2, {}
        for signal in dict.fromkeys(signal_of.tolist()):
            mask = signal_of == signal
            floor = _MIN_RELATIVE_RMS * math.sqrt(np.mean(samples[mask] ** 2)) + 1e-15
            rms[signal] = np.maximum(np.sqrt(squares[:, mask].mean(axis=1)), floor)
        return rms

    def cost(self, points: Floats) -> Floats:
        """Return the mean logarithm of the signals' RMS residuals, a cost that needs no weights."""
        return np.asarray(np.mean(np.log(list(self.rms_residuals(points).values())), axis=0))

    def jacobian(self, point: Floats, *, central: bool = False) -> Floats:
        """Return the Jacobian of the residuals, by finite differences."""
        steps = np.diag(1e-4 * np.clip(np.minimum(point, 1 - point), 1e-2, None))
        above, below = np.clip(point + steps, 0, 1), np.clip(point - steps, 0, 1)
        if not central:
            above, below = np.where(point < 0.5, above, below), point[None]
        residuals = self.evaluate(np.concatenate([above, below]))
        return np.asarray(((residuals[: len(point)] - residuals[len(point) :]) / np.diagonal(above - below)[:, None]).T)

    def reweight(self) -> None:
        """Weight each signal by the inverse of its RMS residual and, in a free run, refit the initial states."""
        scales = self.rms_residuals(self.point[None])
        for residuals in self.residuals:
            for signal in residuals.rows:
                residuals.weights[residuals.signal_of == signal] = 1 / scales[signal][0]
            if math.isinf(self.horizon_s):
                residuals.fit_initial_states(self.point)

    def improve(self, rounds: int, evaluations: int = 25) -> "Fit":
        """Run iteratively reweighted least squares, updating the point in place."""
        # Weak regularisation keeps unidentifiable parameters off their bounds.
        regularisation = 0.1 * np.eye(len(self.point))
        for _ in range(rounds):
            self.reweight()
            self.point = least_squares(
                lambda point: np.append(self.evaluate(point[None])[0], regularisation @ (point - 0.5)),
                np.clip(self.point, 1e-9, 1 - 1e-9),
                lambda point: np.vstack([self.jacobian(point), regularisation]),
                bounds=(0, 1),
                x_scale="jac",
                ftol=1e-6,
                max_nfev=evaluations,
            ).x
        self.reweight()
        return self


def horizon_for(recordings: Sequence[Recording], given_s: float | None) -> float:
    return given_s or max(DEFAULT_HORIZON_S, _MIN_HORIZON_ROWS * max(one.period_s for one in recordings))


def search(model: Model, recordings: Sequence[Recording], horizon_s: float, near: Floats | None = None) -> Fit:
    """Find the best fit from several start points. `near` is a guess for the first coordinates.

    The search begins with a short horizon, which keeps the residuals small even far from the optimum.
    """
    candidates = qmc.Sobol(len(model.priors), seed=0).random(_CANDIDATES if near is None else _CANDIDATES // 4)
    candidates[::2] **= 4  # favour small values, as a prior may be orders of magnitude too wide
    if near is not None:
        candidates[1::2, : len(near)] = near
    short_s = min(horizon_s, horizon_for(recordings, None))
    screening = Fit.at(model, recordings, short_s, candidates[0])
    costs = np.concatenate([screening.cost(batch) for batch in np.split(candidates, len(candidates) // 8)])
    starts = candidates[np.argsort(costs)[:_START_POINTS]]
    fits = [Fit.at(model, recordings, short_s, start).improve(1, evaluations=15) for start in starts]
    return extend_horizon(min(fits, key=lambda fit: float(fit.cost(fit.point[None])[0])).improve(2), horizon_s)


def extend_horizon(fit: Fit, horizon_s: float) -> Fit:
    """Extend the horizon in stages and refit at each, because a long horizon has many local minima."""
    recordings = [residuals.recording for residuals in fit.residuals]
    duration_s = max(recording.rows * recording.period_s for recording in recordings)
    while fit.horizon_s < horizon_s:
        longer_s = min(_HORIZON_GROWTH * fit.horizon_s, horizon_s) if fit.horizon_s < duration_s else horizon_s
        fit = Fit.at(fit.model, recordings, longer_s, fit.point).improve(2)
    return fit


def prefer_free_run(fit: Fit) -> Fit:
    """Refit as a free run, and return that fit unless its residuals are much larger.

    Resetting the twin to the measured state feeds noise into it, which biases the estimates.
    """
    free = Fit.at(fit.model, [residuals.recording for residuals in fit.residuals], math.inf, fit.point).improve(3)
    restarted_rms, free_rms = (one.rms_residuals(one.point[None]) for one in (fit, free))
    is_acceptable = all(free_rms[signal] <= _MAX_FREE_RUN_RATIO * restarted_rms[signal] for signal in free_rms)
    return free if is_acceptable else fit
