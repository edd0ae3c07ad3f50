"""The compiled half of the moteus driver. Every mode is the drive's mode 10, the only servo mode with a watchdog.

A command and its query are separate frames, so that a fault on the commands does not blind the harness.
"""

import math

from twinrig.drivers.moteus.protocol import (
    COMMAND_DEFAULTS,
    FIRST_LIMITING_CODE,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    MALFORMED,
    NO_LIMIT,
    POSITION_RANGE_REV,
    READ,
    REPLY,
    REPLY_WANTED,
    WRITE,
    Code,
    DriveMode,
    Register,
    append_byte,
    append_float,
    append_header,
    frame_id,
    id_flags,
    is_addressed_to,
    pad,
    read_subframe,
    read_value,
    size_of,
    wrapped,
)
from twinrig.loop.axis import ENCODER_INPUTS, FEEDBACK, SENT, Activity, ErrorKind, Mode, State
from twinrig.loop.block import block, clamp
from twinrig.loop.io.frames import Disposition, Flag, Frame, FrameClass, Queue, frame_at, push_frame
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock

COMMAND_BYTES, QUERY_BYTES, REPLY_BYTES = 48, 12, 48
EXTRA_SIGNALS = {"limiting": ""}  # the code of whatever holds the torque back, or 0
_PARAMETERS = ("axis", "node", "prefix", "host_node", "bit_rate_switch", "kp", "kd")
_WHOLE_INT8_SCALE = 127
_COUNTER_RANGE_MS = 2.0**32
_LONGEST_WRAP_MS = 3_600_000.0  # a fall of the counter that is a step forward by less than this is its wrap


def _begin(frames: Queue, clock: Clock, own: Struct, role: int) -> Struct:
    identifier = frame_id(int(own.prefix), int(own.host_node), int(own.node)) + REPLY_WANTED * (
        role == FrameClass.QUERY
    )
    frame = push_frame(frames, clock.now_ns, identifier, 0, role, own.axis)
    frame.flags = id_flags(identifier, own.bit_rate_switch != 0.0)
    return frame


def _push_query(frames: Queue, clock: Clock, own: Struct) -> None:
    frame = _begin(frames, clock, own, FrameClass.QUERY)
    append_header(frame, READ, INT8, 1, Register.MODE)
    append_header(frame, READ, FLOAT32, 4, Register.POSITION)
    append_header(frame, READ, INT16, 3, Register.VOLTAGE)
    append_header(frame, READ, INT32, 1, Register.MILLISECONDS)
    append_header(frame, READ, INT16, 1, Register.MOTOR_TEMPERATURE)  # last: firmware that lacks it stops there
    pad(frame)


def _write_stop(frame: Frame, torque_limit: float) -> None:
    append_header(frame, WRITE, INT8, 1, Register.MODE)
    append_byte(frame, DriveMode.STOPPED)
    append_header(frame, WRITE, FLOAT32, 1, Register.TORQUE_LIMIT)
    append_float(frame, torque_limit)
    pad(frame)


def _needs_speed_limit(asked: Struct, state: Struct, dt_s: float) -> bool:
    """The drive covers any position step at the whole limit, so on small steps a limit would make torque pulses."""
    if asked.mode != Mode.POSITION or asked.activity not in (Activity.COMMAND, Activity.HOLD):
        state.planned = asked.drive_position
        return bool(asked.mode == Mode.VELOCITY)
    step, reach = asked.position - state.planned, asked.velocity_limit * dt_s
    state.planned = state.planned + clamp(step, -reach, reach) if abs(step) > reach else asked.position
    return bool(abs(step) > reach)


