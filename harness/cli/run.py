"""The `run` and `demo` commands."""

import fnmatch
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twinrig.cli.live_view import LiveView
from twinrig.cli.output import Json, compile_progress, present, print_message, show_json, show_text, status_line
from twinrig.cli.terminal import live_lines
from twinrig.config.registry import shipped
from twinrig.rigs import DEMO_RIG
from twinrig.runner.options import HELP, Options, parse_labels, prepare_cases
from twinrig.util.errors import FileError
from twinrig.util.reason_codes import ReasonCode

if TYPE_CHECKING:
    from twinrig.analysis.run import Run
    from twinrig.graph.build import RunGraph

NO_RIG_GIVEN = "No --rig was given, so the shipped rig `sim` is used. It has one simulated axis, `wheel`."
RigOption = Annotated[str | None, typer.Option("--rig", help=HELP["rig"], metavar="RIG")]
FormOption = Annotated[str | None, typer.Option("--as", help=HELP["as"], metavar="FORM")]
ArmOption = Annotated[bool, typer.Option("--arm", help=HELP["arm"])]
SeedOption = Annotated[int | None, typer.Option("--seed", help=HELP["seed"], metavar="N")]
SetOption = Annotated[list[str] | None, typer.Option("--set", help=HELP["set"], metavar="KEY=VALUE")]
LabelOption = Annotated[list[str] | None, typer.Option("--label", help=HELP["label"], metavar="KEY=VALUE")]
RunsOption = Annotated[Path, typer.Option("--runs", help=HELP["runs"], metavar="DIR")]
RequireOption = Annotated[str | None, typer.Option("--require", help=HELP["require"], metavar="SOURCE")]
WaitOption = Annotated[bool, typer.Option("--wait", help=HELP["wait"])]
ControlOption = Annotated[bool, typer.Option("--control", help=HELP["control"])]
_DEMO_WAS_LATE = (
    "\nThis computer did not keep real time, so that run is invalid. "
    f"`twinrig doctor {DEMO_RIG}` measures its timing.\n"
    "The demo now runs again in virtual time (--as lockstep), and reports that run.\n"
)


def run(
    scenarios: Annotated[
        list[str], typer.Argument(help="Scenario files, or names of shipped scenarios.", metavar="SCENARIO...")
    ],
    rig: RigOption = None,
    form: FormOption = None,
    arm: ArmOption = False,
    seed: SeedOption = None,
    changes: SetOption = None,
    label: LabelOption = None,
    runs: RunsOption = Path("runs"),
    require: RequireOption = None,
    wait: WaitOption = False,
    control: ControlOption = False,
    as_json: Json = False,
) -> int:
    """Run scenarios on a rig. Exit codes: 0 pass, 1 fail, 2 bad file or option, 3 invalid, 4 blocked, 5 aborted."""
    from twinrig.analysis.validity.matrix import matrix_exit_code

    options = Options(rig, form, arm, seed, changes or [], parse_labels(label or []), runs, require, wait, control)
    finished = run_all(scenarios, options)
    if as_json:
        show_json([one.result for one in finished])
    return max(
        matrix_exit_code([one.evaluation for one in finished], print_message),
        *(one.verdict.exit_code for one in finished),
    )


def demo(
    name: Annotated[
        str,
        typer.Argument(
            help="A shipped scenario, `robot` for a biped that walks, or `release` to rehearse a policy release."
        ),
    ] = "lossy-link",
    out: Annotated[Path, typer.Option(help="The folder for the run and its report.", metavar="DIR")] = Path(
        "twinrig-demo"
    ),
    as_json: Json = False,
) -> int:
    """Run a fault-injection test on an emulated motor controller, and write a report. Needs no hardware."""
    if name == "release":
        return _demo_release(out, as_json)
    if name == "robot":
        return _demo_robot(out, as_json)
    from twinrig.report.run_page import write_report

    print_message(f"Running {name} on {DEMO_RIG}: an emulated drive behind a serial CAN adapter, on a pseudo-terminal.")
    (finished,) = run_all([name], Options(DEMO_RIG, runs=out / "runs"))
    late_run = str(finished.path) if ReasonCode.TIMING_BUDGET_EXCEEDED in finished.reason_codes else None
    if late_run:
        print_message(_DEMO_WAS_LATE)
        labels = {"in place of the late run": finished.path.name}
        (finished,) = run_all([name], Options(DEMO_RIG, "lockstep", labels=labels, runs=out / "runs"))
    page = write_report([finished], out.absolute() / "report.html")
    present(as_json, {**finished.result, "report": str(page), "late_run": late_run}, f"Report: {page}")
    return finished.verdict.exit_code


