"""A scenario's `start`: the pose that a robot has when the policy takes over."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from twinrig.config.document import suggest
from twinrig.config.fields import Config, Duration
from twinrig.config.motion import ByMotion, PerMotion
from twinrig.config.units import NO_DIMENSION, Quantity, parse_quantity
from twinrig.loop.axis import Mode
from twinrig.schema.rig import Rig
from twinrig.util.errors import ConfigError

START_TOLERANCE_RAD = 0.1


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
    tolerance: Annotated[ByMotion, PerMotion("rad", above=0)] | None = Field(
        default=None,
        description="How far from the pose an axis may end before the run is blocked; by default, 0.1 rad.",
    )
    kp: Annotated[ByMotion, PerMotion("N*m/rad", above=0)] | None = Field(
        default=None, description="The stiffness during the move; by default, each drive's own position mode is used."
    )
    kd: Annotated[ByMotion, PerMotion("N*m*s/rad", at_least=0)] | None = Field(
        default=None, description="With `kp`: the damping during the move."
    )

    @model_validator(mode="after")
    def _check_gains(self) -> Self:
        if (self.kp is None) != (self.kd is None):
            raise ConfigError("is missing. Give both `kp` and `kd`, or neither.", "kd" if self.kp else "kp")
        return self

    def tolerance_of(self, rig: Rig, name: str) -> float:
        axis = rig.axes[name]
        if self.tolerance and (axis.is_linear in self.tolerance.values or not self._is_mixed(rig)):
            return self.tolerance.for_axis(name, axis.is_linear, "tolerance")
        return START_TOLERANCE_RAD * (axis.travel_m_per_rad or 1.0)

    def _is_mixed(self, rig: Rig) -> bool:
        return len({rig.axes[name].is_linear for name, _ in self._positions(rig)}) > 1

    def gains_of(self, rig: Rig, name: str) -> dict[str, float]:
        """Return an axis's `kp` and `kd` during the move, which are 0 in the drive's own position mode."""
        gains, is_linear = {"kp": self.kp, "kd": self.kd}, rig.axes[name].is_linear
        return {key: gain.for_axis(name, is_linear, key) if gain else 0.0 for key, gain in gains.items()}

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
            self.tolerance_of(rig, name)
            gains = self.gains_of(rig, name)
            for key in (key for key in gains if self.kp and gains[key] > axis.greatest_gain(key)):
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
        # Groups come first, so that an axis's own position replaces its group's.
        for name, values in sorted(self.pose.items(), key=lambda item: item[0] in rig.axes):
            if not set(axes := vectors.axes(name)) <= rig.axes.keys():
                raise ConfigError(f"is no axis or group. {suggest(name, [*rig.axes, *vectors.groups])}", "pose", name)
            if len(values) not in (1, len(axes)):
                fix = "Give one for all, or one for each."
                raise ConfigError(f"has {len(values)} values for {len(axes)} axes. {fix}", "pose", name)
            for axis, value in zip(axes, values * len(axes), strict=False):
                is_bare = len(values) > 1 and value.dimension == NO_DIMENSION  # as in a trainer's configuration
                yield axis, value.value if is_bare else value.to(vectors.command_unit(axis, "position"), "pose", name)
