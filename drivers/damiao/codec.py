"""The Damiao encoder and decoders. The ranges are learnt from the wire, so a stop and a log need no set-up."""

import math

from twinrig.drivers.damiao.protocol import (
    ACCESS_FIELDS,
    COMMAND_FIELDS,
    FEEDBACK_FIELDS,
    REGISTER_ID,
    Address,
    Operation,
    Special,
    Status,
    hazards_of_access,
    is_standard,
    special_of,
)
from twinrig.drivers.impedance.commands import (
    EncoderState,
    Parameters,
    decode_command,
    due_polls,
    hazards_of_command,
    take_inputs,
    translate,
)
from twinrig.drivers.impedance.motion import MotionState, align, decode_motion
from twinrig.drivers.impedance.signals import Impedance, Shared, put_command, shared_of
from twinrig.sdk import (
    Activity,
    Clock,
    Disposition,
    EncoderInputs,
    ErrorKind,
    Feedback,
    Frame,
    FrameClass,
    Hazard,
    Queue,
    Record,
    Sent,
    State,
    Values,
    block,
    frame_at,
    frame_class_of,
    get_raw,
    push_frame,
    put_integer,
    put_raw,
    values_of,
)

RANGE_TOLERANCE = 1e-3
MIN_RANGE, MAX_RANGE = 1e-3, 1e6
_ALL_RANGES = 0b111


class _DecoderParameters(Parameters):
    reply_id: float
    has_ranges: float  # 1 if the rig gives them


class _DecoderState(MotionState):
    is_contradicted: float


def _push_access(frames: Queue, clock: Clock, params: Parameters, operation: int, address: int) -> None:
    frame = push_frame(frames, clock.now_ns, REGISTER_ID, 8, FrameClass.QUERY, params.axis)
    put_raw(frame, ACCESS_FIELDS.node, params.node)
    put_raw(frame, ACCESS_FIELDS.operation, float(operation))
    put_raw(frame, ACCESS_FIELDS.register, float(address))


@block
def encode(
    request: EncoderInputs,
    _: Record,
    params: Parameters,
    state: EncoderState,
    clock: Clock,
    frames: Queue,
    table: Values,
) -> None:
    shared, role = shared_of(table), frame_class_of(request.activity)
    take_inputs(request, shared, state)
    if request.activity == Activity.SILENT:
        return
    # Until the motor has reported its ranges, only a command of zero has a known meaning.
    may_command = shared.ranges_read == _ALL_RANGES or not Activity.COMMAND <= request.activity <= Activity.BRAKE
    if request.activity > Activity.POLL and may_command:
        translate(request, params, COMMAND_FIELDS, shared, state, clock)
        frame = push_frame(frames, clock.now_ns, int(params.node), 8, role, params.axis)
        put_command(frame, COMMAND_FIELDS, shared, state)
    if request.activity == Activity.DISABLE:
        frame = push_frame(frames, clock.now_ns, int(params.node), 8, role, params.axis)
        put_integer(frame, 0, 7, -1)
        put_integer(frame, 7, 1, Special.DISABLE)
    needs_feedback, is_slow_due = due_polls(request, params, state, clock)
    for index in range(3 if is_slow_due else 0):
        if not int(shared.ranges_read) >> index & 1:
            _push_access(frames, clock, params, Operation.READ, Address.POSITION_RANGE + index)
    if needs_feedback:
        _push_access(frames, clock, params, Operation.POLL, 0)
    if is_slow_due:
        _push_access(frames, clock, params, Operation.READ, Address.POSITION)


def _is_answer(frame: Frame, node: float) -> bool:
    """Whether a frame answers a register access. Feedback has the same id, so all of bytes 0 to 3 must fit."""
    operation = get_raw(frame, ACCESS_FIELDS.operation)
    has_operation = operation == Operation.READ or operation == Operation.WRITE or operation == Operation.SAVE
    has_register = get_raw(frame, ACCESS_FIELDS.register) <= Address.OUTPUT_POSITION
    return has_operation and has_register and get_raw(frame, ACCESS_FIELDS.node) == node


