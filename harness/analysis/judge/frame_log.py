"""Selects from the frame log the frames of one message that were on a bus, with their times."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.temporal import EPSILON_S, Values
from twinrig.record import streams
from twinrig.record.plan import PlannedMessage, RunPlan
from twinrig.record.reader import RunFolder

NEVER_SENT = ("dropped", "unsent")  # dispositions
_COLUMNS = ("rig_time", "link", "direction", "role", "id", "extended", "remote", "data", "fate", "delay", "stamp")


class Unjudged(Exception):
    """The frame log cannot decide a check. The message says why."""


@dataclass(frozen=True)
class LoggedFrames:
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

    def only(self, chosen: NDArray[np.bool_]) -> "LoggedFrames":
        """Return the chosen frames. Nothing is copied if they are consecutive, as those of a window usually are."""
        rows = np.flatnonzero(chosen)
        kept = slice(rows[0], rows[-1] + 1) if len(rows) and rows[-1] - rows[0] == len(rows) - 1 else rows
        times = self.ticks_s[kept], self.stamps_s[kept], self.late_s[kept]
        return LoggedFrames(self.numbers[kept], *times, self.padded[kept], self.lengths[kept], self.is_extended)

    def are_between(self, start_s: float, end_s: float) -> NDArray[np.bool_]:
        return (self.ticks_s >= start_s - EPSILON_S) & (self.ticks_s <= end_s + EPSILON_S)

    def between(self, start_s: float, end_s: float) -> "LoggedFrames":
        return self.only(self.are_between(start_s, end_s))


def choose_bus(plan: RunPlan, axis: str | None, side: str | None) -> str:
    """Return the link of an axis; by default the external controller's side, if it has one. Raises Unjudged."""
    if plan.buses is None:
        raise Unjudged("the run does not say which axis was on which link. Run it again")
    axis = axis or next(iter(plan.axes), "")
    sides = {bus.side: name for name, bus in plan.buses.items() if axis in bus.axes}
    if not sides:
        raise Unjudged(f"{axis} has no wire on this rig. Use a rig with a link, such as with --as lockstep")
    if side and side not in sides:
        raise Unjudged(f"{axis} has no link on the {side}'s side. Leave `side` out")
    return sides.get(side or "controller") or sides["drive"]


def _was_sent_in_the_test(frames: streams.Table, started_s: float) -> NDArray[np.bool_]:
    is_early = (
        streams.column_values(frames, "rig_time") <= started_s + EPSILON_S
    )  # the last frames of arming are sent in tick 0
    is_arming = streams.is_among(frames, "role", ["setup"]) & is_early
    return ~(streams.is_among(frames, "fate", NEVER_SENT) | streams.is_among(frames, "role", ["stop"]) | is_arming)


def _on_the_wire(
    record: RunFolder, link: str, message: PlannedMessage, direction: str | None
) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield the columns of the message's frames, for each piece of the log."""
    log, first = record.frame_stream, 0
    for piece in log.pieces([name for name in _COLUMNS if name in log.schema.names]):
        is_message = streams.column_values(piece, "id", np.int32) == message.id
        is_message &= streams.column_values(piece, "remote", bool) == message.remote
        rows = np.flatnonzero(is_message)
        frames = streams.take(piece, rows)
        is_received = streams.is_among(frames, "direction", (record.plan.buses or {})[link].received_directions)
        is_extended = streams.column_values(frames, "extended", bool)
        kept = streams.is_among(frames, "link", [link]) & (
            is_received | _was_sent_in_the_test(frames, record.started_s)
        )
        if direction:
            kept &= streams.is_among(frames, "direction", [direction])
        if message.extended is not None:
            kept &= is_extended == message.extended
        due_s = streams.column_values(frames, "rig_time") + streams.column_values(frames, "delay") * ~is_received
        has_stamps = "stamp" in frames.column_names
        stamps_s = streams.column_values(frames, "stamp") if has_stamps else np.full(len(rows), np.nan)
        found = {"numbers": first + rows, "due_s": due_s - record.started_s, "stamps_s": stamps_s - record.started_s}
        found |= {"is_received": is_received, "is_extended": is_extended}
        found["padded"], found["lengths"] = streams.padded_bytes(frames, "data")
        yield {name: column[kept] for name, column in found.items()}
        first += piece.num_rows


def _joined(pieces: list[dict[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
    width = max(piece["padded"].shape[1] for piece in pieces)
    for piece in pieces:
        piece["padded"] = np.pad(piece["padded"], ((0, 0), (0, width - piece["padded"].shape[1])))
    return {name: np.concatenate([piece.pop(name) for piece in pieces]) for name in list(pieces[0])}


def frames_of(record: RunFolder, link: str, message: PlannedMessage, direction: str | None) -> LoggedFrames:
    """Return a message's frames as they were on the wire: sent ones after the faults, received ones before them."""
    found, running = _joined(list(_on_the_wire(record, link, message, direction))), record.running
    times, due_s = running["time"], found["due_s"]
    ticks = np.minimum(np.searchsorted(times, due_s - EPSILON_S), len(times) - 1)  # a frame waits for the next tick
    is_inside = (due_s >= times[0]) & (due_s <= times[-1] + EPSILON_S)
    is_received, is_extended = found["is_received"][is_inside], found["is_extended"][is_inside]
    if is_received.any() and not is_received.all():
        raise Unjudged(f"{message.label} goes both ways on {link}. Choose one with `direction`")
    if is_extended.any() and not is_extended.all():
        raise Unjudged(f"{message.label} is both a standard and an extended id on {link}. Choose with `extended`")
    return LoggedFrames(
        found["numbers"],
        np.where(is_inside, times[ticks], due_s),
        found["stamps_s"],
        (running["tick.late"] + running["tick.work"])[ticks],
        found["padded"],
        found["lengths"],
        bool(is_extended.any()),
    ).between(-np.inf, times[-1])
