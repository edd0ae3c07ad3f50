"""`twinrig lint`: validate a scenario or a rig, and compile its blocks, without opening a port."""

import re
from pathlib import Path
from typing import NotRequired, TypedDict

from twinrig.config.document import Document
from twinrig.config.expressions import names_in
from twinrig.config.registry import find_file, shipped
from twinrig.graph.build import RunGraph, build_graph, judged_expressions
from twinrig.graph.emulation.twins import checked_twin_spec
from twinrig.graph.emulation.wiring import emulator_settings
from twinrig.graph.external.modes import external_of
from twinrig.loop.jit.cache import Progress
from twinrig.models.policies.external import External
from twinrig.runner.compilation import compile_components
from twinrig.runner.options import Options, prepare_cases
from twinrig.schema.rig import DEFAULT_RIG, Rig, is_rig_override, load_rig, rig_from
from twinrig.schema.scenario import REARM, Scenario, load_cases
from twinrig.sdk.fingerprint import differs_from_stored, identify
from twinrig.tools.instruments import limit_warnings
from twinrig.util.errors import FileError

_LINEAR_AXIS = {
    "driver": "direct",
    "lead": "10 mm",
    "limits": {"velocity": "10 m/s", "torque": "10 kN"},
    "twin": {"inertia": "1 kg"},
}
_SERVED_RIG = "ecu-served"
_AXIS_SIGNAL = re.compile(
    r"\b(?!inputs\.|plant\.|world\.|policy\.|fault\.|tick\.|step\.)([A-Za-z_]\w*)\.(?:command|seen|position|velocity|torque)\b"
)


class LintResult(TypedDict):
    file: str
    ok: bool
    errors: list[str]
    warnings: list[str]
    notes: NotRequired[list[str]]  # what a policy reads and commands


def lint_file(given: str, options: Options, progress: Progress | None = None) -> LintResult:
    """Check one scenario or rig, given by path or shipped name. Errors are returned, not raised."""
    errors: list[str] = []
    warnings: list[str] = []
    notes: list[str] = []
    try:
        if _is_rig(given):
            rig = load_rig(given, options.form, options.overrides)
            warnings += limit_warnings(rig)
            for name, axis in rig.axes.items():
                if axis.link and (axis.emulator or not rig.links[axis.link].channel):
                    emulator_settings(rig, name)
                if name in rig.twins:
                    checked_twin_spec(rig, name)
                if name in rig.posteriors:
                    warnings += _posterior_warnings(rig, name)
        else:
            # As in `twinrig run`, an override of a rig's key applies to the default rig if none is named.
            if options.rig or any(map(is_rig_override, options.overrides)):
                graphs = prepare_cases(given, options)
            else:
                graphs = [_build_on_simulated_rig(case) for case in load_cases(given, options.overrides)]
            for graph in graphs:
                compile_components(graph, progress)
                warnings += [warning for warning in graph.warnings() if warning not in warnings]
            notes += [note for part in graphs[0].binding.components for note in part.spec.notes]
    except FileError as error:
        errors = str(error).splitlines()
    result: LintResult = {"file": given, "ok": not errors, "errors": errors, "warnings": warnings}
    return {**result, "notes": notes} if notes else result


def _posterior_warnings(rig: Rig, axis: str) -> list[str]:
    stored, identity = rig.posteriors[axis].document, identify(rig.twins[axis], checked_twin_spec(rig, axis))
    problems = {
        "comes from a sampler that had not converged": not stored.diagnostics.converged,
        "was fitted with a different version of the model's code": differs_from_stored(
            stored.model.to_json(), "code_hash", identity
        ),
    }
    path = ("axes", axis, "twin", "posterior")
    return [
        str(rig.document.error(path, f"{problem}. Calibrate again."))
        for problem, applies in problems.items()
        if applies
    ]


def _is_rig(given: str) -> bool:
    if not Path(given).is_file():
        return given in shipped("rig")
    if given.endswith((".rig.yaml", ".scenario.yaml")):
        return given.endswith(".rig.yaml")
    return bool({"axes", "links"} & Document.read(Path(given)).tree.keys())


def _build_on_simulated_rig(scenario: Scenario) -> RunGraph:
    """Build the scenario on a generated rig that has the axes and actions which it names, all rotary or all linear."""
    if external := external_of(scenario):
        return _build_on_served_rig(scenario, external)
    document = Document.read(find_file("rig", DEFAULT_RIG))
    (template,) = document.tree["axes"].values()
    document.tree["axes"] = dict.fromkeys(_connected_axes(scenario) or document.tree["axes"], template)
    document.tree["actions"] = _placeholder_actions(scenario)
    try:
        return build_graph(scenario, rig_from(document))
    except FileError as as_rotary:
        document.tree["axes"] = dict.fromkeys(document.tree["axes"], _LINEAR_AXIS)
        try:
            return build_graph(scenario, rig_from(document))
        except FileError:
            raise as_rotary from None


def _build_on_served_rig(scenario: Scenario, external: External) -> RunGraph:
    """Build a scenario for an external controller on a generated rig of served axes."""
    document = Document.read(find_file("rig", _SERVED_RIG))
    (template,), (link,) = document.tree["axes"].values(), document.tree["links"].values()
    texts = judged_expressions(scenario)
    named = [match[1] for text in texts for name in names_in(text) if (match := _AXIS_SIGNAL.match(name))]
    named += [axis for fault in scenario.faults if (axis := getattr(fault, "axis", None))]
    axes = external.axes or [*named, *external.load, *_connected_axes(scenario)] or list(document.tree["axes"])
    document.tree["axes"] = {name: {**template, "link": f"{name}_bus"} for name in axes}
    document.tree["links"] = {f"{name}_bus": link for name in axes}
    document.tree["actions"] = _placeholder_actions(scenario, external.start or REARM)
    try:
        return build_graph(scenario, rig_from(document, "lockstep"))
    except FileError as error:
        raise FileError(f"{error} (Checked with the drive of {_SERVED_RIG}. To use yours, give --rig.)") from error


def _placeholder_actions(scenario: Scenario, *more: str) -> dict[str, dict[str, str]]:
    actions = [action.do for action in scenario.keys.actions] + [getattr(f, "action", REARM) for f in scenario.faults]
    return {name: {"emulate": "nothing"} for name in (*actions, *more) if name != REARM}


def _connected_axes(scenario: Scenario) -> list[str]:
    signals = scenario.procedure.commanded_signals if scenario.procedure else []
    for path, component in scenario.components.items():
        with scenario.document.locating(*path):
            signals += [] if isinstance(component, External) else component.block_spec().connect.values()
    return [match[1] for signal in signals if (match := _AXIS_SIGNAL.match(signal))]
