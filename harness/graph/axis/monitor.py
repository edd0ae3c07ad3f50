"""Watches true readback and the ports, and trips the run within the tick that shows trouble."""

import math

from twinrig.graph.axis.gearing import READBACK
from twinrig.loop.axis import Activity, ErrorKind, State
from twinrig.loop.block import block
from twinrig.loop.io.stream import Port
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Trip

TRIP = ("trip", "trip_source", "trip_value")
EVENTS = ("watchdog", "reboot", "drive_fault", "silence")
_LIMITS = (
    "velocity",
    "torque",
    "position_low",
    "position_high",
    "deceleration",
    "temperature",
    "voltage_low",
    "voltage_high",
)


def raise_trip(run: Struct, cause: int, source: float, value: float) -> None:
    """The first cause is the one that is kept."""
    if run.trip == Trip.NONE:
        run.trip, run.trip_source, run.trip_value = cause, source, value


def raise_axis_trip(run: Struct, cause: int, source: float, value: float) -> None:
    """Also mark the axis itself, since another axis may have tripped first. Only a position limit allows braking."""
    raise_trip(run, cause, source, value)
    if cause != Trip.POSITION:
        run.must_coast = 1.0


def _violation(axis: Struct, limit: Struct) -> tuple[int, float]:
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
    at_rest = axis.position + axis.velocity * (axis.age + abs(axis.velocity) / (2.0 * limit.deceleration))
    for position in (axis.position, at_rest):
        if position < limit.position_low or position > limit.position_high:
            return Trip.POSITION, position
    if axis.temperature > limit.temperature:
        return Trip.TEMPERATURE, axis.temperature
    if axis.bus_voltage < limit.voltage_low or axis.bus_voltage > limit.voltage_high:
        return Trip.BUS_VOLTAGE, axis.bus_voltage
    return Trip.NONE, 0.0


def _oldest_limited_value_s(axis: Struct, limit: Struct) -> float:
    torque_s = axis.torque_age if math.isfinite(axis.torque_age) else 0.0  # some drives never report it
    temperature_s = axis.temperature_age if math.isfinite(limit.temperature) else 0.0
    return float(max(torque_s, temperature_s, axis.bus_voltage_age if math.isfinite(limit.voltage_low) else 0.0))


@block(
    reads=[*READBACK, "watched", "requested_activity", "command_fault_time"],
    writes=[*TRIP, "must_coast", "violation", "violating_value"],
    parameters=["axis", "max_slow_age", *_LIMITS],
    state=["excused_s"],
)
def watch_limits(axis: Struct, outputs: Struct, limit: Struct, state: Struct, clock: Clock) -> None:
    """Until an axis is watched a violation is only reported, so that arming can refuse instead."""
    cause, value = _violation(axis, limit)
    outputs.violation, outputs.violating_value = cause, value
    if cause != Trip.NONE and axis.watched:
        raise_axis_trip(outputs, cause, limit.axis, value)
    # A value may go unheard while its axis is not armed, or while a command fault takes its polls.
    state.excused_s = max(
        state.excused_s, axis.command_fault_time if axis.requested_activity == Activity.COMMAND else clock.now_s
    )
    unheard_s = _oldest_limited_value_s(axis, limit)
    if min(unheard_s, clock.now_s - state.excused_s) > limit.max_slow_age and axis.age < unheard_s / 2:
        raise_axis_trip(outputs, Trip.STALE_VALUE, limit.axis, unheard_s)


@block(
    reads=["state", "error", "cause", "reboots", "age", "status_age", "command_fault_time"],
    writes=[*TRIP, "requested_activity", *EVENTS],
    parameters=[
        "axis",
        "max_age",
        "max_status_age",
        "excuse_s",
        "announces_reboot",
        *(f"{e}_{p}" for e in EVENTS for p in ("count", "after")),
    ],
    state={"reboots": 0.0, "is_silent": 0.0, "is_explained": 1.0},
)
def watch_drive(drive: Struct, outputs: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    """Count what befalls an armed drive. An event that the test meant to cause stops that axis; any other, the run."""
    rebooted = drive.reboots != state.reboots
    state.reboots = drive.reboots
    if outputs.requested_activity != Activity.COMMAND and not (
        outputs.requested_activity == Activity.DISABLE and not state.is_explained
    ):
        return
    if outputs.requested_activity == Activity.COMMAND:
        state.is_silent = state.is_explained = 0.0
    silent = drive.age > own.max_age or drive.status_age > own.max_status_age
    excused, cause, value = False, Trip.NONE, drive.error
    is_back = state.is_silent != 0.0 and not silent and drive.status_age == 0.0 and drive.cause == ErrorKind.NONE
    if rebooted or (is_back and not own.announces_reboot):
        # A drive with no boot message shows its restart only by coming back from silence with no error.
        state.is_explained = 1.0
        expected = outputs.reboot < own.reboot_count and clock.time_s >= own.reboot_after
        if expected or rebooted:
            outputs.reboot += 1
            excused, cause = expected, Trip.REBOOT
    elif drive.cause == ErrorKind.WATCHDOG:
        state.is_explained = 1.0
        excused = outputs.watchdog < own.watchdog_count and clock.time_s >= own.watchdog_after
        excused = excused or state.is_silent != 0.0 or clock.now_s - drive.command_fault_time <= own.excuse_s
        outputs.watchdog += 1
        cause = Trip.WATCHDOG
    elif drive.cause == ErrorKind.FAULT:
        state.is_explained = 1.0
        excused = outputs.drive_fault < own.drive_fault_count and clock.time_s >= own.drive_fault_after
        outputs.drive_fault += 1
        cause = Trip.DRIVE_FAULT
    elif silent and not state.is_silent:
        state.is_silent = 1.0
        excused = outputs.silence < own.silence_count and clock.time_s >= own.silence_after
        excused = excused or (outputs.reboot < own.reboot_count and clock.time_s >= own.reboot_after)
        outputs.silence += 1
        cause, value = Trip.SILENCE, drive.age if drive.age > own.max_age else drive.status_age
    elif drive.state != State.ENABLED and not state.is_silent:
        state.is_explained = 1.0
        excused = outputs.reboot < own.reboot_count and clock.time_s >= own.reboot_after
        if excused and own.announces_reboot:  # only its own word counts, which may follow
            state.is_explained, state.is_silent = 0.0, 1.0
        else:
            outputs.reboot += 1
        cause = Trip.REBOOT
    if cause != Trip.NONE:
        # Latched here, because some drives would start again at the next setpoint.
        outputs.requested_activity = Activity.DISABLE
        if not excused or clock.tick < 0:
            raise_trip(outputs, cause, own.axis, value)


@block(writes=[*TRIP, "lost"], parameters=["link"], memories=[Port])
def watch_port(_i: Record, outputs: Struct, own: Struct, _s: Record, _c: Clock, port: Port) -> None:
    outputs.lost = port.lost_errno != 0
    if port.lost_errno:
        raise_trip(outputs, Trip.LINK_LOST, own.link, port.lost_errno)
    elif port.bus_off:
        raise_trip(outputs, Trip.BUS_OFF, own.link, 0.0)
