"""Writes a campaign run's reports as JSON, JUnit, Markdown and HTML, and rewrites them when a note is added."""

import contextlib
from datetime import UTC, datetime
from pathlib import Path

from markupsafe import Markup

from twinrig.analysis.history import CAMPAIGN, NIGHT
from twinrig.analysis.run import Run, open_run
from twinrig.campaign.results import summary
from twinrig.campaign.results.journal import (
    LATEST_LINK,
    NIGHTS_FOLDER,
    CampaignRun,
    campaign_folder_of,
    campaign_run_folders,
)
from twinrig.campaign.results.junit import junit_of, junit_of_not_started
from twinrig.campaign.results.model import OUTCOMES, CampaignResults, Note
from twinrig.campaign.results.notes import add_note
from twinrig.campaign.results.results import results_of
from twinrig.report.rendering import render, write_html
from twinrig.report.run_page import write_report
from twinrig.util.documents import write_file, write_stored
from twinrig.util.errors import FileError

RESULTS_FILE, JUNIT_FILE, SUMMARY_FILE, INDEX_FILE = "night.json", "junit.xml", "summary.md", "index.html"
PLOTS_FILE = "plots.html"
_MAX_PLOTTED_RUNS = 12
_MAX_SEARCHED_CAMPAIGN_RUNS = 60  # of each campaign, when a note names a cause


def publish(campaign_run: CampaignRun, out: Path | None = None) -> CampaignResults:
    """Write the reports to the campaign run's folder and to `out`, and return the results. Raises FileError."""
    results = results_of(campaign_run)
    plotted = _plot_failures(campaign_run, results) if campaign_run.ending else []
    body = render("night.html", results=results, summary=summary, outcomes=OUTCOMES, plotted=plotted, plots=PLOTS_FILE)
    for folder in filter(None, (campaign_run.folder, out)):
        write_file(folder / JUNIT_FILE, junit_of(results))
        write_file(folder / SUMMARY_FILE, summary.markdown_of(results))
        results.write(folder / RESULTS_FILE)
        write_html(folder / INDEX_FILE, summary.headline(results), body)
    if out and plotted:
        write_file(out / PLOTS_FILE, (campaign_run.folder / PLOTS_FILE).read_bytes())
    return results


def publish_not_started(out: Path, name: str, reason: str) -> None:
    """Replace the reports in `out` with an error, so that earlier results are not taken for new ones.

    Raises FileError.
    """
    now = datetime.now(UTC)
    title = f"NOT RUN  {name}, {now:%Y-%m-%d %H:%M} UTC"
    write_file(out / JUNIT_FILE, junit_of_not_started(name, now.isoformat(timespec="seconds"), reason))
    write_file(out / SUMMARY_FILE, summary.markdown_of_not_started(title, reason))
    write_stored(out / RESULTS_FILE, {"error": reason})
    write_html(out / INDEX_FILE, title, Markup('<h1>{}</h1><p class="text">{}</p>').format(title, reason))
    with contextlib.suppress(OSError):
        (out / PLOTS_FILE).unlink()


def link_as_latest(campaign_run: CampaignRun) -> None:
    link = campaign_run.folder.with_name(LATEST_LINK)
    with contextlib.suppress(OSError):  # some network file systems have no symbolic links
        link.unlink(missing_ok=True)
        link.symlink_to(campaign_run.name)


def _plot_failures(campaign_run: CampaignRun, results: CampaignResults) -> list[str]:
    """Write one page with the report of one run for each cause. Returns the runs' names, in the page's order."""
    runs: list[Run] = []
    for cause in results.causes:
        diagnosis = next((job.diagnosis for job in results.jobs_of(cause) if job.diagnosis), None)
        if diagnosis and len(runs) < _MAX_PLOTTED_RUNS:
            with contextlib.suppress(FileError):  # the run has been deleted
                if (run := open_run(campaign_run.runs / diagnosis.run)).signals.rows:
                    runs.append(run)
    if runs:
        write_report(runs, campaign_run.folder / PLOTS_FILE)
    return [run.path.name for run in runs]


def attach_note(subject: str, runs: Path, text: str, ticket: str) -> tuple[Note, list[Path]]:
    """Add a note to a run or a cause. Returns it, and the HTML reports that were rewritten. Raises FileError."""
    if folder := next((path for path in (Path(subject), runs / subject) if subject and path.exists()), None):
        run = open_run(folder)
        runs, subject, labels = run.path.parent, run.path.name, run.evaluation.labels
        affected = [CampaignRun(campaign_folder_of(runs, labels[CAMPAIGN]) / labels[NIGHT])] if NIGHT in labels else []
    elif not (affected := _last_campaign_runs_with(subject, runs)):
        raise FileError(
            f"{subject}: is neither a run folder nor the id of a cause in {runs}. Copy the id, or give --runs."
        )
    note = add_note(runs, subject, text, ticket)
    # A campaign that is still running shows the note when it next publishes.
    ended = [campaign_run for campaign_run in affected if campaign_run.has_schedule and campaign_run.ending]
    for campaign_run in ended:
        publish(campaign_run)
    return note, [campaign_run.folder / INDEX_FILE for campaign_run in ended]


def _last_campaign_runs_with(cause_id: str, runs: Path) -> list[CampaignRun]:
    """Return, for each campaign, its last run in which the cause occurred."""
    found = []
    for campaign_folder in sorted((runs / NIGHTS_FOLDER).glob("*/")):
        recent = campaign_run_folders(campaign_folder)[-_MAX_SEARCHED_CAMPAIGN_RUNS:]
        for campaign_run in map(CampaignRun, reversed(recent)):
            if campaign_run.has_schedule and any(cause.id == cause_id for cause in results_of(campaign_run).causes):
                found.append(campaign_run)
                break
    return found
