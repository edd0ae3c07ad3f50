"""Checks a sweep before anything moves, and builds the runs of each level."""

import dataclasses
import re
import secrets
from collections.abc import Hashable
from dataclasses import dataclass

from twinrig.analysis.levels import REPEAT_KEYS, SWEEP
from twinrig.graph.build import RunGraph
from twinrig.runner.options import Options, prepare_cases
from twinrig.schema.overrides import named_files_digest
from twinrig.schema.rig import Rig, is_rig_override
from twinrig.tools.sweep.scale import Scale
from twinrig.util.errors import ConfigError, FileError, KeyPath

_STEPS = 4  # from the mild end to the other, so that a bench meets no level far beyond its first failure


@dataclass(frozen=True)
class Sweep:
    """A sweep whose first levels are known to load."""

    scenario: str
    key: str
    scale: Scale
    options: Options
    steps: list[float]  # from the mild end
    first_cases: list[RunGraph]  # at the mild end
    is_fault_level: bool
    is_stimulus: bool  # the key is part of what is commanded

    @property
    def is_on_bench(self) -> bool:
        return self.first_cases[0].rig.form == "bench"

    def cases_at(self, level: float) -> list[RunGraph]:
        """Return a run for each case of the scenario's matrix. Raises FileError."""
        cases = _load(self.scenario, self.key, self.scale.text(level), self.options)
        if _version_of(cases[0], self.key) != _version_of(self.first_cases[0], self.key):
            raise FileError("the scenario or the rig was edited during the sweep. Start it again.")
        return cases


def prepare_sweep(scenario: str, key: str, scale: Scale, options: Options, start_at: str | None = None) -> Sweep:
    """Load the scenario at both ends, and at the steps between them. Raises FileError."""
    key = key.strip()
    if start_at not in (None, "low", "high"):
        raise FileError(f"--start-at {start_at}: it must be low or high.")
    if "=" in key:
        raise FileError(f"{key}: give the key alone, and then its two ends, as in world.friction 0.1 0.8.")
    if key in REPEAT_KEYS or key.startswith("matrix"):
        raise FileError(f"{key} has no level to sweep. To repeat each level, list seeds in the scenario's `matrix`.")
    options = dataclasses.replace(options, labels={**options.labels, SWEEP: secrets.token_hex(4)})
    loaded = {end: _load(scenario, key, scale.text(end), options) for end in (scale.low, scale.high)}
    graph = loaded[scale.high][0]
    if graph.scenario.keys.authority:
        why = "a withdrawal at one level would stay in the ledger, for the next levels and for the gate"
        raise graph.scenario.document.error(
            ("authority",), f"cannot be used in a sweep: {why}. Sweep a copy without it."
        )
    _refuse_replaced_override(graph, key, options)
    if graph.rig.form == "bench":
        _refuse_safeguard(graph.rig, key, _path_of(graph, key))
    if scale.low.is_integer() and scale.high.is_integer():
        try:
            _load(scenario, key, scale.text(scale.low + 0.5), options)
        except FileError:
            scale = dataclasses.replace(scale, is_integer=True)
    steps, baseline = scale.steps(_STEPS), _baseline_of(graph, key)
    for level in steps[1:-1]:
        loaded[level] = _load(scenario, key, scale.text(level), options)
    low_by, high_by = (abs(scale.to_si(end) - (baseline or 0.0)) for end in (scale.low, scale.high))
    if start_at == "high" or (start_at is None and high_by < low_by):
        steps.reverse()
    is_fault_level = baseline is not None and start_at is None
    is_stimulus = not is_rig_override(f"{key}=") and _path_of(graph, key)[0] in ("policy", "steps", "inputs")
    return Sweep(scenario, key, scale, options, steps, loaded[steps[0]], is_fault_level, is_stimulus)


def _load(scenario: str, key: str, level: str, options: Options) -> list[RunGraph]:
    assignment = f"{key}={level}"
    try:
        graphs = prepare_cases(scenario, dataclasses.replace(options, overrides=[*options.overrides, assignment]))
    except FileError as error:  # the user typed no such option
        raise FileError(str(error).replace(f"--set {assignment}", f"sweep to {assignment}")) from None
    return [_as_swept(graph, key, level) for graph in graphs]


def _as_swept(graph: RunGraph, key: str, level: str) -> RunGraph:
    """Mark the key as varied, and the run as overridden, even at a level that the file has too."""
    scenario, assignment = graph.scenario, f"{key}={level}"
    assert scenario.definition
    overrides = [*scenario.definition.overrides]
    if assignment not in (*overrides, *graph.rig.overrides):
        overrides.append(assignment)
    scenario = dataclasses.replace(
        scenario,
        case={key: level, **scenario.case},
        swept=[*scenario.swept, _path_of(graph, key)],
        definition=dataclasses.replace(scenario.definition, overrides=overrides),
    )
    return dataclasses.replace(graph, scenario=scenario)


def _path_of(graph: RunGraph, key: str) -> KeyPath:
    document = graph.rig.document if is_rig_override(f"{key}=") else graph.scenario.document
    return document.copy().override(f"{key}=0")


def _version_of(graph: RunGraph, key: str) -> Hashable:
    """Return what is the same at every level, unless a file is edited."""
    scenario, rig = graph.scenario, graph.rig.document.copy()
    if is_rig_override(f"{key}="):
        rig.override(f"{key}=0")
    return scenario.definition and scenario.definition.sha256, named_files_digest(scenario.document), rig.to_yaml()


def _baseline_of(graph: RunGraph, key: str) -> float | None:
    """Return the SI level at which the fault does nothing, if the key is a fault's level. `graph` has HIGH."""
    path = _path_of(graph, key)
    for placed in (placed for placed in graph.binding.faults if path[:-1] == ("faults", placed.number)):
        if level := placed.fault.levels(graph.rig, placed.axes).get(str(path[-1])):
            # A limit is mildest at the high end, even where that is above the rig's own.
            return max(level.baseline, level.value) if placed.fault.is_limit else level.baseline
    return None


def _refuse_replaced_override(graph: RunGraph, key: str, options: Options) -> None:
    for override in options.overrides:
        try:
            is_same = _path_of(graph, override.partition("=")[0].strip()) == _path_of(graph, key)
        except FileError:  # it sets the matrix, or something that a later override replaced
            continue
        if is_same:
            raise FileError(f"--set {override}: the sweep sets that key. Remove the option.")


def _refuse_safeguard(rig: Rig, key: str, path: KeyPath) -> None:
    """Raise FileError unless the key is one that a test may change on a real rig."""
    if not is_rig_override(f"{key}="):
        return
    match path:
        case ("axes", _, "twin" | "emulator", *_):
            return
        case ("axes", str(axis), "configure", str(parameter)):
            try:
                # The path is that of a group's first member.
                for member in rig.keys.groups.get(re.findall(r"[\w-]+", key)[1], [axis]):
                    rig.axes[member].check_test_may_set(parameter)
                return
            except ConfigError as error:
                raise FileError(f"{key} {error}") from None
    raise FileError(f"{key}: a sweep cannot change a real rig's limits or wiring. Sweep it with --as lockstep.")
