"""The numbers of register map 5. Registers count in revolutions, at the output of the drive's own configured gear."""

from enum import IntEnum

import numpy as np

REGISTER_MAP_VERSION = 5
# The version word of release 0.1-20250327. Earlier firmware takes a negative limit literally, and accelerates away.
OLDEST_FIRMWARE = 0x00010A
EMULATOR_MODEL = 0x454D55  # "EMU"; every real board reports 0
NO_LIMIT = -1.0  # of speed or acceleration; NaN would mean the configured one
POSITION_RANGE_REV = 65536.0  # a reported position wraps at half of this, either way
EXACT_POSITION_REV = 2048.0
FIRST_LIMITING_CODE = 96


class Register(IntEnum):
    MODE = 0x000
    POSITION = 0x001
    VELOCITY = 0x002
    TORQUE = 0x003
    Q_CURRENT = 0x004
    D_CURRENT = 0x005
    MOTOR_TEMPERATURE = 0x00A
    VOLTAGE = 0x00D
    BOARD_TEMPERATURE = 0x00E
    FAULT = 0x00F
    SET_Q_CURRENT = 0x01C
    SET_D_CURRENT = 0x01D
    SET_POSITION = 0x020
    SET_VELOCITY = 0x021
    FEED_FORWARD = 0x022
    KP_SCALE = 0x023
    KD_SCALE = 0x024
    TORQUE_LIMIT = 0x025
    STOP_POSITION = 0x026
    WATCHDOG = 0x027
    VELOCITY_LIMIT = 0x028
    ACCELERATION_LIMIT = 0x029
    FIXED_VOLTAGE = 0x02A
    INTEGRAL_SCALE = 0x02B
    IGNORE_BOUNDS = 0x02D
    CONTROL_POSITION = 0x038
    MILLISECONDS = 0x070
    MODEL = 0x100
    FIRMWARE = 0x101
    REGISTER_MAP = 0x102
    SERIAL_LOW = 0x120
    SERIAL_HIGH = 0x122
    REDEFINE_POSITION = 0x131


class DriveMode(IntEnum):
    STOPPED = 0
    FAULT = 1
    FIRST_STARTING = 2
    LAST_STARTING = 4
    CURRENT = 9
    POSITION = 10  # which does torque, velocity and impedance too
    TIMEOUT = 11
    ZERO_VELOCITY = 12
    STAY_WITHIN = 13
    BRAKE = 15


class Code(IntEnum):
    """Those that the driver or the emulator gives. The first is ours: a timeout has a mode, and no code."""

    TIMEOUT = 11
    GATE_DRIVER = 33
    OVERVOLTAGE = 34
    NOT_CALIBRATED = 36
    OVERTEMPERATURE = 38
    OUTSIDE_BOUNDS = 39
    UNDERVOLTAGE = 40
    AT_TORQUE_LIMIT = 102
    AT_BOUND = 103


CODE_NAMES = {
    11: "watchdog timeout",
    32: "calibration fault",
    33: "gate driver fault, often from a sagging supply",
    34: "overvoltage",
    35: "encoder fault",
    36: "motor not calibrated",
    37: "control cycle overrun",
    38: "overtemperature",
    39: "started outside servopos.position_min and position_max",
    40: "undervoltage",
    41: "configuration changed",
    42: "no valid rotor angle",
    43: "no valid position",
    44: "gate driver would not enable",
    45: "stop position used with limits",
    46: "timing violation",
    47: "servo.bemf_feedforward needs an acceleration limit",
    48: "invalid position bounds",
    49: "position error too large",
    50: "velocity error too large",
}

# One step of a register as int8, int16 and int32; 0 for those that are plain integers.
STEPS = np.zeros((max(Register) + 1, 3))
STEPS[[Register.POSITION, Register.SET_POSITION, Register.STOP_POSITION]] = 0.01, 1e-4, 1e-5
STEPS[[Register.CONTROL_POSITION, Register.REDEFINE_POSITION]] = STEPS[Register.POSITION]
STEPS[[Register.VELOCITY, Register.SET_VELOCITY, Register.VELOCITY_LIMIT]] = 0.1, 2.5e-4, 1e-5
STEPS[Register.ACCELERATION_LIMIT] = 0.05, 1e-3, 1e-5
STEPS[[Register.TORQUE, Register.FEED_FORWARD, Register.TORQUE_LIMIT]] = 0.5, 0.01, 1e-3
STEPS[[Register.Q_CURRENT, Register.D_CURRENT, Register.SET_Q_CURRENT, Register.SET_D_CURRENT]] = 1.0, 0.1, 1e-3
STEPS[[Register.MOTOR_TEMPERATURE, Register.BOARD_TEMPERATURE]] = 1.0, 0.1, 1e-3
STEPS[Register.VOLTAGE] = 0.5, 0.1, 1e-3
STEPS[Register.WATCHDOG] = 0.01, 1e-3, 1e-6
STEPS[[Register.KP_SCALE, Register.KD_SCALE, Register.INTEGRAL_SCALE]] = 1 / 127, 1 / 32767, 1 / (2**31 - 1)

# What a write of the mode resets the command's registers to.
COMMAND_DEFAULTS = np.zeros(Register.IGNORE_BOUNDS + 1)
COMMAND_DEFAULTS[[Register.KP_SCALE, Register.KD_SCALE, Register.INTEGRAL_SCALE]] = 1.0
COMMAND_DEFAULTS[[Register.STOP_POSITION, Register.VELOCITY_LIMIT, Register.ACCELERATION_LIMIT]] = np.nan
COMMAND_DEFAULTS[Register.TORQUE_LIMIT] = 100.0


def wrapped(position_rev: float) -> float:
    if abs(position_rev) < POSITION_RANGE_REV / 2:
        return position_rev
    return (position_rev + POSITION_RANGE_REV / 2) % POSITION_RANGE_REV - POSITION_RANGE_REV / 2
