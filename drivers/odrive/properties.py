"""The parameters that compiled code knows by number. The ASCII protocol and the SDO emulator share them."""

import math
from enum import IntEnum

from twinrig.sdk import Command, FirmwareInputs


class Property(IntEnum):
    """Each is named as in `Paths`. An ASCII status batch reads the first four, and then one of the next two."""

    STATE = 0
    ERROR = 1  # read after the state, so that a drive is never seen idle before its error is known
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


def apply_write(row: int, value: float, torque_constant: float, drive: Command) -> None:
    if row == Property.VELOCITY_LIMIT:
        drive.velocity_limit = value * math.tau
    elif row == Property.CURRENT_LIMIT:
        drive.torque_limit = value * torque_constant
    elif row == Property.CONTROL_MODE:
        drive.mode = value


def live_value(row: int, motor: FirmwareInputs, drive: Command, torque_constant: float, otherwise: float) -> float:
    """Return a property that follows the supply or the active command, and `otherwise` for any other."""
    if row == Property.BUS_VOLTAGE:
        return motor.bus_voltage
    if row == Property.VELOCITY_LIMIT:
        return drive.velocity_limit / math.tau
    if row == Property.CURRENT_LIMIT:
        return drive.torque_limit / torque_constant
    return drive.mode if row == Property.CONTROL_MODE else otherwise
