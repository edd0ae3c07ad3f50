"""Reads a log that was made elsewhere: CSV, or CAN frames with something to decode them by."""

import os
from pathlib import Path

import numpy as np

from twinrig.logs.can_log import can_format_of, read_frames
from twinrig.logs.csv_log import read_csv_log
from twinrig.logs.decode_dbc import decode_by_dbc
from twinrig.logs.log import Decoding, Log, Timeline, Values, describe_gaps
from twinrig.util.errors import ConfigError, FileError

__all__ = ["Decoding", "Log", "read_log"]


def read_log(
    path: str | os.PathLike[str],
    *,
    time_column: str | None = None,
    time_unit: str | None = None,
    decoding: Decoding = Decoding(),  # noqa: B008 (it is frozen)
) -> Log:
    """The time options are for CSV, and `decoding` for CAN. Raises FileError if the file is ambiguous or unreadable."""
    path = Path(path)
    try:
        if kind := can_format_of(path):
            return _read_can_log(path, kind, decoding)
        if path.suffix.lower() in (".blf", ".trc") and path.is_file():
            raise ConfigError(f"is not the {path.suffix[1:].upper()} log that its name says. Copy or save it again.")
        return read_csv_log(path, time_column, time_unit)
    except ConfigError as problem:
        words = str(problem).replace(f" in {path}.", ".").replace(f"{path}:", "line ")
        raise FileError(f"{path}: {words}") from None


def _read_can_log(path: Path, kind: str, decoding: Decoding) -> Log:
    if bool(decoding.dbc) == bool(decoding.rig):
        raise ConfigError(
            f"is a CAN log ({kind}), which needs one thing to decode it by. Give --dbc FILE or --rig RIG."
        )
    if decoding.axis and not decoding.rig:
        raise ConfigError(f"is decoded by a DBC file, which has no axes. Leave out --axis {decoding.axis}.")
    frames = read_frames(path, kind)
    notes = list(frames.notes)
    if decoding.rig:
        from twinrig.logs.decode_driver import decode_by_driver  # it brings in the tick

        columns = decode_by_driver(frames, decoding.rig, decoding.axis, notes)
    else:
        columns = decode_by_dbc(frames, Path(decoding.dbc or ""), notes)
    used = np.unique(np.concatenate([column.rows for column in columns]))
    timeline = Timeline.merging(frames.time_s[used])
    if len(timeline.time_s) < 2:
        raise ConfigError("has frames that can be decoded at only one time, and a log needs two or more.")
    notes += describe_gaps(timeline.time_s)

    def read(index: int) -> Values:
        return timeline.place(columns[index].values, np.searchsorted(used, columns[index].rows))

    return Log(path, timeline.time_s, frames.started, frames.source, notes, [c.heading for c in columns], read)
