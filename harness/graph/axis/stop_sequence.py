"""The stop sequence of an axis, and the choice of what the axis sends in each tick.

A stop has a powered part, which brakes, parks or holds a load. The drive is then disabled, and feedback must confirm
that it is idle and at rest. Axes that damp or hold end their powered part together.
"""

import math
from enum import IntEnum

from twinrig.graph.axis.shared_stop import SETTLING_S
from twinrig.loop.axis import Activity, ErrorKind, Mode, State
from twinrig.loop.block import block, clamp
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase

_PARK_GAIN_PER_S = 10.0
_RUNAWAY_FRACTION = 0.1  # of the speed limit: if braking adds this much speed, it has the wrong sign
_PROGRESS_FRACTION = 0.98  # the speed must fall below this fraction of its last mark to count as slowing
_STALLED_S, _STALLED_UNDER_LOAD_S = 0.5, 0.02
_BRAKE_ANYWAY_S = 0.3  # a held load that does not come to rest in this time gets its brake anyway
_RAMP_S = 0.04  # so that a rise of the bus voltage is seen before the full power flows back
_SLOWEST_VOLTAGE_S = 0.2  # a stop does not wait for readings that are rarer than this
_REACTION_S, _MIN_TORQUE_FRACTION = 0.2, 0.002
_SUPPLY_AVERAGE_S = 0.1
_MAX_RISE_FRACTION = 0.15  # of the supply's voltage
_HEADROOM_FRACTION = 0.6  # of the way to the rig's voltage limit; the rest is for the feedback delay
_BACK_OFF_FRACTION = 1 / 3  # of the allowed rise, at which the torque begins to fall
_TORQUE_STEPS = 4.0  # few, since some drives need a separate request for each new limit
_CREEP_FRACTION = 0.1  # of the rest velocity: a damped robot that sinks faster than this has not settled
_REPEAT_S = 0.01  # between disable requests
_IN_FLIGHT_S = 0.01  # a status this soon after disabling may have been sent before it


class StopOutcome(IntEnum):
    PENDING = 0
    NOT_NEEDED = 1
    CONFIRMED = 2
    NOT_IDLE = 3
    NOT_AT_REST = 4
    PORT_LOST = 5
    NOT_HELD = 6


class BrakingAbort(IntEnum):
    """The reason that braking ended before the shaft was at rest."""

    NO = 0
    SPEED_ROSE = 1
    NOT_SLOWING = 2
    BUS_VOLTAGE = 3
    TORQUE = 4
    OVERSPEED = 5


class StopInputs(Record):
    requested_activity: float
    engaged: float
    position: float
    brake_engaged: float
    holding: float
    state: float
    cause: float
    error: float
    velocity: float
    age: float
    status_age: float
    port_lost: float
    must_coast: float
    drive_position: float  # at the drive's shaft
    bus_voltage: float
    bus_voltage_age: float
    torque: float
    keeps_limits: float
    is_settled: float


class StopOutputs(Record):
    activity: float
    outcome: float  # a StopOutcome
    unstopped: float  # the run's count of axes that are still stopping
    took_s: float
    silence_s: float
    silent_until_s: float
    wants_brake: float
    dropped: float  # 1 if the drive was disabled while its load could fall
    faulted: float
    fault_code: float
    peak_voltage_v: float
    abandoned: float  # a BrakingAbort
    sank: float  # how far a held load moved, in rad
    moved_s: float
    torque_limit: float  # this and the rest overwrite the limited command
    position: float
    mode: float
    velocity: float
    torque: float
    kp: float
    kd: float


class StopParameters(Record):
    axis: float
    brakes: float  # 0 to coast
    holds: float  # 1 for the method `hold`
    kd: float  # at the drive's shaft, for the method `damp`; otherwise 0
    rest_velocity: float
    velocity_limit: float
    ratio: float
    park_position: float
    park_velocity: float  # 0 if there is no park position
    park_tolerance: float
    brake_within: float  # 0 if there is no holding brake
    idle_within: float
    rest_within: float
    max_age: float
    max_status_age: float
    hold_mode: float
    feedback_lag_s: float
    backs_off: float  # 1 to ramp the braking torque, and reduce it as the bus voltage rises
    max_voltage: float
    trip_torque: float
    position_low: float
    position_high: float
    deceleration: float


