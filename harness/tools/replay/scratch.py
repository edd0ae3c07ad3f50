"""Runs in virtual time whose folders are thrown away.

Writes a scenario into another folder, from where its relative paths still lead to the same files.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from twinrig.analysis.run import Run
from twinrig.graph.build import RunGraph, build_graph
from twinrig.record.result import RunResult
from twinrig.runner.options import Options
from twinrig.runner.session import execute
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.util.errors import FileError

VIRTUAL_FORMS = ("sim", "lockstep")

_MAY_NAME_FILES = ("world", "inputs", "policy", "faults")


@contextlib.contextmanager
def scratch_run(graph: RunGraph) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(prefix="twinrig-scratch-") as folder:
        yield execute(graph, Options(runs=Path(folder), is_scratch=True)).wait()


def simulate(
    scenario: Scenario, rig: Rig, seed: int | None = None, windows: Mapping[str, Sequence[float]] | None = None
) -> RunResult:
    """The scenario's own blocks must be known to compile. Raises FileError."""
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


def check_destination(out: Path, source: Path) -> None:
    """Before the work that would be lost."""
    if out.is_dir():
        raise FileError(f"--out {out}: is a folder. Name a file, such as {out / 'small.scenario.yaml'}.")
    if out.exists() and out.samefile(source):
        raise FileError(f"--out {out}: is the scenario that is being shrunk. Name another file.")


def save_scenario(scenario: Scenario, out: Path, heading: str, **keys: str) -> None:
    """`heading` becomes a comment, and `keys` replace the scenario's."""
    document = scenario.document.copy()
    for key in (key for key in _MAY_NAME_FILES if key in document.tree):
        document.tree[key] = _rebased(document.tree[key], document.path.parent, out.resolve().parent)
    document.tree |= keys
    comment = "".join(f"# {line}\n" for line in heading.splitlines())
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(comment + document.to_yaml(), encoding="utf-8")
    except OSError as error:
        raise FileError(f"--out {out}: cannot be written: {error.strerror}.") from error


def _rebased(node: Any, source: Path, target: Path) -> Any:
    if isinstance(node, dict):
        return {key: _rebased(value, source, target) for key, value in node.items()}
    if isinstance(node, list):
        return [_rebased(item, source, target) for item in node]
    if isinstance(node, str) and ("." in node or "/" in node) and not os.path.isabs(node):
        for file in (node, node.rpartition(":")[0]):  # as in ./hold.py:hold
            if os.path.isfile(source / file):
                moved = os.path.relpath((source / file).resolve(), target)
                return (moved if moved.startswith("../") else f"./{moved}") + node.removeprefix(file)
    return node
