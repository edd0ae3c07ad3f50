"""From a study to a map: a folder with `map.json`, every episode, and scenarios for the bench.

Withdraws an asset's authority when a map shows that its posterior has left the acceptance region.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from twinrig.analysis.acceptance import CANDIDATE, EPISODES_FILE, MAP_FILE
from twinrig.ledger.append import ledger_of
from twinrig.ledger.authority_level import withdraw
from twinrig.ledger.store import Ledger
from twinrig.runner.plan import equipment_of
from twinrig.schema.authority import Level
from twinrig.schema.manifest import Manifest
from twinrig.studies.batch.episodes import BASELINE, EpisodeFile
from twinrig.studies.map import candidates
from twinrig.studies.map.baseline import against_baseline, describe_policy
from twinrig.studies.map.cells import cells, families, family_of
from twinrig.studies.map.plane import Plane
from twinrig.studies.map.probability import assess, coverage
from twinrig.studies.map.sampler import Sampler, surveying
from twinrig.studies.map.summary import notes
from twinrig.studies.map.sweeps import extremes, sweep
from twinrig.studies.study import Study
from twinrig.studies.workdir import claimed
from twinrig.util.documents import sha256_of, stamped, write_stored
from twinrig.util.errors import FileError

_OF_AN_EARLIER_MAP = [f"{candidates.FOLDER}/*-{kind}-*.scenario.yaml" for kind in ("candidate", "target")]

EVENT = "posterior_outside_acceptance"
_OF_AN_EARLIER_MAP += ["transfer.json", "transfer.html"]


def make_map(
    study: Study,
    folder: Path,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """An earlier map in the folder stands until this one is whole. Raises FileError or Blocked."""
    with claimed(folder) as unfinished:
        file = EpisodeFile(unfinished / EPISODES_FILE, study.envelope.keys)
        with surveying(study, unfinished, workers, scheduler, progress, file) as survey, contextlib.closing(file):
            content = _survey(survey)
        content |= {"rollouts": survey.runner.rollouts, "resumed": survey.runner.resumed}
        return _publish(study, content, file.path, folder)


def _publish(study: Study, content: dict[str, Any], episodes: Path, folder: Path) -> dict[str, Any]:
    if any(folder.glob(f"{candidates.FOLDER}/*-target-*.scenario.yaml")):
        content["notes"].append("The targets in `candidates` are of an earlier map. Repeat `twinrig transfer`.")
    (folder / MAP_FILE).unlink(missing_ok=True)
    for pattern in _OF_AN_EARLIER_MAP:
        for old in folder.glob(pattern):
            old.unlink()
    content["candidates"] = [
        candidates.write_candidate(study, one, folder, f"candidate-{n}")
        for n, one in enumerate(content["candidates"], 1)
    ]
    episodes.replace(folder / EPISODES_FILE)
    document = stamped("map", content | {"episodes_sha256": sha256_of(folder / EPISODES_FILE)})
    write_stored(folder / MAP_FILE, document)
    return document


def _survey(survey: Sampler) -> dict[str, Any]:
    study, keys, scenario = survey.study, survey.study.keys, survey.study.graph.scenario
    assessments = {name: assess(survey, name) for name in study.policies}
    policies = {name: describe_policy(study, name, assessment) for name, assessment in assessments.items()}
    own, reasons = assessments[CANDIDATE], list(policies[CANDIDATE]["reasons"])
    covered, believed = coverage(survey)
    if keys.accept.coverage is not None and covered["low"] < keys.accept.coverage:
        reasons.append(_coverage_shortfall(covered, keys.accept.coverage))
    reasons += [f"the fault {name} never applied, in {own.draws} episodes" for name in own.idle_faults]
    sensitivity = sweep(survey)
    ranked = [row["key"] for row in sensitivity]
    seen, plane = [own.plain, *([own.rare.episodes] if own.rare else [])], None
    if len(ranked) > 1:
        searcher = Plane(survey, ranked)
        grids = {name: searcher.search(name) for name in study.policies}
        plane = searcher.described(believed) | {"policies": {name: grid for name, (grid, _) in grids.items()}}
        seen += grids[CANDIDATE][1]
    return {
        "name": keys.name,
        "description": keys.description,
        "source": "simulated",
        "accepted": not reasons,
        "reasons": reasons,
        "violation_probability": own.probability,
        "coverage": covered,
        "accept": keys.accept.model_dump(),
        "seed": keys.seed,
        "scenario": scenario.name,
        "duration_s": scenario.keys.duration,
        "rig": study.graph.rig.name,
        "policy_fingerprint": policies[CANDIDATE]["fingerprint"],
        "world_hash": next(
            (part.identity.code_hash for part in study.graph.binding.components if part.key == "world"), None
        ),
        **equipment_of(study.graph),
        "subject": study.subject.identity,
        "subjects": {
            group: {name: subject.identity for name, subject in subjects.items()}
            for group, subjects in (("policies", study.policies), ("rivals", study.rivals))
        },
        "checks": list(own.plain.named("check.")),
        "check_definitions": [check.planned() for check in scenario.keys.checks],
        "useful": study.subject.usefulness,
        "faults": [{"name": fault.label, "kind": fault.kind, "family": fault.family} for fault in scenario.faults],
        "fault_shares": {fault.label: own.counts[f"fault.{fault.label}"] / own.draws for fault in scenario.faults},
        "repeats": survey.repeats,
        "is_random": survey.is_random,
        "envelope": _describe_envelope(study),
        "policies": policies,
        "against_baseline": against_baseline(study, own, assessments[BASELINE]) if BASELINE in assessments else None,
        "sensitivity": sensitivity,
        "extremes": extremes(survey, ranked),
        "cells": cells(study, own, ranked),
        "families": families(study, own, sensitivity),
        "plane": plane,
        "rivals": list(study.rivals),
        "candidates": candidates.choose_candidates(survey, seen),
        "notes": list(notes(survey, own, covered, sensitivity)),
    }


def _coverage_shortfall(covered: dict[str, Any], wanted: float) -> str:
    how = "is below" if covered["high"] < wanted else "is not shown to reach"
    advice = f"; {covered['draws']} draws are too few, so raise effort.coverage" * (covered["estimate"] >= wanted)
    return f"the {covered['of']}'s coverage {how} {wanted:.4g}{advice}"


def _describe_envelope(study: Study) -> dict[str, Any]:
    envelope, keys, variables = study.envelope, study.keys.envelope, {}
    unruled = envelope.without_ranges().reference.values
    for variable, (low, median, high) in zip(
        envelope.variables, envelope.quantiles([0.001, 0.5, 0.999]).T, strict=True
    ):
        given = keys.variables.get(variable.key)
        column = unruled[:, envelope.keys.index(variable.key)]
        is_ruled = not given or given.out_of_range or given.range
        variables[variable.key] = {
            "unit": variable.unit,
            "distribution": given.distribution if given else "posterior",
            **{"low": low, "median": median, "high": high, "range": variable.limits},
            **variable.about,
            "family": family_of(study, variable),
            "out_of_range": variable.out_of_range if is_ruled else None,
            "out_of_range_share": np.mean(variable.is_outside(column)),
        }
    return {
        "variables": variables,
        "correlations": keys.correlations,
        "modes": [
            {"name": mode.name, "probability": mode.probability, "variables": list(mode.variables)}
            for mode in keys.modes
        ],
        "exclusions": keys.exclusions,
        "excluded_share": 1 - envelope.allowed_share,
        "clipped_share": envelope.reference.is_clipped.mean(),
        "posterior_sha256": envelope.joint and envelope.joint.sha256,
    }


def check_applies(manifest: Manifest, study: Study, runs: Path) -> None:
    """Raise FileError unless a map of this study could raise the event for this manifest."""
    keys, error = manifest.keys, manifest.document.error
    if not keys.asset_id:
        raise error(("asset_id",), "is missing, so there is no authority to withdraw. Add it.")
    if EVENT not in keys.withdraw_on:
        raise error(("withdraw_on",), f"lacks {EVENT}, so a map cannot withdraw authority. Add it.")
    wanted = keys.policy_acceptance
    if wanted.posterior_coverage_required is None and wanted.maximum_violation_probability is None:
        raise error(("policy_acceptance",), "has no threshold for a map. Add posterior_coverage_required.")
    if keys.policy_fingerprint and not (own := study.subject.policy_fingerprint()).startswith(keys.policy_fingerprint):
        raise error(("policy_fingerprint",), f"is not that of the study's policy, {own}. Give this policy's manifest.")
    if not study.keys.posterior:
        raise study.document.error(("posterior",), "is missing, and --manifest asks about it. Add the newest one.")
    if not ledger_of(runs).is_file():
        raise FileError(f"--runs {runs}: has no ledger to record a withdrawal in. Give the folder of the asset's runs.")


def withdraw_if_outside(manifest: Manifest, mapped: Mapping[str, Any], runs: Path) -> dict[str, Any] | None:
    """Enter the withdrawal in the ledger and return it, if the map's estimates miss the manifest's thresholds."""
    if not (reasons := list(_shortfalls(manifest, mapped))):
        return None
    keys = manifest.keys
    level = Level.REDUCED if keys.authority and EVENT in keys.authority.reduce_on else Level.WITHDRAWN
    body = {"event": EVENT, "level": level.name.lower(), "by": "twinrig map", "reason": "; ".join(reasons)}
    body |= {"posterior_sha256": mapped["envelope"]["posterior_sha256"], "manifest_sha256": manifest.sha256}
    with Ledger(ledger_of(runs)) as ledger:
        withdraw(ledger, str(keys.asset_id), body)
    return body | {"asset_id": keys.asset_id}


def _shortfalls(manifest: Manifest, mapped: Mapping[str, Any]) -> Iterator[str]:
    wanted = manifest.keys.policy_acceptance
    coverage, violation = mapped["coverage"]["estimate"], mapped["violation_probability"]["estimate"] or 0.0
    if (least := wanted.posterior_coverage_required) is not None and coverage < least:
        yield f"the posterior's coverage is {coverage:.4g}, and the manifest asks for {least:g}"
    if (most := wanted.maximum_violation_probability) is not None and violation > most:
        yield f"the violation probability is {violation:.2g}, and the manifest allows {most:g}"
