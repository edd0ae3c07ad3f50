"""The blocks that join each axis's actuator to the plant.

A drive's loops are much faster than the plant's step, and holding their torque for a whole step would make a stiff
drive unstable. So within a step each actuator moves a stand-in for its joint: a plain inertia, under the load that the
joint had in the last step. The plant then gets the actuator's mean torque, and its result replaces the stand-in's.
"""

import math

from twinrig.graph.axis.monitor import RunTrip, raise_trip
from twinrig.loop.block import block
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, PlantFailure, Trip


class StandIn(Record):
    inertia: float


class StepInputs(Record):
    shaft_velocity: float
    position: float  # this and `velocity` are the plant's
    velocity: float
    load: float


class StepStart(Record):
    torque: float
    start_position: float
    start_velocity: float


@block
def pass_torque(joint: StepInputs, plant: StepStart, stand_in: StandIn, _s: Record, clock: Clock) -> None:
    """Give the plant the mean torque with which the actuator has just accelerated the stand-in."""
    plant.torque = stand_in.inertia * (joint.shaft_velocity - joint.velocity) / clock.dt_s - joint.load
    plant.start_position, plant.start_velocity = joint.position, joint.velocity


class FinishedStep(StepStart):
    is_braked: float
    driving_torque: float


class JointMotion(Record):
    position: float
    velocity: float
    load: float
    shaft_position: float
    shaft_velocity: float
    encoder_position: float  # the drive's estimates
    encoder_velocity: float
    output_position: float
    failure: float
    is_driven: float  # 1 once any of the plant's actuators has made torque


@block
def follow_joint(step: FinishedStep, joint: JointMotion, stand_in: StandIn, _s: Record, clock: Clock) -> None:
    """Move the actuator's shaft to the joint. A plant that has failed stands still, so that its drives can stop."""
    if not joint.failure and not math.isfinite(joint.position + joint.velocity):
        joint.failure = PlantFailure.NOT_FINITE
    if joint.failure or step.is_braked:
        joint.position, joint.velocity = step.start_position, 0.0
    load = stand_in.inertia * (joint.velocity - step.start_velocity) / clock.dt_s - step.torque
    joint.load = 0.0 if joint.failure or step.is_braked else load
    joint.encoder_position += joint.position - joint.shaft_position
    joint.encoder_velocity += joint.velocity - joint.shaft_velocity
    joint.output_position += joint.position - joint.shaft_position
    joint.shaft_position, joint.shaft_velocity = joint.position, joint.velocity
    if abs(step.torque) > step.driving_torque:
        joint.is_driven = 1.0


class Release(Record):
    released: float


@block
def release_at_start(_i: Record, plant: Release, _p: Record, _s: Record, clock: Clock) -> None:
    plant.released = clock.tick >= 0


class PlantStatus(Release):
    failure: float


class PlantGates(Record):
    held: float
    moves: float


@block
def hold_until_released(plant: PlantStatus, gates: PlantGates, _p: Record, _s: Record, _c: Clock) -> None:
    gates.held, gates.moves = not plant.released, plant.released != 0.0 and not plant.failure


class Failure(Record):
    failure: float


@block
def monitor_plant(plant: Failure, run: RunTrip, _p: Record, _s: Record, _c: Clock) -> None:
    if plant.failure:
        raise_trip(run, Trip.PLANT_FAILED, 0.0, plant.failure)
