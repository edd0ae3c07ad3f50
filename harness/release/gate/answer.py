"""One question of the gate, as it is being answered."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from twinrig.schema.manifest import SHORTEST_HASH

EMULATED, IMPORTED, HARDWARE = "emulated", "imported", "hardware"
SOURCES = ("simulated", EMULATED, IMPORTED, HARDWARE)  # weakest first


def strength(source: str) -> int:
    return SOURCES.index(source) if source in SOURCES else 0


def strongest(sources: Iterable[str]) -> str | None:
    return max(sources, key=strength, default=None)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def short(fingerprint: Any) -> str:
    return str(fingerprint)[:SHORTEST_HASH]


def is_same(wanted: str | None, found: Any) -> bool:
    """Compare two hashes, of which a manifest may give only the start."""
    return bool(wanted) and str(found).startswith(str(wanted))


@dataclass(frozen=True)
class Gap:
    what: str
    command: str | None  # None where only an edit helps, which `what` then describes
    narrowable: bool = False  # a lower speed or payload may not need it
    waivable: bool = True

    def stored(self) -> dict[str, Any]:
        return {"what": self.what, "command": self.command}


@dataclass
class CriterionResult:
    number: int
    question: str
    findings: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # the findings that belong beside the decision
    missing: list[Gap] = field(default_factory=list)
    needs_hardware: list[Gap] = field(default_factory=list)  # what parts a rehearsal from a release
    sources: list[str] = field(default_factory=list)
    shown_source: str | None = None  # of evidence that need not be from hardware, such as a map
    waived: bool = False

    def find(self, finding: str) -> None:
        self.findings.append(finding)

    def warn(self, caveat: str) -> None:
        self.findings.append(caveat)
        self.caveats.append(caveat)

    def lack(self, what: str, command: str | None = None, *, narrowable: bool = False, waivable: bool = True) -> None:
        self.missing.append(Gap(what, command, narrowable, waivable))

    def need_keys(self, of_manifest: Mapping[str, object]) -> None:
        for key in (key for key, given in of_manifest.items() if not given):
            self.lack(f"the manifest has no {key}; add it")

    def rest_on(self, source: str | None, what: str, command: str) -> None:
        """Evidence that a release needs from hardware. `source` is the best there is, or None if there is none."""
        self.sources += [source] if source else []
        if source != HARDWARE:
            so_far = f"; the best so far is {source}" if source else ""
            self.needs_hardware.append(Gap(f"{what} on hardware{so_far}", command))

    @property
    def obstacles(self) -> list[Gap]:
        return [gap for gap in self.missing if not (self.waived and gap.waivable)]

    def stored(self) -> dict[str, Any]:
        return {
            "number": self.number,
            "question": self.question,
            "answered": not self.missing,
            "source": min(self.sources, key=strength, default=self.shown_source),
            "findings": self.findings,
            "missing": [gap.stored() for gap in self.missing],
            "needs_hardware": [gap.stored() for gap in self.needs_hardware],
            "waived": bool(self.missing) and not self.obstacles,
        }
