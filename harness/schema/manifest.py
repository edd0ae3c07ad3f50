"""A release manifest: the authority that is asked for a policy. It is JSON, and its keys carry their units.

The keys of a release manifest that only the gate reads. All are optional.
"""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema, model_validator

from twinrig.config.document import MAX_FILE_BYTES, Document
from twinrig.config.fields import AnyQuantity, Config, FileVersion, Fraction, Integer, Label, Number, Unit
from twinrig.config.units import DAY_S, Quantity
from twinrig.util.errors import ConfigError, FileError
from twinrig.util.text import read_text

SHORTEST_HASH = 12
WAIVER_SUBJECTS = ("question", "requirement", "run", "scenario", "entry")

WithdrawalEvent = Literal["unknown_outcome", "new_residual_mode", "posterior_outside_acceptance"]
MAX_VALIDITY_S = 100 * 366 * DAY_S
_ESCAPE = re.compile(r"\\\\|(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})", re.IGNORECASE)


def _check_hash(given: str) -> str:
    if not re.fullmatch(rf"[0-9a-f]{{{SHORTEST_HASH},64}}", given.strip().lower()):
        raise ConfigError(f"is {given}; it must be a hash, or at least its first {SHORTEST_HASH} hexadecimal digits.")
    return given.strip().lower()


def _check_version(given: str) -> str:
    if not re.fullmatch(rf".+@[0-9a-f]{{{SHORTEST_HASH}}}", given.strip()):
        raise ConfigError(
            f"is {given}; it must be a scenario's version as the gate gives it, such as hold@0a1b2c3d4e5f."
        )
    return given.strip()


def _read_posteriors(given: Any) -> str | dict[str, str]:
    if isinstance(given, dict):
        return {str(axis): _check_hash(str(sha256)) for axis, sha256 in given.items()}
    return _check_hash(str(given))


def _read_day(given: Any) -> date:
    try:
        return date.fromisoformat(str(given).strip())
    except ValueError:
        raise ConfigError(f"is {given}; it must be a day, written as YYYY-MM-DD.") from None


Hash = Annotated[str, AfterValidator(_check_hash)]
Posteriors = Annotated[
    str | dict[str, str], PlainValidator(_read_posteriors), WithJsonSchema({"type": ["string", "object"]})
]
Day = Annotated[date, PlainValidator(_read_day), WithJsonSchema({"type": "string", "format": "date"})]


class Waiver(Config):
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
            raise ConfigError(f"must name exactly one of: {', '.join(WAIVER_SUBJECTS)}.")
        return self


class KnownIssue(Config):
    id: Label
    summary: Label
    requirements: list[Label] = []
    blocking: bool = False


class GateConfig(Config):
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


def _read_moment(given: Any) -> datetime:
    try:
        moment = datetime.fromisoformat(str(given).strip())
    except ValueError:
        raise ConfigError(
            f"is {given}, which is not a date. Write, say, 2026-03-31 or 2026-03-31T08:00+01:00."
        ) from None
    if not 1970 < moment.year < 3000:
        raise ConfigError(f"is {given}, and its year must be from 1971 to 2999.")
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _read_hours(given: Any) -> tuple[int, int]:
    found = re.fullmatch(r"(\d\d?):([0-5]\d)\s*[-\N{EN DASH}]\s*(\d\d?):([0-5]\d)", str(given).strip())
    start_s, end_s = (3600 * int(found[n]) + 60 * int(found[n + 1]) if found else 0 for n in (1, 3))
    if start_s == end_s or start_s >= DAY_S or end_s > DAY_S:
        raise ConfigError(f"is {given}; it must be two different times of day, such as 06:00-22:00.")
    return start_s, end_s


def _check_time_zone(name: str) -> str:
    try:
        _ = name == "UTC" or ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ConfigError(f"is {name}, which is not a time zone here. Write, say, Europe/Paris or UTC.") from None
    return name


def _check_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ConfigError("must be [lower, higher]. Swap them.")
    return bounds


def _check_range(bounds: tuple[Quantity, Quantity]) -> tuple[Quantity, Quantity]:
    if bounds[0].dimension != bounds[1].dimension:
        raise ConfigError(f"runs from {bounds[0].text} to {bounds[1].text}. Give both ends the same kind of unit.")
    _check_order((bounds[0].value, bounds[1].value))
    return bounds