class StopState(Record):
    """`slowed_s`, `fixed_s` and `held_s` count from the start of the stop. Other times are on the rig's clock."""

    began_s: float = math.nan
    cut_s: float = math.nan  # when the drive was first disabled
    repeat_s: float  # when the next disable request is due
    slowest: float = math.inf
    held_s: float = math.inf  # when the holding brake was requested
    was_healthy: float  # 1 if the drive was enabled and free of errors when the stop began
    supply_v: float = math.nan
    voltage_age_s: float
    voltage_period_s: float
    marked_speed: float = math.inf  # the speed at `slowed_s`
    slowed_s: float  # when the shaft was last seen to slow down
    fixed_s: float = math.inf  # when the hold position was fixed
    hold_position: float = math.nan
    was_held: float  # 1 once it is at rest, and only waits for the other axes
    marked_position: float = math.nan  # where the axis was when it last counted as moving


def _hold_position(
    axis: StopInputs, outputs: StopOutputs, stop: StopParameters, state: StopState, is_fixed: bool
) -> int:
    """Command the drive to stand still. Until `is_fixed`, the target follows the shaft, which only damps it."""
    if not is_fixed or math.isnan(state.hold_position):
        outputs.position = axis.drive_position
        state.hold_position = axis.drive_position if is_fixed else math.nan
    else:
        outputs.position = state.hold_position
        outputs.sank = max(outputs.sank, abs((axis.drive_position - state.hold_position) / stop.ratio))
    outputs.mode, outputs.velocity, outputs.torque = stop.hold_mode, 0.0, 0.0
    return Activity.HOLD


def _may_stay_powered(axis: StopInputs, stop: StopParameters, braking_s: float) -> bool:
    """Whether the drive and its feedback are healthy enough for braking or parking under power."""
    if axis.must_coast or axis.port_lost or not stop.brakes or braking_s > stop.rest_within:
        return False
    if axis.requested_activity != Activity.COMMAND or axis.cause != ErrorKind.NONE:
        return False
    if axis.state != State.ENABLED and axis.state != State.UNKNOWN:
        return False
    # No feedback has been received yet when the supervisor has just taken over.
    return bool(axis.age <= stop.max_age or (math.isinf(axis.age) and braking_s <= stop.max_age))


def _track_supply_voltage(axis: StopInputs, state: StopState, clock: Clock) -> None:
    """Estimate the supply voltage, which the bus has before any motion and whenever the motor draws power."""
    if clock.phase == Phase.SETUP or math.isnan(state.supply_v):
        state.supply_v = axis.bus_voltage
    elif clock.phase == Phase.RUNNING and axis.torque * axis.velocity > 0.0 and axis.bus_voltage > 0.0:
        state.supply_v += (axis.bus_voltage - state.supply_v) * min(clock.dt_s / _SUPPLY_AVERAGE_S, 1.0)


def _ramp_share(axis: StopInputs, state: StopState, braking_s: float) -> float:
    """Return the ramped share of the braking torque. Each step waits for a new bus voltage, if one is reported."""
    if axis.bus_voltage_age < state.voltage_age_s:
        state.voltage_period_s = state.voltage_age_s
    state.voltage_age_s = axis.bus_voltage_age
    if not axis.bus_voltage_age < _SLOWEST_VOLTAGE_S:
        return float(braking_s / _RAMP_S + 1e-9)
    ramp_s = max(_RAMP_S, _TORQUE_STEPS * min(state.voltage_period_s, _SLOWEST_VOLTAGE_S))
    return float(max(braking_s - axis.bus_voltage_age, 1e-9) / ramp_s)


def _torque_share(axis: StopInputs, stop: StopParameters, state: StopState, braking_s: float) -> float:
    """Return the share of the torque limit to brake with. It falls as regeneration raises the bus voltage."""
    share, rise_v = _ramp_share(axis, state, braking_s), axis.bus_voltage - state.supply_v
    allowed_v = min(_MAX_RISE_FRACTION * state.supply_v, _HEADROOM_FRACTION * (stop.max_voltage - state.supply_v))
    if rise_v > 0.0 and allowed_v > 0.0:
        share = min(share, (1.0 - rise_v / allowed_v) / (1.0 - _BACK_OFF_FRACTION))
    return math.ceil(clamp(share, 0.0, 1.0) * _TORQUE_STEPS) / _TORQUE_STEPS


def _furthest_position(axis: StopInputs, stop: StopParameters) -> float:
    """Return where the axis would be after the reaction time and twice its braking distance."""
    return axis.position + axis.velocity * (_REACTION_S + abs(axis.velocity) / stop.deceleration)


def _needs_full_torque(axis: StopInputs, stop: StopParameters, state: StopState, braking_s: float) -> bool:
    """Whether a position limit is too near for gentler braking.

    A standby that has taken over does not know the origin, so it assumes that any position limit is near.
    """
    if math.isinf(stop.position_low):
        return False
    has_room = stop.position_low < _furthest_position(axis, stop) < stop.position_high
    return not (
        has_room and state.was_healthy and braking_s + abs(axis.velocity) / stop.deceleration < stop.rest_within / 2
    )


