"""A scenario's `start`: the pose that a robot has when the policy takes over."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from twinrig.config.document import suggest
from twinrig.config.fields import Config, Duration, Unit
from twinrig.config.units import NO_DIMENSION, Quantity, parse_quantity
from twinrig.loop.axis import Mode
from twinrig.schema.rig import Rig
from twinrig.util.errors import ConfigError


def _read_pose(given: Any) -> str | dict[str, list[Quantity]]:
    if isinstance(given, str):
        return str(given)
    if not (isinstance(given, dict) and given):
        raise ConfigError("must be the name of a keyframe, or positions by axis or group, as in {knee: -1.5 rad}.")
    pose = {}
    for name, values in given.items():
        try:
            pose[name] = list(map(parse_quantity, values if isinstance(values, list) else [values]))
        except ConfigError as error:
            raise ConfigError(str(error), name) from None
    return pose


Pose = Annotated[
    str | dict[str, list[Quantity]], PlainValidator(_read_pose), WithJsonSchema({"type": ["string", "object"]})
]


class Start(Config):
    """The starting pose. Simulated axes begin in it, and real ones are moved to it after they are armed."""

    pose: Pose = Field(description="The name of a keyframe of the plant, or the position of each axis or group.")
    within: Duration = Field(default=2.0, description="The time that the move takes.")
    tolerance: Annotated[float, Unit("rad", above=0)] = Field(
        default=0.1, description="How far from the pose an axis may be after the move. Beyond that the run is blocked."
    )
    kp: Annotated[float, Unit("N*m/rad", above=0)] | None = Field(
        default=None, description="The stiffness during the move; by default, each drive's own position mode is used."
    )
    kd: Annotated[float, Unit("N*m*s/rad", at_least=0)] | None = Field(
        default=None, description="With `kp`: the damping during the move."
    )

    @model_validator(mode="after")
    def _check_gains(self) -> Self:
        if (self.kp is None) != (self.kd is None):
            raise ConfigError("is missing. Give both `kp` and `kd`, or neither.", "kd" if self.kp else "kp")
        return self

    def applied_to(self, rig: Rig) -> Rig:
        """Return the rig with this starting pose. Raises ConfigError."""
        positions = dict(self._positions(rig))
        for name, position in positions.items():
            axis, (low, high) = rig.axes[name], rig.axes[name].limits.position
            if not low <= position <= high:
                raise ConfigError(f"puts {name} at {axis.limits.show(position, 'rad')}, beyond its limits.", "pose")
            if axis.role == "driven" and not (Mode.IMPEDANCE in axis.modes if self.kp else axis.hold_mode):
                mode = "an impedance mode" if self.kp else "a mode that holds a position"
                raise ConfigError(f"moves {name}, whose drive lacks {mode}. Leave it out.", "pose")
            for key in (key for key in ("kp", "kd") if self.kp and getattr(self, key) > axis.greatest_gain(key)):
                raise ConfigError(f"is above the {axis.greatest_gain(key):g} that {name} allows. Lower it.", key)
        return replace(rig, start_positions=positions, start_keyframe=self.pose if isinstance(self.pose, str) else None)

    def _positions(self, rig: Rig) -> Iterator[tuple[str, float]]:
        vectors = rig.vectors
        if isinstance(self.pose, str):
            if self.pose not in vectors.keyframes:
                fix = suggest(self.pose, vectors.keyframes) if vectors.keyframes else "Give each axis's position."
                raise ConfigError(f"is {self.pose}, which is not a keyframe of the rig's plant. {fix}", "pose")
            yield from vectors.keyframes[self.pose].items()
            return
        for name, values in self.pose.items():
            if not set(axes := vectors.axes(name)) <= rig.axes.keys():
                raise ConfigError(f"is no axis or group. {suggest(name, [*rig.axes, *vectors.groups])}", "pose", name)
            if len(values) not in (1, len(axes)):
                fix = "Give one for all, or one for each."
                raise ConfigError(f"has {len(values)} values for {len(axes)} axes. {fix}", "pose", name)
            for axis, value in zip(axes, values * len(axes), strict=False):
                is_bare = len(values) > 1 and value.dimension == NO_DIMENSION  # as in a trainer's configuration
                yield axis, value.value if is_bare else value.to(vectors.command_unit(axis, "position"), "pose", name)
