"""Shares compiled work among the cores. Threads do, since compiled code holds no GIL.

Keeps a process from outliving its parent.
"""

import ctypes
import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

_SET_PARENT_DEATH_SIGNAL = 1
_prctl = ctypes.CDLL(None).prctl  # looked up now, since that is not safe between a fork and an exec


def core_count() -> int:
    return len(os.sched_getaffinity(0))


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), "twinrig core")


def over_cores(run: Callable[[int, int], None], count: int, worthwhile: bool = True) -> None:
    """Calls `run(first, end)` for shares of `range(count)`."""
    shares = min(core_count(), count) if worthwhile else 1
    edges = [count * share // max(shares, 1) for share in range(shares + 1)]
    own, *others = list(itertools.pairwise(edges)) or [(0, 0)]
    pending = [_pool(os.getpid()).submit(run, *ends) for ends in others]
    try:
        run(*own)
    finally:
        for future in pending:  # their memory is the caller's
            future.result()


def signal_when_parent_dies(number: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, int(number), 0, 0, 0)
