"""Posterior predictions of a calibrated twin, and the size of residual to expect from it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import fdtri

from twinrig.calibration.dataset import Recording
from twinrig.calibration.fit.discrepancy import Discrepancy
from twinrig.calibration.loaders import rebase_paths
from twinrig.calibration.model import Floats, Model, build_model
from twinrig.calibration.rollout import Rollouts, fit_initial_offset
from twinrig.loop.axis import Mode
from twinrig.models.plants.prediction import NORMAL_95
from twinrig.record.analyses.posterior import PosteriorDocument, PredictionTrace, ReadOptions
from twinrig.schema.distribution import Distribution
from twinrig.schema.posterior import Posterior, read_posterior
from twinrig.util.errors import ConfigError, FileError

_MIN_RELATIVE_RMS = 1e-4  # of a signal's peak. Without a floor, noise-free data would give a threshold of zero
_BAND_DRAWS = 40
_TRACE_POINTS = 1200


@dataclass(frozen=True)
class ResidualThreshold:
    """The statistics of one signal's calibration residuals (noise plus discrepancy), which set an alarm threshold."""

    variance: float
    duration_s: float
    sample_period_s: float
    correlation_time_s: float  # the duration that is equivalent to one independent sample
    traces: Sequence[tuple[Floats, Floats]]  # the times and residuals of each recording
    systematic_share: float = 1.0  # of the variance. Unlike noise, this part grows outside the calibrated range

    @classmethod
    def from_posterior(cls, posterior: PosteriorDocument, signal: str) -> "ResidualThreshold":
        fit, traces = posterior.fit[signal], [trace for trace in posterior.traces if trace.signal == signal]
        names = {trace.recording for trace in traces}
        duration_s = sum(recording.duration_s for recording in posterior.recordings if recording.name in names)
        min_rms = _MIN_RELATIVE_RMS * max(np.abs(trace.measured).max() for trace in traces) + 1e-12
        variance = max(fit.rmse, min_rms) ** 2
        return cls(
            variance,
            duration_s,
            duration_s / fit.samples,
            duration_s / fit.independent_samples,
            [(np.array(trace.time_s), np.subtract(trace.measured, trace.predicted)) for trace in traces],
            min(posterior.discrepancy[signal].rms ** 2 / variance, 1.0),
        )

    def _degrees_of_freedom_per_s(self, window_s: float) -> float:
        """Estimate the degrees of freedom of the mean square residual, per second of data.

        Correlated residuals have few. So do residuals that come in bursts, which shows as variance between the
        calibration's own windows (Satterthwaite, 1946).
        """
        mean_squares = []
        for time_s, residuals in self.traces:
            _, window_of = np.unique((time_s - time_s[0]) // window_s, return_inverse=True)
            mean_squares += list(np.bincount(window_of, residuals**2) / np.bincount(window_of))
        variance = float(np.var(mean_squares))
        from_bursts = 2 * float(np.mean(mean_squares)) ** 2 / variance / window_s if variance else np.inf
        return min(1 / self.correlation_time_s, from_bursts)

    def threshold(self, window_s: float, span_s: float, probability: float) -> float:
        """Return the mean square residual that a healthy span exceeds with that probability, relative to `variance`.

        The variance is an estimate too, so this is a quantile of the F distribution.
        """
        per_s = self._degrees_of_freedom_per_s(window_s)
        span, calibration = (max(per_s * duration_s, 1.0) for duration_s in (span_s, self.duration_s))
        return float(1 / fdtri(calibration, span, probability))


def peak_rows(magnitudes: Floats, count: int) -> list[int]:
    """Decimate to at most `count` rows, keeping the peak of each bin so that no spike is lost."""
    bins = np.array_split(np.arange(len(magnitudes)), min(count, len(magnitudes)))
    return [rows[np.argmax(magnitudes[rows])] for rows in bins]


@dataclass(frozen=True)
class Prediction:
    """The prediction of one signal, in the rows that have a measurement."""

    time_s: Floats
    measured: Floats
    predicted: Floats
    operating_points: Floats  # the predicted velocity and torque
    parameter_sd: Floats  # the prediction's standard deviation from parameter uncertainty

    @property
    def residuals(self) -> Floats:
        return self.measured - self.predicted

    def band(self, discrepancy: Discrepancy) -> tuple[Floats, Floats]:
        """Return the centre and half width of the 95% prediction band."""
        mean, sd = discrepancy.at(self.operating_points)
        return self.predicted + mean, NORMAL_95 * np.sqrt(self.parameter_sd**2 + sd**2 + discrepancy.noise**2)

    def trace(self, recording: str, signal: str, discrepancy: Discrepancy) -> PredictionTrace:
        """Decimate the prediction for plotting."""
        rows, (centre, half_width) = peak_rows(np.abs(self.residuals), _TRACE_POINTS), self.band(discrepancy)
        lines = {"time_s": self.time_s, "measured": self.measured, "predicted": self.predicted}
        lines |= {"low": centre - half_width, "high": centre + half_width}
        rounded = {name: [float(f"{value:.8g}") for value in line[rows]] for name, line in lines.items()}
        return PredictionTrace.of(recording=recording, signal=signal, **rounded)


@dataclass(frozen=True)
class Predictor:
    model: Model
    best_fit: Floats  # the values of the fitted parameters
    draws: Floats  # one row of values per posterior draw
    horizons_s: Mapping[str, float]  # for each signal, how often the twin is reset to the measured state

    def predict(self, recording: Recording, signal: str, horizon_s: float | None = None) -> Prediction:
        horizon_s = horizon_s or self.horizons_s[signal]
        rollouts = Rollouts(self.model, recording, horizon_s)
        if math.isinf(horizon_s) and signal != "torque":
            for segment in recording.segments:
                self._fit_initial_state(rollouts, segment, signal)
        rows = np.flatnonzero(np.isfinite(recording.measured[signal]))
        best = {name: values[0, rows] for name, values in rollouts.predict(self.best_fit[None]).items()}
        draws, squares = self.draws[:_BAND_DRAWS], np.zeros(len(rows))
        for batch in np.array_split(draws, math.ceil(len(draws) / 8)):
            squares += np.sum((rollouts.predict(batch)[signal][:, rows] - best[signal]) ** 2, axis=0)
        operating_points = np.stack([best["velocity"], best["torque"]], axis=1)
        measured, parameter_sd = recording.measured[signal][rows], np.sqrt(squares / len(draws))
        return Prediction(recording.time_s[rows], measured, best[signal], operating_points, parameter_sd)

    def _fit_initial_state(self, rollouts: Rollouts, rows: slice, signal: str) -> None:
        """Adjust the initial state within the noise bounds, since a free run never recovers from an error in it."""
        measured, initial = rollouts.recording.measured[signal][rows], rollouts.restarts[rows.start].copy()

        def residuals(offset: Floats) -> Floats:
            rollouts.restarts[rows.start] = initial + offset
            return np.asarray(measured - rollouts.predict(self.best_fit[None], rows)[signal][0])[np.isfinite(measured)]

        bounds = rollouts.recording.initial_state_bounds(rows)
        rollouts.restarts[rows.start] = initial + fit_initial_offset(residuals, bounds)


@dataclass(frozen=True)
class CalibratedTwin:
    """A posterior file with its model loaded, ready to predict."""

    posterior: Posterior
    predictor: Predictor
    discrepancies: dict[str, Discrepancy]
    reading: ReadOptions

    @property
    def document(self) -> PosteriorDocument:
        return self.posterior.document

    @property
    def model(self) -> Model:
        return self.predictor.model

    def residual_thresholds(self) -> dict[str, ResidualThreshold]:
        return {signal: ResidualThreshold.from_posterior(self.document, signal) for signal in self.discrepancies}

    def check_modes(self, name: str, modes: Iterable[float]) -> None:
        """Raise FileError if a mode closes a loop in the drive, and the model lacks that loop's gains."""
        if (gains := self.model.missing_gains) and {*modes} & {Mode.VELOCITY, Mode.POSITION}:
            raise FileError(
                f"{name}: the drive closes its own loop, and the posterior has no {' or '.join(gains)}. "
                "Give the gains in the twin file, and calibrate again."
            )


def load_calibrated_twin(path: Path) -> CalibratedTwin:
    """Read a posterior file and load its model. Raises FileError."""
    posterior = read_posterior(path)
    document, fitted = posterior.document, posterior.document.model
    priors = {
        name: Distribution(prior.kind, tuple(prior.numbers), tuple(prior.weights))
        for name, prior in fitted.priors.items()
    }
    known = {key: value for key, value in fitted.keys.items() if key not in priors}
    try:
        model = build_model(document.form, fitted.kind, fitted.motion, posterior.twin(), known, priors)
    except ConfigError as problem:
        raise FileError(f"{path}: its model {problem}") from None
    horizons_s = {signal: horizon_s or math.inf for signal, horizon_s in document.horizons_s.items()}
    return CalibratedTwin(
        posterior,
        Predictor(model, posterior.best_fit, posterior.draws(posterior.fitted), horizons_s),
        {signal: Discrepancy.from_stored(grid) for signal, grid in document.discrepancy.items()},
        rebase_paths(document.reading, path.absolute().parent),
    )
