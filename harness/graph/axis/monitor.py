"""Monitors of feedback and ports. Each trips the run in the same tick that shows the problem."""

import math

from twinrig.graph.axis.gearing import AxisFeedback
from twinrig.loop.axis import Activity, ErrorKind, State
from twinrig.loop.block import block
from twinrig.loop.io.stream import Port
from twinrig.loop.jit.structs import Record, names_of
from twinrig.loop.layout import Clock, Trip


class RunTrip(Record):
    """The run's trip rows, which all monitors share."""

    trip: float  # a Trip
    trip_source: float  # the index of the axis or link
    trip_value: float


class AxisTrip(RunTrip):
    must_coast: float  # 1 if this axis must not be braked under power


class EventCounts(Record):
    watchdog: float
    reboot: float
    drive_fault: float
    silence: float


class ExpectedEvents(Record):
    """For each event, how many the scenario expects and the earliest time for them."""

    watchdog_count: float
    watchdog_after: float
    reboot_count: float
    reboot_after: float
    drive_fault_count: float
    drive_fault_after: float
    silence_count: float
    silence_after: float


class LimitInputs(AxisFeedback):
    watched: float
    requested_activity: float
    command_fault_time: float


class LimitOutputs(AxisTrip):
    violation: float  # a Trip
    violating_value: float


class FeedbackLimits(Record):
    axis: float
    max_slow_age: float
    velocity: float
    torque: float
    position_low: float
    position_high: float
    deceleration: float
    temperature: float
    voltage_low: float
    voltage_high: float


class LimitState(Record):
    last_exempt_s: float  # the last time at which missing values were acceptable


EVENTS = names_of(EventCounts)


def raise_trip(run: RunTrip, cause: int, source: float, value: float) -> None:
    """Trip the run, unless it has tripped already."""
    if run.trip == Trip.NONE:
        run.trip, run.trip_source, run.trip_value = cause, source, value


def raise_axis_trip(run: AxisTrip, cause: int, source: float, value: float) -> None:
    """Trip the run and make this axis coast. Only a position limit still allows braking.

    The axis has its own flag because the run keeps only its first trip, which may be another axis's.
    """
    raise_trip(run, cause, source, value)
    if cause != Trip.POSITION:
        run.must_coast = 1.0


def _violation(axis: LimitInputs, limit: FeedbackLimits) -> tuple[int, float]:
    """Return the first limit that the feedback violates, and the violating value."""
    has_voltage_limit = math.isfinite(limit.voltage_low)
    if (
        not (math.isfinite(axis.position) and math.isfinite(axis.velocity))
        or (math.isnan(axis.torque) and math.isfinite(axis.torque_age))
        or (math.isnan(axis.temperature) and math.isfinite(limit.temperature))
        or (math.isnan(axis.bus_voltage) and has_voltage_limit)
    ):
        return Trip.NAN_READBACK, math.nan
    if abs(axis.velocity) > limit.velocity:
        return Trip.VELOCITY, axis.velocity
    if abs(axis.torque) > limit.torque:
        return Trip.TORQUE, axis.torque
    stopping_position = axis.position + axis.velocity * (axis.age + abs(axis.velocity) / (2.0 * limit.deceleration))
    for position in (axis.position, stopping_position):
        if position < limit.position_low or position > limit.position_high:
            return Trip.POSITION, position
    if axis.temperature > limit.temperature:
        return Trip.TEMPERATURE, axis.temperature
    if axis.bus_voltage < limit.voltage_low or axis.bus_voltage > limit.voltage_high:
        return Trip.BUS_VOLTAGE, axis.bus_voltage
    return Trip.NONE, 0.0


def _oldest_limited_value_s(axis: LimitInputs, limit: FeedbackLimits) -> float:
    torque_s = axis.torque_age if math.isfinite(axis.torque_age) else 0.0  # some drives never report it
    temperature_s = axis.temperature_age if math.isfinite(limit.temperature) else 0.0
    return float(max(torque_s, temperature_s, axis.bus_voltage_age if math.isfinite(limit.voltage_low) else 0.0))


@block
def monitor_limits(
    axis: LimitInputs, outputs: LimitOutputs, limit: FeedbackLimits, state: LimitState, clock: Clock
) -> None:
    """Compare feedback with the rig's limits.

    Until the axis is `watched`, a violation is only reported, so that arming can be refused instead.
    """
    cause, value = _violation(axis, limit)
    outputs.violation, outputs.violating_value = cause, value
    if cause != Trip.NONE and axis.watched:
        raise_axis_trip(outputs, cause, limit.axis, value)
    # A value may be missing while its axis is not armed, or while a command fault drops its polls.
    state.last_exempt_s = max(
        state.last_exempt_s, axis.command_fault_time if axis.requested_activity == Activity.COMMAND else clock.now_s
    )
    oldest_s = _oldest_limited_value_s(axis, limit)
    if min(oldest_s, clock.now_s - state.last_exempt_s) > limit.max_slow_age and axis.age < oldest_s / 2:
        raise_axis_trip(outputs, Trip.STALE_VALUE, limit.axis, oldest_s)


