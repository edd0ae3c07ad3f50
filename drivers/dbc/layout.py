"""Grouping of a rig's DBC signals into pages, and the tables that `packing` reads."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from twinrig.drivers.dbc.catalogue import Catalogue, SignalRef, hint
from twinrig.drivers.dbc.config import DbcDeviceConfig, DbcFileConfig
from twinrig.drivers.dbc.packing import COUNTERS, ChecksumKind, Field, FieldKind, Page, Row, has_bit, update_checksum
from twinrig.sdk import Checksum, ConfigError, Flag, KeyPath, Link, Message, Struct, names_of

if TYPE_CHECKING:
    from cantools.database import Message as DbcMessage
    from cantools.database import Signal


DEFAULT_PERIOD_S = 0.01  # for a message with no cycle time in the DBC
_Selection = dict[str, int | None]  # the value of each multiplexer; None means any unused value
_MAX_MASK_BITS = 52  # the bits that a float holds exactly


@dataclass
class MuxedMessage:
    """A page during set-up: one message at one setting of its multiplexers."""

    name: str
    row: Row
    fields: list[Row]
    selection: str = ""  # the multiplexer values, which distinguish pages with the same id

    @property
    def slots(self) -> set[int]:
        """The slots whose values the page carries."""
        return {int(row["slot"]) for row in self.fields if row["kind"] not in (FieldKind.FILL, FieldKind.MATCH)}

    def is_sent_in(self, mode: int) -> bool:
        return has_bit(self.row.get("modes", 0), mode)

    @property
    def blank(self) -> Message:
        """A frame of this page with zeroed data."""
        return Message(int(self.row["id"]), bytes(int(self.row["length"])), int(self.row["flags"]))


def bit_mask(bits: Set[int]) -> int:
    return sum(1 << bit for bit in bits if bit < _MAX_MASK_BITS)


def as_tables(pages: list[MuxedMessage]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the table of pages and the table of fields."""
    page_rows: list[Row] = []
    field_rows: list[Row] = []
    for page in pages:
        span = {"first_field": len(field_rows), "end_field": len(field_rows) + len(page.fields)}
        page_rows.append(page.row | span | {"carries": bit_mask(page.slots)})
        field_rows += page.fields
    return _as_table(page_rows, Page), _as_table(field_rows, Field)


def _as_table(rows: list[Row], struct: type[Struct]) -> NDArray[np.float64]:
    return np.array([[row.get(name, 0) for name in names_of(struct)] for row in rows], np.float64)


def check_frames_fit(pages: list[MuxedMessage], link: Link) -> None:
    """Raise ConfigError if a page needs CAN FD and the link lacks it."""
    for page in pages:
        if page.blank.flags & Flag.FD and not link.carries_fd:
            raise ConfigError(
                f"does not support CAN FD, which the message {page.name} needs. Use a link that does.", "link"
            )


@dataclass
class _MessageUse:
    """The signals of one message that a rig uses, and the fields that each of its pages gets."""

    message: "DbcMessage"
    to_drive: bool
    where: KeyPath
    signals: list[tuple[SignalRef, list[Row]]] = field(default_factory=list)
    always: list[Row] = field(default_factory=list)


def _matching(pattern: str, known: list[str]) -> list[str]:
    return [name for name in known if fnmatchcase(name, pattern if "." in pattern else f"*.{pattern}")]


def _no_match_error(pattern: str, known: list[str], among: str, where: KeyPath) -> ConfigError:
    names = known if "." in pattern else dict.fromkeys(name.partition(".")[2] for name in known)
    return ConfigError(f"names {pattern}, which is in no {among}. {hint(pattern, names)}", *where)


def check_protection_patterns(keys: DbcFileConfig, catalogue: Catalogue) -> None:
    """Check that each counter and checksum pattern matches a signal somewhere in the file."""
    known = [f"{name}.{signal.name}" for name, message in catalogue.messages.items() for signal in message.signals]
    for key, patterns in (("counter", keys.counter), ("checksum", [checksum.signal for checksum in keys.checksum])):
        for pattern in (pattern for pattern in patterns if not _matching(pattern, known)):
            raise _no_match_error(pattern, known, f"message of {keys.file.name}", (key,))


