"""A posterior, ready to predict with."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinrig.belief.discrepancy import Discrepancy
from twinrig.belief.model import Floats, Model, model_of
from twinrig.belief.recording import Recording
from twinrig.belief.rollout import Rollouts
from twinrig.belief.sources import Reading
from twinrig.belief.starts import best_shift
from twinrig.belief.usual_error import UsualError
from twinrig.files.distribution import Distribution
from twinrig.files.errors import FileError, Problem
from twinrig.files.posterior import Posterior, read_posterior
from twinrig.loop.axis import Mode
from twinrig.models.band import NORMAL_95

_BAND_DRAWS = 40
_TRACE_POINTS = 1200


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
class Belief:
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
class StoredBelief:
    posterior: Posterior
    belief: Belief
    discrepancies: dict[str, Discrepancy]
    reading: Reading

    @property
    def content(self) -> dict[str, Any]:
        return self.posterior.content

    def usual_errors(self) -> dict[str, UsualError]:
        return {signal: UsualError.recorded(self.content, signal) for signal in self.discrepancies}

    def check_modes(self, name: str, modes: Iterable[float]) -> None:
        """Raises FileError if the twin would have to guess the drive's loop."""
        if (gains := self.belief.model.guessed_gains) and {*modes} & {Mode.VELOCITY, Mode.POSITION}:
            raise FileError(
                f"{name}: the drive closes its own loop, and the posterior has no {' or '.join(gains)}. "
                "Give that in the twin file, and calibrate again."
            )


def load_belief(path: Path) -> StoredBelief:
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
    except Problem as problem:
        raise FileError(f"{path}: its model {problem}") from None
    best = np.array([stored["parameters"][name] for name in priors])
    horizons_s = {signal: horizon_s or math.inf for signal, horizon_s in content["horizons_s"].items()}
    return StoredBelief(
        posterior,
        Belief(model, best, posterior.draws(list(priors)), horizons_s),
        {signal: Discrepancy.restored(stored) for signal, stored in content["discrepancy"].items()},
        Reading(**content["reading"]).moved(path.absolute().parent),
    )
