"""Users' notes on a run or on a cause of failures. They are stored outside the runs, and change no verdict."""

from pathlib import Path

from twinrig.campaign.results.model import Note
from twinrig.util.journal import append_entry, read_entries
from twinrig.util.state_dir import user_name

NOTES_FILE = "notes.jsonl"


def add_note(runs: Path, subject: str, text: str, ticket: str) -> Note:
    """Store a note on a run's name or a cause's id. Raises FileError."""
    content = {"subject": subject, "text": text, "ticket": ticket, "author": user_name()}
    return Note.model_validate(append_entry(runs / NOTES_FILE, Note.KIND, content))


def read_notes(runs: Path) -> list[Note]:
    """Return all notes, oldest first. Raises FileError."""
    return [Note.parse(content, runs / NOTES_FILE) for content in read_entries(runs / NOTES_FILE)]
