"""The `replay` and `shrink` commands."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twinrig.cli.output import Json, compile_progress, present, print_message, status_line
from twinrig.cli.run import NO_RIG_GIVEN, SetOption, run_one
from twinrig.runner.options import HELP, Options
from twinrig.util.errors import FileError

if TYPE_CHECKING:
    from twinrig.analysis.run import Run
    from twinrig.schema.scenario import Scenario
    from twinrig.tools.replay.shrink import ShrinkResult

_OtherRig = Annotated[
    str | None, typer.Option("--rig", help="Use this rig instead of the recorded one.", metavar="RIG")
]
_VirtualForm = Annotated[str | None, typer.Option("--as", help="Run the rig as sim or lockstep.", metavar="FORM")]
_NOTHING_TO_SHRINK_EXIT_CODE = 1


def replay(
    folder: Annotated[Path, typer.Argument(help="A run folder.", metavar="RUN")],
    rig: _OtherRig = None,
    form: _VirtualForm = None,
    arm: Annotated[
        bool, typer.Option("--arm", help="With --rig, replay on that rig's real ports. A motor may move.")
    ] = False,
    changes: SetOption = None,
    runs: Annotated[Path | None, typer.Option(help=HELP["runs"], metavar="DIR", show_default="runs")] = None,
    checks: Annotated[
        str | None,
        typer.Option(help="Evaluate this scenario's checks on the recording, without a new run.", metavar="FILE"),
    ] = None,
    policy: Annotated[
        str | None, typer.Option(help="Run this scenario's policy open-loop on the recorded inputs.", metavar="FILE")
    ] = None,
    as_json: Json = False,
) -> int:
    """Repeat a recorded run with the same faults, or try other checks or another policy on its recording."""
    from twinrig.analysis.run import open_run

    if not (checks or policy):
        return _run_again(
            open_run(folder), Options(rig, form, arm, None, changes or [], {}, runs or Path("runs")), as_json
        )
    for option, given in (("--rig", rig), ("--as", form), ("--arm", arm), ("--runs", runs)):
        if given:
            raise FileError(f"{option}: cannot be combined with --checks or --policy, which use only the recording.")
    return _judge_again(open_run(folder), checks, policy, changes or [], as_json)


def _run_again(original: "Run", options: Options, as_json: bool) -> int:
    from twinrig.analysis.summary import summarise
    from twinrig.record.events import TestIncomplete
    from twinrig.runner.compilation import compile_run
    from twinrig.runner.results import amend_run
    from twinrig.tools.replay.recording import had_test_commands
    from twinrig.tools.replay.replay import compare_with_original, describe_agreement, prepare_replay

    prepared = prepare_replay(original, options)
    with compile_progress() as progress:
        compile_run(prepared.graph, progress)
    replayed, _ = run_one(prepared.graph, prepared.options)
    if had_test_commands(original):
        replayed = amend_run(
            replayed, TestIncomplete(reason="the original test sent commands, which a replay cannot repeat")
        )
    agreement = compare_with_original(prepared, replayed)
    present(
        as_json,
        {**replayed.result, "replay": agreement},
        f"{summarise(replayed.evaluation)}\n{describe_agreement(agreement, replayed.evaluation)}",
    )
    return replayed.verdict.exit_code


def _judge_again(run: "Run", checks: str | None, policy: str | None, changes: list[str], as_json: bool) -> int:
    from twinrig.schema.scenario import load_scenario
    from twinrig.tools.replay.open_loop import run_open_loop
    from twinrig.tools.replay.rejudge import describe_rejudged, rejudge

    # With both --checks and --policy, an override applies to the file that supplies its key.
    check_changes = [
        change for change in changes if not policy or change.lstrip().startswith(("checks", "measurements"))
    ]
    judged = load_scenario(checks, check_changes) if checks else None
    outputs = None
    if policy:
        changed = load_scenario(policy, [change for change in changes if not (checks and change in check_changes)])
        with compile_progress() as progress, status_line() as update:
            outputs = run_open_loop(run, changed, progress, lambda time_s: update(f"{changed.name}: {time_s:.1f} s"))
        judged = judged or changed
    assert judged
    result, recording = rejudge(run, judged, outputs)
    present(as_json, {**result.to_json(), "recording": recording}, describe_rejudged(result, recording))
    return result.verdict.exit_code


def shrink(
    source: Annotated[str, typer.Argument(help="A failing scenario, or a run folder.", metavar="SCENARIO_OR_RUN")],
    out: Annotated[Path, typer.Option(help="The scenario file to write.", metavar="FILE")],
    rig: Annotated[
        str | None, typer.Option("--rig", help="The rig to use. By default, the recorded one or `sim`.", metavar="RIG")
    ] = None,
    form: _VirtualForm = None,
    changes: SetOption = None,
    as_json: Json = False,
) -> int:
    """Reduce a failing scenario to the fewest and mildest faults that still fail. Exits with 0 if it wrote a file."""
    from twinrig.analysis.run import open_run
    from twinrig.graph.build import build_graph
    from twinrig.record.reader import RESULT_FILE
    from twinrig.runner.compilation import compile_run
    from twinrig.schema.rig import is_rig_override
    from twinrig.schema.scenario import load_scenario
    from twinrig.tools.replay import recording
    from twinrig.tools.replay import shrink as shrinking

    changes = changes or []
    run = open_run(source) if Path(source).is_dir() or Path(source).name == RESULT_FILE else None
    if run:
        scenario = shrinking.with_injections_timed(recording.recorded_scenario(run, changes), run)
    else:
        scenario = load_scenario(source, [change for change in changes if not is_rig_override(change)])
    shrinking.check_destination(out, scenario.document.path)
    chosen = recording.virtual_rig(run, rig, form, changes)
    if not (rig or run):
        print_message(NO_RIG_GIVEN)
    with compile_progress() as progress:
        compile_run(build_graph(scenario, chosen), progress)
    with status_line() as update:
        shrunk = shrinking.shrink(scenario, chosen, update)

    words = ["twinrig", "run", str(out), "--rig", rig or (str(chosen.document.path) if run else chosen.name)]
    words += ["--as", chosen.form, *(word for change in filter(is_rig_override, changes) for word in ("--set", change))]
    command, text = shlex.join(words), _describe(scenario, shrunk)
    if shrunk.failed_check:
        heading = f"Shrunk from {source}. The check {shrunk.failed_check} fails when it is run with:\n{command}"
        shrinking.save_scenario(shrunk.scenario, out, heading, name=f"{scenario.name}-shrunk")
        text += f"\nWrote {out}. Run it with: {command}"
    document = {
        **{
            key: getattr(shrunk.result, key)
            for key in ("scenario", "rig", "form", "seed", "source", "verdict", "reasons")
        },
        "check": shrunk.failed_check,
        "faults_before": scenario.keys.faults,
        "faults": shrunk.scenario.keys.faults,
        "runs": shrunk.runs,
        "out": str(out.absolute()) if shrunk.failed_check else None,
        "command": command if shrunk.failed_check else None,
    }
    present(as_json, document, text)
    return 0 if shrunk.failed_check else shrunk.result.verdict.exit_code or _NOTHING_TO_SHRINK_EXIT_CODE


def _describe(before: "Scenario", shrunk: "ShrinkResult") -> str:
    result, after = shrunk.result, shrunk.scenario
    where = f"{before.name} on {result.rig} as {result.form} ({result.source})"
    if not shrunk.failed_check:
        opening = f"{where} does not fail: its verdict is {result.verdict}. Nothing was shrunk or written."
        return "\n".join([opening, *(f"  - {reason}" for reason in result.reasons)])
    if not after.faults:
        return f"{where} fails with no faults at all: the check {shrunk.failed_check} fails without them."
    lines = [
        f"{where} still fails the check {shrunk.failed_check} with {len(after.faults)} of {len(before.faults)} faults. "
        f"The search took {shrunk.runs} runs."
    ]
    remaining = {fault.label: keys for fault, keys in zip(after.faults, after.keys.faults, strict=True)}
    for fault, old in zip(before.faults, before.keys.faults, strict=True):
        changed = [
            f"{key} {value}" + (f" (was {old[key]})" if key in old else "")
            for key, value in remaining.get(fault.label, {}).items()
            if value != old.get(key)
        ]
        lines.append(
            f"  {fault.label}: {(', '.join(changed) or 'unchanged') if fault.label in remaining else 'removed'}"
        )
    return "\n".join(lines)
