"""The CANSimple encoder and feedback decoder for firmware 0.5, whose polls and replies differ from 0.6's."""

import math

from twinrig.drivers.odrive.codec import (
    AxisParameters,
    EncoderParameters,
    LastCurrent,
    command_of,
    decode_current,
    push_commands_and_polls,
    push_poll,
    state_of,
)
from twinrig.drivers.odrive.protocol import Command
from twinrig.drivers.odrive.protocol_0_5 import AxisError, Command05, error_code
from twinrig.sdk import (
    NEVER,
    Activity,
    Clock,
    EncoderInputs,
    Feedback,
    Frame,
    FrameClass,
    PollTimers,
    Queue,
    Record,
    State,
    block,
    frame_at,
    get_float32,
    get_signed,
    get_unsigned,
    store_error,
    to_signed,
    units_of,
)

_SLOW_POLLS = (
    int(Command05.GET_MOTOR_ERROR),
    int(Command05.GET_CONTROLLER_ERROR),
    int(Command05.GET_ENCODER_ERROR),
    int(Command.GET_BUS_VOLTAGE_CURRENT),
)
# The interval over which speed is derived from encoder counts. Over a shorter one, a single count or a late reply
# would look like motion. Over a longer one, the drive may have rebooted.
_COUNT_INTERVAL_S = (0.025, 0.25)


class _ComponentErrors(Record):
    motor_error: float
    encoder_error: float
    controller_error: float


class _Feedback(Feedback, _ComponentErrors):
    pass


class _DecoderParameters(AxisParameters):
    encoder_cpr: float


class _DecoderState(LastCurrent):
    axis: float  # this and the next three are error words
    motor: float
    encoder: float
    controller: float
    is_blind: float  # 1 while the encoder estimates are not valid
    count: float
    counted_s: float = NEVER


EXTRA_SIGNALS = units_of(_ComponentErrors)


@block
def encode(
    request: EncoderInputs, _: Record, params: EncoderParameters, state: PollTimers, clock: Clock, frames: Queue
) -> None:
    if request.activity != Activity.SILENT and push_commands_and_polls(request, params, state, clock, frames):
        push_poll(frames, clock, params, _SLOW_POLLS[int(state.slow_polls) % len(_SLOW_POLLS)])
        if request.drive_state != State.ENABLED:
            push_poll(frames, clock, params, Command05.GET_ENCODER_COUNT)


def _decode_estimates(frame: Frame, drive: _Feedback, state: _DecoderState, clock: Clock) -> None:
    """Decode the encoder estimates. Until it is first armed, 0.5.6 reports zeros however fast the shaft turns."""
    state.is_blind = get_unsigned(frame, 0, 8) == 0 and drive.state != State.ENABLED
    drive.position = get_float32(frame, 0) * math.tau
    if not state.is_blind:
        drive.velocity, drive.motion_time, state.counted_s = get_float32(frame, 4) * math.tau, clock.now_s, NEVER


def _decode_count(count: int, drive: _Feedback, params: _DecoderParameters, state: _DecoderState, clock: Clock) -> None:
    """Derive speed from the encoder count while the estimates are invalid, so that coasting is not read as rest."""
    elapsed_s = clock.now_s - state.counted_s
    if not state.is_blind or elapsed_s < _COUNT_INTERVAL_S[0]:
        return
    if elapsed_s <= _COUNT_INTERVAL_S[1]:
        turns = to_signed(count - int(state.count), 32) / params.encoder_cpr
        drive.velocity, drive.motion_time = turns * math.tau / elapsed_s, clock.now_s
    state.count, state.counted_s = count, clock.now_s


def _axis_error(heartbeat: Frame) -> int:
    """Return a heartbeat's axis error, including the motor, encoder and controller error flags of 0.5.6."""
    error = get_unsigned(heartbeat, 0, 4) | AxisError.MOTOR_FAILED * (get_unsigned(heartbeat, 5, 1) & 1)
    error |= AxisError.ENCODER_FAILED * (get_unsigned(heartbeat, 6, 1) & 1)
    return error | AxisError.CONTROLLER_FAILED * (get_unsigned(heartbeat, 7, 1) & 1)


@block
def decode_feedback(
    _: Record, drive: _Feedback, params: _DecoderParameters, state: _DecoderState, clock: Clock, frames: Queue
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        command = command_of(frame, params.node)
        is_one_word = command in (Command05.GET_ENCODER_ERROR, Command05.GET_CONTROLLER_ERROR)
        if command < 0 or frame.length < (4 if is_one_word else 8):
            continue
        frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK
        if command == Command.GET_ENCODER_ESTIMATES:
            _decode_estimates(frame, drive, state, clock)
        elif command == Command.GET_IQ:
            decode_current(get_float32(frame, 4), drive, params, state, clock)
        elif command == Command.HEARTBEAT:
            state.axis = _axis_error(frame)
            drive.state, drive.status_time = state_of(get_unsigned(frame, 4, 1)), clock.now_s
        elif command == Command05.GET_ENCODER_COUNT:
            _decode_count(get_signed(frame, 0, 4), drive, params, state, clock)
        elif command == Command05.GET_MOTOR_ERROR:
            drive.motor_error = get_unsigned(frame, 0, 4) + get_unsigned(frame, 4, 4) * 2.0**32
            state.motor = get_unsigned(frame, 0, 6)  # six bytes cover all defined bits, and fit a float exactly
        elif command == Command05.GET_ENCODER_ERROR:
            drive.encoder_error = state.encoder = get_unsigned(frame, 0, 4)
        elif command == Command05.GET_CONTROLLER_ERROR:
            drive.controller_error = state.controller = get_unsigned(frame, 0, 4)
        elif command == Command.GET_BUS_VOLTAGE_CURRENT:
            drive.bus_voltage = get_float32(frame, 0)
        else:
            frame.role = FrameClass.OTHER
    error = error_code(int(state.axis), int(state.motor), int(state.encoder), int(state.controller))
    store_error(drive, error, AxisError.WATCHDOG)
