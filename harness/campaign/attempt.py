"""One try of one test, from its entry in the journal to its outcome there.

How one try of a test came out: by its run folders, and by what its process said or failed to say.
"""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twinrig.analysis.history import CAMPAIGN, JOB, NIGHT, TEST
from twinrig.analysis.run import Run, open_run
from twinrig.analysis.summary import properties_of
from twinrig.campaign.child.launcher import BEGUN_SUFFIX, ChildLauncher, ChildRequest, ChildResult
from twinrig.campaign.diagnosis import diagnose
from twinrig.campaign.health import dirt_on
from twinrig.campaign.results.journal import NOT_RUN
from twinrig.campaign.results.summary import name_of
from twinrig.campaign.rigs import RigSlot
from twinrig.campaign.schedule import Job
from twinrig.campaign.state import CampaignState
from twinrig.config.units import show
from twinrig.ledger.summary import printable
from twinrig.record.events import DeviceIdentified, EngineLaunched, TestFailed
from twinrig.record.reader import RunFolder
from twinrig.record.verdict import Verdict
from twinrig.runner.messages import describe_exit
from twinrig.sdk.link import SOURCES
from twinrig.util.errors import FileError
from twinrig.util.reason_codes import ReasonCode

_POLL_S = 0.05
_FROM_PYTEST = (ReasonCode.TEST_FAILED, ReasonCode.TEST_FAILED_DURING_RUN)  # pytest's own report says the same


