"""The compiled half of the `dbc` driver: what the mapped signals must say, and what they mean."""

import math
from enum import IntEnum

from twinrig.drivers.dbc.packing import (
    COUNTERS,
    REJECTED,
    find_page,
    has_bit,
    page_at,
    page_count,
    push_page,
    slots_of,
    unpack,
)
from twinrig.loop.axis import ENCODER_INPUTS, FEEDBACK, NEVER, SENT, Activity, ErrorKind, Mode, State
from twinrig.loop.block import block, values_of
from twinrig.loop.io.frames import Disposition, FrameClass, Hazard, Queue, copy_frame, frame_at
from twinrig.loop.jit.primitives import Struct, address_of, floats_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values


class Slot(IntEnum):
    """Each is also a field of every block's state. Extra signals follow them."""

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
    FLAGS = 19  # bit 0 is the watchdog's


SLOTS = COUNTERS | {slot.name.lower(): math.nan if slot.name.startswith("MEASURED") else 0.0 for slot in Slot}
SETPOINT_BITS = (1 << Slot.TORQUE_LIMIT) - 1
ERROR_BITS = 32  # an error code holds the error signal, and above that the flags
CONTROL_PERIOD_S = 0.01  # a message with no setpoint goes when it changes, and this often
CLEAR_S = 0.03  # how long `clear` is held on, and then off
# `mapped` has a bit for each slot that some signal carries. The limits apply where no signal carries them.
PARAMETERS = ("axis", "mapped", "has_switch", "torque_constant", "torque_limit", "velocity_limit")
_LATE_STATUS_S = 0.05
_EXTRA_SLOT, _EXTRA_OUTPUT = len(Slot), len(FEEDBACK) + 1


def _take_clear_request(frames: Queue, axis: float) -> bool:
    """Set-up code cannot know the rolling counter, so it asks with an empty frame, which never reaches the wire."""
    waiting = frames.count
    frames.count = 0
    for index in range(waiting):
        frame = frame_at(frames, index)
        if not (frame.axis == axis and frame.role == FrameClass.SETUP and frame.length == 0):
            copy_frame(frame_at(frames, frames.count), frame)
            frames.count += 1
    return bool(frames.count < waiting)


def _fill_slots(asked: Struct, activity: float, own: Struct, state: Struct) -> None:
    state.enable = Activity.ZERO_TORQUE <= activity <= Activity.BRAKE
    state.torque_limit, state.velocity_limit = asked.torque_limit, asked.velocity_limit
    if activity == Activity.COMMAND or activity == Activity.HOLD:
        state.mode, state.position, state.velocity = asked.mode, asked.position, asked.velocity
        state.torque, state.kp, state.kd = asked.torque, asked.kp, asked.kd
        return
    state.position = asked.drive_position if math.isfinite(asked.drive_position) else 0.0
    state.velocity = state.torque = state.kp = state.kd = 0.0
    if activity == Activity.BRAKE:
        state.mode = Mode.VELOCITY
        return
    state.mode = own.neutral_mode if state.enable else own.off_mode
    if own.neutral_mode in (Mode.VELOCITY, Mode.POSITION):  # the only way left to ask for no torque
        state.torque_limit = 0.0


