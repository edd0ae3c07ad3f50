"""Conversion between the drive's shaft and the output shaft.

`ratio` is the drive's motion divided by the output's, and is negative for a reversed axis.
"""

import math
from typing import Annotated

from twinrig.loop.axis import Command, Measured, Mode, Sent
from twinrig.loop.block import block
from twinrig.loop.jit.structs import Record, units_of
from twinrig.loop.layout import Clock


class AxisFeedback(Measured):
    """An axis's feedback at the output shaft, with the time since each part was received."""

    state: float
    error: float
    age: Annotated[float, "s"]  # of the position and velocity
    torque_age: Annotated[float, "s"]
    status_age: Annotated[float, "s"]
    temperature_age: Annotated[float, "s"]
    bus_voltage_age: Annotated[float, "s"]


class Gear(Record):
    ratio: float


FEEDBACK_UNITS = units_of(AxisFeedback)
AGES = ("age", "torque_age", "status_age", "temperature_age", "bus_voltage_age")
SLOW = ("temperature", "bus_voltage")  # values that drives report less often
SLOW_STAMPS = ("temperature_time", "bus_voltage_time")


class StampedFeedback(Measured):
    state: float
    error: float
    motion_time: float
    torque_time: float
    status_time: float
    temperature_time: float
    bus_voltage_time: float
    origin: float


@block
def convert_feedback(drive: StampedFeedback, axis: AxisFeedback, gear: Gear, _s: Record, clock: Clock) -> None:
    """Convert the drive's feedback to the output shaft, and its time stamps to ages."""
    axis.position = drive.position / gear.ratio - drive.origin
    axis.velocity = drive.velocity / gear.ratio
    axis.torque = drive.torque * gear.ratio
    axis.current = drive.current if gear.ratio > 0.0 else -drive.current
    axis.temperature, axis.bus_voltage = drive.temperature, drive.bus_voltage
    axis.state, axis.error = drive.state, drive.error
    axis.age = clock.now_s - drive.motion_time
    axis.torque_age = clock.now_s - drive.torque_time
    axis.status_age = clock.now_s - drive.status_time
    axis.temperature_age = clock.now_s - drive.temperature_time
    axis.bus_voltage_age = clock.now_s - drive.bus_voltage_time


class SlowValues(Record):
    temperature: float
    bus_voltage: float
    temperature_time: float
    bus_voltage_time: float
    new_temperature: float
    new_bus_voltage: float


@block
def stamp_slow_values(_i: Record, drive: SlowValues, _p: Record, _s: Record, clock: Clock) -> None:
    """Time-stamp a newly decoded temperature or bus voltage.

    The decoder writes to the `new_` rows, which are reset to NaN in each tick, so drivers need no stamps for these.
    """
    if not math.isnan(drive.new_temperature):
        drive.temperature, drive.temperature_time = drive.new_temperature, clock.now_s
    if not math.isnan(drive.new_bus_voltage):
        drive.bus_voltage, drive.bus_voltage_time = drive.new_bus_voltage, clock.now_s
    drive.new_temperature = drive.new_bus_voltage = math.nan


class EnabledCommand(Command):
    enabled: float


def command_to_output(drive: EnabledCommand | Sent, axis: EnabledCommand | Sent, ratio: float, origin: float) -> None:
    """Convert a command from the drive's shaft to the output shaft."""
    axis.mode, axis.enabled = drive.mode, drive.enabled
    axis.position, axis.velocity = drive.position / ratio - origin, drive.velocity / ratio
    axis.torque, axis.kp, axis.kd = drive.torque * ratio, drive.kp * ratio**2, drive.kd * ratio**2
    axis.torque_limit, axis.velocity_limit = drive.torque_limit * abs(ratio), drive.velocity_limit / abs(ratio)


class SentWithOrigin(Sent):
    origin: float


@block
def convert_sent(wire: SentWithOrigin, sent: Sent, gear: Gear, _s: Record, _c: Clock) -> None:
    """Convert a command that was decoded from the wire to the output shaft."""
    command_to_output(wire, sent, gear.ratio, wire.origin)
    if wire.mode < Mode.POSITION:  # no position was sent, so the origin does not apply
        sent.position = 0.0
    sent.fed_time = wire.fed_time