Moment = Annotated[datetime, PlainValidator(_read_moment), WithJsonSchema({"type": "string"})]
Hours = Annotated[tuple[int, int], PlainValidator(_read_hours), WithJsonSchema({"type": "string"})]
Interval = Annotated[tuple[Number, Number], AfterValidator(_check_order)]
Range = Annotated[tuple[AnyQuantity, AnyQuantity], AfterValidator(_check_range)]
Period = Annotated[float, Unit("s", above=0, at_most=MAX_VALIDITY_S)]
Positive = Annotated[float, Unit("", above=0)]


class Grant(Config):
    """What is left out is not limited. The gate and the kernel each say what they cannot do without."""

    zones: list[Label] = []
    permitted_payload_kg: Interval | None = None
    valid_from: Moment | None = None  # the date of the evidence
    valid_for: Period | None = None
    maximum_speed_mps: Positive | None = None
    fallback: Label | None = None
    hours: Hours | None = None  # seconds from midnight; an end before the start is on the next day
    time_zone: Annotated[str, AfterValidator(_check_time_zone)] = "UTC"
    maximum_traffic: Annotated[float, Unit("", at_least=0)] | None = None
    envelope: dict[Label, Range] = {}
    commands: dict[Label, Range] = {}  # such as wheel.velocity
    rigs: list[Label] = []  # those that are the asset, besides one that is named after it
    devices: dict[Label, Label] = {}  # the serial number that each axis must give
    policy: dict[str, Any] | None = None  # for rehearsals: a shipped policy's keys, in place of its fingerprint
    reduce_on: list[WithdrawalEvent] = []  # those of `withdraw_on` that only lower the ceiling
    reduced_speed_mps: Positive | None = None

    @property
    def expires(self) -> datetime | None:
        return self.valid_from + timedelta(seconds=self.valid_for) if self.valid_from and self.valid_for else None

    @model_validator(mode="after")
    def _check_reduction(self) -> Self:
        if self.reduce_on and self.reduced_speed_mps is None:
            raise ConfigError("is missing, and reduce_on needs it. Add the lower ceiling.", "reduced_speed_mps")
        if self.reduced_speed_mps and self.maximum_speed_mps and self.reduced_speed_mps >= self.maximum_speed_mps:
            raise ConfigError("must be less than maximum_speed_mps.", "reduced_speed_mps")
        return self


class Acceptance(Config):
    posterior_coverage_required: Fraction | None = None
    minimum_clearance_m: Number | None = None
    maximum_violation_probability: Fraction | None = None


class Claimed(Config):
    credible_interval: Interval


class ManifestConfig(GateConfig):
    """Nearly all is optional, so that the gate can name what is missing in its refusal."""

    version: FileVersion
    policy_version: Label | None = None
    asset_id: Label | None = None
    twin_model_family: str = ""
    intended_use: str = ""
    authority: Grant | None = None
    withdraw_on: list[WithdrawalEvent] = []
    outcome_readback: str = ""
    policy_acceptance: Acceptance = Field(default_factory=Acceptance)
    evidence_window: Period | None = None
    real_posterior: dict[Label, Claimed] = {}

    @model_validator(mode="after")
    def _check_events(self) -> Self:
        for index, event in enumerate(self.authority.reduce_on if self.authority else ()):
            if event not in self.withdraw_on:
                raise ConfigError(
                    f"is {event}, which withdraw_on lacks. Add it there.", "authority", "reduce_on", index
                )
        return self


@dataclass(frozen=True)
class Manifest:
    document: Document
    keys: ManifestConfig
    sha256: str  # of the file's bytes


def _as_yaml(text: str) -> str:
    """Read as YAML, each key keeps its line. But JSON alone has tabs between values, and escapes in two halves."""
    return _ESCAPE.sub(lambda found: json.loads(f'"{found[0]}"') if found[1] else found[0], text.replace("\t", " "))


def load_manifest(given: str | os.PathLike[str]) -> Manifest:
    """Raises FileError."""
    document = Document.parse(path := Path(given), _as_yaml(read_text(path, MAX_FILE_BYTES)))
    if not isinstance(document.tree, dict):
        raise FileError(f'{path}:1: holds no keys. A manifest starts with {{"version": 1.')
    if found := document.tree.keys() & {"axes", "rate", "format"}:
        raise FileError(f"{path}:1: has the key {min(found)}, so it is not a release manifest, which is needed here.")
    return Manifest(document, document.validate(ManifestConfig), hashlib.sha256(path.read_bytes()).hexdigest())