@block(
    reads=ENCODER_INPUTS,
    parameters=[*PARAMETERS, "neutral_mode", "off_mode", "brakes"],
    state=SLOTS | {"control_s": 0.0, "cleared_s": NEVER},
    memories=[Queue, Values, Values],
)
def encode(
    asked: Struct, _: Record, own: Struct, state: Struct, clock: Clock, frames: Queue, pages: Struct, fields: Struct
) -> None:
    begins_clearing = _take_clear_request(frames, own.axis)
    if begins_clearing:
        state.cleared_s = clock.now_s
    activity = asked.activity
    if activity <= Activity.KEEPALIVE and clock.now_s < state.cleared_s + 2 * CLEAR_S:
        activity = Activity.KEEPALIVE if own.has_switch else Activity.DISABLE
    elif activity == Activity.BRAKE and own.brakes and asked.drive_state == State.UNKNOWN:
        return  # to brake is to say "enable", which must wait until the drive is known to be enabled
    elif activity in (Activity.HOLD, Activity.BRAKE) and not (own.brakes and asked.drive_state == State.ENABLED):
        activity = Activity.DISABLE
    if activity <= Activity.POLL or (activity == Activity.KEEPALIVE and not own.has_switch):
        return
    before = (state.mode, state.enable, state.clear, state.torque_limit, state.velocity_limit)
    _fill_slots(asked, activity, own, state)
    state.clear = not state.enable and clock.now_s < state.cleared_s + CLEAR_S
    changed = before != (state.mode, state.enable, state.clear, state.torque_limit, state.velocity_limit)
    sends_controls = changed or activity == Activity.DISABLE or clock.now_s >= state.control_s
    if sends_controls:
        state.control_s = clock.now_s + CONTROL_PERIOD_S - 1e-9
    role = (
        FrameClass.SETPOINT
        if activity == Activity.COMMAND
        else FrameClass.STOP
        if activity > Activity.COMMAND
        else FrameClass.SETUP
    )
    mode = state.mode if Activity.COMMAND <= activity <= Activity.BRAKE else 0.0
    for index in range(page_count(pages)):
        page = page_at(pages, index)
        if page.modes:
            is_due = has_bit(page.modes, mode) and (sends_controls or int(page.carries) & SETPOINT_BITS != 0)
        else:
            is_due = begins_clearing and page.to_drive != 0 and page.is_sent != 0
        if is_due:
            push_page(frames, clock.now_ns, role, own.axis, page, fields, slots_of(state), state)


def apply_command(own: Struct, state: Struct, drive: Struct) -> bool:
    """Copy unpacked commands to a record with the fields of `COMMAND`. True if they ask for power."""
    drive.mode, drive.position, drive.velocity = state.mode, state.position, state.velocity
    drive.torque, drive.kp, drive.kd = state.torque, state.kp, state.kd
    drive.torque_limit = state.torque_limit if has_bit(own.mapped, Slot.TORQUE_LIMIT) else own.torque_limit
    drive.velocity_limit = state.velocity_limit if has_bit(own.mapped, Slot.VELOCITY_LIMIT) else own.velocity_limit
    return bool(state.mode != Mode.NONE and (state.enable != 0 or not has_bit(own.mapped, Slot.ENABLE)))


