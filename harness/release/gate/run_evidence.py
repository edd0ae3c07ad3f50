"""A run as the gate sees it: judged afresh from its raw record, or known only from the ledger."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from twinrig.analysis.judge.verdict import failures_of, judge
from twinrig.analysis.recordings import machine_trips, recording_sha256
from twinrig.record.reader import IDENTITIES_FILE, RESULT_FILE, RunFolder, read_json
from twinrig.record.result import RunResult
from twinrig.record.verdict import RULES_VERSION, Verdict
from twinrig.release.gate.answer import short
from twinrig.sdk.fingerprint import digest_of
from twinrig.util.errors import FileError

# What reading a damaged record or document can raise.
DAMAGE = (FileError, OSError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
_BLANK: dict[str, Any] = {
    **dict.fromkeys(("scenario", "rig"), "unknown"),
    **{key: [] for key in ("requirements", "checks", "measurements", "reasons")},
    **{"labels": {}, "seed": None, "started": "", "source": "simulated", "verdict": Verdict.ABORTED.value},
}


def moment_of(text: Any) -> datetime | None:
    try:
        moment = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return None
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


@dataclass
class RunEvidence:
    name: str
    path: str | None  # from the runs folder; None if only the ledger has it
    result: dict[str, Any]
    identities: dict[str, Any]  # empty where they cannot be believed
    record: RunFolder | None = None
    doubts: list[str] = field(default_factory=list)  # why its record cannot be trusted
    failures: list[str] = field(default_factory=list)  # what it proved wrong, whatever its verdict
    excuse: str | None = None  # why those do not stand against the release
    objections: list[str] = field(default_factory=list)  # why it is not the test that the release needs
    is_waived: bool = False  # a waiver accepts it despite the objections
    is_replaced: bool = False  # a waiver says that this version of its scenario is replaced or retired
    was_foreseen: bool = False  # it is a map's candidate, and failed as the map predicted

    @classmethod
    def from_folder(cls, folder: Path, path: str) -> "RunEvidence":
        try:
            record = RunFolder.read(folder)
            result = judge(record)
            attempt = cls(folder.name, path, result.to_json(), read_json(folder / IDENTITIES_FILE) or {}, record)
            attempt.failures = list(_recorded_failures(record, result))
            if record.plan.is_missing or not attempt.identities:
                attempt.doubts.append("its plan or its identities are gone")
                attempt.identities = {}
            attempt.hold_against(read_json(folder / RESULT_FILE), RESULT_FILE)
        except DAMAGE as error:
            words = str(error).replace(str(folder), path)
            return cls(folder.name, path, dict(_BLANK), {}, doubts=[f"its record cannot be judged: {words}"])
        return attempt

    @classmethod
    def from_ledger(cls, name: str, body: Mapping[str, Any]) -> "RunEvidence":
        result = _BLANK | dict(body)
        doubts = [f"the ledger has it (as {result['verdict']}), but its folder is gone"]
        return cls(name, None, result, dict(body), doubts=doubts, failures=_stated_failures(result))

    def hold_against(self, account: Mapping[str, Any] | None, whose: str) -> None:
        """Another account of the run can make it worse than its raw record says, and never better."""
        if not account or account.get("verdict") == self.verdict:
            return
        if account.get("verdict") == Verdict.ABORTED and not account.get("stop", {}).get("confirmed"):
            # As written at the start: the run died before its verdict was stored.
            self.result = self.result | {"verdict": Verdict.ABORTED.value}
            return
        if account.get("rules_version", 1) >= RULES_VERSION:
            self.doubts.append(f"{whose} says {account.get('verdict')}, but its raw record gives {self.verdict}")
        elif self.verdict == Verdict.PASS:  # earlier rules may differ from these, and the worse verdict stands
            self.result = self.result | {"verdict": account.get("verdict")}
        self.failures = self.failures or _stated_failures(_BLANK | dict(account))

    @property
    def verdict(self) -> str:
        return str(self.result["verdict"])

    @property
    def source(self) -> str:
        return str(self.result["source"])

    @property
    def served_drives(self) -> list[str]:
        """They were emulated, though the run is `hardware` if its controller was."""
        return self.record.plan.axes_with_role("served") if self.record else []

    def count_as(self, source: str) -> None:
        self.result = self.result | {"source": source}

    @property
    def is_valid(self) -> bool:
        """Whether the test that the release needs took place, whatever its outcome."""
        is_accepted = (self.is_waived or not self.objections) and not self.is_replaced
        return self.verdict in (Verdict.PASS, Verdict.FAIL) and not self.doubts and is_accepted

    @property
    def passed(self) -> bool:
        return self.is_valid and self.verdict == Verdict.PASS and not self.failures

    @property
    def definition(self) -> dict[str, Any]:
        return dict(self.result.get("definition") or {})

    @property
    def version(self) -> str | None:
        """The name of its scenario's version, which covers the scenario's text and the files that it names."""
        if not self.definition or self.definition["overrides"]:
            return None
        digest = digest_of([self.definition["sha256"], self.definition["files_sha256"]])
        return f"{self.result['scenario']}@{short(digest)}"

    @property
    def started(self) -> datetime | None:
        return moment_of(self.result["started"])

    @property
    def authority(self) -> dict[str, Any]:
        return dict(self.result.get("authority") or {})

    @property
    def asset(self) -> str | None:
        return self.authority.get("asset_id") or self.result["labels"].get("asset") or None

    @property
    def shadowed_policy(self) -> str | None:
        return (self.result.get("shadow") or {}).get("candidate_fingerprint")

    @cached_property
    def recording_sha256(self) -> str | None:
        """As an analysis that read this run gives it among its `data`."""
        return recording_sha256(self.record.path) if self.record else None

    @property
    def title(self) -> str:
        return f"{self.name} ({self.source})"

    def stored(self) -> dict[str, Any]:
        judged = [check for check in self.result["checks"] if check.get("margin") is not None]
        return {
            "name": self.name,
            "path": self.path,
            **{key: self.result[key] for key in ("scenario", "rig", "seed", "started", "source", "verdict")},
            "stage": self.authority.get("stage") or ("shadow" if self.shadowed_policy else None),
            "requirements": self.result["requirements"],
            "margins": [{key: check.get(key) for key in ("name", "margin", "unit")} for check in judged],
            "failures": self.failures,
            "excuse": self.excuse,
            "doubts": self.doubts,
            "version": self.version,
            "objections": self.objections,
            "waived": self.is_waived,
            "test_values": self.definition.get("test_values", []),
        }


def _recorded_failures(record: RunFolder, result: RunResult) -> Iterator[str]:
    """Yield what broke in the run. That stands even if the run was invalid or aborted."""
    yield from (message for _, message in failures_of(record, result))
    yield from machine_trips(record)
    yield from _unconfirmed_stops(result.to_json())


def _stated_failures(result: Mapping[str, Any]) -> list[str]:
    """Return the failures in a stored result, whose raw record may be gone."""
    if result["verdict"] == Verdict.FAIL:
        return list(result["reasons"]) or ["it failed"]
    found = [f"the check {check['name']} broke" for check in result["checks"] if check.get("broken")]
    return found + _unconfirmed_stops(result)


def _unconfirmed_stops(result: Mapping[str, Any]) -> list[str]:
    stops = (result.get("stop") or {}).get("axes", {})
    return [f"the stop of {axis} was not confirmed" for axis, stop in stops.items() if not stop["confirmed"]]
