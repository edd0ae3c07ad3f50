"""What to run next: worlds around each failure that simulation missed, and the likely world that is most in doubt."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.envelope import Floats, ParameterSamples
from twinrig.studies.map.candidates import FOLDER, settable, write_candidate
from twinrig.studies.map.sampler import Sampler
from twinrig.studies.study import Study
from twinrig.studies.transfer.gap_model import GapModel
from twinrig.studies.transfer.replay import TRIP, Outcome, Replayed, models_of, simulated

_CLOUD, _CLOUD_SPREAD = 256, 0.1  # worlds around a failure, and their scatter in spans of each variable
_GAPS_INSIDE = (0.5, 1.0, 2.0)  # simulated margins, in gaps: so the bench's own cliff should lie among them
_SAME_PLACE = 0.02
_MOST_FAILURES = 5
_TRIES = 4


def around_failures(study: Study, runs: Sequence[Replayed], model: GapModel, spans: Floats) -> list[dict[str, Any]]:
    """The worst first. Failures at one place share their targets."""
    missed = sorted((run for run in runs if run.missed_by()), key=lambda run: run.gap() or -np.inf)
    apart: list[Replayed] = []
    for run in missed:
        if all(model.distances(run.placed.values[None], other.placed.values[None]) > _SAME_PLACE for other in apart):
            apart.append(run)
    with WorkerPool() as runner:
        return [
            target | {"why": "around a failure that simulation missed", "run": run.placed.run.path.name}
            for run in apart[:_MOST_FAILURES]
            for values in _around(Sampler(study, runner), run, spans)
            if (target := _target(study, values, run.placed.episode))
        ]


def _around(survey: Sampler, run: Replayed, spans: Floats) -> Iterator[Floats]:
    """Worlds that simulation calls safe, where it does, and ever more surely."""
    study, centre = survey.study, run.placed.values
    moves = survey.rng("targets").normal(0, _CLOUD_SPREAD, (_CLOUD, len(centre))) * spans
    moves[:, [variable.is_discrete for variable in study.envelope.variables]] = 0
    low, high = np.array([(knob.low, knob.high) for knob in study.subject.knobs]).T
    values = settable(study, np.clip(centre + moves, low, high))
    ruled = study.envelope.ruled(values)
    is_meant = ruled.is_allowed & ~ruled.is_beyond
    values = values[is_meant] if is_meant.any() else values
    episodes = survey.play(ParameterSamples.of(values), np.full(len(values), float(run.placed.episode)), "target")
    usable = episodes[episodes.columns["tripped"] == 0]
    usable = usable if usable.violated.all() else usable[~usable.violated]
    margins, gap = np.nan_to_num(usable.margin, posinf=1.0), run.gap()
    if len(usable):
        wanted = np.multiply(_GAPS_INSIDE, -gap) if gap and gap < 0 else np.quantile(margins, [0.1, 0.5, 0.9])
        for margin in wanted[: len(usable)]:
            nearest = np.argmin(np.abs(margins - margin))
            margins[nearest] = np.inf
            yield usable.worlds.values[nearest]


def most_doubtful(
    study: Study, model: GapModel, values: Floats, numbers: Floats, margins: Floats
) -> list[dict[str, Any]]:
    """Among draws from the envelope: where the bench might well reverse the result, and no run has been."""
    values = settable(study, values)
    forecast = model.forecast(values)
    rarity = np.mean(((values - study.envelope.nominal) / study.envelope.reference.spreads) ** 2, axis=1)
    worth = forecast.chance_of_reversal(margins) * (1 - forecast.familiarity) * np.exp(-0.5 * rarity)
    for n in np.argsort(-np.nan_to_num(worth), kind="stable")[:_TRIES]:
        if target := _target(study, values[n], int(numbers[n])):
            return [target | {"why": "the likely world that is most in doubt", "run": None}]
    return []


def _target(study: Study, values: Floats, episode: int) -> dict[str, Any] | None:
    """None if it trips a limit of the rig in any model."""
    margins = {}
    for name, subject in models_of(study).items():
        with simulated(subject, values, episode) as run:
            outcome = Outcome.of(run, subject)
        if TRIP in outcome.failures:
            return None
        margins[name] = outcome.margin
    sides = {margin < 0 for margin in margins.values()}
    place = dict(zip(study.envelope.keys, values.tolist(), strict=True))
    return {"values": place, "episode": episode, "margins": margins, "disagree": len(sides) > 1}


def write_targets(study: Study, targets: Sequence[dict[str, Any]], folder: Path) -> list[dict[str, Any]]:
    """Beside the map's candidates, and in place of earlier targets."""
    written = [write_candidate(study, target, folder, f"target-{n}") for n, target in enumerate(targets, 1)]
    kept = {folder / target["file"] for target in written}
    for old in set((folder / FOLDER).glob("*.yaml")) - kept:
        if re.search(r"-target-\d+\.scenario\.yaml$", old.name):
            old.unlink()
    return written
