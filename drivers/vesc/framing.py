"""Finds packets in a UART's bytes. Nothing is escaped, so any 2 or 3 may be a start."""

from twinrig.drivers.vesc.packets import crc_of
from twinrig.drivers.vesc.protocol import END, LONG_PIECE, LONG_START, SHORT_START
from twinrig.files.link import Ends
from twinrig.loop.frames import MAX_FRAME_BYTES, NOBODY, Role, push_frame
from twinrig.loop.ports import framing, incoming_byte, pack_bytes
from twinrig.loop.primitives import Record

_INCOMPLETE, _INVALID = 0, -1
_LONG_PAYLOADS = (256, 512)


def _measure(port: Record, start: int) -> int:
    """The size of the packet that begins there."""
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


def _unpack_as_firmware(port: Record, start: int, frames: Record, now_ns: int) -> int:
    """With no time-out, so a false start holds up what follows until its length has arrived."""
    size = _measure(port, start)
    if size == _INVALID:
        port.garbled += 1
        end = start + 1
        while end < port.incoming_count and _measure(port, end) == _INVALID:
            end += 1
        return end - start
    for offset in range(0, size, MAX_FRAME_BYTES):
        kind = incoming_byte(port, start + incoming_byte(port, start)) + (LONG_PIECE if size > MAX_FRAME_BYTES else 0)
        frame = push_frame(frames, now_ns, kind, min(size - offset, MAX_FRAME_BYTES), Role.OTHER, NOBODY)
        for index in range(frame.length):
            frame.data[index] = port.incoming[start + offset + index]
    return size


def _unpack_as_host(port: Record, start: int, frames: Record, now_ns: int) -> int:
    """A whole packet behind an unfinished one shows that start to be false."""
    used = _unpack_as_firmware(port, start, frames, now_ns)
    if used == _INCOMPLETE:
        for later in range(start + 1, port.incoming_count):
            if _measure(port, later) > 0:
                port.garbled += 1
                return later - start
    return used


ENDS = Ends(framing(_unpack_as_host, pack_bytes), framing(_unpack_as_firmware, pack_bytes))
