"""How long a user waits for a run to begin."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, Unmeasured
from benchmarks.workbench import Workbench, baseline_process, far_end, next_line, rig_tree
from twinrig.analysis.run import open_run
from twinrig.record.reader import RunFolder

_POLL_S = 0.005


def startup(bench: Workbench) -> Iterator[Figure]:
    """From `twinrig run lossy-link` to its first frame, emulator's start included. Baseline: the python-can loop's."""
    with far_end(bench.write(".rig.yaml", rig_tree())) as far:
        began_s = time.monotonic()
        with baseline_process("odrive", far, 1.0) as process:
            while not far.commands and process.poll() is None:
                time.sleep(_POLL_S)
            python_s = time.monotonic() - began_s
            next_line(process)
    cache = bench.new_folder()
    yield Figure("first run, with an empty cache", "s", _first_frame_s(bench.new_folder(), cache), python_s, most=60)
    later_s = [_first_frame_s(bench.new_folder(), cache) for _ in range(1 if bench.quick else 3)]
    yield Figure(f"later run, median of {len(later_s)}", "s", statistics.median(later_s), python_s, most=3)


def _first_frame_s(runs: Path, cache: Path) -> float:
    """The rig's clock starts when the engine is launched, and the frame log gives the rest."""
    command = [sys.executable, "-m", "twinrig", "run", "lossy-link", "--rig", "emulated-odrive", "--runs", str(runs)]
    # An installed package has its bytecode, so a checkout may keep its own.
    environment, began_s = os.environ | {"TWINRIG_CACHE": str(cache), "PYTHONDONTWRITEBYTECODE": ""}, time.monotonic()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:

        def await_event(kind: str) -> None:
            while not any(kind == event.KIND for folder in runs.iterdir() for event in RunFolder.read(folder).events):
                if run.poll() is not None:
                    raise Unmeasured(f"the run ended before it was {kind}: {run.communicate()[0].strip()}")
                time.sleep(_POLL_S)

        await_event("launched")
        launched_s = time.monotonic() - began_s
        await_event("armed")
        run.terminate()
        run.communicate()
    frames = open_run(next(runs.iterdir())).frames.to_pylist()
    return launched_s + float(next(frame["rig_time"] for frame in frames if frame["direction"] == "command"))
