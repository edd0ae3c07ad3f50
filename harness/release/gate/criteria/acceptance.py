"""Questions 4 and 5: the map meets the manifest's thresholds, and the policy is better than the baseline."""

import math
from collections.abc import Iterator

from twinrig.record.analyses.map import BaselineComparison, Better, MapDocument
from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, Gap, counted, hash_matches
from twinrig.release.gate.episodes import Episodes, Estimate, Rows
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.posteriors import sampled_posteriors
from twinrig.util.errors import FileError

_DEFAULT_USEFUL_SHARE = 0.5  # required if the study's own threshold is 0


def _read_episodes(evidence: EvidenceSet, criterion: CriterionResult) -> Episodes | None:
    """Return the newest map's episodes, or add a gap and return None."""
    if not (mapped := evidence.newest_map):
        criterion.add_gap(f"there is no map of this policy{evidence.exclusion_hint('map')}", commands.MAP)
        return None
    criterion.shown_source = mapped.source
    try:
        return Episodes.read(evidence.inventory, mapped)
    except FileError as error:
        criterion.add_gap(str(error), commands.MAP)
        return None


def unmet_thresholds(
    evidence: EvidenceSet, episodes: Episodes, within: Rows | None = None, confidence: float = 0.95
) -> Iterator[Gap]:
    """Yield a gap for each threshold that the unfavourable end of the confidence interval does not meet."""
    acceptance = evidence.config.policy_acceptance
    violation = episodes.violation(within=within, confidence=confidence)
    if (allowed := acceptance.maximum_violation_probability) is not None and violation.high > allowed:
        what = f"the violation probability may be up to {violation.high:.2g}, but the manifest allows {allowed:g}"
        if violation.estimate > allowed:
            yield Gap(what, commands.TUNE, narrowable=True)
        else:
            advice = "more episodes may narrow the interval (the study's effort.draws and effort.most)"
            yield Gap(f"{what}; {advice}", commands.MAP, narrowable=True)
    coverage = episodes.coverage(within, confidence)
    if (required := acceptance.posterior_coverage_required) is not None and coverage.low < required:
        what = f"the coverage may be as low as {coverage.low:.5g}, but the manifest requires {required:g}"
        if coverage.estimate < required:
            yield Gap(what, commands.TUNE, narrowable=True)
        else:
            yield Gap(f"{what}; more samples may narrow the interval", commands.MAP, narrowable=True)
    needed = episodes.map.accept.useful_share or _DEFAULT_USEFUL_SHARE
    if (useful := episodes.useful_share(within=within)) < needed:
        what = f"the policy is useful in {useful:.1%} of episodes, but {needed:.1%} is required"
        yield Gap(what, commands.TUNE, narrowable=True)


