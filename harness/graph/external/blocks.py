"""Blocks between an external controller and its drives: forwarding, the gateway's filter, and event monitoring."""

import math

from twinrig.graph.axis.gearing import Gear
from twinrig.graph.axis.monitor import AxisTrip, EventCounts, ExpectedEvents, raise_axis_trip
from twinrig.loop.axis import (
    Activity,
    ControlMode,
    DriveLimits,
    ErrorKind,
    Mode,
    MotorState,
    State,
)
from twinrig.loop.block import block
from twinrig.loop.io.frames import Disposition, FrameClass, Hazard, Queue, frame_at, push_copy
from twinrig.loop.io.stream import Port
from twinrig.loop.jit.primitives import address_of, floats_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, Trip

HAZARDS = tuple(hazard.name.lower() for hazard in Hazard if hazard)  # in the order of their bits
_HAZARD_COUNT = len(HAZARDS)


class Gate(Record):
    open: float  # 1 once the external controller's frames take effect


@block
def claim_feedback(_i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, frames: Queue) -> None:
    """Class the frames that no driver has claimed as feedback, so that faults can act on them."""
    for index in range(frames.count):
        if frame_at(frames, index).role == FrameClass.OTHER:
            frame_at(frames, index).role = FrameClass.FEEDBACK


class UnsentCount(Record):
    unsent: float


@block
def ignore_unsent_outside_run(_i: Record, _o: Record, _p: Record, state: UnsentCount, clock: Clock, port: Port) -> None:
    """Count unsent frames only during the run. Before and after it, the controller need not be connected."""
    if clock.phase == Phase.RUNNING:
        state.unsent = port.unsent
    port.unsent = int(state.unsent)


class LastForwarded(Record):
    time: float


class ForwardingPhases(Record):
    last_phase: float


@block
def forward_frames(
    gate: Gate, last: LastForwarded, rules: ForwardingPhases, _s: Record, clock: Clock, source: Queue, target: Queue
) -> None:
    """Forward the frames that are not blocked, up to and including `last_phase`.

    The controller's frames are cut off in the first tick of a stop, since they would overwrite it.
    """
    if gate.open and clock.phase <= rules.last_phase:
        for index in range(source.count):
            if frame_at(source, index).disposition != Disposition.BLOCKED:
                push_copy(target, frame_at(source, index))
                last.time = clock.now_s


class DriveState(Record):
    state: float


class Settings(ControlMode, DriveLimits):
    enabled: float


class AssumedSettings(ControlMode, DriveLimits):
    uses_drive_state: float  # 1 to take `enabled` from the state that the drive reports


@block
def assume_settings(drive: DriveState, sent: Settings, rig: AssumedSettings, _s: Record, _c: Clock) -> None:
    """Fill in the settings that were sent before twinrig was listening, or that are stored in the drive."""
    sent.mode = sent.mode if sent.mode != Mode.NONE else rig.mode
    sent.torque_limit = min(sent.torque_limit, rig.torque_limit) if sent.torque_limit > 0.0 else rig.torque_limit
    sent.velocity_limit = sent.velocity_limit if sent.velocity_limit > 0.0 else rig.velocity_limit
    if rig.uses_drive_state and drive.state != State.UNKNOWN:
        sent.enabled = drive.state == State.ENABLED


class CommandTime(Record):
    fed_time: float


class GatedCommandTime(CommandTime, Gate):
    """When a command last fed the watchdog, and whether commands take effect."""


class CommandCount(Record):
    age: float
    count: float  # of the ticks in which a command arrived


@block
def count_commands(
    command: GatedCommandTime, outputs: CommandCount, _p: Record, state: CommandTime, clock: Clock
) -> None:
    if not command.open or command.fed_time == clock.now_s:
        outputs.count += command.open
        state.fed_time = clock.now_s
    outputs.age = clock.now_s - state.fed_time


class GatedCount(Gate):
    count: float  # of the ticks in which a command arrived


class AxisActivity(Record):
    activity: float


class KeepAlive(Record):
    feeds: float  # 1 to send keep-alives until the first command arrives


@block
def suppress_own_frames(gate: GatedCount, axis: AxisActivity, rules: KeepAlive, _s: Record, clock: Clock) -> None:
    """Keep a gateway from sending its own frames: a poll could feed the watchdog and hide a silent controller."""
    if gate.open and clock.phase <= Phase.RUNNING:
        axis.activity = (
            Activity.KEEPALIVE if rules.feeds and not gate.count and clock.phase == Phase.SETUP else Activity.SILENT
        )


class ServedModel(MotorState):
    bus_voltage: float
    origin: float
    enabled: float
    watchdog_trips: float
    injected_fault: float


class ServedFeedback(Record):
    position: float
    velocity: float
    torque: float
    new_temperature: float
    new_bus_voltage: float
    state: float
    cause: float
    motion_time: float
    torque_time: float
    status_time: float


class ServedState(Record):
    watchdog_trips: float
    has_tripped: float
    was_enabled: float
    has_unreported_fault: float  # 1 while an injected fault is active or not yet reported


