"""One try of one test, from its entry in the journal to its outcome there."""

import dataclasses
import time
from typing import Any

from twinrig.evidence.history import CAMPAIGN, JOB, NIGHT, TEST
from twinrig.evidence.ledger.describing import printable
from twinrig.evidence.nights.wording import name_of
from twinrig.evidence.run import Run
from twinrig.evidence.verdict import Verdict
from twinrig.files.units import show
from twinrig.nightly.diagnosis import diagnose
from twinrig.nightly.dispatch import Dispatch, Ended
from twinrig.nightly.errand import BEGUN_SUFFIX, Errand
from twinrig.nightly.health import dirt_on
from twinrig.nightly.outcomes import conclude, may_be_running, open_when_closed, worst_of
from twinrig.nightly.schedule import Job
from twinrig.nightly.shift import Shift
from twinrig.nightly.stations import Station


def carry_out(shift: Shift, station: Station, job: Job, dispatch: Dispatch, most_s: float) -> list[Run]:
    """`most_s` is what the budget leaves it. Returns the runs that it began."""
    night = shift.night
    mark = f"{job.number}-{1 + sum(entry['job'] == job.number for entry in night.events('began'))}"
    labels = {CAMPAIGN: shift.schedule.campaign.keys.name, NIGHT: night.name, JOB: mark}
    labels |= {TEST: job.test} if job.case is None or job.changes else {}
    options = station.options(shift.schedule.options, job.changes, job.seed)
    options = dataclasses.replace(options, labels={**options.labels, **labels})
    stem, began_s = shift.stem_for(mark), time.monotonic()
    errand = Errand("scenario" if job.case else "pytest", options, [job.target], stem.with_suffix(".answer"), job.case)
    night.record("began", job=job.number, mark=mark)
    ended = dispatch.send(errand, stem.with_suffix(".log"), min(job.timeout_s, most_s))
    timed_out = f"it took longer than its timeout of {show(job.timeout_s, 's')}"
    whys = {
        "interruption": "the campaign was interrupted",
        "timeout": timed_out if job.timeout_s < most_s else "the night's budget ran out while it was going",
    }
    return _close(shift, station, job, mark, ended, whys.get(ended.cut_by or ""), time.monotonic() - began_s)


def close_orphans(shift: Shift) -> None:
    """The tries that were going when the campaign died."""
    stations = {station.name: station for station in shift.schedule.stations}
    for entry in shift.night.open_tries():
        job, stem = shift.schedule.jobs[entry["job"] - 1], shift.stem_for(entry["mark"])
        ended = Ended.read(stem.with_suffix(".answer"), stem.with_suffix(".log"))
        runs = _close(shift, stations[job.rig], job, entry["mark"], ended, "the campaign was killed", 0.0)
        if any(map(may_be_running, runs)):
            shift.unstopped[job.rig] = job


def _close(
    shift: Shift, station: Station, job: Job, mark: str, ended: Ended, why_cut: str | None, took_s: float
) -> list[Run]:
    night, stem = shift.night, shift.stem_for(mark)
    runs = open_when_closed(shift.archive.runs_of(night.schedule["campaign"], night.name, mark), station.grace_s)
    found = conclude(ended, runs, why_cut, dirt_on(station.rig), shift.schedule.options.require)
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


def _diagnosis(shift: Shift, station: Station, run: Run) -> dict[str, Any] | None:
    try:
        return diagnose(run, station.rig, shift.archive.history())
    except Exception as error:  # an explanation must never cost a verdict, nor the rest of the night
        shift.tell(printable(f"The run {run.path.name} could not be explained: {type(error).__name__}: {error}"))
        return None
