"""Running a map, and writing its folder: `map.json`, every episode, and the candidate scenarios."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinrig.analysis.acceptance import CANDIDATE, EPISODES_FILE, MAP_FILE
from twinrig.record.analyses.map import (
    Cells,
    CornerCases,
    Coverage,
    EnvelopeSummary,
    EnvelopeVariable,
    FaultSummary,
    JobHashes,
    MapDocument,
    Mode,
    Plane,
    Sweep,
)
from twinrig.runner.plan import equipment_of
from twinrig.schema.rig import is_rig_override
from twinrig.studies.batch.episodes import EpisodeWriter
from twinrig.studies.map import candidates
from twinrig.studies.map.assessment import (
    Assessment,
    assess,
    compare_with_baseline,
    estimate_coverage,
    summarise_policy,
)
from twinrig.studies.map.effort import StageSizes
from twinrig.studies.map.plane import PlaneSearch
from twinrig.studies.map.sensitivity import family_of, risk_by_cell, risk_by_family, run_corners, sweep_variables
from twinrig.studies.sampler import Progress, Sampler, open_sampler
from twinrig.studies.study import BASELINE, Study
from twinrig.studies.workdir import lock_folder
from twinrig.util.documents import sha256_of

_CANDIDATE_FILES = f"{candidates.FOLDER}/*-candidate-*.scenario.yaml"
_TARGET_FILES = f"{candidates.FOLDER}/*-target-*.scenario.yaml"
_STALE_FILES = (MAP_FILE, _CANDIDATE_FILES, _TARGET_FILES, "transfer.json", "transfer.html")
_RARE_FAULT_FRACTION = 0.1  # of the episodes
_RULE_TEXTS = {"violation": "count as violations", "exclude": "are excluded", "clip": "are clipped"}


@dataclass(frozen=True)
class _Results:
    """Everything that needs simulation."""

    assessments: dict[str, Assessment]
    coverage: Coverage
    sweeps: list[Sweep]
    plane: Plane | None
    corners: CornerCases
    cells: Cells
    proposals: list[candidates.Proposal]


def make_map(
    study: Study,
    folder: Path,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = lambda _: None,
) -> MapDocument:
    """Map a study into `folder`. An earlier map is replaced only at the end. Raises FileError or Blocked."""
    with lock_folder(folder) as checkpoints:
        writer = EpisodeWriter(checkpoints / EPISODES_FILE, study.envelope.keys)
        with (
            open_sampler(study, checkpoints, workers, scheduler, progress, writer) as sampler,
            contextlib.closing(writer),
        ):
            results = _simulate(sampler)
            document = _build_document(sampler, results)
        if any(folder.glob(_TARGET_FILES)):
            document.notes.append("The earlier map's transfer targets were deleted. Run `twinrig transfer` again.")
        for pattern in _STALE_FILES:
            for stale in folder.glob(pattern):
                stale.unlink()
        document.candidates = candidates.write_candidates(study, results.proposals, folder)
        document.episodes_sha256 = sha256_of(writer.path.replace(folder / EPISODES_FILE))
        document.write(folder / MAP_FILE)
    return document


def _simulate(sampler: Sampler) -> _Results:
    study, remaining = sampler.study, StageSizes(sampler).expected_episodes()

    def begin(stage: str) -> None:
        sampler.expected_count = sampler.pool.episode_count + sum(remaining.values())
        del remaining[stage]

    assessments = {}
    for name in study.policies:
        begin(f"assess {name}")
        assessments[name] = assess(sampler, name)
    begin("coverage")
    coverage, coverage_episodes = estimate_coverage(sampler)
    begin("sweeps")
    sweeps = sweep_variables(sampler)
    candidate, ranked, plane = assessments[CANDIDATE], [sweep.key for sweep in sweeps], None
    simulated = [candidate.episodes, *([candidate.importance_sample.episodes] if candidate.importance_sample else [])]
    begin("plane")
    if len(ranked) > 1:
        search = PlaneSearch(sampler, ranked)
        searched = {name: search.search(name) for name in study.policies}
        plane = search.summarise({name: grid for name, (grid, _) in searched.items()}, coverage_episodes)
        simulated += searched[CANDIDATE][1]
    begin("corners")
    corners, cells = run_corners(sampler, ranked), risk_by_cell(study, candidate, ranked)
    begin("candidates")
    proposals = candidates.choose_candidates(sampler, simulated)
    return _Results(assessments, coverage, sweeps, plane, corners, cells, proposals)


def _build_document(sampler: Sampler, results: _Results) -> MapDocument:
    """Build the map. Its candidates and the hash of its episodes are filled in when their files are written."""
    study, keys, graph = sampler.study, sampler.study.keys, sampler.study.graph
    scenario, candidate, baseline = graph.scenario, results.assessments[CANDIDATE], results.assessments.get(BASELINE)
    policies = {name: summarise_policy(study, name, assessment) for name, assessment in results.assessments.items()}
    reasons = [*policies[CANDIDATE].reasons, *_other_rejection_reasons(study, candidate, results.coverage)]
    return MapDocument.create(
        name=keys.name,
        description=keys.description,
        source="simulated",
        accepted=not reasons,
        reasons=reasons,
        violation_probability=candidate.probability,
        coverage=results.coverage,
        accept=keys.accept.model_dump(),
        seed=keys.seed,
        scenario=scenario.name,
        scenario_sha256=study.scenario_sha256,
        duration_s=scenario.keys.duration,
        rig=graph.rig.name,
        policy_fingerprint=policies[CANDIDATE].fingerprint,
        world_hash=next((part.identity.code_hash for part in graph.binding.components if part.key == "world"), None),
        plant_fingerprint=study.job.plant_fingerprint(),
        joints=[axis for axis in graph.rig.joints if axis in graph.parts.axes] or None,
        **equipment_of(graph),
        job_hash=study.job.identity,
        job_hashes=JobHashes(
            policies={name: job.identity for name, job in study.policies.items()},
            alternative_models={name: job.identity for name, job in study.alternatives.items()},
        ),
        checks=list(candidate.episodes.group("check.")),
        check_definitions=[check.planned() for check in scenario.keys.checks],
        usefulness_conditions=study.job.usefulness_conditions,
        faults=[FaultSummary(name=fault.label, kind=fault.kind, family=fault.family) for fault in scenario.faults],
        fault_shares={fault.label: candidate.fault_shares[fault.label] for fault in scenario.faults},
        repeats=sampler.repeats,
        is_random=sampler.is_random,
        envelope=_summarise_envelope(study),
        policies=policies,
        against_baseline=compare_with_baseline(study, candidate, baseline) if baseline else None,
        sensitivity=results.sweeps,
        corners=results.corners,
        cells=results.cells,
        families=risk_by_family(study, candidate, results.sweeps),
        plane=results.plane,
        alternative_models=list(study.alternatives),
        candidates=[],
        notes=[*_envelope_notes(study, results.coverage), *_simulation_notes(sampler, candidate, results.sweeps)],
        episode_count=sampler.pool.episode_count,
        resumed=sampler.pool.resumed_count,
        episodes_sha256="",
        display_units=study.display_units,
    )


def _other_rejection_reasons(study: Study, candidate: Assessment, coverage: Coverage) -> Iterator[str]:
    if (required := study.keys.accept.coverage) is not None and coverage.low < required:
        relation = "is below" if coverage.high < required else "may be below"
        reason = f"the coverage of the {coverage.population} {relation} the required {required:.4g}"
        if coverage.estimate >= required:
            reason += f"; {coverage.sample_count} samples are too few, so raise effort.coverage"
        yield reason
    for name in candidate.faults_never_injected:
        yield f"fault {name} was never injected in {candidate.episode_count} episodes"


def _summarise_envelope(study: Study) -> EnvelopeSummary:
    envelope, config, variables = study.envelope, study.keys.envelope, {}
    quantiles, unlimited = envelope.quantiles([0.001, 0.5, 0.999]).T, envelope.without_ranges().reference.values.T
    for variable, (low, median, high), column in zip(envelope.variables, quantiles, unlimited, strict=True):
        given = config.variables.get(variable.key)
        has_rule = not given or given.out_of_range or given.range
        variables[variable.key] = EnvelopeVariable(
            unit=variable.unit,
            distribution=given.distribution if given else "posterior",
            low=low,
            median=median,
            high=high,
            range=variable.limits,
            source=variable.source,
            uncertainty=variable.uncertainty,
            family=family_of(study, variable),
            observed=variable.observed,
            out_of_range=variable.out_of_range if has_rule else None,
            out_of_range_share=float(np.mean(variable.is_outside(column))),
        )
    posteriors = {one.axis or one.keys[0]: one.sha256 for one in envelope.posteriors}
    return EnvelopeSummary(
        variables=variables,
        correlations=config.correlations,
        modes=[
            Mode(name=mode.name, probability=mode.probability, variables=[*mode.variables]) for mode in config.modes
        ],
        exclusions=config.exclusions,
        excluded_share=1 - envelope.allowed_share,
        clipped_share=envelope.reference.is_clipped.mean(),
        posterior_sha256=envelope.posteriors[0].sha256 if len(set(posteriors.values())) == 1 else None,
        posteriors=posteriors or None,
    )


def _envelope_notes(study: Study, coverage: Coverage) -> Iterator[str]:
    """Yield the caveats that come from the envelope's ranges, its exclusions and its posterior."""
    reference = study.envelope.reference
    for flags, treatment in (
        (~reference.is_allowed, "excluded"),
        (reference.is_clipped, "clipped to their range"),
        (reference.is_out_of_range, "out of range, and count as violations"),
    ):
        if flags.any():
            yield f"{100 * flags.mean():.3g}% of the envelope's samples are {treatment}."
    for variable in study.envelope.variables:
        given = study.keys.envelope.variables.get(variable.key)
        for side, limit in zip(("below", "above"), variable.limits, strict=True):
            if math.isfinite(limit) and not (given and given.range):
                values = f"Values of {variable.key} {side} {study.show(variable, limit)}"
                yield f"{values} cannot be simulated, and {_RULE_TEXTS[variable.out_of_range]}."
    if posteriors := study.envelope.posteriors:
        for count in sorted({posterior.stored_count for posterior in posteriors}):
            yield (
                f"The posterior's {count} samples are smoothed. Its tails beyond 1 in {count} are extrapolated, "
                "not measured."
            )
        if share := coverage.out_of_range_share:
            yield f"{share:.2%} of the posterior's samples lie outside the envelope, and count as not covered."
        if share := coverage.excluded_share:
            yield f"The coverage omits the {share:.2%} of the posterior's samples that the envelope excludes."


