"""The schema of a release manifest, which states the authority requested for a policy and the evidence required.

A manifest is JSON. Keys that take a bare number have the unit in their name.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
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
WAIVER_SUBJECTS = ("question", "requirement", "run", "scenario", "test", "entry")

WithdrawalEvent = Literal["unknown_outcome", "new_residual_mode", "posterior_outside_acceptance"]
MAX_VALIDITY_S = 100 * 366 * DAY_S
_SURROGATE_PAIR = re.compile(r"\\\\|(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})", re.IGNORECASE)


def _check_hash(given: str) -> str:
    if not re.fullmatch(rf"[0-9a-f]{{{SHORTEST_HASH},64}}", given.strip().lower()):
        raise ConfigError(f"is {given}; it must be a hash, or at least its first {SHORTEST_HASH} hexadecimal digits.")
    return given.strip().lower()


def _check_version(given: str) -> str:
    if not re.fullmatch(rf".+@[0-9a-f]{{{SHORTEST_HASH}}}", given.strip()):
        raise ConfigError(
            f"is {given}; it must be a scenario's version as the gate prints it, such as hold@0a1b2c3d4e5f."
        )
    return given.strip()


def _read_posteriors(given: object) -> str | dict[str, str]:
    if isinstance(given, dict):
        return {str(axis): _check_hash(str(sha256)) for axis, sha256 in given.items()}
    return _check_hash(str(given))


def _read_date(given: object) -> date:
    try:
        return date.fromisoformat(str(given).strip())
    except ValueError:
        raise ConfigError(f"is {given}; it must be a date, written as YYYY-MM-DD.") from None


Hash = Annotated[str, AfterValidator(_check_hash)]
Posteriors = Annotated[
    str | dict[str, str], PlainValidator(_read_posteriors), WithJsonSchema({"type": ["string", "object"]})
]
Date = Annotated[date, PlainValidator(_read_date), WithJsonSchema({"type": "string", "format": "date"})]


class Waiver(Config):
    """A signed, time-limited exception to one of the release gate's criteria."""

    question: Annotated[Integer, Field(ge=1, le=8)] | None = Field(
        default=None, description="The number of the gate's question that is waived."
    )
    requirement: Label | None = Field(default=None, description="The id of the requirement that is waived.")
    run: Label | None = Field(default=None, description="The folder name of the run that is waived.")
    scenario: Annotated[str, AfterValidator(_check_version)] | None = Field(
        default=None, description="A replaced or retired scenario version, as `NAME@HASH`, whose runs no longer count."
    )
    test: Label | None = Field(
        default=None, description="A test or a file that pytest collected, and that need not run, as the gate names it."
    )
    entry: Annotated[Integer, Field(ge=1)] | None = Field(
        default=None, description="The ledger's number of an analysis whose file no longer exists."
    )
    author: Label = Field(description="The person who grants the waiver.")
    reason: Label = Field(description="The justification for the waiver.")
    expires: Date = Field(description="The last day on which the waiver applies, as `YYYY-MM-DD` in UTC.")

    @model_validator(mode="after")
    def _check_subject(self) -> "Waiver":
        if sum(getattr(self, subject) is not None for subject in WAIVER_SUBJECTS) != 1:
            raise ConfigError(f"must name exactly one of: {', '.join(WAIVER_SUBJECTS)}.")
        return self


class KnownIssue(Config):
    """A known defect that is listed with the release."""

    id: Label = Field(description="The issue's id, such as a ticket number.")
    summary: Label = Field(description="A description in one line.")
    requirements: list[Label] = Field(default=[], description="The ids of the requirements that it affects.")
    blocking: bool = Field(default=False, description="Whether the issue prevents the release.")


class GateConfig(Config):
    """The keys of a manifest that only the release gate reads. All are optional."""

    profile: Literal["transfer", "requirements"] = Field(
        default="transfer", description="The set of criteria that the gate applies."
    )
    scenario: Label | None = Field(
        default=None, description="The scenario to name in suggested commands; the gate never opens it."
    )
    policy_fingerprint: Hash | None = Field(
        default=None,
        description="At least 12 digits of the released policy's fingerprint, from a run's `identities.json`.",
    )
    posterior_sha256: Posteriors | None = Field(
        default=None, description="The SHA-256 of the twin's posterior file, or `{AXIS: HASH}` for several axes."
    )
    build: Label | None = Field(default=None, description="The build under release, as given to `--label build=...`.")
    requirements: Label | None = Field(
        default=None, description="The CSV file of requirements, relative to the manifest."
    )
    hardware_runs: Integer = Field(
        default=1,
        ge=1,
        description="The number of hardware runs needed for a requirement that gives no number of its own.",
    )
    previous: Label | None = Field(
        default=None, description="The previous release's `gate.json`, relative to the manifest, for a list of changes."
    )
    known_issues: list[KnownIssue] = Field(default=[], description="The known defects of this release.")
    waivers: list[Waiver] = Field(default=[], description="The exceptions to the gate's criteria.")


