"""The negative control: what each fault did to each margin, found by simulating the scenario without it."""

from collections.abc import Callable

from twinrig.analysis.run import Run
from twinrig.graph.build import RunGraph
from twinrig.graph.external.modes import external_of
from twinrig.record.events import ControlSimulated, Event, FaultInfluence, Note
from twinrig.record.result import RunResult
from twinrig.record.verdict import Verdict
from twinrig.schema.rig import rig_from
from twinrig.tools.replay.recording import recorded_windows, was_steered
from twinrig.tools.replay.scratch import VIRTUAL_FORMS, margin_changes, simulate
from twinrig.util.errors import FileError


def negative_control(graph: RunGraph, run: Run, on_progress: Callable[[str], None] | None = None) -> Event:
    """Return the event to add to the run: each fault's influence, or a note that says why there is none."""
    if not run.signals.rows:
        return Note(text="there is no negative control, since the run never started")
    if external_of(graph.scenario):
        return Note(text="there is no negative control, since its controller cannot be simulated")
    if was_steered(run):
        return Note(text="there is no negative control, since the test's own commands cannot be repeated")
    refusal = ""
    for form in _forms(graph):
        try:
            return ControlSimulated(form=form, faults=_effects(graph, run, form, on_progress or (lambda _: None)))
        except FileError as error:
            refusal = f"as {form}, {error}"
    return Note(text=f"there is no negative control: {refusal}")


def _forms(graph: RunGraph) -> tuple[str, ...]:
    """In order of preference. Some faults need real bytes, which `sim` lacks."""
    rig = graph.rig
    if rig.form in VIRTUAL_FORMS:
        return (rig.form,)
    return VIRTUAL_FORMS if all(axis in rig.twins for axis in graph.parts.axes) else ("lockstep",)


def _effects(graph: RunGraph, run: Run, form: str, on_progress: Callable[[str], None]) -> list[FaultInfluence]:
    scenario, seed = graph.scenario, graph.binding.seed
    if not scenario.faults:
        return []
    rig = rig_from(graph.rig.document, form)
    # What a test demanded is repeated. A condition is decided afresh, since one fault may be what sets off another.
    conditional = {fault.label for fault in scenario.faults if fault.when is not None}
    windows = {name: edges for name, edges in recorded_windows(run, scenario).items() if name not in conditional}
    on_progress(f"{scenario.name}: control, with every fault")
    with_all = simulate(scenario, rig, seed, windows)
    if with_all.verdict == Verdict.BLOCKED:
        raise FileError(f"it could not start: {with_all.reasons[0]}")
    effects = []
    for number, fault in enumerate(scenario.faults, 1):
        on_progress(f"{scenario.name}: control {number}/{len(scenario.faults)}, without {fault.label}")
        # Its window stays shut, rather than the fault being deleted, since checks may name its signals.
        without = simulate(scenario, rig, seed, windows | {fault.label: []})
        changed = _findings(with_all) != _findings(without)
        effects.append(FaultInfluence(name=fault.label, changed=changed, margins=margin_changes(with_all, without)))
    return effects


def _findings(result: RunResult) -> list[object]:
    """Return all that the scenario evaluates. A fault that changes none of it tests nothing."""
    return [
        {item.name: (item.margin, item.passed) for item in result.judged},
        [measurement.value for measurement in result.measurements],
        result.events,
        result.verdict == Verdict.ABORTED,
    ]
