"""Compiled access to the bits of a frame, in its data or in its id."""

import math
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from twinrig.loop.block import clamp
from twinrig.loop.io.frames import Frame, get_unsigned, to_signed
from twinrig.loop.jit.primitives import float32_from_bits, float32_to_bits, float64_from_bits, float64_to_bits

_TWO_TO_63 = 2.0**63


class Coding(IntEnum):
    UNSIGNED = 0
    SIGNED = 1  # two's complement
    FLOAT = 2


class BitField(NamedTuple):
    """A signal in the form that compiled code reads. `MessageLayout.fields` has one for each signal."""

    lsb: float  # the position of the least significant bit
    bits: float
    step: float  # to the next more significant byte: 1 for little-endian, -1 for big-endian; 0 for bits of the id
    coding: float
    scale: float  # SI value = raw value * scale + offset
    offset: float
    low: float  # packing clamps the raw value between `low` and `high`
    high: float


class AnyBitField(Protocol):
    """A `BitField`, or a row of a table with the same columns."""

    @property
    def lsb(self) -> float: ...
    @property
    def bits(self) -> float: ...
    @property
    def step(self) -> float: ...
    @property
    def coding(self) -> float: ...
    @property
    def scale(self) -> float: ...
    @property
    def offset(self) -> float: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...


def get_bits(frame: Frame, lsb: float, bits: float, step: float) -> int:
    """Read an integer of `bits` bits. The arguments are as in `BitField`."""
    if step == 0:
        return int(frame.id) >> int(lsb) & ((1 << int(bits)) - 1)
    byte, shift, value, done = int(lsb) >> 3, int(lsb) & 7, 0, 0
    while done < bits:
        count = min(8 - shift, int(bits) - done)
        value |= ((get_unsigned(frame, byte, 1) >> shift) & ((1 << count) - 1)) << done
        byte, shift, done = byte + int(step), 0, done + count
    return value


def put_bits(frame: Frame, lsb: float, bits: float, step: float, value: int) -> None:
    if step == 0:
        mask = ((1 << int(bits)) - 1) << int(lsb)
        frame.id = (frame.id & ~mask) | (value << int(lsb) & mask)
        return
    byte, shift, done = int(lsb) >> 3, int(lsb) & 7, 0
    while done < bits:
        count = min(8 - shift, int(bits) - done)
        mask = ((1 << count) - 1) << shift
        frame.data[byte] = (get_unsigned(frame, byte, 1) & ~mask) | (((value >> done) << shift) & mask)
        byte, shift, done = byte + int(step), 0, done + count


def get_raw(frame: Frame, field: AnyBitField) -> float:
    """Read a signal without its scale and offset."""
    bits = get_bits(frame, field.lsb, field.bits, field.step)
    if field.coding == Coding.FLOAT:
        return float(float32_from_bits(bits) if field.bits == 32 else float64_from_bits(bits))
    if field.coding == Coding.SIGNED:
        return float(to_signed(bits, int(field.bits)))
    return float(bits) if bits >= 0 else float(bits) + 2 * _TWO_TO_63


def put_raw(frame: Frame, field: AnyBitField, raw: float) -> None:
    """Write a raw value that is within the signal's range, rounded to the nearest code."""
    if field.coding == Coding.FLOAT:
        bits = float32_to_bits(raw) if field.bits == 32 else float64_to_bits(raw)
    else:
        bits = int(np.rint(raw - 2 * _TWO_TO_63 if raw >= _TWO_TO_63 else raw))
    put_bits(frame, field.lsb, field.bits, field.step, bits)


def get_value(frame: Frame, field: AnyBitField) -> float:
    """Read a signal in SI."""
    return get_raw(frame, field) * field.scale + field.offset


def put_value(frame: Frame, field: AnyBitField, value: float) -> None:
    """Write an SI value. It saturates, since an overflow could reverse the motor. An integer signal gets 0 for NaN."""
    if math.isnan(value) and field.coding != Coding.FLOAT:
        value = 0.0
    put_raw(frame, field, clamp((value - field.offset) / field.scale, field.low, field.high))
