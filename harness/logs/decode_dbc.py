"""Decoding of a CAN log with a DBC file. Signals are named MESSAGE.SIGNAL, and keep the file's units."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from twinrig.formats.dbc import read_dbc
from twinrig.formats.headings import Heading, read_heading
from twinrig.logs.can_log import Frames
from twinrig.logs.log import Samples
from twinrig.util.errors import ConfigError, FileError

if TYPE_CHECKING:
    from cantools.database.can import Database, Message

_MAX_IDS_LISTED = 8


def decode_by_dbc(frames: Frames, dbc: Path, notes: list[str]) -> list[Samples]:
    """Return the signals in the frames, and add notes on frames that are left out. Raises ConfigError."""
    known = {(message.frame_id, message.is_extended_frame): message for message in _load(dbc).messages}
    rows_of: dict[tuple[int, bool, str], list[int]] = defaultdict(list)
    for row, frame in enumerate(frames.messages):
        if not frame.is_remote_frame:
            rows_of[frame.arbitration_id, frame.is_extended_id, str(frame.channel)].append(row)
    channels = Counter(key[:2] for key in rows_of)
    columns, unknown = [], Counter[int]()
    for (identifier, is_extended, channel), rows in sorted(rows_of.items()):
        if message := known.get((identifier, is_extended)):
            prefix = f"{channel}." if channels[identifier, is_extended] > 1 else ""
            columns += _decode(frames, rows, message, prefix + message.name, notes)
        else:
            unknown[identifier] += len(rows)
    listed = ", ".join(f"{identifier:#x}" for identifier in list(unknown)[:_MAX_IDS_LISTED])
    listed += ", and more" if len(unknown) > _MAX_IDS_LISTED else ""
    if not columns:
        ids = f" Its ids are {listed}." if unknown else ""
        raise ConfigError(f"has no frame that {dbc} describes.{ids} Give the DBC file of this bus.")
    if unknown:
        notes.append(f"Frames that {dbc.name} does not describe are left out: {unknown.total()}, with ids {listed}.")
    return columns


def _load(dbc: Path) -> "Database":
    try:
        database: Database = read_dbc(dbc)
    except ConfigError as error:
        raise FileError(f"{dbc}: {error}") from error
    return database


def _decode(frames: Frames, rows: list[int], message: "Message", name: str, notes: list[str]) -> list[Samples]:
    import cantools

    payloads: dict[bytes, int] = {}  # most frames repeat, so each distinct payload is decoded once
    payload_of_row = np.array([payloads.setdefault(bytes(frames.messages[row].data), len(payloads)) for row in rows])
    decoded: list[Mapping[str, object]] = []
    for payload in payloads:
        try:
            decoded.append(message.decode_simple(payload, decode_choices=False))
        except (cantools.database.errors.Error, ValueError):
            decoded.append({})
    if message.signals and (failed := np.array([not values for values in decoded])[payload_of_row].sum()):
        notes.append(
            f"Frames of {name} that are too short, or of an unknown multiplexer value, are left out: {failed}."
        )
    columns = []
    for signal in message.signals:
        values = np.array([found.get(signal.name, np.nan) for found in decoded], np.float64)[payload_of_row]
        text = f"{name}.{signal.name}"
        heading = Heading(text, text, read_heading(text, (signal.unit or "").strip()).unit)
        if not np.isnan(values).all():
            columns.append(Samples(heading, np.array(rows), values))
    return columns
