"""Question 1: the intended use, the acceptance limits and the outcome readback are specified."""

from collections.abc import Sequence

from twinrig.config.expressions import parse_condition
from twinrig.record.reader import RunFolder
from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, strongest
from twinrig.release.gate.criteria.clearance import check_clearance, is_measured
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.util.errors import ConfigError


def check_purpose(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    config, acceptance = evidence.config, evidence.config.policy_acceptance
    criterion.require_keys(
        {
            "intended_use": config.intended_use.strip(),
            "outcome_readback": config.outcome_readback.strip(),
            "policy_acceptance.maximum_violation_probability": acceptance.maximum_violation_probability is not None,
            "policy_acceptance.posterior_coverage_required": acceptance.posterior_coverage_required is not None,
        }
    )
    if config.intended_use.strip():
        criterion.add_finding(f"Intended use: {config.intended_use.strip()}")
    if not (runs := [run for run in evidence.runs if run.is_valid]):
        what = "there is no valid run of this policy, so its limits and outcome are untested"
        criterion.add_gap(what + evidence.exclusion_hint("run"), commands.run(config))
        return
    criterion.shown_source = strongest(run.source for run in runs)
    if config.outcome_readback.strip():
        _check_readback(criterion, config.outcome_readback, [run.record for run in runs if run.record])
    if acceptance.minimum_clearance_m is not None:
        check_clearance(evidence, criterion, acceptance.minimum_clearance_m)


def _check_readback(criterion: CriterionResult, condition: str, records: Sequence[RunFolder]) -> None:
    """Require that the outcome's condition names only measured signals, and that some run records them."""
    problem = None
    for record in records:
        try:
            signals = parse_condition(condition, record.running.units).signals
        except ConfigError as error:
            problem = f"cannot be read from any run: it {str(error).rstrip('.')}"
            continue
        if not (unmeasured := [name for name in signals if not is_measured(name)]):
            criterion.add_finding(f"The outcome is read from {', '.join(signals)}, which the runs record")
            return
        problem = f"must name measured signals, and names {', '.join(unmeasured)}; correct the manifest"
    criterion.add_gap(f"outcome_readback {problem}")
