"""Finds each run's place in a study's envelope, or the reason why it teaches nothing. No code of a run is executed."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from twinrig.analysis.recordings import machine_trips
from twinrig.analysis.run import Run, open_run
from twinrig.config.document import Document, dotted
from twinrig.config.yaml_tree import Scalar
from twinrig.record.events import TestRequest
from twinrig.record.reader import IDENTITIES_FILE, PLAN_FILE, RESULT_FILE, read_json
from twinrig.record.verdict import Verdict
from twinrig.release.gate.criteria.boundary_tests import number_of
from twinrig.schema.rig import is_rig_override
from twinrig.studies.envelope import Floats
from twinrig.studies.study import Study
from twinrig.util.errors import FileError, KeyPath
from twinrig.util.reason_codes import ReasonCode

# These leave the outcome alone, or are taken from the run, or are held by the policy's fingerprint.
_FREE_KEYS = ("version", "name", "description", "requirements", "seed", "episode", "policy")
_DAMAGE = (FileError, OSError, LookupError, TypeError, ValueError)


class SetAside(Exception):
    """Why a run teaches nothing."""


@dataclass(frozen=True)
class Placed:
    run: Run
    values: Floats
    seed: int
    episode: int


def find_runs(given: Sequence[Path]) -> list[Path]:
    """Each is a run folder, or a folder that holds some, at any depth. Raises FileError."""
    found: list[Path] = []
    for path in given:
        folder = path.parent if path.name == RESULT_FILE else path
        inside = {file.parent.resolve() for name in (RESULT_FILE, PLAN_FILE) for file in folder.glob(f"**/{name}")}
        if not folder.exists():
            raise FileError(f"{path}: there is no such folder. Name runs, or a folder of runs.")
        found += sorted(inside)
    if not found:
        names = ", ".join(map(str, given))
        raise FileError(f"{names}: no run is there. Run the map's candidates on a rig first, and name their folders.")
    return list(dict.fromkeys(found))


def place_runs(study: Study, folders: Iterable[Path]) -> tuple[list[Placed], list[dict[str, Any]]]:
    """Those that teach something, and an account of the others."""
    placed, aside = [], []
    for folder in folders:
        about = {"name": folder.name, "path": str(folder), "verdict": None, "source": None}
        try:
            run = open_run(folder)
            about |= {"verdict": run.verdict.value, "source": run.source}
            placed.append(_place(study, run))
        except SetAside as reason:
            aside.append(about | {"reason": str(reason)})
        except _DAMAGE as error:
            aside.append(about | {"reason": f"it cannot be read: {error}"})
    return placed, aside


def trip_of(run: Run) -> str | None:
    return next(iter(machine_trips(run.record)), None)


def _place(study: Study, run: Run) -> Placed:
    # A map has episodes whose world does not finish too, so such a run compares with them.
    is_comparable = run.verdict in (Verdict.PASS, Verdict.FAIL) or run.reason_codes == [ReasonCode.WORLD_NOT_DONE]
    if not is_comparable and not (trip_of(run) and run.signals.rows):
        raise SetAside(f"it is {run.verdict}: {'; '.join(run.reasons)}")
    if run.source == "simulated":
        raise SetAside("it is a simulation itself")
    if orders := run.record.events_of(TestRequest):
        raise SetAside(f"a test changed {orders[0].what} as it ran, which its scenario does not say")
    written, plan = Document.read(run.path / "scenario.yaml"), run.record.plan
    leaves, paths = dict(_leaves(written.tree)), _paths(study)
    values = np.array(study.subject.nominal)
    for n, path in paths.items():
        if (value := number_of(leaves.get(path, _default(study, path)))) is None:
            raise SetAside(f"it is of another scenario, which gives no number for {dotted(path)}")
        values[n] = value
    try:
        graph = study.subject.assembled(list(values))
    except FileError as error:
        raise SetAside(f"the study cannot simulate it: {error}") from None
    identities = read_json(run.path / IDENTITIES_FILE) or {}
    expected_code = {part.key: part.identity for part in graph.binding.components}
    if identities.get("policy_fingerprint") != expected_code["policy"].fingerprint:
        raise SetAside("it ran another policy than the study's: its policy_fingerprint differs")
    expected = dict(_leaves(graph.scenario.document.tree))
    differing = [
        dotted(path)
        for path in expected | leaves
        if path[0] not in _FREE_KEYS
        and not _is_same(run.path, *(tree.get(path, _default(study, path)) for tree in (expected, leaves)))
    ]
    if differing:
        raise SetAside(f"it differs from the study's scenario in {', '.join(differing[:4])}, which the envelope lacks")
    if "world" in expected_code and identities.get("world_hash") != expected_code["world"].code_hash:
        raise SetAside("the code of its world is not the study's")
    return Placed(run, values, plan.seed, plan.episode)


def _paths(study: Study) -> dict[int, KeyPath]:
    """By column, for the variables that a scenario sets. A bench's axis is what it is."""
    scenario = study.graph.scenario.document
    return {
        n: scenario.copy().override(f"{key}=0")
        for n, key in enumerate(study.envelope.keys)
        if not is_rig_override(f"{key}=")
    }


def _leaves(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(node, dict | list):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(item, (*path, key))
    elif node is not None:
        yield path, node


def _default(study: Study, path: KeyPath) -> Any:
    """Of a key that a world, a policy or a fault need not be given."""
    scenario = study.graph.scenario
    owners: dict[Any, Any] = scenario.components | {("faults", n): fault for n, fault in enumerate(scenario.faults)}
    field = type(owners[path[:-1]]).model_fields.get(path[-1]) if path[:-1] in owners else None
    return None if field is None or field.is_required() else field.default


def _is_same(folder: Path, expected: Any, found: Any) -> bool:
    if isinstance(expected, Scalar) and expected.path_text and isinstance(found, str):  # the run has a copy
        rest = expected.removeprefix(expected.path_text)
        copy = folder / found.removesuffix(rest)
        return found.endswith(rest) and copy.is_file() and copy.read_bytes() == expected.files[0].read_bytes()
    first, second = number_of(expected), number_of(found)
    if first is not None and second is not None:
        return math.isclose(first, second, rel_tol=1e-9)
    return re.sub(r"\s", "", str(expected)) == re.sub(r"\s", "", str(found))
