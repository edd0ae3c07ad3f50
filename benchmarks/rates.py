"""The highest rate that is held."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.figures import Figure, Unmeasured
from benchmarks.pacing import at_priority
from benchmarks.workbench import Workbench, rig_tree, time_baseline
from twinrig.loop.layout import TIMING_COLUMNS, Phase
from twinrig.loop.program import Program
from twinrig.runner.executors import scheduling

_RATES_HZ, _QUICK_RATES_HZ = (500, 1000, 2000, 5000, 10_000, 20_000), (1000, 10_000)
_AIM_HZ, _MOST_MISSED, _HOPELESS = 10_000, 0.001, 0.5
_SECONDS = 7
_OURS, _PYTHON, _EMPTY = "twinrig", "python-can", "empty loop"


@dataclass(frozen=True)
class _Rung:
    """All are shares of the ticks."""

    missed_by_second: list[float]
    emulator_missed: float = 0.0
    fresh: float | None = None  # ticks that brought new readback

    @property
    def missed(self) -> float:
        return float(np.mean(self.missed_by_second))

    @property
    def typically_missed(self) -> float:
        return float(np.median(self.missed_by_second))

    def __str__(self) -> str:
        own = f"{self.missed:8.3%} missed ({self.typically_missed:.3%} in the median second)"
        if self.fresh is None:
            return own
        return f"{own}; {self.emulator_missed:.3%} by the emulator; new readback in {self.fresh:.1%}"


def _missed_by_second(time_s: np.ndarray, missed: np.ndarray, rate_hz: int, seconds: int) -> list[float]:
    second = np.minimum(time_s.astype(int), seconds - 1)
    return (np.bincount(second, missed, seconds) / rate_hz).tolist()


def _ours(bench: Workbench, rig_file: Path, rate_hz: int, seconds: int) -> _Rung:
    run, ticks = bench.run(rig_file, seconds, period_ns=10**9 // rate_hz), rate_hz * seconds
    return _Rung(
        _missed_by_second(run["time"], run["tick.missed"], rate_hz, seconds),
        run.result["timing"]["emulator_missed"] / ticks,
        np.count_nonzero(run["wheel.age"] == 0) / ticks,
    )


def _python(_bench: Workbench, rig_file: Path, rate_hz: int, seconds: int) -> _Rung:
    found, ticks = time_baseline("odrive", rig_file, seconds, period_ns=10**9 // rate_hz), rate_hz * seconds
    if found["tripped"]:
        raise Unmeasured("its drive tripped or fell silent")
    by_second = [missed / rate_hz for missed in found["missed_by_second"]]
    return _Rung(by_second, found["emulator_missed"] / ticks, found["fresh"] / ticks)


def _empty(_bench: Workbench, _rig_file: Path, rate_hz: int, seconds: int) -> _Rung:
    """The engine's pacing, with no step and no emulator. What it misses, the computer has taken."""
    program, ticks = Program(10**9 // rate_hz), rate_hz * seconds
    program.signal("nothing", "")
    pacing = {"realtime": 1, "spin_ns": scheduling.spin_ns(program.period_ns), "phase": Phase.RUNNING, "start_tick": 0}
    instance = program.build(ring_rows=ticks + 2, duration_ticks=ticks, close_request=1, **pacing)
    instance.link_here()
    instance.restore(instance.save())  # so that no page is first touched by a tick
    at_priority(scheduling.ENGINE_PRIORITY, lambda: instance.run(ticks))
    columns = dict(zip(TIMING_COLUMNS, instance.rows.take().T, strict=False))
    return _Rung(_missed_by_second(columns["time"], columns["tick.missed"], rate_hz, seconds))


def _stolen_s() -> float:
    """How long a hypervisor has kept this computer's cores from running, all told."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def rate(bench: Workbench) -> Iterator[Figure | str]:
    """The highest rate with under 0.1% missed: one ODrive, on a wire that takes no time. Baseline: python-can."""
    rig_file, seconds = bench.write(".rig.yaml", rig_tree(transfer_time=False)), round(bench.seconds(_SECONDS))
    climbers = {_OURS: _ours, _PYTHON: _python, _EMPTY: _empty}
    rungs: dict[str, dict[int, _Rung]] = {name: {} for name in climbers}
    for rate_hz in _QUICK_RATES_HZ if bench.quick else _RATES_HZ:
        for name, climb in list(climbers.items()):
            stolen_s = _stolen_s()
            try:
                rungs[name][rate_hz] = rung = climb(bench, rig_file, rate_hz, seconds)
            except Unmeasured as error:
                yield f"{rate_hz:6} Hz  {name:10}  not held: {error}"
                continue
            yield f"{rate_hz:6} Hz  {name:10} {rung}; the host took {_stolen_s() - stolen_s:.2f} s"
            if name == _PYTHON and rung.missed > _HOPELESS:  # it would only keep its core from everything else
                del climbers[name]
    if unmeasured := [name for name in rungs if not rungs[name]]:
        raise Unmeasured(f"{unmeasured[0]} finished no run at any rate")

    def highest_hz(name: str, missed: Callable[[_Rung], float]) -> float:
        return max((rate_hz for rate_hz, rung in rungs[name].items() if missed(rung) < _MOST_MISSED), default=math.nan)

    counts: tuple[tuple[str, Callable[[_Rung], float], int | None], ...] = (
        (f"highest rate held for {seconds} s", lambda rung: rung.missed, _AIM_HZ),
        ("the same, counting the emulator's misses too", lambda rung: rung.missed + rung.emulator_missed, None),
        ("highest rate held in the median second", lambda rung: rung.typically_missed, None),
    )
    for title, missed, least in counts:
        yield Figure(title, "Hz", highest_hz(_OURS, missed), highest_hz(_PYTHON, missed), least=least)
    yield Figure("twinrig, against the empty loop", "Hz", *(highest_hz(name, counts[0][1]) for name in (_OURS, _EMPTY)))
