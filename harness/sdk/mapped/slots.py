"""The slots through which the blocks of a mapped drive exchange values with its pages."""

import math
from enum import IntEnum

from twinrig.loop.jit.structs import Record
from twinrig.sdk.messages.packing import RollingCounters


class Slot(IntEnum):
    """Indices of the fields that `Slots` adds to the counters."""

    POSITION = 0
    VELOCITY = 1
    TORQUE = 2
    KP = 3
    KD = 4
    TORQUE_LIMIT = 5
    NEGATIVE_TORQUE_LIMIT = 6
    VELOCITY_LIMIT = 7
    MODE = 8
    ENABLE = 9
    CLEAR = 10
    MEASURED_POSITION = 11
    MEASURED_VELOCITY = 12
    MEASURED_TORQUE = 13
    MEASURED_CURRENT = 14
    MEASURED_TEMPERATURE = 15
    MEASURED_BUS_VOLTAGE = 16
    STATE = 17
    ERROR = 18
    CAUSE = 19
    FLAGS = 20  # bit 0 is the watchdog flag
    CONDITIONS = 21  # a bit for each value that a sequence waits for
    CONTROL = 22  # the first of the raw values that the sequences set


CONTROL_COUNT = 6
# The slots after `Slots` are the decoder's extra signals, and in the emulator its parameter access and identity.
FIRST_OWN_SLOT = int(Slot.CONTROL) + CONTROL_COUNT
PARAMETER_INDEX, PARAMETER_VALUE, FIRST_IDENTITY = range(FIRST_OWN_SLOT, FIRST_OWN_SLOT + 3)
SETPOINTS = {Slot.POSITION, Slot.VELOCITY, Slot.TORQUE, Slot.KP, Slot.KD}
MOTION_SLOTS = {Slot.MEASURED_POSITION, Slot.MEASURED_VELOCITY}
STATUS_SLOTS = {Slot.STATE, Slot.CAUSE, Slot.FLAGS}
ERROR_BITS = 32  # an error code has the error signal in these low bits, and the flags above them


class Slots(RollingCounters):
    """The start of each block's state. The fields are in the order of `Slot`."""

    position: float
    velocity: float
    torque: float
    kp: float
    kd: float
    torque_limit: float
    negative_torque_limit: float
    velocity_limit: float
    mode: float
    enable: float
    clear: float
    measured_position: float = math.nan
    measured_velocity: float = math.nan
    measured_torque: float = math.nan
    measured_current: float = math.nan
    measured_temperature: float = math.nan
    measured_bus_voltage: float = math.nan
    state: float
    error: float
    cause: float  # an ErrorKind
    flags: float
    conditions: float
    control_0: float
    control_1: float
    control_2: float
    control_3: float
    control_4: float
    control_5: float


class Parameters(Record):
    axis: float
    mapped: float  # a bit for each slot that a signal carries
    has_switch: float
    torque_constant: float
    # These apply where no signal carries the limit.
    torque_limit: float
    velocity_limit: float
    # The indices of the last step of each sequence. Step 0 has the values of an idle drive.
    last_enable: float
    last_disable: float
    last_clear: float
    polls_feed_watchdog: float
