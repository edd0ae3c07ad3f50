"""The CANSimple encoder and decoders. ODrive's control modes have the same numbers as `Mode`."""

import math

from twinrig.drivers.odrive.protocol import (
    BROADCAST_NODE,
    COMMANDS_PER_NODE,
    CURRENT_MARGIN_A,
    FEED_FORWARD_STEP,
    PASSTHROUGH,
    AxisState,
    Command,
    Error,
)
from twinrig.sdk import (
    Activity,
    Clock,
    Disposition,
    EncoderInputs,
    Feedback,
    Flag,
    Frame,
    FrameClass,
    Mode,
    PollTimers,
    Queue,
    Record,
    Sent,
    State,
    block,
    clamp,
    frame_at,
    frame_class_of,
    get_float32,
    get_signed,
    get_unsigned,
    is_poll_due,
    is_slow_poll_due,
    push_frame,
    put_float32,
    put_integer,
    store_current,
    store_error,
)
from twinrig.sdk import Command as AxisCommand

SLOW_POLL_S = 0.01  # the errors, temperatures and bus voltage are polled in rotation at this interval
_SLOW_POLLS = (int(Command.GET_ERROR), int(Command.GET_TEMPERATURE), int(Command.GET_BUS_VOLTAGE_CURRENT))
_LIMIT_STEP_S = 0.002  # two time constants of the default current loop
_FLOAT32_TOLERANCE = 1e-6


class AxisParameters(Record):
    axis: float
    node: float
    torque_constant: float
    motor_direction: float


class EncoderParameters(AxisParameters):
    poll_every: float


class CommandDecoderParameters(AxisParameters):
    has_broadcast: float


class LastCurrent(Record):
    reported_a: float = math.nan


class _DecoderState(LastCurrent):
    heartbeat_error: float
    active_errors: float
    disarm_reason: float


def command_of(frame: Frame, node: float) -> int:
    """Return the command id of a frame from or to `node`, or -1 for any other frame."""
    if frame.id // COMMANDS_PER_NODE != node or frame.flags & Flag.EXTENDED:
        return -1
    return int(frame.id % COMMANDS_PER_NODE)


def command_to(frame: Frame, node: float, has_broadcast: float) -> int:
    """Return the command id of a frame that is addressed to `node` or broadcast, or -1 for any other frame."""
    return max(command_of(frame, node), command_of(frame, BROADCAST_NODE) if has_broadcast else -1)


def push(frames: Queue, clock: Clock, params: AxisParameters, command: int, length: int, role: int) -> Frame:
    return push_frame(frames, clock.now_ns, int(params.node) * COMMANDS_PER_NODE + command, length, role, params.axis)


def push_floats(
    frames: Queue, clock: Clock, params: AxisParameters, command: int, role: int, first: float, second: float
) -> None:
    frame = push(frames, clock, params, command, 8, role)
    put_float32(frame, 0, first)
    put_float32(frame, 4, second)


def push_integers(
    frames: Queue, clock: Clock, params: AxisParameters, command: int, role: int, first: int, second: int
) -> None:
    frame = push(frames, clock, params, command, 8, role)
    put_integer(frame, 0, 4, first)
    put_integer(frame, 4, 4, second)


def _push_mode(frames: Queue, clock: Clock, params: AxisParameters, role: int, mode: int) -> None:
    push_integers(frames, clock, params, Command.SET_CONTROLLER_MODE, role, mode, PASSTHROUGH)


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
    if mode == Mode.POSITION:
        frame = push(frames, clock, params, Command.SET_INPUT_POS, 8, role)
        put_float32(frame, 0, position / math.tau)
        put_integer(frame, 4, 2, round(clamp(velocity / math.tau / FEED_FORWARD_STEP, -32768.0, 32767.0)))
        put_integer(frame, 6, 2, round(clamp(torque / FEED_FORWARD_STEP, -32768.0, 32767.0)))
    elif mode == Mode.VELOCITY:
        push_floats(frames, clock, params, Command.SET_INPUT_VEL, role, velocity / math.tau, torque)
    else:
        push_floats(frames, clock, params, Command.SET_INPUT_TORQUE, role, torque, 0.0)


