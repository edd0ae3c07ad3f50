"""The choice of candidates to run on a rig: likely samples near the pass/fail boundary, where the models disagree."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from twinrig.record.analyses.map import STUDY_MODEL, Candidate, ProposedRun, model_label
from twinrig.schema.rig import is_rig_override
from twinrig.studies.batch.episodes import Episodes
from twinrig.studies.envelope import Floats, ParameterSamples
from twinrig.studies.map.effort import StageSizes
from twinrig.studies.sampler import Sampler
from twinrig.studies.study import Study
from twinrig.studies.workdir import write_scenario

FOLDER = "candidates"
_CLEAR_DIFFERENCE = 0.25  # of the largest difference in margin between an alternative model and the study's own
_SEPARATION = 1.0  # the preferred distance between two candidates, in standard deviations


@dataclass(frozen=True)
class Proposal:
    """An episode that is worth running on a rig."""

    values: dict[str, float]
    episode: int
    margins: dict[str, float]  # in each model
    check_margins: dict[str, float]  # in the study's own model

    def write(self, study: Study, folder: Path, label: str) -> ProposedRun:
        """Write the episode as a scenario in the map's folder."""
        scenario, _ = study.job.documents(self.values.values(), self.episode)
        name, margins = f"{study.keys.name}-{label}", self.margins.values()
        listed = ", ".join(f"{model_label(model)} {margin:+.3g}" for model, margin in self.margins.items())
        description = f"Near the pass/fail boundary. Simulated margins: {listed}."
        if of_rig := [f"{key} = {value:.4g}" for key, value in self.values.items() if is_rig_override(f"{key}=")]:
            description += f" They assume, in SI units: {', '.join(of_rig)}."
        file = write_scenario(scenario, folder / FOLDER, name=name, description=description)
        return ProposedRun.of(
            name=name,
            file=f"{FOLDER}/{file}",
            values=self.values,
            episode=self.episode,
            margins=self.margins,
            disagree=any(margin < 0 for margin in margins) and not all(margin < 0 for margin in margins),
        )


def write_candidates(study: Study, proposals: Sequence[Proposal], folder: Path) -> list[Candidate]:
    return [
        Candidate.of(**dict(proposal.write(study, folder, f"candidate-{n}")), checks=proposal.check_margins)
        for n, proposal in enumerate(proposals, 1)
    ]


def runnable_values(study: Study, values: Floats) -> Floats:
    """Return values that a scenario can state.

    It cannot change a real axis, so the rig's variables get their medians. It refuses a fault's time of less than half
    a tick, which an episode rounds to zero.
    """
    is_fault_time = [one.key.startswith("faults") and one.unit == "s" for one in study.job.parameters]
    values = np.where((np.abs(values) < study.graph.program.period_ns / 2e9) & is_fault_time, 0.0, values)
    is_of_rig = [is_rig_override(f"{key}=") for key in study.envelope.keys]
    return np.where(is_of_rig, study.envelope.nominal, values)


def choose_candidates(sampler: Sampler, simulated: Sequence[Episodes]) -> list[Proposal]:
    """Choose among episodes that were already simulated. None that trips a rig limit in any model is chosen."""
    study, envelope, limit = sampler.study, sampler.envelope, sampler.study.keys.candidates
    usable = [episodes[~episodes.tripped & ~episodes.samples.is_out_of_range] for episodes in simulated]
    values = np.concatenate([episodes.samples.values for episodes in usable])
    if not limit or not len(values):
        return []
    scales = envelope.reference.scales
    rarity = np.linalg.norm((values - envelope.nominal) / scales, axis=1)
    margins = np.concatenate([episodes.margin for episodes in usable])
    margins = np.where(envelope.apply_rules(values).is_usable, margins, np.nan)
    shortlist = _shortlist(margins, rarity, StageSizes(sampler).shortlist)
    if not len(shortlist):
        return []
    samples = ParameterSamples.of(runnable_values(study, values[shortlist]))
    numbers = np.concatenate([episodes.numbers for episodes in usable])[shortlist]
    results = {model: sampler.simulate(samples, numbers, "candidate", model=model) for model in study.models}
    reference, by_model = results[STUDY_MODEL], np.array([episodes.margin for episodes in results.values()])

    is_runnable = ~np.any([episodes.tripped for episodes in results.values()], axis=0)
    # A run whose world does not finish is invalid, unless a check fails.
    if "world.done" in study.graph.program.signals and reference.useful.any():
        is_runnable &= reference.is_done | reference.violated
    disagree = np.asarray((by_model < 0).any(axis=0) & (by_model >= 0).any(axis=0))
    costs = (rarity[shortlist], np.abs(by_model.mean(axis=0)))
    ranks = sum(np.argsort(np.argsort(cost, kind="stable")) for cost in costs)
    order = [n for n in np.lexsort((np.asarray(ranks), ~disagree)) if is_runnable[n]]

    chosen, points = list[int](), samples.values / scales
    for separation in (_SEPARATION, _SEPARATION / 4):
        chosen = _add_separated(chosen, [n for n in order if disagree[n]], points, separation, limit)
    chosen = _add_separated(chosen, order, points, _SEPARATION / 2, limit)
    chosen = _cover_each_model(chosen, order, np.abs(by_model[1:] - by_model[0]), limit)
    return [
        Proposal(
            values=dict(zip(envelope.keys, samples.values[n].tolist(), strict=True)),
            episode=int(numbers[n]),
            margins=dict(zip(results, by_model[:, n], strict=True)),
            check_margins={name: column[n] for name, column in reference.group("check.").items()},
        )
        for n in chosen
    ]


def _shortlist(margins: Floats, rarity: Floats, size: int) -> NDArray[np.intp]:
    """Return the indices of episodes at graded distances from the boundary, and of the likeliest close to it.

    Both sides are needed: a more optimistic model disagrees about a violation, and a more pessimistic one about a pass.
    """
    parts = [np.zeros(0, np.intp)]
    for is_on_side in (margins < 0, margins >= 0):
        if len(side := np.flatnonzero(np.isfinite(margins) & is_on_side)):
            nearest = side[np.argsort(np.abs(margins[side]), kind="stable")[: 2 * size]]
            parts.append(nearest[np.geomspace(1, len(nearest), size // 2).astype(int) - 1])
            parts.append(nearest[np.argsort(rarity[nearest[: size // 2]], kind="stable")[: size // 6]])
    return np.unique(np.concatenate(parts))


def _add_separated(chosen: list[int], order: list[int], points: Floats, separation: float, limit: int) -> list[int]:
    """Add points in order, up to the limit, skipping any that is too close to a chosen one."""
    chosen = list(chosen)
    for n in order:
        if len(chosen) < limit and all(np.linalg.norm(points[n] - points[other]) >= separation for other in chosen):
            chosen.append(n)
    return chosen


def _cover_each_model(chosen: list[int], order: list[int], differences: Floats, limit: int) -> list[int]:
    """Add a point for each alternative model that the chosen points hardly distinguish from the study's own."""
    added: list[int] = []
    for difference in np.nan_to_num(differences, posinf=0.0) if order else ():
        enough = _CLEAR_DIFFERENCE * difference[order].max()
        if enough and len(added) < limit - 1 and difference[[*chosen[: limit - len(added)], *added]].max() < enough:
            added.append(next(n for n in order if difference[n] >= enough))
    return [*chosen[: limit - len(added)], *added]
