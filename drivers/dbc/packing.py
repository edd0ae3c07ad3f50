"""Table-driven packing and unpacking of CAN frames, so that one compiled codec serves every DBC file.

A page is a message with its multiplexers at given values. Each field of a page links some bits to a slot, which is an
index into an array of floats that the calling block supplies.
"""

import math
from enum import IntEnum

import numpy as np

from twinrig.sdk import (
    VALUES_BYTES,
    Array,
    Flag,
    Frame,
    Queue,
    Record,
    Struct,
    Values,
    address_of,
    clamp,
    first_values_of,
    float32_from_bits,
    float32_to_bits,
    float64_from_bits,
    float64_to_bits,
    floats_at,
    get_unsigned,
    push_frame,
    record_at,
    to_signed,
)


class FieldKind(IntEnum):
    """How a field is packed and unpacked."""

    NUMBER = 0
    READ_ONLY = 1  # a number that is never packed
    FILL = 2  # packed as `raw`, and never read
    MATCH = 3  # packed as `raw`; a frame with another value there is not this page
    CHOICE = 4  # the bits are `raw` when the slot is `meaning`
    DEFAULT = 5  # no bits in the frame: unpacking sets the slot to `meaning`
    FLAG = 6  # the bits are non-zero when bit `meaning` of the slot is set


class Coding(IntEnum):
    UNSIGNED = 0
    SIGNED = 1
    FLOAT = 2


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


class Page(Struct):
    """A row of the table of pages. A page with no counter or no checksum has 0 bits for it."""

    id: float
    flags: float
    length: float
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
_TWO_TO_63 = 2.0**63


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


def get_bits(frame: Frame, lsb: float, bits: float, step: float) -> int:
    """Read an integer of `bits` bits. The arguments are as in `Field`."""
    byte, shift, value, done = int(lsb) >> 3, int(lsb) & 7, 0, 0
    while done < bits:
        count = min(8 - shift, int(bits) - done)
        value |= ((get_unsigned(frame, byte, 1) >> shift) & ((1 << count) - 1)) << done
        byte, shift, done = byte + int(step), 0, done + count
    return value


def put_bits(frame: Frame, lsb: float, bits: float, step: float, value: int) -> None:
    byte, shift, done = int(lsb) >> 3, int(lsb) & 7, 0
    while done < bits:
        count = min(8 - shift, int(bits) - done)
        mask = ((1 << count) - 1) << shift
        frame.data[byte] = (get_unsigned(frame, byte, 1) & ~mask) | (((value >> done) << shift) & mask)
        byte, shift, done = byte + int(step), 0, done + count


def _get_raw(frame: Frame, field: Field) -> float:
    bits = get_bits(frame, field.lsb, field.bits, field.step)
    if field.coding == Coding.FLOAT:
        return float(float32_from_bits(bits) if field.bits == 32 else float64_from_bits(bits))
    if field.coding == Coding.SIGNED:
        return float(to_signed(bits, int(field.bits)))
    return float(bits) if bits >= 0 else float(bits) + 2 * _TWO_TO_63


def _put_raw(frame: Frame, field: Field, raw: float) -> None:
    if field.coding == Coding.FLOAT:
        bits = float32_to_bits(raw) if field.bits == 32 else float64_to_bits(raw)
    else:
        bits = int(np.rint(raw - 2 * _TWO_TO_63 if raw >= _TWO_TO_63 else raw))
    put_bits(frame, field.lsb, field.bits, field.step, bits)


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
    return bool(frame.id == page.id and frame.flags & (Flag.EXTENDED | Flag.REMOTE) == int(page.flags) & Flag.EXTENDED)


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
        if field.kind == FieldKind.MATCH and _get_raw(frame, field) != field.raw:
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
        if frame.length < page.length or not passes_checksum(frame, page):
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


def unpack(frame: Frame, page: Page, fields: Values, slots: Array[float]) -> None:
    """Decode a frame into the slots."""
    for index in range(int(page.first_field), int(page.end_field)):
        field = _field_at(fields, index)
        slot = int(field.slot)
        if field.kind <= FieldKind.READ_ONLY:
            value = _get_raw(frame, field) * field.scale + field.offset
            if field.wrap and math.isfinite(slots[slot]):
                value += field.wrap * np.rint((slots[slot] - value) / field.wrap)
            slots[slot] = value
        elif field.kind == FieldKind.DEFAULT or (
            field.kind == FieldKind.CHOICE and _get_raw(frame, field) == field.raw
        ):
            slots[slot] = field.meaning
        elif field.kind == FieldKind.FLAG:
            bit = 1 << int(field.meaning)
            slots[slot] = int(slots[slot]) | bit if _get_raw(frame, field) else int(slots[slot]) & ~bit


def _pack_number(frame: Frame, field: Field, value: float) -> None:
    if math.isnan(value) and field.coding != Coding.FLOAT:
        value = 0.0
    raw = (value - field.offset) / field.scale
    if field.wrap:
        raw_period = field.wrap / abs(field.scale)
        lowest = 0.0 if field.coding == Coding.UNSIGNED else -raw_period / 2
        raw = (raw - lowest) % raw_period + lowest
    _put_raw(frame, field, clamp(raw, field.low, field.high))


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
    """Append a frame packed from the slots, with the next counter value and its checksum."""
    frame = push_frame(frames, now_ns, int(page.id), int(page.length), role, axis)
    frame.flags = int(page.flags)
    for index in range(int(page.first_field), int(page.end_field)):
        field = _field_at(fields, index)
        value = slots[int(field.slot)] if field.kind != FieldKind.READ_ONLY else 0.0
        if field.kind == FieldKind.NUMBER:
            _pack_number(frame, field, value)
        elif field.kind in (FieldKind.FILL, FieldKind.MATCH) or (
            field.kind == FieldKind.CHOICE and value == field.meaning
        ):
            _put_raw(frame, field, field.raw)
        elif field.kind == FieldKind.FLAG:
            _put_raw(frame, field, 1.0 if has_bit(value, field.meaning) else 0.0)
    if page.counter_bits:
        counters = floats_at(address_of(state))
        count = counters[int(page.counter_slot)] = (counters[int(page.counter_slot)] + 1) % page.counter_modulus
        put_bits(frame, page.counter_lsb, page.counter_bits, page.counter_step, int(count))
    write_checksum(frame, page)


def write_checksum(frame: Frame, page: Page) -> None:
    if page.checksum_bits:
        put_bits(frame, page.checksum_lsb, page.checksum_bits, page.checksum_step, _checksum(frame, page))


def force_choices(frame: Frame, page: Page, fields: Values) -> None:
    """Overwrite an already packed frame with the raw value of each CHOICE field."""
    for index in range(int(page.first_field), int(page.end_field)):
        field = _field_at(fields, index)
        if field.kind == FieldKind.CHOICE:
            _put_raw(frame, field, field.raw)
