"""Words, decimal numbers and checksums in a frame that holds one line."""

import math

import numpy as np

from twinrig.drivers.links.text import CR, LF
from twinrig.loop.frames import MAX_FRAME_BYTES, append_byte
from twinrig.loop.primitives import Record

SPACE, STAR, _PLUS, _MINUS, _POINT, _ZERO, _EXPONENT = b" *+-.0e"
DECIMALS = 6
_SCALE = 10**DECIMALS
_LARGEST = 1e12  # so that a number's millionths fit in 64 bits, and three numbers in a frame
_LOWER_CASE_BIT = 0x20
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


def has_checksum(frame: Record, star: int, end: int) -> bool:
    """Whether what stands between the star and `end` is the XOR of all before it."""
    total, stated = 0, 0
    for index in range(star):
        total ^= character(frame, index)
    for index in range(star + 1, end):
        digit = character(frame, index) - _ZERO
        if not 0 <= digit <= 9:
            return False
        stated = 10 * stated + digit
    return 2 <= end - star <= 4 and stated == total


def checked_length(frame: Record) -> int:
    """Of the text before the checksum, or -1 if that is missing or wrong, or the line has no end."""
    end = int(frame.length)
    while end > 0 and character(frame, end - 1) in (CR, LF):
        end -= 1
    star = find(frame, STAR, 0, end)
    return star if end < frame.length and has_checksum(frame, star, end) else -1


def _read_digits(frame: Record, index: int, end: int, value: float) -> tuple[float, int]:
    while index < end and 0 <= character(frame, index) - _ZERO <= 9:
        value = 10.0 * value + (character(frame, index) - _ZERO)
        index += 1
    return value, index


def _read_sign(frame: Record, index: int, end: int) -> tuple[float, int]:
    if index < end and character(frame, index) in (_PLUS, _MINUS):
        return -1.0 if character(frame, index) == _MINUS else 1.0, index + 1
    return 1.0, index


def read_number(frame: Record, start: int, end: int) -> tuple[float, int]:
    """The next word as a number, and where it ends. That is -1 if it is no number, or if `start` was -1."""
    if start < 0:
        return math.nan, -1
    while start < end and character(frame, start) == SPACE:
        start += 1
    end = find(frame, SPACE, start, end)
    sign, first = _read_sign(frame, start, end)
    if end - first == 3:
        word = character(frame, first) << 16 | character(frame, first + 1) << 8 | character(frame, first + 2)
        if word in (_NAN, _INFINITY):
            return math.nan if word == _NAN else sign * math.inf, end
    value, index = _read_digits(frame, first, end, 0.0)
    digits, decimals = index - first, 0
    if index < end and character(frame, index) == _POINT:
        point = index
        value, index = _read_digits(frame, point + 1, end, value)
        decimals = index - point - 1
    value /= 10.0**decimals
    if index < end and character(frame, index) | _LOWER_CASE_BIT == _EXPONENT:
        exponent_sign, first = _read_sign(frame, index + 1, end)
        exponent, index = _read_digits(frame, first, end, 0.0)
        if index == first:
            return math.nan, -1
        value *= 10.0 ** (exponent_sign * exponent)
    return (sign * value, end) if index == end and digits + decimals else (math.nan, -1)


def put_word(frame: Record, word: Record) -> None:
    for index in range(len(word)):
        append_byte(frame, int(np.int64(word[index])))


def put_digits(frame: Record, value: int, least: int) -> None:
    count, rest = 1, value // 10
    while rest or count < least:
        count, rest = count + 1, rest // 10
    if frame.length + count <= MAX_FRAME_BYTES:
        for place in range(count - 1, -1, -1):
            frame.data[frame.length + place] = _ZERO + value % 10
            value //= 10
        frame.length += count


def put_number(frame: Record, value: float, is_padded: bool) -> None:
    """To six decimals. Unless it is padded, zeros at the end are left out: the line is slow."""
    if value < 0.0:
        append_byte(frame, _MINUS)
    if not math.isfinite(value):
        for shift in (16, 8, 0):
            append_byte(frame, (_NAN if math.isnan(value) else _INFINITY) >> shift & 0xFF)
        return
    millionths = int(min(abs(value), _LARGEST) * _SCALE + 0.5)
    put_digits(frame, millionths // _SCALE, 1)
    fraction, decimals = millionths % _SCALE, DECIMALS
    while not is_padded and decimals and fraction % 10 == 0:
        fraction, decimals = fraction // 10, decimals - 1
    if decimals:
        append_byte(frame, _POINT)
        put_digits(frame, fraction, decimals)


def put_checksum(frame: Record) -> None:
    total = 0
    for index in range(frame.length):
        total ^= character(frame, index)
    append_byte(frame, STAR)
    put_digits(frame, total, 1)
