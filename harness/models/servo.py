"""A drive's control loops and a friction step with stiction, shared by the twins and the emulator's motor."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from twinrig.config.fields import Unit
from twinrig.config.motion import OutputUnit
from twinrig.loop.axis import Command, Mode
from twinrig.loop.block import clamp
from twinrig.loop.jit.structs import Record, units_of


class Enable(Record):
    enabled: float


class DriveInputs(Enable, Command):
    """The inputs of a model of an axis."""

    load_torque: Annotated[float, "N*m"]  # an external torque on the shaft
    tapers: float  # 1 if the drive reduces its torque near the velocity limit in torque mode


class Motion(Record):
    """The outputs that every model of an axis must write."""

    position: Annotated[float, "rad"]
    velocity: Annotated[float, "rad/s"]
    torque: Annotated[float, "N*m"]


class ServoGains(Record):
    """`LoopGains` as the parameters of a built-in block."""

    velocity_gain: float
    velocity_integrator_gain: float
    position_gain: float


class ServoState(Record):
    integral: float  # of the velocity loop, as a torque


DRIVE_INPUTS, MOTION = units_of(DriveInputs), units_of(Motion)


@dataclass(frozen=True, kw_only=True)
class LoopGains:
    """The parameters that `servo_torque` reads. The parameters of a user's twin can inherit from this class."""

    velocity_gain: Annotated[
        float,
        OutputUnit("N*m*s/rad", at_least=0),
        Field(description="The proportional gain of the drive's velocity loop."),
    ]
    velocity_integrator_gain: Annotated[
        float, OutputUnit("N*m/rad", at_least=0), Field(description="The integral gain of the drive's velocity loop.")
    ] = 0.0
    position_gain: Annotated[
        float, Unit("1/s", at_least=0), Field(description="The proportional gain of the drive's position loop.")
    ] = 20.0


def servo_torque(
    drive: DriveInputs, gains: LoopGains | ServoGains, state: ServoState, position: float, velocity: float, dt_s: float
) -> float:
    """Return the drive's torque demand: a position P loop, a velocity PI loop and the torque limit, in cascade."""
    if not drive.enabled:
        state.integral = 0.0
        return 0.0
    torque = drive.torque
    error = 0.0
    if drive.mode == Mode.IMPEDANCE:
        torque += drive.kp * (drive.position - position) + drive.kd * (drive.velocity - velocity)
    elif drive.mode == Mode.VELOCITY or drive.mode == Mode.POSITION:
        target = drive.velocity
        if drive.mode == Mode.POSITION:
            target += gains.position_gain * (drive.position - position)
        error = clamp(target, -drive.velocity_limit, drive.velocity_limit) - velocity
        state.integral = state.integral if gains.velocity_integrator_gain else 0.0  # a mode may have no integrator
        torque += gains.velocity_gain * error + state.integral
    else:
        state.integral = 0.0
        if drive.tapers:
            low, high = -drive.velocity_limit - velocity, drive.velocity_limit - velocity
            torque = clamp(torque, gains.velocity_gain * low, gains.velocity_gain * high)
    limited = clamp(torque, -drive.torque_limit, drive.torque_limit)
    if limited == torque or error * torque < 0.0:  # anti-windup
        state.integral += gains.velocity_integrator_gain * error * dt_s
    return limited


def next_velocity(velocity: float, torque: float, dry: float, viscous: float, inertia: float, dt_s: float) -> float:
    """Return the velocity after one step. The step is implicit, so dry friction stops a shaft but never reverses it."""
    momentum = inertia * velocity + torque * dt_s
    return math.copysign(max(abs(momentum) - dry * dt_s, 0.0), momentum) / (inertia + viscous * dt_s)
