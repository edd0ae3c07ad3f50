"""Scheduling for a half-duplex serial bus, such as RS-485: one request and its replies at a time.

A frame that is sent while a device replies destroys both. Frames therefore wait until the replies have arrived, or have
had their time on the wire. Each reply is paired with its open request, so that a decoder can tell it from an echo.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache

from twinrig.loop.block import Block, block, values_of
from twinrig.loop.io.frames import Disposition, Frame, FrameClass, Queue, copy_frame, frame_at, push_copy
from twinrig.loop.io.stream import Port
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values
from twinrig.sdk.bus import BusSetup
from twinrig.sdk.link import Link, real_timing

_ADAPTER_JITTER_NS = 1_000_000  # a USB adapter may begin to send this much later than it was asked to
_REMOVED = -1  # as the length of a frame in a queue
_AXIS_BITS = 63


class _Timing(Record):
    byte_ns: float
    framing_bytes: float  # that a packet has besides its frames' data
    turnaround_ns: float  # before each reply
    reply_timeout_ns: float


class _Bus(Record):
    idle_ns: float  # when everything that was sent or requested will have crossed the wire
    timeouts: float


@dataclass(frozen=True)
class Transactions:
    """The blocks for `BusDriver.read` and `BusDriver.write`."""

    read: Block
    write: Block


def half_duplex_setup(
    link: Link, axes: Collection[int], *, framing_bytes: int, turnaround_s: float, reply_timeout_s: float
) -> BusSetup:
    """Return the result of `BusDriver.setup` that the blocks of `transactions` need."""
    wire = real_timing(link) if link.channel else link.wire()
    timing = {"byte_ns": 1e9 * wire.bits_per_byte / wire.bits_per_s, "framing_bytes": framing_bytes}
    timing |= {"turnaround_ns": 1e9 * turnaround_s, "reply_timeout_ns": 1e9 * reply_timeout_s}
    return BusSetup(timing, [[0.0] * (max(axes) + 1)])


def _compact(queue: Queue) -> None:
    count, queue.count = queue.count, 0
    for index in range(count):
        if frame_at(queue, index).length != _REMOVED:
            push_copy(queue, frame_at(queue, index))


def _sort_by_last_timeout(frames: Queue, first: int, last_timeout: Values) -> None:
    """Ask the devices that have timed out last, since the others may wait for their turn behind a silent one."""
    spare, numbers = frame_at(frames, frames.capacity), values_of(last_timeout)
    for index in range(first + 1, frames.count):
        while index > first and numbers[frame_at(frames, index - 1).axis] > numbers[frame_at(frames, index).axis]:
            copy_frame(spare, frame_at(frames, index))
            copy_frame(frame_at(frames, index), frame_at(frames, index - 1))
            copy_frame(frame_at(frames, index - 1), spare)
            index -= 1


def _has_same_id(first: Frame, other: Frame) -> bool:
    return first.id == other.id


@cache
def transactions(
    reply_bytes: Callable[[Frame], int],
    answers: Callable[[Frame, Frame], bool],
    shares_packet: Callable[[Frame, Frame], bool],
    includes: Callable[[Frame, Frame], bool] = _has_same_id,
) -> Transactions:
    """Return the blocks that schedule a protocol. Its functions are compiled into them.

    `reply_bytes(frame)` is the size of its reply on the wire, or 0 if it gets none. `answers(reply, request)` says
    whether the reply completes the request, and may then label it. `shares_packet(first, other)` says whether the
    link's framing sends both as one packet when they are adjacent. `includes(first, other)` says whether the first
    poll of an axis asks for all that the other does, so that only one need wait.
    """

    def enqueue(frame: Frame, waiting: Queue, earlier: int, superseded: Queue) -> None:
        """Add a frame to those that wait, and remove the `earlier` ones that it makes out of date."""
        is_request = reply_bytes(frame) > 0
        for index in range(earlier):
            old = frame_at(waiting, index)
            if old.length == _REMOVED or old.axis != frame.axis or (reply_bytes(old) > 0) != is_request:
                continue
            if is_request and old.role == frame.role and old.role != FrameClass.SETUP:
                if includes(frame, old):  # the poll keeps its place, or others could delay it for ever
                    copy_frame(old, frame)
                if includes(old, frame):
                    return
            if old.id == frame.id or (old.role == FrameClass.SETPOINT and frame.role == FrameClass.STOP):
                if old.role == FrameClass.SETPOINT:
                    push_copy(superseded, old).disposition = Disposition.UNSENT
                old.length = _REMOVED
        push_copy(waiting, frame)

    def take_packet(waiting: Queue, first: int, frames: Queue) -> int:
        """Move a frame, and those that can share its packet, to `frames`. Each axis's frames keep their order."""
        leader, passed, size = push_copy(frames, frame_at(waiting, first)), 0, 0
        for index in range(first, waiting.count):
            frame = frame_at(waiting, index)
            if frame.length == _REMOVED or (reply_bytes(frame) > 0) != (reply_bytes(leader) > 0):
                continue
            bit = 1 << (frame.axis & _AXIS_BITS)
            if index == first or (not passed & bit and shares_packet(leader, frame)):
                if index != first:
                    push_copy(frames, frame)
                size, frame.length = size + frame.length, _REMOVED
            passed |= bit
        return size

    @block
    def write(
        _i: Record,
        _o: Record,
        timing: _Timing,
        bus: _Bus,
        clock: Clock,
        frames: Queue,
        _port: Port,
        unanswered: Queue,
        waiting: Queue,
        last_timeout: Values,
    ) -> None:
        """Send the frames that get no reply, and then one packet of requests. A skipped setpoint is unsent."""
        count, earlier = frames.count, waiting.count
        for index in range(count):
            enqueue(frame_at(frames, index), waiting, earlier, frames)
        skipped, frames.count = frames.count, 0
        for index in range(count, skipped):
            push_copy(frames, frame_at(frames, index))
        if unanswered.count and clock.now_ns > frame_at(unanswered, 0).due_ns:
            bus.timeouts += 1
            values_of(last_timeout)[frame_at(unanswered, 0).axis], unanswered.count = bus.timeouts, 0
        if not unanswered.count or clock.now_ns >= bus.idle_ns + _ADAPTER_JITTER_NS:
            size = 0.0
            for index in range(waiting.count):
                if frame_at(waiting, index).length != _REMOVED and not reply_bytes(frame_at(waiting, index)):
                    size += timing.framing_bytes + take_packet(waiting, index, frames)
            _compact(waiting)
            first = frames.count
            if waiting.count and not unanswered.count:
                size += timing.framing_bytes + take_packet(waiting, 0, frames)
                _sort_by_last_timeout(frames, first, last_timeout)
            for index in range(first, frames.count):
                size += reply_bytes(frame_at(frames, index))
            if size:
                bus.idle_ns = clock.now_ns + size * timing.byte_ns + (frames.count - first) * timing.turnaround_ns
            for index in range(first, frames.count):
                push_copy(unanswered, frame_at(frames, index)).due_ns = int(bus.idle_ns + timing.reply_timeout_ns)
        _compact(waiting)

    @block
    def read(_i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, frames: Queue, unanswered: Queue) -> None:
        """Pair each reply with its request."""
        for index in range(frames.count):
            for number in range(unanswered.count):
                request = frame_at(unanswered, number)
                if request.length != _REMOVED and answers(frame_at(frames, index), request):
                    request.length = _REMOVED
                    break
        _compact(unanswered)

    return Transactions(read, write)
