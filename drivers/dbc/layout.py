"""Sorts the signals that a rig uses into pages."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any

from twinrig.drivers.dbc.catalogue import Catalogue, Found, Row, hint
from twinrig.drivers.dbc.config import Described, Guarded
from twinrig.drivers.dbc.packing import COUNTERS, Kind, Sum, fold_byte
from twinrig.drivers.dbc.tables import MuxedMessage
from twinrig.loop.io.frames import Flag
from twinrig.sdk.checksum import Checksum
from twinrig.util.errors import ConfigError, KeyPath

USUAL_PERIOD_S = 0.01  # for a message with no cycle time in the DBC
_Selection = dict[str, int | None]  # multiplexers' values; None stands for any other


@dataclass
class _Use:
    """What a rig uses of one message."""

    message: Any
    to_drive: bool
    where: KeyPath
    signals: list[tuple[Found, list[Row]]] = field(default_factory=list)
    always: list[Row] = field(default_factory=list)


def _fitting(pattern: str, known: list[str]) -> list[str]:
    return [name for name in known if fnmatchcase(name, pattern if "." in pattern else f"*.{pattern}")]


def _unfitting(pattern: str, known: list[str], among: str, where: KeyPath) -> ConfigError:
    names = known if "." in pattern else dict.fromkeys(name.partition(".")[2] for name in known)
    return ConfigError(f"names {pattern}, which is in no {among}. {hint(pattern, names)}", *where)


def check_guards(keys: Guarded, catalogue: Catalogue) -> None:
    """For a file whose messages are laid out one at a time."""
    known = [f"{name}.{signal.name}" for name, message in catalogue.messages.items() for signal in message.signals]
    for key, patterns in (("counter", keys.counter), ("checksum", [checksum.signal for checksum in keys.checksum])):
        for pattern in (pattern for pattern in patterns if not _fitting(pattern, known)):
            raise _unfitting(pattern, known, f"message of {keys.file.name}", (key,))


class Layout:
    """Collects the fields of the signals that a rig uses, and sorts them into pages."""

    def __init__(self, keys: Guarded, *, whole: bool = True) -> None:
        """Unless it is of the `whole` device, a counter or checksum may be for other messages."""
        self.catalogue = Catalogue(keys.file)
        self._keys, self._is_whole = keys, whole
        self._uses: dict[str, _Use] = {}

    def use(self, message: Any, to_drive: bool, where: KeyPath) -> _Use:
        use = self._uses.setdefault(message.name, _Use(message, to_drive, where))
        if use.to_drive != to_drive:
            found = f"is in {message.name}, as is {'.'.join(map(str, use.where))}"
            raise ConfigError(f"{found}, but a message goes either to the drive or from it. Correct one.", *where)
        return use

    def add(self, found: Found, to_drive: bool, *fields: Row) -> None:
        self.use(found.message, to_drive, found.where).signals.append((found, list(fields)))

    def pages(self) -> list[MuxedMessage]:
        if self._is_whole and isinstance(self._keys, Described):
            self._add_fixed(self._keys.fixed)
        counters = self._guards("counter", self._keys.counter)
        checksums = self._guards("checksum", [checksum.signal for checksum in self._keys.checksum])
        if len(counters) > len(COUNTERS):
            raise ConfigError(f"is in {len(counters)} messages; at most {len(COUNTERS)} can be followed.", "counter")
        pages: list[MuxedMessage] = []
        for name, use in self._uses.items():
            row, guards = self._header(use), []
            if name in counters:
                guards.append(counters[name][1])
                row |= _counter_row(guards[-1], list(counters).index(name))
            if name in checksums:
                guards.append(checksums[name][1])
                row |= _checksum_row(guards[-1], self._keys.checksum[checksums[name][0]], row)
            pages += _pages_of(use, row, guards)
        return pages

    def _add_fixed(self, fixed: dict[str, str]) -> None:
        for name, text in fixed.items():
            found = self.catalogue.find(name, "fixed", name)
            if found.message.name not in self._uses:
                raise ConfigError(
                    f"is in {found.message.name}, of which nothing else is mapped. Delete it.", *found.where
                )
            match = found.field(Kind.MATCH, raw=found.raw_value(text, found.where, scaled=True))
            self._uses[found.message.name].signals.append((found, [match]))

    def _guards(self, key: str, patterns: list[str]) -> dict[str, tuple[int, Found]]:
        """For each message, the first of the patterns that fits one of its signals."""
        guards: dict[str, tuple[int, Found]] = {}
        known = [f"{name}.{signal.name}" for name, use in self._uses.items() for signal in use.message.signals]
        for index, pattern in enumerate(patterns):
            where: KeyPath = (key, index) if len(patterns) > 1 else (key,)
            fitting = _fitting(pattern, known)
            if self._is_whole and not fitting:
                raise _unfitting(pattern, known, "mapped message", where)
            for name in fitting:
                found = self.catalogue.find(name, *where)
                if found.signal.multiplexer_ids or found.signal.is_float or found.signal.length > 16:
                    raise ConfigError(f"names {name}; it must be an integer of up to 16 bits, in every frame.", *where)
                first, other = guards.setdefault(found.message.name, (index, found))
                if first == index and other is not found:
                    raise ConfigError(f"fits both {other} and {found}. Name one signal of each message.", *where)
        return guards

    def _header(self, use: _Use) -> Row:
        message = use.message
        frame_id = message.frame_id + self._keys.id_offset
        if not 0 <= frame_id < 2 ** (29 if message.is_extended_frame else 11):
            raise ConfigError(
                f"gives {message.name} the id {frame_id:#x}, which is out of range. Correct it.", "id_offset"
            )
        if message.length > 8 and message.length not in (12, 16, 20, 24, 32, 48, 64):
            raise ConfigError(f"is in {message.name}, whose {message.length} bytes are not one CAN frame.", *use.where)
        flags = Flag.EXTENDED * message.is_extended_frame
        flags += (Flag.FD | Flag.BIT_RATE_SWITCH) * (message.is_fd or message.length > 8)
        period_s = message.cycle_time / 1000 if message.cycle_time else USUAL_PERIOD_S
        return {
            "id": frame_id,
            "flags": flags,
            "length": message.length,
            "to_drive": use.to_drive,
            "period_s": period_s,
        }


def _counter_row(found: Found, slot: int) -> Row:
    """A counter that the DBC says stops short, at 14 say, starts again there."""
    modulus = 2**found.signal.length
    modulus = min(modulus, int(found.signal.maximum or 0) + 1) if (found.signal.maximum or 0) >= 1 else modulus
    return {f"counter_{key}": value for key, value in (found.place | {"modulus": modulus, "slot": slot}).items()}


def _checksum_row(found: Found, keys: Checksum, header: Row) -> Row:
    is_crc = keys.kind == "crc8"
    if is_crc and keys.polynomial is None:
        raise ConfigError("is missing. A DBC does not say it: see the device's manual.", *found.where, "polynomial")
    if not is_crc and (keys.polynomial is not None or keys.reflected):
        raise ConfigError(
            f"is {keys.kind}, which takes no `polynomial` or `reflected`. Delete them.", *found.where, "kind"
        )
    if is_crc and found.signal.length != 8:
        raise ConfigError(f"is crc8, but {found} has {found.signal.length} bits. Correct one.", *found.where, "kind")
    kind, polynomial, start = Sum[keys.kind.upper()], keys.polynomial or 0, keys.start
    if keys.reflected:
        kind, polynomial, start = Sum.REFLECTED_CRC8, _reflect(polynomial), _reflect(start)
    id_bytes = int(header["id"]).to_bytes(4 if found.message.is_extended_frame else 2) if keys.with_id else b""
    for byte in (*keys.prefix, *id_bytes):
        start = fold_byte(start, byte, kind, polynomial)
    row = {f"checksum_{key}": value for key, value in (found.place | {"kind": kind}).items()}
    backwards = keys.order == "backward"
    return row | {"polynomial": polynomial, "start": start, "final_xor": keys.final_xor, "backwards": backwards}


def _reflect(byte: int) -> int:
    return int(f"{byte:08b}"[::-1], 2)


def _conditions(message: Any, signal: Any) -> dict[str, list[int]]:
    """The values that multiplexers must have for the signal to be in a frame, outermost first."""
    if not signal.multiplexer_ids:
        return {}
    above = message.get_signal_by_name(signal.multiplexer_signal)
    return _conditions(message, above) | {above.name: list(signal.multiplexer_ids)}


def _is_present(message: Any, signal: Any, selection: _Selection) -> bool:
    return all(selection.get(name) in values for name, values in _conditions(message, signal).items())


def _selections(use: _Use, chosen: _Selection) -> Iterator[_Selection]:
    """Each way to set the multiplexers that the used signals depend on, the most particular first."""
    wanted: dict[str, set[int]] = {}
    for found, _ in use.signals:
        for name, values in _conditions(use.message, found.signal).items():
            if name not in chosen:
                wanted.setdefault(name, set()).update(values)
            if chosen.get(name) not in values:
                break
    if not wanted:
        yield chosen
        return
    name = next(iter(wanted))
    for value in (*sorted(wanted[name]), None):
        yield from _selections(use, chosen | {name: value})


def _pages_of(use: _Use, row: Row, guards: list[Found]) -> Iterator[MuxedMessage]:
    message = use.message
    sent_before: list[set[str]] = []
    fixed = {found.signal.name: int(rows[0]["raw"]) for found, rows in use.signals if rows[0]["kind"] == Kind.MATCH}
    unreached = {str(found): found for found, _ in use.signals}
    for selection in _selections(use, dict(fixed)):
        present = [(found, rows) for found, rows in use.signals if _is_present(message, found.signal, selection)]
        selectors = [
            Found(message, message.get_signal_by_name(name), ("file",))
            for name, value in selection.items()
            if value is not None and name not in fixed
        ]
        if use.to_drive:
            _check_apart([*selectors, *guards, *(found for found, _ in present)])
        others = [Found(message, signal, ()) for signal in message.signals if _is_present(message, signal, selection)]
        packed = {found.signal.name for found, rows in present if rows[0]["kind"] == Kind.NUMBER}
        packed |= {found.signal.name for found in guards}
        fields = [found.filler() for found in others if found.is_usable and found.signal.name not in packed]
        fields += [field for _, rows in present for field in rows] + use.always
        fields += [found.field(Kind.MATCH, raw=selection[found.signal.name] or 0) for found in selectors]
        names = {str(found) for found, _ in present}
        unreached = {name: found for name, found in unreached.items() if name not in names}
        is_sent = not any(names <= before for before in sent_before) and None not in selection.values()
        sent_before += [names] * is_sent
        yield MuxedMessage(message.name, row | {"is_sent": is_sent}, fields, str(sorted(selection.items())))
    for name, found in unreached.items():
        raise ConfigError(f"is {name}, which a multiplexer under `fixed` shuts out. Correct one.", *found.where)


def _check_apart(packed: list[Found]) -> None:
    for first, second in combinations(packed, 2):
        if first.bits & second.bits:
            if first.signal is second.signal and first.signal.is_multiplexer:
                raise ConfigError(f"is {second}, a multiplexer, which is set for you. Delete it.", *second.where)
            found = f"is {second}, which shares bits with {first} ({'.'.join(map(str, first.where))})"
            raise ConfigError(f"{found}. Only one of them can be sent.", *second.where)
