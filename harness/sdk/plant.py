"""The interface of a plant: the mechanics behind all of a rig's axes, from torques to positions and velocities."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from twinrig.config.units import dimension_of
from twinrig.loop.arrays import elements, port_of
from twinrig.sdk.component import BlockSpec, Component
from twinrig.util.errors import ConfigError

# The units of a joint's ports, for a rotary and for a linear one.
JOINT_UNITS = {"torque": ("N*m", "N"), "position": ("rad", "m"), "velocity": ("rad/s", "m/s")}
# The keys of an axis's twin that replace the plant's own values, if its block has array parameters of these names.
FRICTIONS = ("viscous_friction", "coulomb_friction")
JOINT_PARAMETERS = ("inertia", *FRICTIONS)
NOT_REPLACEABLE = "cannot replace anything in this plant. Put it into the plant's model."
HELD, FAILURE = "twinrig_held", "twinrig_failure"  # an input and an output that a plant's block may have


@dataclass(frozen=True)
class Joint:
    name: str  # in the model
    is_linear: bool = False
    # The inertia of the links, without the rotor's: with all other joints free, and with them locked.
    least_inertia: float = 0.0
    greatest_inertia: float = 0.0


@dataclass(frozen=True)
class PlantModel:
    """A plant's block. It reads `torque[i]`, and writes `position[i]` and `velocity[i]`, in the order of `joints`."""

    spec: BlockSpec
    joints: Mapping[str, Joint]  # by axis
    first_values: Mapping[str, float] = field(default_factory=dict)  # of its outputs, which are otherwise 0
    keyframes: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # other such values, by name
    max_step_s: float = math.inf
    has_fixed_base: bool = True
    accepts_state: bool = True  # whether it goes on from a position and velocity that were written to its outputs

    def port(self, name: str, axis: str) -> str:
        """Return the field of an array port that belongs to the axis's joint."""
        return f"{name}[{list(self.joints).index(axis)}]"

    @property
    def signals(self) -> dict[str, str]:
        """The outputs that become the signals `plant.NAME`, with their units."""
        private = {FAILURE, *(self.port(name, axis) for axis in self.joints for name in ("position", "velocity"))}
        return {field.removeprefix("sensor_"): unit for field, unit in self.spec.writes.items() if field not in private}

    def field_of(self, signal: str) -> str:
        """Return the output behind one of `signals`. The prefix `sensor_` lets a signal be called `position` too."""
        return f"sensor_{signal}" if f"sensor_{signal}" in self.spec.writes else signal


class Plant(Component):
    """The base class of a plant that reads its joints from a model."""

    def model_for(self, joints: Mapping[str, str]) -> PlantModel:
        """Return the plant in which each axis drives the joint of the given name.

        Raises ConfigError. One that concerns an axis is located at ("axes", AXIS).
        """
        raise NotImplementedError


def model_of(plant: Component, joints: Mapping[str, str]) -> PlantModel:
    """Return the model of any plant. A user's function has its joints in the order of the rig's axes."""
    if isinstance(plant, Plant):
        return plant.model_for(joints)
    for axis in (axis for axis, joint in joints.items() if joint != axis):
        raise ConfigError("cannot be used: this plant has its joints in the order of `axes`.", "axes", axis, "joint")
    spec, count = plant.block_spec(), len(joints)
    if spec.connect:
        raise ConfigError("is given, but a plant is always connected to the rig's axes. Delete it.", "connect")
    linear = [dimension_of(spec.reads.get(name, "")) == dimension_of("N") for name in elements("torque", count)]
    for port, units in JOINT_UNITS.items():
        side, declared = ("reads", spec.reads) if port == "torque" else ("writes", spec.writes)
        found = {
            name: dimension_of(unit) for name, unit in declared.items() if side == "reads" or port_of(name) == port
        }
        required = [units[is_linear] for is_linear in linear]
        if found != dict(zip(elements(port, count), map(dimension_of, required), strict=True)):
            form = str(tuple(required)).replace("'", '"') if len(set(required)) > 1 else f'"{required[0]}"'
            fix = f'Declare "{port}": ({form}, {count}) in `{side}`' + ", alone" * (side == "reads")
            raise ConfigError(f"does not fit the rig's {count} axes. {fix}.", "kind")
    return PlantModel(spec, {axis: Joint(axis, is_linear) for axis, is_linear in zip(joints, linear, strict=True)})
