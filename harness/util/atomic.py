"""Atomic replacement of files: a reader sees either the old content or all of the new content."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from twinrig.util.errors import FileError

_DRAFT_NAME_CHARACTERS = 200  # of the target's name, which leaves room in the 255 bytes of a file name


@contextmanager
def replacing(target: Path, suffix: str = "") -> Iterator[Path]:
    """Yield a temporary path, and rename it to `target` if the block succeeds. Raises OSError."""
    draft = target.parent / f".{target.name[:_DRAFT_NAME_CHARACTERS]}.{os.getpid()}.draft{suffix}"
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into a FileError that names `path`."""
    try:
        yield
    except OSError as error:
        raise FileError(f"{path}: cannot be written: {error.strerror or error}. Give another place.") from error


@contextmanager
def replacing_output(target: Path) -> Iterator[Path]:
    """Replace a user's output file. The temporary path keeps the suffix, from which libraries choose the format.

    Raises FileError.
    """
    with writing(target), replacing(target, target.suffix.lower()) as draft:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        yield draft
