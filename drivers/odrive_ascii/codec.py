"""The encoder and decoders of ODrive's ASCII protocol."""

import math

from twinrig.drivers.links.hex_text import LF
from twinrig.drivers.odrive.codec import next_torque_limit, state_of
from twinrig.drivers.odrive.properties import Property, apply_write
from twinrig.drivers.odrive.protocol import PASSTHROUGH, AxisState
from twinrig.drivers.odrive.protocol_0_5 import AxisError, error_code
from twinrig.drivers.odrive_ascii.protocol import (
    COLUMNS,
    DECIMALS,
    FIRST_PARAMETER_TAG,
    FIRST_STATUS_TAG,
    MAX_VALUE_LENGTH,
    NAME,
    NAME_LENGTH,
    SPACE,
    STATUS_READS,
    TAGS_PER_ROUND,
    Kind,
    character,
    checked_length,
    find,
    put_checksum,
    put_digits,
    put_number,
    read_number,
)
from twinrig.sdk import (
    Activity,
    Clock,
    Command,
    Disposition,
    EncoderInputs,
    Feedback,
    Frame,
    FrameClass,
    Mode,
    PollTimers,
    Queue,
    Record,
    Sent,
    State,
    Values,
    append_byte,
    block,
    frame_at,
    frame_class_of,
    is_poll_due,
    is_slow_poll_due,
    push_frame,
    store_current,
    store_error,
    values_of,
)

TORQUE, VELOCITY, POSITION, MOTION, KEEPALIVE, READ, WRITE = b"cvpfurw"
_RESOLUTION = 10.0**-DECIMALS


class AxisParameters(Record):
    axis: float
    motor: float
    torque_constant: float
    motor_direction: float


class _EncoderParameters(AxisParameters):
    poll_every: float
    status_period_s: float


class _DecoderState(Record):
    axis_error: float
    motor_error: float


def _begin_line(frames: Queue, clock: Clock, params: AxisParameters, kind: int, role: int, letter: int) -> Frame:
    frame = push_frame(frames, clock.now_ns, kind, 0, role, params.axis)
    append_byte(frame, letter)
    append_byte(frame, SPACE)
    return frame


def _append_value(frame: Frame, value: float) -> None:
    append_byte(frame, SPACE)
    put_number(frame, value, False)


def _end_line(frame: Frame) -> None:
    put_checksum(frame)
    append_byte(frame, LF)


def _push_short(
    frames: Queue, clock: Clock, params: AxisParameters, kind: int, role: int, letter: int, number: float
) -> None:
    frame = _begin_line(frames, clock, params, kind, role, letter)
    put_digits(frame, int(number))
    _end_line(frame)


def _put_name(frame: Frame, names: Values, row: int) -> None:
    table, start = values_of(names), row * COLUMNS
    for index in range(int(table[start + NAME_LENGTH])):
        append_byte(frame, int(table[start + NAME + index]))


def _push_write(
    frames: Queue, clock: Clock, params: AxisParameters, names: Values, row: int, role: int, value: float
) -> None:
    frame = _begin_line(frames, clock, params, Kind.WRITE + row, role, WRITE)
    _put_name(frame, names, row)
    _append_value(frame, value)
    _end_line(frame)


def _push_setpoint(
    frames: Queue,
    clock: Clock,
    params: AxisParameters,
    role: int,
    mode: float,
    position: float,
    velocity: float,
    torque: float,
) -> None:
    """Push a c, v or p line, which also selects the mode. All values are sent, since an omitted one is not reset."""
    letter = POSITION if mode == Mode.POSITION else VELOCITY if mode == Mode.VELOCITY else TORQUE
    frame = _begin_line(frames, clock, params, Kind.SETPOINT, role, letter)
    put_digits(frame, int(params.motor))
    if letter == POSITION:
        _append_value(frame, position / math.tau)
    if letter != TORQUE:
        _append_value(frame, velocity / math.tau)
    _append_value(frame, torque)
    _end_line(frame)


def _push_limits(request: EncoderInputs, frames: Queue, clock: Clock, params: AxisParameters, names: Values) -> None:
    torque_limit = next_torque_limit(request, params.torque_constant, clock.dt_s)
    if not abs(torque_limit - request.sent_torque_limit) <= _RESOLUTION * params.torque_constant:
        current = torque_limit / params.torque_constant
        _push_write(frames, clock, params, names, Property.CURRENT_LIMIT, FrameClass.SETUP, current)
    if not abs(request.velocity_limit - request.sent_velocity_limit) <= _RESOLUTION * math.tau:
        _push_write(
            frames, clock, params, names, Property.VELOCITY_LIMIT, FrameClass.SETUP, request.velocity_limit / math.tau
        )


