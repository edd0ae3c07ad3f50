"""The decoders of a mapped drive's commands and feedback, and the gateway's frame classifier."""

import dataclasses
import math
from functools import cache

from twinrig.loop.axis import NEVER, Command, ErrorKind, Feedback, Mode, Sent, State
from twinrig.loop.block import Block, block, values_of
from twinrig.loop.io.frames import Disposition, FrameClass, Hazard, Queue, frame_at
from twinrig.loop.jit.primitives import address_of, floats_at
from twinrig.loop.jit.structs import Record, first_values_of, names_of
from twinrig.loop.layout import Clock, Values
from twinrig.sdk.codec import stamp_of_pair
from twinrig.sdk.mapped.sequences import DriveProgress, follow_commands, join_running
from twinrig.sdk.mapped.slots import ERROR_BITS, FIRST_OWN_SLOT, Parameters, Slot, Slots
from twinrig.sdk.messages.packing import REJECTED, Purpose, find_page, has_bit, page_at, slots_of, unpack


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


class _CommandParameters(Parameters):
    own_frames_only: float


class _HazardParameters(Record):
    first_hazard: float  # the index in the third table of the first id filter


_LATE_STATUS_S = 0.05
_EXTRA_OUTPUT = len(names_of(_FeedbackOutputs))


def apply_command(params: Parameters, state: DriveProgress, drive: Command) -> bool:
    """Copy the unpacked command to `drive`, and return whether it enables the drive."""
    drive.mode, drive.position, drive.velocity = state.mode, state.position, state.velocity
    drive.torque, drive.kp, drive.kd = state.torque, state.kp, state.kd
    drive.torque_limit = state.torque_limit if has_bit(params.mapped, Slot.TORQUE_LIMIT) else params.torque_limit
    if has_bit(params.mapped, Slot.NEGATIVE_TORQUE_LIMIT):
        drive.torque_limit = min(drive.torque_limit, -state.negative_torque_limit)
    drive.velocity_limit = (
        state.velocity_limit if has_bit(params.mapped, Slot.VELOCITY_LIMIT) else params.velocity_limit
    )
    is_switched_on = state.enable != 0 or not has_bit(params.mapped, Slot.ENABLE)
    return bool(state.mode != Mode.NONE and is_switched_on and state.progress == params.last_enable)


@block
def decode_commands(
    _: Record,
    sent: Sent,
    params: _CommandParameters,
    state: DriveProgress,
    clock: Clock,
    frames: Queue,
    pages: Values,
    fields: Values,
    steps: Values,
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        is_skipped = frame.disposition == Disposition.UNSENT or (
            params.own_frames_only != 0 and frame.axis != params.axis
        )
        number = REJECTED if is_skipped else find_page(frame, pages, fields, True, state)
        if number < 0:
            continue
        if page_at(pages, number).purpose == Purpose.REQUEST:
            sent.fed_time = clock.now_s if params.polls_feed_watchdog else sent.fed_time
            continue
        unpack(frame, page_at(pages, number), fields, slots_of(state))
        if params.last_enable:
            follow_commands(number, params, state, steps)
            join_running(params, state, steps)
        sent.enabled = apply_command(params, state, sent) and (params.has_switch != 0 or frame.role != FrameClass.STOP)
        sent.fed_time = clock.now_s


@block
def mark_hazards(
    _i: Record,
    _o: Record,
    params: _HazardParameters,
    state: Slots,
    _c: Clock,
    frames: Queue,
    pages: Values,
    fields: Values,
    ids: Values,
) -> None:
    """Mark each unmapped message to the drive as unknown, since a description does not say what a message does."""
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if find_page(frame, pages, fields, True, state) < 0:
            for at in range(int(params.first_hazard), ids.count, 2):
                frame.hazards |= Hazard.UNKNOWN * (
                    not (frame.id ^ int(values_of(ids)[at + 1])) & int(values_of(ids)[at])
                )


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
    drive.motion_time = stamp_of_pair(drive.motion_time, state.position_s, state.velocity_s)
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
    state_s = state.state_s if has_state else drive.motion_time
    drive.status_time = stamp_of_pair(drive.status_time, state_s, state.error_s if has_errors else state_s)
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
    drive.rejected_frames, drive.status_bits = state.rejected_frames, state.conditions
    for index in range(int(params.extra_count)):
        floats_at(address_of(drive))[_EXTRA_OUTPUT + index] = slots[FIRST_OWN_SLOT + index]


@cache
def feedback_decoder(extras: tuple[str, ...]) -> Block:
    """Return `decode_feedback` with the extra signals appended to its outputs and to its slots."""
    slots = first_values_of(Slots) | {f"extra_{name}": math.nan for name in extras}
    writes = (*decode_feedback.writes, *extras)
    return dataclasses.replace(decode_feedback, writes=writes, state=slots | first_values_of(_FeedbackState))
