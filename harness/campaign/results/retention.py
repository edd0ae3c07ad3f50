"""Prunes a campaign's old passed runs that nothing cites. Their results are kept for trends."""

import shutil
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path

from twinrig.analysis.history import CAMPAIGN, JOB, NIGHT, PastRun, record_pruned
from twinrig.campaign.results.citations import cited_timestamps, timestamp_of
from twinrig.campaign.results.journal import CampaignRun, campaign_folder_of, campaign_run_folders
from twinrig.record.verdict import Verdict
from twinrig.util.errors import FileError

_DELETING_PREFIX = ".pruning-"


def prunable(
    runs: Path, history: Sequence[PastRun], campaign: str, now: datetime, after_s: float, folders: Iterable[Path]
) -> list[PastRun]:
    """Return the runs that may be pruned. `history` is oldest first.

    Raises FileError if `folders`, which may hold releases that cite runs, cannot be searched.
    """
    passes = [past for past in history if past.result.verdict == Verdict.PASS]
    last_passes = {(past.test_key, past.result.seed): past.name for past in passes}
    old = [
        past
        for past in passes
        if past.result.labels.get(CAMPAIGN) == campaign
        and past.path == runs.absolute() / past.name
        and timestamp_of(past.name)
        and not (runs / past.name).is_symlink()
        and (now - datetime.fromisoformat(past.result.started)).total_seconds() > after_s
        and last_passes[past.test_key, past.result.seed] != past.name
    ]
    superseded = _superseded_passes(campaign_folder_of(runs, campaign)) if old else set()
    old = [past for past in old if (past.result.labels.get(NIGHT), past.result.labels.get(JOB)) in superseded]
    cited = cited_timestamps(runs, folders) if old else set()
    return [past for past in old if timestamp_of(past.name) not in cited]


def _superseded_passes(campaign_folder: Path) -> set[tuple[str, str]]:
    """Return the campaign run and attempt id of each job that passed, and has passed again since.

    The journal decides this, because a job that did not pass may have runs that did.
    """
    passes: dict[tuple[str, str, int | None], list[tuple[str, str]]] = {}
    for campaign_run in map(CampaignRun, campaign_run_folders(campaign_folder)):
        attempts = campaign_run.attempts()
        for job in campaign_run.schedule.jobs if campaign_run.has_schedule else ():
            own = attempts.get(job.number, [])
            if [attempt.outcome for attempt in own] == [Verdict.PASS]:
                passes.setdefault((job.test, job.rig, job.seed), []).append((campaign_run.name, own[0].attempt_id))
    return {one for repeats in passes.values() for one in repeats[:-1]}


def prune(runs: Path, chosen: Iterable[PastRun]) -> list[str]:
    """Delete the runs' folders, and return their names. Raises FileError."""
    pruned = []
    try:
        for past in chosen:
            record_pruned(runs, past)
            # Renamed first, so that an interruption leaves no partly deleted folder under a run's name.
            (runs / past.name).rename(runs / f"{_DELETING_PREFIX}{past.name}")
            pruned.append(past.name)
        for folder in runs.glob(f"{_DELETING_PREFIX}*"):
            shutil.rmtree(folder)
    except OSError as error:
        raise FileError(f"{error.filename}: cannot be deleted: {error.strerror}.") from error
    return pruned
