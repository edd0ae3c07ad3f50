"""The speed and memory use of batch simulation."""

import math
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import numba
import numpy as np

from benchmarks.figures import Figure, MeasurementError
from benchmarks.workbench import Workbench
from twinrig.loop.threads import core_count
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.study import load_study

_STUDY = "braking-lab"
_REPEATS = 10
# The child prints its own peak memory, because the peak that wait4 reports includes the parent's.
_PRINT_PEAK_MEMORY = """
import atexit, twinrig.cli
atexit.register(lambda: print(open("/proc/self/status").read()))
twinrig.cli.main()
"""


def _clearance(friction: float, latency_s: float) -> float:
    """Simulate the braking lab and its policy in one plain loop, and return the minimum clearance."""
    deceleration, latency_steps = friction * 9.81, math.ceil(latency_s / 1e-3 - 1e-9)
    position, speed, braking_steps, clearance = 0.0, 3.2, 0, 5.5
    for _ in range(8000):
        if braking_steps or speed**2 / (2 * 0.35 * 9.81) + speed * 0.18 + 0.2 >= 5.5 - position:
            braking_steps += 1
        if braking_steps > latency_steps:
            slowing_s = min(1e-3, speed / deceleration)
            position += speed * slowing_s - 0.5 * deceleration * slowing_s**2
            speed = max(speed - deceleration * 1e-3, 0.0)
        else:
            position += speed * 1e-3
        clearance = min(clearance, 5.5 - position)
        if clearance <= 0 and speed > 0.05:
            return clearance - speed * max(latency_steps - braking_steps, 0) * 1e-3 - speed**2 / (2 * deceleration)
        if speed <= 0.01:
            break
    return clearance


_compiled_clearance = numba.njit(_clearance)


@numba.njit
def _fused(values: np.ndarray) -> np.ndarray:
    return np.array([_compiled_clearance(friction, latency_s) for friction, latency_s in values])


def best_times_us(*cases: tuple[Callable[[], object], int], repeats: int = _REPEATS) -> list[float]:
    """Return the best time per episode of each (function, episode count).

    The functions run in turn, because the speed of a virtual machine varies over time.
    """
    times = np.empty((repeats, len(cases)))
    for attempt, index in np.ndindex(times.shape):
        start_s = time.perf_counter()
        cases[index][0]()
        times[attempt, index] = 1e6 * (time.perf_counter() - start_s) / cases[index][1]
    return times.min(axis=0).tolist()


def batches(bench: Workbench) -> Iterator[Figure]:
    """Time per episode of the braking lab, with its check and metrics. Best of ten."""
    study, count = load_study(_STUDY), 2048 if bench.quick else 16_384
    values, numbers = study.envelope.draw(np.random.default_rng(0), count)[1].values, np.arange(count)
    with WorkerPool(workers=1) as one, WorkerPool(workers=2) as two:
        if not np.allclose(one.run(study.job, values, numbers)["check.clear"], _fused(values), atol=1e-9):
            raise MeasurementError("the fused loop does not give the same clearances")
        one_core_us, two_cores_us, fused_us, python_us = best_times_us(
            (lambda: one.run(study.job, values, numbers), count),
            (lambda: two.run(study.job, values, numbers), count),
            (lambda: _fused(values), count),
            (lambda: [_clearance(*row) for row in values[:200].tolist()], 200),
        )
    yield Figure("one core, against plain Python", "µs", one_core_us, python_us, max_ratio=1 / 50)
    yield Figure("one core, against a fused numba loop", "µs", one_core_us, fused_us, max_ratio=3)
    if core_count() < 2:
        raise MeasurementError("there is only one core")
    yield Figure("two cores, against one", "µs", two_cores_us, one_core_us, max_ratio=round(1 / 1.7, 3))


def memory(bench: Workbench) -> Iterator[Figure]:
    """Peak memory of `twinrig map`. Baseline: a tenth of the episodes."""
    few = 20_000 if bench.quick else 100_000
    yield Figure(f"{10 * few} episodes, against {few}", "MB", _peak_mb(bench, 10 * few), _peak_mb(bench, few), 1.1)


def _peak_mb(bench: Workbench, draws: int) -> float:
    command = [sys.executable, "-c", _PRINT_PEAK_MEMORY, "map", _STUDY, "--set", f"effort.draws={draws}"]
    done = subprocess.run([*command, "--out", str(bench.new_folder())], capture_output=True, text=True)
    if done.returncode not in (0, 1) or not (peak := re.search(r"VmHWM:\s*(\d+) kB", done.stdout)):
        raise MeasurementError(f"twinrig map exited with {done.returncode}: {done.stderr.strip()}")
    return int(peak[1]) / 1024
