"""A long run in real time, with faults. Exits with 1 on a lost row or frame, on growth, or on a leak."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.endurance import endurance_scenario
from benchmarks.figures import HEADER, Figure, MeasurementError
from benchmarks.footprint import Footprint
from benchmarks.workbench import Workbench, rig_tree
from twinrig.analysis.judge.frame_log import NEVER_SENT
from twinrig.analysis.run import Run, open_run
from twinrig.record import streams
from twinrig.record.events import AxisArmed, EngineLaunched
from twinrig.record.reader import RunFolder
from twinrig.record.verdict import Verdict

_SAMPLE_S, _WARM_UP_S, _SHORTEST_S = 0.25, 3.0, 12.0
_MAX_GROWTH_MB = 2.0  # numpy's cache of small blocks grows for minutes; over 20 minutes this is 2 bytes per tick
Samples = dict[str, list[Footprint]]  # by process


def soak(bench: Workbench) -> Iterator[Figure | str]:
    """A minute at 1 kHz with five faults. Baseline: no losses, and each process at the start of the run."""
    yield from measure(bench, _SHORTEST_S if bench.quick else 60.0)


def measure(bench: Workbench, duration_s: float) -> Iterator[Figure | str]:
    """Yield the figures, and then raise MeasurementError if the run did not pass or a figure exceeds its limit."""
    run, samples = _run_and_sample(bench, duration_s)
    timing, frames = run.evaluation.timing, run.record.frame_stream.rows
    yield f"{run.verdict}: {timing.ticks} ticks, of which {timing.missed} were missed, and {frames} frames"
    figures = [Figure(name, "", lost, 0, maximum=0) for name, lost in losses(run).items()]
    for process, footprints in samples.items():
        figures += growth(process, footprints)
    yield from figures
    rings = (f"{process} {footprints[-1].shared_mb:.0f} MB" for process, footprints in samples.items())
    yield f"Touched pages of the shared ring buffers, whose size is fixed: {', '.join(rings)}"
    failures = [figure.name for figure in figures if figure.maximum is not None and figure.value > figure.maximum]
    if failures or run.verdict != Verdict.PASS:
        raise MeasurementError(f"the soak test failed: {'; '.join(failures + run.reasons)}")


def losses(run: Run) -> dict[str, int]:
    """Count lost rows and frames. Each tick that was not skipped must have a row, and each counted frame an entry."""
    plan, recorded = run.record.plan, run.record.recorded
    ticks = np.rint((recorded["tick.rig_time"] - run.record.started_s) / plan.period_s)
    unreached = max(round(plan.duration_s / plan.period_s) - 1 - ticks[-1], 0)
    logged = {"sent": 0, "received": 0}
    for piece in run.frame_pieces():
        is_command = streams.is_among(piece, "direction", ["command"])
        logged["sent"] += int((is_command & ~streams.is_among(piece, "fate", NEVER_SENT)).sum())
        logged["received"] += int((~is_command).sum())
    counted = {
        direction: sum(getattr(link, direction) for link in run.evaluation.links.values()) for direction in logged
    }
    return {
        "ticks without a recorded row": int(rows_missing(ticks, recorded["tick.late"], plan.period_s) + unreached),
        "frame count: log against port": sum(abs(counted[direction] - logged[direction]) for direction in logged),
        "rows and frames lost to a full ring buffer": sum(run.record.closing.lost.to_json().values()),
    }


def rows_missing(ticks: np.ndarray, late_s: np.ndarray, period_s: float) -> int:
    """Count missing rows, except those of skipped ticks: a row that is N periods late follows N skipped ticks."""
    skipped = np.rint(late_s * 1e9) // round(period_s * 1e9)
    return int(np.maximum(np.diff(ticks, prepend=-1) - 1 - skipped, 0).sum())


def growth(process: str, samples: list[Footprint]) -> list[Figure]:
    """Compare the last fifth of the samples with the first. Counts are minima, as a write briefly opens a file."""
    fifth = max(len(samples) // 5, 1)
    early, late = samples[:fifth], samples[-fifth:]
    early_mb, late_mb = (statistics.median(sample.private_mb for sample in part) for part in (early, late))
    opened = [min(sample.descriptors for sample in part) for part in (early, late)]
    threads = [min(sample.threads for sample in part) for part in (early, late)]
    return [
        Figure(f"{process}: private memory", "MB", late_mb, early_mb, maximum=round(early_mb + _MAX_GROWTH_MB, 1)),
        Figure(f"{process}: descriptors", "", opened[1], opened[0], maximum=opened[0]),
        Figure(f"{process}: threads", "", threads[1], threads[0], maximum=threads[0]),
    ]


def _run_and_sample(bench: Workbench, duration_s: float) -> tuple[Run, Samples]:
    scenario = bench.write(".scenario.yaml", endurance_scenario(duration_s, judges_frames=False))
    tree = rig_tree()
    # Tolerate stalls. Any computer has some over many minutes, and they are not what is measured here.
    tree["timing"]["max_gap"] = tree["axes"]["wheel"]["watchdog"] = "1 s"
    tree["axes"]["wheel"]["limits"]["readback_age"] = "1 s"
    runs, rig = bench.new_folder(), bench.write(".rig.yaml", tree)
    command = [sys.executable, "-m", "twinrig", "run", str(scenario), "--rig", str(rig), "--runs", str(runs)]
    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT) as supervisor,
    ):
        try:
            samples = _sample(supervisor, runs, duration_s)
        except BaseException:
            supervisor.terminate()
            raise
        supervisor.wait()
        if not samples:
            output.seek(0)
            raise MeasurementError(f"the run ended too soon: {output.read().strip()}")
    return open_run(next(runs.iterdir())), samples


def _sample(supervisor: "subprocess.Popen[bytes]", runs: Path, duration_s: float) -> Samples:
    """Sample each process during the run, and stop before the run is judged."""
    record = None
    while not (record and record.events_of(AxisArmed)):
        if supervisor.poll() is not None:
            return {}
        time.sleep(_SAMPLE_S)
        record = next(map(RunFolder.read, runs.iterdir()), None)
    pids, until_s = record.events_of(EngineLaunched)[0].processes, time.monotonic() + duration_s - 1.0
    samples: Samples = {}
    time.sleep(_WARM_UP_S)
    while time.monotonic() < until_s:
        footprints = {process: footprint for process, pid in pids.items() if (footprint := Footprint.of(pid))}
        if len(footprints) < len(pids):
            break
        for process, footprint in footprints.items():
            samples.setdefault(process, []).append(footprint)
        time.sleep(_SAMPLE_S)
    return samples


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20.0, help="20 by default; each takes 70 MB of disk")
    duration_s = 60 * parser.parse_args().minutes
    if not _SHORTEST_S <= duration_s <= 7 * 24 * 3600:
        parser.error(f"--minutes must be from {_SHORTEST_S / 60:g} to one week.")
    print(HEADER.rstrip(), flush=True)
    with tempfile.TemporaryDirectory(prefix="twinrig-soak-") as folder:
        os.environ["TWINRIG_STATE"] = f"{folder}/state"  # separate from the locks and lock-outs of real rigs
        try:
            for line in measure(Workbench(Path(folder), quick=False), duration_s):
                print(line if isinstance(line, Figure) else f"    {line}", flush=True)
        except MeasurementError as error:
            print(f"FAILED: {error}")
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
