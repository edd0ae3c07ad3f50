"""What a reader must know before believing a map's figures."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from twinrig.files.units import show
from twinrig.region.probability import Assessment
from twinrig.region.study import Study
from twinrig.region.subject import Subject
from twinrig.region.survey import Survey

_SELDOM = 0.1  # of the episodes
_FATES = {"violation": "counts as violations", "exclude": "is excluded", "clip": "is clipped"}


def notes(
    survey: Survey, own: Assessment, covered: Mapping[str, Any], sensitivity: list[dict[str, Any]]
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
    for name in study.assembly.unread_faults():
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


def of_usefulness(subject: Subject) -> Iterator[str]:
    if not subject.usefulness:
        yield "Nothing says what a useful episode is, so a policy that does nothing passes. Add `usefulness`."


def of_speed(survey: Survey, subject: Subject) -> Iterator[str]:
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
