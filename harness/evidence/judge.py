"""The verdict of a run, from its folder alone."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from twinrig.evidence import authority, checks, coverage, effects, measures, roles, shadow
from twinrig.evidence.measurements import take_measurement
from twinrig.evidence.record import FORMAT, Record
from twinrig.evidence.summary import describe_expected, describe_limits, describe_value
from twinrig.evidence.values import is_vacuous
from twinrig.evidence.verdict import Verdict
from twinrig.files.expressions import parse_condition
from twinrig.files.link import SOURCES
from twinrig.files.stored import plain
from twinrig.files.units import show

Reason = tuple[Verdict, str]
_TIMING = "timing: "


def judge(record: Record) -> dict[str, Any]:
    """The content of `run.json`."""
    plan, closing = record.plan, record.closing
    sources = dict.fromkeys([*plan["axes"], *["policy"] * plan.get("external", 0)], "simulated")
    sources |= {event["axis"]: event["source"] for event in record.events_of("identified")}
    tested = [source for name, source in sources.items() if name not in roles.served_axes(record)]
    stops = closing.get("stops", {})
    events = checks.drive_events(record)
    result: dict[str, Any] = {
        "format": FORMAT,
        **{key: plan[key] for key in ("scenario", "rig", "form", "seed", "started", "labels", "requirements")},
        **{key: plan[key] for key in ("case", "load") if plan.get(key)},
        "source": min(tested, key=SOURCES.index, default="simulated"),
        "sources": sources,
        "verdict": None,
        "reasons": [],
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
        "faults": [
            {**f, "eligible": 0, "applied": 0, **closing.get("faults", {}).get(f["name"], {})} for f in plan["faults"]
        ],
        "timing": measures.timing(record),
        "links": closing.get("links", {}),
        "parameters": {event["axis"]: event["values"] for event in record.events_of("parameters")},
        "clamps": measures.clamps(record),
        "residuals": measures.residuals(record),
        "final": measures.final_values(record),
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
    if policy := measures.hosted_policy(record):
        result["policy"] = policy
    if controls := record.events_of("control"):
        result["control"] = {key: value for key, value in controls[-1].items() if key != "kind"}
    reasons = list(_cut_short(record, stops))
    if not reasons:
        reasons += [(Verdict.INVALID, text) for text in _undelivered(record, result)]
    reasons += [(Verdict.FAIL, text) for text in _broken(record, result)]
    verdict = max((verdict for verdict, _ in reasons), key=lambda verdict: verdict.exit_code, default=Verdict.PASS)
    result |= {
        "verdict": verdict.value,
        "reasons": [text for _, text in reasons],
        "notes": list(_notes(record, result)),
    }
    return dict(plain(result))


def broke_its_timing(result: Mapping[str, Any]) -> bool:
    """Whether the run is invalid because too many ticks were missed, or one was too late."""
    return result["verdict"] == Verdict.INVALID and any(reason.startswith(_TIMING) for reason in result["reasons"])


def _is_stop_confirmed(record: Record) -> bool:
    if "stops" not in record.closing:  # the tick was never started, or never heard from again
        return bool(record.closing) and not record.events_of("launched")
    return all(stop["confirmed"] for stop in record.closing["stops"].values())


def _cut_short(record: Record, stops: Mapping[str, Any]) -> Iterator[Reason]:
    aborts = sorted(record.events_of("aborted"), key=lambda event: not event.get("first"))
    for event in [event for event in aborts if not event.get("unless_explained")] or aborts:
        yield Verdict.ABORTED, event["reason"]
    if not record.closing:
        yield (
            Verdict.ABORTED,
            "the run was never closed: it is still going, or its processes died, or its folder is cut off",
        )
    elif not record.is_whole:
        yield Verdict.ABORTED, "the run folder is cut off: it holds less than was written to it"
    for axis, stop in stops.items():
        if not stop["confirmed"]:
            yield Verdict.ABORTED, f"STOP NOT CONFIRMED, {axis} may be running: {stop['found']}"
    for event in record.events_of("blocked"):
        yield Verdict.BLOCKED, event["reason"]


def _undelivered(record: Record, result: Mapping[str, Any]) -> Iterator[str]:
    budget, timing, lost = record.plan["timing"], result["timing"], record.closing.get("lost", {})
    if not record.ran_to_its_end:
        yield "the record ends before the run did"
    if any(lost.values()):
        yield (
            f"{lost['rows']} rows and {lost['frames']} frames were lost, "
            "because the supervisor did not collect them in time"
        )
    missed = timing["missed"] + timing["emulator_missed"]
    if missed > budget["max_missed"] * timing["ticks"]:
        by_emulator = f" ({timing['emulator_missed']} by the emulator)" if timing["emulator_missed"] else ""
        yield (
            f"{_TIMING}{missed} of {timing['ticks']} ticks were missed{by_emulator}, "
            f"and the rig allows {100 * budget['max_missed']:g} %"
        )
    if timing["longest_gap_s"] > budget["max_gap"]:
        yield (
            f"{_TIMING}a tick was {show(1e3 * timing['longest_gap_s'], 'ms')} late, "
            f"and the rig allows {show(1e3 * budget['max_gap'], 'ms')}"
        )
    for name, link in result["links"].items():
        if link["unsent"] > budget["max_missed"] * (link["sent"] + link["unsent"]):
            yield f"{name}: {link['unsent']} frames were not sent, because its transmit queue was full"
    yield from _undelivered_faults(record, result)
    yield from (words for share, words in coverage.cut_windows(record) if share < coverage.LEAST_SHARE)
    yield from (event["reason"] for event in record.events_of("undelivered"))
    yield from authority.undelivered(record, result["authority"]) if "authority" in result else ()
    yield from effects.undelivered(record, result["effects"]) if "effects" in result else ()
    yield from roles.undelivered(record)
    if "shadow.answers" in record.running and not record.running.last().get("shadow.answers"):
        yield "the candidate in shadow never answered"
    if result.get("policy", {}).get("rate_hz") == 0:
        yield "the policy never answered"
    done = {event.get("number") for event in record.events_of("action") if event["worked"]}
    for number, action in enumerate(record.plan["actions"]):
        if number not in done:
            yield f"the action {action['do']} at {show(action['at_s'], 's')} was not done before the run ended"
    for check in result["checks"]:
        if "missing" in check:
            yield f"the check {check['name']} could not be judged: {check['missing']}"
    for measurement in result["measurements"]:
        if "missing" in measurement:
            yield f"the measurement {measurement['name']} could not be taken: {measurement['missing']}"
    judged = result["checks"] + [taken for taken in result["measurements"] if "min" in taken or "max" in taken]
    waited = record.events_of("waited")
    waits = (parse_condition(wait["condition"], record.running.units) for wait in waited if "frame" not in wait)
    judged += [{"vacuous": is_vacuous(record, condition)} for condition in waits] + [w for w in waited if "frame" in w]
    expects = result["expect"] or result.get("effects") or record.plan.get("authority", {}).get("expect")
    if not expects and all(check.get("vacuous") for check in judged):
        yield "every check compares the twin with itself" if judged else "the scenario has no checks"


def _undelivered_faults(record: Record, result: Mapping[str, Any]) -> Iterator[str]:
    """Once a drive has tripped as the test meant it to, and a check has broken, later faults owe nothing."""
    has_failed = (
        any(check["broken"] for check in result["checks"] + result["measurements"])
        or not all(expected["passed"] for expected in result["expect"])
        or not all(wait["held"] for wait in result["waits"])
    )
    excused_from_s = result["events"][0]["time_s"] if result["events"] and has_failed else np.inf
    for fault in result["faults"]:
        active = np.flatnonzero(record.running[f"fault.{fault['name']}.active"])
        if len(active) and record.running.row(active[-1])["time"] >= excused_from_s:
            continue
        dose = fault.get("dose")
        if not fault["applied"]:
            why = f"it acted on none of {fault['eligible']} chances" if len(active) else "its window never opened"
            yield f"the fault {fault['name']} never applied: {why}"
        elif dose and abs(dose["delivered"] - dose["asked"]) > dose["tolerance"] + 1e-9:
            delivered, asked = (show(dose[key], dose["unit"]) for key in ("delivered", "asked"))
            yield f"the fault {fault['name']} fell far from its dose: {delivered}, where {asked} was asked"


def _broken(record: Record, result: Mapping[str, Any]) -> Iterator[str]:
    for check in result["checks"]:
        if check["broken"]:
            extreme = "at its closest" if check["kind"] in ("eventually", "whenever") else "at worst"
            yield (
                f"the check {check['name']} broke at {show(check['first_broken_at_s'], 's')}, "
                f"by {show(abs(check['margin']), check['unit'])} {extreme} ({show(check['worst_at_s'], 's')}); "
                f"faults active: {', '.join(check['active_faults']) or 'none'}"
            )
    for taken in result["measurements"]:
        if taken["broken"]:
            yield f"the measurement {taken['name']} is {describe_value(taken)}, and must be {describe_limits(taken)}"
    for wait in result["waits"]:
        if not wait["held"]:
            yield f"the wait for `{wait['condition']}` ran out at {show(wait['time_s'], 's')}"
    for expected in result["expect"] if record.ran_to_its_end else ():
        if not expected["passed"]:
            wanted = f", and was due by {show(expected['by_s'], 's')}" if expected["by_s"] else ""
            yield f"the expected {describe_expected(expected)}{wanted}"
    yield from effects.broken(record, result["effects"]) if "effects" in result else ()
    yield from authority.broken(record, result["authority"]) if "authority" in result else ()
    for event in record.events_of("assertion"):
        yield f"{event['test']}: {event['message']}"


def _notes(record: Record, result: Mapping[str, Any]) -> Iterator[str]:
    for name, axis in record.plan["axes"].items():
        if axis["watchdog_waiver"] and axis["mode"]:
            yield f"the watchdog of {name} was NOT proved. The rig waives that: {axis['watchdog_waiver']}"
    for axis, clamp in result["clamps"].items():
        yield (
            f"the rig's limits clamped the command of {axis} in {clamp['ticks']} ticks, "
            f"from {show(clamp['first_at_s'], 's')}"
        )
    for fault in result["faults"]:
        if fault["applied"] and fault.get("bound_s") == 0:
            yield f"the fault {fault['name']} set a limit that was never reached"
    for name, link in result["links"].items():
        if troubles := [
            f"{link[key]} {key.replace('_', ' ')}" for key in ("garbled", "unsent", "error_frames") if link[key]
        ]:
            yield f"the link {name} had trouble: {', '.join(troubles)}"
    if idle := [fault["name"] for fault in result.get("control", {}).get("faults", []) if not fault["changed"]]:
        yield f"these faults changed nothing in the negative control: {', '.join(idle)}"
    yield from _caveats(record, result)
    yield from roles.notes(record, result)
    yield from authority.notes(record, result["authority"]) if "authority" in result else ()
    yield from (event["text"] for event in record.events_of("note"))


def _caveats(record: Record, result: Mapping[str, Any]) -> Iterator[str]:
    plan = record.plan
    if plan["axes"] and record.closing and not record.events_of("identified"):
        yield "no device was identified, so the source is the weakest there is"
    for name in plan.get("unheeded_faults", ()):
        yield f"the fault {name} spoils only what the policy does not read, so it cannot have changed anything"
    if plan.get("rig_overrides"):
        yield f"the rig was changed for this run: {'; '.join(plan['rig_overrides'])}"
    yield from (words for share, words in coverage.cut_windows(record) if share >= coverage.LEAST_SHARE)
    limits = [axis["torque_limit"] for axis in plan["axes"].values() if axis["mode"] and "torque_limit" in axis]
    if limits and "world.needed_torque" in record.running:
        needed = float(np.abs(record.running["world.needed_torque"]).max(initial=0.0))
        if needed > min(limits):
            yield f"the world needed up to {show(needed, 'N*m')}, and the drive has only {show(min(limits), 'N*m')}"
    if record.ran_to_its_end and result["final"].get("world.done") == 0:
        yield "the time was up before the world was done"
    for event in result["events"]:
        if event["event"] == "reboot" and not plan["axes"][event["axis"]]["announces_reboot"]:
            yield f"the reboot of {event['axis']} is inferred: its drive announces none, but came back with no error"
