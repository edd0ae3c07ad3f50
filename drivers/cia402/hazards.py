"""Classification of an external controller's CANopen frames, so that a gateway can block the hazardous ones."""

from twinrig.drivers.cia402.codec import (
    RAD_S_PER_RPM,
    HostParameters,
    expedited_size,
    find_pdo,
    is_nmt,
    is_sdo,
    operation_of,
    sdo_key,
)
from twinrig.drivers.cia402.modes import NEW_SETPOINT, OperationMode, is_relative_move, mode_of
from twinrig.drivers.cia402.objects import (
    COMMANDS,
    FLASH_INDICES,
    FLASH_SIGNATURES,
    LSS_ID,
    PDOS_PER_DIRECTION,
    UPLOAD_SEGMENT,
    CobId,
    Controlword,
    Nmt,
    Obj,
    Sdo,
    command_of,
    is_cob_id_object,
)
from twinrig.drivers.cia402.pdo import mapped_count, mapped_object
from twinrig.sdk import (
    LIMIT_ROUNDING,
    Clock,
    Flag,
    Frame,
    Hazard,
    Queue,
    Record,
    Values,
    block,
    frame_at,
    get_unsigned,
)

_COMMAND_KEYS = tuple(int(key) for key in COMMANDS)
_FIRST_FACTOR, _LAST_FACTOR = 0x6089, 0x6097
_SCALING_INDICES = (
    0x604B,
    0x604C,
    0x607E,
    0x60B0,
    0x60C0,
)  # the vl factors, polarity, offset and kind of interpolation


class _Parameters(HostParameters):
    # The rig's limits, at the drive's shaft.
    max_torque_nm: float
    max_velocity_rad_s: float


class _State(Record):
    # What the controller last wrote.
    operation: float
    word: float


def _starts_relative_move(params: _Parameters, state: _State) -> bool:
    """Whether the mode and the controlword start a move whose end cannot be checked against the position limits."""
    word, operation = int(state.word), state.operation if state.operation else params.position_operation
    return command_of(word) == Controlword.ENABLE and word & NEW_SETPOINT != 0 and is_relative_move(operation, word)


def _hazards_of_write(key: int, value: int, params: _Parameters, state: _State) -> int:
    if key and key == params.limit_key:
        is_within = value * params.torque_step_nm <= LIMIT_ROUNDING * params.max_torque_nm
        return Hazard.NONE if is_within else Hazard.RAISED_LIMIT
    if key == Obj.MAX_SPEED or key == Obj.VL_MAX_VELOCITY:
        step_rad_s = RAD_S_PER_RPM if key == Obj.MAX_SPEED else params.vl_step_rad_s
        return Hazard.NONE if value and (value - 1) * step_rad_s <= params.max_velocity_rad_s else Hazard.RAISED_LIMIT
    if key == Obj.PROFILE_VELOCITY:
        is_within = (value - 1) * params.velocity_step_rad_s <= params.max_velocity_rad_s
        return Hazard.NONE if is_within else Hazard.RAISED_LIMIT
    if key == Obj.MODE:  # the set-up has written the limits and ramps of the rig's modes only
        state.operation, is_cyclic = value, OperationMode.CYCLIC_POSITION <= value <= OperationMode.CYCLIC_TORQUE
        return (
            Hazard.NONE if not value or is_cyclic or value == operation_of(mode_of(value), params) else Hazard.UNKNOWN
        )
    if key == Obj.CONTROLWORD:
        state.word = value
    if key in _COMMAND_KEYS or key >> 8 < 0x1000:  # indices below 0x1000 are dummy entries
        return Hazard.NONE
    if key >> 8 in FLASH_INDICES or value in FLASH_SIGNATURES:
        return Hazard.SAVE
    if is_cob_id_object(key >> 8):
        return Hazard.READDRESS
    # A vendor object may do anything, and a new PDO map, factor or offset changes the meaning of checked setpoints.
    is_unchecked = 0x2000 <= key >> 8 < 0x6000 or 0x1400 <= key >> 8 < 0x1C00 or key == Obj.VL_MIN_VELOCITY
    is_unchecked |= _FIRST_FACTOR <= key >> 8 <= _LAST_FACTOR or key >> 8 in _SCALING_INDICES
    return Hazard.CONFIGURE | (Hazard.UNKNOWN if is_unchecked else 0)


def _hazards_of_sdo(frame: Frame, params: _Parameters, state: _State) -> int:
    specifier, size = get_unsigned(frame, 0, 1) & Sdo.SPECIFIER, expedited_size(frame, Sdo.DOWNLOAD)
    if size:
        return _hazards_of_write(sdo_key(frame), get_unsigned(frame, 4, size), params, state)
    return Hazard.NONE if specifier in (Sdo.UPLOAD, UPLOAD_SEGMENT, Sdo.ABORT) else Hazard.UNKNOWN


def _hazards_of(frame: Frame, params: _Parameters, state: _State, layout: Values) -> int:
    row, hazards = find_pdo(layout, frame, True), 0
    if row >= 0:
        for number in range(mapped_count(layout, row)):
            key, offset, size = mapped_object(layout, row, number)
            hazards |= _hazards_of_write(key, get_unsigned(frame, offset, size), params, state)
        return hazards
    if is_sdo(frame, CobId.SDO_REQUEST, params.node):
        return _hazards_of_sdo(frame, params, state)
    if is_nmt(frame, params.node):
        is_reset = frame.data[0] == Nmt.RESET_NODE or frame.data[0] == Nmt.RESET_COMMUNICATION
        return Hazard.REBOOT if is_reset else Hazard.NONE
    if frame.id == LSS_ID:
        return Hazard.READDRESS
    base = frame.id - int(params.node)
    is_rpdo = base % 0x100 == 0 and CobId.RPDO <= base < CobId.RPDO + 0x100 * PDOS_PER_DIRECTION
    return Hazard.UNKNOWN if is_rpdo or base == CobId.SDO_REQUEST else Hazard.NONE


@block
def mark_hazards(
    _i: Record, _o: Record, params: _Parameters, state: _State, _c: Clock, frames: Queue, layout: Values
) -> None:
    for index in range(frames.count):
        frame, operation, word = frame_at(frames, index), state.operation, state.word
        if frame.flags & (Flag.EXTENDED | Flag.REMOTE):
            continue
        frame.hazards = _hazards_of(frame, params, state, layout)
        if _starts_relative_move(params, state):
            frame.hazards |= Hazard.UNKNOWN
            state.operation, state.word = operation, word  # the frame is blocked, so the drive keeps these
