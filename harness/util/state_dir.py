"""The state folder, which holds the rig locks and lock-out marks of all users of this computer."""

import contextlib
import getpass
import hashlib
import os
import re
from pathlib import Path

from twinrig.util.atomic import replacing


def state_folder() -> Path:
    """Return the state folder, and create it if necessary. It survives a reboot, because a lock-out must."""
    folder = Path(os.environ.get("TWINRIG_STATE") or "/var/tmp/twinrig")
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(PermissionError):
            folder.chmod(0o777)
    return folder


def digest(key: str) -> str:
    """Return a short hash of a key, for use in a file name."""
    return hashlib.sha256(os.fsencode(key)).hexdigest()[:8]


def state_path(key: str, suffix: str) -> Path:
    """Return the path of the state file for a key, such as a port or an asset."""
    readable = re.sub(r"\W+", "-", key, flags=re.ASCII).strip("-")[-40:]
    return state_folder() / f"{readable}-{digest(key)}{suffix}"


def open_shared(path: Path) -> int:
    """Open or create a file that every user may write, and return its descriptor."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    with contextlib.suppress(PermissionError):
        os.fchmod(descriptor, 0o666)
    return descriptor


def replace_shared(path: Path, text: str) -> None:
    """Replace a file atomically and durably, so that a crash leaves either its old or its new content."""
    with replacing(path) as draft, open(open_shared(draft), "w", encoding="utf-8") as file:
        file.write(text)
        file.truncate()
        file.flush()
        os.fsync(file)


def user_name() -> str:
    """Return the login name, or the user id where there is none, as in some containers."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"
