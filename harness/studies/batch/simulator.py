"""Runs a subject's episodes: in lanes where it can, and otherwise one by one, as whole runs."""

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from twinrig.analysis.judge.values import margins_of, values_of
from twinrig.analysis.run import Run
from twinrig.loop.evaluator import HAIR
from twinrig.record.verdict import Verdict
from twinrig.runner.compilation import compile_components
from twinrig.runner.options import Options
from twinrig.runner.session import execute
from twinrig.studies.batch.job import SimulationJob
from twinrig.studies.batch.reductions import parse_tally
from twinrig.studies.batch.vectorised import BatchSimulator, Columns, NotVectorisable, joined
from twinrig.studies.envelope import Floats
from twinrig.util.reason_codes import ReasonCode

_TAKERS = {"least": np.min, "greatest": np.max, "last": lambda values: values[-1]}
# Reasons that are no violation in an episode, or that a column of their own accounts for. A fault need not act in
# every episode, and `usefulness` judges a world that is not done. Episodes in lanes are judged the same way.
_IN_COLUMNS = frozenset(
    {ReasonCode.CHECK_FAILED, ReasonCode.MEASUREMENT_FAILED, ReasonCode.DATA_MISSING, ReasonCode.NO_SAMPLE_IN_WINDOW}
    | {ReasonCode.FAULT_NOT_INJECTED, ReasonCode.FAULT_LEVEL_MISSED, ReasonCode.FAULT_NO_EFFECT}
    | {ReasonCode.STIMULUS_INCOMPLETE, ReasonCode.WINDOW_INCOMPLETE, ReasonCode.WORLD_NOT_DONE}
    | {ReasonCode.COMMAND_NOT_FOLLOWED, ReasonCode.COMMAND_NOT_SENT}
)


class Simulator:
    def __init__(self, subject: SimulationJob) -> None:
        """Raises FileError."""
        self.subject, self.why_slow = subject, ""
        compile_components(subject.assembled())
        try:
            self._lanes: BatchSimulator | None = BatchSimulator(subject)
        except NotVectorisable as reason:
            self._lanes, self.why_slow = None, str(reason)

    def run(self, values: Floats, episodes: Floats) -> Columns:
        """`check.NAME` is a margin, above 0 if it held, and NaN if it could not be judged. `fault.NAME` is 1 if
        it applied. `unsound` is 1 if the run failed or was invalid for some other reason than its checks."""
        if self._lanes:
            return self._lanes.run(values, episodes)
        return joined([self._run_whole(*pair) for pair in zip(values, episodes, strict=True)])

    def _run_whole(self, values: Floats, episode: float) -> Columns:
        with tempfile.TemporaryDirectory(prefix="twinrig-episode-") as folder:
            session = execute(
                self.subject.assembled(list(values), int(episode)), Options(runs=Path(folder), is_scratch=True)
            )
            return {
                name: np.array([value], np.float64) for name, value in columns_of(session.wait(), self.subject).items()
            }


def columns_of(run: Run, subject: SimulationJob) -> dict[str, float]:
    """What a simulator would give for an episode, from a run of it on any rig."""
    result, found = run.result, {}
    limited = [item for item in result["measurements"] if "min" in item or "max" in item]
    for name, item in (
        (item["name"], item) for item in (*limited, *result["checks"]) if item["kind"] != "follows_twin"
    ):
        is_judged = item["margin"] is not None and (item["passed"] or item.get("broken", True))
        found[f"check.{name}"] = item["margin"] or (HAIR if item["passed"] else -HAIR) if is_judged else np.nan
    if run.record.plan.expect:
        found["check.expected events"] = 1.0 if all(item["passed"] for item in result["expect"]) else -1.0
    for tally in subject.tallies:
        expression = parse_tally(tally, run.signals.units)
        values = (margins_of if tally.is_condition else values_of)(run.record, expression)
        found[tally.column] = _TAKERS[tally.take](values) if len(values) else np.nan  # type: ignore[operator]
    for fault in result["faults"]:
        is_read = fault["name"] not in run.record.plan.unread_faults
        found[f"fault.{fault['name']}"] = is_read and fault.get("bound_s", fault["applied"]) > 0
    is_tripped = run.verdict in (Verdict.ABORTED, Verdict.BLOCKED)
    ended_s = run["time"][-1] if run.signals.rows else np.nan
    return dict(sorted(found.items())) | {
        "tripped": is_tripped,
        "unsound": not is_tripped and not _IN_COLUMNS.issuperset(run.reason_codes),
        "metric.duration": ended_s,
    }


_remote: dict[str, tuple[Simulator, tempfile.TemporaryDirectory[str]]] = {}


def run_remotely(
    identity: str, bare: SimulationJob, files: Mapping[str, bytes], values: Floats, episodes: Floats
) -> Columns:
    """On a worker, which shares no files with the study, and keeps its simulators from task to task."""
    if identity not in _remote:
        folder = tempfile.TemporaryDirectory(prefix="twinrig-worker-")
        _remote.setdefault(identity, (Simulator(bare.unpacked(files, Path(folder.name))), folder))
    return _remote[identity][0].run(values, episodes)


def without_documents(subject: SimulationJob) -> SimulationJob:
    return dataclasses.replace(subject, scenario=None, rig=None)  # type: ignore[arg-type]
