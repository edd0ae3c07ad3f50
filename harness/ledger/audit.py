"""Holds a ledger against what was noted outside it, which shows what the chain alone cannot.

Open risks. One is closed by a later entry, and so stays on record.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from twinrig.ledger.append import ledger_of
from twinrig.ledger.cross_checks import changed_files, noted_heads
from twinrig.ledger.store import Entry, Ledger
from twinrig.ledger.summary import describe_risk, printable
from twinrig.record.discovery import run_folders
from twinrig.util.errors import FileError


def open_risks(ledger: Ledger) -> list[Entry]:
    closed = {entry.body.get("risk") for entry in ledger.entries("risk_closed")}
    return [entry for entry in ledger.entries("risk") if entry.number not in closed]


def raise_risk(ledger: Ledger, text: str, author: str, subject: str = "") -> Entry:
    return ledger.append("risk", subject, {"text": text, "author": author})


def close_risk(ledger: Ledger, number: int, reason: str, author: str) -> Entry:
    with ledger.writing():
        risks = {entry.number: entry for entry in open_risks(ledger)}
        if number not in risks:
            still_open = ", ".join(map(str, risks)) or "none"
            raise FileError(f"{ledger.path}: entry {number} is not an open risk. Those that are: {still_open}.")
        return ledger.append("risk_closed", risks[number].subject, {"risk": number, "text": reason, "author": author})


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
