"""Frames, their queues, and the helpers that codecs use to fill and read them.

When a frame really came or left, where its port can tell. Faults know only the tick's time.
"""

import socket
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from twinrig.loop.jit.primitives import address_of, copy_bytes, float32_from_bits, float32_to_bits, record_at
from twinrig.loop.jit.structs import Array, Float32, Int8, Int16, Int32, Struct, view
from twinrig.loop.layout import Clock

SO_TIMESTAMPNS = 35
STAMP_RESOLUTION_NS = 10_000  # of carrying a stamp from the kernel's clock to the rig's


class FrameClass(IntEnum):
    OTHER = 0  # nobody's on this rig
    SETPOINT = 1
    POLL = 2  # one that may feed the drive's watchdog, so a command fault takes it too
    FEEDBACK = 3
    SETUP = 4  # this and those that follow are beyond the reach of faults
    STOP = 5
    QUERY = 6  # a poll that is known not to feed the watchdog


class Disposition(IntEnum):
    DELIVERED = 0
    DROPPED = 1
    STALE = 2
    UNSENT = 3  # the port was full or gone
    DELAYED = 4
    REORDERED = 5
    DUPLICATED = 6
    CORRUPTED = 7
    INJECTED = 8  # made by a fault
    BLOCKED = 9  # by a gateway


class Hazard(IntEnum):
    """Bits for the kinds of frame that a gateway blocks, unless the rig allows them."""

    NONE = 0
    BROADCAST = 1  # a command to every node
    RAISED_LIMIT = 2
    SAVE = 4  # also erasing, and new firmware
    REBOOT = 8
    READDRESS = 16  # a new node id or bit rate
    CONFIGURE = 32  # any other change of a setting
    UNKNOWN = 64  # one that may move the drive, and that twinrig cannot compare with the limits


class Direction(IntEnum):
    COMMAND = 0
    FEEDBACK = 1


class Flag(IntEnum):
    EXTENDED = 1
    REMOTE = 2
    FD = 4
    BIT_RATE_SWITCH = 8


MAX_FRAME_BYTES = 96  # a CAN FD frame, or a packet or line of a serial protocol
NOBODY = -1


class Frame(Struct):
    time_ns: int  # when it was made or received, on the rig's clock
    due_ns: int
    added_age_ns: int  # how much older a fault made its content
    policy_time_s: float
    id: Int32  # the CAN id; on a serial link, whatever tells kinds of message apart
    draw: Int32  # its index for random draws, which stays the same whatever frames faults add or remove
    waited_us: Int32  # how long it lay unread before `time_ns`, at most
    length: Int16
    flags: Int16
    axis: Int16
    fault: Int16
    link: Int16
    role: Int8  # a FrameClass
    disposition: Int8
    direction: Int8
    hazards: Int8  # set by a driver's `mark_hazards`, and cleared by the gateway's filter
    unused: Int16
    # When it came or left, counted from `time_ns`; 0 is unknown. Only a datagram port writes it, and other links
    # leave whatever the slot held before.
    stamp_after_s: Float32
    data: Annotated[Array[int], "u1", MAX_FRAME_BYTES]


class Queue(Struct):
    """`capacity` frames follow this header, and then a spare one that takes whatever does not fit."""

    count: int
    capacity: int
    overflow: int


class HostRequest(Struct):
    """From Python to the tick: put `frame` in the queue at the offset `queue`, or, if that is 0, `value` in `row`."""

    queue: int
    row: int
    value: float
    frame: Frame


FRAME_BYTES, QUEUE_BYTES = Frame.dtype.itemsize, Queue.dtype.itemsize
DATA_OFFSET = FRAME_BYTES - MAX_FRAME_BYTES


@dataclass(frozen=True)
class Message:
    """A frame as plain Python sees it."""

    id: int
    data: bytes = b""
    flags: int = 0

    @classmethod
    def from_frame(cls, frame: np.void) -> "Message":
        return cls(int(frame["id"]), frame["data"][: frame["length"]].tobytes(), int(frame["flags"]))

    def as_frame(self) -> Frame:
        """Return a copy that a codec's helpers can read from plain Python."""
        record = np.zeros((), Frame.dtype)
        self.fill(record)
        return view(Frame, record.data)

    def fill(self, frame: np.void | NDArray[np.void]) -> None:
        frame["id"], frame["flags"], frame["length"] = self.id, self.flags, len(self.data)
        frame["data"][: len(self.data)] = np.frombuffer(self.data, np.uint8)


