"""The parameters whose predictions lie nearest to the recordings."""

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

PRIOR_PRECISION = 12.0  # of a coordinate that is uniform from 0 to 1
DEFAULT_HORIZON_S = 0.1
_LEAST_HORIZON_ROWS = 10
_FINEST_SHARE = 1e-5  # of a signal's size: no error counts as smaller, or perfect data would weigh infinitely
_ASTRAY = 1e6  # stands for the error of a twin that has blown up
_FREE_RUN_ALLOWANCE = 1.3
_HORIZON_GROWTH = 5
_SCOUTS, _STARTS = 128, 3
_VALUES_AT_ONCE = 2**22


class Residuals:
    """A twin's errors on one recording: every sample of every signal, in one vector."""

    def __init__(self, model: Model, recording: Recording, horizon_s: float) -> None:
        self.model, self.recording, self.rollouts = model, recording, Rollouts(model, recording, horizon_s)
        self.rows = {signal: np.flatnonzero(np.isfinite(recording.measured[signal])) for signal in recording.signals}
        self.signal_of = np.concatenate([[signal] * len(rows) for signal, rows in self.rows.items()])
        self.row_of = np.concatenate(list(self.rows.values()))
        self.samples = np.concatenate([recording.measured[signal][rows] for signal, rows in self.rows.items()])
        self.weights = np.ones(len(self.samples))
        self._start_effects: list[tuple[slice | NDArray[np.intp], Floats]] = []
        self.refits_starts = False  # at each point, where the points lie too far apart for the best fit's to serve

    def errors(self, points: Floats) -> Floats:
        """Measured less predicted and weighted, in a row for each point; less what another start would explain."""
        lanes = max(_VALUES_AT_ONCE // self.recording.rows, 2)
        return np.concatenate([self._left(points[first : first + lanes]) for first in range(0, len(points), lanes)])

    def _left(self, points: Floats) -> Floats:
        errors = self._raw(points)
        effects = self._nudged(points, errors) if self.refits_starts and self._start_effects else None
        for places, basis in self._start_effects:
            if effects is None:
                errors[:, places] -= errors[:, places] @ basis @ basis.T
            else:
                for own, effect in zip(errors, effects, strict=True):
                    own_basis = span_of(effect[places])
                    own[places] -= own_basis @ (own[places] @ own_basis)
        return errors

    def _raw(self, points: Floats) -> Floats:
        predicted = self.rollouts.predict(self.model.values(points))
        whole = self.recording.rows
        parts = [predicted[s] if len(rows) == whole else predicted[s][:, rows] for s, rows in self.rows.items()]
        errors: Floats = self.samples - (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1))
        errors *= self.weights
        if not np.abs(errors).max(initial=0.0) < _ASTRAY:
            errors = np.clip(np.nan_to_num(errors, nan=_ASTRAY), -_ASTRAY, _ASTRAY)
        return errors

    def settle_starts(self, point: Floats) -> None:
        """A free run would carry the noise of its first samples for good, so each start is fitted too."""
        restarts, errors = self.rollouts.restarts, self._raw(point[None])
        effects, self._start_effects = self._nudged(point[None], errors)[0], []
        for rows in self.recording.stretches:
            places = np.flatnonzero((rows.start <= self.row_of) & (self.row_of < rows.stop))
            restarts[rows.start] += np.linalg.lstsq(effects[places], errors[0, places], rcond=1e-6)[0] * self._nudges
            is_all = len(places) == len(self.samples)
            self._start_effects.append((slice(None) if is_all else places, span_of(effects[places])))

    @cached_property
    def _nudges(self) -> Floats:
        """Dry friction makes each reversal a small stair in the start, and a position sums those. So it takes a nudge
        that spans several."""
        share = 1e-2 if "position" in self.rows else 1e-5
        return np.asarray(np.nan_to_num(np.fmax.reduce(np.abs(self.recording.motion))) * [1e-5, share] + 1e-12)

    def _nudged(self, points: Floats, errors: Floats) -> Floats:
        """For each point and error, how much a nudge to the starts' position and to their velocity lessens it."""
        restarts, starts, effects = self.rollouts.restarts, self.recording.starts, np.empty((*errors.shape, 2))
        for column, nudge in enumerate(self._nudges):
            before = restarts[starts, column]
            restarts[starts, column] += nudge
            effects[..., column] = errors - self._raw(points)
            restarts[starts, column] = before
        return effects


def span_of(columns: Floats) -> Floats:
    """Orthonormal columns that span those."""
    basis, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return basis[:, sizes > 1e-6 * sizes.max(initial=0.0)]


