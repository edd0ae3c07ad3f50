"""A vehicle that two measured wheels drive.

A load for a dynamometer to play.
"""

import math
from dataclasses import dataclass
from typing import Annotated

from twinrig.config.fields import Angle, Speed, Torque, Unit
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock
from twinrig.sdk.component import world

Length = Annotated[float, Unit("m", above=0)]
Ratio = Annotated[float, Unit("", above=0)]


@dataclass(frozen=True)
class Chassis:
    wheel_radius: Length
    track: Length  # from one wheel to the other
    gear_ratio: Ratio = 1.0  # turns of the axis for one of the wheel
    start_x: Annotated[float, Unit("m")] = 0.0
    start_y: Annotated[float, Unit("m")] = 0.0
    start_heading: Angle = 0.0


@world(
    parameters=Chassis,
    reads={"left": "rad/s", "right": "rad/s"},
    writes={"x": "m", "y": "m", "heading": "rad", "speed": "m/s", "yaw_rate": "rad/s"},
)
def differential_drive(wheels: Struct, body: Struct, chassis: Struct, state: Struct, clock: Clock) -> None:
    """The pose of a vehicle on two wheels that do not slip. Heading counts anticlockwise from the x axis."""
    radius_m = chassis.wheel_radius / chassis.gear_ratio
    speed = 0.5 * radius_m * (wheels.left + wheels.right)
    yaw_rate = radius_m * (wheels.right - wheels.left) / chassis.track
    if clock.first:
        body.x, body.y, body.heading = chassis.start_x, chassis.start_y, chassis.start_heading
    else:
        # Along the chord of an arc, which is exact for steady wheels at any rate of ticks.
        arc_m = 0.5 * (body.speed + speed) * clock.dt_s
        half_turn = 0.25 * (body.yaw_rate + yaw_rate) * clock.dt_s
        chord_m = arc_m * math.sin(half_turn) / half_turn if half_turn else arc_m
        body.x += chord_m * math.cos(body.heading + half_turn)
        body.y += chord_m * math.sin(body.heading + half_turn)
        body.heading += 2.0 * half_turn
    body.speed, body.yaw_rate = speed, yaw_rate


@dataclass(frozen=True)
class Road:
    rolling: Torque = 0.0
    viscous: Annotated[float, Unit("N*m*s/rad", at_least=0)] = 0.0
    drag: Annotated[float, Unit("N*m*s^2/rad^2", at_least=0)] = 0.0
    grade: Annotated[float, Unit("N*m")] = 0.0
    creep_velocity: Speed = 1.0  # rolling resistance fades below this, or the load would chatter at rest


@world(parameters=Road, reads={"velocity": "rad/s"}, writes={"torque": "N*m"})
def road_load(shaft: Struct, load: Struct, road: Struct, state: Struct, clock: Clock) -> None:
    """The torque that rolling resistance, drag and a grade put on a shaft."""
    rolling = road.rolling * math.tanh(shaft.velocity / road.creep_velocity)
    load.torque = -(road.grade + rolling + (road.viscous + road.drag * abs(shaft.velocity)) * shaft.velocity)
