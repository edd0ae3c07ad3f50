"""Formatting of ledger entries for the terminal."""

from collections.abc import Mapping

from twinrig.ledger.store import Entry

# The keys that a listing shows for each kind of entry. For any other kind it shows the whole body.
_LISTED_KEYS = {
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
_UNIT_SUFFIXES = {"s": "s", "mps": "m/s", "kg": "kg"}


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot move the cursor or start a new line."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def in_words(value: object, is_nested: bool = False) -> str:
    """Format a JSON value on one line, without quotes."""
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


def label_field(key: str, value: object, is_nested: bool = False) -> tuple[str, str]:
    """Return the label and the text of an entry's field: `time_s` with the value 2 gives "time" and "2 s"."""
    name, _, suffix = key.rpartition("_")
    if "." in key:  # a signal's name
        return key, in_words(value, is_nested)
    if name and suffix in _UNIT_SUFFIXES and value is not None:
        text = " to ".join(map(in_words, value)) if isinstance(value, list) else in_words(value)
        return name.replace("_", " "), f"{text} {_UNIT_SUFFIXES[suffix]}"
    return key.replace("_", " "), in_words(value, is_nested)


def describe_risk(risk: Entry) -> str:
    return printable(f"{risk.subject}{': ' if risk.subject else ''}{risk.body.get('text')} ({risk.body.get('author')})")


def describe_entry(entry: Entry) -> str:
    keys = [key for key in _LISTED_KEYS.get(entry.kind, entry.body) if key in entry.body]
    fields = ", ".join(" ".join(label_field(key, entry.body[key], is_nested=True)) for key in keys)
    is_hash = len(entry.subject) == len(entry.hash) and entry.subject.isalnum()
    subject = entry.subject[:12] if is_hash else entry.subject or "-"
    return printable(f"{entry.number:5}  {entry.time[:19]}  {entry.kind:13}  {subject}  {fields or 'none'}")