def _brake(axis: StopInputs, outputs: StopOutputs, stop: StopParameters, state: StopState, braking_s: float) -> int:
    """Brake an axis that carries no load. Return the activity."""
    if abs(axis.velocity) <= stop.rest_velocity:
        return Activity.DISABLE
    backs_off = stop.backs_off and not _needs_full_torque(axis, stop, state, braking_s)
    # `twinrig stop` writes no limit, so the drive may brake with more torque than the rig allows.
    if axis.keeps_limits and backs_off and axis.torque * math.copysign(1.0, -axis.velocity) > stop.trip_torque:
        outputs.abandoned = BrakingAbort.TORQUE
        return Activity.DISABLE
    share = _torque_share(axis, stop, state, braking_s) if backs_off else 1.0
    if not share and math.isfinite(stop.position_low):  # stay powered, in case the limit comes near
        share, state.slowed_s = _MIN_TORQUE_FRACTION, braking_s
    if not share or braking_s - state.slowed_s > _STALLED_S + stop.feedback_lag_s:
        outputs.abandoned = BrakingAbort.NOT_SLOWING if share else BrakingAbort.BUS_VOLTAGE
        return Activity.DISABLE
    outputs.torque_limit *= share
    return Activity.BRAKE


def _park_or_hold(
    axis: StopInputs, outputs: StopOutputs, stop: StopParameters, state: StopState, braking_s: float
) -> int:
    """Move a load to its park position, or hold it until the brake engages. Return the activity."""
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
        if is_at_rest or braking_s - state.fixed_s > _BRAKE_ANYWAY_S:
            outputs.wants_brake, state.held_s = 1.0, min(state.held_s, braking_s)
        if braking_s - state.held_s >= stop.brake_within:
            return Activity.DISABLE
    elif is_at_rest:
        return Activity.DISABLE
    return _hold_position(axis, outputs, stop, state, braking_s >= state.fixed_s)


def _is_nearing_limit(axis: StopInputs, stop: StopParameters, state: StopState) -> bool:
    """Whether the axis must brake now to stop before a position limit. A standby assumes that it must."""
    if math.isinf(stop.position_low):
        return False
    if not state.was_healthy:
        return abs(axis.velocity) > stop.rest_velocity
    reached = _furthest_position(axis, stop)
    return (axis.velocity > 0.0 and reached > stop.position_high) or (
        axis.velocity < 0.0 and reached < stop.position_low
    )


def _damp(axis: StopInputs, outputs: StopOutputs, stop: StopParameters, state: StopState, braking_s: float) -> int:
    """Let the axis sink against its damping until all the axes have settled. Return the activity."""
    if abs(axis.velocity) > stop.velocity_limit:
        outputs.abandoned = BrakingAbort.OVERSPEED
    if axis.is_settled or outputs.abandoned:
        return Activity.DISABLE
    if not abs(axis.position - state.marked_position) <= _CREEP_FRACTION * stop.rest_velocity * SETTLING_S:
        state.marked_position, outputs.moved_s = axis.position, state.began_s + braking_s
    if _is_nearing_limit(axis, stop, state):
        return Activity.BRAKE
    outputs.mode, outputs.kp, outputs.kd, outputs.velocity, outputs.torque = Mode.IMPEDANCE, 0.0, stop.kd, 0.0, 0.0
    outputs.position = axis.drive_position if math.isfinite(axis.drive_position) else 0.0
    return Activity.HOLD


def _powered_activity(
    axis: StopInputs, outputs: StopOutputs, stop: StopParameters, state: StopState, braking_s: float
) -> int:
    """Return the activity for the powered part of the stop, which DISABLE ends."""
    if not _may_stay_powered(axis, stop, braking_s):
        return Activity.DISABLE
    if stop.kd:
        return _damp(axis, outputs, stop, state, braking_s)
    if math.isinf(axis.age):
        return Activity.BRAKE
    speed = abs(axis.velocity)
    is_lagging = braking_s < stop.feedback_lag_s  # feedback may still show the motion from before the stop
    state.slowest = max(speed if is_lagging else min(state.slowest, speed), stop.park_velocity)
    if not speed <= state.slowest + _RUNAWAY_FRACTION * stop.velocity_limit:
        outputs.abandoned = BrakingAbort.SPEED_ROSE
        return Activity.DISABLE
    if is_lagging or speed < _PROGRESS_FRACTION * state.marked_speed:
        state.marked_speed, state.slowed_s = speed, braking_s
    if not (stop.park_velocity or stop.brake_within or stop.holds):
        return _brake(axis, outputs, stop, state, braking_s)
    activity = _park_or_hold(axis, outputs, stop, state, braking_s)
    if stop.holds and activity != Activity.DISABLE and not state.was_held:
        outputs.moved_s = state.began_s + braking_s
    elif stop.holds:
        state.was_held = 1.0
        if speed > stop.rest_velocity:  # its neighbours may push it
            outputs.moved_s = state.began_s + braking_s
        if axis.is_settled:
            return Activity.DISABLE
        return _hold_position(axis, outputs, stop, state, True)
    return activity


