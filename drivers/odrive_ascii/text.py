"""Words, decimal numbers and checksums in a frame that holds one line."""

import math

import numpy as np

from twinrig.drivers.decimals import MINUS, print_decimal, print_scaled, read_decimal, read_digits, read_sign
from twinrig.drivers.links.text import CR, LF
from twinrig.loop.frames import MAX_FRAME_BYTES, append_byte
from twinrig.loop.primitives import Record

SPACE, STAR = b" *"
DECIMALS = 6
_NAN, _INFINITY = (int.from_bytes(word, "big") for word in (b"nan", b"inf"))


def character(frame: Record, index: int) -> int:
    return int(np.int64(frame.data[index]))


def starts_with(frame: Record, word: Record) -> bool:
    """`word` is an array of bytes."""
    index = 0
    while index < min(len(word), frame.length) and frame.data[index] == word[index]:
        index += 1
    return index == len(word)


def find(frame: Record, wanted: int, start: int, end: int) -> int:
    """Or `end`."""
    while start < end and character(frame, start) != wanted:
        start += 1
    return start


def _checksum(frame: Record, end: int) -> int:
    total = 0
    for index in range(end):
        total ^= character(frame, index)
    return total


def has_checksum(frame: Record, star: int, end: int) -> bool:
    """Whether what stands between the star and `end` is the XOR of all before it."""
    stated, index = read_digits(frame.data, star + 1, end, 0.0)
    return index == end and 2 <= end - star <= 4 and stated == _checksum(frame, star)


def checked_length(frame: Record) -> int:
    """Of the text before the checksum, or -1 if that is missing or wrong, or the line has no end."""
    end = int(frame.length)
    while end > 0 and character(frame, end - 1) in (CR, LF):
        end -= 1
    star = find(frame, STAR, 0, end)
    return star if end < frame.length and has_checksum(frame, star, end) else -1


def read_number(frame: Record, start: int, end: int) -> tuple[float, int]:
    """The next word as a number, and where it ends. That is -1 if it is no number, or if `start` was -1."""
    if start < 0:
        return math.nan, -1
    while start < end and character(frame, start) == SPACE:
        start += 1
    end = find(frame, SPACE, start, end)
    sign, first = read_sign(frame.data, start, end)
    if end - first == 3:
        word = character(frame, first) << 16 | character(frame, first + 1) << 8 | character(frame, first + 2)
        if word in (_NAN, _INFINITY):
            return math.nan if word == _NAN else sign * math.inf, end
    value, index = read_decimal(frame.data, start, end)
    return (value, end) if index == end and not math.isnan(value) else (math.nan, -1)


def put_word(frame: Record, word: Record) -> None:
    for index in range(len(word)):
        append_byte(frame, int(np.int64(word[index])))


def put_digits(frame: Record, value: int) -> None:
    frame.length = print_scaled(frame.data, int(np.int64(frame.length)), MAX_FRAME_BYTES, value, 0)


def put_number(frame: Record, value: float, is_padded: bool) -> None:
    """To six decimals. Unless it is padded, zeros at the end are left out: the line is slow."""
    if math.isfinite(value):
        start = int(np.int64(frame.length))
        frame.length = print_decimal(frame.data, start, MAX_FRAME_BYTES, value, DECIMALS, is_padded)
        return
    if value < 0.0:
        append_byte(frame, MINUS)
    for shift in (16, 8, 0):
        append_byte(frame, (_NAN if math.isnan(value) else _INFINITY) >> shift & 0xFF)


def put_checksum(frame: Record) -> None:
    total = _checksum(frame, frame.length)
    append_byte(frame, STAR)
    put_digits(frame, total)
