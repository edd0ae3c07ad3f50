"""The ASCII protocol's lines, and how replies are told apart.

A reply does not say what it answers, so one that is lost would shift all later ones. But a drive repeats the number
of a motor that it does not have: `f 124` draws `invalid motor 124`. So reads go out in a batch between two such
tags, an even one and the next. Values count only if both tags come back with the right number of lines between them.

Words, decimal numbers and checksums in a frame that holds one line.
"""

import functools
import math
import operator
from collections.abc import Iterable
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from twinrig.drivers.decimals import MINUS, print_decimal, print_scaled, read_decimal, read_digits, read_sign
from twinrig.drivers.links.hex_text import CR, LF
from twinrig.drivers.odrive.parameters import paths_of
from twinrig.loop.io.frames import MAX_FRAME_BYTES, Frame, append_byte
from twinrig.loop.jit.primitives import Struct

SPACE, STAR = b" *"
DECIMALS = 6


class Property(IntEnum):
    """The rows of the table of names. A status batch reads the first four, and then one of the next two."""

    STATE = 0
    ERROR = 1  # after the state, so that a drive is never seen idle before its reason is
    ERROR_DETAIL = 2
    CURRENT = 3
    TEMPERATURE = 4
    BUS_VOLTAGE = 5
    REQUESTED_STATE = 6
    VELOCITY_LIMIT = 7
    CURRENT_LIMIT = 8
    CONTROL_MODE = 9
    INPUT_MODE = 10
    TORQUE_CONSTANT = 11
    WATCHDOG_TIMEOUT = 12
    ENABLE_WATCHDOG = 13
    MOTOR_DIRECTION = 14
    BRAKE_RESISTOR = 15
    REGENERATION_LIMIT = 16
    MOTOR_CALIBRATED = 17
    ENCODER_READY = 18


class Kind(IntEnum):
    """A frame's id. The answer to a parameter's batch has that batch's tag instead."""

    OTHER = 0
    TAG = 1
    MOTION = 2
    SETPOINT = 3
    KEEPALIVE = 4
    READ = 32  # plus the property, for the question and for the answer
    WRITE = 64  # plus the property


STATUS_READS = 5
FIRST_STATUS_TAG, FIRST_PARAMETER_TAG, LAST_TAG = 100, 1000, 999_999
TAGS_PER_ROUND = 4  # a batch with the temperature, and one with the bus voltage
LONGEST_VALUE = 9  # characters, at which the drive cuts the answer to a read
LONGEST_NAME = 62  # a batch must fit in one frame
# A row of the table: the value that an emulator keeps, the name's length, and its characters.
VALUE, NAME_LENGTH, NAME, COLUMNS = 0, 1, 2, 2 + LONGEST_NAME


def word(text: str) -> NDArray[np.uint8]:
    return np.frombuffer(text.encode(), np.uint8).copy()


INVALID_MOTOR = word("invalid motor ")


def line(text: str) -> bytes:
    """Ends in LF alone: after a CR, that would be an empty line, which draws an error."""
    return f"{text}*{functools.reduce(operator.xor, text.encode(), 0)}\n".encode()


def text_of(data: bytes) -> str:
    return data.decode("ascii", "replace").partition("*")[0].strip()


def names_of(motor: int) -> list[str]:
    paths = paths_of("0.5", motor)._asdict()
    return [paths[row.name.lower()] for row in Property]


def table_of(names: Iterable[str]) -> list[list[int]]:
    return [[0, len(name), *name.encode().ljust(LONGEST_NAME, b"\0")] for name in names]


_NAN, _INFINITY = (int.from_bytes(word, "big") for word in (b"nan", b"inf"))


def character(frame: Frame, index: int) -> int:
    return int(np.int64(frame.data[index]))


def starts_with(frame: Frame, word: Struct) -> bool:
    """`word` is an array of bytes."""
    index = 0
    while index < min(len(word), frame.length) and frame.data[index] == word[index]:
        index += 1
    return index == len(word)


def find(frame: Frame, wanted: int, start: int, end: int) -> int:
    """Or `end`."""
    while start < end and character(frame, start) != wanted:
        start += 1
    return start


def _checksum(frame: Frame, end: int) -> int:
    total = 0
    for index in range(end):
        total ^= character(frame, index)
    return total


def has_checksum(frame: Frame, star: int, end: int) -> bool:
    """Whether what stands between the star and `end` is the XOR of all before it."""
    stated, index = read_digits(frame.data, star + 1, end, 0.0)
    return index == end and 2 <= end - star <= 4 and stated == _checksum(frame, star)


def checked_length(frame: Frame) -> int:
    """Of the text before the checksum, or -1 if that is missing or wrong, or the line has no end."""
    end = int(frame.length)
    while end > 0 and character(frame, end - 1) in (CR, LF):
        end -= 1
    star = find(frame, STAR, 0, end)
    return star if end < frame.length and has_checksum(frame, star, end) else -1


def read_number(frame: Frame, start: int, end: int) -> tuple[float, int]:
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


def put_word(frame: Frame, word: Struct) -> None:
    for index in range(len(word)):
        append_byte(frame, int(np.int64(word[index])))


def put_digits(frame: Frame, value: int) -> None:
    frame.length = print_scaled(frame.data, int(np.int64(frame.length)), MAX_FRAME_BYTES, value, 0)


def put_number(frame: Frame, value: float, is_padded: bool) -> None:
    """To six decimals. Unless it is padded, zeros at the end are left out: the line is slow."""
    if math.isfinite(value):
        start = int(np.int64(frame.length))
        frame.length = print_decimal(frame.data, start, MAX_FRAME_BYTES, value, DECIMALS, is_padded)
        return
    if value < 0.0:
        append_byte(frame, MINUS)
    for shift in (16, 8, 0):
        append_byte(frame, (_NAN if math.isnan(value) else _INFINITY) >> shift & 0xFF)


def put_checksum(frame: Frame) -> None:
    total = _checksum(frame, frame.length)
    append_byte(frame, STAR)
    put_digits(frame, total)
