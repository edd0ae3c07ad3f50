"""The job that every benchmark times: one velocity loop, run by twinrig or by a baseline, against an emulator."""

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

from benchmarks.figures import MeasurementError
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


class EmulatedDrive:
    """The emulator of a rig with one link, for programs that do not start their own."""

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
        """So drive, in both directions."""
        return self.commands + int(self._port["sent"])


@contextmanager
def emulated_drive(rig_file: Path, period_ns: int = PERIOD_NS) -> Iterator[EmulatedDrive]:
    rig = load_rig(rig_file)
    compile_rig(rig)
    with EmulatorProcess(rig, rig.links, period_ns) as emulation:
        time.sleep(_BOOT_S)
        yield EmulatedDrive(rig, emulation, period_ns)


@contextmanager
def baseline_process(
    driver: str, drive: EmulatedDrive, duration_s: float, busy: bool = False
) -> Iterator["subprocess.Popen[str]"]:
    command = [sys.executable, "-m", "benchmarks.pacing", driver, drive.channel, str(duration_s), str(drive.period_ns)]
    with subprocess.Popen(command + ["busy"] * busy, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def next_line(process: "subprocess.Popen[str]") -> str:
    assert process.stdout
    if not (line := process.stdout.readline()):
        raise MeasurementError("the baseline failed; its error is printed above")
    return str(line)


@dataclass(frozen=True)
class BaselineResult:
    work_us: float  # the median
    missed: int
    missed_by_second: list[int]
    ran: int  # the number of ticks
    fresh: int  # ticks that received new feedback
    tripped: bool
    emulator_missed: int
    frames_per_tick: float


def time_baseline(
    driver: str, rig_file: Path, duration_s: float, busy: bool = False, period_ns: int = PERIOD_NS
) -> BaselineResult:
    """Run a driver's baseline against a new emulator."""
    with emulated_drive(rig_file, period_ns) as drive, baseline_process(driver, drive, duration_s, busy) as process:
        next_line(process)
        before, emulator = drive.frames, drive.emulation.instance.header
        emulator.periods_lost = 0
        figures = json.loads(next_line(process))
        return BaselineResult(
            **figures,
            emulator_missed=int(emulator.periods_lost),
            frames_per_tick=(drive.frames - before) / figures["ran"],
        )


def median_work_us(run: Run) -> float:
    return 1e6 * float(np.median(run["tick.work"]))


def shipped_rig_tree(driver: str, *, transfer_time: bool = True) -> dict[str, Any]:
    """Return the driver's shipped rig, with a timing budget so loose that missed ticks are only measured."""
    name = next((name for name in shipped("rig") if name.replace("-", "_") == f"emulated_{driver}"), None)
    if name is None:
        raise MeasurementError(f"no rig emulated-{driver} is shipped")
    tree: dict[str, Any] = Document.read(find_file("rig", name)).tree
    tree["timing"] = {"max_missed": "100 %", "max_gap": "200 ms"}
    for link in tree["links"].values():
        link["transfer_time"] = transfer_time
    return tree


def rig_tree(driver: str = "odrive", *, transfer_time: bool = True) -> dict[str, Any]:
    """Return the driver's shipped rig, changed where the job or its baseline needs that."""
    tree = shipped_rig_tree(driver, transfer_time=transfer_time)
    if driver == "damiao":  # the vendor's package does not support the vendor's serial adapter
        tree["links"]["can0"] |= {"interface": "slcan", "bitrate": 1_000_000}
    if servo := tree["axes"].pop("joint", None):  # with a motor that is fast enough to turn the same wheel
        wheel = shipped_rig_tree("odrive")["axes"]["wheel"]
        motor = {"mode": "velocity", "stall_torque": "0.8 N*m", "no_load_speed": "70 rad/s"}
        tree["axes"]["wheel"] = servo | motor | {key: wheel[key] for key in ("limits", "twin", "emulator")}
        tree["last_resort"] = "power_cycle"
    return tree


@dataclass(frozen=True)
class Workbench:
    folder: Path
    quick: bool

    def __post_init__(self) -> None:
        for path in find_file("rig", "emulated-odrive").parent.iterdir():  # files that rigs refer to, such as DBCs
            if path.is_file() and path.suffix not in (".py", ".yaml"):
                (self.folder / path.name).write_bytes(path.read_bytes())

    def seconds(self, full_s: float) -> float:
        return 1.0 if self.quick else full_s

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def write(self, suffix: str, content: str | Mapping[str, Any]) -> Path:
        with tempfile.NamedTemporaryFile("w", suffix=suffix, dir=self.folder, delete=False) as file:
            file.write(content if isinstance(content, str) else json.dumps(content))
        return Path(file.name)

    def build_graph(
        self,
        options: Options,
        duration_s: float,
        policy: Mapping[str, Any] = CRUISE,
        period_ns: int = PERIOD_NS,
        outcome: str = "wheel.velocity >= 10 rad/s",
    ) -> RunGraph:
        scenario = {
            "version": 1,
            "name": "benchmark",
            "rate": f"{1e9 / period_ns:.12g} Hz",
            "duration": f"{duration_s} s",
            "policy": policy,
            "checks": [{"name": "turns", "finally": outcome}],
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
        return self.execute_run(self.build_graph(options, duration_s, policy, period_ns), options, busy)

    def execute_run(self, graph: RunGraph, options: Options, busy: bool = False) -> Run:
        """Execute a run with this process as its supervisor. Raises MeasurementError unless it passes."""
        session = execute(graph, options)
        if busy:
            keep_busy(graph.scenario.keys.duration)
        run = session.wait()
        if run.verdict != Verdict.PASS:
            raise MeasurementError(f"the run was {run.verdict}: {'; '.join(run.reasons)}")
        return run
