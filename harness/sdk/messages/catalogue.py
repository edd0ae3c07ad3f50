"""Look-up of messages, signals, units and value tables, with errors that name the key and suggest a fix."""

import difflib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from twinrig.config.scales import parse_scale
from twinrig.config.units import NO_DIMENSION, Quantity, parse_quantity
from twinrig.formats.headings import respell
from twinrig.sdk.can_ids import IdFilter
from twinrig.sdk.messages.keys import NumberConfig, ProtectionConfig
from twinrig.sdk.messages.layout import MessageLayout, Signal
from twinrig.sdk.messages.packing import FieldKind, Row
from twinrig.util.errors import ConfigError, KeyPath

_MAX_LISTED = 12

_ONE = Quantity(1.0, NO_DIMENSION, "1")


def hint(wrong: str, known: Iterable[str]) -> str:
    """Suggest the closest known name, or list the first few."""
    names = list(known)
    if close := difflib.get_close_matches(wrong, names, 1):
        return f"Did you mean {close[0]}?"
    return f"Known: {', '.join(names[:_MAX_LISTED]) or 'none'}{', and more' if len(names) > _MAX_LISTED else ''}."


@dataclass(frozen=True)
class SignalRef:
    """A signal, its message, and the path of the key that refers to it."""

    message: MessageLayout
    name: str
    where: KeyPath

    def __str__(self) -> str:
        return f"{self.message.name}.{self.name}"

    @property
    def signal(self) -> Signal:
        return self.message.signals[self.name]

    @property
    def place(self) -> Row:
        """The signal's position in the frame, as the `lsb`, `bits` and `step` of a field."""
        bits = self.signal.bit_field()
        return {"lsb": bits.lsb, "bits": bits.bits, "step": bits.step}

    @property
    def is_usable(self) -> bool:
        return self.signal.fits(self.message.length)

    def field(self, kind: FieldKind, slot: int = 0, **rest: float) -> Row:
        """Return a field for the signal's raw value."""
        low, high = self.signal.raw_range
        row = {"kind": kind, "slot": slot, "coding": self.signal.coding, "scale": 1, "low": low, "high": high}
        return {**row, **self.place, **rest}

    def number(
        self, kind: FieldKind, slot: int, factor: float, wrap: float | None = None, bounded: bool = False
    ) -> Row:
        """Return a field that scales the signal to SI. With `bounded`, packing clamps to the signal's stated range."""
        bits = self.signal.bit_field(factor, is_bounded=bounded)._asdict()
        return self.field(kind, slot, **bits, wrap=wrap or 0, invalid_from=self.signal.invalid_from)

    @property
    def default_raw(self) -> float:
        """The signal's start value, or else a physical zero. With an offset, a raw zero could mean full reverse."""
        low, high = self.signal.raw_range
        return min(max(self.signal.unscaled(0) if self.signal.initial is None else self.signal.initial, low), high)

    def raw_value(self, text: str, where: KeyPath, scaled: bool = False) -> float:
        """Parse a name from the value table, or a number. With `scaled`, the number is a physical value."""
        by_name = {name: raw for raw, name in self.signal.names.items()}
        if text in by_name:
            return by_name[text]
        try:
            number = float(int(text, 16) if text.lower().startswith("0x") else text)
        except ValueError:
            problem = f"is {text}, which is neither a number nor in the value table of {self}"
            raise ConfigError(f"{problem}. {hint(text, by_name)}", *where) from None
        raw, (low, high) = self.signal.unscaled(number) if scaled else number, self.signal.raw_range
        if not (math.isfinite(raw) and low <= raw <= high):
            raise self.range_error(text, *where)
        if self.signal.is_float:
            return float(np.float32(raw)) if self.signal.length == 32 else raw
        return round(raw)

    def masked_value(self, text: str, mask: int, where: KeyPath) -> float:
        """Parse a raw value that is compared only in the bits of `mask`, or in all of them if that is 0."""
        raw = self.raw_value(text, where)
        if mask and (self.signal.is_float or int(raw) & ~mask):
            raise ConfigError(f"is {text}, which the mask {mask:#x} could never give. Correct one of them.", *where)
        return raw

    def range_error(self, text: str, *where: str | int) -> ConfigError:
        return ConfigError(
            f"is {text}, which does not fit the {self.signal.length} bits of {self}. Correct it.", *where
        )

    def measure(self, keys: NumberConfig, required: str | None) -> Quantity:
        """Return the signal's unit, from the rig or else its own. It must convert to `required`, if given."""
        if keys.unit:
            if required:
                keys.unit.to(required, *self.where, "unit")
            return keys.unit
        unit = self.signal.unit
        try:
            scale = parse_scale(respell(unit))
            if required:
                scale.to(required)
        except ConfigError:
            mismatch = f"does not convert to {required}" if required else "is unknown"
            problem = f"whose unit, {unit!r}, {mismatch}" if unit else "which has no unit"
            example = f"{{signal: {self}, unit: {f'0.1 {required}' if required else 1}}}"
            raise ConfigError(f"is {self}, {problem}. Give its unit, as in {example}.", *self.where) from None
        return scale


