"""The compiled half of the faults that change or drop the messages of a DBC file."""

from twinrig.drivers.dbc.packing import (
    NO_PAGE,
    count_in,
    force_choices,
    get_bits,
    has_id_of,
    is_page,
    page_at,
    page_count,
    passes_checksum,
    put_bits,
    seal,
)
from twinrig.loop.block import block, values_of
from twinrig.loop.io.frames import Disposition, Flag, Frame, FrameClass, Queue, frame_at
from twinrig.loop.jit.primitives import Struct, address_of, floats_at
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values
from twinrig.sdk.fault import FAULT_COUNTERS, is_lost
from twinrig.sdk.restbus import MAX_MESSAGES

_COUNTS = {f"count_{index}": -1.0 for index in range(MAX_MESSAGES)}


def _is_open(frame: Frame) -> bool:
    return bool(frame.role == FrameClass.SETPOINT or frame.role == FrameClass.POLL or frame.role == FrameClass.FEEDBACK)


def _page_of(frame: Frame, pages: Struct) -> int:
    for index in range(page_count(pages) if _is_open(frame) and not is_lost(frame) else 0):
        if has_id_of(frame, page_at(pages, index)):
            return index
    return NO_PAGE


def _is_as_described(frame: Frame, page: Struct) -> bool:
    """One that is not is left alone, since what the description calls a checksum might then be a setpoint."""
    return bool(frame.length >= page.length and passes_checksum(frame, page))


def _note(frame: Frame, fate: int, fault: Struct, tally: Struct) -> None:
    frame.disposition, frame.fault = fate, int(fault.fault)
    tally.applied += 1


@block(reads=["active"], writes=FAULT_COUNTERS, parameters=["fault"], state=_COUNTS, memories=[Queue, Values])
def freeze_counters(
    window: Struct, tally: Struct, fault: Struct, state: Struct, _c: Clock, frames: Queue, pages: Struct
) -> None:
    counts = floats_at(address_of(state))
    for index in range(frames.count):
        frame = frame_at(frames, index)
        number = _page_of(frame, pages)
        if number < 0:
            continue
        page = page_at(pages, number)
        if not _is_as_described(frame, page):
            tally.eligible += window.active
        elif not window.active or counts[number] < 0:
            counts[number] = count_in(frame, page)
        else:
            tally.eligible += 1
            put_bits(frame, page.counter_lsb, page.counter_bits, page.counter_step, int(counts[number]))
            seal(frame, page)
            _note(frame, Disposition.STALE, fault, tally)


@block(reads=["active"], writes=FAULT_COUNTERS, parameters=["fault"], memories=[Queue, Values])
def spoil_checksums(
    window: Struct, tally: Struct, fault: Struct, _s: Record, _c: Clock, frames: Queue, pages: Struct
) -> None:
    """No other bit changes, so a device that does not verify it still gets the true content."""
    for index in range(frames.count if window.active else 0):
        frame = frame_at(frames, index)
        number = _page_of(frame, pages)
        if number < 0:
            continue
        page = page_at(pages, number)
        tally.eligible += 1
        if _is_as_described(frame, page):
            right = get_bits(frame, page.checksum_lsb, page.checksum_bits, page.checksum_step)
            put_bits(frame, page.checksum_lsb, page.checksum_bits, page.checksum_step, ~right)
            _note(frame, Disposition.CORRUPTED, fault, tally)


@block(reads=["active"], writes=FAULT_COUNTERS, parameters=["fault"], memories=[Queue, Values, Values])
def override_signal(
    window: Struct, tally: Struct, fault: Struct, _s: Record, _c: Clock, frames: Queue, pages: Struct, fields: Struct
) -> None:
    for index in range(frames.count if window.active else 0):
        frame = frame_at(frames, index)
        for number in range(page_count(pages) if _page_of(frame, pages) >= 0 else 0):
            page = page_at(pages, number)
            if has_id_of(frame, page) and is_page(frame, page, fields):
                tally.eligible += 1
                if _is_as_described(frame, page):
                    force_choices(frame, page, fields)
                    seal(frame, page)
                    _note(frame, Disposition.INJECTED, fault, tally)
                break


@block(reads=["active"], writes=FAULT_COUNTERS, parameters=["fault", "silent_axis"], memories=[Queue, Values])
def drop_node(window: Struct, tally: Struct, fault: Struct, _s: Record, _c: Clock, frames: Queue, ids: Struct) -> None:
    """`ids` has the three fields of `Ids` by turns. An axis loses all its frames, even its answers to set-up."""
    listed = values_of(ids)
    for index in range(frames.count if window.active else 0):
        frame = frame_at(frames, index)
        is_named = fault.silent_axis >= 0 and frame.axis == fault.silent_axis
        for place in range(0, ids.count if fault.silent_axis >= 0 or _is_open(frame) else 0, 3):
            is_of_format = listed[place + 2] < 0 or listed[place + 2] == frame.flags & Flag.EXTENDED
            is_named = is_named or (is_of_format and frame.id & int(listed[place]) == listed[place + 1])
        if is_named:
            tally.eligible += 1
            tally.applied += 1
            if frame.disposition != Disposition.DROPPED:
                frame.disposition, frame.fault = Disposition.DROPPED, int(fault.fault)
