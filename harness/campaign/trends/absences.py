"""Finds the tests that a campaign scheduled but that made no run. Only the campaigns' results record these."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from twinrig.campaign.results.journal import NIGHTS_FOLDER, campaign_run_folders
from twinrig.campaign.results.model import NOT_RUN, CampaignResults, JobResult
from twinrig.campaign.results.publish import RESULTS_FILE
from twinrig.record.verdict import Verdict
from twinrig.util.errors import FileError

_JobsByTest = dict[tuple[str, str], list[JobResult]]  # by test and rig, with one job for each seed


@dataclass
class Absence:
    """A test that neither ran nor passed in the latest nights of its campaign."""

    test: str
    rig: str
    reason: str  # in the last night
    nights: list[str]  # newest first
    last_runs: set[str] = field(default_factory=set)  # those of the night before

    @property
    def message(self) -> str:
        return f"has had no run since {self.nights[-1]}: {self.reason}"


def read_absences(runs: Path) -> tuple[list[Absence], list[str]]:
    """Return the absences in all campaigns, and a message for each file that could not be read."""
    errors: list[str] = []
    campaigns = sorted((runs / NIGHTS_FOLDER).glob("*"))
    return [absence for folder in campaigns for absence in _absences(_read_nights(folder, errors))], errors


def _absences(nights: Iterator[tuple[str, _JobsByTest]]) -> list[Absence]:
    """Find the absences in the newest night, and read only as many earlier nights as it takes to date them."""
    night, newest = next(nights, ("", _JobsByTest()))
    absences = [Absence(*key, "; ".join(jobs[0].reasons), [night]) for key, jobs in newest.items() if _is_absent(jobs)]
    undated = list(absences)
    while undated and (earlier := next(nights, None)):
        night, jobs_by_test = earlier
        for absence in list(undated):
            if _is_absent(jobs := jobs_by_test.get((absence.test, absence.rig), [])):
                absence.nights.append(night)
            else:
                absence.last_runs = {name for job in jobs for name in job.runs}
                undated.remove(absence)
    return absences


def _is_absent(jobs: Sequence[JobResult]) -> bool:
    """Whether every job was not run, or failed or crashed before it started a run."""
    return bool(jobs) and all(job.outcome == NOT_RUN or (job.outcome != Verdict.PASS and not job.runs) for job in jobs)


def _read_nights(campaign_folder: Path, errors: list[str]) -> Iterator[tuple[str, _JobsByTest]]:
    """Yield the name and the jobs of each campaign run, newest first."""
    for folder in reversed(campaign_run_folders(campaign_folder)):
        try:
            results = CampaignResults.read(folder / RESULTS_FILE)
        except FileError as error:
            errors.append(str(error))
            continue
        jobs_by_test: _JobsByTest = defaultdict(list)
        for job in results.jobs:
            jobs_by_test[job.test, job.rig].append(job)
        yield folder.name, jobs_by_test
