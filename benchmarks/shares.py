"""The time that each step of a tick takes."""

import itertools
from collections.abc import Iterator

import numpy as np

from benchmarks.workbench import Workbench, rig_tree
from twinrig.loop.block import block
from twinrig.loop.clock import monotonic_ns
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock, Phase
from twinrig.loop.program import Program
from twinrig.runner.options import Options

_MIN_SHARE = 0.02
_WRAP_NS = 2**50  # keeps nanoseconds exact in a float


class _Reading(Record):
    ns: float


@block
def read_clock(_i: Record, now: _Reading, _p: Record, _s: Record, _c: Clock) -> None:
    now.ns = monotonic_ns() % _WRAP_NS


def _time_each_step(program: Program) -> list[str]:
    """Insert a clock reading before each step N, as the signal `clock.N`, and return the steps' labels."""
    steps = program.steps
    for number in range(len(steps) + 1):
        writes = {"ns": program.signal(f"clock.{number}", "")}
        program.add(f"clock {number}", read_clock, writes=writes, index=2 * number)
    return [step.label if step.phases & Phase.RUNNING else "" for step in steps]


def steps(bench: Workbench) -> Iterator[str]:
    """Median time in each step of an ODrive's tick. The clock is read between the steps, which adds overhead."""
    options = Options(bench.write(".rig.yaml", rig_tree()), runs=bench.folder / "runs")
    graph = bench.build_graph(options, bench.seconds(3))
    labels = _time_each_step(graph.program)
    run = bench.execute_run(graph, options)
    clocks_us = [run[f"clock.{number}"] / 1e3 for number in range(len(labels) + 1)]
    elapsed_us = [float(np.median(after - before)) for before, after in itertools.pairwise(clocks_us)]
    shares = [(us, label) for us, label in zip(elapsed_us, labels, strict=True) if label]
    shares.append(
        (float(np.median(1e6 * run["tick.work"] - clocks_us[-1] + clocks_us[0])), "host requests, guard and record")
    )
    total_us = sum(us for us, _ in shares)
    small_us = [us for us, _ in shares if us < _MIN_SHARE * total_us]
    large = sorted((share for share in shares if share[0] >= _MIN_SHARE * total_us), reverse=True)
    for us, label in (*large, (sum(small_us), f"{len(small_us)} other steps"), (total_us, "total")):
        yield f"{label:32} {us:6.2f} us {us / total_us:5.0%}"