def _simulation_notes(sampler: Sampler, candidate: Assessment, sweeps: list[Sweep]) -> Iterator[str]:
    """Yield the caveats that come from the episodes."""
    study = sampler.study
    if sampler.is_random and candidate.uses_importance_sample:
        yield (
            "The scenario has random events of its own, which importance sampling cannot target. For failures that "
            f"only they cause, the Monte Carlo upper bound is {candidate.monte_carlo_interval[1]:.2g}."
        )
    for name, share in candidate.fault_shares.items():
        if 0 < share < _RARE_FAULT_FRACTION:
            yield f"Fault {name} was injected in only {share:.2%} of the episodes."
    for name in study.graph.unread_faults():
        yield f"Fault {name} affects only signals that the policy does not read, so it had no effect."
    if count := candidate.counts["other_failure"]:
        yield (
            f"{count} Monte Carlo episodes count as violations because their runs failed or were invalid for a "
            "reason other than a check. Use `--replay` to see the reason."
        )
    if inert := [sweep.key for sweep in sweeps if not sweep.share]:
        yield f"These variables do not change any margin when swept alone: {', '.join(inert)}."
    if study.keys.candidates and all(is_rig_override(f"{key}=") for key in study.envelope.keys):
        yield (
            "Every variable belongs to the rig, which a scenario cannot change, so a candidate has their medians and "
            "need not be near the pass/fail boundary. Vary an input or a fault too."
        )
    elif not study.alternatives and study.keys.candidates:
        yield "The study has no alternative models (`rivals`), so its candidates test only the pass/fail boundary."
    yield from sampler.notes_on(study.job)
