"""Groups the results of the runs that the gate counted into the tables of the release report."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from twinrig.analysis import summary
from twinrig.record.identities import RunIdentities
from twinrig.record.result import (
    CheckResult,
    EffectAttempt,
    FaultResult,
    MeasurementResult,
    Residual,
    RunResult,
    Timing,
)
from twinrig.release.gate.answer import SIMULATED, hash_matches, strength
from twinrig.release.gate.document import GateDocument
from twinrig.release.gate.run_evidence import RunEvidence

_Item = TypeVar("_Item")
_Judged: TypeAlias = CheckResult | MeasurementResult


class ReportedRun(NamedTuple):
    """A run without its raw record, since hundreds of records would not fit in memory."""

    path: str
    source: str  # as the gate counted it
    has_excused_failure: bool
    result: RunResult
    identities: RunIdentities


@dataclass(frozen=True)
class Group(Generic[_Item]):
    """One item, such as a check, in all the runs of one source that have it."""

    source: str
    name: str
    detail: str  # distinguishes groups of the same name, for example by their rig
    members: list[tuple[ReportedRun, _Item]]

    @property
    def items(self) -> list[_Item]:
        return [item for _, item in self.members]

    def values(self, field: str) -> list[float]:
        """Return the known values of one numeric field, in ascending order."""
        return sorted(value for item in self.items if (value := getattr(item, field)) is not None)

    def median(self, field: str) -> float | None:
        return statistics.median(values) if (values := self.values(field)) else None

    def maximum(self, field: str) -> float | None:
        return max(self.values(field), default=None)

    def lowest(self, field: str) -> tuple[ReportedRun, _Item]:
        """Return the member with the lowest value of a field that all members have."""
        return min(self.members, key=lambda member: getattr(member[1], field))


class RunTables:
    def __init__(self, gate: GateDocument, runs_dir: Path) -> None:
        """Judge each run again from its raw record. A run with an integrity error contributes no figures."""
        self.runs = []
        for row in gate.runs:
            if row.path is None or row.integrity_errors:
                continue
            run = RunEvidence.from_folder(runs_dir / row.path, row.path)
            if run.result and not run.integrity_errors:
                is_excused = bool(run.failures and row.excuse)
                self.runs.append(ReportedRun(row.path, row.source, is_excused, run.result, run.identities))
        self.shadows = [run for run in self.runs if run.result.shadow]
        self.pilots = [run for run in self.runs if run.result.authority]
        # The margins of a shadow run belong to the policy that was in control.
        policy = gate.subject.policy_fingerprint
        self.driven = [
            run for run in self.runs if not policy or hash_matches(policy, run.identities.policy_fingerprint)
        ]

    def margins(self, excused: bool = False) -> list[Group[_Judged]]:
        """Group the margins. Runs with an excused failure are kept apart, since they would hide the others."""
        return _group([run for run in self.driven if run.has_excused_failure == excused], _margins_of)

    def faults(self) -> list[Group[FaultResult]]:
        """Group the faults, each with its lowest injected level first."""
        groups = _group(self.driven, lambda result: ((one.name, result.scenario, one) for one in result.faults))
        for group in groups:
            group.members.sort(key=lambda member: _injected_level(member[1]))
        return groups

    def effects(self) -> list[Group[EffectAttempt]]:
        return _group(
            self.driven, lambda result: ((one.name, one.shown("postcondition"), one) for one in result.effects)
        )

    def timings(self) -> list[Group[Timing]]:
        return _group(self.runs, lambda result: [(result.timing.clock, result.rig, result.timing)])

    def residuals(self) -> list[Group[Residual]]:
        return _group(self.runs, _residuals_of)

    def notes(self) -> list[Group[str]]:
        return _group(self.runs, lambda result: ((note, "", note) for note in result.notes))

    def devices(self) -> list[tuple[str, ...]]:
        """Return the rig, axis, source, model, firmware and serial number of each device."""
        rows = set()
        for run in self.runs:
            for axis, device in run.identities.devices.items():
                identity = (device.model or "", device.firmware or "", device.serial_number or "")
                rows.add((run.result.rig, axis, run.result.sources.get(axis, run.source), *identity))
        return sorted(rows)

    def smallest_margin(self) -> tuple[ReportedRun, CheckResult] | None:
        """Return the check that failed or came closest to failing, with its run."""
        ranked = []
        for group in self.margins():
            run, check = group.lowest("margin")
            if isinstance(check, CheckResult):
                # Checks have different units, so each margin is scaled by the largest of the same check. A check
                # without a unit is usually a flag, whose margin says little.
                scaled = group.values("margin")[0] / (max(map(abs, group.values("margin"))) or 1.0)
                ranked.append(((not check.failed, -strength(group.source), not check.unit, scaled), (run, check)))
        return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _injected_level(fault: FaultResult) -> tuple[float, int]:
    return abs(fault.level.injected) if fault.level else 0.0, fault.applied


def _margins_of(result: RunResult) -> Iterator[tuple[str, str, _Judged]]:
    for check in result.checks:
        if check.margin is not None and not check.vacuous:
            yield check.name, summary.describe_check(check), check
    for one in result.measurements:
        if one.margin is not None and not one.vacuous:
            yield one.name, f"{summary.describe_measurement(one)}; {summary.describe_limits(one)}", one


def _residuals_of(result: RunResult) -> Iterator[tuple[str, str, Residual]]:
    for signal, residual in result.residuals.items():
        if result.sources[signal.partition(".")[0]] != SIMULATED:
            yield signal, result.rig, residual


def _group(
    runs: Sequence[ReportedRun], items_of: Callable[[RunResult], Iterable[tuple[str, str, _Item]]]
) -> list[Group[_Item]]:
    """Group items by source, name and detail, with the strongest source first."""
    members = defaultdict(list)
    for run in runs:
        for name, detail, item in items_of(run.result):
            members[run.source, name, detail].append((run, item))
    return sorted((Group(*key, found) for key, found in members.items()), key=lambda group: -strength(group.source))
