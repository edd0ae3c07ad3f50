"""Frames that arrive on time with old content."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from twinrig.config.fields import Unit
from twinrig.faults.common import share_dose
from twinrig.faults.link.queues import find_kind, same_kind
from twinrig.loop.block import block
from twinrig.loop.io.frames import Disposition, Frame, FrameClass, Queue, copy_content, copy_frame, frame_at, push_copy
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock
from twinrig.schema.rig import Rig
from twinrig.sdk.fault import FAULT_COUNTERS, LINK_PARAMETERS, Delivery, LinkFault, Severities, is_lost, is_targeted

_SLOWEST_MESSAGE_S = 0.25  # history reaches this much further back, to hold a copy of each kind of message
_LOOK_BACK_FRAMES = 4096


def _remembered(history: Struct, number: int) -> Struct:
    return frame_at(history, number % history.capacity)


def _find_older(history: Struct, stored: int, frame: Frame, wanted_ns: int) -> Struct:
    """The latest frame of the same kind from `wanted_ns` or before; failing that, the oldest."""
    oldest = max(stored - history.capacity, 0)
    low, high = oldest, stored
    while low < high:
        middle = (low + high) // 2
        if _remembered(history, middle).time_ns <= wanted_ns:
            low = middle + 1
        else:
            high = middle
    for number in range(low - 1, max(oldest, low - _LOOK_BACK_FRAMES) - 1, -1):
        if same_kind(_remembered(history, number), frame):
            return _remembered(history, number)
    for number in range(low, stored):
        if same_kind(_remembered(history, number), frame):
            return _remembered(history, number)
    return frame


def _has_content(frame: Frame, fault: Struct) -> bool:
    return bool(
        is_targeted(frame, fault) and frame.role != FrameClass.POLL and frame.disposition != Disposition.CORRUPTED
    )


@block(
    reads=["active"],
    writes=FAULT_COUNTERS,
    parameters=[*LINK_PARAMETERS, "age"],
    state=["stored", "aged", "aged_sum_s"],
    memories=[Queue, Queue],
)
def age_frames(
    window: Struct, tally: Struct, stale: Struct, state: Struct, clock: Clock, frames: Queue, history: Struct
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if not _has_content(frame, stale):
            continue
        copy_frame(_remembered(history, int(state.stored)), frame)
        state.stored += 1
        if not window.active or is_lost(frame):
            continue
        tally.eligible += 1
        older = _find_older(history, int(state.stored), frame, frame.time_ns - round(stale.age * 1e9))
        age_ns = frame.time_ns - older.time_ns
        if age_ns > 0:
            copy_content(frame, older)
            frame.disposition, frame.fault, frame.added_age_ns = (
                Disposition.STALE,
                int(stale.fault),
                older.added_age_ns + age_ns,
            )
            tally.applied += 1
        # The dose is the mean age once there is enough history, and until then the greatest age reached.
        if clock.time_s >= stale.age:
            state.aged += 1
            state.aged_sum_s += age_ns / 1e9
        tally.dose = state.aged_sum_s / state.aged if state.aged else max(tally.dose, age_ns / 1e9)


class StaleFrames(LinkFault):
    """Keeps each frame's arrival time, and gives it the content of an older one."""

    age: Annotated[float, Unit("s", at_least=0, at_most=60)]

    block = age_frames
    repeats_frames = True

    def remembers_s(self) -> float:
        return self.age + _SLOWEST_MESSAGE_S

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        return Delivery(self.age, tally["dose"], "s", max(0.5 * self.age, 2 * period_s))

    def severities(self, rig: Rig, axes: Sequence[str]) -> Severities:
        return {"age": (self.age, 0.0, "s")}


@block(reads=["active"], writes=FAULT_COUNTERS, parameters=LINK_PARAMETERS, memories=[Queue, Queue])
def freeze_frames(
    window: Struct, tally: Struct, fault: Struct, _s: Record, _c: Clock, frames: Queue, latest: Struct
) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        if not _has_content(frame, fault) or is_lost(frame):
            continue
        place = find_kind(latest, frame)
        if place < 0:
            push_copy(latest, frame)
        elif not window.active:
            copy_frame(frame_at(latest, place), frame)
        else:
            kept = frame_at(latest, place)
            copy_content(frame, kept)
            frame.disposition, frame.fault = Disposition.STALE, int(fault.fault)
            frame.added_age_ns = kept.added_age_ns + frame.time_ns - kept.time_ns
            tally.eligible += 1
            tally.applied += 1


class FrozenFrames(LinkFault):
    """Gives each frame the content of the last one of its kind before the window opened."""

    block = freeze_frames
    repeats_frames = True

    def remembers_s(self) -> float:
        return 0.0  # one frame of each kind, for which any queue has room

    def dose(self, tally: Mapping[str, float], period_s: float) -> Delivery:
        return share_dose(1.0, tally)
