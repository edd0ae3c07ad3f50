"""All that a runs folder holds, at any depth: runs, stored analyses and ledgers."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from twinrig.ledger.audit import open_risks
from twinrig.ledger.authority_level import open_withdrawals
from twinrig.ledger.cross_checks import changed_files, noted_heads
from twinrig.ledger.store import Entry, Ledger
from twinrig.record.discovery import LEDGER_FILE, is_run_folder, walk_once
from twinrig.release.gate.answer import HARDWARE, IMPORTED
from twinrig.release.gate.run_evidence import DAMAGE, RunEvidence
from twinrig.util.documents import read_stored, sha256_of

KINDS = ("posterior", "validation", "track", "map", "transfer")
_KIND = re.compile(rb'\s*\{[^{\[]*?"kind":\s*"(%s)"' % "|".join(KINDS).encode())
_HEAD_BYTES = 400


@dataclass(frozen=True)
class Analysis:
    kind: str
    path: str  # from the runs folder
    sha256: str
    content: dict[str, Any]
    is_unproven: bool = False  # it says hardware, and the runs that are here do not bear that out

    @property
    def source(self) -> str:
        return IMPORTED if self.is_unproven else str(self.content.get("source", "simulated"))

    @property
    def recordings(self) -> list[dict[str, Any]]:
        data = self.content.get("data")
        return [one for one in data if isinstance(one, dict)] if isinstance(data, list) else []

    @property
    def posterior_sha256(self) -> str | None:
        """The posterior that it is, or that it rests on."""
        if self.kind == "posterior":
            return self.sha256
        holder = self.content.get("envelope") if self.kind == "map" else self.content
        return holder.get("posterior_sha256") if isinstance(holder, dict) else None

    def has_read(self, attempt: RunEvidence) -> bool:
        return any(
            attempt.name == str(data.get("name")).rpartition("/")[2]
            or attempt.recording_sha256 == str(data.get("sha256"))
            for data in self.recordings
        )

    @property
    def created(self) -> str:
        return str(self.content.get("created", ""))

    def stored(self) -> dict[str, Any]:
        named = {"kind": self.kind, "name": self.content.get("name"), "path": self.path, "sha256": self.sha256}
        return named | {"source": self.source, "created": self.created}


@dataclass
class Inventory:
    root: Path
    attempts: list[RunEvidence] = field(default_factory=list)
    analyses: list[Analysis] = field(default_factory=list)
    ledgers: list[str] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    risks: list[Entry] = field(default_factory=list)  # those that are open
    withdrawals: list[Entry] = field(default_factory=list)  # those that their own ledger has not restored
    damage: list[str] = field(default_factory=list)  # of files other than ledgers
    ledger_damage: list[str] = field(default_factory=list)
    gone: list[Entry] = field(default_factory=list)  # those of analyses that are no longer in the folder
    inputs: list[str] = field(default_factory=list)  # from the runs folder

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()


def search(root: Path, progress: Callable[[str], None] = lambda _: None) -> Inventory:
    inventory = Inventory(root)
    for folder, files in _walk(inventory):
        if is_run_folder(files):
            progress(f"judging {folder.name}")
            inventory.inputs.append(inventory.relative(folder))
            inventory.attempts.append(RunEvidence.from_folder(folder, inventory.relative(folder)))
        for name in files:
            (_read_ledger if name == LEDGER_FILE else _read_analysis)(inventory, folder / name)
    _hold_against_ledger(inventory)
    _add_what_is_gone(inventory)
    inventory.analyses = [_held_against_runs(inventory, analysis) for analysis in inventory.analyses]
    inventory.attempts.sort(key=lambda attempt: (str(attempt.result["started"]), attempt.name))
    inventory.analyses.sort(key=lambda analysis: (analysis.created, analysis.path))
    return inventory


def _walk(inventory: Inventory) -> Iterator[tuple[Path, list[str]]]:
    def complain(error: OSError) -> None:
        inventory.damage.append(f"{inventory.relative(Path(error.filename))} cannot be searched: {error.strerror}")

    for folder, _, files in walk_once(inventory.root, on_error=complain) if inventory.root.exists() else ():
        yield folder, [name for name in files if not name.startswith(".") and (folder / name).is_file()]


def _read_analysis(inventory: Inventory, path: Path) -> None:
    """Known by how it starts and not by its name, so that one that is cut off is noticed."""
    name = inventory.relative(path)
    try:
        with path.open("rb") as file:
            found = _KIND.match(file.read(_HEAD_BYTES).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe"))
        if not found:
            return
        inventory.inputs.append(name)
        kind = found[1].decode()
        analysis = Analysis(kind, name, sha256_of(path), read_stored(path, kind))
    except DAMAGE as error:
        inventory.damage.append(str(error).replace(str(path), name).rstrip("."))
        return
    if all(known.sha256 != analysis.sha256 or kind == "map" for known in inventory.analyses):
        inventory.analyses.append(analysis)


def _read_ledger(inventory: Inventory, path: Path) -> None:
    name = inventory.relative(path)
    inventory.inputs.append(name)
    inventory.ledgers.append(name)
    with Ledger(path) as ledger:
        damage = ledger.damage()
        try:
            inventory.entries += ledger.entries()
            inventory.risks += open_risks(ledger)
            for asset in sorted({entry.subject for entry in ledger.entries("withdrawal")}):
                inventory.withdrawals += open_withdrawals(ledger, asset)
        except DAMAGE:
            damage = damage or ["it cannot be read"]
    inventory.ledger_damage += [f"the ledger {name} is damaged: {words.rstrip('.')}" for words in damage]


def _hold_against_ledger(inventory: Inventory) -> None:
    endings = {entry.subject: entry for entry in inventory.entries if entry.kind == "run"}
    heads = {entry.hash for entry in inventory.entries}
    heads |= {
        head for entry in inventory.entries if entry.kind == "risk" for head in entry.body.get("foreign_heads", ())
    }
    for attempt, record in ((attempt, attempt.record) for attempt in inventory.attempts if attempt.record):
        if attempt.name in endings and (changed := changed_files(record.path, endings[attempt.name])):
            attempt.doubts.append(f"{', '.join(changed)} changed since the ledger took its hash")
            attempt.hold_against(endings[attempt.name].body, "the ledger")
            attempt.identities = {}  # which may be what changed, so that it seems to be another release's
        if lost := [number for number, head in noted_heads(record.path) if head not in heads]:
            attempt.doubts.append(f"it was entered in a ledger, as entry {lost[0]}, and that entry is not here")


def _held_against_runs(inventory: Inventory, analysis: Analysis) -> Analysis:
    """Anybody can type `hardware` into a log's column. Only the raw record of a run shows it."""
    if analysis.source != HARDWARE:
        return analysis
    real = [run for run in inventory.attempts if run.source == HARDWARE and not run.doubts and not run.served_drives]
    proven = [run.recording_sha256 for run in real]
    return replace(analysis, is_unproven=any(str(data.get("sha256")) not in proven for data in analysis.recordings))


def _add_what_is_gone(inventory: Inventory) -> None:
    """It may have been a failure."""
    accounts: dict[str, dict[str, Any]] = {}
    present = {attempt.name for attempt in inventory.attempts} | {analysis.sha256 for analysis in inventory.analyses}
    for entry in (entry for entry in inventory.entries if entry.subject not in present):
        if entry.kind in ("start", "run"):
            accounts[entry.subject] = accounts.get(entry.subject, {}) | entry.body
        elif entry.kind in KINDS:
            inventory.gone.append(entry)
        if entry.kind in ("validation", "track", "transfer"):  # the entry says whether it failed
            name = f"ledger entry {entry.number} ({entry.body.get('file')}, now gone)"
            inventory.analyses.append(Analysis(entry.kind, name, entry.subject, entry.body | {"is_gone": True}))
    for name, account in accounts.items():
        try:
            inventory.attempts.append(RunEvidence.from_ledger(name, account))
        except DAMAGE:
            inventory.ledger_damage.append(f"the ledger's account of {name} cannot be read, and its folder is gone")
