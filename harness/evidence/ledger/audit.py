"""Holds a ledger against what was noted outside it, which shows what the chain alone cannot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from twinrig.evidence.ledger.describing import describe_risk, printable
from twinrig.evidence.ledger.entering import LEDGER_FILE, ledger_of
from twinrig.evidence.ledger.risks import open_risks
from twinrig.evidence.ledger.store import Entry, Ledger
from twinrig.evidence.ledger.witnesses import changed_files, noted_heads
from twinrig.evidence.run_folders import is_run_folder, walk_once
from twinrig.files.errors import FileError


@dataclass
class Audit:
    damage: list[str]
    entries: int = 0
    head: str | None = None  # NUMBER:HASH of the last entry
    witnessed: int = 0  # the highest entry that something outside the file vouches for
    lost_runs: list[str] = field(default_factory=list)  # entered, but their folders are gone
    unentered_runs: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # open risks, and runs that another ledger had first

    @property
    def is_intact(self) -> bool:
        return not self.damage and not self.lost_runs

    def gaps(self) -> Iterator[str]:
        yield from (f"the run {name} is in the ledger, and its folder is gone" for name in self.lost_runs)
        if self.entries:
            yield from (f"the run {name} is not in the ledger" for name in self.unentered_runs)


def run_folders(runs: Path) -> list[Path]:
    """At any depth, but not those of another ledger."""
    found = []
    for folder, inner, files in walk_once(runs):
        if LEDGER_FILE in files and folder != runs:
            inner.clear()
        elif is_run_folder(files):
            found.append(folder)
    return sorted(found)


def audit(runs: Path, trusted_head: str | None = None) -> Audit:
    """`trusted_head` was noted earlier, out of reach of whoever can write the runs' folder."""
    folders = {folder.name: folder for folder in run_folders(runs)}
    # Read before the ledger, since a run that ends meanwhile notes its head only after it is entered.
    claims = [(f"the run {name}", *head) for name, folder in folders.items() for head in noted_heads(folder)]
    with Ledger(ledger_of(runs)) as ledger:
        found = Audit(ledger.damage())
        try:
            entries, risks = ledger.entries(), open_risks(ledger)
        except FileError:
            return found
    adoptions = [entry for entry in entries if entry.kind == "risk" and "foreign_heads" in entry.body]
    excused = {head for entry in adoptions for head in entry.body["foreign_heads"]}
    found.doubts = [f"open risk {risk.number}: {describe_risk(risk)}" for risk in risks]
    found.doubts += [f"closed risk {risk.number}: {describe_risk(risk)}" for risk in adoptions if risk not in risks]
    claims = [claim for claim in claims if claim[2] not in excused]
    if trusted_head:
        number, _, digest = trusted_head.partition(":")
        claims.append(("the head given", int(number), digest))
    hashes, started = {e.number: e.hash for e in entries}, {e.subject for e in entries if e.kind == "start"}
    found.damage += [*_contradicted(claims, hashes), *_changed_runs(entries, folders)]
    found.entries, found.head = len(entries), head_of(entries)
    found.witnessed = max((number for _, number, digest in claims if hashes.get(number) == digest), default=0)
    found.lost_runs, found.unentered_runs = sorted(started - folders.keys()), sorted(folders.keys() - started)
    return found


def head_of(entries: Sequence[Entry]) -> str | None:
    return f"{entries[-1].number}:{entries[-1].hash}" if entries else None


def describe_audit(found: Audit, path: Path) -> str:
    lines = [*found.damage, *found.gaps(), *found.doubts]
    if not found.is_intact:
        return "\n  ".join([f"DAMAGED {path}", *map(printable, lines)])
    if found.entries > found.witnessed:
        lines.append(f"nothing outside the file vouches for the entries from {found.witnessed + 1} on: note the head")
    return "\n  ".join(
        [f"INTACT {path}: {found.entries} entries", f"head {found.head or 'none'}", *map(printable, lines)]
    )


def _contradicted(claims: Sequence[tuple[str, int, str]], hashes: dict[int, str]) -> Iterator[str]:
    for witness, number, digest in claims:
        if number not in hashes:
            yield f"entry {number} is gone, though {witness} vouches for it"
        elif hashes[number] != digest:
            yield f"entry {number} is not the one that {witness} vouches for: the ledger was rewritten at or before it"


def _changed_runs(entries: Sequence[Entry], folders: dict[str, Path]) -> Iterator[str]:
    for name, entry in {entry.subject: entry for entry in entries if entry.kind == "run"}.items():
        for file in changed_files(folders[name], entry) if name in folders else ():
            yield f"{name}/{file} was changed since entry {entry.number} took its hash"
