"""The job that every benchmark times: one velocity loop, by twinrig or by a baseline, against an emulator."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.figures import Unmeasured
from benchmarks.pacing import PERIOD_NS, keep_busy
from twinrig.analysis.run import Run
from twinrig.config.document import Document
from twinrig.config.registry import find_file, shipped
from twinrig.graph.build import RunGraph
from twinrig.loop.io.stream import Port
from twinrig.record.verdict import Verdict
from twinrig.runner.compilation import compile_rig, compile_run
from twinrig.runner.executors.emulator_process import EmulatorProcess, wire_emulation
from twinrig.runner.options import Options, prepare
from twinrig.runner.session import execute
from twinrig.schema.rig import Rig, load_rig

ROOT = Path(__file__).parents[1]
CRUISE = {
    "kind": "profile",
    "axis": "wheel",
    "command": "velocity",
    "feedback_gain": 0.5,
    "points": [["0 s", "0 rad/s"], ["0.3 s", "20 rad/s"]],
}
_BOOT_S = 0.5


class FarEnd:
    """The emulator of a rig with one link, for a host other than a run that makes its own."""

    def __init__(self, rig: Rig, emulation: EmulatorProcess, period_ns: int = PERIOD_NS) -> None:
        ((name, memory),) = wire_emulation(rig, rig.links, period_ns)[1].items()
        self.period_ns = period_ns
        self.emulation, self.channel = emulation, str(emulation.ports[name].channel)
        self._port = emulation.instance.array(memory, Port.dtype)

    @property
    def commands(self) -> int:
        return int(self._port["received"])

    @property
    def frames(self) -> int:
        """So far, in both directions."""
        return self.commands + int(self._port["sent"])


@contextmanager
def far_end(rig_file: Path, period_ns: int = PERIOD_NS) -> Iterator[FarEnd]:
    rig = load_rig(rig_file)
    compile_rig(rig)
    with EmulatorProcess(rig, rig.links, period_ns) as emulation:
        time.sleep(_BOOT_S)
        yield FarEnd(rig, emulation, period_ns)


@contextmanager
def baseline_process(
    driver: str, far: FarEnd, duration_s: float, busy: bool = False
) -> Iterator["subprocess.Popen[str]"]:
    command = [sys.executable, "-m", "benchmarks.pacing", driver, far.channel, str(duration_s), str(far.period_ns)]
    with subprocess.Popen(command + ["busy"] * busy, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def next_line(process: "subprocess.Popen[str]") -> str:
    assert process.stdout
    if not (line := process.stdout.readline()):
        raise Unmeasured("the baseline failed; its error is printed above")
    return str(line)


def time_baseline(
    driver: str, rig_file: Path, duration_s: float, busy: bool = False, period_ns: int = PERIOD_NS
) -> dict[str, Any]:
    """The figures of `pace`, the emulator's misses, and the frames that crossed the wire in each tick that ran."""
    with far_end(rig_file, period_ns) as far, baseline_process(driver, far, duration_s, busy) as process:
        next_line(process)
        before, emulator = far.frames, far.emulation.instance.header
        emulator["periods_lost"] = 0
        figures: dict[str, Any] = json.loads(next_line(process))
        figures["emulator_missed"] = int(emulator["periods_lost"])
        return figures | {"frames": (far.frames - before) / figures["ran"]}


def median_work_us(run: Run) -> float:
    return 1e6 * float(np.median(run["tick.work"]))


def rig_tree(driver: str = "odrive", *, transfer_time: bool = True) -> dict[str, Any]:
    """The driver's shipped rig. Missed ticks are a figure here, so they must not end the run."""
    name = next((name for name in shipped("rig") if name.replace("-", "_") == f"emulated_{driver}"), None)
    if name is None:
        raise Unmeasured(f"no rig emulated-{driver} is shipped")
    tree: dict[str, Any] = Document.read(find_file("rig", name)).tree
    tree["timing"] = {"max_missed": "100 %", "max_gap": "200 ms"}
    for link in tree["links"].values():
        link["transfer_time"] = transfer_time
    return tree


@dataclass(frozen=True)
class Workbench:
    folder: Path
    quick: bool

    def __post_init__(self) -> None:
        for path in find_file("rig", "emulated-odrive").parent.iterdir():  # what rigs name, such as DBC files
            if path.is_file() and path.suffix not in (".py", ".yaml"):
                (self.folder / path.name).write_bytes(path.read_bytes())

    def seconds(self, usual_s: float) -> float:
        return 1.0 if self.quick else usual_s

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def write(self, suffix: str, content: str | Mapping[str, Any]) -> Path:
        with tempfile.NamedTemporaryFile("w", suffix=suffix, dir=self.folder, delete=False) as file:
            file.write(content if isinstance(content, str) else json.dumps(content))
        return Path(file.name)

    def assemble(
        self, options: Options, duration_s: float, policy: Mapping[str, Any] = CRUISE, period_ns: int = PERIOD_NS
    ) -> RunGraph:
        scenario = {
            "version": 1,
            "name": "benchmark",
            "rate": f"{1e9 / period_ns:g} Hz",
            "duration": f"{duration_s} s",
            "policy": policy,
            "checks": [{"name": "turns", "finally": "wheel.velocity >= 10 rad/s"}],
        }
        graph = prepare(self.write(".scenario.yaml", scenario), options)
        compile_run(graph)
        return graph

    def run(
        self,
        rig_file: Path,
        duration_s: float,
        policy: Mapping[str, Any] = CRUISE,
        busy: bool = False,
        period_ns: int = PERIOD_NS,
    ) -> Run:
        options = Options(rig_file, runs=self.folder / "runs")
        return self.carry_out(self.assemble(options, duration_s, policy, period_ns), options, busy)

    def carry_out(self, graph: RunGraph, options: Options, busy: bool = False) -> Run:
        """A whole run, with its supervisor in this process. One that does not pass has not done the job."""
        session = execute(graph, options)
        if busy:
            keep_busy(graph.scenario.keys.duration)
        run = session.wait()
        if run.verdict != Verdict.PASS:
            raise Unmeasured(f"the run was {run.verdict}: {'; '.join(run.reasons)}")
        return run
