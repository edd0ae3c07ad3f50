"""Question 1: the decision, its constraints, and how its outcome is observed."""

from collections.abc import Iterator

from twinrig.config.expressions import parse_condition
from twinrig.config.units import show
from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, strongest
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.run_evidence import RunEvidence
from twinrig.util.errors import ConfigError

_ROUNDING_M = 1e-6


def answer_purpose(case: EvidenceSet, answer: CriterionResult) -> None:
    keys, acceptance = case.keys, case.keys.policy_acceptance
    named = {
        "intended_use": keys.intended_use.strip(),
        "outcome_readback": keys.outcome_readback.strip(),
        "policy_acceptance.maximum_violation_probability": acceptance.maximum_violation_probability is not None,
        "policy_acceptance.posterior_coverage_required": acceptance.posterior_coverage_required is not None,
    }
    answer.need_keys(named)
    if named["intended_use"]:
        answer.find(f"The decision: {keys.intended_use.strip()}")
    recorded = [attempt for attempt in case.attempts if attempt.record and attempt.is_valid]
    if not recorded:
        what = f"no run of this policy shows its constraints checked and its outcome recorded{case.hint('run')}"
        answer.lack(what, commands.run(keys))
        return
    answer.shown_source = strongest(attempt.source for attempt in recorded)
    if named["outcome_readback"]:
        _find_readback(case, answer, recorded)
    if acceptance.minimum_clearance_m is not None:
        _find_clearance(case, answer, recorded, acceptance.minimum_clearance_m)


def _find_readback(case: EvidenceSet, answer: CriterionResult, recorded: list[RunEvidence]) -> None:
    problem = None
    for record in (attempt.record for attempt in recorded if attempt.record):
        try:
            signals = parse_condition(case.keys.outcome_readback, record.running.units).signals
        except ConfigError as error:
            problem = f"cannot be read from any run: it {str(error).rstrip('.')}"
            continue
        believed = [name for name in signals if {"seen", "twin", "ahead", "command", "sent"} & set(name.split("."))]
        if signals and not believed:
            answer.find(f"The outcome is read from {', '.join(signals)}, which the runs record")
            return
        problem = f"must name measured signals, and names {', '.join(believed) or 'none'}; correct the manifest"
    answer.lack(f"outcome_readback {problem}")


def _find_clearance(case: EvidenceSet, answer: CriterionResult, recorded: list[RunEvidence], least_m: float) -> None:
    """A map records only the names of its checks, so their limits are read from runs of the same scenario."""
    maps = case.of_kind("map")
    mapped = maps[-1].content.get("checks", ()) if maps else None
    found = [
        (name, limit) for run in recorded for name, limit in _clearance_limits(run) if not mapped or name in mapped
    ]
    limits = dict(sorted(found, key=lambda pair: -pair[1]))  # the loosest of each name
    if enough := [name for name, limit_m in limits.items() if limit_m >= least_m - _ROUNDING_M]:
        answer.find(f"The check {enough[0]} holds the clearance to {show(limits[enough[0]], 'm')}")
    else:
        weaker = "".join(f"; {name} asks for only {show(limit_m, 'm')}" for name, limit_m in limits.items())
        what = f"no check of the map and the runs holds the clearance to {show(least_m, 'm')}{weaker}; add one"
        answer.lack(what, commands.run(case.keys))


def _clearance_limits(attempt: RunEvidence) -> Iterator[tuple[str, float]]:
    for check in attempt.result["checks"]:
        values = check.get("values_at_worst") or {}
        if check["kind"] in ("always", "never", "finally") and len(values) == 1 and check["margin"] is not None:
            ((signal, value),) = values.items()
            if signal.endswith("clearance") and value is not None:
                yield check["name"], value - check["margin"]
