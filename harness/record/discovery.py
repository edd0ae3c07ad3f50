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
    """As `os.walk`, in order, and through links too, since a failed run behind one would otherwise go unseen."""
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
    """As `walk_once`, but into no hidden folder or virtual environment that is not itself named."""
    named = set(map(os.path.realpath, roots))
    for top, folders, files in walk_once(*roots, on_error=on_error):
        if "pyvenv.cfg" in files and os.path.realpath(top) not in named:
            folders.clear()
            continue
        yield top, folders, files
        folders[:] = [name for name in folders if not name.startswith(".")]


def run_folders(runs: Path) -> list[Path]:
    """At any depth, but not those of another ledger."""
    found = []
    for folder, inner, files in walk_once(runs):
        if LEDGER_FILE in files and folder != runs:
            inner.clear()
        elif is_run_folder(files):
            found.append(folder)
    return sorted(found)
