"""Reading of CAN logs with python-can: candump, Vector ASC and BLF, and PEAK TRC."""

import contextlib
import io
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from twinrig.analysis.exports.can_log import SOURCE_MARK
from twinrig.logs.log import OWN_SOURCES, Values, from_unix, source_of
from twinrig.util.errors import ConfigError, FileError

if TYPE_CHECKING:
    from can import Message

_TEXT_SIGNATURES = {
    "candump": r"^\s*(\([\d.]+\)\s+\S+\s+[0-9A-F]{3,8}#|(\([^)]+\))?\s*\w+\s+[0-9A-F]{3,8}\s+\[\d+\]\s)",
    "ASC": r"^(base (hex|dec)\b|Begin Triggerblock)",
    "TRC": r"^;(\$FILEVERSION|.*(PCAN|Message Number|Message\s+Time))",
}
_CANDUMP_SCREEN_LINE = re.compile(
    r"\s*(\([\d.]+\))\s+(\S+)\s+([0-9A-F]+)\s+\[(\d+)\]\s+(remote request|(?:[0-9A-F]{2} ?)*).*"
)
_ENDS_IN_WHOLE_BYTES = re.compile(r"(?:##.|[^#]#|\s)(?:[0-9A-Fa-f]{2})+\s*[RT]?$")
# The types of TRC line that python-can skips by design: bus status, errors, user events and CAN XL.
_TRC_SKIPPED_TYPES = {"FFFFFFFF", "Warng", "Error", "ST", "EC", "ER", "EV", "PE", "OF", "EN", "XL"}
_BLF_CONTAINER_HEADER_BYTES = 32
_SOURCES = "|".join(OWN_SOURCES)
_SOURCE_MARK_WITHIN = 1024  # characters from the start of the content
_MAX_STEP_BACK_S = 1.0  # loggers buffer channels and directions separately


@dataclass(frozen=True)
class Frames:
    """The frames of a CAN log, sorted by time."""

    messages: list["Message"]
    time_s: Values
    started: str | None
    source: str
    notes: list[str]

    def by_channel(self) -> dict[str, list[int]]:
        """Return the indices of each channel's frames."""
        rows: dict[str, list[int]] = {}
        for row, message in enumerate(self.messages):
            rows.setdefault(str(message.channel), []).append(row)
        return rows


def is_blf(raw: bytes) -> bool:
    return raw.startswith(b"LOGG") and b"\0" in raw[:8]


def text_format_of(text: str) -> str | None:
    """Return the format of a CAN log, or None for other text. The content decides, since `.log` could be anything."""
    start, flags = text[:4096], re.IGNORECASE | re.MULTILINE
    return next((name for name, signature in _TEXT_SIGNATURES.items() if re.search(signature, start, flags)), None)


def read_frames(path: Path, content: str | bytes, kind: str) -> Frames:
    """Parse a CAN log in the format `kind`, and leave out its error frames. Raises ConfigError and FileError."""
    notes: list[str] = []
    parsed = _parse_blf(content, notes) if isinstance(content, bytes) else _parse_text(path, content, kind, notes)
    messages = [message for message in parsed if not message.is_error_frame]
    if len(messages) < len(parsed):
        notes.append(f"Error frames are left out: {len(parsed) - len(messages)} of them.")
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
        raise ConfigError("has times relative to the previous frame, as `candump -td` writes them. Use `candump -l`.")
    order = np.argsort(stamps_s, kind="stable")
    time_s, started = from_unix(stamps_s[order])
    return Frames([messages[row] for row in order], time_s, started, _source(content, kind, messages), notes)


def _parse_blf(raw: bytes, notes: list[str]) -> list["Message"]:
    import can

    messages: list[Message] = []
    try:
        with can.BLFReader(io.BytesIO(raw)) as reader:
            is_truncated = reader.file_size > len(raw)
            with contextlib.suppress(struct.error) if is_truncated else contextlib.nullcontext():
                messages.extend(reader)
    except Exception as error:  # python-can raises many exception types for bytes that it cannot read
        raise ConfigError(f"is a BLF file that is damaged after {len(messages)} frames. Copy it again.") from error
    if is_truncated:
        notes.append("The file is cut off. The frames before the cut are read.")
    return messages


class _NumberedLines(io.StringIO):
    """A text file that counts the lines read from it, because python-can's errors give no line number."""

    def __init__(self, lines: list[str]) -> None:
        super().__init__()
        self._lines, self.number = lines, 0

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        while self.number < len(self._lines):
            self.number += 1
            yield self._lines[self.number - 1]


