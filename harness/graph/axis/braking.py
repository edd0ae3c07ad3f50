"""The powered part of a stop: how hard to brake, when to hold a load, and when to give up and coast."""

import math
from enum import IntEnum

from twinrig.loop.axis import Activity, ErrorKind, Mode, State
from twinrig.loop.block import clamp
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock, Phase

_PARK_GAIN_PER_S = 10.0
_RUNAWAY_SHARE = 0.1  # of the speed limit: a brake that adds this much is pushing the wrong way
_PROGRESS_SHARE = 0.98  # the speed must fall below this share of its last mark to count as slowing
_STALLED_S, _STALLED_UNDER_LOAD_S = 0.5, 0.02
_SETTLE_S = 0.3  # a held load that does not come to rest in this time gets its brake anyway
_RAMP_S = 0.04  # so that a rise of the bus voltage is seen before the full power flows back
_SLOWEST_VOLTAGE_S = 0.2  # a stop does not wait for readings that are rarer than this
_ROOM_S, _LEAST_SHARE = 0.2, 0.002
_SUPPLY_AVERAGE_S = 0.1
_MAX_RISE_SHARE = 0.15  # of the supply's voltage
_HEADROOM_SHARE = 0.6  # of the way to the rig's voltage limit; the rest is for the delay of the readback
_BACK_OFF_SHARE = 1 / 3  # of the allowed rise, at which the torque begins to fall
_TORQUE_STEPS = 4.0  # few, since some drives take each new limit as a request of its own


class Abandoned(IntEnum):
    """Why braking ended before the shaft was at rest."""

    NO = 0
    SPEED_ROSE = 1
    NOT_SLOWING = 2
    BUS_VOLTAGE = 3
    TORQUE = 4


def hold(axis: Struct, outputs: Struct, stop: Struct, state: Struct, is_fixed: bool) -> int:
    """Order the drive to stand still. Until the position `is_fixed` it follows the shaft, which only damps it."""
    if not is_fixed or math.isnan(state.hold_position):
        outputs.position = axis.drive_position
        state.hold_position = axis.drive_position if is_fixed else math.nan
    else:
        outputs.position = state.hold_position
        outputs.sank = max(outputs.sank, abs((axis.drive_position - state.hold_position) / stop.ratio))
    outputs.mode, outputs.velocity, outputs.torque = stop.hold_mode, 0.0, 0.0
    return Activity.HOLD


def _is_trusted(axis: Struct, stop: Struct, braking_s: float) -> bool:
    """Braking and parking leave the drive in control, so they need a drive and a readback that can be trusted."""
    if axis.must_coast or axis.port_lost or not stop.brakes or braking_s > stop.rest_within:
        return False
    if axis.requested_activity != Activity.COMMAND or axis.cause != ErrorKind.NONE:
        return False
    if axis.state != State.ENABLED and axis.state != State.UNKNOWN:
        return False
    # Nothing has been heard yet when the supervisor has just taken over.
    return bool(axis.age <= stop.max_age or (math.isinf(axis.age) and braking_s <= stop.max_age))


def follow_supply(axis: Struct, state: Struct, clock: Clock) -> None:
    """The bus has the supply's voltage before any motion, and whenever the motor draws power."""
    if clock.phase == Phase.SETUP or math.isnan(state.supply_v):
        state.supply_v = axis.bus_voltage
    elif clock.phase == Phase.RUNNING and axis.torque * axis.velocity > 0.0 and axis.bus_voltage > 0.0:
        state.supply_v += (axis.bus_voltage - state.supply_v) * min(clock.dt_s / _SUPPLY_AVERAGE_S, 1.0)


def _ramp_share(axis: Struct, state: Struct, braking_s: float) -> float:
    """Each step of the torque waits for a reading of the bus voltage, on a drive that reports one."""
    if axis.bus_voltage_age < state.voltage_age_s:
        state.voltage_period_s = state.voltage_age_s
    state.voltage_age_s = axis.bus_voltage_age
    if not axis.bus_voltage_age < _SLOWEST_VOLTAGE_S:
        return float(braking_s / _RAMP_S + 1e-9)
    ramp_s = max(_RAMP_S, _TORQUE_STEPS * min(state.voltage_period_s, _SLOWEST_VOLTAGE_S))
    return float(max(braking_s - axis.bus_voltage_age, 1e-9) / ramp_s)


