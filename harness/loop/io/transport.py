"""Blocks that carry frames from queue to queue: past the faults, into the log, and across an emulated wire."""

import math

from twinrig.loop.block import block
from twinrig.loop.io.frames import (
    Direction,
    Disposition,
    Frame,
    FrameClass,
    Queue,
    can_bits,
    copy_frame,
    frame_at,
    push_copy,
)
from twinrig.loop.jit.primitives import Struct, record_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, RingHeader
from twinrig.loop.rings import claim, publish

_DRAWS_PER_KIND = 256


@block(memories=[Queue])
def number_frames(_i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, frames: Queue) -> None:
    """Number each frame among those of its axis and role, so that no other traffic shifts its random draws."""
    for index in range(frames.count):
        frame = frame_at(frames, index)
        frame.draw = (frame.axis * 8 + frame.role) * _DRAWS_PER_KIND
        for earlier in range(index):
            frame.draw += frame_at(frames, earlier).axis == frame.axis and frame_at(frames, earlier).role == frame.role


@block(memories=[Queue, Queue])
def copy_frames(_i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, source: Struct, target: Struct) -> None:
    target.count = 0
    for index in range(source.count):
        push_copy(target, frame_at(source, index))


def _log(log: RingHeader, frame: Frame, link: float, direction: float, policy_time_s: float) -> int:
    address = claim(log)
    if address:
        entry = record_at(address, Frame)
        copy_frame(entry, frame)
        entry.link, entry.direction, entry.policy_time_s = int(link), int(direction), policy_time_s
    return address


@block(reads=["policy_time"], parameters=["link", "direction"], memories=[Queue, Queue, RingHeader])
def log_frames(
    inputs: Struct, _o: Record, place: Struct, _s: Record, _c: Clock, frames: Queue, fates: Queue, log: RingHeader
) -> None:
    """Log the bytes that were on the wire, with what became of each frame's counterpart in `fates`."""
    for index in range(frames.count):
        address = _log(log, frame_at(frames, index), place.link, place.direction, inputs.policy_time)
        if address:
            entry, fated = record_at(address, Frame), frame_at(fates, index)
            entry.disposition, entry.fault, entry.due_ns, entry.added_age_ns = (
                fated.disposition,
                fated.fault,
                fated.due_ns,
                fated.added_age_ns,
            )
            publish(log)


def _is_overruled(frame: Frame, fresh: Queue) -> bool:
    """A delayed setpoint must not follow the stop of its axis: some drives would start again."""
    for index in range(fresh.count):
        if frame_at(fresh, index).role == FrameClass.STOP and frame_at(fresh, index).axis == frame.axis:
            return True
    return False


@block(reads=["policy_time"], parameters=["link", "direction", "logs"], memories=[Queue, Queue, Queue, RingHeader])
def release_frames(
    inputs: Struct,
    _o: Record,
    place: Struct,
    _s: Record,
    clock: Clock,
    fresh: Queue,
    held: Struct,
    due: Struct,
    log: RingHeader,
) -> None:
    """Empty `fresh`. Frames whose time has come go to `due`, dropped ones to the log, and the rest wait in `held`."""
    due.count = 0
    waiting = held.count
    held.count = 0
    for index in range(waiting + fresh.count):
        frame = frame_at(held, index) if index < waiting else frame_at(fresh, index - waiting)
        if index < waiting and (clock.phase > Phase.RUNNING or _is_overruled(frame, fresh)):
            frame.disposition = Disposition.UNSENT
        if frame.disposition == Disposition.DROPPED or frame.disposition == Disposition.UNSENT:
            if place.logs and _log(log, frame, place.link, Direction.COMMAND, inputs.policy_time):
                publish(log)
        else:
            push_copy(due if frame.due_ns <= clock.now_ns else held, frame)
    fresh.count = 0


@block(
    writes=["free_ns"],
    parameters=["bits_per_s", "data_speedup", "bits_per_byte", "lookahead_ns", "batch_ns"],
    memories=[Queue, Queue, Queue],
)
def cross_wire(
    _i: Record, bus: Struct, wire: Struct, _s: Record, clock: Clock, fresh: Queue, held: Struct, due: Struct
) -> None:
    """Frames take their turn on the wire. They come out when their last bit has crossed it, or in the next batch."""
    for index in range(fresh.count):
        frame = frame_at(fresh, index)
        if held.count == held.capacity:  # an adapter whose queue is full says nothing
            continue
        bits = wire.bits_per_byte * frame.length
        if not wire.bits_per_byte:
            bits = can_bits(frame.length, frame.flags, wire.data_speedup)
        bus.free_ns = max(bus.free_ns, clock.now_ns) + bits / wire.bits_per_s * 1e9
        due_ns = math.ceil(bus.free_ns / wire.batch_ns) * wire.batch_ns if wire.batch_ns else bus.free_ns
        push_copy(held, frame).due_ns = int(due_ns)
    fresh.count = 0
    due.count = 0
    waiting = held.count
    held.count = 0
    for index in range(waiting):
        frame = frame_at(held, index)
        push_copy(due if frame.due_ns <= clock.now_ns + wire.lookahead_ns and due.count < due.capacity else held, frame)


@block(memories=[Queue, Queue])
def put_stop_frames_first(
    _i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, frames: Queue, rest: Struct
) -> None:
    """So that a full transmit queue refuses polls, and not the last axis's stop."""
    count, frames.count, rest.count = frames.count, 0, 0
    for index in range(count):
        push_copy(frames if frame_at(frames, index).role == FrameClass.STOP else rest, frame_at(frames, index))
    for index in range(rest.count):
        push_copy(frames, frame_at(rest, index))


@block(reads=["blocked"], memories=[Queue, Queue])
def pass_frames(inputs: Struct, _o: Record, _p: Record, _s: Record, _c: Clock, source: Struct, target: Struct) -> None:
    """Append `source` to `target`, unless the way is blocked."""
    if not inputs.blocked:
        for index in range(source.count):
            push_copy(target, frame_at(source, index))


@block(memories=[Queue, Queue])
def clear_queues(_i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, first: Struct, second: Struct) -> None:
    first.count = 0
    second.count = 0
