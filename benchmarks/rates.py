"""The highest sustained tick rate."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.figures import Figure, MeasurementError
from benchmarks.pacing import at_priority
from benchmarks.workbench import Workbench, rig_tree, time_baseline
from twinrig.loop.layout import TIMING_COLUMNS, Phase
from twinrig.loop.program import Program
from twinrig.runner.executors import scheduling

_RATES_HZ, _QUICK_RATES_HZ = (500, 1000, 2000, 5000, 10_000, 20_000), (1000, 10_000)
_TARGET_HZ, _MAX_MISSED, _GIVE_UP_MISSED = 10_000, 0.001, 0.5
_SECONDS = 7
_TWINRIG, _PYTHON, _EMPTY = "twinrig", "python-can", "empty loop"


@dataclass(frozen=True)
class _Trial:
    """The result of one loop at one rate. All values are shares of the ticks."""

    missed_by_second: list[float]
    emulator_missed: float = 0.0
    fresh: float | None = None  # ticks that received new feedback

    @property
    def missed(self) -> float:
        return float(np.mean(self.missed_by_second))

    @property
    def median_missed(self) -> float:
        return float(np.median(self.missed_by_second))

    def __str__(self) -> str:
        text = f"{self.missed:8.3%} missed ({self.median_missed:.3%} in the median second)"
        if self.fresh is None:
            return text
        return f"{text}; {self.emulator_missed:.3%} by the emulator; new feedback in {self.fresh:.1%}"


def _missed_by_second(time_s: np.ndarray, missed: np.ndarray, rate_hz: int, seconds: int) -> list[float]:
    second = np.minimum(time_s.astype(int), seconds - 1)
    return (np.bincount(second, missed, seconds) / rate_hz).tolist()


def _measure_twinrig(bench: Workbench, rig_file: Path, rate_hz: int, seconds: int) -> _Trial:
    run, ticks = bench.run(rig_file, seconds, period_ns=10**9 // rate_hz), rate_hz * seconds
    return _Trial(
        _missed_by_second(run["time"], run["tick.missed"], rate_hz, seconds),
        run.evaluation.timing.emulator_missed / ticks,
        np.count_nonzero(run["wheel.age"] == 0) / ticks,
    )


def _measure_python(_bench: Workbench, rig_file: Path, rate_hz: int, seconds: int) -> _Trial:
    result, ticks = time_baseline("odrive", rig_file, seconds, period_ns=10**9 // rate_hz), rate_hz * seconds
    if result.tripped:
        raise MeasurementError("its drive tripped or stopped replying")
    by_second = [missed / rate_hz for missed in result.missed_by_second]
    return _Trial(by_second, result.emulator_missed / ticks, result.fresh / ticks)


def _measure_empty_loop(_bench: Workbench, _rig_file: Path, rate_hz: int, seconds: int) -> _Trial:
    """Run the engine's pacing without steps or an emulator, so that only the computer can cause a missed tick."""
    program, ticks = Program(10**9 // rate_hz), rate_hz * seconds
    program.signal("nothing", "")
    pacing = {"realtime": 1, "spin_ns": scheduling.spin_ns(program.period_ns), "phase": Phase.RUNNING, "start_tick": 0}
    instance = program.build(ring_rows=ticks + 2, duration_ticks=ticks, close_request=1, **pacing)
    instance.link_here()
    instance.restore(instance.save())  # so that no page is first touched by a tick
    at_priority(scheduling.ENGINE_PRIORITY, lambda: instance.run(ticks))
    columns = dict(zip(TIMING_COLUMNS, instance.rows.take().T, strict=False))
    return _Trial(_missed_by_second(columns["time"], columns["tick.missed"], rate_hz, seconds))


def _steal_time_s() -> float:
    """Return the total steal time: how long a hypervisor has kept this computer's cores from running."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def rate(bench: Workbench) -> Iterator[Figure | str]:
    """The highest rate with under 0.1% missed: one ODrive, without transfer time. Baseline: python-can."""
    rig_file, seconds = bench.write(".rig.yaml", rig_tree(transfer_time=False)), round(bench.seconds(_SECONDS))
    loops = {_TWINRIG: _measure_twinrig, _PYTHON: _measure_python, _EMPTY: _measure_empty_loop}
    trials: dict[str, dict[int, _Trial]] = {name: {} for name in loops}
    for rate_hz in _QUICK_RATES_HZ if bench.quick else _RATES_HZ:
        for name, measure in list(loops.items()):
            steal_time_s = _steal_time_s()
            try:
                trials[name][rate_hz] = trial = measure(bench, rig_file, rate_hz, seconds)
            except MeasurementError as error:
                yield f"{rate_hz:6} Hz  {name:10}  failed: {error}"
                continue
            yield f"{rate_hz:6} Hz  {name:10} {trial}; steal time {_steal_time_s() - steal_time_s:.2f} s"
            if name == _PYTHON and trial.missed > _GIVE_UP_MISSED:  # at higher rates it would only starve its core
                del loops[name]
    if unmeasured := [name for name in trials if not trials[name]]:
        raise MeasurementError(f"{unmeasured[0]} finished no run at any rate")

    def highest_hz(name: str, missed: Callable[[_Trial], float]) -> float:
        return max(
            (rate_hz for rate_hz, trial in trials[name].items() if missed(trial) < _MAX_MISSED), default=math.nan
        )

    counts: tuple[tuple[str, Callable[[_Trial], float], int | None], ...] = (
        (f"highest rate sustained for {seconds} s", lambda trial: trial.missed, _TARGET_HZ),
        ("the same, counting the emulator's misses too", lambda trial: trial.missed + trial.emulator_missed, None),
        ("highest rate sustained in the median second", lambda trial: trial.median_missed, None),
    )
    for title, missed, minimum in counts:
        yield Figure(title, "Hz", highest_hz(_TWINRIG, missed), highest_hz(_PYTHON, missed), minimum=minimum)
    yield Figure(
        "twinrig, against the empty loop", "Hz", *(highest_hz(name, counts[0][1]) for name in (_TWINRIG, _EMPTY))
    )
