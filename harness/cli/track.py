"""The `track` and `suggest` commands."""

import math
import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twinrig.cli.calibrate import OutOption, PosteriorFile, TwinOption, check_destination, output_result
from twinrig.cli.output import Json, compile_progress, present, print_message, show_json, show_text, status_line
from twinrig.cli.run import NO_RIG_GIVEN, FormOption, RigOption, SetOption
from twinrig.record.verdict import Verdict
from twinrig.runner.options import HELP, Options, prepare
from twinrig.util.errors import ConfigError, FileError

if TYPE_CHECKING:
    from twinrig.analysis.run import Run
    from twinrig.calibration.tracking.online import OnlineTracker
    from twinrig.calibration.tracking.tracker import Tracker
    from twinrig.record.analyses.posterior import ReadOptions
    from twinrig.record.analyses.track import Alarm
    from twinrig.runner.session import Session

AxisOption = Annotated[str | None, typer.Option("--axis", help="The axis, if there are several.", metavar="AXIS")]

_MAX_TICKS = 30_000  # the simulated motion of every draw is held in memory at once


def track(
    posterior: PosteriorFile,
    data: Annotated[
        list[Path] | None, typer.Argument(help="Run folders, CSV files or CAN logs, oldest first.", metavar="[DATA]...")
    ] = None,
    false_alarms: Annotated[str, typer.Option(help="The accepted false alarm rate per run.", metavar="RATE")] = "1%",
    out: OutOption = None,
    twin: TwinOption = None,
    axis: AxisOption = None,
    follow: Annotated[
        Path | None, typer.Option(help="Track this run, or the next one in this folder, live.", metavar="DIR")
    ] = None,
    scenario: Annotated[
        str | None,
        typer.Option(help="Run and track this scenario. An alarm can withdraw its authority.", metavar="FILE"),
    ] = None,
    rig: RigOption = None,
    form: FormOption = None,
    arm: Annotated[bool, typer.Option("--arm", help=HELP["arm"])] = False,
    changes: SetOption = None,
    runs: Annotated[Path | None, typer.Option(help=HELP["runs"], metavar="DIR")] = None,
    as_json: Json = False,
) -> int:
    """Track a twin's parameters through data or a live run. Exits with 1 if no parameter values explain the data."""
    from twinrig.calibration.display_units import track_in_units, user_units
    from twinrig.calibration.loaders import read_recordings
    from twinrig.calibration.predictor import load_calibrated_twin
    from twinrig.calibration.summary import describe_track
    from twinrig.calibration.tracking import online
    from twinrig.calibration.tracking.tracker import Tracker
    from twinrig.calibration.tracking.tracker import track as track_recordings
    from twinrig.calibration.twin_file import load_twin_file
    from twinrig.record.analyses.track import RunOutcome

    if sum(map(bool, (data, follow, scenario))) != 1:
        raise FileError("Give exactly one of DATA, --follow DIR or --scenario FILE.")
    for flag, given in {"--rig": rig, "--as": form, "--arm": arm, "--set": changes, "--runs": runs}.items():
        if given and not scenario:
            raise FileError(f"{flag}: is valid only with --scenario. Leave it out.")
    rate = _parse_false_alarm_rate(false_alarms)
    check_destination(out, "track")
    calibrated = load_calibrated_twin(posterior)
    config = load_twin_file(twin) if twin else None
    reading = (config or calibrated).reading
    reading = reading.model_copy(update={"axis": axis or reading.axis})
    tracker, run = Tracker(calibrated, rate), None
    if scenario:
        options = Options(rig, form, arm, overrides=changes or [], runs=runs or Path("runs"))
        run, online_tracker = _run_and_track(tracker, reading, scenario, options)
        if run.verdict.exit_code > Verdict.FAIL.exit_code and not tracker.has_tested_run:
            print_message("The run ended too early to be tracked.")
            if as_json:
                show_json({"run": run.result})
            return run.verdict.exit_code
        result = online_tracker.document()
        result.run = RunOutcome.of(**{key: run.result[key] for key in ("path", "verdict", "reasons")})
    elif follow:
        folder = online.await_run(follow, lambda: print_message(f"Waiting for a run to begin in {follow}."))
        online_tracker = online.OnlineTracker(tracker, reading, folder.absolute(), _print_alarm)
        with status_line() as update:
            online.follow_folder(online_tracker, folder, update)
        result = online_tracker.document()
    else:
        recordings = read_recordings(data or [], reading, calibrated.model)
        with status_line() as update:
            result = track_recordings(tracker, recordings, update)
    shown = track_in_units(result, user_units(config, [], calibrated.document))
    output_result(result, shown, describe_track(shown), out, as_json)
    return max(int(bool(result.alarms)), run.verdict.exit_code if run else 0)


def _parse_false_alarm_rate(text: str) -> float:
    from twinrig.config.units import parse_quantity

    try:
        rate = parse_quantity(text).to("")
    except ConfigError:
        rate = 0.0
    if not 1e-12 <= rate <= 0.5:
        raise FileError(f"--false-alarms {text}: it must be above 0 and at most 50%. Write 1% or 0.01.")
    return rate


def _print_alarm(alarm: "Alarm") -> None:
    from twinrig.calibration.summary import describe_alarm

    print_message(f"ALARM {describe_alarm(alarm)}")


