"""Between a controller outside and its drives: what passes, what it asked for, and what befalls the drives.

A gateway's filter: it blocks and counts the frames that the driver has marked, unless the rig allows their kind.
"""

import math

from twinrig.graph.axis.monitor import EVENTS, TRIP, raise_axis_trip
from twinrig.loop.axis import DRIVE_LIMITS, MOTOR, STAMPS, Activity, ErrorKind, Mode, State
from twinrig.loop.block import block
from twinrig.loop.io.frames import Disposition, FrameClass, Hazard, Queue, frame_at, push_copy
from twinrig.loop.io.stream import Port
from twinrig.loop.jit.primitives import Struct, address_of, floats_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, Trip

_SIGNS_OF_COMMAND = ("command_age", "command_fault_time", "command_enabled", "addressed_time")

HAZARDS = tuple(hazard.name.lower() for hazard in Hazard if hazard)  # in the order of their bits
_HAZARD_COUNT = len(HAZARDS)


@block(memories=[Queue])
def claim_feedback(_i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, frames: Queue) -> None:
    """Puts frames that no driver has claimed within the reach of faults."""
    for index in range(frames.count):
        if frame_at(frames, index).role == FrameClass.OTHER:
            frame_at(frames, index).role = FrameClass.FEEDBACK


@block(state=["unsent"], memories=[Port])
def excuse_absence(_i: Record, _o: Record, _p: Record, state: Struct, clock: Clock, port: Port) -> None:
    """Before and after the run, nobody need be there to take the frames."""
    if clock.phase == Phase.RUNNING:
        state.unsent = port.unsent
    port.unsent = int(state.unsent)


@block(reads=["open"], writes=["time"], parameters=["last_phase"], memories=[Queue, Queue])
def forward_frames(
    way: Struct, last: Struct, own: Struct, _s: Record, clock: Clock, source: Struct, target: Struct
) -> None:
    """A stop cuts the controller's frames in the tick that begins it, since they would overwrite it."""
    if way.open and clock.phase <= own.last_phase:
        for index in range(source.count):
            if frame_at(source, index).disposition != Disposition.BLOCKED:
                push_copy(target, frame_at(source, index))
                last.time = clock.now_s


@block(
    reads=["state"],
    writes=["mode", "enabled", *DRIVE_LIMITS],
    parameters=["mode", "hears_state", *DRIVE_LIMITS],
)
def assume_settings(drive: Struct, sent: Struct, rig: Struct, _s: Record, _c: Clock) -> None:
    """For what was set before anybody listened, or is kept in the drive."""
    sent.mode = sent.mode if sent.mode != Mode.NONE else rig.mode
    sent.torque_limit = min(sent.torque_limit, rig.torque_limit) if sent.torque_limit > 0.0 else rig.torque_limit
    sent.velocity_limit = sent.velocity_limit if sent.velocity_limit > 0.0 else rig.velocity_limit
    if rig.hears_state and drive.state != State.UNKNOWN:
        sent.enabled = drive.state == State.ENABLED


@block(reads=["fed_time", "open"], writes=["age", "count"], state=["fed_time"])
def count_commands(command: Struct, outputs: Struct, _p: Record, state: Struct, clock: Clock) -> None:
    """`count` is of the ticks that brought one."""
    if not command.open or command.fed_time == clock.now_s:
        outputs.count += command.open
        state.fed_time = clock.now_s
    outputs.age = clock.now_s - state.fed_time


@block(reads=["open", "count"], writes=["activity"], parameters=["feeds"])
def give_way(way: Struct, axis: Struct, own: Struct, _s: Record, clock: Clock) -> None:
    """A gateway adds nothing of its own, since a poll could feed the watchdog and hide the controller's silence."""
    if way.open and clock.phase <= Phase.RUNNING:
        axis.activity = (
            Activity.KEEPALIVE if own.feeds and not way.count and clock.phase == Phase.SETUP else Activity.SILENT
        )


