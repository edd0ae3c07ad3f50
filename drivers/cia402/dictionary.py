"""The emulator's object dictionary: a table, sorted by key, that holds its values too."""

from collections.abc import Collection, Mapping, Sequence

from twinrig.drivers.cia402.description import Entry
from twinrig.drivers.cia402.layout import MAX_ENTRIES, PDO_NAMES, Pdo, mapping_key, settings_key, usual_id
from twinrig.drivers.cia402.objects import (
    COMMANDS,
    EVERY_SYNC,
    PDO_INDICES,
    PDO_OFF,
    PROFILE,
    READINGS,
    SIGNED,
    Id,
    Obj,
)
from twinrig.loop.block import values_of
from twinrig.loop.io.frames import to_signed
from twinrig.loop.jit.primitives import Struct

# An object's row. `PENDING` is a value from an RPDO that waits for SYNC, or -1.
KEY, SIZE, TRAITS, DEFAULT, VALUE, PENDING = range(6)
ROW = 6
WRITABLE, IS_SIGNED, IN_RPDO, IN_TPDO, ABSENT = 1, 2, 4, 8, 16  # an absent one keeps its default, unseen from the bus
Objects = dict[int, tuple[int, int, int]]  # size, traits and power-on value

_SERVO_DRIVE = 2 << 16
_ON_EVENT = 255
_NO_LIMIT = 3000  # in thousandths of the rating
# Size and power-on value.
_SETTINGS: dict[int, tuple[int, int]] = {
    Obj.SYNC_ID: (4, Id.SYNC),
    Obj.SYNC_PERIOD: (4, 0),
    Obj.STORE: (4, 1),
    Obj.RESTORE: (4, 1),
    Obj.WATCHED_HEARTBEAT: (4, 0),
    Obj.WATCHED_HEARTBEAT + 1: (4, 0),
    Obj.HEARTBEAT_PERIOD: (2, 0),
    Obj.SYNC_OVERFLOW: (1, 0),
    Obj.ERROR_BEHAVIOUR: (1, 0),
    Obj.ON_LOST_CONNECTION: (2, 0),
    Obj.QUICK_STOP_OPTION: (2, 2),
    Obj.FOLLOWING_WINDOW: (4, 0xFFFFFFFF),
    Obj.MAX_TORQUE: (2, _NO_LIMIT),
    Obj.MAX_CURRENT: (2, _NO_LIMIT),
    Obj.MAX_SPEED: (4, 6000),
    Obj.QUICK_STOP_RAMP: (4, 0),
    Obj.POSITION_OFFSET: (4, 0),
    Obj.CYCLE_TIME: (1, 1),
    Obj.CYCLE_EXPONENT: (1, 0xFD),
}
_FACTS = {
    Obj.DEVICE_TYPE: (4, _SERVO_DRIVE | PROFILE),
    Obj.ERROR_REGISTER: (1, 0),
    Obj.WATCHED_HEARTBEATS: (1, 2),
    **dict.fromkeys((Obj.VENDOR, Obj.PRODUCT, Obj.REVISION, Obj.SERIAL_NUMBER, Obj.SUPPORTED_MODES), (4, 0)),
    **dict.fromkeys((Obj.RATED_CURRENT, Obj.RATED_TORQUE, Obj.ENCODER_COUNTS), (4, 0)),
    Obj.ENCODER_TURNS: (4, 1),
}
# What a drive does on a lost heartbeat when it has no object to choose that: it faults, and stops its node.
_WHEN_ABSENT: dict[int, int] = {Obj.ON_LOST_CONNECTION: 1, Obj.ERROR_BEHAVIOUR: 2}
# As many drives leave the factory: each PDO begins with the controlword or the statusword.
_FACTORY_MAP = {
    "r": [(Obj.CONTROLWORD, *more) for more in ((), (Obj.MODE,), (Obj.TARGET_POSITION,), (Obj.TARGET_VELOCITY,))],
    "t": [
        (Obj.STATUSWORD, *more) for more in ((), (Obj.MODE_DISPLAY,), (Obj.POSITION_ACTUAL,), (Obj.VELOCITY_ACTUAL,))
    ],
}


