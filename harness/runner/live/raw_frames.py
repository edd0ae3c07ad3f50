"""Raw CAN frames that a Python test sends or waits for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.frame_log import Unjudged, choose_bus
from twinrig.graph.faults.wiring import choose_axis
from twinrig.loop.io.frames import NO_INDEX, Direction, Disposition, Flag, FrameClass, Message, stamps_s
from twinrig.loop.layout import Row
from twinrig.loop.procedure import Procedure, Until
from twinrig.loop.program import RUN_ROWS
from twinrig.record.events import TestRequest, Waited
from twinrig.runner.session import Session
from twinrig.schema.frame_check import MAX_ID
from twinrig.util.errors import ConfigError

MAX_STANDARD_ID = 0x7FF
_FD_LENGTHS = (*range(9), 12, 16, 20, 24, 32, 48, 64)


@dataclass(frozen=True)
class Frame:
    id: int
    data: bytes
    time_s: float  # from the first running tick
    stamps: str  # the source of that time: "kernel" or "tick"
    link: str
    extended: bool
    remote: bool
    fd: bool
    _number: int = field(repr=False, compare=False)  # in the log


def check_id(frame_id: object) -> None:
    if not isinstance(frame_id, int) or isinstance(frame_id, bool) or not 0 <= frame_id <= MAX_ID:
        raise ValueError(f"the id is {frame_id!r}; it must be a whole number from 0 to {MAX_ID:#x}")


def check_data(data: Any) -> bytes:
    if isinstance(data, int | str):
        raise TypeError(f"the data is {data!r}; it must be bytes, such as bytes.fromhex('01 FF') or [1, 255]")
    return bytes(data)


def make_message(frame_id: int, data: Any, extended: bool | None, remote: bool, fd: bool) -> Message:
    check_id(frame_id)
    content = check_data(data)
    if extended is False and frame_id > MAX_STANDARD_ID:
        raise ValueError(f"the id {frame_id:#x} does not fit a standard frame. Leave `extended` out")
    if remote and (content or fd):
        raise ValueError("a remote frame has no data, and CAN FD has no remote frames")
    if len(content) not in (_FD_LENGTHS if fd else range(9)):
        raise ValueError(f"{len(content)} bytes do not fit. A frame has up to 8, or with fd=True {_FD_LENGTHS[9:]}")
    is_extended = bool(extended) or frame_id > MAX_STANDARD_ID
    return Message(frame_id, content, Flag.EXTENDED * is_extended + Flag.REMOTE * bool(remote) + Flag.FD * bool(fd))


class RawBus:
    """The link of one axis, in a run in progress."""

    def __init__(self, session: Session, axis: str | None, side: str | None) -> None:
        self._session, self._instance, parts = session, session.instance, session.graph.parts
        try:
            self._name = choose_bus(session.plan, choose_axis(axis, parts.axes), side)
        except ConfigError as error:
            raise ValueError(f"the axis {error}") from None
        except Unjudged as reason:
            raise ValueError(str(reason)) from None
        self._link, self._bus = parts.links[self._name], (session.plan.buses or {})[self._name]
        self._received_directions = [Direction[direction.upper()] for direction in self._bus.received_directions]

    def send(self, message: Message) -> Frame:
        self._check_may_send(message)
        session, instance, outbox = self._session, self._instance, self._link.outbox
        first, found = instance.frames.written, list[Frame]()

        def send() -> Procedure[None]:
            nonlocal first
            first = instance.frames.written
            instance.request_frame(outbox, message)
            yield Until(lambda: not instance.has_pending_requests, math.inf)
            taken_at_tick = instance.header.tick  # or in the one before
            yield Until(lambda: instance.header.tick > taken_at_tick or is_logged(), math.inf)

        def is_logged() -> bool:
            frames = instance.frames.since(first)
            is_raw = (
                (frames["role"] == FrameClass.OTHER)
                & (frames["axis"] == NO_INDEX)
                & (frames["disposition"] != Disposition.UNSENT)
            )
            is_raw &= (frames["link"] == self._link.number) & ~np.isin(frames["direction"], self._received_directions)
            numbers = [n for n in np.flatnonzero(is_raw) if Message.from_frame(frames[n]) == message]
            found[:] = [self._frame(frames, int(n), first) for n in numbers]
            return bool(found)

        if session.is_running:
            task = session.executor.procedures.add(send())  # only the sequencer's thread may post requests
            session.advance(lambda: task.done)
        if not is_logged():
            reason = f"{self._name} did not accept it" if session.is_running else "the run is not running"
            raise RuntimeError(f"the frame {message.id:#x} was not sent: {reason}")
        session.writer.add_event(TestRequest(what=f"the frame {message.id:#x} on {self._name}", time_s=found[0].time_s))
        return found[0]

    def wait_for(
        self, frame_id: int, matches: Callable[[Frame], bool], described: str, after: Frame | None, timeout_s: float
    ) -> Frame | None:
        """Wait for a matching frame from another node, as it was before any fault changed it."""
        session, instance, ring = self._session, self._instance, self._instance.frames
        cursor, deadline_s = after._number + 1 if after else ring.written, (session.time_s or 0.0) + timeout_s
        if ring.written - cursor > ring.header.capacity // 2:
            raise ValueError("`after` is too long ago. Look in the finished run's `frames` instead")
        found = list[Frame]()

        def scan_new_frames() -> bool:
            nonlocal cursor
            frames, first = ring.since(cursor), cursor
            cursor += len(frames)
            end_s = min(deadline_s, math.inf if session.is_running else session.time_s or 0.0)
            is_match = (frames["id"] == frame_id) & (frames["link"] == self._link.number)
            is_match &= np.isin(frames["direction"], self._received_directions)
            is_match &= frames["time_ns"] / 1e9 - self._started_s <= end_s + 1e-9
            seen = (self._frame(frames, int(index), first) for index in np.flatnonzero(is_match))
            found.extend(f for f in seen if not (after and f.time_s < after.time_s) and matches(f))
            return bool(found)

        session.advance(scan_new_frames, deadline_s)
        if scan_new_frames() or session.is_running or not instance[RUN_ROWS[Row.TRIP]]:
            time_s, condition = found[0].time_s if found else session.time_s, f"{described} on {self._name}"
            session.writer.add_event(Waited(condition=condition, time_s=time_s or 0.0, met=bool(found), frame=frame_id))
        return found[0] if found else None

    @property
    def _started_s(self) -> float:
        return self._instance.header.start_tick * self._instance.period_s

    def _frame(self, frames: NDArray[Any], index: int, first: int) -> Frame:
        message, tick_s = Message.from_frame(frames[index]), frames["time_ns"][index] / 1e9
        stamp_s = stamps_s(frames[index : index + 1])[0] if self._bus.may_stamp else math.nan
        stamps, time_s = ("tick", tick_s) if math.isnan(stamp_s) else ("kernel", stamp_s)
        extended, remote, fd = (bool(message.flags & flag) for flag in (Flag.EXTENDED, Flag.REMOTE, Flag.FD))
        time_s = round(float(time_s) - self._started_s, 9)
        return Frame(message.id, message.data, time_s, stamps, self._name, extended, remote, fd, first + index)

    def _check_may_send(self, message: Message) -> None:
        rig, name = self._session.graph.rig, self._name
        if self._link.is_observed:
            raise ValueError(f"twinrig only listens on {name}, and sends nothing there")
        if rig.links[name].carries != "can":
            raise ValueError(f"{name} is a serial line, where every byte is the drive's protocol. Raw frames need CAN")
        if message.flags & Flag.FD and not rig.links[name].carries_fd:
            raise ValueError(f"{name} carries classic CAN only. Leave `fd` out")
        # Also the axes that this run does not use: nothing would stop one of those.
        for axis, keys in rig.axes.items():
            if keys.link == name and keys.role != "served" and keys.owns_frame(message):
                raise ValueError(
                    f"the id {message.id:#x} belongs to the protocol of {axis}, and a raw frame would bypass the rig's "
                    "limits. Use `command` with a manual policy, `read_parameter` or `write_parameter`"
                )
