"""The few worlds that are worth bench time: likely ones on the boundary, where rival models disagree."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from twinrig.schema.rig import is_rig_override
from twinrig.studies.batch.episodes import OWN_MODEL, Episodes
from twinrig.studies.envelope import Floats, ParameterSamples
from twinrig.studies.map.sampler import Sampler
from twinrig.studies.study import Study
from twinrig.studies.workdir import write_scenario

FOLDER = "candidates"
_POOL = 384
_CLEAR_DIFFERENCE = 0.25  # of the greatest difference between a rival's margin and the study's own model's
_APART = 1.0  # standard deviations, within which two candidates count as alike


def settable(study: Study, values: Floats) -> Floats:
    """A bench's axis is what it is, so a variable of the rig goes back to its median."""
    of_rig = [is_rig_override(f"{key}=") for key in study.envelope.keys]
    return np.where(of_rig, study.envelope.nominal, values)


def choose_candidates(survey: Sampler, seen: Sequence[Episodes]) -> list[dict[str, Any]]:
    """`seen` are episodes to choose among. One that trips a limit of the rig, in any model, is left out."""
    study, envelope = survey.study, survey.envelope
    usable = [one[(one.columns["tripped"] == 0) & ~one.worlds.is_beyond] for one in seen]
    values, numbers = (
        np.concatenate([one.worlds.values for one in usable]),
        np.concatenate([one.numbers for one in usable]),
    )
    margins = np.concatenate([one.margin for one in usable])
    if not study.keys.candidates or not len(values):
        return []
    scales = envelope.reference.spreads
    rarity = np.linalg.norm((values - envelope.nominal) / scales, axis=1)
    ruled = envelope.ruled(values)
    nearness = np.where(ruled.is_allowed & ~ruled.is_beyond, np.abs(margins), np.inf)
    # Near the cliff on both sides: a kinder rival disagrees about a violation, and a harsher one about a pass.
    sides = [np.flatnonzero(np.isfinite(nearness) & ((margins < 0) == is_violation)) for is_violation in (True, False)]
    nearest = [side[np.argsort(nearness[side], kind="stable")[: 2 * _POOL]] for side in sides if len(side)]
    if not nearest:
        return []
    graded = [side[np.geomspace(1, len(side), _POOL // 2).astype(int) - 1] for side in nearest]
    likely = [side[np.argsort(rarity[side[: _POOL // 2]], kind="stable")[: _POOL // 6]] for side in nearest]
    pool = np.unique(np.concatenate(graded + likely))
    worlds, numbers = ParameterSamples.of(settable(study, values[pool])), numbers[pool]
    played = {model: survey.play(worlds, numbers, "candidate", model=model) for model in (OWN_MODEL, *study.rivals)}
    by_model = np.array([episodes.margin for episodes in played.values()])
    disagree = np.asarray((by_model < 0).any(axis=0) & (by_model >= 0).any(axis=0))
    ranks = sum(np.argsort(np.argsort(cost, kind="stable")) for cost in (rarity[pool], np.abs(by_model.mean(axis=0))))
    fits = ~np.any([episodes.columns["tripped"] for episodes in played.values()], axis=0)
    # A run whose world does not finish is invalid, unless a check fails.
    if "world.done" in study.graph.program.signals and played[OWN_MODEL].useful.any():
        fits &= played[OWN_MODEL].is_done | played[OWN_MODEL].violated
    order = [n for n in np.lexsort((np.asarray(ranks), ~disagree)) if fits[n]]
    chosen: list[int] = []
    for apart in (_APART, _APART / 4) if disagree.any() else ():
        chosen = _spread(
            chosen, [n for n in order if disagree[n]], worlds.values / scales, apart, study.keys.candidates
        )
    chosen = _spread(chosen, order, worlds.values / scales, _APART / 2, study.keys.candidates)
    chosen = _separating_each_rival(chosen, order, np.abs(by_model[1:] - by_model[0]), study.keys.candidates)
    return [
        {"values": dict(zip(envelope.keys, worlds.values[n].tolist(), strict=True)), "episode": int(numbers[n])}
        | {"margins": dict(zip(played, by_model[:, n], strict=True)), "disagree": bool(disagree[n])}
        | {"checks": {name: own[n] for name, own in played[OWN_MODEL].named("check.").items()}}
        for n in chosen
    ]


def _separating_each_rival(chosen: list[int], order: list[int], differences: Floats, most: int) -> list[int]:
    """Add a world for each rival that the chosen ones hardly tell from the study's own model."""
    chosen, added = list(chosen), list[int]()
    for own in np.nan_to_num(differences, posinf=0.0) if order else ():
        enough = _CLEAR_DIFFERENCE * own[order].max()
        if enough and len(added) < most - 1 and own[[*chosen[: most - len(added)], *added]].max() < enough:
            added.append(next(n for n in order if own[n] >= enough))
    return [*chosen[: most - len(added)], *added]


def _spread(chosen: list[int], order: list[int], places: Floats, apart: float, most: int) -> list[int]:
    chosen = list(chosen)
    for n in order:
        if len(chosen) < most and all(np.linalg.norm(places[n] - places[other]) >= apart for other in chosen):
            chosen.append(n)
    return chosen


def write_candidate(study: Study, candidate: dict[str, Any], folder: Path, label: str) -> dict[str, Any]:
    """As a scenario in the map's folder. Returns the candidate with its name and file."""
    scenario, _ = study.subject.documents(list(candidate["values"].values()), candidate["episode"])
    name = f"{study.keys.name}-{label}"
    margins = ", ".join(f"{model} {margin:+.3g}" for model, margin in candidate["margins"].items())
    description = f"Near the boundary. Simulated margins: {margins}."
    file = write_scenario(scenario, folder / FOLDER, name=name, description=description)
    return {"name": name, "file": f"{FOLDER}/{file}", **candidate}