def _push_status_batch(frames: Queue, clock: Clock, params: AxisParameters, state: PollTimers, names: Values) -> None:
    tag = FIRST_STATUS_TAG + 2 * int(state.slow_polls - 1) % (FIRST_PARAMETER_TAG - FIRST_STATUS_TAG)
    _push_short(frames, clock, params, Kind.TAG, FrameClass.QUERY, MOTION, float(tag))
    for place in range(STATUS_READS):
        row = place + (tag % TAGS_PER_ROUND // 2 if place == STATUS_READS - 1 else 0)
        frame = _begin_line(frames, clock, params, Kind.READ + row, FrameClass.QUERY, READ)
        _put_name(frame, names, row)
        _end_line(frame)
    _push_short(frames, clock, params, Kind.TAG, FrameClass.QUERY, MOTION, tag + 1.0)


@block
def encode(
    request: EncoderInputs,
    _: Record,
    params: _EncoderParameters,
    state: PollTimers,
    clock: Clock,
    frames: Queue,
    names: Values,
) -> None:
    if request.activity == Activity.SILENT:
        return
    role = frame_class_of(request.activity)
    if request.activity == Activity.DISABLE:
        _push_write(frames, clock, params, names, Property.REQUESTED_STATE, role, float(AxisState.IDLE))
    if request.activity >= Activity.BRAKE:
        _push_setpoint(frames, clock, params, role, Mode.VELOCITY, 0.0, 0.0, 0.0)
    if request.activity == Activity.DISABLE:  # an idle drive still runs its velocity loop, and would trip a spinout
        _push_setpoint(frames, clock, params, role, Mode.TORQUE, 0.0, 0.0, 0.0)
    if request.activity == Activity.BRAKE and request.sent_mode != Mode.VELOCITY:
        _push_write(frames, clock, params, names, Property.INPUT_MODE, role, float(PASSTHROUGH))
    if request.activity >= Activity.COMMAND and not request.keeps_limits:
        _push_limits(request, frames, clock, params, names)
    if request.activity == Activity.COMMAND or request.activity == Activity.HOLD:
        _push_setpoint(frames, clock, params, role, request.mode, request.position, request.velocity, request.torque)
    elif request.activity == Activity.ZERO_TORQUE:
        _push_setpoint(frames, clock, params, role, Mode.TORQUE, 0.0, 0.0, 0.0)
    elif request.activity == Activity.KEEPALIVE:
        _push_short(frames, clock, params, Kind.KEEPALIVE, role, KEEPALIVE, params.motor)
    if is_poll_due(state, params.poll_every):
        _push_short(frames, clock, params, Kind.MOTION, FrameClass.QUERY, MOTION, params.motor)
    if is_slow_poll_due(state, params.status_period_s, clock):
        _push_status_batch(frames, clock, params, state, names)


def _decode_property(
    row: int, value: float, length: int, drive: Feedback, params: AxisParameters, state: _DecoderState, clock: Clock
) -> None:
    is_word = 0.0 <= value < 2.0**32
    if row == Property.STATE and is_word:
        drive.state, drive.status_time = state_of(value), clock.now_s
    elif row == Property.ERROR and is_word:
        state.axis_error = value
    elif row == Property.ERROR_DETAIL and is_word:
        state.motor_error = value if length < MAX_VALUE_LENGTH else 0.0  # digits may have been cut off
    elif row == Property.CURRENT:
        current_a = 0.0 if drive.state == State.IDLE else value * params.motor_direction  # stale while idle
        store_current(drive, current_a, params.torque_constant, clock)
    elif row == Property.TEMPERATURE:
        drive.temperature = value
    elif row == Property.BUS_VOLTAGE:
        drive.bus_voltage = value


@block
def decode_feedback(
    _: Record, drive: Feedback, params: AxisParameters, state: _DecoderState, clock: Clock, frames: Queue
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        row = frame.id - Kind.READ
        if frame.id != Kind.MOTION and not 0 <= row <= STATUS_READS:
            continue
        length = checked_length(frame)
        first, end = read_number(frame, 0, length)
        second = math.nan
        if frame.id == Kind.MOTION:
            second, end = read_number(frame, end, length)
        if length < 0 or end != length:
            continue
        frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK
        if frame.id == Kind.MOTION:
            drive.position, drive.velocity, drive.motion_time = first * math.tau, second * math.tau, clock.now_s
        else:
            _decode_property(row, first, length, drive, params, state, clock)
    store_error(drive, error_code(int(state.axis_error), int(state.motor_error), 0, 0), AxisError.WATCHDOG)


def apply_setpoint(frame: Frame, start: int, length: int, drive: Command) -> bool:
    """Apply the values of a c, v or p line, which begin at `start`. Return False if there are none."""
    letter = character(frame, 0)
    mode = 3 if letter == POSITION else 2 if letter == VELOCITY else 1  # a `Mode`, and also the number of values
    for remaining in range(mode, 0, -1):
        value, start = read_number(frame, start, length)
        if start < 0:
            return remaining < mode
        drive.mode = mode
        if remaining == 3:
            drive.position = value * math.tau
        elif remaining == 2:
            drive.velocity = value * math.tau
        else:
            drive.torque = value
    return True


@block
def decode_commands(_i: Record, sent: Sent, params: AxisParameters, _s: Record, clock: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        is_command = frame.id == Kind.SETPOINT or frame.id == Kind.KEEPALIVE or frame.id >= Kind.WRITE
        if not is_command or frame.disposition == Disposition.UNSENT:
            continue
        length = checked_length(frame)
        values = find(frame, SPACE, 2, length)
        if frame.id >= Kind.WRITE:
            value = read_number(frame, values, length)[0]
            apply_write(frame.id - Kind.WRITE, value, params.torque_constant, sent)
            if frame.id - Kind.WRITE == Property.REQUESTED_STATE:
                sent.enabled = value == AxisState.CLOSED_LOOP
        elif frame.id == Kind.KEEPALIVE or apply_setpoint(frame, values, length, sent):
            sent.fed_time = clock.now_s
