"""The folder of locks and marks that every user of the computer shares.

Who is running twinrig.
"""

import contextlib
import getpass
import hashlib
import os
import re
from pathlib import Path


def state_folder() -> Path:
    """It outlives a reboot, as a dirty rig does."""
    folder = Path(os.environ.get("TWINRIG_STATE") or "/var/tmp/twinrig")
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(PermissionError):
            folder.chmod(0o777)
    return folder


def digest(key: str) -> str:
    return hashlib.sha256(os.fsencode(key)).hexdigest()[:8]


def state_path(key: str, suffix: str) -> Path:
    readable = re.sub(r"\W+", "-", key, flags=re.ASCII).strip("-")[-40:]
    return state_folder() / f"{readable}-{digest(key)}{suffix}"


def open_shared(path: Path) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    with contextlib.suppress(PermissionError):
        os.fchmod(descriptor, 0o666)
    return descriptor


def replace_shared(path: Path, text: str) -> None:
    """Replace a file at once and durably, so that a crash leaves either its old or its new content."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
    with open(open_shared(draft), "w", encoding="utf-8") as file:
        file.write(text)
        file.truncate()
        file.flush()
        os.fsync(file)
    draft.replace(path)


def user_name() -> str:
    """In a container a user may have none."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"
