"""Ledger entries in words."""

from collections.abc import Mapping
from typing import Any

from twinrig.ledger.store import Entry

# What a line of the listing tells of each kind. Any other kind shows its whole body.
_GIST = {
    "start": ("scenario", "rig", "form", "seed"),
    "run": ("verdict", "source"),
    "grant": ("asset_id", "policy_version", "stage", "source"),
    "proposal": ("name", "attempt", "time_s", "source"),
    "authorisation": ("name", "attempt", "source"),
    "action": ("name", "attempt", "idempotent", "source"),
    "readback": ("postcondition", "deadline_s", "source"),
    "outcome": ("outcome", "outcome_at_s", "source"),
    "posterior": ("name", "source"),
    "discrepancy": ("name", "source"),
    "validation": ("name", "passed", "source"),
    "track": ("drifted", "source"),
    "map": ("name", "accepted", "source"),
    "transfer": ("name", "missed", "source"),
    "gate": ("decision", "source"),
    "risk": ("text", "author"),
}


def printable(text: str) -> str:
    """Names and notes come from files, and must not move a terminal's cursor or begin a line of their own."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def in_words(value: Any, is_nested: bool = False) -> str:
    if isinstance(value, Mapping) and value:
        text = ", ".join(f"{key} {in_words(item, True)}" for key, item in value.items())
        return f"({text})" if is_nested else text
    if isinstance(value, list) and value:
        text = ", ".join(in_words(item, True) for item in value)
        return f"[{text}]" if is_nested else text
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.12g}" if value.is_integer() else f"{value:.6g}"
    return "none" if value in (None, [], {}) else str(value)


def describe_risk(risk: Entry) -> str:
    return printable(f"{risk.subject}{': ' if risk.subject else ''}{risk.body.get('text')} ({risk.body.get('author')})")


def describe_entry(entry: Entry) -> str:
    gist = {key: entry.body[key] for key in _GIST.get(entry.kind, entry.body) if key in entry.body}
    is_hash = len(entry.subject) == len(entry.hash) and entry.subject.isalnum()
    subject = entry.subject[:12] if is_hash else entry.subject or "-"
    return printable(f"{entry.number:5}  {entry.time[:19]}  {entry.kind:13}  {subject}  {in_words(gist)}")
