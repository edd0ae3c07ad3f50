"""Executes a campaign, with one thread for each group of rigs. Its reports are kept current in case it is killed."""

import os
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from twinrig.campaign.attempt import finish_open_attempts
from twinrig.campaign.post_processing import post_process
from twinrig.campaign.results.model import AttemptStarted, CampaignResults, ExecutionEnded, ExecutionStarted
from twinrig.campaign.results.publish import link_as_latest, publish
from twinrig.campaign.resume import ResumeMode, campaign_lock, start_or_resume
from twinrig.campaign.rig_worker import RigWorker
from twinrig.campaign.rigs import RigSlot, group_by_shared_resources
from twinrig.campaign.run_index import RunIndex
from twinrig.campaign.schedule import Schedule
from twinrig.campaign.state import CampaignState
from twinrig.util.errors import FileError
from twinrig.util.signals import deferring_signals, describe_interruption

Output = Callable[[str], None]
_POLL_S = 0.2
_MAX_PUBLISHING_FRACTION = 0.05  # of the elapsed time
_MIN_CORES_PER_GROUP = 2


def execute_campaign(
    schedule: Schedule, mode: ResumeMode, out: Path | None, log: Output, show_progress: Output
) -> CampaignResults:
    """Run the jobs and return the results, even after an interruption. Raises FileError and Blocked."""
    with campaign_lock(schedule) as lock_descriptor:
        campaign_run, budget_s = start_or_resume(schedule, mode, log)
        run_index = RunIndex(campaign_run.runs)
        state = CampaignState(schedule, campaign_run, run_index, lock_descriptor, time.monotonic() + budget_s, log)
        campaign_run.record(ExecutionStarted())
        link_as_latest(campaign_run)
        try:
            publish(campaign_run, out)
            finish_open_attempts(state)
            _run_workers(state, out, show_progress)
            show_progress("looking for trends, and pruning")
            ending = post_process(schedule, run_index.history())
        except KeyboardInterrupt as interruption:
            ending = _ended_early(describe_interruption(interruption))
        except Exception as error:
            if isinstance(error, FileError) and not campaign_run.entries_of(AttemptStarted, last_execution=True):
                raise
            traceback.print_exception(error)
            ending = _ended_early(f"twinrig failed: {type(error).__name__}: {error}")
        with deferring_signals():
            campaign_run.record(ending)
            return publish(campaign_run, out)


def _ended_early(reason: str) -> ExecutionEnded:
    return ExecutionEnded(interruption=reason, flags=[], pruned=[], remarks=[])


def _run_workers(state: CampaignState, out: Path | None, show_progress: Output) -> None:
    """Run every rig's jobs. All workers have ended by the time that this returns or raises."""
    groups, futures = group_by_shared_resources(state.schedule.slots), []
    threads = ThreadPoolExecutor(len(groups), "twinrig rig worker")
    try:
        for index, slots in enumerate(groups):
            futures.append(threads.submit(_run_group, state, slots, _cores_of(index, len(groups))))
        _monitor(state, futures, out, show_progress)
    finally:
        with deferring_signals():
            state.interrupted.set()
            threads.shutdown()
    for future in futures:
        future.result()


def _run_group(state: CampaignState, slots: Sequence[RigSlot], cores: Sequence[int]) -> None:
    for slot in slots:
        RigWorker(state, slot, cores).run()


def _cores_of(index: int, group_count: int) -> list[int]:
    """Return cores for one group alone, if there are enough. Otherwise all engines pin themselves to the same core."""
    cores = sorted(os.sched_getaffinity(0))
    each = len(cores) // group_count
    return cores[index * each : (index + 1) * each] if group_count > 1 and each >= _MIN_CORES_PER_GROUP else []


def _monitor(state: CampaignState, futures: Sequence[Future[None]], out: Path | None, show_progress: Output) -> None:
    """Show progress and update the reports until the workers have ended."""
    campaign_run, published_count, due_s = state.campaign_run, 0, 0.0
    while wait(futures, _POLL_S).not_done:
        activities = "; ".join(f"{rig}: {activity}" for rig, activity in dict(state.activities).items())
        show_progress(f"{len(campaign_run.attempts())} of {len(state.schedule.jobs)}  {activities}")
        if campaign_run.entry_count != published_count and time.monotonic() >= due_s:
            published_count, started_s = campaign_run.entry_count, time.monotonic()
            publish(campaign_run, out)
            due_s = started_s + (time.monotonic() - started_s) / _MAX_PUBLISHING_FRACTION
