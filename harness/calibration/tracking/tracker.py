"""Follows a posterior's parameters through recordings, and says when no value of them explains the data.

Whether any values of a twin's parameters explain the last few windows.

A track, for a terminal.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from twinrig.calibration.dataset import Recording, weakest_source
from twinrig.calibration.model import Floats
from twinrig.calibration.predictor import CalibratedTwin, worst_rows
from twinrig.calibration.rollout import Rollouts
from twinrig.calibration.tracking.particle_filter import PARTICLES, ParticleFilter
from twinrig.calibration.tracking.window import Window, best_point, least_misfits
from twinrig.config.units import show
from twinrig.util.documents import stamped
from twinrig.util.errors import FileError
from twinrig.util.tables import aligned

SPAN_WINDOWS = 5  # that are judged together

ALARM = "new_residual_mode"
_WINDOW_S, _WINDOW_SAMPLES = 0.25, 25  # at least
_TRACE_POINTS = 600
_MOVING = 7.0  # times the usual error, which noise does not reach
_SHARES = {"low": 0.025, "median": 0.5, "high": 0.975}

_NOTABLE_EXTRAPOLATION = 0.25


def judge_span(windows: Sequence[Window], thresholds: Mapping[str, float]) -> tuple[float, str]:
    """The least RMS error that can be had, over the one allowed, for the signal that does worst; and that signal.

    The parameters may step once. No one value explains the window in which they do, so that one is left out.
    """

    def worst(found: Sequence[Mapping[str, float]]) -> tuple[float, str]:
        # A window without a signal's samples adds nothing, so that a few samples cannot stand for the whole span.
        means = {signal: sum(one.get(signal, 0.0) for one in found) / len(found) for signal in thresholds}
        return max(((mean / thresholds[signal]) ** 0.5, signal) for signal, mean in means.items())

    point, places = best_point(windows, thorough=False), range(len(windows))
    steady = [window.misfits(point) for window in windows]
    least = min(worst(steady[:n] + steady[n + 1 :]) for n in places)
    if least[0] > 1:
        least = min(least, *(worst(least_misfits(windows[:n]) + least_misfits(windows[n + 1 :])) for n in places))
    return least


class Tracker:
    """Give it each run with `begin`, and then with `take`: whole, or in pieces that overlap."""

    def __init__(self, stored: CalibratedTwin, false_alarms: float = 0.01, seed: int = 0) -> None:
        self.stored, self._false_alarms, self._seed, belief = stored, false_alarms, seed, stored.belief
        self._usual = stored.usual_errors()
        least_s = max(_WINDOW_S, _WINDOW_SAMPLES * max(usual.sample_s for usual in self._usual.values()))
        shortest_s = min(belief.horizons_s.values())
        self._horizon_s = min(shortest_s, least_s)  # so that errors are no larger than those that the posterior records
        self._restarts = math.ceil(least_s / self._horizon_s - 1e-6)
        self.window_s = self._restarts * self._horizon_s
        self.span_s = SPAN_WINDOWS * self.window_s
        self._particles = ParticleFilter.from_draws(belief.model, belief.draws, np.random.default_rng(seed))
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


def describe_alarm(alarm: Mapping[str, Any]) -> str:
    return (
        f"{alarm['kind']} at {alarm['data_time_s']:.2f} s of {alarm['data']}: no parameter values explain "
        f"{alarm['signal']}, whose error is {alarm['statistic']:.2f} times that allowed"
    )


def describe_track(track: Mapping[str, Any]) -> str:
    state = "ALARM" if track["alarms"] else "DRIFT" if track["drifted"] else "QUIET"
    lines = [f"{state} track of {track['name']}, form {track['form']} ({track['source']})"]
    lines += [f"  alarm     {describe_alarm(alarm)}" for alarm in track["alarms"]]
    lines += [f"  data      {data['name']}: {data['duration_s']:.4g} s, {data['source']}" for data in track["data"]]
    rows = [
        [name, show(about["median"], about["unit"]), _interval(about), _interval(about["posterior"]), _drift(about)]
        for name, about in track["parameters"].items()
    ]
    lines += ["", *aligned([["parameter", "at the end", "95% interval", "posterior's", ""], *rows]), ""]
    lines.append(
        f"  error     at worst {track['statistic']:.2f} of that allowed, for {100 * track['false_alarms']:g}% false "
        "alarms a run"
    )
    if track["extrapolation"] >= _NOTABLE_EXTRAPOLATION:
        lines.append(
            f"  note      {track['extrapolation']:.0%} of it lies beyond the fitted data, where more error is allowed."
        )
    if track["alarms"]:
        lines.append("  note      The twin's form no longer fits, so do not trust these values.")
    elif track["drifted"]:
        lines.append("  note      The twin's form still fits. Calibrate again.")
    return "\n".join(lines)


def _interval(about: Mapping[str, Any]) -> str:
    return f"{about['low']:.4g} to {about['high']:.4g}"


def _drift(about: Mapping[str, Any]) -> str:
    if about["left_at_s"] is not None:
        return f"drifted, since {about['left_at_s']:.2f} s"
    return f"outside for {about['outside_s']:.3g} s, and back" if about["outside_s"] else ""
