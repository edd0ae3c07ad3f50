"""The messages and parameters of RobStride's private protocol, which has 29-bit ids."""

import math
from dataclasses import replace
from enum import IntEnum

from twinrig.drivers.impedance.signals import Ranges, bipolar, unipolar
from twinrig.sdk import Flag, Frame, MessageLayout, Register, Signal, f32, get_unsigned, u16, u32

HOST, IDENTITY_DESTINATION = 0xFD, 0xFE
VERSION_REQUEST, VERSION_ANSWER = 0xC400, 0x56C400  # the first data bytes, read as little-endian integers
EMULATOR_MARK = 0x4D45  # in the unused bytes of the emulator's answer for the bus voltage


class Kind(IntEnum):
    IDENTIFY = 0
    COMMAND = 1
    FEEDBACK = 2
    ENABLE = 3
    DISABLE = 4
    SET_ZERO = 6
    SET_NODE = 7
    READ = 17
    WRITE = 18
    FAULT_REPORT = 21
    SAVE = 22
    SET_BIT_RATE = 23
    REPORT = 24
    SET_PROTOCOL = 25


class DriveMode(IntEnum):
    IMPEDANCE = 0
    PROFILE_POSITION = 1
    VELOCITY = 2
    CURRENT = 3
    CYCLIC_POSITION = 5


class RunState(IntEnum):
    RESET = 0
    CALIBRATING = 1
    RUNNING = 2


class Index(IntEnum):
    MODE = 0x7005
    CURRENT_TARGET = 0x7006
    VELOCITY_TARGET = 0x700A
    TORQUE_LIMIT = 0x700B
    POSITION_TARGET = 0x7016
    SPEED_LIMIT = 0x7017
    CURRENT_LIMIT = 0x7018
    POSITION = 0x7019
    CURRENT = 0x701A
    VELOCITY = 0x701B
    BUS_VOLTAGE = 0x701C
    ACCELERATION = 0x7022
    PROFILE_SPEED = 0x7024
    PROFILE_ACCELERATION = 0x7025
    REPORT_PERIOD = 0x7026
    TIMEOUT = 0x7028
    POWER_UP_RANGE = 0x7029
    DAMPING_SWITCH = 0x702A
    ZERO_OFFSET = 0x702B


_FORMATS = {"mode": "<B", "report_period": "<H", "timeout": "<I", "power_up_range": "<B", "damping_switch": "<B"}
REGISTERS = {one.name.lower(): Register(one.value, _FORMATS.get(one.name.lower(), "<f")) for one in Index}

_ID = {"destination": Signal(0, 8, in_id=True), "source": Signal(8, 8, in_id=True), "kind": Signal(24, 5, in_id=True)}
_MOTION = {"position": bipolar(0, 16), "velocity": bipolar(16, 16)}
HEADER = MessageLayout("header", 0, 8, _ID | {"result": Signal(16, 8, in_id=True)}, is_extended=True)
COMMAND = MessageLayout(
    "command",
    Kind.COMMAND << 24,
    8,
    {
        "destination": _ID["destination"],
        "torque": bipolar(8, 16, in_id=True),
        **_MOTION,
        "kp": unipolar(32, 16),
        "kd": unipolar(48, 16),
    },
    is_extended=True,
)
FEEDBACK = replace(
    HEADER,
    name="feedback",
    signals={
        **_ID,
        "faults": Signal(16, 6, in_id=True),
        "state": Signal(22, 2, in_id=True),
        **_MOTION,
        "torque": bipolar(32, 16),
        "temperature": u16(6, is_big_endian=True, scale=0.1),
    },
)
# The value is a float or an integer, depending on the parameter.
ACCESS = replace(
    HEADER,
    name="access",
    signals={**HEADER.signals, "address": u16(0), "spare": u16(2), "real": f32(4), "whole": u32(4)},
)
HEADER_FIELDS, COMMAND_FIELDS = HEADER.fields, COMMAND.fields
FEEDBACK_FIELDS, ACCESS_FIELDS = FEEDBACK.fields, ACCESS.fields

# An error code has the fault bits of the feedback's id, then the watchdog, then the bits of a fault report.
WATCHDOG_ERROR, REPORT_SHIFT = 1 << 6, 8
_REPORTED = {0: "too hot", 1: "gate driver", 2: "undervoltage", 3: "overvoltage", 4: "phase B current"}
_REPORTED |= {5: "phase C current", 7: "encoder not calibrated", 8: "hardware id", 9: "position start-up"}
_REPORTED |= {14: "stall", 16: "phase A current"}
ERROR_NAMES = dict(enumerate(["undervoltage", "overcurrent", "too hot", "encoder", "stall", "not calibrated"]))
ERROR_NAMES |= {6: "watchdog", **{bit + REPORT_SHIFT: name for bit, name in _REPORTED.items()}}

MODELS = {  # from the manuals; the vendor's SDK 0.0.1 differs for RS00, RS03, RS05 and RS06
    "RS00": Ranges(4 * math.pi, 33, 14),
    "RS01": Ranges(4 * math.pi, 44, 17),
    "RS02": Ranges(4 * math.pi, 44, 17),
    "RS03": Ranges(4 * math.pi, 20, 60, 5000, 100),
    "RS04": Ranges(4 * math.pi, 15, 120, 5000, 100),
    "RS05": Ranges(4 * math.pi, 50, 5.5),
    "RS06": Ranges(4 * math.pi, 50, 36, 5000, 100),
    "EL05": Ranges(4 * math.pi, 50, 6),  # its sample code has 5.5; with 6, the torque can only be less than is shown
    "CyberGear": Ranges(12.5, 30, 12),
}
OLDEST_FIRMWARE = {
    "RS00": ((0, 0, 2, 6), "has another position range"),
    "RS01": ((0, 1, 3, 4), "applies kp and kd 1.4 times too strongly"),
    "RS02": ((0, 2, 3, 6), "applies kp and kd 1.4 times too strongly"),
}


def is_extended(frame: Frame) -> bool:
    return frame.flags & (Flag.EXTENDED | Flag.REMOTE) == Flag.EXTENDED


def is_permanent(kind: float) -> bool:
    """Whether a request saves, zeroes or re-addresses."""
    is_setting = kind == Kind.SAVE or kind == Kind.SET_BIT_RATE or kind == Kind.SET_PROTOCOL
    return is_setting or kind == Kind.SET_ZERO or kind == Kind.SET_NODE


def is_version_answer(frame: Frame) -> bool:
    """It has the type of feedback, and would decode as a position at the end of the range."""
    return get_unsigned(frame, 0, 3) == VERSION_ANSWER
