"""The blocks of the `dbc` driver: the command encoder, the decoders and the gateway's frame classifier."""

import dataclasses
import math
from enum import IntEnum
from functools import cache

from twinrig.drivers.dbc.packing import (
    REJECTED,
    RollingCounters,
    find_page,
    has_bit,
    page_at,
    page_count,
    push_page,
    slots_of,
    unpack,
)
from twinrig.sdk import (
    NEVER,
    Activity,
    Block,
    Clock,
    Command,
    Disposition,
    EncoderInputs,
    ErrorKind,
    Feedback,
    FrameClass,
    Hazard,
    Mode,
    Queue,
    Record,
    Sent,
    State,
    Values,
    address_of,
    block,
    copy_frame,
    first_values_of,
    floats_at,
    frame_at,
    names_of,
    values_of,
)


class Slot(IntEnum):
    """Indices of the fields that `Slots` adds to the counters. Extra signals follow them."""

    POSITION = 0
    VELOCITY = 1
    TORQUE = 2
    KP = 3
    KD = 4
    TORQUE_LIMIT = 5
    VELOCITY_LIMIT = 6
    MODE = 7
    ENABLE = 8
    CLEAR = 9
    MEASURED_POSITION = 10
    MEASURED_VELOCITY = 11
    MEASURED_TORQUE = 12
    MEASURED_CURRENT = 13
    MEASURED_TEMPERATURE = 14
    MEASURED_BUS_VOLTAGE = 15
    STATE = 16
    ERROR = 17
    CAUSE = 18
    FLAGS = 19  # bit 0 is the watchdog flag


class Slots(RollingCounters):
    """The start of each block's state. The fields are in the order of `Slot`."""

    position: float
    velocity: float
    torque: float
    kp: float
    kd: float
    torque_limit: float
    velocity_limit: float
    mode: float
    enable: float
    clear: float
    measured_position: float = math.nan
    measured_velocity: float = math.nan
    measured_torque: float = math.nan
    measured_current: float = math.nan
    measured_temperature: float = math.nan
    measured_bus_voltage: float = math.nan
    state: float
    error: float
    cause: float  # an ErrorKind
    flags: float


class Parameters(Record):
    axis: float
    mapped: float  # a bit for each slot that a signal carries
    has_switch: float
    torque_constant: float
    # These apply where no signal carries the limit.
    torque_limit: float
    velocity_limit: float


class _EncoderParameters(Parameters):
    neutral_mode: float
    off_mode: float
    brakes: float  # 1 if the mapping has a velocity mode and a state signal


class _EncoderState(Slots):
    control_s: float  # when the messages without setpoints are next due
    cleared_s: float = NEVER  # when clearing errors last began


class _HostInputs(Record):
    sent_enabled: float
    sent_fed_time: float


class _FeedbackOutputs(Feedback):
    rejected_frames: float


class _FeedbackParameters(Parameters):
    watchdog_s: float
    infers_watchdog: float  # 1 if no error code or flag reports a timeout
    status_period_s: float
    extra_count: float


class _FeedbackState(Slots):
    # When each value was last received.
    position_s: float = NEVER
    velocity_s: float = NEVER
    state_s: float = NEVER
    error_s: float = NEVER
    command_gap_s: float = NEVER  # the last time at which commands had paused for longer than the watchdog
    timed_out: float
    rejected_frames: float


SETPOINT_BITS = (1 << Slot.TORQUE_LIMIT) - 1
ERROR_BITS = 32  # an error code has the error signal in these low bits, and the flags above them
CONTROL_PERIOD_S = 0.01  # a message with no setpoint is sent when it changes, and at this period
CLEAR_S = 0.03  # how long `clear` stays on, and then off
_LATE_STATUS_S = 0.05
_EXTRA_SLOT, _EXTRA_OUTPUT = len(Slot), len(names_of(_FeedbackOutputs))


def _take_clear_request(frames: Queue, axis: float) -> bool:
    """Remove any request to clear errors from the queue, and return whether there was one.

    Set-up code does not know the rolling counter, so it makes the request with an empty frame, which is never sent.
    """
    count = frames.count
    frames.count = 0
    for index in range(count):
        frame = frame_at(frames, index)
        if not (frame.axis == axis and frame.role == FrameClass.SETUP and frame.length == 0):
            copy_frame(frame_at(frames, frames.count), frame)
            frames.count += 1
    return bool(frames.count < count)


