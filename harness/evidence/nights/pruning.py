"""Deletes the old passes of a campaign that nothing needs. Their figures stay, for trends."""

import shutil
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from twinrig.evidence.history import CAMPAIGN, JOB, NIGHT, PastRun, remember_pruned
from twinrig.evidence.nights.changes import identity_of
from twinrig.evidence.nights.citations import cited_stamps, stamp_of
from twinrig.evidence.nights.night import Night, folder_of_campaign, nights_in
from twinrig.evidence.verdict import Verdict
from twinrig.files.errors import FileError

_GOING = ".pruning-"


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
    for night in map(Night, nights_in(campaign_folder)):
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
