"""The twin of an axis that drives a joint of the rig's plant. It is the actuator alone: the plant has the mechanics."""

import math
from typing import Annotated, Self

from pydantic import Field, model_validator

from twinrig.config.motion import OutputUnit
from twinrig.loop.axis import Mode
from twinrig.loop.block import block
from twinrig.loop.layout import Clock
from twinrig.models.plants.mechanics import LOAD
from twinrig.models.plants.rigid import Rigid, RigidOutputs, RigidParameters, RigidState, advance
from twinrig.models.servo import DriveInputs
from twinrig.util.errors import ConfigError

_KEYS_OF_THE_PLANT = (*LOAD, "end_stops", "viscous_asymmetry", "breakaway_friction", "stribeck_velocity")
_STEP_FRACTION, _MAX_STEPS = (
    0.25,
    200.0,
)  # of the loop's shortest time constant; and the most steps in one of the plant's


@block
def joint_actuator(
    drive: DriveInputs, shaft: RigidOutputs, model: RigidParameters, state: RigidState, clock: Clock
) -> None:
    """Step a joint's actuator as often as its gains need. With soft gains that is once, as in a trainer."""
    kp, kd = drive.kp, drive.kd
    if drive.mode != Mode.IMPEDANCE:
        kp, kd = model.velocity_gain * model.position_gain + model.velocity_integrator_gain, model.velocity_gain
    rate = max(kd / model.inertia, math.sqrt(kp / model.inertia))
    steps = max(math.ceil(min(_MAX_STEPS, rate * clock.dt_s / _STEP_FRACTION)), 1)
    advance(drive, shaft, model, state, steps, clock.dt_s / steps)


def refuse_plant_keys(twin: Rigid) -> None:
    """Raise ConfigError for a key that describes mechanics which only the plant can have."""
    for key in (key for key in _KEYS_OF_THE_PLANT if key in twin.model_fields_set):
        raise ConfigError("cannot be used on a joint of the rig's plant. Put it into the plant's model.", key)


class JointTwin(Rigid):
    """The actuator of a joint in the rig's plant. Its inertia and friction replace those of the plant's model."""

    inertia: Annotated[float, OutputUnit("kg*m^2", at_least=0)] = Field(
        default=0.0, description="The rotor's inertia at the joint, which is MuJoCo's armature."
    )

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        refuse_plant_keys(self)
        return self
