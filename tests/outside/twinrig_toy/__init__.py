"""The smallest whole driver, kept outside the package as anyone else's would be.

Its invented drive takes `(enable, torque)` on id 0x10, and answers an empty frame of that id with
`(position, velocity)` on 0x11 and `(torque, status)` on 0x12. All are 32-bit floats in SI. Only commands feed its
watchdog, and an `enable` of -1 clears an error.
"""

import struct

from twinrig.loop.axis import (
    ENCODER_INPUTS,
    FEEDBACK,
    FIRMWARE_INPUTS,
    FIRMWARE_OUTPUTS,
    SENT,
    Activity,
    ErrorKind,
    Mode,
    State,
)
from twinrig.loop.block import block
from twinrig.loop.io.frames import (
    Disposition,
    FrameClass,
    Message,
    Queue,
    frame_at,
    get_float32,
    push_frame,
    put_float32,
)
from twinrig.loop.procedure import DeviceError, Send, ask
from twinrig.sdk.driver import DeviceIdentity, Driver, DriverBlocks, Traffic

COMMAND_ID, MOTION_ID, STATUS_ID = 0x10, 0x11, 0x12
IDLE, ENABLED, TIMED_OUT, FAULTED = range(4)


def push_pair(frames, clock, own, frame_id, role, first, second):
    frame = push_frame(frames, clock.now_ns, frame_id, 8, role, own.axis)
    put_float32(frame, 0, first)
    put_float32(frame, 4, second)


@block(reads=ENCODER_INPUTS, parameters=["axis"], memories=[Queue])
def encode(asked, outputs, own, state, clock, frames):
    if asked.activity == Activity.COMMAND:
        push_pair(frames, clock, own, COMMAND_ID, FrameClass.SETPOINT, 1.0, asked.torque)
    elif asked.activity >= Activity.BRAKE:  # it cannot brake, so it coasts
        push_pair(frames, clock, own, COMMAND_ID, FrameClass.STOP, 0.0, 0.0)
    elif asked.activity >= Activity.KEEPALIVE:
        push_pair(frames, clock, own, COMMAND_ID, FrameClass.SETUP, 1.0 * (asked.activity == Activity.ZERO_TORQUE), 0.0)
    if asked.activity != Activity.SILENT:
        push_frame(frames, clock.now_ns, COMMAND_ID, 0, FrameClass.QUERY, own.axis)


@block(writes=FEEDBACK, parameters=["axis"], memories=[Queue])
def decode_feedback(inputs, drive, own, state, clock, frames):
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.length != 8 or frame.id not in (MOTION_ID, STATUS_ID):
            continue
        frame.axis, frame.role = int(own.axis), FrameClass.FEEDBACK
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


def obey(frame, drive):
    drive.mode, drive.enabled, drive.torque = Mode.TORQUE, get_float32(frame, 0) > 0, get_float32(frame, 4)
    drive.torque_limit = drive.velocity_limit = 1e3  # it has no limits of its own


@block(writes=SENT, memories=[Queue])
def decode_commands(inputs, sent, own, state, clock, frames):
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.id == COMMAND_ID and frame.length == 8 and frame.disposition != Disposition.UNSENT:
            obey(frame, sent)
            sent.fed_time = clock.now_s


@block(
    reads=FIRMWARE_INPUTS,
    writes=FIRMWARE_OUTPUTS,
    parameters=["axis", "watchdog_s"],
    state=["error", "fed_s"],
    memories=[Queue, Queue],
)
def firmware(motor, drive, own, state, clock, commands, replies):
    if motor.booting:
        drive.enabled = state.error = 0.0
    if motor.injected_fault:
        state.error = FAULTED
    elif drive.enabled and clock.now_s - state.fed_s > own.watchdog_s:
        state.error = TIMED_OUT
        drive.watchdog_trips += 1
    for index in range(commands.count):
        frame = frame_at(commands, index)
        if frame.id == COMMAND_ID and frame.length == 8:
            obey(frame, drive)
            state.fed_s, state.error = clock.now_s, 0.0 if get_float32(frame, 0) < 0 else state.error
        elif frame.id == COMMAND_ID:
            push_pair(replies, clock, own, MOTION_ID, FrameClass.FEEDBACK, motor.position, motor.velocity)
            push_pair(replies, clock, own, STATUS_ID, FrameClass.FEEDBACK, motor.torque, state.error or drive.enabled)
    if state.error:
        drive.enabled = 0.0


class Toy(Driver):
    """An invented drive, to show how a driver is added."""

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
            raise DeviceError("it does not answer. Check its power and wiring.")
        return DeviceIdentity("toy", "1")

    def clear_errors(self):
        yield Send(Message(COMMAND_ID, struct.pack("<ff", -1, 0)))