class Catalogue:
    """The messages of a protocol, with the names of its counters and checksums."""

    fill = 0  # the value of a byte that no signal covers
    overhead_bytes = 0  # that a serial protocol's packet has besides a message's data

    def __init__(self, name: str, messages: Iterable[MessageLayout], protection: ProtectionConfig) -> None:
        self.name, self.protection = name, protection
        self.messages = {message.name: message for message in messages}

    @property
    def is_can(self) -> bool:
        return not self.overhead_bytes

    def id_filter(self, message: MessageLayout, to_drive: bool) -> IdFilter:
        """Return the id with which the message is sent, and the bits by which it is recognised."""
        return IdFilter(message.id_mask, message.id, int(message.is_extended))

    def message(self, name: str, where: KeyPath) -> MessageLayout:
        if name not in self.messages:
            raise ConfigError(f"names the message {name}, which {self.name} lacks. {hint(name, self.messages)}", *where)
        return self.messages[name]

    def sent_by(self, node: str, where: KeyPath) -> list[MessageLayout]:
        nodes = dict.fromkeys(sender for message in self.messages.values() for sender in message.senders)
        if node not in nodes:
            raise ConfigError(f"names {node}, which sends nothing in {self.name}. {hint(node, nodes)}", *where)
        return [message for message in self.messages.values() if node in message.senders]

    def find(self, name: str, *where: str | int) -> SignalRef:
        """Look up a signal written as `Message.Signal`."""
        message_name, dot, signal_name = name.partition(".")
        if not dot:
            known = [f"{message.name}.{one}" for message in self.messages.values() for one in message.signals]
            exact = [full for full in known if full.endswith(f".{name}")]
            raise ConfigError(f"is {name}; write it as Message.Signal. {hint((exact or [name])[0], known)}", *where)
        message = self.message(message_name, where)
        signals = message.signals
        if signal_name not in signals:
            raise ConfigError(f"is {name}, but {message_name} has no such signal. {hint(signal_name, signals)}", *where)
        found = SignalRef(message, signal_name, where)
        if not found.is_usable:
            reasons = "lies outside its message, is over 64 bits long, or has a scale of 0"
            raise ConfigError(f"is {name}, which {reasons}. Correct {self.name}.", *where)
        return found


def scale_of(found: SignalRef, unit: Quantity | None) -> Quantity:
    """Return the signal's unit. An unknown unit is treated as dimensionless."""
    try:
        return found.measure(NumberConfig.model_construct(signal=str(found), unit=unit), None)
    except ConfigError:
        return _ONE


def is_signal_name(found: SignalRef, text: str) -> bool:
    """Whether the text names a signal of the run, and is not a constant."""
    return text not in found.signal.names.values() and bool(re.fullmatch(r"[A-Za-z_]\w*(\.\w+)+", text))


def parse_raw_constant(found: SignalRef, text: str, unit: Quantity | None, *where: str | int) -> float:
    """Return the raw value of a quantity, a name from the value table, or a hexadecimal number."""
    if (
        text in found.signal.names.values()
        or text.lower().startswith("0x")
        or not re.match(r"[-+\N{MINUS SIGN}.\d]", text)
    ):
        return found.raw_value(text, where)
    scale = scale_of(found, unit)
    try:
        given = parse_quantity(text)
    except ConfigError as error:
        raise ConfigError(str(error), *where) from None
    if scale.dimension == NO_DIMENSION != given.dimension:
        fix = f"Write a bare number, or give its unit, as in {{value: {text}, unit: 0.1 {given.dimension}}}."
        raise ConfigError(f"is {text}, but {found} has no known unit. {fix}", *where)
    raw = found.signal.unscaled(given.to(str(scale.dimension), *where) / scale.value)
    low, high = found.signal.raw_range
    if not low - 0.5 < raw < high + 0.5:
        raise found.range_error(text, *where)
    return raw if found.signal.is_float else min(max(round(raw), low), high)
