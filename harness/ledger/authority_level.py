"""How much authority an asset has left.

A withdrawal goes into the ledger, which is the evidence. It is also marked in the computer's state folder, so that it
holds whichever folder of runs, or copy of a ledger, is used next.
"""

import contextlib
import fnmatch
import json
import os
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from twinrig.ledger.store import Entry, Ledger
from twinrig.schema.authority import Level
from twinrig.util.documents import plain
from twinrig.util.errors import FileError
from twinrig.util.state_dir import replace_shared, state_folder, state_path

_FORMAT, _SUFFIX = 1, ".withdrawal"
_FIX = "Set TWINRIG_STATE to a folder that all users can write."


def open_withdrawals(ledger: Ledger, asset_id: str) -> list[Entry]:
    """Those since a person last restored its authority."""
    found: list[Entry] = []
    for entry in ledger.entries(subject=asset_id):
        if entry.kind in ("withdrawal", "restoration"):
            found = [*found, entry] if entry.kind == "withdrawal" else []
    return found


def withdraw(ledger: Ledger, asset_id: str, body: Mapping[str, Any], *, on_this_computer: bool = True) -> None:
    """Raises FileError, after it has tried both places."""
    body, failure = {**body, "id": secrets.token_hex(8)}, None
    if on_this_computer:
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        mark = {
            "format": _FORMAT,
            "asset_id": asset_id,
            "withdrawal": body | {"time": time, "ledger": str(ledger.path.absolute())},
        }
        try:
            replace_shared(_mark_path(asset_id, body["id"]), json.dumps(plain(mark)))
        except OSError as error:
            failure = error
    ledger.append("withdrawal", asset_id, body)
    if failure:
        raise FileError(f"the withdrawal is in {ledger.path}, but holds for no other folder: {failure}. {_FIX}")


def restore(ledger: Ledger, asset_id: str, by: str, reason: str) -> None:
    """Lift every withdrawal that this ledger or this computer holds. Raises FileError."""
    marks = _marks_of(asset_id)
    with ledger.writing():
        lifted = open_withdrawals(ledger, asset_id)
        elsewhere = [
            mark.get("id") for mark in marks.values() if mark.get("id") not in {e.body.get("id") for e in lifted}
        ]
        if lifted or marks:
            body = {"by": by, "reason": reason, "lifts": [entry.number for entry in lifted]}
            ledger.append("restoration", asset_id, body | ({"lifts_elsewhere": elsewhere} if elsewhere else {}))
    try:
        for path in marks:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"the withdrawal still holds on this computer: {error}. {_FIX}") from error


def standing_of(ledger: Ledger, asset_id: str, *, on_this_computer: bool = True) -> dict[str, Any]:
    found = [{**entry.body, "entry": entry.number, "time": entry.time} for entry in open_withdrawals(ledger, asset_id)]
    entered = {withdrawal["id"] for withdrawal in found if "id" in withdrawal}
    found += (
        [mark for mark in _marks_of(asset_id).values() if mark.get("id") not in entered] if on_this_computer else []
    )
    levels = [Level.REDUCED if withdrawal.get("level") == "reduced" else Level.WITHDRAWN for withdrawal in found]
    return {"asset_id": asset_id, "level": min(levels, default=Level.FULL).name.lower(), "withdrawals": found}


def known_assets(ledger: Ledger) -> list[str]:
    named = {entry.subject for kind in ("withdrawal", "restoration") for entry in ledger.entries(kind)}
    named |= {e.body["authority"]["asset_id"] for e in ledger.entries("start") if e.body.get("authority")}
    marks = filter(None, map(_read_mark, state_folder().glob(f"*{_SUFFIX}")))
    return sorted(named | {mark["asset_id"] for mark in marks})


def _mark_path(asset_id: str, withdrawal_id: str) -> Path:
    return state_path(f"asset {asset_id}", f".{withdrawal_id}{_SUFFIX}")


def _read_mark(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(mark := json.loads(path.read_bytes()), dict) and mark.get("format") == _FORMAT:
            return mark
    return {}


def _marks_of(asset_id: str) -> dict[Path, dict[str, Any]]:
    """A mark that cannot be read still withdraws."""
    try:
        pattern = _mark_path(asset_id, "*")
        paths = sorted(pattern.parent / name for name in fnmatch.filter(os.listdir(pattern.parent), pattern.name))
    except OSError as error:
        raise FileError(f"this computer's withdrawals cannot be read: {error}. {_FIX}") from error
    unreadable = {
        "level": "withdrawn",
        "by": "an unknown person or run",
        "reason": "its mark cannot be read",
        "time": "",
    }
    return {path: _read_mark(path).get("withdrawal") or unreadable for path in paths}