@dataclass
class Fit:
    model: Model
    comparisons: list[Residuals]
    horizon_s: float  # endless for a free run
    point: Floats

    @classmethod
    def at(cls, model: Model, recordings: Sequence[Recording], horizon_s: float, point: Floats) -> "Fit":
        return cls(model, [Residuals(model, recording, horizon_s) for recording in recordings], horizon_s, point)

    @property
    def values(self) -> Floats:
        return self.model.values(self.point)

    def errors(self, points: Floats) -> Floats:
        return np.concatenate([comparison.errors(points) for comparison in self.comparisons], axis=1)

    def rms_errors(self, points: Floats) -> dict[str, Floats]:
        """Of each signal over all recordings, for each point."""
        joined = {name: np.concatenate([getattr(c, name) for c in self.comparisons]) for name in _JOINED}
        squares, found = (self.errors(points) / joined["weights"]) ** 2, {}
        for signal in dict.fromkeys(joined["signal_of"].tolist()):
            own = joined["signal_of"] == signal
            finest = _FINEST_SHARE * math.sqrt(np.mean(joined["samples"][own] ** 2)) + 1e-15
            found[signal] = np.maximum(np.sqrt(squares[:, own].mean(axis=1)), finest)
        return found

    def misfit(self, points: Floats) -> Floats:
        """The mean logarithm of the signals' errors, which needs no weights."""
        return np.asarray(np.mean(np.log(list(self.rms_errors(points).values())), axis=0))

    def slopes(self, point: Floats, *, central: bool = False) -> Floats:
        """Of each error, by each coordinate."""
        steps = np.diag(1e-4 * np.clip(np.minimum(point, 1 - point), 1e-2, None))
        above, below = np.clip(point + steps, 0, 1), np.clip(point - steps, 0, 1)
        if not central:
            above, below = np.where(point < 0.5, above, below), point[None]
        errors = self.errors(np.concatenate([above, below]))
        return np.asarray(((errors[: len(point)] - errors[len(point) :]) / np.diagonal(above - below)[:, None]).T)

    def reweigh(self) -> None:
        scales = self.rms_errors(self.point[None])
        for comparison in self.comparisons:
            for signal in comparison.rows:
                comparison.weights[comparison.signal_of == signal] = 1 / scales[signal][0]
            if math.isinf(self.horizon_s):
                comparison.settle_starts(self.point)

    def improve(self, rounds: int, evaluations: int = 25) -> "Fit":
        """The prior's faint pull keeps what the data says nothing of away from the walls."""
        pull = 0.1 * np.eye(len(self.point))
        for _ in range(rounds):
            self.reweigh()
            self.point = least_squares(
                lambda point: np.append(self.errors(point[None])[0], pull @ (point - 0.5)),
                np.clip(self.point, 1e-9, 1 - 1e-9),
                lambda point: np.vstack([self.slopes(point), pull]),
                bounds=(0, 1),
                x_scale="jac",
                ftol=1e-6,
                max_nfev=evaluations,
            ).x
        self.reweigh()
        return self


_JOINED = ("weights", "samples", "signal_of")


def horizon_for(recordings: Sequence[Recording], given_s: float | None) -> float:
    return given_s or max(DEFAULT_HORIZON_S, _LEAST_HORIZON_ROWS * max(one.period_s for one in recordings))


def search(model: Model, recordings: Sequence[Recording], horizon_s: float, near: Floats | None = None) -> Fit:
    """Restarting the twin keeps its errors small wherever the search is. `near` starts the first coordinates."""
    scouts = qmc.Sobol(len(model.priors), seed=0).random(_SCOUTS if near is None else _SCOUTS // 4)
    scouts[::2] **= 4  # a prior may be orders of magnitude too wide
    if near is not None:
        scouts[1::2, : len(near)] = near
    short_s = min(horizon_s, horizon_for(recordings, None))
    surveyor = Fit.at(model, recordings, short_s, scouts[0])
    misfits = np.concatenate([surveyor.misfit(few) for few in np.split(scouts, len(scouts) // 8)])
    starts = scouts[np.argsort(misfits)[:_STARTS]]
    fits = [Fit.at(model, recordings, short_s, start).improve(1, evaluations=15) for start in starts]
    return lengthened(min(fits, key=lambda fit: float(fit.misfit(fit.point[None])[0])).improve(2), horizon_s)


def lengthened(fit: Fit, horizon_s: float) -> Fit:
    """By stages, since over a long horizon the errors have many false minima."""
    recordings = [comparison.recording for comparison in fit.comparisons]
    whole_s = max(recording.rows * recording.period_s for recording in recordings)
    while fit.horizon_s < horizon_s:
        longer_s = min(_HORIZON_GROWTH * fit.horizon_s, horizon_s) if fit.horizon_s < whole_s else horizon_s
        fit = Fit.at(fit.model, recordings, longer_s, fit.point).improve(2)
    return fit


def freed(fit: Fit) -> Fit:
    """Restarts feed noise into the twin, and that biases a fit. So it runs free, unless it then drifts."""
    free = Fit.at(fit.model, [comparison.recording for comparison in fit.comparisons], math.inf, fit.point).improve(3)
    restarted_errors, free_errors = (one.rms_errors(one.point[None]) for one in (fit, free))
    holds = all(free_errors[signal] <= _FREE_RUN_ALLOWANCE * restarted_errors[signal] for signal in free_errors)
    return free if holds else fit