def _decode_answer(
    frame: Frame, drive: Feedback, params: _DecoderParameters, state: _DecoderState, table: Values
) -> None:
    shared, value = shared_of(table), get_raw(frame, ACCESS_FIELDS.real)
    address = int(get_raw(frame, ACCESS_FIELDS.register))
    index = address - Address.POSITION_RANGE
    if get_raw(frame, ACCESS_FIELDS.operation) == Operation.SAVE:
        return
    if address == Address.POSITION:
        align(value, shared, drive, state)
    elif 0 <= index < 3 and MIN_RANGE < value < MAX_RANGE:
        # Feedback from a disabled motor that turns backwards this fast can have the bytes of such an answer.
        if drive.state == State.IDLE and drive.velocity < -shared.velocity_range / 2:
            return
        if params.has_ranges and abs(value - values_of(table)[index]) > RANGE_TOLERANCE * value:
            state.is_contradicted = 1.0
        values_of(table)[index] = value
        shared.ranges_read = int(shared.ranges_read) | 1 << index


def _decode_status(frame: Frame, drive: Feedback, state: _DecoderState) -> None:
    status = get_raw(frame, FEEDBACK_FIELDS.status)
    is_listed = status <= Status.OUTPUT_ENCODER_SIGNAL or Status.OVERVOLTAGE <= status <= Status.OVERLOAD
    drive.state = State.ENABLED if status == Status.ENABLED else State.IDLE if is_listed else State.BUSY
    drive.error, drive.cause = 0.0, ErrorKind.NONE
    if status > Status.ENABLED:
        drive.error = status
        drive.cause = ErrorKind.WATCHDOG if status == Status.COMMUNICATION_LOST else ErrorKind.FAULT
    elif state.is_contradicted:
        drive.error, drive.cause = Status.RANGES_DIFFER_FROM_THE_RIG, ErrorKind.FAULT


def _has_ranges(shared: Shared) -> bool:
    return math.isfinite(shared.position_range + shared.velocity_range + shared.torque_range)


@block
def decode_feedback(
    _: Record,
    drive: Feedback,
    params: _DecoderParameters,
    state: _DecoderState,
    clock: Clock,
    frames: Queue,
    table: Values,
) -> None:
    shared = shared_of(table)
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.id != params.reply_id or frame.length != 8 or not is_standard(frame):
            continue
        if _is_answer(frame, params.node):
            _decode_answer(frame, drive, params, state, table)
            # A fault would exchange an answer's bytes with those of feedback, so it acts only on one that is motion.
            is_motion = state.is_at_end != 0.0 and get_raw(frame, ACCESS_FIELDS.register) == Address.POSITION
            frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK if is_motion else FrameClass.QUERY
        elif get_raw(frame, FEEDBACK_FIELDS.node) == params.node:
            frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK
            _decode_status(frame, drive, state)
            drive.status_time = clock.now_s
            fet = get_raw(frame, FEEDBACK_FIELDS.fet_temperature)
            drive.temperature = max(fet, get_raw(frame, FEEDBACK_FIELDS.winding_temperature))
            if _has_ranges(shared):
                decode_motion(frame, FEEDBACK_FIELDS, shared, drive, state, clock.now_s)


@block
def decode_commands(
    _: Record, sent: Sent, params: Parameters, _s: Record, clock: Clock, frames: Queue, table: Values
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        is_command = frame.id == params.node and frame.length == 8 and is_standard(frame)
        if not is_command or frame.disposition == Disposition.UNSENT:
            continue
        sent.fed_time, special = clock.now_s, special_of(frame)
        if special == Special.ENABLE:
            sent.enabled = 1.0
        elif special == Special.DISABLE or special == Special.CLEAR:
            sent.enabled = sent.position = sent.velocity = sent.torque = sent.kp = sent.kd = 0.0
        elif special == Special.NONE:
            decode_command(frame, COMMAND_FIELDS, params, shared_of(table), sent)


@block
def mark_hazards(
    _i: Record, _o: Record, params: Parameters, command: Impedance, _c: Clock, frames: Queue, table: Values
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if is_standard(frame) and frame.id == REGISTER_ID:
            frame.hazards = hazards_of_access(frame, params.node)
        elif is_standard(frame) and frame.id & 0xFF == params.node:  # the firmware may match only this byte
            if frame.length == 8 and special_of(frame):
                frame.hazards = Hazard.SAVE if special_of(frame) == Special.SET_ZERO else Hazard.NONE
            elif frame.length == 8 and frame.id == params.node:
                frame.hazards = hazards_of_command(frame, COMMAND_FIELDS, params, shared_of(table), command)
            else:
                frame.hazards = Hazard.UNKNOWN
