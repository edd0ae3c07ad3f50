"""Runs a recorded test again, and says how far the two runs agree."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinrig.analysis.run import Run
from twinrig.config.units import show
from twinrig.graph.build import RunGraph, build_graph
from twinrig.record.events import ActionDone, FinishedEarly, Note, TestFailed, TestRequest, Waited
from twinrig.record.reader import IDENTITIES_FILE, read_json
from twinrig.runner.options import Options
from twinrig.schema.rig import is_rig_override, load_rig
from twinrig.sdk.fault import Fault, RigFault
from twinrig.sdk.fingerprint import differs_from_stored
from twinrig.tools.replay.recording import recorded_scenario, recorded_windows, refuse_if_external, virtual_rig
from twinrig.tools.replay.scratch import margin_changes, margins_by_name
from twinrig.util.errors import FileError


@dataclass(frozen=True)
class Replay:
    """Ready to be compiled and run."""

    original: Run
    graph: RunGraph
    options: Options
    caveats: list[str]  # why it may differ from the original


def prepare_replay(original: Run, options: Options) -> Replay:
    """Raises FileError. Only `rig` together with `arm` leaves virtual time."""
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
    # A window that --set has moved is no longer the recorded one.
    unmoved = {_timing_of(fault) for fault in as_recorded.faults} & {_timing_of(fault) for fault in scenario.faults}
    kept = {timing[0] for timing in unmoved} if original.signals.rows else set()
    windows = {name: edges for name, edges in recorded_windows(original, scenario).items() if name in kept}
    # A replay starts from the run's own copy, with any overrides applied, so it is no run of the test as defined.
    graph = build_graph(dataclasses.replace(scenario, definition=None), rig, recorded_windows=windows)
    labels = {**options.labels, "replay_of": original.path.name}
    caveats = list(_caveats(original, graph, options))
    return Replay(original, graph, dataclasses.replace(options, labels=labels), caveats)


def _timing_of(fault: Fault) -> tuple[Any, ...]:
    return fault.label, fault.start, fault.duration, fault.every, fault.when, fault.repeat, fault.on_demand


def _caveats(original: Run, graph: RunGraph, options: Options) -> Iterator[str]:
    plan, rig = original.record.plan, graph.rig
    identities = read_json(original.path / IDENTITIES_FILE) or {}
    for part in graph.binding.components:
        if differs_from_stored(identities, f"{part.key}_hash", part.identity):
            recorded = identities.get(f"{part.key}_hash", "unknown")
            hashes = f"its hash is {part.identity.code_hash[:12]}, and was {recorded[:12]}"
            yield f"the code of the {part.key} is not what was recorded: {hashes}"
    if options.overrides:
        yield f"it was changed: {', '.join(options.overrides)}"
    if options.rig or (plan.form, plan.realtime) != (rig.form, rig.realtime):
        yield (
            f"the original ran on {plan.rig} as {plan.form} in {'real' if plan.realtime else 'virtual'} time, "
            f"and this on {rig.name} as {rig.form} in {'real' if rig.realtime else 'virtual'} time"
        )
    if not original.record.ran_to_its_end:
        end_s = original.signals.last().get("time", 0.0)
        yield f"the recording ends early, at {show(end_s, 's')}, and holds no decisions of faults after that"
    if live := list(dict.fromkeys(_live_doings(original, graph))):
        yield f"the original's test did what a replay cannot repeat: {'; '.join(live)}"


def _live_doings(original: Run, graph: RunGraph) -> Iterator[str]:
    by_rig = {fault.action for fault in graph.scenario.faults if isinstance(fault, RigFault)}
    by_rig |= graph.rig.safety_actions
    for event in original.record.events:
        match event:
            case ActionDone(number=None) if event.name not in by_rig:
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


def agreement(replay: Replay, again: Run) -> dict[str, Any]:
    original = replay.original
    before, after = margins_by_name(original.evaluation), margins_by_name(again.evaluation)
    changes = margin_changes(again.evaluation, original.evaluation)
    margins = {
        name: {"original": before.get(name), "replay": after.get(name), "change": changes.get(name)}
        for name in before | after
    }
    difference = _first_difference(original, again)
    return {
        "of": str(original.path),
        "original_verdict": original.verdict.value,
        "verdict_agrees": original.verdict == again.verdict,
        "margins_agree": all(margin["original"] == margin["replay"] for margin in margins.values()),
        "margins": margins,
        "identical": difference is None and bool(again.signals.rows),
        "first_difference": difference,
        "caveats": replay.caveats,
    }


def _first_difference(original: Run, again: Run) -> dict[str, Any] | None:
    """The earliest running tick in which a signal has other bits."""
    rows = min(original.signals.rows, again.signals.rows)
    first = (rows, "time") if original.signals.rows != again.signals.rows else None
    for name in {**original.signals.units, **again.signals.units}:
        if name in original.signals and name in again.signals:
            unequal = np.flatnonzero(original[name][:rows].view(np.int64) != again[name][:rows].view(np.int64))
        else:
            unequal = np.arange(min(rows, 1))
        if len(unequal) and (first is None or unequal[0] < first[0]):
            first = int(unequal[0]), name
    if first is None:
        return None
    longer = max(original, again, key=lambda run: run.signals.rows)
    return {"time_s": float(longer["time"][first[0]]), "signal": first[1]}


def describe_agreement(found: Mapping[str, Any]) -> str:
    def words(margin: float | None) -> str:
        return "none" if margin is None else f"{margin:+.6g}"

    verdict = "agrees" if found["verdict_agrees"] else "DIFFERS"
    lines = [f"Replay of {found['of']}", f"  verdict  {verdict}: the original was {found['original_verdict']}"]
    lines += ["  margins  " + ("agree exactly" if found["margins_agree"] else "differ")]
    lines += [
        f"           {name}: {words(margin['replay'])}, and was {words(margin['original'])}"
        for name, margin in found["margins"].items()
        if margin["original"] != margin["replay"]
    ]
    if found["identical"]:
        lines += ["  signals  are the same, bit for bit"]
    elif first := found["first_difference"]:
        lines += [f"  signals  differ from {show(first['time_s'], 's')}, first in {first['signal']}"]
    return "\n".join(lines + [f"  note     {caveat}" for caveat in found["caveats"]])
