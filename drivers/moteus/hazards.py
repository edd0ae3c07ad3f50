"""Classification of an external controller's moteus frames, for a gateway's filter."""

import math

from twinrig.drivers.moteus import protocol
from twinrig.drivers.moteus.protocol import DriveMode, Register
from twinrig.sdk import Clock, Frame, Hazard, Queue, Record, block, frame_at

# A diagnostic command may be split anywhere, so one frame does not show whether it saves, reboots or moves the drive.
_TEXT_HAZARDS = Hazard.CONFIGURE | Hazard.UNKNOWN


class _Parameters(Record):
    node: float
    prefix: float
    kp: float


def _hazards_of_write(register: int, value: float, params: _Parameters) -> int:
    if register in (Register.KP_SCALE, Register.KD_SCALE) and not params.kp:  # the gains being scaled are unknown
        return Hazard.NONE if 0.0 <= value <= 1.0 else Hazard.RAISED_LIMIT
    if register == Register.MODE:
        return Hazard.NONE if value in (DriveMode.STOPPED, DriveMode.POSITION, DriveMode.BRAKE) else Hazard.UNKNOWN
    if register == Register.WATCHDOG:  # a non-zero value overrides the timeout that was tested
        return Hazard.NONE if value == 0.0 else Hazard.CONFIGURE
    if register == Register.IGNORE_BOUNDS:
        return Hazard.NONE if value == 0.0 else Hazard.RAISED_LIMIT
    if register == Register.FIXED_VOLTAGE:  # a number bypasses the position loop and the torque limit
        return Hazard.NONE if math.isnan(value) else Hazard.UNKNOWN
    if Register.SET_POSITION <= register <= Register.ACCELERATION_LIMIT or register == Register.INTEGRAL_SCALE:
        return Hazard.NONE
    return Hazard.CONFIGURE if register >= Register.MODEL else Hazard.UNKNOWN


def _hazards_of(frame: Frame, params: _Parameters) -> int:
    hazards, offset, commands, has_mode = 0, 0, False, False
    while offset < frame.length:
        operation, kind, count, first, start, offset = protocol.read_subframe(frame, offset)
        if operation == protocol.WRITE:
            for register in range(first, first + count):
                value = protocol.read_value(frame, start + (register - first) * protocol.size_of(kind), kind, register)
                hazards |= _hazards_of_write(register, value, params)
                has_mode |= register == Register.MODE
                if not has_mode and Register.SET_POSITION <= register <= Register.IGNORE_BOUNDS:
                    hazards |= Hazard.UNKNOWN  # with no mode write, it is not part of a checked command
                commands |= register != Register.MODE or value != DriveMode.STOPPED
        elif operation == protocol.TEXT_TO_DRIVE and offset > start:
            hazards |= _TEXT_HAZARDS
        elif operation == protocol.MALFORMED or (
            operation == protocol.READ and not frame.id & protocol.REPLY_REQUESTED
        ):
            # If no reply is requested, the firmware parses a read's operands as further subframes.
            hazards |= Hazard.UNKNOWN
    is_broadcast = frame.id & protocol.BROADCAST_NODE == protocol.BROADCAST_NODE
    return hazards | (Hazard.BROADCAST if is_broadcast and commands else 0)


@block
def mark_hazards(_i: Record, _o: Record, params: _Parameters, _s: Record, _c: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        if protocol.is_addressed_to(frame_at(frames, index), params.prefix, params.node):
            frame_at(frames, index).hazards = _hazards_of(frame_at(frames, index), params)
