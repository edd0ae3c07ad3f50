"""The commands `nightly`, `note` and `trends`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twinrig.cli.output import Json, compile_progress, present, print_message, status_line
from twinrig.runner.options import HELP, Options, parse_labels
from twinrig.util.errors import Blocked, FileError

if TYPE_CHECKING:
    from twinrig.campaign.schedule import Schedule

Runs = Annotated[Path, typer.Option(help=HELP["runs"], metavar="DIR")]


def nightly(
    campaign: Annotated[Path, typer.Argument(help="A campaign file.", metavar="CAMPAIGN")],
    arm: Annotated[bool, typer.Option("--arm", help=HELP["arm"])] = False,
    form: Annotated[
        str | None, typer.Option("--as", help="Run every rig as sim, lockstep or emulated.", metavar="FORM")
    ] = None,
    label: Annotated[list[str] | None, typer.Option(help=HELP["label"], metavar="KEY=VALUE")] = None,
    runs: Runs = Path("runs"),
    out: Annotated[
        Path | None, typer.Option(help="Also write the JUnit, Markdown, JSON and HTML reports here.", metavar="DIR")
    ] = None,
    require: Annotated[str | None, typer.Option(help=HELP["require"], metavar="SOURCE")] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Start a new campaign run, even if the last one is unfinished.")
    ] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Run the tests that the last campaign run left, with a new time budget.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check every file, and list what would be run and pruned.")
    ] = False,
    as_json: Json = False,
) -> int:
    """Run tests on several rigs, unattended. Exits with the worst verdict's code, and with 4 if a test did not run."""
    from twinrig.campaign.execute import execute_campaign
    from twinrig.campaign.results.publish import INDEX_FILE
    from twinrig.campaign.results.summary import summarise_results
    from twinrig.campaign.schedule import make_schedule
    from twinrig.campaign.schema import load_campaign

    with _reporting_not_started(None if dry_run else out, campaign.name):
        if fresh and resume:
            raise FileError("--fresh and --resume: give only one of them.")
        options = Options(None, form, arm, labels=parse_labels(label or []), runs=runs.absolute(), require=require)
        with compile_progress() as progress:
            schedule = make_schedule(load_campaign(campaign), options, progress)
        if dry_run:
            _show_schedule(schedule, as_json)
            return 0
        with status_line() as update:

            def log(line: str) -> None:
                update("")
                print_message(line)

            results = execute_campaign(schedule, "fresh" if fresh else "resume" if resume else None, out, log, update)
    report = (out or Path(results.path)).absolute() / INDEX_FILE
    print_message("")
    present(as_json, results.to_json(), f"{summarise_results(results)}\nReport: {report}")
    return results.exit_code


@contextmanager
def _reporting_not_started(out: Path | None, name: str) -> Iterator[None]:
    """Mark the reports in `out` as not run until the campaign replaces them, and add the reason if it is refused."""
    from twinrig.campaign.results.publish import publish_not_started

    if out:
        publish_not_started(out, name, "The campaign is still checking its files, or ended before its first test.")
    try:
        yield
    except (FileError, Blocked) as refusal:
        if out:
            with suppress(FileError):
                publish_not_started(out, name, str(refusal))
        raise


def _show_schedule(schedule: "Schedule", as_json: bool) -> None:
    from twinrig.analysis.history import read_history
    from twinrig.campaign.post_processing import runs_to_prune
    from twinrig.util.tables import aligned

    jobs = [job.to_stored() for job in schedule.jobs]
    pruned = [past.name for past in runs_to_prune(schedule, read_history(schedule.options.runs)[0])]
    lines = [f"Would run {len(jobs)}:", *aligned([(job.rig, job.title) for job in jobs]), *schedule.remarks]
    if pruned:
        lines += [f"Would prune {len(pruned)}:", *(f"  {name}" for name in pruned)]
    content = {"tests": [job.to_json() for job in jobs], "prune": pruned, "remarks": schedule.remarks}
    present(as_json, content, "\n".join(lines))


def note(
    subject: Annotated[str, typer.Argument(help="A run folder, or the id of a cause.", metavar="RUN_OR_CAUSE")],
    text: Annotated[str, typer.Argument(help="The text of the note.", metavar="TEXT")] = "",
    ticket: Annotated[str, typer.Option(help="A ticket's number or URL.", metavar="TICKET")] = "",
    runs: Runs = Path("runs"),
    as_json: Json = False,
) -> None:
    """Attach a note or a ticket to a run, or to a cause of failures. It never changes a verdict."""
    from twinrig.campaign.results.publish import attach_note

    if not (text.strip() or ticket.strip()):
        raise FileError("there is nothing to attach. Give a text, or --ticket.")
    added, pages = attach_note(subject, runs.absolute(), text.strip(), ticket.strip())
    lines = [f"Added a note to {added.subject}.", *(f"Report: {page}" for page in pages)]
    present(as_json, {**added.to_json(), "pages": list(map(str, pages))}, "\n".join(lines))


def trends(
    runs: Annotated[Path, typer.Option(help="The folder of runs.", metavar="DIR")] = Path("runs"),
    rig: Annotated[str | None, typer.Option(help="Only the rig of this name.", metavar="NAME")] = None,
    test: Annotated[
        str | None, typer.Option(help="Only these tests, with all their metrics.", metavar="PATTERN")
    ] = None,
    since: Annotated[
        str | None, typer.Option(help="Only from this date, campaign run or age (30d, 8w) on.", metavar="WHEN")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write an HTML report with charts.", metavar="PAGE.html")] = None,
    as_json: Json = False,
) -> int:
    """Show trends in margins, measurements, timing and flakiness. Exits with 1 if something is flagged."""
    from twinrig.campaign.trends.build import trends_of
    from twinrig.campaign.trends.selection import parse_since
    from twinrig.campaign.trends.summary import summarise_trends

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise FileError(f"--out {out}: is an HTML report, so its name must end in .html. For data, give --json.")
    earliest = None if since is None else parse_since(since)
    with status_line() as update:
        update(f"reading {runs}")
        document = trends_of(runs, rig, test, earliest)
        text = summarise_trends(document, all_metrics=test is not None)
        if out:
            from twinrig.campaign.trends.page import write_trends

            update(f"writing {out}")
            document.report = str(write_trends(document, out.absolute()))
            text += f"\n\nReport: {document.report}"
    present(as_json, document.to_json(), text)
    return 1 if document.flags else 0
