"""The residuals of a twin over one short window of a recording, simulated from the measured state."""

from collections.abc import Mapping, Sequence

import numpy as np

from twinrig.calibration.fit.discrepancy import Discrepancy
from twinrig.calibration.fit.least_squares import orthonormal_basis
from twinrig.calibration.model import Floats
from twinrig.calibration.predictor import ResidualThreshold
from twinrig.calibration.rollout import Rollouts, fit_initial_offset
from twinrig.calibration.tracking.particle_filter import Indices, ParticleFilter, gauss_newton

_MIN_SAMPLES = 8
_MAX_RESIDUAL = 1e8  # in standard deviations, for a simulation that has diverged
_ITERATIONS = 5


class Window:
    def __init__(self, rollouts: Rollouts, rows: slice, states: Floats, signals: Sequence[str]) -> None:
        """Set up the window over `rows`. `states` has one row per particle."""
        self._rollouts, self._rows, self._states = rollouts, rows, states.copy()
        recording, block = rollouts.recording, rollouts.model.spec.block
        self._motion_columns = [list(block.writes).index(name) for name in ("position", "velocity")]
        self._internal_columns = list(range(len(block.writes), states.shape[1]))
        for column, value in zip(self._motion_columns, recording.motion[rows.start - 1], strict=True):
            self._states[:, column] = value if np.isfinite(value) else self._states[:, column]
        fresh = {
            s: np.flatnonzero(np.isfinite(recording.measured[s][rows])) for s in signals if s in recording.measured
        }
        self.sampled = {signal: indices for signal, indices in fresh.items() if len(indices) >= _MIN_SAMPLES}
        self.duration_s = (rows.stop - rows.start) * recording.period_s
        self._counts = np.array([len(indices) for indices in self.sampled.values()], np.intp)
        self._signal_of = np.repeat(np.arange(len(self.sampled)), self._counts)
        self.extrapolating = 0.0  # the share of the window outside the calibrated range
        # Results of `minimum_misfits` for the spans that end with this window, by their length.
        self.misfit_cache: dict[int, list[dict[str, float]]] = {}

    def prepare(
        self,
        particles: ParticleFilter,
        baselines: Mapping[str, ResidualThreshold],
        discrepancies: Mapping[str, Discrepancy],
    ) -> None:
        """Compute the residual weights and projections. Call this before evaluating any residuals.

        The variance includes the uncertainty of the discrepancy, which grows outside the calibrated range.
        """
        self._leader, self.point = particles.leader, particles.means[particles.leader]
        self._fit_initial_state()
        predicted = self._predict(self.point[None], self._states[[self._leader]])
        operating_points = np.nan_to_num(np.stack([predicted["velocity"][0], predicted["torque"][0]], axis=1))
        discrepancy_variances = {s: np.mean(discrepancies[s].at(operating_points)[1] ** 2) for s in self.sampled}
        variances = np.array(
            [baselines[s].variance + baselines[s].systematic_share * discrepancy_variances[s] for s in self.sampled]
        )
        self.extrapolating = float(np.mean([discrepancies[s].is_extrapolating(operating_points) for s in self.sampled]))
        self._sds = np.sqrt(variances)[self._signal_of]
        self._state_basis = self._sensitivity_basis(self._motion_columns + self._internal_columns, 1.0)
        misfits = list(minimum_misfits([self])[0].values())
        correlated_samples = np.clip(
            self._counts * [baselines[s].correlation_time_s / self.duration_s for s in self.sampled], 1.0, self._counts
        )
        self._weights = ((np.maximum(misfits, 1.0) * correlated_samples) ** -0.5)[self._signal_of]
        self._motion_basis = self._sensitivity_basis(self._motion_columns, self._weights)

    def _fit_initial_state(self) -> None:
        """Fit the initial state if only position is measured.

        A velocity derived from noisy positions can be too far off for a linear correction.
        """
        recording = self._rollouts.recording
        if "velocity" in recording.measured or "position" not in self.sampled:
            return
        indices = self.sampled["position"]

        def residuals(offset: Floats) -> Floats:
            states = self._states[[self._leader]]
            states[:, self._motion_columns] += offset
            predicted = self._predict(self.point[None], states)["position"][0]
            return np.asarray(recording.measured["position"][self._rows] - predicted)[indices]

        bounds = recording.initial_state_bounds(self._rows)
        self._states[:, self._motion_columns] += fit_initial_offset(residuals, bounds)

    def filter_residuals(self, points: Floats, parents: Indices) -> Floats:
        """Return residuals for the filter, weighted by effective sample size and reduced if no parameters fit them."""
        residuals = self._normalised_residuals(points, self._states[parents]) * self._weights
        return np.asarray(residuals - residuals @ self._motion_basis @ self._motion_basis.T)

    def alarm_residuals(self, points: Floats) -> Floats:
        """Return residuals for the alarm, without the part that any initial state could explain.

        That includes the twin's internal states, since a parameter step leaves those wrong too.
        """
        residuals = self._normalised_residuals(points, self._states[[self._leader] * len(points)])
        return np.asarray(residuals - residuals @ self._state_basis @ self._state_basis.T)

    def misfits(self, point: Floats) -> dict[str, float]:
        """Return each signal's mean square residual, relative to its expected variance."""
        squares = np.bincount(self._signal_of, self.alarm_residuals(point[None])[0] ** 2) / self._counts
        return dict(zip(self.sampled, squares.tolist(), strict=True))

    def final_states(self, points: Floats, parents: Indices) -> Floats:
        """Simulate each particle, and return the states at the end of the window."""
        states = self._states[parents]
        self._predict(points, states)
        return states

    def _predict(self, points: Floats, states: Floats) -> dict[str, Floats]:
        return self._rollouts.predict(self._rollouts.model.values(points), self._rows, states)

    def _normalised_residuals(self, points: Floats, states: Floats) -> Floats:
        predicted, measured = self._predict(points, states), self._rollouts.recording.measured
        parts = [measured[s][self._rows][indices] - predicted[s][:, indices] for s, indices in self.sampled.items()]
        return np.asarray(np.fmax(np.fmin(np.concatenate(parts, axis=1) / self._sds, _MAX_RESIDUAL), -_MAX_RESIDUAL))

    def _sensitivity_basis(self, columns: Sequence[int], weights: Floats | float) -> Floats:
        """Return a basis of the residuals that a change in these initial states would cause."""
        start, steps = self._states[self._leader], np.zeros((len(columns) + 1, self._states.shape[1]))
        steps[range(1, len(steps)), columns] = 1e-6 * (np.abs(start[columns]) + 1e-2)
        residuals = self._normalised_residuals(np.tile(self.point, (len(steps), 1)), start + steps) * weights
        sensitivities = (residuals[1:] - residuals[0]).T
        norms = np.linalg.norm(sensitivities, axis=0)
        return orthonormal_basis(sensitivities[:, norms > 1e-9] / norms[norms > 1e-9])


def best_point(windows: Sequence[Window], *, thorough: bool) -> Floats:
    """Find the point in the prior that fits the windows best.

    The search starts from the filter's estimate and, if `thorough`, also from the centre of the prior.
    """
    estimate = windows[-1].point
    starts = np.stack([estimate, np.full(len(estimate), 0.5)] if thorough else [estimate])
    points, _, costs = gauss_newton(
        lambda points, _: np.concatenate([window.alarm_residuals(points) for window in windows], axis=1),
        np.arange(len(starts)),
        starts,
        np.tile(estimate, (len(starts), 1)),
        np.tile(np.eye(len(estimate)), (len(starts), 1, 1)),  # weak regularisation of unidentifiable parameters
        _ITERATIONS if thorough else 2,
    )
    return np.asarray(points[np.argmin(costs)])


def minimum_misfits(windows: Sequence[Window]) -> list[dict[str, float]]:
    """Return the misfits of consecutive windows at the single point that fits them best."""
    cache = windows[-1].misfit_cache if windows else {0: []}
    if len(windows) not in cache:
        point = best_point(windows, thorough=True)
        cache[len(windows)] = [window.misfits(point) for window in windows]
    return cache[len(windows)]
