"""The frames of a CAN log, read by python-can. The content tells the format, since `.log` says little.

Vector's binary log, which holds its frames in compressed containers.
"""

import contextlib
import functools
import io
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from twinrig.analysis.exports.can_log import SOURCE_MARK
from twinrig.formats.csv_reader import MAX_BYTES
from twinrig.logs.log import OWN_SOURCES, Values, from_unix, source_of
from twinrig.util.archives import allowed_expansion_bytes
from twinrig.util.errors import ConfigError, FileError
from twinrig.util.text import check_size, decode_saved, read_saved_text, show_size

_FILE_HEADER = struct.Struct("<4xL")  # its own length
_OBJECT_HEADER = struct.Struct("<4s4xL4x")  # the signature, and the object's length
_CONTAINER_HEADER_BYTES = 16
_PIECE_BYTES = 2**20

_SIGNS = {
    "candump": r"^\s*(\([\d.]+\)\s+\S+\s+[0-9A-F]{3,8}#|(\([^)]+\))?\s*\w+\s+[0-9A-F]{3,8}\s+\[\d+\]\s)",
    "ASC": r"^(base (hex|dec)\b|Begin Triggerblock)",
    "TRC": r"^;(\$FILEVERSION|.*(PCAN|Message Number|Message\s+Time))",
}
_ON_SCREEN = re.compile(r"\s*(\([\d.]+\))\s+(\S+)\s+([0-9A-F]+)\s+\[(\d+)\]\s+(remote request|(?:[0-9A-F]{2} ?)*).*")
_WHOLE_BYTES = re.compile(r"(?:##.|[^#]#|\s)(?:[0-9A-Fa-f]{2})+\s*[RT]?$")
_SOURCES = "|".join(OWN_SOURCES)
_FIRST_BYTES = 2**16
_MAX_STEP_BACK_S = 1.0  # channels and directions are buffered apart


def read_blf(path: Path, notes: list[str]) -> list[Any]:
    """Raises Problem or FileError."""
    import can

    check_size(path, MAX_BYTES)
    _check_expansion(path)
    messages: list[Any] = []
    try:
        with path.open("rb") as file, can.BLFReader(file) as reader:
            is_cut_off = reader.file_size > path.stat().st_size
            with contextlib.suppress(*((struct.error,) if is_cut_off else ())):
                messages.extend(reader)
    except Exception as error:  # python-can raises many kinds for bytes that it cannot read
        raise ConfigError(f"is a BLF file that is damaged after {len(messages)} frames. Copy it again.") from error
    if is_cut_off:
        notes.append("The file is cut off, and is read as far as it goes.")
    return messages


def first_content(start: bytes) -> bytes:
    """What the first container begins with, given the file's first bytes."""
    offset = start.find(b"LOBJ") + _OBJECT_HEADER.size + _CONTAINER_HEADER_BYTES
    return next(_expanded(start[offset:]), start)


def _check_expansion(path: Path) -> None:
    """python-can expands each container whole, whatever size it declares."""
    size_bytes, expanded = path.stat().st_size, 0
    allowed = allowed_expansion_bytes(size_bytes)
    with path.open("rb") as file:
        for piece in (piece for body in _bodies(file, size_bytes) for piece in _expanded(body)):
            if (expanded := expanded + len(piece)) > allowed:
                raise ConfigError(
                    f"expands to over {show_size(allowed)}, the most for a BLF file of its size. Copy it again."
                )


def _bodies(file: BinaryIO, size_bytes: int) -> Iterator[bytes]:
    """As far as the file is sound."""
    with contextlib.suppress(struct.error):
        file.seek(_FILE_HEADER.unpack(file.read(_FILE_HEADER.size))[0])
        while True:
            signature, length = _OBJECT_HEADER.unpack(file.read(_OBJECT_HEADER.size))
            if signature != b"LOBJ":
                return
            rest = length - _OBJECT_HEADER.size
            yield file.read(rest if 0 <= rest < size_bytes else size_bytes)[_CONTAINER_HEADER_BYTES:]
            file.read(length % 4)


def _expanded(compressed: bytes) -> Iterator[bytes]:
    """Nothing, if it is not compressed."""
    inflater = zlib.decompressobj()
    with contextlib.suppress(zlib.error):
        while piece := inflater.decompress(compressed, _PIECE_BYTES):
            yield piece
            compressed = inflater.unconsumed_tail


