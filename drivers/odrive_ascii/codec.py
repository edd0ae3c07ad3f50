"""The compiled half of the ASCII driver."""

import math

from twinrig.drivers.links.hex_text import LF
from twinrig.drivers.odrive.codec import next_torque_limit, state_of
from twinrig.drivers.odrive.protocol import PASSTHROUGH, AxisState
from twinrig.drivers.odrive.protocol_0_5 import AxisError, error_code
from twinrig.drivers.odrive_ascii.protocol import (
    COLUMNS,
    DECIMALS,
    FIRST_PARAMETER_TAG,
    FIRST_STATUS_TAG,
    LONGEST_VALUE,
    NAME,
    NAME_LENGTH,
    SPACE,
    STATUS_READS,
    TAGS_PER_ROUND,
    Kind,
    Property,
    character,
    checked_length,
    find,
    put_checksum,
    put_digits,
    put_number,
    read_number,
)
from twinrig.loop.axis import ENCODER_INPUTS, FEEDBACK, SENT, Activity, ErrorKind, Mode, State
from twinrig.loop.block import block, values_of
from twinrig.loop.io.frames import Disposition, Frame, FrameClass, Queue, append_byte, frame_at, push_frame
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values

TORQUE, VELOCITY, POSITION, MOTION, KEEPALIVE, READ, WRITE = b"cvpfurw"
_PARAMETERS = ("axis", "motor", "torque_constant", "motor_direction")
_RESOLUTION = 10.0**-DECIMALS


def _begin(frames: Queue, clock: Clock, own: Struct, kind: int, role: int, letter: int) -> Struct:
    frame = push_frame(frames, clock.now_ns, kind, 0, role, own.axis)
    append_byte(frame, letter)
    append_byte(frame, SPACE)
    return frame


def _add(frame: Frame, value: float) -> None:
    append_byte(frame, SPACE)
    put_number(frame, value, False)


def _finish(frame: Frame) -> None:
    put_checksum(frame)
    append_byte(frame, LF)


def _push_short(frames: Queue, clock: Clock, own: Struct, kind: int, role: int, letter: int, number: float) -> None:
    frame = _begin(frames, clock, own, kind, role, letter)
    put_digits(frame, int(number))
    _finish(frame)


def _put_name(frame: Frame, names: Struct, row: int) -> None:
    table, start = values_of(names), row * COLUMNS
    for index in range(int(table[start + NAME_LENGTH])):
        append_byte(frame, int(table[start + NAME + index]))


def _push_write(frames: Queue, clock: Clock, own: Struct, names: Struct, row: int, role: int, value: float) -> None:
    frame = _begin(frames, clock, own, Kind.WRITE + row, role, WRITE)
    _put_name(frame, names, row)
    _add(frame, value)
    _finish(frame)


def _push_setpoint(
    frames: Queue, clock: Clock, own: Struct, role: int, mode: float, position: float, velocity: float, torque: float
) -> None:
    """With every value, since one that is left out keeps its old setting. The line also selects the mode."""
    letter = POSITION if mode == Mode.POSITION else VELOCITY if mode == Mode.VELOCITY else TORQUE
    frame = _begin(frames, clock, own, Kind.SETPOINT, role, letter)
    put_digits(frame, int(own.motor))
    if letter == POSITION:
        _add(frame, position / math.tau)
    if letter != TORQUE:
        _add(frame, velocity / math.tau)
    _add(frame, torque)
    _finish(frame)


def _push_limits(asked: Struct, frames: Queue, clock: Clock, own: Struct, names: Struct) -> None:
    torque_limit = next_torque_limit(asked, own.torque_constant, clock.dt_s)
    if not abs(torque_limit - asked.sent_torque_limit) <= _RESOLUTION * own.torque_constant:
        current = torque_limit / own.torque_constant
        _push_write(frames, clock, own, names, Property.CURRENT_LIMIT, FrameClass.SETUP, current)
    if not abs(asked.velocity_limit - asked.sent_velocity_limit) <= _RESOLUTION * math.tau:
        _push_write(
            frames, clock, own, names, Property.VELOCITY_LIMIT, FrameClass.SETUP, asked.velocity_limit / math.tau
        )


