"""What the emulated joint actuators share."""

import math
from typing import Any, Literal

from pydantic import Field

from twinrig.drivers.impedance.signals import MotorRanges, wrapped
from twinrig.sdk import (
    EmulatorConfig,
    FirmwareInputs,
    FirmwareOutputs,
    Frame,
    Mode,
    Record,
    Time,
    Values,
    put_value,
    values_of,
)

TIMEOUT_STEP_S = 50e-6  # of the watchdog's register, in both families


class ImpedanceEmulatorConfig(EmulatorConfig):
    watchdog: Time | None = Field(
        default=None, description="A time-out that the firmware uses whatever is written to it; `0 s` is none at all."
    )
    stored_watchdog: Time | None = Field(
        default=None, description="The time-out after a power-up, which `0 s` turns off; by default, the rig's."
    )
    beyond_range: Literal["wrap", "clamp"] = Field(
        default="wrap", description="What the reported position does beyond the end of its range."
    )

    factory_settings = {"stored_watchdog": "0 s"}
    has_own_loop = True


class FirmwareParameters(Record):
    axis: float
    node: float
    wraps: float
    fixed_watchdog_s: float  # NaN if the register sets the time-out


def watchdog_s(params: FirmwareParameters, register: float) -> float:
    if math.isnan(params.fixed_watchdog_s):
        return register * TIMEOUT_STEP_S if register else math.inf
    return params.fixed_watchdog_s


def power_up(motor: FirmwareInputs, drive: FirmwareOutputs, lowest_rad: float, ram: Values, stored: Values) -> None:
    """Load the stored settings, and lose the count of turns: the position is within one turn above `lowest_rad`."""
    drive.origin += math.floor((motor.position - lowest_rad) / math.tau) * math.tau
    for index in range(stored.count):
        values_of(ram)[index] = values_of(stored)[index]


def clear_command(drive: FirmwareOutputs) -> None:
    drive.mode = Mode.IMPEDANCE
    drive.position = drive.velocity = drive.torque = drive.kp = drive.kd = 0.0


def put_motion(
    frame: Frame, fields: Any, ranges: MotorRanges, params: FirmwareParameters, motor: FirmwareInputs
) -> None:
    position = wrapped(motor.position, ranges.position_range) if params.wraps else motor.position
    put_value(frame, fields.position, position / ranges.position_range)
    put_value(frame, fields.velocity, motor.velocity / ranges.velocity_range)
    put_value(frame, fields.torque, motor.torque / ranges.torque_range)
