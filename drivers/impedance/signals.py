"""Signals whose codes span a range of the motor, and the table that an axis's blocks share."""

import math
from typing import Any, NamedTuple

from twinrig.sdk import (
    VALUES_BYTES,
    FirmwareOutputs,
    Frame,
    Record,
    Sent,
    Signal,
    Values,
    address_of,
    first_values_of,
    get_value,
    put_value,
    record_at,
)


class Ranges(NamedTuple):
    """The values of the highest codes, at the motor's shaft."""

    position: float
    velocity: float
    torque: float
    kp: float = 500.0
    kd: float = 5.0


class MotorRanges(Record):
    position_range: float
    velocity_range: float
    torque_range: float
    kp_range: float
    kd_range: float


class Shared(MotorRanges):
    """An axis's table. The decoders also run on faulted frames, so they write only what no fault can change."""

    ranges_read: float  # one bit for each range that the motor has reported
    cleared_s: float = -math.inf  # when the motor's errors were last cleared
    # The encoder writes the rest: the limits that it enforces, and the latest feedback.
    torque_limit: float = math.inf
    velocity_limit: float = math.inf
    position: float = math.nan
    velocity: float = math.nan
    is_aligned: float
    is_spring_on_host: float
    position_offset: float  # the whole spans by which the target exceeds the position in the frame


class Impedance(Record):
    """The contents of an impedance command."""

    position: float
    velocity: float
    torque: float
    kp: float
    kd: float


def range_constants(ranges: Ranges) -> dict[str, float]:
    return {f"{name}_range": value for name, value in ranges._asdict().items()}


def shared_table(ranges: Ranges) -> list[float]:
    return list((first_values_of(Shared) | range_constants(ranges)).values())


def shared_of(table: Values) -> Shared:
    return record_at(address_of(table) + VALUES_BYTES, Shared)


def bipolar(start: int, bits: int, *, in_id: bool = False) -> Signal:
    """Declare a signal from -1 to 1 times a range. It has no code for 0."""
    return Signal(start, bits, is_big_endian=True, in_id=in_id, scale=2 / (2**bits - 1), offset=-1.0)


def unipolar(start: int, bits: int) -> Signal:
    """Declare a signal from 0 to 1 times a range."""
    return Signal(start, bits, is_big_endian=True, scale=1 / (2**bits - 1))


def put_command(frame: Frame, fields: Any, ranges: MotorRanges, command: Impedance) -> None:
    """Write a command. A range that is not yet known gives the code nearest to 0."""
    # The top position code is never used. With the other fields at their top, it would be a Damiao's "set zero".
    top = 1.0 - fields.position.scale
    position = command.position / ranges.position_range
    put_value(frame, fields.position, top if position > top else position)
    put_value(frame, fields.velocity, command.velocity / ranges.velocity_range)
    put_value(frame, fields.torque, command.torque / ranges.torque_range)
    put_value(frame, fields.kp, command.kp / ranges.kp_range)
    put_value(frame, fields.kd, command.kd / ranges.kd_range)


def get_command(frame: Frame, fields: Any, ranges: MotorRanges, command: Impedance | Sent | FirmwareOutputs) -> None:
    command.position = get_value(frame, fields.position) * ranges.position_range
    command.velocity = get_value(frame, fields.velocity) * ranges.velocity_range
    command.torque = get_value(frame, fields.torque) * ranges.torque_range
    command.kp = get_value(frame, fields.kp) * ranges.kp_range
    command.kd = get_value(frame, fields.kd) * ranges.kd_range


def wrapped(position: float, position_range: float) -> float:
    return (position + position_range) % (2.0 * position_range) - position_range
