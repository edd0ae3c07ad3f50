"""Table-driven packing and unpacking of frames, so that one compiled codec serves every described protocol.

A page is a message with its multiplexers at given values. Each field of a page links some bits to a slot, which is an
index into an array of floats that the calling block supplies.
"""

import math
from enum import IntEnum

import numpy as np

from twinrig.loop.block import VALUES_BYTES
from twinrig.loop.io.frames import Disposition, Flag, Frame, Queue, get_unsigned, push_frame
from twinrig.loop.jit.primitives import address_of, floats_at, record_at
from twinrig.loop.jit.structs import Array, Record, Struct, first_values_of
from twinrig.loop.layout import Values
from twinrig.sdk.messages.bits import Coding, get_bits, get_raw, put_bits, put_raw, put_value


class FieldKind(IntEnum):
    """How a field is packed and unpacked."""

    NUMBER = 0
    READ_ONLY = 1  # a number that is never packed
    FILL = 2  # packed as `raw`, and never read
    MATCH = 3  # packed as `raw`; a frame with another value there is not this page
    CHOICE = 4  # the bits are `raw` when the slot is `meaning`
    DEFAULT = 5  # no bits in the frame: unpacking sets the slot to `meaning`
    FLAG = 6  # the bits are non-zero when bit `meaning` of the slot is set
    TEST = 7  # the bits under `mask` are `raw` when bit `meaning` of the slot is set
    WRITE_ONLY = 8  # a number that is never unpacked


class Purpose(IntEnum):
    """When a page is sent."""

    CYCLIC = 0
    ON_EVENT = 1  # by a sequence, or to clear errors
    REQUEST = 2  # to ask for its `replies`
    REPLY = 3
    READ_PARAMETER = 4
    WRITE_PARAMETER = 5
    PARAMETER_REPLY = 6


class ChecksumKind(IntEnum):
    CRC8 = 0
    REFLECTED_CRC8 = 1
    XOR = 2
    SUM = 3


class Field(Struct):
    """A row of the table of fields."""

    kind: float  # a FieldKind
    slot: float
    lsb: float  # the position of the least significant bit
    bits: float
    step: float  # the offset to the next more significant byte: 1 for Intel byte order, -1 for Motorola
    coding: float
    scale: float  # SI value = raw value * scale + offset
    offset: float
    low: float  # packing clamps the raw value between `low` and `high`
    high: float
    wrap: float  # the SI value at which an angle wraps, or 0
    raw: float
    meaning: float
    mask: float  # the bits that are compared with `raw`, or 0 for all
    invalid_from: float  # the raw value from which a number means that it is not available, or 0


class Page(Struct):
    """A row of the table of pages. A page with no counter or no checksum has 0 bits for it."""

    id: float
    id_mask: float  # the bits of an id that identify the page
    flags: float
    length: float
    fill: float  # the value of a byte that no field covers
    overhead_bytes: float
    purpose: float
    replies: float  # a bit for the index of each page that answers it
    to_drive: float
    is_sent: float  # 0 if the page is only decoded
    period_s: float
    first_field: float
    end_field: float
    carries: float  # a bit for each slot
    modes: float  # a bit for each Mode in which it is sent
    counter_lsb: float
    counter_bits: float
    counter_step: float
    counter_modulus: float
    counter_slot: float  # an index into RollingCounters
    checksum_lsb: float
    checksum_bits: float
    checksum_step: float
    checksum_kind: float
    polynomial: float
    start: float
    final_xor: float
    backwards: float


class RollingCounters(Record):
    """The last counter value of each message, sent or received. Every codec block's state starts with these."""

    counter_0: float = -1.0
    counter_1: float = -1.0
    counter_2: float = -1.0
    counter_3: float = -1.0
    counter_4: float = -1.0
    counter_5: float = -1.0
    counter_6: float = -1.0
    counter_7: float = -1.0
    counter_8: float = -1.0
    counter_9: float = -1.0
    counter_10: float = -1.0
    counter_11: float = -1.0


Row = dict[str, float]  # a Field or a Page during set-up; omitted values are 0
COUNTERS = first_values_of(RollingCounters)
_FIELD_BYTES, _PAGE_BYTES = Field.dtype.itemsize, Page.dtype.itemsize
NO_PAGE, REJECTED = -1, -2
_COUNTERS_BYTES = 8 * len(COUNTERS)


