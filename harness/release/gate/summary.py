"""The gate's answer, for a terminal."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from twinrig.config.units import show
from twinrig.release.gate.answer import counted
from twinrig.util.text import without_controls

Gate = Mapping[str, Any]
_MEANINGS = {
    "release": "the evidence supports the release that was asked for",
    "narrower": "the evidence supports less than was asked for",
    "rehearsal": "not a release, since evidence from hardware is lacking",
    "refusal": "the evidence does not support a release",
}


def describe_subject(subject: Gate) -> str:
    named = [subject["policy_version"], subject["build"] and f"build {subject['build']}", subject["asset_id"]]
    return ", ".join(filter(None, named))


def describe_narrower(narrower: Gate) -> str:
    speed, payloads = narrower["maximum_speed_mps"], narrower["permitted_payload_kg"]
    limits = [f"up to {show(speed, 'm/s')}"] if speed else []
    return ", with ".join(limits + ([f"{payloads[0]:g} to {payloads[1]:g} kg"] if payloads else []))


def summarise_gate(gate: Gate, runs: str = "RUNS") -> str:
    """`runs` is the runs folder as a shell would take it."""
    lines = [f"{gate['decision'].upper()} ({gate['source']})  {describe_subject(gate['subject'])}".rstrip()]
    lines[0] += f": {_MEANINGS[gate['decision']]}"
    if gate["narrower"]:
        lines.append(f"The {gate['source']} evidence supports {describe_narrower(gate['narrower'])}.")
    if policy := gate["subject"].get("policy_file"):
        lines.append(f"{policy['name']} is{'' if policy['matches'] else ' NOT'} as it was tested.")
    if gate["expires"]:
        lines.append(f"It lapses on {gate['expires'][:10]}.")
    lines += [f"caveat: {caveat}" for caveat in gate.get("caveats") or ()]
    lines += _gaps([gap for gap in gate["missing"] if not gap["question"]], runs, "")
    for answer in gate["answers"]:
        word = "yes" if answer["answered"] else "waived" if answer["waived"] else "NO"
        word += ", in rehearsal" if answer["answered"] and answer["needs_hardware"] else ""
        source = f" ({answer['source']})" if answer["source"] else ""
        lines += ["", f"{answer['number']}. {answer['question']}  {word}{source}"]
        lines += [f"   {finding}" for finding in answer["findings"]]
        lines += _gaps(answer["missing"], runs, "   ")
    for title, section in _sections(gate, runs):
        lines += ["", title, *(f"   {line}" for line in section)] if section else []
    # A name from a file must not be able to move the cursor, or to start a line of its own.
    return "\n".join(map(without_controls, lines))


def _gaps(gaps: Sequence[Gate], runs: str, indent: str, word: str = "missing") -> Iterator[str]:
    for gap, following in zip(gaps, [*gaps[1:], None], strict=False):
        yield f"{indent}{word}: {gap['what']}"
        if gap["command"] and not (following and following["command"] == gap["command"]):
            yield f"{indent}  $ " + re.sub(r"(?<= )RUNS(?=[/ ]|$)", lambda _: runs, gap["command"])


def _sections(gate: Gate, runs: str) -> Iterator[tuple[str, list[str]]]:
    if gate["decision"] == "rehearsal":
        yield "For a release", list(_gaps(gate["needs_hardware"], runs, "", "needed"))
    width = max((len(row["id"]) for row in gate["requirements"]), default=0)
    yield "Requirements", [f"{row['id']:{width}}  {_status(row)}" for row in gate["requirements"]]
    yield "Values that tests set", list(_test_values(gate["runs"]))
    yield "Repeats", [_repeats(test) for test in gate["repeats"]]
    if changes := gate["changes"]:
        title = f"Since the {changes['decision']} ({changes['source']}) of {changes['decided_at'][:10]}"
        yield title, changes["differences"] or ["nothing changed"]
    waivers = [f"{w['of']}: {w['status']}; {w['author']}, until {w['expires']}: {w['reason']}" for w in gate["waivers"]]
    yield "Waivers", waivers
    if gate["profile"] == "transfer":  # the other has a question for them
        yield "Known issues", [f"{issue['id']}: {issue['summary']}" for issue in gate["known_issues"]]
    yield "Open risks in the ledger", [f"entry {risk['entry']}: {risk['text']}" for risk in gate["risks"]]
    yield "Set aside", list(_set_aside(gate["set_aside"]))


def _status(row: Gate) -> str:
    words: str = (
        row["status"] + (f" ({row['source']})" if row["source"] else "") + (", waived" if row["waived"] else "")
    )
    words += f"; {row['hardware_runs_passed']} of {counted(row['hardware_runs_needed'], 'hardware run')}"
    scenarios = ", ".join(dict.fromkeys(test["scenario"] for test in row["tests"]))
    return words + (f"; by {scenarios}" if scenarios else "") + ("" if row["listed"] else "; not in the list")


def _test_values(runs: Sequence[Gate]) -> Iterator[str]:
    yield from dict.fromkeys(
        f"{run['scenario']}: {'; '.join(run['test_values'])}" for run in runs if run.get("test_values")
    )


def _repeats(test: Gate) -> str:
    outcomes = {"passed": "passed", "failed": "failed", "undelivered": "proved nothing"}
    counts = ", ".join(f"{test[key]} {words}" for key, words in outcomes.items() if test[key])
    counts += f", with {counted(test['seeds'], 'seed')}" if test["attempts"] > 1 else ""
    rate = test["failure_rate"]
    return (
        f"{test['scenario']} ({test['source']}): {counts}; failure rate {rate['low']:.1%} to {rate['high']:.1%} (95%)"
    )


def _set_aside(asides: Sequence[Gate]) -> Iterator[str]:
    """Failed ones by name, and the rest in bulk."""
    yield from (
        f"{aside['path']} ({aside['source']}), which FAILED: {aside['reason']}" for aside in asides if aside["failed"]
    )
    groups = Counter(
        (aside["kind"], "it has expired" if aside.get("expired") else aside["reason"])
        for aside in asides
        if not aside["failed"]
    )
    yield from (f"{counted(count, kind)}: {reason}" for (kind, reason), count in groups.items())
