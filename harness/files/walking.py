"""Goes through a project's folders, but not into hidden ones or virtual environments."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path


def walk(
    roots: Iterable[Path], on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """As `os.walk`, following links. Each folder comes once."""
    seen = set()
    for root in roots:
        for top, inner, files in os.walk(root, onerror=on_error, followlinks=True):
            if (real := os.path.realpath(top)) in seen or ("pyvenv.cfg" in files and Path(top) != root):
                inner.clear()
                continue
            seen.add(real)
            yield Path(top), inner, files
            inner[:] = [name for name in inner if not name.startswith(".")]
