"""Lends the other cores to work that holds the GIL, and whose results are files."""

import contextlib
import os
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from twinrig.loop.cores import core_count
from twinrig.loop.orphans import signal_when_parent_dies

_MOST_PROCESSES, _LEAST_ITEMS_EACH = 8, 3


@contextlib.contextmanager
def forked_help(work: Callable[[str], None], items: Sequence[str]) -> Iterator[None]:
    """While the caller goes through the items from the first, forks go through them from the last.

    Nothing waits for a fork or relies on one, so it does no harm if it fails, or finds a lock of another thread taken.
    """
    count = min(core_count(), _MOST_PROCESSES, len(items) // _LEAST_ITEMS_EACH) - 1
    forks: list[int] = []
    try:
        with contextlib.suppress(OSError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about those locks
            for number in range(count):
                if not (process := os.fork()):
                    _help(work, items[::-1][number::count])
                forks.append(process)
        yield
    finally:
        for process in forks:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(process, signal.SIGKILL)
                os.waitpid(process, 0)


def _help(work: Callable[[str], None], items: Sequence[str]) -> NoReturn:
    try:
        signal_when_parent_dies(signal.SIGKILL)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        # It must hold no port or lock of its parent. The numbers stay taken, since objects here still own them.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            os.dup2(nowhere, descriptor)
        for item in items:
            work(item)
    finally:
        os._exit(0)
