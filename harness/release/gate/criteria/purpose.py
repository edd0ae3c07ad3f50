"""Question 1: the decision, its constraints, and how its outcome is observed."""

from twinrig.config.expressions import parse_condition
from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, strongest
from twinrig.release.gate.criteria.clearance import check_clearance, is_measured
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.run_evidence import RunEvidence
from twinrig.util.errors import ConfigError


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
        check_clearance(case, answer, acceptance.minimum_clearance_m)


def _find_readback(case: EvidenceSet, answer: CriterionResult, recorded: list[RunEvidence]) -> None:
    problem = None
    for record in (attempt.record for attempt in recorded if attempt.record):
        try:
            signals = parse_condition(case.keys.outcome_readback, record.running.units).signals
        except ConfigError as error:
            problem = f"cannot be read from any run: it {str(error).rstrip('.')}"
            continue
        believed = [name for name in signals if not is_measured(name)]
        if signals and not believed:
            answer.find(f"The outcome is read from {', '.join(signals)}, which the runs record")
            return
        problem = f"must name measured signals, and names {', '.join(believed) or 'none'}; correct the manifest"
    answer.lack(f"outcome_readback {problem}")
