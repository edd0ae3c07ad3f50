"""Which frames of a message were on a bus, and when, as far as the frame log can tell."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.temporal import EPSILON_S, Values
from twinrig.record import streams
from twinrig.record.reader import RunFolder

NEVER_SENT = ("dropped", "unsent")  # fates
_COLUMNS = ("rig_time", "link", "direction", "role", "id", "extended", "remote", "data", "fate", "delay", "stamp")


class Unjudged(Exception):
    """Why the log cannot answer."""


@dataclass(frozen=True)
class Sightings:
    """Frames in the order of the log. Times count from the first running tick."""

    numbers: NDArray[np.intp]  # in the log
    ticks_s: Values  # of the tick that read or wrote it
    stamps_s: Values  # NaN where there is none
    late_s: Values  # how long after its time that tick ended
    padded: NDArray[np.uint8]  # a row of bytes for each
    lengths: NDArray[np.uint8]
    is_extended: bool = False

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def data(self) -> list[bytes]:
        return [row[:length].tobytes() for row, length in zip(self.padded, self.lengths, strict=True)]

    def only(self, chosen: NDArray[np.bool_]) -> "Sightings":
        """Nothing is copied if they are all in a row, as those of a window nearly always are."""
        rows = np.flatnonzero(chosen)
        kept = slice(rows[0], rows[-1] + 1) if len(rows) and rows[-1] - rows[0] == len(rows) - 1 else rows
        times = self.ticks_s[kept], self.stamps_s[kept], self.late_s[kept]
        return Sightings(self.numbers[kept], *times, self.padded[kept], self.lengths[kept], self.is_extended)

    def are_between(self, start_s: float, end_s: float) -> NDArray[np.bool_]:
        return (self.ticks_s >= start_s - EPSILON_S) & (self.ticks_s <= end_s + EPSILON_S)

    def between(self, start_s: float, end_s: float) -> "Sightings":
        return self.only(self.are_between(start_s, end_s))


def choose_bus(plan: Mapping[str, Any], axis: str | None, side: str | None) -> str:
    """Raises Unjudged. Where a controller outside has the axis, its side is the usual one."""
    if "buses" not in plan:
        raise Unjudged("the run does not say which axis was on which link. Run it again")
    axis = axis or next(iter(plan["axes"]), "")
    sides = {bus["side"]: name for name, bus in plan["buses"].items() if axis in bus["axes"]}
    if not sides:
        raise Unjudged(f"{axis} has no wire on this rig. Use a rig with a link, such as with --as lockstep")
    if side and side not in sides:
        raise Unjudged(f"{axis} has no link on the {side}'s side. Leave `side` out")
    return str(sides.get(side or "controller") or sides["drive"])


def _was_sent_in_the_test(frames: Any, started_s: float) -> NDArray[np.bool_]:
    is_early = streams.column_values(frames, "rig_time") <= started_s + EPSILON_S  # arming's last leave in tick 0
    is_arming = streams.is_among(frames, "role", ["setup"]) & is_early
    return ~(streams.is_among(frames, "fate", NEVER_SENT) | streams.is_among(frames, "role", ["stop"]) | is_arming)


def _on_the_wire(
    record: RunFolder, link: str, message: Mapping[str, Any], direction: str | None
) -> Iterator[dict[str, NDArray[Any]]]:
    """Columns of the message's frames, for each piece of the log."""
    log, first = record.frame_stream, 0
    for piece in log.pieces([name for name in _COLUMNS if name in log.schema.names]):
        is_message = streams.column_values(piece, "id", np.int32) == message["id"]
        is_message &= streams.column_values(piece, "remote", bool) == message["remote"]
        rows = np.flatnonzero(is_message)
        frames = streams.take(piece, rows)
        is_heard = streams.is_among(frames, "direction", record.plan["buses"][link]["heard"])
        is_extended = streams.column_values(frames, "extended", bool)
        kept = streams.is_among(frames, "link", [link]) & (is_heard | _was_sent_in_the_test(frames, record.started_s))
        if direction:
            kept &= streams.is_among(frames, "direction", [direction])
        if message["extended"] is not None:
            kept &= is_extended == message["extended"]
        due_s = streams.column_values(frames, "rig_time") + streams.column_values(frames, "delay") * ~is_heard
        has_stamps = "stamp" in frames.column_names
        stamps_s = streams.column_values(frames, "stamp") if has_stamps else np.full(len(rows), np.nan)
        found = {"numbers": first + rows, "due_s": due_s - record.started_s, "stamps_s": stamps_s - record.started_s}
        found |= {"is_heard": is_heard, "is_extended": is_extended}
        found["padded"], found["lengths"] = streams.padded_bytes(frames, "data")
        yield {name: column[kept] for name, column in found.items()}
        first += piece.num_rows


def _joined(pieces: list[dict[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
    width = max(piece["padded"].shape[1] for piece in pieces)
    for piece in pieces:
        piece["padded"] = np.pad(piece["padded"], ((0, 0), (0, width - piece["padded"].shape[1])))
    return {name: np.concatenate([piece.pop(name) for piece in pieces]) for name in list(pieces[0])}


def sightings(record: RunFolder, link: str, message: Mapping[str, Any], direction: str | None) -> Sightings:
    """Faults act on what twinrig sends before the wire, and on what it hears after it."""
    found, running = _joined(list(_on_the_wire(record, link, message, direction))), record.running
    times, due_s = running["time"], found["due_s"]
    ticks = np.minimum(np.searchsorted(times, due_s - EPSILON_S), len(times) - 1)  # a frame waits for the next tick
    is_inside = (due_s >= times[0]) & (due_s <= times[-1] + EPSILON_S)
    is_heard, is_extended = found["is_heard"][is_inside], found["is_extended"][is_inside]
    if is_heard.any() and not is_heard.all():
        raise Unjudged(f"{message['label']} goes both ways on {link}. Choose one with `direction`")
    if is_extended.any() and not is_extended.all():
        raise Unjudged(f"{message['label']} is both a standard and an extended id on {link}. Choose with `extended`")
    return Sightings(
        found["numbers"],
        np.where(is_inside, times[ticks], due_s),
        found["stamps_s"],
        (running["tick.late"] + running["tick.work"])[ticks],
        found["padded"],
        found["lengths"],
        bool(is_extended.any()),
    ).between(-np.inf, times[-1])
