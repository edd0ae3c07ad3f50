"""The account of a night: one outcome for every test that was scheduled, and the verdict that follows from them.

Groups a night's red tests by what went wrong, with the figures that differ from run to run left out.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from twinrig.campaign.results.journal import NOT_RUN, CampaignRun, Entry
from twinrig.campaign.results.notes import Note, read_notes
from twinrig.record.verdict import Verdict
from twinrig.sdk.link import SOURCES
from twinrig.util.documents import stamped
from twinrig.util.errors import FileError

# A hexadecimal error code tells causes apart, and so does a digit within a name, such as can0 or bench-2.
_FIGURE = re.compile(r"(?<![\w.-])[-+]?(?!0x)\d+(\.\d+)?(e[-+]?\d+)?(?![\w-]|\.\d)|(?<=at )0x[0-9a-f]{8,}")
_RUN = re.compile(r"\S*\d{8}-\d{6}\.\d{3}-\S+")
_BROKEN_CHECK = re.compile(r"the check .*? broke(?= at )")
_LONGEST = 200

OUTCOMES = (*(verdict.value for verdict in Verdict), NOT_RUN)
_UNFINISHED = "the campaign is still going, or was killed"
_OF_A_TRY = ("outcome", "reasons", "source", "runs", "took_s", "log", "text", "properties", "diagnosis")
_UNTRIED: Entry = dict.fromkeys(_OF_A_TRY) | {"runs": [], "took_s": 0.0, "text": "", "properties": []}


def cause_of(outcome: str, reason: str) -> tuple[str, str]:
    """A short id that stays the same from night to night, and its words."""
    line = reason.strip().partition("\n")[0]
    words = found[0] if (found := _BROKEN_CHECK.match(line)) else _FIGURE.sub("…", _RUN.sub("…", line))[:_LONGEST]
    return hashlib.sha256(f"{outcome} {words}".encode(errors="replace")).hexdigest()[:7], words


def group_by_cause(tests: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """In the order of the first test of each."""
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for test in (test for test in tests if test["cause"]):
        groups.setdefault(test["cause"], []).append(test)
    causes = []
    for name, members in groups.items():
        outcome, lines = members[0]["outcome"], {test["reasons"][0].strip().partition("\n")[0] for test in members}
        words = cause_of(outcome, members[0]["reasons"][0])[1]
        causes.append(
            {
                "id": name,
                "outcome": outcome,
                "words": lines.pop() if len(lines) == 1 and not _BROKEN_CHECK.match(f"{words} at ") else words,
                "tests": [test["job"] for test in members],
                "rigs": list(dict.fromkeys(test["rig"] for test in members)),
            }
        )
    return causes


def verdict_of(outcome: str) -> Verdict:
    """A test that did not run counts as one that could not start."""
    return Verdict.BLOCKED if outcome == NOT_RUN else Verdict(outcome)


def account_of(night: CampaignRun) -> dict[str, Any]:
    """The content of `night.json`."""
    schedule, ending, tests = night.schedule, night.ending, _tests(night)
    verdicts = [verdict_of(test["outcome"]) for test in tests] + [Verdict.ABORTED] * (not night.is_finished)
    verdict = max(verdicts, key=lambda verdict: verdict.exit_code)
    remarks = [*schedule.get("remarks", ()), *(ending["remarks"] if ending else ())]
    try:
        notes = read_notes(night.runs)
    except FileError as error:
        notes = []
        remarks.append(f"No notes are shown: {error}")
    content = {
        "name": schedule["campaign"],
        "night": night.name,
        "started": schedule["created"],
        "ended": ending and ending["created"],
        "unfinished": None if night.is_finished else ending["interruption"] if ending else _UNFINISHED,
        "resumed": max(len(night.events("sitting")) - 1, 0),
        "verdict": verdict.value,
        "exit_code": verdict.exit_code,
        "source": _weakest(tests) or "simulated",
        "labels": schedule["labels"],
        "counts": _counts(tests),
        "rigs": [_rig(night, rig, [test for test in tests if test["rig"] == rig["name"]]) for rig in schedule["rigs"]],
        "causes": _causes(tests, notes, schedule["known_causes"]),
        "flags": ending["flags"] if ending else [],
        "pruned": [name for entry in night.events("closed") for name in entry["pruned"]],
        "remarks": remarks,
        "path": str(night.folder),
        "tests": tests,
    }
    return stamped("night", content)


def _tests(night: CampaignRun) -> list[dict[str, Any]]:
    tries, ending = night.tries(), night.ending
    why_not = {
        job: entry["reason"] for entry in night.events("passed_over", of_last_sitting=True) for job in entry["jobs"]
    }
    otherwise = f"the campaign ended early: {ending['interruption']}" if ending else _UNFINISHED
    going = {entry["job"] for entry in night.open_tries()}
    tests = []
    for job in night.schedule["jobs"]:
        # The worst try counts, so that no retry turns red to green.
        own = tries.get(job["job"], [])
        worst = max(own, key=lambda entry: verdict_of(entry["outcome"]).exit_code, default=None)
        if worst is None and job["job"] in going:
            worst = _UNTRIED | {"outcome": Verdict.ABORTED.value, "reasons": [f"it has no result: {_UNFINISHED}"]}
        elif worst is None:
            worst = _UNTRIED | {"outcome": NOT_RUN, "reasons": [why_not.get(job["job"], otherwise)]}
        others = [{key: entry[key] for key in ("outcome", "reasons", "runs")} for entry in own if entry is not worst]
        is_red = worst["outcome"] != Verdict.PASS
        cause = cause_of(worst["outcome"], worst["reasons"][0])[0] if is_red else None
        tests.append({**job, **{key: worst[key] for key in _OF_A_TRY}, "cause": cause, "other_tries": others})
    return tests


def _causes(tests: Sequence[Entry], notes: Sequence[Note], known: Mapping[str, str]) -> list[dict[str, Any]]:
    """The gravest first; what did not run comes last, since it follows from the rest."""
    causes, runs = group_by_cause(tests), {test["job"]: test["runs"] for test in tests}
    for cause in causes:
        subjects = {cause["id"], *(name for job in cause["tests"] for name in runs[job])}
        cause["notes"] = [note for note in notes if note["subject"] in subjects]
        cause["since"] = known.get(cause["id"])
    return sorted(causes, key=lambda cause: (cause["outcome"] == NOT_RUN, -verdict_of(cause["outcome"]).exit_code))


def _rig(night: CampaignRun, rig: Mapping[str, Any], tests: Sequence[Entry]) -> dict[str, Any]:
    reasons = [entry["reason"] for entry in night.events("quarantined") if entry["rig"] == rig["name"]]
    is_still = any(entry["rig"] == rig["name"] for entry in night.events("quarantined", of_last_sitting=True))
    return {
        **rig,
        "source": _weakest(tests),
        "counts": _counts(tests),
        "quarantined": reasons[-1] if is_still else None,
    }


def _counts(tests: Sequence[Entry]) -> dict[str, int]:
    return {outcome: sum(test["outcome"] == outcome for test in tests) for outcome in OUTCOMES}


def _weakest(tests: Iterable[Entry]) -> str | None:
    return min((test["source"] for test in tests if test["source"]), key=SOURCES.index, default=None)