def _push_status_batch(frames: Queue, clock: Clock, own: Struct, state: Struct, names: Struct) -> None:
    tag = FIRST_STATUS_TAG + 2 * int(state.batches) % (FIRST_PARAMETER_TAG - FIRST_STATUS_TAG)
    state.batches += 1
    _push_short(frames, clock, own, Kind.TAG, FrameClass.QUERY, MOTION, float(tag))
    for place in range(STATUS_READS):
        row = place + (tag % TAGS_PER_ROUND // 2 if place == STATUS_READS - 1 else 0)
        frame = _begin(frames, clock, own, Kind.READ + row, FrameClass.QUERY, READ)
        _put_name(frame, names, row)
        _finish(frame)
    _push_short(frames, clock, own, Kind.TAG, FrameClass.QUERY, MOTION, tag + 1.0)


@block(
    reads=ENCODER_INPUTS,
    parameters=[*_PARAMETERS, "poll_every", "status_period_s"],
    state=["ticks", "status_s", "batches"],
    memories=[Queue, Values],
)
def encode(asked: Struct, _: Record, own: Struct, state: Struct, clock: Clock, frames: Queue, names: Struct) -> None:
    if asked.activity == Activity.SILENT:
        return
    if asked.activity == Activity.DISABLE:
        _push_write(frames, clock, own, names, Property.REQUESTED_STATE, FrameClass.STOP, float(AxisState.IDLE))
    if asked.activity >= Activity.BRAKE:
        _push_setpoint(frames, clock, own, FrameClass.STOP, Mode.VELOCITY, 0.0, 0.0, 0.0)
    if asked.activity == Activity.DISABLE:  # an idle drive still runs its speed loop, and would see a spin-out
        _push_setpoint(frames, clock, own, FrameClass.STOP, Mode.TORQUE, 0.0, 0.0, 0.0)
    if asked.activity == Activity.BRAKE and asked.sent_mode != Mode.VELOCITY:
        _push_write(frames, clock, own, names, Property.INPUT_MODE, FrameClass.STOP, float(PASSTHROUGH))
    if asked.activity >= Activity.COMMAND and not asked.keeps_limits:
        _push_limits(asked, frames, clock, own, names)
    if asked.activity == Activity.COMMAND or asked.activity == Activity.HOLD:
        role = FrameClass.SETPOINT if asked.activity == Activity.COMMAND else FrameClass.STOP
        _push_setpoint(frames, clock, own, role, asked.mode, asked.position, asked.velocity, asked.torque)
    elif asked.activity == Activity.ZERO_TORQUE:
        _push_setpoint(frames, clock, own, FrameClass.SETUP, Mode.TORQUE, 0.0, 0.0, 0.0)
    elif asked.activity == Activity.KEEPALIVE:
        _push_short(frames, clock, own, Kind.KEEPALIVE, FrameClass.SETUP, KEEPALIVE, own.motor)
    state.ticks += 1
    if state.ticks >= own.poll_every:
        state.ticks = 0.0
        _push_short(frames, clock, own, Kind.MOTION, FrameClass.QUERY, MOTION, own.motor)
    if clock.now_s >= state.status_s:
        state.status_s = clock.now_s + own.status_period_s - 1e-9
        _push_status_batch(frames, clock, own, state, names)


def _take_reading(row: int, value: float, length: int, drive: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    is_word = 0.0 <= value < 2.0**32
    if row == Property.STATE and is_word:
        drive.state, drive.status_time = state_of(value), clock.now_s
    elif row == Property.ERROR and is_word:
        state.axis_error = value
    elif row == Property.ERROR_DETAIL and is_word:
        state.motor_error = value if length < LONGEST_VALUE else 0.0  # digits may have been cut off
    elif row == Property.CURRENT:
        drive.current = 0.0 if drive.state == State.IDLE else value * own.motor_direction  # idle, it repeats the last
        drive.torque, drive.torque_time = drive.current * own.torque_constant, clock.now_s
    elif row == Property.TEMPERATURE:
        drive.temperature = value
    elif row == Property.BUS_VOLTAGE:
        drive.bus_voltage = value


@block(writes=FEEDBACK, parameters=_PARAMETERS, state=["axis_error", "motor_error"], memories=[Queue])
def decode_feedback(_: Record, drive: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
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
        frame.axis, frame.role = int(own.axis), FrameClass.FEEDBACK
        if frame.id == Kind.MOTION:
            drive.position, drive.velocity, drive.motion_time = first * math.tau, second * math.tau, clock.now_s
        else:
            _take_reading(row, first, length, drive, own, state, clock)
    error = error_code(int(state.axis_error), int(state.motor_error), 0, 0)
    drive.error = error
    drive.cause = (
        ErrorKind.NONE if error == 0 else ErrorKind.WATCHDOG if error == AxisError.WATCHDOG else ErrorKind.FAULT
    )


def obey_setpoint(frame: Frame, start: int, length: int, drive: Struct) -> bool:
    """Apply the values of a c, v or p line, which begin at `start`. False if it has none."""
    letter = character(frame, 0)
    mode = 3 if letter == POSITION else 2 if letter == VELOCITY else 1  # as in `Mode`, and also its count of values
    for left in range(mode, 0, -1):
        value, start = read_number(frame, start, length)
        if start < 0:
            return left < mode
        drive.mode = mode
        if left == 3:
            drive.position = value * math.tau
        elif left == 2:
            drive.velocity = value * math.tau
        else:
            drive.torque = value
    return True


def obey_write(row: int, value: float, torque_constant: float, drive: Struct) -> None:
    if row == Property.VELOCITY_LIMIT:
        drive.velocity_limit = value * math.tau
    elif row == Property.CURRENT_LIMIT:
        drive.torque_limit = value * torque_constant
    elif row == Property.CONTROL_MODE:
        drive.mode = value


@block(writes=SENT, parameters=_PARAMETERS, memories=[Queue])
def decode_commands(_i: Record, sent: Struct, own: Struct, _s: Record, clock: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        is_command = frame.id == Kind.SETPOINT or frame.id == Kind.KEEPALIVE or frame.id >= Kind.WRITE
        if not is_command or frame.disposition == Disposition.UNSENT:
            continue
        length = checked_length(frame)
        values = find(frame, SPACE, 2, length)
        if frame.id >= Kind.WRITE:
            value = read_number(frame, values, length)[0]
            obey_write(frame.id - Kind.WRITE, value, own.torque_constant, sent)
            if frame.id - Kind.WRITE == Property.REQUESTED_STATE:
                sent.enabled = value == AxisState.CLOSED_LOOP
        elif frame.id == Kind.KEEPALIVE or obey_setpoint(frame, values, length, sent):
            sent.fed_time = clock.now_s
