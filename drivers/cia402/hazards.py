"""Which of a controller's CANopen frames a gateway must block."""

from twinrig.drivers.cia402.codec import RAD_S_PER_RPM, expedited_size, find_pdo, is_sdo, sdo_key
from twinrig.drivers.cia402.layout import COUNT, ENTRIES
from twinrig.drivers.cia402.objects import (
    COMMANDS,
    FLASH_INDICES,
    FLASH_SIGNATURES,
    LSS_ID,
    MODE_CODE_SUM,
    NEXT_SEGMENT,
    PDOS_EACH_WAY,
    Id,
    Nmt,
    Obj,
    Sdo,
    is_address,
)
from twinrig.loop.axis import LIMIT_ROUNDING, Mode
from twinrig.loop.block import block, values_of
from twinrig.loop.io.frames import Flag, Frame, Hazard, Queue, frame_at, get_unsigned
from twinrig.loop.jit.primitives import Struct
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Values

_COMMAND_KEYS = tuple(int(key) for key in COMMANDS)
_FIRST_FACTOR, _LAST_FACTOR, _POLARITY = 0x6089, 0x6097, 0x607E


def _hazards_of_write(key: int, value: int, own: Struct) -> int:
    if key == own.limit_key:
        return Hazard.NONE if value * own.torque_step_nm <= LIMIT_ROUNDING * own.most_torque else Hazard.RAISED_LIMIT
    if key == Obj.MAX_SPEED:
        return Hazard.NONE if value and (value - 1) * RAD_S_PER_RPM <= own.most_velocity else Hazard.RAISED_LIMIT
    if key == Obj.MODE:  # the setpoints of the other modes are not decoded
        return Hazard.NONE if value == 0 or Mode.TORQUE <= MODE_CODE_SUM - value <= Mode.POSITION else Hazard.UNKNOWN
    if key in _COMMAND_KEYS or key >> 8 < 0x1000:  # the lowest are padding
        return Hazard.NONE
    if key >> 8 in FLASH_INDICES or value in FLASH_SIGNATURES:
        return Hazard.SAVE
    if is_address(key >> 8):
        return Hazard.READDRESS
    # A vendor's own object may do anything. Another PDO map, unit or offset changes what a checked setpoint means.
    is_unchecked = 0x2000 <= key >> 8 < 0x6000 or 0x1400 <= key >> 8 < 0x1C00 or key == Obj.POSITION_OFFSET
    is_unchecked |= _FIRST_FACTOR <= key >> 8 <= _LAST_FACTOR or key >> 8 == _POLARITY
    return Hazard.CONFIGURE | (Hazard.UNKNOWN if is_unchecked else 0)


def _hazards_of_sdo(frame: Frame, own: Struct) -> int:
    kind, size = get_unsigned(frame, 0, 1) & Sdo.KIND, expedited_size(frame, Sdo.WRITE)
    if size:
        return _hazards_of_write(sdo_key(frame), get_unsigned(frame, 4, size), own)
    return Hazard.NONE if kind in (Sdo.READ, NEXT_SEGMENT, Sdo.ABORT) else Hazard.UNKNOWN


def _hazards_of_rpdo(frame: Frame, row: int, own: Struct, layout: Struct) -> int:
    table, hazards, offset = values_of(layout), 0, 0
    for place in range(int(table[row + COUNT])):
        entry = int(table[row + ENTRIES + place])
        hazards |= _hazards_of_write(entry >> 8, get_unsigned(frame, offset, (entry & 0xFF) // 8), own)
        offset += (entry & 0xFF) // 8
    return hazards


def _hazards_of(frame: Frame, own: Struct, layout: Struct) -> int:
    row = find_pdo(layout, frame, True)
    if row >= 0:
        return _hazards_of_rpdo(frame, row, own, layout)
    if is_sdo(frame, Id.SDO_REQUEST, own.node):
        return _hazards_of_sdo(frame, own)
    if frame.id == Id.NMT and frame.length == 2 and (frame.data[1] == 0 or frame.data[1] == own.node):
        return (
            Hazard.REBOOT
            if frame.data[0] == Nmt.RESET_NODE or frame.data[0] == Nmt.RESET_COMMUNICATION
            else Hazard.NONE
        )
    if frame.id == LSS_ID:
        return Hazard.READDRESS
    base = frame.id - int(own.node)
    is_rpdo = base % 0x100 == 0 and Id.RPDO <= base < Id.RPDO + 0x100 * PDOS_EACH_WAY
    return Hazard.UNKNOWN if is_rpdo or base == Id.SDO_REQUEST else Hazard.NONE


@block(parameters=["node", "limit_key", "torque_step_nm", "most_torque", "most_velocity"], memories=[Queue, Values])
def mark_hazards(_i: Record, _o: Record, own: Struct, _s: Record, _c: Clock, frames: Queue, layout: Struct) -> None:
    for index in range(frames.count):
        if not frame_at(frames, index).flags & (Flag.EXTENDED | Flag.REMOTE):
            frame_at(frames, index).hazards = _hazards_of(frame_at(frames, index), own, layout)
