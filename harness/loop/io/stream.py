"""Ports that the tick reads and writes, and the blocks for a byte stream. A link supplies only `pack` and `unpack`."""

import errno as error_numbers
import os
import termios
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from twinrig.loop.block import Block, block
from twinrig.loop.io.frames import Disposition, Frame, Queue, frame_at, whole_periods_waited_ns
from twinrig.loop.jit.primitives import (
    LibcFunction,
    address_of,
    copy_bytes,
    errno,
    read,
    stack_record,
    tcflush,
    write,
)
from twinrig.loop.jit.structs import Array, Int32, Record, Struct
from twinrig.loop.layout import Clock, Phase

BUFFER_BYTES = 4096
MAX_PACKED_BYTES = 256  # of one frame
MAX_FRAMES_PER_TICK = 256
FAST_PERIOD_S, MAX_UNREAD_NS = 250e-6, 3_000_000
COUNTERS = ("received", "sent", "garbled", "unsent", "refused", "error_frames", "bus_off", "overflow")


class Port(Struct):
    """One end of a link: its descriptor, buffers and counters."""

    incoming: Annotated[Array[int], "u1", BUFFER_BYTES]
    outgoing: Annotated[Array[int], "u1", BUFFER_BYTES]
    frame_ends: Annotated[Array[int], "i8", MAX_FRAMES_PER_TICK]
    descriptor: int
    incoming_count: int
    outgoing_count: int
    lost_errno: int
    congested: int
    received: int
    sent: int
    garbled: int
    unsent: int
    refused: int
    error_frames: int
    bus_off: int
    overflow: int
    framing: Annotated[Array[int], "i8", 4]  # the framing's own state
    asks_first: int  # whether to check for input before reading: 0 until decided, then 1 (yes) or -1 (no)
    read_at_ns: int
    is_behind: int  # 1 if the last tick could not read all pending input
    behind_since_ns: int
    backlog_ns: int  # the longest time that a frame waited to be read during the run, in whole periods
    is_realtime: int  # kernel time stamps are meaningless in virtual time
    is_running: int  # 1 from the second running tick on, so that losses before the run are not counted
    kernel_drops: int
    queue_length: int  # for an emulated interface, the frames that it accepts in one tick; 0 means no limit


_AGAIN, _INTERRUPTED, _NO_BUFFERS = error_numbers.EAGAIN, error_numbers.EINTR, error_numbers.ENOBUFS
_HUNG_UP = error_numbers.EIO
_DISCARD_OUTPUT = termios.TCOFLUSH
_MAX_READS = 256
_FULL_READ_BYTES = 2048  # a tty returns at most 4095 bytes at once, so a long read may not have emptied it
_MAX_WAIT_US = 2**31 - 1
_ioctl, _isatty, _scheduler_of = LibcFunction("ioctl"), LibcFunction("isatty"), LibcFunction("sched_getscheduler")
_FIFO, _COUNT_INPUT = os.SCHED_FIFO, termios.FIONREAD


class _ByteCount(Struct):
    bytes: Int32


# unpack(port, start, frames, now_ns) parses port.incoming[start : port.incoming_count]. It returns the number of bytes
# that it consumed, either by pushing a frame or by counting them as garbled, or 0 if it needs more input.
Unpack = Callable[[Port, int, Queue, int], int]
# pack(frame, port) appends the frame's bytes with `emit`.
Pack = Callable[[Frame, Port], None]
# pack_several(frames, first, port) appends one packet for the frames from `first` on. It returns the next index.
PackSeveral = Callable[[Queue, int, Port], int]


@dataclass(frozen=True)
class Framing:
    """The two blocks that read and write one end of a link."""

    receive: Block
    transmit: Block


def emit(port: Port, byte: int) -> None:
    """Append a byte to the port's output buffer."""
    if port.outgoing_count < BUFFER_BYTES:
        port.outgoing[port.outgoing_count] = byte
        port.outgoing_count += 1


def pack_bytes(frame: Frame, port: Port) -> None:
    """Pack a frame of a serial protocol, whose data is already the complete packet with its checksum."""
    for index in range(frame.length):
        emit(port, frame.data[index])


def incoming_byte(port: Port, index: int) -> int:
    """Return a received byte as a signed 64-bit integer, which is safe in arithmetic."""
    return int(np.int64(port.incoming[index]))


def _record_error(port: Port) -> None:
    code = errno()
    if code != _AGAIN and code != _INTERRUPTED and code != _NO_BUFFERS:
        port.lost_errno = code


def note_read(port: Port, count: int) -> None:
    """Update the port with the result of a `read`: a byte count, 0 for a hang-up, or -1 for an error."""
    if count < 0:
        _record_error(port)
    elif count == 0:
        port.lost_errno = _HUNG_UP
    else:
        port.incoming_count += count


def _can_skip_reading(port: Port, clock: Clock) -> bool:
    """Whether a real-time tick can skip reading an empty tty.

    Reading an empty tty waits for the kernel thread that fills it, which has no real-time priority. A fast tick or a
    stop cannot afford that, so it checks for input first. Bytes may then be slightly late, as with any adapter.
    After MAX_UNREAD_NS it reads anyway, so that a longer delay shows as missed ticks, and a hang-up is detected.
    """
    is_urgent = clock.dt_s <= FAST_PERIOD_S or clock.phase == Phase.STOPPING
    if not is_urgent or clock.now_ns - port.read_at_ns >= MAX_UNREAD_NS:
        return False
    if port.asks_first == 0:
        port.asks_first = 1 if _scheduler_of(0) == _FIFO and _isatty(port.descriptor) else -1
    if port.asks_first < 0:
        return False
    waiting = stack_record(_ByteCount)
    return bool(_ioctl(port.descriptor, _COUNT_INPUT, address_of(waiting)) == 0 and waiting.bytes == 0)


