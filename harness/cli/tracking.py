"""`track`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twinrig.bench.options import HELP, Options, prepare
from twinrig.cli.believing import KeepOption, PosteriorFile, TwinOption, check_destination, deliver
from twinrig.cli.output import Json, compile_progress, say, show_json, show_text, status_line
from twinrig.cli.running import NO_RIG_GIVEN, FormOption, RigOption, SetOption
from twinrig.evidence.verdict import Verdict
from twinrig.files.errors import FileError, Problem

if TYPE_CHECKING:
    from twinrig.belief.following import Follower
    from twinrig.belief.sources import Reading
    from twinrig.belief.tracking import Tracker
    from twinrig.evidence.run import Run

AxisOption = Annotated[str | None, typer.Option("--axis", help="The axis, where there are several.", metavar="AXIS")]


def track(
    posterior: PosteriorFile,
    data: Annotated[
        list[Path] | None, typer.Argument(help="Run folders, CSV files or CAN logs, oldest first.", metavar="[DATA]...")
    ] = None,
    false_alarms: Annotated[str, typer.Option(help="The share of healthy runs that may alarm.", metavar="RATE")] = "1%",
    out: KeepOption = None,
    twin: TwinOption = None,
    axis: AxisOption = None,
    follow: Annotated[
        Path | None, typer.Option(help="Track this run, or the next in this folder, as it goes on.", metavar="DIR")
    ] = None,
    scenario: Annotated[
        str | None, typer.Option(help="Run this, and let an alarm withdraw its authority.", metavar="FILE")
    ] = None,
    rig: RigOption = None,
    form: FormOption = None,
    arm: Annotated[bool, typer.Option("--arm", help=HELP["arm"])] = False,
    changes: SetOption = None,
    runs: Annotated[Path | None, typer.Option(help=HELP["runs"], metavar="DIR")] = None,
    as_json: Json = False,
) -> int:
    """Follow a twin's parameters through data or a live run. Exits with 1 if no values of them explain it."""
    from twinrig.belief import following, tracking
    from twinrig.belief.belief import load_belief
    from twinrig.belief.sources import read_recordings
    from twinrig.belief.specification import load_specification
    from twinrig.belief.tracking_wording import describe_track

    if sum(map(bool, (data, follow, scenario))) != 1:
        raise FileError("Give one thing to track: DATA, --follow DIR or --scenario FILE.")
    for flag, given in {"--rig": rig, "--as": form, "--arm": arm, "--set": changes, "--runs": runs}.items():
        if given and not scenario:
            raise FileError(f"{flag}: goes only with --scenario. Leave it out.")
    rate = _read_rate(false_alarms)
    check_destination(out, "track")
    stored = load_belief(posterior)
    reading = load_specification(twin).reading if twin else stored.reading
    reading = dataclasses.replace(reading, axis=axis or reading.axis)
    tracker, run = tracking.Tracker(stored, rate), None
    if scenario:
        options = Options(rig, form, arm, overrides=changes or [], runs=runs or Path("runs"))
        run, follower = _run_and_track(tracker, reading, scenario, options)
        if run.verdict.exit_code > Verdict.FAIL.exit_code and not tracker.has_judged:
            say("Too little of the run took place to be tracked.")
            if as_json:
                show_json({"run": run.result})
            return run.verdict.exit_code
        result = follower.document() | {"run": {key: run.result[key] for key in ("path", "verdict", "reasons")}}
    elif follow:
        folder = following.await_run(follow, lambda: say(f"Waiting for a run to begin in {follow}."))
        follower = following.Follower(tracker, reading, folder.absolute(), _announce)
        with status_line() as update:
            following.follow_folder(follower, folder, update)
        result = follower.document()
    else:
        recordings = read_recordings(data or [], reading, stored.belief.model)
        with status_line() as update:
            result = tracking.track(tracker, recordings, update)
    deliver(result, out, describe_track(result), as_json)
    return max(int(bool(result["alarms"])), run.verdict.exit_code if run else 0)


def _read_rate(text: str) -> float:
    from twinrig.files.units import parse_quantity

    try:
        rate = parse_quantity(text).to("")
    except Problem:
        rate = 0.0
    if not 1e-12 <= rate <= 0.5:
        raise FileError(f"--false-alarms {text}: it must be above 0 and at most 50%. Write 1% or 0.01.")
    return rate


def _announce(alarm: Mapping[str, Any]) -> None:
    from twinrig.belief.tracking_wording import describe_alarm

    say(f"ALARM {describe_alarm(alarm)}")


def _run_and_track(tracker: "Tracker", reading: "Reading", scenario: str, options: Options) -> tuple["Run", "Follower"]:
    from twinrig.belief import following
    from twinrig.bench.compilation import compile_run
    from twinrig.bench.session import Session
    from twinrig.evidence.summary import summarise

    assembly = prepare(scenario, options)
    following.prepare_for(tracker, reading, assembly)
    if options.rig is None:
        say(NO_RIG_GIVEN)
    with compile_progress() as progress:
        compile_run(assembly, progress)
    session = Session(assembly, options)

    def on_alarm(alarm: Mapping[str, Any]) -> None:
        withdraws = session.raise_event(alarm["kind"])
        _announce(alarm)
        say(
            "That withdraws authority."
            if withdraws
            else "No manifest withdraws authority for that, so nothing changes."
        )

    follower = following.Follower(tracker, reading, session.writer.path, on_alarm)
    with status_line() as update:
        run = following.follow_session(follower, session, tracker.window_s / 2, update)
    show_text(summarise(run.result))
    return run, follower
