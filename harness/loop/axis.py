"""What passes between the harness and a driver's blocks. All values are SI, with radians and degrees Celsius.

A driver works at the drive's own shaft and origin. The harness applies the gear ratio and the direction.
"""

from enum import IntEnum


class Mode(IntEnum):
    NONE = 0
    TORQUE = 1
    VELOCITY = 2
    POSITION = 3
    IMPEDANCE = 4


class State(IntEnum):
    UNKNOWN = 0
    IDLE = 1  # makes no torque
    ENABLED = 2
    BUSY = 3  # calibrating, say: powered, and not following commands


class ErrorKind(IntEnum):
    """The kind of a drive's error."""

    NONE = 0
    WATCHDOG = 1  # and nothing else
    FAULT = 2


class Activity(IntEnum):
    """What a driver's `encode` block must send in this tick."""

    SILENT = 0  # nothing at all
    POLL = 1  # read-only queries
    KEEPALIVE = 2  # polls, and whatever feeds the watchdog without enabling the drive
    ZERO_TORQUE = 3  # polls and a setpoint of zero torque; the drive is, or is about to be, enabled
    COMMAND = 4  # polls and the command
    HOLD = 5  # polls and the command, which keeps a load still; as a stop frame, and never enabling the drive
    BRAKE = 6  # polls and a command to slow down within `torque_limit`, which must never enable the drive either
    DISABLE = 7  # polls, zeroed setpoints and the request to make no torque


# Written by `decode_feedback`, which may read the `sent_` rows. It writes `temperature` and `bus_voltage` only in a
# tick that brings them. A value is NaN until it is first reported, and stays NaN if the drive lacks it.
# Each `*_time` is `clock.now_s` when that part was last decoded. `reboots` counts restarts that the drive announced.
# On a link with a port it is called once for each frame, with `clock.now_s` set to the frame's arrival.
MEASURED = {
    "position": "rad",
    "velocity": "rad/s",
    "torque": "N*m",
    "current": "A",
    "temperature": "degC",
    "bus_voltage": "V",
}
STAMPS = ("motion_time", "torque_time", "status_time")
FEEDBACK = (*MEASURED, "state", "error", "cause", "reboots", *STAMPS)
NEVER = float("-inf")
TABLE_COUNT = 3  # the most tables that a decoder may take after its queue of frames

SETPOINT = {"position": "rad", "velocity": "rad/s", "torque": "N*m", "kp": "N*m/rad", "kd": "N*m*s/rad"}
DRIVE_LIMITS = {"torque_limit": "N*m", "velocity_limit": "rad/s"}
LIMIT_ROUNDING = 1.0 + 1e-4  # a value on the wire may be this many times a limit, and still count as within it
COMMAND = ("mode", *SETPOINT, *DRIVE_LIMITS)

# Written by `decode_commands`, from the frames that reached the wire. `fed_time` is when one last fed the watchdog.
SENT = (*COMMAND, "enabled", "fed_time")

# What `encode` may read. The `sent_` rows let it repeat a change of mode or limit until that has left the port.
# While `keeps_limits` is 1 the drive's own limits are not known, and it must write none that the drive would store.
ENCODER_INPUTS = (
    "activity",
    "keeps_limits",
    *COMMAND,
    *(f"sent_{name}" for name in SENT),
    *(f"drive_{name}" for name in FEEDBACK),
)

# An emulator's firmware reads its motor, and writes what the motor is asked for. While `booting` it must go back to
# its power-on state; no frame then reaches or leaves it. It sets `restart` to reboot itself, and counts as
# `forbidden_frames` those that would save, erase or re-address. Its positions count from `origin`, which it may move.
MOTOR = ("position", "velocity", "torque", "temperature")
FIRMWARE_INPUTS = (*MOTOR, "bus_voltage", "booting", "injected_fault")
FIRMWARE_OUTPUTS = (*COMMAND, "enabled", "origin", "restart", "watchdog_trips", "forbidden_frames")
