"""PDO maps: which objects each PDO carries, and the table that the blocks read this from."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from twinrig.drivers.cia402.description import Entry, parse_key
from twinrig.drivers.cia402.objects import (
    COMMANDS,
    MAPPING_OFFSET,
    PDO_ID_MASK,
    PDO_INVALID,
    PDOS_PER_DIRECTION,
    READINGS,
    RPDO_COMMUNICATION,
    SIZES,
    TPDO_COMMUNICATION,
    CobId,
    Obj,
    describe_object,
)
from twinrig.sdk import ConfigError, Mode, Values, suggest, values_of

COMMANDED_MODES = (Mode.TORQUE, Mode.VELOCITY, Mode.POSITION)
ESSENTIAL = (Obj.STATUSWORD, Obj.POSITION_ACTUAL, Obj.VELOCITY_ACTUAL)
PDO_NAMES = tuple(f"{direction}pdo{number + 1}" for direction in "rt" for number in range(PDOS_PER_DIRECTION))
MAX_ENTRIES = 8
# Columns of `layout_table`. `MODES` has a bit for each `Mode` that needs the PDO, and is 0 for a TPDO.
CAN_ID, LENGTH, MODES, COUNT, ENTRIES = range(5)
STRIDE = ENTRIES + MAX_ENTRIES

_FIRST_OBJECT_KEY = 0x100000  # lower keys are dummy entries, used as padding
_MODES_USING: dict[int, tuple[Mode, ...]] = {
    Obj.TARGET_TORQUE: (Mode.TORQUE,),
    **dict.fromkeys((Obj.TARGET_VELOCITY, Obj.VL_TARGET_VELOCITY), (Mode.VELOCITY,)),
    **dict.fromkeys((Obj.TARGET_POSITION, Obj.INTERPOLATION_DATA, Obj.PROFILE_VELOCITY), (Mode.POSITION,)),
    Obj.TORQUE_OFFSET: (Mode.VELOCITY, Mode.POSITION),
    Obj.VELOCITY_OFFSET: (Mode.POSITION,),
}
# Only the objects that the chosen modes use are mapped. The controlword goes in the first PDO that has room for it, and
# only for a mode that needs its bits. Otherwise it is written by SDO alone, so that no PDO can undo a stop.
_DEFAULT_MAP = {
    "rpdo": (
        (Obj.MODE, Obj.TARGET_VELOCITY, Obj.VL_TARGET_VELOCITY, Obj.TORQUE_OFFSET, Obj.CONTROLWORD),
        (Obj.TARGET_POSITION, Obj.INTERPOLATION_DATA, Obj.VELOCITY_OFFSET, Obj.CONTROLWORD),
        (Obj.TARGET_TORQUE,),
    ),
    "tpdo": (
        (Obj.STATUSWORD, Obj.POSITION_ACTUAL, Obj.TORQUE_ACTUAL),
        (Obj.VELOCITY_ACTUAL, Obj.MODE_DISPLAY, Obj.CURRENT_ACTUAL),
    ),
}


@dataclass(frozen=True)
class Pdo:
    """A PDO and its mapping entries, each of which is `index << 16 | subindex << 8 | bits`."""

    name: str
    can_id: int
    entries: tuple[int, ...]

    @property
    def is_rpdo(self) -> bool:
        return self.name.startswith("r")

    @property
    def keys(self) -> list[int]:
        return [entry >> 8 for entry in self.entries]

    @property
    def length(self) -> int:
        return sum(entry & 0xFF for entry in self.entries) // 8

    @property
    def is_usable(self) -> bool:
        """Whether the driver can send or decode this PDO.

        An RPDO with an unknown object is never sent, because no value for that object is known to be safe.
        """
        if any(entry % 8 for entry in self.entries) or not 0 < self.length <= 8:
            return False
        if any(8 * SIZES[entry >> 8] != entry & 0xFF for entry in self.entries if entry >> 8 in SIZES):
            return False
        if self.is_rpdo:
            return all(key in COMMANDS or key < _FIRST_OBJECT_KEY for key in self.keys)
        return any(key in READINGS for key in self.keys)

    def serves(self, mode: Mode) -> bool:
        """Whether this is an RPDO that must be sent in the given mode."""
        return self.is_rpdo and any(mode in _MODES_USING.get(key, (mode,)) for key in self.keys)


def communication_key(name: str, subindex: int) -> int:
    """Return the key of one of a PDO's communication parameters."""
    return ((RPDO_COMMUNICATION if name.startswith("r") else TPDO_COMMUNICATION) + int(name[-1]) - 1) << 8 | subindex


