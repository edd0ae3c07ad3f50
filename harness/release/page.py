"""The report for a release review. It is the same wherever manifest and runs are moved.

The runs that a gate counted, gathered into the tables of its report.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import UndefinedError
from markupsafe import Markup

from twinrig.analysis import summary
from twinrig.analysis.run import open_run
from twinrig.record.result import CheckResult, FaultResult, MeasurementResult, RunResult
from twinrig.release.gate.answer import is_same, strength
from twinrig.release.gate.run_evidence import DAMAGE, RunEvidence
from twinrig.release.gate.summary import describe_narrower, describe_subject
from twinrig.report.plots import Plots
from twinrig.report.rendering import render, write_html
from twinrig.report.run_page import grant_facts
from twinrig.schema.manifest import load_manifest
from twinrig.util.documents import read_stored, sha256_of

Item = Mapping[str, Any]
Named = tuple[str, str, Item]  # with its group's name and detail

_PLOTTED_POINTS = 100_000
_MEANINGS = {
    "release": "The evidence supports the release that was asked for.",
    "narrower": "The evidence supports less than was asked for.",
    "rehearsal": "This is not a release, since evidence from hardware is lacking.",
    "refusal": "The evidence does not support a release.",
}


@dataclass(frozen=True)
class Group:
    """One thing, such as a check, in each run that has it. Sources are never pooled."""

    source: str
    name: str
    detail: str  # what sets it apart from others of that name, such as its rig
    members: list[tuple[RunEvidence, Item]]

    @property
    def items(self) -> list[Item]:
        return [item for _, item in self.members]

    def known(self, key: str) -> list[float]:
        return sorted(item[key] for item in self.items if item.get(key) is not None)

    def median(self, key: str) -> float | None:
        return statistics.median(values) if (values := self.known(key)) else None

    def most(self, key: str) -> float | None:
        return max(self.known(key), default=None)

    @property
    def by_dose(self) -> list[FaultResult]:
        faults = map(FaultResult.model_validate, self.items)
        return sorted(faults, key=lambda fault: (abs(fault.level.injected) if fault.level else 0.0, fault.applied))

    @property
    def closest(self) -> tuple[RunEvidence, Item]:
        return min(self.members, key=lambda member: member[1]["margin"])


class Evidence:
    def __init__(self, gate: Item, runs_dir: Path) -> None:
        """Each run is judged again, as the gate judged it. One that the gate doubts gives no figure."""
        self.attempts = []
        for run in (run for run in gate["runs"] if run["path"] is not None and not run["doubts"]):
            attempt = RunEvidence.from_folder(runs_dir / run["path"], run["path"])
            attempt.excuse = run["excuse"]
            attempt.count_as(run["source"])
            attempt.record = None  # hundreds of them would not fit in memory
            self.attempts += [] if attempt.doubts else [attempt]
        policy = gate["subject"]["policy_fingerprint"]
        self.shadows = [attempt for attempt in self.attempts if attempt.shadowed_policy]
        self.pilots = [attempt for attempt in self.attempts if attempt.authority]
        # In a shadow run the margins are the incumbent's.
        self.driven = [run for run in self.attempts if not policy or is_same(policy, _driver_of(run))]

    def margins(self, excused: bool = False) -> list[Group]:
        """A failure that is excused would hide the margins of the rest."""
        return _grouped([run for run in self.driven if bool(run.failures and run.excuse) == excused], _margins_of)

    def doses(self) -> list[Group]:
        return _grouped(self.driven, lambda run: ((fault["name"], run["scenario"], fault) for fault in run["faults"]))

    def effects(self) -> list[Group]:
        return _grouped(self.driven, lambda run: ((e["name"], e["postcondition"], e) for e in run.get("effects", [])))

    def timings(self) -> list[Group]:
        return _grouped(self.attempts, lambda run: [(run["timing"]["clock"], run["rig"], run["timing"])])

    def twin_gaps(self) -> list[Group]:
        return _grouped(self.attempts, _gaps_of)

    def notes(self) -> list[Group]:
        return _grouped(self.attempts, lambda run: ((note, "", run) for note in run["notes"]))

    def devices(self) -> list[tuple[str, ...]]:
        found = {
            (run.result["rig"], axis, run.result["sources"].get(axis, run.source), *_plate_of(device))
            for run in self.attempts
            for axis, device in (run.identities.get("devices") or {}).items()
        }
        return sorted(found)

    def closest_call(self) -> tuple[RunEvidence, Item] | None:
        groups = [group for group in self.margins() if "worst_at_s" in group.closest[1]]
        return min(groups, key=_comfort).closest if groups else None


def _plate_of(device: Item) -> list[str]:
    return [str(device.get(key) or "") for key in ("model", "firmware", "serial_number")]


def _driver_of(attempt: RunEvidence) -> Any:
    return attempt.identities.get("policy_fingerprint")


def _comfort(group: Group) -> tuple[bool, int, bool, float]:
    """Checks differ in their units, so a margin is measured against its own check's widest. One with no unit is
    mostly a flag, whose margin says little."""
    check, widest = group.closest[1], max(map(abs, group.known("margin")))
    return not check["broken"], -strength(group.source), not check["unit"], check["margin"] / (widest or 1.0)


def _margins_of(result: Item) -> Iterator[Named]:
    for check in result["checks"]:
        if check["margin"] is not None and not check.get("vacuous"):
            yield check["name"], summary.describe_check(CheckResult.model_validate(check)), check
    for taken in result["measurements"]:
        if taken["margin"] is not None and not taken.get("vacuous"):
            typed = MeasurementResult.model_validate(taken)
            yield taken["name"], f"{summary.describe_measurement(typed)}; {summary.describe_limits(typed)}", taken


def _gaps_of(result: Item) -> Iterator[Named]:
    for signal, residual in result["residuals"].items():
        if result["sources"][signal.partition(".")[0]] != "simulated":
            yield signal, result["rig"], residual


def _grouped(attempts: Sequence[RunEvidence], named: Callable[[Item], Iterable[Named]]) -> list[Group]:
    """The strongest source first."""
    members = defaultdict(list)
    for attempt in attempts:
        for name, detail, item in named(attempt.result):
            members[attempt.source, name, detail].append((attempt, item))
    return sorted((Group(*key, found) for key, found in members.items()), key=lambda group: -strength(group.source))


def write_release_report(gate: Mapping[str, Any], manifest_path: Path, runs_dir: Path, out_path: Path) -> Path:
    """`gate` is what `decide` gave for this manifest and these runs. Raises FileError."""
    manifest, evidence = load_manifest(manifest_path), Evidence(gate, runs_dir)
    name = describe_subject(gate["subject"]) or manifest_path.name
    body = render(
        "release.html",
        gate=gate,
        name=name,
        meaning=_MEANINGS[gate["decision"]],
        narrower=gate["narrower"] and describe_narrower(gate["narrower"]),
        keys=manifest.keys,
        grant=list(
            grant_facts({"withdraw_on": manifest.keys.withdraw_on, **(manifest.document.tree.get("authority") or {})})
        ),
        evidence=evidence,
        summary=summary,
        closest=_closest_call(evidence, runs_dir),
        analyses=_analyses(gate, runs_dir),
    )
    return write_html(out_path, f"{gate['decision'].upper()} ({gate['source']})  {name}", body)


def _closest_call(evidence: Evidence, runs_dir: Path) -> dict[str, Any] | None:
    if not (found := evidence.closest_call()):
        return None
    attempt, check = found
    run = open_run(runs_dir / str(attempt.path))
    run.evaluation = RunResult.model_validate(attempt.result)
    return {"attempt": attempt, "check": CheckResult.model_validate(check), "plots": Plots(run, _PLOTTED_POINTS)}


def _analyses(gate: Mapping[str, Any], runs_dir: Path) -> dict[str, list[Markup]]:
    """By kind, oldest first. A refusal over a damaged document must still get its report."""
    parts: dict[str, list[Markup]] = {}
    for analysis in gate["analyses"]:
        path, kind = runs_dir / analysis["path"], analysis["kind"]
        try:
            document = read_stored(path, kind) if sha256_of(path) == analysis["sha256"] else None
            part = render("release_analysis.html", analysis=analysis, document=document)
        except (*DAMAGE, UndefinedError):
            part = render("release_analysis.html", analysis=analysis, document=None)
        parts.setdefault(kind, []).append(part)
    return parts
