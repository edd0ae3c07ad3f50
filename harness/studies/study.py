"""A study file, loaded and checked against its scenario and rig.

Refuses a study whose keys are well-formed, but would not do what they say.

`--set`, for a study: its own keys, or those of its scenario and rig.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinrig.analysis.acceptance import CANDIDATE
from twinrig.config.document import Document, suggest
from twinrig.config.expressions import names_in
from twinrig.config.registry import FileKind, find_file, shipped
from twinrig.config.yaml_tree import locate
from twinrig.graph.build import RunGraph
from twinrig.loop.axis import MEASURED
from twinrig.schema.inheritance import read_extended
from twinrig.schema.posterior import Posterior, read_posterior
from twinrig.schema.rig import DEFAULT_RIG, is_rig_override
from twinrig.schema.scenario import ScenarioConfig
from twinrig.studies.batch.episodes import BASELINE, OWN_MODEL
from twinrig.studies.batch.job import Reduction, SimulationJob, SweptParameter
from twinrig.studies.batch.reductions import parse_tally
from twinrig.studies.envelope import Envelope, Variable
from twinrig.studies.envelope_file import build_envelope
from twinrig.studies.schema import MetricConfig, StudyConfig
from twinrig.util.errors import ConfigError, FileError, KeyPath

_OVERWRITTEN = "is a variable of the envelope, which would overwrite it."

_OF_THE_SCENARIO = ScenarioConfig.model_fields.keys() - StudyConfig.model_fields.keys()

# Taken wherever the world has the signal.
_USUAL_METRICS = {
    "clearance": MetricConfig(of="world.clearance", take="least", better="higher"),
    "collisions": MetricConfig(of="world.collision", take="greatest"),
    "crashes": MetricConfig(of="world.crashed", take="greatest"),
    "needless_stops": MetricConfig(of="world.needless_stop", take="greatest"),
    "energy": MetricConfig(of="world.energy"),
    "travel_time": MetricConfig(of="world.travel_time"),
}
_SURE_DEVIATIONS = 5.2  # 1e-7 lies beyond
_HALVINGS = 7


def check_it_can_fail(graph: RunGraph) -> None:
    keys, document = graph.scenario.keys, graph.scenario.document
    judged: list[Any] = [*keys.checks, *(item for item in keys.measurements if item.has_limits)]
    if not judged:
        raise document.error((), "has no checks, so no episode could fail. Add `checks:`.")
    if all(item.kind == "follows_twin" or _is_vacuous(graph, item.expressions) for item in judged):
        words = "has only checks against the twin, and in a map the axis is its twin, so no episode could fail."
        raise document.error((), f"{words} Add another check.")


def _is_vacuous(graph: RunGraph, expressions: Sequence[str]) -> bool:
    names = {name for text in expressions for name in names_in(text)}
    return any(
        f"{axis}.{field}" in names and name.startswith((f"{axis}.twin.{field}", f"{axis}.ahead.{field}"))
        for axis in graph.rig.axes
        for field in MEASURED
        for name in names
    )


def check_changes(document: Document, keys: StudyConfig, envelope: Envelope, assignments: Sequence[str]) -> None:
    for assignment in assignments:
        if (key := assignment.partition("=")[0].strip()) in envelope.keys:
            raise FileError(f"--set {assignment}: {key} {_OVERWRITTEN} Change envelope.variables.{key} instead.")
    for name, changes in keys.rivals.items():
        for key in changes:
            if key in envelope.keys:
                raise document.error(("rivals", name, key), _OVERWRITTEN)
            if re.match(r"(checks|measurements|expect)\b", key):
                raise document.error(("rivals", name, key), "changes what is judged. A rival may change only models.")


def check_names(document: Document, keys: StudyConfig, envelope: Envelope, metrics: dict[str, Any]) -> None:
    if keys.objective and keys.objective not in metrics:
        raise document.error(("objective",), f"is not one of the metrics. {suggest(keys.objective, metrics)}")
    units = {v.key: v.unit for v in envelope.variables} | {name: about["unit"] for name, about in metrics.items()}
    for name, axis in keys.cells.items():
        with document.locating("cells", name):
            if axis.of not in units:
                raise ConfigError(f"is neither a variable nor a metric. {suggest(axis.of, units)}", "of")
            if (edges := [edge.to(units[axis.of], "edges") for edge in axis.edges]) != sorted(set(edges)):
                raise ConfigError("must rise.", "edges")


def override_study(document: Document, assignments: Iterable[str]) -> list[str]:
    """Applies those that are the study's, and returns the others."""
    others = []
    for given in assignments:
        assignment = given.strip().removeprefix("set.")
        if re.split(r"[^\w-]", assignment)[0] in _OF_THE_SCENARIO or is_rig_override(assignment):
            others.append(assignment)
        else:
            document.override(_bracketed(document, given.strip()), f"--set {given}")
    return others