def _fill_slots(inputs: EncoderInputs, activity: float, params: _EncoderParameters, state: _EncoderState) -> None:
    """Set the command slots for the current activity."""
    state.enable = Activity.ZERO_TORQUE <= activity <= Activity.BRAKE
    state.torque_limit, state.velocity_limit = inputs.torque_limit, inputs.velocity_limit
    if activity == Activity.COMMAND or activity == Activity.HOLD:
        state.mode, state.position, state.velocity = inputs.mode, inputs.position, inputs.velocity
        state.torque, state.kp, state.kd = inputs.torque, inputs.kp, inputs.kd
        return
    state.position = inputs.drive_position if math.isfinite(inputs.drive_position) else 0.0
    state.velocity = state.torque = state.kp = state.kd = 0.0
    if activity == Activity.BRAKE:
        state.mode = Mode.VELOCITY
        return
    state.mode = params.neutral_mode if state.enable else params.off_mode
    if params.neutral_mode in (Mode.VELOCITY, Mode.POSITION):  # the only way to command zero torque in these modes
        state.torque_limit = 0.0


@block
def encode(
    inputs: EncoderInputs,
    _: Record,
    params: _EncoderParameters,
    state: _EncoderState,
    clock: Clock,
    frames: Queue,
    pages: Values,
    fields: Values,
) -> None:
    begins_clearing = _take_clear_request(frames, params.axis)
    if begins_clearing:
        state.cleared_s = clock.now_s
    activity = inputs.activity
    if activity <= Activity.KEEPALIVE and clock.now_s < state.cleared_s + 2 * CLEAR_S:
        activity = Activity.KEEPALIVE if params.has_switch else Activity.DISABLE
    elif activity == Activity.BRAKE and params.brakes and inputs.drive_state == State.UNKNOWN:
        return  # a brake command sets the enable signal, so wait until the drive is known to be enabled
    elif activity in (Activity.HOLD, Activity.BRAKE) and not (params.brakes and inputs.drive_state == State.ENABLED):
        activity = Activity.DISABLE
    if activity <= Activity.POLL or (activity == Activity.KEEPALIVE and not params.has_switch):
        return
    before = (state.mode, state.enable, state.clear, state.torque_limit, state.velocity_limit)
    _fill_slots(inputs, activity, params, state)
    state.clear = not state.enable and clock.now_s < state.cleared_s + CLEAR_S
    changed = before != (state.mode, state.enable, state.clear, state.torque_limit, state.velocity_limit)
    sends_controls = changed or activity == Activity.DISABLE or clock.now_s >= state.control_s
    if sends_controls:
        state.control_s = clock.now_s + CONTROL_PERIOD_S - 1e-9
    if activity == Activity.COMMAND:
        role = FrameClass.SETPOINT
    else:
        role = FrameClass.STOP if activity > Activity.COMMAND else FrameClass.SETUP
    mode = state.mode if Activity.COMMAND <= activity <= Activity.BRAKE else 0.0
    for index in range(page_count(pages)):
        page = page_at(pages, index)
        if page.modes:
            is_due = has_bit(page.modes, mode) and (sends_controls or int(page.carries) & SETPOINT_BITS != 0)
        else:
            is_due = begins_clearing and page.to_drive != 0 and page.is_sent != 0
        if is_due:
            push_page(frames, clock.now_ns, role, params.axis, page, fields, slots_of(state), state)


def apply_command(params: Parameters, state: Slots, drive: Command) -> bool:
    """Copy the unpacked command to `drive`, and return whether it enables the drive."""
    drive.mode, drive.position, drive.velocity = state.mode, state.position, state.velocity
    drive.torque, drive.kp, drive.kd = state.torque, state.kp, state.kd
    drive.torque_limit = state.torque_limit if has_bit(params.mapped, Slot.TORQUE_LIMIT) else params.torque_limit
    drive.velocity_limit = (
        state.velocity_limit if has_bit(params.mapped, Slot.VELOCITY_LIMIT) else params.velocity_limit
    )
    return bool(state.mode != Mode.NONE and (state.enable != 0 or not has_bit(params.mapped, Slot.ENABLE)))


