"""The declaration of a message: its id, its length, and the position, type and unit of each signal."""

import math
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from twinrig.config.scales import parse_scale
from twinrig.loop.io.frames import Flag, Message
from twinrig.sdk.messages.bits import BitField, Coding, get_value, put_value

_ID_BITS = 29


@dataclass(frozen=True)
class Signal:
    """A number in a message. Its value is (raw value * scale + offset) * unit.

    `start` counts bits in the order of transmission, so a signal that begins at a byte has 8 times that byte's index in
    either byte order. With `in_id`, it counts from the least significant bit of the CAN id.
    """

    start: int
    length: int
    unit: str = ""  # such as "rpm" or "0.01 N*m"
    coding: Coding = Coding.UNSIGNED
    is_big_endian: bool = False
    in_id: bool = False
    scale: float = 1.0
    offset: float = 0.0
    minimum: float | None = None  # this and `maximum` are in `unit`
    maximum: float | None = None
    names: Mapping[int, str] = field(default_factory=dict)  # the value table, by raw value
    initial: float | None = None  # the raw value to send if nothing sets the signal
    invalid_from: float = 0  # if not 0, the raw value from which it means that no value is available
    is_multiplexer: bool = False
    multiplexer: str | None = None  # the signal whose value decides whether a frame has this one
    multiplexer_values: Sequence[int] = ()

    @property
    def is_float(self) -> bool:
        return self.coding == Coding.FLOAT

    @property
    def raw_range(self) -> tuple[float, float]:
        if self.is_float:
            return -math.inf, math.inf
        is_signed = self.coding == Coding.SIGNED
        end = 2.0 ** (self.length - is_signed)
        return -end if is_signed else 0.0, min(end - 1, math.nextafter(end, 0))

    @property
    def bit_numbers(self) -> set[int]:
        """The numbers of the bits that it occupies. Bit 0 is the lowest of byte 0, and the id's bits are negative."""
        positions = range(self.start, self.start + self.length)
        return {~bit if self.in_id else bit ^ 7 if self.is_big_endian else bit for bit in positions}

    def bit_field(self, si_per_unit: float = 1.0, *, is_bounded: bool = True) -> BitField:
        """Return its compiled form. If `is_bounded`, packing clamps to `minimum` and `maximum`."""
        low, high = self.raw_range
        high = min(high, (self.invalid_from or math.inf) - 1)
        if is_bounded and self.minimum is not None and self.maximum is not None and self.minimum < self.maximum:
            first, last = sorted(self.unscaled(bound) for bound in (self.minimum, self.maximum))
            low, high = max(low, first), min(high, last)
        is_reversed = self.is_big_endian and not self.in_id
        lsb = (self.start + self.length - 1) ^ 7 if is_reversed else self.start
        step = 0 if self.in_id else -1 if is_reversed else 1
        values = (lsb, self.length, step, self.coding, self.scale * si_per_unit, self.offset * si_per_unit, low, high)
        return BitField(*map(float, values))

    def unscaled(self, value: float) -> float:
        """Convert a value in the signal's unit to a raw value."""
        return float((value - self.offset) / self.scale)

    def fits(self, message_bytes: int) -> bool:
        """Whether it is a usable signal of a message with that length."""
        sizes = (32, 64) if self.is_float else range(1, 65)
        room = _ID_BITS if self.in_id else 8 * message_bytes
        return self.length in sizes and self.scale != 0 and 0 <= self.start <= room - self.length


def _at_byte(bits: int, coding: Coding) -> Callable[..., Signal]:
    def declare(byte: int, unit: str = "", **keys: Any) -> Signal:
        """Declare a signal that begins at a byte, as in `i16(2, "0.01 rad/s")`. `keys` are fields of `Signal`."""
        if not isinstance(unit, str):
            raise TypeError(f'the unit is {unit!r}; write the value of one count as text, such as "0.01 rad/s"')
        return Signal(8 * byte, bits, unit, coding, **keys)

    return declare


u8, u16, u32 = (_at_byte(bits, Coding.UNSIGNED) for bits in (8, 16, 32))
i8, i16, i32 = (_at_byte(bits, Coding.SIGNED) for bits in (8, 16, 32))
f32 = _at_byte(32, Coding.FLOAT)


@dataclass(frozen=True)
class MessageLayout:
    """A message of a protocol. It serves the encoder, the decoders, the emulator and set-up code alike."""

    name: str
    id: int  # with 0 in the bits that carry signals
    length: int  # of its data, in bytes
    signals: Mapping[str, Signal] = field(default_factory=dict)
    is_extended: bool = False  # whether its CAN id has 29 bits
    is_fd: bool = False
    period_s: float | None = None  # if it is sent cyclically
    senders: Sequence[str] = ()
    receivers: Sequence[str] = ()

    @property
    def flags(self) -> int:
        return Flag.EXTENDED * self.is_extended + (Flag.FD | Flag.BIT_RATE_SWITCH) * self.is_fd

    @property
    def id_mask(self) -> int:
        """The bits of an id that identify the message."""
        carried = sum(1 << ~bit for signal in self.signals.values() if signal.in_id for bit in signal.bit_numbers)
        return ((1 << _ID_BITS) - 1) & ~carried

    @cached_property
    def fields(self) -> Any:
        """A named tuple of `BitField` in SI. Assign it to a global, from which a block can use `get_value`."""
        if unusable := [name for name, signal in self.signals.items() if not signal.fits(self.length)]:
            raise ValueError(f"{self.name}.{unusable[0]} does not fit the message's {self.length} bytes")
        values = (one.bit_field(parse_scale(one.unit).value if one.unit else 1.0) for one in self.signals.values())
        return namedtuple("Fields", self.signals)(*values)

    def encode(self, **values: float) -> Message:
        """Return a frame with these values in SI, and a value of 0 in any other signal."""
        if unknown := values.keys() - self.signals.keys():
            raise ValueError(f"{self.name} has no signal {min(unknown)}")
        frame = Message(self.id, bytes(self.length), self.flags).as_frame()
        for name, bits in self.fields._asdict().items():
            put_value(frame, bits, values.get(name, 0.0))
        return Message.copy_of(frame)

    def matches(self, message: Message) -> bool:
        has_format = message.flags & (Flag.EXTENDED | Flag.REMOTE) == self.flags & Flag.EXTENDED
        return has_format and message.id & self.id_mask == self.id and len(message.data) >= self.length

    def decode(self, message: Message) -> dict[str, float]:
        """Return the value of each signal in SI."""
        frame = message.as_frame()
        return {name: get_value(frame, bits) for name, bits in self.fields._asdict().items()}
