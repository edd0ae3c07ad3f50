"""What encoders and feedback decoders share: poll timers, a command's frame class, and derived feedback."""

from twinrig.loop.axis import Activity, ErrorKind, Feedback
from twinrig.loop.io.frames import FrameClass
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock


class PollTimers(Record):
    """The base of the state of an encoder that polls."""

    ticks: float  # since the last poll
    slow_poll_s: float  # when the next slow poll is due
    slow_polls: float  # how many have been due, for an encoder that polls several things in rotation


def is_poll_due(timers: PollTimers, poll_every: float) -> bool:
    """Count this tick, and return True once in `poll_every` ticks. Pass 1 to poll now and restart the count."""
    timers.ticks += 1
    if timers.ticks < poll_every:
        return False
    timers.ticks = 0.0
    return True


def is_slow_poll_due(timers: PollTimers, period_s: float, clock: Clock) -> bool:
    """Return True, and restart the timer, if `period_s` has passed since it last did."""
    if clock.now_s < timers.slow_poll_s:
        return False
    timers.slow_poll_s = clock.now_s + period_s - 1e-9  # or rounding could make it a tick late
    timers.slow_polls += 1
    return True


def frame_class_of(activity: float) -> int:
    """Return the class of an activity's command. Faults affect only the policy's commands, and never a stop."""
    if activity == Activity.COMMAND:
        return FrameClass.SETPOINT
    return FrameClass.STOP if activity >= Activity.HOLD else FrameClass.SETUP


def store_current(drive: Feedback, current_a: float, torque_constant: float, clock: Clock) -> None:
    """Store a current reading, and the torque that it produces."""
    drive.current, drive.torque, drive.torque_time = current_a, current_a * torque_constant, clock.now_s


def store_error(drive: Feedback, error: int, watchdog_error: int) -> None:
    """Store an error code and its kind. `watchdog_error` is the code of a time-out with no other error."""
    drive.error = error
    drive.cause = ErrorKind.NONE if error == 0 else ErrorKind.WATCHDOG if error == watchdog_error else ErrorKind.FAULT


def stamp_of_pair(stamp_s: float, first_s: float, second_s: float) -> float:
    """Return the time of a sample whose two parts arrive apart. It is new once both have arrived since `stamp_s`."""
    return max(first_s, second_s) if min(first_s, second_s) > stamp_s else stamp_s
