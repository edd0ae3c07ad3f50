"""An asset's level of authority, with its withdrawal and restoration.

A withdrawal is entered in the ledger as evidence. It is also written to a marker file in this computer's state
folder, so that it applies to every folder of runs and to every copy of the ledger.
"""

import contextlib
import fnmatch
import json
import os
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import TypedDict

from twinrig.ledger.store import Body, Entry, Ledger
from twinrig.schema.authority import Level
from twinrig.util.documents import plain
from twinrig.util.errors import FileError
from twinrig.util.state_dir import replace_shared, state_folder, state_path

_FORMAT, _SUFFIX = 1, ".withdrawal"
_FIX = "Set TWINRIG_STATE to a folder that all users can write."
_UNREADABLE_MARKER = {
    "level": "withdrawn",
    "by": "an unknown person or run",
    "reason": "its marker file cannot be read",
    "time": "",
}


class AuthorityStatus(TypedDict):
    asset_id: str
    level: str  # the name of a Level, in lower case
    withdrawals: list[Body]  # those in force


def open_withdrawals(ledger: Ledger, asset_id: str) -> list[Entry]:
    """Return the asset's withdrawals since its authority was last restored."""
    withdrawals = []
    for entry in ledger.entries(subject=asset_id):
        if entry.kind == "withdrawal":
            withdrawals.append(entry)
        elif entry.kind == "restoration":
            withdrawals.clear()
    return withdrawals


def withdraw(ledger: Ledger, asset_id: str, body: Mapping[str, object], *, on_this_computer: bool = True) -> None:
    """Record a withdrawal in a marker file and in the ledger. If either fails, raise FileError after trying both."""
    withdrawal_id, failure = secrets.token_hex(8), None
    withdrawal = {**body, "id": withdrawal_id}
    if on_this_computer:
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        marker = {
            "format": _FORMAT,
            "asset_id": asset_id,
            "withdrawal": withdrawal | {"time": time, "ledger": str(ledger.path.absolute())},
        }
        try:
            replace_shared(_marker_path(asset_id, withdrawal_id), json.dumps(plain(marker)))
        except OSError as error:
            failure = error
    ledger.append("withdrawal", asset_id, withdrawal)
    if failure:
        raise FileError(f"the withdrawal is in {ledger.path}, but applies to no other folder: {failure}. {_FIX}")


def restore(ledger: Ledger, asset_id: str, by: str, reason: str) -> None:
    """Lift all of the asset's withdrawals, in this ledger and on this computer. Raises FileError."""
    marked = _marked_withdrawals(asset_id)
    with ledger.writing():
        lifted = open_withdrawals(ledger, asset_id)
        lifted_ids = {entry.body.get("id") for entry in lifted}
        elsewhere = [one.get("id") for one in marked.values() if one.get("id") not in lifted_ids]
        if lifted or marked:
            body = {"by": by, "reason": reason, "lifts": [entry.number for entry in lifted]}
            ledger.append("restoration", asset_id, body | ({"lifts_elsewhere": elsewhere} if elsewhere else {}))
    try:
        for path in marked:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"the withdrawal is still in force on this computer: {error}. {_FIX}") from error


def authority_status_of(ledger: Ledger, asset_id: str, *, on_this_computer: bool = True) -> AuthorityStatus:
    """Return the asset's level of authority, which is the lowest among its withdrawals in force."""
    withdrawals = [
        {**entry.body, "entry": entry.number, "time": entry.time} for entry in open_withdrawals(ledger, asset_id)
    ]
    if on_this_computer:
        entered_ids = {one["id"] for one in withdrawals if "id" in one}
        withdrawals += [one for one in _marked_withdrawals(asset_id).values() if one.get("id") not in entered_ids]
    levels = [Level.REDUCED if one.get("level") == "reduced" else Level.WITHDRAWN for one in withdrawals]
    return {"asset_id": asset_id, "level": min(levels, default=Level.FULL).name.lower(), "withdrawals": withdrawals}


def describe_status(status: AuthorityStatus) -> str:
    lines = [f"{status['asset_id']}: authority is {status['level']}"]
    for one in status["withdrawals"]:
        if "by" in one:
            cause = f"by {one['by']}: {one.get('reason')}"
        else:
            cause = f"because of {one.get('event')} in the run {one.get('run')} ({one.get('source')})"
        place = f"; entered in {one['ledger']}" if "ledger" in one else ""
        lines.append(f"  {one['time']}  {one.get('level')} {cause}{place}")
    return "\n".join(lines)


def known_assets(ledger: Ledger) -> list[str]:
    """Return the assets that are named in the ledger or in this computer's marker files."""
    assets = {entry.subject for kind in ("withdrawal", "restoration") for entry in ledger.entries(kind)}
    assets |= {entry.body["authority"]["asset_id"] for entry in ledger.entries("start") if entry.body.get("authority")}
    markers = filter(None, map(_read_marker, state_folder().glob(f"*{_SUFFIX}")))
    return sorted(assets | {marker["asset_id"] for marker in markers})


def _marker_path(asset_id: str, withdrawal_id: str) -> Path:
    return state_path(f"asset {asset_id}", f".{withdrawal_id}{_SUFFIX}")


def _read_marker(path: Path) -> Body:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(marker := json.loads(path.read_bytes()), dict) and marker.get("format") == _FORMAT:
            return marker
    return {}


def _marked_withdrawals(asset_id: str) -> dict[Path, Body]:
    """Return the withdrawal in each of the asset's marker files. An unreadable file counts as a full withdrawal."""
    try:
        pattern = _marker_path(asset_id, "*")
        paths = sorted(pattern.parent / name for name in fnmatch.filter(os.listdir(pattern.parent), pattern.name))
    except OSError as error:
        raise FileError(f"this computer's withdrawals cannot be read: {error}. {_FIX}") from error
    return {path: _read_marker(path).get("withdrawal") or dict(_UNREADABLE_MARKER) for path in paths}
