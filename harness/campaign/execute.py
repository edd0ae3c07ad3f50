"""Works a night through, with a thread for each lane. Its pages are true at every moment, in case it is killed.

What is done once a night's tests are over: looking for trends, and pruning.
"""

import os
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from twinrig.analysis.history import CAMPAIGN, PastRun
from twinrig.campaign.attempt import close_orphans
from twinrig.campaign.results.publish import point_latest_at, publish
from twinrig.campaign.results.retention import prunable, prune
from twinrig.campaign.resume import ResumeMode, campaign_lock, choose_night
from twinrig.campaign.rig_worker import RigWorker
from twinrig.campaign.rigs import RigSlot, in_lanes
from twinrig.campaign.schedule import Schedule
from twinrig.campaign.state import CampaignState, RunIndex
from twinrig.campaign.trends.alerts import flags_of
from twinrig.util.errors import FileError
from twinrig.util.signals import deferring_signals, describe_interruption

_UNSEEN_IN_ONE_NIGHT = ("eroding", "stepped", "flaky")

Say = Callable[[str], None]
_POLL_S = 0.2
_PUBLISHING_SHARE = 0.05  # of the time, at most
_CORES_OF_A_LANE = 2


def runs_to_prune(schedule: Schedule, history: Sequence[PastRun]) -> list[PastRun]:
    """Raises FileError."""
    campaign = schedule.campaign
    if (after_s := campaign.keys.prune.after) is None:
        return []
    folders = [campaign.folder, *(campaign.folder / name for name in campaign.keys.prune.cited_in)]
    return prunable(schedule.options.runs, history, campaign.keys.name, datetime.now(UTC), after_s, folders)


def tidy_up(schedule: Schedule, history: Sequence[PastRun]) -> dict[str, Any]:
    """Fields of the journal's last entry. Neither part can change a verdict."""
    found: dict[str, Any] = {"flags": [], "pruned": [], "remarks": []}
    try:
        own = [past for past in history if past.result["labels"].get(CAMPAIGN) == schedule.campaign.keys.name]
        flags = [flag for flag in flags_of(own) if flag["kind"] in _UNSEEN_IN_ONE_NIGHT]
        found["flags"] = [{key: flag[key] for key in ("kind", "rig", "test", "source", "words")} for flag in flags]
    except Exception as error:
        found["remarks"].append(f"No trends are shown: {type(error).__name__}: {error}")
    try:
        found["pruned"] = prune(schedule.options.runs, runs_to_prune(schedule, history))
    except FileError as error:
        found["remarks"].append(f"Pruning was given up: {error}")
    return found


def sit(schedule: Schedule, wish: ResumeMode, out: Path | None, tell: Say, show_progress: Say) -> dict[str, Any]:
    """Returns the night's account, also if it was interrupted. Raises FileError and Blocked."""
    with campaign_lock(schedule) as lock:
        night, left_s = choose_night(schedule, wish, tell)
        shift = CampaignState(schedule, night, RunIndex(night.runs), lock, time.monotonic() + left_s, tell)
        night.record("sitting")
        point_latest_at(night)
        closing: dict[str, Any] = {"interruption": None, "flags": [], "pruned": [], "remarks": []}
        try:
            publish(night, out)
            close_orphans(shift)
            _work(shift, out, show_progress)
            show_progress("looking for trends, and pruning")
            closing |= tidy_up(schedule, shift.archive.history())
        except KeyboardInterrupt as interruption:
            closing["interruption"] = describe_interruption(interruption)
        except Exception as error:
            if not night.events("began", of_last_sitting=True) and isinstance(error, FileError):
                raise
            traceback.print_exception(error)
            closing["interruption"] = f"twinrig failed: {type(error).__name__}: {error}"
        with deferring_signals():
            night.record("closed", **closing)
            return publish(night, out)


def _work(shift: CampaignState, out: Path | None, show_progress: Say) -> None:
    """No lane is going on return, however that comes."""
    lanes, working = in_lanes(shift.schedule.stations), []
    threads = ThreadPoolExecutor(len(lanes), "twinrig lane")
    try:
        for number, stations in enumerate(lanes):
            working.append(threads.submit(_work_lane, shift, stations, _cores_of(number, len(lanes))))
        _watch(shift, working, out, show_progress)
    finally:
        with deferring_signals():
            shift.interrupted.set()
            threads.shutdown()
    for lane in working:
        lane.result()


def _work_lane(shift: CampaignState, stations: Sequence[RigSlot], cores: Sequence[int]) -> None:
    for station in stations:
        RigWorker(shift, station, cores).work()


def _cores_of(lane: int, lanes: int) -> list[int]:
    """Every engine pins itself to its last core. So where there are enough, each lane gets its own."""
    cores = sorted(os.sched_getaffinity(0))
    each = len(cores) // lanes
    return cores[lane * each : (lane + 1) * each] if lanes > 1 and each >= _CORES_OF_A_LANE else []


def _watch(shift: CampaignState, working: Sequence[Future[None]], out: Path | None, show_progress: Say) -> None:
    night, published, due_s = shift.night, 0, 0.0
    while wait(working, _POLL_S).not_done:
        doing = "; ".join(f"{rig}: {words}" for rig, words in dict(shift.doing).items())
        show_progress(f"{len(night.tries())} of {len(shift.schedule.jobs)}  {doing}")
        if night.length != published and time.monotonic() >= due_s:
            published, began_s = night.length, time.monotonic()
            publish(night, out)
            due_s = began_s + (time.monotonic() - began_s) / _PUBLISHING_SHARE
