"""Turns the tick's trip and stop codes into reason codes and messages."""

import math
import os
import signal

from twinrig.config.units import show
from twinrig.graph.axis.stop_sequence import BrakingAbort, StopOutcome
from twinrig.graph.pipeline import GraphIndex
from twinrig.loop.axis import SETPOINT
from twinrig.loop.instance import Instance
from twinrig.loop.layout import PlantFailure, Row, Trip
from twinrig.loop.program import RUN_ROWS
from twinrig.sdk.driver import Driver
from twinrig.sdk.sensor import Sensor
from twinrig.util.reason_codes import ReasonCode

RUN_ENDED_FIRST = "the run ended first"
STOPPED_BY_OPERATOR = "stopped by `twinrig stop`"
HARDWARE_REQUIRED = "and --require hardware was given."
NO_FEEDBACK_FIX = "Check the wiring, the bit rate and its address. Start listening before the drive is configured."
PLACE_LOST = "the labgrid place was lost"
AFTER_PLACE_LOST = "Find out who needs the bench before starting again."
STOP_OUTCOMES = {
    StopOutcome.PENDING: "the stop did not finish",
    StopOutcome.NOT_NEEDED: "it was never engaged",
    StopOutcome.CONFIRMED: "idle and at rest",
    StopOutcome.NOT_IDLE: "the drive did not report that it is idle",
    StopOutcome.NOT_AT_REST: "the drive is idle, but its shaft is not known to be at rest",
    StopOutcome.NOT_HELD: "the drive is idle, but its brake was not engaged",
    StopOutcome.PORT_LOST: "its port is gone",
}
_WHY_BRAKING_ENDED = {
    BrakingAbort.SPEED_ROSE: "its speed rose",
    BrakingAbort.NOT_SLOWING: "its speed no longer fell",
    BrakingAbort.BUS_VOLTAGE: "its supply does not absorb the braking energy",
    BrakingAbort.TORQUE: "it braked with more than the rig's torque limit",
    BrakingAbort.OVERSPEED: "it exceeded its speed limit",
}
_PROCESS_TRIPS = {
    Trip.SIGNAL: "the real-time process was ended by a signal",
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
    Trip.PLANT_FAILED: ReasonCode.PLANT_FAILED,
    Trip.COUPLING_SLIPPED: ReasonCode.PLANT_FAILED,
}
_PLANT_FAILURES = {
    PlantFailure.NOT_FINITE: "diverged: a joint's position or velocity is not a number. Shorten plant.step",
    PlantFailure.UNSTABLE: "diverged: a position, velocity or acceleration is huge or not a number. Shorten plant.step",
    PlantFailure.SINGULAR_INERTIA: "has a singular inertia matrix. Give each moving body a mass",
    PlantFailure.OUT_OF_MEMORY: "has more contacts than fit into its memory. Simplify its colliding geoms",
}
_LIMIT_UNITS = {Trip.VELOCITY: "rad/s", Trip.TORQUE: "N*m", Trip.TEMPERATURE: "degC"}


def code_of_trip(instance: Instance) -> ReasonCode:
    """Return the reason code for the trip that ended the run."""
    return _TRIP_CODES.get(Trip(int(instance[RUN_ROWS[Row.TRIP]])), ReasonCode.AXIS_TRIPPED)


def describe_violation(axis: Driver, trip: Trip, value: float) -> str:
    """Describe an exceeded limit, in the units in which the rig gives it."""
    limits = axis.limits
    if trip == Trip.NAN_READBACK:
        return "feedback is not a number"
    if trip == Trip.POSITION:
        reached, low, high = (limits.show(one, "rad") for one in (value, *limits.position))
        return f"position plus braking distance is {reached}, outside the rig's {low} to {high}"
    if trip == Trip.BUS_VOLTAGE:
        reached, low, high = (limits.show(one, "V") for one in (value, *limits.bus_voltage))
        return f"bus voltage is {reached}, outside the rig's {low} to {high}"
    name, unit = trip.name.lower(), limits.display_unit(_LIMIT_UNITS[trip])
    reached = f"{value / unit.scale:.5g} {unit.name}"  # a digit more, since it is often just beyond the limit
    return f"{name} is {reached}, beyond the rig's limit of {show(getattr(limits, name), unit)}"