@block(
    reads=[*MOTOR, "bus_voltage", "origin", "enabled", "watchdog_trips", "injected_fault"],
    writes=[*MOTOR[:3], "new_temperature", "new_bus_voltage", "state", "cause", *STAMPS],
    parameters=["ratio"],
    state=["watchdog_trips", "has_tripped", "was_enabled", "is_untold"],
)
def tell_truth(served: Struct, drive: Struct, gear: Struct, state: Struct, clock: Clock) -> None:
    """A served drive's readback is known whether or not the controller asks for it, and whatever it is told."""
    drive.position, drive.velocity = served.position * gear.ratio - served.origin, served.velocity * gear.ratio
    drive.torque = served.torque / gear.ratio
    drive.new_temperature, drive.new_bus_voltage = served.temperature, served.bus_voltage
    # A short fault stands until the drive's next report, which would otherwise count as a second one.
    is_untold = state.is_untold != 0.0 and drive.status_time != clock.now_s and not served.enabled
    state.is_untold = is_untold or served.injected_fault != 0.0
    drive.motion_time = drive.torque_time = drive.status_time = clock.now_s
    drive.state = State.ENABLED if served.enabled else State.IDLE
    is_new = served.watchdog_trips > state.watchdog_trips and state.was_enabled != 0.0
    state.has_tripped, state.was_enabled = (state.has_tripped != 0.0 or is_new) and not served.enabled, served.enabled
    if state.is_untold:
        drive.cause = ErrorKind.FAULT
    elif state.has_tripped and drive.cause != ErrorKind.FAULT:
        drive.cause = ErrorKind.WATCHDOG
    elif served.enabled:
        drive.cause = ErrorKind.NONE
    state.watchdog_trips = served.watchdog_trips


@block(
    reads=["state", "error", "cause", "reboots", "age", "injected_fault", "open", *_SIGNS_OF_COMMAND],
    writes=[*TRIP, "must_coast", *EVENTS],
    parameters=["axis", "max_age", "excuse_s", "ends_run", *(f"{e}_{p}" for e in EVENTS for p in ("count", "after"))],
    state=dict.fromkeys(("reboots", "cause", "is_silent"), 0.0)
    | {"enabled_s": -math.inf, "unanswered_s": math.inf, "addressed_s": math.inf},
)
def watch_left_drive(drive: Struct, outputs: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    """Counts what befalls a drive that another commands. That one may clear it and go on, so nothing is latched."""
    cause, value, excused = Trip.NONE, drive.error, False
    # An idle drive that nobody asks may be silent. One that is powered, or is being commanded, may not.
    if drive.age == 0.0:
        state.unanswered_s = state.addressed_s = math.inf
    elif drive.command_age == 0.0 or drive.command_enabled:
        state.unanswered_s = min(state.unanswered_s, clock.now_s)
    if drive.addressed_time > clock.now_s - drive.age:  # by frames that may be commands, though none is decoded
        state.addressed_s = min(state.addressed_s, drive.addressed_time)
    unanswered_s = max(clock.now_s - state.unanswered_s, drive.addressed_time - state.addressed_s)
    is_silent = drive.age > own.max_age and (drive.state != State.IDLE or unanswered_s > own.max_age)
    if drive.reboots != state.reboots:
        excused = outputs.reboot < own.reboot_count and clock.time_s >= own.reboot_after
        cause, outputs.reboot = Trip.REBOOT, outputs.reboot + drive.open
    elif drive.cause == ErrorKind.FAULT and state.cause != ErrorKind.FAULT:
        excused = outputs.drive_fault < own.drive_fault_count and clock.time_s >= own.drive_fault_after
        excused = excused or drive.injected_fault != 0.0
        cause, outputs.drive_fault = Trip.DRIVE_FAULT, outputs.drive_fault + drive.open
    elif (
        drive.cause == ErrorKind.WATCHDOG
        and state.cause == ErrorKind.NONE
        and clock.now_s - state.enabled_s <= own.excuse_s
    ):
        excused = outputs.watchdog < own.watchdog_count and clock.time_s >= own.watchdog_after
        excused = excused or clock.now_s - drive.command_fault_time <= own.excuse_s
        cause, outputs.watchdog = Trip.WATCHDOG, outputs.watchdog + drive.open
    elif is_silent and not state.is_silent:
        excused = outputs.silence < own.silence_count and clock.time_s >= own.silence_after
        excused = excused or (outputs.reboot < own.reboot_count and clock.time_s >= own.reboot_after)
        cause, value, outputs.silence = Trip.SILENCE, drive.age, outputs.silence + drive.open
    if cause != Trip.NONE and drive.open and own.ends_run and not excused:
        raise_axis_trip(outputs, cause, own.axis, value)
    state.reboots, state.cause = drive.reboots, drive.cause
    state.is_silent = is_silent and drive.open != 0.0 and (state.is_silent != 0.0 or cause == Trip.SILENCE)
    if drive.state == State.ENABLED and drive.open:
        state.enabled_s = clock.now_s


@block(reads=["open"], writes=HAZARDS, parameters=["axis", "allowed"], memories=[Queue])
def block_hazards(way: Struct, counts: Struct, own: Struct, _s: Record, clock: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        denied, frame.hazards = int(frame.hazards) & ~int(own.allowed), 0
        if denied and way.open and clock.phase <= Phase.RUNNING:
            frame.disposition, frame.axis = Disposition.BLOCKED, int(own.axis)
            for bit in range(_HAZARD_COUNT):
                floats_at(address_of(counts))[bit] += denied >> bit & 1
