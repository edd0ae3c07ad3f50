"""Decides what each axis sends in this tick, and carries its stop through to readback's confirmation."""

import math
from enum import IntEnum

from twinrig.graph.axis.braking import follow_supply, hold, powered_activity
from twinrig.loop.axis import Activity, ErrorKind, State
from twinrig.loop.block import block
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock, Phase

_REPEAT_S = 0.01
_IN_FLIGHT_S = 0.01  # a status this soon after the cut may have left the drive before it


class StopOutcome(IntEnum):
    PENDING = 0
    NOT_NEEDED = 1
    CONFIRMED = 2
    NOT_IDLE = 3
    NOT_AT_REST = 4
    PORT_LOST = 5
    NOT_HELD = 6


def _judge(axis: Struct, stop: Struct, cut_for_s: float) -> int:
    if axis.port_lost:
        return StopOutcome.PORT_LOST
    newest_s = min(cut_for_s - _IN_FLIGHT_S, stop.max_status_age)
    if axis.state != State.IDLE or axis.status_age > newest_s or axis.age > min(newest_s, stop.max_age):
        return StopOutcome.NOT_IDLE if cut_for_s > stop.idle_within else StopOutcome.PENDING
    if abs(axis.velocity) <= stop.rest_velocity:
        return StopOutcome.CONFIRMED
    return StopOutcome.NOT_AT_REST if cut_for_s > stop.rest_within or math.isnan(axis.velocity) else StopOutcome.PENDING


@block(
    reads=[
        "requested_activity",
        "engaged",
        "position",
        "brake_engaged",
        "holding",
        "state",
        "cause",
        "error",
        "velocity",
        "age",
        "status_age",
        "port_lost",
        "must_coast",
        "drive_position",
        "bus_voltage",
        "bus_voltage_age",
        "torque",
        "keeps_limits",
    ],
    writes=[
        "activity",
        "outcome",
        "unstopped",
        "took_s",
        "silence_s",
        "silent_until_s",
        "wants_brake",
        "dropped",
        "faulted",
        "fault_code",
        "peak_voltage_v",
        "abandoned",
        "sank",
        "torque_limit",
        "position",
        "mode",
        "velocity",
        "torque",
    ],
    parameters=[
        "axis",
        "brakes",
        "rest_velocity",
        "velocity_limit",
        "ratio",
        "park_position",
        "park_velocity",
        "park_tolerance",
        "brake_within",
        "idle_within",
        "rest_within",
        "max_age",
        "max_status_age",
        "hold_mode",
        "feedback_lag_s",
        "backs_off",
        "max_voltage",
        "trip_torque",
        "position_low",
        "position_high",
        "deceleration",
    ],
    state={
        "began_s": math.nan,
        "cut_s": math.nan,
        "repeat_s": 0.0,
        "slowest": math.inf,
        "held_s": math.inf,
        "was_healthy": 0.0,
        "supply_v": math.nan,
        "voltage_age_s": 0.0,
        "voltage_period_s": 0.0,
        "marked_speed": math.inf,
        "slowed_s": 0.0,
        "fixed_s": math.inf,
        "hold_position": math.nan,
    },
)
def choose_activity(axis: Struct, outputs: Struct, stop: Struct, state: Struct, clock: Clock) -> None:
    activity = axis.requested_activity
    follow_supply(axis, state, clock)
    if clock.phase == Phase.SETUP and activity == Activity.COMMAND:
        activity = hold(axis, outputs, stop, state, True) if axis.holding else Activity.ZERO_TORQUE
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
            outputs.faulted, outputs.fault_code = 1.0, axis.error  # some drives forget it when they are stopped
        if state.was_healthy and not axis.must_coast and axis.bus_voltage > outputs.peak_voltage_v:
            outputs.peak_voltage_v = axis.bus_voltage
        if math.isnan(state.cut_s):
            activity = powered_activity(axis, outputs, stop, state, clock.now_s - state.began_s)
            if activity == Activity.DISABLE:
                state.cut_s, outputs.wants_brake = clock.now_s, 1.0
                is_parked = stop.park_velocity > 0.0 and abs(stop.park_position - axis.position) <= stop.park_tolerance
                would_fall = (
                    stop.park_velocity + stop.brake_within > 0.0 and axis.requested_activity >= Activity.COMMAND
                )
                outputs.dropped = would_fall and not is_parked and axis.brake_engaged == 0.0
        elif outputs.outcome == StopOutcome.PENDING:
            outputs.outcome, outputs.took_s = _judge(axis, stop, clock.now_s - state.cut_s), clock.now_s - state.began_s
        outputs.unstopped += outputs.outcome == StopOutcome.PENDING
    if activity == Activity.DISABLE:
        # Repeated until it is confirmed, but not so often that it fills the link.
        if clock.now_s < state.repeat_s:
            activity = Activity.POLL
        else:
            state.repeat_s = clock.now_s + _REPEAT_S - 1e-9
    if outputs.silence_s:  # timed here, so that a slow host cannot flatter a slow watchdog
        outputs.silent_until_s, outputs.silence_s = clock.now_s + outputs.silence_s, 0.0
    is_silent = clock.phase <= Phase.RUNNING and clock.now_s < outputs.silent_until_s
    outputs.activity = Activity.SILENT if is_silent else activity
