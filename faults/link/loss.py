"""Frames that never arrive."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from twinrig.config.fields import Duration, Fraction
from twinrig.config.units import show
from twinrig.faults.common import SIGMAS, share_dose
from twinrig.loop.block import block
from twinrig.loop.io.frames import Disposition, Frame, Queue, frame_at
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.loop.random import uniform
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import FAULT_COUNTERS, LINK_PARAMETERS, Delivery, LinkFault, Severities, is_targeted
from twinrig.util.errors import ConfigError

_RISK_OF_LONGER_SILENCE = 0.01


def _drop(frame: Frame, fault: Struct, tally: Struct) -> None:
    """Where two faults drop one frame, both count it, and the log names the first."""
    if frame.disposition != Disposition.DROPPED:
        frame.disposition, frame.fault = Disposition.DROPPED, int(fault.fault)
    tally.applied += 1


@block(reads=["active"], writes=FAULT_COUNTERS, parameters=[*LINK_PARAMETERS, "probability"], memories=[Queue])
def drop_frames(window: Struct, tally: Struct, loss: Struct, _: Record, clock: Clock, frames: Queue) -> None:
    if not window.active:
        return
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if is_targeted(frame, loss):
            tally.eligible += 1
            if uniform(loss.stream, clock.episode, clock.tick, frame.draw) < loss.probability:
                _drop(frame, loss, tally)


class ChanceFault(LinkFault):
    """One that takes frames with a probability."""

    probability: Fraction

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        return share_dose(self.probability, tally)

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"probability": (self.probability, 0.0, "")}


class PacketLoss(ChanceFault):
    """Drops each frame with a probability."""

    block = drop_frames

    def silences_s(self, period_s: float, window_s: float) -> float:
        if self.probability in (0, 1):
            return window_s * self.probability
        chances = max(window_s / period_s * (1 - self.probability), 1.0)
        return min(window_s, period_s * math.log(_RISK_OF_LONGER_SILENCE / chances) / math.log(self.probability))


class Blackout(LinkFault):
    """Drops every frame."""

    probability: ClassVar[float] = 1.0
    block = drop_frames

    @property
    def replaces_value(self) -> bool:
        return not self.message

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        return share_dose(self.probability, tally)

    def silences_s(self, period_s: float, window_s: float) -> float:
        return window_s


@block(
    reads=["active"],
    writes=FAULT_COUNTERS,
    parameters=[*LINK_PARAMETERS, "probability", "length"],
    state=["is_down", "open_s"],
    memories=[Queue],
)
def drop_bursts(window: Struct, tally: Struct, loss: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    """A chain of two states (Gilbert, 1960). It runs outside the window too, so moving that moves no burst."""
    draw, ending = uniform(loss.stream, clock.episode, clock.tick, 0), clock.dt_s / loss.length
    if clock.first:
        state.is_down = draw < loss.probability
    elif state.is_down:
        state.is_down = draw >= ending
    else:
        state.is_down = draw * (1.0 - loss.probability) < ending * loss.probability
    if not window.active:
        return
    state.open_s += clock.dt_s
    tally.dose = state.open_s  # for the tolerance, which depends on how many bursts there was time for
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if is_targeted(frame, loss):
            tally.eligible += 1
            if state.is_down:
                _drop(frame, loss, tally)


class BurstLoss(ChanceFault):
    """Drops every frame in bursts of a mean `length`, which take up a share of the time."""

    length: Duration

    block = drop_bursts

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        if self.length < period_s:
            raise ConfigError(
                f"is less than a tick. Make it {show(period_s, 's')} or more, or use packet_loss.", "length"
            )
        if self.probability > (most := self.length / (self.length + period_s)):
            raise ConfigError(
                f"leaves no tick between bursts. Keep it under {most:.3g}, or use blackout.", "probability"
            )

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        share, one_burst = self.probability, self.length / tally["dose"]
        deviation = (1 - share) * math.sqrt(2 * share * one_burst)
        # Among few bursts, a single long one is likelier than the deviation says.
        return Delivery(share, tally["applied"] / tally["eligible"], "", SIGMAS * (deviation + one_burst))

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {**super().severities(rig, axes), "length": (self.length, 0.0, "s")}

    def silences_s(self, period_s: float, window_s: float) -> float:
        bursts = max(window_s * self.probability / self.length, 1.0)
        return min(window_s, self.length * math.log(bursts / _RISK_OF_LONGER_SILENCE)) if self.probability else 0.0
