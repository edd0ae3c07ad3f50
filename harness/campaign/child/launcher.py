"""Runs a request in a child process with a time-out, so that a test that crashes or hangs cannot stop the campaign."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal

from twinrig.campaign.child.process_tree import max_shutdown_s, terminate_session
from twinrig.campaign.results.model import Outcome
from twinrig.runner.options import Options
from twinrig.util.stored import Stored

HealthState = Literal["healthy", "busy", "hot", "unhealthy", "unusable"]
Termination = Literal["timeout", "interruption"]

_POLL_S = 0.05
_LOG_TAIL_BYTES = 6000


@dataclass(frozen=True)
class ChildFiles:
    """The files through which a child reports. They can still be read after the campaign was killed."""

    stem: Path

    @property
    def log(self) -> Path:
        return self.stem.with_suffix(".log")

    @property
    def reply(self) -> Path:
        return self.stem.with_suffix(".answer")

    @property
    def start_marker(self) -> Path:
        """An empty file that is created when pytest starts the test."""
        return self.stem.with_suffix(".begun")


@dataclass(frozen=True)
class ChildRequest:
    kind: Literal["collect", "check", "scenario", "pytest", "stop"]
    options: Options
    targets: list[str]
    files: ChildFiles
    case: str | None = None
    cool_below_degc: float | None = None


class ChildReply(Stored):
    """What a child reports. The reply for a scenario is empty, since its run folder has the result."""

    refusal: str | None = None  # why the request could not be carried out
    reason: str = ""  # for `outcome` or `health`
    # Of a pytest test.
    outcome: Outcome | None = None
    is_error: bool = False  # it failed in its set-up or teardown
    is_expected: bool = False  # it is marked xfail, and an assertion in its body failed
    run_folders: list[str] = []
    # Of a collection.
    node_ids: list[str] | None = None  # None if pytest could not collect everything
    deselected: list[str] = []
    # Of a health check, and of a stop.
    health: HealthState | None = None
    stop_confirmed: bool = False


@dataclass(frozen=True)
class ChildResult:
    reply: ChildReply | None
    output: str  # the end of its log
    status: int | None = None  # None if the campaign was killed before the child ended
    terminated_by: Termination | None = None
    has_started: bool = False  # of a pytest test, which can fail before it starts a run

    @classmethod
    def read(
        cls, files: ChildFiles, status: int | None = None, terminated_by: Termination | None = None
    ) -> "ChildResult":
        reply, output = None, b""
        with contextlib.suppress(OSError, ValueError):
            reply = ChildReply.model_validate(json.loads(files.reply.read_bytes()))
        with contextlib.suppress(OSError), files.log.open("rb") as log:
            log.seek(max(files.log.stat().st_size - _LOG_TAIL_BYTES, 0))
            output = log.read()
        has_started = os.path.exists(files.start_marker)
        return cls(reply, output.decode(errors="replace").strip(), status, terminated_by, has_started)


@dataclass
class ChildLauncher:
    folder: Path
    interrupted: threading.Event
    grace_s: float = 10.0  # from SIGTERM, which stops the motors, to SIGKILL
    environment: Mapping[str, str] = field(default_factory=dict)
    descriptors: Sequence[int] = ()  # the child keeps these open until it ends
    cores: Sequence[int] = ()

    def run(self, request: ChildRequest, timeout_s: float) -> ChildResult:
        """Run the request, and return once the child and every process in its session have ended."""
        with _open_log(request.files.log) as log:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "twinrig.campaign.child.main", request.kind],
                cwd=self.folder,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | dict(self.environment),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=self.descriptors,
                start_new_session=True,  # so that Ctrl-C reaches it only once, through the campaign
            )
        assert child.stdin
        terminated_by: Termination | None = None
        deadline_s = time.monotonic() + timeout_s
        try:
            with contextlib.suppress(BrokenPipeError), child.stdin:
                pickle.dump((request, os.getpid(), self.descriptors, self.cores, self.grace_s), child.stdin)
            while child.poll() is None and not terminated_by:
                if self.interrupted.wait(_POLL_S):
                    terminated_by = "interruption"
                elif time.monotonic() > deadline_s:
                    terminated_by = "timeout"
        finally:
            child.terminate()
            try:
                child.wait(max_shutdown_s(self.grace_s))
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()
            terminate_session(child.pid, self.grace_s)  # the child does this too, unless it was killed
        return ChildResult.read(request.files, child.returncode, terminated_by)


def _open_log(path: Path) -> BinaryIO:
    """Open the log, or else the null device: a disk error must not prevent a stop from being sent."""
    try:
        return path.open("wb")
    except OSError:
        return Path(os.devnull).open("wb")
