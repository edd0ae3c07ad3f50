"""Functions that enter runs and analyses in the ledger. Entering an unchanged item again adds nothing.

An entry's body is an extract of the stored JSON, with its keys in the order listed here. Analyses are copied without
validation, so that an incomplete one is on record too.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from twinrig.analysis.acceptance import MAP_FILE
from twinrig.analysis.judge.verdict import judge
from twinrig.analysis.run import Run, open_run
from twinrig.ledger.cross_checks import changed_files, noted_heads, record_hashes, store_head
from twinrig.ledger.store import Body, Entry, Ledger
from twinrig.record.discovery import LEDGER_FILE
from twinrig.record.reader import IDENTITIES_FILE, PLAN_FILE, RESULT_FILE, read_json
from twinrig.record.result import RunResult
from twinrig.record.verdict import Verdict
from twinrig.schema.manifest import load_manifest
from twinrig.util.documents import MAX_BYTES, read_stored, sha256_of
from twinrig.util.errors import FileError
from twinrig.util.stored import Stored
from twinrig.util.text import read_text

_RESULT_KEYS = (
    *("scenario", "rig", "source", "verdict", "reasons", "reason_codes", "rules_version"),
    *("definition", "stop", "shadow", "event_count"),
)
DOCUMENT_KEYS = {
    "posterior": ("data", "form", "parameters", "diagnostics", "confounded"),
    "validation": ("data", "posterior_sha256", "passed", "reasons"),
    "track": ("data", "posterior_sha256", "alarms", "drifted"),
    "map": ("policy_fingerprint", "episodes_sha256", "accepted", "reasons", "violation_probability", "coverage"),
    "transfer": ("policy_fingerprint", "map_sha256", "missed"),
    "gate": ("decision", "decided_at", "profile"),
}


def ledger_of(runs: Path) -> Path:
    """Return the path of the ledger in a folder of runs."""
    return runs / LEDGER_FILE


def enter_start(ledger: Ledger | Path, folder: Path) -> list[Entry]:
    """Enter a run before anything moves, so that the attempt stays on record if its folder is deleted."""
    with _open(ledger) as opened:
        with opened.writing():
            added = _enter_start(opened, folder)
        store_head(folder, added)
    return added


def enter_run(ledger: Ledger | Path, run: Run) -> list[Entry]:
    """Enter a run's result, with its grant and its actions.

    A run that has ended or been amended since its last entry gets a new entry. Any other change to the files of a
    closed run raises FileError.
    """
    name, hashes = run.path.name, record_hashes(run.path)
    with _open(ledger) as opened:
        with opened.writing():
            added, earlier = _enter_start(opened, run.path), opened.entries("run", name)
            last = earlier[-1].body if earlier else {}
            if last.get("closed") and (changed := changed_files(run.path, earlier[-1])):
                raise FileError(
                    f"{run.path}: {', '.join(changed)} changed since entry {earlier[-1].number}. Restore the original."
                )
            if {file: last.get("files", {}).get(file) for file in hashes} != hashes:
                if not last.get("closed"):
                    added += [opened.append(*entry) for entry in _authority_entries(name, run.evaluation)]
                added.append(opened.append("run", name, _result_body(run, hashes)))
        store_head(run.path, added)
    return added


def enter_document(ledger: Ledger | Path, path: Path) -> list[Entry]:
    """Enter an analysis or a gate decision under its file's hash. A posterior's discrepancy gets its own entry."""
    kind = _read_kind(path)
    document, subject = read_stored(path, kind), sha256_of(path)
    common = {"file": path.name, **_pick(document, "name", "source", "created")}
    with _open(ledger) as opened, opened.writing():
        if opened.entries(kind, subject):
            return []
        added = [opened.append(kind, subject, common | _pick(document, *DOCUMENT_KEYS[kind]))]
        if kind == "posterior" and document.get("discrepancy"):
            added.append(opened.append("discrepancy", subject, common | {"signals": document["discrepancy"]}))
    return added


def enter_paths(ledger: Ledger, paths: Iterable[Path]) -> list[Entry]:
    """Enter run folders, analysis files and map folders. If one of them cannot be read, nothing is entered."""
    items = [_read_item(path, ledger.path.parent) for path in paths]
    return [
        entry
        for item in items
        for entry in (enter_run(ledger, item) if isinstance(item, Run) else enter_document(ledger, item))
    ]


def _read_item(path: Path, runs: Path) -> Run | Path:
    """Return the run at `path`, or the path of a document that has been checked to be readable."""
    path = path / MAP_FILE if (path / MAP_FILE).is_file() else path
    if not path.is_dir() and path.name != RESULT_FILE:
        read_stored(path, _read_kind(path))
        return path
    run = open_run(os.path.abspath(path))
    if not run.path.is_relative_to(os.path.abspath(runs)) and not run.path.resolve().is_relative_to(runs.resolve()):
        raise FileError(f"{path}: is not in {runs}, where this ledger's runs are. Move it there, or give --runs.")
    # Judge the run again, because run.json may have been edited and an entry cannot be corrected.
    return run if run.verdict is Verdict.ABORTED else Run(run.record, judge(run.record))


def _open(ledger: Ledger | Path) -> contextlib.AbstractContextManager[Ledger]:
    return contextlib.nullcontext(ledger) if isinstance(ledger, Ledger) else Ledger(ledger)


def _pick(source: Stored | Body | None, *keys: str) -> Body:
    """Return those of the JSON keys that the source has, in the order given."""
    content = source.to_json() if isinstance(source, Stored) else source or {}
    return {key: content[key] for key in keys if key in content}


def _read_kind(path: Path) -> str:
    with contextlib.suppress(ValueError, RecursionError, TypeError, KeyError):
        if (kind := json.loads(read_text(path, MAX_BYTES))["kind"]) in DOCUMENT_KEYS:
            return str(kind)
    raise FileError(f"{path}: is not a run folder, or a twinrig file of these kinds: {', '.join(DOCUMENT_KEYS)}.")


def _enter_start(ledger: Ledger, folder: Path) -> list[Entry]:
    if ledger.entries("start", folder.name):
        return []
    plan, identities = (read_json(folder / name) for name in (PLAN_FILE, IDENTITIES_FILE))
    body = _pick(plan, "scenario", "rig", "form", "seed", "started", "labels", "requirements", "authority")
    body |= _pick(identities, "policy_hash", "policy_fingerprint", "world_fingerprint", "twins", "git", "host")
    if "authority" in body:
        body["intended_use"] = _intended_use(folder, body["authority"]["manifest_sha256"])
    added = [ledger.append("start", folder.name, body)]
    if heads := [digest for _, digest in noted_heads(folder)]:
        text = "this run was first entered in another ledger: it comes from elsewhere, or this ledger was rebuilt"
        added.append(ledger.append("risk", folder.name, {"text": text, "author": "twinrig", "foreign_heads": heads}))
    return added


def _intended_use(folder: Path, manifest_sha256: str) -> str | None:
    """Read the intended use from the run's copy of its manifest."""
    copies = (path for path in folder.rglob("*.json") if sha256_of(path) == manifest_sha256)
    return next((load_manifest(path).keys.intended_use for path in copies), None)


