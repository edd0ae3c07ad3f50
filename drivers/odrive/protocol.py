"""CANSimple constants of firmware 0.6. Those that differ in 0.5 are in `protocol_0_5`.

A CAN id is node * 32 + command. Values are little-endian, in turns, N*m, A, V and degC.
"""

import math
from enum import IntEnum

COMMANDS_PER_NODE = 32
BROADCAST_NODE = 63
FEED_FORWARD_STEP = 0.001
PASSTHROUGH = 1
EXACT_POSITION_RAD = 2048 * math.tau  # up to here, a float32 resolves 8192 counts per turn
CURRENT_MARGIN_A = 8.0  # 0.5 disarms when its current is this far above its limit
SDO_READ, SDO_WRITE = 0, 1
EMULATOR_PRODUCT_LINE = 0xEE  # in Get_Version, where a real board has a small number


class Command(IntEnum):
    GET_VERSION = 0x00
    HEARTBEAT = 0x01
    ESTOP = 0x02
    GET_ERROR = 0x03
    RX_SDO = 0x04
    TX_SDO = 0x05
    ADDRESS = 0x06
    SET_AXIS_STATE = 0x07
    GET_ENCODER_ESTIMATES = 0x09
    SET_CONTROLLER_MODE = 0x0B
    SET_INPUT_POS = 0x0C
    SET_INPUT_VEL = 0x0D
    SET_INPUT_TORQUE = 0x0E
    SET_LIMITS = 0x0F
    SET_TRAJ_VEL_LIMIT = 0x11
    SET_TRAJ_ACCEL_LIMITS = 0x12
    SET_TRAJ_INERTIA = 0x13
    GET_IQ = 0x14
    GET_TEMPERATURE = 0x15
    REBOOT = 0x16
    GET_BUS_VOLTAGE_CURRENT = 0x17
    CLEAR_ERRORS = 0x18
    SET_POSITION = 0x19  # 0.5 takes a count and 0.6 takes turns; four zero bytes mean the same to both
    SET_POS_GAIN = 0x1A
    SET_VEL_GAINS = 0x1B
    GET_TORQUES = 0x1C
    ENTER_BOOTLOADER = 0x1F


class AxisState(IntEnum):
    IDLE = 1
    CLOSED_LOOP = 8


class ProcedureResult(IntEnum):
    SUCCESS = 0
    DISARMED = 3
    INVALID_STATE = 13
    NOT_CALIBRATED = 14


class Error(IntEnum):
    INITIALISING = 0x1
    SYSTEM = 0x2
    TIMING = 0x4
    NO_ESTIMATE = 0x8
    BAD_CONFIGURATION = 0x10
    GATE_DRIVER = 0x20
    NO_INPUT = 0x40
    BUS_OVERVOLTAGE = 0x100
    BUS_UNDERVOLTAGE = 0x200
    BUS_OVERCURRENT = 0x400
    REGENERATION_OVERCURRENT = 0x800
    CURRENT_LIMIT = 0x1000
    MOTOR_TOO_HOT = 0x2000
    INVERTER_TOO_HOT = 0x4000
    VELOCITY_LIMIT = 0x8000
    POSITION_LIMIT = 0x10000
    REQUESTED_CURRENT_TOO_HIGH = 0x20000
    WATCHDOG = 0x1000000
    ESTOP = 0x2000000
    SPINOUT = 0x4000000
    BRAKE_RESISTOR_DISARMED = 0x8000000
    THERMISTOR_OPEN = 0x10000000
    CALIBRATION = 0x40000000


def describe_errors(code: int) -> str:
    return f"{name_bits(code, Error)} ({code:#x})"


def name_bits(code: int, bits: type[IntEnum]) -> str:
    return ", ".join(bit.name.lower().replace("_", " ") for bit in bits if code & bit) or "unknown error"