def _write_command(frame: Frame, asked: Struct, own: Struct, limits_speed: bool) -> None:
    """All of it every time: the drive forgets limits, and takes an omitted position for 0."""
    position, velocity, torque, kp_scale, kd_scale, tuned = math.nan, 0.0, 0.0, 0.0, 0.0, False
    if asked.activity == Activity.BRAKE:
        kd_scale = 1.0  # with no spring, whose anchor may have run far ahead of a shaft that was held back
    elif asked.activity == Activity.ZERO_TORQUE:
        position = asked.drive_position  # so that the spring is slack when the run switches it on
    elif asked.mode == Mode.IMPEDANCE:
        position, velocity, torque = asked.position, asked.velocity, asked.torque
        kp_scale, kd_scale = asked.kp / own.kp, asked.kd / own.kd
    elif asked.mode == Mode.VELOCITY or asked.mode == Mode.POSITION:
        position = asked.position if asked.mode == Mode.POSITION else math.nan
        velocity, torque, kp_scale, kd_scale, tuned = asked.velocity, asked.torque, 1.0, 1.0, True
    else:
        torque = asked.torque
    append_header(frame, WRITE, INT8, 1, Register.MODE)
    append_byte(frame, DriveMode.POSITION)
    append_header(frame, WRITE, FLOAT32, 6, Register.SET_POSITION)
    for value in (wrapped(position / math.tau), velocity / math.tau, torque, kp_scale, kd_scale, asked.torque_limit):
        append_float(frame, value)
    # Either limit makes the drive plan a trajectory to the position, which would distort an impedance.
    append_header(frame, WRITE, FLOAT32, 2, Register.VELOCITY_LIMIT)
    append_float(frame, asked.velocity_limit / math.tau if tuned and limits_speed else NO_LIMIT)
    append_float(frame, NO_LIMIT)
    append_header(frame, WRITE, INT8, 1, Register.INTEGRAL_SCALE)
    append_byte(frame, _WHOLE_INT8_SCALE * tuned)
    pad(frame)


