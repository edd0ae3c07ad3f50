"""Why an action was allowed, traced through ten objects, from the ledger alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from twinrig.ledger.store import Entry, Ledger
from twinrig.ledger.summary import in_words, printable
from twinrig.util.errors import FileError

_MOST_NAMED = 8
_DEVICE = ("model", "serial_number", "firmware", "source")
_CONTEXT = {"speed": "speed_mps", "payload": "payload_kg", "zone": "in_a_granted_zone"}
_Facts = dict[str, Any]


def actions(ledger: Ledger, run: str | None = None) -> list[str]:
    """Each as RUN/ID, where RUN is the name of a run's folder."""
    subjects = dict.fromkeys(entry.subject for entry in ledger.entries("action"))
    return [subject for subject in subjects if run in (None, subject.partition("/")[0])]


def explain_action(ledger: Ledger, action: str) -> dict[str, Any]:
    """`objects` has the ten, and `missing` names those of which the ledger says nothing. Raises FileError."""
    own = ledger.entries(subject=action) if "/" in action else []
    own = own or ledger.entries(subject=_find(ledger, action))
    subject = own[0].subject
    of_run = ledger.entries(subject=subject.partition("/")[0])
    start, grant, ending = (_last(of_run, kind) for kind in ("start", "grant", "run"))
    proposal, authorisation, done, readback, outcome = (
        _last(own, kind) for kind in ("proposal", "authorisation", "action", "readback", "outcome")
    )
    allowed = authorisation.get("allowed") or {}
    faults = [fault["name"] for fault in ending.get("faults", ()) if fault.get("applied")]
    devices = {axis: _known(found, *_DEVICE) for axis, found in ending.get("devices", {}).items()}
    aftermath = _aftermath(ledger, subject, grant.get("asset_id"))
    objects = {
        "intent": _known(start, "intended_use", "scenario", "requirements"),
        "identity": _known(grant, "asset_id", "policy_version")
        | _known(start | {"devices": devices}, "policy_fingerprint", "rig", "devices"),
        "world state": {_CONTEXT.get(key, key): value for key, value in allowed.get("context", {}).items()},
        "context": _known(grant, "stage", "date")
        | _known(start | {"faults_in_the_run": faults}, "form", "seed", "labels", "faults_in_the_run")
        | _known({"unmeasured": _unmeasured(grant)}, "unmeasured"),
        "reasoning": _known(proposal, "proposed"),
        "authority": _authority(grant, allowed),
        "action": _known(done, "name", "attempt", "time_s", "idempotent", "command"),
        "evidence": _known(readback, "postcondition", "sensor", "deadline_s", "readback"),
        "outcome": _known(outcome, "outcome", "outcome_at_s", "cut_short"),
        "release or recovery": _recovery(ending, aftermath),
    }
    return {
        "action": subject,
        "source": done.get("source"),
        "outcome": outcome.get("outcome"),
        "why": _why(done, grant, allowed),
        "objects": objects,
        "missing": [name for name, facts in objects.items() if not facts],
        "entries": sorted(entry.number for entry in (*of_run, *own, *aftermath)),
    }


def _why(done: _Facts, grant: _Facts, allowed: _Facts) -> str:
    if not allowed:
        return "Nothing allowed it: the run was not under authority."
    if allowed["granted"]:
        words = f"The kernel found the policy within its grant for {grant.get('asset_id')} in that tick."
    else:
        words = f"The kernel REFUSED the policy in that tick, for: {in_words(allowed['refused'])}."
        words += f" The {allowed['in_control']} was in control."
    is_retry = done.get("attempt", 1) > 1 and done.get("idempotent")
    return words + (" It is a retry, which only an idempotent action may have." if is_retry else "")


def _unmeasured(grant: _Facts) -> list[str]:
    return [key for key, given in grant.get("context", {}).items() if not given["measured"]]


def _authority(grant: _Facts, allowed: _Facts) -> _Facts:
    if not allowed or not grant:
        return {}
    terms = grant.get("grant", {})
    findings = _known(allowed, "granted", "refused", "level", "in_control")
    return findings | _known(grant, "manifest_sha256") | _known(terms, *terms)


def _aftermath(ledger: Ledger, subject: str, asset: str | None) -> list[Entry]:
    """The outcomes of its later attempts, its run's withdrawals, and the restoration that ended those."""
    run, action = subject.partition("/")[0], subject.rpartition(".")[0]
    attempts = [entry for entry in ledger.entries("outcome") if entry.subject.rpartition(".")[0] == action]
    own_number = max((entry.number for entry in attempts if entry.subject == subject), default=0)
    of_asset = ledger.entries(subject=asset) if asset else []
    withdrawals = [entry for entry in of_asset if entry.kind == "withdrawal" and entry.body.get("run") == run]
    restorations = [
        e for e in of_asset if withdrawals and e.kind == "restoration" and e.number > withdrawals[-1].number
    ]
    return [*(entry for entry in attempts if entry.number > own_number), *withdrawals, *restorations[:1]]


def _recovery(ending: _Facts, aftermath: Sequence[Entry]) -> _Facts:
    facts: _Facts = {}
    for entry in aftermath:
        if entry.kind == "outcome":
            facts[f"attempt_{entry.body['attempt']}"] = _known(entry.body, "time_s", "outcome")
        else:
            told = _known(entry.body, "event", "level", "time_s", "by", "reason")
            facts[f"{entry.kind}_in_entry_{entry.number}"] = told
    if aftermath and aftermath[-1].kind == "withdrawal":
        facts["restored"] = False
    if ending:
        facts |= {
            "verdict_of_the_run": ending.get("verdict"),
            "stop_confirmed": ending.get("stop", {}).get("confirmed"),
        }
    return facts


def describe_explanation(explanation: Mapping[str, Any], damage: Sequence[str]) -> str:
    lines = [f"{explanation['action']}: {explanation['outcome']} ({explanation['source']})", explanation["why"]]
    lines += [f"  THE LEDGER IS DAMAGED: {text}" for text in damage]
    for number, (name, facts) in enumerate(explanation["objects"].items(), 1):
        told = [f"{key}: {in_words(value)}" for key, value in facts.items()] or ["NOT ON RECORD"]
        lines += [f"{'' if row else f'{number:3} {name}':25}{text}" for row, text in enumerate(told)]
    lines.append(f"from the entries {in_words(explanation['entries'])}")
    return "\n".join(map(printable, lines))


def _find(ledger: Ledger, action: str) -> str:
    known = actions(ledger)
    fitting = [subject for subject in known if subject.endswith(action if "/" in action else f"/{action}")]
    if len(fitting) == 1:
        return fitting[0]
    trouble = f"{len(fitting)} actions end in {action}" if fitting else f"holds no action {action}"
    newest = [printable(subject) for subject in (fitting or known)[-_MOST_NAMED:]]
    advice = "The newest are these; `twinrig explain` lists all:" if newest else "Only a run under authority has any."
    raise FileError("\n  ".join([f"{ledger.path}: {trouble}. {advice}", *newest]))


def _last(entries: Sequence[Entry], kind: str) -> _Facts:
    return next((entry.body for entry in reversed(entries) if entry.kind == kind), {})


def _known(body: Mapping[str, Any], *keys: str) -> _Facts:
    return {key: body[key] for key in keys if body.get(key) not in (None, "", [], {})}
