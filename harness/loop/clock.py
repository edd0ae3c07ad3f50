"""The monotonic clock, for compiled code."""

import errno
import time

from twinrig.loop.jit.primitives import address_of, clock_gettime, clock_nanosleep, stack_record
from twinrig.loop.layout import Timespec

MONOTONIC = time.CLOCK_MONOTONIC
_ABSOLUTE = 1
_INTERRUPTED = errno.EINTR
NS_PER_S = 1_000_000_000


def monotonic_ns() -> int:
    now = stack_record(Timespec)
    clock_gettime(MONOTONIC, address_of(now))
    return int(now.seconds * NS_PER_S + now.nanoseconds)


def set_timespec(timespec: Timespec, time_ns: int) -> None:
    timespec.seconds = time_ns // NS_PER_S
    timespec.nanoseconds = time_ns % NS_PER_S


def wait_until(deadline_ns: int, spin_ns: int) -> int:
    """Wait for a deadline, and return the time. Sleeping wakes up late, so the last `spin_ns` are a busy wait."""
    now_ns = monotonic_ns()
    if now_ns < deadline_ns - spin_ns:
        wake = stack_record(Timespec)
        set_timespec(wake, deadline_ns - spin_ns)
        while clock_nanosleep(MONOTONIC, _ABSOLUTE, address_of(wake), 0) == _INTERRUPTED:
            pass
    while now_ns < deadline_ns:
        now_ns = monotonic_ns()
    return now_ns
