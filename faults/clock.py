"""Faults of the policy's clock. They change when it runs and what it reads, never the tick."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated

from twinrig.config.fields import Time, Unit
from twinrig.faults.common import SIGMAS, has_opened, mean_dose
from twinrig.loop.block import block, clamp
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.loop.random import uniform
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import FAULT_COUNTERS, Delivery, Family, Fault, InjectionPoint, Severities

_SLOWEST_SKEW, _FASTEST_SKEW = -1.0, 10.0


class ClockFault(Fault):
    stage = InjectionPoint.CLOCK

    @property
    def family(self) -> Family:
        return "observation"


@block(reads=["active"], writes=[*FAULT_COUNTERS, "offset_s"], parameters=["skew"])
def skew_clock(window: Struct, outputs: Struct, fault: Struct, _: Record, clock: Clock) -> None:
    if window.active:
        outputs.eligible += 1
        outputs.applied += fault.skew != 0.0
        outputs.dose += fault.skew * clock.dt_s
    outputs.offset_s = outputs.dose  # what was gained stays


class ClockSkew(ClockFault):
    """Makes the policy's clock run fast (positive) or slow."""

    skew: Annotated[float, Unit("", at_least=_SLOWEST_SKEW, at_most=_FASTEST_SKEW)]

    block = skew_clock

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        return Delivery(self.skew, tally["dose"] / (tally["eligible"] * period_s), "", 0.01 * abs(self.skew))

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"skew": (self.skew, 0.0, "")}


@block(reads=["active"], writes=[*FAULT_COUNTERS, "offset_s"], parameters=["drift"])
def drift_clock(window: Struct, outputs: Struct, fault: Struct, _: Record, clock: Clock) -> None:
    if window.active:
        skew = clamp(fault.drift * (outputs.eligible + 0.5) * clock.dt_s, _SLOWEST_SKEW, _FASTEST_SKEW)
        outputs.eligible += 1
        outputs.applied += skew != 0.0
        outputs.dose += skew * clock.dt_s
    outputs.offset_s = outputs.dose


class ClockDrift(ClockFault):
    """A skew that grows steadily from nothing."""

    drift: Annotated[float, Unit("1/s")]

    block = drift_clock

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        return Delivery(
            self.drift, 2 * tally["dose"] / (tally["eligible"] * period_s) ** 2, "1/s", 0.01 * abs(self.drift)
        )

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"drift": (self.drift, 0.0, "1/s")}


@block(reads=["active"], writes=[*FAULT_COUNTERS, "misreading_s"], parameters=["offset"])
def offset_clock(window: Struct, outputs: Struct, fault: Struct, _s: Record, _c: Clock) -> None:
    outputs.misreading_s = fault.offset * window.active
    outputs.eligible += window.active
    outputs.applied += outputs.misreading_s != 0.0
    outputs.dose += outputs.misreading_s


class ClockOffset(ClockFault):
    """Makes the policy's clock read ahead (positive) or behind, until the window closes."""

    offset: Annotated[float, Unit("s")]

    block = offset_clock

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery | None:
        return mean_dose(self.offset, "s", tally)

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"offset": (self.offset, 0.0, "s")}


@block(reads=["active"], writes=[*FAULT_COUNTERS, "misreading_s"], parameters=["step"], state=["was_active"])
def step_clock(window: Struct, outputs: Struct, fault: Struct, state: Struct, _: Record) -> None:
    if has_opened(window, state):
        outputs.eligible += 1
        outputs.applied += fault.step != 0.0
        outputs.dose += fault.step
    outputs.misreading_s = outputs.dose


class ClockStep(ClockFault):
    """Sets the policy's clock forward (positive) or back each time the window opens, for good."""

    step: Annotated[float, Unit("s")]

    block = step_clock

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery | None:
        return mean_dose(self.step, "s", tally)

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"step": (self.step, 0.0, "s")}


@block(reads=["active"], writes=[*FAULT_COUNTERS, "misreading_s"], parameters=["stream", "jitter"])
def jitter_clock(window: Struct, outputs: Struct, fault: Struct, _: Record, clock: Clock) -> None:
    outputs.misreading_s = 0.0
    if window.active:
        outputs.misreading_s = fault.jitter * (2.0 * uniform(fault.stream, clock.episode, clock.tick, 0) - 1.0)
        outputs.eligible += 1
        outputs.applied += 1
        outputs.dose += 2.0 * abs(outputs.misreading_s)  # whose mean is the jitter


class ClockJitter(ClockFault):
    """Makes each reading of the policy's clock wrong by up to `jitter`, either way."""

    jitter: Time

    block = jitter_clock

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery | None:
        return mean_dose(self.jitter, "s", tally, SIGMAS * self.jitter / math.sqrt(3 * tally["eligible"]))

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"jitter": (self.jitter, 0.0, "s")}
