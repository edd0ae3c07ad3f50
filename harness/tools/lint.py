"""Checks a file as far as is possible with no port open."""

import re
from pathlib import Path
from typing import Any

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
from twinrig.util.errors import FileError

_SERVED_RIG = "ecu-served"
_AXIS_SIGNAL = re.compile(
    r"\b(?!inputs\.|world\.|policy\.|fault\.|tick\.)([A-Za-z_]\w*)\.(?:command|seen|position|velocity|torque)\b"
)


def lint_file(given: str, options: Options, progress: Progress | None = None) -> dict[str, Any]:
    errors: list[str] = []
    warnings: list[str] = []
    try:
        if _is_rig(given):
            rig = load_rig(given, options.form, options.overrides)
            for name, axis in rig.axes.items():
                if axis.link and (axis.emulator or not rig.links[axis.link].channel):
                    emulator_settings(rig, name)
                if name in rig.twins:
                    checked_twin_spec(rig, name)
                if name in rig.posteriors:
                    warnings += _posterior_warnings(rig, name)
        else:
            # As in `run`, a change to the rig applies to the default one if none is named.
            needs_rig = options.rig or any(map(is_rig_override, options.overrides))
            for graph in prepare_cases(given, options) if needs_rig else _on_any_rig(given, options):
                compile_components(graph, progress)
                warnings += [warning for warning in graph.warnings() if warning not in warnings]
    except FileError as error:
        errors = str(error).splitlines()
    return {"file": given, "ok": not errors, "errors": errors, "warnings": warnings}


def _posterior_warnings(rig: Rig, axis: str) -> list[str]:
    stored, identity = rig.posteriors[axis].document, identify(rig.twins[axis], checked_twin_spec(rig, axis))
    doubts = {
        "comes from a sampler that had not converged": not stored.diagnostics.converged,
        "was fitted with other code for its model": differs_from_stored(stored.model.to_json(), "code_hash", identity),
    }
    place = ("axes", axis, "twin", "posterior")
    return [str(rig.document.error(place, f"{doubt}. Calibrate again.")) for doubt, holds in doubts.items() if holds]


def _is_rig(given: str) -> bool:
    if not Path(given).is_file():
        return given in shipped("rig")
    if given.endswith((".rig.yaml", ".scenario.yaml")):
        return given.endswith(".rig.yaml")
    return bool({"axes", "links"} & Document.read(Path(given)).tree.keys())


def _on_any_rig(given: str, options: Options) -> list[RunGraph]:
    return [_on_a_rig_to_suit(case) for case in load_cases(given, options.overrides)]


def _on_a_rig_to_suit(scenario: Scenario) -> RunGraph:
    """A simulated one, that has whatever axes and actions the scenario asks for."""
    if external := external_of(scenario):
        return _on_a_served_rig(scenario, external)
    document = Document.read(find_file("rig", DEFAULT_RIG))
    (template,) = document.tree["axes"].values()
    document.tree["axes"] = dict.fromkeys(_axes_connected(scenario) or document.tree["axes"], template)
    document.tree["actions"] = _made_up_actions(scenario)
    return build_graph(scenario, rig_from(document))


def _on_a_served_rig(scenario: Scenario, external: External) -> RunGraph:
    document = Document.read(find_file("rig", _SERVED_RIG))
    (template,), (link,) = document.tree["axes"].values(), document.tree["links"].values()
    texts = judged_expressions(scenario)
    named = [found[1] for text in texts for name in names_in(text) if (found := _AXIS_SIGNAL.match(name))]
    named += [axis for fault in scenario.faults if (axis := getattr(fault, "axis", None))]
    axes = external.axes or [*named, *external.load, *_axes_connected(scenario)] or list(document.tree["axes"])
    document.tree["axes"] = {name: {**template, "link": f"{name}_bus"} for name in axes}
    document.tree["links"] = {f"{name}_bus": link for name in axes}
    document.tree["actions"] = _made_up_actions(scenario, external.start or REARM)
    try:
        return build_graph(scenario, rig_from(document, "lockstep"))
    except FileError as error:
        raise FileError(f"{error} (The drive of {_SERVED_RIG} stood in. For yours, give --rig.)") from error


def _made_up_actions(scenario: Scenario, *more: str) -> dict[str, dict[str, str]]:
    actions = [action.do for action in scenario.keys.actions] + [getattr(f, "action", REARM) for f in scenario.faults]
    return {name: {"emulate": "nothing"} for name in (*actions, *more) if name != REARM}


def _axes_connected(scenario: Scenario) -> list[str]:
    signals: list[str] = []
    for path, component in scenario.components.items():
        with scenario.document.locating(*path):
            signals += [] if isinstance(component, External) else component.design().connect.values()
    return [found[1] for signal in signals if (found := _AXIS_SIGNAL.match(signal))]