def _demo_release(out: Path, as_json: bool) -> int:
    from twinrig.cli.release_demo import Stopped, run_release_demo

    try:
        summary = run_release_demo(out)
    except Stopped as stop:
        present(as_json, {"error": str(stop)}, f"\n{stop}")
        return stop.code
    text = f"\nThe bundle is verified. This was a rehearsal ({summary['source']}), so nothing is released."
    present(
        as_json, summary, f"{text}\nBundle: {summary['bundle']}\nKey:    {summary['key']}\nReport: {summary['report']}"
    )
    return 0


def _demo_robot(out: Path, as_json: bool) -> int:
    from twinrig.cli.robot_demo import run_robot_demo

    code, summary = run_robot_demo(out)
    if as_json:
        show_json(summary)
    return code


def run_all(scenarios: list[str], options: Options) -> list["Run"]:
    """Run the scenarios in order. All are checked and compiled before the first one starts."""
    from twinrig.analysis.levels import level_tables, summarise_matrix
    from twinrig.analysis.summary import summarise
    from twinrig.runner.compilation import compile_run

    graphs, errors = [], []
    for scenario in (name for given in scenarios for name in fnmatch.filter(shipped("scenario"), given) or [given]):
        try:
            graphs += prepare_cases(scenario, options)
        except FileError as error:
            errors.append(str(error))
    if errors:
        raise FileError("\n".join(dict.fromkeys(errors)))
    if options.rig is None:
        print_message(NO_RIG_GIVEN)
    with compile_progress() as progress:
        for graph in graphs:
            compile_run(graph, progress)
    finished: list[Run] = []
    for graph in graphs:
        one, was_interrupted = run_with_control(graph, options)
        finished.append(one)
        show_text(summarise(one.evaluation))
        if was_interrupted or ReasonCode.OPERATOR_STOP in one.reason_codes:
            break
    for table in level_tables(one.evaluation for one in finished):
        show_text(f"\n{summarise_matrix(table)}")
    if not_run := [graph.scenario.title for graph in graphs[len(finished) :]]:
        print_message(f"Not run: {', '.join(not_run)}")
    advise_on_priority(finished)
    return finished


def advise_on_priority(finished: list["Run"]) -> None:
    from twinrig.record.events import EngineLaunched
    from twinrig.runner.executors.scheduling import HOW_TO_GET_PRIORITY

    if any(not event.realtime_priority for one in finished for event in one.record.events_of(EngineLaunched)):
        print_message(f"Without real-time priority, ticks can be late by milliseconds. {HOW_TO_GET_PRIORITY}")


def run_with_control(graph: "RunGraph", options: Options) -> tuple["Run", bool]:
    """Do as `run_one` does, and add the negative control if the options ask for it."""
    from twinrig.runner.results import amend_run
    from twinrig.tools.replay.ablation import negative_control

    one, was_interrupted = run_one(graph, options)
    if options.control and not was_interrupted:
        with status_line() as update:
            one = amend_run(one, negative_control(graph, one, update))
    return one, was_interrupted


def run_one(graph: "RunGraph", options: Options) -> tuple["Run", bool]:
    """Run a scenario with the live view. Return the run, and whether Ctrl-C or a signal ended it."""
    from twinrig.runner.session import Session, execute
    from twinrig.util.signals import describe_interruption

    sessions: list[Session] = []
    with ExitStack() as view:

        def show_live(session: Session) -> None:
            sessions.append(session)
            view.enter_context(live_lines(LiveView(session, options.wait).lines))

        try:
            return execute(graph, options, on_created=show_live).wait(), False
        except KeyboardInterrupt as interruption:
            if not sessions:
                raise
            return sessions[0].abort(describe_interruption(interruption), ReasonCode.INTERRUPTED), True
