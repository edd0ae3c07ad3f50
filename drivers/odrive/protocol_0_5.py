"""Firmware 0.5's numbers, where they are not 0.6's."""

from enum import IntEnum

from twinrig.drivers.odrive.protocol import name_bits

# 0.5 tells nothing about itself. Our emulator puts this after its sensorless error, where a drive has zeros.
EMULATOR_MARK = int.from_bytes(b"EMUL", "little")


class OldCommand(IntEnum):
    GET_MOTOR_ERROR = 0x03
    GET_ENCODER_ERROR = 0x04
    GET_SENSORLESS_ERROR = 0x05
    SET_NODE_ID = 0x06
    GET_ENCODER_COUNT = 0x0A
    GET_SENSORLESS_ESTIMATES = 0x15
    GET_CONTROLLER_ERROR = 0x1D


class AxisError(IntEnum):
    INVALID_STATE = 0x1
    MOTOR_FAILED = 0x40
    SENSORLESS_ESTIMATOR_FAILED = 0x80
    ENCODER_FAILED = 0x100
    CONTROLLER_FAILED = 0x200
    WATCHDOG = 0x800
    MIN_ENDSTOP = 0x1000
    MAX_ENDSTOP = 0x2000
    ESTOP = 0x4000
    TOO_HOT = 0x40000


class MotorError(IntEnum):
    GATE_DRIVER = 0x8
    CURRENT_LIMIT = 0x1000
    MODULATION_IS_NAN = 0x10000
    MOTOR_TOO_HOT = 0x20000
    INVERTER_TOO_HOT = 0x40000
    BRAKE_RESISTOR_DISARMED = 0x800000
    BUS_VOLTAGE_OR_OTHER_SYSTEM_FAULT = 0x1000000


class EncoderError(IntEnum):
    UNSTABLE_GAIN = 0x1
    CPR_AND_POLE_PAIRS_DISAGREE = 0x2
    NO_RESPONSE = 0x4
    ILLEGAL_HALL_STATE = 0x10
    INDEX_NOT_FOUND = 0x20


class ControllerError(IntEnum):
    OVERSPEED = 0x1
    BAD_INPUT_MODE = 0x2
    SPINOUT = 0x80


# The four error words do not fit in one signal. Above the axis's 32 bits, each part gets 7 for the place of its
# lowest set bit, counted from 1.
_PARTS: tuple[tuple[str, type[IntEnum]], ...] = (
    ("motor", MotorError),
    ("encoder", EncoderError),
    ("controller", ControllerError),
)
_AXIS_BITS, _PLACE_BITS = 32, 7


def _lowest_place(word: int) -> int:
    for place in range(64):
        if word >> place & 1:
            return place + 1
    return 0


def error_code(axis: int, motor: int, encoder: int, controller: int) -> int:
    """A part's word counts only while the axis blames that part, since they are polled at different times."""
    code = axis
    if axis & AxisError.MOTOR_FAILED:
        code |= _lowest_place(motor) << _AXIS_BITS
    if axis & AxisError.ENCODER_FAILED:
        code |= _lowest_place(encoder) << (_AXIS_BITS + _PLACE_BITS)
    if axis & AxisError.CONTROLLER_FAILED:
        code |= _lowest_place(controller) << (_AXIS_BITS + 2 * _PLACE_BITS)
    return code


def describe_errors(code: int) -> str:
    axis = code % 2**_AXIS_BITS
    words = [f"{name_bits(axis, AxisError)} ({axis:#x})"]
    for index, (part, bits) in enumerate(_PARTS):
        if place := (code >> (_AXIS_BITS + index * _PLACE_BITS)) % 2**_PLACE_BITS:
            words.append(f"{part}: {name_bits(1 << (place - 1), bits)} ({1 << (place - 1):#x})")
    return "; ".join(words)
