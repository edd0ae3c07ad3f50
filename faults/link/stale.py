"""Link faults that deliver frames on time but with old content."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import Field

from twinrig.faults.link.queues import find_message, is_same_message
from twinrig.sdk import (
    Clock,
    ConfigError,
    Counters,
    Disposition,
    Frame,
    FrameClass,
    InjectedLevel,
    Level,
    Levels,
    LinkFault,
    LinkParameters,
    Queue,
    Record,
    Rig,
    Unit,
    Window,
    block,
    check_lasts_a_tick,
    copy_content,
    copy_frame,
    frame_at,
    injected_fraction,
    is_lost,
    is_targeted,
    push_copy,
)

_SLOWEST_MESSAGE_S = 0.25  # extra history, so that it holds a copy of even the least frequent message
_LOOK_BACK_FRAMES = 4096


def _history_at(history: Queue, number: int) -> Frame:
    """Return the frame with this sequence number. The history queue is used as a ring buffer."""
    return frame_at(history, number % history.capacity)


def _find_older(history: Queue, stored: int, frame: Frame, target_ns: int) -> Frame:
    """Return the latest copy of the same message from `target_ns` or earlier. If there is none, return the oldest."""
    oldest = max(stored - history.capacity, 0)
    low, high = oldest, stored
    while low < high:
        middle = (low + high) // 2
        if _history_at(history, middle).time_ns <= target_ns:
            low = middle + 1
        else:
            high = middle
    for number in range(low - 1, max(oldest, low - _LOOK_BACK_FRAMES) - 1, -1):
        if is_same_message(_history_at(history, number), frame):
            return _history_at(history, number)
    for number in range(low, stored):
        if is_same_message(_history_at(history, number), frame):
            return _history_at(history, number)
    return frame


def _has_content(frame: Frame, fault: LinkParameters) -> bool:
    return is_targeted(frame, fault) and frame.role != FrameClass.POLL and frame.disposition != Disposition.CORRUPTED


def _check_content_is_data(fault: LinkFault, rig: Rig, axes: Sequence[str]) -> None:
    for name in axes if fault.direction == "command" else ():
        if rig.axes[name].as_written.has_setpoint_in_id:
            problem = f"is command, but part of the command of {name} is in its CAN id, and would stay fresh."
            raise ConfigError(f"{problem} Use delay or blackout.", "direction")


class StaleParameters(LinkParameters):
    age: float


class HistoryState(Record):
    stored: float  # frames written to the history so far
    aged: float  # frames for which the history was long enough
    aged_sum_s: float  # the sum of their ages


@block
def age_frames(
    window: Window,
    counters: Counters,
    fault: StaleParameters,
    state: HistoryState,
    clock: Clock,
    frames: Queue,
    history: Queue,
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if not _has_content(frame, fault):
            continue
        copy_frame(_history_at(history, int(state.stored)), frame)
        state.stored += 1
        if not window.active or is_lost(frame):
            continue
        counters.eligible += 1
        older = _find_older(history, int(state.stored), frame, frame.time_ns - round(fault.age * 1e9))
        age_ns = frame.time_ns - older.time_ns
        if age_ns > 0:
            copy_content(frame, older)
            frame.disposition, frame.fault = Disposition.STALE, int(fault.fault)
            frame.added_age_ns = older.added_age_ns + age_ns
            counters.applied += 1
        # The injected level is the mean age once there is enough history. Until then it is the greatest age.
        if clock.time_s >= fault.age:
            state.aged += 1
            state.aged_sum_s += age_ns / 1e9
        counters.level = state.aged_sum_s / state.aged if state.aged else max(counters.level, age_ns / 1e9)


class StaleFrames(LinkFault):
    """Stale data: each frame arrives on time, with the content that its message had `age` earlier."""

    age: Annotated[float, Unit("s", at_least=0, at_most=60)] = Field(
        description="The age of each frame's content, up to 60 s."
    )

    block = age_frames
    repeats_frames = True

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        check_lasts_a_tick(self.age, period_s, "age")
        _check_content_is_data(self, rig, axes)

    def history_s(self) -> float:
        return self.age + _SLOWEST_MESSAGE_S

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        return InjectedLevel(self.age, counters["level"], "s", max(0.5 * self.age, 2 * period_s))

    def levels(self, rig: Rig, axes: Sequence[str]) -> Levels:
        return {"age": Level(self.age, 0.0, "s")}


@block
def freeze_frames(
    window: Window, counters: Counters, fault: LinkParameters, _s: Record, _c: Clock, frames: Queue, latest: Queue
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if not _has_content(frame, fault) or is_lost(frame):
            continue
        slot = find_message(latest, frame)
        if slot < 0:
            push_copy(latest, frame)
        elif not window.active:
            copy_frame(frame_at(latest, slot), frame)
        else:
            frozen = frame_at(latest, slot)
            copy_content(frame, frozen)
            frame.disposition, frame.fault = Disposition.STALE, int(fault.fault)
            frame.added_age_ns = frozen.added_age_ns + frame.time_ns - frozen.time_ns
            counters.eligible += 1
            counters.applied += 1


class FrozenFrames(LinkFault):
    """Frozen data: each frame repeats the content that its message had before the window opened."""

    block = freeze_frames
    repeats_frames = True

    def check(self, rig: Rig, axes: Sequence[str], period_s: float) -> None:
        _check_content_is_data(self, rig, axes)

    def history_s(self) -> float:
        return 0.0  # the smallest queue has room for one frame of each message

    def injected_level(self, counters: Mapping[str, float], period_s: float) -> InjectedLevel:
        return injected_fraction(1.0, counters)
