"""Helpers for parallel work: a thread pool for compiled code, which holds no GIL, and clean-up of child processes."""

import ctypes
import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

_SET_PARENT_DEATH_SIGNAL = 1
_prctl = ctypes.CDLL(None).prctl  # looked up on import, since a lookup is unsafe between fork and exec


def core_count() -> int:
    return len(os.sched_getaffinity(0))


@cache
def _pool(_pid: int) -> ThreadPoolExecutor:
    """Return this process's pool. It is cached by process id, because threads do not survive a fork."""
    return ThreadPoolExecutor(core_count(), "twinrig core")


def over_cores(run: Callable[[int, int], None], count: int, worthwhile: bool = True) -> None:
    """Split `range(count)` among the cores, and call `run(first, end)` for each part."""
    parts = min(core_count(), count) if worthwhile else 1
    edges = [count * part // max(parts, 1) for part in range(parts + 1)]
    own, *others = list(itertools.pairwise(edges)) or [(0, 0)]
    pending = [_pool(os.getpid()).submit(run, *bounds) for bounds in others]
    try:
        run(*own)
    finally:
        for future in pending:  # always wait, since the threads use the caller's memory
            future.result()


def signal_when_parent_dies(number: int) -> None:
    """Ask the kernel to send this process a signal when its parent dies."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, int(number), 0, 0, 0)
