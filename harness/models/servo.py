"""A drive's control loops, and friction that sticks. The twin and the emulator's motor both use them."""

import math
from dataclasses import dataclass
from typing import Annotated

from twinrig.config.fields import Unit
from twinrig.loop.axis import DRIVE_LIMITS, SETPOINT, Mode
from twinrig.loop.block import clamp
from twinrig.loop.jit.primitives import Struct

# What a model of an axis reads. `load_torque` acts on the shaft from outside; `tapers` is 1 for a drive whose torque
# mode fades near the speed limit.
DRIVE_INPUTS = {"enabled": "", "mode": "", **SETPOINT, **DRIVE_LIMITS, "load_torque": "N*m", "tapers": ""}
MOTION = {"position": "rad", "velocity": "rad/s", "torque": "N*m"}


@dataclass(frozen=True, kw_only=True)
class LoopGains:
    """The parameters that `servo_torque` reads, for those of a user's twin to inherit."""

    velocity_gain: Annotated[float, Unit("N*m*s/rad", at_least=0)]
    velocity_integrator_gain: Annotated[float, Unit("N*m/rad", at_least=0)] = 0.0
    position_gain: Annotated[float, Unit("1/s", at_least=0)] = 20.0


def servo_torque(drive: Struct, gains: Struct, state: Struct, position: float, velocity: float, dt_s: float) -> float:
    """The torque that the drive asks of its motor: position P, into velocity PI, into the torque limit."""
    if not drive.enabled:
        state.integral = 0.0
        return 0.0
    torque: float = drive.torque
    error = 0.0
    if drive.mode == Mode.IMPEDANCE:
        torque += drive.kp * (drive.position - position) + drive.kd * (drive.velocity - velocity)
    elif drive.mode == Mode.VELOCITY or drive.mode == Mode.POSITION:
        target = drive.velocity
        if drive.mode == Mode.POSITION:
            target += gains.position_gain * (drive.position - position)
        error = clamp(target, -drive.velocity_limit, drive.velocity_limit) - velocity
        torque += gains.velocity_gain * error + state.integral
    else:
        state.integral = 0.0
        if drive.tapers:
            low, high = -drive.velocity_limit - velocity, drive.velocity_limit - velocity
            torque = clamp(torque, gains.velocity_gain * low, gains.velocity_gain * high)
    limited = clamp(torque, -drive.torque_limit, drive.torque_limit)
    if limited == torque or error * torque < 0.0:  # no wind-up against the limit
        state.integral += gains.velocity_integrator_gain * error * dt_s
    return limited


def next_velocity(velocity: float, torque: float, dry: float, viscous: float, inertia: float, dt_s: float) -> float:
    """One implicit step, so that dry friction holds a shaft exactly still and never reverses it."""
    momentum = inertia * velocity + torque * dt_s
    return math.copysign(max(abs(momentum) - dry * dt_s, 0.0), momentum) / (inertia + viscous * dt_s)
