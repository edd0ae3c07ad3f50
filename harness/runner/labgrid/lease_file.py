"""What the keeper of a labgrid place and the runs that use it know of each other, through three files.

`.place` holds the status, and the keeper locks it. Each process that may drive the rig shares a lock on `.users`. The
keeper locks `.lost` to stop the engines, which then need nothing from their supervisors.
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


@dataclass(frozen=True)
class Status:
    """It outlives its keeper, so that the next can tell a place left behind from one acquired by hand."""

    state: Literal["asking", "held", "leaving"] = "leaving"
    owner_pid: int = 0
    keeper_pid: int = 0
    purpose: str = ""
    loss: str | None = None
    lost_at_ns: int = 0  # when a keeper last lost it
    known_until_s: float = 0.0  # on the monotonic clock
    is_ours: bool = False  # twinrig acquired it, and has to release it
    changed: str | None = None
    was_dirty: bool = False  # already when twinrig acquired it
    token: str | None = None  # of our reservation


@dataclass(frozen=True)
class LeaseRequest:
    """What a keeper is told."""

    client: Client
    user: str  # as labgrid names it: HOST/USER
    max_silence_s: float
    wait_s: float
    began_ns: int  # of the command, which may have several runs
    stem: Path
    dirty_patterns: list[Path]


class LeaseFiles:
    def __init__(self, stem: Path, status: int | None = None) -> None:
        """`status` is that file's descriptor, if it is open already."""
        with contextlib.ExitStack() as opened:

            def open_file(suffix: str) -> int:
                descriptor = open_shared(stem.with_name(stem.name + suffix))
                opened.callback(os.close, descriptor)
                return descriptor

            self.status = open_file(".place") if status is None else status
            self.users, self.lost = open_file(".users"), open_file(".lost")
            self.close = opened.pop_all().close

    def read(self) -> Status:
        for _ in range(3):  # a read can cross a write
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
                fields = json.loads(os.pread(self.status, _STATUS_BYTES, 0))
                if fields.pop("format") == _FORMAT:
                    return Status(**fields)
        return Status()

    def update(self, **changes: Any) -> None:
        """Only for whoever has the lock on the status."""
        brief: dict[str, Any] = {
            key: value[:150] if isinstance(value, str) else value for key, value in changes.items()
        }
        fields = dataclasses.asdict(dataclasses.replace(self.read(), **brief))
        os.pwrite(self.status, json.dumps({"format": _FORMAT, **fields}).encode().ljust(_STATUS_BYTES), 0)
