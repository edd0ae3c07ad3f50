"""Link faults that drop frames: at random, in bursts, or all of them.

`PacketLoss` and its block, `drop_frames`, are the example to copy for a new fault.
"""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from pydantic import Field

from twinrig.sdk import (
    SIGMAS,
    Clock,
    ConfigError,
    Counters,
    Duration,
    Fraction,
    InjectedLevel,
    Level,
    Levels,
    LinkFault,
    LinkParameters,
    Queue,
    Record,
    Rig,
    Window,
    block,
    drop,
    frame_at,
    injected_fraction,
    is_targeted,
    show,
    uniform,
)

_LONGER_GAP_PROBABILITY = 0.01  # the accepted chance that a gap in traffic exceeds the estimate of `longest_gap_s`


class RandomParameters(LinkParameters):
    """The parameters of a `RandomFault`'s block. Each field takes the value of the key with the same name."""

    probability: float


class RandomFault(LinkFault):
    """A link fault that affects each frame with a given probability."""

    probability: Fraction = Field(description="The probability that a given frame is affected.")

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        return injected_fraction(self.probability, counters)

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"probability": Level(self.probability, baseline=0.0, unit="")}


@block
def drop_frames(
    window: Window, counters: Counters, fault: RandomParameters, _state: Record, clock: Clock, frames: Queue
) -> None:
    """Drop each targeted frame of this tick with the fault's probability."""
    if not window.active:
        return
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if is_targeted(frame, fault):
            counters.eligible += 1
            # Unlike `index`, `frame.draw` stays the same when other faults add or remove frames.
            if uniform(fault.stream, clock.episode, clock.tick, frame.draw) < fault.probability:
                drop(frame, fault, counters)


class PacketLoss(RandomFault):
    """Random loss: each frame is dropped with the given `probability`."""

    block = drop_frames

    def longest_gap_s(self, period_s: float, window_s: float) -> float:
        if self.probability in (0, 1):
            return window_s * self.probability
        # A gap can start after each frame that gets through, and lasts n ticks or more with a chance of probability^n.
        gap_count = max(window_s / period_s * (1 - self.probability), 1.0)
        return min(window_s, period_s * math.log(_LONGER_GAP_PROBABILITY / gap_count) / math.log(self.probability))


class Blackout(LinkFault):
    """Total loss: every frame is dropped."""

    probability: ClassVar[float] = 1.0
    block = drop_frames

    @property
    def replaces_value(self) -> bool:
        return not self.message

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        return injected_fraction(self.probability, counters)

    def longest_gap_s(self, period_s: float, window_s: float) -> float:
        return window_s


class BurstParameters(RandomParameters):
    length: float


class BurstState(Record):
    is_down: float  # 1 during a burst
    open_s: float  # the total time for which the window has been open


@block
def drop_bursts(
    window: Window, counters: Counters, fault: BurstParameters, state: BurstState, clock: Clock, frames: Queue
) -> None:
    """Drop frames while a two-state Markov chain is in its bad state (Gilbert, 1960).

    The chain also runs while the window is closed, so moving the window does not move the bursts.
    """
    draw, end_probability = uniform(fault.stream, clock.episode, clock.tick, 0), clock.dt_s / fault.length
    if clock.first:
        state.is_down = draw < fault.probability
    elif state.is_down:
        state.is_down = draw >= end_probability
    else:
        state.is_down = draw * (1.0 - fault.probability) < end_probability * fault.probability
    if not window.active:
        return
    state.open_s += clock.dt_s
    counters.level = state.open_s  # the tolerance depends on how many bursts fit into this time
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if is_targeted(frame, fault):
            counters.eligible += 1
            if state.is_down:
                drop(frame, fault, counters)


class BurstLoss(RandomFault):
    """Loss in bursts of a mean `length`, which together cover the fraction `probability` of the time."""

    length: Duration = Field(description="The mean length of a burst, which must be at least one tick.")

    block = drop_bursts

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        if self.length < period_s:
            raise ConfigError(
                f"is shorter than one tick. Make it at least {show(period_s, 's')}, or use packet_loss.", "length"
            )
        if self.probability > (maximum := self.length / (self.length + period_s)):
            raise ConfigError(
                f"leaves no tick between bursts. Keep it below {maximum:.3g}, or use blackout.", "probability"
            )

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        burst_fraction = self.length / counters["level"]  # of the window, for one burst of mean length
        deviation = (1 - self.probability) * math.sqrt(2 * self.probability * burst_fraction)
        # With few bursts, one long burst is more likely than the standard deviation suggests.
        tolerance = SIGMAS * (deviation + burst_fraction)
        return InjectedLevel(self.probability, counters["applied"] / counters["eligible"], "", tolerance)

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {**super().levels(rig, axes), "length": Level(self.length, baseline=0.0, unit="s")}

    def longest_gap_s(self, period_s: float, window_s: float) -> float:
        if not self.probability:
            return 0.0
        burst_count = max(window_s * self.probability / self.length, 1.0)
        return min(window_s, self.length * math.log(burst_count / _LONGER_GAP_PROBABILITY))
