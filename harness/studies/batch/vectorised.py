"""Runs a subject's episodes side by side, in the lanes of the tick that a bench runs."""

import itertools
import math
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from twinrig.config.expressions import names_in
from twinrig.graph.build import RunGraph, build_batch
from twinrig.graph.faults.wiring import fault_row
from twinrig.loop.instance import Instance
from twinrig.loop.layout import Phase, Row
from twinrig.loop.program import RUN_ROWS
from twinrig.schema.scenario import Scenario
from twinrig.sdk.fault import RigFault
from twinrig.studies.batch.job import Reduction, SimulationJob
from twinrig.studies.batch.reductions import LAST_TIME, parse_tally, wire_tallies
from twinrig.studies.envelope import Floats
from twinrig.util.errors import ConfigError

Columns = dict[str, Floats]
_Line = tuple[int, float, float]  # a power of the key, its factor, and what is added
LANES = 272  # no power of two, or the rows of the table would all compete for the same few places in the cache
_MAX_MACHINE_BYTES = 2**26
_TICKS_AT_ONCE = 20_000  # between which Ctrl-C is heard


class NotVectorisable(Exception):
    """Why a subject's episodes must be run one by one."""


def check_tallies(scenario: Scenario) -> list[Reduction]:
    """A check against the twin is left out: here the axis is its twin."""
    tallies = []
    for check in (check for check in scenario.keys.checks if check.kind != "follows_twin"):
        if check.kind in ("whenever", "frames") or check.held_for:
            raise NotVectorisable(f"the check {check.name} looks over a stretch of time")
        text = f"not ({check.never})" if check.kind == "never" else check.expressions[0]
        take = "last" if check.kind == "finally" else "greatest" if check.kind == "eventually" else "least"
        tallies.append(Reduction(f"check.{check.name}", text, take, True, check.between))  # type: ignore[arg-type]
    return tallies


def _check_plain(graph: RunGraph) -> None:
    keys = graph.scenario.keys
    for is_there, what in (
        (any(part.design.hosted or part.design.native for part in graph.binding.components), "foreign code"),
        (keys.actions or any(isinstance(fault, RigFault) for fault in graph.scenario.faults), "rig actions"),
        (keys.expect, "expected events"),
        (keys.effects, "effects"),
        (keys.authority, "an authority"),
        (any(measurement.has_limits for measurement in keys.measurements), "measurements with limits"),
    ):
        if is_there:
            raise NotVectorisable(f"the scenario has {what}")


def _line_through(keys: tuple[float, float, float], rows: tuple[float, float, float]) -> _Line:
    """Through the outer points, and as near as may be to the middle one."""
    if np.allclose(rows, keys, rtol=1e-13, atol=0):
        return 1, 1.0, 0.0
    lines = []
    for power in (1, -1) if keys[0] > 0 else (1,):
        slope = (rows[2] - rows[0]) / (keys[2] ** power - keys[0] ** power)
        lines.append((power, slope, rows[0] - slope * keys[0] ** power))
    return min(lines, key=lambda line: abs(line[2] + line[1] * keys[1] ** line[0] - rows[1]))