def _result_body(run: Run, hashes: Mapping[str, str | None]) -> Body:
    result = run.evaluation
    return _pick(result, *_RESULT_KEYS) | {
        "devices": (read_json(run.path / IDENTITIES_FILE) or {}).get("devices", {}),
        "checks": [_pick(check, "name", "passed", "broken", "margin", "unit") for check in result.checks],
        "faults": [_pick(fault, "name", "kind", "window_s", "applied") for fault in result.faults],
        "closed": run.record.is_closed,
        "files": hashes,
    }


def _authority_entries(run_name: str, result: RunResult) -> Iterator[tuple[str, str, Body]]:
    """Yield the kind, subject and body of the run's grant, and of five entries for each attempt at an action."""
    if result.authority:
        yield "grant", run_name, result.authority.to_json() | {"source": result.source}
    for attempt in result.effects:
        subject = f"{run_name}/{attempt.id}"
        common = _pick(attempt, "name", "attempt", "time_s") | {"source": result.source}
        yield "proposal", subject, common | _pick(attempt.allowed, "proposed")
        yield "authorisation", subject, common | _pick(attempt, "allowed")
        yield "action", subject, common | _pick(attempt, "idempotent") | _pick(attempt.allowed, "command")
        yield "readback", subject, common | _pick(attempt, "postcondition", "sensor", "deadline_s", "readback")
        yield "outcome", subject, common | _pick(attempt, "outcome", "outcome_at_s", "cut_short")
