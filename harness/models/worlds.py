"""General-purpose worlds: a differential-drive vehicle, and a road load for a dynamometer."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from twinrig.config.fields import Angle, Speed, Torque, Unit
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.sdk.component import world

Length = Annotated[float, Unit("m", above=0)]
Ratio = Annotated[float, Unit("", above=0)]


@dataclass(frozen=True)
class Chassis:
    wheel_radius: Annotated[Length, Field(description="The radius of each wheel.")]
    track: Annotated[Length, Field(description="The distance between the wheels.")]
    gear_ratio: Annotated[Ratio, Field(description="The turns of the axis for each turn of the wheel.")] = 1.0
    start_x: Annotated[float, Unit("m"), Field(description="The initial x coordinate.")] = 0.0
    start_y: Annotated[float, Unit("m"), Field(description="The initial y coordinate.")] = 0.0
    start_heading: Annotated[Angle, Field(description="The initial heading, anticlockwise from the x axis.")] = 0.0


class Wheels(Record):
    left: Annotated[float, "rad/s"]
    right: Annotated[float, "rad/s"]


class Body(Record):
    x: Annotated[float, "m"]
    y: Annotated[float, "m"]
    heading: Annotated[float, "rad"]
    speed: Annotated[float, "m/s"]
    yaw_rate: Annotated[float, "rad/s"]


@world(parameters=Chassis, reads=Wheels, writes=Body)
def differential_drive(wheels: Wheels, body: Body, chassis: Chassis, state: Record, clock: Clock) -> None:
    """The pose of a vehicle on two wheels that do not slip. Heading counts anticlockwise from the x axis."""
    radius_m = chassis.wheel_radius / chassis.gear_ratio
    speed = 0.5 * radius_m * (wheels.left + wheels.right)
    yaw_rate = radius_m * (wheels.right - wheels.left) / chassis.track
    if clock.first:
        body.x, body.y, body.heading = chassis.start_x, chassis.start_y, chassis.start_heading
    else:
        # Move along the chord of the arc, which is exact at any tick rate if the wheel speeds are constant.
        arc_m = 0.5 * (body.speed + speed) * clock.dt_s
        half_turn = 0.25 * (body.yaw_rate + yaw_rate) * clock.dt_s
        chord_m = arc_m * math.sin(half_turn) / half_turn if half_turn else arc_m
        body.x += chord_m * math.cos(body.heading + half_turn)
        body.y += chord_m * math.sin(body.heading + half_turn)
        body.heading += 2.0 * half_turn
    body.speed, body.yaw_rate = speed, yaw_rate


@dataclass(frozen=True)
class Road:
    rolling: Annotated[Torque, Field(description="The rolling resistance, as a torque that opposes the motion.")] = 0.0
    viscous: Annotated[
        float, Unit("N*m*s/rad", at_least=0), Field(description="The viscous resistance per unit of speed.")
    ] = 0.0
    drag: Annotated[
        float,
        Unit("N*m*s^2/rad^2", at_least=0),
        Field(description="The aerodynamic resistance per unit of speed squared."),
    ] = 0.0
    grade: Annotated[float, Unit("N*m"), Field(description="The constant torque of a slope, positive uphill.")] = 0.0
    creep_velocity: Annotated[
        Speed, Field(description="The speed below which rolling resistance fades, to avoid chatter at rest.")
    ] = 1.0


class Shaft(Record):
    velocity: Annotated[float, "rad/s"]


class LoadTorque(Record):
    torque: Annotated[float, "N*m"]


@world(parameters=Road, reads=Shaft, writes=LoadTorque)
def road_load(shaft: Shaft, load: LoadTorque, road: Road, state: Record, clock: Clock) -> None:
    """The torque that rolling resistance, drag and a grade put on a shaft."""
    rolling = road.rolling * math.tanh(shaft.velocity / road.creep_velocity)
    load.torque = -(road.grade + rolling + (road.viscous + road.drag * abs(shaft.velocity)) * shaft.velocity)