@block
def decode_commands(
    _: Record, sent: Sent, params: Parameters, state: Slots, clock: Clock, frames: Queue, pages: Values, fields: Values
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        number = REJECTED if frame.disposition == Disposition.UNSENT else find_page(frame, pages, fields, True, state)
        if number >= 0:
            unpack(frame, page_at(pages, number), fields, slots_of(state))
            sent.enabled = apply_command(params, state, sent) and (
                params.has_switch != 0 or frame.role != FrameClass.STOP
            )
            sent.fed_time = clock.now_s


@block
def mark_hazards(
    _i: Record,
    _o: Record,
    _p: Record,
    state: Slots,
    _c: Clock,
    frames: Queue,
    pages: Values,
    fields: Values,
    ids: Values,
) -> None:
    """Mark each unmapped message to the drive as unknown, since a DBC does not say what a message does."""
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if find_page(frame, pages, fields, True, state) < 0:
            for position in range(ids.count):
                frame.hazards |= Hazard.UNKNOWN * (values_of(ids)[position] == frame.id)


def _update_measurements(
    carries: float, drive: _FeedbackOutputs, params: _FeedbackParameters, state: _FeedbackState, now_s: float
) -> None:
    """Copy the measurements to the outputs. An unmapped position is integrated from the velocity."""
    if has_bit(carries, Slot.MEASURED_VELOCITY):
        if not has_bit(params.mapped, Slot.MEASURED_POSITION):
            travel = (drive.velocity + state.measured_velocity) / 2 * (now_s - state.velocity_s)
            state.measured_position = drive.position + travel if math.isfinite(state.velocity_s) else 0.0
            state.position_s = now_s
        state.velocity_s = now_s
    if has_bit(carries, Slot.MEASURED_POSITION):
        state.position_s = now_s
    drive.position, drive.velocity = state.measured_position, state.measured_velocity
    drive.motion_time = min(state.position_s, state.velocity_s)
    has_torque, has_current = (
        has_bit(params.mapped, Slot.MEASURED_TORQUE),
        has_bit(params.mapped, Slot.MEASURED_CURRENT),
    )
    drive.torque = state.measured_torque if has_torque else state.measured_current * params.torque_constant
    drive.current = state.measured_current if has_current else state.measured_torque / params.torque_constant
    if has_bit(carries, Slot.MEASURED_TORQUE if has_torque else Slot.MEASURED_CURRENT):
        drive.torque_time = now_s
    if has_bit(carries, Slot.MEASURED_TEMPERATURE):
        drive.temperature = state.measured_temperature
    if has_bit(carries, Slot.MEASURED_BUS_VOLTAGE):
        drive.bus_voltage = state.measured_bus_voltage


def _update_status(
    sent: _HostInputs, drive: _FeedbackOutputs, params: _FeedbackParameters, state: _FeedbackState, now_s: float
) -> None:
    """Derive the drive's state, error code and error kind."""
    has_state = has_bit(params.mapped, Slot.STATE)
    has_errors = has_bit(params.mapped, Slot.CAUSE) or has_bit(params.mapped, Slot.FLAGS)
    drive.status_time = min(state.state_s if has_state else drive.motion_time, state.error_s if has_errors else now_s)
    if math.isfinite(drive.status_time):
        drive.state = state.state if has_state else State.ENABLED if sent.sent_enabled else State.IDLE
    code = int(state.error) & ((1 << ERROR_BITS) - 1) if state.cause != ErrorKind.NONE else 0
    drive.error = code | int(state.flags) << ERROR_BITS
    # Some drives time out with no error code. Infer a timeout if the drive goes idle after a gap in the commands.
    if sent.sent_enabled and now_s - sent.sent_fed_time > params.watchdog_s:
        state.command_gap_s = now_s
    if not sent.sent_enabled or drive.state == State.ENABLED:
        state.timed_out = 0.0
    elif params.infers_watchdog and now_s - state.command_gap_s < params.status_period_s + _LATE_STATUS_S:
        state.timed_out = 1.0
    if state.cause == ErrorKind.FAULT or state.flags > 1:
        drive.cause = ErrorKind.FAULT
    else:
        drive.cause = ErrorKind.WATCHDOG if state.cause or state.flags or state.timed_out else ErrorKind.NONE


@block
def decode_feedback(
    sent: _HostInputs,
    drive: _FeedbackOutputs,
    params: _FeedbackParameters,
    state: _FeedbackState,
    clock: Clock,
    frames: Queue,
    pages: Values,
    fields: Values,
) -> None:
    """Decode the drive's messages."""
    slots, carries = slots_of(state), 0
    for index in range(frames.count):
        frame = frame_at(frames, index)
        number = find_page(frame, pages, fields, False, state)
        state.rejected_frames += number == REJECTED
        if number >= 0:
            frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK
            unpack(frame, page_at(pages, number), fields, slots)
            carries |= int(page_at(pages, number).carries)
    if has_bit(carries, Slot.STATE):
        state.state_s = clock.now_s
    if has_bit(carries, Slot.CAUSE) or has_bit(carries, Slot.FLAGS):
        state.error_s = clock.now_s
    _update_measurements(carries, drive, params, state, clock.now_s)
    _update_status(sent, drive, params, state, clock.now_s)
    drive.rejected_frames = state.rejected_frames
    for index in range(int(params.extra_count)):
        floats_at(address_of(drive))[_EXTRA_OUTPUT + index] = slots[_EXTRA_SLOT + index]


@cache
def feedback_decoder(extras: tuple[str, ...]) -> Block:
    """Return `decode_feedback` with the extra signals appended to its outputs and to its slots."""
    slots = first_values_of(Slots) | {f"extra_{name}": math.nan for name in extras}
    writes = (*decode_feedback.writes, *extras)
    return dataclasses.replace(decode_feedback, writes=writes, state=slots | first_values_of(_FeedbackState))
