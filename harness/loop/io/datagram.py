"""Datagram ports, such as CAN sockets: one frame for each read or write, with the kernel's time stamps."""

import socket
import time
from typing import Annotated

import numpy as np

from twinrig.loop.block import block
from twinrig.loop.clock import NS_PER_S, monotonic_ns
from twinrig.loop.io.frames import SO_TIMESTAMPNS, STAMP_RESOLUTION_NS, Frame, Queue, frame_at
from twinrig.loop.io.stream import (
    BUFFER_BYTES,
    Framing,
    Pack,
    Port,
    Unpack,
    add_wait,
    finish_reading,
    mark_unsent,
    note_read,
    time_behind_ns,
    write_pending,
)
from twinrig.loop.jit.primitives import LibcFunction, address_of, clock_gettime, read, stack_record
from twinrig.loop.jit.structs import Array, Int32, Record, Struct
from twinrig.loop.layout import Clock, Phase, Timespec

_recvmsg, _getsockopt = LibcFunction("recvmsg", 64), LibcFunction("getsockopt")
_REALTIME, _SOCKET_LEVEL = time.CLOCK_REALTIME, socket.SOL_SOCKET
_CLOCK_TRIES = 8
_READS_PER_SLOT = 4  # error frames and garbled frames are read too, but take no slot in the queue
_SO_MEMINFO = 55
_MEMORY_INFO_BYTES = 36
_FULL_SOCKET_FRAMES = 8  # a socket that overflowed holds at least this many frames, so fewer need no check
_HAS_STAMPS, _ORIGIN_NS = 0, 1  # indices into `port.framing`. The first is 0 until queried, then 1 (yes) or -1 (no)
_IOVEC_OFFSET, _CONTROL_OFFSET, _CONTROL_BYTES = 56, 72, 32  # in `_MessageHeader`


class _SocketOption(Struct):
    value: Int32
    size: Int32


class _MemoryInfo(Struct):
    """Linux's sk_meminfo, followed by its length."""

    sizes: Annotated[Array[int], "u4", 8]
    drops: Annotated[int, "u4"]
    size: Int32


class _MessageHeader(Struct):
    """The argument of `recvmsg`, followed by the structs that it points to."""

    # msghdr
    peer: int
    peer_size: int
    iovec: int
    iovec_count: int
    control: int
    control_size: int
    flags: int
    # iovec
    buffer: int
    buffer_size: int
    # cmsghdr, with a timespec as its data
    message_size: int
    level: Int32
    kind: Int32
    seconds: int
    nanoseconds: int


def _find_clock_origin(port: Port, clock: Clock) -> None:
    """Estimate the zero of the rig's clock on the monotonic clock, if the socket has time stamps.

    A tick never starts early, so the earliest tick of set-up gives the best estimate. It is fixed after set-up.
    """
    if port.framing[_HAS_STAMPS] == 0:
        option = stack_record(_SocketOption)
        option.size = 4
        _getsockopt(port.descriptor, _SOCKET_LEVEL, SO_TIMESTAMPNS, address_of(option), address_of(option) + 4)
        port.framing[_HAS_STAMPS] = 1 if option.value else -1
    if port.framing[_HAS_STAMPS] > 0 and clock.phase == Phase.SETUP:
        origin_ns = monotonic_ns() - clock.now_ns
        if port.framing[_ORIGIN_NS] == 0 or origin_ns < port.framing[_ORIGIN_NS]:
            port.framing[_ORIGIN_NS] = origin_ns


def _to_monotonic_ns(stamp_ns: int) -> int:
    """Convert a kernel time stamp from the wall clock, which can be stepped, to the monotonic clock.

    Return 0 if the two clocks cannot be read close enough together.
    """
    now = stack_record(Timespec)
    for _ in range(_CLOCK_TRIES):
        before_ns = monotonic_ns()
        clock_gettime(_REALTIME, address_of(now))
        after_ns, age_ns = monotonic_ns(), now.seconds * NS_PER_S + now.nanoseconds - stamp_ns
        if after_ns - before_ns <= STAMP_RESOLUTION_NS and age_ns >= 0:
            return int((before_ns + after_ns) // 2 - age_ns)
    return 0


def _read_one(port: Port) -> int:
    """Read one datagram. Return its arrival time on the monotonic clock, or 0 if that is unknown."""
    port.incoming_count = 0
    if not port.framing[_ORIGIN_NS]:
        note_read(port, read(port.descriptor, address_of(port), BUFFER_BYTES))
        return 0
    header = stack_record(_MessageHeader)
    header.buffer, header.buffer_size = address_of(port), BUFFER_BYTES
    header.iovec, header.iovec_count = address_of(header) + _IOVEC_OFFSET, 1
    header.control, header.control_size = address_of(header) + _CONTROL_OFFSET, _CONTROL_BYTES
    note_read(port, _recvmsg(port.descriptor, address_of(header), 0))
    if header.level != _SOCKET_LEVEL or header.kind != SO_TIMESTAMPNS:
        return 0
    return _to_monotonic_ns(header.seconds * NS_PER_S + header.nanoseconds)


def _stamp(frame: Frame, port: Port, at_ns: int) -> None:
    after_s = (at_ns - port.framing[_ORIGIN_NS] - frame.time_ns + 0.5) / NS_PER_S  # +0.5: 0 means no stamp
    frame.stamp_after_s = after_s if at_ns else 0.0


def _count_kernel_drops(port: Port) -> None:
    """Count the frames that the kernel dropped during the run, because the socket's receive buffer was full."""
    info = stack_record(_MemoryInfo)
    info.size = _MEMORY_INFO_BYTES
    size_address = address_of(info) + _MEMORY_INFO_BYTES
    if _getsockopt(port.descriptor, _SOCKET_LEVEL, _SO_MEMINFO, address_of(info), size_address) == 0:
        port.overflow += max(int(np.int64(info.drops)) - port.kernel_drops, 0) * port.is_running
        port.kernel_drops = info.drops


def datagram_framing(unpack: Unpack, pack: Pack) -> Framing:
    """Return the blocks that read and write a datagram port."""

    @block
    def receive(_i: Record, _o: Record, _p: Record, _s: Record, clock: Clock, port: Port, frames: Queue) -> None:
        _find_clock_origin(port, clock)
        frames.count, reads, is_empty = 0, 0, False
        while frames.count < frames.capacity and reads < _READS_PER_SLOT * frames.capacity:
            arrival_ns, index = _read_one(port), frames.count
            is_empty = port.incoming_count == 0
            if is_empty:
                break
            unpack(port, 0, frames, clock.now_ns)
            port.incoming_count, reads = 0, reads + 1
            if frames.count > index:
                frame = frame_at(frames, index)
                _stamp(frame, port, arrival_ns)
                stamped_wait_ns = port.framing[_ORIGIN_NS] + clock.now_ns - arrival_ns
                add_wait(frame, stamped_wait_ns if arrival_ns and port.is_realtime else time_behind_ns(port, clock))
        if reads >= _FULL_SOCKET_FRAMES:
            _count_kernel_drops(port)
        finish_reading(port, frames, clock, not is_empty)

    @block
    def transmit(_i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, port: Port, frames: Queue) -> None:
        for index in range(frames.count):
            frame = frame_at(frames, index)
            port.outgoing_count = 0
            pack(frame, port)
            _stamp(frame, port, monotonic_ns() if port.framing[_ORIGIN_NS] else 0)
            if not 0 < port.queue_length <= index and write_pending(port):
                port.sent += 1
            else:
                mark_unsent(port, frame)

    return Framing(receive, transmit)
