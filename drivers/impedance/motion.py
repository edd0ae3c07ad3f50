"""Decoding of motion. Beyond its range the reported position may wrap or stay at the end, so the turns are counted.

A slow read of the motor's absolute position shows whether that count is the motor's own. `status_bits` is 1 while it
is, and only then may a command have a stiffness.
"""

import math
from typing import Any

from twinrig.drivers.impedance.signals import Shared
from twinrig.sdk import Feedback, Frame, Record, State, get_value

_TOLERANCE_RAD, _TOLERANCE_S = 0.5, 0.02


class MotionState(Record):
    is_at_end: float  # 1 while the position has its first or last code
    has_aligned: float
    has_jumped: float  # 1 if the count may have been lost since it was last aligned
    bias: float  # the absolute position minus the decoded one, while the latter is at the end of its range


def _whole_spans(distance: float, shared: Shared) -> float:
    span = 2.0 * shared.position_range
    return math.floor(distance / span + 0.5) * span


def _tolerance(drive: Feedback) -> float:
    return _TOLERANCE_RAD + abs(drive.velocity) * _TOLERANCE_S


def decode_motion(frame: Frame, fields: Any, shared: Shared, drive: Feedback, state: MotionState, now_s: float) -> None:
    code = get_value(frame, fields.position)
    position, velocity = code * shared.position_range, get_value(frame, fields.velocity) * shared.velocity_range
    state.is_at_end = abs(code) > 1.0 - fields.position.scale / 2
    expected = drive.position + (drive.velocity + velocity) / 2 * (now_s - drive.motion_time)
    if math.isfinite(expected):
        position = expected if state.is_at_end else position + _whole_spans(expected - position, shared)
        if abs(position - expected) > _tolerance(drive):
            drive.status_bits, state.has_jumped = 0.0, state.has_aligned
    drive.position, drive.velocity = position, velocity
    drive.torque = get_value(frame, fields.torque) * shared.torque_range
    drive.motion_time = drive.torque_time = now_s


def align(absolute: float, shared: Shared, drive: Feedback, state: MotionState) -> None:
    """Compare the count with the absolute position.

    A running motor's position moves only to correct a lost count. Otherwise a load that is held would follow it.
    """
    error, tolerance = absolute - drive.position, _tolerance(drive)
    if not abs(error) < 1e9:
        return
    may_move = drive.state != State.ENABLED or state.has_jumped != 0.0
    if state.is_at_end and abs(absolute) > shared.position_range - tolerance:
        if may_move or abs(error - state.bias) > tolerance:
            state.bias = 0.0 if may_move else error
        drive.position = absolute - state.bias
    elif may_move and abs(error - _whole_spans(error, shared)) < tolerance:
        drive.position += _whole_spans(error, shared)
    drive.status_bits = abs(absolute - drive.position) < tolerance
    if drive.status_bits:
        state.has_aligned, state.has_jumped = 1.0, 0.0