@block(writes=SENT, parameters=PARAMETERS, state=SLOTS, memories=[Queue, Values, Values])
def decode_commands(
    _: Record, sent: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue, pages: Struct, fields: Struct
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        number = REJECTED if frame.disposition == Disposition.UNSENT else find_page(frame, pages, fields, True, state)
        if number >= 0:
            unpack(frame, page_at(pages, number), fields, slots_of(state))
            sent.enabled = apply_command(own, state, sent) and (own.has_switch != 0 or frame.role != FrameClass.STOP)
            sent.fed_time = clock.now_s


@block(state=SLOTS, memories=[Queue, Values, Values, Values])
def mark_hazards(
    _i: Record,
    _o: Record,
    _p: Record,
    state: Struct,
    _c: Clock,
    frames: Queue,
    pages: Struct,
    fields: Struct,
    ids: Struct,
) -> None:
    """A DBC does not say what a message does, so each one for the drive that the rig does not map is unknown."""
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if find_page(frame, pages, fields, True, state) < 0:
            for place in range(ids.count):
                frame.hazards |= Hazard.UNKNOWN * (values_of(ids)[place] == frame.id)


def _note_motion(carries: float, drive: Struct, own: Struct, state: Struct, now_s: float) -> None:
    if has_bit(carries, Slot.MEASURED_VELOCITY):
        if not has_bit(own.mapped, Slot.MEASURED_POSITION):
            travel = (drive.velocity + state.measured_velocity) / 2 * (now_s - state.velocity_s)
            state.measured_position = drive.position + travel if math.isfinite(state.velocity_s) else 0.0
            state.position_s = now_s
        state.velocity_s = now_s
    if has_bit(carries, Slot.MEASURED_POSITION):
        state.position_s = now_s
    drive.position, drive.velocity = state.measured_position, state.measured_velocity
    drive.motion_time = min(state.position_s, state.velocity_s)
    has_torque, has_current = has_bit(own.mapped, Slot.MEASURED_TORQUE), has_bit(own.mapped, Slot.MEASURED_CURRENT)
    drive.torque = state.measured_torque if has_torque else state.measured_current * own.torque_constant
    drive.current = state.measured_current if has_current else state.measured_torque / own.torque_constant
    if has_bit(carries, Slot.MEASURED_TORQUE if has_torque else Slot.MEASURED_CURRENT):
        drive.torque_time = now_s
    if has_bit(carries, Slot.MEASURED_TEMPERATURE):
        drive.temperature = state.measured_temperature
    if has_bit(carries, Slot.MEASURED_BUS_VOLTAGE):
        drive.bus_voltage = state.measured_bus_voltage


def _note_status(sent: Struct, drive: Struct, own: Struct, state: Struct, now_s: float) -> None:
    has_state = has_bit(own.mapped, Slot.STATE)
    has_errors = has_bit(own.mapped, Slot.CAUSE) or has_bit(own.mapped, Slot.FLAGS)
    drive.status_time = min(state.state_s if has_state else drive.motion_time, state.error_s if has_errors else now_s)
    if math.isfinite(drive.status_time):
        drive.state = state.state if has_state else State.ENABLED if sent.sent_enabled else State.IDLE
    code = int(state.error) & ((1 << ERROR_BITS) - 1) if state.cause != ErrorKind.NONE else 0
    drive.error = code | int(state.flags) << ERROR_BITS
    # Some drives give up with no error code, so an idle one that we are known to have starved has timed out.
    if sent.sent_enabled and now_s - sent.sent_fed_time > own.watchdog_s:
        state.starved_s = now_s
    if not sent.sent_enabled or drive.state == State.ENABLED:
        state.timed_out = 0.0
    elif own.infers_watchdog and now_s - state.starved_s < own.status_period_s + _LATE_STATUS_S:
        state.timed_out = 1.0
    if state.cause == ErrorKind.FAULT or state.flags > 1:
        drive.cause = ErrorKind.FAULT
    else:
        drive.cause = ErrorKind.WATCHDOG if state.cause or state.flags or state.timed_out else ErrorKind.NONE


FEEDBACK_STATE = dict.fromkeys(("position_s", "velocity_s", "state_s", "error_s", "starved_s"), NEVER)
FEEDBACK_STATE |= {"timed_out": 0.0, "rejected_frames": 0.0}


@block(
    reads=["sent_enabled", "sent_fed_time"],
    writes=[*FEEDBACK, "rejected_frames"],
    parameters=[*PARAMETERS, "watchdog_s", "infers_watchdog", "status_period_s", "extra_count"],
    state=SLOTS | FEEDBACK_STATE,
    memories=[Queue, Values, Values],
)
def decode_feedback(
    sent: Struct,
    drive: Struct,
    own: Struct,
    state: Struct,
    clock: Clock,
    frames: Queue,
    pages: Struct,
    fields: Struct,
) -> None:
    """The driver adds each extra signal to the end of the outputs, and to the end of the slots."""
    slots, carries = slots_of(state), 0
    for index in range(frames.count):
        frame = frame_at(frames, index)
        number = find_page(frame, pages, fields, False, state)
        state.rejected_frames += number == REJECTED
        if number >= 0:
            frame.axis, frame.role = int(own.axis), FrameClass.FEEDBACK
            unpack(frame, page_at(pages, number), fields, slots)
            carries |= int(page_at(pages, number).carries)
    if has_bit(carries, Slot.STATE):
        state.state_s = clock.now_s
    if has_bit(carries, Slot.CAUSE) or has_bit(carries, Slot.FLAGS):
        state.error_s = clock.now_s
    _note_motion(carries, drive, own, state, clock.now_s)
    _note_status(sent, drive, own, state, clock.now_s)
    drive.rejected_frames = state.rejected_frames
    for index in range(int(own.extra_count)):
        floats_at(address_of(drive))[_EXTRA_OUTPUT + index] = slots[_EXTRA_SLOT + index]
