"""The choice of targets to run next: near each failure that simulation missed, and where a result is most uncertain."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinrig.record.analyses.map import STUDY_MODEL
from twinrig.record.analyses.transfer import AROUND_FAILURE, MOST_UNCERTAIN, TRIP, Target
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.envelope import Floats, ParameterSamples
from twinrig.studies.map.candidates import FOLDER, Proposal, runnable_values
from twinrig.studies.sampler import Sampler
from twinrig.studies.study import Study
from twinrig.studies.transfer.gap_model import GapModel
from twinrig.studies.transfer.replay import Outcome, ReplayedRun, run_simulation

_NEIGHBOURS, _NEIGHBOUR_SIGMA = 256, 0.1  # samples around a failure, and their spread in spans of each variable
_MARGINS_IN_GAPS = (0.5, 1.0, 2.0)  # simulated margins that should bracket the rig's own pass/fail boundary
_SAME_POINT_DISTANCE = 0.02
_MAX_FAILURES = 5
_MAX_ATTEMPTS = 4


@dataclass(frozen=True)
class NextRun:
    proposal: Proposal
    purpose: str
    failed_run: str | None = None


def around_failures(study: Study, runs: Sequence[ReplayedRun], model: GapModel, spans: Floats) -> list[NextRun]:
    """Propose runs around the missed failures, the worst first. Failures at the same point share their proposals."""
    missed = sorted((run for run in runs if run.missed_by()), key=lambda run: run.gap() or -np.inf)
    distinct: list[ReplayedRun] = []
    for run in missed:
        point = run.matched.values[None]
        if all(model.distances(point, other.matched.values[None]) > _SAME_POINT_DISTANCE for other in distinct):
            distinct.append(run)
    with WorkerPool() as pool:
        return [
            NextRun(proposal, AROUND_FAILURE, run.matched.run.path.name)
            for run in distinct[:_MAX_FAILURES]
            for values in _bracketing_points(Sampler(study, pool), run, spans)
            if (proposal := _propose(study, values, run.matched.episode))
        ]


def _bracketing_points(sampler: Sampler, run: ReplayedRun, spans: Floats) -> Iterator[Floats]:
    """Yield points near a failure with increasing simulated margins. They pass in simulation, if any nearby do."""
    study, centre = sampler.study, run.matched.values
    offsets = sampler.rng("targets").normal(0, _NEIGHBOUR_SIGMA, (_NEIGHBOURS, len(centre))) * spans
    offsets[:, [variable.is_discrete for variable in study.envelope.variables]] = 0
    low, high = np.array([(parameter.low, parameter.high) for parameter in study.job.parameters]).T
    values = runnable_values(study, np.clip(centre + offsets, low, high))
    is_usable = study.envelope.apply_rules(values).is_usable
    values = values[is_usable] if is_usable.any() else values
    numbers = np.full(len(values), float(run.matched.episode))
    episodes = sampler.simulate(ParameterSamples.of(values), numbers, "target")
    usable = episodes[~episodes.tripped]
    usable = usable if usable.violated.all() else usable[~usable.violated]
    margins, gap = np.nan_to_num(usable.margin, posinf=1.0), run.gap()
    if len(usable):
        goals = np.multiply(_MARGINS_IN_GAPS, -gap) if gap and gap < 0 else np.quantile(margins, [0.1, 0.5, 0.9])
        for goal in goals[: len(usable)]:
            nearest = np.argmin(np.abs(margins - goal))
            margins[nearest] = np.inf
            yield usable.samples.values[nearest]


def most_uncertain(study: Study, model: GapModel, values: Floats, numbers: Floats, margins: Floats) -> list[NextRun]:
    """Propose one of the map's episodes: a likely one, far from the runs, whose result the rig might reverse."""
    values = runnable_values(study, values)
    prediction = model.predict(values)
    rarity = np.mean(((values - study.envelope.nominal) / study.envelope.reference.scales) ** 2, axis=1)
    scores = prediction.reversal_probability(margins) * (1 - prediction.explained) * np.exp(-0.5 * rarity)
    for n in np.argsort(-np.nan_to_num(scores), kind="stable")[:_MAX_ATTEMPTS]:
        if proposal := _propose(study, values[n], int(numbers[n])):
            return [NextRun(proposal, MOST_UNCERTAIN)]
    return []


def _propose(study: Study, values: Floats, episode: int) -> Proposal | None:
    """Simulate an episode in every model. Return None if it trips a rig limit in any of them."""
    outcomes = {}
    for name, job in study.models.items():
        with run_simulation(job, values, episode) as run:
            outcomes[name] = Outcome.of(run, job)
        if TRIP in outcomes[name].failures:
            return None
    return Proposal(
        values=dict(zip(study.envelope.keys, values.tolist(), strict=True)),
        episode=episode,
        margins={name: outcome.margin for name, outcome in outcomes.items()},
        check_margins=outcomes[STUDY_MODEL].checks,
    )


def write_targets(study: Study, runs: Sequence[NextRun], folder: Path) -> list[Target]:
    """Write the targets beside the map's candidates, and delete those of an earlier transfer."""
    targets = [
        Target(**dict(run.proposal.write(study, folder, f"target-{n}")), purpose=run.purpose, run=run.failed_run)
        for n, run in enumerate(runs, 1)
    ]
    for path in set((folder / FOLDER).glob("*.yaml")) - {folder / target.file for target in targets}:
        if re.search(r"-target-\d+\.scenario\.yaml$", path.name):
            path.unlink()
    return targets