def _run_and_track(
    tracker: "Tracker", reading: "ReadOptions", scenario: str, options: Options
) -> tuple["Run", "OnlineTracker"]:
    from twinrig.analysis.summary import summarise
    from twinrig.calibration.tracking import online
    from twinrig.runner.compilation import compile_run
    from twinrig.runner.session import execute

    graph = prepare(scenario, options)
    online.prepare_for(tracker, reading, graph)
    if options.rig is None:
        print_message(NO_RIG_GIVEN)
    with compile_progress() as progress:
        compile_run(graph, progress)
    trackers: list[OnlineTracker] = []

    def on_alarm(session: "Session", alarm: "Alarm") -> None:
        withdraws = session.raise_event(alarm.kind)
        _print_alarm(alarm)
        print_message(
            "This alarm withdraws authority."
            if withdraws
            else "No manifest withdraws authority on this alarm, so the run continues unchanged."
        )

    def create_tracker(session: "Session") -> None:
        """This runs before anything is armed, so an error or a signal here cannot leave a motor running."""
        trackers.append(online.OnlineTracker(tracker, reading, session.writer.path, partial(on_alarm, session)))

    with status_line() as update:
        session = execute(graph, options, on_created=create_tracker)
        run = online.follow_session(trackers[0], session, tracker.window_s / 2, update)
    show_text(summarise(run.evaluation))
    return run, trackers[0]


def suggest(
    posterior: PosteriorFile,
    rig: Annotated[str, typer.Option("--rig", help="The rig whose limits apply.", metavar="RIG")],
    out: Annotated[Path, typer.Option(help="The scenario file to write.", metavar="FILE")],
    axis: AxisOption = None,
    duration: Annotated[str, typer.Option(help="The duration of the excitation.", metavar="TIME")] = "5 s",
    rate: Annotated[
        str | None, typer.Option(help="The tick rate. Default: 500 Hz, if the rig allows it.", metavar="HZ")
    ] = None,
    start: Annotated[str, typer.Option(help="The start position, if the axis has limits.", metavar="ANGLE")] = "0 rad",
    as_json: Json = False,
) -> None:
    """Write the scenario that is expected to narrow a posterior the most, within a rig's limits."""
    from twinrig.calibration.design import scenario_writer
    from twinrig.calibration.design.search import Search
    from twinrig.calibration.display_units import suggestion_in_units
    from twinrig.calibration.predictor import load_calibrated_twin
    from twinrig.calibration.summary import describe_suggestion
    from twinrig.config import document
    from twinrig.schema.rig import load_rig
    from twinrig.util.documents import write_file

    duration_s, start_rad = _parse_option("--duration", duration, "s", 1, 60), _parse_option("--start", start, "rad")
    if out.is_dir() or (out.is_file() and not _is_replaceable(out, scenario_writer.HEADING)):
        raise FileError(f"--out {out}: already exists, and was not written by `suggest`. Give another name.")
    calibrated, loaded_rig = load_calibrated_twin(posterior), load_rig(rig)
    if calibrated.model.motion != "rotary":
        raise FileError(
            f"{posterior}: has a linear model, but `suggest` needs a rotary one. Calibrate at the motor shaft."
        )
    axis = axis or (next(iter(loaded_rig.axes)) if len(loaded_rig.axes) == 1 else calibrated.reading.axis) or ""
    if axis not in loaded_rig.axes:
        problem = f"has no axis {axis}" if axis else "has several axes"
        raise FileError(f"{rig}: {problem}. Give --axis. {document.suggest(axis, loaded_rig.axes)}")
    if loaded_rig.axes[axis].is_linear:
        raise FileError(f"{rig}: {axis} is linear, and `suggest` needs a rotary axis. Describe it at its shaft.")
    with loaded_rig.document.locating():
        loaded_rig.check_stands_alone(axis)
    low, high = loaded_rig.axes[axis].limits.position
    if not low < start_rad < high:
        raise FileError(f"--start {start}: is outside the position limits of {axis}. Give its actual start position.")
    if start_rad and loaded_rig.axes[axis].zeroes_position:
        raise FileError(f"--start {start}: {axis} counts its position from where it starts. Leave it out.")
    rate_hz = scenario_writer.fastest_rate_hz(
        loaded_rig, axis, _parse_option("--rate", rate, "Hz", 50, 10_000) if rate else None
    )
    if duration_s * rate_hz > _MAX_TICKS:
        raise FileError(f"--duration {duration}: is over {_MAX_TICKS} ticks at {rate_hz:g} Hz. Shorten it.")
    search = Search(calibrated, loaded_rig, axis, duration_s, rate_hz, start_rad)
    with status_line() as update:
        ranking = search.ranking(update)
    write_file(
        out, scenario_writer.scenario_text(ranking[0], calibrated.document.name, loaded_rig, axis, rate_hz, start_rad)
    )
    result = search.document(ranking, out)
    command = shlex.join(["twinrig", "run", str(out), "--rig", rig])
    summary = describe_suggestion(suggestion_in_units(result, calibrated.document.display_units))
    present(as_json, result.to_json(), f"{summary}\nWrote the best to {out}. Next: {command}")


def _is_replaceable(path: Path, heading: str) -> bool:
    """Whether the file is empty or starts with the heading that `suggest` writes."""
    with path.open("rb") as file:
        return file.read(len(heading)) in (b"", heading.encode())


def _parse_option(flag: str, text: str, unit: str, low: float = -math.inf, high: float = math.inf) -> float:
    from twinrig.config.units import parse_quantity

    try:
        value = parse_quantity(text).to(unit)
    except ConfigError as problem:
        raise FileError(f"{flag} {problem}") from None
    if not low <= value <= high:
        raise FileError(f"{flag} {text}: it must be from {low:g} {unit} to {high:g} {unit}.")
    return value
