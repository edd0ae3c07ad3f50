"""Writes what a night leaves to be read."""

import contextlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from markupsafe import Markup

from twinrig.evidence.nights import wording
from twinrig.evidence.nights.account import OUTCOMES, account_of
from twinrig.evidence.nights.junit import junit_of
from twinrig.evidence.nights.markdown import markdown_of, markdown_of_no_night
from twinrig.evidence.nights.night import LATEST, Night
from twinrig.evidence.pages.rendering import render, write_html
from twinrig.evidence.pages.report import write_report
from twinrig.evidence.run import Run, open_run
from twinrig.files.errors import FileError
from twinrig.files.stored import write_file, write_stored

ACCOUNT_FILE, JUNIT_FILE, SUMMARY_FILE, INDEX_FILE = "night.json", "junit.xml", "summary.md", "index.html"
PLOTS_FILE = "plots.html"
_MOST_PLOTTED = 12


def publish(night: Night, out: Path | None = None) -> dict[str, Any]:
    """In its own folder, and in `out`. Returns its account. Raises FileError."""
    account = account_of(night)
    plotted = _plot_failures(night, account) if night.ending else []
    body = render("night.html", night=account, wording=wording, outcomes=OUTCOMES, plotted=plotted, plots=PLOTS_FILE)
    for folder in filter(None, (night.folder, out)):
        write_file(folder / JUNIT_FILE, junit_of(account))
        write_file(folder / SUMMARY_FILE, markdown_of(account))
        write_stored(folder / ACCOUNT_FILE, account)
        write_html(folder / INDEX_FILE, wording.headline(account), body)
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


def point_latest_at(night: Night) -> None:
    link = night.folder.with_name(LATEST)
    with contextlib.suppress(OSError):  # some shared file systems have no links
        link.unlink(missing_ok=True)
        link.symlink_to(night.name)


def _plot_failures(night: Night, account: dict[str, Any]) -> list[str]:
    """The report of one run for each cause, as one page. Returns their names, in its order."""
    runs: list[Run] = []
    for cause in account["causes"]:
        diagnoses = [test["diagnosis"] for test in wording.tests_of(account, cause) if test["diagnosis"]]
        with contextlib.suppress(FileError):  # somebody has deleted it
            if diagnoses and len(runs) < _MOST_PLOTTED:
                run = open_run(night.runs / diagnoses[0]["run"])
                runs += [run] if run.signals.rows else []
    if runs:
        write_report(runs, night.folder / PLOTS_FILE)
    return [run.path.name for run in runs]
