"""Faults in the feedback that the policy sees. Checks and limits still use the unmodified feedback."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from twinrig.sdk import (
    MEASURED,
    SENSED,
    SIGMAS,
    AnyQuantity,
    AxisFault,
    Clock,
    ConfigError,
    Counters,
    Family,
    Fraction,
    InjectedLevel,
    InjectionPoint,
    Level,
    Levels,
    Quantity,
    Record,
    Rig,
    Unit,
    Window,
    address_of,
    block,
    check_lasts_a_tick,
    check_motion,
    floats_at,
    injected_fraction,
    injected_mean,
    normal,
    uniform,
    unit_like,
)

_SLOTS = 128  # the length of the history that `stale_state` keeps


class SensorOutputs(Counters):
    value: float  # the signal as the policy will see it


class SensorFault(AxisFault):
    """A fault in a signal that the policy reads."""

    signal: str = Field(
        default="velocity",
        description="An axis's position, velocity, torque or current, or a full name such as `plant.gyro`.",
    )
    _unit: str | None = PrivateAttr(None)  # of a signal with a full name, once the run is built

    injection_point = InjectionPoint.SENSOR

    @property
    def family(self) -> Family:
        return "observation"

    @property
    def _quantities(self) -> dict[str, Quantity]:
        """The keys that are in the signal's unit."""
        return {key: value for key, value in self if isinstance(value, Quantity)}

    @property
    def unit(self) -> str:
        if self._unit is not None:
            return self._unit
        return unit_like(MEASURED[self.signal], next(iter(self._quantities.values()), None))

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        self.parameters()
        for axis in axes:
            for key in self._quantities:
                check_motion(self.unit, rig.axes[axis].unit(MEASURED[self.signal]), axis, key)
        super().check(rig, axes, period_s)

    @model_validator(mode="after")
    def _check_signal(self) -> Self:
        if "." not in self.signal:
            if self.signal not in SENSED:
                fix = f"Write {', '.join(SENSED)}, or a full name such as plant.gyro."
                raise ConfigError(f"is {self.signal}, which a sensor fault cannot alter. {fix}", "signal")
            self.parameters()
        return self

    def on_signal(self, unit: str) -> Self:
        fault = self.model_copy()
        fault._unit = unit
        fault.parameters()
        return fault


class AmountFault(SensorFault):
    """A sensor fault whose level is a quantity in the signal's unit. `key` names the field that holds it."""

    key: ClassVar[str]
    is_signed: ClassVar[bool] = False

    @property
    def amount(self) -> float:
        value: float = getattr(self, self.key).to(self.unit, self.key)
        if value < 0 and not self.is_signed:
            raise ConfigError(f"is {getattr(self, self.key).text}; it must be 0 or more.", self.key)
        return value

    def parameters(self) -> Mapping[str, float]:
        return {self.key: self.amount}

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {self.key: Level(self.amount, 0.0, self.unit)}


def _count_eligible(window: Window, outputs: SensorOutputs) -> bool:
    """Count this tick as eligible if the window is open and the drive reports the signal. Return whether it is."""
    is_eligible = window.active != 0.0 and math.isfinite(outputs.value)
    outputs.eligible += is_eligible
    return is_eligible


class NoiseParameters(Record):
    stream: float
    deviation: float


@block
def add_noise(window: Window, outputs: SensorOutputs, noise: NoiseParameters, _s: Record, clock: Clock) -> None:
    if _count_eligible(window, outputs):
        error = noise.deviation * normal(noise.stream, clock.episode, clock.tick, 0)
        outputs.value += error
        outputs.applied += 1
        outputs.level += error * error


class Noise(AmountFault):
    """White Gaussian noise with the given standard `deviation`."""

    deviation: AnyQuantity = Field(description="The standard deviation of the noise, in the signal's unit.")

    key = "deviation"
    block = add_noise

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        count = counters["eligible"]
        return InjectedLevel(
            self.amount, math.sqrt(counters["level"] / count), self.unit, SIGMAS * self.amount / math.sqrt(2 * count)
        )


class BiasParameters(Record):
    offset: float


@block
def add_bias(window: Window, outputs: SensorOutputs, bias: BiasParameters, _s: Record, _c: Clock) -> None:
    if _count_eligible(window, outputs):
        original = outputs.value
        outputs.value += bias.offset
        outputs.applied += outputs.value != original
        outputs.level += outputs.value - original


class Bias(AmountFault):
    """A constant `offset` added to the signal."""

    offset: AnyQuantity = Field(description="The amount that is added, in the signal's unit.")

    key = "offset"
    is_signed = True
    block = add_bias

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel | None:
        return injected_mean(self.amount, self.unit, counters)