def page_count(pages: Values) -> int:
    return int(8 * pages.count // _PAGE_BYTES)


def page_at(pages: Values, index: int) -> Page:
    return record_at(address_of(pages) + VALUES_BYTES + index * _PAGE_BYTES, Page)


def _field_at(fields: Values, index: int) -> Field:
    return record_at(address_of(fields) + VALUES_BYTES + index * _FIELD_BYTES, Field)


def slots_of(state: RollingCounters) -> Array[float]:
    """Return the slots, which follow the counters in a block's state."""
    return floats_at(address_of(state) + _COUNTERS_BYTES)


def has_bit(mask: float, bit: float) -> bool:
    return (int(mask) >> int(bit)) & 1 != 0


def update_checksum(total: int, byte: int, kind: float, polynomial: int) -> int:
    """Add one byte to a running checksum."""
    if kind == ChecksumKind.SUM:
        return total + byte
    total ^= byte
    if kind == ChecksumKind.CRC8:
        for _ in range(8):
            total = ((total << 1) ^ (polynomial * (total >> 7))) & 0xFF
    elif kind == ChecksumKind.REFLECTED_CRC8:
        for _ in range(8):
            total = (total >> 1) ^ (polynomial * (total & 1))
    return total


def _checksum(frame: Frame, page: Page) -> int:
    """Compute the checksum of the frame's other bytes. In a byte that it shares, its own bits count as zeros."""
    length, bits, total = int(page.length), int(page.checksum_bits), int(page.start)
    checksum_mask = ((1 << bits) - 1) << (int(page.checksum_lsb) & 7)
    for count in range(length):
        index = length - 1 - count if page.backwards else count
        byte_offset = (index - (int(page.checksum_lsb) >> 3)) * int(page.checksum_step)
        byte_mask = (checksum_mask >> (8 * byte_offset)) & 0xFF if 0 <= byte_offset < 4 else 0
        if byte_mask != 0xFF:
            total = update_checksum(
                total, get_unsigned(frame, index, 1) & ~byte_mask, page.checksum_kind, int(page.polynomial)
            )
    return (total ^ int(page.final_xor)) & ((1 << bits) - 1)


def matches_id(frame: Frame, page: Page) -> bool:
    has_format = not (frame.flags ^ int(page.flags)) & (Flag.EXTENDED | Flag.REMOTE)
    return bool(not (frame.id ^ int(page.id)) & int(page.id_mask) and has_format)


def passes_checksum(frame: Frame, page: Page) -> bool:
    if not page.checksum_bits:
        return True
    return get_bits(frame, page.checksum_lsb, page.checksum_bits, page.checksum_step) == _checksum(frame, page)


def get_counter(frame: Frame, page: Page) -> int:
    return get_bits(frame, page.counter_lsb, page.counter_bits, page.counter_step)


def matches_page(frame: Frame, page: Page, fields: Values) -> bool:
    """Whether the frame has the page's multiplexer values and fixed values."""
    for index in range(int(page.first_field), int(page.end_field)):
        field = _field_at(fields, index)
        if field.kind == FieldKind.MATCH and get_raw(frame, field) != field.raw:
            return False
    return True


def find_page(frame: Frame, pages: Values, fields: Values, to_drive: bool, state: RollingCounters) -> int:
    """Return the index of the frame's page, or NO_PAGE, and record the frame's rolling counter.

    Return REJECTED if the frame is too short, fails its checksum or repeats the previous counter value.
    """
    counters = floats_at(address_of(state))
    for index in range(page_count(pages)):
        page = page_at(pages, index)
        if page.to_drive != to_drive or not matches_id(frame, page):
            continue
        if frame.length < page.length or frame.disposition == Disposition.CORRUPTED or not passes_checksum(frame, page):
            return REJECTED
        if not matches_page(frame, page, fields):
            continue
        if page.counter_bits:
            count = get_counter(frame, page)
            if count == counters[int(page.counter_slot)]:
                return REJECTED
            counters[int(page.counter_slot)] = count
        return index
    return NO_PAGE


def _has_raw_value(frame: Frame, field: Field) -> bool:
    raw = get_raw(frame, field)
    return bool((int(raw) & int(field.mask) if field.mask else raw) == field.raw)


def _set_bit(mask: float, bit: float, is_set: bool) -> int:
    return int(mask) & ~(1 << int(bit)) | int(is_set) << int(bit)


def unpack(frame: Frame, page: Page, fields: Values, slots: Array[float]) -> None:
    """Decode a frame into the slots."""
    for index in range(int(page.first_field), int(page.end_field)):
        field = _field_at(fields, index)
        slot = int(field.slot)
        if field.kind <= FieldKind.READ_ONLY:
            raw = get_raw(frame, field)
            value = math.nan if 0 < field.invalid_from <= raw else raw * field.scale + field.offset
            if field.wrap and math.isfinite(slots[slot]):
                value += field.wrap * np.rint((slots[slot] - value) / field.wrap)
            slots[slot] = value
        elif field.kind == FieldKind.DEFAULT or (field.kind == FieldKind.CHOICE and _has_raw_value(frame, field)):
            slots[slot] = field.meaning
        elif field.kind == FieldKind.FLAG:
            slots[slot] = _set_bit(slots[slot], field.meaning, get_raw(frame, field) != 0)
        elif field.kind == FieldKind.TEST:
            slots[slot] = _set_bit(slots[slot], field.meaning, _has_raw_value(frame, field))


def _pack_number(frame: Frame, field: Field, value: float) -> None:
    if field.wrap and math.isfinite(value):
        period = field.wrap / abs(field.scale)
        lowest = 0.0 if field.coding == Coding.UNSIGNED else -period / 2
        value = (((value - field.offset) / field.scale - lowest) % period + lowest) * field.scale + field.offset
    put_value(frame, field, value)


def pack(frame: Frame, page: Page, fields: Values, slots: Array[float], count: float) -> None:
    """Fill a frame that has the page's id and length from the slots, with this counter value and its checksum."""
    frame.flags, frame.overhead_bytes = int(page.flags), int(page.overhead_bytes)
    for index in range(frame.length if page.fill else 0):
        frame.data[index] = int(page.fill)
    for index in range(int(page.first_field), int(page.end_field)):
        field = _field_at(fields, index)
        value = slots[int(field.slot)] if field.kind != FieldKind.READ_ONLY else 0.0
        if field.kind == FieldKind.NUMBER or field.kind == FieldKind.WRITE_ONLY:
            _pack_number(frame, field, value)
        elif field.kind in (FieldKind.FILL, FieldKind.MATCH) or (
            field.kind == FieldKind.CHOICE and value == field.meaning
        ):
            put_raw(frame, field, field.raw)
        elif field.kind == FieldKind.FLAG:
            put_raw(frame, field, 1.0 if has_bit(value, field.meaning) else 0.0)
        elif field.kind == FieldKind.TEST and has_bit(value, field.meaning):
            others = int(get_raw(frame, field)) & ~int(field.mask) if field.mask else 0
            put_raw(frame, field, float(others | int(field.raw)))
    seal(frame, page, count)


def push_page(
    frames: Queue,
    now_ns: int,
    role: int,
    axis: float,
    page: Page,
    fields: Values,
    slots: Array[float],
    state: RollingCounters,
) -> None:
    """Append a frame packed from the slots, with the next counter value."""
    counters, count = floats_at(address_of(state)), 0.0
    if page.counter_bits:
        count = counters[int(page.counter_slot)] = (counters[int(page.counter_slot)] + 1) % page.counter_modulus
    pack(push_frame(frames, now_ns, int(page.id), int(page.length), role, axis), page, fields, slots, count)


def seal(frame: Frame, page: Page, count: float) -> None:
    """Write the rolling counter, and then the checksum."""
    if page.counter_bits:
        put_bits(frame, page.counter_lsb, page.counter_bits, page.counter_step, int(count % page.counter_modulus))
    write_checksum(frame, page)


def write_checksum(frame: Frame, page: Page) -> None:
    if page.checksum_bits:
        put_bits(frame, page.checksum_lsb, page.checksum_bits, page.checksum_step, _checksum(frame, page))


def force_choices(frame: Frame, page: Page, fields: Values) -> None:
    """Overwrite an already packed frame with the raw value of each CHOICE field."""
    for index in range(int(page.first_field), int(page.end_field)):
        field = _field_at(fields, index)
        if field.kind == FieldKind.CHOICE:
            put_raw(frame, field, field.raw)