def _read_timestamp(given: object) -> datetime:
    try:
        timestamp = datetime.fromisoformat(str(given).strip())
    except ValueError:
        raise ConfigError(
            f"is {given}, which is not a date. Write it like 2026-03-31 or 2026-03-31T08:00+01:00."
        ) from None
    if not 1970 < timestamp.year < 3000:
        raise ConfigError(f"is {given}, and its year must be from 1971 to 2999.")
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def _read_hours(given: object) -> tuple[int, int]:
    """Return the start and end in seconds from midnight. An end before the start is on the next day."""
    match = re.fullmatch(r"(\d\d?):([0-5]\d)\s*[-\N{EN DASH}]\s*(\d\d?):([0-5]\d)", str(given).strip())
    start_s, end_s = (3600 * int(match[n]) + 60 * int(match[n + 1]) if match else 0 for n in (1, 3))
    if start_s == end_s or start_s >= DAY_S or end_s > DAY_S:
        raise ConfigError(f"is {given}; it must be two different times of day, such as 06:00-22:00.")
    return start_s, end_s


def _check_time_zone(name: str) -> str:
    try:
        _ = name == "UTC" or ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ConfigError(f"is {name}, which is not a known time zone. Write it like Europe/Paris.") from None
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


Timestamp = Annotated[datetime, PlainValidator(_read_timestamp), WithJsonSchema({"type": "string"})]
Hours = Annotated[tuple[int, int], PlainValidator(_read_hours), WithJsonSchema({"type": "string"})]
Interval = Annotated[tuple[Number, Number], AfterValidator(_check_order)]
Range = Annotated[tuple[AnyQuantity, AnyQuantity], AfterValidator(_check_range)]
Period = Annotated[float, Unit("s", above=0, at_most=MAX_VALIDITY_S)]
Positive = Annotated[float, Unit("", above=0)]


class Grant(Config):
    """The limits within which the policy may operate.

    An omitted key sets no limit. The gate and the authority monitor each report the keys that they require.
    """

    zones: list[Label] = Field(default=[], description="The zones in which the policy may operate.")
    permitted_payload_kg: Interval | None = Field(default=None, description="The `[LOWEST, HIGHEST]` payload, in kg.")
    valid_from: Timestamp | None = Field(
        default=None, description="The date of the evidence, from which the grant is valid."
    )
    valid_for: Period | None = Field(default=None, description="How long the grant is valid, such as `90 d`.")
    maximum_speed_mps: Positive | None = Field(
        default=None, description="The limit on commanded and measured speed, in m/s."
    )
    fallback: Label | None = Field(
        default=None, description="The name of the fallback behaviour; `braking` is the built-in stop."
    )
    hours: Hours | None = Field(
        default=None, description="The daily operating hours, such as `06:00-22:00`, which may span midnight."
    )
    time_zone: Annotated[str, AfterValidator(_check_time_zone)] = Field(
        default="UTC", description="The time zone of `hours`, such as `Europe/Paris`."
    )
    maximum_traffic: Annotated[float, Unit("", at_least=0)] | None = Field(
        default=None, description="The highest count that the scenario's `context.traffic` may have."
    )
    envelope: dict[Label, Range] = Field(
        default={}, description="The `[LOW, HIGH]` range of each operating condition, by name."
    )
    commands: dict[Label, Range] = Field(
        default={},
        description="The only commands allowed, each with its `[LOW, HIGH]` range, such as for `wheel.velocity`.",
    )
    rigs: list[Label] = Field(
        default=[], description="The rigs that count as the asset, besides one that is named after `asset_id`."
    )
    devices: dict[Label, Label] = Field(default={}, description="The serial number that each axis's drive must report.")
    policy: dict[str, Any] | None = Field(
        default=None, description="For rehearsals only: the keys of an installed policy, instead of its fingerprint."
    )
    reduce_on: list[WithdrawalEvent] = Field(
        default=[], description="The events of `withdraw_on` that only lower the speed limit to `reduced_speed_mps`."
    )
    reduced_speed_mps: Positive | None = Field(
        default=None, description="The speed limit after an event of `reduce_on`, in m/s."
    )

    def commands_by_axis(self, groups: Mapping[str, Sequence[str]]) -> dict[str, tuple[Quantity, Quantity]]:
        """Return `commands` with each group written out. An axis's own entry replaces its group's."""
        written: dict[str, tuple[Quantity, Quantity]] = {}
        for name in sorted(self.commands, key=lambda name: name.partition(".")[0] not in groups):
            owner, _, field = name.partition(".")
            written |= {f"{axis}.{field}": self.commands[name] for axis in groups.get(owner, [owner])}
        return written

    @property
    def expires(self) -> datetime | None:
        return self.valid_from + timedelta(seconds=self.valid_for) if self.valid_from and self.valid_for else None

    @model_validator(mode="after")
    def _check_reduction(self) -> Self:
        if self.reduce_on and self.reduced_speed_mps is None:
            raise ConfigError("is missing, and reduce_on needs it. Add the reduced speed limit.", "reduced_speed_mps")
        if self.reduced_speed_mps and self.maximum_speed_mps and self.reduced_speed_mps >= self.maximum_speed_mps:
            raise ConfigError("must be less than maximum_speed_mps.", "reduced_speed_mps")
        return self