@dataclass(frozen=True)
class Frames:
    messages: list[Any]  # python-can's, in order of time
    time_s: Values
    started: str | None
    source: str
    notes: list[str]

    def by_channel(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, message in enumerate(self.messages):
            rows.setdefault(str(message.channel), []).append(row)
        return rows


def can_format_of(path: Path) -> str | None:
    start = _first_bytes(path)
    if start.startswith(b"LOGG") and b"\0" in start[:8]:
        return "BLF"
    text = decode_saved(start)[:4096]
    return next((name for name, sign in _SIGNS.items() if re.search(sign, text, re.IGNORECASE | re.MULTILINE)), None)


def read_frames(path: Path, kind: str) -> Frames:
    """Raises Problem or FileError."""
    notes: list[str] = []
    everything = read_blf(path, notes) if kind == "BLF" else _read_text(path, kind, notes)
    messages = [message for message in everything if not message.is_error_frame]
    if len(messages) < len(everything):
        notes.append(f"Error frames are left out: {len(everything) - len(messages)} of them.")
    if not messages:
        raise ConfigError(f"is a {kind} log with no CAN frames in it.")
    stamps_s = np.array([message.timestamp for message in messages])
    if not np.isfinite(stamps_s).all():
        raise ConfigError(f"has no time for frame {np.isfinite(stamps_s).argmin() + 1}. Correct or delete it.")
    behind_s = np.maximum.accumulate(stamps_s) - stamps_s
    if behind_s.max() > _MAX_STEP_BACK_S:
        raise ConfigError(
            f"has a time that goes back by {behind_s.max():.6g} s, at frame {behind_s.argmax() + 1}. Split it there."
        )
    if kind == "candump" and np.count_nonzero(behind_s) > len(messages) / 2:
        raise ConfigError("has times that count from the frame before, as `candump -td` writes them. Use `candump -l`.")
    order = np.argsort(stamps_s, kind="stable")
    time_s, started = from_unix(stamps_s[order])
    return Frames([messages[row] for row in order], time_s, started, _source(path, kind, messages), notes)


def _first_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():  # a pipe can be read only once
            return b""
        with path.open("rb") as file:
            return file.read(_FIRST_BYTES)
    except OSError as error:
        raise FileError(f"{path}: cannot be read: {error.strerror}.") from error


class _Lines(io.StringIO):
    """Knows how far python-can has read, since its errors do not say."""

    def __init__(self, lines: list[str]) -> None:
        super().__init__()
        self._lines, self.number = lines, 0

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        while self.number < len(self._lines):
            self.number += 1
            yield self._lines[self.number - 1]


def _read_text(path: Path, kind: str, notes: list[str]) -> list[Any]:
    import can

    lines = read_saved_text(path, MAX_BYTES).split("\n")
    lines = [_as_logged(line) for line in lines] if kind == "candump" else lines
    file, messages, last_from = _Lines(lines), list[Any](), 0
    reader: Any = {"candump": can.CanutilsLogReader, "ASC": can.ASCReader, "TRC": can.TRCReader}[kind](file)
    if kind == "TRC":
        reader._parse_line = functools.partial(_parse_trc_line, reader)
    cut_off = f"The last line, {len(lines)}, is cut off, and is left out."
    try:
        for message in reader:
            messages.append(message)
            last_from = file.number
    except Exception as error:
        if not messages or file.number < len(lines):
            fix = "Correct or delete that line."
            fix = "Record with `candump -l`, which writes times." if kind == "candump" and not messages else fix
            line = lines[file.number - 1].strip()[:60]
            raise FileError(f"{path}:{file.number}: {line!r} is not a frame of a {kind} log. {fix}") from error
        notes.append(cut_off)
    if last_from == len(lines) and _is_clipped(lines[-1], messages):
        messages.pop()
        notes.append(cut_off)
    if kind == "ASC":
        _settle_asc_times(reader, lines, messages)
    return messages


def _parse_trc_line(reader: Any, line: str) -> Any:
    """python-can would skip a line that lacks columns, with only a warning in its log."""
    if not line or line.startswith(";"):
        return None
    return reader._parse_cols(tuple(line.split(maxsplit=reader._num_columns)))


def _is_clipped(line: str, messages: list[Any]) -> bool:
    """A line without an end is whole if it ends in a whole byte, and its frame is as long as the like of it."""
    *earlier, last = messages
    usual = max((len(other.data) for other in earlier if other.arbitration_id == last.arbitration_id), default=8)
    return len(last.data) < usual or not re.search(_WHOLE_BYTES, line)


def _as_logged(line: str) -> str:
    """What `candump -ta` shows, as `candump -l` writes it."""
    if line.startswith("#"):
        return ""
    if "[" not in line or not (shown := _ON_SCREEN.fullmatch(line)):
        return line
    stamp, channel, identifier, length, data = shown.groups()
    payload = "R" if data.startswith("remote") else ("#0" if len(length) == 2 else "") + data.replace(" ", "")
    return f"{stamp} {channel} {identifier}#{payload}"


def _settle_asc_times(reader: Any, lines: list[str], messages: list[Any]) -> None:
    if reader.timestamps_format == "relative":  # python-can would take each step for a time
        raise ConfigError("has `timestamps relative`. Save it again with absolute time stamps.")
    begins = [found[1] for line in lines[:20] if (found := re.match(r"(?i)begin triggerblock \w+ (.+)", line))]
    with contextlib.suppress(ValueError, TypeError, AttributeError):  # a date in another language costs only the date
        start_s = reader._datetime_to_timestamp((begins[0] if begins else reader.date).strip())
        for message in messages:
            message.timestamp += start_s


def _source(path: Path, kind: str, messages: list[Any]) -> str:
    """What one of our own exports says."""
    if kind == "candump":
        found = [re.fullmatch(rf"({_SOURCES})\d+", channel) for channel in {str(m.channel) for m in messages}]
        return source_of(name[1] for name in found if name)
    start = _first_bytes(path)
    if kind == "BLF":
        start = first_content(start)
    said = re.search(f"{SOURCE_MARK}({_SOURCES})", start[:1024].decode("latin-1"))
    return source_of(said.groups() if said else ())
