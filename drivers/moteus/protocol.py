"""Register map 5 of the moteus, and the frame ids and subframes of its multiplex protocol.

Registers are in revolutions, at the output of the gear ratio that is configured in the drive.
"""

import math
from enum import IntEnum

import numpy as np

from twinrig.sdk import Flag, Frame, append_byte, clamp, get_float32, get_signed, put_float32, put_integer

REGISTER_MAP_VERSION = 5
# The version word of release 0.1-20250327. Earlier firmware takes a negative limit literally, and accelerates away.
OLDEST_FIRMWARE = 0x00010A
EMULATOR_MODEL = 0x454D55  # "EMU"; every real board reports 0
NO_LIMIT = -1.0  # for velocity or acceleration; NaN would select the configured limit
POSITION_RANGE_REV = 65536.0  # a reported position wraps at half of this, either way
EXACT_POSITION_REV = 2048.0
FIRST_LIMITING_CODE = 96

BROADCAST_NODE = 0x7F
REPLY_REQUESTED = 0x8000
FIRST_EXTENDED_ID = 0x800
MAX_BYTES = 64
TEXT_CHANNEL = 1

INT8, INT16, INT32, FLOAT32 = range(4)
WRITE, READ, REPLY = 0x00, 0x10, 0x20  # plus 4 * the type, plus a count of up to 3
WRITE_ERROR, READ_ERROR = 0x30, 0x31
TEXT_TO_DRIVE, TEXT_FROM_DRIVE, TEXT_POLL = 0x40, 0x41, 0x42
PADDING = 0x50
MALFORMED = -1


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
    POSITION = 10  # also used for torque, velocity and impedance control
    TIMEOUT = 11
    ZERO_VELOCITY = 12
    STAY_WITHIN = 13
    BRAKE = 15


class Code(IntEnum):
    """The fault codes that the driver or emulator uses. TIMEOUT is twinrig's own: the drive reports it as a mode."""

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

# The resolution of each register as int8, int16 and int32. It is 0 for plain integers.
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

# Writing the mode resets the command registers to these values.
COMMAND_DEFAULTS = np.zeros(Register.IGNORE_BOUNDS + 1)
COMMAND_DEFAULTS[[Register.KP_SCALE, Register.KD_SCALE, Register.INTEGRAL_SCALE]] = 1.0
COMMAND_DEFAULTS[[Register.STOP_POSITION, Register.VELOCITY_LIMIT, Register.ACCELERATION_LIMIT]] = np.nan
COMMAND_DEFAULTS[Register.TORQUE_LIMIT] = 100.0


def wrapped(position_rev: float) -> float:
    if abs(position_rev) < POSITION_RANGE_REV / 2:
        return position_rev
    return (position_rev + POSITION_RANGE_REV / 2) % POSITION_RANGE_REV - POSITION_RANGE_REV / 2


def frame_id(prefix: int, source: int, destination: int) -> int:
    return prefix << 16 | source << 8 | destination


def id_flags(identifier: int, bit_rate_switch: bool) -> int:
    return Flag.FD + Flag.BIT_RATE_SWITCH * bit_rate_switch + Flag.EXTENDED * (identifier >= FIRST_EXTENDED_ID)


def padded_length(length: int) -> int:
    return length if length <= 8 else (length + 3) // 4 * 4 if length <= 24 else (length + 15) // 16 * 16


def size_of(kind: int) -> int:
    return 1 << min(kind, INT32)


def _read_varuint(frame: Frame, offset: int) -> tuple[int, int]:
    """Return the value and the offset after it. The offset is past the frame's end if the value is truncated."""
    value = 0
    for place in range(min(5, frame.length - offset)):
        byte = int(np.int64(frame.data[offset + place]))
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return value, offset + place + 1
    return 0, frame.length + 1


def read_subframe(frame: Frame, offset: int) -> tuple[int, int, int, int, int, int]:
    """Return a subframe's operation, type, count, first register, offset of values, and end.

    For an error, the count is the error code. For text, the count is the length and the register is the channel.
    """
    opcode = int(np.int64(frame.data[offset]))
    operation, kind, count, register, start, size = opcode, 0, 0, 0, offset + 1, 0
    if opcode < WRITE_ERROR:
        operation, kind, count = opcode & 0x30, (opcode >> 2) & 3, opcode & 3
        if count == 0:
            count, start = _read_varuint(frame, start)
        register, start = _read_varuint(frame, start)
        size = 0 if operation == READ else count * size_of(kind)
    elif opcode <= READ_ERROR or TEXT_TO_DRIVE <= opcode <= TEXT_POLL:
        register, start = _read_varuint(frame, start)
        count, start = _read_varuint(frame, start)
        size = count if opcode in (TEXT_TO_DRIVE, TEXT_FROM_DRIVE) else 0
    elif opcode != PADDING:
        operation = MALFORMED
    return MALFORMED if start + size > frame.length else operation, kind, count, register, start, start + size


def _step(register: int, kind: int) -> float:
    return float(STEPS[register, kind]) if register < len(STEPS) else 0.0


def read_value(frame: Frame, offset: int, kind: int, register: int) -> float:
    if kind == FLOAT32:
        return get_float32(frame, offset)
    raw, step = get_signed(frame, offset, size_of(kind)), _step(register, kind)
    if step == 0.0:
        return float(raw)
    return math.nan if raw == -(1 << (8 * size_of(kind) - 1)) else raw * step


def append_varuint(frame: Frame, value: int) -> None:
    while value >= 0x80:
        append_byte(frame, value & 0x7F | 0x80)
        value >>= 7
    append_byte(frame, value)


def append_header(frame: Frame, operation: int, kind: int, count: int, register: int) -> None:
    in_opcode = 1 <= count <= 3
    append_byte(frame, operation + 4 * kind + count * in_opcode)
    if not in_opcode:
        append_varuint(frame, count)
    append_varuint(frame, register)


def append_float(frame: Frame, value: float) -> None:
    put_float32(frame, frame.length, value)
    frame.length += 4


def append_value(frame: Frame, kind: int, register: int, value: float) -> None:
    """Append a register value. Scaled integers truncate and saturate, and plain ones wrap."""
    if kind == FLOAT32:
        append_float(frame, value)
        return
    step, largest = _step(register, kind), (1 << (8 * size_of(kind) - 1)) - 1
    raw = -largest - 1
    if math.isfinite(value):
        raw = int(clamp(value / step, -float(largest), float(largest)) if step else value)
    put_integer(frame, frame.length, size_of(kind), raw)
    frame.length += size_of(kind)


def pad(frame: Frame) -> None:
    for _ in range(padded_length(frame.length) - frame.length):
        append_byte(frame, PADDING)


def is_addressed_to(frame: Frame, prefix: float, node: float) -> bool:
    """Whether the frame is addressed to that drive or broadcast, from any host."""
    destination = frame.id & BROADCAST_NODE
    return bool(frame.id >> 16 == prefix and destination in (int(node), BROADCAST_NODE))
