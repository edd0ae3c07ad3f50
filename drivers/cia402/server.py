"""The emulator's CiA 301 services: the SDO server, PDOs and EMCY."""

import numpy as np

from twinrig.drivers.cia402.codec import expedited_size, fill_sdo, push, sdo_key
from twinrig.drivers.cia402.dictionary import (
    IN_RPDO,
    IN_TPDO,
    KEY,
    PENDING,
    ROW,
    SIZE,
    TRAITS,
    VALUE,
    WRITABLE,
    find,
    first_from,
    get,
    put,
)
from twinrig.drivers.cia402.layout import MAX_ENTRIES
from twinrig.drivers.cia402.objects import (
    EMCY_ID,
    EMULATOR_NAME,
    LAST_SYNCHRONOUS_TYPE,
    MAPPING_OFFSET,
    NEXT_SEGMENT,
    PDO_ID_MASK,
    PDO_OFF,
    PDOS_EACH_WAY,
    RPDO_SETTINGS,
    SDO_BYTES,
    TPDO_SETTINGS,
    Abort,
    Error,
    Obj,
    Sdo,
)
from twinrig.loop.block import values_of
from twinrig.loop.io.frames import Frame, FrameClass, get_unsigned, put_integer
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.layout import Clock

_NAME = np.frombuffer(EMULATOR_NAME.encode(), np.uint8).copy()
_VERSION = int.from_bytes(b"1.0", "little")
_SEGMENT_BYTES = 7
_NO_TRANSFER = -1.0


def serve_sdo(request: Struct, reply: Struct, drive: Struct, own: Struct, state: Struct, objects: Struct) -> None:
    kind, key = get_unsigned(request, 0, 1) & Sdo.KIND, sdo_key(request)
    sent_bytes, state.sent_bytes = int(state.sent_bytes), _NO_TRANSFER  # any other request ends a transfer
    abort = int(Abort.BAD_COMMAND)
    if kind == NEXT_SEGMENT and sent_bytes >= 0:
        key, abort = Obj.DEVICE_NAME, _send_segment(request, reply, sent_bytes, state)
    elif kind == Sdo.READ:
        abort = _read(key, reply, state, objects)
    elif expedited_size(request, Sdo.WRITE):
        abort = _write(key, request, drive, own, objects)
        fill_sdo(reply, Sdo.WRITTEN, key, 0, 0)
    if abort:
        fill_sdo(reply, Sdo.ABORT, key, 0, 0)
        put_integer(reply, 4, 4, abort)


def _missing(objects: Struct, key: int) -> int:
    has_index = int(values_of(objects)[first_from(objects, key & ~0xFF) + KEY]) >> 8 == key >> 8
    return Abort.NO_SUBINDEX if has_index else Abort.NO_OBJECT


def _read(key: int, reply: Struct, state: Struct, objects: Struct) -> int:
    table, row = values_of(objects), find(objects, key)
    if key == Obj.DEVICE_NAME:
        fill_sdo(reply, Sdo.READ, key, 0, 0)
        put_integer(reply, 0, 1, Sdo.READ | Sdo.SIZED)
        put_integer(reply, 4, 4, len(_NAME))
        state.sent_bytes = 0.0
    elif key == Obj.SOFTWARE_VERSION:
        fill_sdo(reply, Sdo.READ, key, 3, _VERSION)
    elif row < 0:
        return _missing(objects, key)
    else:
        fill_sdo(reply, Sdo.READ, key, int(table[row + SIZE]), int(table[row + VALUE]))
    return 0


def _send_segment(request: Struct, reply: Struct, sent_bytes: int, state: Struct) -> int:
    toggle = sent_bytes // _SEGMENT_BYTES % 2 * Sdo.TOGGLE
    if get_unsigned(request, 0, 1) & Sdo.TOGGLE != toggle:
        return Abort.TOGGLE
    count = min(len(_NAME) - sent_bytes, _SEGMENT_BYTES)
    is_last = sent_bytes + count == len(_NAME)
    put_integer(reply, 0, 1, toggle | (_SEGMENT_BYTES - count) << 1 | int(is_last))
    for index in range(count):
        reply.data[1 + index] = _NAME[sent_bytes + index]
    state.sent_bytes = _NO_TRANSFER if is_last else sent_bytes + count
    return 0


def _write(key: int, request: Struct, drive: Struct, own: Struct, objects: Struct) -> int:
    table, row = values_of(objects), find(objects, key)
    if key >> 8 == Obj.STORE >> 8 or key >> 8 == Obj.RESTORE >> 8:
        drive.forbidden_frames += 1
        return 0
    if row < 0:
        return _missing(objects, key)
    size = int(table[row + SIZE])
    if not int(table[row + TRAITS]) & WRITABLE:
        return Abort.READ_ONLY
    if get_unsigned(request, 0, 1) & Sdo.SIZED and expedited_size(request, Sdo.WRITE) != size:
        return Abort.WRONG_LENGTH
    value = get_unsigned(request, 4, size)
    if key == Obj.MODE and value and not (value <= 32 and int(own.supported_modes) >> (value - 1) & 1):
        return Abort.BAD_VALUE
    if key >> 8 == Obj.WATCHED_HEARTBEAT >> 8 and value & 0xFFFF:
        other = get(objects, Obj.WATCHED_HEARTBEAT + (key == Obj.WATCHED_HEARTBEAT))
        if other & 0xFFFF and other >> 16 == value >> 16:
            return Abort.CONFLICT
    abort = _check_pdo_change(key, value, own, objects) if RPDO_SETTINGS <= key >> 8 < 0x1C00 else 0
    if not abort:
        put(objects, key, value)
    return abort


