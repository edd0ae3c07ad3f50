"""Constants of CiA 301 and CiA 402, and their descriptions for messages.

An object is identified by its key, which is `index << 8 | subindex`.
"""

from enum import IntEnum

EMULATOR_NAME = "twinrig emulator"
PROFILE = 402
SDO_BYTES = 8
PDO_INVALID = 1 << 31
PDO_ID_MASK = 0x3FFFFFFF  # the CAN id and the extended-frame bit
EVERY_SYNC, LAST_SYNCHRONOUS_TYPE = 1, 240  # PDO transmission types
RPDO_COMMUNICATION, TPDO_COMMUNICATION, MAPPING_OFFSET = 0x1400, 0x1800, 0x200
PDOS_PER_DIRECTION = 4
PDO_INDICES = range(RPDO_COMMUNICATION, 0x1C00)
FAULT_BIT = 0x08
EMCY_ID = 0x080  # plus the node id
LSS_ID = 0x7E5  # layer setting services, which change node ids and bit rates
UPLOAD_SEGMENT, LAST_SEGMENT = 0x60, 0x01  # an SDO request, and a flag in its response


class CobId(IntEnum):
    """COB-IDs of the predefined connection set. The node id is added to all but NMT and SYNC."""

    NMT = 0x000
    SYNC = 0x080
    TPDO = 0x180
    RPDO = 0x200
    SDO_REPLY = 0x580
    SDO_REQUEST = 0x600
    HEARTBEAT = 0x700


class Nmt(IntEnum):
    """NMT commands."""

    START = 0x01
    STOP = 0x02
    PRE_OPERATIONAL = 0x80
    RESET_NODE = 0x81
    RESET_COMMUNICATION = 0x82


class NodeState(IntEnum):
    """NMT states, as a heartbeat reports them."""

    BOOT_UP = 0x00
    STOPPED = 0x04
    OPERATIONAL = 0x05
    PRE_OPERATIONAL = 0x7F


class Sdo(IntEnum):
    """Fields of an SDO's first byte: the command specifier in the top three bits, and flags below it."""

    SPECIFIER = 0xE0
    SEGMENT = 0x00
    DOWNLOAD = 0x20
    UPLOAD = 0x40  # request and response
    DOWNLOAD_RESPONSE = 0x60
    ABORT = 0x80
    TOGGLE = 0x10
    EXPEDITED = 0x02
    SIZE_INDICATED = 0x01


class Obj(IntEnum):
    """Object keys. The lower-case names of the mappable objects are also values in rig files."""

    DEVICE_TYPE = 0x100000
    ERROR_REGISTER = 0x100100
    SYNC_ID = 0x100500
    SYNC_PERIOD = 0x100600
    DEVICE_NAME = 0x100800
    SOFTWARE_VERSION = 0x100A00
    GUARD_TIME = 0x100C00
    LIFE_TIME_FACTOR = 0x100D00
    STORE = 0x101001
    RESTORE = 0x101101
    CONSUMER_HEARTBEAT_COUNT = 0x101600
    CONSUMER_HEARTBEAT_TIME = 0x101601
    PRODUCER_HEARTBEAT_TIME = 0x101700
    VENDOR = 0x101801
    PRODUCT = 0x101802
    REVISION = 0x101803
    SERIAL_NUMBER = 0x101804
    SYNC_OVERFLOW = 0x101900
    ERROR_BEHAVIOUR = 0x102901
    ABORT_CONNECTION_OPTION = 0x600700
    ERROR_CODE = 0x603F00
    CONTROLWORD = 0x604000
    STATUSWORD = 0x604100
    VL_TARGET_VELOCITY = 0x604200
    VL_VELOCITY_ACTUAL = 0x604400
    VL_MIN_VELOCITY = 0x604601
    VL_MAX_VELOCITY = 0x604602
    VL_ACCELERATION_SPEED = 0x604801
    VL_ACCELERATION_TIME = 0x604802
    VL_DECELERATION_SPEED = 0x604901
    VL_DECELERATION_TIME = 0x604902
    VL_NUMERATOR = 0x604C01
    VL_DENOMINATOR = 0x604C02
    QUICK_STOP_OPTION = 0x605A00
    MODE = 0x606000
    MODE_DISPLAY = 0x606100
    POSITION_ACTUAL = 0x606400
    FOLLOWING_ERROR_WINDOW = 0x606500
    VELOCITY_ACTUAL = 0x606C00
    TARGET_TORQUE = 0x607100
    MAX_TORQUE = 0x607200
    MAX_CURRENT = 0x607300
    RATED_CURRENT = 0x607500
    RATED_TORQUE = 0x607600
    TORQUE_ACTUAL = 0x607700
    CURRENT_ACTUAL = 0x607800
    BUS_VOLTAGE = 0x607900
    TARGET_POSITION = 0x607A00
    MAX_SPEED = 0x608000
    PROFILE_VELOCITY = 0x608100
    PROFILE_ACCELERATION = 0x608300
    PROFILE_DECELERATION = 0x608400
    QUICK_STOP_DECELERATION = 0x608500
    MOTION_PROFILE_TYPE = 0x608600
    TORQUE_SLOPE = 0x608700
    ENCODER_INCREMENTS = 0x608F01
    MOTOR_REVOLUTIONS = 0x608F02
    POSITION_OFFSET = 0x60B000
    VELOCITY_OFFSET = 0x60B100
    TORQUE_OFFSET = 0x60B200
    INTERPOLATION_SUBMODE = 0x60C000
    INTERPOLATION_DATA = 0x60C101
    INTERPOLATION_PERIOD = 0x60C201
    INTERPOLATION_EXPONENT = 0x60C202
    TARGET_VELOCITY = 0x60FF00
    SUPPORTED_MODES = 0x650200


