"""Reading of input files as bytes or text, whichever editor or tool saved them."""

import json
import os
import re
from pathlib import Path

from twinrig.util.errors import FileError

MAX_INPUT_BYTES = 2**30  # files are read into memory whole, and a device such as /dev/zero has no end

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_PADDING = "\0\x1a"  # a memory card that lost power leaves zeros, and DOS tools end a file with Ctrl-Z
_REPLACEMENTS = {"\r\n": "\n", "\r": "\n", "\u200b": "", "\ufeff": ""} | dict.fromkeys("\u00a0\u202f\u2009", " ")


def read_bytes(path: Path, max_bytes: int = MAX_INPUT_BYTES) -> bytes:
    """Return a file's content. Raises FileError if it is unreadable or larger than `max_bytes`."""
    pieces, total_bytes = list[bytes](), 0
    try:
        with path.open("rb") as file:
            size_bytes = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device
            while max(size_bytes, total_bytes) <= max_bytes:
                if not (piece := file.read(max(size_bytes - total_bytes, 2**16))):
                    return b"".join(pieces)
                pieces.append(piece)
                total_bytes += len(piece)
    except OSError as error:
        raise FileError(f"{path}: cannot be read: {error.strerror}.") from error
    raise FileError(f"{path}: is larger than {show_size(max_bytes)}, the limit for this kind of file. Split it.")


def read_text(path: Path, max_bytes: int = MAX_INPUT_BYTES) -> str:
    """Read a file in one of twinrig's own formats, which must be Unicode. Raises FileError."""
    raw = read_bytes(path, max_bytes)
    encoding = json.detect_encoding(raw)  # UTF-8, UTF-16 or UTF-32; chardet would add 60 ms to every command
    try:
        return _normalised(raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise FileError(f"{path}:{line}: is not {encoding.upper()} text. Save the file as UTF-8.") from error


def read_saved_text(path: Path, file_format: str = "CSV") -> str:
    """Read a file that another tool saved. `file_format` is named if the file is not text. Raises FileError."""
    return decode_text(read_bytes(path), path, file_format)


def decode_text(raw: bytes, path: Path, file_format: str) -> str:
    """Decode Unicode or Windows-1252, and normalise line ends and special spaces. Raises FileError."""
    import chardet

    is_padded = raw.endswith((b"\0" * 4, b"\x1a"))  # fewer zeros are part of the last character in UTF-16 or UTF-32
    # charset-normalizer is no substitute: it takes some valid UTF-8 tables of numbers for Windows-1252.
    encoding = chardet.detect(
        raw.rstrip(_PADDING.encode()) if is_padded else raw,
        max_bytes=len(raw) + 1,
        include_encodings=_ENCODINGS,
        no_match_encoding="cp1252",
    )["encoding"]
    if encoding is None:
        raise FileError(
            f"{path}: is a workbook, an archive or another file with control characters. Save it as {file_format}."
        )
    return _normalised(raw.decode(encoding, "replace")).rstrip(_PADDING)


def _normalised(text: str) -> str:
    for old, new in _REPLACEMENTS.items():  # `str.translate` takes seconds on a large file
        text = text.replace(old, new)
    return text


def without_controls(line: str) -> str:
    """Replace control characters with spaces, so that a user's text cannot send commands to a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line)


def show_size(size_bytes: int) -> str:
    """Format a size in whole MB, or in GB if it is a multiple of one."""
    return f"{size_bytes // 2**20} MB" if size_bytes % 2**30 else f"{size_bytes // 2**30} GB"
