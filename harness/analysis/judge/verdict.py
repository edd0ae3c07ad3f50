"""The verdict of a run, from its folder alone."""

from collections.abc import Iterator, Mapping
from typing import Any

from twinrig.analysis.judge import authority, checks, effects, external, metrics, shadow
from twinrig.analysis.judge.measurements import take_measurement
from twinrig.analysis.summary import describe_expected, describe_limits, describe_value
from twinrig.analysis.validity.conditions import unmet_conditions
from twinrig.analysis.validity.faults import effect_of
from twinrig.config.units import show
from twinrig.record.reader import FORMAT, RunFolder
from twinrig.record.verdict import RULES_VERSION, Reason, Verdict
from twinrig.sdk.link import SOURCES
from twinrig.util.documents import plain
from twinrig.util.reason_codes import ReasonCode


def judge(record: RunFolder) -> dict[str, Any]:
    """The content of `run.json`."""
    plan, closing = record.plan, record.closing
    sources = dict.fromkeys([*plan["axes"], *["policy"] * plan.get("external", 0)], "simulated")
    sources |= {event["axis"]: event["source"] for event in record.events_of("identified")}
    tested = [source for name, source in sources.items() if name not in external.served_axes(record)]
    stops = closing.get("stops", {})
    events = checks.drive_events(record)
    injected = closing.get("faults", {})
    faults = [{**fault, "eligible": 0, "applied": 0, **injected.get(fault["name"], {})} for fault in plan["faults"]]
    result: dict[str, Any] = {
        "format": FORMAT,
        "rules_version": RULES_VERSION,
        **{key: plan[key] for key in ("scenario", "rig", "form", "seed", "started", "labels", "requirements")},
        **{key: plan[key] for key in ("case", "load", "definition") if plan.get(key)},
        "source": min(tested, key=SOURCES.index, default="simulated"),
        "sources": sources,
        "verdict": None,
        "reasons": [],
        "reason_codes": [],
        "notes": [],
        "path": str(record.path),
        "checks": [checks.judge_check(record, check) for check in plan["checks"]],
        "measurements": [take_measurement(record, planned) for planned in plan.get("measurements", [])],
        "waits": [{key: e[key] for key in ("condition", "time_s", "held")} for e in record.events_of("waited")],
        "expect": list(checks.judge_expectations(record, events)),
        "events": events,
        "actions": [
            {key: event[key] for key in ("name", "time_s", "worked", "output")} for event in record.events_of("action")
        ],
        "faults": [fault | {"effect": effect_of(record, fault, events)} for fault in faults],
        "timing": metrics.timing(record),
        "links": closing.get("links", {}),
        "parameters": {event["axis"]: event["values"] for event in record.events_of("parameters")},
        "clamps": metrics.clamps(record),
        "residuals": metrics.residuals(record),
        "final": metrics.final_values(record),
        "stop": {"confirmed": _is_stop_confirmed(record), "axes": stops},
        "event_count": len(record.events),
    }
    for key, judge_part in (
        ("authority", authority.judge_authority),
        ("effects", effects.judge_effects),
        ("shadow", shadow.judge_shadow),
    ):
        if key in plan:
            result[key] = judge_part(record)
    if blocked := closing.get("blocked_frames"):
        result["blocked_frames"] = blocked
    if policy := metrics.hosted_policy(record):
        result["policy"] = policy
    if controls := record.events_of("control"):
        result["control"] = {key: value for key, value in controls[-1].items() if key != "kind"}
    verdict, reasons = _decide(record, result)
    result |= {
        "verdict": verdict.value,
        "reasons": [reason.message for reason in reasons],
        "reason_codes": [str(reason.code) for reason in reasons],
        "notes": list(_notes(record, result)),
    }
    return dict(plain(result))


def _decide(record: RunFolder, result: Mapping[str, Any]) -> tuple[Verdict, list[Reason]]:
    """Return the verdict and every reason, with those that decide it first."""
    failures = [Reason(Verdict.FAIL, code, message) for code, message in failures_of(record, result)]
    if cut_short := list(_cut_short(record, result["stop"]["axes"])):
        return max((reason.verdict for reason in cut_short), key=lambda one: one.exit_code), cut_short + failures
    unmet = sorted(unmet_conditions(record, result), key=lambda pair: not pair[0].hides_failure)
    gaps = [Reason(Verdict.INVALID, condition.code, message) for condition, message in unmet]
    if failures and not any(condition.hides_failure for condition, _ in unmet):
        return Verdict.FAIL, failures + gaps
    return Verdict.INVALID if gaps else Verdict.PASS, gaps + failures


def _is_stop_confirmed(record: RunFolder) -> bool:
    if "stops" not in record.closing:  # the tick was never started, or never heard from again
        return bool(record.closing) and not record.events_of("launched")
    return all(stop["confirmed"] for stop in record.closing["stops"].values())


