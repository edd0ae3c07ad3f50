"""A rig's `plant` and `groups`: the mechanics behind its axes, and the ordered lists of axes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from twinrig.config.document import Document, suggest
from twinrig.config.fields import Config, Duration
from twinrig.config.motion import ByMotion, PerMotion
from twinrig.config.vectors import Vectors
from twinrig.schema.rig_validation import Axes, Links
from twinrig.sdk.component import Component, component_keys
from twinrig.sdk.plant import JOINT_PARAMETERS, PlantModel, model_of
from twinrig.util.errors import ConfigError

PLANT = ("plant",)


class Coupling(Config):
    """The spring and damper between a real joint and its counterpart in the plant."""

    stiffness: Annotated[ByMotion, PerMotion("N*m/rad", above=0)] | None = Field(
        default=None, description="The spring's stiffness; by default, set from the twin's inertia and the rate."
    )
    damping: Annotated[ByMotion, PerMotion("N*m*s/rad", at_least=0)] | None = Field(
        default=None, description="The damping; by default, set in the same way."
    )
    tolerance: Annotated[ByMotion, PerMotion("rad", above=0)] | None = Field(
        default=None, description="How far the two may move apart before the run is aborted; by default, 0.2 rad."
    )


class PlantConfig(Config):
    """The keys that the harness reads from any plant."""

    step: Duration | None = Field(
        default=None,
        description="The longest step, by default the model's own. A whole fraction of the tick's period is used.",
    )
    coupling: Coupling = Field(default=Coupling(), description="How a real joint is joined to the simulated ones.")


@dataclass(frozen=True)
class RigPlant:
    keys: PlantConfig
    component: Component
    model: PlantModel
    real: Sequence[str] = ()  # the joints that have a motor of their own, while the others are simulated

    def own_values(self, axis: str) -> dict[str, float]:
        """Return the inertia and friction that the model has for a joint, if they can be replaced."""
        parameters, port = self.model.spec.parameters, self.model.port
        return {key: parameters[port(key, axis)] for key in JOINT_PARAMETERS if port(key, axis) in parameters}


def load_plant(document: Document) -> RigPlant | None:
    """Load the rig's plant, if it has one. Every axis but a load motor drives one of its joints. Raises FileError.

    This precedes the validation of the axes, since a joint's type decides the units of its axis.
    """
    axes = document.tree["axes"]
    if (given := document.tree.get("plant")) is None:
        for name in (name for name, axis in axes.items() if axis.get("joint")):
            raise document.error(("axes", name, "joint"), "needs a `plant` in the rig. Add one, or delete this.")
        return None
    own = {key: value for key, value in given.items() if key in PlantConfig.model_fields}
    with document.locating(*PLANT):
        kind = component_keys(given.get("kind"), "plant")
    component = document.validate(kind, PLANT, {key: value for key, value in given.items() if key not in own})
    joints = {name: str(axis.get("joint") or name) for name, axis in axes.items() if not axis.get("shaft")}
    try:
        model = model_of(component, joints)
    except ConfigError as error:
        raise document.error(error.where if "axes" in error.where[:1] else (*PLANT, *error.where), str(error)) from None
    return RigPlant(document.validate(PlantConfig, PLANT, own), component, model)


def bind_plant(plant: RigPlant, axes: Axes, links: Links, *, is_simulated: bool) -> RigPlant:
    """Check the axes that drive the plant's joints, and find those that stay real. Raises ConfigError."""
    _check_joints(plant.model, axes)
    real = _real_joints(plant.model, axes, links)
    return replace(plant, real=() if is_simulated else real)


def _check_joints(model: PlantModel, axes: Axes) -> None:
    driven_by: dict[str, str] = {}
    for name, joint in model.joints.items():
        if driven_by.setdefault(joint.name, name) != name:
            raise ConfigError(f"drives {joint.name}, as {driven_by[joint.name]} does. Keep one.", "axes", name)
        if axes[name].origin == "start":
            fix = "Delete it, and zero the drive at the model's zero."
            raise ConfigError(f"is start, but a joint's position must be the model's. {fix}", "axes", name, "origin")


def _real_joints(model: PlantModel, axes: Axes, links: Links) -> list[str]:
    """Return the joints that stay on a bench: those on a port, or else those with a link, unless all of them are."""
    served = [name for name in model.joints if axes[name].role == "served"]
    linked = [name for name in model.joints if axes[name].link]
    on_ports = [name for name in linked if links[str(axes[name].link)].channel and name not in served]
    for name in (name for name in model.joints if served and name not in served):
        problem = f"is {axes[name].role}, but {served[0]}, a joint of the same plant, is served."
        raise ConfigError(f"{problem} Give all its joints that role.", "axes", name, "role")
    real = on_ports or linked
    if len(real) == len(model.joints):
        return []
    for name in (name for name in model.joints if real and axes[name].role != "driven"):
        raise ConfigError("must be driven, since only some of the plant's joints are real.", "axes", name, "role")
    if real and not model.accepts_state:
        raise ConfigError("cannot start from a real joint's position. Simulate all joints, or none.", *PLANT, "kind")
    return real


def check_groups(groups: Mapping[str, Sequence[str]], axes: Collection[str], taken: Collection[str]) -> None:
    """Check each group's name and members. `taken` are the names that signals already use."""
    for name, members in groups.items():
        if name in axes or name in taken:
            raise ConfigError("has a name that signals already use. Rename the group.", "groups", name)
        for index, member in enumerate(members):
            if member not in axes:
                raise ConfigError(f"is {member}, which is not an axis. {suggest(member, axes)}", "groups", name, index)
            if member in members[:index]:
                raise ConfigError(f"is {member}, which is listed twice. Delete one.", "groups", name, index)


def vectors_of(groups: Mapping[str, Sequence[str]], plant: RigPlant | None, linear: Collection[str]) -> Vectors:
    if not plant:
        return Vectors(groups, linear=linear)
    model = plant.model
    keyframes = {
        name: {axis: values[model.port("position", axis)] for axis in model.joints}
        for name, values in model.keyframes.items()
    }
    joints = {axis: joint.name for axis, joint in model.joints.items()}
    return Vectors(groups, {}, joints, keyframes, linear).with_signals(f"plant.{name}" for name in model.signals)
