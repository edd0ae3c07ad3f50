"""Faults between the policy's command and the wire. The rig's limits come after them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from twinrig.config.fields import AnyQuantity, Duration, Torque, Unit
from twinrig.config.units import Quantity, dimension_of
from twinrig.faults.common import mean_dose
from twinrig.loop.axis import Mode
from twinrig.loop.block import block, clamp
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import FAULT_COUNTERS, AxisFault, Delivery, Family, InjectionPoint, Severities
from twinrig.util.errors import ConfigError

_NEAR_LIMIT = 0.95  # a reported torque ripples about the limit that holds it
_AVERAGE_S, _MOST_AVERAGED = 0.01, 1.2  # so that one noisy sample does not end a stretch at the limit
_LIMIT_ROUNDING = 0.02
_DERATES_FROM = 0.5  # of the heat at which only the continuous torque is left
_DERATES_EVERY_S = 0.02  # each new limit is a frame on the wire
_INSTANT_S = 0.001
_LIMIT_READS = ("active", "commanding", "readback_torque", "sent_torque_limit")
_LIMIT_WRITES = (*FAULT_COUNTERS, "mode", "torque", "torque_limit")
_SETPOINT_WRITES = (*FAULT_COUNTERS, "position", "velocity", "torque")


class ActuatorFault(AxisFault):
    stage = InjectionPoint.ACTUATOR

    @property
    def family(self) -> Family:
        return "actuation"


def _limit_torque(inputs: Struct, command: Struct, state: Struct, torque_nm: float, dt_s: float) -> None:
    command.eligible += 1
    reported_nm = abs(inputs.readback_torque) if math.isfinite(inputs.readback_torque) else 0.0
    state.mean_nm += (min(reported_nm, _MOST_AVERAGED * torque_nm) - state.mean_nm) * dt_s / (dt_s + _AVERAGE_S)
    if torque_nm >= command.torque_limit:
        return
    in_force_nm, is_bound = torque_nm, abs(command.torque) > torque_nm
    if command.mode != Mode.TORQUE:
        # The drive closes the loop, so its own limit is lowered. That counts once it has reached the wire.
        command.torque_limit = torque_nm
        in_force_nm, is_bound = inputs.sent_torque_limit, max(reported_nm, state.mean_nm) >= _NEAR_LIMIT * torque_nm
    if in_force_nm <= torque_nm * (1 + _LIMIT_ROUNDING) + 1e-9:
        lowest_nm = in_force_nm if in_force_nm >= torque_nm * (1 - _LIMIT_ROUNDING) else torque_nm  # or another's
        command.dose = min(command.dose, lowest_nm) if command.applied else lowest_nm
        command.applied += 1
        command.bound_s += dt_s * is_bound
    command.torque = clamp(command.torque, -torque_nm, torque_nm)


@block(reads=_LIMIT_READS, writes=_LIMIT_WRITES, parameters=["torque"], state=["mean_nm"])
def saturate(inputs: Struct, command: Struct, limit: Struct, state: Struct, clock: Clock) -> None:
    if inputs.active and inputs.commanding:
        _limit_torque(inputs, command, state, limit.torque, clock.dt_s)


class Saturation(ActuatorFault):
    """Lowers the torque that an axis can make."""

    torque: Torque

    block = saturate
    is_limit = limits_torque = True

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery | None:
        return Delivery(self.torque, tally["dose"], "N*m", _LIMIT_ROUNDING * self.torque) if tally["applied"] else None

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"torque": (self.torque, rig.axes[axes[0]].limits.torque, "N*m")}


@block(
    reads=[*_LIMIT_READS, "sent_torque"],
    writes=_LIMIT_WRITES,
    parameters=["torque", "time_constant"],
    state=["heat", "time_s", "derating", "next_s", "mean_nm"],
)
def derate(inputs: Struct, command: Struct, motor: Struct, state: Struct, clock: Clock) -> None:
    """A heat of 1 is where the continuous torque settles."""
    made_nm = inputs.readback_torque if math.isfinite(inputs.readback_torque) else inputs.sent_torque
    settles_at = (made_nm / motor.torque) ** 2 if inputs.active and inputs.commanding else 0.0
    state.heat = settles_at + (state.heat - settles_at) * math.exp((state.time_s - clock.time_s) / motor.time_constant)
    state.time_s = clock.time_s
    if clock.time_s >= state.next_s:
        state.derating = clamp((state.heat - _DERATES_FROM) / (1.0 - _DERATES_FROM), 0.0, 1.0)
        state.next_s = clock.time_s + _DERATES_EVERY_S - 1e-9
    if inputs.active and inputs.commanding:
        limit_nm = command.torque_limit + state.derating * (motor.torque - command.torque_limit)
        _limit_torque(inputs, command, state, limit_nm, clock.dt_s)


class ThermalDerating(Saturation):
    """The motor heats with the square of its torque, and its limit falls toward the continuous `torque`."""

    torque: Annotated[float, Unit("N*m", above=0)]
    time_constant: Duration

    block = derate

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery | None:
        """How far the limit falls depends on the load, so the continuous torque is only its floor."""
        dose = super().dose(tally, period_s)
        return dose and dataclasses.replace(dose, tolerance=max(dose.tolerance, dose.delivered - dose.asked))


def _setpoint(command: Struct, mode: float) -> float:
    value: float = (
        command.torque if mode == Mode.TORQUE else command.velocity if mode == Mode.VELOCITY else command.position
    )
    return value


def _replace_setpoint(command: Struct, mode: float, value: float) -> None:
    if mode == Mode.TORQUE:
        command.torque = value
    elif mode == Mode.VELOCITY:
        command.velocity = value
    else:
        command.position = value


def _at_rest(inputs: Struct, mode: float) -> float:
    """The setpoint of an axis that is not yet commanded."""
    return float(inputs.readback_position) if mode == Mode.POSITION else 0.0


class SetpointFault(ActuatorFault):
    """One whose amount says by its unit which setpoint it acts on."""

    key: ClassVar[str] = "width"
    units: ClassVar[Mapping[Mode, str]] = {Mode.TORQUE: "N*m", Mode.VELOCITY: "rad/s", Mode.POSITION: "rad"}

    @property
    def amount(self) -> Quantity:
        amount: Quantity = getattr(self, self.key)
        return amount

    @property
    def mode(self) -> Mode:
        for mode, unit in self.units.items():
            if dimension_of(unit) == self.amount.dimension:
                return mode
        choices = ", ".join(f"{unit} for {mode.name.lower()}" for mode, unit in self.units.items())
        raise ConfigError(f"is {self.amount.text}. Its unit chooses the setpoint: write it in {choices}.", self.key)

    @model_validator(mode="after")
    def _check_amount(self) -> Self:
        amount = self.amount.to(self.units[self.mode])
        if amount < 0 or (amount == 0 and self.is_limit):
            least = "more than 0" if self.is_limit else "0 or more"
            raise ConfigError(f"is {self.amount.text}; it must be {least}.", self.key)
        return self

    def parameters(self) -> Mapping[str, float]:
        return {self.key: self.amount.value, "mode": self.mode}

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery | None:
        """The whole amount shows only once the command has gone beyond it."""
        asked = self.amount.value
        return Delivery(asked, tally["dose"], self.units[self.mode], 0.01 * asked) if tally["dose"] else None

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {self.key: (self.amount.value, 0.0, self.units[self.mode])}


@block(
    reads=["active", "commanding", "readback_position"],
    writes=_SETPOINT_WRITES,
    parameters=["rate", "mode"],
    state=["last", "time_s"],
)
def limit_rate(inputs: Struct, command: Struct, limit: Struct, state: Struct, clock: Clock) -> None:
    if clock.first or not inputs.commanding:
        state.last, state.time_s = _at_rest(inputs, limit.mode), clock.time_s - clock.dt_s
    if not inputs.commanding:
        return
    asked = given = _setpoint(command, limit.mode)
    if inputs.active:
        elapsed_s = clock.time_s - state.time_s
        given = clamp(asked, state.last - limit.rate * elapsed_s, state.last + limit.rate * elapsed_s)
        _replace_setpoint(command, limit.mode, given)
        command.eligible += 1
        command.applied += 1
        if abs(given - asked) > 0.0:
            command.bound_s += elapsed_s
            command.dose = max(command.dose, abs(given - state.last) / elapsed_s)
    state.last, state.time_s = given, clock.time_s


class RateLimit(SetpointFault):
    """Limits how fast a setpoint can change."""

    rate: AnyQuantity

    key = "rate"
    units = {Mode.TORQUE: "N*m/s", Mode.VELOCITY: "rad/s^2", Mode.POSITION: "rad/s"}
    block = limit_rate
    is_limit = True

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        limits = rig.axes[axes[0]].limits
        harmless = {Mode.TORQUE: limits.torque / _INSTANT_S, Mode.VELOCITY: limits.velocity / _INSTANT_S}
        rate = self.rate.value
        return {"rate": (rate, max(rate, harmless.get(self.mode, limits.velocity)), self.units[self.mode])}


@block(reads=["active", "commanding"], writes=_SETPOINT_WRITES, parameters=["width", "mode"])
def deaden(inputs: Struct, command: Struct, zone: Struct, _s: Record, _c: Clock) -> None:
    if inputs.active and inputs.commanding:
        asked = _setpoint(command, zone.mode)
        given = asked - clamp(asked, -zone.width, zone.width)
        _replace_setpoint(command, zone.mode, given)
        command.eligible += 1
        command.applied += given != asked
        if abs(given) > 0.0:
            command.dose = abs(asked - given)


class DeadZone(SetpointFault):
    """A setpoint within `width` of zero becomes zero, and any other is that much nearer to it."""

    width: AnyQuantity

    block = deaden


@block(
    reads=["active", "commanding", "readback_position"],
    writes=_SETPOINT_WRITES,
    parameters=["width", "mode"],
    state=["last"],
)
def add_play(inputs: Struct, command: Struct, gap: Struct, state: Struct, clock: Clock) -> None:
    if clock.first or not inputs.commanding:
        state.last = _at_rest(inputs, gap.mode)
    if not inputs.commanding:
        return
    asked = given = _setpoint(command, gap.mode)
    if inputs.active and math.isfinite(asked):  # a NaN goes on to the rig's limits, which stop the run
        given = clamp(state.last, asked - gap.width / 2, asked + gap.width / 2)
        _replace_setpoint(command, gap.mode, given)
        command.eligible += 1
        command.applied += given != asked
        if given != state.last:
            command.dose = 2 * abs(asked - given)
    state.last = given


class Backlash(SetpointFault):
    """After a reversal, the setpoint stands still until the command has crossed a gap of `width`."""

    width: AnyQuantity

    block = add_play


@block(reads=["active", "commanding"], writes=[*_SETPOINT_WRITES, "mode"], parameters=["factor"])
def scale(inputs: Struct, command: Struct, gain: Struct, _s: Record, _c: Clock) -> None:
    if inputs.active and inputs.commanding:
        asked = _setpoint(command, command.mode)
        _replace_setpoint(command, command.mode, gain.factor * asked)
        command.eligible += 1
        if abs(_setpoint(command, command.mode) - asked) > 0.0:
            command.applied += 1
            command.dose += _setpoint(command, command.mode) / asked


class Gain(ActuatorFault):
    """Multiplies the setpoint of the axis's mode."""

    factor: Annotated[float, Unit("", at_least=-10, at_most=10)]

    block = scale

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery | None:
        return mean_dose(self.factor, "", tally)

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"factor": (self.factor, 1.0, "")}
