"""The twin of an axis that drives a joint of the rig's plant. It is the actuator alone: the plant has the mechanics."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from twinrig.config.fields import Unit
from twinrig.models.plants.mechanics import LOAD
from twinrig.models.plants.rigid import Rigid
from twinrig.util.errors import ConfigError

_KEYS_OF_THE_PLANT = (*LOAD, "end_stops", "viscous_asymmetry", "breakaway_friction", "stribeck_velocity")


def refuse_plant_keys(twin: Rigid) -> None:
    """Raise ConfigError for a key that describes mechanics which only the plant can have."""
    for key in (key for key in _KEYS_OF_THE_PLANT if key in twin.model_fields_set):
        raise ConfigError("cannot be used on a joint of the rig's plant. Put it into the plant's model.", key)


class JointTwin(Rigid):
    """The actuator of a joint in the rig's plant. Its inertia and friction replace those of the plant's model."""

    inertia: Annotated[float, Unit("kg*m^2", at_least=0)] = Field(
        default=0.0, description="The rotor's inertia at the joint, which is MuJoCo's armature."
    )

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        refuse_plant_keys(self)
        return self