def mapping_key(name: str, subindex: int) -> int:
    """Return the key of one of a PDO's mapping parameters."""
    return communication_key(name, subindex) + (MAPPING_OFFSET << 8)


def default_cob_id(name: str, node: int) -> int:
    return (CobId.RPDO if name.startswith("r") else CobId.TPDO) + 0x100 * (int(name[-1]) - 1) + node


def describe_entries(entries: Sequence[int]) -> str:
    return ", ".join(describe_object(entry >> 8) for entry in entries) or "nothing"


def default_layout(node: int, keys: Collection[int]) -> Iterator[Pdo]:
    """Yield the driver's default map for these objects."""
    unmapped = set(keys)
    for direction, groups in _DEFAULT_MAP.items():
        names = (name for name in PDO_NAMES if name.startswith(direction))
        for group in groups:
            entries: list[int] = []
            for key in group:
                if key in unmapped and sum(entry & 0xFF for entry in entries) + 8 * SIZES[key] <= 64:
                    entries.append(key << 8 | 8 * SIZES[key])
                    unmapped.remove(key)
            if entries:
                name = next(names)
                yield Pdo(name, default_cob_id(name, node), tuple(entries))


def listed_layout(node: int, listed: Mapping[str, Sequence[str]]) -> Iterator[Pdo]:
    """Yield the map that a rig lists under `pdos`."""
    for name, items in listed.items():
        if name not in PDO_NAMES:
            raise ConfigError(f"is not a PDO. {suggest(name, PDO_NAMES)}", "pdos", name)
        pdo = Pdo(name, default_cob_id(name, node), tuple(_parse_entry(name, *item) for item in enumerate(items)))
        if not 0 < pdo.length <= 8:
            raise ConfigError(f"has {pdo.length} bytes; a PDO holds from 1 to 8. Move some objects.", "pdos", name)
        if not pdo.is_usable:
            raise ConfigError("has objects or sizes that twinrig cannot use. Leave this PDO out.", "pdos", name)
        yield pdo


def _parse_entry(name: str, position: int, item: str) -> int:
    known = {key.name.lower(): key << 8 | 8 * size for key, size in (COMMANDS if name[0] == "r" else READINGS).items()}
    number, _, bits = item.partition("/")
    if (key := parse_key(number)) is not None and bits in ("8", "16", "24", "32"):
        return key << 8 | int(bits)
    if item not in known:
        hint = f"{suggest(item, known)} Write any other object with its length in bits, as in 0x60FD:0/32."
        raise ConfigError(f"is {item}, which this PDO cannot carry. {hint}", "pdos", name, position)
    return known[item]


def described_layout(node: int, entries: Mapping[int, Entry]) -> Iterator[Pdo]:
    """Yield the enabled, usable PDOs of the map in an EDS or DCF."""

    def value(key: int) -> int:
        return (entries[key].value or 0) if key in entries else 0

    for name in PDO_NAMES:
        cob_id = value(communication_key(name, 1)) or default_cob_id(name, node)
        count = min(value(mapping_key(name, 0)), MAX_ENTRIES + 1)
        pdo = Pdo(name, cob_id & PDO_ID_MASK, tuple(value(mapping_key(name, n + 1)) for n in range(count)))
        if not cob_id & PDO_INVALID and pdo.can_id <= 0x7FF and count <= MAX_ENTRIES and pdo.is_usable:
            yield pdo


def layout_table(pdos: Sequence[Pdo]) -> list[int]:
    """Flatten a map into the table that the blocks read, with `STRIDE` values for each PDO."""
    table = []
    for pdo in pdos:
        modes = sum(1 << mode for mode in COMMANDED_MODES if pdo.serves(mode))
        table += [pdo.can_id, pdo.length, modes, len(pdo.entries)]
        offsets = accumulate(((entry & 0xFF) // 8 for entry in pdo.entries), initial=0)
        table += [offset << 32 | entry for entry, offset in zip(pdo.entries, offsets, strict=False)]
        table += [0] * (MAX_ENTRIES - len(pdo.entries))
    return table


def mapped_count(layout: Values, row: int) -> int:
    return int(values_of(layout)[row + COUNT])


def mapped_object(layout: Values, row: int, number: int) -> tuple[int, int, int]:
    """Return the key of an object in a row of the table, and its offset and size in bytes."""
    entry = int(values_of(layout)[row + ENTRIES + number])
    return entry >> 8 & 0xFFFFFF, entry >> 32, (entry & 0xFF) // 8
