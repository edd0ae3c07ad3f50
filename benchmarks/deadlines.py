"""Missed ticks and start latency."""

import shutil
import subprocess
from collections.abc import Iterator

import numpy as np

from benchmarks.figures import Figure, MeasurementError
from benchmarks.pacing import PERIOD_NS
from benchmarks.workbench import Workbench, emulated_drive, rig_tree, time_baseline
from twinrig.record.events import EngineLaunched
from twinrig.runner.executors import scheduling


def busy(bench: Workbench) -> Iterator[Figure]:
    """Missed ticks beside a busy Python thread in the user's process. Baseline: the python-can loop."""
    rig_file, duration_s = bench.write(".rig.yaml", rig_tree()), bench.seconds(5)
    timing = bench.run(rig_file, duration_s, busy=True).evaluation.timing
    python = time_baseline("odrive", rig_file, duration_s, busy=True)
    yield Figure(f"missed, of {timing.ticks} ticks", "", timing.missed, python.missed, max_ratio=0.01)


def lateness(bench: Workbench) -> Iterator[Figure | str]:
    """Start latency of a tick. Baseline: cyclictest at the same period, priority and core, beside an idle emulator."""
    rig_file = bench.write(".rig.yaml", rig_tree())
    run = bench.run(rig_file, bench.seconds(10))
    twinrig_us, (launched,) = 1e6 * run["tick.late"], run.record.events_of(EngineLaunched)
    yield f"twinrig wakes {scheduling.spin_ns(PERIOD_NS) // 1000} us early and spins; cyclictest only sleeps"
    try:
        with emulated_drive(rig_file):
            cyclictest_us = _cyclictest_us(len(twinrig_us), launched.core if launched.realtime_priority else None)
    except MeasurementError as error:
        raise MeasurementError(f"{error}. twinrig alone: {np.percentile(twinrig_us, 99):.2f} us at p99") from error
    for name, rank, max_ratio in (("median", 50, None), ("p99", 99, 1), ("worst", 100, None)):
        yield Figure(
            name, "us", float(np.percentile(twinrig_us, rank)), float(np.percentile(cyclictest_us, rank)), max_ratio
        )


def _cyclictest_us(loops: int, core: int | None) -> list[float]:
    """Run cyclictest, at normal priority if `core` is None, and return each latency.

    --default-system stops it from tuning the computer, because twinrig does no such tuning.
    """
    if not (program := shutil.which("cyclictest")):
        raise MeasurementError("cyclictest is not installed; it is in the package rt-tests")
    command = [
        program,
        "--default-system",
        "--verbose",
        "--nsecs",
        f"--interval={PERIOD_NS // 1000}",
        f"--loops={loops}",
    ]
    if core is not None:
        command += ["--mlockall", f"--priority={scheduling.ENGINE_PRIORITY}", f"--affinity={core}"]
    done = subprocess.run(command, capture_output=True, text=True)
    rows = [line.split(":") for line in done.stdout.splitlines()]  # thread, loop, nanoseconds
    late_us = [int(row[2]) / 1e3 for row in rows if len(row) == 3 and all(cell.strip().isdigit() for cell in row)]
    if done.returncode or not late_us:
        raise MeasurementError(f"cyclictest failed: {' '.join(done.stderr.split())}")
    return late_us
