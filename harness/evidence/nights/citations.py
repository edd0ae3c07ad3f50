"""The runs that something stored still points at: a ledger, a bundle, a note, a link, or a file of text."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from twinrig.evidence.ledger.entering import LEDGER_FILE
from twinrig.evidence.ledger.store import Ledger
from twinrig.evidence.notes import read_notes
from twinrig.evidence.record import RESULT_FILE
from twinrig.evidence.run_folders import walk_project
from twinrig.files.errors import FileError

_STAMP = r"\d{8}-\d{6}\.\d{3}"
_TEXTS = (".json", ".yaml", ".yml", ".toml", ".md", ".txt", ".py")
_PIECE_BYTES, _OVERLAP_BYTES = 2**20, 32
# These list runs without resting on them.
_MERE_LISTING = re.compile(rb'\s*\{[^{\[]*?"kind":\s*"(night|trends)"')


def stamp_of(run_name: str) -> str | None:
    """The time in a run's name, which is enough to cite it. None if somebody has renamed it."""
    found = re.fullmatch(rf"({_STAMP})-.*-[0-9a-f]{{4}}", run_name)
    return found[1] if found else None


def cited_stamps(runs: Path, folders: Iterable[Path]) -> set[str]:
    """Raises FileError if a place cannot be read, since it might cite any run."""
    cited = _stamps_in(note[key] for note in read_notes(runs) for key in ("subject", "text", "ticket"))
    try:
        for path in _entries_in([runs, *folders]):
            cited |= _stamps_in(_words_of(path))
    except OSError as error:
        raise FileError(f"{error.filename}: cannot be read: {error.strerror}.") from error
    return cited


def _stamps_in(texts: Iterable[str]) -> set[str]:
    return {stamp for text in texts for stamp in re.findall(_STAMP, text)}


def _entries_in(roots: Iterable[Path]) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for top, inner, files in walk_project(*roots, on_error=refuse):
        # Every run names itself; the copies of posteriors and manifests in its folders name others.
        yield from (top / name for name in (*inner, *files) if name != RESULT_FILE)


def _words_of(path: Path) -> Iterator[str]:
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
        except (zipfile.BadZipFile, ValueError, NotImplementedError):  # cut off, but each name is before its content
            yield from _pieces_of(path)
    elif path.suffix.lower() in _TEXTS:
        yield from _pieces_of(path)


def _pieces_of(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        piece = b""
        while more := file.read(_PIECE_BYTES):
            is_first, piece = not piece, piece[-_OVERLAP_BYTES:] + more.replace(b"\0", b"")  # as UTF-16, too
            if is_first and _MERE_LISTING.match(piece):
                return
            yield piece.decode("latin-1")
