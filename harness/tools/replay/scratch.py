"""Temporary runs in virtual time, whose folders are deleted afterwards."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from twinrig.analysis.run import Run
from twinrig.graph.build import RunGraph, build_graph
from twinrig.record.result import RunResult
from twinrig.runner.options import Options
from twinrig.runner.session import execute
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario

VIRTUAL_FORMS = ("sim", "lockstep")


@contextlib.contextmanager
def scratch_run(graph: RunGraph) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(prefix="twinrig-scratch-") as folder:
        yield execute(graph, Options(runs=Path(folder), is_scratch=True)).wait()


def simulate(
    scenario: Scenario, rig: Rig, seed: int | None = None, windows: Mapping[str, Sequence[float]] | None = None
) -> RunResult:
    """Run a scenario in virtual time, and return its result. Its blocks must be known to compile. Raises FileError."""
    if rig.realtime or not rig.is_substituted:
        raise ValueError("a scratch run needs a rig that was loaded as sim or lockstep")
    with scratch_run(build_graph(scenario, rig, seed, recorded_windows=windows)) as run:
        return run.evaluation


def margins_by_name(result: RunResult) -> dict[str, float | None]:
    """Return the margin of each check, and of each measurement that has limits."""
    return {item.name: item.margin for item in result.judged}


def margin_changes(result: RunResult, reference: RunResult) -> dict[str, float | None]:
    """Return each margin minus the reference's, or None where either has none."""
    others = margins_by_name(reference)
    return {
        name: None if margin is None or (other := others.get(name)) is None else margin - other
        for name, margin in margins_by_name(result).items()
    }
