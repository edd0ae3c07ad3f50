"""Two policies for the `shared_crossing` world.

`crossing` drives at a fixed speed. `adaptive` estimates its grip and latency, and drives as fast as they allow. It
starts with a speed step that makes the wheel slip. The ground speed then rises linearly: the slope gives the grip, and
the start of the rise gives the latency. It reads only sensors, never the world's parameters.
"""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from twinrig.config.fields import Time, Unit
from twinrig.loop.block import clamp
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.models.examples.braking import GRAVITY_M_S2, Friction
from twinrig.models.examples.crossing_world import Acceleration, Distance, LinearSpeed, Warehouse
from twinrig.models.worlds import Length, Ratio
from twinrig.sdk.component import policy

# The line is fitted between these fractions of the speed step: above the noise, and while the tyre still slips.
_FIT_FROM, _FIT_TO = 0.15, 0.8
_MIN_SAMPLES = 5
_MIN_STEP_M_S = 0.3
_FIT_TIMEOUT_S = 1.0
_MAX_RELATIVE_ERROR = 0.15  # the slope's standard error, as a fraction of the slope
_MAX_FRICTION = 1.2
_MARGIN_SIGMAS = 2.0  # the friction estimate is lowered by this many standard errors
_MISMATCH_FILTER_S, _MAX_MISMATCH_M_S = 0.2, 0.2  # an accelerating wheel leads the ground speed by about 0.13 m/s


@dataclass(frozen=True)
class Approach:
    approach_speed: Annotated[float, Unit("m/s", at_least=0), Field(description="The cruising speed.")]
    brake_onset: Annotated[
        float, Unit("m"), Field(description="How far before the stop boundary the robot may begin to brake.")
    ]
    acceleration: Annotated[Acceleration, Field(description="The rate at which the commanded speed rises.")] = 0.8
    deceleration: Annotated[Acceleration, Field(description="The rate at which the commanded speed falls.")] = 3.0
    alert_gap: Annotated[Distance, Field(description="The distance beyond which a detection is ignored.")] = 2.0
    hold: Annotated[Time, Field(description="How long a detection stays valid, to bridge missed frames.")] = 0.5
    wheel_radius: Annotated[Length, Field(description="The assumed wheel radius.")] = Warehouse.wheel_radius
    gear_ratio: Annotated[Ratio, Field(description="The assumed gear ratio.")] = Warehouse.gear_ratio


class CrossingInputs(Record):
    to_boundary: Annotated[float, "m"]
    detected: float
    detected_gap: Annotated[float, "m"]


class CrossingOutputs(Record):
    velocity: Annotated[float, "rad/s"]
    braking: float


class CrossingState(Record):
    speed: float  # the commanded speed
    alerted_s: float = -math.inf  # the time of the last detection within `alert_gap`


@policy(
    parameters=Approach,
    state=CrossingState,
    reads=CrossingInputs,
    writes=CrossingOutputs,
    connect={
        **{name: f"world.{name}" for name in ("to_boundary", "detected", "detected_gap")},
        "velocity": "wheel.command.velocity",
    },
)
def crossing(
    inputs: CrossingInputs, outputs: CrossingOutputs, plan: Approach, state: CrossingState, clock: Clock
) -> None:
    """A fixed approach speed, with a stop after the brake onset for as long as an actor is detected."""
    if inputs.detected and inputs.detected_gap <= plan.alert_gap:
        state.alerted_s = clock.time_s
    outputs.braking = inputs.to_boundary <= plan.brake_onset and clock.time_s - state.alerted_s <= plan.hold
    change = (0.0 if outputs.braking else plan.approach_speed) - state.speed
    state.speed += clamp(change, -plan.deceleration * clock.dt_s, plan.acceleration * clock.dt_s)
    outputs.velocity = state.speed * plan.gear_ratio / plan.wheel_radius


@dataclass(frozen=True)
class Adaptation:
    approach_speed: Annotated[float, Unit("m/s", at_least=0), Field(description="The highest speed allowed.")]
    brake_onset: Annotated[
        float, Unit("m"), Field(description="How far before the stop boundary the robot may begin to brake.")
    ]
    stopping_distance: Annotated[
        Distance, Field(description="The distance allowed for a stop, from where an actor becomes visible.")
    ]
    detector_latency: Annotated[Time, Field(description="The detector latency that the policy assumes.")] = 0.25
    grip_share: Annotated[
        float, Unit("", above=0, at_most=1), Field(description="The fraction of the measured grip that is relied on.")
    ] = 0.85
    fallback_friction: Annotated[
        Friction, Field(description="The friction that is assumed while there is no measurement.")
    ] = 0.18
    fallback_latency: Annotated[
        Time, Field(description="The latency that is assumed while there is no measurement.")
    ] = 0.2
    launch_speed: Annotated[
        LinearSpeed, Field(description="The speed step from rest that measures grip and latency.")
    ] = 0.6
    acceleration: Annotated[
        Acceleration, Field(description="The rate at which the commanded speed changes after the launch.")
    ] = 0.8
    alert_gap: Annotated[Distance, Field(description="The distance beyond which a detection is ignored.")] = 2.0
    hold: Annotated[Time, Field(description="How long a detection stays valid, to bridge missed frames.")] = 0.5
    wheel_radius: Annotated[Length, Field(description="The assumed wheel radius.")] = Warehouse.wheel_radius
    gear_ratio: Annotated[Ratio, Field(description="The assumed gear ratio.")] = Warehouse.gear_ratio


