"""Faults that modify the policy's command before it is sent. The rig's limits are applied after them."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from twinrig.sdk import (
    AnyQuantity,
    AxisFault,
    Clock,
    ConfigError,
    Counters,
    Duration,
    Family,
    InjectedLevel,
    InjectionPoint,
    Level,
    Levels,
    Mode,
    OutputTorque,
    OutputUnit,
    Quantity,
    Record,
    Rig,
    Unit,
    Window,
    block,
    check_motion,
    clamp,
    dimension_of,
    injected_mean,
    parse_quantity,
    reading_axis,
    unit_for,
    unit_like,
)

_NEAR_LIMIT = 0.95  # the reported torque ripples around the limit, so this fraction of it counts as saturated
# The reported torque is clipped and filtered, so that one noisy sample does not end a period of saturation.
_FILTER_TIME_S, _FILTER_CLIP_RATIO = 0.01, 1.2
_LIMIT_ROUNDING = 0.02  # the relative error that encoding may add to a limit
_DERATING_START = 0.5  # as a fraction of the heat at which only the continuous torque is available
_DERATING_PERIOD_S = 0.02  # each new limit costs a frame on the link
_INSTANT_S = 0.001  # a rate limit that allows a full-scale change within this time counts as no limit


class ActuatorInputs(Window):
    commanding: float  # 1 once the policy commands the axis


class TorqueLimitInputs(ActuatorInputs):
    readback_torque: float
    sent_torque_limit: float


class TorqueLimitOutputs(Counters):
    mode: float
    torque: float
    torque_limit: float


class TorqueLimitParameters(Record):
    torque: float


class TorqueFilter(Record):
    mean_nm: float  # the filtered magnitude of the reported torque


class ActuatorFault(AxisFault):
    injection_point = InjectionPoint.ACTUATOR

    @property
    def family(self) -> Family:
        return "actuation"


def _limit_torque(
    inputs: TorqueLimitInputs, command: TorqueLimitOutputs, state: TorqueFilter, torque_nm: float, dt_s: float
) -> None:
    """Limit the command to `torque_nm`. `command.level` keeps the lowest limit that was in effect."""
    command.eligible += 1
    reported_nm = abs(inputs.readback_torque) if math.isfinite(inputs.readback_torque) else 0.0
    state.mean_nm += (min(reported_nm, _FILTER_CLIP_RATIO * torque_nm) - state.mean_nm) * dt_s / (dt_s + _FILTER_TIME_S)
    if torque_nm >= command.torque_limit:
        return
    active_limit_nm, is_saturated = torque_nm, abs(command.torque) > torque_nm
    if command.mode != Mode.TORQUE:
        # The drive closes the loop, so lower its own torque limit. That counts only once it has been sent.
        command.torque_limit = torque_nm
        active_limit_nm = inputs.sent_torque_limit
        is_saturated = max(reported_nm, state.mean_nm) >= _NEAR_LIMIT * torque_nm
    if active_limit_nm <= torque_nm * (1 + _LIMIT_ROUNDING) + 1e-9:
        # A limit well below this fault's was set by another fault, and does not count as this one's level.
        lowest_nm = active_limit_nm if active_limit_nm >= torque_nm * (1 - _LIMIT_ROUNDING) else torque_nm
        command.level = min(command.level, lowest_nm) if command.applied else lowest_nm
        command.applied += 1
        command.bound_s += dt_s * is_saturated
    command.torque = clamp(command.torque, -torque_nm, torque_nm)


@block
def saturate(
    inputs: TorqueLimitInputs,
    command: TorqueLimitOutputs,
    limit: TorqueLimitParameters,
    state: TorqueFilter,
    clock: Clock,
) -> None:
    if inputs.active and inputs.commanding:
        _limit_torque(inputs, command, state, limit.torque, clock.dt_s)


class Saturation(ActuatorFault):
    """Torque saturation: the axis can produce no more than `torque`."""

    torque: OutputTorque = Field(description="The torque limit while the window is open.")
    _unit: str = "N*m"

    block = saturate
    is_limit = limits_torque = True

    @model_validator(mode="wrap")
    @classmethod
    def _read_torque_or_force(cls, given: object, validate: Callable[[object], Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        unit = "N*m"
        with suppress(ConfigError):  # the key's own validation reports it
            unit = unit_like(unit, parse_quantity(given.get("torque")))
        with reading_axis(1.0 if unit == "N" else None):
            fault = validate(given)
        fault._unit = unit
        return fault

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        for axis in axes:
            check_motion(self._unit, rig.axes[axis].unit("N*m"), axis, "torque")
        super().check(rig, axes, period_s)

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel | None:
        return (
            InjectedLevel(self.torque, counters["level"], self._unit, _LIMIT_ROUNDING * self.torque)
            if counters["applied"]
            else None
        )

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"torque": Level(self.torque, max(rig.axes[axis].limits.torque for axis in axes), self._unit)}


class DeratingInputs(TorqueLimitInputs):
    sent_torque: float


class DeratingParameters(TorqueLimitParameters):
    time_constant: float


class ThermalState(Record):
    heat: float  # normalised: it settles at 1 under the continuous torque
    time_s: float
    derating: float  # from 0 (the full limit) to 1 (the continuous torque)
    next_s: float  # when `derating` is next updated


class DeratingState(ThermalState, TorqueFilter):
    """The state of `derate`."""


@block
def derate(
    inputs: DeratingInputs, command: TorqueLimitOutputs, motor: DeratingParameters, state: DeratingState, clock: Clock
) -> None:
    """Lower the torque limit as a first-order thermal model heats up."""
    torque_nm = inputs.readback_torque if math.isfinite(inputs.readback_torque) else inputs.sent_torque
    final_heat = (torque_nm / motor.torque) ** 2 if inputs.active and inputs.commanding else 0.0
    state.heat = final_heat + (state.heat - final_heat) * math.exp((state.time_s - clock.time_s) / motor.time_constant)
    state.time_s = clock.time_s
    if clock.time_s >= state.next_s:
        state.derating = clamp((state.heat - _DERATING_START) / (1.0 - _DERATING_START), 0.0, 1.0)
        state.next_s = clock.time_s + _DERATING_PERIOD_S - 1e-9
    if inputs.active and inputs.commanding:
        limit_nm = command.torque_limit + state.derating * (motor.torque - command.torque_limit)
        _limit_torque(inputs, command, state, limit_nm, clock.dt_s)


class ThermalDerating(Saturation):
    """Thermal derating: the motor heats with torque squared, and its limit falls to the continuous `torque`."""

    torque: Annotated[float, OutputUnit("N*m", above=0)] = Field(
        description="The continuous torque, to which the limit falls as the motor heats."
    )
    time_constant: Duration = Field(description="The motor's thermal time constant.")

    block = derate

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel | None:
        """Accept any limit down to the continuous torque, since how far the limit falls depends on the load."""
        level = super().injected_level(counters, period_s)
        return level and dataclasses.replace(level, tolerance=max(level.tolerance, level.injected - level.requested))


class SetpointInputs(ActuatorInputs):
    readback_position: float


class SetpointOutputs(Counters):
    position: float
    velocity: float
    torque: float


def _setpoint(command: SetpointOutputs, mode: float) -> float:
    return command.torque if mode == Mode.TORQUE else command.velocity if mode == Mode.VELOCITY else command.position


def _replace_setpoint(command: SetpointOutputs, mode: float, value: float) -> None:
    if mode == Mode.TORQUE:
        command.torque = value
    elif mode == Mode.VELOCITY:
        command.velocity = value
    else:
        command.position = value


def _rest_setpoint(inputs: SetpointInputs, mode: float) -> float:
    """Return the setpoint that stands for an axis that has not been commanded yet."""
    return inputs.readback_position if mode == Mode.POSITION else 0.0


class SetpointFault(ActuatorFault):
    """A fault whose level, in the field named by `key`, selects by its unit the setpoint that it acts on."""

    key: ClassVar[str] = "width"
    units: ClassVar[Mapping[Mode, str]] = {Mode.TORQUE: "N*m", Mode.VELOCITY: "rad/s", Mode.POSITION: "rad"}

    @property
    def amount(self) -> Quantity:
        amount: Quantity = getattr(self, self.key)
        return amount

    @property
    def mode(self) -> Mode:
        for mode, unit in self.units.items():
            if dimension_of(unit_like(unit, self.amount)) == self.amount.dimension:
                return mode
        choices = ", ".join(f"{unit} for {mode.name.lower()}" for mode, unit in self.units.items())
        linear = ", ".join(unit_for(unit, True) for unit in self.units.values())
        fix = f"Its unit selects the setpoint, so write it in {choices}. A linear axis takes {linear}."
        raise ConfigError(f"is {self.amount.text}. {fix}", self.key)

    @property
    def changed_setpoint(self) -> str:
        return self.mode.name.lower()

    @property
    def unit(self) -> str:
        return unit_like(self.units[self.mode], self.amount)

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        for axis in axes:
            check_motion(self.unit, rig.axes[axis].unit(self.units[self.mode]), axis, self.key)
        super().check(rig, axes, period_s)

    @model_validator(mode="after")
    def _check_amount(self) -> Self:
        amount = self.amount.to(self.unit)
        if amount < 0 or (amount == 0 and self.is_limit):
            minimum = "more than 0" if self.is_limit else "0 or more"
            raise ConfigError(f"is {self.amount.text}; it must be {minimum}.", self.key)
        return self

    def parameters(self) -> Mapping[str, float]:
        return {self.key: self.amount.value, "mode": self.mode}

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel | None:
        """Report the level, which can be measured only once the command has exceeded it."""
        requested = self.amount.value
        return InjectedLevel(requested, counters["level"], self.unit, 0.01 * requested) if counters["level"] else None

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {self.key: Level(self.amount.value, 0.0, self.unit)}


class RateLimitParameters(Record):
    rate: float
    mode: float


class RateLimitState(Record):
    last: float  # the previous output
    time_s: float


@block
def limit_rate(
    inputs: SetpointInputs, command: SetpointOutputs, limit: RateLimitParameters, state: RateLimitState, clock: Clock
) -> None:
    if clock.first or not inputs.commanding:
        state.last, state.time_s = _rest_setpoint(inputs, limit.mode), clock.time_s - clock.dt_s
    if not inputs.commanding:
        return
    requested = output = _setpoint(command, limit.mode)
    if inputs.active:
        elapsed_s = clock.time_s - state.time_s
        output = clamp(requested, state.last - limit.rate * elapsed_s, state.last + limit.rate * elapsed_s)
        _replace_setpoint(command, limit.mode, output)
        command.eligible += 1
        command.applied += 1
        if abs(output - requested) > 0.0:
            command.bound_s += elapsed_s
            command.level = max(command.level, abs(output - state.last) / elapsed_s)
    state.last, state.time_s = output, clock.time_s


class RateLimit(SetpointFault):
    """A slew-rate limit on a setpoint."""

    rate: AnyQuantity = Field(
        description="The steepest slope, whose unit selects the setpoint: torque, velocity or position per second."
    )

    key = "rate"
    units = {Mode.TORQUE: "N*m/s", Mode.VELOCITY: "rad/s^2", Mode.POSITION: "rad/s"}
    block = limit_rate
    is_limit = True

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        limits = [rig.axes[axis].limits for axis in axes]
        torque, velocity = max(one.torque for one in limits), max(one.velocity for one in limits)
        baselines = {Mode.TORQUE: torque / _INSTANT_S, Mode.VELOCITY: velocity / _INSTANT_S}
        rate = self.rate.value
        return {"rate": Level(rate, max(rate, baselines.get(self.mode, velocity)), self.unit)}


class WidthParameters(Record):
    width: float
    mode: float


@block
def apply_dead_zone(
    inputs: ActuatorInputs, command: SetpointOutputs, zone: WidthParameters, _s: Record, _c: Clock
) -> None:
    if inputs.active and inputs.commanding:
        requested = _setpoint(command, zone.mode)
        output = requested - clamp(requested, -zone.width, zone.width)
        _replace_setpoint(command, zone.mode, output)
        command.eligible += 1
        command.applied += output != requested
        if abs(output) > 0.0:
            command.level = abs(requested - output)


class DeadZone(SetpointFault):
    """A dead zone: a setpoint within `width` of zero becomes zero, and any other moves `width` towards zero."""

    width: AnyQuantity = Field(
        description="The zone's width on each side of zero, whose unit selects torque, velocity or position."
    )

    block = apply_dead_zone


class BacklashState(Record):
    last: float  # the previous output


@block
def add_play(
    inputs: SetpointInputs, command: SetpointOutputs, gap: WidthParameters, state: BacklashState, clock: Clock
) -> None:
    if clock.first or not inputs.commanding:
        state.last = _rest_setpoint(inputs, gap.mode)
    if not inputs.commanding:
        return
    requested = output = _setpoint(command, gap.mode)
    if inputs.active and math.isfinite(requested):  # NaN passes on to the rig's limits, which stop the run
        output = clamp(state.last, requested - gap.width / 2, requested + gap.width / 2)
        _replace_setpoint(command, gap.mode, output)
        command.eligible += 1
        command.applied += output != requested
        if output != state.last:
            command.level = 2 * abs(requested - output)
    state.last = output


class Backlash(SetpointFault):
    """Backlash: after a reversal, the setpoint stays constant until the command has moved by `width`."""

    width: AnyQuantity = Field(
        description="The total play, whose unit selects the setpoint: torque, velocity or position."
    )

    block = add_play


class GainOutputs(SetpointOutputs):
    mode: float


class GainParameters(Record):
    factor: float


@block
def scale(inputs: ActuatorInputs, command: GainOutputs, gain: GainParameters, _s: Record, _c: Clock) -> None:
    if inputs.active and inputs.commanding:
        requested = _setpoint(command, command.mode)
        _replace_setpoint(command, command.mode, gain.factor * requested)
        command.eligible += 1
        if abs(_setpoint(command, command.mode) - requested) > 0.0:
            command.applied += 1
            command.level += _setpoint(command, command.mode) / requested


class Gain(ActuatorFault):
    """A gain error: the setpoint of the axis's control mode is multiplied by `factor`."""

    factor: Annotated[float, Unit("", at_least=-10, at_most=10)] = Field(
        description="The factor that multiplies the setpoint, from -10 to 10."
    )

    block = scale

    @property
    def changed_setpoint(self) -> str:
        return "followed"

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel | None:
        return injected_mean(self.factor, "", counters)

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"factor": Level(self.factor, 1.0, "")}
