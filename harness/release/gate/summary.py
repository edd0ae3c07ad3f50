"""Formats the gate's decision for a terminal."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from twinrig.config.units import show
from twinrig.release.gate.answer import counted
from twinrig.release.gate.document import (
    Exclusion,
    GateDocument,
    NarrowerLimits,
    Repeats,
    RequirementRow,
    StoredGap,
    Subject,
)
from twinrig.util.text import without_controls

_MEANINGS = {
    "release": "the evidence supports the requested release",
    "narrower": "the evidence supports only narrower limits than were requested",
    "rehearsal": "not a release, because hardware evidence is missing",
    "refusal": "the evidence does not support a release",
}


def describe_decision(gate: GateDocument) -> str:
    is_also_narrower = gate.decision == "rehearsal" and gate.narrower
    return _MEANINGS[gate.decision] + (f", and {_MEANINGS['narrower']}" if is_also_narrower else "")


def describe_subject(subject: Subject) -> str:
    names = [subject.policy_version, subject.build and f"build {subject.build}", subject.asset_id]
    return ", ".join(filter(None, names))


def describe_narrower(narrower: NarrowerLimits) -> str:
    speed_mps, payloads_kg = narrower.maximum_speed_mps, narrower.permitted_payload_kg
    limits = [f"up to {show(speed_mps, 'm/s')}"] if speed_mps else []
    return ", with ".join(limits + ([f"{payloads_kg[0]:g} to {payloads_kg[1]:g} kg"] if payloads_kg else []))


def summarise_gate(gate: GateDocument, runs: str = "RUNS") -> str:
    """Return the text that `twinrig gate` prints. `runs` is the runs folder, quoted for a shell."""
    lines = [f"{gate.decision.upper()} ({gate.source})  {describe_subject(gate.subject)}".rstrip()]
    lines[0] += f": {describe_decision(gate)}"
    if gate.narrower:
        lines.append(f"The {gate.source} evidence supports {describe_narrower(gate.narrower)}.")
    if policy := gate.subject.policy_file:
        lines.append(f"{policy.name} is{'' if policy.matches else ' NOT'} as it was tested.")
    if gate.expires:
        lines.append(f"It expires on {gate.expires[:10]}.")
    lines += [f"caveat: {caveat}" for caveat in gate.caveats or ()]
    lines += _gap_lines([gap for gap in gate.missing if not gap.question], runs, "")
    for answer in gate.answers:
        status = "yes" if answer.answered else "waived" if answer.waived else "NO"
        status += ", in rehearsal" if answer.answered and answer.needs_hardware else ""
        source = f" ({answer.source})" if answer.source else ""
        lines += ["", f"{answer.number}. {answer.question}  {status}{source}"]
        lines += [f"   {finding}" for finding in answer.findings]
        lines += _gap_lines(answer.missing, runs, "   ")
    for title, section in _sections(gate, runs):
        lines += ["", title, *(f"   {line}" for line in section)] if section else []
    # A name from a file must not be able to move the cursor, or to start a line of its own.
    return "\n".join(map(without_controls, lines))


def _gap_lines(gaps: Sequence[StoredGap], runs: str, indent: str, label: str = "missing") -> Iterator[str]:
    """Yield a line for each gap. Consecutive gaps with the same command show it once."""
    for gap, following in zip(gaps, [*gaps[1:], None], strict=False):
        yield f"{indent}{label}: {gap.what}"
        if gap.command and not (following and following.command == gap.command):
            yield f"{indent}  $ " + re.sub(r"(?<= )RUNS(?=[/ ]|$)", lambda _: runs, gap.command)


def _sections(gate: GateDocument, runs: str) -> Iterator[tuple[str, list[str]]]:
    if gate.decision == "rehearsal":
        yield "Needed for a release", list(_gap_lines(gate.needs_hardware, runs, "", "needed"))
    width = max((len(row.id) for row in gate.requirements), default=0)
    yield "Requirements", [f"{row.id:{width}}  {_describe_requirement(row)}" for row in gate.requirements]
    test_values = (f"{run.scenario}: {'; '.join(run.test_values)}" for run in gate.runs if run.test_values)
    yield "Values set by tests", list(dict.fromkeys(test_values))
    yield "Repeats", [_describe_repeats(test) for test in gate.repeats]
    if changes := gate.changes:
        title = f"Since the {changes.decision} ({changes.source}) of {changes.decided_at[:10]}"
        yield title, changes.differences or ["nothing changed"]
    yield "Waivers", [f"{w.subject}: {w.status}; {w.author}, until {w.expires}: {w.reason}" for w in gate.waivers]
    if gate.profile == "transfer":  # the other profile lists them under a question
        yield "Known issues", [f"{issue.id}: {issue.summary}" for issue in gate.known_issues]
    yield "Open risks in the ledger", [f"entry {risk.entry}: {risk.text}" for risk in gate.risks]
    yield "Excluded", list(_exclusion_lines(gate.excluded))


def _describe_requirement(row: RequirementRow) -> str:
    text = row.status + (f" ({row.source})" if row.source else "") + (", waived" if row.waived else "")
    text += f"; {row.hardware_runs_passed} of {counted(row.hardware_runs_needed, 'hardware run')}"
    scenarios = ", ".join(dict.fromkeys(test.scenario for test in row.tests))
    return text + (f"; by {scenarios}" if scenarios else "") + ("" if row.listed else "; not in the list")


def _describe_repeats(test: Repeats) -> str:
    outcomes = {"passed": test.passed, "failed": test.failed, "inconclusive": test.inconclusive}
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items() if count)
    counts += f", with {counted(test.seeds, 'seed')}" if test.attempts > 1 else ""
    rate = test.failure_rate
    interval = f"the failure rate is {rate.low:.1%} to {rate.high:.1%}, with 95% confidence"
    return f"{test.scenario} ({test.source}): {counts}; {interval}"


def _exclusion_lines(excluded: Sequence[Exclusion]) -> Iterator[str]:
    """Name each excluded failure, and count the other exclusions by reason."""
    yield from (f"{one.path} ({one.source}), which FAILED: {one.reason}" for one in excluded if one.failed)
    groups = Counter((one.kind, "it has expired" if one.expired else one.reason) for one in excluded if not one.failed)
    yield from (f"{counted(count, kind)}: {reason}" for (kind, reason), count in groups.items())
