"""The explanation of an action from the ledger alone: why it was allowed, and what its outcome was.

An explanation has ten sections, from the intent to the recovery. Its JSON calls them `objects`.
"""

from collections.abc import Sequence
from typing import TypedDict

from twinrig.ledger.store import Body, Entry, Ledger
from twinrig.ledger.summary import in_words, label_field, printable
from twinrig.util.errors import FileError

_MAX_LISTED = 8  # actions in an error message
_DEVICE_KEYS = ("model", "serial_number", "firmware", "source")
_WORLD_STATE_KEYS = {"speed": "speed_mps", "payload": "payload_kg", "zone": "in_a_granted_zone"}
_CONTROLLERS = {"policy": "The policy", "fallback": "The fallback policy", "stop": "The stop command"}


class Explanation(TypedDict):
    action: str
    source: str | None
    outcome: str | None
    why: str
    objects: dict[str, Body]
    missing: list[str]  # the sections for which the ledger has no data
    entries: list[int]  # the numbers of the entries that were used


def actions(ledger: Ledger, run: str | None = None) -> list[str]:
    """List the actions as RUN/ID, where RUN is the name of a run folder."""
    subjects = dict.fromkeys(entry.subject for entry in ledger.entries("action"))
    return [subject for subject in subjects if run in (None, subject.partition("/")[0])]


def explain_action(ledger: Ledger, action: str) -> Explanation:
    """Explain the action that RUN/ID, or the end of it, identifies. Raises FileError unless exactly one matches."""
    action_entries = ledger.entries(subject=action) if "/" in action else []
    action_entries = action_entries or ledger.entries(subject=_find_action(ledger, action))
    subject = action_entries[0].subject
    run_entries = ledger.entries(subject=subject.partition("/")[0])
    start, grant, result = (_last_body(run_entries, kind) for kind in ("start", "grant", "run"))
    proposal, authorisation, attempt, readback, outcome = (
        _last_body(action_entries, kind) for kind in ("proposal", "authorisation", "action", "readback", "outcome")
    )
    decision = authorisation.get("allowed") or {}
    faults = [fault["name"] for fault in result.get("faults", ()) if fault.get("applied")]
    devices = {axis: _filled(device, *_DEVICE_KEYS) for axis, device in result.get("devices", {}).items()}
    unmeasured = [key for key, source in grant.get("context", {}).items() if not source["measured"]]
    follow_ups = _follow_ups(ledger, subject, grant.get("asset_id"))
    sections = {
        "intent": _filled(start, "intended_use", "scenario", "requirements"),
        "identity": _filled(grant, "asset_id", "policy_version")
        | _filled(start | {"devices": devices}, "policy_fingerprint", "rig", "devices"),
        "world state": {_WORLD_STATE_KEYS.get(key, key): value for key, value in decision.get("context", {}).items()},
        "context": _filled(grant, "stage", "date")
        | _filled(start | {"faults_in_the_run": faults}, "form", "seed", "labels", "faults_in_the_run")
        | _filled({"unmeasured": unmeasured}, "unmeasured"),
        "reasoning": _filled(proposal, "proposed"),
        "authority": _authority_section(grant, decision),
        "action": _filled(attempt, "name", "attempt", "time_s", "idempotent", "command"),
        "evidence": _filled(readback, "postcondition", "sensor", "deadline_s", "readback"),
        "outcome": _filled(outcome, "outcome", "outcome_at_s", "cut_short"),
        "release or recovery": _recovery_section(result, follow_ups),
    }
    return {
        "action": subject,
        "source": attempt.get("source"),
        "outcome": outcome.get("outcome"),
        "why": _describe_decision(attempt, grant, decision),
        "objects": sections,
        "missing": [name for name, fields in sections.items() if not fields],
        "entries": sorted(entry.number for entry in (*run_entries, *action_entries, *follow_ups)),
    }


