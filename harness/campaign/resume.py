"""Locks a campaign, and decides whether to start a new campaign run or to resume the last one."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from twinrig.campaign.child.process_tree import command_line_of, max_shutdown_s
from twinrig.campaign.results.journal import CampaignRun, campaign_folder_of, campaign_run_folders
from twinrig.campaign.results.model import RunScheduled, ScheduledRig
from twinrig.campaign.results.results import results_of
from twinrig.campaign.schedule import Schedule
from twinrig.util.errors import Blocked, FileError
from twinrig.util.locks import try_lock

ResumeMode = Literal["fresh", "resume"] | None  # None resumes a recent, unfinished and unchanged campaign run
_RESUME_WINDOW_S = 12 * 3600.0  # without a budget; short enough that a daily timer starts a new campaign run
_LOCK_FILE, _RETRY_S = ".lock", 0.1


@contextmanager
def campaign_lock(schedule: Schedule) -> Iterator[int]:
    """Lock the campaign, and yield the lock's descriptor. Raises Blocked and FileError.

    Child processes inherit the descriptor, so a killed campaign stays locked until its tests have stopped. That needs
    a bare `flock`: filelock has no public descriptor, and unlocks for all holders when it is released.
    """
    folder = _folder_of(schedule)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise FileError(f"{folder}: cannot be written: {error.strerror}. Give --runs.") from error
    try:
        deadline_s = time.monotonic() + max_shutdown_s(max(slot.grace_s for slot in schedule.slots))
        while not try_lock(descriptor):
            pid = os.pread(descriptor, 20, 0).decode(errors="replace").strip()
            if (pid.isdecimal() and "nightly" in command_line_of(int(pid))) or time.monotonic() > deadline_s:
                raise Blocked(f"this campaign is already running, in process {pid}. Wait for it, or stop it.")
            time.sleep(_RETRY_S)
        os.pwrite(descriptor, f"{os.getpid():20}".encode(), 0)
        yield descriptor
    finally:
        os.close(descriptor)


def start_or_resume(schedule: Schedule, mode: ResumeMode, log: Callable[[str], None]) -> tuple[CampaignRun, float]:
    """Return the campaign run to execute, and the seconds that remain of its budget. Raises FileError."""
    folder, budget_s, planned = _folder_of(schedule), schedule.campaign.keys.budget, _journal_entry_of(schedule)
    last = next((one for one in map(CampaignRun, reversed(campaign_run_folders(folder))) if one.has_schedule), None)
    if mode == "resume":
        if reason := _why_not_resumable(last, planned) if last else f"{folder} has no campaign run":
            raise FileError(f"--resume: {reason}. Leave it out to start a new campaign run.")
        assert last
        log(f"Resuming campaign run {last.name}.")
        return last, budget_s or math.inf
    if mode is None and last and not last.is_finished:
        age_s = (datetime.now(UTC) - datetime.fromisoformat(last.schedule.created)).total_seconds()
        is_recent = 0 <= age_s < (budget_s or _RESUME_WINDOW_S)
        if is_recent and _has_same_jobs(last.schedule, planned) and last.schedule.inputs_hash == planned.inputs_hash:
            log(f"Resuming the unfinished campaign run {last.name}. Give --fresh to start a new one.")
            return last, budget_s - age_s if budget_s else math.inf
        reason = "its files or options have changed" if is_recent else "it is too old"
        log(f"The unfinished campaign run {last.name} is not resumed, because {reason}.")
    planned.known_causes = {cause.id: cause.since or last.name for cause in results_of(last).causes} if last else {}
    return CampaignRun.create(folder, planned), budget_s or math.inf


def _why_not_resumable(last: CampaignRun, planned: RunScheduled) -> str | None:
    """Return why `--resume` is refused, or None. Earlier passes must not count for tests that have changed."""
    if not _has_same_jobs(last.schedule, planned):
        return "the last campaign run had other tests, rigs, seeds or labels"
    if last.schedule.require != planned.require:
        return "the last campaign run had a different --require"
    if last.schedule.tests_hash != planned.tests_hash:
        return f"the tests' files have changed since campaign run {last.name}"
    if last.is_finished and len(last.completed_jobs()) == len(planned.jobs):
        return f"campaign run {last.name} has nothing left to run"
    return None


def _has_same_jobs(one: RunScheduled, other: RunScheduled) -> bool:
    return (one.jobs, one.rigs, one.labels) == (other.jobs, other.rigs, other.labels)


def _folder_of(schedule: Schedule) -> Path:
    return campaign_folder_of(schedule.options.runs, schedule.campaign.keys.name)


def _journal_entry_of(schedule: Schedule) -> RunScheduled:
    return RunScheduled(
        campaign=schedule.campaign.keys.name,
        inputs_hash=f"{schedule.inputs_hash} {schedule.options.require}",
        tests_hash=schedule.tests_hash,
        require=schedule.options.require,
        remarks=schedule.remarks,
        labels=dict(schedule.options.labels),
        rigs=[ScheduledRig(name=slot.name, form=slot.rig.form) for slot in schedule.slots],
        jobs=[job.to_stored() for job in schedule.jobs],
    )