def _stop_outcome(axis: StopInputs, stop: StopParameters, disabled_for_s: float) -> int:
    """Return the outcome so far, judged by feedback that the drive sent after it was disabled."""
    if axis.port_lost:
        return StopOutcome.PORT_LOST
    newest_s = min(disabled_for_s - _IN_FLIGHT_S, stop.max_status_age)
    if axis.state != State.IDLE or axis.status_age > newest_s or axis.age > min(newest_s, stop.max_age):
        return StopOutcome.NOT_IDLE if disabled_for_s > stop.idle_within else StopOutcome.PENDING
    if abs(axis.velocity) <= stop.rest_velocity:
        return StopOutcome.CONFIRMED
    return (
        StopOutcome.NOT_AT_REST
        if disabled_for_s > stop.rest_within or math.isnan(axis.velocity)
        else StopOutcome.PENDING
    )


@block
def choose_activity(
    axis: StopInputs, outputs: StopOutputs, stop: StopParameters, state: StopState, clock: Clock
) -> None:
    """Choose what the encoder sends in this tick, and advance the stop once it has begun."""
    activity = axis.requested_activity
    _track_supply_voltage(axis, state, clock)
    if clock.phase == Phase.SETUP and activity == Activity.COMMAND:
        activity = _hold_position(axis, outputs, stop, state, True) if axis.holding else Activity.ZERO_TORQUE
    elif clock.phase >= Phase.STOPPING and not axis.engaged:
        activity, outputs.outcome = min(activity, Activity.POLL), StopOutcome.NOT_NEEDED
    elif clock.phase >= Phase.STOPPING:
        activity = Activity.POLL if outputs.outcome == StopOutcome.CONFIRMED else Activity.DISABLE
        if math.isnan(state.began_s):
            state.began_s, state.repeat_s, state.hold_position = clock.now_s, 0.0, math.nan
            state.was_healthy = (
                axis.requested_activity == Activity.COMMAND and axis.state == State.ENABLED and not axis.cause
            )
        if state.was_healthy and axis.cause == ErrorKind.FAULT and not outputs.faulted:
            outputs.faulted, outputs.fault_code = 1.0, axis.error  # some drives clear it when they are disabled
        if state.was_healthy and not axis.must_coast and axis.bus_voltage > outputs.peak_voltage_v:
            outputs.peak_voltage_v = axis.bus_voltage
        if math.isnan(state.cut_s):
            activity = _powered_activity(axis, outputs, stop, state, clock.now_s - state.began_s)
            if activity == Activity.DISABLE:
                state.cut_s, outputs.wants_brake = clock.now_s, 1.0
                is_parked = stop.park_velocity > 0.0 and abs(stop.park_position - axis.position) <= stop.park_tolerance
                would_fall = (
                    stop.park_velocity + stop.brake_within > 0.0 and axis.requested_activity >= Activity.COMMAND
                )
                outputs.dropped = would_fall and not is_parked and axis.brake_engaged == 0.0
        elif outputs.outcome == StopOutcome.PENDING:
            outputs.outcome, outputs.took_s = (
                _stop_outcome(axis, stop, clock.now_s - state.cut_s),
                clock.now_s - state.began_s,
            )
        outputs.unstopped += outputs.outcome == StopOutcome.PENDING
    if activity == Activity.DISABLE:
        # Repeated until it is confirmed, but not so often that it fills the link.
        if clock.now_s < state.repeat_s:
            activity = Activity.POLL
        else:
            state.repeat_s = clock.now_s + _REPEAT_S - 1e-9
    if outputs.silence_s:  # timed here, so that a late host cannot lengthen the watchdog test
        outputs.silent_until_s, outputs.silence_s = clock.now_s + outputs.silence_s, 0.0
    is_silent = clock.phase <= Phase.RUNNING and clock.now_s < outputs.silent_until_s
    outputs.activity = Activity.SILENT if is_silent else activity