class BatchSimulator:
    """Which rows a key reaches is found by trying it. That is then checked against episodes assembled one by one."""

    def __init__(self, subject: SimulationJob) -> None:
        """Raises NotInLanes, or FileError."""
        self._subject, self._own = subject, threading.local()
        nominal = subject.assembled(logs=False)
        _check_plain(nominal)
        self.tallies = [*check_tallies(nominal.scenario), *subject.tallies]
        try:
            for tally in self.tallies:
                parse_tally(tally, nominal.program.signals)
        except ConfigError:
            raise NotVectorisable("a check reads the tick's own timing") from None
        self._applied = {
            f"fault.{fault.label}": fault_row(fault, "bound_s" if fault.is_limit else "applied")
            for fault in nominal.scenario.faults
        }
        self._unread = [f"fault.{name}" for name in nominal.unread_faults()]
        self._first = nominal.program.first_values()
        self._slopes = [self._probe(index) for index in range(len(subject.knobs))]
        # Queues and histories are sized by the values that the machine is built with.
        self._roomiest = [
            max((knob.nominal, knob.low, knob.high), key=lambda value, n=n: self._with(n, value).program.size)  # type: ignore[misc]
            for n, knob in enumerate(subject.knobs)
        ]
        lane_bytes = subject.assembled(self._roomiest, logs=False).program.size
        self.count = int(np.clip(_MAX_MACHINE_BYTES // lane_bytes, 1, LANES))
        self._compare()

    def _with(self, index: int, value: float) -> RunGraph:
        values = self._subject.nominal
        values[index] = value
        return self._subject.assembled(values, logs=False)

    def _probe(self, index: int) -> dict[str, _Line]:
        """For each row that the key changes."""
        knob, lines = self._subject.knobs[index], {}
        low, high = (self._with(index, value).program.first_values() for value in (knob.low, knob.high))
        if not low.keys() == high.keys() == self._first.keys():
            raise NotVectorisable(f"{knob.key} changes how the tick is wired")
        for row in self._first:
            if not np.array_equal([low[row], high[row]], [self._first[row]] * 2, equal_nan=True):
                lines[row] = _line_through((knob.low, knob.nominal, knob.high), (low[row], self._first[row], high[row]))
        if (
            not lines
            and knob.low < knob.high
            and self._with(index, knob.low).program.differs_from(self._with(index, knob.high).program)
        ):
            raise NotVectorisable(f"{knob.key} is part of a table, and no single number")
        return lines

    def _rows(self, values: Floats) -> Columns:
        rows: Columns = {}
        for column, lines in zip(values.T, self._slopes, strict=True):
            for row, (power, slope, intercept) in lines.items():
                own = intercept + slope * column**power
                rows[row] = rows[row] + own - self._first[row] if row in rows else own
        return rows

    def _compare(self) -> None:
        knobs = self._subject.knobs
        # Rounded as a file would have them, since the last bit can decide a whole number of ticks.
        ends = np.array([float(f"{v:.15g}") for knob in knobs for v in (knob.low, knob.nominal, knob.high)])
        ends = ends.reshape(-1, 3)
        trials = np.array([[ends[n, (turn + n) % 3] for n in range(len(knobs))] for turn in range(3)] + [ends[:, 1]])
        together = self.run(trials, np.arange(len(trials), dtype=np.float64))
        for episode, values in enumerate(trials):
            graph = self._subject.assembled(values, episode, logs=False)
            first, expected = graph.program.first_values(), self._rows(values[None])
            agrees = all(np.allclose(first.get(row, np.nan), value, rtol=1e-9) for row, value in expected.items())
            alone = self._columns(self._finish(self._build(graph)))
            if not agrees or not all(np.allclose(alone[c][0], together[c][episode], 1e-6, 1e-9, True) for c in alone):
                raise NotVectorisable("a key that varies does more than set one of the tick's numbers")

    def _build(self, graph: RunGraph) -> Instance:
        program = graph.program
        tallied = [name for tally in self.tallies for name in names_in(tally.expression)]
        for axis, prediction in itertools.product(graph.parts.axes, ("twin", "ahead")):
            program.drop_unread(f"{axis}.{prediction}", tallied)  # which would take two thirds of the time
        wire_tallies(program, self.tallies)
        return build_batch(graph)

    def run(self, values: Floats, episodes: Floats) -> Columns:
        """Threads may call this at once: each has a machine of its own."""
        if not hasattr(self._own, "instance"):
            self._own.instance = self._build(self._subject.assembled(self._roomiest, lanes=self.count, logs=False))
            self._own.instance.link_here()
            self._own.fresh = self._own.instance.save()
        instance, tables = self._own.instance, []
        rows = self._rows(values) | {RUN_ROWS[Row.EPISODE]: episodes}
        numbers, given = [instance.compiled.rows[row] for row in rows], np.array(list(rows.values()))
        for first in range(0, len(values), self.count):
            used = min(len(values) - first, self.count)
            instance.restore(self._own.fresh)
            instance.table[numbers, :used] = given[:, first : first + used]
            instance.table[Row.DONE, used:], instance.table[Row.ACTIVE, used:] = 1.0, 0.0
            tables.append(self._finish(instance)[:, :used])
        return self._columns(np.hstack(tables))

    def _finish(self, instance: Instance) -> Floats:
        """The rows that `_columns` reads. Python does little for each batch, since other threads wait for it."""
        while instance.phase != Phase.CLOSED:
            instance.run(_TICKS_AT_ONCE)
        tallied = [f"tally:{tally.column}" for tally in self.tallies]
        wanted = (*tallied, *self._applied.values(), RUN_ROWS[Row.TRIP], LAST_TIME)
        return instance.table[[instance.compiled.rows[row] for row in wanted]]

    def _columns(self, table: Floats) -> Columns:
        tallied, applied, (tripped, ended_s) = table[: len(self.tallies)], table[len(self.tallies) : -2], table[-2:]
        names = (tally.column for tally in self.tallies)
        columns = dict(zip(names, np.where(np.isinf(tallied), np.nan, tallied), strict=True))
        columns |= zip(self._applied, np.sign(applied), strict=True)
        columns |= dict.fromkeys(self._unread, np.zeros(len(ended_s)))
        return columns | {
            "tripped": 1.0 * (tripped != 0),
            "unsound": np.zeros(len(ended_s)),
            "metric.duration": ended_s,
        }


def alike_together(values: Floats, depth: int = 0) -> NDArray[np.intp]:
    """An order for episodes, by halving along each key in turn. Lanes wait for the longest, and like ones end alike."""
    if len(values) <= LANES or not values.size:
        return np.arange(len(values))
    half = math.ceil(len(values) / LANES) // 2 * LANES
    order = np.argsort(values[:, depth % values.shape[1]])
    return np.concatenate([part[alike_together(values[part], depth + 1)] for part in (order[:half], order[half:])])


def joined(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
