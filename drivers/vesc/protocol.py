"""VESC protocol constants, and packet helpers for set-up code. All values are big-endian.

A payload begins with its command. On UART it is framed by a length and a CRC. On CAN it is tunnelled, and the most
common commands have packets of their own. A 29-bit id is packet * 256 + the node that the frame is to or from.
"""

import binascii
import math
import struct
from enum import IntEnum

from twinrig.sdk import Flag, Message

SHORT_START, LONG_START, END = 2, 3, 3
FRAMING_BYTES = 5  # start, length, CRC, end
LONG_PIECE = 256  # plus the command: the frame id of each fragment of a long UART packet
BROADCAST_NODE = 255
SHORT_BUFFER_BYTES, FRAGMENT_BYTES = 6, 7
RAD_S_PER_RPM = math.tau / 60
TACHOMETER_STEPS = 6  # in one electrical turn
MIN_CURRENT_A = 0.05  # below this setpoint the drive releases the motor
EMULATOR_BOARD = b"twinrig emulator"


class Command(IntEnum):
    FW_VERSION = 0
    JUMP_TO_BOOTLOADER = 1
    ERASE_NEW_APP = 2
    WRITE_NEW_APP_DATA = 3
    GET_VALUES = 4
    SET_CURRENT = 6
    SET_CURRENT_BRAKE = 7
    SET_RPM = 8
    SET_MCCONF = 13
    GET_MCCONF = 14
    GET_MCCONF_DEFAULT = 15
    SET_APPCONF = 16
    GET_APPCONF = 17
    GET_APPCONF_DEFAULT = 18
    REBOOT = 29
    ALIVE = 30
    GET_DECODED_PPM = 31
    GET_DECODED_ADC = 32
    GET_DECODED_CHUK = 33
    GET_VALUES_SETUP = 47
    SET_MCCONF_TEMP = 48
    GET_VALUES_SELECTIVE = 50
    GET_VALUES_SETUP_SELECTIVE = 51
    GET_IMU_DATA = 65
    GET_MCCONF_TEMP = 91


class Packet(IntEnum):
    SET_CURRENT = 1
    SET_CURRENT_BRAKE = 2
    SET_RPM = 3
    FILL_RX_BUFFER = 5
    FILL_RX_BUFFER_LONG = 6  # from offset 256 on
    PROCESS_RX_BUFFER = 7
    PROCESS_SHORT_BUFFER = 8
    STATUS = 9
    STATUS_2 = 14
    STATUS_3 = 15
    STATUS_4 = 16
    PING = 17
    PONG = 18
    CONF_CURRENT_LIMITS = 21
    CONF_STORE_CURRENT_LIMITS = 22
    CONF_CURRENT_LIMITS_IN = 23
    CONF_STORE_CURRENT_LIMITS_IN = 24
    CONF_FOC_ERPMS = 25
    CONF_STORE_FOC_ERPMS = 26
    STATUS_5 = 27
    CONF_BATTERY_CUT = 29
    CONF_STORE_BATTERY_CUT = 30
    SHUTDOWN = 31
    UPDATE_PID_POS_OFFSET = 55
    NOTIFY_BOOT = 57
    STATUS_6 = 58
    UPDATE_BAUD = 63


PACKET_TO_COMMAND = 5  # a setpoint's Command is its Packet plus this


class Tunnel(IntEnum):
    REQUEST = 0
    REPLY = 1
    NO_REPLY = 2


class Value(IntEnum):
    """Bits of the mask of GET_VALUES_SELECTIVE."""

    FET_TEMPERATURE = 0
    MOTOR_TEMPERATURE = 1
    MOTOR_CURRENT = 2
    INPUT_CURRENT = 3
    IQ = 5
    DUTY = 6
    ERPM = 7
    INPUT_VOLTAGE = 8
    TACHOMETER = 13
    FAULT = 15
    POSITION = 16
    CONTROLLER_ID = 17
    STATUS = 21


VALUE_BYTES = (2, 2, 4, 4, 4, 4, 2, 4, 2, 4, 4, 4, 4, 4, 4, 1, 4, 1, 6, 4, 4, 1)  # by bit
HEALTH_MASK = 1 << Value.FAULT | 1 << Value.STATUS
FEEDBACK_MASK = HEALTH_MASK | sum(
    1 << Value[name] for name in ("FET_TEMPERATURE", "MOTOR_TEMPERATURE", "IQ", "ERPM", "INPUT_VOLTAGE", "TACHOMETER")
)
UPTIME_MASK = 1 << 21  # of GET_VALUES_SETUP_SELECTIVE: milliseconds since boot

# An axis's `error` is the fault code, plus 256 times the status byte.
TIMED_OUT, KILL_SWITCH = 0x100, 0x200

# The floats of GET_MCCONF_TEMP and SET_MCCONF_TEMP, in order. Writing the last two is optional.
SETTINGS = (
    "l_current_min_scale",
    "l_current_max_scale",
    "l_min_erpm",
    "l_max_erpm",
    "l_min_duty",
    "l_max_duty",
    "l_watt_min",
    "l_watt_max",
    "l_in_current_min",
    "l_in_current_max",
)
SCALES = SETTINGS[:2]
SETTING_COUNT = len(SETTINGS)
SETTINGS_OFFSET = 5  # in SET_MCCONF_TEMP: the command, then the flags store, forward, acknowledge and divide

