"""Turns the tick's codes into words."""

import os
import signal

from twinrig.config.units import show
from twinrig.graph.axis.stop_sequence import Abandoned, StopOutcome
from twinrig.graph.pipeline import GraphIndex
from twinrig.loop.axis import SETPOINT
from twinrig.loop.layout import Row, Trip
from twinrig.loop.machine import Instance
from twinrig.loop.program import RUN_ROWS
from twinrig.sdk.driver import Driver
from twinrig.util.reason_codes import ReasonCode

STOP_OUTCOMES = {
    StopOutcome.PENDING: "the stop did not finish",
    StopOutcome.NOT_NEEDED: "it was never engaged",
    StopOutcome.CONFIRMED: "idle and at rest",
    StopOutcome.NOT_IDLE: "the drive did not report that it is idle",
    StopOutcome.NOT_AT_REST: "the drive is idle, but its shaft is not known to be at rest",
    StopOutcome.NOT_HELD: "the drive is idle, but its brake was not engaged",
    StopOutcome.PORT_LOST: "its port is gone",
}
_ABANDONED_BECAUSE = {
    Abandoned.SPEED_ROSE: "its speed rose, so it was left to coast",
    Abandoned.NOT_SLOWING: "its speed no longer fell, so it was left to coast",
    Abandoned.BUS_VOLTAGE: "its supply does not take the energy back, so it was left to coast",
    Abandoned.TORQUE: "it braked with more than the rig's torque limit, so it was left to coast",
}
HARNESS_FAILED = "twinrig failed"
STOPPED_BY_OPERATOR = "stopped by `twinrig stop`"
NOT_AS_REQUIRED = "and --require hardware was given."
PLACE_LOST = "the labgrid place was lost"
AFTER_PLACE_LOST = "Find out who needs the bench before starting anew."
_OF_THE_RUN = {
    Trip.SIGNAL: "the engine was told to end, by a signal",
    Trip.OPERATOR: STOPPED_BY_OPERATOR,
    Trip.SUPERVISOR_DIED: "the supervisor died, and the engine stopped the rig",
    Trip.SUPERVISOR_HUNG: "the supervisor stopped responding, and the engine stopped the rig",
}

_TRIP_CODES = {
    Trip.SIGNAL: ReasonCode.PROCESS_LOST,
    Trip.OPERATOR: ReasonCode.OPERATOR_STOP,
    Trip.SUPERVISOR_DIED: ReasonCode.PROCESS_LOST,
    Trip.SUPERVISOR_HUNG: ReasonCode.PROCESS_LOST,
    Trip.BLOCK_RAISED: ReasonCode.POLICY_RAISED,
    Trip.LINK_LOST: ReasonCode.LINK_FAILED,
    Trip.BUS_OFF: ReasonCode.LINK_FAILED,
}


def code_of_trip(instance: Instance) -> ReasonCode:
    """Return the reason code for the trip that ended the run."""
    return _TRIP_CODES.get(Trip(int(instance[RUN_ROWS[Row.TRIP]])), ReasonCode.AXIS_TRIPPED)


def describe_violation(axis: Driver, trip: Trip, value: float) -> str:
    limits = axis.limits
    if trip == Trip.NAN_READBACK:
        return "readback is not a number"
    if trip == Trip.POSITION:
        low, high = limits.position
        reached = show(value, "rad")
        return f"position, allowing for braking, reached {reached}, outside the rig's {low:.4g} to {high:.4g} rad"
    if trip == Trip.BUS_VOLTAGE:
        low, high = limits.bus_voltage
        return f"bus voltage is {show(value, 'V')}, outside the rig's {low:.4g} to {high:.4g} V"
    name, unit = trip.name.lower(), {Trip.VELOCITY: "rad/s", Trip.TORQUE: "N*m", Trip.TEMPERATURE: "degC"}[trip]
    return f"{name} is {value:.5g} {unit}, beyond the rig's limit of {show(getattr(limits, name), unit)}"


def describe_trip(instance: Instance, parts: GraphIndex) -> str | None:
    """None if the run ended by itself, or at the request of code that has given its own reason."""
    trip, source = Trip(int(instance[RUN_ROWS[Row.TRIP]])), int(instance[RUN_ROWS[Row.TRIP_SOURCE]])
    value = instance[RUN_ROWS[Row.TRIP_VALUE]]
    if trip in (Trip.NONE, Trip.REQUESTED) or trip in _OF_THE_RUN:
        return _OF_THE_RUN.get(trip)
    if trip == Trip.BLOCK_RAISED:
        return f"the block `{instance.compiled.step_labels[source]}` raised an exception, or its foreign code failed"
    if trip == Trip.LINK_LOST:
        return f"{list(parts.links)[source]}: the port was lost, as when it is unplugged ({os.strerror(int(value))})"
    if trip == Trip.BUS_OFF:
        fix = "check the wiring, terminators and bit rate, and then restart it"
        return f"{list(parts.links)[source]}: the adapter went bus-off; {fix}"
    name = parts.axis_names[source]
    axis = parts.axes[name]
    if trip in (Trip.WATCHDOG, Trip.DRIVE_FAULT):
        what = "the drive's watchdog tripped" if trip == Trip.WATCHDOG else "the drive faulted"
        return f"{name}: {what}: {axis.describe_error(int(value))}"
    if trip >= Trip.ASKED_VELOCITY:
        field = trip.name.removeprefix("ASKED_").lower()
        asked = show(value, SETPOINT[field])
        field += " or torque limit" * (trip == Trip.ASKED_TORQUE)
        return f"{name}: its controller asked for a {field} of {asked}, beyond the rig's limit; that was not forwarded"
    speaker = f"the drive or its sensor {axis.truth}" if axis.truth else "the drive"
    words = {
        Trip.NAN_COMMAND: "the command is not a finite number",
        Trip.COMMAND_AGE: f"the policy's last command is {show(value, 's')} old, beyond the rig's command_age",
        Trip.SILENCE: f"{speaker} fell silent: no readback for {show(value, 's')}",
        Trip.STALE_VALUE: f"its torque, temperature or bus voltage, which has a limit, went unheard for {value:.3g} s",
        Trip.DEAD_TRUTH: f"its truth, {axis.truth}, hardly moves while the drive reports {show(value, 'rad/s')}",
        Trip.REBOOT: "the drive rebooted, or was disabled by something else",
    }
    return f"{name}: {words.get(trip) or describe_violation(axis, trip, value)}"


def describe_exit(status: int) -> str:
    return signal.Signals(-status).name if -status in set(signal.Signals) else f"exit status {status}"


def describe_abandoned(axis: str, cause: Abandoned) -> str:
    return f"the stop gave up braking {axis}: {_ABANDONED_BECAUSE[cause]}"
