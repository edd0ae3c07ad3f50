"""Hears a controller outside frame by frame: which frames are for which axis, and the most that any asked for."""

import math
from functools import cache

from twinrig.graph.axis.monitor import TRIP, raise_trip
from twinrig.loop.axis import LIMIT_ROUNDING, SENT, TABLE_COUNT, Mode
from twinrig.loop.block import Block, block, values_of
from twinrig.loop.io.frames import (
    NOBODY,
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
from twinrig.loop.jit.primitives import Struct, record_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, RingHeader, Trip, Values
from twinrig.loop.rings import claim, publish

# Of this tick's frames, at the drive's shaft. The positions are infinite, and crossed, if none was asked for.
EXTREMES = (
    *("most_velocity", "most_torque", "most_torque_limit", "most_kp", "most_kd"),
    *("least_position", "most_position", "has_nan"),
)
_UNFED = -1.0
_MOST_KEPT = 64


def _settings_of(asked: Struct) -> tuple[float, ...]:
    return asked.position, asked.velocity, asked.torque, asked.mode, asked.enabled, asked.torque_limit


def _larger(first: float, second: float) -> float:
    return second if abs(second) > abs(first) else first


def _note_extremes(asked: Struct) -> None:
    if not math.isfinite(asked.position + asked.velocity + asked.torque + asked.kp + asked.kd):
        asked.has_nan = 1.0
    asked.most_velocity = _larger(asked.most_velocity, asked.velocity)
    asked.most_torque = _larger(asked.most_torque, asked.torque)
    asked.most_torque_limit = _larger(asked.most_torque_limit, asked.torque_limit if asked.enabled else 0.0)
    asked.most_kp, asked.most_kd = _larger(asked.most_kp, asked.kp), _larger(asked.most_kd, asked.kd)
    if asked.mode >= Mode.POSITION and asked.fed_time > 0.0:
        asked.least_position = min(asked.least_position, asked.position)
        asked.most_position = max(asked.most_position, asked.position)


@cache
def frame_by_frame(decoder: Block) -> Block:
    """A driver's `decode_commands` keeps only the last of a tick's commands, and the drive would get them all."""
    decode, table_count = decoder.function, len(decoder.memories) - 1

    @block(
        reads=decoder.reads,
        writes=[*SENT, *EXTREMES],
        parameters=dict.fromkeys([*decoder.parameters, "axis"]),
        state=decoder.state,
        memories=[Queue, *[Values] * TABLE_COUNT],
    )
    def hear_commands(
        inputs: Struct,
        asked: Struct,
        own: Struct,
        state: Struct,
        clock: Clock,
        frames: Queue,
        first: Struct,
        second: Struct,
        third: Struct,
    ) -> None:
        asked.most_velocity = asked.most_torque = asked.most_torque_limit = asked.has_nan = 0.0
        asked.most_kp = asked.most_kd = 0.0
        asked.least_position, asked.most_position = math.inf, -math.inf
        count, shown, kept = frames.count, frame_at(frames, 0), frame_at(frames, frames.capacity)
        copy_frame(kept, shown)
        for index in range(count):
            frame = frame_at(frames, index) if index else kept
            if (
                frame.role == FrameClass.FEEDBACK
                or frame.role == FrameClass.QUERY
                or frame.disposition == Disposition.BLOCKED
            ):
                continue
            copy_frame(shown, frame)
            before, fed_time = _settings_of(asked), asked.fed_time
            frames.count, asked.fed_time = 1, _UNFED
            shown.role = FrameClass.SETPOINT if shown.role == FrameClass.OTHER else shown.role
            decode(inputs, asked, own, state, clock, frames, *(first, second, third)[:table_count])
            is_fed = asked.fed_time != _UNFED
            asked.fed_time = asked.fed_time if is_fed else fed_time
            if is_fed or (_settings_of(asked) != before and not math.isnan(sum(before))):
                frame.axis = int(own.axis)
            _note_extremes(asked)
        copy_frame(shown, kept)
        frames.count = count

    return hear_commands


@block(reads=["open"], memories=[Queue, Queue])
def keep_until_open(way: Struct, _o: Record, _p: Record, _s: Record, _c: Clock, frames: Queue, kept: Struct) -> None:
    """The last early frame of each id, for a controller that enables its drive only once."""
    if not way.open:
        for index in range(frames.count):
            frame, count, kept.count = frame_at(frames, index), kept.count, 0
            for place in range(count):
                if frame_at(kept, place).id != frame.id or frame_at(kept, place).flags != frame.flags:
                    push_copy(kept, frame_at(kept, place))
            if kept.count < _MOST_KEPT:
                push_copy(kept, frame)
    elif kept.count:
        for index in range(frames.count):
            push_copy(kept, frame_at(frames, index))
        frames.count = 0
        for place in range(kept.count):
            push_copy(frames, frame_at(kept, place))
        kept.count = 0


@block(reads=["open"], memories=[Queue, Queue])
def swap_until_open(way: Struct, _o: Record, _p: Record, _s: Record, _c: Clock, one: Struct, other: Struct) -> None:
    """Of two queues with the same capacity."""
    if not way.open:
        spare = frame_at(one, one.capacity)
        for index in range(max(one.count, other.count)):
            copy_frame(spare, frame_at(one, index))
            copy_frame(frame_at(one, index), frame_at(other, index))
            copy_frame(frame_at(other, index), spare)
        one.count, other.count = other.count, one.count


@block(parameters=["claims_all"], memories=[Queue, Values])
def claim_commands(_i: Record, _o: Record, own: Struct, _s: Record, _c: Clock, frames: Queue, owners: Struct) -> None:
    """Gives commands their axis, and puts them within the reach of faults.

    `owners` lists ids and their axes by turns, and then has room for those that are yet to be decoded.
    """
    listed = values_of(owners)
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if frame.role != FrameClass.OTHER:
            continue
        place = 0
        while place < owners.count and listed[place + 1] != NOBODY and listed[place] != frame.id:
            place += 2
        if place < owners.count and listed[place + 1] == NOBODY:
            listed[place], listed[place + 1] = frame.id, frame.axis
        elif place < owners.count and frame.axis == NOBODY:
            frame.axis = int(listed[place + 1])
        if own.claims_all or frame.axis != NOBODY or frame.flags & Flag.REMOTE:
            frame.role = FrameClass.SETPOINT


@block(memories=[Queue])
def disown_frames(_i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, frames: Queue) -> None:
    """A decoder of feedback may have named the axis of a frame that it then did not understand."""
    for index in range(frames.count):
        if frame_at(frames, index).role == FrameClass.OTHER:
            frame_at(frames, index).axis = NOBODY


@block(reads=["policy_time"], parameters=["link"], memories=[Queue, RingHeader])
def log_heard(inputs: Struct, _o: Record, own: Struct, _s: Record, _c: Clock, frames: Queue, log: RingHeader) -> None:
    """On an observed bus both directions arrive. What is not known to be a command is logged as feedback."""
    for index in range(frames.count):
        address = claim(log)
        if address:
            entry = record_at(address, Frame)
            copy_frame(entry, frame_at(frames, index))
            entry.link, entry.policy_time_s = int(own.link), inputs.policy_time
            entry.direction = Direction.COMMAND if entry.role == FrameClass.SETPOINT else Direction.FEEDBACK
            publish(log)


@block(
    reads=[*EXTREMES, "origin", "open"],
    writes=TRIP,
    parameters=["axis", "ratio", "velocity", "torque", "position_low", "position_high", "kp", "kd", "guards_limit"],
)
def guard_command(asked: Struct, run: Struct, limit: Struct, _s: Record, _c: Clock) -> None:
    """Another's frame cannot be clamped. So one beyond a limit ends the run, and is never forwarded."""
    if not asked.open:
        return
    # Some protocols carry a torque limit in each setpoint. Raising it takes away all that holds the rig's.
    torque = _larger(asked.most_torque, asked.most_torque_limit if limit.guards_limit else 0.0) * limit.ratio
    velocity, kp, kd = asked.most_velocity / limit.ratio, asked.most_kp * limit.ratio**2, asked.most_kd * limit.ratio**2
    if asked.has_nan:
        raise_trip(run, Trip.NAN_COMMAND, limit.axis, math.nan)
    elif abs(velocity) > LIMIT_ROUNDING * limit.velocity:
        raise_trip(run, Trip.ASKED_VELOCITY, limit.axis, velocity)
    elif abs(torque) > LIMIT_ROUNDING * limit.torque:
        raise_trip(run, Trip.ASKED_TORQUE, limit.axis, torque)
    elif not 0.0 <= kp <= LIMIT_ROUNDING * limit.kp:
        raise_trip(run, Trip.ASKED_KP, limit.axis, kp)
    elif not 0.0 <= kd <= LIMIT_ROUNDING * limit.kd:
        raise_trip(run, Trip.ASKED_KD, limit.axis, kd)
    elif asked.least_position <= asked.most_position:
        for at_drive in (asked.least_position, asked.most_position):
            position = at_drive / limit.ratio - asked.origin
            if not limit.position_low <= position <= limit.position_high:
                raise_trip(run, Trip.ASKED_POSITION, limit.axis, position)
