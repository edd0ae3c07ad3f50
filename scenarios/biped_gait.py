"""The controller of biped-walk.scenario.yaml, which balances by choosing where to put its feet.

The legs take turns on a fixed clock. The hip of the stance leg keeps the torso level. The robot topples over that foot
like an inverted pendulum, and the swing leg reaches out in the direction of the fall. Both loops are closed through the
joints' feedback and the IMU, so enough delay in them makes the robot fall.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import twinrig
from twinrig.loop.layout import Clock

ROLL, PITCH, KNEE = 0, 1, 2  # the order of a leg's joints
LEFT, RIGHT = 0, 3  # the index of each leg's first joint
JOINTS = 6


@dataclass(frozen=True, kw_only=True)
class Gait:
    step_time: Annotated[float, "s"]
    stance_knee: Annotated[float, "rad"]
    knee_lift: Annotated[float, "rad"]  # the further bend in the middle of a swing
    splay: Annotated[float, "rad"]  # of the swing leg, outwards
    # The swing leg's angle is -(gain * the stance leg's angle + lead * its rate), sideways and forwards.
    roll_gain: Annotated[float, ""]
    roll_lead: Annotated[float, "s"]
    pitch_gain: Annotated[float, ""]
    pitch_lead: Annotated[float, "s"]
    rate_filter: Annotated[float, "s"]  # the time constant that smooths those rates over a footfall
    # The stance hip's target is ahead of its position by gain * the torso's tilt + lead * its rate.
    tilt_gain: Annotated[float, ""]
    tilt_lead: Annotated[float, "s"]
    max_error: Annotated[float, "rad"]  # of a target, which keeps torque and speed within the rig's limits in a fall
    kp: Annotated[float, "N*m/rad"]
    kd: Annotated[float, "N*m*s/rad"]


@twinrig.policy(
    parameters=Gait,
    reads={
        "position": ("rad", JOINTS),
        "velocity": ("rad/s", JOINTS),
        "orientation": ("", 4),
        "gyro": ("rad/s", 3),
        "lean": "rad",  # how far behind its balance point each foot lands, which sets the speed
    },
    writes={"target": ("rad", JOINTS), "kp": ("N*m/rad", JOINTS), "kd": ("N*m*s/rad", JOINTS)},
    state=["steps", "roll_rate_rad_s", "pitch_rate_rad_s"],
    connect={
        "position": "legs.seen.position",
        "velocity": "legs.seen.velocity",
        "orientation": "plant.seen.orientation",
        "gyro": "plant.seen.gyro",
        "lean": "inputs.lean",
        "target": "legs.command.position",
        "kp": "legs.command.kp",
        "kd": "legs.command.kd",
    },
)
def walk(inputs: Any, outputs: Any, gait: Gait, state: Any, clock: Clock) -> None:
    position, velocity, gyro = inputs.position, inputs.velocity, inputs.gyro
    w, x, y, z = inputs.orientation[0], inputs.orientation[1], inputs.orientation[2], inputs.orientation[3]
    roll_rad = math.atan2(2 * (w * x + y * z), 1 - 2 * (x * x + y * y))
    pitch_rad = math.asin(max(-1.0, min(2 * (w * y - x * z), 1.0)))

    stance, swing, outwards = (LEFT, RIGHT, -1.0) if state.steps % 2 < 1 else (RIGHT, LEFT, 1.0)
    knee_rad = gait.stance_knee + gait.knee_lift * math.sin(math.pi * (state.steps % 1))
    state.steps += clock.dt_s / gait.step_time

    outputs.target[stance + ROLL] = position[stance + ROLL] + gait.tilt_gain * roll_rad + gait.tilt_lead * gyro[0]
    outputs.target[stance + PITCH] = position[stance + PITCH] + gait.tilt_gain * pitch_rad + gait.tilt_lead * gyro[1]
    outputs.target[stance + KNEE] = gait.stance_knee

    # The line from the hip to the foot, against the vertical. Thigh and shin are equally long, so half the knee counts.
    leg_roll_rad = roll_rad + position[stance + ROLL]
    leg_pitch_rad = pitch_rad + position[stance + PITCH] + position[stance + KNEE] / 2
    leg_roll_rad_s = gyro[0] + velocity[stance + ROLL]
    leg_pitch_rad_s = gyro[1] + velocity[stance + PITCH] + velocity[stance + KNEE] / 2
    weight = clock.dt_s / (gait.rate_filter + clock.dt_s)
    state.roll_rate_rad_s += weight * (leg_roll_rad_s - state.roll_rate_rad_s)
    state.pitch_rate_rad_s += weight * (leg_pitch_rad_s - state.pitch_rate_rad_s)

    sideways_rad = outwards * gait.splay - gait.roll_gain * leg_roll_rad - gait.roll_lead * state.roll_rate_rad_s
    backwards_rad = inputs.lean - gait.pitch_gain * leg_pitch_rad - gait.pitch_lead * state.pitch_rate_rad_s
    outputs.target[swing + ROLL] = sideways_rad - roll_rad
    outputs.target[swing + PITCH] = backwards_rad - pitch_rad - knee_rad / 2
    outputs.target[swing + KNEE] = knee_rad

    for joint in range(JOINTS):
        error_rad = max(-gait.max_error, min(outputs.target[joint] - position[joint], gait.max_error))
        outputs.target[joint] = position[joint] + error_rad
        outputs.kp[joint], outputs.kd[joint] = gait.kp, gait.kd
