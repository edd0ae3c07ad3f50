"""Compiled helpers that build and parse VESC packets, and the UART framing. The driver and emulator share them.

The UART protocol has no escaping, so any byte 2 or 3 may be the start of a packet.
"""

import math

import numpy as np

from twinrig.drivers.vesc.protocol import BROADCAST_NODE, END, FRAMING_BYTES, LONG_PIECE, LONG_START, SHORT_START
from twinrig.sdk import (
    MAX_FRAME_BYTES,
    NO_INDEX,
    Array,
    Clock,
    Flag,
    Frame,
    FrameClass,
    FramingPair,
    Port,
    Queue,
    Record,
    clamp,
    flip_bit,
    float32_from_bits,
    float32_to_bits,
    framing,
    incoming_byte,
    pack_bytes,
    push_frame,
    to_signed,
)

PAYLOAD = 2  # the payload's offset, both in a UART packet and in PROCESS_SHORT_BUFFER

_INCOMPLETE, _INVALID = 0, -1
_LAST_START = 4  # any byte from SHORT_START to this can begin a packet
_LONG_PAYLOADS = (256, 512)


class NodeParameters(Record):
    axis: float
    node: float  # negative on a UART


def crc_of(data: Array[int] | Array[float], start: int, count: int) -> int:
    """Return the CRC-16/XMODEM (x^16 + x^12 + x^5 + 1). A lookup table would be slower, because of cache misses."""
    crc = 0
    for index in range(start, start + count):
        top = crc >> 8 ^ int(np.int64(data[index]))
        top ^= top >> 4
        crc = (crc << 8 ^ top << 12 ^ top << 5 ^ top) & 0xFFFF
    return crc


def get_big(frame: Frame, offset: int, size: int) -> int:
    value = 0
    for index in range(size):
        value = value << 8 | int(np.int64(frame.data[offset + index]))
    return value


def get_big_signed(frame: Frame, offset: int, size: int) -> int:
    return to_signed(get_big(frame, offset, size), 8 * size)


def put_big(frame: Frame, offset: int, size: int, value: int) -> None:
    for index in range(size):
        frame.data[offset + index] = value >> 8 * (size - 1 - index) & 0xFF


def put_scaled(frame: Frame, offset: int, size: int, counts: float) -> None:
    """Write a rounded value, with NaN as 0. It saturates, since an overflow would reverse the motor."""
    span = float(1 << 8 * size - 1)
    put_big(frame, offset, size, 0 if math.isnan(counts) else round(clamp(counts, -span, span - 1.0)))


def get_big_float(frame: Frame, offset: int) -> float:
    value: float = float32_from_bits(get_big(frame, offset, 4))
    return value


def put_big_float(frame: Frame, offset: int, value: float) -> None:
    put_big(frame, offset, 4, float32_to_bits(value))


def push_packet(
    frames: Queue, clock: Clock, params: NodeParameters, command: int, payload_bytes: int, role: int
) -> Frame:
    """Push a UART packet. Fill in its payload, and then call `finish_packet`."""
    frame = push_frame(frames, clock.now_ns, command, payload_bytes + FRAMING_BYTES, role, params.axis)
    frame.data[0], frame.data[1], frame.data[PAYLOAD] = SHORT_START, payload_bytes, command
    return frame


def finish_packet(frame: Frame) -> None:
    """Write the CRC and the end byte."""
    put_big(frame, frame.length - 3, 2, crc_of(frame.data, PAYLOAD, frame.length - FRAMING_BYTES))
    frame.data[frame.length - 1] = END


def payload_length(frame: Frame) -> int:
    """Return the payload length of a UART packet, or 0 if the packet is damaged."""
    length = int(frame.length - FRAMING_BYTES)
    if length < 1 or frame.data[0] != SHORT_START or frame.data[1] != length or frame.data[frame.length - 1] != END:
        return 0
    return length if get_big(frame, PAYLOAD + length, 2) == crc_of(frame.data, PAYLOAD, length) else 0


