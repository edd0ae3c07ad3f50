"""The move of an axis to a scenario's starting pose, after arming and before the first tick."""

import math

from twinrig.loop.axis import Activity, ControlMode, Setpoint
from twinrig.loop.block import block, clamp
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock

PEAK_SPEED_RATIO = 1.5  # of the move's highest speed to its mean


class ApproachInputs(Record):
    approaching: float  # Python sets it to 1 to begin the move
    requested_activity: float
    drive_position: float
    origin: float


class ApproachOutputs(ControlMode, Setpoint):
    activity: float


class Approach(ControlMode):
    position: float
    within_s: float
    ratio: float
    kp: float
    kd: float


class ApproachState(Record):
    began_s: float = math.nan
    from_position: float


@block
def approach_pose(
    axis: ApproachInputs, command: ApproachOutputs, pose: Approach, state: ApproachState, clock: Clock
) -> None:
    """Move along a curve that starts and ends at rest, and then hold the pose."""
    if not axis.approaching or axis.requested_activity != Activity.COMMAND:
        return
    if math.isnan(state.began_s):
        state.began_s, state.from_position = clock.now_s, axis.drive_position
    travel = (pose.position + axis.origin) * pose.ratio - state.from_position
    progress = clamp((clock.now_s - state.began_s) / pose.within_s, 0.0, 1.0)
    command.position = state.from_position + travel * progress**2 * (3.0 - 2.0 * progress)
    command.mode, command.velocity, command.torque, command.activity = pose.mode, 0.0, 0.0, Activity.HOLD
    command.kp, command.kd = pose.kp / pose.ratio**2, pose.kd / pose.ratio**2
