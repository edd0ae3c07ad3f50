"""Sees that a test's processes end. This does not depend on the test's good will, nor on the campaign being alive."""

import contextlib
import math
import os
import resource
import signal
import time
from pathlib import Path
from typing import NoReturn

from twinrig.loop.threads import signal_when_parent_dies

_POLL_S = 0.02
_SPARE_S = 5.0


def longest_ending_s(grace_s: float) -> float:
    """The test has its grace, and then so has whatever it left behind."""
    return 2 * grace_s + _SPARE_S


def end_with(parent: int) -> None:
    """This process gets SIGTERM when its parent dies."""
    signal_when_parent_dies(signal.SIGTERM)
    if os.getppid() != parent:
        os._exit(1)


def go_on_minded(answer: Path, grace_s: float) -> None:
    """Returns in a new process. The calling one, which leads a session, minds it and then ends as it did."""
    minder = os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until it can be passed on
    if worker := os.fork():
        status = _wait_for(worker, answer, grace_s)
        end_session(minder, grace_s)
        _exit_with(status)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    end_with(minder)


def _wait_for(worker: int, answer: Path, grace_s: float) -> int:
    deadline_s, was_cut = math.inf, False

    def pass_on(*_: object) -> None:
        nonlocal deadline_s, was_cut
        if deadline_s == math.inf:
            deadline_s, was_cut = time.monotonic() + grace_s, not answer.exists()
            os.kill(worker, signal.SIGTERM)

    signal.signal(signal.SIGTERM, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    while not os.waitid(os.P_PID, worker, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if time.monotonic() > deadline_s:
            os.kill(worker, signal.SIGKILL)  # its engine notices, and stops the motors
        time.sleep(_POLL_S)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if was_cut:  # a test that catches its interruption goes on to pass
        with contextlib.suppress(OSError):
            answer.unlink()
    return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])


def _exit_with(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def end_session(leader: int, grace_s: float) -> None:
    """All but its leader. Engines and a rig's actions have sessions of their own, and finish their stop."""
    for number, patience_s in ((signal.SIGTERM, grace_s), (signal.SIGKILL, 1.0)):
        deadline_s, told = time.monotonic() + patience_s, set[int]()
        while (members := _members_of(leader)) and time.monotonic() < deadline_s:
            for pid in members - told:
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
            told |= members
            time.sleep(_POLL_S)
        if not members:
            return


def _members_of(leader: int) -> set[int]:
    members = set()
    for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        with contextlib.suppress(OSError):
            if pid != leader and os.getsid(pid) == leader and not _is_zombie(pid):
                members.add(pid)
    return members


def _is_zombie(pid: int) -> bool:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