def describe_explanation(explanation: Explanation, damage: Sequence[str]) -> str:
    lines = [f"{explanation['action']}: {explanation['outcome']} ({explanation['source']})", explanation["why"]]
    lines += [f"  THE LEDGER IS DAMAGED: {text}" for text in damage]
    for number, (name, fields) in enumerate(explanation["objects"].items(), 1):
        texts = [": ".join(label_field(key, value)) for key, value in fields.items()] or ["NOT RECORDED"]
        lines += [f"{'' if row else f'{number:3} {name}':25}{text}" for row, text in enumerate(texts)]
    lines.append(f"Ledger entries used: {in_words(explanation['entries'])}")
    return "\n".join(map(printable, lines))


def _describe_decision(attempt: Body, grant: Body, decision: Body) -> str:
    if not decision:
        return "The action was not authorised, because the run was not under authority."
    if decision["granted"]:
        text = f"In that tick, the authority monitor found the policy within its grant for {grant.get('asset_id')}."
    else:
        controller = _CONTROLLERS.get(decision["in_control"], decision["in_control"])
        text = f"In that tick, the authority monitor REFUSED the policy (reason: {in_words(decision['refused'])})."
        text += f" {controller} was in control."
    is_retry = attempt.get("attempt", 1) > 1 and attempt.get("idempotent")
    return text + (" This attempt is a retry, which is allowed because the action is idempotent." if is_retry else "")


def _authority_section(grant: Body, decision: Body) -> Body:
    if not decision or not grant:
        return {}
    limits = grant.get("grant", {})
    fields = _filled(decision, "granted", "refused", "level", "in_control")
    return fields | _filled(grant, "manifest_sha256") | _filled(limits, *limits)


def _follow_ups(ledger: Ledger, subject: str, asset: str | None) -> list[Entry]:
    """Return the outcomes of the action's later attempts, its run's withdrawals, and the restoration after those."""
    run, action = subject.partition("/")[0], subject.rpartition(".")[0]
    attempts = [entry for entry in ledger.entries("outcome") if entry.subject.rpartition(".")[0] == action]
    own_number = max((entry.number for entry in attempts if entry.subject == subject), default=0)
    asset_entries = ledger.entries(subject=asset) if asset else []
    withdrawals = [entry for entry in asset_entries if entry.kind == "withdrawal" and entry.body.get("run") == run]
    restorations = [
        entry
        for entry in asset_entries
        if withdrawals and entry.kind == "restoration" and entry.number > withdrawals[-1].number
    ]
    return [*(entry for entry in attempts if entry.number > own_number), *withdrawals, *restorations[:1]]


def _recovery_section(result: Body, follow_ups: Sequence[Entry]) -> Body:
    fields: Body = {}
    for entry in follow_ups:
        if entry.kind == "outcome":
            fields[f"attempt_{entry.body['attempt']}"] = _filled(entry.body, "time_s", "outcome")
        else:
            details = _filled(entry.body, "event", "level", "time_s", "by", "reason")
            fields[f"{entry.kind}_in_entry_{entry.number}"] = details
    if follow_ups and follow_ups[-1].kind == "withdrawal":
        fields["restored"] = False
    if result:
        fields["verdict_of_the_run"] = result.get("verdict")
        fields["stop_confirmed"] = result.get("stop", {}).get("confirmed")
    return fields


def _find_action(ledger: Ledger, action: str) -> str:
    known = actions(ledger)
    matches = [subject for subject in known if subject.endswith(action if "/" in action else f"/{action}")]
    if len(matches) == 1:
        return matches[0]
    problem = f"{len(matches)} actions end in {action}" if matches else f"has no action {action}"
    newest = [printable(subject) for subject in (matches or known)[-_MAX_LISTED:]]
    advice = "`twinrig explain` lists them all. The newest are:" if newest else "Only runs with `effects` have actions."
    raise FileError("\n  ".join([f"{ledger.path}: {problem}. {advice}", *newest]))


def _last_body(entries: Sequence[Entry], kind: str) -> Body:
    return next((entry.body for entry in reversed(entries) if entry.kind == kind), {})


def _filled(body: Body, *keys: str) -> Body:
    """Return those of the keys that have a value that is not empty."""
    return {key: body[key] for key in keys if body.get(key) not in (None, "", [], {})}
