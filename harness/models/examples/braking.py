"""The braking lab: a point that runs at an obstacle, and a policy that brakes by what it assumes of the floor."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from twinrig.config.fields import Time, Unit
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock
from twinrig.sdk.component import policy, world

GRAVITY_M_S2 = 9.81
CRASH_SPEED_M_S = 0.05
STOPPED_SPEED_M_S = 0.01
Friction = Annotated[float, Unit("", above=0)]


@dataclass(frozen=True)
class Floor:
    speed: Annotated[float, Unit("m/s", at_least=0)] = 3.2
    obstacle: Annotated[float, Unit("m", above=0)] = 5.5
    friction: Friction = 0.6
    latency: Time = 0.05


@dataclass(frozen=True)
class Assumptions:
    assumed_friction: Friction
    assumed_latency: Time
    margin: Annotated[float, Unit("m")]


@world(
    parameters=Floor,
    state=["steps_since_command", "latency_steps", "stopping_s_per_speed"],
    reads={"brake": ""},
    writes={"position": "m", "speed": "m/s", "clearance": "m", "crashed": "", "done": ""},
    connect={"brake": "policy.brake"},
)
def braking_lab(inputs: Struct, point: Struct, floor: Struct, state: Struct, clock: Clock) -> None:
    """A point that slows at friction times g, a latency after the brake is commanded."""
    deceleration = floor.friction * GRAVITY_M_S2
    if clock.first:  # the only divisions, which would take most of a step's time
        point.speed, state.stopping_s_per_speed = floor.speed, 1.0 / deceleration
        state.latency_steps = np.ceil(floor.latency / clock.dt_s - 1e-9)
    else:
        state.steps_since_command += 1.0 if inputs.brake + state.steps_since_command != 0.0 else 0.0
        bites = state.steps_since_command > state.latency_steps
        slowing = deceleration if bites else 0.0
        moving_s = min(clock.dt_s, point.speed * state.stopping_s_per_speed) if bites else clock.dt_s
        point.position += point.speed * moving_s - 0.5 * slowing * moving_s**2
        point.speed = max(point.speed - slowing * clock.dt_s, 0.0)
    point.clearance = floor.obstacle - point.position
    if point.clearance <= 0.0 and point.speed > CRASH_SPEED_M_S:
        # Less the distance still needed to stop, so that a search can tell a touch from a wreck.
        coasting_s = max(state.latency_steps - state.steps_since_command, 0.0) * clock.dt_s
        point.clearance -= point.speed * coasting_s + 0.5 * point.speed**2 * state.stopping_s_per_speed
        point.crashed = 1.0
    point.done = point.crashed or point.speed <= STOPPED_SPEED_M_S


@policy(
    parameters=Assumptions,
    reads={"speed": "m/s", "distance": "m"},
    writes={"brake": ""},
    connect={"speed": "world.speed", "distance": "world.clearance"},
)
def braking(inputs: Struct, outputs: Struct, assumed: Struct, state: Struct, clock: Clock) -> None:
    """Brakes, once and for good, when the distance that it expects to need reaches the distance left."""
    stopping = inputs.speed**2 / (2.0 * assumed.assumed_friction * GRAVITY_M_S2)
    if stopping + inputs.speed * assumed.assumed_latency + assumed.margin >= inputs.distance:
        outputs.brake = 1.0
