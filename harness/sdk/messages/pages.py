"""Grouping of the signals that a rig uses into pages, and the tables that `packing` reads."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from twinrig.loop.io.frames import Flag, Message
from twinrig.loop.jit.structs import Struct, names_of
from twinrig.sdk.can_ids import IdFilter
from twinrig.sdk.checksum import Checksum, reflect
from twinrig.sdk.link import Link
from twinrig.sdk.messages.catalogue import Catalogue, SignalRef, hint
from twinrig.sdk.messages.layout import MessageLayout
from twinrig.sdk.messages.packing import (
    COUNTERS,
    ChecksumKind,
    Field,
    FieldKind,
    Page,
    Purpose,
    Row,
    has_bit,
    update_checksum,
)
from twinrig.util.errors import ConfigError, ErrorCollector, KeyPath

DEFAULT_PERIOD_S = 0.01  # for a message with no stated cycle time
_Selection = dict[str, int | None]  # the value of each multiplexer; None means any unused value
_WITHOUT_VALUE = (FieldKind.FILL, FieldKind.MATCH, FieldKind.WRITE_ONLY)
MAX_MASK_BITS = 52  # the bits that a float holds exactly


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
        return {int(row["slot"]) for row in self.fields if row["kind"] not in _WITHOUT_VALUE}

    def is_sent_in(self, mode: int) -> bool:
        return has_bit(self.row.get("modes", 0), mode)

    @property
    def purpose(self) -> Purpose:
        return Purpose(int(self.row["purpose"]))

    @property
    def ids(self) -> IdFilter:
        return IdFilter(int(self.row["id_mask"]), self.blank.id, self.blank.flags & Flag.EXTENDED)

    @property
    def blank(self) -> Message:
        """A frame of this page with zeroed data."""
        return Message(int(self.row["id"]), bytes(int(self.row["length"])), int(self.row["flags"]))


def bit_mask(bits: Set[int]) -> int:
    return sum(1 << bit for bit in bits if bit < MAX_MASK_BITS)


def as_tables(pages: list[MuxedMessage]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the table of pages and the table of fields."""
    page_rows: list[Row] = []
    field_rows: list[Row] = []
    for page in pages:
        span = {"first_field": len(field_rows), "end_field": len(field_rows) + len(page.fields)}
        page_rows.append(page.row | span | {"carries": bit_mask(page.slots)})
        field_rows += page.fields
    return as_table(page_rows, Page), as_table(field_rows, Field)


def as_table(rows: list[Row], struct: type[Struct]) -> NDArray[np.float64]:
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

    message: MessageLayout
    to_drive: bool
    where: KeyPath
    signals: list[tuple[SignalRef, list[Row]]] = field(default_factory=list)
    always: list[Row] = field(default_factory=list)


def _matching(pattern: str, known: list[str]) -> list[str]:
    return [name for name in known if fnmatchcase(name, pattern if "." in pattern else f"*.{pattern}")]


def _no_match_error(pattern: str, known: list[str], among: str, where: KeyPath) -> ConfigError:
    names = known if "." in pattern else dict.fromkeys(name.partition(".")[2] for name in known)
    return ConfigError(f"names {pattern}, which is in no {among}. {hint(pattern, names)}", *where)


def _signal_names(messages: Iterable[MessageLayout]) -> list[str]:
    return [f"{message.name}.{name}" for message in messages for name in message.signals]


def check_protection_patterns(catalogue: Catalogue) -> None:
    """Check that each counter and checksum pattern matches a signal of some message."""
    known, keys = _signal_names(catalogue.messages.values()), catalogue.protection
    for key, patterns in (("counter", keys.counter), ("checksum", [checksum.signal for checksum in keys.checksum])):
        for pattern in (pattern for pattern in patterns if not _matching(pattern, known)):
            raise _no_match_error(pattern, known, f"message of {catalogue.name}", (key,))


