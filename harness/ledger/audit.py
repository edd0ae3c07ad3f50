"""The audit of a ledger, and its list of open risks.

The hash chain cannot reveal that a whole ledger was rewritten, so the audit also compares the ledger with heads and
files that are stored outside it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from twinrig.ledger.append import ledger_of
from twinrig.ledger.cross_checks import changed_files, noted_heads
from twinrig.ledger.store import Entry, Ledger
from twinrig.ledger.summary import describe_risk, printable
from twinrig.record.discovery import run_folders
from twinrig.util.errors import FileError


def open_risks(ledger: Ledger) -> list[Entry]:
    """Return the risks that no later entry has closed."""
    closed = {entry.body.get("risk") for entry in ledger.entries("risk_closed")}
    return [entry for entry in ledger.entries("risk") if entry.number not in closed]


def raise_risk(ledger: Ledger, text: str, author: str, subject: str = "") -> Entry:
    return ledger.append("risk", subject, {"text": text, "author": author})


def close_risk(ledger: Ledger, number: int, reason: str, author: str) -> Entry:
    with ledger.writing():
        risks = {entry.number: entry for entry in open_risks(ledger)}
        if number not in risks:
            still_open = ", ".join(map(str, risks)) or "none"
            raise FileError(f"{ledger.path}: entry {number} is not an open risk. The open risks are: {still_open}.")
        return ledger.append("risk_closed", risks[number].subject, {"risk": number, "text": reason, "author": author})


class _KnownHead(NamedTuple):
    """A ledger head that is stored outside the ledger."""

    source: str
    number: int
    hash: str


@dataclass
class Audit:
    """The result of an audit. Its fields are keys of `twinrig ledger check --json`."""

    damage: list[str]
    entries: int = 0
    head: str | None = None  # NUMBER:HASH of the last entry
    witnessed: int = 0  # the last entry that matches a head stored outside the ledger
    lost_runs: list[str] = field(default_factory=list)  # in the ledger, but without a folder
    unentered_runs: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # open risks, and runs that were first entered in another ledger

    @property
    def is_intact(self) -> bool:
        return not self.damage and not self.lost_runs

    def gaps(self) -> Iterator[str]:
        """Describe each run that has only an entry or only a folder."""
        yield from (f"the run {name} is in the ledger, but its folder is missing" for name in self.lost_runs)
        if self.entries:
            yield from (f"the run {name} is not in the ledger" for name in self.unentered_runs)


def audit(runs: Path, trusted_head: str | None = None) -> Audit:
    """Audit the ledger of a folder of runs.

    `trusted_head` is an earlier NUMBER:HASH, kept where the users who can write to `runs` cannot change it.
    """
    folders = {folder.name: folder for folder in run_folders(runs)}
    # Read the heads before the ledger: a run that ends during the audit stores its head only after its entries.
    heads = [_KnownHead(f"the run {name}", *head) for name, folder in folders.items() for head in noted_heads(folder)]
    with Ledger(ledger_of(runs)) as ledger:
        result = Audit(ledger.damage())
        try:
            entries, risks = ledger.entries(), open_risks(ledger)
        except FileError:
            return result
    imports = [entry for entry in entries if entry.kind == "risk" and "foreign_heads" in entry.body]
    result.doubts = [f"open risk {risk.number}: {describe_risk(risk)}" for risk in risks]
    result.doubts += [f"closed risk {risk.number}: {describe_risk(risk)}" for risk in imports if risk not in risks]

    foreign_hashes = {digest for entry in imports for digest in entry.body["foreign_heads"]}
    heads = [head for head in heads if head.hash not in foreign_hashes]
    if trusted_head:
        number, _, digest = trusted_head.partition(":")
        heads.append(_KnownHead("the given head", int(number), digest))
    hashes = {entry.number: entry.hash for entry in entries}
    result.damage += [*_mismatched_heads(heads, hashes), *_changed_runs(entries, folders)]
    result.entries, result.head = len(entries), head_of(entries)
    result.witnessed = max((head.number for head in heads if hashes.get(head.number) == head.hash), default=0)

    started = {entry.subject for entry in entries if entry.kind == "start"}
    result.lost_runs, result.unentered_runs = sorted(started - folders.keys()), sorted(folders.keys() - started)
    return result


def head_of(entries: Sequence[Entry]) -> str | None:
    """Return NUMBER:HASH of the last entry."""
    return f"{entries[-1].number}:{entries[-1].hash}" if entries else None


def describe_audit(result: Audit, path: Path) -> str:
    lines = [*result.damage, *result.gaps(), *result.doubts]
    if not result.is_intact:
        return "\n  ".join([f"DAMAGED {path}", *map(printable, lines)])
    if result.entries > result.witnessed:
        lines.append(
            f"the entries from {result.witnessed + 1} on have no cross-check outside this file. "
            "Keep a copy of the head, and give it to --head next time"
        )
    return "\n  ".join(
        [f"INTACT {path}: {result.entries} entries", f"head {result.head or 'none'}", *map(printable, lines)]
    )


def _mismatched_heads(heads: Sequence[_KnownHead], hashes: dict[int, str]) -> Iterator[str]:
    for source, number, digest in heads:
        if number not in hashes:
            yield f"entry {number} is gone, though {source} has its hash"
        elif hashes[number] != digest:
            yield f"entry {number} does not match the hash in {source}: the ledger was rewritten at or before it"


def _changed_runs(entries: Sequence[Entry], folders: dict[str, Path]) -> Iterator[str]:
    for name, entry in {entry.subject: entry for entry in entries if entry.kind == "run"}.items():
        for file in changed_files(folders[name], entry) if name in folders else ():
            yield f"{name}/{file} was changed since entry {entry.number} recorded its hash"