def emulated_objects(node: int, saved: Sequence[Pdo] | None, temperature_key: int, named: Mapping[int, int]) -> Objects:
    """`saved` is a PDO map that it has in place of the factory's. `named` has the sizes of the rig's parameters."""
    objects: Objects = {temperature_key: (2, IS_SIGNED, 0)} if temperature_key else {}
    for pdo in saved or ():
        objects |= {entry >> 8: ((entry & 0xFF) // 8, IN_TPDO, 0) for entry in pdo.entries if entry >> 8 not in objects}
    objects |= {key: (size, WRITABLE, 0) for key, size in named.items() if key not in objects}
    objects |= {key: (size, 0, value) for key, (size, value) in _FACTS.items()}
    objects |= {key: (size, WRITABLE, value) for key, (size, value) in _SETTINGS.items()}
    objects |= {key: (size, IN_TPDO, 0) for key, size in READINGS.items()}
    objects |= {key: (size, WRITABLE | IN_RPDO, _SETTINGS.get(key, (0, 0))[1]) for key, size in COMMANDS.items()}
    for name in PDO_NAMES:
        identifier, transmission, entries = _power_on_pdo(name, node, saved)
        objects[settings_key(name, 0)] = (1, 0, 2)
        objects[settings_key(name, 1)] = (4, WRITABLE, identifier)
        objects[settings_key(name, 2)] = (1, WRITABLE, transmission)
        objects[mapping_key(name, 0)] = (1, WRITABLE, len(entries))
        for number, entry in enumerate([*entries, *[0] * (MAX_ENTRIES - len(entries))], 1):
            objects[mapping_key(name, number)] = (4, WRITABLE, entry)
    return objects


def dictionary_table(
    objects: Objects, defaults: Mapping[int, int], absent: Collection[int], entries: Mapping[int, Entry] | None
) -> list[int]:
    """With `entries`, the drive has just the objects of its EDS, as that describes them."""
    table = []
    for key, (size, traits, usual) in sorted(objects.items()):
        is_absent = key in absent or (entries is not None and key not in entries and not _is_implied(key, entries))
        if entries and (entry := entries.get(key)):
            size = entry.size or size
            traits &= (WRITABLE if entry.writable else 0) | (IN_RPDO | IN_TPDO if entry.mappable else 0)
        value = _WHEN_ABSENT.get(key, usual) if is_absent else defaults.get(key, usual)
        table += [key, size, traits | IS_SIGNED * (key in SIGNED) | ABSENT * is_absent, value, value, -1]
    return table


def _is_implied(key: int, entries: Mapping[int, Entry]) -> bool:
    """Every CANopen device has these, even if a shortened EDS leaves out all of its PDOs."""
    is_pdo = key >> 8 in PDO_INDICES and not any(listed >> 8 in PDO_INDICES for listed in entries)
    return is_pdo or key in (Obj.DEVICE_TYPE, Obj.ERROR_REGISTER)


def _power_on_pdo(name: str, node: int, saved: Sequence[Pdo] | None) -> tuple[int, int, Sequence[int]]:
    if saved is None:
        keys = _FACTORY_MAP[name[0]][int(name[-1]) - 1]
        return usual_id(name, node), _ON_EVENT, [key << 8 | 8 * (COMMANDS | READINGS)[key] for key in keys]
    for pdo in saved:
        if pdo.name == name:
            return pdo.can_id, EVERY_SYNC, pdo.entries
    return usual_id(name, node) | PDO_OFF, _ON_EVENT, ()


def first_from(objects: Struct, key: int) -> int:
    """The row of the first object whose key is not less, or else the last row."""
    table, low, high = values_of(objects), 0, objects.count // ROW - 1
    while low < high:
        middle = (low + high) // 2
        if table[middle * ROW + KEY] < key:
            low = middle + 1
        else:
            high = middle
    return low * ROW


def find(objects: Struct, key: int) -> int:
    row = first_from(objects, key)
    table = values_of(objects)
    return row if table[row + KEY] == key and not int(table[row + TRAITS]) & ABSENT else -1


def get(objects: Struct, key: int) -> int:
    """Of an object that exists, as for `put`."""
    table, row = values_of(objects), first_from(objects, key)
    value = int(table[row + VALUE])
    return to_signed(value, 8 * int(table[row + SIZE])) if int(table[row + TRAITS]) & IS_SIGNED else value


def put(objects: Struct, key: int, value: int) -> None:
    table, row = values_of(objects), first_from(objects, key)
    table[row + VALUE] = value & (1 << 8 * int(table[row + SIZE])) - 1
