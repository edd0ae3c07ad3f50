"""The time until a run starts."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, MeasurementError
from benchmarks.workbench import Workbench, baseline_process, emulated_drive, next_line, rig_tree
from twinrig.analysis.run import open_run
from twinrig.record.reader import RunFolder

_POLL_S = 0.005


def startup(bench: Workbench) -> Iterator[Figure]:
    """From `twinrig run lossy-link` to its first frame, with the emulator's start-up. Baseline: python-can."""
    with emulated_drive(bench.write(".rig.yaml", rig_tree())) as drive:
        start_s = time.monotonic()
        with baseline_process("odrive", drive, 1.0) as process:
            while not drive.commands and process.poll() is None:
                time.sleep(_POLL_S)
            python_s = time.monotonic() - start_s
            next_line(process)
    cache = bench.new_folder()
    yield Figure("first run, with an empty cache", "s", _first_frame_s(bench.new_folder(), cache), python_s, maximum=60)
    later_s = [_first_frame_s(bench.new_folder(), cache) for _ in range(1 if bench.quick else 3)]
    yield Figure(f"later run, median of {len(later_s)}", "s", statistics.median(later_s), python_s, maximum=3)


def _first_frame_s(runs: Path, cache: Path) -> float:
    """Return the time until the engine's launch, where the rig's clock starts, plus the first command's rig time."""
    command = [sys.executable, "-m", "twinrig", "run", "lossy-link", "--rig", "emulated-odrive", "--runs", str(runs)]
    # An installed package has cached bytecode, so let a checkout cache it too.
    environment, start_s = os.environ | {"TWINRIG_CACHE": str(cache), "PYTHONDONTWRITEBYTECODE": ""}, time.monotonic()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:

        def await_event(kind: str) -> None:
            while not any(kind == event.KIND for folder in runs.iterdir() for event in RunFolder.read(folder).events):
                if run.poll() is not None:
                    raise MeasurementError(f"the run ended before it was {kind}: {run.communicate()[0].strip()}")
                time.sleep(_POLL_S)

        await_event("launched")
        launched_s = time.monotonic() - start_s
        await_event("armed")
        run.terminate()
        run.communicate()
    frames = open_run(next(runs.iterdir())).frames.to_pylist()
    return launched_s + float(next(frame["rig_time"] for frame in frames if frame["direction"] == "command"))