_FAULTS = {
    1: "overvoltage",
    2: "undervoltage",
    3: "gate driver",
    4: "absolute overcurrent",
    5: "FETs too hot",
    6: "motor too hot",
    7: "gate supply too high",
    8: "gate supply too low",
    9: "processor undervoltage",
    10: "booted from a watchdog reset",
    11: "encoder SPI",
    12: "sin/cos amplitude too low",
    13: "sin/cos amplitude too high",
    14: "flash corrupt",
    **{14 + sensor: f"offset of current sensor {sensor}" for sensor in (1, 2, 3)},
    18: "unbalanced currents",
    19: "BRK input",
    20: "resolver lost tracking",
    21: "resolver signal degraded",
    22: "resolver signal lost",
    23: "app configuration corrupt",
    24: "motor configuration corrupt",
    25: "encoder magnet missing",
    26: "encoder magnet too strong",
    27: "phase filter",
    28: "encoder",
    29: "low-voltage output",
    30: "encoder slip",
    **dict.fromkeys((31, 32, 33), "speed out of range"),
}


def describe_error(error: int) -> str:
    fault = error & 0xFF
    names = [f"{_FAULTS.get(fault, 'unknown fault')} (fault {fault})"] if fault else []
    names += [name for bit, name in ((KILL_SWITCH, "kill switch"), (TIMED_OUT, "command timeout")) if error & bit]
    return ", ".join(names) or "no error"


def select(command: Command, mask: int) -> bytes:
    return struct.pack(">BI", command, mask)


def parse_version(payload: bytes) -> tuple[int, int, bytes, bytes]:
    """Return the major and minor version, the board name and the UUID, which old firmware omits."""
    board, _, rest = payload[3:].partition(b"\0")
    return payload[1], payload[2], board, rest[:12] if len(rest) >= 12 else b""


def _crc(payload: bytes) -> bytes:
    return binascii.crc_hqx(payload, 0).to_bytes(2, "big")


def wrap(payload: bytes) -> Message:
    return Message(payload[0], bytes([SHORT_START, len(payload)]) + payload + _crc(payload) + bytes([END]))


def unwrap(message: Message) -> bytes | None:
    payload = message.data[2:-3]
    return payload if payload and wrap(payload).data == message.data else None


class UartReassembler:
    """Extracts payloads from UART frames, and reassembles those of long packets."""

    def __init__(self) -> None:
        self._fragments = b""

    def feed(self, message: Message) -> bytes | None:
        if message.id < LONG_PIECE:
            return unwrap(message)
        self._fragments += message.data
        header = self._fragments[0]  # a start byte is also the size of its header
        end = header + int.from_bytes(self._fragments[1:header], "big")
        if len(self._fragments) < end + 3:
            return None
        packet, self._fragments = self._fragments, b""
        return packet[header:end] if packet[end : end + 2] == _crc(packet[header:end]) else None


def can_message(packet: Packet, node: int, data: bytes) -> Message:
    return Message(packet << 8 | node, data, Flag.EXTENDED)


def current_limits(node: int, min_ma: int, max_ma: int) -> Message:
    return can_message(Packet.CONF_CURRENT_LIMITS, node, struct.pack(">ii", min_ma, max_ma))


def tunnel(payload: bytes, sender: int, receiver: int, mode: Tunnel) -> list[Message]:
    header = bytes([sender, mode])
    if len(payload) <= SHORT_BUFFER_BYTES:
        return [can_message(Packet.PROCESS_SHORT_BUFFER, receiver, header + payload)]
    offsets = range(0, len(payload), FRAGMENT_BYTES)
    fragments = [
        can_message(Packet.FILL_RX_BUFFER, receiver, bytes([n]) + payload[n : n + FRAGMENT_BYTES]) for n in offsets
    ]
    trailer = header + len(payload).to_bytes(2, "big") + _crc(payload)
    return [*fragments, can_message(Packet.PROCESS_RX_BUFFER, receiver, trailer)]


class CanReassembler:
    """Reassembles one node's tunnelled replies. A missing fragment or a bad CRC discards the reply."""

    def __init__(self, node: int, host: int) -> None:
        self._header, self._host, self._fragments = bytes([node, Tunnel.REPLY]), host, b""

    def feed(self, message: Message) -> bytes | None:
        """Return the payload that this frame completes, if any."""
        packet, data = message.id >> 8, message.data
        if message.flags != Flag.EXTENDED or message.id & 0xFF != self._host or not data:
            return None
        if packet in (Packet.FILL_RX_BUFFER, Packet.FILL_RX_BUFFER_LONG):
            size = 1 if packet == Packet.FILL_RX_BUFFER else 2
            offset = int.from_bytes(data[:size], "big")
            self._fragments = self._fragments[:offset] + data[size:] if offset in (0, len(self._fragments)) else b""
        elif packet == Packet.PROCESS_SHORT_BUFFER and data[:2] == self._header:
            return data[2:] or None
        elif packet == Packet.PROCESS_RX_BUFFER and data[:2] == self._header:
            payload, self._fragments = self._fragments, b""
            return payload if payload and data[2:6] == len(payload).to_bytes(2, "big") + _crc(payload) else None
        return None
