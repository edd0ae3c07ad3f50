"""A file takes its place only when it is whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from twinrig.util.errors import FileError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Raises FileError in place of OSError."""
    try:
        yield
    except OSError as error:
        raise FileError(f"{path}: cannot be written: {error.strerror or error}. Give another place.") from error


@contextmanager
def replacing(target: Path, draft: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """A path for a library that writes by name, or for what is too large to hold in memory. Raises FileError."""
    with writing(target), replacing(target, target.parent / f".{os.getpid()}.draft{target.suffix.lower()}") as draft:
        draft.touch()
        yield draft