@block
def read_served_model(served: ServedModel, drive: ServedFeedback, gear: Gear, state: ServedState, clock: Clock) -> None:
    """Take a served drive's feedback from its model, whatever the controller polls for and whatever is sent to it."""
    drive.position, drive.velocity = served.position * gear.ratio - served.origin, served.velocity * gear.ratio
    drive.torque = served.torque / gear.ratio
    drive.new_temperature, drive.new_bus_voltage = served.temperature, served.bus_voltage
    # A short fault is held until the drive's next report, which would otherwise count as a second one.
    is_unreported = state.has_unreported_fault != 0.0 and drive.status_time != clock.now_s and not served.enabled
    state.has_unreported_fault = is_unreported or served.injected_fault != 0.0
    drive.motion_time = drive.torque_time = drive.status_time = clock.now_s
    drive.state = State.ENABLED if served.enabled else State.IDLE
    is_new_trip = served.watchdog_trips > state.watchdog_trips and state.was_enabled != 0.0
    state.has_tripped, state.was_enabled = (
        (state.has_tripped != 0.0 or is_new_trip) and not served.enabled,
        served.enabled,
    )
    if state.has_unreported_fault:
        drive.cause = ErrorKind.FAULT
    elif state.has_tripped and drive.cause != ErrorKind.FAULT:
        drive.cause = ErrorKind.WATCHDOG
    elif served.enabled:
        drive.cause = ErrorKind.NONE
    state.watchdog_trips = served.watchdog_trips


class ExternalStatus(Gate):
    state: float
    error: float
    cause: float
    reboots: float
    age: float
    injected_fault: float
    command_age: float
    command_fault_time: float
    command_enabled: float
    addressed_time: float


class ExternalEvents(AxisTrip, EventCounts):
    """The trip rows and the event counters."""


class ExternalEventRules(ExpectedEvents):
    axis: float
    max_age: float
    grace_s: float  # the longest that a watchdog trip takes to be reported
    ends_run: float  # 0 on an observed bus


class ExternalEventState(Record):
    reboots: float
    cause: float
    is_silent: float
    enabled_s: float = -math.inf  # when the drive was last seen enabled
    unanswered_s: float = math.inf  # when it was first commanded after its last feedback
    addressed_s: float = math.inf  # when a frame was first forwarded to it after its last feedback


@block
def monitor_external_events(
    drive: ExternalStatus, outputs: ExternalEvents, rules: ExternalEventRules, state: ExternalEventState, clock: Clock
) -> None:
    """Count the watchdog trips, reboots, faults and silences of a drive that an external controller commands.

    Nothing is latched, because the controller may clear the error and continue.
    """
    cause, value, is_expected = Trip.NONE, drive.error, False
    # An idle drive may be silent if it is not polled. One that is enabled or is being commanded may not.
    if drive.age == 0.0:
        state.unanswered_s = state.addressed_s = math.inf
    elif drive.command_age == 0.0 or drive.command_enabled:
        state.unanswered_s = min(state.unanswered_s, clock.now_s)
    if drive.addressed_time > clock.now_s - drive.age:  # undecoded frames may be commands too
        state.addressed_s = min(state.addressed_s, drive.addressed_time)
    unanswered_s = max(clock.now_s - state.unanswered_s, drive.addressed_time - state.addressed_s)
    is_silent = drive.age > rules.max_age and (drive.state != State.IDLE or unanswered_s > rules.max_age)
    if drive.reboots != state.reboots:
        is_expected = outputs.reboot < rules.reboot_count and clock.time_s >= rules.reboot_after
        cause, outputs.reboot = Trip.REBOOT, outputs.reboot + drive.open
    elif drive.cause == ErrorKind.FAULT and state.cause != ErrorKind.FAULT:
        is_expected = outputs.drive_fault < rules.drive_fault_count and clock.time_s >= rules.drive_fault_after
        is_expected = is_expected or drive.injected_fault != 0.0
        cause, outputs.drive_fault = Trip.DRIVE_FAULT, outputs.drive_fault + drive.open
    elif (
        drive.cause == ErrorKind.WATCHDOG
        and state.cause == ErrorKind.NONE
        and clock.now_s - state.enabled_s <= rules.grace_s
    ):
        is_expected = outputs.watchdog < rules.watchdog_count and clock.time_s >= rules.watchdog_after
        is_expected = is_expected or clock.now_s - drive.command_fault_time <= rules.grace_s
        cause, outputs.watchdog = Trip.WATCHDOG, outputs.watchdog + drive.open
    elif is_silent and not state.is_silent:
        is_expected = outputs.silence < rules.silence_count and clock.time_s >= rules.silence_after
        is_expected = is_expected or (outputs.reboot < rules.reboot_count and clock.time_s >= rules.reboot_after)
        cause, value, outputs.silence = Trip.SILENCE, drive.age, outputs.silence + drive.open
    if cause != Trip.NONE and drive.open and rules.ends_run and not is_expected:
        raise_axis_trip(outputs, cause, rules.axis, value)
    state.reboots, state.cause = drive.reboots, drive.cause
    state.is_silent = is_silent and drive.open != 0.0 and (state.is_silent != 0.0 or cause == Trip.SILENCE)
    if drive.state == State.ENABLED and drive.open:
        state.enabled_s = clock.now_s


class FilterRules(Record):
    axis: float
    allowed: float  # the Hazard bits that may pass


@block(writes=HAZARDS)
def block_hazards(gate: Gate, counts: Record, rules: FilterRules, _s: Record, clock: Clock, frames: Queue) -> None:
    """Block and count the frames that the driver has marked as hazards, unless the rig allows their kind."""
    for index in range(frames.count):
        frame = frame_at(frames, index)
        denied, frame.hazards = int(frame.hazards) & ~int(rules.allowed), 0
        if denied and gate.open and clock.phase <= Phase.RUNNING:
            frame.disposition, frame.axis = Disposition.BLOCKED, int(rules.axis)
            for bit in range(_HAZARD_COUNT):
                floats_at(address_of(counts))[bit] += denied >> bit & 1
