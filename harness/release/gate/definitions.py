"""Whether each run is the test that it is named after, on the machine and in the world that were mapped."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from twinrig.analysis.judge.checks import judge_check
from twinrig.config.expressions import parse_condition
from twinrig.config.units import show
from twinrig.loop.axis import LIMIT_ROUNDING
from twinrig.record.events import FinishedEarly
from twinrig.record.plan import PlannedCheck
from twinrig.record.reader import RunFolder
from twinrig.record.result import CheckResult, EstimatedCheck
from twinrig.record.verdict import Verdict
from twinrig.release.gate import commands
from twinrig.release.gate.answer import CriterionResult, counted, short
from twinrig.release.gate.evidence_set import EvidenceSet
from twinrig.release.gate.run_evidence import DAMAGE, RunEvidence
from twinrig.util.errors import ConfigError

_Judge = Callable[[PlannedCheck], Iterable[CheckResult | EstimatedCheck]]
_LEAST_SHADOW_SHARE = 0.5  # of the mapped scenario's duration
_DRAWN_MARGIN_SHARE = 0.1
_NOT_READBACK = ("twin.", "ahead.", "command.", "sent.")
_DECIDED_ONCE = ("eventually", "finally")
_SIMULATED_DRIVER = "direct"  # stands for any drive, and so says nothing about the machine


def examine_runs(case: EvidenceSet) -> None:
    """Record on each run why it cannot count, and which of the map's checks it breaks."""
    recorded = [attempt for attempt in case.attempts if attempt.record]
    for attempt in recorded:
        attempt.objections = list(_changes_from_definition(attempt))
    mapped = case.of_kind("map")[-1].content if case.of_kind("map") else {}
    try:
        machines = list(_machines(case, mapped))
        for attempt in recorded:
            attempt.objections += [*_changes_from_machines(attempt, machines), *_changes_from_world(attempt, mapped)]
            attempt.objections += _world_without_readback(attempt) if mapped else ()
            is_of_the_map = attempt in case.pilots or "world_settings" in attempt.identities
            attempt.objections += _beyond_mapped_limits(attempt, mapped) if is_of_the_map else ()
        for attempt in (*case.shadows, *case.pilots):
            attempt.objections += _outside_envelope(attempt, mapped)
        for shadow in case.shadows:
            shadow.objections += _too_short(shadow, mapped)
        for pilot in case.pilots:
            pilot.failures += _broken_map_checks(case, pilot)
    except DAMAGE:
        case.inventory.damage.append("the map or a run's identities.json is not as twinrig writes it; make it again")


def _changes_from_definition(attempt: RunEvidence) -> Iterator[str]:
    assert attempt.record
    if "definition" not in attempt.record.plan.model_fields_set:
        yield "an earlier release recorded it, which did not note whether the test was overridden"
    elif not attempt.definition:
        yield "it is a replay, or an episode of a study, and no run of a scenario file"
    elif overrides := attempt.definition["overrides"]:
        yield f"it was overridden on the command line: {'; '.join(overrides)}"
    yield from _early_finish(attempt.record)


def _early_finish(record: RunFolder) -> Iterator[str]:
    """A check without a window is about the scenario's whole duration, so a test must not cut that short."""
    plan, ended_s = record.plan, record.running.last().get("time", 0.0)
    is_early = record.events_of(FinishedEarly) and ended_s < plan.duration_s - 2 * plan.period_s
    unbounded = [check.name for check in plan.checks if not check.between_s and check.kind not in _DECIDED_ONCE]
    if is_early and unbounded and not record.running.last().get("world.done"):
        yield (
            f"its test finished it at {show(ended_s, 's')} of {show(plan.duration_s, 's')}, and the check "
            f"{unbounded[0]} is about the whole duration. Wait for the run, or give the check a `between`"
        )


def _machines(case: EvidenceSet, mapped: Mapping[str, Any]) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """Yield each axis's settings in the map and in the runs that calibrated it, and where they are from."""
    yield from (("the map", axis, settings) for axis, settings in (mapped.get("axes") or {}).items())
    for axis in case.posteriors:
        for analysis in (*case.of_axis("posterior", axis), *case.of_axis("validation", axis)):
            for run in filter(analysis.has_read, case.inventory.attempts):
                if settings := (run.identities.get("axes") or {}).get(axis):
                    yield f"the data of {analysis.path}", axis, settings


def _changes_from_machines(attempt: RunEvidence, machines: list[tuple[str, str, Mapping[str, Any]]]) -> Iterator[str]:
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


def _changes_from_world(attempt: RunEvidence, mapped: Mapping[str, Any]) -> Iterator[str]:
    ours, theirs = attempt.identities.get("world_hash"), mapped.get("world_hash")
    if ours and theirs and ours != theirs:
        yield f"its world's code ({short(ours)}) is not the code that was mapped ({short(theirs)})"
    elif (own := attempt.identities.get("world_settings")) and (of_map := mapped.get("world_settings")):
        varied = mapped["envelope"]["variables"]
        changed = [
            key for key, value in own["values"].items() if key not in varied and value != of_map["values"].get(key)
        ]
        changed += [
            f"world.connect.{key}" for key, signal in own["connect"].items() if signal != of_map["connect"].get(key)
        ]
        if changed:
            yield f"it has another {' and '.join(changed)} than the map, whose envelope does not vary that"


