"""Faults in what the policy is shown. Readback, and so every check and limit, keeps the truth."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import model_validator

from twinrig.config.fields import AnyQuantity, Fraction, Unit
from twinrig.config.units import show
from twinrig.faults.common import SIGMAS, mean_dose, share_dose
from twinrig.loop.axis import MEASURED
from twinrig.loop.block import block
from twinrig.loop.jit.primitives import Struct, address_of, floats_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.loop.random import normal, uniform
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import (
    FAULT_COUNTERS,
    AxisFault,
    Delivery,
    Family,
    InjectionPoint,
    Severities,
    check_lasts_a_tick,
)
from twinrig.util.errors import ConfigError

_WRITES = (*FAULT_COUNTERS, "value")
_SLOTS = 128


class SensorFault(AxisFault):
    signal: Literal["position", "velocity", "torque", "current"] = "velocity"

    stage = InjectionPoint.SENSOR

    @property
    def family(self) -> Family:
        return "observation"

    @property
    def unit(self) -> str:
        return MEASURED[self.signal]


class SizedFault(SensorFault):
    """One with an amount in its signal's unit."""

    key: ClassVar[str]
    is_signed: ClassVar[bool] = False

    @property
    def amount(self) -> float:
        value: float = getattr(self, self.key).to(self.unit, self.key)
        return value

    @model_validator(mode="after")
    def _check_amount(self) -> Self:
        if self.amount < 0 and not self.is_signed:
            raise ConfigError(f"is {show(self.amount, self.unit)}; it must be 0 or more.", self.key)
        return self

    def parameters(self) -> Mapping[str, float]:
        return {self.key: self.amount}

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {self.key: (self.amount, 0.0, self.unit)}


def _take_chance(window: Struct, seen: Struct) -> bool:
    """A signal that the drive does not report gives none."""
    is_eligible = window.active != 0.0 and math.isfinite(seen.value)
    seen.eligible += is_eligible
    return is_eligible


@block(reads=["active"], writes=_WRITES, parameters=["stream", "deviation"])
def add_noise(window: Struct, seen: Struct, noise: Struct, _: Record, clock: Clock) -> None:
    if _take_chance(window, seen):
        error = noise.deviation * normal(noise.stream, clock.episode, clock.tick, 0)
        seen.value += error
        seen.applied += 1
        seen.dose += error * error


class Noise(SizedFault):
    """Adds white Gaussian noise of a standard `deviation`."""

    deviation: AnyQuantity

    key = "deviation"
    block = add_noise

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        count = tally["eligible"]
        return Delivery(
            self.amount, math.sqrt(tally["dose"] / count), self.unit, SIGMAS * self.amount / math.sqrt(2 * count)
        )


@block(reads=["active"], writes=_WRITES, parameters=["offset"])
def add_bias(window: Struct, seen: Struct, bias: Struct, _s: Record, _c: Clock) -> None:
    if _take_chance(window, seen):
        truth = seen.value
        seen.value += bias.offset
        seen.applied += seen.value != truth
        seen.dose += seen.value - truth


class Bias(SizedFault):
    """Adds an `offset`."""

    offset: AnyQuantity

    key = "offset"
    is_signed = True
    block = add_bias

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery | None:
        return mean_dose(self.amount, self.unit, tally)


@block(reads=["active"], writes=_WRITES, parameters=["step"])
def quantise(window: Struct, seen: Struct, grid: Struct, _s: Record, _c: Clock) -> None:
    if _take_chance(window, seen) and grid.step:
        truth = seen.value
        seen.value = grid.step * ((truth / grid.step + 0.5) // 1.0)
        seen.applied += seen.value != truth
        seen.dose = max(seen.dose, abs(seen.value - truth))


class Quantisation(SizedFault):
    """Rounds to the nearest multiple of a `step`."""

    step: AnyQuantity

    key = "step"
    block = quantise

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        """Twice the worst error, which reaches the step only if the signal moves."""
        return Delivery(self.amount, 2 * tally["dose"], self.unit, self.amount)


@block(
    reads=["active"], writes=_WRITES, parameters=["stream", "probability", "holds", "instead"], state={"last": math.nan}
)
def withhold(window: Struct, seen: Struct, fault: Struct, state: Struct, clock: Clock) -> None:
    if math.isnan(state.last):
        state.last = seen.value
    if _take_chance(window, seen) and uniform(fault.stream, clock.episode, clock.tick, 0) < fault.probability:
        seen.value = state.last if fault.holds else fault.instead
        seen.applied += 1
    else:
        state.last = seen.value


class Dropout(SensorFault):
    """With a probability a sample is missing, and the policy `reads` the last one, zero or NaN."""

    probability: Fraction = 1.0
    reads: Literal["last", "zero", "nan"] = "last"

    block = withhold

    @property
    def replaces_value(self) -> bool:
        return self.probability == 1

    def parameters(self) -> Mapping[str, float]:
        instead = math.nan if self.reads == "nan" else 0.0
        return {"probability": self.probability, "holds": self.reads == "last", "instead": instead}

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        return share_dose(self.probability, tally)

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"probability": (self.probability, 0.0, "")}


class Stuck(SensorFault):
    """Shows a fixed `value`, or the last one before the window opened."""

    value: AnyQuantity | None = None

    block = withhold

    @property
    def replaces_value(self) -> bool:
        return True

    @model_validator(mode="after")
    def _check_value(self) -> Self:
        self.parameters()
        return self

    def parameters(self) -> Mapping[str, float]:
        instead = self.value.to(self.unit, "value") if self.value else 0.0
        return {"probability": 1.0, "holds": self.value is None, "instead": instead}

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        return share_dose(1.0, tally)


@block(reads=["active"], writes=_WRITES, parameters=["age"], state=[*(f"slot_{n}" for n in range(_SLOTS)), "stored"])
def age_value(window: Struct, seen: Struct, stale: Struct, state: Struct, clock: Clock) -> None:
    """The slots are a ring of samples, as many ticks apart as it takes to span the age."""
    slots = floats_at(address_of(state))
    age_ticks = int(stale.age / clock.dt_s + 0.5 + 1e-9)
    stride = age_ticks // (_SLOTS - 1) + 1
    while state.stored <= clock.tick // stride:
        slots[int(state.stored) % _SLOTS] = seen.value
        state.stored += 1
    if _take_chance(window, seen):
        sample = max(clock.tick - age_ticks + stride // 2, 0) // stride
        seen.value = slots[sample % _SLOTS]
        age_s = (clock.tick - sample * stride) * clock.dt_s
        seen.applied += age_s > 0.0
        seen.dose = max(seen.dose, age_s)


class StaleState(SensorFault):
    """Shows the value of `age` ago, with no sign that it is old: the first one, until there is enough history."""

    age: Annotated[float, Unit("s", at_least=0, at_most=60)]

    block = age_value

    @property
    def family(self) -> Family:
        return "state"

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        check_lasts_a_tick(self.age, period_s, "age")

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        return Delivery(self.age, tally["dose"], "s", period_s + self.age / _SLOTS)

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"age": (self.age, 0.0, "s")}
