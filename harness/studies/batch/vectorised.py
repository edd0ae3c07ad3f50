"""Vectorised simulation: the tick that runs on a bench, stepping a whole batch of episodes at once.

Each episode of a batch has one lane, which is a column of the signal table.
"""

import itertools
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinrig.config.expressions import names_in
from twinrig.graph.build import RunGraph, build_batch
from twinrig.graph.faults.wiring import fault_row
from twinrig.loop.instance import Instance
from twinrig.loop.layout import Phase, Row
from twinrig.loop.program import RUN_ROWS, Program
from twinrig.models.foreign.fmu_native import FmuNative
from twinrig.schema.scenario import Scenario
from twinrig.sdk.fault import RigFault
from twinrig.studies.batch.job import Reduction, SimulationJob, SweptParameter
from twinrig.studies.batch.reductions import END_TIME_ROW, add_reductions, result_row
from twinrig.studies.envelope import Floats
from twinrig.util.errors import ConfigError

Columns = dict[str, Floats]
LANES = 272  # not a power of two, which would map all rows of the table to the same few cache sets
_LANES_OF_NATIVE_PLANT = 4  # each has a model and data of its own, and all must fit into the cache
_MAX_INSTANCE_BYTES = 2**26
_TICKS_PER_CALL = 20_000  # Python handles Ctrl-C between calls


class NotVectorisable(Exception):
    """A job's episodes must be run one at a time. The message says why."""


def check_reductions(scenario: Scenario) -> list[Reduction]:
    """Return a reduction for each check. Checks against the twin are skipped, since the twin simulates the axis."""
    reductions = []
    for check in (check for check in scenario.keys.checks if check.kind != "follows_twin"):
        if check.kind in ("whenever", "frames") or check.held_for:
            raise NotVectorisable(f"check {check.name} needs the signal history")
        text = f"not ({check.never})" if check.kind == "never" else check.expressions[0]
        take = "last" if check.kind == "finally" else "greatest" if check.kind == "eventually" else "least"
        reductions.append(Reduction(f"check.{check.name}", text, take, True, check.between))  # type: ignore[arg-type]
    return reductions


def _check_vectorisable(graph: RunGraph) -> None:
    keys, components = graph.scenario.keys, graph.binding.components
    for is_used, feature in (
        (
            any(part.spec.hosted or part.spec.native for part in components),
            "Python, C or FMU code, or uses ONNX Runtime",
        ),
        (graph.rig.plant and isinstance(graph.rig.plant.model.spec.native, FmuNative), "an FMU as its plant"),
        (keys.actions or any(isinstance(fault, RigFault) for fault in graph.scenario.faults), "rig actions"),
        (keys.expect, "expected events"),
        (keys.effects, "`effects`"),
        (keys.authority, "an `authority`"),
        (any(measurement.has_limits for measurement in keys.measurements), "measurements with limits"),
        (bool(keys.steps), "steps"),
    ):
        if is_used:
            raise NotVectorisable(f"the scenario has {feature}")


class _Fit(NamedTuple):
    """A row as a function of a parameter: (intercept + slope * parameter**power)**outer_power."""

    power: int
    slope: float
    intercept: float
    outer_power: int = 1

    def at(self, values: Floats) -> Floats:
        return np.asarray((self.intercept + self.slope * values**self.power) ** self.outer_power)


def _fit_row(values: tuple[float, float, float], rows: tuple[float, float, float]) -> _Fit:
    """Fit linear and reciprocal functions through the outer points, and keep the one closest to the middle point."""
    if np.allclose(rows, values, rtol=1e-13, atol=0):
        return _Fit(1, 1.0, 0.0)
    powers = [(1, 1), *([(-1, 1)] if values[0] > 0 else [])]
    if all(0 < row < math.inf for row in rows):  # such as a torque over the sum of two inertias
        powers.append((1, -1))
    fits = []
    for power, outer in powers:
        slope = (rows[2] ** outer - rows[0] ** outer) / (values[2] ** power - values[0] ** power)
        fits.append(_Fit(power, slope, rows[0] ** outer - slope * values[0] ** power, outer))
    errors = [abs(float(fit.at(np.array(values[1]))) - rows[1]) for fit in fits]
    # The simplest that is right but for rounding. If the middle point is an end, they all are.
    enough = min(errors) + 1e-14 * abs(rows[1])
    return next((fit for fit, error in zip(fits, errors, strict=True) if error <= enough), fits[0])


