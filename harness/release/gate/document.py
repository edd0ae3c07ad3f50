"""The model of `gate.json`, which holds the release gate's decision and its reasons.

A field with a default is either optional, or missing from the decisions of earlier releases.
"""

from datetime import datetime
from typing import Literal, TypeAlias

from pydantic import field_validator

from twinrig.util.stored import Stored, StoredDocument, stored_as

Decision: TypeAlias = Literal["release", "narrower", "rehearsal", "refusal"]
RequirementStatus: TypeAlias = Literal["failed", "incomplete", "passed", "rehearsed", "too few runs", "untested"]


class PolicyFile(Stored):
    """The file given to `--policy`, and whether it is the one that was tested."""

    name: str
    sha256: str
    matches: bool


class Subject(Stored):
    """The identity of what is under release."""

    policy_version: str | None
    policy_fingerprint: str | None
    build: str | None
    asset_id: str | None
    posterior_sha256: str | dict[str, str | None] | None  # by axis, if there are several
    manifest_sha256: str
    window_from: str | None  # the start of the evidence window
    commits: list[str]
    firmware: list[str]
    policy_file: PolicyFile | None = None


class NarrowerLimits(Stored):
    """The reduced limits that the evidence supports."""

    maximum_speed_mps: float | None
    permitted_payload_kg: list[float] | None  # the lowest and the highest
    violation_probability_high: float


class StoredGap(Stored):
    """Missing evidence, and the command that would produce it."""

    what: str
    command: str | None


class NumberedGap(StoredGap):
    question: int | None  # None if it belongs to no question


class Answer(Stored):
    number: int
    question: str
    answered: bool
    source: str | None
    findings: list[str]
    missing: list[StoredGap]
    needs_hardware: list[StoredGap]
    waived: bool


class FailureRate(Stored):
    """The bounds of a 95% confidence interval."""

    low: float
    high: float


class Repeats(Stored):
    """The outcomes of all runs of one scenario from one source."""

    scenario: str
    source: str
    attempts: int
    passed: int
    failed: int
    inconclusive: int = stored_as("undelivered")
    failure_rate: FailureRate
    seeds: int


class RequirementRow(Stored):
    """One row of the traceability matrix."""

    id: str
    text: str
    listed: bool  # false if only runs name it
    status: RequirementStatus
    waived: bool
    source: str | None
    hardware_runs_needed: int
    hardware_runs_passed: int
    without_pass: list[str] = []  # the names of tests
    without_hardware_pass: list[str] = []
    tests: list[Repeats]
    runs: list[str]
    known_issues: list[str]


class Margin(Stored):
    name: str
    margin: float
    unit: str | None


class RunRow(Stored):
    """A run that belongs to the release. `RunEvidence` explains the fields."""

    name: str
    path: str | None
    scenario: str
    rig: str
    seed: int | None
    started: str
    source: str
    verdict: str
    stage: str | None
    requirements: list[str]
    margins: list[Margin]
    failures: list[str]
    excuse: str | None
    integrity_errors: list[str] = stored_as("doubts")
    version: str | None = None
    deviations: list[str] = stored_as("objections", [])
    waived: bool = False
    test_values: list[str] = []


class AnalysisRow(Stored):
    kind: str
    name: str | None
    path: str
    sha256: str
    source: str
    created: str


class Exclusion(Stored):
    """A run or an analysis in the folder that does not count for this release."""

    kind: str
    path: str
    source: str
    reason: str
    failed: bool
    expired: bool = False  # it is excluded for its age
    by_label: bool = False  # it is excluded for a label, which may be mistyped


class WaiverRow(Stored):
    subject: str = stored_as("of")
    author: str
    reason: str
    expires: str
    status: Literal["applied", "unused", "expired"]


class KnownIssueRow(Stored):
    id: str
    summary: str
    requirements: list[str]
    blocking: bool


class OpenRisk(Stored):
    entry: int  # its number in the ledger
    text: str


class Changes(Stored):
    """The previous release's decision, and the differences from it."""

    decided_at: str
    decision: Decision
    source: str
    build: str | None
    differences: list[str]


class InputFile(Stored):
    """A file or a run folder that the gate read."""

    root: Literal["manifest", "runs"]  # the folder to which the path is relative
    path: str


class GateDocument(StoredDocument):
    KIND = "gate"

    rules_version: int = 1
    decision: Decision
    source: str  # the weakest source among the evidence that the decision needs
    narrower: NarrowerLimits | None
    expires: str | None
    missing: list[NumberedGap]
    caveats: list[str] | None = None
    needs_hardware: list[NumberedGap]
    decided_at: str
    profile: str
    subject: Subject
    answers: list[Answer]
    requirements: list[RequirementRow]
    repeats: list[Repeats]
    runs: list[RunRow]
    analyses: list[AnalysisRow]
    excluded: list[Exclusion] = stored_as("set_aside")
    waivers: list[WaiverRow]
    known_issues: list[KnownIssueRow]
    risks: list[OpenRisk]
    changes: Changes | None
    inputs: list[InputFile]

    @field_validator("decided_at")
    @classmethod
    def _check_time(cls, text: str) -> str:
        datetime.fromisoformat(text)
        return text
