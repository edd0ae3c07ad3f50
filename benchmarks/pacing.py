"""The process that runs a baseline, with the same pacing as the engine's tick.

python -m benchmarks.pacing NAME CHANNEL SECONDS PERIOD_NS [busy] prints a line once it is ready, then figures as JSON.
"""

import json
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import TypeVar

from benchmarks.job import Job
from twinrig.runner.executors import scheduling

PERIOD_NS = 1_000_000
T = TypeVar("T")


def at_priority(priority: int, function: Callable[[], T], *, pinned: bool = True) -> T:
    """Call a function at real-time priority. It gets its own thread, so that nothing else inherits the priority."""

    def call() -> T:
        if scheduling.take_priority(priority) and pinned:
            scheduling.pin(last_core=True)
        return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def keep_busy(duration_s: float) -> None:
    """Do Python arithmetic for a time, as a test might while the loop runs."""
    end_s = time.monotonic() + duration_s
    while time.monotonic() < end_s:
        sum(number * number for number in range(1000))


def pace(tick: Callable[[], None], seconds: float, period_ns: int) -> dict[str, float | list[int]]:
    """Call `tick` periodically, and count the missed ticks as a run does.

    Deadlines are absolute. Each wait sleeps and then spins, and a late tick is not followed by a burst.
    """
    ticks, per_second = round(seconds * 1e9 / period_ns), 10**9 // period_ns
    missed = [min(per_second, ticks - first) for first in range(0, ticks, per_second)]
    spin_ns, origin_ns = scheduling.spin_ns(period_ns), time.monotonic_ns()
    number, work_ns = 0, []
    while number < ticks:
        deadline_ns = origin_ns + number * period_ns
        if (sleep_ns := deadline_ns - spin_ns - time.monotonic_ns()) > 0:
            time.sleep(sleep_ns / 1e9)
        while (woke_ns := time.monotonic_ns()) < deadline_ns:
            pass
        tick()
        ended_ns = time.monotonic_ns()
        number += (woke_ns - deadline_ns) // period_ns + 1
        if number <= ticks and ended_ns <= origin_ns + number * period_ns:
            missed[(number - 1) // per_second] -= 1
        work_ns.append(ended_ns - woke_ns)
    work_us = statistics.median(work_ns) / 1e3
    return {"work_us": work_us, "missed": sum(missed), "missed_by_second": missed, "ran": len(work_ns)}


def main(name: str, channel: str, seconds: str, period_ns: str, busy: str = "") -> None:
    job = Job(int(period_ns) / 1e9)
    tick = import_module(f"benchmarks.baselines.{name}").python_tick(channel, job)
    scheduling.lock_memory()
    print("ready", flush=True)
    if busy:
        threading.Thread(target=keep_busy, args=(float(seconds),), daemon=True).start()
    figures = at_priority(scheduling.ENGINE_PRIORITY, lambda: pace(tick, float(seconds), int(period_ns)))
    print(json.dumps(figures | {"fresh": job.fresh_ticks, "tripped": job.tripped}), flush=True)
    os._exit(0)  # the port is left open, which some libraries would report on a normal exit


if __name__ == "__main__":
    main(*sys.argv[1:])
