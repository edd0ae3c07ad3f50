"""The entry point for reading a log: a CSV file, or a CAN log with a DBC file or a rig to decode it."""

import os
from pathlib import Path

import numpy as np

from twinrig.logs.can_log import is_blf, read_frames, text_format_of
from twinrig.logs.csv_log import read_csv_log
from twinrig.logs.decode_dbc import decode_by_dbc
from twinrig.logs.log import Decoding, Log, Timeline, Values, describe_gaps
from twinrig.util.errors import ConfigError, FileError
from twinrig.util.text import decode_text, read_bytes

__all__ = ["Decoding", "Log", "read_log"]


def read_log(
    path: str | os.PathLike[str],
    *,
    time_column: str | None = None,
    time_unit: str | None = None,
    decoding: Decoding = Decoding(),  # noqa: B008 (it is frozen)
) -> Log:
    """Read a CSV or CAN log. The time options apply to CSV, and `decoding` to CAN.

    Raises FileError if the file is ambiguous or unreadable.
    """
    path = Path(path)
    content = _read_content(path)
    try:
        if isinstance(content, bytes):
            return _read_can_log(path, content, "BLF", decoding)
        if kind := text_format_of(content):
            return _read_can_log(path, content, kind, decoding)
        if path.suffix.lower() in (".blf", ".trc"):
            raise ConfigError(f"is not a {path.suffix[1:].upper()} log, despite its name. Copy or save it again.")
        return read_csv_log(path, content, time_column, time_unit)
    except ConfigError as error:
        message = str(error).replace(f" in {path}.", ".").replace(f"{path}:", "line ")
        raise FileError(f"{path}: {message}") from None


def _read_content(path: Path) -> str | bytes:
    """Return the bytes of a BLF file, or the text of any other log."""
    raw = read_bytes(path)
    return raw if is_blf(raw) else decode_text(raw, path, "CSV or a CAN log")


def _read_can_log(path: Path, content: str | bytes, kind: str, decoding: Decoding) -> Log:
    if bool(decoding.dbc) == bool(decoding.rig):
        raise ConfigError(f"is a CAN log ({kind}), which must be decoded. Give either --dbc FILE or --rig RIG.")
    if decoding.axis and not decoding.rig:
        raise ConfigError(f"is decoded by a DBC file, which has no axes. Leave out --axis {decoding.axis}.")
    frames = read_frames(path, content, kind)
    notes = list(frames.notes)
    if decoding.rig:
        from twinrig.logs.decode_driver import decode_by_driver  # imports numba, which is slow

        columns = decode_by_driver(frames, decoding.rig, decoding.axis, notes)
    else:
        columns = decode_by_dbc(frames, Path(decoding.dbc or ""), notes)
    used = np.unique(np.concatenate([column.rows for column in columns]))
    timeline = Timeline.from_stamps(frames.time_s[used])
    if len(timeline.time_s) < 2:
        raise ConfigError("has decodable frames at only one time stamp, and a log needs two or more.")
    notes += describe_gaps(timeline.time_s)

    def read(index: int) -> Values:
        return timeline.align(columns[index].values, np.searchsorted(used, columns[index].rows))

    return Log(path, timeline.time_s, frames.started, frames.source, notes, [c.heading for c in columns], read)
