"""Plays a run again in each of a study's models, and says which of them it bears out.

Where the twin's error lies: signal by signal, and by how near the run then was to breaking a check.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinrig.analysis.judge.values import known_values, margins_of
from twinrig.analysis.run import Run
from twinrig.config.expressions import parse_condition
from twinrig.record.verdict import Verdict
from twinrig.runner.compilation import compile_components
from twinrig.schema.scenario import Scenario
from twinrig.studies.batch.episodes import OWN_MODEL, Episodes
from twinrig.studies.batch.job import SimulationJob
from twinrig.studies.batch.simulator import columns_of
from twinrig.studies.envelope import Floats, ParameterSamples
from twinrig.studies.study import Study
from twinrig.studies.transfer.runs import Placed, trip_of
from twinrig.tools.replay.scratch import scratch_run

BANDS = ("on the cliff", "near it", "far from it")
_AXIS_FIELDS = ("position", "velocity", "torque")


TRIP, OTHER = "a trip", "something that has no margin"


@dataclass(frozen=True)
class Errors:
    nearness: Floats  # in each tick: the least margin, which is below 0 beyond the cliff
    signals: dict[str, Floats]  # bench less simulation
    units: dict[str, str]


def errors_of(bench: Run, simulation: Run, scenario: Scenario, margins: Mapping[str, float]) -> Errors:
    """In closed loop, as long as both ran. A signal with no unit is a flag or a setting, and has no error to size."""
    times, other_times = bench["time"], simulation["time"]
    shared = times <= other_times.max(initial=-1.0)
    of_axes = {f"{axis}.{field}" for axis in bench.record.plan.axes for field in _AXIS_FIELDS}
    units = {
        name: unit
        for name, unit in bench.signals.units.items()
        if unit and name in simulation.signals and (name in of_axes or name.startswith("world.")) and shared.any()
    }
    signals = {
        name: known_values(bench.record, name)[shared] - np.interp(times[shared], other_times, simulation[name])
        for name in units
    }
    return Errors(_nearness(bench, scenario, margins)[shared], signals, units)


def _nearness(run: Run, scenario: Scenario, margins: Mapping[str, float]) -> Floats:
    """A check that holds at every moment has a margin in each tick. Any other has one for the whole run."""
    times, rest = run["time"], dict(margins)
    nearness = np.full(len(times), np.inf)
    for check in scenario.keys.checks:
        if check.kind in ("always", "never") and not check.held_for:
            condition = parse_condition(check.expressions[0], run.signals.units)
            own = margins_of(run.record, condition) * (-1 if check.kind == "never" else 1)
            start_s, end_s = check.between or (0.0, np.inf)
            nearness = np.fmin(nearness, np.where((times >= start_s) & (times <= end_s), own, np.inf))
            rest.pop(check.name, None)
    return np.asarray(np.fmin(nearness, np.fmin.reduce([np.inf, *rest.values()])))


def by_band(errors: Floats, nearness: Floats, edges: Sequence[float]) -> dict[str, dict[str, float] | None]:
    """The first band takes in all that lies beyond the cliff."""
    bands, found = np.searchsorted(edges, nearness), {}
    for number, band in enumerate(BANDS):
        own = errors[(bands == number) & np.isfinite(errors)]
        found[band] = _sized(own) if len(own) else None
    return found


def _sized(errors: Floats) -> dict[str, float]:
    sizes = np.abs(errors)
    tails = {"p95": float(np.quantile(sizes, 0.95)), "max": float(sizes.max())}
    return {"count": len(errors), "mean": float(errors.mean()), "rms": float(np.sqrt(np.mean(sizes**2))), **tails}


def describe_signals(runs: Sequence[Errors], edges: Sequence[float]) -> dict[str, Any]:
    """A signal that never differs is left out."""
    found = {}
    for name, unit in {name: unit for run in runs for name, unit in run.units.items()}.items():
        having = [run for run in runs if name in run.signals]
        errors = np.concatenate([run.signals[name] for run in having])
        if (np.abs(errors) > 1e-12).any():
            nearness = np.concatenate([run.nearness for run in having])
            found[name] = {"unit": unit, "bands": by_band(errors, nearness, edges)}
    return found


@dataclass(frozen=True)
class Outcome:
    margin: float
    checks: dict[str, float]
    metrics: dict[str, float]
    failures: tuple[str, ...]  # the names of checks, TRIP or OTHER

    @classmethod
    def of(cls, run: Run, subject: SimulationJob) -> "Outcome":
        columns = {name: np.array([value], np.float64) for name, value in columns_of(run, subject).items()}
        episode = Episodes(ParameterSamples.of(np.zeros((1, 0))), np.zeros(1), columns)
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


def models_of(study: Study) -> dict[str, SimulationJob]:
    return {OWN_MODEL: study.subject, **study.rivals}


def simulated(
    subject: SimulationJob, values: Floats, episode: int, seed: int | None = None
) -> AbstractContextManager[Run]:
    """A whole run and not a lane, since each has its own seed, and its signals are wanted."""
    graph = subject.assembled(list(values), episode, seed=seed)
    compile_components(graph)
    return scratch_run(graph)


def replay(study: Study, placed: Placed) -> Replayed:
    bench, models, errors = Outcome.of(placed.run, study.subject), {}, None
    for model, subject in models_of(study).items():
        with simulated(subject, placed.values, placed.episode, placed.seed) as run:
            models[model] = Outcome.of(run, subject)
            errors = errors or errors_of(placed.run, run, study.graph.scenario, bench.checks)
    assert errors
    return Replayed(placed, bench, models, errors)
