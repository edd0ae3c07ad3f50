"""CANSimple constants of firmware 0.5, where they differ from 0.6."""

from enum import IntEnum

from twinrig.drivers.odrive.protocol import name_bits

# Firmware 0.5 has no identification message. The emulator sends this after its sensorless error; a drive sends zeros.
EMULATOR_MARK = int.from_bytes(b"EMUL", "little")


class Command05(IntEnum):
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


# The four error words do not fit in one signal. Above the 32 bits of the axis error, each component has 7 bits for the
# position of its lowest set bit, counted from 1.
_COMPONENTS: tuple[tuple[str, type[IntEnum]], ...] = (
    ("motor", MotorError),
    ("encoder", EncoderError),
    ("controller", ControllerError),
)
_AXIS_BITS, _POSITION_BITS = 32, 7


def _lowest_bit_position(word: int) -> int:
    for place in range(64):
        if word >> place & 1:
            return place + 1
    return 0


def error_code(axis: int, motor: int, encoder: int, controller: int) -> int:
    """Pack the four error words into one code.

    The words are polled at different times, so a component's word counts only while the axis error flags it.
    """
    code = axis
    if axis & AxisError.MOTOR_FAILED:
        code |= _lowest_bit_position(motor) << _AXIS_BITS
    if axis & AxisError.ENCODER_FAILED:
        code |= _lowest_bit_position(encoder) << (_AXIS_BITS + _POSITION_BITS)
    if axis & AxisError.CONTROLLER_FAILED:
        code |= _lowest_bit_position(controller) << (_AXIS_BITS + 2 * _POSITION_BITS)
    return code


def describe_errors(code: int) -> str:
    axis = code % 2**_AXIS_BITS
    words = [f"{name_bits(axis, AxisError)} ({axis:#x})"]
    for index, (component, bits) in enumerate(_COMPONENTS):
        if place := (code >> (_AXIS_BITS + index * _POSITION_BITS)) % 2**_POSITION_BITS:
            words.append(f"{component}: {name_bits(1 << (place - 1), bits)} ({1 << (place - 1):#x})")
    return "; ".join(words)
