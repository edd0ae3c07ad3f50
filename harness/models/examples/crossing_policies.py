"""The `crossing` policy, for the shared crossing.

The `adaptive` policy for the shared crossing: it measures its grip and latency, and drives as fast as they allow.

It sets off by a step, so that the wheel slips. The ground speed then follows a straight line, whose slope is
the grip and whose start is the latency. It reads sensors only.
"""

import math
from dataclasses import dataclass
from typing import Annotated

from twinrig.config.fields import Time, Unit
from twinrig.loop.block import clamp
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock
from twinrig.models.examples.braking import GRAVITY_M_S2, Friction
from twinrig.models.examples.crossing_world import Acceleration, Distance, Pace, Warehouse, shared_crossing
from twinrig.models.worlds import Length, Ratio
from twinrig.sdk.component import policy

__all__ = ["crossing", "shared_crossing"]  # the world was released under this module's name too

_FIT_FROM, _FIT_TO = 0.15, 0.8  # shares of a step: clear of the noise at its start, and of the tyre's easing at its end
_LEAST_SAMPLES = 5
_LEAST_STEP_M_S = 0.3
_FIT_TIME_S = 1.0  # after which a step that was not followed is given up
_MOST_ERROR = 0.15  # the slope's standard error, as a share of it
_MOST_FRICTION = 1.2
_SURE_ERRORS = 2.0  # the friction is taken that many standard errors low
_MISMATCH_FILTER_S, _MOST_MISMATCH_M_S = 0.2, 0.2  # a wheel that speeds up leads the ground by some 0.13 m/s


@dataclass(frozen=True)
class Approach:
    approach_speed: Annotated[float, Unit("m/s", at_least=0)]
    brake_onset: Annotated[float, Unit("m")]  # before the stop boundary
    acceleration: Acceleration = 0.8
    deceleration: Acceleration = 3.0
    alert_gap: Distance = 2.0  # an actor that seems further off is ignored
    hold: Time = 0.5  # how long a detection counts, which bridges missed frames
    wheel_radius: Length = Warehouse.wheel_radius
    gear_ratio: Ratio = Warehouse.gear_ratio


@policy(
    parameters=Approach,
    state={"speed": 0.0, "alerted_s": -math.inf},
    reads={"to_boundary": "m", "detected": "", "detected_gap": "m"},
    writes={"velocity": "rad/s", "braking": ""},
    connect={
        **{name: f"world.{name}" for name in ("to_boundary", "detected", "detected_gap")},
        "velocity": "wheel.command.velocity",
    },
)
def crossing(seen: Struct, outputs: Struct, plan: Struct, state: Struct, clock: Clock) -> None:
    """Drives at the approach speed. From the brake onset on, it stops for as long as it detects somebody."""
    if seen.detected and seen.detected_gap <= plan.alert_gap:
        state.alerted_s = clock.time_s
    outputs.braking = seen.to_boundary <= plan.brake_onset and clock.time_s - state.alerted_s <= plan.hold
    change = (0.0 if outputs.braking else plan.approach_speed) - state.speed
    state.speed += clamp(change, -plan.deceleration * clock.dt_s, plan.acceleration * clock.dt_s)
    outputs.velocity = state.speed * plan.gear_ratio / plan.wheel_radius


@dataclass(frozen=True)
class Adaptation:
    approach_speed: Annotated[float, Unit("m/s", at_least=0)]  # at most
    brake_onset: Annotated[float, Unit("m")]  # before the stop boundary
    stopping_distance: Distance  # from an actor's coming into sight
    detector_latency: Time = 0.25  # which it cannot measure
    grip_share: Annotated[float, Unit("", above=0, at_most=1)] = 0.85  # the floor ahead may be worse
    fallback_friction: Friction = 0.18
    fallback_latency: Time = 0.2
    launch_speed: Pace = 0.6
    acceleration: Acceleration = 0.8
    alert_gap: Distance = 2.0
    hold: Time = 0.5
    wheel_radius: Length = Warehouse.wheel_radius
    gear_ratio: Ratio = Warehouse.gear_ratio


