"""The simulator of a job's episodes. It runs them in vectorised batches if it can, and otherwise as full runs."""

import tempfile
from pathlib import Path

import numpy as np

from twinrig.analysis.judge.values import margins_of, values_of
from twinrig.analysis.run import Run
from twinrig.loop.evaluator import TIE_MARGIN
from twinrig.record.verdict import Verdict
from twinrig.runner.compilation import compile_components
from twinrig.runner.options import Options
from twinrig.runner.session import execute
from twinrig.studies.batch.job import PackedJob, SimulationJob
from twinrig.studies.batch.vectorised import BatchSimulator, Columns, NotVectorisable, concatenate
from twinrig.studies.envelope import Floats
from twinrig.util.reason_codes import ReasonCode

_SEQUENTIAL_TASK_EPISODES = 8
_REDUCERS = {"least": np.min, "greatest": np.max, "last": lambda values: values[-1]}
# Reasons that are not violations in an episode, or that have a column of their own. A fault need not be injected in
# every episode, and `usefulness` covers a world that does not finish. Vectorised episodes are judged in the same way.
_IN_COLUMNS = frozenset(
    {ReasonCode.CHECK_FAILED, ReasonCode.MEASUREMENT_FAILED, ReasonCode.DATA_MISSING, ReasonCode.NO_SAMPLE_IN_WINDOW}
    | {ReasonCode.FAULT_NOT_INJECTED, ReasonCode.FAULT_LEVEL_MISSED, ReasonCode.FAULT_NO_EFFECT}
    | {ReasonCode.STIMULUS_INCOMPLETE, ReasonCode.WINDOW_INCOMPLETE, ReasonCode.WORLD_NOT_DONE}
    | {ReasonCode.COMMAND_NOT_FOLLOWED, ReasonCode.COMMAND_NOT_SENT}
)


class Simulator:
    def __init__(self, job: SimulationJob) -> None:
        """Compile the job. Raises FileError."""
        self.job = job
        self.sequential_reason = ""  # why the episodes cannot be vectorised, if they cannot
        compile_components(job.to_graph())
        try:
            self._batch: BatchSimulator | None = BatchSimulator(job)
        except NotVectorisable as reason:
            self._batch, self.sequential_reason = None, str(reason)

    @property
    def task_episodes(self) -> int:
        """The number of episodes that are worth handing to a worker at once."""
        return self._batch.task_episodes if self._batch else _SEQUENTIAL_TASK_EPISODES

    def run(self, values: Floats, numbers: Floats) -> Columns:
        """Run one episode for each row of values. Return a column for each of the job's reductions, and these:

        - `check.NAME`: the margin, which is positive if the check passed, and NaN if it could not be judged.
        - `fault.NAME`: 1 if the fault was injected.
        - `tripped`: 1 if the run was aborted or blocked.
        - `other_failure`: 1 if the run failed or was invalid for a reason other than its checks.
        - `metric.duration`: the time at which the episode ended.
        """
        if self._batch:
            return self._batch.run(values, numbers)
        return concatenate([self.run_in_full(*pair) for pair in zip(values, numbers, strict=True)])

    def run_in_full(self, values: Floats, episode: float) -> Columns:
        """Run one episode as an ordinary run, which is recorded and then judged."""
        with tempfile.TemporaryDirectory(prefix="twinrig-episode-") as folder:
            session = execute(
                self.job.to_graph(list(values), int(episode)), Options(runs=Path(folder), is_scratch=True)
            )
            return {name: np.array([value], np.float64) for name, value in columns_of(session.wait(), self.job).items()}


def columns_of(run: Run, job: SimulationJob) -> dict[str, float]:
    """Compute an episode's columns from a recorded run of it, on any rig."""
    result, columns = run.result, {}
    with_limits = [item for item in result["measurements"] if "min" in item or "max" in item]
    for item in (*with_limits, *result["checks"]):
        if item["kind"] != "follows_twin":
            is_judged = item["margin"] is not None and (item["passed"] or item.get("broken", True))
            margin = item["margin"] or (TIE_MARGIN if item["passed"] else -TIE_MARGIN)
            columns[f"check.{item['name']}"] = margin if is_judged else np.nan
    if run.record.plan.expect:
        columns["check.expected events"] = 1.0 if all(item["passed"] for item in result["expect"]) else -1.0
    for reduction in job.reductions:
        expression = reduction.parse(run.signals.units)
        values = (margins_of if reduction.is_condition else values_of)(run.record, expression)
        columns[reduction.column] = _REDUCERS[reduction.take](values) if len(values) else np.nan  # type: ignore[operator]
    for fault in result["faults"]:
        is_read = fault["name"] not in run.record.plan.unread_faults
        columns[f"fault.{fault['name']}"] = is_read and fault.get("bound_s", fault["applied"]) > 0
    is_tripped = run.verdict in (Verdict.ABORTED, Verdict.BLOCKED)
    return dict(sorted(columns.items())) | {
        "tripped": is_tripped,
        "other_failure": not is_tripped and not _IN_COLUMNS.issuperset(run.reason_codes),
        "metric.duration": run["time"][-1] if run.signals.rows else np.nan,
    }


_worker_simulators: dict[str, tuple[Simulator, tempfile.TemporaryDirectory[str]]] = {}


def run_on_worker(job: PackedJob, values: Floats, numbers: Floats) -> Columns:
    """Run a task on a cluster worker, which keeps its simulators from one task to the next."""
    if job.identity not in _worker_simulators:
        folder = tempfile.TemporaryDirectory(prefix="twinrig-worker-")
        _worker_simulators.setdefault(job.identity, (Simulator(job.unpack(Path(folder.name))), folder))
    return _worker_simulators[job.identity][0].run(values, numbers)
