"""Sends an errand to a child process, and sees that it ends: no test's crash or hang can take a campaign down.

What a campaign asks of a child process.
"""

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
from typing import Any, BinaryIO, Literal

from twinrig.campaign.child.process_tree import end_session, longest_ending_s
from twinrig.runner.options import Options

BEGUN_SUFFIX = ".begun"  # of a file beside the answer, once a pytest test is past its start-up

_POLL_S = 0.05
_TAIL_BYTES = 6000


@dataclass(frozen=True)
class ChildRequest:
    kind: Literal["collect", "check", "scenario", "pytest", "stop"]
    options: Options
    targets: list[str]
    answer: Path  # where it leaves one JSON document, which outlasts the campaign's own death
    case: str | None = None
    cool_below_degc: float | None = None


@dataclass(frozen=True)
class ChildResult:
    answer: dict[str, Any] | None
    output: str  # its end
    status: int | None = None  # None if the campaign died before it did
    cut_by: str | None = None  # "timeout" or "interruption"
    has_begun: bool = False  # a pytest test, which can fail before it begins a run

    @classmethod
    def read(cls, answer: Path, log: Path, status: int | None = None, cut_by: str | None = None) -> "ChildResult":
        content, output = None, b""
        with contextlib.suppress(OSError, ValueError):
            content = json.loads(answer.read_bytes())
        with contextlib.suppress(OSError), log.open("rb") as file:
            file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
            output = file.read()
        has_begun = os.path.exists(answer.with_suffix(BEGUN_SUFFIX))
        return cls(content, output.decode(errors="replace").strip(), status, cut_by, has_begun)


@dataclass
class ChildLauncher:
    folder: Path
    interrupted: threading.Event
    grace_s: float = 10.0  # from being asked to end, which stops the motors, to being killed
    environment: Mapping[str, str] = field(default_factory=dict)
    descriptors: Sequence[int] = ()  # held open until the child has ended
    cores: Sequence[int] = ()

    def send(self, request: ChildRequest, log: Path, timeout_s: float) -> ChildResult:
        with _open_log(log) as output:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "twinrig.campaign.child.main", request.kind],
                cwd=self.folder,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | dict(self.environment),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=self.descriptors,
                start_new_session=True,  # so that it is told to end once, by the campaign
            )
        assert child.stdin
        cut_by, deadline = None, time.monotonic() + timeout_s
        try:
            with contextlib.suppress(BrokenPipeError), child.stdin:
                pickle.dump((request, os.getpid(), self.descriptors, self.cores, self.grace_s), child.stdin)
            while child.poll() is None and not cut_by:
                is_interrupted = self.interrupted.wait(_POLL_S)
                cut_by = "interruption" if is_interrupted else "timeout" if time.monotonic() > deadline else None
        finally:
            child.terminate()
            try:
                child.wait(longest_ending_s(self.grace_s))
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()
            end_session(child.pid, self.grace_s)  # it does that itself, unless it was killed
        return ChildResult.read(request.answer, log, child.returncode, cut_by)


def _open_log(log: Path) -> BinaryIO:
    """A failing disk must not keep a stop from being sent."""
    try:
        return log.open("wb")
    except OSError:
        return Path(os.devnull).open("wb")
