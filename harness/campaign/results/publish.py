"""Writes what a night leaves to be read.

Attaches a note to a run or a cause, and makes the pages that show it again.
"""

import contextlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from markupsafe import Markup

from twinrig.analysis.history import CAMPAIGN, NIGHT
from twinrig.analysis.run import Run, open_run
from twinrig.campaign.results import summary
from twinrig.campaign.results.journal import LATEST, NIGHTS_FOLDER, CampaignRun, folder_of_campaign, nights_in
from twinrig.campaign.results.junit import junit_of
from twinrig.campaign.results.notes import Note, add_note
from twinrig.campaign.results.results import OUTCOMES, account_of
from twinrig.campaign.results.summary import markdown_of, markdown_of_no_night
from twinrig.report.rendering import render, write_html
from twinrig.report.run_page import write_report
from twinrig.util.documents import write_file, write_stored
from twinrig.util.errors import FileError

ACCOUNT_FILE, JUNIT_FILE, SUMMARY_FILE, INDEX_FILE = "night.json", "junit.xml", "summary.md", "index.html"
PLOTS_FILE = "plots.html"
_MOST_PLOTTED = 12

_MOST_NIGHTS = 60  # of each campaign, that are searched for a cause


def publish(night: CampaignRun, out: Path | None = None) -> dict[str, Any]:
    """In its own folder, and in `out`. Returns its account. Raises FileError."""
    account = account_of(night)
    plotted = _plot_failures(night, account) if night.ending else []
    body = render("night.html", night=account, wording=summary, outcomes=OUTCOMES, plotted=plotted, plots=PLOTS_FILE)
    for folder in filter(None, (night.folder, out)):
        write_file(folder / JUNIT_FILE, junit_of(account))
        write_file(folder / SUMMARY_FILE, markdown_of(account))
        write_stored(folder / ACCOUNT_FILE, account)
        write_html(folder / INDEX_FILE, summary.headline(account), body)
    if out and plotted:
        write_file(out / PLOTS_FILE, (night.folder / PLOTS_FILE).read_bytes())
    return account


def publish_no_night(out: Path, name: str, why: str) -> None:
    """Or the pages of an earlier night, which may be green, would be taken for tonight's. Raises FileError."""
    now = datetime.now(UTC)
    headline, started = f"NOT RUN  {name}, {now:%Y-%m-%d %H:%M} UTC", now.isoformat(timespec="seconds")
    write_file(out / JUNIT_FILE, junit_of({"name": name, "started": started, "rigs": [], "unfinished": why}))
    write_file(out / SUMMARY_FILE, markdown_of_no_night(headline, why))
    write_stored(out / ACCOUNT_FILE, {"error": why})
    write_html(out / INDEX_FILE, headline, Markup('<h1>{}</h1><p class="text">{}</p>').format(headline, why))
    with contextlib.suppress(OSError):
        (out / PLOTS_FILE).unlink()


def point_latest_at(night: CampaignRun) -> None:
    link = night.folder.with_name(LATEST)
    with contextlib.suppress(OSError):  # some shared file systems have no links
        link.unlink(missing_ok=True)
        link.symlink_to(night.name)


def _plot_failures(night: CampaignRun, account: dict[str, Any]) -> list[str]:
    """The report of one run for each cause, as one page. Returns their names, in its order."""
    runs: list[Run] = []
    for cause in account["causes"]:
        diagnoses = [test["diagnosis"] for test in summary.tests_of(account, cause) if test["diagnosis"]]
        with contextlib.suppress(FileError):  # somebody has deleted it
            if diagnoses and len(runs) < _MOST_PLOTTED:
                run = open_run(night.runs / diagnoses[0]["run"])
                runs += [run] if run.signals.rows else []
    if runs:
        write_report(runs, night.folder / PLOTS_FILE)
    return [run.path.name for run in runs]


def annotate(subject: str, runs: Path, text: str, ticket: str) -> tuple[Note, list[Path]]:
    """Returns the note, and the indexes that were made again. Raises FileError."""
    if folder := next((path for path in (Path(subject), runs / subject) if subject and path.exists()), None):
        run = open_run(folder)
        runs, subject, labels = run.path.parent, run.path.name, run.result["labels"]
        nights = [CampaignRun(folder_of_campaign(runs, labels[CAMPAIGN]) / labels[NIGHT])] if NIGHT in labels else []
    elif not (nights := _last_nights_with(subject, runs)):
        raise FileError(f"{subject}: is no run folder, and no cause of a night in {runs}. Copy its id, or give --runs.")
    note = add_note(runs, subject, text, ticket)
    shown = [night for night in nights if night.schedule and night.ending]  # one that is going does it itself
    for night in shown:
        publish(night)
    return note, [night.folder / INDEX_FILE for night in shown]


def _last_nights_with(cause: str, runs: Path) -> list[CampaignRun]:
    found = []
    for campaign in sorted((runs / NIGHTS_FOLDER).glob("*/")):
        for night in map(CampaignRun, reversed(nights_in(campaign)[-_MOST_NIGHTS:])):
            if night.schedule and any(one["id"] == cause for one in account_of(night)["causes"]):
                found.append(night)
                break
    return found
