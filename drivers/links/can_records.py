"""Linux's `can_frame` and `canfd_frame`, one to a datagram."""

from twinrig.drivers.links.can_layout import (
    BUS_OFF,
    BUS_OFF_CLASS,
    CLASSIC_BYTES,
    ERROR_BIT,
    ERROR_FRAMES,
    EXTENDED_BIT,
    FD_BYTES,
    GARBLED,
    HEADER_BYTES,
    NOTICE_WORD,
    OVERFLOW_WORD,
    REMOTE_BIT,
    SWITCH_BIT,
    UNSENT,
    WAIT_BYTE,
    WAIT_STEP_NS,
)
from twinrig.loop.datagrams import datagram_framing
from twinrig.loop.frames import NOBODY, Flag, Role, push_frame
from twinrig.loop.ports import add_wait, emit, incoming_byte
from twinrig.loop.primitives import Record


def _noticed(port: Record, start: int, counter: int) -> int:
    place = start + HEADER_BYTES + 2 * counter
    return incoming_byte(port, place) | incoming_byte(port, place + 1) << 8


def _take_notice(port: Record, start: int) -> None:
    unsent = _noticed(port, start, UNSENT)
    port.unsent += unsent
    port.sent = max(port.sent - unsent, 0)  # they were counted as sent when the bridge took them
    port.garbled += _noticed(port, start, GARBLED)
    port.error_frames += _noticed(port, start, ERROR_FRAMES)
    port.bus_off += _noticed(port, start, BUS_OFF)


def unpack_record(port: Record, start: int, frames: Record, now_ns: int) -> int:
    size: int = port.incoming_count - start
    if size not in (CLASSIC_BYTES, FD_BYTES) or incoming_byte(port, start + 4) > size - HEADER_BYTES:
        port.garbled += 1
        return size
    word = 0
    for index in range(4):
        word |= incoming_byte(port, start + index) << (8 * index)
    if word == NOTICE_WORD:
        _take_notice(port, start)
        return size
    if word == OVERFLOW_WORD:
        port.overflow += _noticed(port, start, 0) * port.is_running
        return size
    if word & ERROR_BIT:
        port.error_frames += 1
        port.bus_off += word & BUS_OFF_CLASS != 0
        return size
    frame_id = word & (ERROR_BIT - 1)
    if (frame_id >> 11 and not word & EXTENDED_BIT) or (size == FD_BYTES and word & REMOTE_BIT):
        port.garbled += 1
        return size
    length = 0 if word & REMOTE_BIT else incoming_byte(port, start + 4)
    frame = push_frame(frames, now_ns, frame_id, length, Role.OTHER, NOBODY)
    frame.flags = Flag.EXTENDED * (word & EXTENDED_BIT != 0) + Flag.REMOTE * (word & REMOTE_BIT != 0)
    add_wait(frame, incoming_byte(port, start + WAIT_BYTE) * WAIT_STEP_NS)
    if size == FD_BYTES:
        frame.flags += Flag.FD + Flag.BIT_RATE_SWITCH * (incoming_byte(port, start + 5) & SWITCH_BIT)
    for index in range(length):
        frame.data[index] = port.incoming[start + HEADER_BYTES + index]
    return size


def pack_record(frame: Record, port: Record) -> None:
    word = frame.id + EXTENDED_BIT * (frame.flags & Flag.EXTENDED != 0) + REMOTE_BIT * (frame.flags & Flag.REMOTE != 0)
    for index in range(4):
        emit(port, (word >> (8 * index)) & 0xFF)
    emit(port, frame.length)
    emit(port, SWITCH_BIT if frame.flags & Flag.BIT_RATE_SWITCH else 0)
    emit(port, 0)
    emit(port, 0)
    for index in range((FD_BYTES if frame.flags & Flag.FD else CLASSIC_BYTES) - HEADER_BYTES):
        emit(port, frame.data[index] if index < frame.length else 0)


RECORDS = datagram_framing(unpack_record, pack_record)
