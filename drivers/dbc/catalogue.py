"""Look-up of messages, signals, units and value tables in a DBC file."""

import difflib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from twinrig.drivers.dbc.config import NumberConfig
from twinrig.drivers.dbc.packing import Coding, FieldKind, Row
from twinrig.sdk import NO_DIMENSION, ConfigError, KeyPath, Quantity, parse_quantity, parse_scale, read_dbc, respell

if TYPE_CHECKING:
    from cantools.database import Message as DbcMessage
    from cantools.database import Signal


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
    """A DBC signal, its message, and the path of the key that refers to it."""

    message: "DbcMessage"
    signal: "Signal"
    where: KeyPath

    def __str__(self) -> str:
        return f"{self.message.name}.{self.signal.name}"

    @property
    def place(self) -> Row:
        """The signal's position in the frame, as the `lsb`, `bits` and `step` of a field."""
        start, bits = self.signal.start, self.signal.length
        if self.signal.byte_order == "little_endian":
            return {"lsb": start, "bits": bits, "step": 1}
        return {"lsb": ((start ^ 7) + bits - 1) ^ 7, "bits": bits, "step": -1}  # a Motorola start bit is the MSB

    @property
    def bits(self) -> set[int]:
        """The numbers of the frame bits that the signal occupies."""
        flip = 0 if self.signal.byte_order == "little_endian" else 7
        return {((self.signal.start ^ flip) + index) ^ flip for index in range(self.signal.length)}

    @property
    def is_usable(self) -> bool:
        sizes = (32, 64) if self.signal.is_float else range(1, 65)
        return self.signal.length in sizes and self.signal.scale != 0 and max(self.bits) < 8 * self.message.length

    @property
    def raw_range(self) -> tuple[float, float]:
        if self.signal.is_float:
            return -math.inf, math.inf
        end = 2.0 ** (self.signal.length - self.signal.is_signed)
        return -end if self.signal.is_signed else 0.0, min(end - 1, math.nextafter(end, 0))

    @property
    def names(self) -> dict[int, str]:
        """The signal's value table."""
        return {int(raw): str(name) for raw, name in (self.signal.choices or {}).items()}

    def field(self, kind: FieldKind, slot: int = 0, **rest: float) -> Row:
        """Return a field for the signal's raw value."""
        coding = Coding.FLOAT if self.signal.is_float else Coding.SIGNED if self.signal.is_signed else Coding.UNSIGNED
        low, high = self.raw_range
        return {"kind": kind, "slot": slot, "coding": coding, "scale": 1, "low": low, "high": high} | self.place | rest

    def number(
        self, kind: FieldKind, slot: int, factor: float, wrap: float | None = None, bounded: bool = False
    ) -> Row:
        """Return a field that scales the signal to SI. With `bounded`, packing clamps to the DBC's range."""
        signal = self.signal
        row = self.field(kind, slot, scale=signal.scale * factor, offset=signal.offset * factor, wrap=wrap or 0)
        if bounded and signal.minimum is not None and signal.maximum is not None and signal.minimum < signal.maximum:
            low, high = sorted(self.unscaled(bound) for bound in (signal.minimum, signal.maximum))
            row |= {"low": max(row["low"], low), "high": min(row["high"], high)}
        return row

    def unscaled(self, value: float) -> float:
        """Convert a physical value in the DBC's unit to a raw value."""
        return float((value - self.signal.offset) / self.signal.scale)

    def default_field(self) -> Row:
        """Return a field that sends the signal's start value, or else a physical zero.

        A raw zero would not be safe: with an offset, it could mean full reverse.
        """
        low, high = self.raw_range
        raw = self.unscaled(0) if self.signal.raw_initial is None else self.signal.raw_initial
        return self.field(FieldKind.FILL, raw=min(max(raw, low), high))

    def raw_value(self, text: str, where: KeyPath, scaled: bool = False) -> float:
        """Parse a name from the value table, or a number. With `scaled`, the number is a physical value."""
        by_name = {name: raw for raw, name in self.names.items()}
        if text in by_name:
            return by_name[text]
        try:
            number = float(int(text, 16) if text.lower().startswith("0x") else text)
        except ValueError:
            problem = f"is {text}, which is neither a number nor in the value table of {self}"
            raise ConfigError(f"{problem}. {hint(text, by_name)}", *where) from None
        raw, (low, high) = self.unscaled(number) if scaled else number, self.raw_range
        if not (math.isfinite(raw) and low <= raw <= high):
            raise self.range_error(text, *where)
        if self.signal.is_float:
            return float(np.float32(raw)) if self.signal.length == 32 else raw
        return round(raw)

    def range_error(self, text: str, *where: str | int) -> ConfigError:
        return ConfigError(
            f"is {text}, which does not fit the {self.signal.length} bits of {self}. Correct it.", *where
        )

    def measure(self, keys: NumberConfig, required: str | None) -> Quantity:
        """Return the signal's unit, from the rig or else the DBC. It must convert to `required`, if given."""
        if keys.unit:
            if required:
                keys.unit.to(required, *self.where, "unit")
            return keys.unit
        unit = (self.signal.unit or "").strip()
        try:
            scale = parse_scale(respell(unit))
            if required:
                scale.to(required)
        except ConfigError:
            mismatch = f"does not convert to {required}" if required else "is unknown"
            problem = f"whose unit in the DBC, {unit!r}, {mismatch}" if unit else "which has no unit in the DBC"
            example = f"{{signal: {self}, unit: {f'0.1 {required}' if required else 1}}}"
            raise ConfigError(f"is {self}, {problem}. Give its unit, as in {example}.", *self.where) from None
        return scale


