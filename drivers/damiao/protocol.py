"""The messages and registers of a Damiao motor."""

from enum import IntEnum

from twinrig.drivers.impedance.signals import Ranges, bipolar, unipolar
from twinrig.sdk import Flag, Frame, Hazard, MessageLayout, Register, Signal, f32, get_raw, get_unsigned, u8, u16, u32

REGISTER_ID = 0x7FF
MODE_ID_STEP = 0x100  # a setpoint's id is the node plus this for each mode after the first
EMULATOR_HARDWARE = 0x454D55  # the hardware version that the emulator reports

COMMAND = MessageLayout(
    "command",
    0,
    8,
    {
        "position": bipolar(0, 16),
        "velocity": bipolar(16, 12),
        "kp": unipolar(28, 12),
        "kd": unipolar(40, 12),
        "torque": bipolar(52, 12),
    },
)
FEEDBACK = MessageLayout(
    "feedback",
    0,
    8,
    {
        "status": Signal(0, 4, is_big_endian=True),
        "node": Signal(4, 4, is_big_endian=True),
        "position": bipolar(8, 16),
        "velocity": bipolar(24, 12),
        "torque": bipolar(36, 12),
        "fet_temperature": u8(6),
        "winding_temperature": u8(7),
    },
)
# A request and its answer have the same layout. The value is a float or an integer, depending on the register.
ACCESS = MessageLayout(
    "access", REGISTER_ID, 8, {"node": u16(0), "operation": u8(2), "register": u8(3), "real": f32(4), "whole": u32(4)}
)
NATIVE = MessageLayout(
    "native", 0, 8, {"target": f32(0), "speed": f32(4), "coarse_speed": u16(4, "0.01 rad/s"), "share": u16(6)}
)
COMMAND_FIELDS, FEEDBACK_FIELDS, ACCESS_FIELDS = COMMAND.fields, FEEDBACK.fields, ACCESS.fields
NATIVE_FIELDS = NATIVE.fields


class Special(IntEnum):
    """The last byte of a frame whose other bytes are 0xFF."""

    NONE = 0
    CLEAR = 0xFB
    ENABLE = 0xFC
    DISABLE = 0xFD
    SET_ZERO = 0xFE


class Operation(IntEnum):
    READ = 0x33
    WRITE = 0x55
    SAVE = 0xAA
    POLL = 0xCC


class DriveMode(IntEnum):
    IMPEDANCE = 1
    POSITION = 2
    VELOCITY = 3
    LIMITED_POSITION = 4


class Status(IntEnum):
    DISABLED = 0
    ENABLED = 1
    OUTPUT_ENCODER_NOT_CALIBRATED = 2
    OUTPUT_ENCODER_BADLY_CALIBRATED = 3
    OUTPUT_ENCODER_SIGNAL = 4
    OVERVOLTAGE = 8
    UNDERVOLTAGE = 9
    OVERCURRENT = 10
    FET_TOO_HOT = 11
    WINDING_TOO_HOT = 12
    COMMUNICATION_LOST = 13
    OVERLOAD = 14
    RANGES_DIFFER_FROM_THE_RIG = 16  # found by the decoder


class Address(IntEnum):
    UNDERVOLTAGE = 0
    TORQUE_CONSTANT = 1
    TEMPERATURE_LIMIT = 2
    CURRENT_LIMIT = 3
    TOP_SPEED = 6
    REPLY_ID = 7
    NODE = 8
    TIMEOUT = 9
    MODE = 10
    DAMPING = 11
    INERTIA = 12
    HARDWARE = 13
    FIRMWARE = 14
    SERIAL_NUMBER = 15
    POLE_PAIRS = 16
    RESISTANCE = 17
    INDUCTANCE = 18
    FLUX = 19
    GEAR_RATIO = 20
    POSITION_RANGE = 21
    VELOCITY_RANGE = 22
    TORQUE_RANGE = 23
    CURRENT_BANDWIDTH = 24
    OVERVOLTAGE = 29
    BIT_RATE = 35
    SUB_VERSION = 36
    POSITION = 80
    OUTPUT_POSITION = 81


MODELS = {  # as shipped. Only the emulator uses these, since a user can change them
    "3507": Ranges(12.566, 50, 5),
    "4310": Ranges(12.5, 30, 10),
    "4340": Ranges(12.5, 10, 28),
    "6006": Ranges(12.5, 45, 20),
    "8006": Ranges(12.5, 45, 40),
    "8009": Ranges(12.5, 45, 54),
    "10010": Ranges(12.5, 20, 200),
    "6248P": Ranges(12.566, 20, 120),
    "H3510": Ranges(12.5, 280, 1),
}


def is_whole(address: int) -> bool:
    return 7 <= address <= 10 or 13 <= address <= 16 or 35 <= address <= 36


REGISTERS = {
    one.name.lower(): Register(one.value, "<I" if is_whole(one) else "<f", one == Address.CURRENT_BANDWIDTH)
    for one in Address
}


def is_standard(frame: Frame) -> bool:
    return not frame.flags & (Flag.EXTENDED | Flag.REMOTE)


def special_of(frame: Frame) -> int:
    last = get_unsigned(frame, 7, 1)
    is_special = get_unsigned(frame, 0, 7) == 2**56 - 1 and Special.CLEAR <= last <= Special.SET_ZERO
    return last if is_special else 0


def hazards_of_access(frame: Frame, node: float) -> int:
    """Classify a frame on the register id. Two of them name no motor, or name it elsewhere."""
    if frame.length >= 4 and get_unsigned(frame, 0, 1) == 0xAA and get_unsigned(frame, 3, 1) == 0x55:
        return Hazard.READDRESS | Hazard.SAVE
    if frame.length >= 4 and get_unsigned(frame, 0, 4) == 0xAA020155:  # starts the bootloader
        return Hazard.REBOOT | Hazard.SAVE
    if frame.length < 4:
        return Hazard.UNKNOWN
    operation, address = get_raw(frame, ACCESS_FIELDS.operation), get_raw(frame, ACCESS_FIELDS.register)
    if get_raw(frame, ACCESS_FIELDS.node) != node or operation == Operation.READ or operation == Operation.POLL:
        return Hazard.NONE
    if operation != Operation.WRITE:
        return Hazard.SAVE if operation == Operation.SAVE else Hazard.UNKNOWN
    if address == Address.REPLY_ID or address == Address.NODE or address == Address.BIT_RATE:
        return Hazard.READDRESS
    return Hazard.CONFIGURE
