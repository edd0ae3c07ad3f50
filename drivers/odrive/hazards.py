"""Classification of an external controller's CANSimple frames, for a gateway's filter."""

import math

from twinrig.drivers.odrive.codec import command_of, command_to
from twinrig.drivers.odrive.protocol import SDO_READ, AxisState, Command
from twinrig.drivers.odrive.protocol_0_5 import Command05
from twinrig.sdk import (
    LIMIT_ROUNDING,
    Clock,
    Flag,
    Frame,
    Hazard,
    Mode,
    Queue,
    Record,
    block,
    frame_at,
    get_float32,
    get_unsigned,
)


class _Parameters(Record):
    node: float
    has_broadcast: float
    torque_constant: float
    max_torque_nm: float
    max_velocity_rad_s: float


def _mask(*commands: int) -> int:
    return sum(1 << command for command in set(commands))


_QUERIES = _mask(
    *(command for command in Command if command.name.startswith("GET_")), Command.HEARTBEAT, Command.TX_SDO
)
_QUERIES_0_5 = _mask(*(command for command in Command05 if command.name.startswith("GET_")))
_TUNING = _mask(*(command for command in Command if "_TRAJ_" in command.name or "_GAIN" in command.name))
# Inactive, passthrough, and the input ramps and filters. In other modes the drive generates its own setpoints.
_FOLLOWING_INPUT_MODES = (0, 1, 2, 3, 5, 6)


def _hazards_of_setting(frame: Frame, command: int, params: _Parameters) -> int:
    """Classify a state, mode, limits or setpoint frame. Firmware may execute a short one with leftover bytes."""
    length = 0 if frame.flags & Flag.REMOTE else frame.length
    if length < (4 if command in (Command.SET_AXIS_STATE, Command.SET_INPUT_TORQUE) else 8):
        return Hazard.UNKNOWN
    word = get_unsigned(frame, 0, 4)
    if command == Command.SET_AXIS_STATE:
        return Hazard.NONE if word in (AxisState.IDLE, AxisState.CLOSED_LOOP) else Hazard.UNKNOWN
    if command == Command.SET_CONTROLLER_MODE:
        is_checked = Mode.TORQUE <= word <= Mode.POSITION and get_unsigned(frame, 4, 4) in _FOLLOWING_INPUT_MODES
        return Hazard.NONE if is_checked else Hazard.UNKNOWN
    if command == Command.SET_LIMITS:
        is_within_limits = abs(get_float32(frame, 0)) * math.tau <= LIMIT_ROUNDING * params.max_velocity_rad_s
        is_within_limits &= abs(get_float32(frame, 4)) * params.torque_constant <= LIMIT_ROUNDING * params.max_torque_nm
        return Hazard.NONE if is_within_limits else Hazard.RAISED_LIMIT
    return Hazard.NONE if Command.SET_INPUT_POS <= command <= Command.SET_INPUT_TORQUE else Hazard.UNKNOWN


def _is_harmless(frame: Frame, command: int, params: _Parameters) -> bool:
    """Whether the frame is a query or a request to stop."""
    if command == Command.ESTOP or (_QUERIES | (0 if params.has_broadcast else _QUERIES_0_5)) >> command & 1:
        return True
    if command == Command.SET_AXIS_STATE and frame.length >= 4 and not frame.flags & Flag.REMOTE:
        return get_unsigned(frame, 0, 4) == AxisState.IDLE
    if command == Command.ADDRESS and params.has_broadcast:  # in 0.5 even an empty frame sets the node id
        return bool(frame.flags & Flag.REMOTE or frame.length == 0)
    return bool(command == Command.RX_SDO and frame.length > 0 and frame.data[0] == SDO_READ)


def _hazards_of(frame: Frame, command: int, params: _Parameters) -> int:
    if command == Command.CLEAR_ERRORS:
        return Hazard.NONE
    if command == Command.ADDRESS:
        return Hazard.READDRESS
    if command == Command.REBOOT or command == Command.ENTER_BOOTLOADER:
        saves = command == Command.ENTER_BOOTLOADER or (
            params.has_broadcast and frame.length > 0 and frame.data[0] != 0
        )
        return Hazard.REBOOT | (Hazard.SAVE if saves else 0)
    if command == Command.RX_SDO or command == Command.SET_POSITION:  # an endpoint may be a setpoint or a function
        return Hazard.CONFIGURE | Hazard.UNKNOWN
    return Hazard.CONFIGURE if _TUNING >> command & 1 else _hazards_of_setting(frame, command, params)


@block
def mark_hazards(_i: Record, _o: Record, params: _Parameters, _s: Record, _c: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        command = command_to(frame, params.node, params.has_broadcast)
        if command >= 0 and not _is_harmless(frame, command, params):
            is_broadcast = command_of(frame, params.node) < 0
            frame.hazards = _hazards_of(frame, command, params) | (Hazard.BROADCAST if is_broadcast else 0)