class QuantisationParameters(Record):
    step: float


@block
def quantise(window: Window, outputs: SensorOutputs, fault: QuantisationParameters, _s: Record, _c: Clock) -> None:
    if _count_eligible(window, outputs) and fault.step:
        original = outputs.value
        outputs.value = fault.step * ((original / fault.step + 0.5) // 1.0)
        outputs.applied += outputs.value != original
        outputs.level = max(outputs.level, abs(outputs.value - original))


class Quantisation(AmountFault):
    """Quantisation: the signal is rounded to the nearest multiple of `step`."""

    step: AnyQuantity = Field(description="The resolution, in the signal's unit.")

    key = "step"
    block = quantise

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        """Report twice the largest rounding error. That reaches `step` only if the signal moves."""
        return InjectedLevel(self.amount, 2 * counters["level"], self.unit, self.amount)


class DropoutParameters(Record):
    stream: float
    probability: float
    holds: float  # 1 to replace a missing sample with the last good one
    instead: float  # the replacement otherwise


class DropoutState(Record):
    last: float = math.nan


@block
def withhold(
    window: Window, outputs: SensorOutputs, fault: DropoutParameters, state: DropoutState, clock: Clock
) -> None:
    """Replace the sample, with the fault's probability, by the last good sample or by a fixed value."""
    if math.isnan(state.last):
        state.last = outputs.value
    if _count_eligible(window, outputs) and uniform(fault.stream, clock.episode, clock.tick, 0) < fault.probability:
        outputs.value = state.last if fault.holds else fault.instead
        outputs.applied += 1
    else:
        state.last = outputs.value


class Dropout(SensorFault):
    """Missing samples: with the given `probability`, the policy `reads` the last good sample, zero or NaN."""

    probability: Fraction = Field(
        default=1.0, description="The probability that the sample is missing in a given tick."
    )
    reads: Literal["last", "zero", "nan"] = Field(
        default="last", description="The value that the policy reads in place of a missing sample."
    )

    block = withhold

    @property
    def replaces_value(self) -> bool:
        return self.probability == 1

    def parameters(self) -> Mapping[str, float]:
        replacement = math.nan if self.reads == "nan" else 0.0
        return {"probability": self.probability, "holds": self.reads == "last", "instead": replacement}

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        return injected_fraction(self.probability, counters)

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"probability": Level(self.probability, 0.0, "")}


class Stuck(SensorFault):
    """A stuck sensor, which reads a fixed `value`, or its last value before the window opened."""

    value: AnyQuantity | None = Field(
        default=None,
        description="The value that the sensor reads, which by default is its last before the window opened.",
    )

    block = withhold

    @property
    def replaces_value(self) -> bool:
        return True

    def parameters(self) -> Mapping[str, float]:
        replacement = self.value.to(self.unit, "value") if self.value else 0.0
        return {"probability": 1.0, "holds": self.value is None, "instead": replacement}

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        return injected_fraction(1.0, counters)


class AgeParameters(Record):
    age: float


class HistoryState(Record):
    """The named part of the state, which comes after the slots of the history."""

    stored: float  # samples written so far


@block(state=[*(f"slot_{n}" for n in range(_SLOTS)), "stored"])
def age_value(window: Window, outputs: SensorOutputs, fault: AgeParameters, state: HistoryState, clock: Clock) -> None:
    """Replace the sample by an older one from a ring buffer, which is decimated as needed to span the age."""
    slots = floats_at(address_of(state))
    age_ticks = int(fault.age / clock.dt_s + 0.5 + 1e-9)
    stride = age_ticks // (_SLOTS - 1) + 1
    while state.stored <= clock.tick // stride:
        slots[int(state.stored) % _SLOTS] = outputs.value
        state.stored += 1
    if _count_eligible(window, outputs):
        sample = max(clock.tick - age_ticks + stride // 2, 0) // stride
        outputs.value = slots[sample % _SLOTS]
        age_s = (clock.tick - sample * stride) * clock.dt_s
        outputs.applied += age_s > 0.0
        outputs.level = max(outputs.level, age_s)


class StaleState(SensorFault):
    """A stale signal: the policy sees the value from `age` earlier, with nothing to show that it is old.

    Until there is enough history, the policy sees the first value of the run.
    """

    age: Annotated[float, Unit("s", at_least=0, at_most=60)] = Field(
        description="The age of the value that the policy reads, up to 60 s."
    )

    block = age_value

    @property
    def family(self) -> Family:
        return "state"

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        check_lasts_a_tick(self.age, period_s, "age")

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        return InjectedLevel(self.age, counters["level"], "s", period_s + self.age / _SLOTS)

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"age": Level(self.age, 0.0, "s")}
