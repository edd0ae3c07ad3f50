"""What a reader must know before believing a map's figures.

A map, for a terminal.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from twinrig.config.units import show
from twinrig.studies.batch.job import SimulationJob
from twinrig.studies.map.probability import Assessment
from twinrig.studies.map.sampler import Sampler
from twinrig.studies.study import Study
from twinrig.util.tables import aligned

_SELDOM = 0.1  # of the episodes
_FATES = {"violation": "counts as violations", "exclude": "is excluded", "clip": "is clipped"}


def notes(
    survey: Sampler, own: Assessment, covered: Mapping[str, Any], sensitivity: list[dict[str, Any]]
) -> Iterator[str]:
    study = survey.study
    yield from _of_ranges(study)
    yield from _of_posterior(study, covered)
    if survey.is_random and own.is_weighted:
        yield (
            "Episodes have random draws of their own, which importance sampling cannot aim at. For failures that "
            f"come of those alone, the plain draws give the bound {own.plain_bound:.2g}."
        )
    for name in own.plain.named("fault."):
        if 0 < (share := own.counts[f"fault.{name}"] / own.draws) < _SELDOM:
            yield f"The fault {name} applied in only {share:.2%} of the episodes."
    for name in study.graph.unread_faults():
        yield f"The fault {name} spoils only what the policy does not read, so it cannot have changed anything."
    if own.counts["unsound"]:
        yield (
            f"{own.counts['unsound']} plain draws count as violations because their runs failed, or were invalid, "
            "for another reason than a check. `--replay` shows it."
        )
    if idle := [row["key"] for row in sensitivity if not row["share"]]:
        yield f"Swept alone, these change no margin: {', '.join(idle)}."
    yield from of_usefulness(study.subject)
    if not study.rivals and study.keys.candidates:
        yield "The study has no `rivals`, so its candidates probe the boundary but tell no models apart."
    yield from of_speed(survey, study.subject)


def of_usefulness(subject: SimulationJob) -> Iterator[str]:
    if not subject.usefulness:
        yield "Nothing says what a useful episode is, so a policy that does nothing passes. Add `usefulness`."


def of_speed(survey: Sampler, subject: SimulationJob) -> Iterator[str]:
    if slow := survey.runner.simulator(subject).why_slow:
        yield f"Episodes ran one by one, which is slow, because {slow}."


def _of_ranges(study: Study) -> Iterator[str]:
    reference = study.envelope.reference
    for flags, fate in (
        (~reference.is_allowed, "excluded"),
        (reference.is_clipped, "clipped to their range"),
        (reference.is_beyond, "out of range, and count as violations"),
    ):
        if flags.any():
            yield f"{100 * flags.mean():.3g}% of the envelope's worlds are {fate}."
    for variable in study.envelope.variables:
        given = study.keys.envelope.variables.get(variable.key)
        for side, limit in zip(("below", "above"), variable.limits, strict=True):
            if math.isfinite(limit) and not (given and given.range):
                where = f"{variable.key} {side} {show(limit, variable.unit)}"
                yield f"The far tail of {where} cannot be simulated, and {_FATES[variable.out_of_range]}."


def _of_posterior(study: Study, covered: Mapping[str, Any]) -> Iterator[str]:
    if not (joint := study.envelope.joint):
        return
    yield (
        f"The posterior's {joint.stored} draws are smoothed. Its tails beyond 1 in {joint.stored} are "
        "extrapolated, and not measured."
    )
    if share := covered["out_of_range_share"]:
        yield f"{share:.2%} of the posterior's worlds lie outside the envelope, and count against its coverage."
    if share := covered["excluded_share"]:
        yield f"The coverage leaves out the {share:.2%} of the posterior's worlds that the envelope excludes."


def describe_probability(found: Mapping[str, Any]) -> str:
    if found["estimate"] is None:
        seen = f"roughly {found['rough_estimate']:.0e}" if found.get("rough_estimate") else "none seen"
        return f"below {found['high']:.2g} ({seen})"
    return f"{found['estimate']:.2g} ({found['low']:.2g} to {found['high']:.2g})"


def describe_map(found: Mapping[str, Any]) -> str:
    verdict, covered = "PASS" if found["accepted"] else "FAIL", found["coverage"]
    how = "accepted" if found["accepted"] else "not accepted"
    lines = [f"{verdict} {found['name']}: the policy is {how} ({found['source']}, {found['rollouts']} episodes)"]
    lines += [f"  because     {reason}" for reason in found["reasons"]]
    probability, extremes = found["violation_probability"], found["extremes"]
    telling = ", ".join(f"{row['key']} {row['share']:.0%}" for row in found["sensitivity"][:4] if row["share"])
    unexercised = [family for family, about in found["families"].items() if not about["covered"]]
    lines += [
        f"  violation   {describe_probability(probability)}, at 95% confidence, by {probability['method']}",
        f"  coverage    {covered['estimate']:.2%} of the {covered['of']} is in the region; over {covered['low']:.2%}",
        f"  sensitive   {telling or 'to no variable alone'}",
        f"  extremes    {extremes['violated']} of {extremes['corners']} corners violate",
        f"  cells       {found['cells']['risk_weighted_coverage']:.0%} of the risk lies in cells that are covered",
        f"  families    {'nothing varies in ' + ', '.join(unexercised) if unexercised else 'all five vary'}",
        "",
        *_policy_table(found),
    ]
    if compared := found["against_baseline"]:
        gain = compared["metrics"][compared["objective"]]
        outcome = "beats it" if compared["beats"] else f"does not beat it: {compared['reasons'][0]}"
        difference = f"{compared['objective']} differs by {show(gain['difference'], gain['unit'])}"
        lines += ["", f"  baseline    the policy {outcome}; {difference}"]
    lines += ["", *_candidate_lines(found)] if found["candidates"] else []
    lines += [f"  note        {found['resumed']} episodes were taken from a study that was cut short."] * bool(
        found["resumed"]
    )
    return "\n".join([*lines, *(f"  note        {note}" for note in found["notes"])])


def _policy_table(found: Mapping[str, Any]) -> list[str]:
    policies = list(found["policies"].values())
    rows = [
        ["", *found["policies"]],
        ["accepted", *("yes" if policy["accepted"] else "no" for policy in policies)],
        ["violation", *(describe_probability(policy["violation_probability"]) for policy in policies)],
        ["useful", *(f"{policy['useful_share']:.1%}" for policy in policies)],
    ]
    for name, about in policies[0]["metrics"].items():
        means = [policy["metrics"][name]["mean"] for policy in policies]
        rows.append([f"mean {name}", *("unknown" if mean is None else show(mean, about["unit"]) for mean in means)])
    return aligned(rows)


def _candidate_lines(found: Mapping[str, Any]) -> Iterator[str]:
    models = list(found["candidates"][0]["margins"])
    rows = [
        [one["file"], *(f"{margin or 0:+.3g}" for margin in one["margins"].values()), "disagree" * one["disagree"]]
        for one in found["candidates"]
    ]
    yield from aligned([["for the bench", f"margin: {models[0]}", *models[1:], ""], *rows])
