"""Blocks that move frames between queues: through the faults, into the frame log, and across an emulated wire."""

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
from twinrig.loop.jit.primitives import record_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase, RingHeader
from twinrig.loop.rings import claim, publish

_DRAWS_PER_CLASS = 256


@block
def number_frames(_i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, frames: Queue) -> None:
    """Number each frame within its axis and class, so that other traffic does not shift its random draws."""
    for index in range(frames.count):
        frame = frame_at(frames, index)
        frame.draw = (frame.axis * 8 + frame.role) * _DRAWS_PER_CLASS
        for earlier in range(index):
            frame.draw += frame_at(frames, earlier).axis == frame.axis and frame_at(frames, earlier).role == frame.role


@block
def copy_frames(_i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, source: Queue, target: Queue) -> None:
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


class LogInputs(Record):
    policy_time: float


class LogParameters(Record):
    link: float
    direction: float


@block
def log_frames(
    inputs: LogInputs,
    _o: Record,
    parameters: LogParameters,
    _s: Record,
    _c: Clock,
    frames: Queue,
    outcomes: Queue,
    log: RingHeader,
) -> None:
    """Log each frame as it was on the wire, with the disposition of the frame at the same index in `outcomes`."""
    for index in range(frames.count):
        address = _log(log, frame_at(frames, index), parameters.link, parameters.direction, inputs.policy_time)
        if address:
            entry, outcome = record_at(address, Frame), frame_at(outcomes, index)
            entry.disposition, entry.fault = outcome.disposition, outcome.fault
            entry.due_ns, entry.added_age_ns = outcome.due_ns, outcome.added_age_ns
            publish(log)


def _is_axis_stopping(frame: Frame, incoming: Queue) -> bool:
    """Whether `incoming` has a stop frame for this frame's axis. A setpoint after it could restart some drives."""
    for index in range(incoming.count):
        if frame_at(incoming, index).role == FrameClass.STOP and frame_at(incoming, index).axis == frame.axis:
            return True
    return False


class ReleaseParameters(LogParameters):
    logs: float  # 1 to log the frames that are dropped


@block
def release_frames(
    inputs: LogInputs,
    _o: Record,
    parameters: ReleaseParameters,
    _s: Record,
    clock: Clock,
    incoming: Queue,
    held: Queue,
    due: Queue,
    log: RingHeader,
) -> None:
    """Empty `incoming`. Frames that are due go to `due`, dropped frames to the log, and the rest wait in `held`."""
    due.count = 0
    waiting = held.count
    held.count = 0
    for index in range(waiting + incoming.count):
        frame = frame_at(held, index) if index < waiting else frame_at(incoming, index - waiting)
        if index < waiting and (clock.phase > Phase.RUNNING or _is_axis_stopping(frame, incoming)):
            frame.disposition = Disposition.UNSENT
        if frame.disposition == Disposition.DROPPED or frame.disposition == Disposition.UNSENT:
            if parameters.logs and _log(log, frame, parameters.link, Direction.COMMAND, inputs.policy_time):
                publish(log)
        else:
            push_copy(due if frame.due_ns <= clock.now_ns else held, frame)
    incoming.count = 0


class WireOutputs(Record):
    free_ns: float  # when the wire will next be idle
    replying_until_ns: float
    collisions: float


class WireParameters(Record):
    bits_per_s: float
    data_speedup: float  # CAN FD's data bit rate over the nominal one
    bits_per_byte: float  # for a serial line; 0 for CAN
    lookahead_ns: float
    batch_ns: float  # the interval at which an adapter delivers frames, or 0
    is_reply: float
    collides: float  # 1 if a frame that is sent during a reply is lost, as on a half-duplex line


@block
def cross_wire(
    _i: Record,
    bus: WireOutputs,
    wire: WireParameters,
    _s: Record,
    clock: Clock,
    incoming: Queue,
    held: Queue,
    due: Queue,
) -> None:
    """Model the transmission time. A frame is due once its last bit has been sent, or with the next batch."""
    for index in range(incoming.count):
        frame = frame_at(incoming, index)
        if held.count == held.capacity:  # an adapter with a full queue drops frames silently
            continue
        if wire.collides and clock.now_ns < bus.replying_until_ns:
            bus.collisions += 1
            continue
        bits = wire.bits_per_byte * (frame.length + frame.overhead_bytes)
        if not wire.bits_per_byte:
            bits = can_bits(frame.length, frame.flags, wire.data_speedup)
        bus.free_ns = max(bus.free_ns, clock.now_ns) + bits / wire.bits_per_s * 1e9
        if wire.is_reply:
            bus.replying_until_ns = bus.free_ns
        due_ns = math.ceil(bus.free_ns / wire.batch_ns) * wire.batch_ns if wire.batch_ns else bus.free_ns
        push_copy(held, frame).due_ns = int(due_ns)
    incoming.count = 0
    due.count = 0
    waiting = held.count
    held.count = 0
    for index in range(waiting):
        frame = frame_at(held, index)
        push_copy(due if frame.due_ns <= clock.now_ns + wire.lookahead_ns and due.count < due.capacity else held, frame)


@block
def put_stop_frames_first(
    _i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, frames: Queue, rest: Queue
) -> None:
    """Move stop frames to the front, so that a full transmit queue drops polls instead of the last axis's stop."""
    count, frames.count, rest.count = frames.count, 0, 0
    for index in range(count):
        push_copy(frames if frame_at(frames, index).role == FrameClass.STOP else rest, frame_at(frames, index))
    for index in range(rest.count):
        push_copy(frames, frame_at(rest, index))


class PassInputs(Record):
    blocked: float


@block
def pass_frames(
    inputs: PassInputs, _o: Record, _p: Record, _s: Record, _c: Clock, source: Queue, target: Queue
) -> None:
    """Append `source` to `target`, unless `blocked` is set."""
    if not inputs.blocked:
        for index in range(source.count):
            push_copy(target, frame_at(source, index))


@block
def clear_queues(_i: Record, _o: Record, _p: Record, _s: Record, _c: Clock, first: Queue, second: Queue) -> None:
    first.count = 0
    second.count = 0
