"""The models of what a campaign stores: journal entries, notes, and the results in `night.json`.

A field with a default is either optional, or missing from files that earlier releases wrote.
"""

from typing import ClassVar, Final, Literal, TypeAlias

from twinrig.record.verdict import Verdict
from twinrig.util.stored import Stored, StoredDocument, stored_as

NOT_RUN: Final = "not run"
Outcome: TypeAlias = Verdict | Literal["not run"]
OUTCOMES = (*(verdict.value for verdict in Verdict), NOT_RUN)


class DecodedFrame(Stored):
    link: str
    direction: str
    id: int
    disposition: str = stored_as("fate")
    fault: str | None
    time_s: float
    payload: str = stored_as("bytes")
    meaning: str
    is_first_after: bool  # the first frame after the failure
    is_last_feedback: bool = stored_as("is_apart")  # of a silent drive, and older than the other frames shown


class Difference(Stored):
    topic: str
    key: str
    before: str
    after: str
    changed: bool


class LastPass(Stored):
    """A comparison of a run with the last pass of the same test on the same rig."""

    run: str
    started: str
    differences: list[Difference] = stored_as("rows")
    omitted_count: int = stored_as("left_out")
    unchanged_topics: list[str] = stored_as("unchanged")


class Diagnosis(Stored):
    """Data that helps to explain why a run did not pass."""

    run: str
    event: str | None  # the first thing that went wrong; None if it has no single time, as with a mean
    event_s: float | None
    frames: list[DecodedFrame]
    last_pass: LastPass | None


class Note(StoredDocument):
    KIND = "note"

    subject: str  # a run's name, or a cause's id
    text: str
    ticket: str
    author: str


class ScheduledJob(Stored):
    number: int = stored_as("job")
    test: str
    rig: str
    seed: int | None

    @property
    def title(self) -> str:
        return self.test if self.seed is None else f"{self.test}, seed {self.seed}"


class ScheduledRig(Stored):
    name: str
    form: str


class TrendFlag(Stored):
    kind: str
    rig: str
    test: str
    source: str
    message: str = stored_as("words")


class JournalEntry(Stored):
    EVENT: ClassVar[str]  # the value of its `event` key

    created: str = ""  # set when it is written


class RunScheduled(JournalEntry):
    EVENT = "scheduled"

    campaign: str
    inputs_hash: str = stored_as("digest")
    tests_hash: str | None = stored_as("tests_digest", None)
    require: str | None = None
    remarks: list[str] = []
    labels: dict[str, str]
    rigs: list[ScheduledRig]
    jobs: list[ScheduledJob]
    known_causes: dict[str, str] = {}  # by cause id: the campaign run since which it has occurred


class ExecutionStarted(JournalEntry):
    EVENT = "sitting"


class AttemptStarted(JournalEntry):
    EVENT = "began"

    job: int
    attempt_id: str = stored_as("mark")


class AttemptResult(Stored):
    outcome: Outcome | None  # None if it was interrupted during its start-up, and so does not count
    was_interrupted: bool = stored_as("was_cut")  # with the campaign, and not by a time-out of its own
    reasons: list[str]
    source: str | None
    runs: list[str]
    output: str = stored_as("text")
    properties: list[tuple[str, object]]  # for JUnit


class AttemptEnded(JournalEntry, AttemptResult):
    EVENT = "ended"

    job: int
    attempt_id: str = stored_as("mark")
    duration_s: float = stored_as("took_s")
    log: str
    diagnosis: Diagnosis | None


class JobsDropped(JournalEntry):
    EVENT = "passed_over"

    jobs: list[int]
    reason: str


class RigQuarantined(JournalEntry):
    EVENT = "quarantined"

    rig: str
    reason: str


class ExecutionEnded(JournalEntry):
    EVENT = "closed"

    interruption: str | None
    flags: list[TrendFlag]
    pruned: list[str]
    remarks: list[str]


class OtherAttempt(Stored):
    outcome: Outcome
    reasons: list[str]
    runs: list[str]


class JobResult(ScheduledJob):
    """The result of a job, which is that of its worst attempt."""

    outcome: Outcome
    reasons: list[str]
    source: str | None
    runs: list[str]
    duration_s: float = stored_as("took_s")
    log: str | None
    output: str = stored_as("text")
    properties: list[tuple[str, object]]
    diagnosis: Diagnosis | None
    cause: str | None
    other_attempts: list[OtherAttempt] = stored_as("other_tries")


class RigResult(ScheduledRig):
    source: str | None
    counts: dict[str, int]  # by outcome
    quarantined: str | None  # the reason


class Cause(Stored):
    """A group of jobs that did not pass for the same reason."""

    id: str
    outcome: Outcome
    message: str = stored_as("words")
    jobs: list[int] = stored_as("tests")
    rigs: list[str]
    notes: list[Note]
    since: str | None  # the campaign run since which it has occurred; None if it is new


class CampaignResults(StoredDocument):
    KIND = "night"

    name: str
    campaign_run: str = stored_as("night")
    started: str
    ended: str | None
    unfinished: str | None  # the reason
    resume_count: int = stored_as("resumed")
    verdict: Verdict
    exit_code: int
    source: str
    labels: dict[str, str]
    counts: dict[str, int]  # by outcome
    rigs: list[RigResult]
    causes: list[Cause]
    flags: list[TrendFlag]
    pruned: list[str]
    remarks: list[str]
    path: str
    jobs: list[JobResult] = stored_as("tests")

    def jobs_of(self, cause: Cause) -> list[JobResult]:
        return [self.jobs[number - 1] for number in cause.jobs]
