"""Attaches a note to a run or a cause, and makes the pages that show it again."""

from pathlib import Path

from twinrig.evidence.history import CAMPAIGN, NIGHT
from twinrig.evidence.nights.account import account_of
from twinrig.evidence.nights.night import NIGHTS_FOLDER, Night, folder_of_campaign, nights_in
from twinrig.evidence.nights.publishing import INDEX_FILE, publish
from twinrig.evidence.notes import Note, add_note
from twinrig.evidence.run import open_run
from twinrig.files.errors import FileError

_MOST_NIGHTS = 60  # of each campaign, that are searched for a cause


def annotate(subject: str, runs: Path, text: str, ticket: str) -> tuple[Note, list[Path]]:
    """Returns the note, and the indexes that were made again. Raises FileError."""
    if folder := next((path for path in (Path(subject), runs / subject) if subject and path.exists()), None):
        run = open_run(folder)
        runs, subject, labels = run.path.parent, run.path.name, run.result["labels"]
        nights = [Night(folder_of_campaign(runs, labels[CAMPAIGN]) / labels[NIGHT])] if NIGHT in labels else []
    elif not (nights := _last_nights_with(subject, runs)):
        raise FileError(f"{subject}: is no run folder, and no cause of a night in {runs}. Copy its id, or give --runs.")
    note = add_note(runs, subject, text, ticket)
    shown = [night for night in nights if night.schedule and night.ending]  # one that is going does it itself
    for night in shown:
        publish(night)
    return note, [night.folder / INDEX_FILE for night in shown]


def _last_nights_with(cause: str, runs: Path) -> list[Night]:
    found = []
    for campaign in sorted((runs / NIGHTS_FOLDER).glob("*/")):
        for night in map(Night, reversed(nights_in(campaign)[-_MOST_NIGHTS:])):
            if night.schedule and any(one["id"] == cause for one in account_of(night)["causes"]):
                found.append(night)
                break
    return found
