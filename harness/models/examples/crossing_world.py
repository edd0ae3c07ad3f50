"""The `shared_crossing` world: a warehouse robot's aisle crosses a traffic lane for people and forklifts.

The robot's front starts at 0. The stop boundary is at `run_up`, and the lane begins `stop_boundary` beyond it. An
actor is the person or forklift. Its gap is the distance from its front to the robot's near side, and is negative once
it has entered the aisle.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

from pydantic import Field

from twinrig.config.fields import Duration, Fraction, Time, Unit
from twinrig.loop.block import clamp
from twinrig.loop.jit.primitives import address_of, floats_at
from twinrig.loop.jit.structs import Record, names_of
from twinrig.loop.layout import Clock
from twinrig.loop.random import normal, uniform
from twinrig.models.examples.braking import GRAVITY_M_S2, Friction
from twinrig.models.worlds import Length, Ratio
from twinrig.sdk.component import world

PERSON_SIZE_M = (0.6, 0.6)  # length and width
FORKLIFT_SIZE_M = (2.5, 1.2)
LANE_WIDTH_M = 1.2
FAR_M = 10.0  # the cap on gaps and clearances, which keeps them finite when there is no actor
_AT_REST_M_S, _MOVING_M_S = 0.02, 0.1
_CREEP_M_S = 0.1  # slip is relative to the speed, or to this value at lower speeds
_SLOTS = 16  # the length of the delay line, which is kept in the state so that each episode can have its own latency

Distance = Annotated[float, Unit("m", at_least=0)]
LinearSpeed = Annotated[float, Unit("m/s", above=0)]
Acceleration = Annotated[float, Unit("m/s^2", above=0)]


class Actor(IntEnum):
    NONE = 0
    PERSON = 1
    FORKLIFT = 2


class _Draw(IntEnum):
    PRESENCE = 0
    KIND = 1
    SPEED = 2
    ARRIVAL = 3
    MISS = 4
    FALSE_ALARM = 5
    FALSE_GAP = 6
    NOISE = 7
    GROUND_SPEED = 9  # a normal draw n uses the uniform draws 2n and 2n + 1


@dataclass(frozen=True)
class Warehouse:
    mass: Annotated[float, Unit("kg", above=0), Field(description="The mass of the empty robot.")] = 60.0
    payload: Annotated[float, Unit("kg", at_least=0), Field(description="The mass of the payload.")] = 90.0
    driven_share: Annotated[
        float,
        Unit("", above=0, at_most=1),
        Field(description="The fraction of the robot's weight on the driven wheels."),
    ] = 0.8
    payload_share: Annotated[
        Fraction, Field(description="The fraction of the payload's weight on the driven wheels.")
    ] = 0.5
    length: Annotated[Length, Field(description="The robot's length.")] = 0.9
    width: Annotated[Length, Field(description="The robot's width.")] = 0.7
    wheel_radius: Annotated[Length, Field(description="The radius of a driven wheel.")] = 0.1
    gear_ratio: Annotated[Ratio, Field(description="The turns of the axis for each turn of the wheel.")] = 4.0
    driven_wheels: Annotated[
        float, Unit("", at_least=1), Field(description="The number of wheels that share the driving torque.")
    ] = 2.0
    peak_slip: Annotated[
        float,
        Unit("", above=0, at_most=1),
        Field(description="The slip ratio at which the tyre reaches its full grip."),
    ] = 0.1
    rolling_resistance: Annotated[Fraction, Field(description="The coefficient of rolling resistance.")] = 0.015
    latency: Annotated[
        float,
        Unit("s", at_least=0, at_most=1),
        Field(description="The delay from the axis's motion to the tyre's, up to 1 s."),
    ] = 0.1

    run_up: Annotated[Distance, Field(description="The distance from the start to the stop boundary.")] = 1.5
    stop_boundary: Annotated[
        Distance, Field(description="The distance from the stop boundary to the traffic lane.")
    ] = 1.4
    required_clearance: Annotated[
        Distance, Field(description="The distance to an actor below which there is a violation.")
    ] = 0.25
    aisle_friction: Annotated[Friction, Field(description="The dry floor's friction before the stop boundary.")] = 0.61
    crossing_friction: Annotated[Friction, Field(description="The dry floor's friction past the stop boundary.")] = 0.52
    wet_friction: Annotated[Friction, Field(description="The friction of a fully wet floor.")] = 0.34
    wetness: Annotated[Fraction, Field(description="How wet the floor is, from 0 (dry) to 1 (fully wet).")] = 0.0

    actor_probability: Annotated[
        Fraction, Field(description="The probability that a person or forklift (an actor) comes.")
    ] = 0.7
    forklift_share: Annotated[Fraction, Field(description="The probability that the actor is a forklift.")] = 0.3
    person_speed: Annotated[LinearSpeed, Field(description="The mean speed of a person.")] = 1.4
    forklift_speed: Annotated[LinearSpeed, Field(description="The mean speed of a forklift.")] = 2.0
    speed_spread: Annotated[
        float,
        Unit("", at_least=0, at_most=0.9),
        Field(description="The largest relative deviation of an actor's speed from its mean."),
    ] = 0.2
    arrival: Annotated[Time, Field(description="The mean time at which the actor would enter the aisle.")] = 3.0
    arrival_spread: Annotated[Time, Field(description="The largest deviation from `arrival`, either way.")] = 2.0
    arrival_distance: Annotated[
        Distance, Field(description="If above 0, the actor appears when the robot is this far from the lane.")
    ] = 0.0
    gives_way: Annotated[bool, Field(description="Whether the actor waits if the robot blocks the lane.")] = True
    give_way_gap: Annotated[
        Distance, Field(description="The distance from the robot's path at which the actor gives way.")
    ] = 0.5

    sight: Annotated[
        Length, Field(description="The distance from the robot's path beyond which shelves hide an actor.")
    ] = 2.0
    detector_period: Annotated[Duration, Field(description="The time between the detector's frames.")] = 0.05
    detector_latency: Annotated[Time, Field(description="The age of the scene in each detector frame.")] = 0.15
    detector_noise: Annotated[Distance, Field(description="The standard deviation of a detected distance.")] = 0.05
    miss_probability: Annotated[Fraction, Field(description="The probability that a frame misses an actor.")] = 0.1
    false_alarm_probability: Annotated[
        Fraction, Field(description="The probability of a false detection in a frame.")
    ] = 0.002
    ground_speed_noise: Annotated[
        float, Unit("m/s", at_least=0), Field(description="The standard deviation of the ground-speed sensor's noise.")
    ] = 0.01

    stream: Annotated[
        float, Unit("", at_least=0), Field(description="The random stream, which twinrig sets from the seed.")
    ] = 0.0


class WheelInput(Record):
    wheel_velocity: Annotated[float, "rad/s"]


class Scene(Record):
    position: Annotated[float, "m"]
    to_boundary: Annotated[float, "m"]
    actor_gap: Annotated[float, "m"]
    detected_gap: Annotated[float, "m"]
    clearance: Annotated[float, "m"]
    least_clearance: Annotated[float, "m"]
    friction: float
    actor: float
    detected: float
    violation: float
    collision: float
    needless_stop: float
    done: float
    speed: Annotated[float, "m/s"]
    slip_speed: Annotated[float, "m/s"]
    ground_speed: Annotated[float, "m/s"]
    needed_torque: Annotated[float, "N*m"]
    travel_time: Annotated[float, "s"]
    energy: Annotated[float, "J"]


class SceneState(Record):
    """The named part of the state, which comes after the slots of the delay line."""

    ticks: float
    frames: float  # detector frames so far
    actor_speed: float
    arrival_s: float
    decided: float  # 1 once the actor has chosen whether to give way
    gave_way: float
    under_way: float  # 1 while the robot is moving


@world(
    parameters=Warehouse,
    state=[*(f"rim_speed_{slot}" for slot in range(_SLOTS)), *names_of(SceneState)],
    reads=WheelInput,
    writes=Scene,
    connect={"wheel_velocity": "wheel.velocity"},
)
def shared_crossing(inputs: WheelInput, scene: Scene, site: Warehouse, state: SceneState, clock: Clock) -> None:
    """A robot, driven by the measured wheel through a tyre model, at a crossing with people and forklifts."""
    if not state.ticks:
        _draw_actor(scene, site, state, clock.episode)
        scene.least_clearance = FAR_M
    scene.travel_time = state.ticks * clock.dt_s
    rim_speed = inputs.wheel_velocity * site.wheel_radius / site.gear_ratio
    _move_robot(scene, site, _delayed(state, rim_speed, site.latency / clock.dt_s), clock.dt_s)
    noise = normal(site.stream, clock.episode, int(state.ticks), _Draw.GROUND_SPEED)
    scene.ground_speed = scene.speed + site.ground_speed_noise * noise
    _move_actor(scene, site, state)
    if scene.travel_time >= state.frames * site.detector_period - 1e-9:
        _detect(scene, site, state, clock.episode)
        state.frames += 1
    _score(scene, site, state)
    state.ticks += 1


def _draw_actor(scene: Scene, site: Warehouse, state: SceneState, episode: int) -> None:
    if uniform(site.stream, episode, 0, _Draw.PRESENCE) < site.actor_probability:
        is_forklift = uniform(site.stream, episode, 0, _Draw.KIND) < site.forklift_share
        scene.actor = Actor.FORKLIFT if is_forklift else Actor.PERSON
    nominal_speed = site.forklift_speed if scene.actor == Actor.FORKLIFT else site.person_speed
    state.actor_speed = nominal_speed * (1.0 + site.speed_spread * _symmetric_draw(site, episode, _Draw.SPEED))
    scheduled_s = site.arrival + site.arrival_spread * _symmetric_draw(site, episode, _Draw.ARRIVAL)
    state.arrival_s = math.inf if site.arrival_distance else scheduled_s


def _symmetric_draw(site: Warehouse, episode: int, index: int) -> float:
    """Return a uniform draw from [-1, 1)."""
    return 2.0 * uniform(site.stream, episode, 0, index) - 1.0


def _delayed(state: SceneState, value: float, delay_ticks: float) -> float:
    """Return the value from `delay_ticks` ago. The line is decimated to fit any delay, and interpolated linearly."""
    line, tick = floats_at(address_of(state)), int(state.ticks)
    stride = int(delay_ticks / (_SLOTS - 2)) + 1
    if tick % stride == 0:
        line[tick // stride % _SLOTS] = value
    position = max(tick - delay_ticks, 0.0) / stride
    earlier = line[int(position) % _SLOTS]
    later = line[(int(position) + 1) % _SLOTS]
    return earlier + (position - int(position)) * (later - earlier)


def _grip_n(scene: Scene, site: Warehouse) -> float:
    return scene.friction * GRAVITY_M_S2 * (site.driven_share * site.mass + site.payload_share * site.payload)


def _move_robot(scene: Scene, site: Warehouse, rim_speed: float, dt_s: float) -> None:
    """Advance the robot. Tyre force grows with slip, up to the grip. The step is implicit, since that is stiff."""
    dry = site.aisle_friction if scene.position < site.run_up else site.crossing_friction
    scene.friction = dry + site.wetness * (site.wet_friction - dry)
    mass, grip = site.mass + site.payload, _grip_n(scene, site)
    slope = grip / (site.peak_slip * max(abs(rim_speed), abs(scene.speed), _CREEP_M_S))
    force = clamp(slope * (rim_speed - scene.speed) / (1.0 + slope * dt_s / mass), -grip, grip)
    scene.position += (scene.speed + 0.5 * force / mass * dt_s) * dt_s
    scene.speed += force / mass * dt_s
    scene.to_boundary = site.run_up - scene.position
    scene.slip_speed = rim_speed - scene.speed
    force += site.rolling_resistance * mass * GRAVITY_M_S2 * clamp(rim_speed / _CREEP_M_S, -1.0, 1.0)
    scene.needed_torque = force * site.wheel_radius / (site.gear_ratio * site.driven_wheels)
    scene.energy += max(force * rim_speed, 0.0) * dt_s  # no regeneration


def _actor_size_m(scene: Scene) -> tuple[float, float]:
    return FORKLIFT_SIZE_M if scene.actor == Actor.FORKLIFT else PERSON_SIZE_M


def _free_gap(state: SceneState, time_s: float) -> float:
    """Return the gap that the actor would have at this time if it did not give way."""
    return state.actor_speed * (state.arrival_s - time_s)


def _move_actor(scene: Scene, site: Warehouse, state: SceneState) -> None:
    """Advance the actor. At `give_way_gap` it waits if the robot already blocks the lane, and otherwise never stops."""
    to_lane = scene.to_boundary + site.stop_boundary
    if state.arrival_s == math.inf and to_lane <= site.arrival_distance:
        state.arrival_s = scene.travel_time + site.sight / state.actor_speed
    gap = _free_gap(state, scene.travel_time) if scene.actor else FAR_M
    if gap <= site.give_way_gap and not state.decided:
        state.decided = 1.0
        state.gave_way = site.gives_way != 0.0 and to_lane < site.required_clearance
    scene.actor_gap = site.give_way_gap if state.gave_way else min(gap, FAR_M)


def _is_in_view(scene: Scene, site: Warehouse, gap: float) -> bool:
    """Whether the actor is visible: it has passed the edge of the shelves, and has not yet left the aisle."""
    return bool(scene.actor != Actor.NONE and -(site.width + _actor_size_m(scene)[0]) <= gap <= site.sight)


def _detect(scene: Scene, site: Warehouse, state: SceneState, episode: int) -> None:
    """Produce one detector frame, which shows the scene of one latency ago. It detects only moving actors ahead."""
    frame = int(state.frames)
    gap = _free_gap(state, scene.travel_time - site.detector_latency)
    moving = _is_in_view(scene, site, gap) and not (state.gave_way and gap <= site.give_way_gap)
    scene.detected, scene.detected_gap = 0.0, FAR_M
    if scene.to_boundary + site.stop_boundary < 0.0:
        return
    if moving and uniform(site.stream, episode, frame, _Draw.MISS) >= site.miss_probability:
        scene.detected = 1.0
        scene.detected_gap = gap + site.detector_noise * normal(site.stream, episode, frame, _Draw.NOISE)
    elif uniform(site.stream, episode, frame, _Draw.FALSE_ALARM) < site.false_alarm_probability:
        scene.detected = 1.0
        scene.detected_gap = site.sight * uniform(site.stream, episode, frame, _Draw.FALSE_GAP)


def _score(scene: Scene, site: Warehouse, state: SceneState) -> None:
    """Update the clearance and the outcome. Robot and actor are rectangles, and the actor keeps to the near edge."""
    actor_length, actor_width = _actor_size_m(scene)
    to_lane = scene.to_boundary + site.stop_boundary
    along = max(to_lane, -to_lane - actor_width - site.length, 0.0)
    across = max(scene.actor_gap, -scene.actor_gap - actor_length - site.width, 0.0)
    scene.clearance = min(math.hypot(along, across), FAR_M)
    if scene.clearance == 0.0:
        # Subtract the remaining stopping distance, so that a search can tell a light impact from a severe one.
        scene.clearance -= 0.5 * (site.mass + site.payload) * scene.speed**2 / _grip_n(scene, site)
        scene.collision = 1.0
    scene.least_clearance = min(scene.least_clearance, scene.clearance)
    scene.violation = scene.collision != 0.0 or scene.least_clearance < site.required_clearance
    if scene.speed > _MOVING_M_S:
        state.under_way = 1.0
    elif state.under_way and scene.speed < _AT_REST_M_S:
        state.under_way = 0.0
        if not _is_in_view(scene, site, scene.actor_gap):
            scene.needless_stop = 1.0
    scene.done = scene.collision != 0.0 or -to_lane >= LANE_WIDTH_M + site.length
