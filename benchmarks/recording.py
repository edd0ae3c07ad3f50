"""The time and memory to open, judge, report and export a long recording. Each job runs in its own process."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from benchmarks.endurance import endurance_scenario
from benchmarks.figures import Figure, MeasurementError
from benchmarks.footprint import Footprint
from benchmarks.workbench import ROOT, Workbench, rig_tree
from twinrig.analysis.exports.formats import export_run
from twinrig.analysis.judge.verdict import judge
from twinrig.analysis.run import open_run
from twinrig.analysis.summary import summarise
from twinrig.record import streams
from twinrig.record.reader import RunFolder
from twinrig.report.run_page import write_report
from twinrig.runner.compilation import compile_run
from twinrig.runner.options import Options, prepare

_FLUSH_S = 0.05  # a run in real time writes a batch this often
_SAMPLE_S = 0.005
_MAX_RATIO = 15.0  # for ten times the length, with a margin for cache effects and varying CPU speed
_MAX_REPORT_MB = 15
Job = Callable[[Path, Path], object]  # takes a run folder and an output folder


def _export(name: str, frames: bool = False) -> Job:
    return lambda folder, out: export_run(open_run(folder), out / name, frames)


_JOBS: dict[str, Job] = {
    "open and show": lambda folder, _: summarise(open_run(folder).evaluation),
    "judge": lambda folder, _: judge(RunFolder.read(folder)),
    "report": lambda folder, out: write_report([open_run(folder)], out / "report.html"),
    "export .parquet": _export("signals.parquet"),
}
_SLOW_JOBS = {f"export {suffix}": _export(f"run{suffix}") for suffix in (".csv", ".mf4", ".mcap", ".blf")}


def recording(bench: Workbench) -> Iterator[Figure | str]:
    """Processor time after the imports, and peak anonymous memory. Baseline: a recording a tenth as long."""
    warm_up = record(bench, 10)
    yield from _compare(bench, warm_up, 100 if bench.quick else 3600, _JOBS)
    if not bench.quick:
        yield from _compare(bench, warm_up, 120, _SLOW_JOBS)


def _compare(bench: Workbench, warm_up: Path, long_s: int, jobs: dict[str, Job]) -> Iterator[Figure | str]:
    short, long, out = record(bench, long_s / 10), record(bench, long_s), bench.new_folder()
    size_mb = sum(path.stat().st_size for path in long.iterdir()) / 1e6
    yield f"{long_s / 60:.2g} min at 1 kHz, in the small batches of real time: {size_mb:.0f} MB"
    for name in jobs:
        short_s, short_mb = _cost(name, warm_up, short, out)
        short_page_mb = _page_mb(out)
        elapsed_s, peak_mb = _cost(name, warm_up, long, out)
        yield Figure(f"{name}: time", "s", elapsed_s, short_s, _MAX_RATIO)
        yield Figure(f"{name}: memory", "MB", peak_mb, short_mb, _MAX_RATIO)
        if name == "report":
            yield Figure("report: size", "MB", _page_mb(out), short_page_mb, maximum=_MAX_REPORT_MB)
    for folder in (short, long, out):
        shutil.rmtree(folder)


def _page_mb(out: Path) -> float:
    return sum(page.stat().st_size for page in out.glob("*.html")) / 1e6


def record(bench: Workbench, duration_s: float) -> Path:
    """Make a run in virtual time, and split its streams into the small batches that a real-time run writes."""
    options = Options(bench.write(".rig.yaml", rig_tree()), "lockstep", runs=bench.folder / "runs")
    graph = prepare(bench.write(".scenario.yaml", endurance_scenario(duration_s, judges_frames=True)), options)
    compile_run(graph)
    run = bench.execute_run(graph, options)
    for name in (streams.SIGNALS_FILE, streams.FRAMES_FILE):
        _rebatch(run.path / name, round(duration_s / _FLUSH_S))
    return run.path


def _rebatch(path: Path, batches: int) -> None:
    draft = path.with_suffix(".draft")
    with pa.memory_map(str(path)) as source, draft.open("wb") as file:
        table = pa.ipc.open_stream(source).read_all()
        file.write(table.schema.serialize())
        for batch in table.to_batches(table.num_rows // batches):
            file.write(batch.serialize())
    draft.replace(path)


def _cost(job: str, *folders: Path) -> tuple[float, float]:
    """Return a job's CPU time in s and its peak anonymous memory in MB, which excludes the mapped recording.

    Linux does not track that peak, so it is sampled.
    """
    command, peak_mb = [sys.executable, "-m", "benchmarks.recording", job, *map(str, folders)], 0.0
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            peak_mb = max(peak_mb, found.private_mb if (found := Footprint.of(process.pid)) else 0.0)
            time.sleep(_SAMPLE_S)
        if process.returncode:
            raise MeasurementError(f"{job} failed; its error is printed above")
        return float(process.communicate()[0]), peak_mb


def _run_job(job: str, warm_up: Path, folder: Path, out: Path) -> None:
    """Print a job's CPU time. It first runs on a short recording, so that the time excludes imports."""
    work = (_JOBS | _SLOW_JOBS)[job]
    work(warm_up, out)
    start_s = time.process_time()
    work(folder, out)
    print(time.process_time() - start_s)


if __name__ == "__main__":
    _run_job(sys.argv[1], *map(Path, sys.argv[2:5]))
