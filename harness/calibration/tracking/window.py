"""A twin's errors over a short stretch of a recording, which it starts from the measured motion."""

from collections.abc import Mapping, Sequence

import numpy as np

from twinrig.calibration.fit.discrepancy import Discrepancy
from twinrig.calibration.fit.least_squares import span_of
from twinrig.calibration.model import Floats
from twinrig.calibration.predictor import ResidualThreshold
from twinrig.calibration.rollout import Rollouts, best_shift
from twinrig.calibration.tracking.particle_filter import Indices, ParticleFilter, descend

_LEAST_SAMPLES = 8
_ASTRAY = 1e8  # deviations, for a twin that has blown up
_ITERATIONS = 5


class Window:
    def __init__(self, rollouts: Rollouts, rows: slice, states: Floats, signals: Sequence[str]) -> None:
        """`states` has a row for each particle."""
        self._rollouts, self._rows, self._states = rollouts, rows, states.copy()
        recording, block = rollouts.recording, rollouts.model.design.block
        self._motion = [list(block.writes).index(name) for name in ("position", "velocity")]
        self._hidden = list(range(len(block.writes), states.shape[1]))
        for column, value in zip(self._motion, recording.motion[rows.start - 1], strict=True):
            self._states[:, column] = value if np.isfinite(value) else self._states[:, column]
        fresh = {
            s: np.flatnonzero(np.isfinite(recording.measured[s][rows])) for s in signals if s in recording.measured
        }
        self.sampled = {signal: own for signal, own in fresh.items() if len(own) >= _LEAST_SAMPLES}
        self.duration_s = (rows.stop - rows.start) * recording.period_s
        self._counts = np.array([len(own) for own in self.sampled.values()], np.intp)
        self._signal_of = np.repeat(np.arange(len(self.sampled)), self._counts)
        self.extrapolating = 0.0  # the share of it that lies beyond the fitted data
        self.fitted: dict[int, list[dict[str, float]]] = {}  # the least misfits of so many windows that end with it

    def weigh(
        self,
        particles: ParticleFilter,
        usual: Mapping[str, ResidualThreshold],
        discrepancies: Mapping[str, Discrepancy],
    ) -> None:
        """Needed before any errors are asked for. The discrepancy's doubt, which grows away from the data, counts."""
        self._leader, self.point = particles.leader, particles.means[particles.leader]
        self._settle_start()
        predicted = self._predict(self.point[None], self._states[[self._leader]])
        places = np.nan_to_num(np.stack([predicted["velocity"][0], predicted["torque"][0]], axis=1))
        doubts = {s: np.mean(discrepancies[s].at(places)[1] ** 2) for s in self.sampled}
        variances = np.array([usual[s].variance + usual[s].systematic_share * doubts[s] for s in self.sampled])
        self.extrapolating = float(np.mean([discrepancies[s].is_extrapolating(places) for s in self.sampled]))
        self._deviations = np.sqrt(variances)[self._signal_of]
        self._any_start = self._effects(self._motion + self._hidden, 1.0)
        least = list(least_misfits([self])[0].values())
        alike = np.clip(self._counts * [usual[s].memory_s / self.duration_s for s in self.sampled], 1.0, self._counts)
        self._weights = ((np.maximum(least, 1.0) * alike) ** -0.5)[self._signal_of]
        self._other_motion = self._effects(self._motion, self._weights)

    def _settle_start(self) -> None:
        """A speed that is worked out from noisy positions can be too far off for its effect to be linear."""
        recording = self._rollouts.recording
        if "velocity" in recording.measured or "position" not in self.sampled:
            return
        own = self.sampled["position"]

        def errors(shift: Floats) -> Floats:
            states = self._states[[self._leader]]
            states[:, self._motion] += shift
            predicted = self._predict(self.point[None], states)["position"][0]
            return np.asarray(recording.measured["position"][self._rows] - predicted)[own]

        self._states[:, self._motion] += best_shift(errors, recording.start_doubts(self._rows))

    def errors(self, points: Floats, parents: Indices) -> Floats:
        """For the filter. They weigh as the independent samples that they are worth, and less if nothing fits them."""
        errors = self._scaled(points, self._states[parents]) * self._weights
        return np.asarray(errors - errors @ self._other_motion @ self._other_motion.T)

    def misses(self, points: Floats) -> Floats:
        """For the alarm. A step leaves the twin's hidden states wrong too, so what those could explain is forgiven."""
        errors = self._scaled(points, self._states[[self._leader] * len(points)])
        return np.asarray(errors - errors @ self._any_start @ self._any_start.T)

    def misfits(self, point: Floats) -> dict[str, float]:
        """Each signal's mean square error, over the one that is usual."""
        squares = np.bincount(self._signal_of, self.misses(point[None])[0] ** 2) / self._counts
        return dict(zip(self.sampled, squares.tolist(), strict=True))

    def carried(self, points: Floats, parents: Indices) -> Floats:
        """The states at its end."""
        states = self._states[parents]
        self._predict(points, states)
        return states

    def _predict(self, points: Floats, states: Floats) -> dict[str, Floats]:
        return self._rollouts.predict(self._rollouts.model.values(points), self._rows, states)

    def _scaled(self, points: Floats, states: Floats) -> Floats:
        predicted, measured = self._predict(points, states), self._rollouts.recording.measured
        parts = [measured[s][self._rows][own] - predicted[s][:, own] for s, own in self.sampled.items()]
        return np.asarray(np.fmax(np.fmin(np.concatenate(parts, axis=1) / self._deviations, _ASTRAY), -_ASTRAY))

    def _effects(self, columns: Sequence[int], weights: Floats | float) -> Floats:
        """Spans the errors that another start in those states would give."""
        start, nudges = self._states[self._leader], np.zeros((len(columns) + 1, self._states.shape[1]))
        nudges[range(1, len(nudges)), columns] = 1e-6 * (np.abs(start[columns]) + 1e-2)
        errors = self._scaled(np.tile(self.point, (len(nudges), 1)), start + nudges) * weights
        effects = (errors[1:] - errors[0]).T
        sizes = np.linalg.norm(effects, axis=0)
        return span_of(effects[:, sizes > 1e-9] / sizes[sizes > 1e-9])


def best_point(windows: Sequence[Window], *, thorough: bool) -> Floats:
    """The values in the whole prior that fit them best, sought from the filter's and, if thorough, from the middle."""
    near = windows[-1].point
    starts = np.stack([near, np.full(len(near), 0.5)] if thorough else [near])
    points, _, costs = descend(
        lambda points, _: np.concatenate([window.misses(points) for window in windows], axis=1),
        np.arange(len(starts)),
        starts,
        np.tile(near, (len(starts), 1)),
        np.tile(np.eye(len(near)), (len(starts), 1, 1)),  # a faint pull, for what the windows say nothing of
        _ITERATIONS if thorough else 2,
    )
    return np.asarray(points[np.argmin(costs)])


def least_misfits(windows: Sequence[Window]) -> list[dict[str, float]]:
    """Of windows that follow each other, at the one point that suits them all best."""
    known = windows[-1].fitted if windows else {0: []}
    if len(windows) not in known:
        point = best_point(windows, thorough=True)
        known[len(windows)] = [window.misfits(point) for window in windows]
    return known[len(windows)]