class Layout:
    """A builder that collects the fields of the signals in use, and groups them into pages."""

    def __init__(self, keys: DbcFileConfig, *, partial: bool = False) -> None:
        """With `partial`, only some messages are laid out, so a counter or checksum may match none of them."""
        self.catalogue = Catalogue(keys.file)
        self._keys, self._is_partial = keys, partial
        self._uses: dict[str, _MessageUse] = {}

    def use(self, message: "DbcMessage", to_drive: bool, where: KeyPath) -> _MessageUse:
        """Register a message and its direction."""
        use = self._uses.setdefault(message.name, _MessageUse(message, to_drive, where))
        if use.to_drive != to_drive:
            problem = f"is in {message.name}, as is {'.'.join(map(str, use.where))}"
            raise ConfigError(
                f"{problem}, but a message cannot be both a command and feedback. Correct one of them.", *where
            )
        return use

    def add(self, found: SignalRef, to_drive: bool, *fields: Row) -> None:
        """Register a signal and its fields."""
        self.use(found.message, to_drive, found.where).signals.append((found, list(fields)))

    def pages(self) -> list[MuxedMessage]:
        if not self._is_partial and isinstance(self._keys, DbcDeviceConfig):
            self._add_fixed(self._keys.fixed)
        counters = self._protection_signals("counter", self._keys.counter)
        checksums = self._protection_signals("checksum", [checksum.signal for checksum in self._keys.checksum])
        if len(counters) > len(COUNTERS):
            raise ConfigError(f"is in {len(counters)} messages; at most {len(COUNTERS)} can be tracked.", "counter")
        pages: list[MuxedMessage] = []
        for name, use in self._uses.items():
            row, protection = self._header(use), []
            if name in counters:
                protection.append(counters[name][1])
                row |= _counter_row(protection[-1], list(counters).index(name))
            if name in checksums:
                protection.append(checksums[name][1])
                row |= _checksum_row(protection[-1], self._keys.checksum[checksums[name][0]], row)
            pages += _pages_of(use, row, protection)
        return pages

    def _add_fixed(self, fixed: dict[str, str]) -> None:
        for name, text in fixed.items():
            found = self.catalogue.find(name, "fixed", name)
            if found.message.name not in self._uses:
                raise ConfigError(f"is in {found.message.name}, which has no mapped signal. Delete it.", *found.where)
            match = found.field(FieldKind.MATCH, raw=found.raw_value(text, found.where, scaled=True))
            self._uses[found.message.name].signals.append((found, [match]))

    def _protection_signals(self, key: str, patterns: list[str]) -> dict[str, tuple[int, SignalRef]]:
        """Find each message's counter or checksum signal, with the index of the first pattern that matches it."""
        protection: dict[str, tuple[int, SignalRef]] = {}
        known = [f"{name}.{signal.name}" for name, use in self._uses.items() for signal in use.message.signals]
        for index, pattern in enumerate(patterns):
            where: KeyPath = (key, index) if len(patterns) > 1 else (key,)
            matching = _matching(pattern, known)
            if not self._is_partial and not matching:
                raise _no_match_error(pattern, known, "mapped message", where)
            for name in matching:
                found = self.catalogue.find(name, *where)
                if found.signal.multiplexer_ids or found.signal.is_float or found.signal.length > 16:
                    raise ConfigError(f"names {name}; it must be an integer of up to 16 bits, in every frame.", *where)
                first, other = protection.setdefault(found.message.name, (index, found))
                if first == index and other is not found:
                    raise ConfigError(f"matches both {other} and {found}. Name one signal of each message.", *where)
        return protection

    def _header(self, use: _MessageUse) -> Row:
        message = use.message
        frame_id = message.frame_id + self._keys.id_offset
        if not 0 <= frame_id < 2 ** (29 if message.is_extended_frame else 11):
            raise ConfigError(
                f"gives {message.name} the id {frame_id:#x}, which is out of range. Correct it.", "id_offset"
            )
        if message.length > 8 and message.length not in (12, 16, 20, 24, 32, 48, 64):
            raise ConfigError(
                f"is in {message.name}, whose length of {message.length} bytes is not valid for CAN.", *use.where
            )
        flags = Flag.EXTENDED * message.is_extended_frame
        flags += (Flag.FD | Flag.BIT_RATE_SWITCH) * (message.is_fd or message.length > 8)
        period_s = message.cycle_time / 1000 if message.cycle_time else DEFAULT_PERIOD_S
        return {
            "id": frame_id,
            "flags": flags,
            "length": message.length,
            "to_drive": use.to_drive,
            "period_s": period_s,
        }


def _counter_row(found: SignalRef, slot: int) -> Row:
    """Return a page's counter columns. The counter wraps after the DBC's maximum, such as 14."""
    modulus = 2**found.signal.length
    modulus = min(modulus, int(found.signal.maximum or 0) + 1) if (found.signal.maximum or 0) >= 1 else modulus
    return {f"counter_{key}": value for key, value in (found.place | {"modulus": modulus, "slot": slot}).items()}


