"""The runs that a gate counted, gathered into the tables of its report."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinrig.evidence import summary
from twinrig.evidence.gate.answer import is_same, strength
from twinrig.evidence.gate.attempts import Attempt

Item = Mapping[str, Any]
Named = tuple[str, str, Item]  # with its group's name and detail


@dataclass(frozen=True)
class Group:
    """One thing, such as a check, in each run that has it. Sources are never pooled."""

    source: str
    name: str
    detail: str  # what sets it apart from others of that name, such as its rig
    members: list[tuple[Attempt, Item]]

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
    def by_dose(self) -> list[Item]:
        return sorted(
            self.items, key=lambda fault: (abs((fault.get("dose") or {}).get("delivered", 0)), fault["applied"])
        )

    @property
    def closest(self) -> tuple[Attempt, Item]:
        return min(self.members, key=lambda member: member[1]["margin"])


class Evidence:
    def __init__(self, gate: Item, runs_dir: Path) -> None:
        """Each run is judged again, as the gate judged it. One that the gate doubts gives no figure."""
        self.attempts = []
        for run in (run for run in gate["runs"] if run["path"] is not None and not run["doubts"]):
            attempt = Attempt.from_folder(runs_dir / run["path"], run["path"])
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

    def closest_call(self) -> tuple[Attempt, Item] | None:
        groups = [group for group in self.margins() if "worst_at_s" in group.closest[1]]
        return min(groups, key=_comfort).closest if groups else None


def _plate_of(device: Item) -> list[str]:
    return [str(device.get(key) or "") for key in ("model", "firmware", "serial_number")]


def _driver_of(attempt: Attempt) -> Any:
    return attempt.identities.get("policy_fingerprint")


def _comfort(group: Group) -> tuple[bool, int, bool, float]:
    """Checks differ in their units, so a margin is measured against its own check's widest. One with no unit is
    mostly a flag, whose margin says little."""
    check, widest = group.closest[1], max(map(abs, group.known("margin")))
    return not check["broken"], -strength(group.source), not check["unit"], check["margin"] / (widest or 1.0)


def _margins_of(result: Item) -> Iterator[Named]:
    for check in result["checks"]:
        if check["margin"] is not None and not check.get("vacuous"):
            yield check["name"], summary.describe_check(check), check
    for taken in result["measurements"]:
        if taken["margin"] is not None and not taken.get("vacuous"):
            yield taken["name"], f"{summary.describe_measurement(taken)}; {summary.describe_limits(taken)}", taken


def _gaps_of(result: Item) -> Iterator[Named]:
    for signal, residual in result["residuals"].items():
        if result["sources"][signal.partition(".")[0]] != "simulated":
            yield signal, result["rig"], residual


def _grouped(attempts: Sequence[Attempt], named: Callable[[Item], Iterable[Named]]) -> list[Group]:
    """The strongest source first."""
    members = defaultdict(list)
    for attempt in attempts:
        for name, detail, item in named(attempt.result):
            members[attempt.source, name, detail].append((attempt, item))
    return sorted((Group(*key, found) for key, found in members.items()), key=lambda group: -strength(group.source))
