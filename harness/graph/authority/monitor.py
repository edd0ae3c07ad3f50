"""The authority kernel, which lets a policy's command through only within its grant, and the stop behind it.

Every test is written so that it must hold for the command to pass. NaN therefore refuses.
"""

import math
from functools import cache

from twinrig.config.units import DAY_S
from twinrig.loop.axis import SETPOINT, Mode
from twinrig.loop.block import Block, block, clamp
from twinrig.loop.jit.primitives import Struct, address_of, floats_at
from twinrig.loop.layout import Clock
from twinrig.schema.authority import EVENTS, REASONS, InControl, Level

# Each axis has these inputs and parameters. The axes come first in their records, then the envelope's variables.
AXIS_INPUTS = (
    *(f"{source.name.lower()}_{field}" for source in InControl for field in SETPOINT),
    *("position", "velocity", "age"),
)
AXIS_LIMITS = (*(f"{end}_{field}" for end in ("low", "high") for field in SETPOINT), "mode", "max_age")
CONTEXT = ("speed", "payload", "zone", "traffic", "emergency_stop")
# Known before the run: whether asset, policy and modes are those of the grant, the level that the ledger holds, the
# time of day at the first tick, and the times of the run between which the evidence is valid.
FACTS = ("asset", "policy_version", "modes", "standing", "day_s", "valid_from_s", "valid_until_s")
GRANT = ("travel", "ceiling", "reduced_ceiling", "least_payload", "most_payload", "most_traffic", "opens_s", "closes_s")
FINDINGS = ("granted", "refused", "level", "in_control", "speed")

_FIELDS, _INPUTS, _LIMITS, _EVENTS = len(SETPOINT), len(AXIS_INPUTS), len(AXIS_LIMITS), len(EVENTS)
_POSITION, _VELOCITY, _AGE = (AXIS_INPUTS.index(name) for name in ("position", "velocity", "age"))
_MODE, _MAX_AGE = AXIS_LIMITS.index("mode"), AXIS_LIMITS.index("max_age")
(_ASSET, _VERSION, _ENVELOPE, _ZONE, _PAYLOAD, _HOURS, _TRAFFIC, _SCHEMA, _COMMANDED, _SPEED, _EMERGENCY, _EXPIRED) = (
    list(REASONS.values())[:12]
)
_WITHDRAWN, _RECOVERING = REASONS["withdrawn"], REASONS["recovering"]
_ROUNDING = 1.0 + 1e-12  # so that 48 rad/s at 0.025 m/rad is within 1.2 m/s
_NANOMETRE = 1e-9
_LONGEST_STEP_S = 0.1  # a position that has stood still may jump by this long a travel at the ceiling


def numbered(count: int, names: tuple[str, ...]) -> list[str]:
    return [f"{name}_{number}" for number in range(count) for name in names]


@cache
def kernel(axes: int, variables: int) -> Block:
    @block(
        reads=[
            *numbered(axes, AXIS_INPUTS),
            *numbered(variables, ("variable",)),
            *(f"raised_{event}" for event in EVENTS),
            *CONTEXT,
            *FACTS,
        ],
        writes=[*numbered(axes, tuple(SETPOINT)), *EVENTS, *FINDINGS, "stop_is_idle"],
        parameters=[
            *numbered(axes, AXIS_LIMITS),
            *numbered(variables, ("least", "most")),
            *(f"after_{event}" for event in EVENTS),
            *GRANT,
            *("resume_after", "has_fallback"),
        ],
        state=dict.fromkeys((*numbered(axes, ("moved_s",)), "refused_s"), -math.inf),
    )
    def guard_authority(inputs: Struct, outputs: Struct, grant: Struct, state: Struct, clock: Clock) -> None:
        given, limits = floats_at(address_of(inputs)), floats_at(address_of(grant))
        commands, moved_s = floats_at(address_of(outputs)), floats_at(address_of(state))
        outputs.level = min(inputs.standing, float(Level.FULL) if clock.first else outputs.level)
        for event in range(_EVENTS):
            level = limits[axes * _LIMITS + 2 * variables + event]
            if given[axes * _INPUTS + variables + event] != 0.0 and level < Level.FULL:
                commands[axes * _FIELDS + event], outputs.level = 1.0, min(outputs.level, level)
        ceiling = _ROUNDING * (grant.reduced_ceiling if outputs.level == Level.REDUCED else grant.ceiling)
        fallback_ceiling = ceiling
        if outputs.level == Level.WITHDRAWN and grant.reduced_ceiling > 0.0:
            fallback_ceiling = _ROUNDING * grant.reduced_ceiling

        refused = _refusals_of_context(inputs, grant, clock.time_s)
        for variable in range(variables):
            least, most = limits[axes * _LIMITS + 2 * variable], limits[axes * _LIMITS + 2 * variable + 1]
            refused |= 0 if least <= given[axes * _INPUTS + variable] <= most else _ENVELOPE
        outputs.speed, fallback_refused = abs(inputs.speed), 0
        for axis in range(axes):
            own = floats_at(address_of(inputs) + 8 * axis * _INPUTS)
            bounds = floats_at(address_of(grant) + 8 * axis * _LIMITS)
            speed = abs(own[_VELOCITY]) * grant.travel if own[_AGE] <= bounds[_MAX_AGE] else math.nan
            if math.isnan(speed) or speed > outputs.speed:
                outputs.speed = speed
            last = own[_POSITION] if clock.first else commands[axis * _FIELDS]
            since_s = max(min(clock.time_s - moved_s[axis], _LONGEST_STEP_S), clock.dt_s)
            refused |= _refusals_of_command(own, 0, bounds, ceiling / grant.travel)
            fallback_refused |= _refusals_of_command(own, _FIELDS, bounds, fallback_ceiling / grant.travel)
            if bounds[_MODE] >= Mode.POSITION:
                if not abs(own[0] - last) * grant.travel <= ceiling * since_s + _NANOMETRE:
                    # It is not the policy's fault that the fallback has taken the axis elsewhere.
                    refused |= _COMMANDED if outputs.in_control == InControl.POLICY else _RECOVERING
                if not abs(own[_FIELDS] - last) * grant.travel <= fallback_ceiling * since_s + _NANOMETRE:
                    fallback_refused |= _COMMANDED
        refused |= 0 if outputs.speed <= ceiling else _SPEED
        refused |= 0 if outputs.level > Level.WITHDRAWN else _WITHDRAWN
        if refused:
            state.refused_s = clock.time_s
        elif clock.time_s - state.refused_s < grant.resume_after - 1e-9:
            refused = _RECOVERING

        # A fallback that has once left the grant itself does not get control back during that refusal.
        distrusted = fallback_refused or not grant.has_fallback or outputs.in_control == InControl.STOP
        outputs.in_control = InControl.POLICY if not refused else InControl.STOP if distrusted else InControl.FALLBACK
        outputs.granted, outputs.refused = not refused, refused
        outputs.stop_is_idle = outputs.in_control != InControl.STOP
        for axis in range(axes):
            chosen = axis * _INPUTS + int(outputs.in_control) * _FIELDS
            if given[chosen] != commands[axis * _FIELDS]:
                moved_s[axis] = clock.time_s
            for field in range(_FIELDS):
                commands[axis * _FIELDS + field] = given[chosen + field]

    return guard_authority


