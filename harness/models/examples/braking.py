"""The braking lab: a point mass approaches an obstacle, and a policy brakes based on assumed friction and latency."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from twinrig.config.fields import Time, Unit
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.sdk.component import policy, world

GRAVITY_M_S2 = 9.81
CRASH_SPEED_M_S = 0.05
STOPPED_SPEED_M_S = 0.01
Friction = Annotated[float, Unit("", above=0)]


@dataclass(frozen=True)
class Floor:
    speed: Annotated[float, Unit("m/s", at_least=0), Field(description="The initial speed.")] = 3.2
    obstacle: Annotated[float, Unit("m", above=0), Field(description="The initial distance to the obstacle.")] = 5.5
    friction: Annotated[Friction, Field(description="The floor's coefficient of friction.")] = 0.6
    latency: Annotated[Time, Field(description="The time from the brake command to the start of braking.")] = 0.05


@dataclass(frozen=True)
class Assumptions:
    assumed_friction: Annotated[Friction, Field(description="The coefficient of friction that the policy assumes.")]
    assumed_latency: Annotated[Time, Field(description="The brake latency that the policy assumes.")]
    margin: Annotated[
        float, Unit("m"), Field(description="A distance that is added to the expected stopping distance.")
    ]


class Brake(Record):
    brake: float


class PointMass(Record):
    position: Annotated[float, "m"]
    speed: Annotated[float, "m/s"]
    clearance: Annotated[float, "m"]
    crashed: float
    done: float


class BrakingState(Record):
    steps_since_command: float
    latency_steps: float
    stopping_s_per_speed: float  # the reciprocal of the deceleration


@world(parameters=Floor, state=BrakingState, reads=Brake, writes=PointMass, connect={"brake": "policy.brake"})
def braking_lab(inputs: Brake, point: PointMass, floor: Floor, state: BrakingState, clock: Clock) -> None:
    """A point mass that decelerates at friction times g, starting one latency after the brake command."""
    deceleration = floor.friction * GRAVITY_M_S2
    if clock.first:  # divide only once, since divisions would take most of a step's time
        point.speed, state.stopping_s_per_speed = floor.speed, 1.0 / deceleration
        state.latency_steps = np.ceil(floor.latency / clock.dt_s - 1e-9)
    else:
        state.steps_since_command += 1.0 if inputs.brake + state.steps_since_command != 0.0 else 0.0
        is_braking = state.steps_since_command > state.latency_steps
        applied_deceleration = deceleration if is_braking else 0.0
        moving_s = min(clock.dt_s, point.speed * state.stopping_s_per_speed) if is_braking else clock.dt_s
        point.position += point.speed * moving_s - 0.5 * applied_deceleration * moving_s**2
        point.speed = max(point.speed - applied_deceleration * clock.dt_s, 0.0)
    point.clearance = floor.obstacle - point.position
    if point.clearance <= 0.0 and point.speed > CRASH_SPEED_M_S:
        # Subtract the remaining stopping distance, so that a search can tell a light impact from a severe one.
        coasting_s = max(state.latency_steps - state.steps_since_command, 0.0) * clock.dt_s
        point.clearance -= point.speed * coasting_s + 0.5 * point.speed**2 * state.stopping_s_per_speed
        point.crashed = 1.0
    point.done = point.crashed or point.speed <= STOPPED_SPEED_M_S


class BrakingInputs(Record):
    speed: Annotated[float, "m/s"]
    distance: Annotated[float, "m"]


@policy(
    parameters=Assumptions,
    reads=BrakingInputs,
    writes=Brake,
    connect={"speed": "world.speed", "distance": "world.clearance"},
)
def braking(inputs: BrakingInputs, outputs: Brake, assumed: Assumptions, state: Record, clock: Clock) -> None:
    """A brake that latches on when the expected stopping distance reaches the remaining distance."""
    stopping_m = inputs.speed**2 / (2.0 * assumed.assumed_friction * GRAVITY_M_S2)
    if stopping_m + inputs.speed * assumed.assumed_latency + assumed.margin >= inputs.distance:
        outputs.brake = 1.0