def _parse_text(path: Path, text: str, kind: str, notes: list[str]) -> list["Message"]:
    import can

    lines = text.split("\n")
    if kind == "candump":
        lines = [_to_candump_log_line(line) for line in lines]
    file = _NumberedLines(lines)
    reader = {"candump": can.CanutilsLogReader, "ASC": can.ASCReader, "TRC": can.TRCReader}[kind](file)
    by_line: dict[int, Message] = {}
    try:
        for message in reader:
            by_line[file.number] = message
        bad_line = _first_damaged_trc_line(lines, by_line) if kind == "TRC" else None
    except Exception:  # python-can raises many exception types for text that it cannot read
        bad_line = file.number
    messages = list(by_line.values())
    if bad_line and (bad_line < len(lines) or not messages):
        fix = "Correct or delete that line."
        if kind == "candump" and not messages:
            fix = "Record with `candump -l`, which writes times."
        shown = lines[bad_line - 1].strip()[:60]
        raise FileError(f"{path}:{bad_line}: {shown!r} is not a frame of a {kind} log. {fix}")
    if is_last_frame_truncated := len(lines) in by_line and _is_truncated(lines[-1], messages):
        messages.pop()
    if bad_line or is_last_frame_truncated:
        notes.append(f"The last line, {len(lines)}, is cut off, and is left out.")
    if isinstance(reader, can.ASCReader):
        if reader.timestamps_format == "relative":  # python-can would take each interval for a time
            raise ConfigError("has `timestamps relative`. Save it again with absolute time stamps.")
        start_s = _asc_start_s(lines)
        for message in messages:
            message.timestamp += start_s
    return messages


def _first_damaged_trc_line(lines: list[str], frames_by_line: dict[int, "Message"]) -> int | None:
    """Find a line that python-can skipped because it lacks columns, which it reports only in its own log."""
    for number, line in enumerate(lines, 1):
        is_skipped = number not in frames_by_line and line.lstrip()[:1].isdigit()
        if is_skipped and _TRC_SKIPPED_TYPES.isdisjoint(line.split()[1:4]):
            return number
    return None


def _is_truncated(line: str, messages: list["Message"]) -> bool:
    """Whether a last line without a line end stops inside a byte, or has fewer bytes than earlier frames of its id."""
    *earlier, last = messages
    usual = max((len(other.data) for other in earlier if other.arbitration_id == last.arbitration_id), default=8)
    return len(last.data) < usual or not _ENDS_IN_WHOLE_BYTES.search(line)


def _to_candump_log_line(line: str) -> str:
    """Convert a line that `candump -ta` prints to the format of `candump -l`, and blank a comment."""
    if line.startswith("#"):
        return ""
    if "[" not in line or not (fields := _CANDUMP_SCREEN_LINE.fullmatch(line)):
        return line
    stamp, channel, identifier, length, data = fields.groups()
    payload = "R" if data.startswith("remote") else ("#0" if len(length) == 2 else "") + data.replace(" ", "")
    return f"{stamp} {channel} {identifier}#{payload}"


def _asc_start_s(lines: list[str]) -> float:
    """Return the Unix time at which an ASC log starts, or 0 if its date is missing or in an unknown language.

    The date is parsed apart from the frames, because python-can reads no frame after a date that it cannot parse.
    """
    import can

    header = "\n".join(lines[:20])
    found = re.search(r"(?im)^begin triggerblock (\w+ .+)", header) or re.search(r"(?im)^\s*date\s+(.+)", header)
    reader = can.ASCReader(io.StringIO(f"date {found[1]}" if found else ""), relative_timestamp=False)
    with contextlib.suppress(ValueError):
        list(reader)
    return reader.start_time


def _source(content: str | bytes, kind: str, messages: list["Message"]) -> str:
    """Return the source that one of twinrig's own exports states, or `imported` for any other log."""
    if kind == "candump":
        channels = {str(message.channel) for message in messages}
        return source_of(name[1] for channel in channels if (name := re.fullmatch(rf"({_SOURCES})\d+", channel)))
    start = _blf_start(content) if isinstance(content, bytes) else content[:_SOURCE_MARK_WITHIN]
    return source_of(re.findall(f"{SOURCE_MARK}({_SOURCES})", start))


def _blf_start(raw: bytes) -> str:
    """Return the start of a BLF file's first container, because python-can's reader skips text markers."""
    offset = raw.find(b"LOBJ") + _BLF_CONTAINER_HEADER_BYTES
    start = raw[offset : offset + 2**16]
    with contextlib.suppress(zlib.error):  # the container may be uncompressed
        start = zlib.decompressobj().decompress(start, _SOURCE_MARK_WITHIN)
    return start[:_SOURCE_MARK_WITHIN].decode("latin-1")
