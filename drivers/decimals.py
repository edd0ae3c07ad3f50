"""Reads and prints decimal numbers inside the tick. `text` is any array of character codes."""

import math

import numpy as np

from twinrig.drivers.links.hex_text import LOWER_CASE_BIT
from twinrig.loop.jit.primitives import Struct

POINT, MINUS, _PLUS, _ZERO, _EXPONENT = b".-+0e"
LARGEST_PRINTED = 1e12  # so that a number's millionths fit in 64 bits, and three numbers in a frame


def _character(text: Struct, index: int, end: int) -> int:
    return int(np.int64(text[index])) if index < end else 0


def read_sign(text: Struct, index: int, end: int) -> tuple[float, int]:
    character = _character(text, index, end)
    return -1.0 if character == MINUS else 1.0, index + 1 if character in (_PLUS, MINUS) else index


def read_digits(text: Struct, index: int, end: int, value: float) -> tuple[float, int]:
    """`value` with the digits that stand there appended, and where they end."""
    while 0 <= _character(text, index, end) - _ZERO <= 9:
        value, index = 10.0 * value + (_character(text, index, end) - _ZERO), index + 1
    return value, index


def read_decimal(text: Struct, start: int, end: int) -> tuple[float, int]:
    """The number that starts there, or NaN; and where it ends."""
    sign, first = read_sign(text, start, end)
    value, index = read_digits(text, first, end, 0.0)
    has_digits, exponent = index > first, 0.0
    if _character(text, index, end) == POINT:
        first = index + 1
        value, index = read_digits(text, first, end, value)
        has_digits, exponent = has_digits or index > first, float(first - index)
    if has_digits and _character(text, index, end) | LOWER_CASE_BIT == _EXPONENT:
        exponent_sign, first = read_sign(text, index + 1, end)
        written, index = read_digits(text, first, end, 0.0)
        has_digits, exponent = index > first, exponent + exponent_sign * written
    if not has_digits:
        return math.nan, index
    return sign * (value * 10.0**exponent if exponent >= 0.0 else value / 10.0**-exponent), index


def print_scaled(text: Struct, start: int, end: int, scaled: int, decimals: int) -> int:
    """Print `scaled`, which is not negative, with a point before its last `decimals` digits.

    Returns where it ends. What would lie beyond `end` is left out.
    """
    digits, rest = 1, scaled // 10
    while rest or digits <= decimals:
        digits, rest = digits + 1, rest // 10
    point = start + digits - decimals
    after = point + decimals + 1 if decimals else point
    for index in range(after - 1, start - 1, -1):
        if index < end:
            text[index] = POINT if index == point else _ZERO + scaled % 10
        if index != point:
            scaled //= 10
    return min(after, end)


def print_decimal(text: Struct, start: int, end: int, value: float, decimals: int, is_padded: bool) -> int:
    """Print a finite number, as `print_scaled` does. Unless it is padded, zeros after the point are left out."""
    if value < 0.0 and start < end:
        text[start] = MINUS
        start += 1
    scaled = int(min(abs(value), LARGEST_PRINTED) * 10**decimals + 0.5)
    while not is_padded and decimals and scaled % 10 == 0:
        scaled, decimals = scaled // 10, decimals - 1
    return print_scaled(text, start, end, scaled, decimals)
