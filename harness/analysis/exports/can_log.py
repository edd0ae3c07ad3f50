"""Exports the frames that were on a run's CAN links, as BLF, ASC or a candump log."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from twinrig.analysis.exports.tables import started_s
from twinrig.analysis.judge.frame_log import NEVER_SENT
from twinrig.analysis.run import Run
from twinrig.config.document import Document
from twinrig.config.registry import plugins
from twinrig.record import streams
from twinrig.util.errors import FileError

SOURCE_MARK = "twinrig source: "
_TIMING = ("rig_time", "delay", "link", "direction", "fate")
_FIELDS = {
    "arbitration_id": "id",
    "is_extended_id": "extended",
    "is_remote_frame": "remote",
    "is_fd": "fd",
    "bitrate_switch": "bit_rate_switch",
    "data": "data",
}


def write_bus_log(run: Run, path: Path) -> int:
    import can

    links, begins_s, count = _can_links(run), math.floor(started_s(run)), 0
    # A log has no comments, so the interface's name gives the source.
    channels = {link: f"{run.source}{n}" if path.suffix == ".log" else n for n, link in enumerate(links)}
    writer: Any = {".blf": can.BLFWriter, ".asc": can.ASCWriter, ".log": can.CanutilsLogWriter}[path.suffix](path)
    with writer:
        if path.suffix == ".asc":
            writer.file.write(f"// {SOURCE_MARK}{run.source}\n")
        if path.suffix != ".log":  # on a whole second, which both headers hold exactly
            writer.log_event(SOURCE_MARK + run.source, begins_s)
        for frames in _in_order_of_time(run, links):
            for frame in frames.to_pylist():
                fields = {field: frame[column] for field, column in _FIELDS.items()}
                is_rx, channel = frame["direction"] != "command", channels[frame["link"]]
                writer.on_message_received(can.Message(frame["unix_s"], is_rx=is_rx, channel=channel, **fields))
            count += frames.num_rows
    if not count:
        raise FileError(f"{run.path}: has no CAN frames. Export its frames with --frames, to .csv or .parquet.")
    return count


def _can_links(run: Run) -> list[str]:
    described = Document.read(run.path / "rig.yaml").tree.get("links", {})
    # An interface that is not one of ours is one of python-can's.
    serial = [name for name, point in plugins("links").items() if point.load().carries != "can"]
    used = [name for name in run.record.plan.link_names if name in described]
    return [name for name in used if described[name].get("interface") not in serial]


def _on_the_wire(run: Run, links: list[str], columns: list[str]) -> Iterator[Any]:
    """Yield pieces of the log, with `unix_s`. Faults act on commands before the wire, and on feedback after it."""
    for piece in run.record.frame_stream.pieces(columns):
        is_command = streams.is_among(piece, "direction", ["command"])
        was_sent = ~(is_command & streams.is_among(piece, "fate", NEVER_SENT))
        delays_s = np.where(is_command, streams.column_values(piece, "delay"), 0.0)
        timed = streams.with_floats(
            piece, "unix_s", started_s(run) + streams.column_values(piece, "rig_time") + delays_s
        )
        yield streams.take(timed, np.flatnonzero(was_sent & streams.is_among(piece, "link", links)))


def _unix_s(frames: Any) -> NDArray[np.float64]:
    return streams.column_values(frames, "unix_s")


def _in_order_of_time(run: Run, links: list[str]) -> Iterator[Any]:
    """Yield the frames sorted by time, holding one back only while a later piece has an earlier one."""
    earliest_s = [_unix_s(piece).min(initial=np.inf) for piece in _on_the_wire(run, links, [*_TIMING])]
    to_come_s = np.minimum.accumulate([np.inf, *earliest_s[:0:-1]])[::-1]
    held: list[Any] = []
    for piece, until_s in zip(_on_the_wire(run, links, [*_TIMING, *_FIELDS.values()]), to_come_s, strict=True):
        frames = pa.concat_tables([*held, piece])
        order = np.argsort(_unix_s(frames), kind="stable")
        due = np.count_nonzero(_unix_s(frames) <= until_s)
        held = [streams.take(frames, order[due:])]
        yield streams.take(frames, order[:due])
