"""Loading a study file, and checking it against its scenario and rig."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrig.analysis.acceptance import CANDIDATE
from twinrig.analysis.judge.tautologies import can_fail
from twinrig.analysis.judge.temporal import EPSILON_S
from twinrig.analysis.validity.readings import TICKS_TO_SHOW
from twinrig.config.document import Document, suggest
from twinrig.config.expressions import names_in
from twinrig.config.registry import FileKind, find_file, shipped
from twinrig.config.units import DisplayUnit, show
from twinrig.config.yaml_tree import locate
from twinrig.graph.build import RunGraph
from twinrig.loop.axis import MEASURED
from twinrig.loop.layout import TIMING_COLUMNS
from twinrig.record.analyses.map import STUDY_MODEL, Better
from twinrig.record.plan import PlannedCheck, PlannedMeasurement
from twinrig.schema.inheritance import read_extended
from twinrig.schema.overrides import written_digest
from twinrig.schema.rig import DEFAULT_RIG, is_rig_override
from twinrig.schema.scenario import ScenarioConfig
from twinrig.studies.batch.job import Reduction, SimulationJob, SweptParameter
from twinrig.studies.envelope import Envelope, Variable
from twinrig.studies.envelope_file import build_envelope
from twinrig.studies.posteriors import apply_posteriors
from twinrig.studies.schema import MetricConfig, StudyConfig
from twinrig.util.errors import ConfigError, FileError, KeyPath

BASELINE = "baseline"  # the name that a map gives to the study's `baseline:` policy
_SCENARIO_KEYS = ScenarioConfig.model_fields.keys() - StudyConfig.model_fields.keys()
_OVERWRITTEN = "is a variable of the envelope, so the sampled values would overwrite it."
_RESERVED = "uses a name that is reserved. Rename it."

# Each is computed whenever the world has its signal.
_DEFAULT_METRICS = {
    "clearance": MetricConfig(of="world.clearance", take="least", better="higher"),
    "collisions": MetricConfig(of="world.collision", take="greatest"),
    "crashes": MetricConfig(of="world.crashed", take="greatest"),
    "needless_stops": MetricConfig(of="world.needless_stop", take="greatest"),
    "energy": MetricConfig(of="world.energy"),
    "travel_time": MetricConfig(of="world.travel_time"),
}
_JOINT_METRICS = {"peak_torque": "torque", "peak_speed": "velocity"}  # of any commanded joint of a plant
_REQUIRED_SIGMAS = 5.2  # every value this close to the median must be valid; a probability of 1e-7 lies beyond
_BISECTIONS = 7
_TIMING_KEYS = ("rate", "duration", "checks", "measurements")  # as variables, they move the end of the checks


@dataclass(frozen=True)
class Metric:
    unit: str
    better: Better


@dataclass(frozen=True)
class Study:
    """A checked study file, with a simulation job for each policy and each alternative model."""

    document: Document
    keys: StudyConfig
    envelope: Envelope
    policies: dict[str, SimulationJob]  # the policy under study first
    alternatives: dict[str, SimulationJob]  # the policy under study, in each alternative model
    metrics: dict[str, Metric]
    graph: RunGraph  # of the policy under study, with every variable at its median
    scenario_sha256: str | None = None  # of the scenario as it is written, before the study changes it

    @property
    def job(self) -> SimulationJob:
        """The job of the policy under study, in the study's own model."""
        return self.policies[CANDIDATE]

    @property
    def models(self) -> dict[str, SimulationJob]:
        """The policy under study in each model, the study's own first."""
        return {STUDY_MODEL: self.job, **self.alternatives}

    @property
    def objective(self) -> str:
        defaults = ("travel_time", "peak_torque") if self.graph.rig.plant else ("travel_time",)
        return self.keys.objective or next((name for name in defaults if name in self.metrics), "duration")

    @property
    def units(self) -> dict[str, str]:
        """The SI unit of each variable and metric."""
        of_variables = {variable.key: variable.unit for variable in self.envelope.variables}
        return of_variables | {name: metric.unit for name, metric in self.metrics.items()}

    @property
    def display_units(self) -> dict[str, DisplayUnit]:
        """The unit that the file uses for each variable, and for each metric that has cell edges."""
        of_cells = {axis.of: axis.edges[0].display_unit for axis in self.keys.cells.values()}
        return of_cells | {key: given.example.display_unit for key, given in self.keys.envelope.variables.items()}

    def show(self, variable: Variable, value: float) -> str:
        """Format a variable's value in the unit that the file uses."""
        return show(value, self.display_units.get(variable.key, variable.unit))

    def describe_mismatch(self, folder: Path) -> str:
        """Return the error message for a map that was made from a different study."""
        return (
            f"{self.document.path}: is not the study that {folder} was made from, or has changed. "
            "Map it again, or give the same --set."
        )


