"""Matching of recorded runs to points of a study's envelope. No code from a run folder is executed."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from twinrig.analysis.recordings import axis_trips
from twinrig.analysis.run import Run, open_run
from twinrig.config.document import Document, dotted
from twinrig.config.yaml_tree import Scalar
from twinrig.record.analyses.transfer import ExcludedRun
from twinrig.record.events import TestRequest
from twinrig.record.reader import IDENTITIES_FILE, PLAN_FILE, RESULT_FILE, read_json
from twinrig.record.verdict import Verdict
from twinrig.release.gate.criteria.candidate_match import number_of
from twinrig.schema.rig import is_rig_override
from twinrig.studies.envelope import Floats
from twinrig.studies.study import Study
from twinrig.util.errors import FileError, KeyPath
from twinrig.util.reason_codes import ReasonCode

# These do not affect the result, or are taken from the run, or are covered by the policy's fingerprint.
_IGNORED_KEYS = ("version", "name", "description", "requirements", "seed", "episode", "policy")
_READ_ERRORS = (FileError, OSError, LookupError, TypeError, ValueError)


class _NotComparable(Exception):
    """A run cannot be compared with simulation. The message says why."""


@dataclass(frozen=True)
class MatchedRun:
    """A run of the study's scenario, with the values of the envelope's variables that it used."""

    run: Run
    values: Floats
    seed: int
    episode: int


def find_runs(given: Sequence[Path]) -> list[Path]:
    """Return the run folders at or below the given paths. Raises FileError."""
    folders: list[Path] = []
    for path in given:
        folder = path.parent if path.name == RESULT_FILE else path
        inside = {file.parent.resolve() for name in (RESULT_FILE, PLAN_FILE) for file in folder.glob(f"**/{name}")}
        if not folder.exists():
            raise FileError(f"{path}: there is no such folder. Give run folders, or a folder of runs.")
        folders += sorted(inside)
    if not folders:
        names = ", ".join(map(str, given))
        raise FileError(f"{names}: no runs found. Run the map's candidates on a rig first, and give their folders.")
    return list(dict.fromkeys(folders))


def match_runs(study: Study, folders: Iterable[Path]) -> tuple[list[MatchedRun], list[ExcludedRun]]:
    """Return the runs that can be compared with simulation, and the others with the reason."""
    matched, excluded = [], []
    for folder in folders:
        verdict = source = None
        try:
            run = open_run(folder)
            verdict, source = run.verdict.value, run.source
            run.record.require_every_tick("a comparison with simulation")
            matched.append(_match(study, run))
        except (_NotComparable, *_READ_ERRORS) as error:
            reason = str(error) if isinstance(error, _NotComparable) else f"it cannot be read: {error}"
            excluded.append(
                ExcludedRun(name=folder.name, path=str(folder), verdict=verdict, source=source, reason=reason)
            )
    return matched, excluded


def first_trip(run: Run) -> str | None:
    return next(iter(axis_trips(run.record)), None)


def _match(study: Study, run: Run) -> MatchedRun:
    # A map also has episodes whose world does not finish, so such a run is comparable.
    is_comparable = run.verdict in (Verdict.PASS, Verdict.FAIL) or run.reason_codes == [ReasonCode.WORLD_NOT_DONE]
    if not is_comparable and not (first_trip(run) and run.signals.rows):
        raise _NotComparable(f"it is {run.verdict}: {'; '.join(run.reasons)}")
    if (plant := run.record.plan.plant) and plant.real_joints:
        raise _NotComparable(f"it is itself a simulation, apart from {', '.join(plant.real_joints)}")
    if run.source == "simulated":
        raise _NotComparable("it is itself a simulation")
    if orders := run.record.events_of(TestRequest):
        raise _NotComparable(f"a test changed {orders[0].what} during the run, and its scenario does not record that")
    written, plan = Document.read(run.path / "scenario.yaml"), run.record.plan
    leaves, paths = dict(_leaves(written.tree)), _variable_paths(study)
    values = np.array(study.job.nominal)
    for n, path in paths.items():
        if (value := number_of(leaves.get(path, _default(study, path)))) is None:
            raise _NotComparable(f"its scenario has no numeric value for {dotted(path)}")
        values[n] = value
    try:
        graph = study.job.to_graph(list(values))
    except FileError as error:
        raise _NotComparable(f"the study cannot simulate it: {error}") from None
    identities = read_json(run.path / IDENTITIES_FILE) or {}
    expected_code = {part.key: part.identity for part in graph.binding.components}
    if identities.get("policy_fingerprint") != expected_code["policy"].fingerprint:
        raise _NotComparable("its policy_fingerprint differs from that of the study's policy")
    if plant and identities.get("plant_fingerprint") != study.job.plant_fingerprint():
        raise _NotComparable("its plant differs from that of the study's rig")
    expected = dict(_leaves(graph.scenario.document.tree))
    differing = [
        dotted(path)
        for path in expected | leaves
        if path[0] not in _IGNORED_KEYS
        and not _is_same(run.path, *(tree.get(path, _default(study, path)) for tree in (expected, leaves)))
    ]
    if differing:
        names = ", ".join(differing[:4])
        raise _NotComparable(f"it differs from the study's scenario in {names}, which the envelope does not vary")
    if "world" in expected_code and identities.get("world_hash") != expected_code["world"].code_hash:
        raise _NotComparable("the code of its world differs from the study's")
    return MatchedRun(run, values, plan.seed, plan.episode)


def _variable_paths(study: Study) -> dict[int, KeyPath]:
    """Return the key path of each variable that a scenario can set, by column. It cannot set those of the rig."""
    scenario = study.graph.scenario.document
    return {
        n: scenario.copy().override(f"{key}=0")
        for n, key in enumerate(study.envelope.keys)
        if not is_rig_override(f"{key}=")
    }


def _leaves(node: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    if isinstance(node, dict | list):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(item, (*path, key))
    elif node is not None:
        yield path, node


def _default(study: Study, path: KeyPath) -> object:
    """Return the default of an optional key of the world, the policy or a fault, and otherwise None."""
    scenario = study.graph.scenario
    owners: dict[KeyPath, BaseModel] = {("faults", n): fault for n, fault in enumerate(scenario.faults)}
    owners |= scenario.components.items()
    field = type(owners[path[:-1]]).model_fields.get(str(path[-1])) if path[:-1] in owners else None
    return None if field is None or field.is_required() else field.default


def _is_same(folder: Path, expected: object, actual: object) -> bool:
    """Return whether a key has the same value in the study and in the run in `folder`."""
    if isinstance(expected, Scalar) and expected.path_text and isinstance(actual, str):  # the run has a copy of a file
        suffix = expected.removeprefix(expected.path_text)
        copy = folder / actual.removesuffix(suffix)
        return actual.endswith(suffix) and copy.is_file() and copy.read_bytes() == expected.files[0].read_bytes()
    first, second = number_of(expected), number_of(actual)
    if first is not None and second is not None:
        return math.isclose(first, second, rel_tol=1e-9)
    return re.sub(r"\s", "", str(expected)) == re.sub(r"\s", "", str(actual))
