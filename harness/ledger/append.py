"""Puts runs and analyses into the ledger. Entering the same thing again adds nothing."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from twinrig.analysis.acceptance import MAP_FILE
from twinrig.analysis.judge.verdict import judge
from twinrig.analysis.run import Run, open_run
from twinrig.ledger.cross_checks import changed_files, note_head, noted_heads, record_hashes
from twinrig.ledger.store import Entry, Ledger
from twinrig.record.discovery import LEDGER_FILE
from twinrig.record.reader import IDENTITIES_FILE, PLAN_FILE, RESULT_FILE, read_json
from twinrig.record.verdict import Verdict
from twinrig.schema.manifest import load_manifest
from twinrig.util.documents import MAX_BYTES, read_stored, sha256_of
from twinrig.util.errors import FileError
from twinrig.util.text import read_text

_Draft = tuple[str, str, Mapping[str, Any]]  # kind, subject, body
_RESULT_KEYS = (
    *("scenario", "rig", "source", "verdict", "reasons", "reason_codes", "rules_version"),
    *("definition", "stop", "shadow", "event_count"),
)
_DOCUMENT_KEYS = {
    "posterior": ("data", "form", "parameters", "diagnostics", "confounded"),
    "validation": ("data", "posterior_sha256", "passed", "reasons"),
    "track": ("data", "posterior_sha256", "alarms", "drifted"),
    "map": ("policy_fingerprint", "episodes_sha256", "accepted", "reasons", "violation_probability", "coverage"),
    "transfer": ("policy_fingerprint", "map_sha256", "missed"),
    "gate": ("decision", "decided_at", "profile"),
}


def ledger_of(runs: Path) -> Path:
    return runs / LEDGER_FILE


def enter_start(ledger: Ledger | Path, folder: Path) -> list[Entry]:
    """Before anything moves, so that an attempt is on record even if its folder is later deleted."""
    with _opened(ledger) as opened:
        with opened.writing():
            added = _enter_start(opened, folder)
        note_head(folder, added)
    return added


def enter_run(ledger: Ledger | Path, run: Run) -> list[Entry]:
    """A run that was since amended, or has since ended, is entered once more. One that was changed is refused."""
    name, hashes = run.path.name, record_hashes(run.path)
    with _opened(ledger) as opened:
        with opened.writing():
            added, earlier = _enter_start(opened, run.path), opened.entries("run", name)
            last = earlier[-1].body if earlier else {}
            if last.get("closed") and (changed := changed_files(run.path, earlier[-1])):
                raise FileError(
                    f"{run.path}: {', '.join(changed)} changed since entry {earlier[-1].number}. Put back the original."
                )
            if {name: last.get("files", {}).get(name) for name in hashes} != hashes:
                drafts = [] if last.get("closed") else list(_decisions(name, run.result))
                added += [opened.append(*draft) for draft in (*drafts, ("run", name, _ending(run, hashes)))]
        note_head(run.path, added)
    return added


def enter_document(ledger: Ledger | Path, path: Path) -> list[Entry]:
    """An analysis or a gate's answer; with a posterior, its discrepancy too. Its subject is its hash."""
    kind = _kind_of(path)
    document, subject = read_stored(path, kind), sha256_of(path)
    common = {"file": path.name, **_picked(document, "name", "source", "created")}
    with _opened(ledger) as opened, opened.writing():
        if opened.entries(kind, subject):
            return []
        added = [opened.append(kind, subject, common | _picked(document, *_DOCUMENT_KEYS[kind]))]
        if kind == "posterior" and document.get("discrepancy"):
            added.append(opened.append("discrepancy", subject, common | {"signals": document["discrepancy"]}))
    return added


def enter_paths(ledger: Ledger, paths: Iterable[Path]) -> list[Entry]:
    """Run folders, analyses and maps' folders, as a user names them. All are read before any is entered."""
    found = [_read(path, ledger.path.parent) for path in paths]
    return [
        entry
        for item in found
        for entry in (enter_run(ledger, item) if isinstance(item, Run) else enter_document(ledger, item))
    ]


