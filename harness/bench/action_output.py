"""Keeps what a rig's commands print out of run folders, since it may hold a secret."""

import contextlib
import os
from datetime import UTC, datetime
from pathlib import Path

_MOST_BYTES = 2**20  # after which the log starts again


def log_path() -> Path:
    return (
        Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
        / "twinrig"
        / "failed-actions.log"
    )


def log_privately(program: str, output: str) -> bool:
    """Append to a file that only this user can read. Returns whether that worked."""
    with contextlib.suppress(OSError):
        path = log_path()
        path.parent.mkdir(parents=True, exist_ok=True)
        ending = os.O_TRUNC if path.exists() and path.stat().st_size > _MOST_BYTES else os.O_APPEND
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | ending, 0o600), "w", encoding="utf-8") as log:
            log.write(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC, {program}:\n{output}\n")
        return True
    return False
