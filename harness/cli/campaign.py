"""`nightly` and `note`.

`trends`.
"""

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
        Path | None, typer.Option(help="Write the JUnit file, the summary and the index here too.", metavar="DIR")
    ] = None,
    require: Annotated[str | None, typer.Option(help=HELP["require"], metavar="SOURCE")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Begin a new night, even if the last is unfinished.")] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Run what the last night did not, with a new budget.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check every file, and list what would be run and pruned.")
    ] = False,
    as_json: Json = False,
) -> int:
    """Run tests on several rigs, unattended. Exits with the worst verdict's code, and with 4 if a test did not run."""
    from twinrig.campaign.execute import sit
    from twinrig.campaign.results.publish import INDEX_FILE
    from twinrig.campaign.results.summary import summarise_night
    from twinrig.campaign.schedule import make_schedule
    from twinrig.campaign.schema import load_campaign

    with _red_until_begun(None if dry_run else out, campaign.name):
        if fresh and resume:
            raise FileError("--fresh and --resume: give one of them.")
        options = Options(None, form, arm, labels=parse_labels(label or []), runs=runs.absolute(), require=require)
        with compile_progress() as progress:
            schedule = make_schedule(load_campaign(campaign), options, progress)
        if dry_run:
            _show_schedule(schedule, as_json)
            return 0
        with status_line() as update:

            def tell(line: str) -> None:
                update("")
                print_message(line)

            account = sit(schedule, "fresh" if fresh else "resume" if resume else None, out, tell, update)
    index = (out or Path(account["path"])).absolute() / INDEX_FILE
    print_message("")
    present(as_json, account, f"{summarise_night(account)}\nIndex: {index}")
    return int(account["exit_code"])


@contextmanager
def _red_until_begun(out: Path | None, name: str) -> Iterator[None]:
    from twinrig.campaign.results.publish import publish_no_night

    if out:
        publish_no_night(out, name, "The campaign is still checking its files, or was ended before its first test.")
    try:
        yield
    except (FileError, Blocked) as refusal:
        if out:
            with suppress(FileError):
                publish_no_night(out, name, str(refusal))
        raise


def _show_schedule(schedule: "Schedule", as_json: bool) -> None:
    from twinrig.analysis.history import read_history
    from twinrig.campaign.execute import runs_to_prune
    from twinrig.campaign.results.summary import name_of
    from twinrig.util.tables import aligned

    jobs = [job.stored() for job in schedule.jobs]
    doomed = [past.name for past in runs_to_prune(schedule, read_history(schedule.options.runs)[0])]
    lines = [f"Would run {len(jobs)}:", *aligned([(job["rig"], name_of(job)) for job in jobs])]
    lines += schedule.remarks
    lines += [f"Would prune {len(doomed)}:", *(f"  {name}" for name in doomed)] if doomed else []
    present(as_json, {"tests": jobs, "prune": doomed, "remarks": schedule.remarks}, "\n".join(lines))


def note(
    subject: Annotated[str, typer.Argument(help="A run folder, or the id of a cause.", metavar="RUN_OR_CAUSE")],
    text: Annotated[str, typer.Argument(help="What there is to say.", metavar="TEXT")] = "",
    ticket: Annotated[str, typer.Option(help="A ticket's number or address.", metavar="TICKET")] = "",
    runs: Runs = Path("runs"),
    as_json: Json = False,
) -> None:
    """Attach a note or a ticket to a run, or to a cause of failures. It never changes a verdict."""
    from twinrig.campaign.results.publish import annotate

    if not (text.strip() or ticket.strip()):
        raise FileError("there is nothing to attach. Give a text, or --ticket.")
    entry, pages = annotate(subject, runs.absolute(), text.strip(), ticket.strip())
    lines = [f"Noted for {entry['subject']}.", *(f"Index: {page}" for page in pages)]
    present(as_json, {**entry, "pages": list(map(str, pages))}, "\n".join(lines))


def trends(
    runs: Annotated[Path, typer.Option(help="The folder of runs.", metavar="DIR")] = Path("runs"),
    rig: Annotated[str | None, typer.Option(help="Only the rig of this name.", metavar="NAME")] = None,
    test: Annotated[
        str | None, typer.Option(help="Only these tests, with all their figures.", metavar="PATTERN")
    ] = None,
    since: Annotated[
        str | None, typer.Option(help="Only from this date or night on, or so long ago: 30d, 8w.", metavar="WHEN")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write a page with charts.", metavar="PAGE.html")] = None,
    as_json: Json = False,
) -> int:
    """Follow margins, measurements, timing and flakiness over nights. Exits with 1 if something is flagged."""
    from twinrig.campaign.trends.build import parse_since, trends_of
    from twinrig.campaign.trends.summary import summarise_trends

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise FileError(f"--out {out}: is for a page, so its name must end in .html. For data, give --json.")
    earliest = None if since is None else parse_since(since)
    with status_line() as update:
        update(f"reading {runs}")
        document = trends_of(runs, rig, test, earliest)
        text = summarise_trends(document, in_full=test is not None)
        if out:
            from twinrig.campaign.trends.page import write_trends

            update(f"writing {out}")
            document["report"] = str(write_trends(document, out.absolute()))
            text += f"\n\nReport: {document['report']}"
    present(as_json, document, text)
    return int(bool(document["flags"]))
