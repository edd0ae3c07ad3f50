"""The runs that something stored still points at: a ledger, a gate's answer, a bundle, an analysis or a note."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from twinrig.evidence.ledger.entering import LEDGER_FILE
from twinrig.evidence.ledger.store import Ledger
from twinrig.evidence.notes import read_notes
from twinrig.evidence.record import RESULT_FILE
from twinrig.files.errors import FileError
from twinrig.files.stored import MAX_BYTES

_RUN_NAME = re.compile(rb"\d{8}-\d{6}\.\d{3}-[\w.-]*-[0-9a-f]{4}(?![\w-])")
# These list runs without resting on them.
_MERE_LISTING = re.compile(rb'\s*\{[^{\[]*?"kind":\s*"(night|trends)"')


def cited_runs(runs: Path, folders: Iterable[Path]) -> set[str]:
    """By name. Raises FileError if a place cannot be read, since it might cite any run."""
    cited = {note["subject"] for note in read_notes(runs)}
    try:
        for path in _files_in([runs, *folders]):
            cited |= _cited_by(path)
    except OSError as error:
        raise FileError(f"{error.filename}: cannot be read: {error.strerror}.") from error
    return cited


def _files_in(folders: Iterable[Path]) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    seen = set()
    for top, inner, files in (found for root in folders for found in os.walk(root, onerror=refuse, followlinks=True)):
        if (real := os.path.realpath(top)) in seen or "pyvenv.cfg" in files:
            inner.clear()
            continue
        seen.add(real)
        inner[:] = [name for name in inner if not name.startswith(".")]
        # Every run names itself; the copies of posteriors and manifests in its folders name others.
        yield from (path for name in files if name != RESULT_FILE and (path := Path(top, name)).is_file())


def _cited_by(path: Path) -> set[str]:
    if path.name == LEDGER_FILE:
        with Ledger(path) as ledger:
            return {entry.subject for entry in ledger.entries()}
    content = b""
    if path.suffix.lower() == ".zip":
        content = _listing_of(path)
    elif path.suffix.lower() == ".json":
        with path.open("rb") as file:
            content = file.read(MAX_BYTES).replace(b"\0", b"")  # as UTF-16, too
    return set() if _MERE_LISTING.match(content) else {name.decode() for name in _RUN_NAME.findall(content)}


def _listing_of(path: Path) -> bytes:
    try:
        with zipfile.ZipFile(path) as archive:
            return "\n".join(archive.namelist()).encode(errors="replace")
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return b""