class AdaptiveInputs(CrossingInputs):
    ground_speed: Annotated[float, "m/s"]
    wheel_velocity: Annotated[float, "rad/s"]


class AdaptiveOutputs(CrossingOutputs):
    friction: float
    latency: Annotated[float, "s"]
    measured: float
    safe_speed: Annotated[float, "m/s"]


class AdaptiveState(CrossingState):
    fitting: float  # 1 while a launch is being measured
    step_s: float  # the time of the last speed step
    mismatch: float  # the wheel's rim speed minus the ground speed, filtered
    # The least-squares sums, over time t and ground speed v:
    count: float
    t: float
    v: float
    tt: float
    tv: float
    vv: float


@policy(
    parameters=Adaptation,
    state=AdaptiveState,
    reads=AdaptiveInputs,
    writes=AdaptiveOutputs,
    connect={
        **{name: f"world.{name}" for name in ("to_boundary", "detected", "detected_gap", "ground_speed")},
        "wheel_velocity": "wheel.seen.velocity",
        "velocity": "wheel.command.velocity",
    },
)
def adaptive(
    inputs: AdaptiveInputs, outputs: AdaptiveOutputs, plan: Adaptation, state: AdaptiveState, clock: Clock
) -> None:
    """The highest speed that still allows a stop in time, given the measured grip and latency."""
    if state.fitting:
        _sample_launch(inputs.ground_speed, outputs, state, clock.time_s - state.step_s)
    else:
        mismatch = inputs.wheel_velocity * plan.wheel_radius / plan.gear_ratio - inputs.ground_speed
        state.mismatch += (mismatch - state.mismatch) * clamp(clock.dt_s / _MISMATCH_FILTER_S, 0.0, 1.0)
    if not abs(state.mismatch) <= _MAX_MISMATCH_M_S:  # one of the two sensors is wrong
        outputs.measured = 0.0
    if not outputs.measured:
        outputs.friction, outputs.latency = plan.fallback_friction, plan.fallback_latency
    outputs.safe_speed = min(_safe_speed(outputs, plan), plan.approach_speed)

    if inputs.detected and inputs.detected_gap <= plan.alert_gap:
        state.alerted_s = clock.time_s
    outputs.braking = inputs.to_boundary <= plan.brake_onset and clock.time_s - state.alerted_s <= plan.hold
    if outputs.braking or state.speed == 0.0:
        _step_to(0.0 if outputs.braking else min(plan.launch_speed, outputs.safe_speed), inputs, state, clock.time_s)
    elif not state.fitting:
        max_change = plan.acceleration * max(clock.dt_s, 0.0)
        state.speed += clamp(outputs.safe_speed - state.speed, -max_change, max_change)
    outputs.velocity = state.speed * plan.gear_ratio / plan.wheel_radius


def _safe_speed(outputs: AdaptiveOutputs, plan: Adaptation) -> float:
    """Solve v * delay + v^2 / (2 * deceleration) = stopping_distance for v."""
    deceleration = plan.grip_share * outputs.friction * GRAVITY_M_S2
    delay_term = deceleration * (outputs.latency + plan.detector_latency)
    return math.sqrt(delay_term**2 + 2.0 * deceleration * plan.stopping_distance) - delay_term


def _step_to(speed: float, inputs: AdaptiveInputs, state: AdaptiveState, time_s: float) -> None:
    """Step the commanded speed. Only a launch from rest is measured, since any other step starts while moving."""
    if speed != state.speed:
        state.fitting = speed >= _MIN_STEP_M_S and abs(inputs.ground_speed) < _FIT_FROM * speed
        state.speed, state.step_s = speed, time_s
        state.count = state.t = state.v = state.tt = state.tv = state.vv = 0.0


def _sample_launch(speed: float, outputs: AdaptiveOutputs, state: AdaptiveState, elapsed_s: float) -> None:
    """Add a ground-speed sample to the fit, and finish the fit when the launch is complete or times out."""
    fraction = speed / state.speed
    if fraction > _FIT_TO or not 0.0 <= elapsed_s <= _FIT_TIMEOUT_S:
        state.fitting = outputs.measured = 0.0
        if fraction > _FIT_TO and state.count >= _MIN_SAMPLES:
            _fit_line(outputs, state)
    elif fraction >= _FIT_FROM:
        state.count += 1.0
        state.t += elapsed_s
        state.v += speed
        state.tt += elapsed_s**2
        state.tv += elapsed_s * speed
        state.vv += speed**2
    else:  # the earlier samples were noise
        state.count = state.t = state.v = state.tt = state.tv = state.vv = 0.0


def _fit_line(outputs: AdaptiveOutputs, state: AdaptiveState) -> None:
    """Fit the line by least squares. Reject a fit that is noisy, too steep, or starts before the command."""
    time_squares = state.tt - state.t**2 / state.count
    slope = (state.tv - state.t * state.v / state.count) / time_squares
    residual_squares = max(state.vv - state.v**2 / state.count - slope**2 * time_squares, 0.0)
    error = math.sqrt(residual_squares / (state.count - 2.0) / time_squares)
    latency_s = (state.t - state.v / slope) / state.count
    if error < _MAX_RELATIVE_ERROR * slope and slope <= _MAX_FRICTION * GRAVITY_M_S2 and latency_s >= 0.0:
        outputs.friction, outputs.latency = (slope - _MARGIN_SIGMAS * error) / GRAVITY_M_S2, latency_s
        outputs.measured = 1.0