def _signals_of_world(attempt: RunEvidence) -> dict[str, list[str]]:
    """For each axis that the policy commands, the signals of it that the world reads, without the axis's name."""
    read = (attempt.identities.get("world_settings") or {}).get("connect", {}).values()
    axes = attempt.identities.get("policy_axes", ()) if "world_settings" in attempt.identities else ()
    return {axis: [one.removeprefix(f"{axis}.") for one in read if one.startswith(f"{axis}.")] for axis in axes}


def _world_without_readback(attempt: RunEvidence) -> Iterator[str]:
    """Such a world moves as it should whatever the machine does, so its checks cannot fail for the machine's sake."""
    for axis, fields in _signals_of_world(attempt).items():
        if fields and all(field.startswith(_NOT_READBACK) for field in fields):
            yield f"its world is moved by {axis}.{fields[0]}, and by no readback of {axis}"


def _note_axes_outside_world(case: EvidenceSet, answer: CriterionResult) -> None:
    unread = {axis for pilot in case.pilots for axis, fields in _signals_of_world(pilot).items() if not fields}
    if unread:
        answer.warn(f"The world reads nothing of {', '.join(sorted(unread))}, so its checks do not cover that")


def _beyond_mapped_limits(attempt: RunEvidence, mapped: Mapping[str, Any]) -> Iterator[str]:
    """The map's rig clamped its policy there, so the map says nothing of a run that went further."""
    assert attempt.record
    signals = attempt.record.running
    for axis, limits in mapped.get("limits", {}).items():
        for field, limit in limits.items():
            name = f"{axis}.sent.{field}"
            most = np.nanmax(np.abs(signals[name]), initial=0.0) if name in signals else 0.0
            if most > LIMIT_ROUNDING * limit:
                unit = signals.units[name]
                yield f"it sent {axis} {show(most, unit)}, and the map was made under a limit of {show(limit, unit)}"


def _outside_envelope(attempt: RunEvidence, mapped: Mapping[str, Any]) -> Iterator[str]:
    values = (attempt.identities.get("world_settings") or {}).get("values", {})
    variables = mapped["envelope"]["variables"] if mapped else {}
    for key, variable in ((key, variable) for key, variable in variables.items() if key in values):
        # With no stated range, the draws' own ends are only close to those of the distribution.
        margin = _DRAWN_MARGIN_SHARE * (variable["high"] - variable["low"])
        drawn = (variable["low"] - margin, variable["high"] + margin)
        low, high = (own if end is None else end for end, own in zip(variable["range"], drawn, strict=True))
        if not low <= float(values[key]) <= high:
            value, ends = show(float(values[key]), variable["unit"]), f"{low:.4g} to {show(high, variable['unit'])}"
            yield f"its {key} is {value}, outside the mapped range of {ends}"


def _too_short(shadow: RunEvidence, mapped: Mapping[str, Any]) -> Iterator[str]:
    last, mapped_s = shadow.record.running.last() if shadow.record else {}, mapped.get("duration_s", 0.0)
    if (ended_s := last.get("time", 0.0)) < _LEAST_SHADOW_SHARE * mapped_s and not last.get("world.done"):
        yield f"it lasted {show(ended_s, 's')}, and the map's scenario lasts {show(mapped_s, 's')}"


def map_invariants(case: EvidenceSet) -> list[dict[str, Any]]:
    """Return the newest map's checks that must hold at all times, and so apply to any run of the policy."""
    planned = (case.of_kind("map")[-1].content.get("check_definitions") or ()) if case.of_kind("map") else ()
    return [check for check in planned if check["kind"] in ("always", "never") and not check["between_s"]]


def judge_by_map(case: EvidenceSet, attempt: RunEvidence, judge: _Judge) -> list[dict[str, Any]]:
    """Judge a run by the map's checks, since its own file may have loosened them. Return those that fail."""
    return [
        found.to_json()
        for check in map_invariants(case)
        if _can_judge(attempt, check)
        for found in judge(PlannedCheck.model_validate(check))
        if found.failed
    ]


def _can_judge(attempt: RunEvidence, check: Mapping[str, Any]) -> bool:
    """A real machine may not record the signals of a simulated world."""
    try:
        return bool(attempt.record and parse_condition(check["expression"], attempt.record.running.units))
    except ConfigError:
        return False


def _broken_map_checks(case: EvidenceSet, pilot: RunEvidence) -> Iterator[str]:
    already_broken = {check["name"] for check in pilot.result["checks"] if check["broken"]}
    for found in judge_by_map(case, pilot, lambda check: [judge_check(pilot.record, check)] if pilot.record else []):
        if found["name"] not in already_broken:
            by = show(abs(found["margin"]), found["unit"])
            yield f"it fails the map's check {found['name']} ({found['expression']}) by {by}"


