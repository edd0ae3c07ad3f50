"""Compares a candidate policy in shadow mode with the one in control, and judges the twin's estimate of its effect."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from twinrig.analysis.judge.checks import judge_check
from twinrig.record.plan import ESTIMATED_PLANT_FAILURE, PlannedCheck, PlannedShadow
from twinrig.record.reader import RunFolder
from twinrig.record.result import Divergence, EstimatedCheck, ShadowResult

LABEL = "the twin's estimate"
_DOTTED_NAME = re.compile(r"[A-Za-z_]\w*(?:\.\w+)+(?:\[\d+\])?")


def judge_shadow(record: RunFolder, planned: PlannedShadow) -> ShadowResult:
    estimates = list(estimate_checks(record, planned, record.plan.checks))
    compared = planned.compared if record.running.rows else {}
    return ShadowResult(
        candidate_fingerprint=planned.candidate_fingerprint,
        incumbent_fingerprint=planned.incumbent_fingerprint,
        loop=planned.loop,
        divergence={name: _divergence(record, name, candidate) for name, candidate in compared.items()},
        checks=estimates,
        would_be_violations=[*(check for check in estimates if check.failed), *_clamps(record, planned)],
        label=LABEL,
    )


def _divergence(record: RunFolder, name: str, candidate: str) -> Divergence:
    """Compare two outputs for the same live inputs. Sizes are taken over the ticks in which both are finite."""
    times, sizes = record.running["time"], np.abs(record.running[candidate] - record.running[name])
    differs, known = sizes != 0, np.isfinite(sizes)
    return Divergence(
        unit=record.running.units[name],
        share=float(differs.mean()),
        first_at_s=float(times[differs][0]) if differs.any() else None,
        rms=float(np.sqrt(np.mean(sizes[known] ** 2))) if known.any() else None,
        max=float(sizes[known].max()) if known.any() else None,
        max_at_s=float(times[known][sizes[known].argmax()]) if known.any() else None,
    )


def estimate_checks(
    record: RunFolder, planned: PlannedShadow, checks: Iterable[PlannedCheck]
) -> Iterator[EstimatedCheck]:
    """Judge the checks on the twin's estimate of what the candidate would have done."""
    names, last = planned.estimated, record.running.last()
    was_cut_off = last.get("world.done") and not last.get(names.get("world.done", ""))
    for check in checks:
        texts = {key: text for key, text in (("expression", check.expression), ("trigger", check.trigger)) if text}
        renamed = {key: _DOTTED_NAME.sub(lambda name: names.get(name[0], name[0]), text) for key, text in texts.items()}
        if check.kind == "follows_twin" or renamed == texts:
            continue
        judged = judge_check(record, check.model_copy(update=renamed))
        estimate = EstimatedCheck(
            name=check.name,
            failed=judged.failed,
            margin=judged.margin,
            unit=judged.unit,
            worst_at_s=judged.worst_at_s,
            missing=judged.missing,
            first_failed_at_s=judged.first_failed_at_s,
            expression=check.expression,
        )
        if was_cut_off and judged.failed and check.kind in ("finally", "eventually"):
            estimate.failed, estimate.margin, estimate.first_failed_at_s = False, None, None
            estimate.missing = "the live world was done before the estimated one"
        yield estimate


def _clamps(record: RunFolder, planned: PlannedShadow) -> Iterator[EstimatedCheck]:
    for name, estimate in planned.estimated.items():
        is_plant = name == ESTIMATED_PLANT_FAILURE
        if (is_plant or name.endswith(".clamped")) and len(rows := np.flatnonzero(record.running[estimate])):
            yield EstimatedCheck(
                name="the simulation of the plant"
                if is_plant
                else f"the rig's limits on {name.removesuffix('.clamped')}",
                expression=f"{name} == 0",
                failed=True,
                first_failed_at_s=record.running.row(rows[0])["time"],
                margin=None,
                unit="",
                worst_at_s=None,
                missing=None,
            )
