"""A posterior, ready to predict with.

How large a twin's errors may be, by what its posterior records of them and by a rate of false alarms.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import fdtri

from twinrig.calibration.dataset import Recording
from twinrig.calibration.fit.discrepancy import Discrepancy
from twinrig.calibration.loaders import Reading
from twinrig.calibration.model import Floats, Model, model_of
from twinrig.calibration.rollout import Rollouts, best_shift
from twinrig.loop.axis import Mode
from twinrig.models.plants.prediction import NORMAL_95
from twinrig.schema.distribution import Distribution
from twinrig.schema.posterior import Posterior, read_posterior
from twinrig.util.errors import ConfigError, FileError

_FINEST_SHARE = 1e-4  # of a signal's size, or a posterior of perfect data would allow no error at all

_BAND_DRAWS = 40
_TRACE_POINTS = 1200


@dataclass(frozen=True)
class ResidualThreshold:
    """Of one signal in the calibration: its noise and its discrepancy together."""

    variance: float
    duration_s: float
    sample_s: float
    memory_s: float  # the time that is worth one independent sample
    traces: Sequence[Mapping[str, Any]]
    systematic_share: float = 1.0  # of the variance. Only that part grows away from the data; noise does not

    @classmethod
    def recorded(cls, posterior: Mapping[str, Any], signal: str) -> "ResidualThreshold":
        fit, traces = posterior["fit"][signal], [trace for trace in posterior["traces"] if trace["signal"] == signal]
        names = {trace["data"] for trace in traces}
        duration_s = sum(data["duration_s"] for data in posterior["data"] if data["name"] in names)
        finest = _FINEST_SHARE * max(np.abs(trace["measured"]).max() for trace in traces) + 1e-12
        spacings_s = duration_s / fit["samples"], duration_s / fit["independent_samples"]
        variance = max(fit["rmse"], finest) ** 2
        share = min(posterior["discrepancy"][signal]["rms"] ** 2 / variance, 1.0)
        return cls(variance, duration_s, *spacings_s, traces, share)

    def freedom_per_s(self, window_s: float) -> float:
        """The degrees of freedom of the mean square. Errors that are correlated have few, and so have those that come
        in bursts, as the scatter between the calibration's own windows shows (Satterthwaite, 1946)."""
        squares = []
        for trace in self.traces:
            time_s, errors = np.array(trace["time_s"]), np.subtract(trace["measured"], trace["twin"])
            _, window_of = np.unique((time_s - time_s[0]) // window_s, return_inverse=True)
            squares += list(np.bincount(window_of, errors**2) / np.bincount(window_of))
        scatter = float(np.var(squares))
        bursts = 2 * float(np.mean(squares)) ** 2 / scatter / window_s if scatter else np.inf
        return min(1 / self.memory_s, bursts)

    def threshold(self, window_s: float, span_s: float, chance: float) -> float:
        """That a healthy span's mean square exceeds with that chance, as a multiple of the variance. The variance is an
        estimate too, so this is a quantile of Fisher's F."""
        per_s = self.freedom_per_s(window_s)
        span, calibration = (max(per_s * duration_s, 1.0) for duration_s in (span_s, self.duration_s))
        return float(1 / fdtri(calibration, span, chance))


def worst_rows(sizes: Floats, most: int) -> list[int]:
    """Thins a trace to the worst row of each stretch, so that no spike is lost."""
    stretches = np.array_split(np.arange(len(sizes)), min(most, len(sizes)))
    return [stretch[np.argmax(sizes[stretch])] for stretch in stretches]


@dataclass(frozen=True)
class Prediction:
    """Of one signal, in the rows that have a sample."""

    time_s: Floats
    measured: Floats
    twin: Floats
    places: Floats  # the twin's velocity and torque
    parameter_sd: Floats

    @property
    def errors(self) -> Floats:
        return self.measured - self.twin

    def band(self, discrepancy: Discrepancy) -> tuple[Floats, Floats]:
        """Its middle and half its width, for 95% of the samples."""
        mean, sd = discrepancy.at(self.places)
        return self.twin + mean, NORMAL_95 * np.sqrt(self.parameter_sd**2 + sd**2 + discrepancy.noise**2)

    def trace(self, discrepancy: Discrepancy) -> dict[str, list[float]]:
        """For a plot."""
        rows, (middle, half) = worst_rows(np.abs(self.errors), _TRACE_POINTS), self.band(discrepancy)
        lines = {"time_s": self.time_s, "measured": self.measured, "twin": self.twin}
        lines |= {"low": middle - half, "high": middle + half}
        return {name: [float(f"{value:.8g}") for value in line[rows]] for name, line in lines.items()}


@dataclass(frozen=True)
class Predictor:
    model: Model
    best: Floats  # the fitted parameters
    draws: Floats  # a row of them for each draw
    horizons_s: Mapping[str, float]  # how often the twin restarts, for each signal's prediction

    def predict(self, recording: Recording, signal: str, horizon_s: float | None = None) -> Prediction:
        horizon_s = horizon_s or self.horizons_s[signal]
        rollouts = Rollouts(self.model, recording, horizon_s)
        for stretch in recording.stretches if math.isinf(horizon_s) and signal != "torque" else ():
            self._settle_start(rollouts, stretch, signal)
        rows = np.flatnonzero(np.isfinite(recording.measured[signal]))
        own = {name: values[0, rows] for name, values in rollouts.predict(self.best[None]).items()}
        draws, squares = self.draws[:_BAND_DRAWS], np.zeros(len(rows))
        for few in np.array_split(draws, math.ceil(len(draws) / 8)):
            squares += np.sum((rollouts.predict(few)[signal][:, rows] - own[signal]) ** 2, axis=0)
        places, measured = np.stack([own["velocity"], own["torque"]], axis=1), recording.measured[signal][rows]
        return Prediction(recording.time_s[rows], measured, own[signal], places, np.sqrt(squares / len(draws)))

    def _settle_start(self, rollouts: Rollouts, rows: slice, signal: str) -> None:
        """A free run would carry the noise of its first samples for good. Only so much of an error is forgiven."""
        measured, start = rollouts.recording.measured[signal][rows], rollouts.restarts[rows.start].copy()

        def errors(shift: Floats) -> Floats:
            rollouts.restarts[rows.start] = start + shift
            return np.asarray(measured - rollouts.predict(self.best[None], rows)[signal][0])[np.isfinite(measured)]

        rollouts.restarts[rows.start] = start + best_shift(errors, rollouts.recording.start_doubts(rows))


@dataclass(frozen=True)
class CalibratedTwin:
    posterior: Posterior
    belief: Predictor
    discrepancies: dict[str, Discrepancy]
    reading: Reading

    @property
    def content(self) -> dict[str, Any]:
        return self.posterior.content

    def usual_errors(self) -> dict[str, ResidualThreshold]:
        return {signal: ResidualThreshold.recorded(self.content, signal) for signal in self.discrepancies}

    def check_modes(self, name: str, modes: Iterable[float]) -> None:
        """Raises FileError if the twin would have to guess the drive's loop."""
        if (gains := self.belief.model.guessed_gains) and {*modes} & {Mode.VELOCITY, Mode.POSITION}:
            raise FileError(
                f"{name}: the drive closes its own loop, and the posterior has no {' or '.join(gains)}. "
                "Give that in the twin file, and calibrate again."
            )


def load_belief(path: Path) -> CalibratedTwin:
    """Raises FileError."""
    posterior = read_posterior(path)
    content, stored = posterior.content, posterior.content["model"]
    priors = {
        name: Distribution(prior["kind"], tuple(prior["numbers"]), tuple(prior["weights"]))
        for name, prior in stored["priors"].items()
    }
    known = {key: value for key, value in stored["keys"].items() if key not in priors}
    try:
        model = model_of(content["form"], stored["kind"], stored["motion"], posterior.twin(), known, priors)
    except ConfigError as problem:
        raise FileError(f"{path}: its model {problem}") from None
    best = np.array([stored["parameters"][name] for name in priors])
    horizons_s = {signal: horizon_s or math.inf for signal, horizon_s in content["horizons_s"].items()}
    return CalibratedTwin(
        posterior,
        Predictor(model, best, posterior.draws(list(priors)), horizons_s),
        {signal: Discrepancy.restored(stored) for signal, stored in content["discrepancy"].items()},
        Reading(**content["reading"]).moved(path.absolute().parent),
    )
