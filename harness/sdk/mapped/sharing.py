"""Messages that carry the signals of several axes. Each axis packs its own frame, and a block merges them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from twinrig.loop.block import VALUES_BYTES, block
from twinrig.loop.io.frames import MAX_FRAME_BYTES, Frame, FrameClass, Queue, copy_frame, frame_at, get_unsigned
from twinrig.loop.jit.primitives import address_of, record_at
from twinrig.loop.jit.structs import Array, Record, Struct
from twinrig.loop.layout import Clock, Values
from twinrig.sdk.messages.bits import put_bits
from twinrig.sdk.messages.packing import FieldKind, Purpose, matches_id, matches_page, page_at, page_count, seal
from twinrig.sdk.messages.page_codec import PageCodec
from twinrig.sdk.messages.pages import MuxedMessage, as_tables
from twinrig.util.errors import ConfigError

_NOT_OWNED = (FieldKind.FILL, FieldKind.MATCH, FieldKind.DEFAULT)


class _Merged(Struct):
    """The state of one shared page."""

    count: float
    axis: float  # the first that used it, to which its frames belong
    position: float  # in this tick's queue, or -1
    data: Annotated[Array[float], "f8", MAX_FRAME_BYTES]


class _Share(Struct):
    page: float
    axis: float
    mask: Annotated[Array[float], "f8", MAX_FRAME_BYTES]


_MERGED_BYTES, _SHARE_BYTES = _Merged.dtype.itemsize, _Share.dtype.itemsize


class Member(NamedTuple):
    """What the merging needs to know of one axis."""

    pages: Sequence[MuxedMessage]
    idle_slots: Mapping[int, float]
    watchdog_s: float | None  # None if it is not tested


def _mask_of(page: MuxedMessage) -> bytes:
    frame = page.blank.as_frame()
    for row in (row for row in page.fields if row["kind"] not in _NOT_OWNED and row["step"]):
        put_bits(frame, row["lsb"], row["bits"], row["step"], -1)
    return bytes(frame.data[index] for index in range(MAX_FRAME_BYTES))


def _check_commands(pages: Mapping[int, MuxedMessage], members: Mapping[int, Member]) -> None:
    for (first, one), (second, other) in combinations(pages.items(), 2):
        if one.purpose == Purpose.ON_EVENT or any(a & b for a, b in zip(_mask_of(one), _mask_of(other), strict=True)):
            fix = "Give each axis its own signals, or its own node with `fixed` or `id_offset`."
            raise ConfigError(f"sends the same part of {one.name} as another axis on its link. {fix}", second)
        if members[first].watchdog_s != members[second].watchdog_s:
            cause = f"differs from that of the axis with which it shares {one.name}, which feeds both."
            raise ConfigError(f"{cause} Make them equal.", second, "watchdog")


def sharing_tables(members: Mapping[int, Member]) -> list[ArrayLike]:
    """Return the tables of `merge_shared`, or none if no page is shared. Raises ConfigError."""
    groups: dict[object, dict[int, MuxedMessage]] = defaultdict(dict)
    for axis, member in members.items():
        for page in (page for page in member.pages if page.row["is_sent"]):
            groups[page.blank, page.row["to_drive"], page.selection][axis] = page
    shared = [pages for pages in groups.values() if len(pages) > 1]
    merged, shares = [], []
    for index, pages in enumerate(shared):
        if next(iter(pages.values())).row["to_drive"]:
            _check_commands(pages, members)
        # An axis that a run does not use is sent its idle values.
        idle = {axis: PageCodec(page, Counter()).encode(members[axis].idle_slots).data for axis, page in pages.items()}
        data = np.frombuffer(idle[min(idle)].ljust(MAX_FRAME_BYTES, b"\0"), np.uint8)
        for axis, page in pages.items():
            mask = np.frombuffer(_mask_of(page), np.uint8)
            data = data & ~mask | np.frombuffer(idle[axis].ljust(MAX_FRAME_BYTES, b"\0"), np.uint8) & mask
            shares.append([index, axis, *mask])
        merged.append([0, -1, -1, *data])
    return [*as_tables([next(iter(pages.values())) for pages in shared]), merged, shares] if shared else []


def _merged_at(table: Values, index: int) -> _Merged:
    return record_at(address_of(table) + VALUES_BYTES + index * _MERGED_BYTES, _Merged)


def _take_share(frame: Frame, pages: Values, fields: Values, merged: Values, shares: Values) -> int:
    """Copy an axis's own bits from its frame of a shared page. Return that page's index, or -1."""
    for index in range(8 * shares.count // _SHARE_BYTES):
        share = record_at(address_of(shares) + VALUES_BYTES + index * _SHARE_BYTES, _Share)
        page = page_at(pages, int(share.page))
        if share.axis == frame.axis and matches_id(frame, page) and matches_page(frame, page, fields):
            data = _merged_at(merged, int(share.page)).data
            for byte in range(frame.length):
                mask = int(share.mask[byte])
                data[byte] = int(data[byte]) & ~mask | get_unsigned(frame, byte, 1) & mask
            return int(share.page)
    return -1


@block
def merge_shared(
    _i: Record,
    _o: Record,
    _p: Record,
    _s: Record,
    _c: Clock,
    frames: Queue,
    pages: Values,
    fields: Values,
    merged: Values,
    shares: Values,
) -> None:
    """Replace the axes' frames of each shared page by one. An axis that sends none keeps its last values."""
    count, frames.count = frames.count, 0
    for index in range(count):
        frame = frame_at(frames, index)
        number = _take_share(frame, pages, fields, merged, shares)
        if number >= 0 and _merged_at(merged, number).position >= 0:
            first = frame_at(frames, int(_merged_at(merged, number).position))
            if frame.role == FrameClass.STOP or first.role == FrameClass.SETUP:  # no fault may hold back a stop
                first.role = frame.role
            continue
        if number >= 0:
            _merged_at(merged, number).position = frames.count
        copy_frame(frame_at(frames, frames.count), frame)
        frames.count += 1
    for number in range(page_count(pages)):
        state = _merged_at(merged, number)
        if state.position >= 0:
            frame = frame_at(frames, int(state.position))
            state.axis = frame.axis if state.axis < 0 else state.axis
            for byte in range(frame.length):
                frame.data[byte] = int(state.data[byte])
            seal(frame, page_at(pages, number), state.count)
            frame.axis, state.count, state.position = int(state.axis), state.count + 1, -1.0
