"""Framing, parsing and printing of text lines. A pattern table has a row for each character or number in a line."""

import math
from enum import IntEnum

import numpy as np

from twinrig.drivers.decimals import LARGEST_PRINTED, POINT, print_decimal, read_decimal, read_digits
from twinrig.drivers.links.hex_text import CR, LF
from twinrig.sdk import (
    MAX_FRAME_BYTES,
    NO_INDEX,
    Array,
    Clock,
    Frame,
    FrameClass,
    Port,
    Queue,
    Record,
    SensorOutputs,
    Values,
    address_of,
    append_byte,
    block,
    floats_at,
    frame_at,
    framing,
    get_unsigned,
    incoming_byte,
    pack_bytes,
    push_frame,
    values_of,
)


class Token(IntEnum):
    """The first value of a pattern row, which is (token, slot, scale, wrap). Any other token is a character code."""

    NUMBER = -1
    UNUSED_NUMBER = -2


SPACE, TAB = b" \t"
_TILDE, _QUESTION = b"~?"
_ROW = 4
_DECIMALS = 5
_SYNCHRONISED = 0  # in `port.framing`: whether the next byte is known to start a line


def _unpack(port: Port, start: int, frames: Queue, now_ns: int) -> int:
    """Extract one line. Everything up to the first line ending is discarded, since a port can open mid-line."""
    end, is_text = start, True
    while end < port.incoming_count and incoming_byte(port, end) not in (CR, LF):
        is_text = is_text and (SPACE <= incoming_byte(port, end) <= _TILDE or incoming_byte(port, end) == TAB)
        end += 1
    is_too_long = end - start >= MAX_FRAME_BYTES
    if end == port.incoming_count and not is_too_long:
        return 0
    if port.framing[_SYNCHRONISED] and (is_too_long or not is_text):
        port.garbled += 1
    elif port.framing[_SYNCHRONISED] and end > start:
        frame = push_frame(frames, now_ns, 0, end + 1 - start, FrameClass.OTHER, NO_INDEX)
        for index in range(frame.length):
            frame.data[index] = port.incoming[start + index]
    port.framing[_SYNCHRONISED] = end < port.incoming_count
    return int(min(end + 1, port.incoming_count) - start)


LINES = framing(_unpack, pack_bytes)


def _character(frame: Frame, index: int) -> int:
    return get_unsigned(frame, index, 1) if index < frame.length else 0


def _skip_blanks(frame: Frame, index: int) -> int:
    while _character(frame, index) in (SPACE, TAB):
        index += 1
    return index


def _has_bare_point(frame: Frame, start: int, end: int) -> bool:
    """Whether the number has no digit after its decimal point, which means that characters were lost."""
    for index in range(start, end):
        if _character(frame, index) == POINT:
            return read_digits(frame.data, index + 1, end, 0.0)[1] == index + 1
    return False


def _parse_line(frame: Frame, pattern: Values, slots: Array[float], stores: bool) -> bool:
    """Return whether the whole line matches the pattern. With `stores`, write its numbers to the slots."""
    rows, index = values_of(pattern), 0
    for row in range(0, pattern.count, _ROW):
        token, start = rows[row], _skip_blanks(frame, index)
        if token < 0:
            value, index = read_decimal(frame.data, start, frame.length)
            matches = math.isfinite(value * rows[row + 2]) and not _has_bare_point(frame, start, index)
            if stores and token == Token.NUMBER:
                slot, value, wrap = int(rows[row + 1]), value * rows[row + 2], rows[row + 3]
                if wrap and math.isfinite(slots[slot]):
                    value += wrap * np.rint((slots[slot] - value) / wrap)
                slots[slot] = value
        elif token in (SPACE, TAB):
            matches, index = start > index, start
        else:
            matches, index = _character(frame, start) == token, start + 1
        if not matches:
            return False
    return _character(frame, _skip_blanks(frame, index)) in (CR, LF)


@block
def decode(
    _i: Record, sensor: SensorOutputs, _p: Record, _s: Record, clock: Clock, frames: Queue, pattern: Values
) -> None:
    """Decode each line that matches the pattern in full."""
    slots = floats_at(address_of(sensor))
    for index in range(frames.count):
        if _parse_line(frame_at(frames, index), pattern, slots, False):
            _parse_line(frame_at(frames, index), pattern, slots, True)
            sensor.sample_time = clock.now_s


def _print_number(frame: Frame, value: float) -> None:
    if abs(value) < LARGEST_PRINTED:
        start = int(np.int64(frame.length))
        frame.length = print_decimal(frame.data, start, MAX_FRAME_BYTES, value, _DECIMALS, value != 0.0)
    else:
        append_byte(frame, _QUESTION)


@block
def emulate(actual: Record, _o: Record, _p: Record, _s: Record, clock: Clock, frames: Queue, pattern: Values) -> None:
    """Print one sample."""
    frame, rows = push_frame(frames, clock.now_ns, 0, 0, FrameClass.OTHER, NO_INDEX), values_of(pattern)
    for row in range(0, pattern.count, _ROW):
        if rows[row] >= 0:
            append_byte(frame, int(rows[row]))
            continue
        value = floats_at(address_of(actual))[int(rows[row + 1])] if rows[row] == Token.NUMBER else 0.0
        value /= rows[row + 2]
        _print_number(frame, value % abs(rows[row + 3] / rows[row + 2]) if rows[row + 3] else value)
    if frame.length == MAX_FRAME_BYTES:  # the line was truncated, so it must not end in a number
        frame.data[MAX_FRAME_BYTES - 2], frame.length = _QUESTION, MAX_FRAME_BYTES - 1
    append_byte(frame, LF)
