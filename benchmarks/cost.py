"""The CPU time of a tick."""

import pkgutil
from collections.abc import Iterator
from typing import Any

from benchmarks import baselines
from benchmarks.figures import Figure, MeasurementError
from benchmarks.floor import bare_io_us, frames_per_tick
from benchmarks.workbench import Workbench, median_work_us, rig_tree, time_baseline
from twinrig.util.errors import FileError

_AXIS_COUNTS = (1, 2, 4, 8, 12)
_POLICY = """import twinrig

@twinrig.policy(reads={reads}, writes={writes})
def cruise(inputs, outputs, parameters, state, clock):
    target = 20.0 * min(clock.time_s / 0.3, 1.0)
"""
_POLICY_LINE = "    outputs.{axis} = target + 0.5 * (target - inputs.{axis}_seen)\n"


def _compare(bench: Workbench, driver: str, rig: dict[str, Any], duration_s: float) -> Iterator[Figure | str]:
    rig_file = bench.write(".rig.yaml", rig)
    run = bench.run(rig_file, duration_s)
    twinrig_us, floor_us, python = (
        median_work_us(run),
        bare_io_us(run, rig_file),
        time_baseline(driver, rig_file, duration_s),
    )
    if python.fresh < python.ran / 10:
        raise MeasurementError(f"the baseline had new feedback in only {python.fresh} of {python.ran} ticks")
    yield Figure(f"{driver}: total", "us", twinrig_us, python.work_us)
    beyond = f"{driver}: beyond {floor_us:.1f} us of bare I/O"
    if twinrig_us > floor_us:
        yield Figure(beyond, "us", twinrig_us - floor_us, python.work_us - floor_us, max_ratio=0.1)
    else:
        yield f"{beyond}: NOT MEASURED, since replaying the bytes took longer than the whole tick. Run it again"
    yield f"frames per tick: {frames_per_tick(run):.1f} for twinrig, {python.frames_per_tick:.1f} for Python"


def work(bench: Workbench) -> Iterator[Figure | str]:
    """Median work in a tick. Baseline: a python-can loop (timeout=0) that does the same job, with the same pacing."""
    yield from _compare(bench, "odrive", rig_tree(), bench.seconds(5))


def drivers(bench: Workbench) -> Iterator[Figure | str | MeasurementError]:
    """Median work in a tick, without transfer time. Baseline: each drive's usual Python library."""
    for module in pkgutil.iter_modules(baselines.__path__):
        try:
            yield from _compare(bench, module.name, rig_tree(module.name, transfer_time=False), bench.seconds(2))
        except (MeasurementError, FileError) as error:
            yield MeasurementError(f"{module.name}: {error}")


def axes(bench: Workbench) -> Iterator[Figure]:
    """Median work in a tick, for ODrives on one link. Baseline: the work for one axis, times the axes."""
    work_us = {}
    for count in _AXIS_COUNTS:
        names = ["wheel", *(f"wheel_{number}" for number in range(1, count))]
        rig = rig_tree(transfer_time=False)
        rig["axes"] = {name: rig["axes"]["wheel"] | {"node": node} for node, name in enumerate(names)}
        source = _POLICY.format(reads={f"{name}_seen": "rad/s" for name in names}, writes=dict.fromkeys(names, "rad/s"))
        path = bench.write(".py", source + "".join(_POLICY_LINE.format(axis=name) for name in names))
        connect = {f"{name}_seen": f"{name}.seen.velocity" for name in names}
        policy = {"kind": f"./{path.name}:cruise", "connect": connect | {n: f"{n}.command.velocity" for n in names}}
        work_us[count] = median_work_us(bench.run(bench.write(".rig.yaml", rig), bench.seconds(2), policy))
        name, max_ratio = (f"{count} axes", 1) if count > 1 else ("1 axis", None)
        yield Figure(name, "us", work_us[count], count * work_us[1], max_ratio)