def describe_sensor_violation(sensor: Sensor, field: str, trip: Trip, value: float) -> str:
    """Describe a violated limit of a sensor's signal. For a stale signal, `value` is its age."""
    if trip == Trip.SENSOR_STALE:
        use = "has a limit" if field in sensor.limits else "is an input of the policy"
        return f"{field} {use}, and its last sample is {show(value, 's')} old, beyond the sensor's max_age"
    if field not in sensor.limits:
        return f"{field} is an input of the policy, and is not a number"
    limit = sensor.limits[field]
    bound = limit.min if value < limit.bounds[0] else limit.max
    if not (bound and math.isfinite(value)):
        return f"{field} has a limit, and is not a number, as when a sensor is overloaded or its wire is broken"
    reached = f"{value / bound.display_unit.scale:.5g} {bound.display_unit.name}".rstrip()
    return f"{field} is {reached}, beyond the rig's limit of {bound.text}"


def describe_trip(instance: Instance, parts: GraphIndex) -> str | None:
    """Describe the trip that ended the run. Returns None if there was none, or if Python asked for the stop."""
    trip, source = Trip(int(instance[RUN_ROWS[Row.TRIP]])), int(instance[RUN_ROWS[Row.TRIP_SOURCE]])
    value = instance[RUN_ROWS[Row.TRIP_VALUE]]
    if trip in (Trip.NONE, Trip.REQUESTED) or trip in _PROCESS_TRIPS:
        return _PROCESS_TRIPS.get(trip)
    if trip == Trip.BLOCK_RAISED:
        return f"the block `{instance.compiled.step_labels[source]}` raised an exception, or its foreign code failed"
    if trip == Trip.PLANT_FAILED:
        return f"the simulation of the plant {_PLANT_FAILURES[PlantFailure(int(value))]}"
    if trip == Trip.LINK_LOST:
        return f"{list(parts.links)[source]}: the port was lost, as when it is unplugged ({os.strerror(int(value))})"
    if trip == Trip.BUS_OFF:
        fix = "check the wiring, terminators and bit rate, and then restart it"
        return f"{list(parts.links)[source]}: the adapter went bus-off; {fix}"
    if trip in (Trip.SENSOR_LIMIT, Trip.SENSOR_STALE):
        name, field = parts.limited_signals[source]
        return f"{name}: {describe_sensor_violation(parts.sensors[name], field, trip, value)}"
    name = parts.axis_names[source]
    return f"{name}: {_describe_axis_trip(parts.axes[name], trip, value)}"


def _describe_axis_trip(axis: Driver, trip: Trip, value: float) -> str:
    if trip in (Trip.WATCHDOG, Trip.DRIVE_FAULT):
        event = "the drive's watchdog tripped" if trip == Trip.WATCHDOG else "the drive faulted"
        return f"{event}: {axis.describe_error(int(value))}"
    if trip >= Trip.ASKED_VELOCITY:
        field = trip.name.removeprefix("ASKED_").lower()
        setpoint = axis.limits.show(value, SETPOINT[field])
        field += " or torque limit" if trip == Trip.ASKED_TORQUE else ""
        return f"its controller asked for a {field} of {setpoint}, beyond the rig's limit; that was not forwarded"
    device = f"the drive or its reference sensor {axis.truth}" if axis.truth else "the drive"
    age, speed = show(value, "s"), axis.limits.show(value, "rad/s")
    messages = {
        Trip.NAN_COMMAND: "the command is not a finite number",
        Trip.COMMAND_AGE: f"the policy's last command is {age} old, beyond the rig's command_age",
        Trip.SILENCE: f"{device} fell silent: no feedback for {age}",
        Trip.STALE_VALUE: f"its torque, temperature or bus voltage has a limit, and was not reported for {age}",
        Trip.REFERENCE_STALLED: (
            f"reference sensor {axis.truth} reports almost no motion, while the drive reports {speed}"
        ),
        Trip.COUPLING_SLIPPED: (
            f"the real joint is {axis.limits.show(abs(value), 'rad')} from the plant's, so they no longer move as one. "
            "Raise the scenario's rate, or change plant.coupling"
        ),
        Trip.REBOOT: "the drive rebooted, or was disabled by something else",
    }
    return messages.get(trip) or describe_violation(axis, trip, value)


def describe_exit(status: int) -> str:
    return signal.Signals(-status).name if -status in set(signal.Signals) else f"exit status {status}"


def describe_abandoned(axis: str, cause: BrakingAbort) -> str:
    return f"the stop gave up braking {axis}: {_WHY_BRAKING_ENDED[cause]}, so it was left to coast"
