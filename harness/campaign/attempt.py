"""Runs one attempt at a job in a child process, and records its start and its outcome in the journal."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from twinrig.analysis.history import CAMPAIGN, JOB, NIGHT, TEST
from twinrig.analysis.run import Run, open_run
from twinrig.campaign.child.launcher import ChildLauncher, ChildRequest, ChildResult
from twinrig.campaign.child.process_tree import command_line_of
from twinrig.campaign.diagnosis import diagnose
from twinrig.campaign.health import lockout_reason
from twinrig.campaign.outcome import judge_attempt, worst_run
from twinrig.campaign.results.model import AttemptEnded, AttemptStarted, Diagnosis
from twinrig.campaign.rigs import RigSlot
from twinrig.campaign.schedule import Job
from twinrig.campaign.state import CampaignState
from twinrig.config.units import show
from twinrig.ledger.summary import printable
from twinrig.record.events import EngineLaunched
from twinrig.record.reader import RunFolder
from twinrig.record.verdict import Verdict
from twinrig.util.errors import FileError

_POLL_S = 0.05
_ENGINE_MODULE = "twinrig.runner.executors.engine"


def run_attempt(state: CampaignState, slot: RigSlot, job: Job, launcher: ChildLauncher, budget_s: float) -> list[Run]:
    """Run the job for at most its time-out or `budget_s`, and return the runs that it made on the rig."""
    campaign_run = state.campaign_run
    earlier = sum(attempt.job == job.number for attempt in campaign_run.entries_of(AttemptStarted))
    attempt_id = f"{job.number}-{earlier + 1}"
    labels = {CAMPAIGN: state.schedule.campaign.keys.name, NIGHT: campaign_run.name, JOB: attempt_id}
    if job.case is None or job.overrides:  # the scenario's title does not identify the test
        labels[TEST] = job.test
    options = slot.options(state.schedule.options, job.overrides, job.seed)
    options = dataclasses.replace(options, labels={**options.labels, **labels})
    files, started_s = state.child_files(attempt_id), time.monotonic()
    request = ChildRequest("scenario" if job.case else "pytest", options, [job.target], files, job.case)
    campaign_run.record(AttemptStarted(job=job.number, attempt_id=attempt_id))
    child = launcher.run(request, min(job.timeout_s, budget_s))
    reason = _termination_reason(child, job, budget_s)
    return _finish_attempt(state, slot, job, attempt_id, child, reason, time.monotonic() - started_s)


def finish_open_attempts(state: CampaignState) -> None:
    """Record the outcome of each attempt that was running when an earlier execution was killed."""
    slots = {slot.name: slot for slot in state.schedule.slots}
    for attempt in state.campaign_run.open_attempts():
        job = state.schedule.jobs[attempt.job - 1]
        child = ChildResult.read(state.child_files(attempt.attempt_id))
        runs = _finish_attempt(state, slots[job.rig], job, attempt.attempt_id, child, "the campaign was killed", 0.0)
        if any(map(may_have_left_motor_running, runs)):
            state.unconfirmed_stops[job.rig] = job


def may_have_left_motor_running(run: Run) -> bool:
    """Whether a real-time run's stop was not confirmed. A motor in virtual time ends with its process."""
    return not run.evaluation.stop.confirmed and bool(run.record.events_of(EngineLaunched))


def _termination_reason(child: ChildResult, job: Job, budget_s: float) -> str | None:
    if child.terminated_by is None:
        return None
    if child.terminated_by == "interruption":
        return "the campaign was interrupted"
    if job.timeout_s < budget_s:
        return f"it exceeded its time-out of {show(job.timeout_s, 's')}"
    return "the campaign's time budget ran out during the test"


def _finish_attempt(
    state: CampaignState,
    slot: RigSlot,
    job: Job,
    attempt_id: str,
    child: ChildResult,
    termination_reason: str | None,
    duration_s: float,
) -> list[Run]:
    campaign_run, files = state.campaign_run, state.child_files(attempt_id)
    folders = state.run_index.folders_of(campaign_run.schedule.campaign, campaign_run.name, attempt_id)
    _wait_for_engines(folders, slot.grace_s)
    direct_runs, other_runs = _direct_runs(child, slot, folders)
    runs = sorted([*map(open_run, folders), *direct_runs], key=lambda run: run.evaluation.started)
    result = judge_attempt(
        child,
        runs,
        seed=job.seed,
        other_runs=other_runs,
        termination_reason=termination_reason,
        lockout_reason=lockout_reason(slot.rig),
    )
    worst = None if result.outcome == Verdict.PASS else worst_run(runs)
    campaign_run.record(
        AttemptEnded(
            **dict(result),
            job=job.number,
            attempt_id=attempt_id,
            duration_s=duration_s,
            log=str(files.log.relative_to(campaign_run.folder)),
            diagnosis=_try_diagnose(state, slot, worst) if worst else None,
        )
    )
    files.reply.unlink(missing_ok=True)
    files.start_marker.unlink(missing_ok=True)
    if result.outcome is not None:
        source = f" ({result.source})" if result.source else ""
        reason = f": {result.reasons[0].strip().splitlines()[0]}" if result.reasons else ""
        state.log(printable(f"{result.outcome.upper():8} {job.to_stored().title} on {job.rig}{source}{reason}"))
    return runs


def _wait_for_engines(folders: Sequence[Path], timeout_s: float) -> None:
    """Wait for the runs' engine processes. One whose supervisor was killed stops the motors, then closes its run."""
    deadline_s = time.monotonic() + timeout_s
    for folder in folders:
        while _is_engine_running(folder) and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)


def _is_engine_running(folder: Path) -> bool:
    launches = RunFolder.read(folder).events_of(EngineLaunched)
    return bool(launches) and _ENGINE_MODULE in command_line_of(launches[0].processes["engine"])


def _direct_runs(child: ChildResult, slot: RigSlot, labelled: Sequence[Path]) -> tuple[list[Run], list[Run]]:
    """Return the runs that a test made with `twinrig.run`: those that executed on the job's rig, and the others."""
    on_rig: list[Run] = []
    others: list[Run] = []
    labelled_names = {folder.name for folder in labelled}
    for folder in child.reply.run_folders if child.reply else ():
        if Path(folder).name not in labelled_names:
            with contextlib.suppress(FileError):  # the test deleted it, so it is no evidence
                run = open_run(folder)
                (on_rig if slot.has_executed(run) else others).append(run)
    return on_rig, others


def _try_diagnose(state: CampaignState, slot: RigSlot, run: Run) -> Diagnosis | None:
    try:
        return diagnose(run, slot.rig, state.run_index.history())
    except Exception as error:  # a failed diagnosis must not lose the verdict or end the campaign
        state.log(printable(f"The run {run.path.name} could not be diagnosed: {type(error).__name__}: {error}"))
        return None