class PageBuilder:
    """Collects the fields of the signals in use, and groups them into pages."""

    def __init__(self, catalogue: Catalogue, *, partial: bool = False) -> None:
        """With `partial`, only some messages are laid out, so a counter or checksum may match none of them."""
        self.catalogue, self._is_partial = catalogue, partial
        self._uses: dict[str, _MessageUse] = {}

    def has(self, message: str) -> bool:
        return message in self._uses

    def use(self, message: MessageLayout, to_drive: bool, where: KeyPath) -> _MessageUse:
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

    def fix(self, fixed: Mapping[str, str], *where: str | int) -> None:
        """Give signals of the registered messages a constant value. A frame with another value is not theirs."""
        errors = ErrorCollector()
        for name, text in fixed.items():
            with errors:
                found = self.catalogue.find(name, *where, name)
                if not self.has(found.message.name):
                    raise ConfigError(
                        f"is in {found.message.name}, which has no mapped signal. Delete it.", *found.where
                    )
                match = found.field(FieldKind.MATCH, raw=found.raw_value(text, found.where, scaled=True))
                self._uses[found.message.name].signals.append((found, [match]))
        errors.raise_all()

    def pages(self, first_counter: int = 0) -> list[MuxedMessage]:
        """Return the pages. Their counters are kept in the slots from `first_counter` on."""
        keys, errors, pages = self.catalogue.protection, ErrorCollector(), list[MuxedMessage]()
        counters = self._protection_signals("counter", keys.counter)
        checksums = self._protection_signals("checksum", [checksum.signal for checksum in keys.checksum])
        if (count := first_counter + len(counters)) > len(COUNTERS):
            raise ConfigError(f"is in {count} messages; at most {len(COUNTERS)} can be tracked.", "counter")
        for name, use in self._uses.items():
            with errors:
                row, protection = self._header(use), []
                if name in counters:
                    protection.append(counters[name][1])
                    row |= _counter_row(protection[-1], first_counter + list(counters).index(name))
                if name in checksums:
                    protection.append(checksums[name][1])
                    row |= _checksum_row(protection[-1], keys.checksum[checksums[name][0]], row)
                pages += _pages_of(use, row, protection)
        errors.raise_all()
        return pages

    def _protection_signals(self, key: str, patterns: list[str]) -> dict[str, tuple[int, SignalRef]]:
        """Find each message's counter or checksum signal, with the index of the first pattern that matches it."""
        protection: dict[str, tuple[int, SignalRef]] = {}
        known = _signal_names(use.message for use in self._uses.values())
        for index, pattern in enumerate(patterns):
            where: KeyPath = (key, index) if len(patterns) > 1 else (key,)
            matching = _matching(pattern, known)
            if not self._is_partial and not matching:
                raise _no_match_error(pattern, known, "mapped message", where)
            for name in matching:
                found = self.catalogue.find(name, *where)
                if found.signal.multiplexer or found.signal.is_float or found.signal.length > 16:
                    raise ConfigError(f"names {name}; it must be an integer of up to 16 bits, in every frame.", *where)
                first, other = protection.setdefault(found.message.name, (index, found))
                if first == index and other is not found:
                    raise ConfigError(f"matches both {other} and {found}. Name one signal of each message.", *where)
        return protection

    def _header(self, use: _MessageUse) -> Row:
        message, ids = use.message, self.catalogue.id_filter(use.message, use.to_drive)
        if self.catalogue.is_can and not 0 <= ids.value < 2 ** (29 if message.is_extended else 11):
            fix = "Correct the id or any `id_offset`, or mark the message as extended."
            raise ConfigError(f"is in {message.name}, whose id {ids.value:#x} is out of range. {fix}", *use.where)
        if self.catalogue.is_can and message.length > 8 and message.length not in (12, 16, 20, 24, 32, 48, 64):
            raise ConfigError(
                f"is in {message.name}, whose length of {message.length} bytes is not valid for CAN.", *use.where
            )
        return {
            "id": ids.value,
            "id_mask": ids.mask,
            "flags": message.flags,
            "length": message.length,
            "fill": self.catalogue.fill,
            "overhead_bytes": self.catalogue.overhead_bytes,
            "purpose": Purpose.CYCLIC,
            "to_drive": use.to_drive,
            "period_s": message.period_s or DEFAULT_PERIOD_S,
        }


