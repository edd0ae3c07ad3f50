"""The authority monitor, which passes a policy's command only within its grant, and the built-in stop.

Every comparison must be true for the command to pass, so a NaN causes a refusal.
"""

import math
from functools import cache

from twinrig.config.units import DAY_S
from twinrig.loop.axis import SETPOINT, ControlMode, Mode, Setpoint
from twinrig.loop.block import Block, block, clamp
from twinrig.loop.jit.primitives import address_of, floats_at
from twinrig.loop.jit.structs import Array, Record, names_of
from twinrig.loop.layout import Clock
from twinrig.schema.authority import EVENTS, REASONS, InControl, Level

# Each axis has these inputs and parameters. The axes come first in their records, then the envelope's variables.
AXIS_INPUTS = (
    *(f"{source.name.lower()}_{field}" for source in InControl for field in SETPOINT),
    *("position", "velocity", "age"),
)
AXIS_LIMITS = (*(f"{end}_{field}" for end in ("low", "high") for field in SETPOINT), "mode", "max_age")


class Context(Record):
    """The monitor's inputs that do not depend on the number of axes."""

    speed: float
    payload: float
    zone: float
    traffic: float
    emergency_stop: float
    asset: float  # this and the rest are set by Python; 1 if the asset is the granted one
    policy_version: float  # 1 if the policy is the granted one
    modes: float  # 1 if the grant covers the control modes
    standing: float  # the Level in the ledger
    day_s: float  # the time of day at the first tick
    valid_from_s: float  # the evidence is valid between these two times of the run
    valid_until_s: float


class GrantLimits(Record):
    travel: float  # in m/rad
    ceiling: float  # in m/s
    reduced_ceiling: float
    min_payload: float
    max_payload: float
    max_traffic: float
    opens_s: float
    closes_s: float
    resume_after: float
    has_fallback: float


class Decision(Record):
    granted: float
    refused: float  # the bits of REASONS
    level: float
    in_control: float
    speed: float
    stop_is_idle: float  # 1 unless the built-in stop is in control


class MonitorState(Record):
    refused_s: float  # when the policy was last refused


_FIELDS, _INPUTS, _LIMITS, _EVENTS = len(SETPOINT), len(AXIS_INPUTS), len(AXIS_LIMITS), len(EVENTS)
_POSITION, _VELOCITY, _AGE = (AXIS_INPUTS.index(name) for name in ("position", "velocity", "age"))
_MODE, _MAX_AGE = AXIS_LIMITS.index("mode"), AXIS_LIMITS.index("max_age")
(_ASSET, _VERSION, _ENVELOPE, _ZONE, _PAYLOAD, _HOURS, _TRAFFIC, _SCHEMA, _COMMANDED, _SPEED, _EMERGENCY, _EXPIRED) = (
    list(REASONS.values())[:12]
)
_WITHDRAWN, _RECOVERING = REASONS["withdrawn"], REASONS["recovering"]
_ROUNDING = 1.0 + 1e-12  # so that 48 rad/s at 0.025 m/rad is within 1.2 m/s
_NANOMETRE = 1e-9
_LONGEST_STEP_S = 0.1  # after standing still, a position may jump as far as the ceiling allows in this time


def numbered(count: int, names: tuple[str, ...]) -> list[str]:
    """Return the names once for each number below `count`, with that number as a suffix."""
    return [f"{name}_{number}" for number in range(count) for name in names]


@cache
def monitor_block(axes: int, variables: int) -> Block:
    """Return the monitor's block for that many axes and envelope variables."""

    @block(
        reads=[
            *numbered(axes, AXIS_INPUTS),
            *numbered(variables, ("variable",)),
            *(f"raised_{event}" for event in EVENTS),
            *names_of(Context),
        ],
        writes=[*numbered(axes, tuple(SETPOINT)), *EVENTS, *names_of(Decision)],
        parameters=[
            *numbered(axes, AXIS_LIMITS),
            *numbered(variables, ("min", "max")),
            *(f"after_{event}" for event in EVENTS),
            *names_of(GrantLimits),
        ],
        state=dict.fromkeys((*numbered(axes, ("moved_s",)), "refused_s"), -math.inf),
    )
    def guard_authority(
        inputs: Context, outputs: Decision, grant: GrantLimits, state: MonitorState, clock: Clock
    ) -> None:
        values, limits = floats_at(address_of(inputs)), floats_at(address_of(grant))
        commands, moved_s = floats_at(address_of(outputs)), floats_at(address_of(state))
        outputs.level = min(inputs.standing, float(Level.FULL) if clock.first else outputs.level)
        for event in range(_EVENTS):
            level = limits[axes * _LIMITS + 2 * variables + event]
            if values[axes * _INPUTS + variables + event] != 0.0 and level < Level.FULL:
                commands[axes * _FIELDS + event], outputs.level = 1.0, min(outputs.level, level)
        ceiling = _ROUNDING * (grant.reduced_ceiling if outputs.level == Level.REDUCED else grant.ceiling)
        fallback_ceiling = ceiling
        if outputs.level == Level.WITHDRAWN and grant.reduced_ceiling > 0.0:
            fallback_ceiling = _ROUNDING * grant.reduced_ceiling

        refused = _context_refusals(inputs, grant, clock.time_s)
        for variable in range(variables):
            low, high = limits[axes * _LIMITS + 2 * variable], limits[axes * _LIMITS + 2 * variable + 1]
            refused |= 0 if low <= values[axes * _INPUTS + variable] <= high else _ENVELOPE
        outputs.speed, fallback_refused = abs(inputs.speed), 0
        for axis in range(axes):
            axis_values = floats_at(address_of(inputs) + 8 * axis * _INPUTS)
            bounds = floats_at(address_of(grant) + 8 * axis * _LIMITS)
            speed = abs(axis_values[_VELOCITY]) * grant.travel if axis_values[_AGE] <= bounds[_MAX_AGE] else math.nan
            if math.isnan(speed) or speed > outputs.speed:
                outputs.speed = speed
            last_position = axis_values[_POSITION] if clock.first else commands[axis * _FIELDS]
            since_s = max(min(clock.time_s - moved_s[axis], _LONGEST_STEP_S), clock.dt_s)
            refused |= _command_refusals(axis_values, 0, bounds, ceiling / grant.travel)
            fallback_refused |= _command_refusals(axis_values, _FIELDS, bounds, fallback_ceiling / grant.travel)
            if bounds[_MODE] >= Mode.POSITION:
                if not abs(axis_values[0] - last_position) * grant.travel <= ceiling * since_s + _NANOMETRE:
                    # A jump because the fallback has moved the axis is not counted against the policy.
                    refused |= _COMMANDED if outputs.in_control == InControl.POLICY else _RECOVERING
                if (
                    not abs(axis_values[_FIELDS] - last_position) * grant.travel
                    <= fallback_ceiling * since_s + _NANOMETRE
                ):
                    fallback_refused |= _COMMANDED
        refused |= 0 if outputs.speed <= ceiling else _SPEED
        refused |= 0 if outputs.level > Level.WITHDRAWN else _WITHDRAWN
        if refused:
            state.refused_s = clock.time_s
        elif clock.time_s - state.refused_s < grant.resume_after - 1e-9:
            refused = _RECOVERING

        # A fallback that exceeds the grant does not get control back during the same refusal.
        skips_fallback = fallback_refused or not grant.has_fallback or outputs.in_control == InControl.STOP
        outputs.in_control = (
            InControl.POLICY if not refused else InControl.STOP if skips_fallback else InControl.FALLBACK
        )
        outputs.granted, outputs.refused = not refused, refused
        outputs.stop_is_idle = outputs.in_control != InControl.STOP
        for axis in range(axes):
            chosen = axis * _INPUTS + int(outputs.in_control) * _FIELDS
            if values[chosen] != commands[axis * _FIELDS]:
                moved_s[axis] = clock.time_s
            for field in range(_FIELDS):
                commands[axis * _FIELDS + field] = values[chosen + field]

    return guard_authority