def _check_pdo_change(key: int, value: int, own: Struct, objects: Struct) -> int:
    index, subindex = key >> 8, key & 0xFF
    identifier = get(objects, (index & ~MAPPING_OFFSET) << 8 | 1)
    is_on = not identifier & PDO_OFF
    if not index & MAPPING_OFFSET:
        moves = subindex == 1 and is_on and not value & PDO_OFF and (value ^ identifier) & PDO_ID_MASK != 0
        return Abort.BAD_VALUE if moves else 0
    if own.fixed_mapping:
        return Abort.READ_ONLY
    if is_on or (subindex and get(objects, index << 8)):
        return Abort.UNSUPPORTED
    if subindex:
        return 0 if value == 0 or _can_map(index, value, objects) else Abort.NOT_MAPPABLE
    bits = 0
    for number in range(1, min(value, MAX_ENTRIES) + 1):
        entry = get(objects, index << 8 | number)
        if not _can_map(index, entry, objects):
            return Abort.NOT_MAPPABLE
        bits += entry & 0xFF
    return Abort.PDO_TOO_LONG if bits > 64 or value > MAX_ENTRIES else 0


def _can_map(index: int, entry: int, objects: Struct) -> bool:
    table, row = values_of(objects), find(objects, entry >> 8)
    way = IN_TPDO if index >= TPDO_SETTINGS else IN_RPDO
    return row >= 0 and int(table[row + TRAITS]) & way != 0 and 8 * int(table[row + SIZE]) == entry & 0xFF


def _length(objects: Struct, mapping: int) -> int:
    bits = 0
    for number in range(1, get(objects, mapping) + 1):
        bits += get(objects, mapping | number) & 0xFF
    return bits // 8


def send_emcy(code: int, own: Struct, clock: Clock, replies: Struct, objects: Struct) -> None:
    frame = push(replies, clock, own, EMCY_ID + int(own.node), SDO_BYTES, FrameClass.FEEDBACK)
    put_integer(frame, 0, 3, code | get(objects, Obj.ERROR_REGISTER) << 16)


def receive_rpdo(frame: Frame, own: Struct, clock: Clock, replies: Struct, objects: Struct) -> None:
    table = values_of(objects)
    for index in range(RPDO_SETTINGS, RPDO_SETTINGS + PDOS_EACH_WAY):
        if get(objects, index << 8 | 1) & (PDO_OFF | PDO_ID_MASK) != frame.id:
            continue
        mapping = (index + MAPPING_OFFSET) << 8
        if frame.length < _length(objects, mapping):
            send_emcy(Error.PDO_TOO_SHORT, own, clock, replies, objects)
            return
        column, offset = PENDING if get(objects, index << 8 | 2) <= LAST_SYNCHRONOUS_TYPE else VALUE, 0
        for number in range(1, get(objects, mapping) + 1):
            entry = get(objects, mapping | number)
            table[first_from(objects, entry >> 8) + column] = get_unsigned(frame, offset, (entry & 0xFF) // 8)
            offset += (entry & 0xFF) // 8


def end_pending(objects: Struct, applies: bool) -> None:
    table = values_of(objects)
    for row in range(0, objects.count, ROW):
        if table[row + PENDING] >= 0.0 and applies:
            table[row + VALUE] = table[row + PENDING]
        table[row + PENDING] = -1.0


def send_tpdos(syncs: int, own: Struct, clock: Clock, replies: Struct, objects: Struct) -> None:
    """Those that are due at that SYNC, or with `syncs` 0 those that an event sends."""
    for index in range(TPDO_SETTINGS, TPDO_SETTINGS + PDOS_EACH_WAY):
        identifier, transmission = get(objects, index << 8 | 1), get(objects, index << 8 | 2)
        on_event = transmission > LAST_SYNCHRONOUS_TYPE
        is_due = not on_event and syncs % max(transmission, 1) == 0 if syncs else on_event
        mapping = (index + MAPPING_OFFSET) << 8
        if identifier & PDO_OFF or not is_due or not get(objects, mapping):
            continue
        frame, offset = push(replies, clock, own, identifier & 0x7FF, _length(objects, mapping), FrameClass.FEEDBACK), 0
        for number in range(1, get(objects, mapping) + 1):
            entry = get(objects, mapping | number)
            put_integer(frame, offset, (entry & 0xFF) // 8, get(objects, entry >> 8))
            offset += (entry & 0xFF) // 8
