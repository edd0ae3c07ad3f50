"""The default twin: an inertia with viscous and Coulomb friction, under the drive's control loops."""

import math
from typing import Annotated, Self

from pydantic import model_validator

from twinrig.config.fields import Angle, Duration, Speed, Time, Torque, Unit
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
    dt_s = clock.dt_s / steps
    for _ in range(steps):
        shaft.torque = servo_torque(drive, model, state, shaft.position, shaft.velocity, dt_s)
        torque = model.gain * shaft.torque + model.offset + drive.load_torque
        dry = dry_friction(model, shaft.velocity)
        shaft.position, shaft.velocity = move(model, state, shaft.position, shaft.velocity, torque, dry, 0.5, dt_s)
    shaft.load_position, shaft.load_velocity = shaft.position - state.twist, shaft.velocity - state.twist_rate


class Twin(Component):
    """The keys that the harness reads from any twin."""

    delay: Annotated[Time, Unit("s", at_least=0, at_most=10)] = 0.0  # from a command to its effect on feedback
    horizon: Duration = 0.1  # how often the `ahead` prediction is reset to feedback


class Rigid(Twin):
    """A load with viscous and Coulomb friction, and optionally gravity, end stops and a second mass on a spring."""

    kind: str = "rigid"
    inertia: Annotated[float, Unit("kg*m^2", above=0)]
    viscous_friction: Annotated[float, Unit("N*m*s/rad", at_least=0)] = 0.0
    viscous_asymmetry: Annotated[float, Unit("", at_least=-1, at_most=1)] = 0.0  # positive: more friction forwards
    coulomb_friction: Torque = 0.0
    breakaway_friction: Torque | None = None  # the dry friction at rest
    stribeck_velocity: Speed = 0.5  # the speed over which breakaway friction falls to Coulomb friction
    gain: Annotated[float, Unit("", above=0)] = 1.0  # actual torque divided by reported torque
    offset: Annotated[float, Unit("N*m")] = 0.0
    gravity_torque: Torque = 0.0  # with the arm horizontal
    gravity_angle: Angle = 0.0  # of the arm from straight down, at position 0
    end_stops: tuple[Angle, Angle] | None = None
    load_inertia: Annotated[float, Unit("kg*m^2", at_least=0)] = 0.0  # on the far side of the spring from `inertia`
    stiffness: Annotated[float, Unit("N*m/rad", at_least=0)] = 0.0
    damping: Annotated[float, Unit("N*m*s/rad", at_least=0)] = 0.0
    velocity_gain: Annotated[float, Unit("N*m*s/rad", at_least=0)] | None = None
    velocity_integrator_gain: Annotated[float, Unit("N*m/rad", at_least=0)] | None = None
    position_gain: Annotated[float, Unit("1/s", at_least=0)] = 20.0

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

    def design(self) -> BlockSpec:
        writes = units_of(RigidOutputs) if self.load_inertia else MOTION
        return BlockSpec(rigid, self.numbers(), DRIVE_INPUTS, writes, self.connect)