def _counter_row(found: SignalRef, slot: int) -> Row:
    """Return a page's counter columns. The counter wraps after the signal's maximum, such as 14."""
    modulus = 2**found.signal.length
    modulus = min(modulus, int(found.signal.maximum or 0) + 1) if (found.signal.maximum or 0) >= 1 else modulus
    return {f"counter_{key}": value for key, value in (found.place | {"modulus": modulus, "slot": slot}).items()}


def _checksum_row(found: SignalRef, keys: Checksum, header: Row) -> Row:
    """Return a page's checksum columns, with the prefix and the CAN id folded into the start value."""
    is_crc = keys.kind == "crc8"
    if is_crc and keys.polynomial is None:
        raise ConfigError("is missing. See the device's manual.", *found.where, "polynomial")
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
        kind, polynomial, start = ChecksumKind.REFLECTED_CRC8, reflect(polynomial, 8), reflect(start, 8)
    id_bytes = int(header["id"]).to_bytes(4 if found.message.is_extended else 2) if keys.with_id else b""
    for byte in (*keys.prefix, *id_bytes):
        start = update_checksum(start, byte, kind, polynomial)
    row = {f"checksum_{key}": value for key, value in (found.place | {"kind": kind}).items()}
    backwards = keys.order == "backward"
    return row | {"polynomial": polynomial, "start": start, "final_xor": keys.final_xor, "backwards": backwards}


def _conditions(message: MessageLayout, name: str) -> dict[str, list[int]]:
    """Return the multiplexer values that put a signal in a frame, outermost first."""
    signal = message.signals[name]
    if not signal.multiplexer:
        return {}
    return _conditions(message, signal.multiplexer) | {signal.multiplexer: list(signal.multiplexer_values)}


def _is_present(message: MessageLayout, name: str, selection: _Selection) -> bool:
    return all(selection.get(multiplexer) in values for multiplexer, values in _conditions(message, name).items())


def _selections(use: _MessageUse, chosen: _Selection) -> Iterator[_Selection]:
    """Yield each setting of the multiplexers that the used signals depend on, the most specific first."""
    candidates: dict[str, set[int]] = {}
    for found, _ in use.signals:
        for name, values in _conditions(use.message, found.name).items():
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
    fixed = {found.name: int(rows[0]["raw"]) for found, rows in use.signals if rows[0]["kind"] == FieldKind.MATCH}
    unplaced = {str(found): found for found, _ in use.signals}
    for selection in _selections(use, dict(fixed)):
        present = [(found, rows) for found, rows in use.signals if _is_present(message, found.name, selection)]
        selectors = [
            SignalRef(message, name, ("file",))
            for name, value in selection.items()
            if value is not None and name not in fixed
        ]
        if use.to_drive:
            _check_no_overlap([*selectors, *protection, *(found for found, _ in present)])
        others = [
            SignalRef(message, signal, ()) for signal in message.signals if _is_present(message, signal, selection)
        ]
        packed = {found.name for found, rows in present if rows[0]["kind"] == FieldKind.NUMBER}
        packed |= {found.name for found in protection}
        fields = [
            found.field(FieldKind.FILL, raw=found.default_raw)
            for found in others
            if found.is_usable and found.name not in packed
        ]
        fields += [field for _, rows in present for field in rows] + use.always
        fields += [found.field(FieldKind.MATCH, raw=selection[found.name] or 0) for found in selectors]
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
        if first.signal.bit_numbers & second.signal.bit_numbers:
            if first.signal is second.signal and first.signal.is_multiplexer:
                raise ConfigError(f"is {second}, a multiplexer, which is set automatically. Delete it.", *second.where)
            problem = f"is {second}, which shares bits with {first} ({'.'.join(map(str, first.where))})"
            raise ConfigError(f"{problem}. Only one of them can be sent.", *second.where)
