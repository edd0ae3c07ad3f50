"""The records that the harness exchanges with a driver's blocks. Values are SI, with radians and degrees Celsius.

A driver works at the drive's own shaft and origin. The harness applies the gear ratio and the direction.
"""

from enum import IntEnum
from typing import Annotated

from twinrig.loop.jit.structs import Record, names_of, units_of


class Mode(IntEnum):
    """A drive's control mode."""

    NONE = 0
    TORQUE = 1
    VELOCITY = 2
    POSITION = 3
    IMPEDANCE = 4


class State(IntEnum):
    """A drive's power state."""

    UNKNOWN = 0
    IDLE = 1  # produces no torque
    ENABLED = 2
    BUSY = 3  # powered but not following commands, for example while calibrating


class ErrorKind(IntEnum):
    """The kind of a drive's error."""

    NONE = 0
    WATCHDOG = 1  # the watchdog expired, and there is no other error
    FAULT = 2


class Activity(IntEnum):
    """The frames that a driver's `encode` block must send in this tick."""

    SILENT = 0  # nothing at all
    POLL = 1  # read-only queries
    KEEPALIVE = 2  # polls, and whatever feeds the watchdog without enabling the drive
    ZERO_TORQUE = 3  # polls and a setpoint of zero torque; the drive is, or is about to be, enabled
    COMMAND = 4  # polls and the command
    HOLD = 5  # polls and a command that holds a load still; sent as a stop frame, and never enabling the drive
    BRAKE = 6  # polls and a command to slow down within `torque_limit`, which must never enable the drive either
    DISABLE = 7  # polls, zeroed setpoints and the request to disable the drive


class Measured(Record):
    """A drive's measurements. Each is NaN until it is first received, and stays NaN if the drive does not report it."""

    position: Annotated[float, "rad"]
    velocity: Annotated[float, "rad/s"]
    torque: Annotated[float, "N*m"]
    current: Annotated[float, "A"]
    temperature: Annotated[float, "degC"]
    bus_voltage: Annotated[float, "V"]


class Feedback(Measured):
    """The outputs of `decode_feedback`, which may read `SentInputs`.

    The decoder writes `temperature` and `bus_voltage` only in a tick in which it receives them. On a link with a port
    it is called once for each frame, with `clock.now_s` set to the frame's arrival time.
    """

    state: float
    error: float
    cause: float  # an ErrorKind
    reboots: float  # restarts that the drive has reported
    status_bits: float  # any further status that the driver's own encoder needs
    # `clock.now_s` when each part was last decoded.
    motion_time: float
    torque_time: float
    status_time: float


class Setpoint(Record):
    position: Annotated[float, "rad"]
    velocity: Annotated[float, "rad/s"]
    torque: Annotated[float, "N*m"]
    kp: Annotated[float, "N*m/rad"]
    kd: Annotated[float, "N*m*s/rad"]


class DriveLimits(Record):
    torque_limit: Annotated[float, "N*m"]
    velocity_limit: Annotated[float, "rad/s"]


class ControlMode(Record):
    mode: float


class Command(ControlMode, Setpoint, DriveLimits):
    """The complete command to a drive in one tick."""


class Sent(Command):
    """The outputs of `decode_commands`: the command as decoded from the frames that were actually sent."""

    enabled: float
    fed_time: float  # when a frame last fed the watchdog


class SentInputs(Record):
    """`Sent` as inputs, with which an encoder can repeat a change of mode or limit until it has been sent."""

    sent_mode: float
    sent_position: float
    sent_velocity: float
    sent_torque: float
    sent_kp: float
    sent_kd: float
    sent_torque_limit: float
    sent_velocity_limit: float
    sent_enabled: float
    sent_fed_time: float


class EncoderInputs(Command, SentInputs):
    """The inputs of `encode`. The `drive_` fields are the latest `Feedback`."""

    activity: float
    keeps_limits: float  # 1 while the drive's own limits are unknown: do not write any limit that it would store
    drive_position: float
    drive_velocity: float
    drive_torque: float
    drive_current: float
    drive_temperature: float
    drive_bus_voltage: float
    drive_state: float
    drive_error: float
    drive_cause: float
    drive_reboots: float
    drive_status_bits: float
    drive_motion_time: float
    drive_torque_time: float
    drive_status_time: float


class MotorState(Record):
    position: float
    velocity: float
    torque: float
    temperature: float


class FirmwareInputs(MotorState):
    """The inputs of an emulator's firmware."""

    bus_voltage: float
    booting: float  # while 1, the firmware must reset to its power-on state, and it receives and sends no frames
    injected_fault: float


class FirmwareOutputs(Command):
    """The outputs of an emulator's firmware: the command to the motor, and counters."""

    enabled: float
    origin: float  # the zero of the firmware's positions, which the firmware may move
    restart: float  # set to 1 to reboot
    watchdog_trips: float
    forbidden_frames: float  # frames that would save, erase or re-address


MEASURED, SETPOINT, DRIVE_LIMITS = units_of(Measured), units_of(Setpoint), units_of(DriveLimits)
FEEDBACK, COMMAND, SENT, MOTOR = names_of(Feedback), names_of(Command), names_of(Sent), names_of(MotorState)
FIRMWARE_INPUTS = names_of(FirmwareInputs)
SENSED = ("position", "velocity", "torque", "current")  # the feedback that a sensor fault can alter
STAMPS = ("motion_time", "torque_time", "status_time")
NEVER = float("-inf")
TABLE_COUNT = 3  # the maximum number of tables that a decoder may take after its frame queue
LIMIT_ROUNDING = 1.0 + 1e-4  # an encoded value may exceed a limit by this factor, and still count as within it


def seen_signal(signal: str) -> str:
    """Return the name of a signal's copy after sensor faults."""
    return signal.replace(".", ".seen.", 1)


def original_signal(signal: str) -> str:
    """Undo `seen_signal`. Any other name stands for itself."""
    return signal.replace(".seen.", ".", 1)