def _torque_share(axis: Struct, stop: Struct, state: Struct, braking_s: float) -> float:
    share, rise_v = _ramp_share(axis, state, braking_s), axis.bus_voltage - state.supply_v
    allowed_v = min(_MAX_RISE_SHARE * state.supply_v, _HEADROOM_SHARE * (stop.max_voltage - state.supply_v))
    if rise_v > 0.0 and allowed_v > 0.0:
        share = min(share, (1.0 - rise_v / allowed_v) / (1.0 - _BACK_OFF_SHARE))
    return math.ceil(clamp(share, 0.0, 1.0) * _TORQUE_STEPS) / _TORQUE_STEPS


def _needs_whole_torque(axis: Struct, stop: Struct, state: Struct, braking_s: float) -> bool:
    """Whether a position limit is too near for gentler braking. A machine that took over does not know the origin."""
    if math.isinf(stop.position_low):
        return False
    reach_rad = axis.velocity * (_ROOM_S + abs(axis.velocity) / stop.deceleration)  # twice the braking distance
    has_room = stop.position_low < axis.position + reach_rad < stop.position_high
    return not (
        has_room and state.was_healthy and braking_s + abs(axis.velocity) / stop.deceleration < stop.rest_within / 2
    )


def _brake(axis: Struct, outputs: Struct, stop: Struct, state: Struct, braking_s: float) -> int:
    if abs(axis.velocity) <= stop.rest_velocity:
        return Activity.DISABLE
    backs_off = stop.backs_off and not _needs_whole_torque(axis, stop, state, braking_s)
    # `twinrig stop` writes no limit, so the drive may brake with more torque than the rig allows.
    if axis.keeps_limits and backs_off and axis.torque * math.copysign(1.0, -axis.velocity) > stop.trip_torque:
        outputs.abandoned = Abandoned.TORQUE
        return Activity.DISABLE
    share = _torque_share(axis, stop, state, braking_s) if backs_off else 1.0
    if not share and math.isfinite(stop.position_low):  # it stays in control, in case it comes near the limit
        share, state.slowed_s = _LEAST_SHARE, braking_s
    if not share or braking_s - state.slowed_s > _STALLED_S + stop.feedback_lag_s:
        outputs.abandoned = Abandoned.NOT_SLOWING if share else Abandoned.BUS_VOLTAGE
        return Activity.DISABLE
    outputs.torque_limit *= share
    return Activity.BRAKE


def _carry_load(axis: Struct, outputs: Struct, stop: Struct, state: Struct, braking_s: float) -> int:
    if axis.state != State.ENABLED:
        return Activity.BRAKE
    error = stop.park_position - axis.position
    if stop.park_velocity and not axis.brake_engaged and abs(error) > stop.park_tolerance / 2:
        outputs.mode, outputs.torque, state.hold_position = Mode.VELOCITY, 0.0, math.nan
        outputs.velocity = stop.ratio * clamp(_PARK_GAIN_PER_S * error, -stop.park_velocity, stop.park_velocity)
        return Activity.COMMAND
    is_at_rest = abs(axis.velocity) <= stop.rest_velocity
    if is_at_rest or braking_s - state.slowed_s > _STALLED_UNDER_LOAD_S + stop.feedback_lag_s:
        state.fixed_s = min(state.fixed_s, braking_s)
    if stop.brake_within and not axis.brake_engaged:
        if is_at_rest or braking_s - state.fixed_s > _SETTLE_S:
            outputs.wants_brake, state.held_s = 1.0, min(state.held_s, braking_s)
        if braking_s - state.held_s >= stop.brake_within:
            return Activity.DISABLE
    elif is_at_rest:
        return Activity.DISABLE
    return hold(axis, outputs, stop, state, braking_s >= state.fixed_s)


def powered_activity(axis: Struct, outputs: Struct, stop: Struct, state: Struct, braking_s: float) -> int:
    if not _is_trusted(axis, stop, braking_s):
        return Activity.DISABLE
    if math.isinf(axis.age):
        return Activity.BRAKE
    speed = abs(axis.velocity)
    is_lagging = braking_s < stop.feedback_lag_s  # readback may still show the motion from before the stop
    state.slowest = max(speed if is_lagging else min(state.slowest, speed), stop.park_velocity)
    if not speed <= state.slowest + _RUNAWAY_SHARE * stop.velocity_limit:
        outputs.abandoned = Abandoned.SPEED_ROSE
        return Activity.DISABLE
    if is_lagging or speed < _PROGRESS_SHARE * state.marked_speed:
        state.marked_speed, state.slowed_s = speed, braking_s
    if stop.park_velocity or stop.brake_within:
        return _carry_load(axis, outputs, stop, state, braking_s)
    return _brake(axis, outputs, stop, state, braking_s)