def next_torque_limit(request: EncoderInputs, torque_constant: float, dt_s: float) -> float:
    """Return the torque limit to send in this tick.

    A drive disarms when its current is far above the limit, so the limit falls in steps that the current can follow.
    """
    half_margin = CURRENT_MARGIN_A / 2 * torque_constant
    if request.drive_state != State.ENABLED or not request.torque_limit < request.sent_torque_limit:
        return float(request.torque_limit)
    stepped = request.sent_torque_limit - half_margin * min(dt_s / _LIMIT_STEP_S, 1.0)
    measured = abs(request.drive_torque) - half_margin if math.isfinite(request.drive_torque) else 0.0
    return float(max(request.torque_limit, stepped, min(measured, request.sent_torque_limit)))


def _differs(requested: float, sent: float) -> bool:
    return not abs(requested - sent) <= _FLOAT32_TOLERANCE * abs(requested)


@block
def encode(
    request: EncoderInputs, _: Record, params: EncoderParameters, state: PollTimers, clock: Clock, frames: Queue
) -> None:
    if request.activity != Activity.SILENT and push_commands_and_polls(request, params, state, clock, frames):
        push_poll(frames, clock, params, _SLOW_POLLS[int(state.slow_polls) % len(_SLOW_POLLS)])


def push_commands_and_polls(
    request: EncoderInputs, params: EncoderParameters, state: PollTimers, clock: Clock, frames: Queue
) -> bool:
    """Push the frames that firmware 0.5 and 0.6 have in common. Return True if a slow poll is due."""
    role = frame_class_of(request.activity)
    sends_command = request.activity == Activity.COMMAND or request.activity == Activity.HOLD
    if request.activity == Activity.DISABLE:
        push_integers(frames, clock, params, Command.SET_AXIS_STATE, role, AxisState.IDLE, 0)
        # Torque mode first: an idle 0.5 drive still runs its velocity loop, and a zero setpoint would trip a spinout.
        _push_mode(frames, clock, params, role, Mode.TORQUE)
        _push_setpoint(frames, clock, params, role, Mode.VELOCITY, 0.0, 0.0, 0.0)  # zeroes the torque input too
    elif request.activity == Activity.BRAKE:
        _push_setpoint(frames, clock, params, role, Mode.VELOCITY, 0.0, 0.0, 0.0)
        _push_mode(frames, clock, params, role, Mode.VELOCITY)
        push_poll(frames, clock, params, Command.GET_BUS_VOLTAGE_CURRENT)
    elif sends_command:
        if request.mode != request.sent_mode:
            # Overwrite the old setpoint before the mode changes, since a fault may drop the first new setpoint.
            _push_setpoint(frames, clock, params, FrameClass.SETUP, request.mode, request.drive_position, 0.0, 0.0)
            _push_mode(frames, clock, params, FrameClass.SETUP, int(request.mode))
    elif request.activity != Activity.POLL:
        _push_setpoint(frames, clock, params, role, Mode.TORQUE, 0.0, 0.0, 0.0)
    torque_limit = next_torque_limit(request, params.torque_constant, clock.dt_s)
    changed = _differs(torque_limit, request.sent_torque_limit) or _differs(
        request.velocity_limit, request.sent_velocity_limit
    )
    if request.activity >= Activity.COMMAND and changed and not request.keeps_limits:
        current = torque_limit / params.torque_constant
        push_floats(
            frames, clock, params, Command.SET_LIMITS, FrameClass.SETUP, request.velocity_limit / math.tau, current
        )
    if sends_command:
        _push_setpoint(frames, clock, params, role, request.mode, request.position, request.velocity, request.torque)
    if is_poll_due(state, params.poll_every):
        push_poll(frames, clock, params, Command.GET_ENCODER_ESTIMATES)
        push_poll(frames, clock, params, Command.GET_IQ)
    return is_slow_poll_due(state, SLOW_POLL_S, clock)


def push_poll(frames: Queue, clock: Clock, params: AxisParameters, command: int) -> None:
    """Push a poll as a remote frame, which all firmware versions reply to."""
    push(frames, clock, params, command, 0, FrameClass.POLL).flags = Flag.REMOTE


