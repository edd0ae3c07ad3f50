"""Which of a controller's frames to a moteus a gateway must block."""

import math

from twinrig.drivers.moteus import protocol
from twinrig.drivers.moteus.protocol import DriveMode, Register
from twinrig.loop.block import block
from twinrig.loop.io.frames import Frame, Hazard, Queue, frame_at
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock

# The text channel takes a line in any pieces, so one frame cannot show whether it saves, restarts or moves the drive.
_OF_TEXT = Hazard.CONFIGURE | Hazard.UNKNOWN


def _hazards_of_write(register: int, value: float, own: Struct) -> int:
    if register in (Register.KP_SCALE, Register.KD_SCALE) and not own.kp:  # a multiple of gains that are not known
        return Hazard.NONE if 0.0 <= value <= 1.0 else Hazard.RAISED_LIMIT
    if register == Register.MODE:
        return Hazard.NONE if value in (DriveMode.STOPPED, DriveMode.POSITION, DriveMode.BRAKE) else Hazard.UNKNOWN
    if register == Register.WATCHDOG:  # anything but 0 replaces the timeout that was proved
        return Hazard.NONE if value == 0.0 else Hazard.CONFIGURE
    if register == Register.IGNORE_BOUNDS:
        return Hazard.NONE if value == 0.0 else Hazard.RAISED_LIMIT
    if register == Register.FIXED_VOLTAGE:  # a number bypasses the position loop and the torque limit
        return Hazard.NONE if math.isnan(value) else Hazard.UNKNOWN
    if Register.SET_POSITION <= register <= Register.ACCELERATION_LIMIT or register == Register.INTEGRAL_SCALE:
        return Hazard.NONE
    return Hazard.CONFIGURE if register >= Register.MODEL else Hazard.UNKNOWN


def _hazards_of(frame: Frame, own: Struct) -> int:
    hazards, offset, commands, has_mode = 0, 0, False, False
    while offset < frame.length:
        operation, kind, count, first, start, offset = protocol.read_subframe(frame, offset)
        if operation == protocol.WRITE:
            for register in range(first, first + count):
                value = protocol.read_value(frame, start + (register - first) * protocol.size_of(kind), kind, register)
                hazards |= _hazards_of_write(register, value, own)
                has_mode |= register == Register.MODE
                if not has_mode and Register.SET_POSITION <= register <= Register.IGNORE_BOUNDS:
                    hazards |= Hazard.UNKNOWN  # it is part of no command that was checked
                commands |= register != Register.MODE or value != DriveMode.STOPPED
        elif operation == protocol.TEXT_TO_DRIVE and offset > start:
            hazards |= _OF_TEXT
        elif operation == protocol.MALFORMED or (operation == protocol.READ and not frame.id & protocol.REPLY_WANTED):
            # With no reply wanted, the firmware takes a read's operands for further subframes.
            hazards |= Hazard.UNKNOWN
    is_broadcast = frame.id & protocol.BROADCAST_NODE == protocol.BROADCAST_NODE
    return hazards | (Hazard.BROADCAST if is_broadcast and commands else 0)


@block(parameters=["node", "prefix", "kp"], memories=[Queue])
def mark_hazards(_i: Record, _o: Record, own: Struct, _s: Record, _c: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        if protocol.is_addressed_to(frame_at(frames, index), own.prefix, own.node):
            frame_at(frames, index).hazards = _hazards_of(frame_at(frames, index), own)
