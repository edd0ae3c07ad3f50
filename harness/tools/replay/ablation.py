"""The negative control: what each fault did to each margin, found by simulating the scenario without it."""

from collections.abc import Callable, Mapping
from typing import Any

from twinrig.analysis.run import Run
from twinrig.graph.build import RunGraph
from twinrig.graph.external.modes import external_of
from twinrig.record.verdict import Verdict
from twinrig.runner.ledger_entries import amend_run
from twinrig.schema.rig import rig_from
from twinrig.tools.replay.recording import recorded_windows, was_steered
from twinrig.tools.replay.scratch import VIRTUAL_FORMS, judged_items, margin_changes, simulate
from twinrig.util.errors import FileError


def negative_control(graph: RunGraph, run: Run, on_progress: Callable[[str], None] | None = None) -> Run:
    """Adds a `control` event to the run, or a note that says why there is none. The verdict stays."""
    if not run.signals.rows:
        return amend_run(run, "note", text="there is no negative control, since the run never started")
    if external_of(graph.scenario):
        return amend_run(run, "note", text="there is no negative control, since its controller cannot be simulated")
    if was_steered(run):
        return amend_run(
            run, "note", text="there is no negative control, since the test's own commands cannot be repeated"
        )
    refusal = ""
    for form in _forms(graph):
        try:
            effects = _effects(graph, run, form, on_progress or (lambda _: None))
        except FileError as error:
            refusal = f"as {form}, {error}"
        else:
            return amend_run(run, "control", form=form, faults=effects)
    return amend_run(run, "note", text=f"there is no negative control: {refusal}")


def _forms(graph: RunGraph) -> tuple[str, ...]:
    """In order of preference. Some faults need real bytes, which `sim` lacks."""
    rig = graph.rig
    if rig.form in VIRTUAL_FORMS:
        return (rig.form,)
    return VIRTUAL_FORMS if all(axis in rig.twins for axis in graph.parts.axes) else ("lockstep",)


def _effects(graph: RunGraph, run: Run, form: str, on_progress: Callable[[str], None]) -> list[dict[str, Any]]:
    scenario, seed = graph.scenario, graph.binding.seed
    if not scenario.faults:
        return []
    rig = rig_from(graph.rig.document, form)
    # What a test demanded is repeated. A condition is decided afresh, since one fault may be what sets off another.
    conditional = {fault.label for fault in scenario.faults if fault.when is not None}
    windows = {name: edges for name, edges in recorded_windows(run, scenario).items() if name not in conditional}
    on_progress(f"{scenario.name}: control, with every fault")
    with_all = simulate(scenario, rig, seed, windows)
    if with_all["verdict"] == Verdict.BLOCKED:
        raise FileError(f"it could not start: {with_all['reasons'][0]}")
    effects = []
    for number, fault in enumerate(scenario.faults, 1):
        on_progress(f"{scenario.name}: control {number}/{len(scenario.faults)}, without {fault.label}")
        # Its window stays shut, rather than the fault being deleted, since checks may name its signals.
        without = simulate(scenario, rig, seed, windows | {fault.label: []})
        changed = _findings(with_all) != _findings(without)
        effects.append({"name": fault.label, "changed": changed, "margins": margin_changes(with_all, without)})
    return effects


def _findings(result: Mapping[str, Any]) -> list[Any]:
    """All that the scenario looks at. A fault that moves none of it tests nothing."""
    return [
        {name: (item["margin"], item.get("passed")) for name, item in judged_items(result).items()},
        [measurement.get("value") for measurement in result.get("measurements", ())],
        result["events"],
        result["verdict"] == Verdict.ABORTED,
    ]