def _context_refusals(inputs: Context, grant: GrantLimits, time_s: float) -> int:
    day_s = (inputs.day_s + time_s) % DAY_S
    has_opened, is_before_closing = day_s >= grant.opens_s, day_s < grant.closes_s
    is_open = (has_opened and is_before_closing) if grant.opens_s < grant.closes_s else has_opened or is_before_closing
    refused = 0 if inputs.asset == 1.0 else _ASSET
    refused |= 0 if inputs.policy_version == 1.0 else _VERSION
    refused |= 0 if inputs.modes == 1.0 else _SCHEMA
    refused |= 0 if inputs.zone == 1.0 else _ZONE
    refused |= 0 if grant.min_payload <= inputs.payload <= grant.max_payload else _PAYLOAD
    refused |= 0 if is_open else _HOURS
    refused |= 0 if 0.0 <= inputs.traffic <= grant.max_traffic else _TRAFFIC
    refused |= 0 if inputs.emergency_stop == 1.0 else _EMERGENCY
    refused |= 0 if inputs.valid_from_s <= time_s < inputs.valid_until_s else _EXPIRED
    return refused


def _command_refusals(axis_values: Array[float], first: int, bounds: Array[float], max_rad_s: float) -> int:
    refused = 0
    for field in range(_FIELDS):
        value = axis_values[first + field]
        refused |= 0 if math.isfinite(value) and bounds[field] <= value <= bounds[_FIELDS + field] else _SCHEMA
    refused |= 0 if abs(axis_values[first + 1]) <= max_rad_s else _COMMANDED
    return refused


class StopInputs(Record):
    position: float
    velocity: float
    age: float
    last_velocity: float  # this and the gains are of the command that the stop takes over from
    last_kp: float
    last_kd: float
    takes_over: float  # 1 to restart the stop from the present motion


class StopParameters(ControlMode):
    deceleration: float
    damping: float
    torque_limit: float
    max_age: float


class StopRamp(Record):
    position: float
    velocity: float
    kp: float
    kd: float


@block
def controlled_stop(axis: StopInputs, command: Setpoint, stop: StopParameters, state: StopRamp, clock: Clock) -> None:
    """Decelerate an axis to rest in its present control mode."""
    is_known = axis.age <= stop.max_age and math.isfinite(axis.velocity)
    velocity = axis.velocity if is_known else 0.0
    if axis.takes_over:
        # Start no faster than the shaft's speed or the last command.
        commanded = axis.last_velocity if stop.mode == Mode.VELOCITY else velocity
        state.velocity = clamp(commanded, min(velocity, 0.0), max(velocity, 0.0)) if math.isfinite(commanded) else 0.0
        state.position = axis.position if math.isfinite(axis.position) else state.position
        state.kp, state.kd = axis.last_kp, max(axis.last_kd, stop.damping)
    state.velocity -= clamp(state.velocity, -stop.deceleration * clock.dt_s, stop.deceleration * clock.dt_s)
    state.position += state.velocity * clock.dt_s
    command.position = state.position if stop.mode >= Mode.POSITION else 0.0
    command.velocity = state.velocity if stop.mode >= Mode.VELOCITY else 0.0
    braking = clamp(-stop.damping * velocity, -stop.torque_limit, stop.torque_limit)
    command.torque = braking if stop.mode == Mode.TORQUE else 0.0
    command.kp, command.kd = (state.kp, state.kd) if stop.mode == Mode.IMPEDANCE else (0.0, 0.0)
