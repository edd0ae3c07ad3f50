"""Finds the folders of runs."""

import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from twinrig.record.reader import EVENTS_FILE, PLAN_FILE, RESULT_FILE

LEDGER_FILE = "ledger.sqlite"


def is_run_folder(file_names: Collection[str]) -> bool:
    return RESULT_FILE in file_names or (PLAN_FILE in file_names and EVENTS_FILE in file_names)


def walk_once(
    *roots: Path, on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walk like `os.walk`, but sorted and through symbolic links, so that a failed run behind a link is found."""
    seen = set()
    for top, folders, files in (step for root in roots for step in os.walk(root, onerror=on_error, followlinks=True)):
        if (real := os.path.realpath(top)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        yield Path(top), folders, sorted(files)


def walk_project(
    *roots: Path, on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walk like `walk_once`, but skip hidden folders and virtual environments, unless they are roots."""
    named = set(map(os.path.realpath, roots))
    for top, folders, files in walk_once(*roots, on_error=on_error):
        if "pyvenv.cfg" in files and os.path.realpath(top) not in named:
            folders.clear()
            continue
        yield top, folders, files
        folders[:] = [name for name in folders if not name.startswith(".")]


def run_folders(runs: Path) -> list[Path]:
    """Return the run folders at any depth, except those under a folder that has its own ledger."""
    found = []
    for folder, inner, files in walk_once(runs):
        if LEDGER_FILE in files and folder != runs:
            inner.clear()
        elif is_run_folder(files):
            found.append(folder)
    return sorted(found)
