"""The instructions, errors and memory table of the STS and SMS series. Signed words are a sign and a magnitude."""

from enum import IntEnum

from twinrig.sdk import Register


class Instruction(IntEnum):
    PING = 0x01
    READ = 0x02
    WRITE = 0x03
    RECOVERY = 0x06
    RESET = 0x0A
    CALIBRATE = 0x0B
    SYNC_READ = 0x82
    SYNC_WRITE = 0x83


class Item(IntEnum):
    """The addresses of the memory table. Those below TORQUE_ENABLE are in the EEPROM."""

    FIRMWARE_MAJOR = 0
    FIRMWARE_MINOR = 1
    MODEL_NUMBER = 3
    ID = 5
    BAUD_RATE = 6
    RETURN_DELAY = 7
    ANSWERS_WRITES = 8
    MIN_POSITION_LIMIT = 9
    MAX_POSITION_LIMIT = 11
    TEMPERATURE_LIMIT = 13
    MAX_TORQUE_LIMIT = 16
    PHASE = 18
    UNLOADING_CONDITION = 19
    P_COEFFICIENT = 21
    D_COEFFICIENT = 22
    I_COEFFICIENT = 23
    PROTECTION_CURRENT = 28
    POSITION_OFFSET = 31
    OPERATING_MODE = 33
    TORQUE_ENABLE = 40
    ACCELERATION = 41
    GOAL_POSITION = 42
    GOAL_DUTY = 44
    GOAL_SPEED = 46
    TORQUE_LIMIT = 48
    LOCK = 55
    PRESENT_POSITION = 56
    PRESENT_SPEED = 58
    PRESENT_LOAD = 60
    PRESENT_VOLTAGE = 62
    PRESENT_TEMPERATURE = 63
    STATUS = 65
    PRESENT_CURRENT = 69


TABLE_BYTES, FACTORY_AREA = 87, 80
_WORDS = (3, 9, 11, 16, 28, 31, 42, 44, 46, 48, 56, 58, 60, 69)
REGISTERS = {
    item.name.lower(): Register(item, "<H" if item in _WORDS else "<B", is_settable=item == Item.ACCELERATION)
    for item in Item
}
FEEDBACK_BYTES = 31  # from TORQUE_ENABLE to the end of PRESENT_CURRENT
SIGN_BIT, LOAD_SIGN_BIT = 15, 10
FULL_DUTY = 1000
AMPERES_PER_COUNT = 0.0065
MODES = {"position": 0, "velocity": 1}
SET_CENTRE = 128  # written to TORQUE_ENABLE, it makes the present position 2048, and saves that
SPEED_IN_COUNTS = 0x04  # a bit of PHASE
ERRORS = {0x01: "voltage", 0x02: "angle sensor", 0x04: "overheating", 0x08: "overcurrent", 0x20: "overload"}
MODELS = {777: "STS3215", 2825: "STS3250", 11272: "SM8512BL"}
