"""A command's way from the policy to the driver: past the actuator faults, then the rig's limits."""

import math

from twinrig.graph.axis.monitor import TRIP, raise_trip
from twinrig.loop.axis import COMMAND, SETPOINT, Activity, Mode
from twinrig.loop.block import block, clamp
from twinrig.loop.io.frames import FrameClass, Queue, frame_at
from twinrig.loop.jit.primitives import Struct, address_of, floats_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, Trip

_FLOAT32_ROUNDING = 1e-6
_SETPOINT_COUNT = len(SETPOINT)


@block(
    reads=[*SETPOINT, "issued_time", "requested_activity"],
    writes=[*COMMAND, "age", "commanding"],
    parameters=["mode", "torque_limit", "velocity_limit"],
)
def begin_command(policy: Struct, asked: Struct, rig: Struct, _: Record, clock: Clock) -> None:
    """A fresh copy each tick for the faults to work on, so that what the policy asked stays on record."""
    asked.position, asked.velocity, asked.torque = policy.position, policy.velocity, policy.torque
    asked.kp, asked.kd = policy.kp, policy.kd
    asked.mode, asked.torque_limit, asked.velocity_limit = rig.mode, rig.torque_limit, rig.velocity_limit
    asked.age = clock.time_s - policy.issued_time
    asked.commanding = policy.requested_activity == Activity.COMMAND


@block(
    reads=[*COMMAND, "age", "commanding", "origin"],
    writes=[*COMMAND, *TRIP, "clamped"],
    parameters=["axis", "ratio", "torque", "velocity", "position_low", "position_high", "kp", "kd", "max_age"],
)
def limit_command(asked: Struct, order: Struct, limit: Struct, _: Record, clock: Clock) -> None:
    """Clamp, and convert to the drive's shaft. Outside the run it orders just the rig's limits, which restores them."""
    running = clock.phase == Phase.RUNNING and asked.commanding
    gear = abs(limit.ratio)
    order.torque_limit = (clamp(asked.torque_limit, 0.0, limit.torque) if running else limit.torque) / gear
    order.velocity_limit = (clamp(asked.velocity_limit, 0.0, limit.velocity) if running else limit.velocity) * gear
    order.clamped = 0.0
    if not running:
        return
    if not math.isfinite(asked.position + asked.velocity + asked.torque + asked.kp + asked.kd + order.torque_limit):
        order.torque_limit = limit.torque / gear
        raise_trip(order, Trip.NAN_COMMAND, limit.axis, math.nan)
        return
    if asked.age > limit.max_age:
        raise_trip(order, Trip.COMMAND_AGE, limit.axis, asked.age)
    position = clamp(asked.position, limit.position_low, limit.position_high) if asked.mode >= Mode.POSITION else 0.0
    velocity = clamp(asked.velocity, -limit.velocity, limit.velocity)
    torque = clamp(asked.torque, -limit.torque, limit.torque)
    moved = asked.mode >= Mode.POSITION and position != asked.position
    kp, kd = clamp(asked.kp, 0.0, limit.kp), clamp(asked.kd, 0.0, limit.kd)
    order.clamped = moved or velocity != asked.velocity or torque != asked.torque or kp != asked.kp or kd != asked.kd
    order.mode, order.position = asked.mode, (position + asked.origin) * limit.ratio
    order.velocity, order.torque = velocity * limit.ratio, torque / limit.ratio
    order.kp, order.kd = kp / gear**2, kd / gear**2


def _differs(ordered: float, encoded: float, step: float) -> bool:
    return not abs(ordered - encoded) <= step + _FLOAT32_ROUNDING * abs(ordered)


@block(
    reads=["mode", *(f"{kind}_{field}" for kind in ("order", "encoded") for field in SETPOINT)],
    writes=["clamped"],
    parameters=["axis", *(f"{field}_step" for field in SETPOINT)],
    memories=[Queue],
)
def compare_encoded(both: Struct, axis: Struct, own: Struct, _s: Record, _c: Clock, frames: Queue) -> None:
    """Record a clamp if the protocol could not carry the order: a value out of range, or a field that it lacks."""
    has_setpoint = False
    for index in range(frames.count):
        has_setpoint |= frame_at(frames, index).role == FrameClass.SETPOINT and frame_at(frames, index).axis == own.axis
    differs = _differs(both.order_torque, both.encoded_torque, own.torque_step)
    differs |= both.mode >= Mode.VELOCITY and _differs(both.order_velocity, both.encoded_velocity, own.velocity_step)
    differs |= both.mode >= Mode.POSITION and _differs(both.order_position, both.encoded_position, own.position_step)
    differs |= both.mode == Mode.IMPEDANCE and _differs(both.order_kp, both.encoded_kp, own.kp_step)
    differs |= both.mode == Mode.IMPEDANCE and _differs(both.order_kd, both.encoded_kd, own.kd_step)
    if has_setpoint and differs:
        axis.clamped = 1.0


@block(writes=[*SETPOINT, "clamped"], parameters=[f"{field}_{side}" for field in SETPOINT for side in ("low", "high")])
def clamp_to_ranges(_i: Record, order: Struct, ranges: Struct, _s: Record, _c: Clock) -> None:
    values, bounds = floats_at(address_of(order)), floats_at(address_of(ranges))
    for index in range(_SETPOINT_COUNT):
        carried = clamp(values[index], bounds[2 * index], bounds[2 * index + 1])
        if carried != values[index]:
            values[index], order.clamped = carried, 1.0
