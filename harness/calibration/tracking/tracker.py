"""Tracking of a calibrated twin's parameters through recordings, with an alarm when no values explain the data."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from twinrig.calibration.dataset import Recording, weakest_source
from twinrig.calibration.model import Floats
from twinrig.calibration.predictor import CalibratedTwin, peak_rows
from twinrig.calibration.rollout import Rollouts
from twinrig.calibration.tracking.particle_filter import PARTICLES, ParticleFilter
from twinrig.calibration.tracking.window import Window, best_point, minimum_misfits
from twinrig.record.analyses.track import (
    Alarm,
    CredibleInterval,
    ParameterTrace,
    TrackDocument,
    TrackedParameter,
    TrackedRecording,
    TrackedSignal,
    TrackTraces,
)
from twinrig.util.errors import FileError

_ALARM_KIND = "new_residual_mode"
_SPAN_WINDOWS = 5  # consecutive windows that are tested together
_MIN_WINDOW_S, _MIN_WINDOW_SAMPLES = 0.25, 25
_TRACE_POINTS = 600
_MOTION_THRESHOLD = 7.0  # times the calibration's RMS residual, which noise does not reach
_QUANTILES = np.array([0.025, 0.5, 0.975])


def _alarm_statistic(windows: Sequence[Window], thresholds: Mapping[str, float]) -> tuple[float, str]:
    """Return the smallest achievable RMS residual of the worst signal, relative to its threshold, and that signal.

    The parameters may step once. No single value explains the window with the step, so that window is left out.
    """

    def worst(misfits: Sequence[Mapping[str, float]]) -> tuple[float, str]:
        # A window without samples of a signal counts as zero, so that a few samples cannot decide the whole span.
        means = {signal: sum(misfit.get(signal, 0.0) for misfit in misfits) / len(misfits) for signal in thresholds}
        return max(((mean / thresholds[signal]) ** 0.5, signal) for signal, mean in means.items())

    point, indices = best_point(windows, thorough=False), range(len(windows))
    constant = [window.misfits(point) for window in windows]
    best = min(worst(constant[:n] + constant[n + 1 :]) for n in indices)
    if best[0] > 1:
        best = min(best, *(worst(minimum_misfits(windows[:n]) + minimum_misfits(windows[n + 1 :])) for n in indices))
    return best


class Tracker:
    """A parameter tracker. For each run, call `begin`, `process` (once, or with overlapping parts) and `end`."""

    def __init__(self, twin: CalibratedTwin, false_alarm_rate: float = 0.01, seed: int = 0) -> None:
        self.twin, self._false_alarm_rate, self._seed = twin, false_alarm_rate, seed
        self._baselines = twin.residual_thresholds()
        sample_period_s = max(baseline.sample_period_s for baseline in self._baselines.values())
        min_window_s = max(_MIN_WINDOW_S, _MIN_WINDOW_SAMPLES * sample_period_s)
        # A longer horizon than the calibration's would give larger residuals than the posterior records.
        self._horizon_s = min(*twin.predictor.horizons_s.values(), min_window_s)
        self._horizons_per_window = math.ceil(min_window_s / self._horizon_s - 1e-6)
        self.window_s = self._horizons_per_window * self._horizon_s
        self.span_s = _SPAN_WINDOWS * self.window_s
        self._particles = ParticleFilter.from_draws(twin.model, twin.predictor.draws, np.random.default_rng(seed))
        self.alarms: list[Alarm] = []
        self._times_s: list[float] = []
        self._intervals: list[Floats] = []
        self._statistics: list[float] = []
        self._extrapolating: list[float] = []
        self._runs: list[TrackedRecording] = []
        self.processed_until_s = -math.inf  # in the current run's time

    def too_short_error(self, name: str) -> FileError:
        required = f"{self.span_s:.3g} s with samples of {' or '.join(self._baselines)}"
        return FileError(f"{name}: is too short to track. Tracking needs more than {required}.")

    def begin(self, name: str, duration_s: float) -> None:
        """Start a run. Its false alarm rate is divided among its windows and signals (Bonferroni correction)."""
        probability = self._false_alarm_rate / max(duration_s / self.window_s, 1.0) / len(self._baselines)
        self._thresholds = {
            signal: baseline.threshold(self.window_s, self.span_s, probability)
            for signal, baseline in self._baselines.items()
        }
        threshold_rms = {s: math.sqrt(ratio * self._baselines[s].variance) for s, ratio in self._thresholds.items()}
        from_s = self._times_s[-1] if self._times_s else 0.0
        self._runs.append(TrackedRecording.of(name=name, from_s=from_s, threshold_rms=threshold_rms))
        self._recent = deque[Window](maxlen=_SPAN_WINDOWS)
        self._first_s, self._first_window = math.nan, len(self._times_s)
        self.processed_until_s, self._windows_since_alarm = -math.inf, _SPAN_WINDOWS

    def process(self, recording: Recording, progress: Callable[[str], None] = lambda _: None) -> None:
        """Track through each complete window that has not been processed yet. Raises FileError."""
        model, period_s = self.twin.model, recording.period_s
        self.twin.check_modes(recording.name, np.unique(recording.inputs["mode"]))
        rollouts, horizon_rows = Rollouts(model, recording), max(round(self._horizon_s / period_s), 1)
        window_rows = horizon_rows * self._horizons_per_window
        self._first_s = recording.time_s[0] if math.isnan(self._first_s) else self._first_s
        for segment in recording.segments:
            first = max(int(np.searchsorted(recording.time_s, self.processed_until_s + period_s / 2)), segment.start)
            if first == segment.start:
                self._states = rollouts.initial_states(PARTICLES)
                rollouts.predict(model.values(self._particles.means), slice(first, first + 1), self._states)
                first += 1
            for start in range(first, segment.stop - window_rows + 1, window_rows):
                restart_rows = slice(start - 1 + horizon_rows, start + window_rows - 1, horizon_rows)
                rollouts.restarts[restart_rows] = recording.motion[restart_rows]
                self.processed_until_s = float(recording.time_s[start + window_rows - 1])
                self._step(Window(rollouts, slice(start, start + window_rows), self._states, list(self._baselines)))
                progress(f"{recording.name}: {self.processed_until_s:.1f} s")

    def _step(self, window: Window) -> None:
        particles, parents, statistic, signal = self._particles, np.arange(PARTICLES), math.nan, ""
        if window.sampled:
            window.prepare(particles, self._baselines, self.twin.discrepancies)
            parents = particles.update(window.filter_residuals, window.duration_s)
            self._recent.append(window)
            if len(self._recent) == _SPAN_WINDOWS:
                statistic, signal = _alarm_statistic(list(self._recent), self._thresholds)
        self._states = window.final_states(particles.means, parents)
        self._times_s.append(self._runs[-1].from_s + self.processed_until_s - self._first_s)
        self._intervals.append(self.twin.model.values(particles.quantiles(_QUANTILES)))
        self._statistics.append(statistic)
        self._extrapolating.append(window.extrapolating)
        self._windows_since_alarm += 1
        if statistic > 1:
            self._record_alarm(signal, statistic)

    def _record_alarm(self, signal: str, statistic: float) -> None:
        """Start an alarm, or extend the last one unless a whole span has been below the threshold since."""
        time_s = float(self._times_s[-1])
        if self._windows_since_alarm > _SPAN_WINDOWS:
            self.alarms.append(
                Alarm.of(
                    kind=_ALARM_KIND,
                    time_s=time_s,
                    recording=self._runs[-1].name,
                    recording_time_s=self.processed_until_s,
                    signal=signal,
                    statistic=0.0,
                    until_s=time_s,
                )
            )
        alarm = self.alarms[-1]
        alarm.until_s, alarm.statistic = time_s, max(alarm.statistic, statistic)
        self._windows_since_alarm = 0

    @property
    def has_tested_run(self) -> bool:
        """Whether at least one span of the current run has been tested for an alarm."""
        return not np.isnan(self._statistics[self._first_window :]).all()

    def end(self) -> None:
        """Finish a run. Raises FileError if it was too short to test, since that must not look like a healthy run."""
        if not self.has_tested_run:
            raise self.too_short_error(self._runs[-1].name)

    def _has_motion(self, recording: Recording) -> bool:
        return any(
            np.abs(recording.standstill_residuals(signal)).max() > _MOTION_THRESHOLD * baseline.variance**0.5
            for signal, baseline in self._baselines.items()
            if signal in recording.measured
        )

    def document(self, recordings: Sequence[Recording]) -> TrackDocument:
        """Build the result. Raises FileError if the axis stood still, since that must not look like a healthy run."""
        if not self.alarms and not any(map(self._has_motion, recordings)):
            raise FileError(
                f"{', '.join(recording.name for recording in recordings)}: the axis moves too little, relative to the "
                "twin's residuals, for a change to be detected. Track data with more motion."
            )
        posterior, model = self.twin.document, self.twin.model
        histories = dict(zip(model.names, np.array(self._intervals).transpose(2, 1, 0), strict=True))
        parameters = {name: self._final_estimate(name, *history) for name, history in histories.items()}
        return TrackDocument.create(
            name=posterior.name,
            source=weakest_source(recordings),
            posterior_sha256=self.twin.posterior.sha256,
            form=posterior.form,
            seed=self._seed,
            false_alarm_rate=self._false_alarm_rate,
            window_s=self.window_s,
            alarms=self.alarms,
            drifted=[name for name, parameter in parameters.items() if parameter.drifted_since_s is not None],
            parameters=parameters,
            statistic=np.nanmax(self._statistics),
            extrapolation=np.mean(self._extrapolating),
            signals={
                signal: TrackedSignal.of(unit=model.unit(signal), calibration_rms=baseline.variance**0.5)
                for signal, baseline in self._baselines.items()
            },
            runs=self._runs,
            recordings=[recording.info for recording in recordings],
            traces=self._traces(histories),
        )

    def _final_estimate(self, name: str, low: Floats, median: Floats, high: Floats) -> TrackedParameter:
        """Summarise a parameter's history. It has drifted if its last interval does not overlap the calibrated one."""
        calibrated = self.twin.document.parameters[name]
        is_outside = (low > calibrated.high) | (high < calibrated.low)
        final_windows_outside = int(np.argmin([*is_outside[::-1], False]))
        return TrackedParameter.of(
            low=low[-1],
            median=median[-1],
            high=high[-1],
            unit=self.twin.model.unit(name),
            calibrated=CredibleInterval(low=calibrated.low, median=calibrated.median, high=calibrated.high),
            drifted_since_s=self._times_s[-final_windows_outside] if final_windows_outside else None,
            outside_s=is_outside.sum() * self.window_s,
        )

    def _traces(self, histories: Mapping[str, Floats]) -> TrackTraces:
        rows = peak_rows(np.nan_to_num(self._statistics), _TRACE_POINTS)

        def decimate(values: Floats | list[float]) -> list[float]:
            return [float(f"{values[row]:.7g}") for row in rows]

        parameters = {
            name: ParameterTrace(low=decimate(low), median=decimate(median), high=decimate(high))
            for name, (low, median, high) in histories.items()
        }
        return TrackTraces(time_s=decimate(self._times_s), statistic=decimate(self._statistics), parameters=parameters)


def track(
    tracker: Tracker, recordings: Sequence[Recording], progress: Callable[[str], None] = lambda _: None
) -> TrackDocument:
    """Track through the recordings in order, as the history of one axis. Raises FileError."""
    for recording in recordings:
        tracker.begin(recording.name, recording.rows * recording.period_s)
        tracker.process(recording, progress)
        tracker.end()
    return tracker.document(recordings)