def frame_at(queue: Queue, index: int) -> Frame:
    return record_at(address_of(queue) + QUEUE_BYTES + index * FRAME_BYTES, Frame)


def whole_periods_waited_ns(frame: Frame, clock: Clock) -> int:
    """Return how long before this tick the frame could first have been read. That is 0 unless there is a backlog."""
    period_ns: int = round(clock.dt_s * 1e9)
    return int(frame.waited_us) * 1000 // period_ns * period_ns


def copy_frame(target: Frame, source: Frame) -> None:
    copy_bytes(address_of(target), address_of(source), FRAME_BYTES)


def copy_content(target: Frame, source: Frame) -> None:
    target.length = source.length
    for index in range(source.length):
        target.data[index] = source.data[index]


def _next_slot(queue: Queue) -> Frame:
    slot = frame_at(queue, queue.count)
    if queue.count < queue.capacity:
        queue.count += 1
    else:
        queue.overflow += 1
    return slot


def push_copy(queue: Queue, source: Frame) -> Frame:
    frame = _next_slot(queue)
    copy_frame(frame, source)
    return frame


def push_frame(queue: Queue, now_ns: int, frame_id: int, length: int, role: int, axis: float) -> Frame:
    """Append a frame whose `length` bytes are zero, and return it to be filled."""
    frame = _next_slot(queue)
    frame.time_ns = now_ns
    frame.due_ns = now_ns
    frame.added_age_ns = 0
    frame.waited_us = 0
    frame.id = frame_id
    frame.length = length
    frame.flags = 0
    frame.axis = int(axis)
    frame.fault = NOBODY
    frame.role = role
    frame.disposition = Disposition.DELIVERED
    for index in range(length):
        frame.data[index] = 0
    return frame


def get_unsigned(frame: Frame, offset: int, size: int) -> int:
    """Little-endian, as are all the helpers here."""
    value = 0
    for index in range(size):
        value |= int(np.int64(frame.data[offset + index])) << (8 * index)
    return value


def to_signed(value: int, bits: int) -> int:
    sign = 1 << bits - 1
    return (value & sign - 1) - (value & sign)


def get_signed(frame: Frame, offset: int, size: int) -> int:
    return to_signed(get_unsigned(frame, offset, size), 8 * size)


def put_integer(frame: Frame, offset: int, size: int, value: int) -> None:
    for index in range(size):
        frame.data[offset + index] = (value >> (8 * index)) & 0xFF


def append_byte(frame: Frame, byte: int) -> None:
    """A full frame stays as it is."""
    if frame.length < MAX_FRAME_BYTES:
        frame.data[frame.length] = byte
        frame.length += 1


def get_float32(frame: Frame, offset: int) -> float:
    value: float = float32_from_bits(get_unsigned(frame, offset, 4))
    return value


def put_float32(frame: Frame, offset: int, value: float) -> None:
    put_integer(frame, offset, 4, float32_to_bits(value))


def can_bits(length: int, flags: int, data_speedup: float) -> float:
    """A CAN frame's time on the wire in nominal bits: with the gap after it, and one stuff bit in ten."""
    header = 39.0 if flags & Flag.EXTENDED else 19.0
    payload = 0.0 if flags & Flag.REMOTE else 8.0 * length
    if flags & Flag.FD:
        fast = 1.1 * (5.0 + payload) + (27.0 if length <= 16 else 32.0)
        return 1.1 * (header - 2.0) + fast / (data_speedup if flags & Flag.BIT_RATE_SWITCH else 1.0) + 13.0
    return 1.1 * (header + payload + 15.0) + 13.0


def ask_for_stamps(descriptor: int) -> None:
    """Before the tick first reads the socket."""
    borrowed = socket.socket(fileno=descriptor)
    try:
        borrowed.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    finally:
        borrowed.detach()


def stamps_s(frames: NDArray[Any]) -> NDArray[np.float64]:
    """On the rig's clock; NaN for a frame that has none."""
    after_s = frames["stamp_after_s"]
    return np.where(after_s != 0, frames["time_ns"] / 1e9 + after_s, np.nan)
