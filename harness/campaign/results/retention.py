"""Deletes the old passes of a campaign that nothing needs. Their figures stay, for trends.

The runs that something stored still points at: a ledger, a bundle, a note, a link, or a file of text.
"""

import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from twinrig.analysis.history import CAMPAIGN, JOB, NIGHT, PastRun, remember_pruned
from twinrig.campaign.results.changes import identity_of
from twinrig.campaign.results.journal import CampaignRun, folder_of_campaign, nights_in
from twinrig.campaign.results.notes import read_notes
from twinrig.ledger.store import Ledger
from twinrig.record.discovery import LEDGER_FILE, walk_project
from twinrig.record.reader import RESULT_FILE
from twinrig.record.verdict import Verdict
from twinrig.util.errors import FileError

_STAMP = r"\d{8}-\d{6}\.\d{3}"
_TEXTS = (".json", ".yaml", ".yml", ".toml", ".md", ".txt", ".py")
_PIECE_BYTES, _OVERLAP_BYTES = 2**20, 32
# These list runs without resting on them.
_MERE_LISTING = re.compile(rb'\s*\{[^{\[]*?"kind":\s*"(night|trends)"')

_GOING = ".pruning-"


def stamp_of(run_name: str) -> str | None:
    """The time in a run's name, which is enough to cite it. None if somebody has renamed it."""
    found = re.fullmatch(rf"({_STAMP})-.*-[0-9a-f]{{4}}", run_name)
    return found[1] if found else None


def cited_stamps(runs: Path, folders: Iterable[Path]) -> set[str]:
    """Raises FileError if a place cannot be read, since it might cite any run."""
    cited = _stamps_in(note[key] for note in read_notes(runs) for key in ("subject", "text", "ticket"))
    try:
        for path in _entries_in([runs, *folders]):
            cited |= _stamps_in(_words_of(path))
    except OSError as error:
        raise FileError(f"{error.filename}: cannot be read: {error.strerror}.") from error
    return cited


def _stamps_in(texts: Iterable[str]) -> set[str]:
    return {stamp for text in texts for stamp in re.findall(_STAMP, text)}


def _entries_in(roots: Iterable[Path]) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for top, inner, files in walk_project(*roots, on_error=refuse):
        # Every run names itself; the copies of posteriors and manifests in its folders name others.
        yield from (top / name for name in (*inner, *files) if name != RESULT_FILE)


def _words_of(path: Path) -> Iterator[str]:
    if path.is_symlink():
        yield os.path.realpath(path)
    if not path.is_file():
        return
    if path.name == LEDGER_FILE:
        with Ledger(path) as ledger:
            yield from (entry.subject for entry in ledger.entries())
    elif path.suffix.lower() == ".zip":
        try:
            with zipfile.ZipFile(path) as archive:
                yield from archive.namelist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError):  # cut off, but each name is before its content
            yield from _pieces_of(path)
    elif path.suffix.lower() in _TEXTS:
        yield from _pieces_of(path)


def _pieces_of(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        piece = b""
        while more := file.read(_PIECE_BYTES):
            is_first, piece = not piece, piece[-_OVERLAP_BYTES:] + more.replace(b"\0", b"")  # as UTF-16, too
            if is_first and _MERE_LISTING.match(piece):
                return
            yield piece.decode("latin-1")


def prunable(
    runs: Path, history: Sequence[PastRun], campaign: str, now: datetime, after_s: float, folders: Iterable[Path]
) -> list[PastRun]:
    """`history` is oldest first, and `folders` may hold releases. Raises FileError if they cannot be searched."""
    passes = [past for past in history if past.result["verdict"] == Verdict.PASS]
    last_passes = {(identity_of(past), past.result["seed"]): past.name for past in passes}
    old = [
        past
        for past in passes
        if past.result["labels"].get(CAMPAIGN) == campaign
        and past.path == runs.absolute() / past.name
        and stamp_of(past.name)
        and not (runs / past.name).is_symlink()
        and (now - datetime.fromisoformat(past.result["started"])) / timedelta(seconds=1) > after_s
        and last_passes[identity_of(past), past.result["seed"]] != past.name
    ]
    green = _superseded_passes(folder_of_campaign(runs, campaign)) if old else set()
    old = [past for past in old if (past.result["labels"].get(NIGHT), past.result["labels"].get(JOB)) in green]
    cited = cited_stamps(runs, folders) if old else set()
    return [past for past in old if stamp_of(past.name) not in cited]


def _superseded_passes(campaign_folder: Path) -> set[tuple[str, str]]:
    """By night and mark, the tests that were green and have been so again. A red test may have runs that passed."""
    passes: dict[tuple[object, ...], list[tuple[str, str]]] = {}
    for night in map(CampaignRun, nights_in(campaign_folder)):
        tries = night.tries()
        for job in night.schedule.get("jobs", ()):
            if [entry["outcome"] for entry in tries.get(job["job"], ())] == [Verdict.PASS]:
                mark = tries[job["job"]][0]["mark"]
                passes.setdefault((job["test"], job["rig"], job["seed"]), []).append((night.name, mark))
    return {one for repeats in passes.values() for one in repeats[:-1]}


def prune(runs: Path, chosen: Iterable[PastRun]) -> list[str]:
    """Returns their names. Raises FileError."""
    pruned = []
    try:
        for past in chosen:
            remember_pruned(runs, past)
            (runs / past.name).rename(runs / f"{_GOING}{past.name}")  # so that no half of a run is left under its name
            pruned.append(past.name)
        for folder in runs.glob(f"{_GOING}*"):
            shutil.rmtree(folder)
    except OSError as error:
        raise FileError(f"{error.filename}: cannot be deleted: {error.strerror}.") from error
    return pruned
