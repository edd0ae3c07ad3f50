"""Questions 4 and 5: the acceptance region, and the baseline."""

import math
from collections.abc import Iterator

from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, Gap, counted, is_same
from twinrig.release.gate.episodes import Episodes, Estimate, Rows
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.util.errors import FileError

_LEAST_USEFUL_SHARE = 0.5  # of a baseline that is serious, and of a policy whose study asks for none


def newest_episodes(case: EvidenceSet, answer: CriterionResult) -> Episodes | None:
    if not (maps := case.of_kind("map")):
        answer.lack(f"there is no map of this policy{case.hint('map')}", commands.MAP)
        return None
    answer.shown_source = maps[-1].source
    try:
        return Episodes.read(case.inventory, maps[-1])
    except FileError as error:
        answer.lack(str(error), commands.MAP)
        return None


def shortfalls(
    case: EvidenceSet, episodes: Episodes, within: Rows | None = None, confidence: float = 0.95
) -> Iterator[Gap]:
    """Against the manifest's thresholds, and by the unfavourable end of each interval."""
    wanted = case.keys.policy_acceptance
    violation, coverage = (
        episodes.violation(within=within, confidence=confidence),
        episodes.coverage(within, confidence),
    )
    if (most := wanted.maximum_violation_probability) is not None and violation.high > most:
        command = commands.TUNE if violation.estimate > most else commands.MAP
        what = f"the violation probability may be {violation.high:.2g}, and the manifest allows {most:g}"
        advice = "; more episodes may narrow that (the study's effort.draws and effort.most)"
        yield Gap(what + ("" if violation.estimate > most else advice), command, True)
    if (least := wanted.posterior_coverage_required) is not None and coverage.low < least:
        command = commands.TUNE if coverage.estimate < least else commands.MAP
        what = f"the coverage may be {coverage.low:.5g}, and the manifest asks for {least:g}"
        yield Gap(what + ("" if coverage.estimate < least else "; more draws may narrow that"), command, True)
    needed = (episodes.analysis.content.get("accept") or {}).get("useful_share") or _LEAST_USEFUL_SHARE
    if (useful := episodes.useful_share(within=within)) < needed:
        yield Gap(f"the policy is useful in {useful:.1%} of episodes, and {needed:.1%} are needed", commands.TUNE, True)


def answer_region(case: EvidenceSet, answer: CriterionResult) -> None:
    if not (episodes := newest_episodes(case, answer)):
        return
    content, violation, coverage = episodes.analysis.content, episodes.violation(), episodes.coverage()
    answer.find(f"{episodes.analysis.path} (simulated), worked out again from its episodes")
    answer.find(f"Violation probability: {_words(violation, '.2g')}, from {counted(violation.trials, 'episode')}")
    answer.find(f"Coverage of the {content['coverage']['of']}: {_words(coverage, '.5g')}, from {coverage.trials} draws")
    answer.find(f"Useful in {episodes.useful_share():.1%} of episodes")
    answer.missing += shortfalls(case, episodes)
    _carry_qualifications(case, answer, episodes)
    for name, found in (("violation_probability", violation), ("coverage", coverage)):
        stated = content[name]["estimate"]
        if stated is not None and not found.low * (1 - 1e-9) <= stated <= found.high * (1 + 1e-9):
            answer.lack(f"the map states a {name} of {stated:.5g}, which its episodes do not give", commands.MAP)
    needs = {
        "has no checks": content["checks"],
        "does not say what is useful": content["useful"],
        "injects no faults": content["faults"],
        "has a fault that never applies": all(content.get("fault_shares", {}).values()),
        "does not repeat its worlds with other seeds": content["repeats"] > 1 or content.get("is_random") is False,
    }
    for words in (words for words, found in needs.items() if not found):
        answer.lack(f"the map {words}; mend that in the study", commands.MAP)
    if all(needs.values()):
        faults = ", ".join(fault["name"] for fault in content["faults"])
        answer.find(f"With the faults {faults}, and {counted(content['repeats'], 'seed')} for each world")
    if not content["envelope"].get("posterior_sha256"):
        answer.needs_hardware.append(
            Gap("a map that draws from the posterior, and not only from assumptions", commands.MAP)
        )
    _earlier_maps(case, answer, episodes)


