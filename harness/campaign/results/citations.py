"""Finds the runs that a ledger, a bundle, a note, a symbolic link or a text file refers to."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from twinrig.campaign.results.notes import read_notes
from twinrig.ledger.store import Ledger
from twinrig.record.discovery import LEDGER_FILE, walk_project
from twinrig.record.reader import RESULT_FILE
from twinrig.util.errors import FileError

_TIMESTAMP = r"\d{8}-\d{6}\.\d{3}"
_TEXT_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".md", ".txt", ".py")
_CHUNK_BYTES, _OVERLAP_BYTES = 2**20, 32
# Campaign results and trends list runs, but do not depend on their folders.
_LISTING_HEADER = re.compile(rb'\s*\{[^{\[]*?"kind":\s*"(night|trends)"')


def timestamp_of(run_name: str) -> str | None:
    """Return the timestamp in a run's name, which is enough to cite the run, or None if it was renamed."""
    found = re.fullmatch(rf"({_TIMESTAMP})-.*-[0-9a-f]{{4}}", run_name)
    return found[1] if found else None


def cited_timestamps(runs: Path, folders: Iterable[Path]) -> set[str]:
    """Return the timestamps of all cited runs. Raises FileError for an unreadable path, which might cite any run."""
    cited = _timestamps_in(text for note in read_notes(runs) for text in (note.subject, note.text, note.ticket))
    try:
        for path in _paths_under([runs, *folders]):
            cited |= _timestamps_in(_searchable_text(path))
    except OSError as error:
        raise FileError(f"{error.filename}: cannot be read: {error.strerror}.") from error
    return cited


def _timestamps_in(texts: Iterable[str]) -> set[str]:
    return {timestamp for text in texts for timestamp in re.findall(_TIMESTAMP, text)}


def _paths_under(roots: Iterable[Path]) -> Iterator[Path]:
    def reraise(error: OSError) -> None:
        raise error

    for parent, folders, files in walk_project(*roots, on_error=reraise):
        # A result names its own run. The posteriors and manifests that are copied into a run folder name others.
        yield from (parent / name for name in (*folders, *files) if name != RESULT_FILE)


def _searchable_text(path: Path) -> Iterator[str]:
    if path.is_symlink():
        yield os.path.realpath(path)
    if not path.is_file():
        return
    if path.name == LEDGER_FILE:
        with Ledger(path) as ledger:
            yield from (entry.subject for entry in ledger.entries())
    elif path.suffix.lower() == ".zip":
        try:
            with zipfile.ZipFile(path) as archive:
                yield from archive.namelist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            yield from _read_chunks(path)  # a truncated archive still has each member's name before its data
    elif path.suffix.lower() in _TEXT_SUFFIXES:
        yield from _read_chunks(path)


def _read_chunks(path: Path) -> Iterator[str]:
    """Yield a file in overlapping chunks. Zero bytes are removed, so that UTF-16 text can be searched too."""
    with path.open("rb") as file:
        chunk = b""
        while data := file.read(_CHUNK_BYTES):
            is_first, chunk = not chunk, chunk[-_OVERLAP_BYTES:] + data.replace(b"\0", b"")
            if is_first and _LISTING_HEADER.match(chunk):
                return
            yield chunk.decode("latin-1")
