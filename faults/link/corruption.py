"""The `corruption` fault: bit errors on a serial link, chosen so that the receiver always rejects the frame."""

from collections.abc import Sequence

import numpy as np

from twinrig.faults.link.loss import PacketLoss, RandomParameters
from twinrig.loop.block import block
from twinrig.loop.io.frames import Disposition, Frame, FrameClass, Queue, frame_at, put_integer
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.loop.random import uniform
from twinrig.schema.rig import DIRECT, Rig
from twinrig.sdk.fault import (
    Counters,
    Window,
    is_lost,
    is_targeted,
)
from twinrig.util.errors import ConfigError

_DRIVERS_WITH_CHECKSUM = ("vesc", "odrive_ascii")
# A VESC packet is a start byte, a length, the payload, two bytes of CRC and an end byte.
_START, _LAST_START, _END = 2, 4, 3  # any byte from _START to _LAST_START can begin a packet
_HEADER_BYTES, _TRAILER_BYTES = 2, 3
_STAR, _LINE_FEED, _ZERO, _NINE = b"*\n09"


def _byte(frame: Frame, index: int) -> int:
    return int(np.int64(frame.data[index]))


def _flip_bit(frame: Frame, bit: int) -> None:
    put_integer(frame, bit // 8, 1, _byte(frame, bit // 8) ^ (1 << bit % 8))


def _is_vesc_packet(frame: Frame) -> bool:
    payload_bytes = frame.length - _HEADER_BYTES - _TRAILER_BYTES
    is_framed = payload_bytes > 0 and _byte(frame, 0) == _START and _byte(frame, frame.length - 1) == _END
    return is_framed and _byte(frame, 1) == payload_bytes


def _passes_crc(frame: Frame) -> bool:
    """Whether a VESC packet's CRC is valid. CRC-16/XMODEM over a payload and its CRC leaves no remainder."""
    remainder = 0
    for index in range(_HEADER_BYTES, frame.length - 1):
        remainder ^= _byte(frame, index) << 8
        for _ in range(8):
            remainder = (remainder << 1 ^ (0x1021 if remainder & 0x8000 else 0)) & 0xFFFF
    return remainder == 0


def _corrupt_vesc_packet(frame: Frame, draw: float) -> None:
    """Flip a bit of the payload or CRC, and remove every byte that could be taken for a start byte.

    A VESC searches a rejected packet for another start byte. A false packet could delay the stop while the VESC waits
    for the rest of it, or could by chance pass its CRC as an arbitrary command.
    """
    _flip_bit(frame, 8 * _HEADER_BYTES + int(draw * 8 * (frame.length - _HEADER_BYTES - 1)))
    for index in range(_HEADER_BYTES, frame.length - 1):
        if _START <= _byte(frame, index) <= _LAST_START:
            _flip_bit(frame, 8 * index + 7)
    if _passes_crc(frame):
        put_integer(frame, frame.length - 2, 1, 0xAA if _byte(frame, frame.length - 2) == 0x55 else 0x55)


def _count_checksummed_digits(frame: Frame) -> int:
    """Return the number of digits before the checksum of an ODrive ASCII line, or 0 for any other frame."""
    digits = 0
    if frame.length and _byte(frame, frame.length - 1) == _LINE_FEED:
        for index in range(frame.length):
            if _byte(frame, index) == _STAR:
                return digits
            digits += _ZERO <= _byte(frame, index) <= _NINE
    return 0


def _corrupt_odrive_line(frame: Frame, digit: int) -> None:
    """Change one digit into another.

    Any other byte could turn into one that ends the line, starts a comment or moves the checksum, and an ODrive
    executes a line that has no checksum.
    """
    for index in range(frame.length):
        if _ZERO <= _byte(frame, index) <= _NINE:
            if digit == 0:
                _flip_bit(frame, 8 * index)
            digit -= 1


@block
def corrupt_frames(
    window: Window, counters: Counters, fault: RandomParameters, _s: Record, clock: Clock, frames: Queue
) -> None:
    if not window.active:
        return
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if not is_targeted(frame, fault) or is_lost(frame):  # a second error could cancel the first
            continue
        counters.eligible += 1
        draw = uniform(fault.stream, clock.episode, clock.tick, frame.draw)
        if draw >= fault.probability:
            continue
        counters.applied += 1
        frame.disposition, frame.fault = Disposition.CORRUPTED, int(fault.fault)
        position, digits = draw / fault.probability, _count_checksummed_digits(frame)
        if not _is_vesc_packet(frame) and not digits:  # a simulated axis has no checksum
            frame.disposition = Disposition.DROPPED
        elif frame.role == FrameClass.FEEDBACK:
            _flip_bit(frame, int(position * 8 * frame.length))
        elif _is_vesc_packet(frame):
            _corrupt_vesc_packet(frame, position)
        else:
            _corrupt_odrive_line(frame, int(position * digits))


class Corruption(PacketLoss):
    """Bit errors on a serial link: each frame is corrupted with the given `probability`."""

    block = corrupt_frames

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        for name in axes:
            axis = rig.axes[name]
            if axis.driver == DIRECT:
                continue
            if rig.links[str(axis.link)].carries != "bytes":
                raise ConfigError(
                    f"needs a serial link, but {name} is on CAN, which retransmits corrupted frames. Use delay."
                )
            if axis.driver not in _DRIVERS_WITH_CHECKSUM:
                raise ConfigError(
                    f"could make {name} accept a wrong value, since no checksum is known for {axis.driver}. "
                    "Use packet_loss."
                )
