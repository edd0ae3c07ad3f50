"""Compiled simulation of a twin on recorded inputs, for many parameter sets at once and on all cores."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from twinrig.calibration.dataset import Recording
from twinrig.calibration.model import Floats, Model
from twinrig.loop import layout
from twinrig.loop.block import Block
from twinrig.loop.jit import loader, primitives
from twinrig.loop.jit.cache import object_code
from twinrig.loop.threads import over_cores
from twinrig.models.servo import DRIVE_INPUTS, MOTION
from twinrig.util.errors import FileError

_JOB = np.dtype(
    [
        ("period_s", "f8"),
        *((name, "i8") for name in ("substeps", "first_row", "end_row", "first_set", "end_set")),
        *((name, "i8") for name in ("inputs", "restarts", "parameters", "states", "predicted")),
    ]
)
# Delayed commands are interpolated between two rows, as in a run, so that the delay is a continuous parameter.
_INTERPOLATED = ("position", "velocity", "torque")
_SOURCE = """
def rollout(job_address, _):
    job = record_at(job_address, JOB)
    recorded, restarts, predicted = floats_at(job.inputs), floats_at(job.restarts), floats_at(job.predicted)
    inputs, outputs = stack_record(INPUTS), stack_record(OUTPUTS)
    parameters, state, clock = stack_record(PARAMETERS), stack_record(STATE), stack_record(Clock)
    period_s, substeps, first_row, rows = job.period_s, job.substeps, job.first_row, job.end_row - job.first_row
    clock.dt_s, clock.phase = period_s / substeps, Phase.RUNNING
    for index in range(job.first_set, job.end_set):
        numbers = floats_at(job.parameters + 8 * index * {number_count})
        states = floats_at(job.states + 8 * index * {state_count})
        {load}
        delay_rows = max(numbers[{number_count} - 1], 0.0) / period_s
        whole_rows = int(delay_rows + 1e-9)
        for row in range(first_row, first_row + rows):
            later, earlier = max(row - 1 - whole_rows, 0) * {width}, max(row - 2 - whole_rows, 0) * {width}
            fraction = delay_rows - whole_rows if recorded[later + {mode}] == recorded[earlier + {mode}] else 0.0
            {feed}
            for substep in range(substeps):
                clock.tick, clock.first = row * substeps + substep, row == 0 and substep == 0
                clock.time_s = clock.true_time_s = clock.now_s = clock.tick * clock.dt_s
                function(inputs, outputs, parameters, state, clock)
            at = index * 3 * rows + row - first_row
            predicted[at], predicted[at + rows] = outputs.position, outputs.velocity
            predicted[at + 2 * rows] = outputs.torque
            if not math.isnan(restarts[2 * row]):
                outputs.position = restarts[2 * row]
            if not math.isnan(restarts[2 * row + 1]):
                outputs.velocity = restarts[2 * row + 1]
        {store}
    return 0
"""

_DIFFERENCE_STEP = 0.02  # relative to the bounds on the initial state
_MAX_EVALUATIONS = 8


@cache
def _compile_block(block: Block) -> int:
    """Generate and compile the rollout function for a block, and return its address."""
    column = {name: index for index, name in enumerate(DRIVE_INPUTS)}
    state_fields = [f"outputs.{name}" for name in block.writes] + [f"state.{name}" for name in block.state]
    feed = {name: f"recorded[later + {column[name]}]" for name in block.reads}
    for name in feed.keys() & _INTERPOLATED:
        feed[name] += f" + fraction * (recorded[earlier + {column[name]}] - {feed[name]})"
    if "load_torque" in feed:  # not a command, so it is not delayed
        feed["load_torque"] = f"recorded[max(row - 1, 0) * {len(column)} + {column['load_torque']}]"
    load = [f"parameters.{name} = numbers[{n}]" for n, name in enumerate(block.parameters)]
    source = _SOURCE.format(
        number_count=len(block.parameters) + 1,
        state_count=len(state_fields),
        width=len(column),
        mode=column["mode"],
        load="; ".join(load + [f"{name} = states[{n}]" for n, name in enumerate(state_fields)]),
        feed="; ".join(f"inputs.{name} = {value}" for name, value in feed.items()) or "pass",
        store="; ".join(f"states[{n}] = {name}" for n, name in enumerate(state_fields)),
    )
    scope: dict[str, Any] = {**vars(primitives), **vars(layout), **block.records, "JOB": _JOB, "math": math}
    scope |= {"__name__": __name__, "function": block.function}
    exec(compile(source, "<rollout>", "exec"), scope)
    try:
        return loader.load(object_code({block.name: scope["rollout"]})[block.name])
    except loader.CompileError as error:
        raise FileError(str(error)) from error


def compile_model(model: Model) -> int:
    """Compile the model's rollout function, and return its address. Raises FileError."""
    return _compile_block(model.spec.block)