def _refusals_of_context(inputs: Struct, grant: Struct, time_s: float) -> int:
    day_s = (inputs.day_s + time_s) % DAY_S
    has_opened, is_before_closing = day_s >= grant.opens_s, day_s < grant.closes_s
    is_open = (has_opened and is_before_closing) if grant.opens_s < grant.closes_s else has_opened or is_before_closing
    refused = 0 if inputs.asset == 1.0 else _ASSET
    refused |= 0 if inputs.policy_version == 1.0 else _VERSION
    refused |= 0 if inputs.modes == 1.0 else _SCHEMA
    refused |= 0 if inputs.zone == 1.0 else _ZONE
    refused |= 0 if grant.least_payload <= inputs.payload <= grant.most_payload else _PAYLOAD
    refused |= 0 if is_open else _HOURS
    refused |= 0 if 0.0 <= inputs.traffic <= grant.most_traffic else _TRAFFIC
    refused |= 0 if inputs.emergency_stop == 1.0 else _EMERGENCY
    refused |= 0 if inputs.valid_from_s <= time_s < inputs.valid_until_s else _EXPIRED
    return refused


def _refusals_of_command(own: Struct, first: int, bounds: Struct, most_rad_s: float) -> int:
    refused = 0
    for field in range(_FIELDS):
        value = own[first + field]
        refused |= 0 if math.isfinite(value) and bounds[field] <= value <= bounds[_FIELDS + field] else _SCHEMA
    refused |= 0 if abs(own[first + 1]) <= most_rad_s else _COMMANDED
    return refused


@block(
    reads=["position", "velocity", "age", "last_velocity", "last_kp", "last_kd", "takes_over"],
    writes=SETPOINT,
    parameters=["mode", "deceleration", "damping", "torque_limit", "max_age"],
    state=["position", "velocity", "kp", "kd"],
)
def controlled_stop(axis: Struct, command: Struct, stop: Struct, state: Struct, clock: Clock) -> None:
    """Slows an axis to rest in the mode that it is in. While `takes_over` is set, it starts afresh in each tick."""
    is_known = axis.age <= stop.max_age and math.isfinite(axis.velocity)
    velocity = axis.velocity if is_known else 0.0
    if axis.takes_over:
        # Never faster than the shaft already is, nor than it was asked to be.
        asked = axis.last_velocity if stop.mode == Mode.VELOCITY else velocity
        state.velocity = clamp(asked, min(velocity, 0.0), max(velocity, 0.0)) if math.isfinite(asked) else 0.0
        state.position = axis.position if math.isfinite(axis.position) else state.position
        state.kp, state.kd = axis.last_kp, max(axis.last_kd, stop.damping)
    state.velocity -= clamp(state.velocity, -stop.deceleration * clock.dt_s, stop.deceleration * clock.dt_s)
    state.position += state.velocity * clock.dt_s
    command.position = state.position if stop.mode >= Mode.POSITION else 0.0
    command.velocity = state.velocity if stop.mode >= Mode.VELOCITY else 0.0
    braking = clamp(-stop.damping * velocity, -stop.torque_limit, stop.torque_limit)
    command.torque = braking if stop.mode == Mode.TORQUE else 0.0
    command.kp, command.kd = (state.kp, state.kd) if stop.mode == Mode.IMPEDANCE else (0.0, 0.0)