def note_unjudged_map_checks(case: EvidenceSet, answer: CriterionResult) -> None:
    for attempt in (*case.shadows, *case.pilots):
        if names := [check["name"] for check in map_invariants(case) if not _can_judge(attempt, check)]:
            answer.warn(f"{attempt.title} does not record the signals of the map's check {', '.join(names)}")


def answer_definitions(case: EvidenceSet, answer: CriterionResult) -> None:
    """Refuse two versions of one scenario, and name the runs that are not the test as it is defined."""
    for runs in _conflicts(case):
        versions = defaultdict(list)
        for run in runs:
            versions[run.version].append(run)
        listed = "; ".join(
            f"{name} ({counted(len(own), 'run')}, last {own[-1].name})" for name, own in versions.items()
        )
        what = f"the scenario {runs[0].result['scenario']} was run in {len(versions)} versions: {listed}"
        advice = "Give each test its own name, or waive the `scenario` version that was replaced"
        answer.lack(f"{what}. {advice}", commands.show(runs[0].path), waivable=False)
    _lack_for_edited_policies(case, answer)
    _lack_for_changed_firmware(case, answer)
    _note_axes_outside_world(case, answer)
    _note_untested_rigs(case, answer)
    if clamped := [run for run in case.attempts if run.passed and _is_mostly_clamped(run)]:
        scenarios = ", ".join(dict.fromkeys(run.result["scenario"] for run in clamped))
        answer.warn(f"In {scenarios}, the rig's limits or the protocol clamped the command for most of the run")
    for attempt in (attempt for attempt in case.attempts if attempt.objections and attempt.verdict == Verdict.PASS):
        state = "counts only by its waiver" if attempt.is_waived else "passed, but does not count"
        answer.warn(f"{attempt.title} {state}: {'; '.join(attempt.objections)}")


def _lack_for_changed_firmware(case: EvidenceSet, answer: CriterionResult) -> None:
    """No firmware has passed all the tests if an axis of one rig had several."""
    versions: dict[tuple[str, str, str], dict[str, RunEvidence]] = defaultdict(dict)
    for run in (run for run in case.driven if run.passed and not run.is_waived):
        for axis, device in run.identities.get("devices", {}).items():
            if device.get("firmware"):
                versions[run.result["rig"], run.source, axis][str(device["firmware"])] = run
    for (rig, _, axis), runs in versions.items():
        if len(runs) > 1:
            listed = " and ".join(f"{version} ({run.name})" for version, run in runs.items())
            answer.lack(f"{axis} of the rig {rig} was tested with the firmware {listed}. Give each its own `build`")


def _note_untested_rigs(case: EvidenceSet, answer: CriterionResult) -> None:
    pairs = [((run.result["scenario"], run.result["rig"]), run) for run in case.attempts]
    tested = {pair for pair, run in pairs if run.verdict in (Verdict.PASS, Verdict.FAIL)}
    for scenario, rig in dict.fromkeys(pair for pair, _ in pairs if pair not in tested):
        if any(scenario == name for name, _ in tested):
            answer.warn(f"{scenario} was attempted on the rig {rig} too, and proved nothing there")


def _is_mostly_clamped(run: RunEvidence) -> bool:
    return any(2 * clamp["ticks"] > run.result["timing"]["ticks"] for clamp in run.result["clamps"].values())


def _lack_for_edited_policies(case: EvidenceSet, answer: CriterionResult) -> None:
    """A build has one version of each policy, even where different scenarios test it."""
    users: dict[tuple[str, str], dict[str, RunEvidence]] = defaultdict(dict)
    for run in (run for run in case.driven if run.passed and not run.is_waived and not case.keys.policy_fingerprint):
        files = list(run.identities.get("policy_files") or ())
        for file in files:
            users[files[0]["path"], file["path"]][file["sha256"]] = run
    for (main, path), by_digest in users.items():
        if len({run.result["scenario"] for run in by_digest.values()}) > 1:
            listed = " and ".join(f"{run.version} ({run.name})" for run in by_digest.values())
            what = f"the policy {main} was tested with different contents of {path}, in {listed}"
            advice = "Run all its tests again under a new `build`, or waive the `scenario` version that was replaced"
            answer.lack(f"{what}. {advice}", waivable=False)


def _conflicts(case: EvidenceSet) -> Iterator[list[RunEvidence]]:
    # Each new map writes its candidates under the same names, and question 6 compares their runs with the newest.
    candidates = set()
    with contextlib.suppress(*DAMAGE):  # question 6 reports a damaged map
        candidates = {one["name"] for found in case.of_kind("map") for one in found.content["candidates"]}
    by_name = defaultdict(list)
    for run in case.attempts:
        is_current = run.version and not run.is_replaced and run.verdict != Verdict.BLOCKED
        if is_current and run.result["scenario"] not in candidates:
            by_name[run.result["scenario"]].append(run)
    for runs in by_name.values():
        # A matrix or a test may choose other files, so these are compared only among runs with the same values.
        files = defaultdict(set)
        for run in runs:
            files[repr((run.definition["case"], run.definition["test_values"]))].add(run.definition["files_sha256"])
        if len({run.definition["sha256"] for run in runs}) > 1 or any(len(own) > 1 for own in files.values()):
            yield runs