class Rollouts:
    """Simulations of one model on one recording.

    `restarts` has a position and a velocity for each row. After predicting a row, the twin is reset to those that are
    not NaN: the measured state, at the start of each segment and then once per horizon.
    """

    def __init__(self, model: Model, recording: Recording, horizon_s: float = math.inf) -> None:
        self.model, self.recording = model, recording
        self._entry = compile_model(model)
        self._inputs = np.stack([recording.inputs[name] for name in DRIVE_INPUTS], axis=1)
        horizon_rows = max(round(min(horizon_s / recording.period_s, recording.rows)), 1)
        self.restarts = np.full((recording.rows, 2), np.nan)
        for rows in recording.segments:
            self.restarts[rows][::horizon_rows] = recording.motion[rows][::horizon_rows]

    def initial_states(self, set_count: int) -> Floats:
        """Return the block's initial outputs and state, one row per parameter set."""
        block = self.model.spec.block
        return np.tile([*(0.0 for _ in block.writes), *block.state.values()], (set_count, 1))

    def predict(
        self, values: Floats, rows: slice = slice(None), states: Floats | None = None, substeps: int = 1
    ) -> dict[str, Floats]:
        """Simulate each row of fitted `values`, and return one row of predictions per parameter set and signal.

        `states` is updated in place, so that a later call can continue the simulation.
        """
        first_row, end_row, _ = rows.indices(self.recording.rows)
        parameters, set_count = self.model.parameters(values), len(values)
        states = self.initial_states(set_count) if states is None else states
        if not states.flags.c_contiguous or states.shape != self.initial_states(set_count).shape:
            raise ValueError("states must have the shape and layout of initial_states()")
        predicted = np.empty((set_count, len(MOTION), end_row - first_row))
        addresses = [array.ctypes.data for array in (self._inputs, self.restarts, parameters, states, predicted)]

        def run(first_set: int, end_set: int) -> None:
            job = np.array(
                (self.recording.period_s, substeps, first_row, end_row, first_set, end_set, *addresses), _JOB
            )
            try:
                loader.call(self._entry, job.ctypes.data, 0)
            except RuntimeError:
                raise FileError(f"{self.model.kind}: raised an exception on {self.recording.name}.") from None

        simulated_s = set_count * (end_row - first_row) * self.recording.period_s * substeps
        over_cores(run, set_count, worthwhile=simulated_s > 2.0)
        starts = self.recording.segment_starts
        starts = starts[(first_row <= starts) & (starts < end_row)]
        predicted[:, :2, starts - first_row] = self.restarts[starts].T  # no earlier rows to predict from
        return dict(zip(MOTION, predicted.transpose(1, 0, 2), strict=True))


def fit_initial_offset(residuals: Callable[[Floats], Floats], bounds: Floats) -> Floats:
    """Find the offset to the initial position and velocity, within `bounds`, that minimises `residuals(offset)`."""
    initial = residuals(np.zeros(2))
    norm = float(np.linalg.norm(initial))
    if not bounds.any() or not 0 < norm < np.inf:
        return np.zeros(2)

    def scaled(point: Floats) -> Floats:
        return np.asarray(np.clip(np.nan_to_num(residuals(point * bounds) / norm, nan=1.0), -1.0, 1.0))

    def jacobian(point: Floats) -> Floats:
        # Coulomb friction makes the residuals a staircase in the initial state, so a tiny step would miss the slope.
        differences = [scaled(point + step) - scaled(point - step) for step in _DIFFERENCE_STEP * np.eye(2)]
        return np.stack(differences, 1) / _DIFFERENCE_STEP / 2

    solution = least_squares(scaled, np.zeros(2), jacobian, bounds=(-1, 1), ftol=1e-3, max_nfev=_MAX_EVALUATIONS)
    return np.asarray(solution.x * bounds)
