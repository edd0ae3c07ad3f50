"""Waivers. One can excuse a gap or a failure until it expires, and never stands in for hardware."""

from collections.abc import Mapping, Sequence
from typing import Any

from twinrig.release.gate.answer import CriterionResult
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.schema.manifest import WAIVER_SUBJECTS, Waiver


def _holds(case: EvidenceSet, waiver: Waiver) -> bool:
    return case.now.date() <= waiver.expires


def waived(case: EvidenceSet, subject: str) -> set[Any]:
    return {getattr(waiver, subject) for waiver in case.keys.waivers if _holds(case, waiver)} - {None}


def excuse_runs(case: EvidenceSet) -> None:
    names, versions = waived(case, "run"), waived(case, "scenario")
    for attempt in case.attempts:
        if attempt.name in names:
            attempt.excuse, attempt.is_waived = "it is waived", True
        if attempt.version in versions:
            attempt.excuse, attempt.is_replaced = "its version of the scenario is waived", True


def _names(listed: Any) -> list[str]:
    return [str(name) for name in listed] if isinstance(listed, list) else []


def describe_waivers(
    case: EvidenceSet, answers: Sequence[CriterionResult], rows: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    missed = {name for found in case.of_kind("transfer") for name in _names(found.content.get("missed"))}
    in_need = {
        "question": {answer.number for answer in answers if any(gap.waivable for gap in answer.missing)},
        "requirement": {row["id"] for row in rows if row["status"] != "passed"},
        "run": {attempt.name for attempt in case.attempts} | missed,
        "scenario": {attempt.version for attempt in case.attempts},
        "entry": {entry.number for entry in case.inventory.gone},
    }
    described = []
    for waiver in case.keys.waivers:
        kind = next(subject for subject in WAIVER_SUBJECTS if getattr(waiver, subject) is not None)
        status = "applied" if getattr(waiver, kind) in in_need[kind] else "unused"
        described.append(
            {
                "of": f"{kind} {getattr(waiver, kind)}",
                "author": waiver.author,
                "reason": waiver.reason,
                "expires": waiver.expires.isoformat(),
                "status": status if _holds(case, waiver) else "expired",
            }
        )
    return described
