"""Follows a posterior's parameters through recordings, and says when no value of them explains the data."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from twinrig.belief.alarm import SPAN_WINDOWS, judge_span
from twinrig.belief.belief import StoredBelief, worst_rows
from twinrig.belief.model import Floats
from twinrig.belief.particles import PARTICLES, Particles
from twinrig.belief.recording import Recording, weakest_source
from twinrig.belief.rollout import Rollouts
from twinrig.belief.window import Window
from twinrig.files.errors import FileError
from twinrig.files.stored import stamped

ALARM = "new_residual_mode"
_WINDOW_S, _WINDOW_SAMPLES = 0.25, 25  # at least
_TRACE_POINTS = 600
_MOVING = 7.0  # times the usual error, which noise does not reach
_SHARES = {"low": 0.025, "median": 0.5, "high": 0.975}


class Tracker:
    """Give it each run with `begin`, and then with `take`: whole, or in pieces that overlap."""

    def __init__(self, stored: StoredBelief, false_alarms: float = 0.01, seed: int = 0) -> None:
        self.stored, self._false_alarms, self._seed, belief = stored, false_alarms, seed, stored.belief
        self._usual = stored.usual_errors()
        least_s = max(_WINDOW_S, _WINDOW_SAMPLES * max(usual.sample_s for usual in self._usual.values()))
        shortest_s = min(belief.horizons_s.values())
        self._horizon_s = min(shortest_s, least_s)  # so that errors are no larger than those that the posterior records
        self._restarts = math.ceil(least_s / self._horizon_s - 1e-6)
        self.window_s = self._restarts * self._horizon_s
        self.span_s = SPAN_WINDOWS * self.window_s
        self._particles = Particles.from_draws(belief.model, belief.draws, np.random.default_rng(seed))
        self.alarms: list[dict[str, Any]] = []
        self._times_s: list[float] = []
        self._intervals: list[Floats] = []
        self._statistics: list[float] = []
        self._extrapolating: list[float] = []
        self._runs: list[dict[str, Any]] = []
        self.done_s = -math.inf  # in the run's own time

    def too_short(self, name: str) -> FileError:
        needed = f"{self.span_s:.3g} s with samples of {' or '.join(self._usual)}"
        return FileError(f"{name}: is too short to track. That takes more than {needed}.")

    def begin(self, name: str, duration_s: float) -> None:
        """The run's chance of a false alarm is shared among its windows and signals (Bonferroni)."""
        chance = self._false_alarms / max(duration_s / self.window_s, 1.0) / len(self._usual)
        self._thresholds = {s: usual.threshold(self.window_s, self.span_s, chance) for s, usual in self._usual.items()}
        self._recent = deque[Window](maxlen=SPAN_WINDOWS)
        allowed = {s: math.sqrt(self._thresholds[s] * usual.variance) for s, usual in self._usual.items()}
        self._runs.append({"data": name, "from_s": self._times_s[-1] if self._times_s else 0.0, "allowed_rms": allowed})
        self._first_s, self._first_window = math.nan, len(self._times_s)
        self.done_s, self._quiet_windows = -math.inf, SPAN_WINDOWS

    def take(self, recording: Recording, progress: Callable[[str], None] = lambda _: None) -> None:
        """Its whole windows that are new. Raises FileError."""
        model, period_s = self.stored.belief.model, recording.period_s
        self.stored.check_modes(recording.name, np.unique(recording.inputs["mode"]))
        rollouts, every = Rollouts(model, recording), max(round(self._horizon_s / period_s), 1)
        length = every * self._restarts
        self._first_s = recording.time_s[0] if math.isnan(self._first_s) else self._first_s
        for stretch in recording.stretches:
            first = max(int(np.searchsorted(recording.time_s, self.done_s + period_s / 2)), stretch.start)
            if first == stretch.start:
                self._states = rollouts.fresh_states(PARTICLES)
                rollouts.predict(model.values(self._particles.means), slice(first, first + 1), self._states)
                first += 1
            for start in range(first, stretch.stop - length + 1, length):
                inner = slice(start - 1 + every, start + length - 1, every)
                rollouts.restarts[inner] = recording.motion[inner]
                self.done_s = float(recording.time_s[start + length - 1])
                self._step(Window(rollouts, slice(start, start + length), self._states, list(self._usual)))
                progress(f"{recording.name}: {self.done_s:.1f} s")

    def _step(self, window: Window) -> None:
        particles, parents, statistic, signal = self._particles, np.arange(PARTICLES), math.nan, ""
        if window.sampled:
            window.weigh(particles, self._usual, self.stored.discrepancies)
            parents = particles.update(window.errors, window.duration_s)
            self._recent.append(window)
            if len(self._recent) == SPAN_WINDOWS:
                statistic, signal = judge_span(list(self._recent), self._thresholds)
        self._states = window.carried(particles.means, parents)
        self._times_s.append(self._runs[-1]["from_s"] + self.done_s - self._first_s)
        self._intervals.append(self.stored.belief.model.values(particles.quantiles(np.array([*_SHARES.values()]))))
        self._statistics.append(statistic)
        self._extrapolating.append(window.extrapolating)
        self._quiet_windows += 1
        if statistic > 1:
            self._sound(signal)

    def _sound(self, signal: str) -> None:
        """One alarm lasts until a whole span has been quiet."""
        if self._quiet_windows > SPAN_WINDOWS:
            where = {"time_s": self._times_s[-1], "data": self._runs[-1]["data"], "data_time_s": self.done_s}
            self.alarms.append({"kind": ALARM, **where, "signal": signal, "statistic": 0.0})
        self.alarms[-1] |= {"until_s": self._times_s[-1]}
        self.alarms[-1]["statistic"] = max(self.alarms[-1]["statistic"], self._statistics[-1])
        self._quiet_windows = 0

    @property
    def has_judged(self) -> bool:
        """Anything of the present run."""
        return not np.isnan(self._statistics[self._first_window :]).all()

    def end(self) -> None:
        """Raises FileError if nothing of this run could be judged, since that must not look like a quiet run."""
        if not self.has_judged:
            raise self.too_short(self._runs[-1]["data"])

    def _shows_motion(self, recording: Recording) -> bool:
        having = {signal: usual for signal, usual in self._usual.items() if signal in recording.measured}
        return any(np.abs(recording.still_errors(s)).max() > _MOVING * u.variance**0.5 for s, u in having.items())

    def document(self, recordings: Sequence[Recording]) -> dict[str, Any]:
        """Raises FileError if the machine stood still, since that must not look like a quiet run either."""
        if not self.alarms and not any(map(self._shows_motion, recordings)):
            raise FileError(
                f"{', '.join(recording.name for recording in recordings)}: the machine moves too little beside the "
                "twin's usual error for a change to show. Track data in which it works."
            )
        content, model, intervals = self.stored.content, self.stored.belief.model, np.array(self._intervals)
        parameters = {}
        for name, own in zip(model.names, intervals.transpose(2, 1, 0), strict=True):
            was = {key: content["parameters"][name][key] for key in _SHARES}
            is_outside = (own[0] > was["high"]) | (own[2] < was["low"])
            left_s = (
                self._times_s[len(is_outside) - int(np.argmin([*is_outside[::-1], False]))] if is_outside[-1] else None
            )
            parameters[name] = dict(zip(_SHARES, own[:, -1], strict=True)) | {
                "unit": model.unit(name),
                "posterior": was,
            }
            parameters[name] |= {"left_at_s": left_s, "outside_s": is_outside.sum() * self.window_s}
        result = {
            "name": content["name"],
            "source": weakest_source(list(recordings)),
            "posterior_sha256": self.stored.posterior.sha256,
            "form": content["form"],
            "seed": self._seed,
            "false_alarms": self._false_alarms,
            "window_s": self.window_s,
            "alarms": self.alarms,
            "drifted": [name for name, about in parameters.items() if about["left_at_s"] is not None],
            "parameters": parameters,
            "statistic": np.nanmax(self._statistics),  # the largest; over 1 is an alarm
            "extrapolation": np.mean(self._extrapolating),
            "signals": {s: {"unit": model.unit(s), "usual_rms": u.variance**0.5} for s, u in self._usual.items()},
            "runs": self._runs,
            "data": [recording.described() for recording in recordings],
            "traces": self._traces(intervals),
        }
        return stamped("track", result)

    def _traces(self, intervals: Floats) -> Mapping[str, Any]:
        """For a plot."""
        statistics = np.array(self._statistics)
        rows = worst_rows(np.nan_to_num(statistics), _TRACE_POINTS)

        def thinned(values: Any) -> list[float]:
            return [float(f"{values[row]:.7g}") for row in rows]

        lines = zip(self.stored.belief.model.names, intervals.transpose(2, 1, 0), strict=True)
        parameters = {name: dict(zip(_SHARES, map(thinned, own), strict=True)) for name, own in lines}
        return {"time_s": thinned(self._times_s), "statistic": thinned(statistics), "parameters": parameters}


def track(
    tracker: Tracker, recordings: Sequence[Recording], progress: Callable[[str], None] = lambda _: None
) -> dict[str, Any]:
    """Through the recordings in their order, as one machine's life. Raises FileError."""
    for recording in recordings:
        tracker.begin(recording.name, recording.rows * recording.period_s)
        tracker.take(recording, progress)
        tracker.end()
    return tracker.document(recordings)
