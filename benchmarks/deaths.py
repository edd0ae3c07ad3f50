"""The time until a drive receives a stop, after a process is killed or after `twinrig stop`."""

import contextlib
import multiprocessing
import os
import select
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.figures import Figure, MeasurementError
from benchmarks.pacing import at_priority
from benchmarks.workbench import EmulatedDrive, Workbench, baseline_process, emulated_drive, next_line, rig_tree
from twinrig.graph.build import RunGraph
from twinrig.loop.jit.cache import cache_folder
from twinrig.record.events import EngineLaunched
from twinrig.record.reader import RunFolder
from twinrig.runner.executors import scheduling
from twinrig.runner.executors.emulator_process import EmulatorProcess
from twinrig.runner.options import Options
from twinrig.runner.session import execute

_TURNING_RAD_S, _AT_REST_RAD_S = 5.0, 0.1
_STOP_POLL_S, _TIMEOUT_S = 100e-6, 20.0


def kill(bench: Workbench) -> Iterator[Figure | str]:
    """From SIGKILL until the emulator applies a stop. Baseline: the python-can loop, which relies on the watchdog."""
    rig = rig_tree()
    rig["axes"]["wheel"]["watchdog_waiver"] = "the drive is an emulator, and is armed a hundred times"
    kills = 2 if bench.quick else 50
    with emulated_drive(bench.write(".rig.yaml", rig)) as drive:
        watchdog_ms = []
        for _ in range(1 if bench.quick else 3):
            with baseline_process("odrive", drive, _TIMEOUT_S) as process:
                next_line(process)
                _await_turning(drive.emulation)
                watchdog_ms.append(_time_kill_ms(drive.emulation, process.kill))
        options = Options(bench.write(".rig.yaml", drive.emulation.rig_document().to_yaml()), arm=True)
        graph = bench.build_graph(options, _TIMEOUT_S)
        for role in ("engine", "supervisor"):
            twinrig_ms = [_kill_run_ms(graph, drive.emulation, role, bench.new_folder()) for _ in range(kills)]
            for name, reduce in (("median", statistics.median), ("worst", max)):
                yield Figure(
                    f"{role}: {name} of {kills} kills", "ms", reduce(twinrig_ms), reduce(watchdog_ms), maximum=10
                )
    yield "these include the frame's time on the wire, and up to one emulator period and one polling period"


def stop(bench: Workbench) -> Iterator[Figure]:
    """From typing `twinrig stop` until a turning drive is disabled. Baseline: the same with a warm cache."""
    rig = rig_tree()
    rig["axes"]["wheel"] |= {"stop": {"method": "coast"}}
    rig["axes"]["wheel"]["emulator"]["watchdog"] = "0 s"
    corrupt = bench.new_folder()
    for path in filter(Path.is_file, cache_folder().rglob("*")):
        (corrupt / path.relative_to(cache_folder())).parent.mkdir(parents=True, exist_ok=True)
        (corrupt / path.relative_to(cache_folder())).write_bytes(path.read_bytes()[:100])
    caches = {"empty": bench.new_folder(), "corrupt": corrupt, "unwritable": bench.write(".file", "") / "cache"}
    repeats = 1 if bench.quick else 5
    with emulated_drive(bench.write(".rig.yaml", rig)) as drive:
        served = bench.write(".rig.yaml", drive.emulation.rig_document().to_yaml())

        def median_s(cache: Path) -> float:
            return statistics.median(_time_stop_s(drive, served, cache) for _ in range(repeats))

        warm_s = median_s(cache_folder())
        for name, cache in caches.items():
            yield Figure(
                f"{name} cache, median of {repeats}", "s", median_s(cache), warm_s, maximum=round(warm_s + 1, 2)
            )


def _time_stop_s(drive: EmulatedDrive, rig_file: Path, cache: Path) -> float:
    with baseline_process("odrive", drive, _TIMEOUT_S):  # killing it leaves the motor running
        _await_turning(drive.emulation)
    environment = os.environ | {"TWINRIG_CACHE": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
    start_s = time.monotonic()
    command = [sys.executable, "-m", "twinrig", "stop", str(rig_file)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        _await(lambda: not drive.emulation["wheel", "firmware.enabled"], "the drive to be disabled")
        elapsed_s = time.monotonic() - start_s
    if process.returncode:
        raise MeasurementError("the stop was not confirmed")
    return elapsed_s


def _supervise(graph: RunGraph, folder: Path) -> None:
    os.environ["TWINRIG_STATE"] = str(folder / "state")  # a lock-out after one kill must not block the next run
    execute(graph, Options(arm=True, runs=folder / "runs")).wait()


def _kill_run_ms(graph: RunGraph, emulation: EmulatorProcess, role: str, folder: Path) -> float:
    """Start a run, kill one of its processes, and return the time until the stop.

    The supervisor is forked, because importing twinrig a hundred times would take minutes.
    """
    _await(lambda: abs(emulation["wheel", "motor.true_velocity"]) < _AT_REST_RAD_S, "the motor to come to rest")
    supervisor = multiprocessing.get_context("fork").Process(target=_supervise, args=(graph, folder))
    supervisor.start()
    with contextlib.ExitStack() as stack:
        stack.callback(supervisor.join)
        stack.callback(supervisor.kill)
        _await_turning(emulation)
        (run_folder,) = (folder / "runs").iterdir()
        launched = RunFolder.read(run_folder).events_of(EngineLaunched)[0]
        handles = {name: os.pidfd_open(launched.processes[name]) for name in ("engine", "supervisor")}
        for handle in handles.values():
            stack.callback(_kill_and_wait, handle)
        elapsed_ms = _time_kill_ms(emulation, lambda: signal.pidfd_send_signal(handles[role], signal.SIGKILL))
        _await(lambda: not emulation["wheel", "firmware.enabled"], "the drive to be disabled")
        return elapsed_ms


def _kill_and_wait(handle: int) -> None:
    """Kill a process and wait for it. Closing the run properly would take a second, and its record is not needed."""
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(handle, signal.SIGKILL)
    select.select([handle], [], [])
    os.close(handle)


def _time_kill_ms(emulation: EmulatorProcess, send: Callable[[], None]) -> float:
    def is_stop_commanded() -> bool:
        return emulation["wheel", "firmware.velocity"] == 0 or not emulation["wheel", "firmware.enabled"]

    def measure_ms() -> float:
        if is_stop_commanded():
            raise MeasurementError("the motor was stopped before the kill")
        killed_s = time.monotonic()
        send()
        _await(is_stop_commanded, "a stop", _STOP_POLL_S)
        return 1e3 * (time.monotonic() - killed_s)

    # Poll at a lower priority than the timed processes, so that polling cannot delay them.
    return at_priority(scheduling.EMULATOR_PRIORITY - 1, measure_ms, pinned=False)


def _await_turning(emulation: EmulatorProcess) -> None:
    def is_driven() -> bool:
        return (
            bool(emulation["wheel", "firmware.enabled"]) and emulation["wheel", "motor.true_velocity"] > _TURNING_RAD_S
        )

    _await(is_driven, "the motor to turn")


def _await(condition: Callable[[], bool], what: str, poll_s: float = 0.003) -> None:
    deadline_s = time.monotonic() + _TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline_s:
            raise MeasurementError(f"waited {_TIMEOUT_S:g} s for {what}")
        time.sleep(poll_s)
