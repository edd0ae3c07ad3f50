"""Which objects travel in which PDO, and that as a table for the tick."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from twinrig.config.document import suggest
from twinrig.drivers.cia402.description import Entry, parse_key
from twinrig.drivers.cia402.messages import describe_object
from twinrig.drivers.cia402.objects import (
    COMMANDS,
    MAPPING_OFFSET,
    PDO_ID_MASK,
    PDO_OFF,
    PDOS_EACH_WAY,
    READINGS,
    RPDO_SETTINGS,
    TPDO_SETTINGS,
    Id,
    Obj,
)
from twinrig.loop.axis import Mode
from twinrig.util.errors import ConfigError

TARGETS = {Mode.TORQUE: Obj.TARGET_TORQUE, Mode.VELOCITY: Obj.TARGET_VELOCITY, Mode.POSITION: Obj.TARGET_POSITION}
ESSENTIAL = (Obj.STATUSWORD, Obj.POSITION_ACTUAL, Obj.VELOCITY_ACTUAL)
PDO_NAMES = tuple(f"{way}pdo{number + 1}" for way in "rt" for number in range(PDOS_EACH_WAY))
MAX_ENTRIES = 8
# A PDO's row of the table. `MODES` has bit `Mode` set for each that needs it, and is 0 for a TPDO. Each entry is
# index << 16 | subindex << 8 | bits, as in the drive.
CAN_ID, LENGTH, MODES, COUNT, ENTRIES = range(5)
STRIDE = ENTRIES + MAX_ENTRIES

_FIRST_REAL_KEY = 0x100000  # lower ones are padding
_SIZES: dict[int, int] = {int(key): size for key, size in (COMMANDS | READINGS).items()}
_ONLY_FOR: dict[int, tuple[Mode, ...]] = {
    **{key: (mode,) for mode, key in TARGETS.items()},
    Obj.TORQUE_OFFSET: (Mode.VELOCITY, Mode.POSITION),
    Obj.VELOCITY_OFFSET: (Mode.POSITION,),
}
# No mode needs more than two frames. The controlword is left to SDO, so that no PDO can ever undo a stop.
_OWN = {
    "rpdo": (
        (Obj.MODE, Obj.TARGET_VELOCITY, Obj.TORQUE_OFFSET),
        (Obj.TARGET_POSITION, Obj.VELOCITY_OFFSET),
        (Obj.TARGET_TORQUE,),
    ),
    "tpdo": (
        (Obj.STATUSWORD, Obj.POSITION_ACTUAL, Obj.TORQUE_ACTUAL),
        (Obj.VELOCITY_ACTUAL, Obj.MODE_DISPLAY, Obj.CURRENT_ACTUAL),
    ),
}


@dataclass(frozen=True)
class Pdo:
    name: str
    can_id: int
    entries: tuple[int, ...]

    @property
    def to_drive(self) -> bool:
        return self.name.startswith("r")

    @property
    def keys(self) -> list[int]:
        return [entry >> 8 for entry in self.entries]

    @property
    def length(self) -> int:
        return sum(entry & 0xFF for entry in self.entries) // 8

    @property
    def is_usable(self) -> bool:
        """An RPDO with an object that twinrig does not know is never sent: no value is sure to be harmless."""
        if any(entry % 8 for entry in self.entries) or not 0 < self.length <= 8:
            return False
        if any(8 * _SIZES[entry >> 8] != entry & 0xFF for entry in self.entries if entry >> 8 in _SIZES):
            return False
        if self.to_drive:
            return all(key in COMMANDS or key < _FIRST_REAL_KEY for key in self.keys)
        return any(key in READINGS for key in self.keys)

    def serves(self, mode: Mode) -> bool:
        return self.to_drive and any(mode in _ONLY_FOR.get(key, (mode,)) for key in self.keys)


def settings_key(name: str, subindex: int) -> int:
    return ((RPDO_SETTINGS if name.startswith("r") else TPDO_SETTINGS) + int(name[-1]) - 1) << 8 | subindex


def mapping_key(name: str, subindex: int) -> int:
    return settings_key(name, subindex) + (MAPPING_OFFSET << 8)


def usual_id(name: str, node: int) -> int:
    return (Id.RPDO if name.startswith("r") else Id.TPDO) + 0x100 * (int(name[-1]) - 1) + node


def describe_entries(entries: Sequence[int]) -> str:
    return ", ".join(describe_object(entry >> 8) for entry in entries) or "nothing"


def own_layout(node: int, modes: frozenset[Mode], can_map: Callable[[int], bool]) -> Iterator[Pdo]:
    def is_wanted(key: int) -> bool:
        return key in ESSENTIAL or (can_map(key) and (key not in _ONLY_FOR or bool(modes & set(_ONLY_FOR[key]))))

    for way, groups in _OWN.items():
        chosen = [tuple(key << 8 | 8 * _SIZES[key] for key in group if is_wanted(key)) for group in groups]
        for number, entries in enumerate(filter(None, chosen), 1):
            yield Pdo(f"{way}{number}", usual_id(f"{way}{number}", node), entries)


def listed_layout(node: int, listed: Mapping[str, Sequence[str]]) -> Iterator[Pdo]:
    for name, items in listed.items():
        if name not in PDO_NAMES:
            raise ConfigError(f"is not a PDO. {suggest(name, PDO_NAMES)}", "pdos", name)
        pdo = Pdo(name, usual_id(name, node), tuple(_entry(name, *item) for item in enumerate(items)))
        if not 0 < pdo.length <= 8:
            raise ConfigError(f"has {pdo.length} bytes; a PDO holds from 1 to 8. Move some objects.", "pdos", name)
        if not pdo.is_usable:
            raise ConfigError("has objects or sizes that twinrig cannot use. Leave this PDO out.", "pdos", name)
        yield pdo


def _entry(name: str, place: int, item: str) -> int:
    known = {key.name.lower(): key << 8 | 8 * size for key, size in (COMMANDS if name[0] == "r" else READINGS).items()}
    number, _, bits = item.partition("/")
    if (key := parse_key(number)) is not None and bits in ("8", "16", "24", "32"):
        return key << 8 | int(bits)
    if item not in known:
        hint = f"{suggest(item, known)} Any other object is written with its bits, as in 0x60FD:0/32."
        raise ConfigError(f"is {item}, which this PDO cannot carry. {hint}", "pdos", name, place)
    return known[item]


def described_layout(node: int, entries: Mapping[int, Entry]) -> Iterator[Pdo]:
    def value(key: int) -> int:
        return (entries[key].value or 0) if key in entries else 0

    for name in PDO_NAMES:
        identifier = value(settings_key(name, 1)) or usual_id(name, node)
        count = min(value(mapping_key(name, 0)), MAX_ENTRIES + 1)
        pdo = Pdo(name, identifier & PDO_ID_MASK, tuple(value(mapping_key(name, n + 1)) for n in range(count)))
        if not identifier & PDO_OFF and pdo.can_id <= 0x7FF and count <= MAX_ENTRIES and pdo.is_usable:
            yield pdo


def layout_table(pdos: Sequence[Pdo]) -> list[int]:
    table = []
    for pdo in pdos:
        modes = sum(1 << mode for mode in TARGETS if pdo.serves(mode))
        table += [pdo.can_id, pdo.length, modes, len(pdo.entries), *pdo.entries]
        table += [0] * (MAX_ENTRIES - len(pdo.entries))
    return table
