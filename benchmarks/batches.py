"""How fast episodes are simulated for a map."""

import math
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import numba
import numpy as np

from benchmarks.figures import Figure, Unmeasured
from benchmarks.workbench import Workbench
from twinrig.loop.threads import core_count
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.study import load_study

_STUDY = "braking-lab"
_TRIES = 10
# The peak that wait4 reports is at least that of the process which forked.
_TELLING_PEAK = """
import atexit, twinrig.cli
atexit.register(lambda: print(open("/proc/self/status").read()))
twinrig.cli.main()
"""


def _clearance(friction: float, latency_s: float) -> float:
    """The braking lab and its policy, in one loop that does nothing else."""
    deceleration, waiting = friction * 9.81, math.ceil(latency_s / 1e-3 - 1e-9)
    position, speed, braked, least = 0.0, 3.2, 0, 5.5
    for _ in range(8000):
        if braked or speed**2 / (2 * 0.35 * 9.81) + speed * 0.18 + 0.2 >= 5.5 - position:
            braked += 1
        if braked > waiting:
            slowing_s = min(1e-3, speed / deceleration)
            position += speed * slowing_s - 0.5 * deceleration * slowing_s**2
            speed = max(speed - deceleration * 1e-3, 0.0)
        else:
            position += speed * 1e-3
        least = min(least, 5.5 - position)
        if least <= 0 and speed > 0.05:
            return least - speed * max(waiting - braked, 0) * 1e-3 - speed**2 / (2 * deceleration)
        if speed <= 0.01:
            break
    return least


_compiled_clearance = numba.njit(_clearance)


@numba.njit
def _fused(values: np.ndarray) -> np.ndarray:
    return np.array([_compiled_clearance(friction, latency_s) for friction, latency_s in values])


def _quickest_us(*works: tuple[Callable[[], object], int]) -> list[float]:
    """For each work and its count of episodes. They take turns, since a virtual machine's speed comes and goes."""
    times = np.empty((_TRIES, len(works)))
    for attempt, place in np.ndindex(times.shape):
        began_s = time.perf_counter()
        works[place][0]()
        times[attempt, place] = 1e6 * (time.perf_counter() - began_s) / works[place][1]
    return times.min(axis=0).tolist()


def batches(bench: Workbench) -> Iterator[Figure]:
    """The time for an episode of the braking lab, with its check and metrics. The quickest of ten tries."""
    study, count = load_study(_STUDY), 2048 if bench.quick else 16_384
    values, numbers = study.envelope.draw(np.random.default_rng(0), count)[1].values, np.arange(count)
    with WorkerPool(workers=1) as one, WorkerPool(workers=2) as two:
        if not np.allclose(one.run(study.job, values, numbers)["check.clear"], _fused(values), atol=1e-9):
            raise Unmeasured("the fused loop does not give the same clearances")
        alone_us, shared_us, fused_us, python_us = _quickest_us(
            (lambda: one.run(study.job, values, numbers), count),
            (lambda: two.run(study.job, values, numbers), count),
            (lambda: _fused(values), count),
            (lambda: [_clearance(*row) for row in values[:200].tolist()], 200),
        )
    yield Figure("one core, against plain Python", "µs", alone_us, python_us, most_ratio=1 / 50)
    yield Figure("one core, against a fused numba loop", "µs", alone_us, fused_us, most_ratio=3)
    if core_count() < 2:
        raise Unmeasured("there is only one core")
    yield Figure("two cores, against one", "µs", shared_us, alone_us, most_ratio=round(1 / 1.7, 3))


def memory(bench: Workbench) -> Iterator[Figure]:
    """The most that `twinrig map` holds, with ten times the episodes."""
    few = 20_000 if bench.quick else 100_000
    yield Figure(f"{10 * few} episodes, against {few}", "MB", _peak_mb(bench, 10 * few), _peak_mb(bench, few), 1.1)


def _peak_mb(bench: Workbench, draws: int) -> float:
    command = [sys.executable, "-c", _TELLING_PEAK, "map", _STUDY, "--set", f"effort.draws={draws}"]
    done = subprocess.run([*command, "--out", str(bench.new_folder())], capture_output=True, text=True)
    if done.returncode not in (0, 1) or not (peak := re.search(r"VmHWM:\s*(\d+) kB", done.stdout)):
        raise Unmeasured(f"twinrig map exited with {done.returncode}: {done.stderr.strip()}")
    return int(peak[1]) / 1024
