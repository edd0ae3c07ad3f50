"""A minimal but complete driver, in a package of its own as a third party's would be.

The fictional drive receives `(enable, torque)` on id 0x10. An empty frame with that id is a poll, to which it replies
with `(position, velocity)` on 0x11 and `(torque, status)` on 0x12. All values are 32-bit floats in SI. Only commands
reset its watchdog, and an `enable` of -1 clears an error.
"""

import struct

from twinrig.sdk import (
    Activity,
    Clock,
    DeviceError,
    DeviceIdentity,
    Disposition,
    Driver,
    DriverBlocks,
    EncoderInputs,
    ErrorKind,
    Feedback,
    FirmwareInputs,
    FirmwareOutputs,
    Frame,
    FrameClass,
    Message,
    Mode,
    Queue,
    Record,
    Send,
    Sent,
    State,
    Traffic,
    ask,
    block,
    frame_at,
    get_float32,
    push_frame,
    put_float32,
)

COMMAND_ID, MOTION_ID, STATUS_ID = 0x10, 0x11, 0x12
IDLE, ENABLED, TIMED_OUT, FAULTED = range(4)


class Parameters(Record):
    """The harness supplies these to a block that declares them."""

    axis: float


class FirmwareParameters(Parameters):
    watchdog_s: float


class FirmwareState(Record):
    error: float
    fed_s: float  # when the last command was received


def push_pair(frames: Queue, clock: Clock, params: Parameters, frame_id: int, role: int, first: float, second: float):
    frame = push_frame(frames, clock.now_ns, frame_id, 8, role, params.axis)
    put_float32(frame, 0, first)
    put_float32(frame, 4, second)


@block
def encode(inputs: EncoderInputs, outputs: Record, params: Parameters, state: Record, clock: Clock, frames: Queue):
    if inputs.activity == Activity.COMMAND:
        push_pair(frames, clock, params, COMMAND_ID, FrameClass.SETPOINT, 1.0, inputs.torque)
    elif inputs.activity >= Activity.BRAKE:  # this drive cannot brake, so let it coast
        push_pair(frames, clock, params, COMMAND_ID, FrameClass.STOP, 0.0, 0.0)
    elif inputs.activity >= Activity.KEEPALIVE:
        push_pair(
            frames, clock, params, COMMAND_ID, FrameClass.SETUP, 1.0 * (inputs.activity == Activity.ZERO_TORQUE), 0.0
        )
    if inputs.activity != Activity.SILENT:
        push_frame(frames, clock.now_ns, COMMAND_ID, 0, FrameClass.QUERY, params.axis)


@block
def decode_feedback(inputs: Record, drive: Feedback, params: Parameters, state: Record, clock: Clock, frames: Queue):
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.length != 8 or frame.id not in (MOTION_ID, STATUS_ID):
            continue
        frame.axis, frame.role = int(params.axis), FrameClass.FEEDBACK
        first, second = get_float32(frame, 0), get_float32(frame, 4)
        if frame.id == MOTION_ID:
            drive.position, drive.velocity, drive.motion_time = first, second, clock.now_s
        else:
            drive.torque, drive.torque_time, drive.status_time = first, clock.now_s, clock.now_s
            drive.state = State.ENABLED if second == ENABLED else State.IDLE
            drive.error = second if second > ENABLED else 0.0
            drive.cause = (
                ErrorKind.WATCHDOG if second == TIMED_OUT else ErrorKind.FAULT if second == FAULTED else ErrorKind.NONE
            )


def apply_command(frame: Frame, drive: Sent | FirmwareOutputs):
    drive.mode, drive.enabled, drive.torque = Mode.TORQUE, get_float32(frame, 0) > 0, get_float32(frame, 4)
    drive.torque_limit = drive.velocity_limit = 1e3  # this drive has no limits


@block
def decode_commands(inputs: Record, sent: Sent, params: Record, state: Record, clock: Clock, frames: Queue):
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.id == COMMAND_ID and frame.length == 8 and frame.disposition != Disposition.UNSENT:
            apply_command(frame, sent)
            sent.fed_time = clock.now_s


@block
def firmware(
    motor: FirmwareInputs,
    drive: FirmwareOutputs,
    params: FirmwareParameters,
    state: FirmwareState,
    clock: Clock,
    commands: Queue,
    replies: Queue,
):
    if motor.booting:
        drive.enabled = state.error = 0.0
    if motor.injected_fault:
        state.error = FAULTED
    elif drive.enabled and clock.now_s - state.fed_s > params.watchdog_s:
        state.error = TIMED_OUT
        drive.watchdog_trips += 1
    for index in range(commands.count):
        frame = frame_at(commands, index)
        if frame.id == COMMAND_ID and frame.length == 8:
            apply_command(frame, drive)
            state.fed_s, state.error = clock.now_s, 0.0 if get_float32(frame, 0) < 0 else state.error
        elif frame.id == COMMAND_ID:
            push_pair(replies, clock, params, MOTION_ID, FrameClass.FEEDBACK, motor.position, motor.velocity)
            push_pair(
                replies, clock, params, STATUS_ID, FrameClass.FEEDBACK, motor.torque, state.error or drive.enabled
            )
    if state.error:
        drive.enabled = 0.0


class Toy(Driver):
    """A fictional drive that shows how to add a driver."""

    @property
    def modes(self):
        return frozenset({Mode.TORQUE})

    @property
    def polls_feed_watchdog(self):
        return False

    def blocks(self):
        return DriverBlocks(decode_feedback, encode, decode_commands, firmware)

    def traffic(self, rate_hz, poll_hz):
        full = Message(COMMAND_ID, bytes(8))
        return [Traffic(full, rate_hz), Traffic(Message(COMMAND_ID), rate_hz), Traffic(full, 2 * rate_hz, True)]

    def probe(self):
        return (yield from ask(Message(COMMAND_ID), lambda reply: reply.id == STATUS_ID)) is not None

    def identify(self):
        if not (yield from self.probe()):
            raise DeviceError("the drive does not respond. Check its power and wiring.")
        return DeviceIdentity("toy", "1")

    def clear_errors(self):
        yield Send(Message(COMMAND_ID, struct.pack("<ff", -1, 0)))
