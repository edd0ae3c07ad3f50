"""Link faults that deliver frames late, out of order, or twice."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from twinrig.faults.link.loss import RandomFault, RandomParameters
from twinrig.faults.link.queues import find_message, remove_frame
from twinrig.sdk import (
    NO_INDEX,
    SIGMAS,
    Clock,
    ConfigError,
    Counters,
    Disposition,
    FrameClass,
    InjectedLevel,
    Level,
    Levels,
    LinkFault,
    LinkParameters,
    Queue,
    Record,
    Rig,
    Time,
    Unit,
    Window,
    block,
    check_lasts_a_tick,
    frame_at,
    is_lost,
    is_targeted,
    push_copy,
    uniform,
)

_MAX_HOLD_NS = 250_000_000  # a held frame is discarded if no later one overtakes it within this time
# Offsets to `Frame.draw` for frames that a fault adds to a tick, so that later faults draw for them independently.
_OVERTAKEN_DRAWS, _COPY_DRAWS = 64, 128


class DelayParameters(LinkParameters):
    delay: float
    jitter: float


@block
def delay_frames(
    window: Window, counters: Counters, fault: DelayParameters, _s: Record, clock: Clock, frames: Queue
) -> None:
    if not window.active:
        return
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if not is_targeted(frame, fault) or is_lost(frame):
            continue
        spread = 2.0 * uniform(fault.stream, clock.episode, clock.tick, frame.draw) - 1.0
        ticks = math.floor((fault.delay + spread * fault.jitter) / clock.dt_s + 0.5 + 1e-9)  # a whole number of ticks
        counters.eligible += 1
        if ticks > 0:
            frame.due_ns += ticks * round(clock.dt_s * 1e9)
            frame.disposition, frame.fault = Disposition.DELAYED, int(fault.fault)
            counters.applied += 1
            counters.level += ticks * clock.dt_s


class Delay(LinkFault):
    """Added latency: each frame is late by `delay`, plus or minus up to `jitter`."""

    delay: Annotated[float, Unit("s", at_least=0, at_most=60)] = Field(
        description="The mean delay that is added to each frame, up to 60 s."
    )
    jitter: Time = Field(default=0.0, description="The largest random deviation from `delay`, in either direction.")

    block = delay_frames

    @property
    def takes_effect_after_s(self) -> float:
        return self.delay

    @model_validator(mode="after")
    def _check_jitter(self) -> Self:
        if self.jitter > self.delay:
            raise ConfigError(
                "is more than the delay, but a frame cannot arrive early. Reduce it, or increase `delay`.", "jitter"
            )
        return self

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        check_lasts_a_tick(self.max_delay_s(), period_s, "delay")

    def max_delay_s(self) -> float:
        return self.delay + self.jitter

    def longest_gap_s(self, period_s: float, window_s: float) -> float:
        return min(window_s, self.max_delay_s())

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        tolerance = period_s / 2 + SIGMAS * self.jitter / math.sqrt(3 * counters["eligible"])
        return InjectedLevel(self.delay, counters["level"] / counters["eligible"], "s", tolerance)

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        jitter = {"jitter": Level(self.jitter, 0.0, "s")} if self.jitter else {}
        return {**jitter, "delay": Level(self.delay, 0.0, "s")}


def _take_out(frames: Queue, index: int) -> bool:
    """Remove a frame from this tick, and return whether the later frames moved forward.

    Feedback frames are matched to the frame log by index, so they are blanked instead of removed.
    """
    frame = frame_at(frames, index)
    if frame.role == FrameClass.FEEDBACK:
        frame.length, frame.axis, frame.role = 0, NO_INDEX, FrameClass.OTHER
        return False
    remove_frame(frames, index)
    return True


@block
def swap_frames(
    window: Window, counters: Counters, fault: RandomParameters, _s: Record, clock: Clock, frames: Queue, held: Queue
) -> None:
    """Hold frames back, and release each one after the next frame of the same message.

    Nothing else releases a held frame, so a setpoint can never follow the stop of its axis.
    """
    while held.count and clock.now_ns - frame_at(held, 0).time_ns > _MAX_HOLD_NS:
        remove_frame(held, 0)
    index = 0
    for _ in range(frames.count):
        frame = frame_at(frames, index)
        index += 1
        if not is_targeted(frame, fault) or is_lost(frame):
            continue
        slot = find_message(held, frame)
        if slot >= 0:
            overtaken = push_copy(frames, frame_at(held, slot))
            overtaken.due_ns, overtaken.draw = max(overtaken.due_ns, frame.due_ns), frame.draw + _OVERTAKEN_DRAWS
            remove_frame(held, slot)
        elif window.active:
            counters.eligible += 1
            if uniform(fault.stream, clock.episode, clock.tick, frame.draw) < fault.probability:
                frame.disposition, frame.fault = Disposition.REORDERED, int(fault.fault)
                counters.applied += 1
                push_copy(held, frame)
                if _take_out(frames, index - 1):
                    index -= 1


class Reordering(RandomFault):
    """Reordering: with the given `probability`, a frame is delivered after the next one of the same message."""

    block = swap_frames

    def history_s(self) -> float:
        return 0.0  # the smallest queue has room for one frame of each message

    def longest_gap_s(self, period_s: float, window_s: float) -> float:
        return period_s


@block
def repeat_frames(
    window: Window, counters: Counters, fault: RandomParameters, _s: Record, clock: Clock, frames: Queue
) -> None:
    if not window.active:
        return
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if not is_targeted(frame, fault) or is_lost(frame):
            continue
        counters.eligible += 1
        is_chosen = uniform(fault.stream, clock.episode, clock.tick, frame.draw) < fault.probability
        if is_chosen and frames.count < frames.capacity:
            copy = push_copy(frames, frame)
            copy.draw += _COPY_DRAWS
            marked = frame if frame.role == FrameClass.FEEDBACK else copy  # the log shows only frames on the wire
            marked.disposition, marked.fault = Disposition.DUPLICATED, int(fault.fault)
            counters.applied += 1


class Duplicate(RandomFault):
    """Duplication: with the given `probability`, a frame is delivered again at the end of its tick."""

    block = repeat_frames
    changes_values = False
