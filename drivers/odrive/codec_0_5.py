"""The compiled half of the CANSimple driver, where firmware 0.5 differs: its polls and its feedback."""

import math

from twinrig.drivers.odrive.codec import (
    PARAMETERS,
    POLLING_STATE,
    command_of,
    push_commands_and_polls,
    push_poll,
    state_of,
    take_current,
)
from twinrig.drivers.odrive.protocol import Command
from twinrig.drivers.odrive.protocol_0_5 import AxisError, OldCommand, error_code
from twinrig.loop.axis import ENCODER_INPUTS, FEEDBACK, NEVER, Activity, ErrorKind, State
from twinrig.loop.block import block
from twinrig.loop.io.frames import Frame, FrameClass, Queue, frame_at, get_float32, get_signed, get_unsigned, to_signed
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock

EXTRA_SIGNALS = {"motor_error": "", "encoder_error": "", "controller_error": ""}
_SLOW_POLLS = (
    int(OldCommand.GET_MOTOR_ERROR),
    int(OldCommand.GET_CONTROLLER_ERROR),
    int(OldCommand.GET_ENCODER_ERROR),
    int(Command.GET_BUS_VOLTAGE_CURRENT),
)
# Over less time, one count or a late reply would look like motion. Over more, the drive may have restarted.
_COUNTING_S = (0.025, 0.25)


@block(reads=ENCODER_INPUTS, parameters=[*PARAMETERS, "poll_every"], state=POLLING_STATE, memories=[Queue])
def encode(asked: Struct, _: Record, own: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    if asked.activity != Activity.SILENT and push_commands_and_polls(asked, own, state, clock, frames):
        push_poll(frames, clock, own, _SLOW_POLLS[int(state.slow_polls) % len(_SLOW_POLLS)])
        if asked.drive_state != State.ENABLED:
            push_poll(frames, clock, own, OldCommand.GET_ENCODER_COUNT)


def _take_estimates(frame: Frame, drive: Struct, state: Struct, clock: Clock) -> None:
    """From boot until it is first armed, 0.5.6 reports 0 and 0 however fast the shaft turns."""
    state.is_blind = get_unsigned(frame, 0, 8) == 0 and drive.state != State.ENABLED
    drive.position = get_float32(frame, 0) * math.tau
    if not state.is_blind:
        drive.velocity, drive.motion_time, state.counted_s = get_float32(frame, 4) * math.tau, clock.now_s, NEVER


def _take_count(count: int, drive: Struct, own: Struct, state: Struct, clock: Clock) -> None:
    """The speed of a drive with no estimates, so that a coasting shaft is not taken to be at rest."""
    elapsed_s = clock.now_s - state.counted_s
    if not state.is_blind or elapsed_s < _COUNTING_S[0]:
        return
    if elapsed_s <= _COUNTING_S[1]:
        turns = to_signed(count - int(state.count), 32) / own.encoder_cpr
        drive.velocity, drive.motion_time = turns * math.tau / elapsed_s, clock.now_s
    state.count, state.counted_s = count, clock.now_s


def _axis_error(heartbeat: Struct) -> int:
    """0.5.6 also flags each part that has an error."""
    error = get_unsigned(heartbeat, 0, 4) | AxisError.MOTOR_FAILED * (get_unsigned(heartbeat, 5, 1) & 1)
    error |= AxisError.ENCODER_FAILED * (get_unsigned(heartbeat, 6, 1) & 1)
    return error | AxisError.CONTROLLER_FAILED * (get_unsigned(heartbeat, 7, 1) & 1)


@block(
    writes=[*FEEDBACK, *EXTRA_SIGNALS],
    parameters=[*PARAMETERS, "encoder_cpr"],
    state=dict.fromkeys(("axis", "motor", "encoder", "controller", "is_blind", "count"), 0.0)
    | {"counted_s": NEVER, "reported_a": math.nan},
    memories=[Queue],
)
def decode_feedback(_: Record, drive: Struct, own: Struct, state: Struct, clock: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        command = command_of(frame, own.node)
        is_one_word = command in (OldCommand.GET_ENCODER_ERROR, OldCommand.GET_CONTROLLER_ERROR)
        if command < 0 or frame.length < (4 if is_one_word else 8):
            continue
        frame.axis, frame.role = int(own.axis), FrameClass.FEEDBACK
        if command == Command.GET_ENCODER_ESTIMATES:
            _take_estimates(frame, drive, state, clock)
        elif command == Command.GET_IQ:
            take_current(get_float32(frame, 4), drive, own, state, clock)
        elif command == Command.HEARTBEAT:
            state.axis = _axis_error(frame)
            drive.state, drive.status_time = state_of(get_unsigned(frame, 4, 1)), clock.now_s
        elif command == OldCommand.GET_ENCODER_COUNT:
            _take_count(get_signed(frame, 0, 4), drive, own, state, clock)
        elif command == OldCommand.GET_MOTOR_ERROR:
            drive.motor_error = get_unsigned(frame, 0, 4) + get_unsigned(frame, 4, 4) * 2.0**32
            state.motor = get_unsigned(frame, 0, 6)  # all that are defined, and few enough for a float to hold
        elif command == OldCommand.GET_ENCODER_ERROR:
            drive.encoder_error = state.encoder = get_unsigned(frame, 0, 4)
        elif command == OldCommand.GET_CONTROLLER_ERROR:
            drive.controller_error = state.controller = get_unsigned(frame, 0, 4)
        elif command == Command.GET_BUS_VOLTAGE_CURRENT:
            drive.bus_voltage = get_float32(frame, 0)
        else:
            frame.role = FrameClass.OTHER
    error = error_code(int(state.axis), int(state.motor), int(state.encoder), int(state.controller))
    drive.error = error
    drive.cause = (
        ErrorKind.NONE if error == 0 else ErrorKind.WATCHDOG if error == AxisError.WATCHDOG else ErrorKind.FAULT
    )
