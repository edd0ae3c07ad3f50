"""Decides the outcome of an attempt, from its runs and from its child process's reply or exit status."""

from collections.abc import Sequence

from twinrig.analysis.run import Run
from twinrig.analysis.summary import properties_of
from twinrig.campaign.child.launcher import ChildReply, ChildResult
from twinrig.campaign.results.model import NOT_RUN, AttemptResult, Outcome
from twinrig.record.events import DeviceIdentified, TestFailed
from twinrig.record.verdict import Verdict
from twinrig.runner.messages import describe_exit
from twinrig.sdk.link import SOURCES
from twinrig.util.reason_codes import ReasonCode

_REPORTED_BY_PYTEST = (ReasonCode.TEST_FAILED, ReasonCode.TEST_FAILED_DURING_RUN)


def worst_run(runs: Sequence[Run]) -> Run | None:
    """Return the run with the worst verdict. Among equals it is the last, since a test fails after its last run."""
    return max(reversed(runs), key=lambda run: run.verdict.exit_code, default=None)


def judge_attempt(
    child: ChildResult,
    runs: Sequence[Run],
    *,
    seed: int | None = None,
    other_runs: Sequence[Run] = (),
    termination_reason: str | None = None,
    lockout_reason: str | None = None,
) -> AttemptResult:
    """Judge an attempt by its `runs` on the job's rig. It cannot pass without one that used the job's `seed`.

    `other_runs` are those that the test made but that did not execute on that rig. `termination_reason` is given if
    the child was terminated, and `lockout_reason` if the rig is now locked out after an unconfirmed stop.
    """
    outcome, reasons = _judge(child, runs)
    is_unfinished = child.reply is None or outcome == Verdict.ABORTED
    was_interrupted = is_unfinished and (child.terminated_by == "interruption" or child.status is None)
    if is_unfinished and termination_reason:
        outcome, reasons = Verdict.ABORTED, [termination_reason, *reasons]
    if lockout_reason and outcome == Verdict.PASS:  # the test started a run that is not among `runs`
        outcome, reasons = Verdict.ABORTED, [f"it left the rig locked out: {lockout_reason}"]
    if not runs and outcome == Verdict.PASS:
        outcome, reasons = NOT_RUN, [_describe_no_run(other_runs)]
    elif outcome == Verdict.PASS and seed is not None and seed not in {run.evaluation.seed for run in runs}:
        fix = "Remove `seed=` from the test, or give that seed as the entry's `seeds`"
        outcome, reasons = NOT_RUN, [f"no run used seed {seed}, because the test sets its own. {fix}"]
    elif not runs and other_runs:
        reasons.append(_describe_no_run(other_runs))
    unconfirmed = [text for run in runs for code, text in run.coded_reasons if code == ReasonCode.STOP_NOT_CONFIRMED]
    sources = [run.source for run in runs if run.record.events_of(DeviceIdentified)]
    return AttemptResult(
        outcome=None if was_interrupted and not (runs or child.has_started) else outcome,
        was_interrupted=was_interrupted,
        reasons=sorted(reasons, key=lambda reason: reason not in unconfirmed),  # an unconfirmed stop comes first
        source=min(sources, key=SOURCES.index, default=None),
        runs=[run.path.name for run in runs],
        output="" if outcome == Verdict.PASS else child.output or "The test printed nothing.",
        properties=[pair for run in runs for pair in properties_of(run.evaluation)],
    )


def _describe_no_run(other_runs: Sequence[Run]) -> str:
    results = [run.evaluation for run in other_runs]
    used = dict.fromkeys(f"{one.rig} ({one.source if one.timing.ticks else one.verdict})" for one in results)
    cause = f"nothing ran on this rig: the test used {', '.join(used)}" if used else "the test made no run on this rig"
    return f"{cause}. Use the `bench` fixture, or leave the test out of the campaign"


def _judge(child: ChildResult, runs: Sequence[Run]) -> tuple[Outcome, list[str]]:
    reply, worst = child.reply, worst_run(runs)
    run_reasons = list(worst.reasons) if worst else []
    if reply is None:
        if child.terminated_by or child.status is None:
            return Verdict.ABORTED, run_reasons
        return Verdict.ABORTED, [f"its process ended unexpectedly ({describe_exit(child.status)})", *run_reasons]
    if reply.refusal is not None:
        return Verdict.BLOCKED, [reply.refusal]
    if reply.outcome is None:  # a scenario
        return (worst.verdict, run_reasons) if worst else (Verdict.ABORTED, ["its run folder is missing"])
    return _judge_pytest(reply.outcome, reply, runs)


def _judge_pytest(outcome: Outcome, reply: ChildReply, runs: Sequence[Run]) -> tuple[Outcome, list[str]]:
    """Judge a pytest test. It may expect a run to fail, so pytest decides whether it passed, and its runs say why."""
    if unstopped := [reason for run in runs if not run.evaluation.stop.confirmed for reason in run.reasons]:
        return Verdict.ABORTED, unstopped
    if outcome == Verdict.PASS:
        return outcome, []
    worst = worst_run(runs)
    if reply.is_expected and worst and worst.verdict == Verdict.FAIL:
        return Verdict.PASS, [f"it failed as expected: {reply.reason}"]
    if outcome == NOT_RUN or not worst or worst.verdict == Verdict.PASS:
        return outcome, [reply.reason]
    if worst.record.events_of(TestFailed):
        others = [text for code, text in worst.coded_reasons if code not in _REPORTED_BY_PYTEST]
        return outcome, [reply.reason, *others]
    if reply.is_error and worst.verdict != Verdict.FAIL:
        return worst.verdict, list(worst.reasons)
    return outcome, list(worst.reasons) if worst.reasons[0] in reply.reason else [*worst.reasons, reply.reason]
