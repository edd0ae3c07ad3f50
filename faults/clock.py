"""Faults of the policy's clock. They change when the policy runs and what time it reads. The tick is unaffected."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import Field

from twinrig.sdk import (
    SIGMAS,
    Clock,
    Counters,
    EdgeState,
    Family,
    Fault,
    InjectedLevel,
    InjectionPoint,
    Level,
    Levels,
    Record,
    Rig,
    Time,
    Unit,
    Window,
    block,
    clamp,
    has_opened,
    injected_mean,
    uniform,
)

_MIN_SKEW, _MAX_SKEW = -1.0, 10.0


class ClockFault(Fault):
    injection_point = InjectionPoint.CLOCK

    @property
    def family(self) -> Family:
        return "observation"


class OffsetOutputs(Counters):
    offset_s: float


class MisreadingOutputs(Counters):
    misreading_s: float


class SkewParameters(Record):
    skew: float


@block
def skew_clock(window: Window, outputs: OffsetOutputs, fault: SkewParameters, _s: Record, clock: Clock) -> None:
    if window.active:
        outputs.eligible += 1
        outputs.applied += fault.skew != 0.0
        outputs.level += fault.skew * clock.dt_s
    outputs.offset_s = outputs.level  # the accumulated offset remains after the window closes


class ClockSkew(ClockFault):
    """A constant rate error: the policy's clock runs fast (positive `skew`) or slow."""

    skew: Annotated[float, Unit("", at_least=_MIN_SKEW, at_most=_MAX_SKEW)] = Field(
        description="The rate error, such as `5 %`, which is positive for a fast clock."
    )

    block = skew_clock

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        return InjectedLevel(
            self.skew, counters["level"] / (counters["eligible"] * period_s), "", 0.01 * abs(self.skew)
        )

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"skew": Level(self.skew, 0.0, "")}


class DriftParameters(Record):
    drift: float


@block
def drift_clock(window: Window, outputs: OffsetOutputs, fault: DriftParameters, _s: Record, clock: Clock) -> None:
    if window.active:
        skew = clamp(fault.drift * (outputs.eligible + 0.5) * clock.dt_s, _MIN_SKEW, _MAX_SKEW)
        outputs.eligible += 1
        outputs.applied += skew != 0.0
        outputs.level += skew * clock.dt_s
    outputs.offset_s = outputs.level


class ClockDrift(ClockFault):
    """A rate error of the policy's clock that grows linearly from zero."""

    drift: Annotated[float, Unit("1/s")] = Field(description="How fast the rate error grows, such as `5 %/s`.")

    block = drift_clock

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        return InjectedLevel(
            self.drift, 2 * counters["level"] / (counters["eligible"] * period_s) ** 2, "1/s", 0.01 * abs(self.drift)
        )

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"drift": Level(self.drift, 0.0, "1/s")}


class OffsetParameters(Record):
    offset: float


@block
def offset_clock(window: Window, outputs: MisreadingOutputs, fault: OffsetParameters, _s: Record, _c: Clock) -> None:
    outputs.misreading_s = fault.offset * window.active
    outputs.eligible += window.active
    outputs.applied += outputs.misreading_s != 0.0
    outputs.level += outputs.misreading_s


class ClockOffset(ClockFault):
    """A constant error: the policy's clock reads ahead (positive `offset`) or behind until the window closes."""

    offset: Annotated[float, Unit("s")] = Field(description="How far the clock reads ahead, or behind if negative.")

    block = offset_clock

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel | None:
        return injected_mean(self.offset, "s", counters)

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"offset": Level(self.offset, 0.0, "s")}


class StepParameters(Record):
    step: float


@block
def step_clock(window: Window, outputs: MisreadingOutputs, fault: StepParameters, state: EdgeState, _c: Clock) -> None:
    if has_opened(window, state):
        outputs.eligible += 1
        outputs.applied += fault.step != 0.0
        outputs.level += fault.step
    outputs.misreading_s = outputs.level


class ClockStep(ClockFault):
    """A permanent jump of the policy's clock, forward (positive `step`) or back, each time the window opens."""

    step: Annotated[float, Unit("s")] = Field(description="The size of each jump, which is negative for a jump back.")

    block = step_clock

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel | None:
        return injected_mean(self.step, "s", counters)

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"step": Level(self.step, 0.0, "s")}


class JitterParameters(Record):
    stream: float
    jitter: float


@block
def jitter_clock(window: Window, outputs: MisreadingOutputs, fault: JitterParameters, _s: Record, clock: Clock) -> None:
    outputs.misreading_s = 0.0
    if window.active:
        outputs.misreading_s = fault.jitter * (2.0 * uniform(fault.stream, clock.episode, clock.tick, 0) - 1.0)
        outputs.eligible += 1
        outputs.applied += 1
        outputs.level += 2.0 * abs(outputs.misreading_s)  # the expected value of this term is `jitter`


class ClockJitter(ClockFault):
    """A random error of up to plus or minus `jitter` in each reading of the policy's clock."""

    jitter: Time = Field(description="The largest error of a reading, in either direction.")

    block = jitter_clock

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel | None:
        return injected_mean(self.jitter, "s", counters, SIGMAS * self.jitter / math.sqrt(3 * counters["eligible"]))

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"jitter": Level(self.jitter, 0.0, "s")}
