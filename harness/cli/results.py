"""The `show`, `report` and `export` commands."""

from pathlib import Path
from typing import Annotated

import typer

from twinrig.cli.output import Json, present
from twinrig.util.errors import FileError

RunArgument = Annotated[Path, typer.Argument(help="A run folder.", metavar="RUN")]


def show(folder: RunArgument, as_json: Json = False) -> None:
    """Print a run's verdict, margins, fault levels and timing."""
    from twinrig.analysis.run import open_run
    from twinrig.analysis.summary import summarise

    run = open_run(folder)
    present(as_json, run.result, summarise(run.evaluation))


def report(
    folders: Annotated[list[Path], typer.Argument(help="Run folders.", metavar="RUN...")],
    out: Annotated[
        Path | None,
        typer.Option(
            help="The page to write. By default, report.html in the run's folder, or the current one for several runs.",
            metavar="FILE",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a self-contained HTML report: measured and predicted signals, faults, margins and timing."""
    from twinrig.analysis.run import open_run
    from twinrig.report.run_page import write_report

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise FileError(f"--out {out}: a report is HTML. End the name with .html.")
    runs = [open_run(folder) for folder in folders]
    page = write_report(runs, (out or (runs[0].path if len(runs) == 1 else Path()) / "report.html").absolute())
    present(as_json, {"report": str(page)}, str(page))


def export(
    folder: RunArgument,
    to: Annotated[
        Path,
        typer.Option(
            help="The file to write. Signals: .csv, .parquet, .mcap or .mf4. CAN frames: .blf, .asc or .log (candump).",
            metavar="FILE",
        ),
    ],
    frames: Annotated[
        bool, typer.Option("--frames", help="Write frames instead of signals to .csv or .parquet.")
    ] = False,
    signals: Annotated[
        list[str] | None,
        typer.Option(
            "--signal",
            help="Export only this signal, group's signal or vector, and the time. It may have `*`, and be repeated.",
            metavar="NAME",
        ),
    ] = None,
    part: Annotated[
        str | None,
        typer.Option(
            help="Of a run with `record`: `full-rate` for the ticks around events, or `cycles` for statistics.",
            metavar="NAME",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Export a run's signals or frames, in the format given by the file's suffix. All values are in SI units."""
    from twinrig.analysis.exports.formats import BUS_LOGS, export_run, part_of
    from twinrig.analysis.run import open_run

    run = open_run(folder)
    rows = export_run(part_of(run, part) if part else run, to, frames, signals or ())
    what = "frames" if frames or to.suffix.lower() in BUS_LOGS else "rows"
    present(as_json, {"path": str(to), "rows": rows, "source": run.source}, f"{to}: {rows} {what} ({run.source})")
