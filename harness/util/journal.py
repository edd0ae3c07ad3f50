"""Append-only files with one JSON document on each line. A truncated line is skipped on reading."""

import contextlib
import fcntl
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twinrig.util.documents import FORMAT, stamped
from twinrig.util.errors import FileError


def append_entry(path: Path, kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    """Append an entry, flush it to the disk, and return it. Raises FileError."""
    entry = stamped(kind, content)
    try:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # on the journal itself: a lock file would stay in run folders
            size = os.fstat(file.fileno()).st_size
            is_truncated = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" * bool(is_truncated) + json.dumps(entry).encode() + b"\n")
            file.flush()
            os.fsync(file)
    except OSError as error:
        raise FileError(f"{path}: cannot be written: {error.strerror}. Free some space, or give --runs.") from error
    return entry


def read_entries(path: Path) -> list[dict[str, Any]]:
    """Return all entries, or none if the file does not exist. Raises FileError."""
    entries = []
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, RecursionError):
                    entries.append(json.loads(line))
    except OSError as error:
        raise FileError(f"{path}: cannot be read: {error.strerror}.") from error
    for entry in entries:
        if (found := entry.get("format") if isinstance(entry, dict) else None) != FORMAT:
            raise FileError(f"{path}: is in format {found}, and this twinrig reads {FORMAT}. Upgrade twinrig.")
    return entries
