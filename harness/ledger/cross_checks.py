"""Ledger and run folder vouch for each other: one holds the record's hashes, the other the ledger's head."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from twinrig.ledger.store import Entry
from twinrig.record.reader import EVENTS_FILE, IDENTITIES_FILE, PLAN_FILE, RunFolder
from twinrig.record.streams import FRAMES_FILE, SAMPLES_FILE, SIGNALS_FILE
from twinrig.util.documents import sha256_of

HEADS_FILE = "ledger-heads.jsonl"
_FORMAT = 1
_RECORD_FILES = (PLAN_FILE, IDENTITIES_FILE, EVENTS_FILE, SIGNALS_FILE, FRAMES_FILE, SAMPLES_FILE)
_AMENDMENTS = ("assertion", "aborted", "undelivered", "note", "control")


def record_hashes(folder: Path) -> dict[str, str | None]:
    return {name: sha256_of(folder / name) if (folder / name).is_file() else None for name in _RECORD_FILES}


def changed_files(folder: Path, entered: Entry) -> list[str]:
    """Since a run's entry. Its test may add events afterwards, of kinds that cannot better the verdict."""
    hashes, due = record_hashes(folder), entered.body.get("files", {})
    changed = [name for name in _RECORD_FILES if hashes[name] != due.get(name)]
    if EVENTS_FILE in changed and hashes[EVENTS_FILE]:
        count = entered.body.get("event_count", 0)
        first_lines = b"".join((folder / EVENTS_FILE).read_bytes().splitlines(keepends=True)[:count])
        is_amended = all(event.KIND in _AMENDMENTS for event in RunFolder.read(folder).events[count:])
        if is_amended and hashlib.sha256(first_lines).hexdigest() == due.get(EVENTS_FILE):
            changed.remove(EVENTS_FILE)
    return changed


def note_head(folder: Path, added: Sequence[Entry]) -> None:
    """A folder that cannot be written stays entered, and is no witness."""
    if added:
        with contextlib.suppress(OSError), (folder / HEADS_FILE).open("a") as file:
            file.write(json.dumps({"format": _FORMAT, "number": added[-1].number, "hash": added[-1].hash}) + "\n")


def noted_heads(folder: Path) -> list[tuple[int, str]]:
    heads = []
    with contextlib.suppress(OSError):
        for line in (folder / HEADS_FILE).read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError):  # a line that is cut off
                head = json.loads(line)
                heads.append((int(head["number"]), str(head["hash"])))
    return heads
