"""Drives a twin's block with recorded inputs, for many sets of parameters at once, on all cores.

Where a twin should start, when noise hides where the machine did.
"""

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
        *((name, "i8") for name in ("divisions", "first_row", "end_row", "first_lane", "end_lane")),
        *((name, "i8") for name in ("inputs", "restarts", "parameters", "carried", "predicted")),
    ]
)
_BLENDED = ("position", "velocity", "torque")  # between two rows, as in a run, so that a delay can be fitted
_SOURCE = """
def rollout(job_address, _):
    job = record_at(job_address, JOB)
    given, restarts, predicted = floats_at(job.inputs), floats_at(job.restarts), floats_at(job.predicted)
    inputs, outputs = stack_record(INPUTS), stack_record(OUTPUTS)
    parameters, state, clock = stack_record(PARAMETERS), stack_record(STATE), stack_record(Clock)
    period_s, divisions, first_row, rows = job.period_s, job.divisions, job.first_row, job.end_row - job.first_row
    clock.dt_s, clock.phase = period_s / divisions, Phase.RUNNING
    for lane in range(job.first_lane, job.end_lane):
        numbers = floats_at(job.parameters + 8 * lane * {number_count})
        carried = floats_at(job.carried + 8 * lane * {carried_count})
        {load}
        delay_rows = max(numbers[{number_count} - 1], 0.0) / period_s
        whole = int(delay_rows + 1e-9)
        for row in range(first_row, first_row + rows):
            later, earlier = max(row - 1 - whole, 0) * {width}, max(row - 2 - whole, 0) * {width}
            share = delay_rows - whole if given[later + {mode}] == given[earlier + {mode}] else 0.0
            {feed}
            for division in range(divisions):
                clock.tick, clock.first = row * divisions + division, row == 0 and division == 0
                clock.time_s = clock.true_time_s = clock.now_s = clock.tick * clock.dt_s
                function(inputs, outputs, parameters, state, clock)
            at = lane * 3 * rows + row - first_row
            predicted[at], predicted[at + rows] = outputs.position, outputs.velocity
            predicted[at + 2 * rows] = outputs.torque
            if not math.isnan(restarts[2 * row]):
                outputs.position = restarts[2 * row]
            if not math.isnan(restarts[2 * row + 1]):
                outputs.velocity = restarts[2 * row + 1]
        {store}
    return 0
"""

_NUDGE = 0.02  # of a doubt
_EVALUATIONS = 8


@cache
def _entry(block: Block) -> int:
    column = {name: index for index, name in enumerate(DRIVE_INPUTS)}
    carried = [f"outputs.{name}" for name in block.writes] + [f"state.{name}" for name in block.state]
    feed = {name: f"given[later + {column[name]}]" for name in block.reads}
    for name in feed.keys() & _BLENDED:
        feed[name] += f" + share * (given[earlier + {column[name]}] - {feed[name]})"
    if "load_torque" in feed:  # which is no command, and so is not delayed
        feed["load_torque"] = f"given[max(row - 1, 0) * {len(column)} + {column['load_torque']}]"
    load = [f"parameters.{name} = numbers[{n}]" for n, name in enumerate(block.parameters)]
    source = _SOURCE.format(
        number_count=len(block.parameters) + 1,
        carried_count=len(carried),
        width=len(column),
        mode=column["mode"],
        load="; ".join(load + [f"{name} = carried[{n}]" for n, name in enumerate(carried)]),
        feed="; ".join(f"inputs.{name} = {value}" for name, value in feed.items()) or "pass",
        store="; ".join(f"carried[{n}] = {name}" for n, name in enumerate(carried)),
    )
    scope: dict[str, Any] = {**vars(primitives), **vars(layout), **block.records, "JOB": _JOB, "math": math}
    scope |= {"__name__": __name__, "function": block.function}
    exec(compile(source, "<rollout>", "exec"), scope)
    try:
        return loader.load(object_code({block.name: scope["rollout"]})[block.name])
    except loader.CompileError as error:
        raise FileError(str(error)) from error


def compile_model(model: Model) -> int:
    """The address of its rollout. Raises FileError."""
    return _entry(model.design.block)


class Rollouts:
    """A twin predicts each row, and then takes up the measured motion if that row is one of its restarts."""

    def __init__(self, model: Model, recording: Recording, horizon_s: float = math.inf) -> None:
        self.model, self.recording = model, recording
        self._entry = compile_model(model)
        self._inputs = np.stack([recording.inputs[name] for name in DRIVE_INPUTS], axis=1)
        every = max(round(min(horizon_s / recording.period_s, recording.rows)), 1)
        self.restarts = np.full((recording.rows, 2), np.nan)
        for rows in recording.stretches:
            self.restarts[rows][::every] = recording.motion[rows][::every]

    def fresh_states(self, lanes: int) -> Floats:
        block = self.model.design.block
        return np.tile([*(0.0 for _ in block.writes), *block.state.values()], (lanes, 1))

    def predict(
        self, values: Floats, rows: slice = slice(None), states: Floats | None = None, divisions: int = 1
    ) -> dict[str, Floats]:
        """For each signal, a row of predictions for each row of fitted `values`. `states` are carried on in place."""
        first_row, end_row, _ = rows.indices(self.recording.rows)
        parameters, lanes = self.model.parameters(values), len(values)
        states = self.fresh_states(lanes) if states is None else states
        if not states.flags.c_contiguous or states.shape != self.fresh_states(lanes).shape:
            raise ValueError("states must be like those of fresh_states")
        predicted = np.empty((lanes, len(MOTION), end_row - first_row))
        addresses = [array.ctypes.data for array in (self._inputs, self.restarts, parameters, states, predicted)]

        def run(first_lane: int, end_lane: int) -> None:
            job = np.array(
                (self.recording.period_s, divisions, first_row, end_row, first_lane, end_lane, *addresses), _JOB
            )
            try:
                loader.call(self._entry, job.ctypes.data, 0)
            except RuntimeError:
                raise FileError(f"{self.model.kind}: raised an exception on {self.recording.name}.") from None

        over_cores(run, lanes, worthwhile=lanes * (end_row - first_row) * self.recording.period_s * divisions > 2.0)
        starts = self.recording.starts[(first_row <= self.recording.starts) & (self.recording.starts < end_row)]
        predicted[:, :2, starts - first_row] = self.restarts[starts].T  # nothing led up to these
        return dict(zip(MOTION, predicted.transpose(1, 0, 2), strict=True))


def best_shift(errors: Callable[[Floats], Floats], doubts: Floats) -> Floats:
    """Of position and velocity, within those doubts. `errors` are those after a shift."""
    first = errors(np.zeros(2))
    size = float(np.linalg.norm(first))
    if not doubts.any() or not 0 < size < np.inf:
        return np.zeros(2)

    def scaled(shares: Floats) -> Floats:
        return np.asarray(np.clip(np.nan_to_num(errors(shares * doubts) / size, nan=1.0), -1.0, 1.0))

    def slopes(shares: Floats) -> Floats:
        # Dry friction makes the errors a staircase in the start, so a tiny nudge would miss the slope.
        return np.stack([scaled(shares + step) - scaled(shares - step) for step in _NUDGE * np.eye(2)], 1) / _NUDGE / 2

    found = least_squares(scaled, np.zeros(2), slopes, bounds=(-1, 1), ftol=1e-3, max_nfev=_EVALUATIONS)
    return np.asarray(found.x * doubts)
