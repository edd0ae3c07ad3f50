"""The three files through which the lease daemon and the runs that use its place communicate.

- `.place` contains the status. The daemon holds an exclusive lock on it.
- `.users` has a shared lock from each process that may drive the rig.
- `.lost` is locked by the daemon when the place is lost. That stops the engines without involving their supervisors.
"""

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from twinrig.runner.labgrid.client import Client
from twinrig.util.state_dir import open_shared

_FORMAT = 1
_STATUS_BYTES = 4096  # always written whole, in one call
_STORED_NAMES = {"daemon_pid": "keeper_pid", "was_locked_out": "was_dirty"}
_FIELD_NAMES = {stored: name for name, stored in _STORED_NAMES.items()}


@dataclass(frozen=True)
class LeaseStatus:
    """The content of `.place`. It outlives the daemon, so the next can tell a stale place from one acquired by hand."""

    state: Literal["asking", "held", "leaving"] = "leaving"
    owner_pid: int = 0
    daemon_pid: int = 0
    purpose: str = ""
    loss: str | None = None  # why the place was lost
    lost_at_ns: int = 0  # when the place was last lost
    known_until_s: float = 0.0  # when the coordinator's last confirmation expires, on the monotonic clock
    is_ours: bool = False  # twinrig acquired the place, and must release it
    changed: str | None = None  # the place's time stamp when it was last queried
    was_locked_out: bool = False  # the rig was already locked out when twinrig acquired the place
    token: str | None = None  # of our reservation


@dataclass(frozen=True)
class LeaseRequest:
    """The settings that a lease daemon is started with."""

    client: Client
    user: str  # as labgrid names it: HOST/USER
    max_silence_s: float
    wait_s: float
    began_ns: int  # the start of the command, which may have several runs
    stem: Path  # the path of the three files, without a suffix
    lockout_patterns: list[Path]  # globs of the files that mark an unconfirmed stop


class LeaseFiles:
    """Open descriptors of the three files."""

    def __init__(self, stem: Path, status: int | None = None) -> None:
        """Open the files. `status` is the descriptor of `.place`, if that is already open."""
        with contextlib.ExitStack() as opened:

            def open_file(suffix: str) -> int:
                descriptor = open_shared(stem.with_name(stem.name + suffix))
                opened.callback(os.close, descriptor)
                return descriptor

            self.status = open_file(".place") if status is None else status
            self.users, self.lost = open_file(".users"), open_file(".lost")
            self.close = opened.pop_all().close

    def read(self) -> LeaseStatus:
        for _ in range(3):  # a read can overlap a write
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
                fields = json.loads(os.pread(self.status, _STATUS_BYTES, 0))
                if fields.pop("format") == _FORMAT:
                    return LeaseStatus(**{_FIELD_NAMES.get(key, key): value for key, value in fields.items()})
        return LeaseStatus()

    def update(self, **changes: Any) -> None:
        """Change fields of the status. The caller must hold the lock on `.place`."""
        shortened: dict[str, Any] = {
            key: value[:150] if isinstance(value, str) else value for key, value in changes.items()
        }
        status = dataclasses.replace(self.read(), **shortened)
        fields = {_STORED_NAMES.get(key, key): value for key, value in dataclasses.asdict(status).items()}
        os.pwrite(self.status, json.dumps({"format": _FORMAT, **fields}).encode().ljust(_STATUS_BYTES), 0)