class DriveStatus(Record):
    state: float
    error: float
    cause: float
    reboots: float
    age: float
    status_age: float
    command_fault_time: float


class EventOutputs(RunTrip, EventCounts):
    requested_activity: float


class EventRules(ExpectedEvents):
    axis: float
    max_age: float
    max_status_age: float
    grace_s: float  # how long after a command fault a watchdog trip is still expected
    announces_reboot: float


class EventState(Record):
    reboots: float
    is_silent: float
    is_explained: float = 1.0  # 0 while the reason that the drive stopped is still unknown


@block
def monitor_events(
    drive: DriveStatus, outputs: EventOutputs, rules: EventRules, state: EventState, clock: Clock
) -> None:
    """Count the watchdog trips, reboots, faults and silences of an armed drive.

    An expected event disables that axis. Any other event trips the run.
    """
    rebooted = drive.reboots != state.reboots
    state.reboots = drive.reboots
    if outputs.requested_activity != Activity.COMMAND and not (
        outputs.requested_activity == Activity.DISABLE and not state.is_explained
    ):
        return
    if outputs.requested_activity == Activity.COMMAND:
        state.is_silent = state.is_explained = 0.0
    silent = drive.age > rules.max_age or drive.status_age > rules.max_status_age
    is_expected, cause, value = False, Trip.NONE, drive.error
    is_back = state.is_silent != 0.0 and not silent and drive.status_age == 0.0 and drive.cause == ErrorKind.NONE
    if rebooted or (is_back and not rules.announces_reboot):
        # A drive with no boot message shows its restart only by coming back from silence with no error.
        state.is_explained = 1.0
        expects_reboot = outputs.reboot < rules.reboot_count and clock.time_s >= rules.reboot_after
        if expects_reboot or rebooted:
            outputs.reboot += 1
            is_expected, cause = expects_reboot, Trip.REBOOT
    elif drive.cause == ErrorKind.WATCHDOG:
        state.is_explained = 1.0
        is_expected = outputs.watchdog < rules.watchdog_count and clock.time_s >= rules.watchdog_after
        is_expected = is_expected or state.is_silent != 0.0 or clock.now_s - drive.command_fault_time <= rules.grace_s
        outputs.watchdog += 1
        cause = Trip.WATCHDOG
    elif drive.cause == ErrorKind.FAULT:
        state.is_explained = 1.0
        is_expected = outputs.drive_fault < rules.drive_fault_count and clock.time_s >= rules.drive_fault_after
        outputs.drive_fault += 1
        cause = Trip.DRIVE_FAULT
    elif silent and not state.is_silent:
        state.is_silent = 1.0
        is_expected = outputs.silence < rules.silence_count and clock.time_s >= rules.silence_after
        is_expected = is_expected or (outputs.reboot < rules.reboot_count and clock.time_s >= rules.reboot_after)
        outputs.silence += 1
        cause, value = Trip.SILENCE, drive.age if drive.age > rules.max_age else drive.status_age
    elif drive.state != State.ENABLED and not state.is_silent:
        state.is_explained = 1.0
        is_expected = outputs.reboot < rules.reboot_count and clock.time_s >= rules.reboot_after
        if is_expected and rules.announces_reboot:  # only its boot message counts, and that may still arrive
            state.is_explained, state.is_silent = 0.0, 1.0
        else:
            outputs.reboot += 1
        cause = Trip.REBOOT
    if cause != Trip.NONE:
        # Latched here, because some drives would start again at the next setpoint.
        outputs.requested_activity = Activity.DISABLE
        if not is_expected or clock.tick < 0:
            raise_trip(outputs, cause, rules.axis, value)


class PortOutputs(RunTrip):
    lost: float


class LinkNumber(Record):
    link: float


@block
def monitor_port(_i: Record, outputs: PortOutputs, parameters: LinkNumber, _s: Record, _c: Clock, port: Port) -> None:
    """Trip the run if the port is lost or its CAN controller is bus-off."""
    outputs.lost = port.lost_errno != 0
    if port.lost_errno:
        raise_trip(outputs, Trip.LINK_LOST, parameters.link, port.lost_errno)
    elif port.bus_off:
        raise_trip(outputs, Trip.BUS_OFF, parameters.link, 0.0)
