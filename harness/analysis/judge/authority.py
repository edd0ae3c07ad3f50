"""What the authority kernel did in a run, and what that means for the verdict."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from twinrig.config.units import show
from twinrig.loop.axis import SETPOINT
from twinrig.record.reader import RunFolder
from twinrig.schema.authority import EVENTS, REASONS, InControl, Level

Result = Mapping[str, Any]
_IDENTITY = ("manifest_sha256", "asset_id", "policy_version", "policy_fingerprint", "stage", "grant", "context")


def judge_authority(record: RunFolder) -> dict[str, Any]:
    planned, signals = record.plan["authority"], record.running
    greatest = {
        key: float(np.nanmax(signals[name])) if name in signals and np.isfinite(signals[name]).any() else None
        for key, name in (("speed_mps", "authority.speed"), ("payload_kg", "authority.context.payload"))
    }
    return {key: planned[key] for key in _IDENTITY} | {
        "date": next((event["date"] for event in record.events_of("authorised")), None),
        "granted_share": float(signals["authority.granted"].mean()) if signals.rows else 0.0,
        "refusals": sorted(_refusals(record), key=lambda refusal: refusal["from_s"]),
        "withdrawals": list(_withdrawals(record)),
        "earlier_withdrawals": next((event["withdrawals"] for event in record.events_of("standing")[::-1]), []),
        "greatest": greatest,
    }


def findings_in(record: RunFolder, row: int) -> dict[str, Any]:
    """The kernel's inputs and findings in one tick."""
    planned, values = record.plan["authority"], record.running.row(row)

    def commands(kind: str) -> dict[str, float]:
        names = {f"{axis}.{field}": f"{axis}.{kind}.{field}" for axis in planned["axes"] for field in SETPOINT}
        return {name: values[signal] for name, signal in names.items() if signal in values}

    return {
        "granted": bool(values["authority.granted"]),
        "refused": [name for name, bit in REASONS.items() if int(values["authority.refused"]) & bit],
        "level": Level(int(values["authority.level"])).name.lower(),
        "in_control": InControl(int(values["authority.in_control"])).name.lower(),
        "speed_mps": values["authority.speed"],
        "context": {key: values[f"authority.context.{key}"] for key in planned["context"]},
        "proposed": commands("proposed"),
        "command": commands("command"),
    }


def _refusals(record: RunFolder) -> Iterator[dict[str, Any]]:
    """From the first to the last tick of each stretch."""
    times, refused = record.running["time"], record.running["authority.refused"].astype(np.int64)
    for reason, bit in REASONS.items():
        edges = np.flatnonzero(np.diff((refused & bit) != 0, prepend=False, append=False))
        for first, after in edges.reshape(-1, 2):
            yield {"reason": reason, "from_s": float(times[first]), "to_s": float(times[after - 1])}


def _withdrawals(record: RunFolder) -> Iterator[dict[str, Any]]:
    handled = {event["event"]: event for event in record.events_of("withdrawal")}
    for event, level in record.plan["authority"]["levels"].items():
        rows, noted = np.flatnonzero(record.running[f"authority.events.{event}"]), handled.get(event, {})
        if len(rows) or noted:
            time_s = record.running.row(rows[0])["time"] if len(rows) else noted["time_s"]
            yield {"event": event, "time_s": time_s, "level": level, "alerted": noted.get("alerted", False)}


def _unexpected(record: RunFolder, found: Result) -> dict[str, Result]:
    """The first refusal for each reason. One that a withdrawal in this run explains is reported as that."""
    excused = {"recovering", *record.plan["authority"]["expect"]}
    if any(withdrawal["level"] == "withdrawn" for withdrawal in found["withdrawals"]):
        excused.add("withdrawn")
    return {refusal["reason"]: refusal for refusal in found["refusals"][::-1] if refusal["reason"] not in excused}


def undelivered(record: RunFolder, found: Result) -> Iterator[str]:
    if (unexpected := _unexpected(record, found)) and not found["granted_share"]:
        yield f"the policy never had authority, so it was not tested. Refused for: {', '.join(sorted(unexpected))}"


def broken(record: RunFolder, found: Result) -> Iterator[str]:
    expected = record.plan["authority"]["expect"]
    for reason, refusal in reversed(_unexpected(record, found).items()) if found["granted_share"] else ():
        yield f"the kernel refused the policy at {show(refusal['from_s'], 's')}, for: {reason}"
    for withdrawal in found["withdrawals"]:
        if withdrawal["event"] not in expected:
            yield f"authority was {describe_withdrawal(withdrawal)}"
    came = {refusal["reason"] for refusal in found["refusals"]} | {taken["event"] for taken in found["withdrawals"]}
    for name in expected if record.ran_to_its_end else ():
        if name not in came:
            yield f"the expected {'withdrawal' if name in EVENTS else 'refusal'} for {name} never came"


def describe_withdrawal(withdrawal: Result) -> str:
    return f"{withdrawal['level']} at {show(withdrawal['time_s'] or 0.0, 's')}, for: {withdrawal['event']}"


def notes(record: RunFolder, found: Result) -> Iterator[str]:
    if declared := [key for key, given in found["context"].items() if not given["measured"]]:
        yield f"the kernel took these from the scenario, unmeasured: {', '.join(declared)}"
    if any(event["pretended"] for event in record.events_of("authorised")):
        yield f"hours and expiry were judged as of the scenario's date, {found['date']}"
    for earlier in found["earlier_withdrawals"]:
        cause = f"by {earlier['by']}: {earlier.get('reason')}" if earlier.get("by") else f"for: {earlier.get('event')}"
        yield f"authority was {earlier.get('level')} on {earlier['time']}, {cause}"
    if not all(withdrawal["alerted"] for withdrawal in found["withdrawals"]):
        yield "NOBODY WAS ALERTED of the withdrawal: the rig's action `alert` is missing, or did not work"
    if found["withdrawals"] or found["earlier_withdrawals"]:
        asset = shlex.quote(found["asset_id"])
        yield f"that holds for later runs, until `twinrig authority restore {asset} --by WHO --reason WHY`"
