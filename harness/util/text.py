"""Reads a text file as editors really save it."""

import codecs
import os
import re
from pathlib import Path

from twinrig.util.errors import FileError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LOOKALIKES = {"\r\n": "\n", "\r": "\n", "\u200b": "", "\ufeff": ""} | dict.fromkeys("\u00a0\u202f\u2009", " ")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed",
    b"MDF ": "an MDF file",
    b"PAR1": "a Parquet file",
    b"\x89MCAP": "an MCAP file",
    b"MATLAB": "a MATLAB file",
}


def check_size(path: Path, max_bytes: int, size_bytes: int | None = None) -> None:
    if (path.stat().st_size if size_bytes is None else size_bytes) > max_bytes:
        raise FileError(f"{path}: is larger than {show_size(max_bytes)}, the most that it may be. Split it.")


def without_controls(line: str) -> str:
    """A user's text must not steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line)


def show_size(size_bytes: int) -> str:
    return f"{size_bytes // 2**20} MB" if size_bytes % 2**30 else f"{size_bytes // 2**30} GB"


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """A file that is too large is refused unread. Raises FileError."""
    pieces, total = [], 0
    try:
        with path.open("rb") as file:
            check_size(path, max_bytes, size_bytes := os.fstat(file.fileno()).st_size)
            while piece := file.read(max(size_bytes - total, 2**16)):  # a pipe has no size
                pieces.append(piece)
                check_size(path, max_bytes, total := total + len(piece))
    except OSError as error:
        raise FileError(f"{path}: cannot be read: {error.strerror}.") from error
    return b"".join(pieces)


def read_text(path: Path, max_bytes: int) -> str:
    """Unicode only, since a code page would be a guess. Raises FileError."""
    raw = read_bytes(path, max_bytes)
    encoding = _encoding_of(raw)
    try:
        return _tidied(raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise FileError(f"{path}:{line}: is not {encoding.upper()} text. Save the file as UTF-8.") from error


def read_saved_text(path: Path, max_bytes: int, form: str = "CSV") -> str:
    """For what other tools write. `form` is what it should be saved as. Raises FileError."""
    raw = read_bytes(path, max_bytes)
    if other := next((name for mark, name in _OTHER_FORMATS.items() if raw.startswith(mark)), None):
        raise FileError(f"{path}: is {other}, and not text. Save it as {form}.")
    return decode_saved(raw)


def decode_saved(raw: bytes) -> str:
    """Also from the code page of Windows, in which Excel and vendors' tools save."""
    encoding = _encoding_of(raw)
    try:
        text = raw.decode(encoding, "strict" if encoding == "utf-8" else "replace")
    except UnicodeDecodeError:
        text = raw.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
    # A card that lost power ends in zeros, and a DOS tool ends with Ctrl-Z.
    return _tidied(text).rstrip("\0\x1a")


def _encoding_of(raw: bytes) -> str:
    unmarked = "utf-16-be" if raw[:1] == b"\0" else "utf-16-le" if raw[1:2] == b"\0" else "utf-8"
    return next((name for mark, name in _MARKS if raw.startswith(mark)), unmarked)


def _tidied(text: str) -> str:
    for saved, meant in _LOOKALIKES.items():  # `translate` takes seconds for a large file
        text = text.replace(saved, meant)
    return text
