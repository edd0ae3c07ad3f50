"""Frame-by-frame decoding of an external controller's commands: each frame's axis, and the largest values sent."""

import math
from functools import cache

from twinrig.graph.axis.monitor import LinkNumber, RunTrip, raise_trip
from twinrig.graph.external.blocks import Gate
from twinrig.loop.axis import LIMIT_ROUNDING, Mode, Sent
from twinrig.loop.block import Block, block, values_of
from twinrig.loop.io.frames import (
    NO_INDEX,
    Direction,
    Disposition,
    Flag,
    Frame,
    FrameClass,
    Queue,
    copy_frame,
    frame_at,
    push_copy,
)
from twinrig.loop.jit.primitives import record_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, RingHeader, Trip, Values
from twinrig.loop.rings import claim, publish

_NOT_FED = -1.0
_MAX_BUFFERED_FRAMES, _FIRST_FRAMES_KEPT = 128, 3


class Extremes(Record):
    """The values of largest magnitude in this tick's frames, at the drive's shaft."""

    peak_velocity: float
    peak_torque: float
    peak_torque_limit: float
    peak_kp: float
    peak_kd: float
    min_position: float  # +inf if no position was commanded
    max_position: float  # -inf if no position was commanded
    has_nan: float


class ExternalCommand(Sent, Extremes):
    """The last command of the tick, and the extremes of all of them."""


class AxisNumber(Record):
    axis: float


def _settings_of(command: ExternalCommand) -> tuple[float, ...]:
    return command.position, command.velocity, command.torque, command.mode, command.enabled, command.torque_limit


def _larger(first: float, second: float) -> float:
    return second if abs(second) > abs(first) else first


def _update_extremes(command: ExternalCommand) -> None:
    if not math.isfinite(command.position + command.velocity + command.torque + command.kp + command.kd):
        command.has_nan = 1.0
    command.peak_velocity = _larger(command.peak_velocity, command.velocity)
    command.peak_torque = _larger(command.peak_torque, command.torque)
    command.peak_torque_limit = _larger(command.peak_torque_limit, command.torque_limit if command.enabled else 0.0)
    command.peak_kp, command.peak_kd = _larger(command.peak_kp, command.kp), _larger(command.peak_kd, command.kd)
    if command.mode >= Mode.POSITION and command.fed_time > 0.0:
        command.min_position = min(command.min_position, command.position)
        command.max_position = max(command.max_position, command.position)


@cache
def frame_by_frame(decoder: Block) -> Block:
    """Wrap a driver's `decode_commands` so that it gets one frame at a time.

    On its own it keeps only the last command of a tick, but the drive would receive them all.
    """
    decode, table_count = decoder.function, len(decoder.memories) - 1

    @block(
        reads=decoder.reads,
        parameters=dict.fromkeys([*decoder.parameters, "axis"]),
        state=decoder.state,
    )
    def decode_each_command(
        inputs: Record,
        command: ExternalCommand,
        parameters: AxisNumber,
        state: Record,
        clock: Clock,
        frames: Queue,
        first: Values,
        second: Values,
        third: Values,
    ) -> None:
        command.peak_velocity = command.peak_torque = command.peak_torque_limit = command.has_nan = 0.0
        command.peak_kp = command.peak_kd = 0.0
        command.min_position, command.max_position = math.inf, -math.inf
        count, current, saved = frames.count, frame_at(frames, 0), frame_at(frames, frames.capacity)
        copy_frame(saved, current)
        for index in range(count):
            frame = frame_at(frames, index) if index else saved
            if (
                frame.role == FrameClass.FEEDBACK
                or frame.role == FrameClass.QUERY
                or frame.disposition == Disposition.BLOCKED
            ):
                continue
            copy_frame(current, frame)
            before, fed_time = _settings_of(command), command.fed_time
            frames.count, command.fed_time = 1, _NOT_FED
            current.role = FrameClass.SETPOINT if current.role == FrameClass.OTHER else current.role
            decode(inputs, command, parameters, state, clock, frames, *(first, second, third)[:table_count])
            is_fed = command.fed_time != _NOT_FED
            command.fed_time = command.fed_time if is_fed else fed_time
            if is_fed or (_settings_of(command) != before and not math.isnan(sum(before))):
                frame.axis = int(parameters.axis)
            _update_extremes(command)
        copy_frame(current, saved)
        frames.count = count

    return decode_each_command


def _has_same_data(one: Frame, other: Frame) -> bool:
    is_same = one.length == other.length
    for index in range(one.length):
        is_same = is_same and one.data[index] == other.data[index]
    return is_same


@block
def buffer_until_open(gate: Gate, _o: Record, _p: Record, _s: Record, _c: Clock, frames: Queue, buffer: Queue) -> None:
    """Buffer the first frames and the last of each id until the gate opens, for a controller that enables only once.

    Some protocols clear errors and enable with the id of their setpoints.
    """
    if not gate.open:
        for index in range(frames.count):
            frame, count, buffer.count, earlier = frame_at(frames, index), buffer.count, 0, 0
            for slot in range(count):
                old = frame_at(buffer, slot)
                has_same_id = old.id == frame.id and old.flags == frame.flags
                earlier += has_same_id
                if not (has_same_id and (earlier > _FIRST_FRAMES_KEPT or _has_same_data(old, frame))):
                    push_copy(buffer, old)
            if buffer.count < _MAX_BUFFERED_FRAMES:
                push_copy(buffer, frame)
    elif buffer.count:
        for index in range(frames.count):
            push_copy(buffer, frame_at(frames, index))
        frames.count = 0
        for slot in range(buffer.count):
            push_copy(frames, frame_at(buffer, slot))
        buffer.count = 0