# The objects that the driver can write to an RPDO and read from a TPDO, with their sizes in bytes.
COMMANDS = {
    Obj.CONTROLWORD: 2,
    Obj.MODE: 1,
    Obj.TARGET_TORQUE: 2,
    Obj.TARGET_VELOCITY: 4,
    Obj.TARGET_POSITION: 4,
    Obj.VL_TARGET_VELOCITY: 2,
    Obj.INTERPOLATION_DATA: 4,
    Obj.PROFILE_VELOCITY: 4,
    Obj.TORQUE_OFFSET: 2,
    Obj.VELOCITY_OFFSET: 4,
    Obj.MAX_TORQUE: 2,
    Obj.MAX_CURRENT: 2,
}
READINGS = {
    Obj.STATUSWORD: 2,
    Obj.MODE_DISPLAY: 1,
    Obj.ERROR_CODE: 2,
    Obj.POSITION_ACTUAL: 4,
    Obj.VELOCITY_ACTUAL: 4,
    Obj.TORQUE_ACTUAL: 2,
    Obj.CURRENT_ACTUAL: 2,
    Obj.BUS_VOLTAGE: 4,
}
SIZES: dict[int, int] = {int(key): size for key, size in (COMMANDS | READINGS).items()}
SIGNED = frozenset(
    {
        *(Obj.MODE, Obj.TARGET_TORQUE, Obj.TARGET_VELOCITY, Obj.TARGET_POSITION, Obj.TORQUE_OFFSET),
        *(Obj.MODE_DISPLAY, Obj.TORQUE_ACTUAL, Obj.VELOCITY_ACTUAL, Obj.POSITION_ACTUAL, Obj.CURRENT_ACTUAL),
        *(Obj.VELOCITY_OFFSET, Obj.ABORT_CONNECTION_OPTION, Obj.QUICK_STOP_OPTION, Obj.INTERPOLATION_EXPONENT),
        *(Obj.VL_TARGET_VELOCITY, Obj.VL_VELOCITY_ACTUAL, Obj.INTERPOLATION_DATA, Obj.INTERPOLATION_SUBMODE),
    }
)


class Controlword(IntEnum):
    """Commands of the CiA 402 state machine, as controlword values."""

    DISABLE_VOLTAGE = 0x00
    QUICK_STOP = 0x02
    SHUTDOWN = 0x06
    SWITCH_ON = 0x07
    ENABLE = 0x0F
    FAULT_RESET = 0x80


class DriveState(IntEnum):
    """States of the CiA 402 state machine, as statusword patterns."""

    NOT_READY = 0x00
    SWITCH_ON_DISABLED = 0x40
    READY_TO_SWITCH_ON = 0x21
    SWITCHED_ON = 0x23
    OPERATION_ENABLED = 0x27
    QUICK_STOP_ACTIVE = 0x07
    FAULT_REACTION_ACTIVE = 0x0F
    FAULT = 0x08


class ErrorCode(IntEnum):
    """Error codes of EMCY frames and object 0x603F."""

    GENERIC = 0x1000
    OVERCURRENT = 0x2310
    OVERVOLTAGE = 0x3210
    UNDERVOLTAGE = 0x3220
    OVERTEMPERATURE = 0x4210
    ENCODER = 0x7305
    SYNC_LOST = 0x8100
    HEARTBEAT_LOST = 0x8130
    PDO_TOO_SHORT = 0x8210
    SYNC_LENGTH = 0x8240
    RPDO_TIMEOUT = 0x8250
    # Detected by the host. These lie above the 16 bits of a drive's own codes.
    QUICK_STOPPED = 0x10000
    WRONG_MODE = 0x20000  # | requested << 8 | actual


