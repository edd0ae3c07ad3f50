"""The compiled half of the CANSimple driver. Its control modes have the same numbers as `Mode`."""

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
from twinrig.loop.axis import ENCODER_INPUTS, FEEDBACK, SENT, Activity, ErrorKind, Mode, State
from twinrig.loop.block import block, clamp
from twinrig.loop.io.frames import (
    Disposition,
    Flag,
    Frame,
    FrameClass,
    Queue,
    frame_at,
    get_float32,
    get_signed,
    get_unsigned,
    push_frame,
    put_float32,
    put_integer,
)
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock

SLOW_POLL_S = 0.01  # errors, temperatures and the supply take turns at this interval
_SLOW_POLLS = (int(Command.GET_ERROR), int(Command.GET_TEMPERATURE), int(Command.GET_BUS_VOLTAGE_CURRENT))
PARAMETERS = ("axis", "node", "torque_constant", "motor_direction")
POLLING_STATE = ("ticks", "slow_poll_s", "slow_polls")
_LIMIT_STEP_S = 0.002  # two time constants of the factory's current loop
_SAME = 1e-6  # the wire rounds to 32 bits


def command_of(frame: Frame, node: float) -> int:
    """The command of a frame from or to that node, or -1."""
    if frame.id // COMMANDS_PER_NODE != node or frame.flags & Flag.EXTENDED:
        return -1
    return int(frame.id % COMMANDS_PER_NODE)


def command_to(frame: Frame, own: Struct) -> int:
    """The command of a frame that this drive obeys, or -1."""
    return max(command_of(frame, own.node), command_of(frame, BROADCAST_NODE) if own.has_broadcast else -1)


def push(frames: Queue, clock: Clock, own: Struct, command: int, length: int, role: int) -> Struct:
    return push_frame(frames, clock.now_ns, int(own.node) * COMMANDS_PER_NODE + command, length, role, own.axis)


def push_floats(frames: Queue, clock: Clock, own: Struct, command: int, role: int, first: float, second: float) -> None:
    frame = push(frames, clock, own, command, 8, role)
    put_float32(frame, 0, first)
    put_float32(frame, 4, second)


def push_integers(frames: Queue, clock: Clock, own: Struct, command: int, role: int, first: int, second: int) -> None:
    frame = push(frames, clock, own, command, 8, role)
    put_integer(frame, 0, 4, first)
    put_integer(frame, 4, 4, second)


def _push_setpoint(
    frames: Queue, clock: Clock, own: Struct, role: int, mode: float, position: float, velocity: float, torque: float
) -> None:
    if mode == Mode.POSITION:
        frame = push(frames, clock, own, Command.SET_INPUT_POS, 8, role)
        put_float32(frame, 0, position / math.tau)
        put_integer(frame, 4, 2, round(clamp(velocity / math.tau / FEED_FORWARD_STEP, -32768.0, 32767.0)))
        put_integer(frame, 6, 2, round(clamp(torque / FEED_FORWARD_STEP, -32768.0, 32767.0)))
    elif mode == Mode.VELOCITY:
        push_floats(frames, clock, own, Command.SET_INPUT_VEL, role, velocity / math.tau, torque)
    else:
        push_floats(frames, clock, own, Command.SET_INPUT_TORQUE, role, torque, 0.0)


def next_torque_limit(asked: Struct, torque_constant: float, dt_s: float) -> float:
    """Lower a limit in steps that the current can follow, since a drive disarms when its current is far above it."""
    half_margin = CURRENT_MARGIN_A / 2 * torque_constant
    if asked.drive_state != State.ENABLED or not asked.torque_limit < asked.sent_torque_limit:
        return float(asked.torque_limit)
    stepped = asked.sent_torque_limit - half_margin * min(dt_s / _LIMIT_STEP_S, 1.0)
    measured = abs(asked.drive_torque) - half_margin if math.isfinite(asked.drive_torque) else 0.0
    return float(max(asked.torque_limit, stepped, min(measured, asked.sent_torque_limit)))


def _differs(asked: float, sent: float) -> bool:
    return not abs(asked - sent) <= _SAME * abs(asked)


