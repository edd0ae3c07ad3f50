"""The keys of a release manifest that only the gate reads. All are optional."""

import re
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema, model_validator

from twinrig.files.errors import Problem
from twinrig.files.keys import Integer, Keys, Label

SHORTEST_HASH = 12
WAIVER_SUBJECTS = ("question", "requirement", "run", "scenario", "entry")


def _check_hash(given: str) -> str:
    if not re.fullmatch(rf"[0-9a-f]{{{SHORTEST_HASH},64}}", given.strip().lower()):
        raise Problem(f"is {given}; it must be a hash, or at least its first {SHORTEST_HASH} hexadecimal digits.")
    return given.strip().lower()


def _check_version(given: str) -> str:
    if not re.fullmatch(rf".+@[0-9a-f]{{{SHORTEST_HASH}}}", given.strip()):
        raise Problem(f"is {given}; it must be a scenario's version as the gate gives it, such as hold@0a1b2c3d4e5f.")
    return given.strip()


def _read_posteriors(given: Any) -> str | dict[str, str]:
    if isinstance(given, dict):
        return {str(axis): _check_hash(str(sha256)) for axis, sha256 in given.items()}
    return _check_hash(str(given))


def _read_day(given: Any) -> date:
    try:
        return date.fromisoformat(str(given).strip())
    except ValueError:
        raise Problem(f"is {given}; it must be a day, written as YYYY-MM-DD.") from None


Hash = Annotated[str, AfterValidator(_check_hash)]
Posteriors = Annotated[
    str | dict[str, str], PlainValidator(_read_posteriors), WithJsonSchema({"type": ["string", "object"]})
]
Day = Annotated[date, PlainValidator(_read_day), WithJsonSchema({"type": "string", "format": "date"})]


class Waiver(Keys):
    question: Annotated[Integer, Field(ge=1, le=8)] | None = None
    requirement: Label | None = None
    run: Label | None = None  # the name of a run's folder
    scenario: Annotated[str, AfterValidator(_check_version)] | None = None  # a version that another has replaced
    entry: Annotated[Integer, Field(ge=1)] | None = None  # of the ledger, for an analysis that is gone
    author: Label
    reason: Label
    expires: Day  # the last day on which it holds, in UTC

    @model_validator(mode="after")
    def _check_subject(self) -> "Waiver":
        if sum(getattr(self, subject) is not None for subject in WAIVER_SUBJECTS) != 1:
            raise Problem(f"must name exactly one of: {', '.join(WAIVER_SUBJECTS)}.")
        return self


class KnownIssue(Keys):
    id: Label
    summary: Label
    requirements: list[Label] = []
    blocking: bool = False


class GateKeys(Keys):
    profile: Literal["transfer", "requirements"] = "transfer"
    scenario: Label | None = None  # for the commands that a refusal suggests; the gate never opens it
    policy_fingerprint: Hash | None = None  # as in a run's identities.json
    posterior_sha256: Posteriors | None = None  # of the twin's posterior file, or of each axis's
    build: Label | None = None  # as given to `--label build=...`
    requirements: Label | None = None  # a CSV file, relative to the manifest
    hardware_runs: Annotated[Integer, Field(ge=1)] = 1  # for a requirement that gives no number of its own
    previous: Label | None = None  # the gate.json of the last release, relative to the manifest
    known_issues: list[KnownIssue] = []
    waivers: list[Waiver] = []
