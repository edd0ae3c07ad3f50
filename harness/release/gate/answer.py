"""The result of one of the gate's criteria, and the ranking of evidence sources."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from twinrig.release.gate.document import Answer, NumberedGap, StoredGap
from twinrig.schema.manifest import SHORTEST_HASH

SIMULATED, EMULATED, IMPORTED, HARDWARE = "simulated", "emulated", "imported", "hardware"
SOURCES = (SIMULATED, EMULATED, IMPORTED, HARDWARE)  # weakest first


def strength(source: str) -> int:
    return SOURCES.index(source) if source in SOURCES else 0


def strongest(sources: Iterable[str]) -> str | None:
    return max(sources, key=strength, default=None)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def short_hash(full: str | None) -> str:
    return str(full)[:SHORTEST_HASH]


def hash_matches(wanted: str | None, found: str | None) -> bool:
    """Compare two hashes. `wanted` may be only a prefix, as a manifest gives it."""
    return bool(wanted and found and found.startswith(wanted))


@dataclass(frozen=True)
class Gap:
    """Missing or adverse evidence."""

    what: str
    command: str | None  # None if the fix is an edit, which `what` then describes
    narrowable: bool = False  # a release at a lower speed or payload may not need this evidence
    waivable: bool = True  # by a waiver of the whole question

    def to_stored(self) -> StoredGap:
        return StoredGap(what=self.what, command=self.command)

    def to_numbered(self, question: int) -> NumberedGap:
        return NumberedGap(question=question or None, what=self.what, command=self.command)


@dataclass
class CriterionResult:
    """Collects the findings and gaps of one question. Number 0 collects those that belong to no question."""

    number: int
    question: str
    findings: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # the findings that are also shown beside the decision
    missing: list[Gap] = field(default_factory=list)
    needs_hardware: list[Gap] = field(default_factory=list)  # these turn a release into a rehearsal
    sources: list[str] = field(default_factory=list)  # of the evidence that must come from hardware
    shown_source: str | None = None  # of other evidence, such as a map
    waived: bool = False

    def add_finding(self, finding: str) -> None:
        self.findings.append(finding)

    def add_caveat(self, caveat: str) -> None:
        self.findings.append(caveat)
        self.caveats.append(caveat)

    def add_gap(
        self, what: str, command: str | None = None, *, narrowable: bool = False, waivable: bool = True
    ) -> None:
        self.missing.append(Gap(what, command, narrowable, waivable))

    def require_keys(self, values: Mapping[str, object]) -> None:
        """Add a gap for each of these manifest keys whose value is empty."""
        for key in (key for key, value in values.items() if not value):
            self.add_gap(f"the manifest has no {key}; add it")

    def require_hardware(self, source: str | None, what: str, command: str) -> None:
        """Record evidence that must come from hardware. `source` is the strongest available, or None."""
        self.sources += [source] if source else []
        if source != HARDWARE:
            so_far = f"; the best so far is {source}" if source else ""
            self.needs_hardware.append(Gap(f"{what} on hardware{so_far}", command))

    @property
    def blocking_gaps(self) -> list[Gap]:
        return [gap for gap in self.missing if not (self.waived and gap.waivable)]

    def to_stored(self) -> Answer:
        return Answer(
            number=self.number,
            question=self.question,
            answered=not self.missing,
            source=min(self.sources, key=strength, default=self.shown_source),
            findings=self.findings,
            missing=[gap.to_stored() for gap in self.missing],
            needs_hardware=[gap.to_stored() for gap in self.needs_hardware],
            waived=bool(self.missing) and not self.blocking_gaps,
        )