def _bracketed(document: Document, assignment: str) -> str:
    """A variable's key has dots of its own."""
    with contextlib.suppress(KeyError, TypeError):
        for key in document.tree["envelope"]["variables"]:
            if found := re.match(rf"envelope\.variables\.{re.escape(key)}(?=\s*[.=\[])", assignment):
                return f"envelope.variables[{key}]{assignment[found.end() :]}"
    return assignment


@dataclass(frozen=True)
class Study:
    document: Document
    keys: StudyConfig
    envelope: Envelope
    policies: dict[str, SimulationJob]  # the candidate first
    rivals: dict[str, SimulationJob]  # the candidate, in other models
    metrics: dict[str, dict[str, str]]  # the unit of each, and which way is better
    graph: RunGraph  # of the candidate, in the nominal world

    @property
    def subject(self) -> SimulationJob:
        return self.policies[CANDIDATE]

    @property
    def objective(self) -> str:
        return self.keys.objective or ("travel_time" if "travel_time" in self.metrics else "duration")

    def mismatch_with(self, folder: Path) -> str:
        """The refusal of a map that is of another study."""
        return (
            f"{self.document.path}: is not the study that {folder} was made from, or has changed. "
            "Map it again, or give the same --set."
        )


def load_study(given: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Study:
    """Raises FileError. Nothing is compiled."""
    document = Document.read(find_file("study", given))
    passed_on = override_study(document, overrides)
    if "policy" in document.tree and "scenario" not in document.tree:
        raise document.error((), "is a scenario, and a study is needed here: one names a scenario and an envelope.")
    keys = document.validate(StudyConfig)
    scenario = read_extended(_named(document, "scenario"))
    if "matrix" in scenario.tree:
        raise scenario.error(("matrix",), "cannot be mapped. Give its keys to the study's envelope, as `discrete`.")
    base = SimulationJob(scenario, Document.read(_named(document, "rig"))).changed(keys.set, document, ("set",))
    for assignment in passed_on:
        (base.rig if is_rig_override(assignment) else base.scenario).override(assignment)
    posterior = read_posterior(keys.posterior.file) if keys.posterior else None
    base, targets = _with_posterior(document, keys, base, posterior) if posterior else (base, {})
    envelope = build_envelope(document, keys.envelope, posterior, targets)
    envelope = dataclasses.replace(
        envelope, variables=tuple(_simulable(document, base, envelope, v) for v in envelope.variables)
    )
    knobs = tuple(
        _knob(document, envelope, v, nominal) for v, nominal in zip(envelope.variables, envelope.nominal, strict=True)
    )
    base = dataclasses.replace(base, knobs=_reaching_the_plane(document, keys, knobs))
    graph = base.assembled()
    check_it_can_fail(graph)
    tallies, metrics = _tallies(document, keys, graph.program.signals, graph.program.signals)
    base = dataclasses.replace(base, tallies=tallies)
    policies = {CANDIDATE: base}
    others: dict[KeyPath, Any] = {(BASELINE,): keys.baseline} if keys.baseline else {}
    for path, policy in (others | {("policies", name): policy for name, policy in keys.policies.items()}).items():
        if len(path) > 1 and path[-1] in (CANDIDATE, BASELINE):
            raise document.error(path, "has a name that the map uses itself. Rename it.")
        policies[str(path[-1])] = base.changed({"policy": policy}, document, path)
    if OWN_MODEL in keys.rivals:
        raise document.error(("rivals", OWN_MODEL), "has a name that the map uses itself. Rename it.")
    rivals = {name: base.changed(changes, document, ("rivals", name)) for name, changes in keys.rivals.items()}
    check_changes(document, keys, envelope, passed_on)
    for subject in (*policies.values(), *rivals.values()):
        _tallies(document, keys, subject.assembled().program.signals, graph.program.signals)
    check_names(document, keys, envelope, metrics)
    return Study(document, keys, envelope, policies, rivals, metrics, graph)


def _named(document: Document, kind: FileKind) -> Path:
    name = document.tree.get(kind) or DEFAULT_RIG
    if not (found := locate(name) if locate(name).is_file() else shipped(kind).get(name)):
        fix = suggest(name, shipped(kind))
        raise document.error((kind,), f"is {name}, but there is no file {locate(name)}, nor a shipped {kind}. {fix}")
    return found


def _with_posterior(
    document: Document, keys: StudyConfig, base: SimulationJob, posterior: Posterior
) -> tuple[SimulationJob, dict[str, str]]:
    """The subject, with the posterior's model as the axis's twin; and the key that each parameter goes to."""
    assert keys.posterior
    names, axes = list(posterior.content["draws"]), list(base.rig.tree.get("axes") or ())
    with document.locating("posterior"):
        if keys.posterior.keys:
            for name in keys.posterior.keys.keys() - set(names):
                raise ConfigError(f"is not a parameter of the posterior. {suggest(name, names)}", "as", name)
            if len(set(keys.posterior.keys.values())) < len(keys.posterior.keys):
                raise ConfigError("sends two parameters to one key. Give each its own.", "as")
            return base, keys.posterior.keys
        axis = keys.posterior.axis or (axes[0] if len(axes) == 1 else "")
        if axis not in axes:
            raise ConfigError(f"must name one of the rig's axes. {suggest(axis, axes)}", "axis")
        if posterior.content["model"]["motion"] != "rotary":
            raise ConfigError("is of a linear motion, and a rig's axes turn. Give its parameters to keys, under `as`.")
    twin = f"axes.{axis}.twin"
    return base.changed({twin: posterior.twin_keys()}, document, ("posterior",)), {
        name: f"{twin}.{name}" for name in names
    }


def _knob(document: Document, envelope: Envelope, variable: Variable, nominal: float) -> SweptParameter:
    low, high = envelope.hull(variable)
    place = ("envelope", "variables", variable.key) if variable.distributions else ("posterior",)
    return SweptParameter(variable.key, variable.unit, low, float(nominal), high, document.place_of(place))


def _simulable(document: Document, base: SimulationJob, envelope: Envelope, variable: Variable) -> Variable:
    """A tail that its key refuses needs a range, unless it is so far out that it can count as violations."""
    knob = _knob(document, envelope, variable, envelope.nominal[envelope.keys.index(variable.key)])
    alone = dataclasses.replace(base, knobs=(knob,))
    alone.assembled()
    limits = list(variable.limits)
    for side, (farthest, sure) in enumerate(
        zip((knob.low, knob.high), envelope.hull(variable, _SURE_DEVIATIONS), strict=True)
    ):
        if _refusal(alone, farthest):
            if refusal := _refusal(alone, sure):
                raise FileError(
                    f"{refusal} The envelope draws that. Give the variable a `range`, and its `out_of_range`."
                )
            for _ in range(_HALVINGS):  # or a probability far below 1e-7 would drown in a tail that can be run
                middle = (sure + farthest) / 2
                sure, farthest = (sure, middle) if _refusal(alone, middle) else (middle, farthest)
            limits[side] = sure
    return dataclasses.replace(variable, limits=(limits[0], limits[1]))


def _refusal(subject: SimulationJob, value: float) -> str:
    try:
        subject.assembled([value])
    except FileError as error:
        return str(error)
    return ""


def _reaching_the_plane(
    document: Document, keys: StudyConfig, knobs: tuple[SweptParameter, ...]
) -> tuple[SweptParameter, ...]:
    by_key = {knob.key: knob for knob in knobs}
    for side in "xy" if keys.plane else ():
        key, ends = getattr(keys.plane, side), getattr(keys.plane, f"{side}_range")
        with document.locating("plane"):
            if key not in by_key or (keys.plane and keys.plane.x == keys.plane.y):
                raise ConfigError(
                    f"must be one of the envelope's variables, and not the other side's. {suggest(key, by_key)}", side
                )
            low, high = (
                (end.to(by_key[key].unit, f"{side}_range") for end in ends)
                if ends
                else (by_key[key].low, by_key[key].high)
            )
            if low >= high:
                raise ConfigError("must be [LOW, HIGH], with LOW below HIGH.", f"{side}_range")
        by_key[key] = dataclasses.replace(by_key[key], low=min(low, by_key[key].low), high=max(high, by_key[key].high))
    return tuple(by_key.values())


def _tallies(
    document: Document, keys: StudyConfig, signals: dict[str, str], candidates: dict[str, str]
) -> tuple[tuple[Reduction, ...], dict[str, Any]]:
    """The candidate's signals decide what is taken, and every other policy and model must have those too."""
    tallies, metrics = [], {"duration": {"unit": "s", "better": "lower"}}
    usual = {name: metric for name, metric in _USUAL_METRICS.items() if metric.of in candidates}
    for name, metric in (usual | keys.metrics).items():
        tallies.append(Reduction(f"metric.{name}", metric.of, metric.take, False))
        with document.locating("metrics", name, "of"):
            if name == "duration":
                raise ConfigError("is for a metric that the map has itself. Rename it.")
            metrics[name] = {
                "unit": signals.get(metric.of) or parse_tally(tallies[-1], signals).unit,
                "better": metric.better,
            }
    conditions = dict(keys.usefulness)
    conditions["done"] = conditions["done"] or ("world.done != 0" if "world.done" in candidates else None)
    for name, text in conditions.items():
        with document.locating("usefulness", name):
            if text:
                tallies.append(Reduction(name, text, "greatest" if name == "off_course" else "last", True))
                parse_tally(tallies[-1], signals)
    return tuple(tallies), metrics
