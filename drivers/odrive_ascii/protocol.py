"""The ASCII protocol's lines, and how replies are told apart.

A reply does not say what it answers, so one that is lost would shift all later ones. But a drive repeats the number
of a motor that it does not have: `f 124` draws `invalid motor 124`. So reads go out in a batch between two such
tags, an even one and the next. Values count only if both tags come back with the right number of lines between them.
"""

import functools
import operator
from collections.abc import Iterable
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from twinrig.drivers.odrive.parameters import paths_of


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
    FEED = 4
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