class Catalogue:
    """The messages of a DBC file, with look-ups whose errors name the key and suggest a fix."""

    def __init__(self, path: Path) -> None:
        self._name = path.name
        self.messages: dict[str, DbcMessage] = {message.name: message for message in read_dbc(path).messages}

    def message(self, name: str, where: KeyPath) -> "DbcMessage":
        if name not in self.messages:
            raise ConfigError(
                f"names the message {name}, which {self._name} lacks. {hint(name, self.messages)}", *where
            )
        return self.messages[name]

    def sent_by(self, node: str, where: KeyPath) -> list["DbcMessage"]:
        nodes = dict.fromkeys(sender for message in self.messages.values() for sender in message.senders)
        if node not in nodes:
            raise ConfigError(f"names {node}, which sends nothing in {self._name}. {hint(node, nodes)}", *where)
        return [message for message in self.messages.values() if node in message.senders]

    def find(self, name: str, *where: str | int) -> SignalRef:
        """Look up a signal written as `Message.Signal`."""
        message_name, dot, signal_name = name.partition(".")
        if not dot:
            known = [f"{message.name}.{s.name}" for message in self.messages.values() for s in message.signals]
            exact = [full for full in known if full.endswith(f".{name}")]
            raise ConfigError(f"is {name}; write it as Message.Signal. {hint((exact or [name])[0], known)}", *where)
        message = self.message(message_name, where)
        signals = {signal.name: signal for signal in message.signals}
        if signal_name not in signals:
            raise ConfigError(f"is {name}, but {message_name} has no such signal. {hint(signal_name, signals)}", *where)
        found = SignalRef(message, signals[signal_name], where)
        if not found.is_usable:
            reasons = "lies outside its message, is over 64 bits long, or has a scale of 0"
            raise ConfigError(f"is {name}, which {reasons}. Correct {self._name}.", *where)
        return found


def scale_of(found: SignalRef, unit: Quantity | None) -> Quantity:
    """Return the signal's unit. An unknown unit in the DBC is treated as dimensionless."""
    try:
        return found.measure(NumberConfig.model_construct(signal=str(found), unit=unit), None)
    except ConfigError:
        return _ONE


def is_signal_name(found: SignalRef, text: str) -> bool:
    """Whether the text names a signal of the run, and is not a constant."""
    return text not in found.names.values() and bool(re.fullmatch(r"[A-Za-z_]\w*(\.\w+)+", text))


def parse_raw_constant(found: SignalRef, text: str, unit: Quantity | None, *where: str | int) -> float:
    """Return the raw value of a quantity, a name from the value table, or a hexadecimal number."""
    if text in found.names.values() or text.lower().startswith("0x") or not re.match(r"[-+\N{MINUS SIGN}.\d]", text):
        return found.raw_value(text, where)
    scale = scale_of(found, unit)
    try:
        given = parse_quantity(text)
    except ConfigError as error:
        raise ConfigError(str(error), *where) from None
    if scale.dimension == NO_DIMENSION != given.dimension:
        fix = f"Write a bare number, or give its unit, as in {{value: {text}, unit: 0.1 {given.dimension}}}."
        raise ConfigError(f"is {text}, but {found} has no known unit in the DBC. {fix}", *where)
    raw = found.unscaled(given.to(str(scale.dimension), *where) / scale.value)
    low, high = found.raw_range
    if not low - 0.5 < raw < high + 0.5:
        raise found.range_error(text, *where)
    return raw if found.signal.is_float else min(max(round(raw), low), high)