class Acceptance(Config):
    """The thresholds that the policy's map must meet."""

    posterior_coverage_required: Fraction | None = Field(
        default=None, description="The fraction of the posterior in which the policy must pass its checks."
    )
    minimum_clearance_m: Number | None = Field(
        default=None, description="The clearance, in m, that a check of the map and of the runs must require."
    )
    maximum_violation_probability: Fraction | None = Field(
        default=None, description="The highest acceptable probability that an episode fails a check."
    )


class ClaimedParameter(Config):
    """A claim about the value of one parameter of the real equipment."""

    credible_interval: Interval = Field(description="The claimed `[LOW, HIGH]` interval of the parameter.")


class ManifestConfig(GateConfig):
    """A release manifest. Nearly every key is optional here, so that the gate can list those that are missing."""

    version: FileVersion = Field(description="The version of the file format, which is 1.")
    policy_version: Label | None = Field(default=None, description="Your name for the version of the policy.")
    asset_id: Label | None = Field(default=None, description="Your name for the robot or equipment.")
    twin_model_family: str = Field(default="", description="The kind of model that represents the equipment, in words.")
    intended_use: str = Field(default="", description="The decision that the policy is meant to make, in words.")
    authority: Grant | None = Field(
        default=None, description="The grant: the limits within which the policy may operate."
    )
    withdraw_on: list[WithdrawalEvent] = Field(default=[], description="The events that withdraw the grant.")
    outcome_readback: str = Field(
        default="", description="The condition, on measured signals, that confirms the outcome of an action."
    )
    policy_acceptance: Acceptance = Field(
        default_factory=Acceptance, description="The thresholds that the policy's map must meet."
    )
    evidence_window: Period | None = Field(
        default=None, description="The maximum age of evidence, such as `30 d`; by default, `authority.valid_for`."
    )
    real_posterior: dict[Label, ClaimedParameter] = Field(
        default={}, description="Claimed intervals of parameters by name, which the gate compares with the posterior."
    )

    @model_validator(mode="after")
    def _check_events(self) -> Self:
        for index, event in enumerate(self.authority.reduce_on if self.authority else ()):
            if event not in self.withdraw_on:
                raise ConfigError(
                    f"is {event}, which is not in withdraw_on. Add it there.", "authority", "reduce_on", index
                )
        return self


@dataclass(frozen=True)
class Manifest:
    """A loaded and validated manifest file."""

    document: Document
    keys: ManifestConfig
    sha256: str  # of the file's bytes


def _as_yaml(text: str) -> str:
    """Rewrite JSON so that the YAML parser, which records each key's line, can read it.

    Unlike JSON, YAML allows neither tabs between values nor escaped surrogate pairs.
    """
    return _SURROGATE_PAIR.sub(
        lambda match: json.loads(f'"{match[0]}"') if match[1] else match[0], text.replace("\t", " ")
    )


def load_manifest(given: str | os.PathLike[str]) -> Manifest:
    """Read and validate a manifest file. Raises FileError."""
    document = Document.parse(path := Path(given), _as_yaml(read_text(path, MAX_FILE_BYTES)), is_json=True)
    if not isinstance(document.tree, dict):
        raise FileError(f'{path}:1: has no keys. A manifest starts with {{"version": 1.')
    if foreign_keys := document.tree.keys() & {"axes", "rate", "format"}:
        raise FileError(
            f"{path}:1: has the key {min(foreign_keys)}, so it is not a release manifest, which is needed here."
        )
    return Manifest(document, document.validate(ManifestConfig), hashlib.sha256(path.read_bytes()).hexdigest())
