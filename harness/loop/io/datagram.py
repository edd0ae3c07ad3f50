"""A port on which each read and each write carries one frame, as on a CAN socket. It keeps the kernel's time stamps."""

import socket
import time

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
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, Timespec

_recvmsg, _getsockopt = LibcFunction("recvmsg", 64), LibcFunction("getsockopt")
_REALTIME, _SOCKET_LEVEL = time.CLOCK_REALTIME, socket.SOL_SOCKET
_CLOCK_TRIES = 8
_READS_PER_SLOT = 4  # error frames and garbled ones are read too, and take no slot
_SO_MEMINFO = 55
_MEMORY_INFO = np.dtype([("sizes", "u4", 8), ("drops", "u4"), ("size", "i4")])  # Linux's sk_meminfo, and its length
_MEMORY_INFO_BYTES = 36
_FULL_SOCKET_FRAMES = 8  # a socket that overflowed holds at least this many, so a tick with fewer need not ask
_HAS_STAMPS, _ORIGIN_NS = 0, 1  # in `port.framing`. The first is 0 until the socket has been asked, and then 1 or -1
_OPTION = np.dtype([("value", "i4"), ("size", "i4")])
# Linux's msghdr, an iovec, and room for one control message that holds a timespec.
_RECEIPT = np.dtype(
    [
        *((name, "i8") for name in ("peer", "peer_size", "parts", "part_count", "control", "control_size", "flags")),
        *((name, "i8") for name in ("buffer", "buffer_size", "note_size")),
        *((name, "i4") for name in ("level", "kind")),
        *((name, "i8") for name in ("seconds", "nanoseconds")),
    ]
)
_PARTS_OFFSET, _CONTROL_OFFSET, _CONTROL_BYTES = 56, 72, 32


def _learn_clock(port: Port, clock: Clock) -> None:
    """No tick begins before its time, so the earliest one shows where the rig's clock starts. It then stays put."""
    if port.framing[_HAS_STAMPS] == 0:
        option = stack_record(_OPTION)
        option.size = 4
        _getsockopt(port.descriptor, _SOCKET_LEVEL, SO_TIMESTAMPNS, address_of(option), address_of(option) + 4)
        port.framing[_HAS_STAMPS] = 1 if option.value else -1
    if port.framing[_HAS_STAMPS] > 0 and clock.phase == Phase.SETUP:
        origin_ns = monotonic_ns() - clock.now_ns
        if port.framing[_ORIGIN_NS] == 0 or origin_ns < port.framing[_ORIGIN_NS]:
            port.framing[_ORIGIN_NS] = origin_ns


def _on_monotonic_clock(stamp_ns: int) -> int:
    """The kernel stamps by the calendar, which can be set. 0 if the two clocks cannot be read close together."""
    now = stack_record(Timespec)
    for _ in range(_CLOCK_TRIES):
        before_ns = monotonic_ns()
        clock_gettime(_REALTIME, address_of(now))
        after_ns, age_ns = monotonic_ns(), now.seconds * NS_PER_S + now.nanoseconds - stamp_ns
        if after_ns - before_ns <= STAMP_RESOLUTION_NS and age_ns >= 0:
            return int((before_ns + after_ns) // 2 - age_ns)
    return 0


def _read_one(port: Port) -> int:
    """Returns when it came, on the monotonic clock, or 0 if that is not known."""
    port.incoming_count = 0
    if not port.framing[_ORIGIN_NS]:
        note_read(port, read(port.descriptor, address_of(port), BUFFER_BYTES))
        return 0
    receipt = stack_record(_RECEIPT)
    receipt.buffer, receipt.buffer_size = address_of(port), BUFFER_BYTES
    receipt.parts, receipt.part_count = address_of(receipt) + _PARTS_OFFSET, 1
    receipt.control, receipt.control_size = address_of(receipt) + _CONTROL_OFFSET, _CONTROL_BYTES
    note_read(port, _recvmsg(port.descriptor, address_of(receipt), 0))
    if receipt.level != _SOCKET_LEVEL or receipt.kind != SO_TIMESTAMPNS:
        return 0
    return _on_monotonic_clock(receipt.seconds * NS_PER_S + receipt.nanoseconds)


def _stamp(frame: Frame, port: Port, at_ns: int) -> None:
    after_s = (at_ns - port.framing[_ORIGIN_NS] - frame.time_ns + 0.5) / NS_PER_S  # the half keeps it from being 0
    frame.stamp_after_s = after_s if at_ns else 0.0


def _count_kernel_drops(port: Port) -> None:
    """Count the frames that the kernel dropped during the run, because the socket's receive buffer was full."""
    info = stack_record(_MEMORY_INFO)
    info.size = _MEMORY_INFO_BYTES
    size_address = address_of(info) + _MEMORY_INFO_BYTES
    if _getsockopt(port.descriptor, _SOCKET_LEVEL, _SO_MEMINFO, address_of(info), size_address) == 0:
        port.overflow += max(int(np.int64(info.drops)) - port.kernel_drops, 0) * port.is_running
        port.kernel_drops = info.drops


def datagram_framing(unpack: Unpack, pack: Pack) -> Framing:
    @block(memories=[Port, Queue])
    def receive(_i: Record, _o: Record, _p: Record, _s: Record, clock: Clock, port: Port, frames: Queue) -> None:
        _learn_clock(port, clock)
        frames.count, reads, is_empty = 0, 0, False
        while frames.count < frames.capacity and reads < _READS_PER_SLOT * frames.capacity:
            came_ns, index = _read_one(port), frames.count
            is_empty = port.incoming_count == 0
            if is_empty:
                break
            unpack(port, 0, frames, clock.now_ns)
            port.incoming_count, reads = 0, reads + 1
            if frames.count > index:
                frame = frame_at(frames, index)
                _stamp(frame, port, came_ns)
                stamped_wait_ns = port.framing[_ORIGIN_NS] + clock.now_ns - came_ns
                add_wait(frame, stamped_wait_ns if came_ns and port.is_realtime else time_behind_ns(port, clock))
        if reads >= _FULL_SOCKET_FRAMES:
            _count_kernel_drops(port)
        finish_reading(port, frames, clock, not is_empty)

    @block(memories=[Port, Queue])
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
