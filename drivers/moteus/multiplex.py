"""Frame ids, and the subframes that fill a frame. The driver and the emulator share these."""

import math

import numpy as np

from twinrig.drivers.moteus.registers import STEPS
from twinrig.loop.block import clamp
from twinrig.loop.frames import Flag, get_float32, get_signed, put_float32, put_integer
from twinrig.loop.primitives import Record

BROADCAST_NODE = 0x7F
REPLY_WANTED = 0x8000
FIRST_EXTENDED_ID = 0x800
MAX_BYTES = 64
TEXT_CHANNEL = 1

INT8, INT16, INT32, FLOAT32 = range(4)
WRITE, READ, REPLY = 0x00, 0x10, 0x20  # plus 4 * the type, plus a count of up to 3
WRITE_ERROR, READ_ERROR = 0x30, 0x31
TEXT_TO_DRIVE, TEXT_FROM_DRIVE, TEXT_POLL = 0x40, 0x41, 0x42
PADDING = 0x50
MALFORMED = -1


def frame_id(prefix: int, source: int, destination: int) -> int:
    return prefix << 16 | source << 8 | destination


def id_flags(identifier: int, bit_rate_switch: bool) -> int:
    return Flag.FD + Flag.BIT_RATE_SWITCH * bit_rate_switch + Flag.EXTENDED * (identifier >= FIRST_EXTENDED_ID)


def padded_length(length: int) -> int:
    return length if length <= 8 else (length + 3) // 4 * 4 if length <= 24 else (length + 15) // 16 * 16


def size_of(kind: int) -> int:
    return 1 << min(kind, INT32)


def _read_varuint(frame: Record, offset: int) -> tuple[int, int]:
    """The number and the offset after it, which is past the frame's end if it was cut short."""
    value = 0
    for place in range(min(5, frame.length - offset)):
        byte = int(np.int64(frame.data[offset + place]))
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return value, offset + place + 1
    return 0, frame.length + 1


def read_subframe(frame: Record, offset: int) -> tuple[int, int, int, int, int, int]:
    """Its operation, type, count and first register, where its values start, and where it ends.

    An error has its code as the count. Text has its length as the count, and its channel as the register.
    """
    opcode = int(np.int64(frame.data[offset]))
    operation, kind, count, register, start, size = opcode, 0, 0, 0, offset + 1, 0
    if opcode < WRITE_ERROR:
        operation, kind, count = opcode & 0x30, (opcode >> 2) & 3, opcode & 3
        if count == 0:
            count, start = _read_varuint(frame, start)
        register, start = _read_varuint(frame, start)
        size = 0 if operation == READ else count * size_of(kind)
    elif opcode <= READ_ERROR or TEXT_TO_DRIVE <= opcode <= TEXT_POLL:
        register, start = _read_varuint(frame, start)
        count, start = _read_varuint(frame, start)
        size = count if opcode in (TEXT_TO_DRIVE, TEXT_FROM_DRIVE) else 0
    elif opcode != PADDING:
        operation = MALFORMED
    return MALFORMED if start + size > frame.length else operation, kind, count, register, start, start + size


def _step(register: int, kind: int) -> float:
    return float(STEPS[register, kind]) if register < len(STEPS) else 0.0


def read_value(frame: Record, offset: int, kind: int, register: int) -> float:
    if kind == FLOAT32:
        return get_float32(frame, offset)
    raw, step = get_signed(frame, offset, size_of(kind)), _step(register, kind)
    if step == 0.0:
        return float(raw)
    return math.nan if raw == -(1 << (8 * size_of(kind) - 1)) else raw * step


def append_byte(frame: Record, byte: int) -> None:
    frame.data[frame.length] = byte
    frame.length += 1


def append_varuint(frame: Record, value: int) -> None:
    while value >= 0x80:
        append_byte(frame, value & 0x7F | 0x80)
        value >>= 7
    append_byte(frame, value)


def append_header(frame: Record, operation: int, kind: int, count: int, register: int) -> None:
    in_opcode = 1 <= count <= 3
    append_byte(frame, operation + 4 * kind + count * in_opcode)
    if not in_opcode:
        append_varuint(frame, count)
    append_varuint(frame, register)


def append_float(frame: Record, value: float) -> None:
    put_float32(frame, frame.length, value)
    frame.length += 4


def append_value(frame: Record, kind: int, register: int, value: float) -> None:
    """Scaled integers truncate and saturate; plain ones wrap."""
    if kind == FLOAT32:
        append_float(frame, value)
        return
    step, largest = _step(register, kind), (1 << (8 * size_of(kind) - 1)) - 1
    raw = -largest - 1
    if math.isfinite(value):
        raw = int(clamp(value / step, -float(largest), float(largest)) if step else value)
    put_integer(frame, frame.length, size_of(kind), raw)
    frame.length += size_of(kind)


def pad(frame: Record) -> None:
    for _ in range(padded_length(frame.length) - frame.length):
        append_byte(frame, PADDING)


def is_addressed_to(frame: Record, prefix: float, node: float) -> bool:
    """Whether that drive obeys the frame, whichever host sent it."""
    destination = frame.id & BROADCAST_NODE
    return bool(frame.id >> 16 == prefix and destination in (int(node), BROADCAST_NODE))
