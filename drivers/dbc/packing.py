"""Packs and unpacks CAN frames from two tables, so that one compiled codec serves every DBC file.

A page is a message with its multiplexers at given values. Each of its fields ties some bits to a slot, which is an
index into the floats that the calling block supplies.
"""

import math
from enum import IntEnum

import numpy as np

from twinrig.loop.block import VALUES_BYTES, clamp
from twinrig.loop.io.frames import Flag, Frame, Queue, get_unsigned, push_frame, to_signed
from twinrig.loop.jit.primitives import (
    Struct,
    address_of,
    float32_from_bits,
    float32_to_bits,
    float64_from_bits,
    float64_to_bits,
    floats_at,
    record_at,
)


class Kind(IntEnum):
    NUMBER = 0
    READ_ONLY = 1  # a number that is never packed
    FILL = 2  # packed as `raw`, and never read
    MATCH = 3  # packed as `raw`; a frame with anything else there is not this page
    CHOICE = 4  # the bits are `raw` when the slot is `meaning`
    DEFAULT = 5  # has no bits: unpacking sets the slot to `meaning`
    FLAG = 6  # the bits are not zero when the slot has the bit `meaning`


class Coding(IntEnum):
    UNSIGNED = 0
    SIGNED = 1
    FLOAT = 2


class Sum(IntEnum):
    CRC8 = 0
    REFLECTED_CRC8 = 1
    XOR = 2
    SUM = 3


def _floats(names: str) -> np.dtype[np.void]:
    return np.dtype([(name, "f8") for name in names.split()])


# Bits are found from the least significant one, `lsb`. More significant bytes lie `step` further on: 1, or -1.
FIELD = _floats("kind slot lsb bits step coding scale offset low high wrap raw meaning")
PAGE = _floats(
    "id flags length to_drive is_sent period_s first_field end_field carries modes "
    "counter_lsb counter_bits counter_step counter_modulus counter_slot "
    "checksum_lsb checksum_bits checksum_step checksum_kind polynomial start final_xor backwards"
)
_FIELD_BYTES, _PAGE_BYTES = FIELD.itemsize, PAGE.itemsize

# A block's state starts with these: the last count of each message, whether sent or received.
COUNTERS = {f"counter_{index}": -1.0 for index in range(12)}
NO_PAGE, REJECTED = -1, -2
_COUNTERS_BYTES = 8 * len(COUNTERS)
_TWO_TO_63 = 2.0**63


