"""`track`.

`suggest`.
"""

import dataclasses
import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twinrig.cli.calibrate import KeepOption, PosteriorFile, TwinOption, check_destination, deliver
from twinrig.cli.output import Json, compile_progress, present, say, show_json, show_text, status_line
from twinrig.cli.run import NO_RIG_GIVEN, FormOption, RigOption, SetOption
from twinrig.record.verdict import Verdict
from twinrig.runner.options import HELP, Options, prepare
from twinrig.util.errors import ConfigError, FileError

if TYPE_CHECKING:
    from twinrig.analysis.run import Run
    from twinrig.calibration.loaders import Reading
    from twinrig.calibration.tracking.online import OnlineTracker
    from twinrig.calibration.tracking.tracker import Tracker

AxisOption = Annotated[str | None, typer.Option("--axis", help="The axis, where there are several.", metavar="AXIS")]

_MAX_TICKS = 30_000  # of which every draw's motion is held at once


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
    from twinrig.calibration.loaders import read_recordings
    from twinrig.calibration.predictor import load_belief
    from twinrig.calibration.tracking import online
    from twinrig.calibration.tracking.tracker import Tracker, describe_track
    from twinrig.calibration.tracking.tracker import track as track_recordings
    from twinrig.calibration.twin_file import load_specification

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
    tracker, run = Tracker(stored, rate), None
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
        folder = online.await_run(follow, lambda: say(f"Waiting for a run to begin in {follow}."))
        follower = online.OnlineTracker(tracker, reading, folder.absolute(), _announce)
        with status_line() as update:
            online.follow_folder(follower, folder, update)
        result = follower.document()
    else:
        recordings = read_recordings(data or [], reading, stored.belief.model)
        with status_line() as update:
            result = track_recordings(tracker, recordings, update)
    deliver(result, out, describe_track(result), as_json)
    return max(int(bool(result["alarms"])), run.verdict.exit_code if run else 0)


def _read_rate(text: str) -> float:
    from twinrig.config.units import parse_quantity

    try:
        rate = parse_quantity(text).to("")
    except ConfigError:
        rate = 0.0
    if not 1e-12 <= rate <= 0.5:
        raise FileError(f"--false-alarms {text}: it must be above 0 and at most 50%. Write 1% or 0.01.")
    return rate


def _announce(alarm: Mapping[str, Any]) -> None:
    from twinrig.calibration.tracking.tracker import describe_alarm

    say(f"ALARM {describe_alarm(alarm)}")


def _run_and_track(
    tracker: "Tracker", reading: "Reading", scenario: str, options: Options
) -> tuple["Run", "OnlineTracker"]:
    from twinrig.analysis.summary import summarise
    from twinrig.calibration.tracking import online
    from twinrig.runner.compilation import compile_run
    from twinrig.runner.session import execute

    graph = prepare(scenario, options)
    online.prepare_for(tracker, reading, graph)
    if options.rig is None:
        say(NO_RIG_GIVEN)
    with compile_progress() as progress:
        compile_run(graph, progress)
    session = execute(graph, options)

    def on_alarm(alarm: Mapping[str, Any]) -> None:
        withdraws = session.raise_event(alarm["kind"])
        _announce(alarm)
        say(
            "That withdraws authority."
            if withdraws
            else "No manifest withdraws authority for that, so nothing changes."
        )

    follower = online.OnlineTracker(tracker, reading, session.writer.path, on_alarm)
    with status_line() as update:
        run = online.follow_session(follower, session, tracker.window_s / 2, update)
    show_text(summarise(run.evaluation))
    return run, follower


def suggest(
    posterior: PosteriorFile,
    rig: Annotated[str, typer.Option("--rig", help="The rig whose limits it must fit.", metavar="RIG")],
    out: Annotated[Path, typer.Option(help="The scenario file to write.", metavar="FILE")],
    axis: AxisOption = None,
    duration: Annotated[str, typer.Option(help="Of the manoeuvre.", metavar="TIME")] = "5 s",
    rate: Annotated[
        str | None, typer.Option(help="Of the scenario. Without it, 500 Hz if the rig can.", metavar="HZ")
    ] = None,
    start: Annotated[str, typer.Option(help="Where an axis with position limits will be.", metavar="ANGLE")] = "0 rad",
    as_json: Json = False,
) -> None:
    """Write the scenario that is expected to tell the most about a posterior, within a rig's limits."""
    from twinrig.calibration.design import output
    from twinrig.calibration.design.output import describe_suggestion
    from twinrig.calibration.design.search import Search
    from twinrig.calibration.predictor import load_belief
    from twinrig.config import document
    from twinrig.schema.rig import load_rig
    from twinrig.util.documents import write_file

    duration_s, start_rad = _read("--duration", duration, "s", 1, 60), _read("--start", start, "rad")
    if out.is_dir() or (out.is_file() and not _is_replaceable(out, output.HEADING)):
        raise FileError(f"--out {out}: is there already, and is not what `suggest` wrote. Give another name.")
    stored, loaded = load_belief(posterior), load_rig(rig)
    if stored.belief.model.motion != "rotary":
        raise FileError(
            f"{posterior}: is of a linear machine, and a rig's axes turn. Calibrate it at the motor's shaft."
        )
    axis = axis or (next(iter(loaded.axes)) if len(loaded.axes) == 1 else stored.reading.axis) or ""
    if axis not in loaded.axes:
        lacking = f"has no axis {axis}" if axis else "has several axes"
        raise FileError(f"{rig}: {lacking}. Give --axis. {document.suggest(axis, loaded.axes)}")
    low, high = loaded.axes[axis].limits.position
    if not low < start_rad < high:
        raise FileError(f"--start {start}: is not within the position limits of {axis}. Give where it will be.")
    if start_rad and loaded.axes[axis].zeroes_position:
        raise FileError(f"--start {start}: {axis} counts its position from where it starts. Leave it out.")
    rate_hz = output.fastest_rate_hz(loaded, axis, _read("--rate", rate, "Hz", 50, 10_000) if rate else None)
    if duration_s * rate_hz > _MAX_TICKS:
        raise FileError(f"--duration {duration}: is over {_MAX_TICKS} ticks at {rate_hz:g} Hz. Shorten it.")
    search = Search(stored, loaded, axis, duration_s, rate_hz, start_rad)
    with status_line() as update:
        ranking = search.ranking(update)
    write_file(out, output.scenario_text(ranking[0], stored.content["name"], loaded, axis, rate_hz, start_rad))
    result = search.document(ranking) | {"path": str(out)}
    command = shlex.join(["twinrig", "run", str(out), "--rig", rig])
    present(as_json, result, f"{describe_suggestion(result)}\nWrote the first to {out}. Next: {command}")


def _is_replaceable(path: Path, heading: str) -> bool:
    with path.open("rb") as file:
        return file.read(len(heading)) in (b"", heading.encode())


def _read(flag: str, text: str, unit: str, low: float = -math.inf, high: float = math.inf) -> float:
    from twinrig.config.units import parse_quantity

    try:
        value = parse_quantity(text).to(unit)
    except ConfigError as problem:
        raise FileError(f"{flag} {problem}") from None
    if not low <= value <= high:
        raise FileError(f"{flag} {text}: it must be from {low:g} {unit} to {high:g} {unit}.")
    return value
