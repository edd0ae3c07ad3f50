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
from twinrig.runner.options import Options
from twinrig.runner.session import Session
from twinrig.schema.rig import Rig
from twinrig.schema.scenario import Scenario
from twinrig.util.errors import FileError

VIRTUAL_FORMS = ("sim", "lockstep")
Result = dict[str, Any]  # the content of a `run.json`

_MAY_NAME_FILES = ("world", "inputs", "policy", "faults")


@contextlib.contextmanager
def scratch_run(graph: RunGraph) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(prefix="twinrig-scratch-") as folder:
        session = Session(graph, Options(runs=Path(folder), is_scratch=True))
        session.start()
        yield session.wait()


def simulate(
    scenario: Scenario, rig: Rig, seed: int | None = None, windows: Mapping[str, Sequence[float]] | None = None
) -> Result:
    """The scenario's own blocks must be known to compile. Raises FileError."""
    if rig.realtime or not rig.is_substituted:
        raise ValueError("a scratch run needs a rig that was loaded as sim or lockstep")
    with scratch_run(build_graph(scenario, rig, seed, recorded_windows=windows)) as run:
        return run.result


def judged_items(result: Mapping[str, Any]) -> dict[str, Any]:
    """By name, each check, and each measurement that has limits."""
    limited = [item for item in result.get("measurements", ()) if item.get("margin") is not None]
    return {item["name"]: item for item in (*limited, *result["checks"])}


def margin_changes(result: Mapping[str, Any], reference: Mapping[str, Any]) -> dict[str, float | None]:
    """Each margin minus the reference's; None where either has none."""
    others = {name: item["margin"] for name, item in judged_items(reference).items()}
    return {
        name: None if item["margin"] is None or others.get(name) is None else item["margin"] - others[name]
        for name, item in judged_items(result).items()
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