@block
def swap_until_open(gate: Gate, _o: Record, _p: Record, _s: Record, _c: Clock, one: Queue, other: Queue) -> None:
    """Swap the contents of two queues of equal capacity while the gate is closed."""
    if not gate.open:
        spare = frame_at(one, one.capacity)
        for index in range(max(one.count, other.count)):
            copy_frame(spare, frame_at(one, index))
            copy_frame(frame_at(one, index), frame_at(other, index))
            copy_frame(frame_at(other, index), spare)
        one.count, other.count = other.count, one.count


class ClaimRules(Record):
    claims_all: float  # 1 if every frame on the link is a command


@block
def claim_commands(
    _i: Record, _o: Record, rules: ClaimRules, _s: Record, _c: Clock, frames: Queue, owners: Values
) -> None:
    """Assign commands to their axes and class them as setpoints, so that faults can act on them.

    `owners` holds pairs of a frame id and an axis, followed by free pairs for the ids that are decoded later.
    """
    pairs = values_of(owners)
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.role != FrameClass.OTHER:
            continue
        slot = 0
        while slot < owners.count and pairs[slot + 1] != NO_INDEX and pairs[slot] != frame.id:
            slot += 2
        if slot < owners.count and pairs[slot + 1] == NO_INDEX:
            pairs[slot], pairs[slot + 1] = frame.id, frame.axis
        elif slot < owners.count and frame.axis == NO_INDEX:
            frame.axis = int(pairs[slot + 1])
        if rules.claims_all or frame.axis != NO_INDEX or frame.flags & Flag.REMOTE:
            frame.role = FrameClass.SETPOINT


@block
def clear_unclaimed_axes(_i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, frames: Queue) -> None:
    """Clear the axis of unclaimed frames. A feedback decoder may have set it on a frame that it could not decode."""
    for index in range(frames.count):
        if frame_at(frames, index).role == FrameClass.OTHER:
            frame_at(frames, index).axis = NO_INDEX


class PolicyTime(Record):
    policy_time: float


@block
def log_observed_frames(
    inputs: PolicyTime, _o: Record, parameters: LinkNumber, _s: Record, _c: Clock, frames: Queue, log: RingHeader
) -> None:
    """Log an observed bus, on which both directions arrive. A frame not known to be a command counts as feedback."""
    for index in range(frames.count):
        address = claim(log)
        if address:
            entry = record_at(address, Frame)
            copy_frame(entry, frame_at(frames, index))
            entry.link, entry.policy_time_s = int(parameters.link), inputs.policy_time
            entry.direction = Direction.COMMAND if entry.role == FrameClass.SETPOINT else Direction.FEEDBACK
            publish(log)


class GuardInputs(Extremes):
    origin: float
    open: float


class GuardLimits(Record):
    axis: float
    ratio: float
    velocity: float
    torque: float
    position_low: float
    position_high: float
    kp: float
    kd: float
    guards_limit: float  # 1 if a raised torque limit trips the run too


@block
def guard_command(command: GuardInputs, run: RunTrip, limit: GuardLimits, _s: Record, _c: Clock) -> None:
    """Trip the run on a command beyond a limit. An external frame cannot be clamped, so it is never forwarded."""
    if not command.open:
        return
    # Some protocols carry a torque limit in each setpoint. If that is raised, nothing enforces the rig's limit.
    torque = _larger(command.peak_torque, command.peak_torque_limit if limit.guards_limit else 0.0) * limit.ratio
    velocity, kp, kd = (
        command.peak_velocity / limit.ratio,
        command.peak_kp * limit.ratio**2,
        command.peak_kd * limit.ratio**2,
    )
    if command.has_nan:
        raise_trip(run, Trip.NAN_COMMAND, limit.axis, math.nan)
    elif abs(velocity) > LIMIT_ROUNDING * limit.velocity:
        raise_trip(run, Trip.ASKED_VELOCITY, limit.axis, velocity)
    elif abs(torque) > LIMIT_ROUNDING * limit.torque:
        raise_trip(run, Trip.ASKED_TORQUE, limit.axis, torque)
    elif not 0.0 <= kp <= LIMIT_ROUNDING * limit.kp:
        raise_trip(run, Trip.ASKED_KP, limit.axis, kp)
    elif not 0.0 <= kd <= LIMIT_ROUNDING * limit.kd:
        raise_trip(run, Trip.ASKED_KD, limit.axis, kd)
    elif command.min_position <= command.max_position:
        for at_drive in (command.min_position, command.max_position):
            position = at_drive / limit.ratio - command.origin
            if not limit.position_low <= position <= limit.position_high:
                raise_trip(run, Trip.ASKED_POSITION, limit.axis, position)
