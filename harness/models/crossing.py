"""The `crossing` policy, for the shared crossing."""

import math
from dataclasses import dataclass
from typing import Annotated

from twinrig.files.component import policy
from twinrig.files.keys import Time, Unit
from twinrig.loop.block import clamp
from twinrig.loop.primitives import Record
from twinrig.models.vehicle import Length, Ratio
from twinrig.models.warehouse import Acceleration, Distance, Warehouse, shared_crossing

__all__ = ["crossing", "shared_crossing"]  # the world was released under this module's name too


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
def crossing(seen: Record, outputs: Record, plan: Record, state: Record, clock: Record) -> None:
    """Drives at the approach speed. From the brake onset on, it stops for as long as it detects somebody."""
    if seen.detected and seen.detected_gap <= plan.alert_gap:
        state.alerted_s = clock.time_s
    outputs.braking = seen.to_boundary <= plan.brake_onset and clock.time_s - state.alerted_s <= plan.hold
    change = (0.0 if outputs.braking else plan.approach_speed) - state.speed
    state.speed += clamp(change, -plan.deceleration * clock.dt_s, plan.acceleration * clock.dt_s)
    outputs.velocity = state.speed * plan.gear_ratio / plan.wheel_radius
