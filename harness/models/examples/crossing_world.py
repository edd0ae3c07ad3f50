"""The shared crossing: a warehouse robot whose aisle crosses a lane for people and forklifts.

The robot's front starts at 0. After `run_up` comes the stop boundary, and `stop_boundary` later the lane. An actor's
gap runs from its front to the robot's near side, and is negative once it has entered the aisle.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

from twinrig.config.fields import Duration, Fraction, Time, Unit
from twinrig.loop.block import clamp
from twinrig.loop.jit.primitives import Struct, address_of, floats_at
from twinrig.loop.layout import Clock
from twinrig.loop.random import normal, uniform
from twinrig.models.examples.braking import GRAVITY_M_S2, Friction
from twinrig.models.worlds import Length, Ratio
from twinrig.sdk.component import world

PERSON_SIZE_M = (0.6, 0.6)  # length and width
FORKLIFT_SIZE_M = (2.5, 1.2)
LANE_WIDTH_M = 1.2
FAR_M = 10.0  # gaps and clearances go no higher, so that they are finite without an actor
_AT_REST_M_S, _UNDER_WAY_M_S = 0.02, 0.1
_CREEP_M_S = 0.1  # slip is a share of the speed, but of no less than this
_SLOTS = 16  # of the delay line, which is table state so that each lane can have its own latency

Distance = Annotated[float, Unit("m", at_least=0)]
Pace = Annotated[float, Unit("m/s", above=0)]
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
    GROUND_SPEED = 9  # a normal draw takes two indices, from twice its own


@dataclass(frozen=True)
class Warehouse:
    mass: Annotated[float, Unit("kg", above=0)] = 60.0
    payload: Annotated[float, Unit("kg", at_least=0)] = 90.0
    driven_share: Annotated[float, Unit("", above=0, at_most=1)] = 0.8  # of the robot's weight; casters bear the rest
    payload_share: Fraction = 0.5  # likewise, of the payload's
    length: Length = 0.9
    width: Length = 0.7
    wheel_radius: Length = 0.1
    gear_ratio: Ratio = 4.0
    driven_wheels: Annotated[float, Unit("", at_least=1)] = 2.0
    peak_slip: Annotated[float, Unit("", above=0, at_most=1)] = 0.1
    rolling_resistance: Fraction = 0.015
    latency: Annotated[float, Unit("s", at_least=0, at_most=1)] = 0.1

    run_up: Distance = 1.5
    stop_boundary: Distance = 1.4
    required_clearance: Distance = 0.25
    aisle_friction: Friction = 0.61
    crossing_friction: Friction = 0.52  # from the stop boundary on
    wet_friction: Friction = 0.34
    wetness: Fraction = 0.0

    actor_probability: Fraction = 0.7
    forklift_share: Fraction = 0.3
    person_speed: Pace = 1.4
    forklift_speed: Pace = 2.0
    speed_spread: Annotated[float, Unit("", at_least=0, at_most=0.9)] = 0.2
    arrival: Time = 3.0  # when the actor would enter the aisle
    arrival_spread: Time = 2.0
    arrival_distance: Distance = 0.0  # if above 0, it comes into sight when the robot is that far from the lane
    gives_way: bool = True
    give_way_gap: Distance = 0.5

    sight: Length = 2.0  # shelves hide an actor whose gap is larger
    detector_period: Duration = 0.05
    detector_latency: Time = 0.15
    detector_noise: Distance = 0.05
    miss_probability: Fraction = 0.1
    false_alarm_probability: Fraction = 0.002
    ground_speed_noise: Annotated[float, Unit("m/s", at_least=0)] = 0.01

    stream: Annotated[float, Unit("", at_least=0)] = 0.0


@world(
    parameters=Warehouse,
    state=[
        *(f"rim_speed_{slot}" for slot in range(_SLOTS)),  # first, where `_delayed` finds them
        *("ticks", "frames", "actor_speed", "arrival_s", "decided", "gave_way", "under_way"),
    ],
    reads={"wheel_velocity": "rad/s"},
    writes={
        **dict.fromkeys(("position", "to_boundary", "actor_gap", "detected_gap", "clearance", "least_clearance"), "m"),
        **dict.fromkeys(("friction", "actor", "detected", "violation", "collision", "needless_stop", "done"), ""),
        **dict.fromkeys(("speed", "slip_speed", "ground_speed"), "m/s"),
        **{"needed_torque": "N*m", "travel_time": "s", "energy": "J"},
    },
    connect={"wheel_velocity": "wheel.velocity"},
)
def shared_crossing(inputs: Struct, scene: Struct, site: Struct, state: Struct, clock: Clock) -> None:
    """A robot that follows the measured wheel through a slipping tyre, to a crossing with people and forklifts."""
    if not state.ticks:
        _draw_actor(scene, site, state, clock.episode)
        scene.least_clearance = FAR_M
    scene.travel_time = state.ticks * clock.dt_s
    rim_speed = inputs.wheel_velocity * site.wheel_radius / site.gear_ratio
    _roll(scene, site, _delayed(state, rim_speed, site.latency / clock.dt_s), clock.dt_s)
    noise = normal(site.stream, clock.episode, int(state.ticks), _Draw.GROUND_SPEED)
    scene.ground_speed = scene.speed + site.ground_speed_noise * noise
    _move_actor(scene, site, state)
    if scene.travel_time >= state.frames * site.detector_period - 1e-9:
        _detect(scene, site, state, clock.episode)
        state.frames += 1
    _score(scene, site, state)
    state.ticks += 1


def _draw_actor(scene: Struct, site: Struct, state: Struct, episode: int) -> None:
    if uniform(site.stream, episode, 0, _Draw.PRESENCE) < site.actor_probability:
        is_forklift = uniform(site.stream, episode, 0, _Draw.KIND) < site.forklift_share
        scene.actor = Actor.FORKLIFT if is_forklift else Actor.PERSON
    usual_speed = site.forklift_speed if scene.actor == Actor.FORKLIFT else site.person_speed
    state.actor_speed = usual_speed * (1.0 + site.speed_spread * _either_way(site, episode, _Draw.SPEED))
    timed_s = site.arrival + site.arrival_spread * _either_way(site, episode, _Draw.ARRIVAL)
    state.arrival_s = math.inf if site.arrival_distance else timed_s


def _either_way(site: Struct, episode: int, index: int) -> float:
    return 2.0 * uniform(site.stream, episode, 0, index) - 1.0


def _delayed(state: Struct, value: float, delay_ticks: float) -> float:
    """Keeps every `stride`th value, so that any delay fits, and reads between them along straight lines."""
    line, tick = floats_at(address_of(state)), int(state.ticks)
    stride = int(delay_ticks / (_SLOTS - 2)) + 1
    if tick % stride == 0:
        line[tick // stride % _SLOTS] = value
    place = max(tick - delay_ticks, 0.0) / stride
    earlier: float = line[int(place) % _SLOTS]
    later: float = line[(int(place) + 1) % _SLOTS]
    return earlier + (place - int(place)) * (later - earlier)


def _grip_n(scene: Struct, site: Struct) -> float:
    grip: float = scene.friction * GRAVITY_M_S2 * (site.driven_share * site.mass + site.payload_share * site.payload)
    return grip


def _roll(scene: Struct, site: Struct, rim_speed: float, dt_s: float) -> None:
    """The tyre's force grows with slip up to the grip. The step is implicit, since a slow tyre is very stiff."""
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
    scene.energy += max(force * rim_speed, 0.0) * dt_s  # braking wins nothing back


