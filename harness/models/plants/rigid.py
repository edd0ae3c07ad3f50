"""The default twin: an inertia with viscous and Coulomb friction, under the drive's control loops."""

import math
from typing import Annotated, Self

from pydantic import Field, model_validator

from twinrig.config.fields import Duration, Time, Unit
from twinrig.config.motion import OutputSpeed, OutputTorque, OutputUnit, Position, scale_defaults, travel_being_read
from twinrig.loop.block import block
from twinrig.loop.jit.structs import names_of, units_of
from twinrig.loop.layout import Clock
from twinrig.models.plants.mechanics import EndStops, LoadMotion, Mechanics, Mechanism, Twist, dry_friction, move
from twinrig.models.servo import DRIVE_INPUTS, MOTION, DriveInputs, Motion, ServoGains, ServoState, servo_torque
from twinrig.sdk.component import BlockSpec, Component
from twinrig.util.errors import ConfigError

LOOP_GAINS = names_of(ServoGains)
MAX_STEP_S = 250e-6
_DEFAULT_BANDWIDTH_RAD_S = 60.0


class RigidOutputs(Motion, LoadMotion):
    """The motion of the shaft, and of a flexible load."""


class RigidParameters(Mechanism, ServoGains):
    """The parameters that `Rigid.numbers` returns."""


class RigidState(ServoState, Twist):
    """The state of the velocity loop and the spring."""


@block
def rigid(drive: DriveInputs, shaft: RigidOutputs, model: RigidParameters, state: RigidState, clock: Clock) -> None:
    steps = math.ceil(clock.dt_s / MAX_STEP_S - 1e-9)
    advance(drive, shaft, model, state, steps, clock.dt_s / steps)


def advance(
    drive: DriveInputs, shaft: RigidOutputs, model: RigidParameters, state: RigidState, steps: int, dt_s: float
) -> None:
    """Step the drive's loops and the mechanics that many times."""
    for _ in range(steps):
        shaft.torque = servo_torque(drive, model, state, shaft.position, shaft.velocity, dt_s)
        torque = model.gain * shaft.torque + model.offset + drive.load_torque
        dry = dry_friction(model, shaft.velocity)
        shaft.position, shaft.velocity = move(model, state, shaft.position, shaft.velocity, torque, dry, 0.5, dt_s)
    shaft.load_position, shaft.load_velocity = shaft.position - state.twist, shaft.velocity - state.twist_rate


class Twin(Component):
    """The keys that the harness reads from any twin."""

    delay: Annotated[Time, Unit("s", at_least=0, at_most=10)] = Field(
        default=0.0, description="The time from a command to its effect on feedback, up to 10 s."
    )
    horizon: Duration = Field(default=0.1, description="How often the `ahead` prediction is reset to feedback.")


