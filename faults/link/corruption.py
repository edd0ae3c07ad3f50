"""Damaged bytes on a serial line, always such that the receiver rejects the frame."""

from collections.abc import Sequence

import numpy as np

from twinrig.faults.link.loss import PacketLoss
from twinrig.loop.block import block
from twinrig.loop.io.frames import Disposition, Frame, FrameClass, Queue, frame_at, put_integer
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.loop.random import uniform
from twinrig.schema.rig import DIRECT, Rig
from twinrig.sdk.fault import FAULT_COUNTERS, LINK_PARAMETERS, is_lost, is_targeted
from twinrig.util.errors import ConfigError

_CHECKED_DRIVERS = ("vesc", "odrive_ascii")
# A VESC packet is a start byte, a length, the payload, two bytes of CRC and an end byte.
_START, _LAST_START, _END = 2, 4, 3
_HEADER_BYTES, _TRAILER_BYTES = 2, 3
_STAR, _LINE_FEED, _ZERO, _NINE = b"*\n09"


def _byte(frame: Frame, index: int) -> int:
    return int(np.int64(frame.data[index]))


def _flip(frame: Frame, bit: int) -> None:
    put_integer(frame, bit // 8, 1, _byte(frame, bit // 8) ^ (1 << bit % 8))


def _is_packet(frame: Frame) -> bool:
    payload_bytes = frame.length - _HEADER_BYTES - _TRAILER_BYTES
    is_framed = payload_bytes > 0 and _byte(frame, 0) == _START and _byte(frame, frame.length - 1) == _END
    return bool(is_framed and _byte(frame, 1) == payload_bytes)


def _passes_crc(frame: Frame) -> bool:
    """CRC-16/XMODEM leaves no remainder over a payload followed by its CRC."""
    remainder = 0
    for index in range(_HEADER_BYTES, frame.length - 1):
        remainder ^= _byte(frame, index) << 8
        for _ in range(8):
            remainder = (remainder << 1 ^ (0x1021 if remainder & 0x8000 else 0)) & 0xFFFF
    return remainder == 0


def _damage_packet(frame: Frame, draw: float) -> None:
    """A VESC searches a rejected packet for another start. None is left in it, since a false packet could hold up the
    stop while its length arrives, or by chance pass as any command."""
    _flip(frame, 8 * _HEADER_BYTES + int(draw * 8 * (frame.length - _HEADER_BYTES - 1)))
    for index in range(_HEADER_BYTES, frame.length - 1):
        if _START <= _byte(frame, index) <= _LAST_START:
            _flip(frame, 8 * index + 7)
    if _passes_crc(frame):
        put_integer(frame, frame.length - 2, 1, 0xAA if _byte(frame, frame.length - 2) == 0x55 else 0x55)


def _checked_digits(frame: Frame) -> int:
    """How many digits stand before the checksum of an ODrive line; 0 if it is no such line."""
    digits = 0
    if frame.length and _byte(frame, frame.length - 1) == _LINE_FEED:
        for index in range(frame.length):
            if _byte(frame, index) == _STAR:
                return digits
            digits += _ZERO <= _byte(frame, index) <= _NINE
    return 0


def _damage_line(frame: Frame, digit: int) -> None:
    """One digit becomes another. Any other byte might become one that ends the line, starts a comment or moves the
    checksum, and an ODrive obeys a line that has none."""
    for index in range(frame.length):
        if _ZERO <= _byte(frame, index) <= _NINE:
            if digit == 0:
                _flip(frame, 8 * index)
            digit -= 1


@block(reads=["active"], writes=FAULT_COUNTERS, parameters=[*LINK_PARAMETERS, "probability"], memories=[Queue])
def corrupt_frames(window: Struct, tally: Struct, fault: Struct, _: Record, clock: Clock, frames: Queue) -> None:
    if not window.active:
        return
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if not is_targeted(frame, fault) or is_lost(frame):  # a second flip could cancel the first in a checksum
            continue
        tally.eligible += 1
        draw = uniform(fault.stream, clock.episode, clock.tick, frame.draw)
        if draw >= fault.probability:
            continue
        tally.applied += 1
        frame.disposition, frame.fault = Disposition.CORRUPTED, int(fault.fault)
        place, digits = draw / fault.probability, _checked_digits(frame)
        if not _is_packet(frame) and not digits:  # a simulated axis has no checksum to reject it by
            frame.disposition = Disposition.DROPPED
        elif frame.role == FrameClass.FEEDBACK:
            _flip(frame, int(place * 8 * frame.length))
        elif _is_packet(frame):
            _damage_packet(frame, place)
        else:
            _damage_line(frame, int(place * digits))


class Corruption(PacketLoss):
    """With a probability, damages the bytes of a frame on a serial link."""

    block = corrupt_frames

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        for name in axes:
            axis = rig.axes[name]
            if axis.driver == DIRECT:
                continue
            if rig.links[str(axis.link)].carries != "bytes":
                raise ConfigError(
                    f"needs a serial link, and {name} is on CAN, which resends damaged frames. Use delay."
                )
            if axis.driver not in _CHECKED_DRIVERS:
                raise ConfigError(
                    f"could make {name} obey a wrong number: no checksum is known for {axis.driver}. Use packet_loss."
                )
