"""Decodes a Feetech servo's replies. It reports no torque, and the signs of its load and current are not documented."""

import math

from twinrig.drivers.feetech.protocol import AMPERES_PER_COUNT, FEEDBACK_BYTES, FULL_DUTY, LOAD_SIGN_BIT, SIGN_BIT, Item
from twinrig.drivers.servo_bus.codec import CENTRE_COUNT, RAD_PER_COUNT, Addressing, from_sign_and_magnitude
from twinrig.drivers.servo_bus.frames import ERROR, REPLY_DATA, byte_of, is_reply_from
from twinrig.sdk import (
    Clock,
    ErrorKind,
    Feedback,
    Frame,
    FrameClass,
    Mode,
    Queue,
    Record,
    State,
    block,
    frame_at,
    get_unsigned,
)

EXTRA_SIGNALS = {"abs_duty": "", "abs_current": "A"}


class _Feedback(Feedback):
    abs_duty: float
    abs_current: float


class _Parameters(Addressing):
    mode: float


class _State(Record):
    has_acceleration: float


def _item(frame: Frame, address: int, size: int) -> int:
    return get_unsigned(frame, REPLY_DATA + address - Item.TORQUE_ENABLE, size)


@block
def decode_feedback(
    _i: Record, drive: _Feedback, servo: _Parameters, state: _State, clock: Clock, frames: Queue
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if not is_reply_from(frame, servo.node, Item.TORQUE_ENABLE, FEEDBACK_BYTES):
            continue
        frame.axis, frame.role = int(servo.axis), FrameClass.FEEDBACK
        position = (
            from_sign_and_magnitude(_item(frame, Item.PRESENT_POSITION, 2), SIGN_BIT) - CENTRE_COUNT
        ) * RAD_PER_COUNT
        if servo.mode == Mode.VELOCITY and math.isfinite(drive.position):  # it counts within one turn
            position += math.tau * round((drive.position - position) / math.tau)
        drive.position = position
        drive.velocity = from_sign_and_magnitude(_item(frame, Item.PRESENT_SPEED, 2), SIGN_BIT) * RAD_PER_COUNT
        drive.abs_duty = abs(from_sign_and_magnitude(_item(frame, Item.PRESENT_LOAD, 2), LOAD_SIGN_BIT)) / FULL_DUTY
        drive.abs_current = (
            abs(from_sign_and_magnitude(_item(frame, Item.PRESENT_CURRENT, 2), SIGN_BIT)) * AMPERES_PER_COUNT
        )
        drive.bus_voltage, drive.temperature = (
            0.1 * _item(frame, Item.PRESENT_VOLTAGE, 1),
            _item(frame, Item.PRESENT_TEMPERATURE, 1),
        )
        drive.state = State.ENABLED if _item(frame, Item.TORQUE_ENABLE, 1) else State.IDLE
        drive.error = byte_of(frame, ERROR) | _item(frame, Item.STATUS, 1)
        drive.cause = ErrorKind.FAULT if drive.error else ErrorKind.NONE
        drive.motion_time = drive.status_time = clock.now_s
        # A goal switches a restarted servo on again at once. Only the acceleration, which a run sets, shows it.
        has_acceleration = _item(frame, Item.ACCELERATION, 1) > 0
        drive.reboots += state.has_acceleration != 0 and not has_acceleration
        state.has_acceleration = has_acceleration
