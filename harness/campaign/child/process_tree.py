"""Supervises a test's processes, so that they end even if the test ignores signals or the campaign is killed."""

import contextlib
import math
import os
import resource
import signal
import time
from pathlib import Path
from typing import NoReturn

import psutil

from twinrig.loop.threads import signal_when_parent_dies

_POLL_S = 0.02
_MARGIN_S = 5.0


def max_shutdown_s(grace_s: float) -> float:
    """Return the longest shutdown: one grace period for the test, and one for the processes that it left."""
    return 2 * grace_s + _MARGIN_S


def command_line_of(pid: int) -> str:
    """Return a process's command line, which is empty if the process has ended."""
    try:
        return " ".join(psutil.Process(pid).cmdline())
    except psutil.Error:
        return ""


def terminate_with_parent(parent_pid: int) -> None:
    """Have this process receive SIGTERM when its parent ends. Exits at once if that has already happened."""
    signal_when_parent_dies(signal.SIGTERM)
    if os.getppid() != parent_pid:
        os._exit(1)


def fork_supervised(reply_file: Path, grace_s: float) -> None:
    """Fork, and return in the child. The parent, a session leader, supervises it and exits with its status."""
    supervisor_pid = os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until it can be forwarded
    if child_pid := os.fork():
        status = _supervise(child_pid, reply_file, grace_s)
        terminate_session(supervisor_pid, grace_s)
        _exit_with(status)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    terminate_with_parent(supervisor_pid)


def _supervise(child_pid: int, reply_file: Path, grace_s: float) -> int:
    """Wait for the child, and return its exit code. SIGTERM is forwarded, and followed by SIGKILL if need be."""
    deadline_s, was_interrupted = math.inf, False

    def forward_sigterm(*_: object) -> None:
        nonlocal deadline_s, was_interrupted
        if deadline_s == math.inf:
            deadline_s, was_interrupted = time.monotonic() + grace_s, not reply_file.exists()
            os.kill(child_pid, signal.SIGTERM)

    signal.signal(signal.SIGTERM, forward_sigterm)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    while not os.waitid(os.P_PID, child_pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if time.monotonic() > deadline_s:
            os.kill(child_pid, signal.SIGKILL)  # its engine process detects this, and stops the motors
        time.sleep(_POLL_S)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if was_interrupted:  # a test that catches the interruption would otherwise be reported as passed
        with contextlib.suppress(OSError):
            reply_file.unlink()
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])


def _exit_with(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # the handler of SIGKILL cannot be set
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def terminate_session(leader_pid: int, grace_s: float) -> None:
    """End every process of a session except its leader.

    Engine processes and a rig's actions have sessions of their own, so they can finish stopping the motors.
    """
    for signal_number, timeout_s in ((signal.SIGTERM, grace_s), (signal.SIGKILL, 1.0)):
        deadline_s, signalled = time.monotonic() + timeout_s, set[psutil.Process]()
        while (members := _session_members(leader_pid)) and time.monotonic() < deadline_s:
            for process in members - signalled:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal_number)
            signalled |= members
            time.sleep(_POLL_S)
        if not members:
            return


def _session_members(leader_pid: int) -> set[psutil.Process]:
    """Return a session's live processes. Unlike a list of descendants, this includes those whose parent has ended."""
    members = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid != leader_pid and os.getsid(pid) == leader_pid:
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    members.add(process)
    return members
