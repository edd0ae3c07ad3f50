"""Between the drive's shaft and the output shaft. `ratio` is the first's motion over the second's, with its sign."""

import math

from twinrig.loop.axis import FEEDBACK, MEASURED, SENT, STAMPS, Mode
from twinrig.loop.block import block
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock

SLOW = ("temperature", "bus_voltage")
AGES = ("age", "torque_age", "status_age", "temperature_age", "bus_voltage_age")
SLOW_STAMPS = ("temperature_time", "bus_voltage_time")
READBACK = dict(MEASURED) | {"state": "", "error": ""} | dict.fromkeys(AGES, "s")


@block(
    reads=[*(name for name in FEEDBACK if name in READBACK), *STAMPS, *SLOW_STAMPS, "origin"],
    writes=READBACK,
    parameters=["ratio"],
)
def convert_feedback(drive: Struct, axis: Struct, gear: Struct, _: Record, clock: Clock) -> None:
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


@block(writes=[*SLOW, *SLOW_STAMPS, *(f"new_{field}" for field in SLOW)])
def stamp_slow_values(_i: Record, drive: Struct, _p: Record, _s: Record, clock: Clock) -> None:
    """A driver writes these where they are wiped after each tick, so it need not say when it last had them."""
    if not math.isnan(drive.new_temperature):
        drive.temperature, drive.temperature_time = drive.new_temperature, clock.now_s
    if not math.isnan(drive.new_bus_voltage):
        drive.bus_voltage, drive.bus_voltage_time = drive.new_bus_voltage, clock.now_s
    drive.new_temperature = drive.new_bus_voltage = math.nan


def command_to_output(drive: Struct, axis: Struct, ratio: float, origin: float) -> None:
    axis.mode, axis.enabled = drive.mode, drive.enabled
    axis.position, axis.velocity = drive.position / ratio - origin, drive.velocity / ratio
    axis.torque, axis.kp, axis.kd = drive.torque * ratio, drive.kp * ratio**2, drive.kd * ratio**2
    axis.torque_limit, axis.velocity_limit = drive.torque_limit * abs(ratio), drive.velocity_limit / abs(ratio)


@block(reads=[*SENT, "origin"], writes=SENT, parameters=["ratio"])
def convert_sent(wire: Struct, sent: Struct, gear: Struct, _s: Record, _c: Clock) -> None:
    command_to_output(wire, sent, gear.ratio, wire.origin)
    if wire.mode < Mode.POSITION:  # no position was sent, so the origin does not apply
        sent.position = 0.0
    sent.fed_time = wire.fed_time
