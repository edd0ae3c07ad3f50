"""Run the benchmarks, and print each figure with its baseline. Exits with 1 if a measurement fails."""

import argparse
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    actuator,
    batches,
    calibration,
    cost,
    deadlines,
    deaths,
    gateway,
    instruments,
    long_run,
    rates,
    recording,
    robots,
    scans,
    servos,
    shares,
    soak,
    startup,
    sweep,
)
from benchmarks.figures import HEADER, Figure, MeasurementError
from benchmarks.pacing import at_priority
from benchmarks.workbench import Workbench
from twinrig.runner.executors.scheduling import ENGINE_PRIORITY, HOW_TO_GET_PRIORITY

Line = Figure | str | MeasurementError
Benchmark = Callable[[Workbench], Iterator[Line]]
_DEFAULT: list[Benchmark] = [
    cost.work,
    shares.steps,
    deadlines.busy,
    deadlines.lateness,
    rates.rate,
    deaths.kill,
    deaths.stop,
    startup.startup,
    scans.scan,
    sweep.sweep,
    actuator.procedures,
    actuator.responses,
    actuator.measure,
    cost.drivers,
    cost.axes,
    servos.servos,
    calibration.likelihood,
    batches.batches,
    batches.memory,
    robots.robot_batches,
    robots.robot_ticks,
    robots.onnx_map,
    gateway.gateway,
    instruments.instruments,
    recording.recording,
    long_run.long_run,
]
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in (*_DEFAULT, soak.soak, long_run.eight_hours)}


def describe_computer() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    priority = at_priority(ENGINE_PRIORITY, lambda: os.sched_getparam(0).sched_priority)
    scheduling = f"SCHED_FIFO {priority}" if priority else f"WITHOUT real-time priority. {HOW_TO_GET_PRIORITY}"
    packages = ", ".join(f"{name} {version(name)}" for name in ("twinrig", "numba", "python-can"))
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"Linux {platform.release()}, load {os.getloadavg()[0]:.1f}, {scheduling}\n"
        f"Python {platform.python_version()}, {packages}\n"
        "Unless stated otherwise: 1 kHz, over a pseudo-terminal, against emulators. No hardware is used."
    )


def _lines(benchmark: Benchmark, bench: Workbench) -> Iterator[Line]:
    try:
        yield from benchmark(bench)
    except MeasurementError as error:
        yield error


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    choice = f"any of {', '.join(BENCHMARKS)}; by default, all but soak and eight_hours"
    parser.add_argument("names", nargs="*", metavar="NAME", help=choice)
    parser.add_argument("--quick", action="store_true", help="short runs and few kills, as a smoke test")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from {', '.join(BENCHMARKS)}.")
    print(f"{describe_computer()}\n\n{HEADER}".rstrip(), flush=True)
    start_s, is_complete = time.monotonic(), True
    with tempfile.TemporaryDirectory(prefix="twinrig-benchmarks-") as folder:
        os.environ["TWINRIG_STATE"] = f"{folder}/state"  # separate from the locks and lock-outs of real rigs
        bench = Workbench(Path(folder), arguments.quick)
        for name in arguments.names or [benchmark.__name__ for benchmark in _DEFAULT]:
            print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
            for line in _lines(BENCHMARKS[name], bench):
                if isinstance(line, MeasurementError):
                    line, is_complete = f"NOT MEASURED: {line}", False
                print(line if isinstance(line, Figure) else f"    {line}", flush=True)
    print(f"\nTotal time: {time.monotonic() - start_s:.0f} s.")
    return 0 if is_complete else 1


if __name__ == "__main__":
    sys.exit(main())