def _cut_short(record: RunFolder, stops: Mapping[str, Any]) -> Iterator[Reason]:
    aborts = sorted(record.events_of("aborted"), key=lambda event: not event.get("first"))
    for event in [event for event in aborts if not event.get("unless_explained")] or aborts:
        yield Reason(Verdict.ABORTED, event["code"], event["reason"])
    if not record.closing:
        message = "the run was never closed: it is still going, or its processes died, or its folder is cut off"
        yield Reason(Verdict.ABORTED, ReasonCode.RECORD_DAMAGED, message)
    elif not record.is_whole:
        message = "the run folder is cut off: it holds less than was written to it"
        yield Reason(Verdict.ABORTED, ReasonCode.RECORD_DAMAGED, message)
    for axis, stop in stops.items():
        if not stop["confirmed"]:
            message = f"STOP NOT CONFIRMED, {axis} may be running: {stop['found']}"
            yield Reason(Verdict.ABORTED, ReasonCode.STOP_NOT_CONFIRMED, message)
    for event in record.events_of("blocked"):
        yield Reason(Verdict.BLOCKED, event["code"], event["reason"])


def failures_of(record: RunFolder, result: Mapping[str, Any]) -> Iterator[tuple[ReasonCode, str]]:
    """Yield what the run showed to be wrong with the device or the policy, whatever its verdict."""
    for check in (check for check in result["checks"] if check["broken"]):
        extreme = "at its closest" if check["kind"] in ("eventually", "whenever") else "at worst"
        message = (
            f"the check {check['name']} broke at {show(check['first_broken_at_s'], 's')}, "
            f"by {show(abs(check['margin']), check['unit'])} {extreme} ({show(check['worst_at_s'], 's')}); "
            f"faults active: {', '.join(check['active_faults']) or 'none'}"
        )
        yield ReasonCode.CHECK_FAILED, message
    for taken in (taken for taken in result["measurements"] if taken["broken"]):
        message = f"the measurement {taken['name']} is {describe_value(taken)}, and must be {describe_limits(taken)}"
        yield ReasonCode.MEASUREMENT_FAILED, message
    for wait in (wait for wait in result["waits"] if not wait["held"]):
        yield ReasonCode.WAIT_TIMED_OUT, f"the wait for `{wait['condition']}` ran out at {show(wait['time_s'], 's')}"
    for expected in result["expect"] if record.ran_to_its_end else ():
        if not expected["passed"]:
            wanted = f", and was due by {show(expected['by_s'], 's')}" if expected["by_s"] else ""
            yield ReasonCode.EXPECTED_EVENT_MISSING, f"the expected {describe_expected(expected)}{wanted}"
    for message in effects.broken(record, result["effects"]) if "effects" in result else ():
        yield ReasonCode.EFFECT_NOT_CONFIRMED, message
    for message in authority.broken(record, result["authority"]) if "authority" in result else ():
        yield ReasonCode.AUTHORITY_VIOLATED, message
    for event in record.events_of("assertion"):
        yield ReasonCode.TEST_FAILED, f"{event['test']}: {event['message']}"


def _notes(record: RunFolder, result: Mapping[str, Any]) -> Iterator[str]:
    """Yield facts about how the test was run. Anything that means that it did not happen is a reason instead."""
    plan = record.plan
    for name, axis in plan["axes"].items():
        if axis["watchdog_waiver"] and axis["mode"]:
            yield f"the watchdog of {name} was NOT proved. The rig waives that: {axis['watchdog_waiver']}"
    for axis, clamp in result["clamps"].items():
        yield (
            f"the rig's limits or the protocol's range clamped the command of {axis} in {clamp['ticks']} ticks, "
            f"from {show(clamp['first_at_s'], 's')}"
        )
    for name, link in result["links"].items():
        if troubles := [
            f"{link[key]} {key.replace('_', ' ')}" for key in ("garbled", "unsent", "error_frames") if link[key]
        ]:
            yield f"the link {name} had trouble: {', '.join(troubles)}"
    if idle := [fault["name"] for fault in result.get("control", {}).get("faults", []) if not fault["changed"]]:
        yield f"these faults changed nothing in the negative control: {', '.join(idle)}"
    if plan["axes"] and record.closing and not record.events_of("identified"):
        yield "no device was identified, so the source is the weakest there is"
    definition = plan.get("definition") or {}
    if definition.get("test_values"):
        yield f"the test set {'; '.join(definition['test_values'])}"
    if definition.get("overrides"):
        yield f"overridden for this run, so the gate counts it only with a waiver: {'; '.join(definition['overrides'])}"
    elif plan.get("rig_overrides") and not definition:
        yield f"the rig was changed for this run: {'; '.join(plan['rig_overrides'])}"
    for event in record.events_of("opened_files") if "authority" not in plan else ():
        yield (
            f"the fingerprint of the {event['component']} includes {', '.join(event['files'])}, which it read once it "
            "had started. List that under its `files:`, so that maps and manifests get the same fingerprint"
        )
    if shortfall := metrics.torque_shortfall(record):
        needed, available = (show(torque_nm, "N*m") for torque_nm in shortfall)
        yield f"the world needed up to {needed}, and the drive has only {available}"
    for event in result["events"]:
        if event["event"] == "reboot" and not plan["axes"][event["axis"]]["announces_reboot"]:
            yield f"the reboot of {event['axis']} is inferred: its drive announces none, but came back with no error"
    yield from external.notes(record, result)
    yield from authority.notes(record, result["authority"]) if "authority" in result else ()
    yield from (event["text"] for event in record.events_of("note"))
