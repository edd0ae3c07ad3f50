"""Derives a campaign run's results from its journal: an outcome for every scheduled job, and the overall verdict."""

from collections.abc import Iterable, Sequence

from twinrig.analysis.validity.matrix import ineffective_matrices
from twinrig.campaign.results.causes import cause_id_of, group_by_cause
from twinrig.campaign.results.journal import CampaignRun
from twinrig.campaign.results.model import (
    NOT_RUN,
    OUTCOMES,
    AttemptEnded,
    CampaignResults,
    ExecutionEnded,
    ExecutionStarted,
    JobResult,
    JobsDropped,
    OtherAttempt,
    Outcome,
    RigQuarantined,
    RigResult,
    ScheduledJob,
)
from twinrig.campaign.results.notes import read_notes
from twinrig.record.reader import read_result
from twinrig.record.verdict import Verdict
from twinrig.sdk.link import SOURCES
from twinrig.util.errors import FileError

_UNFINISHED = "the campaign is still running, or was killed"


def results_of(campaign_run: CampaignRun) -> CampaignResults:
    """Return the content of `night.json`."""
    schedule, ending, jobs = campaign_run.schedule, campaign_run.ending, _job_results(campaign_run)
    unfinished = ending.interruption if ending else _UNFINISHED
    verdict = Verdict.ABORTED if unfinished else _verdict_of(max((job.outcome for job in jobs), key=_severity))
    remarks = [*schedule.remarks, *(ending.remarks if ending else ())]
    try:
        notes = read_notes(campaign_run.runs)
    except FileError as error:
        notes = []
        remarks.append(f"No notes are shown: {error}")
    causes = group_by_cause(jobs, notes, schedule.known_causes)
    # The most severe come first. Jobs that did not run come last, since they are usually a consequence.
    causes.sort(key=lambda cause: (cause.outcome == NOT_RUN, -_severity(cause.outcome)))
    return CampaignResults.create(
        name=schedule.campaign,
        campaign_run=campaign_run.name,
        started=schedule.created,
        ended=ending.created if ending else None,
        unfinished=unfinished,
        resume_count=max(len(campaign_run.entries_of(ExecutionStarted)) - 1, 0),
        verdict=verdict,
        exit_code=verdict.exit_code,
        source=_weakest_source(jobs) or "simulated",
        labels=schedule.labels,
        counts=_count_outcomes(jobs),
        rigs=_rig_results(campaign_run, jobs),
        causes=causes,
        flags=ending.flags if ending else [],
        pruned=[name for entry in campaign_run.entries_of(ExecutionEnded) for name in entry.pruned],
        remarks=remarks,
        path=str(campaign_run.folder),
        jobs=jobs,
    )


def _verdict_of(outcome: Outcome | None) -> Verdict:
    """Return an outcome's verdict. A job that did not run counts as blocked."""
    return outcome if isinstance(outcome, Verdict) else Verdict.BLOCKED


def _severity(outcome: Outcome | None) -> int:
    return _verdict_of(outcome).exit_code


def _job_results(campaign_run: CampaignRun) -> list[JobResult]:
    attempts, ending = campaign_run.attempts(), campaign_run.ending
    dropped = campaign_run.entries_of(JobsDropped, last_execution=True)
    why_dropped = {job: entry.reason for entry in dropped for job in entry.jobs}
    why_not_reached = f"the campaign ended early: {ending.interruption}" if ending else _UNFINISHED
    running = {attempt.job for attempt in campaign_run.open_attempts()}
    results = []
    for job in campaign_run.schedule.jobs:
        if job.number in attempts:
            results.append(_result_of_attempts(job, attempts[job.number]))
        elif job.number in running:
            results.append(_result_without_attempt(job, Verdict.ABORTED, f"it has no result: {_UNFINISHED}"))
        else:
            results.append(_result_without_attempt(job, NOT_RUN, why_dropped.get(job.number, why_not_reached)))
    return _with_matrix_verdicts(campaign_run, results) if ending else results


def _with_matrix_verdicts(campaign_run: CampaignRun, jobs: list[JobResult]) -> list[JobResult]:
    """Make the jobs of a matrix invalid if none of its levels had an effect. Such a job's test is `NAME[CASE]`."""
    cases = {job.number: read_result(campaign_run.runs / job.runs[-1]) for job in jobs if job.runs and "[" in job.test}
    messages = ineffective_matrices(filter(None, cases.values()))
    for job in jobs:
        result = cases.get(job.number)
        if result and job.outcome == Verdict.PASS and (message := messages.get((result.scenario, result.rig))):
            job.outcome, job.reasons, job.cause = Verdict.INVALID, [message], cause_id_of(Verdict.INVALID, message)
    return jobs


def _result_of_attempts(job: ScheduledJob, attempts: Sequence[AttemptEnded]) -> JobResult:
    """Return the result of the worst attempt, so that a retry never turns a job into a pass."""
    worst = max(attempts, key=lambda attempt: _severity(attempt.outcome))
    assert worst.outcome is not None
    return JobResult(
        **dict(job),
        outcome=worst.outcome,
        reasons=worst.reasons,
        source=worst.source,
        runs=worst.runs,
        duration_s=worst.duration_s,
        log=worst.log,
        output=worst.output,
        properties=worst.properties,
        diagnosis=worst.diagnosis,
        cause=None if worst.outcome == Verdict.PASS else cause_id_of(worst.outcome, worst.reasons[0]),
        other_attempts=[
            OtherAttempt(outcome=other.outcome, reasons=other.reasons, runs=other.runs)
            for other in attempts
            if other is not worst and other.outcome is not None
        ],
    )


def _result_without_attempt(job: ScheduledJob, outcome: Outcome, reason: str) -> JobResult:
    return JobResult(
        **dict(job),
        outcome=outcome,
        reasons=[reason],
        source=None,
        runs=[],
        duration_s=0.0,
        log=None,
        output="",
        properties=[],
        diagnosis=None,
        cause=cause_id_of(outcome, reason),
        other_attempts=[],
    )


def _rig_results(campaign_run: CampaignRun, jobs: Sequence[JobResult]) -> list[RigResult]:
    quarantines = {entry.rig: entry.reason for entry in campaign_run.entries_of(RigQuarantined, last_execution=True)}
    results = []
    for rig in campaign_run.schedule.rigs:
        own = [job for job in jobs if job.rig == rig.name]
        source, counts = _weakest_source(own), _count_outcomes(own)
        results.append(RigResult(**dict(rig), source=source, counts=counts, quarantined=quarantines.get(rig.name)))
    return results


def _count_outcomes(jobs: Sequence[JobResult]) -> dict[str, int]:
    return {outcome: sum(job.outcome == outcome for job in jobs) for outcome in OUTCOMES}


def _weakest_source(jobs: Iterable[JobResult]) -> str | None:
    return min((job.source for job in jobs if job.source), key=SOURCES.index, default=None)