@block(reads=ENCODER_INPUTS, parameters=[*_PARAMETERS, "poll_every"], state=["ticks", "planned"], memories=[Queue])
def encode(asked: Struct, _: Record, own: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    if asked.activity == Activity.SILENT:
        return
    limits_speed = _needs_speed_limit(asked, state, clock.dt_s)
    if asked.activity == Activity.DISABLE:
        _write_stop(_begin(frames, clock, own, FrameClass.STOP), asked.torque_limit)
    elif asked.activity == Activity.ZERO_TORQUE:
        _write_command(_begin(frames, clock, own, FrameClass.SETUP), asked, own, limits_speed)
    elif asked.activity >= Activity.COMMAND and asked.drive_state == State.ENABLED:  # any command would arm it
        role = FrameClass.SETPOINT if asked.activity == Activity.COMMAND else FrameClass.STOP
        _write_command(_begin(frames, clock, own, role), asked, own, limits_speed)
    state.ticks += 1
    if state.ticks >= own.poll_every or asked.drive_state == State.UNKNOWN:
        state.ticks = 0.0
        _push_query(frames, clock, own)


def _is_well_formed(frame: Frame) -> bool:
    offset = 0
    while offset < frame.length:
        operation, _, _, _, _, offset = read_subframe(frame, offset)
        if operation in (MALFORMED, WRITE, READ):
            return False
    return True


def _note_status(drive: Struct, mode: float, code: float) -> None:
    """The mode says whether all is well. A code alone does not: a timeout has none, and healthy limiting has one."""
    if mode == DriveMode.STOPPED or mode == DriveMode.FAULT:
        drive.state = State.IDLE
    else:  # in a timeout it may still be driving the motor
        drive.state = State.ENABLED if mode == DriveMode.POSITION else State.BUSY
    drive.error, drive.cause = 0.0, ErrorKind.NONE
    if mode == DriveMode.FAULT:
        drive.error, drive.cause = code if math.isfinite(code) else 0.0, ErrorKind.FAULT
    elif mode == DriveMode.TIMEOUT:
        drive.error, drive.cause = Code.TIMEOUT, ErrorKind.WATCHDOG
    drive.limiting = code if code >= FIRST_LIMITING_CODE else 0.0


def _note_uptime(drive: Struct, state: Struct, counter: float) -> None:
    """The only sign of a reboot."""
    uptime_ms = counter % _COUNTER_RANGE_MS
    if 0.0 < state.uptime_ms - uptime_ms < _COUNTER_RANGE_MS - _LONGEST_WRAP_MS:
        drive.reboots += 1
        drive.position, state.wraps = drive.position - state.wraps * POSITION_RANGE_REV * math.tau, 0.0
    state.uptime_ms = uptime_ms


def _unwrap(position_rev: float, state: Struct) -> float:
    step = position_rev - state.position_rev
    if abs(step) > 0.9 * POSITION_RANGE_REV:  # a smaller jump is the drive being zeroed
        state.wraps -= math.copysign(1.0, step)
    state.position_rev = position_rev
    return float(position_rev + state.wraps * POSITION_RANGE_REV)


def _read_reply(frame: Frame, drive: Struct, state: Struct, now_s: float) -> bool:
    """Whether it held readback."""
    mode, code, board, motor, motion, offset = math.nan, 0.0, math.nan, 0.0, 0, 0
    while offset < frame.length:
        operation, kind, count, first, start, offset = read_subframe(frame, offset)
        for register in range(first, first + count if operation == REPLY else first):
            value = read_value(frame, start + (register - first) * size_of(kind), kind, register)
            if register == Register.MODE:
                mode = value
            elif register == Register.POSITION:
                drive.position, motion = _unwrap(value, state) * math.tau, motion | 1
            elif register == Register.VELOCITY:
                drive.velocity, motion = value * math.tau, motion | 2
            elif register == Register.TORQUE:
                drive.torque, drive.torque_time = value, now_s
            elif register == Register.Q_CURRENT:
                drive.current = value
            elif register == Register.VOLTAGE:
                drive.bus_voltage = value
            elif register == Register.BOARD_TEMPERATURE:
                drive.temperature = board = value
            elif register == Register.MOTOR_TEMPERATURE:
                motor = value
            elif register == Register.FAULT:
                code = value
            elif register == Register.MILLISECONDS and kind == INT32:
                _note_uptime(drive, state, value)
    if motor != 0.0 and motor > board:  # 0 is what a drive with no thermistor reports
        drive.temperature = motor
    if motion == 3:
        drive.motion_time = now_s
    if not math.isnan(mode):
        _note_status(drive, mode, code)
        drive.status_time = now_s
    return motion != 0 or not math.isnan(mode)


@block(
    writes=[*FEEDBACK, *EXTRA_SIGNALS],
    parameters=_PARAMETERS,
    state=["uptime_ms", "position_rev", "wraps"],
    memories=[Queue],
)
def decode_feedback(_: Record, drive: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    identifier = frame_id(int(own.prefix), int(own.node), int(own.host_node))
    for index in range(frames.count):
        frame = frame_at(frames, index)
        is_reply = frame.id == identifier and not frame.flags & Flag.REMOTE and _is_well_formed(frame)
        if is_reply and _read_reply(frame, drive, state, clock.now_s):
            frame.axis, frame.role = int(own.axis), FrameClass.FEEDBACK


def _note_write(sent: Struct, state: Struct, register: int, value: float) -> None:
    if register == Register.SET_POSITION:
        state.has_position = math.isfinite(value)
        sent.position = value * math.tau if state.has_position else 0.0
    elif register == Register.SET_VELOCITY:
        sent.velocity = value * math.tau
    elif register == Register.FEED_FORWARD:
        sent.torque = value
    elif register == Register.KP_SCALE:
        state.kp_scale = value
    elif register == Register.KD_SCALE:
        state.kd_scale = value
    elif register == Register.TORQUE_LIMIT:
        sent.torque_limit = value
    elif register == Register.VELOCITY_LIMIT:
        sent.velocity_limit = value * math.tau if value >= 0.0 else math.inf
    elif register == Register.INTEGRAL_SCALE:
        state.integral_scale = value


@block(
    writes=SENT,
    parameters=_PARAMETERS,
    state=["has_position", "kp_scale", "kd_scale", "integral_scale"],
    memories=[Queue],
)
def decode_commands(_: Record, sent: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if not is_addressed_to(frame, own.prefix, own.node) or frame.disposition == Disposition.UNSENT:
            continue
        offset, is_command = 0, False
        while offset < frame.length:
            operation, kind, count, first, start, offset = read_subframe(frame, offset)
            for register in range(first, first + count if operation == WRITE else first):
                value = read_value(frame, start + (register - first) * size_of(kind), kind, register)
                if register == Register.MODE:
                    is_command, sent.enabled, sent.fed_time = True, value == DriveMode.POSITION, clock.now_s
                    for reset in range(len(COMMAND_DEFAULTS)):
                        _note_write(sent, state, reset, COMMAND_DEFAULTS[reset])
                elif is_command:
                    _note_write(sent, state, register, value)
        if is_command:
            sent.kp, sent.kd = state.kp_scale * own.kp, state.kd_scale * own.kd
            if not sent.enabled or (state.kp_scale == 0.0 and state.kd_scale == 0.0):
                sent.mode = Mode.TORQUE
            elif not state.has_position:
                sent.mode = Mode.VELOCITY
            else:
                sent.mode = Mode.POSITION if state.integral_scale else Mode.IMPEDANCE
