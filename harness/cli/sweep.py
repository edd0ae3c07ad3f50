"""The `sweep` command."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twinrig.cli import run
from twinrig.cli.output import Json, compile_progress, present, print_message
from twinrig.cli.progress import occasional_lines
from twinrig.record.verdict import USAGE_EXIT_CODE
from twinrig.runner.options import Options, parse_labels
from twinrig.util.errors import FileError
from twinrig.util.time_left import describe_time_left

if TYPE_CHECKING:
    from twinrig.analysis.run import Run
    from twinrig.graph.build import RunGraph
    from twinrig.tools.sweep.search import Search
    from twinrig.tools.sweep.setup import Sweep


def sweep(
    scenario: Annotated[str, typer.Argument(help="A scenario file, or a shipped name.", metavar="SCENARIO")],
    key: Annotated[str, typer.Argument(help="A key of the scenario or the rig, as for --set.", metavar="KEY")],
    low: Annotated[
        str,
        typer.Argument(help="One end, with its unit. Put -- before a negative one, after the options.", metavar="LOW"),
    ],
    high: Annotated[str, typer.Argument(help="The other end.", metavar="HIGH")],
    tolerance: Annotated[
        str | None,
        typer.Option(help="How near a pass and a failure must be. By default, 1/100 of the range.", metavar="LEVEL"),
    ] = None,
    max_runs: Annotated[int | None, typer.Option(help="Make at most this many runs.", metavar="N")] = None,
    start_at: Annotated[
        str | None,
        typer.Option(
            help="The mild end: low or high. By default, the weaker fault, or else the end nearer to zero.",
            metavar="END",
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The page to write.", metavar="FILE")] = Path("sweep.html"),
    rig: run.RigOption = None,
    form: run.FormOption = None,
    arm: run.ArmOption = False,
    seed: run.SeedOption = None,
    changes: run.SetOption = None,
    label: run.LabelOption = None,
    runs: run.RunsOption = Path("runs"),
    require: run.RequireOption = None,
    wait: run.WaitOption = False,
    control: run.ControlOption = False,
    as_json: Json = False,
) -> int:
    """Find the level at which a scenario starts to fail. Exit codes: 0 found or none fails, 1 all fail, 2-5 as run."""
    from twinrig.tools.sweep.scale import Scale
    from twinrig.tools.sweep.setup import prepare_sweep

    if out.suffix.lower() not in (".html", ".htm"):
        raise FileError(f"--out {out}: a report is HTML. End the name with .html.")
    options = Options(rig, form, arm, seed, changes or [], parse_labels(label or []), runs, require, wait, control)
    prepared = prepare_sweep(scenario, key, Scale.parse(low, high, tolerance), options, start_at)
    code, document, text = report_search(search_levels(prepared, max_runs), out.absolute())
    present(as_json, document, text)
    return code


def search_levels(prepared: "Sweep", max_runs: int | None = None) -> "Search":
    """Compile and run a sweep, with a line of progress for each run."""
    from twinrig.runner.compilation import compile_run
    from twinrig.tools.sweep.search import Search

    search, scale = Search(prepared, max_runs), prepared.scale
    if prepared.options.rig is None:
        print_message(run.NO_RIG_GIVEN)
    with compile_progress() as progress:
        for graph in (*prepared.first_cases, *prepared.cases_at(prepared.steps[-1])):
            compile_run(graph, progress)
    print_message(
        f"Sweeping {prepared.key} from {scale.text(prepared.steps[0])} towards {scale.text(prepared.steps[-1])}."
    )
    show_progress, started_s = occasional_lines(), time.monotonic()

    def run_level(graph: "RunGraph") -> "Run":
        if done := len(search.runs):
            remaining = search.runs_left
            time_left = describe_time_left(time.monotonic() - started_s, done, remaining)
            show_progress(f"{done} of about {done + remaining} runs, {time_left}")
        return _run_level(graph, prepared.options)

    search.carry_out(run_level)
    run.advise_on_priority(search.runs)
    return search


def _run_level(graph: "RunGraph", options: Options) -> "Run":
    from twinrig.analysis.summary import headline
    from twinrig.record.verdict import Verdict

    finished, was_interrupted = run.run_with_control(graph, options)
    print_message(headline(finished.evaluation))
    if was_interrupted and finished.verdict != Verdict.ABORTED:  # the signal came as the run was ending
        raise KeyboardInterrupt
    return finished


def report_search(search: "Search", out: Path) -> tuple[int, dict[str, object], str]:
    """Write a sweep's page. Return the exit code, and the result as JSON and as text."""
    from twinrig.analysis.levels import LevelTable
    from twinrig.report.level_charts import SweepFinding
    from twinrig.report.run_page import write_report

    finding = SweepFinding(search.outcome, search.finding, list(search.notes()))
    lines, page, code = [f"{finding.outcome.upper()}  {finding.text}"], None, search.exit_code
    lines += [f"  - {line}" for note in finding.notes for line in note.splitlines()]
    if search.runs:
        lines += LevelTable([one.evaluation for one in search.runs]).lines()
        try:
            page = str(write_report(search.runs, out, finding))
            lines.append(f"Report: {page}")
        except (FileError, KeyboardInterrupt) as error:  # the result took bench time, so it is still shown
            print_message(f"The page was not written: {str(error) or 'interrupted'}")
            code = max(code, USAGE_EXIT_CODE)
    return code, search.to_json() | {"report": page}, "\n".join(lines)
