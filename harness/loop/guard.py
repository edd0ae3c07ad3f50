"""The supervisor's guard thread. It is compiled and needs no GIL, so a busy test cannot delay a stop."""

import errno
import os
import signal
from enum import IntEnum

import numpy as np

from twinrig.loop.clock import MONOTONIC, monotonic_ns, set_timespec, wait_until
from twinrig.loop.jit.primitives import (
    LibcFunction,
    address_of,
    call_entry,
    fence,
    kill,
    mutex_clocklock,
    mutex_lock,
    mutex_unlock,
    record_at,
    stack_record,
)
from twinrig.loop.jit.structs import Struct
from twinrig.loop.layout import SUPERVISOR_MUTEX_OFFSET, Header, Phase, Timespec
from twinrig.loop.tick import FOREVER

BEAT_NS = 2_000_000
_KILL_WAIT_NS = 50_000_000
_TIMED_OUT = errno.ETIMEDOUT
_SIGKILL = int(signal.SIGKILL)
_set_scheduler, _NORMAL_POLICY, _PRIORITY = (
    LibcFunction("sched_setscheduler"),
    os.SCHED_OTHER,
    np.dtype([("value", "i4")]),
)


class Guard(Struct):
    """The guard's state. Like the standby instance, it is in private memory, where a faulty block cannot damage it."""

    engine_pid: int
    engine_thread: int
    hang_beats: int
    standby: int  # the standby instance's address
    tick_entry: int
    dismissed: int
    status: int  # an EngineStatus


class EngineStatus(IntEnum):
    ALIVE = 0
    FINISHED = 1
    DIED = 2
    HUNG = 3


def guard_engine(base: int, guard_address: int) -> int:
    """Send the supervisor's heartbeat and monitor the engine. If the engine dies or hangs, run the standby stop."""
    header, guard = record_at(base, Header), record_at(guard_address, Guard)
    mutex_lock(base + SUPERVISOR_MUTEX_OFFSET)
    # Until its first tick the engine has sent nothing, and does not hold its mutex.
    while header.sequence == 0 and not guard.dismissed:
        header.supervisor_beat += 1
        wait_until(monotonic_ns() + BEAT_NS, 0)
    fence()
    guard.status = _watch(header, guard) if header.sequence else EngineStatus.FINISHED
    if guard.status == EngineStatus.HUNG:
        # The engine must be dead before the stop is sent, or it could resume and overwrite the stop.
        kill(guard.engine_pid, _SIGKILL)
        _engine_is_gone(header, _KILL_WAIT_NS)
    if guard.status != EngineStatus.FINISHED:
        _drop_priority(guard.engine_thread)
        call_entry(guard.tick_entry, guard.standby, FOREVER)
    mutex_unlock(base + SUPERVISOR_MUTEX_OFFSET)
    return 0


def _drop_priority(thread: int) -> None:
    """Remove the real-time priority of a dead engine's thread.

    The thread spends milliseconds freeing its memory, which must not delay the kernel's work on the port.
    """
    if thread:
        _set_scheduler(thread, _NORMAL_POLICY, address_of(stack_record(_PRIORITY)))


def _watch(header: Header, guard: Guard) -> int:
    """Wait until the engine finishes, dies or hangs, and return its `EngineStatus`."""
    last_sequence, silent_beats = 0, 0
    while not _engine_is_gone(header, BEAT_NS):
        header.supervisor_beat += 1
        silent_beats = silent_beats + 1 if header.sequence == last_sequence else 0
        last_sequence = header.sequence
        if silent_beats > guard.hang_beats:
            return EngineStatus.HUNG
    return EngineStatus.FINISHED if header.phase == Phase.CLOSED else EngineStatus.DIED


def _engine_is_gone(header: Header, timeout_ns: int) -> bool:
    """Wait up to `timeout_ns` for the engine's mutex to be released, and return whether it was.

    The kernel releases a dead process's robust mutex before it frees its memory, so this is the earliest sign of death.
    """
    deadline = stack_record(Timespec)
    set_timespec(deadline, monotonic_ns() + timeout_ns)
    if mutex_clocklock(address_of(header), MONOTONIC, address_of(deadline)) == _TIMED_OUT:
        return False
    mutex_unlock(address_of(header))
    return True