def load_study(given: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Study:
    """Load and check a study, without compiling anything. Raises FileError."""
    document = Document.read(find_file("study", given))
    job_overrides = _override_study(document, overrides)
    if "policy" in document.tree and "scenario" not in document.tree:
        raise document.error((), "is a scenario, but a study is needed here. A study names a scenario and an envelope.")
    keys = document.validate(StudyConfig)
    job = _load_job(document, keys, job_overrides)
    job, posteriors = apply_posteriors(document, keys, job)
    envelope = build_envelope(document, keys.envelope, posteriors)
    _check_variables_differ(document, job, envelope)
    variables = tuple(_limit_to_valid(document, job, envelope, variable) for variable in envelope.variables)
    envelope = dataclasses.replace(envelope, variables=variables)
    parameters = [_swept_parameter(document, envelope, variable) for variable in variables]
    job = dataclasses.replace(job, parameters=_widen_to_plane(document, keys, parameters))
    graph = job.to_graph()
    _check_can_fail(graph, envelope)
    _check_faults_start_in_time(graph, envelope)
    reductions, metrics = _build_reductions(document, keys, graph, graph)
    job = dataclasses.replace(job, reductions=reductions)
    policies = _policy_jobs(document, keys, job)
    if STUDY_MODEL in keys.rivals:
        raise document.error(("rivals", STUDY_MODEL), _RESERVED)
    alternatives = {name: job.with_keys(changes, document, ("rivals", name)) for name, changes in keys.rivals.items()}
    _check_overrides(document, keys, job, job_overrides)
    for other in (*policies.values(), *alternatives.values()):
        _build_reductions(document, keys, other.to_graph(), graph)
    scenario_sha256 = written_digest(read_extended(_find_named_file(document, "scenario")))
    study = Study(document, keys, envelope, policies, alternatives, metrics, graph, scenario_sha256)
    _check_objective_and_cells(study)
    return study


def _override_study(document: Document, assignments: Iterable[str]) -> list[str]:
    """Apply the `--set` assignments to the study's own keys, and return those for its scenario or rig."""
    others = []
    for given in assignments:
        assignment = given.strip().removeprefix("set.")
        if re.split(r"[^\w-]", assignment)[0] in _SCENARIO_KEYS or is_rig_override(assignment):
            others.append(assignment)
        else:
            document.override(_bracket_variable(document, given.strip()), f"--set {given}")
    return others


def _bracket_variable(document: Document, assignment: str) -> str:
    """Put a variable's key in brackets, because its dots would otherwise be read as nested keys."""
    with contextlib.suppress(KeyError, TypeError):
        for key in document.tree["envelope"]["variables"]:
            if match := re.match(rf"envelope\.variables\.{re.escape(key)}(?=\s*[.=\[])", assignment):
                return f"envelope.variables[{key}]{assignment[match.end() :]}"
    return assignment


def _load_job(document: Document, keys: StudyConfig, overrides: Iterable[str]) -> SimulationJob:
    """Read the study's scenario and rig, and apply the study's `set:` and then the overrides."""
    scenario = read_extended(_find_named_file(document, "scenario"))
    if "matrix" in scenario.tree:
        raise scenario.error(("matrix",), "cannot be mapped. Make its keys `discrete` variables of the envelope.")
    rig = Document.read(_find_named_file(document, "rig"))
    job = SimulationJob(scenario, rig).with_keys(keys.set, document, ("set",))
    for assignment in overrides:
        (job.rig if is_rig_override(assignment) else job.scenario).override(assignment)
    return job


def _find_named_file(document: Document, kind: FileKind) -> Path:
    name = document.tree.get(kind) or DEFAULT_RIG
    if not (path := locate(name) if locate(name).is_file() else shipped(kind).get(name)):
        fix = suggest(name, shipped(kind))
        raise document.error((kind,), f"is {name}, but there is no file {locate(name)}, nor a shipped {kind}. {fix}")
    return path


def _check_variables_differ(document: Document, job: SimulationJob, envelope: Envelope) -> None:
    """Refuse a variable of a group and one of its member, since one would overwrite the other."""
    set_by: dict[str, str] = {}
    for key in envelope.keys:
        for member_key in job.member_keys(key):
            if (other := set_by.setdefault(member_key, key)) != key:
                problem = f"overlaps with {key}, which the envelope or a posterior also varies."
                raise document.error(("envelope", "variables", other), f"{problem} Name the axes one by one.")


def _swept_parameter(document: Document, envelope: Envelope, variable: Variable) -> SweptParameter:
    low, high = envelope.bounds(variable)
    nominal = float(envelope.nominal[envelope.keys.index(variable.key)])
    path = ("envelope", "variables", variable.key) if variable.distributions else ("posterior",)
    return SweptParameter(variable.key, variable.unit, low, nominal, high, document.place_of(path))


def _limit_to_valid(document: Document, job: SimulationJob, envelope: Envelope, variable: Variable) -> Variable:
    """Limit a variable to the values that its key accepts.

    Invalid values far out in a tail count as violations. Any that are more likely need an explicit `range`.
    """
    parameter = _swept_parameter(document, envelope, variable)
    job = dataclasses.replace(job, parameters=(parameter,))
    job.to_graph()
    limits, required = list(variable.limits), envelope.bounds(variable, _REQUIRED_SIGMAS)
    for side, (invalid, valid) in enumerate(zip((parameter.low, parameter.high), required, strict=True)):
        if not _error_for(job, invalid):
            continue
        if error := _error_for(job, valid):
            raise FileError(
                f"{error} The envelope can draw this value. Give the variable a `range` and an `out_of_range` rule."
            )
        # Without bisection, the valid part of the tail would hide any violation probability far below 1e-7.
        for _ in range(_BISECTIONS):
            middle = (valid + invalid) / 2
            valid, invalid = (valid, middle) if _error_for(job, middle) else (middle, invalid)
        limits[side] = valid
    return dataclasses.replace(variable, limits=(limits[0], limits[1]))


def _error_for(job: SimulationJob, value: float) -> str:
    """Return the error that this value of the job's only parameter causes, or "" if it is valid."""
    try:
        job.to_graph([value])
    except FileError as error:
        return str(error)
    return ""


def _widen_to_plane(
    document: Document, keys: StudyConfig, parameters: Iterable[SweptParameter]
) -> tuple[SweptParameter, ...]:
    """Widen the bounds of the plane's two parameters to the plane's ranges."""
    by_key, plane = {parameter.key: parameter for parameter in parameters}, keys.plane
    if not plane:
        return tuple(by_key.values())
    for side, key, ends in (("x", plane.x, plane.x_range), ("y", plane.y, plane.y_range)):
        with document.locating("plane"):
            if key not in by_key or plane.x == plane.y:
                problem = "must be one of the envelope's variables, and x and y must differ."
                raise ConfigError(f"{problem} {suggest(key, by_key)}", side)
            old = by_key[key]
            low, high = (end.to(old.unit, f"{side}_range") for end in ends) if ends else (old.low, old.high)
            if low >= high:
                raise ConfigError("must be [LOW, HIGH], with LOW below HIGH.", f"{side}_range")
        by_key[key] = dataclasses.replace(old, low=min(low, old.low), high=max(high, old.high))
    return tuple(by_key.values())


def _default_metrics(graph: RunGraph) -> dict[str, MetricConfig]:
    metrics = {name: metric for name, metric in _DEFAULT_METRICS.items() if metric.of in graph.program.signals}
    if joints := [axis for axis in graph.rig.joints if axis in graph.parts.modes]:
        for name, field in _JOINT_METRICS.items():
            sizes = [f"abs({axis}.{field})" for axis in joints]
            metrics[name] = MetricConfig(
                of="max(" + ",\n".join(sizes) + ")" if len(sizes) > 1 else sizes[0], take="greatest"
            )
    return metrics


def _build_reductions(
    document: Document, keys: StudyConfig, graph: RunGraph, candidate: RunGraph
) -> tuple[tuple[Reduction, ...], dict[str, Metric]]:
    """Return the reductions for the metrics and the usefulness conditions, and the metrics.

    The graph of the policy under study selects the default metrics. Every other job must have those signals too.
    """
    reductions, metrics = [], {"duration": Metric("s", "lower")}
    signals, vectors = graph.program.signals, candidate.vectors
    for name, metric in (_default_metrics(candidate) | keys.metrics).items():
        with document.locating("metrics", name, "of"):
            if name == "duration":
                raise ConfigError("belongs to a metric whose name is reserved. Rename the metric.")
            reductions.append(Reduction(f"metric.{name}", text := vectors.value(metric.of), metric.take, False))
            metrics[name] = Metric(signals.get(text) or reductions[-1].parse(signals).unit, metric.better)
    conditions = dict(keys.usefulness)
    if "world.done" in candidate.program.signals:
        conditions["done"] = conditions["done"] or "world.done != 0"
    for name, given in conditions.items():
        with document.locating("usefulness", name):
            if given:
                # One member is enough to be off course, and all must be done.
                quantifier, take = ("any", "greatest") if name == "off_course" else ("all", "last")
                reductions.append(Reduction(name, vectors.condition(given, quantifier), take, True))  # type: ignore[arg-type]
                reductions[-1].parse(signals)
    return tuple(reductions), metrics


def _policy_jobs(document: Document, keys: StudyConfig, job: SimulationJob) -> dict[str, SimulationJob]:
    jobs = {CANDIDATE: job}
    if keys.baseline:
        jobs[BASELINE] = job.with_keys({"policy": keys.baseline}, document, (BASELINE,))
    for name, policy in keys.policies.items():
        path: KeyPath = ("policies", name)
        if name in (CANDIDATE, BASELINE):
            raise document.error(path, _RESERVED)
        jobs[name] = job.with_keys({"policy": policy}, document, path)
    return jobs


def _check_can_fail(graph: RunGraph, envelope: Envelope) -> None:
    """Refuse a scenario in which no simulated episode could fail, or with a check that none could fail."""
    keys, document = graph.scenario.keys, graph.scenario.document
    measurements = [measurement for measurement in keys.measurements if measurement.has_limits]
    if not keys.checks and not measurements:
        raise document.error((), "has no checks, so no episode could fail. Add `checks:`.")
    expressions = [check.expressions for check in keys.checks if check.kind != "follows_twin"]
    expressions += [measurement.expressions for measurement in measurements]
    if all(_compares_with_twin(graph, texts) for texts in expressions):
        problem = "has only checks against the twin. A map simulates the axis with its twin, so no episode could fail."
        raise document.error((), f"{problem} Add another check.")
    end_s = None if any(key.startswith(_TIMING_KEYS) for key in envelope.keys) else keys.duration - graph.period_s
    period_s = math.inf if end_s is None else graph.period_s
    for one in _criteria(graph):
        if not can_fail(one, TIMING_COLUMNS | graph.program.signals, graph.parts.axes, end_s, period_s=period_s):
            problem = f"has {one.name}, which is true for any values, so no episode could fail it."
            raise document.error(
                ("checks" if isinstance(one, PlannedCheck) else "measurements",), f"{problem} Correct it."
            )


def _criteria(graph: RunGraph) -> list[PlannedCheck | PlannedMeasurement]:
    keys = graph.scenario.keys
    return [one.planned() for one in keys.checks] + [one.planned() for one in keys.measurements if one.has_limits]


def _check_faults_start_in_time(graph: RunGraph, envelope: Envelope) -> None:
    """Refuse a fault that starts too late for the checks of any episode to see it."""
    keys = graph.scenario.keys
    if any(key.endswith(".start") or key.startswith(_TIMING_KEYS) for key in envelope.keys):
        return
    ends_s = [math.inf] if keys.expect or keys.effects or keys.authority else []
    for one in _criteria(graph):
        window_end_s = one.between_s[1] if one.between_s else math.inf
        if one.during:
            ends_s.append(math.inf)
        elif isinstance(one, PlannedCheck):
            ends_s.append(window_end_s + one.within_s + one.held_for_s)
        else:
            ends_s.append(window_end_s if one.at_s is None else one.at_s)
    until_s = min(max(ends_s), keys.duration - graph.period_s)
    for index, fault in enumerate(graph.scenario.faults):
        if fault.start + TICKS_TO_SHOW * graph.period_s > until_s + EPSILON_S:
            problem = f"starts too late for any check to see it, since they end at {show(until_s, 's')}."
            raise graph.scenario.document.error(("faults", index), f"{problem} Start it earlier.")


def _compares_with_twin(graph: RunGraph, expressions: Sequence[str]) -> bool:
    names = {name for text in expressions for name in names_in(text)}
    return any(
        f"{axis}.{field}" in names and name.startswith((f"{axis}.twin.{field}", f"{axis}.ahead.{field}"))
        for axis in graph.rig.axes
        for field in MEASURED
        for name in names
    )


def _check_overrides(document: Document, keys: StudyConfig, job: SimulationJob, assignments: Sequence[str]) -> None:
    """Refuse a `--set` or an alternative model that sets a variable, and an alternative model that sets a check."""
    varied = {key for parameter in job.parameters for key in job.member_keys(parameter.key)}
    for assignment in assignments:
        if varied.intersection(job.member_keys(key := assignment.partition("=")[0].strip())):
            raise FileError(f"--set {assignment}: {key} {_OVERWRITTEN} Change envelope.variables.{key} instead.")
    for name, changes in keys.rivals.items():
        for key in changes:
            if varied.intersection(job.member_keys(key)):
                raise document.error(("rivals", name, key), _OVERWRITTEN)
            if re.match(r"(checks|measurements|expect)\b", key):
                problem = "changes the pass criteria. An entry of `rivals` may change only models."
                raise document.error(("rivals", name, key), problem)


def _check_objective_and_cells(study: Study) -> None:
    document, keys, units = study.document, study.keys, study.units
    if keys.objective and keys.objective not in study.metrics:
        raise document.error(("objective",), f"is not one of the metrics. {suggest(keys.objective, study.metrics)}")
    for name, axis in keys.cells.items():
        with document.locating("cells", name):
            if axis.of not in units:
                raise ConfigError(f"is neither a variable nor a metric. {suggest(axis.of, units)}", "of")
            if (edges := [edge.to(units[axis.of], "edges") for edge in axis.edges]) != sorted(set(edges)):
                raise ConfigError("must be in increasing order.", "edges")
