"""The twin of the `crossing` study: the default wheel model with a 5 ms step, which makes a map several times faster.

The step is small enough if the velocity loop's time constant, inertia over velocity_gain, is several steps long.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import twinrig
from twinrig.loop.layout import Clock
from twinrig.models.servo import (
    DRIVE_INPUTS,
    MOTION,
    DriveInputs,
    LoopGains,
    Motion,
    ServoState,
    next_velocity,
    servo_torque,
)

STEP_S = 0.005


@dataclass(frozen=True, kw_only=True)
class Wheel(LoopGains):
    inertia: Annotated[float, "kg*m^2"]
    viscous_friction: Annotated[float, "N*m*s/rad"]
    coulomb_friction: Annotated[float, "N*m"]


@twinrig.twin(parameters=Wheel, state=["integral"], reads=DRIVE_INPUTS, writes=MOTION)
def wheel(drive: DriveInputs, shaft: Motion, model: Wheel, state: ServoState, clock: Clock) -> None:
    steps = math.ceil(clock.dt_s / STEP_S - 1e-9)
    dt_s = clock.dt_s / steps
    for _ in range(steps):
        shaft.torque = servo_torque(drive, model, state, shaft.position, shaft.velocity, dt_s)
        shaft.velocity = next_velocity(
            shaft.velocity, shaft.torque, model.coulomb_friction, model.viscous_friction, model.inertia, dt_s
        )
        shaft.position += shaft.velocity * dt_s