@block(reads=ENCODER_INPUTS, parameters=[*PARAMETERS, "poll_every"], state=POLLING_STATE, memories=[Queue])
def encode(asked: Struct, _: Record, own: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    if asked.activity != Activity.SILENT and push_commands_and_polls(asked, own, state, clock, frames):
        push_poll(frames, clock, own, _SLOW_POLLS[int(state.slow_polls) % len(_SLOW_POLLS)])


def push_commands_and_polls(asked: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue) -> bool:
    """All that is the same in 0.5 and 0.6. True if a slow poll is due."""
    role = FrameClass.SETPOINT if asked.activity == Activity.COMMAND else FrameClass.STOP
    sends_command = asked.activity == Activity.COMMAND or asked.activity == Activity.HOLD
    if asked.activity == Activity.DISABLE:
        push_integers(frames, clock, own, Command.SET_AXIS_STATE, FrameClass.STOP, AxisState.IDLE, 0)
        # Torque mode first: an idle 0.5 still runs its speed loop, and would take a zero speed for a spin-out.
        push_integers(frames, clock, own, Command.SET_CONTROLLER_MODE, FrameClass.STOP, Mode.TORQUE, PASSTHROUGH)
        _push_setpoint(frames, clock, own, FrameClass.STOP, Mode.VELOCITY, 0.0, 0.0, 0.0)  # zeroes the torque input too
    elif asked.activity == Activity.BRAKE:
        _push_setpoint(frames, clock, own, FrameClass.STOP, Mode.VELOCITY, 0.0, 0.0, 0.0)
        push_integers(frames, clock, own, Command.SET_CONTROLLER_MODE, FrameClass.STOP, Mode.VELOCITY, PASSTHROUGH)
        push_poll(frames, clock, own, Command.GET_BUS_VOLTAGE_CURRENT)
    elif sends_command:
        if asked.mode != asked.sent_mode:
            # The new mode must not find an old target, even if a fault takes the first setpoint.
            _push_setpoint(frames, clock, own, FrameClass.SETUP, asked.mode, asked.drive_position, 0.0, 0.0)
            push_integers(
                frames, clock, own, Command.SET_CONTROLLER_MODE, FrameClass.SETUP, int(asked.mode), PASSTHROUGH
            )
    elif asked.activity != Activity.POLL:
        _push_setpoint(frames, clock, own, FrameClass.SETUP, Mode.TORQUE, 0.0, 0.0, 0.0)
    torque_limit = next_torque_limit(asked, own.torque_constant, clock.dt_s)
    changed = _differs(torque_limit, asked.sent_torque_limit) or _differs(
        asked.velocity_limit, asked.sent_velocity_limit
    )
    if asked.activity >= Activity.COMMAND and changed and not asked.keeps_limits:
        current = torque_limit / own.torque_constant
        push_floats(frames, clock, own, Command.SET_LIMITS, FrameClass.SETUP, asked.velocity_limit / math.tau, current)
    if sends_command:
        _push_setpoint(frames, clock, own, role, asked.mode, asked.position, asked.velocity, asked.torque)
    state.ticks += 1
    if state.ticks >= own.poll_every:
        state.ticks = 0.0
        push_poll(frames, clock, own, Command.GET_ENCODER_ESTIMATES)
        push_poll(frames, clock, own, Command.GET_IQ)
    if clock.now_s >= state.slow_poll_s:
        state.slow_poll_s = clock.now_s + SLOW_POLL_S - 1e-9
        state.slow_polls += 1
        return True
    return False


def push_poll(frames: Queue, clock: Clock, own: Struct, command: int) -> None:
    """As a remote frame, which every firmware answers."""
    push(frames, clock, own, command, 0, FrameClass.POLL).flags = Flag.REMOTE


def state_of(reported: float) -> int:
    return (
        State.IDLE if reported == AxisState.IDLE else State.ENABLED if reported == AxisState.CLOSED_LOOP else State.BUSY
    )


def take_current(reported_a: float, drive: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    """An idle drive repeats the last current that it measured. One that changes is real, whatever its state."""
    is_stale = drive.state != State.ENABLED and not abs(reported_a - state.reported_a) > 0.0
    state.reported_a, drive.current = reported_a, 0.0 if is_stale else reported_a * own.motor_direction
    drive.torque, drive.torque_time = drive.current * own.torque_constant, clock.now_s


@block(
    writes=FEEDBACK,
    parameters=PARAMETERS,
    state={"heartbeat_error": 0.0, "active_errors": 0.0, "disarm_reason": 0.0, "reported_a": math.nan},
    memories=[Queue],
)
def decode_feedback(_: Record, drive: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        command = command_of(frame, own.node)
        if command < 0 or frame.length < (7 if command == Command.HEARTBEAT else 8):
            continue
        frame.axis, frame.role = int(own.axis), FrameClass.FEEDBACK
        if command == Command.GET_ENCODER_ESTIMATES:
            drive.position, drive.velocity = get_float32(frame, 0) * math.tau, get_float32(frame, 4) * math.tau
            drive.motion_time = clock.now_s
        elif command == Command.GET_IQ:
            take_current(get_float32(frame, 4), drive, own, state, clock)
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
    # Which errors latch in which field is not documented, so all three count.
    error = int(state.heartbeat_error) | int(state.active_errors)
    error |= int(state.disarm_reason) if drive.state != State.ENABLED else 0
    drive.error = error
    drive.cause = ErrorKind.NONE if error == 0 else ErrorKind.WATCHDOG if error == Error.WATCHDOG else ErrorKind.FAULT


def obey_setting(frame: Frame, command: int, torque_constant: float, drive: Struct) -> bool:
    """Apply a setpoint, a mode or limits to a record with the fields of `COMMAND`. True if it was a setpoint."""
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


@block(writes=SENT, parameters=[*PARAMETERS, "has_broadcast"], memories=[Queue])
def decode_commands(_i: Record, sent: Struct, own: Struct, _s: Record, clock: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        command = command_to(frame, own)
        if frame.disposition == Disposition.UNSENT:
            continue
        if obey_setting(frame, command, own.torque_constant, sent):
            sent.fed_time = clock.now_s
        elif command == Command.SET_AXIS_STATE:
            sent.enabled = get_unsigned(frame, 0, 4) == AxisState.CLOSED_LOOP