class AbortCode(IntEnum):
    """SDO abort codes."""

    TOGGLE = 0x05030000
    BAD_COMMAND = 0x05040001
    UNSUPPORTED = 0x06010000
    READ_ONLY = 0x06010002
    NO_OBJECT = 0x06020000
    NOT_MAPPABLE = 0x06040041
    PDO_TOO_LONG = 0x06040042
    CONFLICT = 0x06040043
    WRONG_LENGTH = 0x06070010
    NO_SUBINDEX = 0x06090011
    BAD_VALUE = 0x06090030


def drive_state_of(statusword: int) -> int:
    """Return the `DriveState` bits of a statusword.

    Bit 5 matters only in the four states that have bit 0 set. A malformed statusword matches no state.
    """
    return statusword & (0x6F if statusword & 0x09 == 0x01 else 0x4F)


def command_of(controlword: int) -> int:
    """Return the `Controlword` command that a controlword encodes."""
    if controlword & 0x80:
        return 0x80
    if not controlword & 0x02:
        return 0x00
    if not controlword & 0x04:
        return 0x02
    return controlword & 0x0F if controlword & 0x01 else 0x06


FLASH_INDICES = (0x1010, 0x1011, 0x1F50, 0x1F51)  # store, restore defaults, and program download
FLASH_SIGNATURES = (int.from_bytes(b"save", "little"), int.from_bytes(b"load", "little"))


def is_cob_id_object(index: int) -> bool:
    """Whether the object sets the COB-ID of the node's EMCY or SDO frames."""
    return index == 0x1014 or 0x1200 <= index < 0x1300


_ERROR_TEXTS = {
    0x1000: "generic error",
    0x2310: "overcurrent",
    0x3210: "bus overvoltage",
    0x3220: "bus undervoltage",
    0x4210: "overtemperature",
    0x4310: "drive overtemperature",
    0x7121: "motor blocked",
    0x7305: "encoder fault",
    0x8100: "communication error, such as a missing SYNC",
    0x8110: "CAN overrun",
    0x8120: "CAN error passive",
    0x8130: "heartbeat or node guarding lost",
    0x8140: "recovered from bus-off",
    0x8210: "PDO too short",
    0x8220: "PDO too long",
    0x8240: "wrong SYNC length",
    0x8250: "RPDO timeout",
    0x8400: "velocity control error",
    0x8611: "following error",
}
_ERROR_CLASSES = {2: "current", 3: "voltage", 4: "temperature", 5: "hardware", 6: "software", 8: "monitoring"}
_ABORT_TEXTS = {
    0x05030000: "the toggle bit did not alternate",
    0x05040000: "the transfer timed out",
    0x05040001: "the command specifier is unknown",
    0x06010000: "that access is not supported",
    0x06010001: "the object is write-only",
    0x06010002: "the object is read-only",
    0x06020000: "there is no such object",
    0x06040041: "the object cannot be mapped",
    0x06040042: "the PDO would be too long",
    0x06040043: "it conflicts with another parameter",
    0x06070010: "the length is wrong",
    0x06070012: "the value is too long",
    0x06070013: "the value is too short",
    0x06090011: "there is no such subindex",
    0x06090030: "the value is not allowed",
    0x06090031: "the value is too high",
    0x06090032: "the value is too low",
    0x08000000: "general error",
    0x08000020: "the value cannot be stored",
    0x08000021: "the drive is under local control",
    0x08000022: "the drive's state does not allow it",
}
_MODE_NAMES = {
    0: "no mode",
    1: "profile position",
    2: "vl velocity",
    3: "profile velocity",
    4: "profile torque",
    6: "homing",
    7: "interpolated position",
    8: "cyclic position",
    9: "cyclic velocity",
    10: "cyclic torque",
}


def describe_error(code: int) -> str:
    if code & ErrorCode.WRONG_MODE:
        return (
            f"wrong mode: {describe_mode(code >> 8 & 0xFF)} was requested, but {describe_mode(code & 0xFF)} is active"
        )
    if code == ErrorCode.QUICK_STOPPED:
        return "quick stop, which twinrig did not request"
    family = "vendor" if code >> 8 == 0xFF else _ERROR_CLASSES.get(code >> 12, "device")
    return f"{_ERROR_TEXTS.get(code, f'{family} error')} (0x{code:04X})"


def describe_abort(code: int) -> str:
    return f"{_ABORT_TEXTS.get(code, 'unknown abort code')} (abort 0x{code:08X})"


def describe_mode(code: int) -> str:
    return f"{_MODE_NAMES.get(code, 'a vendor mode')} ({code})"


def describe_status(statusword: int) -> str:
    names = {int(status): status.name.lower().replace("_", " ") for status in DriveState}
    return f"{names.get(drive_state_of(statusword), 'an unknown state')} (statusword 0x{statusword:04X})"


def describe_object(key: int) -> str:
    number = f"0x{key >> 8:04X}:{key & 0xFF}"
    return f"{Obj(key).name.lower()} ({number})" if key in list(Obj) else number