def check_region(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    if not (episodes := _read_episodes(evidence, criterion)):
        return
    mapped, violation, coverage = episodes.map, episodes.violation(), episodes.coverage()
    criterion.add_finding(f"{evidence.maps[-1].path} (simulated), recomputed from its episodes")
    criterion.add_finding(
        f"Violation probability: {_show_estimate(violation, '.2g')}, from {counted(violation.trials, 'episode')}"
    )
    criterion.add_finding(
        f"Coverage of the {mapped.coverage.population}: {_show_estimate(coverage, '.5g')}, "
        f"from {counted(coverage.trials, 'sample')}"
    )
    criterion.add_finding(f"Useful in {episodes.useful_share():.1%} of episodes")
    criterion.missing += unmet_thresholds(evidence, episodes)
    _check_map_context(evidence, criterion, mapped)
    for name, stated, found in (
        ("violation_probability", mapped.violation_probability.estimate, violation),
        ("coverage", mapped.coverage.estimate, coverage),
    ):
        if stated is not None and not found.low * (1 - 1e-9) <= stated <= found.high * (1 + 1e-9):
            criterion.add_gap(f"the map states a {name} of {stated:.5g}, which its episodes do not give", commands.MAP)
    _check_study_design(criterion, mapped)
    _check_earlier_maps(evidence, criterion, episodes)


def _check_study_design(criterion: CriterionResult, mapped: MapDocument) -> None:
    conditions = {
        "has no checks": mapped.checks,
        "has no usefulness condition": mapped.usefulness_conditions,
        "injects no faults": mapped.faults,
        "has a fault that is never injected": all(mapped.fault_shares.values()),
        "does not repeat its samples with other seeds": mapped.repeats > 1 or not mapped.is_random,
    }
    for problem in (problem for problem, is_met in conditions.items() if not is_met):
        criterion.add_gap(f"the map {problem}; fix that in the study", commands.MAP)
    if all(conditions.values()):
        faults = ", ".join(fault.name for fault in mapped.faults)
        criterion.add_finding(f"With the faults {faults}, and {counted(mapped.repeats, 'seed')} for each sample")
    if not sampled_posteriors(mapped):
        what = "a map that samples the posterior, and not only assumed ranges"
        criterion.needs_hardware.append(Gap(what, commands.MAP))


def _check_map_context(evidence: EvidenceSet, criterion: CriterionResult, mapped: MapDocument) -> None:
    """Repeat the map's own warnings, and check that it applied the posterior to the right axis."""
    if mapped.check_definitions is None:
        criterion.add_gap(
            "the map is from an earlier version of twinrig, which did not record the world and rig", commands.MAP
        )
    for reason in mapped.reasons:
        criterion.add_caveat(f"The map does not meet its own study's thresholds: {reason}")
    for note in mapped.notes:
        criterion.add_caveat(f"Note from the map: {note.removesuffix('.')}")
    if mapped.envelope.posteriors is None:
        _check_single_posterior(evidence, criterion, mapped)
    else:
        _check_posteriors(evidence, criterion, mapped)


def _check_posteriors(evidence: EvidenceSet, criterion: CriterionResult, mapped: MapDocument) -> None:
    """Require that each calibrated axis was mapped with its own posterior."""
    sampled, fixed = sampled_posteriors(mapped), []
    assigned = [found for owner, found in sampled.items() if owner not in (mapped.axes or ())]  # with `as`
    for axis, chosen in evidence.posteriors.items():
        # An axis without a calibration is a gap in question 3. A load motor may share the twin of a mapped axis.
        others = [
            other
            for other, found in (mapped.envelope.posteriors or {}).items()
            if other != axis and other in (mapped.axes or ()) and hash_matches(chosen, found)
            if evidence.posteriors.get(other) or axis not in sampled
        ]
        if others:
            what = f"the map applies the posterior of {axis} to {' and '.join(others)}"
            criterion.add_gap(f"{what}; correct `posterior` in the study", commands.MAP)
        elif axis and axis not in sampled and not any(hash_matches(chosen, found) for found in assigned):
            fixed.append(axis)
    if fixed and sampled:
        criterion.add_caveat(f"The map does not sample a posterior of {', '.join(fixed)}: it uses the rig's twin")
        criterion.needs_hardware.append(Gap(f"a map that samples the posterior of {', '.join(fixed)}", commands.MAP))


def _check_single_posterior(evidence: EvidenceSet, criterion: CriterionResult, mapped: MapDocument) -> None:
    """Check a map from before `envelope.posteriors`, which could sample only one."""
    posterior = mapped.envelope.posterior_sha256
    applied_to = {
        key.split(".")[1]
        for key, variable in mapped.envelope.variables.items()
        if variable.distribution == "posterior" and key.startswith("axes.")
    }
    calibrated = {axis for axis, chosen in evidence.posteriors.items() if chosen == posterior and axis}
    if calibrated and applied_to and not calibrated & applied_to:
        what = f"the map applies the posterior of {min(calibrated)} to {' and '.join(sorted(applied_to))}"
        criterion.add_gap(f"{what}; correct `posterior` in the study", commands.MAP)
    if posterior and (fixed := [axis for axis, chosen in evidence.posteriors.items() if chosen != posterior]):
        criterion.add_caveat(f"The map does not sample a posterior of {', '.join(fixed)}: it uses the rig's twin")


def _check_earlier_maps(evidence: EvidenceSet, criterion: CriterionResult, newest: Episodes) -> None:
    """Add a gap if an earlier map of the same envelope found the policy unsafe. A new seed does not cancel that."""
    allowed = evidence.config.policy_acceptance.maximum_violation_probability
    for earlier in evidence.maps[:-1]:
        is_same_study = (earlier.document.envelope, earlier.document.faults) == (newest.map.envelope, newest.map.faults)
        low = earlier.document.violation_probability.low
        if is_same_study and allowed is not None and low > max(allowed, newest.violation().high):
            what = f"the earlier {earlier.path}, of the same envelope, found a violation probability over {low:.2g}"
            criterion.add_gap(what, commands.TUNE)
        else:
            criterion.add_finding(f"It supersedes {earlier.path}")
            if not earlier.document.accepted:
                criterion.add_caveat(
                    f"The earlier {earlier.path} did not accept this policy. Compare its envelope with the newest"
                )


def check_baseline(evidence: EvidenceSet, criterion: CriterionResult) -> None:
    if not (episodes := _read_episodes(evidence, criterion)):
        return
    baseline = next((name for name, policy in episodes.map.policies.items() if policy.role == "baseline"), None)
    comparison = episodes.map.against_baseline
    if not baseline or not comparison or not episodes.rows("plain", baseline).any():
        criterion.add_gap("the map has no baseline on the same samples; add one to the study", commands.MAP)
        return
    if evidence.is_released_policy(episodes.map.policies[baseline].fingerprint):
        criterion.add_gap("the baseline is the policy itself; give the study another", commands.MAP)
        return
    if not (useful := episodes.useful_share(baseline)):
        criterion.add_gap("the baseline is never useful, so it is not credible; give the study another", commands.MAP)
    own, other = episodes.violation(), episodes.violation(baseline)
    criterion.add_finding(
        f"The baseline is useful in {useful:.1%} of episodes; violation probability {_show_estimate(other, '.2g')}"
    )
    is_safe_enough = own.high <= (evidence.config.policy_acceptance.maximum_violation_probability or 0)
    wins, losses = _compare_metrics(criterion, episodes, baseline, comparison)
    if own.high < other.low:
        wins.insert(0, "safety")
    if own.low > other.high and not is_safe_enough:
        losses.insert(0, "safety")
    if not wins or "safety" in losses or not comparison.beats:
        reasons = comparison.reasons or [
            f"it is worse in {', '.join(losses)}" if losses else "there is no significant difference"
        ]
        wins_where_safe = bool(wins) and not is_safe_enough and comparison.objective not in losses
        what = f"the policy is not better than the baseline: {'; '.join(reasons)}"
        criterion.add_gap(what, commands.TUNE, narrowable=wins_where_safe)


def _compare_metrics(
    criterion: CriterionResult, episodes: Episodes, baseline: str, comparison: BaselineComparison
) -> tuple[list[str], list[str]]:
    """Report each metric, and return the deciding ones in which the policy is significantly better, and worse."""
    metrics: dict[str, tuple[str, Better, str]] = {"usefulness": ("useful", "higher", "")}
    metrics |= {name: (f"metric.{name}", one.better, one.unit) for name, one in comparison.metrics.items()}
    wins, losses = list[str](), list[str]()
    for name, (column, better, unit) in metrics.items():
        gain, half_width = episodes.advantage(column, baseline, better)
        if gain and math.isfinite(half_width):
            amount = f"{'better' if gain > 0 else 'worse'} by {abs(gain):.3g} ± {half_width:.2g} {unit}".rstrip()
            role = ", the study's objective" if name == comparison.objective else ""
            criterion.add_finding(f"{name}{role}: {amount} (95%, paired)")
        # Any policy wins some of many metrics, so only usefulness and the study's stated objective decide.
        if name in ("usefulness", comparison.objective) and abs(gain) > half_width:
            (wins if gain > 0 else losses).append(name)
    return wins, losses


def _show_estimate(found: Estimate, style: str) -> str:
    if not found.estimate:
        return f"at most {found.high:{style}} (95%)"
    return f"{found.estimate:{style}} (95%: {found.low:{style}} to {found.high:{style}})"
