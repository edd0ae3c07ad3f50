"""Finds the folders of runs."""

import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from twinrig.evidence.record import EVENTS_FILE, PLAN_FILE, RESULT_FILE


def is_run_folder(file_names: Collection[str]) -> bool:
    return RESULT_FILE in file_names or (PLAN_FILE in file_names and EVENTS_FILE in file_names)


def walk_once(
    root: Path, on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """As `os.walk`, in order, and through links too, since a failed run behind one would otherwise go unseen."""
    seen = set()
    for top, folders, files in os.walk(root, onerror=on_error, followlinks=True):
        if (real := os.path.realpath(top)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        yield Path(top), folders, sorted(files)