def _actor_size_m(scene: Struct) -> tuple[float, float]:
    return FORKLIFT_SIZE_M if scene.actor == Actor.FORKLIFT else PERSON_SIZE_M


def _unhindered_gap(state: Struct, time_s: float) -> float:
    gap: float = state.actor_speed * (state.arrival_s - time_s)
    return gap


def _move_actor(scene: Struct, site: Struct, state: Struct) -> None:
    """At `give_way_gap` it waits for a robot that already blocks the lane. Otherwise it goes on, come what may."""
    to_lane = scene.to_boundary + site.stop_boundary
    if state.arrival_s == math.inf and to_lane <= site.arrival_distance:
        state.arrival_s = scene.travel_time + site.sight / state.actor_speed
    gap = _unhindered_gap(state, scene.travel_time) if scene.actor else FAR_M
    if gap <= site.give_way_gap and not state.decided:
        state.decided = 1.0
        state.gave_way = site.gives_way != 0.0 and to_lane < site.required_clearance
    scene.actor_gap = site.give_way_gap if state.gave_way else min(gap, FAR_M)


def _is_in_view(scene: Struct, site: Struct, gap: float) -> bool:
    """From the shelves' edge until it has left the aisle."""
    return bool(scene.actor != Actor.NONE and -(site.width + _actor_size_m(scene)[0]) <= gap <= site.sight)


def _detect(scene: Struct, site: Struct, state: Struct, episode: int) -> None:
    """One frame, of an older scene. The detector looks ahead, for things that move."""
    frame = int(state.frames)
    gap = _unhindered_gap(state, scene.travel_time - site.detector_latency)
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


def _score(scene: Struct, site: Struct, state: Struct) -> None:
    """Robot and actor are rectangles, and the actor keeps to the lane's near edge."""
    actor_length, actor_width = _actor_size_m(scene)
    to_lane = scene.to_boundary + site.stop_boundary
    along = max(to_lane, -to_lane - actor_width - site.length, 0.0)
    across = max(scene.actor_gap, -scene.actor_gap - actor_length - site.width, 0.0)
    scene.clearance = min(math.hypot(along, across), FAR_M)
    if scene.clearance == 0.0:
        # Less the distance still needed to stop, so that a search can tell a touch from a wreck.
        scene.clearance -= 0.5 * (site.mass + site.payload) * scene.speed**2 / _grip_n(scene, site)
        scene.collision = 1.0
    scene.least_clearance = min(scene.least_clearance, scene.clearance)
    scene.violation = scene.collision != 0.0 or scene.least_clearance < site.required_clearance
    if scene.speed > _UNDER_WAY_M_S:
        state.under_way = 1.0
    elif state.under_way and scene.speed < _AT_REST_M_S:
        state.under_way = 0.0
        if not _is_in_view(scene, site, scene.actor_gap):
            scene.needless_stop = 1.0
    scene.done = scene.collision != 0.0 or -to_lane >= LANE_WIDTH_M + site.length
