"""Requests real-time priority, a pinned core and locked memory from the kernel."""

import contextlib
import ctypes
import os
import resource

GUARD_PRIORITY, ENGINE_PRIORITY, EMULATOR_PRIORITY = 85, 80, 75
HOW_TO_GET_PRIORITY = (
    "Put `USER - rtprio 90` and `USER - memlock unlimited` in /etc/security/limits.d/twinrig.conf and log in again; "
    "in a systemd unit, LimitRTPRIO=90 and LimitMEMLOCK=infinity."
)
_SET_TIMER_SLACK = 29
_LOCK_PRESENT_PAGES = 1 | 4  # MCL_CURRENT | MCL_ONFAULT
_MAX_SPIN_NS = 150_000


def take_priority(priority: int) -> bool:
    """Give the calling thread real-time priority. Under a lower rtprio limit, the three levels keep their order."""
    ctypes.CDLL(None).prctl(_SET_TIMER_SLACK, 1, 0, 0, 0)
    allowed = resource.getrlimit(resource.RLIMIT_RTPRIO)[0]
    for level in (priority, max(allowed - (GUARD_PRIORITY - priority), 1)):
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(level))
            return True
    return False


def pin(last_core: bool) -> int | None:
    """Pin the calling thread to the last core that it may use, or to the first."""
    cores = sorted(os.sched_getaffinity(0))
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, {cores[-1 if last_core else 0]})
        return cores[-1 if last_core else 0]
    return None


def lock_memory() -> bool:
    return bool(ctypes.CDLL(None).mlockall(_LOCK_PRESENT_PAGES) == 0)


def may_lock_memory() -> bool:
    return os.geteuid() == 0 or resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY


def spin_ns(period_ns: int) -> int:
    """Return how long to busy-wait before a tick. The kernel throttles a thread that spins much more than this."""
    return min(_MAX_SPIN_NS, period_ns // 5)
