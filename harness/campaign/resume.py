"""Which night a command works on: a new one, or one that is to be resumed."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from twinrig.campaign.child.process_tree import longest_ending_s
from twinrig.campaign.results.journal import CampaignRun, folder_of_campaign, nights_in
from twinrig.campaign.results.results import account_of
from twinrig.campaign.schedule import Schedule
from twinrig.util.errors import Blocked, FileError
from twinrig.util.locks import try_lock

ResumeMode = Literal["fresh", "resume"] | None
_RESUMED_WITHIN_S = 12 * 3600.0  # without a budget, so that tomorrow's timer begins tomorrow's night
_LOCK_FILE, _RETRY_S = ".lock", 0.1


@contextmanager
def campaign_lock(schedule: Schedule) -> Iterator[int]:
    """The tests of a campaign that was killed hold it until they have stopped. Raises Blocked and FileError."""
    folder = _folder_of(schedule)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise FileError(f"{folder}: cannot be written: {error.strerror}. Give --runs.") from error
    try:
        deadline = time.monotonic() + longest_ending_s(max(station.grace_s for station in schedule.stations))
        while not try_lock(lock):
            holder = os.pread(lock, 20, 0).decode(errors="replace").strip()
            if _is_a_campaign(holder) or time.monotonic() > deadline:
                raise Blocked(f"this campaign is already going, in the process {holder}. Let it end, or end it.")
            time.sleep(_RETRY_S)
        os.pwrite(lock, f"{os.getpid():20}".encode(), 0)
        yield lock
    finally:
        os.close(lock)


def _is_a_campaign(pid: str) -> bool:
    try:
        return b"nightly" in Path(f"/proc/{int(pid)}/cmdline").read_bytes()
    except (OSError, ValueError):
        return False


def choose_night(schedule: Schedule, wish: ResumeMode, tell: Callable[[str], None]) -> tuple[CampaignRun, float]:
    """With the time that its budget leaves. Raises FileError."""
    folder, budget_s = _folder_of(schedule), schedule.campaign.keys.budget
    last = next((night for night in map(CampaignRun, reversed(nights_in(folder))) if night.schedule), None)
    planned = _planned(schedule)
    is_same = last is not None and all(last.schedule[key] == planned[key] for key in ("jobs", "rigs", "labels"))
    if wish == "resume":
        if why := _why_not_resumed(last, planned, is_same) if last else f"{folder} holds no night":
            raise FileError(f"--resume: {why}. Leave it out, to begin a new night.")
        assert last
        tell(f"Resuming the night {last.name}.")
        return last, budget_s or math.inf
    if wish is None and last and not last.is_finished:
        age_s = (datetime.now(UTC) - datetime.fromisoformat(last.schedule["created"])).total_seconds()
        is_in_time = 0 <= age_s < (budget_s or _RESUMED_WITHIN_S)
        if is_in_time and is_same and last.schedule["digest"] == planned["digest"]:
            tell(f"Resuming the night {last.name}, which was not finished. --fresh begins a new one.")
            return last, budget_s - age_s if budget_s else math.inf
        why = "its files or options have changed" if is_in_time else "its time is over"
        tell(f"The night {last.name} was not finished, and stays so, since {why}.")
    known = {cause["id"]: cause["since"] or last.name for cause in account_of(last)["causes"]} if last else {}
    return CampaignRun.begin(folder, planned | {"known_causes": known}), budget_s or math.inf


def _why_not_resumed(night: CampaignRun, planned: dict[str, Any], is_same: bool) -> str | None:
    """Its passes would be taken for passes of what is asked for now."""
    if not is_same:
        return "its last night had other tests, rigs, seeds or labels"
    if night.schedule.get("require") != planned["require"]:
        return "its last night had another --require"
    if night.schedule.get("tests_digest") != planned["tests_digest"]:
        return f"the tests' files have changed since the night {night.name}"
    if night.is_finished and len(night.settled_jobs()) == len(planned["jobs"]):
        return f"the night {night.name} has nothing left to run"
    return None


def _folder_of(schedule: Schedule) -> Path:
    return folder_of_campaign(schedule.options.runs, schedule.campaign.keys.name)


def _planned(schedule: Schedule) -> dict[str, Any]:
    return {
        "campaign": schedule.campaign.keys.name,
        "digest": f"{schedule.digest} {schedule.options.require}",
        "tests_digest": schedule.tests_digest,
        "require": schedule.options.require,
        "remarks": schedule.remarks,
        "labels": dict(schedule.options.labels),
        "rigs": [{"name": station.name, "form": station.rig.form} for station in schedule.stations],
        "jobs": [job.stored() for job in schedule.jobs],
    }
