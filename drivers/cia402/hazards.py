"""Classification of an external controller's CANopen frames, so that a gateway can block the hazardous ones."""

from twinrig.drivers.cia402.codec import RAD_S_PER_RPM, expedited_size, find_pdo, is_sdo, sdo_key
from twinrig.drivers.cia402.objects import (
    COMMANDS,
    FLASH_INDICES,
    FLASH_SIGNATURES,
    LSS_ID,
    MODE_CODE_SUM,
    PDOS_PER_DIRECTION,
    UPLOAD_SEGMENT,
    CobId,
    Nmt,
    Obj,
    Sdo,
    is_cob_id_object,
)
from twinrig.drivers.cia402.pdo import COUNT, ENTRIES
from twinrig.sdk import (
    LIMIT_ROUNDING,
    Clock,
    Flag,
    Frame,
    Hazard,
    Mode,
    Queue,
    Record,
    Values,
    block,
    frame_at,
    get_unsigned,
    values_of,
)

_COMMAND_KEYS = tuple(int(key) for key in COMMANDS)
_FIRST_FACTOR, _LAST_FACTOR, _POLARITY = 0x6089, 0x6097, 0x607E


class _Parameters(Record):
    node: float
    limit_key: float
    torque_step_nm: float
    # The rig's limits, at the drive's shaft.
    max_torque_nm: float
    max_velocity_rad_s: float


def _hazards_of_write(key: int, value: int, params: _Parameters) -> int:
    if key == params.limit_key:
        return (
            Hazard.NONE
            if value * params.torque_step_nm <= LIMIT_ROUNDING * params.max_torque_nm
            else Hazard.RAISED_LIMIT
        )
    if key == Obj.MAX_SPEED:
        return (
            Hazard.NONE if value and (value - 1) * RAD_S_PER_RPM <= params.max_velocity_rad_s else Hazard.RAISED_LIMIT
        )
    if key == Obj.MODE:  # the setpoints of the other modes are not decoded
        return Hazard.NONE if value == 0 or Mode.TORQUE <= MODE_CODE_SUM - value <= Mode.POSITION else Hazard.UNKNOWN
    if key in _COMMAND_KEYS or key >> 8 < 0x1000:  # indices below 0x1000 are dummy entries
        return Hazard.NONE
    if key >> 8 in FLASH_INDICES or value in FLASH_SIGNATURES:
        return Hazard.SAVE
    if is_cob_id_object(key >> 8):
        return Hazard.READDRESS
    # A vendor object may do anything, and a new PDO map, factor or offset changes the meaning of checked setpoints.
    is_unchecked = 0x2000 <= key >> 8 < 0x6000 or 0x1400 <= key >> 8 < 0x1C00 or key == Obj.POSITION_OFFSET
    is_unchecked |= _FIRST_FACTOR <= key >> 8 <= _LAST_FACTOR or key >> 8 == _POLARITY
    return Hazard.CONFIGURE | (Hazard.UNKNOWN if is_unchecked else 0)


def _hazards_of_sdo(frame: Frame, params: _Parameters) -> int:
    specifier, size = get_unsigned(frame, 0, 1) & Sdo.SPECIFIER, expedited_size(frame, Sdo.DOWNLOAD)
    if size:
        return _hazards_of_write(sdo_key(frame), get_unsigned(frame, 4, size), params)
    return Hazard.NONE if specifier in (Sdo.UPLOAD, UPLOAD_SEGMENT, Sdo.ABORT) else Hazard.UNKNOWN


def _hazards_of_rpdo(frame: Frame, row: int, params: _Parameters, layout: Values) -> int:
    table, hazards, offset = values_of(layout), 0, 0
    for number in range(int(table[row + COUNT])):
        entry = int(table[row + ENTRIES + number])
        hazards |= _hazards_of_write(entry >> 8, get_unsigned(frame, offset, (entry & 0xFF) // 8), params)
        offset += (entry & 0xFF) // 8
    return hazards


def _hazards_of(frame: Frame, params: _Parameters, layout: Values) -> int:
    row = find_pdo(layout, frame, True)
    if row >= 0:
        return _hazards_of_rpdo(frame, row, params, layout)
    if is_sdo(frame, CobId.SDO_REQUEST, params.node):
        return _hazards_of_sdo(frame, params)
    if frame.id == CobId.NMT and frame.length == 2 and (frame.data[1] == 0 or frame.data[1] == params.node):
        is_reset = frame.data[0] == Nmt.RESET_NODE or frame.data[0] == Nmt.RESET_COMMUNICATION
        return Hazard.REBOOT if is_reset else Hazard.NONE
    if frame.id == LSS_ID:
        return Hazard.READDRESS
    base = frame.id - int(params.node)
    is_rpdo = base % 0x100 == 0 and CobId.RPDO <= base < CobId.RPDO + 0x100 * PDOS_PER_DIRECTION
    return Hazard.UNKNOWN if is_rpdo or base == CobId.SDO_REQUEST else Hazard.NONE


@block
def mark_hazards(
    _i: Record, _o: Record, params: _Parameters, _s: Record, _c: Clock, frames: Queue, layout: Values
) -> None:
    for index in range(frames.count):
        if not frame_at(frames, index).flags & (Flag.EXTENDED | Flag.REMOTE):
            frame_at(frames, index).hazards = _hazards_of(frame_at(frames, index), params, layout)