def open_when_closed(folders: Sequence[Path], patience_s: float) -> list[Run]:
    """An engine whose supervisor has died is still stopping the motors, and closes the run after that."""
    deadline = time.monotonic() + patience_s
    for folder in folders:
        while _has_engine(RunFolder.read(folder)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
    return [open_run(folder) for folder in folders]


def _has_engine(record: RunFolder) -> bool:
    for launch in record.events_of(EngineLaunched):
        try:
            return (
                b"twinrig.runner.executors.engine" in Path(f"/proc/{launch.processes['engine']}/cmdline").read_bytes()
            )
        except OSError:
            return False
    return False


def may_be_running(run: Run) -> bool:
    """In virtual time no motor outlasts its process."""
    return not run.evaluation.stop.confirmed and bool(run.record.events_of(EngineLaunched))


def worst_of(runs: Sequence[Run]) -> Run | None:
    """Of equals the last, which is the one that a test failed after."""
    return max(reversed(runs), key=lambda run: run.verdict.exit_code, default=None)


def conclude(
    ended: ChildResult, runs: Sequence[Run], why_cut: str | None, dirt: str | None = None, elsewhere: Sequence[Run] = ()
) -> dict[str, Any]:
    """The fields of an entry in the journal. `why_cut` is given if the process was told to end.

    `dirt` is why the rig is now dirty, `runs` are those on the job's rig, and `elsewhere` are the test's other runs.
    The outcome is None if it was cut from outside while it was starting up.
    """
    outcome, reasons = _judge(ended, runs)
    is_unfinished = ended.answer is None or outcome == Verdict.ABORTED
    was_cut = is_unfinished and (ended.cut_by == "interruption" or ended.status is None)
    if is_unfinished and why_cut:
        outcome, reasons = Verdict.ABORTED, [why_cut, *reasons]
    if dirt and outcome == Verdict.PASS:  # by a run that it began in some other way than with `bench`
        outcome, reasons = Verdict.ABORTED, [f"it left the rig dirty: {dirt}"]
    if not runs and (outcome == Verdict.PASS or elsewhere):
        outcome, reasons = NOT_RUN if outcome == Verdict.PASS else outcome, [*reasons, _describe_no_run(elsewhere)]
    unconfirmed = [text for run in runs for code, text in run.coded_reasons if code == ReasonCode.STOP_NOT_CONFIRMED]
    reasons.sort(key=lambda reason: reason not in unconfirmed)
    heard = [run.source for run in runs if run.record.events_of(DeviceIdentified)]
    return {
        "outcome": None if was_cut and not (runs or ended.has_begun) else str(outcome),
        "was_cut": was_cut,
        "reasons": reasons,
        "source": min(heard, key=SOURCES.index, default=None),
        "runs": [run.path.name for run in runs],
        "text": "" if outcome == Verdict.PASS else ended.output or "It printed nothing.",
        "properties": [pair for run in runs for pair in properties_of(run.evaluation)],
    }


def _describe_no_run(elsewhere: Sequence[Run]) -> str:
    results = [run.evaluation for run in elsewhere]
    used = dict.fromkeys(f"{one.rig} ({one.source if one.timing.ticks else one.verdict})" for one in results)
    made = f"nothing ran on this rig: the test used {', '.join(used)}" if used else "the test made no run on this rig"
    return f"{made}. Use the `bench` fixture, or leave the test out of the campaign"


def _direct_runs(ended: ChildResult, station: RigSlot, known: Sequence[Run]) -> tuple[list[Run], list[Run]]:
    """Return the runs that a test made with `twinrig.run`: those on the job's rig, and the others."""
    on_rig: list[Run] = []
    elsewhere: list[Run] = []
    names = {run.path.name for run in known}
    for folder in (ended.answer or {}).get("run_folders", ()):
        if Path(folder).name not in names:
            with contextlib.suppress(FileError):  # the test deleted it, so it is no evidence
                run = open_run(folder)
                (on_rig if station.has_executed(run) else elsewhere).append(run)
    return on_rig, elsewhere


def _judge(ended: ChildResult, runs: Sequence[Run]) -> tuple[str, list[str]]:
    answer, worst = ended.answer, worst_of(runs)
    own = list(worst.reasons) if worst else []
    if answer is None:
        if ended.cut_by or ended.status is None:
            return Verdict.ABORTED, own
        return Verdict.ABORTED, [f"its process died ({describe_exit(ended.status)})", *own]
    if "refusal" in answer:
        return Verdict.BLOCKED, [answer["refusal"]]
    if "outcome" not in answer:  # a scenario, whose run speaks for it
        return (worst.verdict, own) if worst else (Verdict.ABORTED, ["its run folder is gone"])
    return _judge_pytest(answer, runs, worst, own)


def _judge_pytest(
    answer: dict[str, Any], runs: Sequence[Run], worst: Run | None, own: list[str]
) -> tuple[str, list[str]]:
    """A test may expect a red run, so pytest says whether it is red. Its runs then say how."""
    outcome = answer["outcome"]
    if unstopped := [reason for run in runs if not run.evaluation.stop.confirmed for reason in run.reasons]:
        return Verdict.ABORTED, unstopped
    if outcome == Verdict.PASS:
        return outcome, []
    if answer.get("is_expected") and worst and worst.verdict == Verdict.FAIL:
        return Verdict.PASS, [f"it failed as expected: {answer['reason']}"]
    if outcome == NOT_RUN or not worst or worst.verdict == Verdict.PASS:
        return outcome, [answer["reason"]]
    if worst.record.events_of(TestFailed):
        return outcome, [answer["reason"], *(text for code, text in worst.coded_reasons if code not in _FROM_PYTEST)]
    if answer.get("is_error") and worst.verdict != Verdict.FAIL:
        return worst.verdict, own
    return outcome, [*own, *[answer["reason"]] * (own[0] not in answer["reason"])]


def carry_out(shift: CampaignState, station: RigSlot, job: Job, dispatch: ChildLauncher, most_s: float) -> list[Run]:
    """`most_s` is what the budget leaves it. Returns the runs that it began."""
    night = shift.night
    mark = f"{job.number}-{1 + sum(entry['job'] == job.number for entry in night.events('began'))}"
    labels = {CAMPAIGN: shift.schedule.campaign.keys.name, NIGHT: night.name, JOB: mark}
    labels |= {TEST: job.test} if job.case is None or job.changes else {}
    options = station.options(shift.schedule.options, job.changes, job.seed)
    options = dataclasses.replace(options, labels={**options.labels, **labels})
    stem, began_s = shift.stem_for(mark), time.monotonic()
    request = ChildRequest(
        "scenario" if job.case else "pytest", options, [job.target], stem.with_suffix(".answer"), job.case
    )
    night.record("began", job=job.number, mark=mark)
    ended = dispatch.send(request, stem.with_suffix(".log"), min(job.timeout_s, most_s))
    timed_out = f"it took longer than its timeout of {show(job.timeout_s, 's')}"
    whys = {
        "interruption": "the campaign was interrupted",
        "timeout": timed_out if job.timeout_s < most_s else "the night's budget ran out while it was going",
    }
    return _close(shift, station, job, mark, ended, whys.get(ended.cut_by or ""), time.monotonic() - began_s)


def close_orphans(shift: CampaignState) -> None:
    """The tries that were going when the campaign died."""
    stations = {station.name: station for station in shift.schedule.stations}
    for entry in shift.night.open_tries():
        job, stem = shift.schedule.jobs[entry["job"] - 1], shift.stem_for(entry["mark"])
        ended = ChildResult.read(stem.with_suffix(".answer"), stem.with_suffix(".log"))
        runs = _close(shift, stations[job.rig], job, entry["mark"], ended, "the campaign was killed", 0.0)
        if any(map(may_be_running, runs)):
            shift.unstopped[job.rig] = job


def _close(
    shift: CampaignState, station: RigSlot, job: Job, mark: str, ended: ChildResult, why_cut: str | None, took_s: float
) -> list[Run]:
    night, stem = shift.night, shift.stem_for(mark)
    runs = open_when_closed(shift.archive.runs_of(night.schedule["campaign"], night.name, mark), station.grace_s)
    direct, elsewhere = _direct_runs(ended, station, runs)
    runs = sorted([*runs, *direct], key=lambda run: run.evaluation.started)
    found = conclude(ended, runs, why_cut, dirt_on(station.rig), elsewhere)
    worst = worst_of(runs) if found["outcome"] != Verdict.PASS else None
    found |= {"took_s": took_s, "log": str(stem.with_suffix(".log").relative_to(night.folder))}
    night.record("ended", job=job.number, mark=mark, **found, diagnosis=worst and _diagnosis(shift, station, worst))
    for suffix in (".answer", BEGUN_SUFFIX):
        stem.with_suffix(suffix).unlink(missing_ok=True)
    if found["outcome"]:
        source = f" ({found['source']})" if found["source"] else ""
        why = "".join(f": {reason.strip().splitlines()[0]}" for reason in found["reasons"][:1])
        shift.tell(printable(f"{found['outcome'].upper():8} {name_of(job.stored())} on {job.rig}{source}{why}"))
    return runs


def _diagnosis(shift: CampaignState, station: RigSlot, run: Run) -> dict[str, Any] | None:
    try:
        return diagnose(run, station.rig, shift.archive.history())
    except Exception as error:  # an explanation must never cost a verdict, nor the rest of the night
        shift.tell(printable(f"The run {run.path.name} could not be explained: {type(error).__name__}: {error}"))
        return None