def state_of(reported: float) -> int:
    return (
        State.IDLE if reported == AxisState.IDLE else State.ENABLED if reported == AxisState.CLOSED_LOOP else State.BUSY
    )


def decode_current(
    reported_a: float, drive: Feedback, params: AxisParameters, state: LastCurrent, clock: Clock
) -> None:
    """Store a current reading.

    An idle drive repeats its last measurement, so an unchanged value counts as 0 A. A changed one is always real.
    """
    is_stale = drive.state != State.ENABLED and not abs(reported_a - state.reported_a) > 0.0
    state.reported_a = reported_a
    store_current(drive, 0.0 if is_stale else reported_a * params.motor_direction, params.torque_constant, clock)


@block
def decode_feedback(
    _: Record, drive: Feedback, params: AxisParameters, state: _DecoderState, clock: Clock, frames: Queue
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        command = command_of(frame, params.node)
        if command < 0 or frame.length < (7 if command == Command.HEARTBEAT else 8):
            continue
        frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK
        if command == Command.GET_ENCODER_ESTIMATES:
            drive.position, drive.velocity = get_float32(frame, 0) * math.tau, get_float32(frame, 4) * math.tau
            drive.motion_time = clock.now_s
        elif command == Command.GET_IQ:
            decode_current(get_float32(frame, 4), drive, params, state, clock)
        elif command == Command.HEARTBEAT:
            state.heartbeat_error = get_unsigned(frame, 0, 4)
            drive.state, drive.status_time = state_of(get_unsigned(frame, 4, 1)), clock.now_s
        elif command == Command.GET_ERROR:
            state.active_errors, state.disarm_reason = get_unsigned(frame, 0, 4), get_unsigned(frame, 4, 4)
        elif command == Command.GET_TEMPERATURE:
            inverter, motor = get_float32(frame, 0), get_float32(frame, 4)  # NaN with no thermistor on the motor
            drive.temperature = motor if motor > inverter else inverter
        elif command == Command.GET_BUS_VOLTAGE_CURRENT:
            drive.bus_voltage = get_float32(frame, 0)
        else:
            frame.role = FrameClass.OTHER
    # ODrive does not document which errors latch in which field, so all three are combined.
    error = int(state.heartbeat_error) | int(state.active_errors)
    error |= int(state.disarm_reason) if drive.state != State.ENABLED else 0
    store_error(drive, error, Error.WATCHDOG)


def apply_command(frame: Frame, command: int, torque_constant: float, drive: AxisCommand) -> bool:
    """Apply a setpoint, mode or limits frame to `drive`. Return True if it was a setpoint."""
    if frame.length < (4 if command == Command.SET_INPUT_TORQUE else 8):
        return False
    if command == Command.SET_INPUT_TORQUE:
        drive.torque = get_float32(frame, 0)
    elif command == Command.SET_INPUT_VEL:
        drive.velocity, drive.torque = get_float32(frame, 0) * math.tau, get_float32(frame, 4)
    elif command == Command.SET_INPUT_POS:
        drive.position = get_float32(frame, 0) * math.tau
        drive.velocity = get_signed(frame, 4, 2) * FEED_FORWARD_STEP * math.tau
        drive.torque = get_signed(frame, 6, 2) * FEED_FORWARD_STEP
    elif command == Command.SET_CONTROLLER_MODE:
        drive.mode = get_unsigned(frame, 0, 4)
    elif command == Command.SET_LIMITS:
        drive.velocity_limit = get_float32(frame, 0) * math.tau
        drive.torque_limit = get_float32(frame, 4) * torque_constant
    return Command.SET_INPUT_POS <= command <= Command.SET_INPUT_TORQUE


@block
def decode_commands(
    _i: Record, sent: Sent, params: CommandDecoderParameters, _s: Record, clock: Clock, frames: Queue
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        command = command_to(frame, params.node, params.has_broadcast)
        if frame.disposition == Disposition.UNSENT:
            continue
        if apply_command(frame, command, params.torque_constant, sent):
            sent.fed_time = clock.now_s
        elif command == Command.SET_AXIS_STATE:
            sent.enabled = get_unsigned(frame, 0, 4) == AxisState.CLOSED_LOOP