@policy(
    parameters=Adaptation,
    state={"speed": 0.0, "alerted_s": -math.inf}
    | dict.fromkeys(("fitting", "step_s", "mismatch", "count", "t", "v", "tt", "tv", "vv"), 0.0),
    reads={"to_boundary": "m", "detected": "", "detected_gap": "m", "ground_speed": "m/s", "wheel_velocity": "rad/s"},
    writes={"velocity": "rad/s", "braking": "", "friction": "", "latency": "s", "measured": "", "safe_speed": "m/s"},
    connect={
        **{name: f"world.{name}" for name in ("to_boundary", "detected", "detected_gap", "ground_speed")},
        "wheel_velocity": "wheel.seen.velocity",
        "velocity": "wheel.command.velocity",
    },
)
def adaptive(seen: Struct, outputs: Struct, plan: Struct, state: Struct, clock: Clock) -> None:
    """Drives at the speed from which it could stop in time, by the grip and the latency that it has measured."""
    if state.fitting:
        _follow_step(seen.ground_speed, outputs, state, clock.time_s - state.step_s)
    else:
        mismatch = seen.wheel_velocity * plan.wheel_radius / plan.gear_ratio - seen.ground_speed
        state.mismatch += (mismatch - state.mismatch) * clamp(clock.dt_s / _MISMATCH_FILTER_S, 0.0, 1.0)
    if not abs(state.mismatch) <= _MOST_MISMATCH_M_S:  # one of the two sensors is wrong
        outputs.measured = 0.0
    if not outputs.measured:
        outputs.friction, outputs.latency = plan.fallback_friction, plan.fallback_latency
    outputs.safe_speed = min(_safe_speed(outputs, plan), plan.approach_speed)

    if seen.detected and seen.detected_gap <= plan.alert_gap:
        state.alerted_s = clock.time_s
    outputs.braking = seen.to_boundary <= plan.brake_onset and clock.time_s - state.alerted_s <= plan.hold
    if outputs.braking or state.speed == 0.0:
        _step_to(0.0 if outputs.braking else min(plan.launch_speed, outputs.safe_speed), seen, state, clock.time_s)
    elif not state.fitting:
        most = plan.acceleration * max(clock.dt_s, 0.0)
        state.speed += clamp(outputs.safe_speed - state.speed, -most, most)
    outputs.velocity = state.speed * plan.gear_ratio / plan.wheel_radius


def _safe_speed(outputs: Struct, plan: Struct) -> float:
    """Solves v * delay + v^2 / (2 * deceleration) = stopping_distance."""
    deceleration = plan.grip_share * outputs.friction * GRAVITY_M_S2
    lost: float = deceleration * (outputs.latency + plan.detector_latency)
    return math.sqrt(lost**2 + 2.0 * deceleration * plan.stopping_distance) - lost


def _step_to(speed: float, seen: Struct, state: Struct, time_s: float) -> None:
    """Only a launch from rest is measured: any other step starts from a speed that is itself still changing."""
    if speed != state.speed:
        state.fitting = speed >= _LEAST_STEP_M_S and abs(seen.ground_speed) < _FIT_FROM * speed
        state.speed, state.step_s = speed, time_s
        state.count = state.t = state.v = state.tt = state.tv = state.vv = 0.0


def _follow_step(speed: float, outputs: Struct, state: Struct, elapsed_s: float) -> None:
    share = speed / state.speed
    if share > _FIT_TO or not 0.0 <= elapsed_s <= _FIT_TIME_S:
        state.fitting = outputs.measured = 0.0
        if share > _FIT_TO and state.count >= _LEAST_SAMPLES:
            _fit_line(outputs, state)
    elif share >= _FIT_FROM:
        state.count += 1.0
        state.t += elapsed_s
        state.v += speed
        state.tt += elapsed_s**2
        state.tv += elapsed_s * speed
        state.vv += speed**2
    else:  # what came before was noise
        state.count = state.t = state.v = state.tt = state.tv = state.vv = 0.0


def _fit_line(outputs: Struct, state: Struct) -> None:
    """Least squares. A line that is ragged, too steep, or starts before its command is not believed."""
    spread = state.tt - state.t**2 / state.count
    slope = (state.tv - state.t * state.v / state.count) / spread
    unexplained = max(state.vv - state.v**2 / state.count - slope**2 * spread, 0.0)
    error = math.sqrt(unexplained / (state.count - 2.0) / spread)
    latency_s = (state.t - state.v / slope) / state.count
    if error < _MOST_ERROR * slope and slope <= _MOST_FRICTION * GRAVITY_M_S2 and latency_s >= 0.0:
        outputs.friction, outputs.latency = (slope - _SURE_ERRORS * error) / GRAVITY_M_S2, latency_s
        outputs.measured = 1.0