def _read(path: Path, runs: Path) -> Run | Path:
    path = path / MAP_FILE if (path / MAP_FILE).is_file() else path
    if not path.is_dir() and path.name != RESULT_FILE:
        read_stored(path, _kind_of(path))
        return path
    run = open_run(os.path.abspath(path))
    if not run.path.is_relative_to(os.path.abspath(runs)) and not run.path.resolve().is_relative_to(runs.resolve()):
        raise FileError(f"{path}: is not in {runs}, where this ledger's runs are. Move it there, or give --runs.")
    # run.json is only a claim, and what is entered stays for good.
    return run if run.verdict is Verdict.ABORTED else Run(run.record, judge(run.record))


def _opened(ledger: Ledger | Path) -> contextlib.AbstractContextManager[Ledger]:
    return contextlib.nullcontext(ledger) if isinstance(ledger, Ledger) else Ledger(ledger)


def _picked(content: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: content[key] for key in keys if key in content}


def _kind_of(path: Path) -> str:
    with contextlib.suppress(ValueError, RecursionError, TypeError, KeyError):
        if (kind := json.loads(read_text(path, MAX_BYTES))["kind"]) in _DOCUMENT_KEYS:
            return str(kind)
    raise FileError(f"{path}: is no run folder, and none of these as twinrig writes them: {', '.join(_DOCUMENT_KEYS)}.")


def _enter_start(ledger: Ledger, folder: Path) -> list[Entry]:
    if ledger.entries("start", folder.name):
        return []
    plan, identities = (read_json(folder / name) or {} for name in (PLAN_FILE, IDENTITIES_FILE))
    body = _picked(plan, "scenario", "rig", "form", "seed", "started", "labels", "requirements", "authority")
    body |= _picked(identities, "policy_hash", "policy_fingerprint", "world_fingerprint", "twins", "git", "host")
    if "authority" in body:
        body["intended_use"] = _intended_use(folder, body["authority"]["manifest_sha256"])
    added = [ledger.append("start", folder.name, body)]
    if heads := [head for _, head in noted_heads(folder)]:
        text = "this run was first entered in another ledger: it comes from elsewhere, or this ledger was rebuilt"
        added.append(ledger.append("risk", folder.name, {"text": text, "author": "twinrig", "foreign_heads": heads}))
    return added


def _intended_use(folder: Path, manifest_sha256: str) -> str | None:
    """From the run's own copy of its manifest."""
    copies = (path for path in folder.rglob("*.json") if sha256_of(path) == manifest_sha256)
    return next((load_manifest(path).keys.intended_use for path in copies), None)


def _ending(run: Run, hashes: Mapping[str, Any]) -> dict[str, Any]:
    result = run.result
    return _picked(result, *_RESULT_KEYS) | {
        "devices": (read_json(run.path / IDENTITIES_FILE) or {}).get("devices", {}),
        "checks": [_picked(check, "name", "passed", "broken", "margin", "unit") for check in result["checks"]],
        "faults": [_picked(fault, "name", "kind", "window_s", "applied") for fault in result["faults"]],
        "closed": run.record.is_closed,
        "files": hashes,
    }


def _decisions(name: str, result: Mapping[str, Any]) -> Iterator[_Draft]:
    """The run's grant, and five entries for each attempt at an action."""
    if authority := result.get("authority"):
        yield "grant", name, {**authority, "source": result["source"]}
    for effect in result.get("effects") or ():
        subject, attempt = f"{name}/{effect['id']}", _picked(effect, "name", "attempt", "time_s")
        attempt["source"] = result["source"]
        yield "proposal", subject, attempt | _picked(effect.get("allowed") or {}, "proposed")
        yield "authorisation", subject, attempt | _picked(effect, "allowed")
        yield (
            "action",
            subject,
            attempt | _picked(effect, "idempotent") | _picked(effect.get("allowed") or {}, "command"),
        )
        yield "readback", subject, attempt | _picked(effect, "postcondition", "sensor", "deadline_s", "readback")
        yield "outcome", subject, attempt | _picked(effect, "outcome", "outcome_at_s", "cut_short")
