"""The `corruption` fault: bit errors on a serial link, chosen so that the receiver always rejects the frame."""

from collections.abc import Sequence
from functools import cache

from twinrig.faults.link.loss import PacketLoss, RandomParameters
from twinrig.sdk import (
    Block,
    Clock,
    ConfigError,
    Corrupter,
    Counters,
    Disposition,
    Driver,
    Frame,
    Queue,
    Record,
    Rig,
    Window,
    block,
    frame_at,
    is_lost,
    is_targeted,
    uniform,
)


def _cannot_corrupt(_frame: Frame, _draw: float) -> bool:
    """A simulated axis has no checksum, so its frame is dropped instead."""
    return False


@cache
def _corrupting(corrupt: Corrupter) -> Block:
    @block
    def corrupt_frames(
        window: Window, counters: Counters, fault: RandomParameters, _s: Record, clock: Clock, frames: Queue
    ) -> None:
        for index in range(frames.count if window.active else 0):
            frame = frame_at(frames, index)
            if not is_targeted(frame, fault) or is_lost(frame):  # a second error could cancel the first
                continue
            counters.eligible += 1
            draw = uniform(fault.stream, clock.episode, clock.tick, frame.draw)
            if draw < fault.probability:
                counters.applied += 1
                is_corrupted = corrupt(frame, draw / fault.probability)
                frame.disposition = Disposition.CORRUPTED if is_corrupted else Disposition.DROPPED
                frame.fault = int(fault.fault)

    return corrupt_frames


class Corruption(PacketLoss):
    """Bit errors on a serial link: each frame is corrupted with the given `probability`."""

    block = _corrupting(_cannot_corrupt)

    def block_on(self, driver: Driver) -> Block:
        return _corrupting(driver.corrupter() or _cannot_corrupt)

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        for name in axes:
            axis = rig.axes[name]
            if axis.link not in rig.links:
                continue
            if rig.links[axis.link].carries != "bytes":
                raise ConfigError(
                    f"needs a serial link, but {name} is on CAN, which retransmits corrupted frames. Use delay."
                )
            if not axis.corrupter():
                raise ConfigError(
                    f"could make {name} accept a wrong value, since no checksum is known for {axis.driver}. "
                    "Use packet_loss."
                )