def _read_some(port: Port, clock: Clock) -> bool:
    """Read once, and return whether the port may have more input."""
    if _can_skip_reading(port, clock):
        return False
    port.read_at_ns = clock.now_ns
    room = BUFFER_BYTES - port.incoming_count
    count = read(port.descriptor, address_of(port) + port.incoming_count, room)
    note_read(port, count)
    return bool(count >= min(room, _FULL_READ_BYTES))


def add_wait(frame: Frame, waited_ns: int) -> None:
    """Add to the time for which a frame has waited since it arrived."""
    frame.waited_us = min(frame.waited_us + max(waited_ns, 0) // 1000, _MAX_WAIT_US)


def time_behind_ns(port: Port, clock: Clock) -> int:
    """Return the longest that a frame without a time stamp can have waited, because earlier ticks left it unread."""
    return int(clock.now_ns - port.behind_since_ns) if port.is_behind else 0


def finish_reading(port: Port, frames: Queue, clock: Clock, is_behind: bool) -> None:
    """Count this tick's frames, and measure the backlog. `is_behind` says that the port was not read until empty."""
    port.received += frames.count
    for index in range(frames.count if clock.phase == Phase.RUNNING else 0):
        if frame_at(frames, index).waited_us:
            port.backlog_ns = max(port.backlog_ns, whole_periods_waited_ns(frame_at(frames, index), clock))
    if is_behind and not port.is_behind:
        port.behind_since_ns = clock.now_ns
    port.is_behind, port.is_running = is_behind, clock.phase == Phase.RUNNING


def write_pending(port: Port) -> int:
    """Write as much of the output buffer as the port accepts, keep the rest, and return the number written."""
    pending = address_of(port) + BUFFER_BYTES
    count: int = write(port.descriptor, pending, port.outgoing_count)
    if count < 0:
        _record_error(port)
        return 0
    port.outgoing_count -= count
    copy_bytes(pending, pending + count, port.outgoing_count)
    return count


def mark_unsent(port: Port, frame: Frame) -> None:
    frame.disposition = Disposition.UNSENT
    port.unsent += 1
    port.congested = 1


def framing(unpack: Unpack, pack: Pack) -> Framing:
    """Return the blocks that read and write a byte stream, on which each frame is a packet."""

    def pack_one(frames: Queue, first: int, port: Port) -> int:
        pack(frame_at(frames, first), port)
        return first + 1

    return bus_framing(unpack, pack_one)


def bus_framing(unpack: Unpack, pack: PackSeveral) -> Framing:
    """Return the blocks that read and write a byte stream, on which one packet can carry several frames."""

    @block
    def receive(_i: Record, _o: Record, _p: Record, _s: Record, clock: Clock, port: Port, frames: Queue) -> None:
        frames.count, more = 0, False
        for _ in range(_MAX_READS):
            more = _read_some(port, clock) if port.incoming_count < BUFFER_BYTES else True
            start = 0
            while start < port.incoming_count and frames.count < frames.capacity:
                used = unpack(port, start, frames, clock.now_ns)
                if used == 0:
                    break
                start += used
            if start == 0 and port.incoming_count == BUFFER_BYTES:  # a full buffer with no frame in it
                start = BUFFER_BYTES
                port.garbled += 1
            port.incoming_count -= start
            copy_bytes(address_of(port), address_of(port) + start, port.incoming_count)
            if not more or frames.count == frames.capacity:
                break
        for index in range(frames.count if port.is_behind else 0):
            add_wait(frame_at(frames, index), time_behind_ns(port, clock))
        finish_reading(port, frames, clock, more or frames.count == frames.capacity)

    @block
    def transmit_stream(
        _i: Record, _o: Record, _p: Record, _s: Record, clock: Clock, port: Port, frames: Queue
    ) -> None:
        if clock.phase == Phase.STOPPING and port.congested:
            # Old setpoints are waiting in the kernel, and the stop must not queue behind them.
            tcflush(port.descriptor, _DISCARD_OUTPUT)
            port.congested = port.outgoing_count = 0
        started_bytes = port.outgoing_count  # the rest of a partly written frame, or an adapter's own replies
        packed = 0
        while packed < min(frames.count, MAX_FRAMES_PER_TICK):
            if port.outgoing_count > BUFFER_BYTES - MAX_PACKED_BYTES:
                break
            is_withheld = frame_at(frames, packed).disposition == Disposition.UNSENT
            end = packed + 1 if is_withheld else min(pack(frames, packed, port), MAX_FRAMES_PER_TICK)
            for index in range(packed, end):
                port.frame_ends[index] = port.outgoing_count
            packed = end
        written = write_pending(port) if port.outgoing_count else 0
        # A partly written frame is finished later. A frame that was not started is dropped, since it would be stale.
        for index in range(frames.count):
            if frame_at(frames, index).disposition == Disposition.UNSENT:
                port.unsent += 1
            elif index < packed and (written > started_bytes or port.frame_ends[index] == started_bytes):
                started_bytes = port.frame_ends[index]
                port.sent += 1
            else:
                mark_unsent(port, frame_at(frames, index))
        port.outgoing_count = max(started_bytes - written, 0)

    return Framing(receive, transmit_stream)
