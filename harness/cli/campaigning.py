"""`nightly` and `note`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twinrig.bench.options import HELP, Options, parse_labels
from twinrig.cli.output import Json, compile_progress, present, say, status_line
from twinrig.files.errors import Blocked, FileError

if TYPE_CHECKING:
    from twinrig.nightly.schedule import Schedule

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
    from twinrig.evidence.nights.publishing import INDEX_FILE
    from twinrig.evidence.nights.wording import summarise_night
    from twinrig.files.campaign import load_campaign
    from twinrig.nightly.schedule import make_schedule
    from twinrig.nightly.sitting import sit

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
                say(line)

            account = sit(schedule, "fresh" if fresh else "resume" if resume else None, out, tell, update)
    index = (out or Path(account["path"])).absolute() / INDEX_FILE
    say("")
    present(as_json, account, f"{summarise_night(account)}\nIndex: {index}")
    return int(account["exit_code"])


@contextmanager
def _red_until_begun(out: Path | None, name: str) -> Iterator[None]:
    from twinrig.evidence.nights.publishing import publish_no_night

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
    from twinrig.evidence.history import read_history
    from twinrig.evidence.nights.wording import name_of
    from twinrig.files.columns import aligned
    from twinrig.nightly.morning import runs_to_prune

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
    from twinrig.evidence.nights.annotating import annotate

    if not (text.strip() or ticket.strip()):
        raise FileError("there is nothing to attach. Give a text, or --ticket.")
    entry, pages = annotate(subject, runs.absolute(), text.strip(), ticket.strip())
    lines = [f"Noted for {entry['subject']}.", *(f"Index: {page}" for page in pages)]
    present(as_json, {**entry, "pages": list(map(str, pages))}, "\n".join(lines))