class Rigid(Twin):
    """A load with viscous and Coulomb friction, and optionally gravity, end stops and a second mass on a spring."""

    kind: str = Field(default="rigid", description="The twin's model: `rigid`, or your own as `./FILE.py:FUNCTION`.")
    inertia: Annotated[float, OutputUnit("kg*m^2", above=0)] = Field(
        description="The moment of inertia, which with `load_inertia` is that of the motor's side alone."
    )
    viscous_friction: Annotated[float, OutputUnit("N*m*s/rad", at_least=0)] = Field(
        default=0.0, description="The friction torque per unit of speed."
    )
    viscous_asymmetry: Annotated[float, Unit("", at_least=-1, at_most=1)] = Field(
        default=0.0, description="The fraction by which viscous friction is higher forwards and lower backwards."
    )
    coulomb_friction: OutputTorque = Field(default=0.0, description="The dry friction while the shaft turns.")
    breakaway_friction: OutputTorque | None = Field(
        default=None,
        description="The dry friction at rest, by default the Coulomb friction (1.3 times that in an emulator).",
    )
    stribeck_velocity: OutputSpeed = Field(
        default=0.5, description="The speed over which breakaway friction falls to Coulomb friction."
    )
    gain: Annotated[float, Unit("", above=0)] = Field(
        default=1.0, description="The actual torque divided by the reported torque."
    )
    offset: Annotated[float, OutputUnit("N*m")] = Field(
        default=0.0, description="A constant torque on the shaft, such as a hoist's load."
    )
    gravity_torque: OutputTorque = Field(default=0.0, description="The torque of gravity with the arm horizontal.")
    gravity_angle: Position = Field(default=0.0, description="The arm's angle from straight down at position 0.")
    end_stops: tuple[Position, Position] | None = Field(
        default=None, description="The positions of two inelastic end stops, as `[LOW, HIGH]`."
    )
    load_inertia: Annotated[float, OutputUnit("kg*m^2", at_least=0)] = Field(
        default=0.0, description="The inertia of a second mass beyond a spring, or 0 for a rigid load."
    )
    stiffness: Annotated[float, OutputUnit("N*m/rad", at_least=0)] = Field(
        default=0.0, description="The stiffness of the spring between `inertia` and `load_inertia`."
    )
    damping: Annotated[float, OutputUnit("N*m*s/rad", at_least=0)] = Field(
        default=0.0, description="The damping of the spring between `inertia` and `load_inertia`."
    )
    velocity_gain: Annotated[float, OutputUnit("N*m*s/rad", at_least=0)] | None = Field(
        default=None,
        description="The proportional gain of the drive's velocity loop, by default derived from `inertia`.",
    )
    velocity_integrator_gain: Annotated[float, OutputUnit("N*m/rad", at_least=0)] | None = Field(
        default=None,
        description="The integral gain of the drive's velocity loop, by default `velocity_gain` times 2/s.",
    )
    position_gain: Annotated[float, Unit("1/s", at_least=0)] = Field(
        default=20.0, description="The proportional gain of the drive's position loop."
    )

    @model_validator(mode="after")
    def _adapt_to_linear_axis(self) -> Self:
        for key in self.model_fields_set & {"gravity_torque", "gravity_angle"} if travel_being_read() else ():
            raise ConfigError("describes an arm, but the axis is linear. Give its weight as `offset`, in N.", key)
        scale_defaults(self, "stribeck_velocity")
        return self

    @model_validator(mode="after")
    def _check_load(self) -> Self:
        if self.end_stops and self.end_stops[0] >= self.end_stops[1]:
            raise ConfigError("must be [LOW, HIGH], with LOW below HIGH.", "end_stops")
        if self.load_inertia and not self.stiffness:
            raise ConfigError(
                "is missing, and `load_inertia` needs it. For a rigid load, add its inertia to `inertia`.", "stiffness"
            )
        if (self.stiffness or self.damping) and "load_inertia" not in self.model_fields_set:
            raise ConfigError("is missing, so `stiffness` and `damping` have nothing to act on.", "load_inertia")
        return self

    def numbers(self) -> dict[str, float]:
        """Return the block's parameters. Loop gains that are not given default to a conservative tuning."""
        numbers = {name: getattr(self, name) for name in names_of(Mechanics) + LOOP_GAINS}
        numbers |= zip(names_of(EndStops), self.end_stops or (-math.inf, math.inf), strict=True)
        numbers["breakaway_friction"] = self.breakaway_friction or 0.0
        if self.velocity_gain is None:
            numbers["velocity_gain"] = _DEFAULT_BANDWIDTH_RAD_S * self.inertia
        if self.velocity_integrator_gain is None:
            numbers["velocity_integrator_gain"] = 2.0 * numbers["velocity_gain"]
        return numbers

    def block_spec(self) -> BlockSpec:
        writes = units_of(RigidOutputs) if self.load_inertia else MOTION
        return BlockSpec(rigid, self.numbers(), DRIVE_INPUTS, writes, self.connect)