def _carry_qualifications(case: EvidenceSet, answer: CriterionResult, episodes: Episodes) -> None:
    content = episodes.analysis.content
    if "check_definitions" not in content:
        answer.lack("an earlier release made the map, which did not record its world and its rig", commands.MAP)
    for reason in content.get("reasons") or ():
        answer.warn(f"The map does not meet its own study's thresholds: {reason}")
    for note in content.get("notes") or ():
        answer.warn(f"The map says: {note.removesuffix('.')}")
    drawn_from = episodes.analysis.posterior_sha256
    variables = content["envelope"]["variables"]
    targets = {
        key.split(".")[1]
        for key, one in variables.items()
        if one.get("distribution") == "posterior" and key.startswith("axes.")
    }
    owners = {axis for axis, chosen in case.posteriors.items() if chosen == drawn_from and axis}
    if owners and targets and not owners & targets:
        what = f"the map puts the posterior of {min(owners)} on {' and '.join(sorted(targets))}"
        answer.lack(f"{what}; correct `posterior` in the study", commands.MAP)
    if drawn_from and (fixed := [axis for axis, chosen in case.posteriors.items() if chosen != drawn_from]):
        answer.warn(f"The map does not draw from a posterior of {', '.join(fixed)}: it uses the rig's twin")


def _earlier_maps(case: EvidenceSet, answer: CriterionResult, newest: Episodes) -> None:
    """Mapping again with another seed does not undo a map of the same envelope that proved the policy unsafe."""
    most = case.keys.policy_acceptance.maximum_violation_probability
    for earlier in case.of_kind("map")[:-1]:
        is_alike = all(earlier.content[key] == newest.analysis.content[key] for key in ("envelope", "faults"))
        low = earlier.content["violation_probability"]["low"]
        if is_alike and most is not None and low > max(most, newest.violation().high):
            what = f"the earlier {earlier.path}, of the same envelope, found a violation probability over {low:.2g}"
            answer.lack(what, commands.TUNE)
        else:
            answer.find(f"It supersedes {earlier.path}")
            if not earlier.content["accepted"]:
                answer.warn(
                    f"The earlier {earlier.path} did not accept this policy. Compare its envelope with the newest"
                )


def answer_baseline(case: EvidenceSet, answer: CriterionResult) -> None:
    if not (episodes := newest_episodes(case, answer)):
        return
    policies = episodes.analysis.content["policies"]
    name = next((name for name, policy in policies.items() if policy["role"] == "baseline"), None)
    comparison = episodes.analysis.content.get("against_baseline")
    if not name or not comparison or not episodes.rows("plain", name).any():
        answer.lack("the map has no baseline on the same draws; add one to the study", commands.MAP)
        return
    if is_same(case.keys.policy_fingerprint, policies[name]["fingerprint"]):
        answer.lack("the baseline is the policy itself; give the study another", commands.MAP)
        return
    if not (useful := episodes.useful_share(name)):
        answer.lack("the baseline is never useful, so it is not serious; give the study another", commands.MAP)
    ours, theirs = episodes.violation(), episodes.violation(name)
    answer.find(f"The baseline is useful in {useful:.1%} of episodes, and violates with {_words(theirs, '.2g')}")
    is_safe_enough = ours.high <= (case.keys.policy_acceptance.maximum_violation_probability or 0)
    wins = ["safety"] if ours.high < theirs.low else []
    losses = ["safety"] if ours.low > theirs.high and not is_safe_enough else []
    compared = {"usefulness": ("useful", "higher")}
    compared |= {metric: (f"metric.{metric}", found["better"]) for metric, found in comparison["metrics"].items()}
    for metric, (column, better) in compared.items():
        gain, doubt = episodes.advantage(column, name, better)
        if gain and math.isfinite(doubt):
            unit = policies[name].get("metrics", {}).get(metric, {}).get("unit") or ""
            by = f"{'better' if gain > 0 else 'worse'} by {abs(gain):.3g} ± {doubt:.2g} {unit}".rstrip()
            role = ", the study's objective" if metric == comparison["objective"] else ""
            answer.find(f"{metric}{role}: {by} (95%, paired)")
        # Among many metrics, any policy wins some. Only the one that the study chose beforehand decides.
        if metric in ("usefulness", comparison["objective"]) and abs(gain) > doubt:
            (wins if gain > 0 else losses).append(metric)
    if not wins or "safety" in losses or not comparison["beats"]:
        reasons = comparison.get("reasons") or [f"it is worse in {', '.join(losses)}" if losses else "it is no better"]
        wins_where_safe = bool(wins) and not is_safe_enough and comparison["objective"] not in losses
        what = f"the policy does not beat the baseline: {'; '.join(reasons)}"
        answer.lack(what, commands.TUNE, narrowable=wins_where_safe)


def _words(found: Estimate, style: str) -> str:
    if not found.estimate:
        return f"at most {found.high:{style}} (95%)"
    return f"{found.estimate:{style}} (95%: {found.low:{style}} to {found.high:{style}})"