def page_count(pages: Struct) -> int:
    return int(8 * pages.count // _PAGE_BYTES)


def page_at(pages: Struct, index: int) -> Struct:
    return record_at(address_of(pages) + VALUES_BYTES + index * _PAGE_BYTES, PAGE)


def _field_at(fields: Struct, index: int) -> Struct:
    return record_at(address_of(fields) + VALUES_BYTES + index * _FIELD_BYTES, FIELD)


def slots_of(state: Struct) -> Struct:
    """The floats that follow a state's counters."""
    return floats_at(address_of(state) + _COUNTERS_BYTES)


def has_bit(mask: float, bit: float) -> bool:
    return (int(mask) >> int(bit)) & 1 != 0


def get_bits(frame: Frame, lsb: float, bits: float, step: float) -> int:
    byte, shift, value, done = int(lsb) >> 3, int(lsb) & 7, 0, 0
    while done < bits:
        taken = min(8 - shift, int(bits) - done)
        value |= ((get_unsigned(frame, byte, 1) >> shift) & ((1 << taken) - 1)) << done
        byte, shift, done = byte + int(step), 0, done + taken
    return value


def put_bits(frame: Frame, lsb: float, bits: float, step: float, value: int) -> None:
    byte, shift, done = int(lsb) >> 3, int(lsb) & 7, 0
    while done < bits:
        taken = min(8 - shift, int(bits) - done)
        mask = ((1 << taken) - 1) << shift
        frame.data[byte] = (get_unsigned(frame, byte, 1) & ~mask) | (((value >> done) << shift) & mask)
        byte, shift, done = byte + int(step), 0, done + taken


def _get_raw(frame: Frame, field: Struct) -> float:
    bits = get_bits(frame, field.lsb, field.bits, field.step)
    if field.coding == Coding.FLOAT:
        return float(float32_from_bits(bits) if field.bits == 32 else float64_from_bits(bits))
    if field.coding == Coding.SIGNED:
        return float(to_signed(bits, int(field.bits)))
    return float(bits) if bits >= 0 else float(bits) + 2 * _TWO_TO_63


def _put_raw(frame: Frame, field: Struct, raw: float) -> None:
    if field.coding == Coding.FLOAT:
        bits = float32_to_bits(raw) if field.bits == 32 else float64_to_bits(raw)
    else:
        bits = int(np.rint(raw - 2 * _TWO_TO_63 if raw >= _TWO_TO_63 else raw))
    put_bits(frame, field.lsb, field.bits, field.step, bits)


def fold_byte(total: int, byte: int, kind: float, polynomial: int) -> int:
    if kind == Sum.SUM:
        return total + byte
    total ^= byte
    if kind == Sum.CRC8:
        for _ in range(8):
            total = ((total << 1) ^ (polynomial * (total >> 7))) & 0xFF
    elif kind == Sum.REFLECTED_CRC8:
        for _ in range(8):
            total = (total >> 1) ^ (polynomial * (total & 1))
    return total


def _checksum(frame: Frame, page: Struct) -> int:
    """Over the message's other bytes. Where it shares a byte, its own bits count as zeros."""
    length, bits, total = int(page.length), int(page.checksum_bits), int(page.start)
    own_bits = ((1 << bits) - 1) << (int(page.checksum_lsb) & 7)
    for count in range(length):
        index = length - 1 - count if page.backwards else count
        place = (index - (int(page.checksum_lsb) >> 3)) * int(page.checksum_step)
        own = (own_bits >> (8 * place)) & 0xFF if 0 <= place < 4 else 0
        if own != 0xFF:
            total = fold_byte(total, get_unsigned(frame, index, 1) & ~own, page.checksum_kind, int(page.polynomial))
    return (total ^ int(page.final_xor)) & ((1 << bits) - 1)


def has_id_of(frame: Frame, page: Struct) -> bool:
    return bool(frame.id == page.id and frame.flags & (Flag.EXTENDED | Flag.REMOTE) == int(page.flags) & Flag.EXTENDED)


def passes_checksum(frame: Frame, page: Struct) -> bool:
    if not page.checksum_bits:
        return True
    return get_bits(frame, page.checksum_lsb, page.checksum_bits, page.checksum_step) == _checksum(frame, page)


def count_in(frame: Frame, page: Struct) -> int:
    return get_bits(frame, page.counter_lsb, page.counter_bits, page.counter_step)


def is_page(frame: Frame, page: Struct, fields: Struct) -> bool:
    for index in range(int(page.first_field), int(page.end_field)):
        field = _field_at(fields, index)
        if field.kind == Kind.MATCH and _get_raw(frame, field) != field.raw:
            return False
    return True


def find_page(frame: Frame, pages: Struct, fields: Struct, to_drive: bool, state: Struct) -> int:
    """The page's index, or NO_PAGE; or REJECTED if the frame is short, fails its checksum or repeats its count."""
    counters = floats_at(address_of(state))
    for index in range(page_count(pages)):
        page = page_at(pages, index)
        if page.to_drive != to_drive or not has_id_of(frame, page):
            continue
        if frame.length < page.length or not passes_checksum(frame, page):
            return REJECTED
        if not is_page(frame, page, fields):
            continue
        if page.counter_bits:
            count = count_in(frame, page)
            if count == counters[int(page.counter_slot)]:
                return REJECTED
            counters[int(page.counter_slot)] = count
        return index
    return NO_PAGE


def unpack(frame: Frame, page: Struct, fields: Struct, slots: Struct) -> None:
    for index in range(int(page.first_field), int(page.end_field)):
        field = _field_at(fields, index)
        slot = int(field.slot)
        if field.kind <= Kind.READ_ONLY:
            value = _get_raw(frame, field) * field.scale + field.offset
            if field.wrap and math.isfinite(slots[slot]):
                value += field.wrap * np.rint((slots[slot] - value) / field.wrap)
            slots[slot] = value
        elif field.kind == Kind.DEFAULT or (field.kind == Kind.CHOICE and _get_raw(frame, field) == field.raw):
            slots[slot] = field.meaning
        elif field.kind == Kind.FLAG:
            bit = 1 << int(field.meaning)
            slots[slot] = int(slots[slot]) | bit if _get_raw(frame, field) else int(slots[slot]) & ~bit


def _pack_number(frame: Frame, field: Struct, value: float) -> None:
    if math.isnan(value) and field.coding != Coding.FLOAT:
        value = 0.0
    raw = (value - field.offset) / field.scale
    if field.wrap:
        turn = field.wrap / abs(field.scale)
        lowest = 0.0 if field.coding == Coding.UNSIGNED else -turn / 2
        raw = (raw - lowest) % turn + lowest
    _put_raw(frame, field, clamp(raw, field.low, field.high))


def push_page(
    frames: Queue, now_ns: int, role: int, axis: float, page: Struct, fields: Struct, slots: Struct, state: Struct
) -> None:
    frame = push_frame(frames, now_ns, int(page.id), int(page.length), role, axis)
    frame.flags = int(page.flags)
    for index in range(int(page.first_field), int(page.end_field)):
        field = _field_at(fields, index)
        value = slots[int(field.slot)] if field.kind != Kind.READ_ONLY else 0.0
        if field.kind == Kind.NUMBER:
            _pack_number(frame, field, value)
        elif field.kind in (Kind.FILL, Kind.MATCH) or (field.kind == Kind.CHOICE and value == field.meaning):
            _put_raw(frame, field, field.raw)
        elif field.kind == Kind.FLAG:
            _put_raw(frame, field, 1.0 if has_bit(value, field.meaning) else 0.0)
    if page.counter_bits:
        counters = floats_at(address_of(state))
        count = counters[int(page.counter_slot)] = (counters[int(page.counter_slot)] + 1) % page.counter_modulus
        put_bits(frame, page.counter_lsb, page.counter_bits, page.counter_step, int(count))
    seal(frame, page)


def seal(frame: Frame, page: Struct) -> None:
    if page.checksum_bits:
        put_bits(frame, page.checksum_lsb, page.checksum_bits, page.checksum_step, _checksum(frame, page))


def force_choices(frame: Frame, page: Struct, fields: Struct) -> None:
    """Into a frame that is already packed."""
    for index in range(int(page.first_field), int(page.end_field)):
        field = _field_at(fields, index)
        if field.kind == Kind.CHOICE:
            _put_raw(frame, field, field.raw)