def push_can(
    frames: Queue, clock: Clock, params: NodeParameters, packet: int, node: float, length: int, role: int
) -> Frame:
    frame = push_frame(frames, clock.now_ns, packet * 256 + int(node), length, role, params.axis)
    frame.flags = Flag.EXTENDED
    return frame


def packet_of(frame: Frame, node: float) -> int:
    """Return the packet id of a CAN frame whose id ends in `node`, or -1 for any other frame."""
    return int(frame.id >> 8) if frame.flags == Flag.EXTENDED and frame.id & 0xFF == node else -1


def packet_to(frame: Frame, node: float) -> int:
    """Return the packet id of a CAN frame that is addressed to `node` or broadcast, or -1 for any other frame."""
    return max(packet_of(frame, node), packet_of(frame, float(BROADCAST_NODE)))


def _packet_size(port: Port, start: int) -> int:
    """Return the size of the packet at `start`, _INCOMPLETE or _INVALID."""
    header = incoming_byte(port, start)  # a start byte is also the size of its header
    if header != SHORT_START and header != LONG_START:
        return _INVALID
    if start + header > port.incoming_count:
        return _INCOMPLETE
    length = incoming_byte(port, start + 1)
    if header == LONG_START:
        length = length << 8 | incoming_byte(port, start + 2)
    if length == 0 or (header == LONG_START and not _LONG_PAYLOADS[0] <= length <= _LONG_PAYLOADS[1]):
        return _INVALID
    trailer = start + header + length
    if trailer + 3 > port.incoming_count:
        return _INCOMPLETE
    crc = incoming_byte(port, trailer) << 8 | incoming_byte(port, trailer + 1)
    is_intact = incoming_byte(port, trailer + 2) == END and crc == crc_of(port.incoming, start + header, length)
    return header + length + 3 if is_intact else _INVALID


def _unpack_as_firmware(port: Port, start: int, frames: Queue, now_ns: int) -> int:
    """Unpack with no timeout, so that a false start byte delays later packets until its length has arrived."""
    size = _packet_size(port, start)
    if size == _INVALID:
        port.garbled += 1
        end = start + 1
        while end < port.incoming_count and _packet_size(port, end) == _INVALID:
            end += 1
        return end - start
    for offset in range(0, size, MAX_FRAME_BYTES):
        kind = incoming_byte(port, start + incoming_byte(port, start)) + (LONG_PIECE if size > MAX_FRAME_BYTES else 0)
        frame = push_frame(frames, now_ns, kind, min(size - offset, MAX_FRAME_BYTES), FrameClass.OTHER, NO_INDEX)
        for index in range(frame.length):
            frame.data[index] = port.incoming[start + offset + index]
    return size


def _unpack_as_host(port: Port, start: int, frames: Queue, now_ns: int) -> int:
    """Unpack as the firmware does, but skip an incomplete packet that is followed by a complete one."""
    used = _unpack_as_firmware(port, start, frames, now_ns)
    if used == _INCOMPLETE:
        for later in range(start + 1, port.incoming_count):
            if _packet_size(port, later) > 0:
                port.garbled += 1
                return later - start
    return used


FRAMING = FramingPair(framing(_unpack_as_host, pack_bytes), framing(_unpack_as_firmware, pack_bytes))


def corrupt_packet(frame: Frame, draw: float) -> bool:
    """Flip a bit. In a command, also remove every byte that could be taken for a start byte.

    A VESC searches a rejected packet for another start byte. A false packet could delay the stop while the VESC waits
    for the rest of it, or could by chance pass its CRC as an arbitrary command.
    """
    if not payload_length(frame):
        return False
    if frame.role == FrameClass.FEEDBACK:
        flip_bit(frame, int(draw * 8 * frame.length))
        return True
    flip_bit(frame, 8 * PAYLOAD + int(draw * 8 * (frame.length - PAYLOAD - 1)))
    for index in range(PAYLOAD, frame.length - 1):
        if SHORT_START <= frame.data[index] <= _LAST_START:
            flip_bit(frame, 8 * index + 7)
    if payload_length(frame):
        frame.data[frame.length - 2] = 0xAA if frame.data[frame.length - 2] == 0x55 else 0x55
    return True
