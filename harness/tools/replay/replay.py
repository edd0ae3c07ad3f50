"""Run a recorded test again, and compare the two runs."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from twinrig.analysis.run import Run
from twinrig.config.units import DisplayUnit, show
from twinrig.graph.build import RunGraph, build_graph
from twinrig.record.events import ActionDone, FinishedEarly, Note, TestFailed, TestRequest, Waited
from twinrig.record.reader import IDENTITIES_FILE, read_json
from twinrig.record.result import RunResult
from twinrig.runner.options import Options
from twinrig.schema.rig import is_rig_override, load_rig
from twinrig.sdk.fault import Fault, RigFault
from twinrig.sdk.fingerprint import differs_from_stored, identify
from twinrig.tools.replay.recording import recorded_scenario, recorded_windows, refuse_if_external, virtual_rig
from twinrig.tools.replay.scratch import margin_changes, margins_by_name
from twinrig.util.errors import FileError


@dataclass(frozen=True)
class Replay:
    """A replay that is ready to be compiled and run."""

    original: Run
    graph: RunGraph
    options: Options
    caveats: list[str]  # why it may differ from the original


class MarginComparison(TypedDict):
    original: float | None
    replay: float | None
    change: float | None


class FirstDifference(TypedDict):
    time_s: float
    signal: str


class Agreement(TypedDict):
    """The comparison of a replay with its original: the key `replay` of the JSON output."""

    of: str
    original_verdict: str
    verdict_agrees: bool
    margins_agree: bool
    margins: dict[str, MarginComparison]
    identical: bool
    first_difference: FirstDifference | None
    caveats: list[str]


def prepare_replay(original: Run, options: Options) -> Replay:
    """Build the replay of a run. It uses virtual time unless both --rig and --arm are given. Raises FileError."""
    if options.arm and options.rig is None:
        raise FileError("--arm: a replay arms only a rig that you name. Give --rig too, or leave out --arm.")
    if options.arm:
        rig = load_rig(options.rig, options.form, filter(is_rig_override, options.overrides))
    elif options.form == "emulated":
        raise FileError("--as emulated: a replay in real time needs --rig and --arm. Or give --as lockstep.")
    else:
        rig = virtual_rig(original, str(options.rig) if options.rig else None, options.form, options.overrides)
    scenario = recorded_scenario(original, options.overrides)
    if not rig.realtime:
        refuse_if_external(scenario, "Give --rig and --arm to run it again, or --checks to judge the recording.")
    as_recorded = recorded_scenario(original) if options.overrides else scenario
    # A fault whose timing --set has changed follows its new keys, and not the recording.
    unchanged = {_window_keys(fault) for fault in as_recorded.faults} & {
        _window_keys(fault) for fault in scenario.faults
    }
    labels_kept = {keys[0] for keys in unchanged} if original.signals.rows else set()
    windows = {name: edges for name, edges in recorded_windows(original, scenario).items() if name in labels_kept}
    # The run's copy of the scenario has its overrides applied, so a replay must not count as the test as defined.
    graph = build_graph(dataclasses.replace(scenario, definition=None), rig, recorded_windows=windows)
    labels = {**options.labels, "replay_of": original.path.name}
    caveats = list(_caveats(original, graph, options))
    return Replay(original, graph, dataclasses.replace(options, labels=labels), caveats)


def _window_keys(fault: Fault) -> tuple[object, ...]:
    return (
        fault.label,
        fault.start,
        fault.duration,
        fault.every,
        fault.when,
        fault.repeat,
        fault.during,
        fault.on_demand,
    )


def _caveats(original: Run, graph: RunGraph, options: Options) -> Iterator[str]:
    plan, rig = original.record.plan, graph.rig
    identities = read_json(original.path / IDENTITIES_FILE) or {}
    for component in graph.binding.components:
        if differs_from_stored(identities, f"{component.key}_hash", component.identity):
            recorded = identities.get(f"{component.key}_hash", "unknown")
            hashes = f"its hash is {component.identity.code_hash[:12]} and was {recorded[:12]}"
            yield f"the code of the {component.key} has changed since the recording: {hashes}"
    plant = identify(rig.plant.component, rig.plant.model.spec) if rig.plant and "plant_hash" in identities else None
    if plant and differs_from_stored(identities, "plant_hash", plant):
        yield "the model of the plant has changed since the recording"
    if options.overrides:
        yield f"keys were overridden: {', '.join(options.overrides)}"
    if options.rig or (plan.form, plan.realtime) != (rig.form, rig.realtime):
        yield (
            f"the original ran on {plan.rig} as {plan.form} in {'real' if plan.realtime else 'virtual'} time, "
            f"and this on {rig.name} as {rig.form} in {'real' if rig.realtime else 'virtual'} time"
        )
    if not original.record.ran_to_its_end:
        end_s = original.signals.last().get("time", 0.0)
        yield f"the recording ends early, at {show(end_s, 's')}, and has no fault windows after that"
    if interventions := list(dict.fromkeys(_test_interventions(original, graph))):
        yield f"the original's Python test did things that a replay cannot repeat: {'; '.join(interventions)}"


def _test_interventions(original: Run, graph: RunGraph) -> Iterator[str]:
    """Yield what a Python test did during the run, in addition to its scenario."""
    automatic = {fault.action for fault in graph.scenario.faults if isinstance(fault, RigFault)}
    automatic |= graph.rig.safety_actions
    for event in original.record.events:
        match event:
            case ActionDone(number=None) if event.name not in automatic:
                yield f"the action {event.name}"
            case Note(by_test=True):
                yield event.text.removeprefix("the test ")
            case TestRequest(is_command=True):
                yield event.what
            case FinishedEarly():
                yield "the early finish"
            case TestFailed():
                yield "an assertion that failed"
            case Waited():
                yield f"the wait for `{event.condition}`"


def compare_with_original(replay: Replay, replayed: Run) -> Agreement:
    original = replay.original
    before, after = margins_by_name(original.evaluation), margins_by_name(replayed.evaluation)
    changes = margin_changes(replayed.evaluation, original.evaluation)
    margins: dict[str, MarginComparison] = {
        name: {"original": before.get(name), "replay": after.get(name), "change": changes.get(name)}
        for name in before | after
    }
    difference = _first_difference(original, replayed)
    return {
        "of": str(original.path),
        "original_verdict": original.verdict.value,
        "verdict_agrees": original.verdict == replayed.verdict,
        "margins_agree": all(margin["original"] == margin["replay"] for margin in margins.values()),
        "margins": margins,
        "identical": difference is None and bool(replayed.signals.rows),
        "first_difference": difference,
        "caveats": replay.caveats,
    }


def _first_difference(original: Run, replayed: Run) -> FirstDifference | None:
    """Return the first running tick in which a signal is not the same bit for bit, or None."""
    rows = min(original.signals.rows, replayed.signals.rows)
    first = (rows, "time") if original.signals.rows != replayed.signals.rows else None
    for name in {**original.signals.units, **replayed.signals.units}:
        if name in original.signals and name in replayed.signals:
            unequal = np.flatnonzero(original[name][:rows].view(np.int64) != replayed[name][:rows].view(np.int64))
        else:
            unequal = np.arange(min(rows, 1))
        if len(unequal) and (first is None or unequal[0] < first[0]):
            first = int(unequal[0]), name
    if first is None:
        return None
    longer = max(original, replayed, key=lambda run: run.signals.rows)
    return {"time_s": float(longer["time"][first[0]]), "signal": first[1]}


def describe_agreement(agreement: Agreement, result: RunResult) -> str:
    """Format the comparison for a terminal. `result` is the replay's, and gives the unit of each margin."""
    units = {item.name: item.display_unit(item.unit) for item in result.judged}

    def show_margin(name: str, margin: float | None) -> str:
        unit = units.get(name) or DisplayUnit(name="")
        return "none" if margin is None else f"{margin / unit.scale:+.6g} {unit.name}".rstrip()

    verdict = "agrees" if agreement["verdict_agrees"] else "DIFFERS"
    lines = [
        f"Replay of {agreement['of']}",
        f"  verdict  {verdict}: the original was {agreement['original_verdict']}",
        f"  margins  {'agree exactly' if agreement['margins_agree'] else 'differ'}",
    ]
    lines += [
        f"           {name}: {show_margin(name, margin['replay'])} (was {show_margin(name, margin['original'])})"
        for name, margin in agreement["margins"].items()
        if margin["original"] != margin["replay"]
    ]
    if agreement["identical"]:
        lines += ["  signals  are the same, bit for bit"]
    elif first := agreement["first_difference"]:
        lines += [f"  signals  first differ at {show(first['time_s'], 's')}, in {first['signal']}"]
    return "\n".join(lines + [f"  note     {caveat}" for caveat in agreement["caveats"]])
