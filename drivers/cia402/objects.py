"""The numbers of CiA 301 and CiA 402. An object's key is index << 8 | subindex."""

from enum import IntEnum

EMULATOR_NAME = "twinrig emulator"
PROFILE = 402
SDO_BYTES = 8
PDO_OFF = 1 << 31
PDO_ID_MASK = 0x3FFFFFFF  # the CAN id, and the bit that makes it an extended one
EVERY_SYNC, LAST_SYNCHRONOUS_TYPE = 1, 240
RPDO_SETTINGS, TPDO_SETTINGS, MAPPING_OFFSET = 0x1400, 0x1800, 0x200
PDOS_EACH_WAY = 4
PDO_INDICES = range(RPDO_SETTINGS, 0x1C00)
MODE_CODE_SUM = 11  # cyclic torque is 10, velocity 9 and position 8; `Mode` counts them 1, 2, 3
FAULT_BIT = 0x08
EMCY_ID = 0x080  # plus the node id
LSS_ID = 0x7E5  # of the service that sets node ids and bit rates
NEXT_SEGMENT, LAST_SEGMENT = 0x60, 0x01  # an SDO request, and a flag of its answer


class Id(IntEnum):
    """All but the first two are followed by the node id."""

    NMT = 0x000
    SYNC = 0x080
    TPDO = 0x180
    RPDO = 0x200
    SDO_REPLY = 0x580
    SDO_REQUEST = 0x600
    HEARTBEAT = 0x700


class Nmt(IntEnum):
    START = 0x01
    STOP = 0x02
    PRE_OPERATIONAL = 0x80
    RESET_NODE = 0x81
    RESET_COMMUNICATION = 0x82


class NodeState(IntEnum):
    BOOT_UP = 0x00
    STOPPED = 0x04
    OPERATIONAL = 0x05
    PRE_OPERATIONAL = 0x7F


class Sdo(IntEnum):
    """The top three bits of an SDO's first byte, and the flags below them."""

    KIND = 0xE0
    SEGMENT = 0x00
    WRITE = 0x20
    READ = 0x40  # and its answer
    WRITTEN = 0x60
    ABORT = 0x80
    TOGGLE = 0x10
    EXPEDITED = 0x02
    SIZED = 0x01


class Obj(IntEnum):
    DEVICE_TYPE = 0x100000
    ERROR_REGISTER = 0x100100
    SYNC_ID = 0x100500
    SYNC_PERIOD = 0x100600
    DEVICE_NAME = 0x100800
    SOFTWARE_VERSION = 0x100A00
    STORE = 0x101001
    RESTORE = 0x101101
    WATCHED_HEARTBEATS = 0x101600  # their number
    WATCHED_HEARTBEAT = 0x101601
    HEARTBEAT_PERIOD = 0x101700
    VENDOR = 0x101801
    PRODUCT = 0x101802
    REVISION = 0x101803
    SERIAL_NUMBER = 0x101804
    SYNC_OVERFLOW = 0x101900
    ERROR_BEHAVIOUR = 0x102901
    ON_LOST_CONNECTION = 0x600700
    ERROR_CODE = 0x603F00
    CONTROLWORD = 0x604000
    STATUSWORD = 0x604100
    QUICK_STOP_OPTION = 0x605A00
    MODE = 0x606000
    MODE_DISPLAY = 0x606100
    POSITION_ACTUAL = 0x606400
    FOLLOWING_WINDOW = 0x606500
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
    QUICK_STOP_RAMP = 0x608500
    ENCODER_COUNTS = 0x608F01
    ENCODER_TURNS = 0x608F02
    POSITION_OFFSET = 0x60B000
    VELOCITY_OFFSET = 0x60B100
    TORQUE_OFFSET = 0x60B200
    CYCLE_TIME = 0x60C201
    CYCLE_EXPONENT = 0x60C202
    TARGET_VELOCITY = 0x60FF00
    SUPPORTED_MODES = 0x650200


# What the tick can put in an RPDO and take from a TPDO, with sizes in bytes.
COMMANDS = {
    Obj.CONTROLWORD: 2,
    Obj.MODE: 1,
    Obj.TARGET_TORQUE: 2,
    Obj.TARGET_VELOCITY: 4,
    Obj.TARGET_POSITION: 4,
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
SIGNED = frozenset(
    {
        *(Obj.MODE, Obj.TARGET_TORQUE, Obj.TARGET_VELOCITY, Obj.TARGET_POSITION, Obj.TORQUE_OFFSET),
        *(Obj.MODE_DISPLAY, Obj.TORQUE_ACTUAL, Obj.VELOCITY_ACTUAL, Obj.POSITION_ACTUAL, Obj.CURRENT_ACTUAL),
        *(Obj.VELOCITY_OFFSET, Obj.ON_LOST_CONNECTION, Obj.QUICK_STOP_OPTION, Obj.CYCLE_EXPONENT),
    }
)


class Word(IntEnum):
    DISABLE_VOLTAGE = 0x00
    QUICK_STOP = 0x02
    SHUTDOWN = 0x06
    SWITCH_ON = 0x07
    ENABLE = 0x0F
    FAULT_RESET = 0x80


class Status(IntEnum):
    NOT_READY = 0x00
    SWITCH_ON_DISABLED = 0x40
    READY_TO_SWITCH_ON = 0x21
    SWITCHED_ON = 0x23
    OPERATION_ENABLED = 0x27
    QUICK_STOP_ACTIVE = 0x07
    FAULT_REACTION_ACTIVE = 0x0F
    FAULT = 0x08


class Error(IntEnum):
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
    # Found by the host, and so beyond the 16 bits of a drive's codes.
    QUICK_STOPPED = 0x10000
    WRONG_MODE = 0x20000  # | asked << 8 | actual


class Abort(IntEnum):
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


def status_of(statusword: int) -> int:
    """A value of `Status`, unless the word is malformed. Bit 5 counts only in the four states that have bit 0."""
    return statusword & (0x6F if statusword & 0x09 == 0x01 else 0x4F)


def word_of(controlword: int) -> int:
    """The value of `Word` that it amounts to."""
    if controlword & 0x80:
        return 0x80
    if not controlword & 0x02:
        return 0x00
    if not controlword & 0x04:
        return 0x02
    return controlword & 0x0F if controlword & 0x01 else 0x06


FLASH_INDICES = (0x1010, 0x1011, 0x1F50, 0x1F51)  # store, restore defaults, and program download
FLASH_SIGNATURES = (int.from_bytes(b"save", "little"), int.from_bytes(b"load", "little"))


def is_address(index: int) -> bool:
    """Whether the object sets the id of its EMCY or its SDO frames."""
    return index == 0x1014 or 0x1200 <= index < 0x1300
