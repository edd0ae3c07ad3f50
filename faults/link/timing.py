"""Frames that arrive late, out of order, or twice."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Self

from pydantic import model_validator

from twinrig.config.fields import Time, Unit
from twinrig.faults.common import SIGMAS
from twinrig.faults.link.loss import ChanceFault
from twinrig.faults.link.queues import find_kind, remove_frame
from twinrig.loop.block import block
from twinrig.loop.io.frames import NOBODY, Disposition, FrameClass, Queue, frame_at, push_copy
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.loop.random import uniform
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import (
    FAULT_COUNTERS,
    LINK_PARAMETERS,
    Delivery,
    LinkFault,
    Severities,
    check_lasts_a_tick,
    is_lost,
    is_targeted,
)
from twinrig.util.errors import ConfigError

_LONGEST_WAIT_NS = 250_000_000  # for a frame to be overtaken
# Added to the draw numbers of frames that join a tick, so that later faults treat them as frames of their own.
_OVERTAKEN_DRAWS, _COPY_DRAWS = 64, 128


@block(reads=["active"], writes=FAULT_COUNTERS, parameters=[*LINK_PARAMETERS, "delay", "jitter"], memories=[Queue])
def delay_frames(window: Struct, tally: Struct, fault: Struct, _: Record, clock: Clock, frames: Queue) -> None:
    if not window.active:
        return
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if not is_targeted(frame, fault) or is_lost(frame):
            continue
        spread = 2.0 * uniform(fault.stream, clock.episode, clock.tick, frame.draw) - 1.0
        ticks = math.floor((fault.delay + spread * fault.jitter) / clock.dt_s + 0.5 + 1e-9)  # frames move only in ticks
        tally.eligible += 1
        if ticks > 0:
            frame.due_ns += ticks * round(clock.dt_s * 1e9)
            frame.disposition, frame.fault = Disposition.DELAYED, int(fault.fault)
            tally.applied += 1
            tally.dose += ticks * clock.dt_s


class Delay(LinkFault):
    """Makes each frame late by `delay`, give or take up to `jitter`."""

    delay: Annotated[float, Unit("s", at_least=0, at_most=60)]
    jitter: Time = 0.0

    block = delay_frames

    @property
    def takes_effect_after_s(self) -> float:
        return self.delay

    @model_validator(mode="after")
    def _check_jitter(self) -> Self:
        if self.jitter > self.delay:
            raise ConfigError(
                "is more than the delay, and no frame can come early. Lower it, or raise `delay`.", "jitter"
            )
        return self

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        check_lasts_a_tick(self.holds_back_s(), period_s, "delay")

    def holds_back_s(self) -> float:
        return self.delay + self.jitter

    def silences_s(self, period_s: float, window_s: float) -> float:
        return min(window_s, self.holds_back_s())

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        tolerance = period_s / 2 + SIGMAS * self.jitter / math.sqrt(3 * tally["eligible"])
        return Delivery(self.delay, tally["dose"] / tally["eligible"], "s", tolerance)

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        jitter = {"jitter": (self.jitter, 0.0, "s")} if self.jitter else {}
        return {**jitter, "delay": (self.delay, 0.0, "s")}


def _take_out(frames: Queue, index: int) -> bool:
    """Whether its place is gone too. Feedback is logged by place, so there an empty frame stays behind."""
    frame = frame_at(frames, index)
    if frame.role == FrameClass.FEEDBACK:
        frame.length, frame.axis, frame.role = 0, NOBODY, FrameClass.OTHER
        return False
    remove_frame(frames, index)
    return True


@block(reads=["active"], writes=FAULT_COUNTERS, parameters=[*LINK_PARAMETERS, "probability"], memories=[Queue, Queue])
def swap_frames(
    window: Struct, tally: Struct, fault: Struct, _: Record, clock: Clock, frames: Queue, held: Struct
) -> None:
    """A frame leaves only behind a later one of its kind, so no setpoint can follow its axis's stop."""
    while held.count and clock.now_ns - frame_at(held, 0).time_ns > _LONGEST_WAIT_NS:
        remove_frame(held, 0)
    index = 0
    for _turn in range(frames.count):
        frame = frame_at(frames, index)
        index += 1
        if not is_targeted(frame, fault) or is_lost(frame):
            continue
        place = find_kind(held, frame)
        if place >= 0:
            overtaken = push_copy(frames, frame_at(held, place))
            overtaken.due_ns, overtaken.draw = max(overtaken.due_ns, frame.due_ns), frame.draw + _OVERTAKEN_DRAWS
            remove_frame(held, place)
        elif window.active:
            tally.eligible += 1
            if uniform(fault.stream, clock.episode, clock.tick, frame.draw) < fault.probability:
                frame.disposition, frame.fault = Disposition.REORDERED, int(fault.fault)
                tally.applied += 1
                push_copy(held, frame)
                if _take_out(frames, index - 1):
                    index -= 1


class Reordering(ChanceFault):
    """With a probability, holds a frame back until the next one of its kind has gone ahead."""

    block = swap_frames

    def remembers_s(self) -> float:
        return 0.0  # one frame of each kind, for which any queue has room

    def silences_s(self, period_s: float, window_s: float) -> float:
        return period_s


@block(reads=["active"], writes=FAULT_COUNTERS, parameters=[*LINK_PARAMETERS, "probability"], memories=[Queue])
def repeat_frames(window: Struct, tally: Struct, fault: Struct, _: Record, clock: Clock, frames: Queue) -> None:
    if not window.active:
        return
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if not is_targeted(frame, fault) or is_lost(frame):
            continue
        tally.eligible += 1
        is_chosen = uniform(fault.stream, clock.episode, clock.tick, frame.draw) < fault.probability
        if is_chosen and frames.count < frames.capacity:
            copy = push_copy(frames, frame)
            copy.draw += _COPY_DRAWS
            marked = frame if frame.role == FrameClass.FEEDBACK else copy  # the log has only what was on the wire
            marked.disposition, marked.fault = Disposition.DUPLICATED, int(fault.fault)
            tally.applied += 1


class Duplicate(ChanceFault):
    """With a probability, delivers a frame a second time, at the end of its tick."""

    block = repeat_frames
    changes_values = False
