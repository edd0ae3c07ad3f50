"""Plays a run again in each of a study's models, and says which of them it bears out."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinrig.bench.compilation import compile_components
from twinrig.bench.rerun.scratch import scratch_run
from twinrig.evidence.run import Run
from twinrig.evidence.verdict import Verdict
from twinrig.region.envelope import Floats, Worlds
from twinrig.region.episodes import OWN_MODEL, Episodes
from twinrig.region.simulator import columns_of
from twinrig.region.study import Study
from twinrig.region.subject import Subject
from twinrig.region.transfer_runs import Placed, trip_of
from twinrig.region.transfer_signals import Errors, errors_of

TRIP, OTHER = "a trip", "something that has no margin"


@dataclass(frozen=True)
class Outcome:
    margin: float
    checks: dict[str, float]
    metrics: dict[str, float]
    failures: tuple[str, ...]  # the names of checks, TRIP or OTHER

    @classmethod
    def of(cls, run: Run, subject: Subject) -> "Outcome":
        columns = {name: np.array([value], np.float64) for name, value in columns_of(run, subject).items()}
        episode = Episodes(Worlds.of(np.zeros((1, 0))), np.zeros(1), columns)
        checks, metrics = (
            {name: float(own[0]) for name, own in episode.named(prefix).items()} for prefix in ("check.", "metric.")
        )
        is_tripped = bool(columns["tripped"][0])
        # A check that a trip cut short is not judged, and that is no second failure.
        failures = [name for name, margin in checks.items() if margin < 0 or (np.isnan(margin) and not is_tripped)]
        failures += [TRIP] if is_tripped else [OTHER] if run.verdict == Verdict.FAIL and not failures else []
        return cls(float(episode.margin[0]), checks, metrics, tuple(failures))

    @property
    def is_measured(self) -> bool:
        """Whether its margin says how near it came. A trip says only that it failed."""
        return not {TRIP, OTHER} & set(self.failures) and bool(np.isfinite([self.margin, *self.checks.values()]).all())


@dataclass(frozen=True)
class Replayed:
    placed: Placed
    bench: Outcome
    models: dict[str, Outcome]
    errors: Errors  # of the study's own model

    def missed_by(self, model: str = OWN_MODEL) -> list[str]:
        return [failure for failure in self.bench.failures if failure not in self.models[model].failures]

    def supports(self, model: str) -> bool:
        return set(self.models[model].failures) == set(self.bench.failures)

    def gap(self, model: str = OWN_MODEL) -> float | None:
        """Below 0, the model was too hopeful."""
        predicted = self.models[model]
        return self.bench.margin - predicted.margin if self.bench.is_measured and predicted.is_measured else None

    def described(self, keys: list[str]) -> dict[str, Any]:
        run, own = self.placed.run, self.models[OWN_MODEL]
        gaps = {model: gap for model in self.models if (gap := self.gap(model)) is not None}
        return {
            **{"name": run.path.name, "path": str(run.path), "source": run.source, "verdict": run.verdict.value},
            **{key: run.result[key] for key in ("scenario", "rig", "form")},
            **{"seed": self.placed.seed, "episode": self.placed.episode},
            "values": dict(zip(keys, self.placed.values, strict=True)),
            "margin": self.bench.margin if self.bench.is_measured else None,
            "failures": self.bench.failures,
            "trip": trip_of(run),
            "missed": self.missed_by(),
            "gap": self.gap(),
            "margins": {model: found.margin if found.is_measured else None for model, found in self.models.items()},
            "supports": [model for model in self.models if self.supports(model)],
            "refutes": [model for model in self.models if not self.supports(model)],
            "nearest": min(gaps, key=lambda model: abs(gaps[model]), default=None),
            "checks": _side_by_side(self.bench.checks, own.checks),
            "metrics": _side_by_side(self.bench.metrics, own.metrics),
        }


def _side_by_side(bench: dict[str, float], simulated: dict[str, float]) -> dict[str, Any]:
    return {name: {"bench": value, "simulated": simulated.get(name)} for name, value in bench.items()}


def models_of(study: Study) -> dict[str, Subject]:
    return {OWN_MODEL: study.subject, **study.rivals}


def simulated(subject: Subject, values: Floats, episode: int, seed: int | None = None) -> AbstractContextManager[Run]:
    """A whole run and not a lane, since each has its own seed, and its signals are wanted."""
    assembly = subject.assembled(list(values), episode, seed=seed)
    compile_components(assembly)
    return scratch_run(assembly)


def replay(study: Study, placed: Placed) -> Replayed:
    bench, models, errors = Outcome.of(placed.run, study.subject), {}, None
    for model, subject in models_of(study).items():
        with simulated(subject, placed.values, placed.episode, placed.seed) as run:
            models[model] = Outcome.of(run, subject)
            errors = errors or errors_of(placed.run, run, study.assembly.scenario, bench.checks)
    assert errors
    return Replayed(placed, bench, models, errors)
