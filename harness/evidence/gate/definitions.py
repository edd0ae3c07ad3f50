"""Whether each run is the test that it is named after, on the machine and in the world that were mapped."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from twinrig.evidence.checks import judge_check
from twinrig.evidence.gate import commands
from twinrig.evidence.gate.answer import Answer, counted, short
from twinrig.evidence.gate.attempts import DAMAGE, Attempt
from twinrig.evidence.gate.case import Case
from twinrig.evidence.verdict import Verdict
from twinrig.files.errors import Problem
from twinrig.files.identity import digest_of
from twinrig.files.units import show

_SIMULATED_DRIVER = "direct"  # stands for any drive, and so says nothing about the machine


def examine_runs(case: Case) -> None:
    """Record on each run why it cannot count, and which of the map's checks it breaks."""
    recorded = [attempt for attempt in case.attempts if attempt.record]
    for attempt in recorded:
        attempt.objections = list(_changes_from_definition(attempt))
    mapped = case.of_kind("map")[-1].content if case.of_kind("map") else {}
    try:
        machines = list(_machines(case, mapped))
        for attempt in recorded:
            attempt.objections += [*_changes_from_machines(attempt, machines), *_changes_from_world(attempt, mapped)]
        for pilot in case.pilots:
            pilot.failures += _broken_map_checks(case, pilot)
    except DAMAGE:
        case.holdings.damage.append("the map or a run's identities.json is not as twinrig writes it; make it again")


def _changes_from_definition(attempt: Attempt) -> Iterator[str]:
    assert attempt.record
    if "definition" not in attempt.record.plan:
        yield "an earlier release recorded it, which did not note whether the test was overridden"
    elif not attempt.definition:
        yield "it is a replay, or an episode of a study, and no run of a scenario file"
    elif overrides := attempt.definition["overrides"]:
        yield f"it was overridden on the command line: {'; '.join(overrides)}"


def _machines(case: Case, mapped: Mapping[str, Any]) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """Yield each axis's settings in the map and in the runs that calibrated it, and where they are from."""
    yield from (("the map", axis, settings) for axis, settings in (mapped.get("axes") or {}).items())
    for axis in case.posteriors:
        for analysis in (*case.of_axis("posterior", axis), *case.of_axis("validation", axis)):
            for run in filter(analysis.has_read, case.holdings.attempts):
                if settings := (run.identities.get("axes") or {}).get(axis):
                    yield f"the data of {analysis.path}", axis, settings


def _changes_from_machines(attempt: Attempt, machines: list[tuple[str, str, Mapping[str, Any]]]) -> Iterator[str]:
    reported = set()
    for origin, axis, theirs in machines:
        ours = (attempt.identities.get("axes") or {}).get(axis)
        if not ours or axis in reported or _SIMULATED_DRIVER in (ours["driver"], theirs["driver"]):
            continue
        keys = (
            ["driver"] if ours["driver"] != theirs["driver"] else [k for k in ours if ours[k] != theirs.get(k, ours[k])]
        )
        if keys:
            reported.add(axis)
            yield f"its rig gives {axis} another {' and '.join(keys)} than in {origin}"


def _changes_from_world(attempt: Attempt, mapped: Mapping[str, Any]) -> Iterator[str]:
    ours, theirs = attempt.identities.get("world_hash"), mapped.get("world_hash")
    if ours and theirs and ours != theirs:
        yield f"its world's code ({short(ours)}) is not the code that was mapped ({short(theirs)})"


def map_invariants(case: Case) -> list[dict[str, Any]]:
    """Return the newest map's checks that must hold at all times, and so apply to any run of the policy."""
    planned = (case.of_kind("map")[-1].content.get("check_definitions") or ()) if case.of_kind("map") else ()
    return [check for check in planned if check["kind"] in ("always", "never") and not check["between_s"]]


def _broken_map_checks(case: Case, pilot: Attempt) -> Iterator[str]:
    """Judge the pilot by the map's checks too, since its own file may have loosened them."""
    already_broken = {check["name"] for check in pilot.result["checks"] if check["broken"]}
    for check in (check for check in map_invariants(case) if check["name"] not in already_broken):
        with contextlib.suppress(Problem, *DAMAGE):  # a real machine may not record the signals of a simulated world
            if pilot.record and (judged := judge_check(pilot.record, check))["broken"]:
                by = show(abs(judged["margin"]), judged["unit"])
                yield f"it breaks the map's check {check['name']} ({check['expression']}) by {by}"


def version_of(attempt: Attempt) -> str | None:
    """Return the name of the scenario's version, which covers its text and the files that it names."""
    if not attempt.definition or attempt.definition["overrides"]:
        return None
    digest = digest_of([attempt.definition["sha256"], attempt.definition["files_sha256"]])
    return f"{attempt.result['scenario']}@{short(digest)}"


def answer_definitions(case: Case, answer: Answer) -> None:
    """Refuse two versions of one scenario, and name the runs that are not the test as it is defined."""
    for runs in _conflicts(case):
        versions = defaultdict(list)
        for run in runs:
            versions[version_of(run)].append(run)
        listed = "; ".join(
            f"{name} ({counted(len(own), 'run')}, last {own[-1].name})" for name, own in versions.items()
        )
        what = f"the scenario {runs[0].result['scenario']} was run in {len(versions)} versions: {listed}"
        advice = "Give each test its own name, or waive the `scenario` version that was replaced"
        answer.lack(f"{what}. {advice}", commands.show(runs[0].path), waivable=False)
    for attempt in (attempt for attempt in case.attempts if attempt.objections and attempt.verdict == Verdict.PASS):
        state = "counts only by its waiver" if attempt.is_waived else "passed, but does not count"
        answer.warn(f"{attempt.title} {state}: {'; '.join(attempt.objections)}")


def _conflicts(case: Case) -> Iterator[list[Attempt]]:
    # Each new map writes its candidates under the same names, and question 6 compares their runs with the newest.
    candidates = set()
    with contextlib.suppress(*DAMAGE):  # question 6 reports a damaged map
        candidates = {one["name"] for found in case.of_kind("map") for one in found.content["candidates"]}
    by_name = defaultdict(list)
    for run in case.attempts:
        is_current = version_of(run) and not run.is_replaced and run.verdict != Verdict.BLOCKED
        if is_current and run.result["scenario"] not in candidates:
            by_name[run.result["scenario"]].append(run)
    for runs in by_name.values():
        # A matrix or a test may choose other files, so these are compared only among runs with the same values.
        files = defaultdict(set)
        for run in runs:
            files[repr((run.definition["case"], run.definition["test_values"]))].add(run.definition["files_sha256"])
        if len({run.definition["sha256"] for run in runs}) > 1 or any(len(own) > 1 for own in files.values()):
            yield runs
