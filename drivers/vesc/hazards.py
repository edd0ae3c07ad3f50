"""Classification of an external controller's VESC packets, for a gateway's filter."""

from enum import IntEnum

from twinrig.drivers.vesc.packets import PAYLOAD, get_big, get_big_float, get_big_signed, packet_to, payload_length
from twinrig.drivers.vesc.protocol import BROADCAST_NODE, LONG_PIECE, SETTINGS_OFFSET, Command, Packet, Tunnel
from twinrig.sdk import LIMIT_ROUNDING, Clock, Flag, Frame, Hazard, Queue, Record, block, frame_at


class _Parameters(Record):
    node: float
    torque_constant: float
    motor_current: float
    max_torque_nm: float


class _State(Record):
    tunnelled: float = -1.0  # the command in the drive's receive buffer


def _numbers(kinds: type[IntEnum], *prefixes: str) -> tuple[int, ...]:
    return tuple(int(kind) for kind in kinds if kind.name.startswith(prefixes))


_QUERIES = _numbers(Command, "GET_", "FW_VERSION", "ALIVE")
_SAVING_COMMANDS = (
    *_numbers(Command, "JUMP_TO_BOOTLOADER", "ERASE_NEW_APP", "WRITE_NEW_APP", "SET_APPCONF"),
    int(Command.SET_MCCONF),
)
# The fragments of a tunnelled packet have no effect until it is processed.
_HARMLESS_PACKETS = _numbers(Packet, "FILL_RX_BUFFER", "STATUS", "PING", "PONG", "NOTIFY_BOOT")
_SAVING_PACKETS = _numbers(Packet, "CONF_STORE_")
_SETTING_PACKETS = _numbers(Packet, "CONF_CURRENT_LIMITS_IN", "CONF_FOC_ERPMS", "CONF_BATTERY_CUT", "UPDATE_PID_POS")


def _hazards_of_current(milliamps: int, params: _Parameters) -> int:
    is_within_limit = abs(milliamps) / 1000.0 * params.torque_constant <= LIMIT_ROUNDING * params.max_torque_nm
    return Hazard.NONE if is_within_limit else Hazard.RAISED_LIMIT


def _hazards_of_command(command: int) -> int:
    if command in _QUERIES:
        return Hazard.NONE
    if command in _SAVING_COMMANDS:  # a full configuration includes the limits or the id
        return Hazard.SAVE | (Hazard.READDRESS if command == Command.SET_APPCONF else Hazard.RAISED_LIMIT)
    if command == Command.SET_MCCONF_TEMP:
        return Hazard.CONFIGURE | Hazard.RAISED_LIMIT | Hazard.SAVE
    return Hazard.REBOOT if command == Command.REBOOT else Hazard.UNKNOWN


def _hazards_on_uart(frame: Frame, params: _Parameters) -> int:
    if frame.id >= LONG_PIECE:
        return _hazards_of_command(frame.id - LONG_PIECE)
    length, command = payload_length(frame), get_big(frame, PAYLOAD, 1)
    if command == Command.SET_CURRENT_BRAKE and length >= 5:
        return _hazards_of_current(get_big_signed(frame, PAYLOAD + 1, 4), params)
    if Command.SET_CURRENT <= command <= Command.SET_RPM and length >= 5:
        return Hazard.NONE
    if command != Command.SET_MCCONF_TEMP or length < SETTINGS_OFFSET + 8:
        return _hazards_of_command(command)
    max_scale = LIMIT_ROUNDING * params.max_torque_nm / params.torque_constant / params.motor_current
    is_within_limit = get_big_float(frame, PAYLOAD + SETTINGS_OFFSET) <= max_scale
    is_within_limit &= get_big_float(frame, PAYLOAD + SETTINGS_OFFSET + 4) <= max_scale
    return (
        Hazard.CONFIGURE
        | (0 if is_within_limit else Hazard.RAISED_LIMIT)
        | (Hazard.SAVE if frame.data[PAYLOAD + 1] else 0)
    )


def _is_harmless(packet: int) -> bool:
    return packet in _HARMLESS_PACKETS


def _hazards_on_can(frame: Frame, packet: int, params: _Parameters, state: _State) -> int:
    if packet == Packet.FILL_RX_BUFFER and frame.length > 1 and frame.data[0] == 0:
        state.tunnelled = get_big(frame, 1, 1)
    if packet == Packet.SET_CURRENT_BRAKE and frame.length == 4:
        return _hazards_of_current(get_big_signed(frame, 0, 4), params)
    if _is_harmless(packet) or (Packet.SET_CURRENT <= packet <= Packet.SET_RPM and frame.length == 4):
        return Hazard.NONE
    if packet == Packet.PROCESS_SHORT_BUFFER or packet == Packet.PROCESS_RX_BUFFER:
        if frame.length <= PAYLOAD:
            return Hazard.UNKNOWN
        command = get_big(frame, PAYLOAD, 1) if packet == Packet.PROCESS_SHORT_BUFFER else int(state.tunnelled)
        return Hazard.NONE if frame.data[1] == Tunnel.REPLY else _hazards_of_command(command)
    if packet == Packet.CONF_CURRENT_LIMITS and frame.length == 8:
        return _hazards_of_current(max(abs(get_big_signed(frame, 0, 4)), abs(get_big_signed(frame, 4, 4))), params)
    if packet in _SAVING_PACKETS:
        return Hazard.SAVE | Hazard.RAISED_LIMIT
    if packet == Packet.SHUTDOWN:
        return Hazard.REBOOT
    return Hazard.CONFIGURE if packet in _SETTING_PACKETS else Hazard.UNKNOWN


@block
def mark_hazards(_i: Record, _o: Record, params: _Parameters, state: _State, _c: Clock, frames: Queue) -> None:
    for index in range(frames.count):
        frame = frame_at(frames, index)
        packet = packet_to(frame, params.node)
        if params.node < 0:
            frame.hazards = _hazards_on_uart(frame, params)
        elif frame.flags & Flag.EXTENDED and frame.id >> 8 == Packet.UPDATE_BAUD:  # applies to every node
            frame.hazards = Hazard.READDRESS | Hazard.SAVE
        elif packet >= 0:
            hazards = _hazards_on_can(frame, packet, params, state)
            is_broadcast = frame.id & 0xFF == BROADCAST_NODE and not _is_harmless(packet)
            frame.hazards = hazards | (Hazard.BROADCAST if is_broadcast else 0)
