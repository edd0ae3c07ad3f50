"""A value of a YAML file that remembers which folder it was written in, in case it turns out to be a path."""

from collections.abc import Iterable
from pathlib import Path


class Scalar(str):
    folder: Path = Path()
    # Set once it is used as a path: the part of the text that is the path, and the files that go with it.
    path_text: str | None = None
    files: tuple[Path, ...] = ()


def locate(given: str, path_text: str | None = None) -> Path:
    """The file that a value names, or that the part `path_text` of it does."""
    path_text = str(given) if path_text is None else path_text
    path = Path(getattr(given, "folder", "."), path_text).resolve()
    if isinstance(given, Scalar):
        given.path_text, given.files = str(path_text), (path,)
    return path


def add_companions(given: str, files: Iterable[Path]) -> None:
    """Note further files that go with the one that a value names, so that they are copied with it."""
    if isinstance(given, Scalar):
        given.files = tuple(dict.fromkeys([*given.files, *files]))