def _checksum_row(found: SignalRef, keys: Checksum, header: Row) -> Row:
    """Return a page's checksum columns, with the prefix and the CAN id folded into the start value."""
    is_crc = keys.kind == "crc8"
    if is_crc and keys.polynomial is None:
        raise ConfigError(
            "is missing. A DBC file does not specify it: see the device's manual.", *found.where, "polynomial"
        )
    if not is_crc and (keys.polynomial is not None or keys.reflected):
        raise ConfigError(
            f"is {keys.kind}, which takes no `polynomial` or `reflected`. Delete them.", *found.where, "kind"
        )
    if is_crc and found.signal.length != 8:
        raise ConfigError(
            f"is crc8, but {found} has {found.signal.length} bits. Correct one of them.", *found.where, "kind"
        )
    kind, polynomial, start = ChecksumKind[keys.kind.upper()], keys.polynomial or 0, keys.start
    if keys.reflected:
        kind, polynomial, start = ChecksumKind.REFLECTED_CRC8, _reflect(polynomial), _reflect(start)
    id_bytes = int(header["id"]).to_bytes(4 if found.message.is_extended_frame else 2) if keys.with_id else b""
    for byte in (*keys.prefix, *id_bytes):
        start = update_checksum(start, byte, kind, polynomial)
    row = {f"checksum_{key}": value for key, value in (found.place | {"kind": kind}).items()}
    backwards = keys.order == "backward"
    return row | {"polynomial": polynomial, "start": start, "final_xor": keys.final_xor, "backwards": backwards}


def _reflect(byte: int) -> int:
    return int(f"{byte:08b}"[::-1], 2)


def _conditions(message: "DbcMessage", signal: "Signal") -> dict[str, list[int]]:
    """Return the multiplexer values that put the signal in a frame, outermost first."""
    if not signal.multiplexer_ids:
        return {}
    multiplexer = message.get_signal_by_name(str(signal.multiplexer_signal))
    return _conditions(message, multiplexer) | {multiplexer.name: list(signal.multiplexer_ids)}


def _is_present(message: "DbcMessage", signal: "Signal", selection: _Selection) -> bool:
    return all(selection.get(name) in values for name, values in _conditions(message, signal).items())


def _selections(use: _MessageUse, chosen: _Selection) -> Iterator[_Selection]:
    """Yield each setting of the multiplexers that the used signals depend on, the most specific first."""
    candidates: dict[str, set[int]] = {}
    for found, _ in use.signals:
        for name, values in _conditions(use.message, found.signal).items():
            if name not in chosen:
                candidates.setdefault(name, set()).update(values)
            if chosen.get(name) not in values:
                break
    if not candidates:
        yield chosen
        return
    name = next(iter(candidates))
    for value in (*sorted(candidates[name]), None):
        yield from _selections(use, chosen | {name: value})


def _pages_of(use: _MessageUse, row: Row, protection: list[SignalRef]) -> Iterator[MuxedMessage]:
    message = use.message
    sent_before: list[set[str]] = []
    fixed = {
        found.signal.name: int(rows[0]["raw"]) for found, rows in use.signals if rows[0]["kind"] == FieldKind.MATCH
    }
    unplaced = {str(found): found for found, _ in use.signals}
    for selection in _selections(use, dict(fixed)):
        present = [(found, rows) for found, rows in use.signals if _is_present(message, found.signal, selection)]
        selectors = [
            SignalRef(message, message.get_signal_by_name(name), ("file",))
            for name, value in selection.items()
            if value is not None and name not in fixed
        ]
        if use.to_drive:
            _check_no_overlap([*selectors, *protection, *(found for found, _ in present)])
        others = [
            SignalRef(message, signal, ()) for signal in message.signals if _is_present(message, signal, selection)
        ]
        packed = {found.signal.name for found, rows in present if rows[0]["kind"] == FieldKind.NUMBER}
        packed |= {found.signal.name for found in protection}
        fields = [found.default_field() for found in others if found.is_usable and found.signal.name not in packed]
        fields += [field for _, rows in present for field in rows] + use.always
        fields += [found.field(FieldKind.MATCH, raw=selection[found.signal.name] or 0) for found in selectors]
        names = {str(found) for found, _ in present}
        unplaced = {name: found for name, found in unplaced.items() if name not in names}
        is_sent = not any(names <= before for before in sent_before) and None not in selection.values()
        sent_before += [names] * is_sent
        yield MuxedMessage(message.name, row | {"is_sent": is_sent}, fields, str(sorted(selection.items())))
    for name, found in unplaced.items():
        raise ConfigError(f"is {name}, which a multiplexer under `fixed` excludes. Correct one of them.", *found.where)


def _check_no_overlap(packed: list[SignalRef]) -> None:
    """Raise ConfigError if two signals that would be sent overlap."""
    for first, second in combinations(packed, 2):
        if first.bits & second.bits:
            if first.signal is second.signal and first.signal.is_multiplexer:
                raise ConfigError(f"is {second}, a multiplexer, which is set automatically. Delete it.", *second.where)
            problem = f"is {second}, which shares bits with {first} ({'.'.join(map(str, first.where))})"
            raise ConfigError(f"{problem}. Only one of them can be sent.", *second.where)
