"""What people say about a run, or about a cause of failures. It is kept apart from the runs, and judges nothing."""

from pathlib import Path
from typing import Any

from twinrig.util.journal import append_entry, read_entries
from twinrig.util.state_dir import user_name

NOTES_FILE = "notes.jsonl"
Note = dict[str, Any]


def add_note(runs: Path, subject: str, text: str, ticket: str) -> Note:
    """`subject` is a run's name, or a cause's id. Raises FileError."""
    content = {"subject": subject, "text": text, "ticket": ticket, "author": user_name()}
    return append_entry(runs / NOTES_FILE, "note", content)


def read_notes(runs: Path) -> list[Note]:
    """Oldest first. Raises FileError."""
    return read_entries(runs / NOTES_FILE)