class BatchSimulator:
    """A simulator that sets each episode's parameters directly in the rows of the signal table.

    It finds the rows that a parameter affects by building the graph with trial values. It then verifies the result
    against episodes that were built one at a time.
    """

    def __init__(self, job: SimulationJob) -> None:
        """Probe and verify the job. Raises NotVectorisable or FileError."""
        self._job, self._per_thread = job, threading.local()
        nominal = job.to_graph(logs=False)
        _check_vectorisable(nominal)
        self._reductions = [*check_reductions(nominal.scenario), *job.reductions]
        try:
            for reduction in self._reductions:
                reduction.parse(nominal.program.signals)
        except ConfigError:
            raise NotVectorisable("a check reads the timing of the tick") from None
        self._fault_rows = {
            f"fault.{fault.label}": fault_row(fault, "bound_s" if fault.is_limit else "applied")
            for fault in nominal.scenario.faults
        }
        self._unread_faults = [f"fault.{name}" for name in nominal.unread_faults()]
        self._nominal_rows = nominal.program.first_values()
        self._fits, self._sizing_values = list[dict[str, _Fit]](), []
        for index, parameter in enumerate(job.parameters):
            at_low, at_high = self._program_with(index, parameter.low), self._program_with(index, parameter.high)
            self._fits.append(self._probe(parameter, at_low, at_high))
            # Queues and delay lines are sized when the graph is built, so build it with the values that need most.
            programs = {parameter.low: at_low, parameter.high: at_high}
            largest = max(programs, key=lambda value: programs[value].size)
            self._sizing_values.append(largest if programs[largest].size > nominal.program.size else parameter.nominal)
        lane_bytes = job.to_graph(self._sizing_values, logs=False).program.size
        most = _LANES_OF_NATIVE_PLANT if nominal.program.has_native_code else LANES
        self._lanes = int(np.clip(_MAX_INSTANCE_BYTES // lane_bytes, 1, most))
        self.task_episodes = self._lanes if nominal.program.has_native_code else LANES
        self._verify()

    def run(self, values: Floats, numbers: Floats) -> Columns:
        """Run one episode for each row of values. This is thread-safe, because each thread has its own instance."""
        local = self._per_thread
        if not hasattr(local, "instance"):
            local.instance = self._instantiate(self._job.to_graph(self._sizing_values, lanes=self._lanes, logs=False))
            local.instance.link_here()
            local.initial_state = local.instance.save()
        instance, tables = local.instance, []
        rows = self._row_values(values) | {RUN_ROWS[Row.EPISODE]: numbers}
        indices, inputs = [instance.compiled.rows[row] for row in rows], np.array(list(rows.values()))
        for first in range(0, len(values), self._lanes):
            used = min(len(values) - first, self._lanes)
            instance.restore(local.initial_state)
            instance.table[indices, :used] = inputs[:, first : first + used]
            instance.table[Row.DONE, used:], instance.table[Row.ACTIVE, used:] = 1.0, 0.0
            tables.append(self._run_to_end(instance)[:, :used])
        return self._to_columns(np.hstack(tables))

    def _program_with(self, index: int, value: float) -> Program:
        """Build the program with one parameter changed from nominal."""
        values = self._job.nominal
        values[index] = value
        return self._job.to_graph(values, logs=False).program

    def _probe(self, parameter: SweptParameter, at_low: Program, at_high: Program) -> dict[str, _Fit]:
        """Return a fit for each row that the parameter affects."""
        nominal = self._nominal_rows
        low, high = at_low.first_values(), at_high.first_values()
        if not low.keys() == high.keys() == nominal.keys():
            raise NotVectorisable(f"{parameter.key} changes the structure of the run graph")
        fits = {
            row: _fit_row((parameter.low, parameter.nominal, parameter.high), (low[row], nominal[row], high[row]))
            for row in nominal
            if not np.array_equal([low[row], high[row]], [nominal[row]] * 2, equal_nan=True)
        }
        if not fits and parameter.low < parameter.high and at_low.differs_from(at_high):
            raise NotVectorisable(f"{parameter.key} is part of a table")
        return fits

    def _row_values(self, values: Floats) -> Columns:
        """Return the initial values of the affected rows. The effects of several parameters on a row add up."""
        rows: Columns = {}
        for column, fits in zip(values.T, self._fits, strict=True):
            for row, fit in fits.items():
                fitted = fit.at(column)
                rows[row] = rows[row] + fitted - self._nominal_rows[row] if row in rows else fitted
        return rows

    def _verify(self) -> None:
        """Check on four trial episodes that the batch gives the same results as separately built graphs."""
        parameters = self._job.parameters
        # Round as an override does, because the last bit can change a whole number of ticks.
        levels = np.array([float(f"{v:.15g}") for p in parameters for v in (p.low, p.nominal, p.high)]).reshape(-1, 3)
        rotations = [[levels[n, (shift + n) % 3] for n in range(len(parameters))] for shift in range(3)]
        trials = np.array([*rotations, levels[:, 1]])
        batch = self.run(trials, np.arange(len(trials), dtype=np.float64))
        for episode, values in enumerate(trials):
            graph = self._job.to_graph(values, episode, logs=False)
            built, fitted = graph.program.first_values(), self._row_values(values[None])
            rows_agree = all(np.allclose(built.get(row, np.nan), value, rtol=1e-9) for row, value in fitted.items())
            # A robot's contacts amplify a difference in the last bit, and the rows have just been compared.
            for row, value in fitted.items() if rows_agree else ():
                graph.program.set(row, float(value[0]))
            single = self._to_columns(self._run_to_end(self._instantiate(graph)))
            results_agree = all(
                np.allclose(single[name][0], batch[name][episode], rtol=1e-6, atol=1e-9, equal_nan=True)
                for name in single
            )
            if not (rows_agree and results_agree):
                raise NotVectorisable("a variable does more than set a numeric parameter of the simulation")

    def _instantiate(self, graph: RunGraph) -> Instance:
        needed = [name for reduction in self._reductions for name in names_in(reduction.expression)]
        # The twin's predictions would take two thirds of the time, so drop those that nothing reads.
        for axis, prediction in itertools.product(graph.parts.axes, ("twin", "ahead")):
            graph.program.drop_unread(f"{axis}.{prediction}", needed)
        add_reductions(graph.program, self._reductions)
        return build_batch(graph)

    def _run_to_end(self, instance: Instance) -> Floats:
        """Run a batch, and return the rows that `_to_columns` needs. Keep this short: it holds the GIL."""
        while instance.phase != Phase.CLOSED:
            instance.run(_TICKS_PER_CALL)
        rows = (*map(result_row, self._reductions), *self._fault_rows.values(), RUN_ROWS[Row.TRIP], END_TIME_ROW)
        return instance.table[[instance.compiled.rows[row] for row in rows]]

    def _to_columns(self, table: Floats) -> Columns:
        count = len(self._reductions)
        results, injected, (tripped, end_times_s) = table[:count], table[count:-2], table[-2:]
        names = (reduction.column for reduction in self._reductions)
        columns = dict(zip(names, np.where(np.isinf(results), np.nan, results), strict=True))
        columns |= zip(self._fault_rows, np.sign(injected), strict=True)
        columns |= dict.fromkeys(self._unread_faults, np.zeros(len(end_times_s)))
        return columns | {
            "tripped": 1.0 * (tripped != 0),
            "other_failure": np.zeros(len(end_times_s)),
            "metric.duration": end_times_s,
        }


def group_similar(values: Floats, depth: int = 0) -> NDArray[np.intp]:
    """Return an order that puts similar episodes in the same batch, by splitting on each parameter in turn.

    A batch takes as long as its longest episode, and similar episodes end at similar times.
    """
    if len(values) <= LANES or not values.size:
        return np.arange(len(values))
    half = math.ceil(len(values) / LANES) // 2 * LANES
    order = np.argsort(values[:, depth % values.shape[1]])
    return np.concatenate([part[group_similar(values[part], depth + 1)] for part in (order[:half], order[half:])])


def concatenate(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
