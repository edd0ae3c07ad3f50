"""Calls `labgrid-client`, and reads what it prints. labgrid is never imported: its pyserial would replace ours."""

import contextlib
import os
import re
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from twinrig.loop.threads import signal_when_parent_dies

Pause = Callable[[], None]  # lets a moment pass; whatever it raises ends the call

CALL_TIMEOUT_S = 30.0  # the coordinator itself waits 10 s for an exporter
POLL_S = 0.02
# With these the client would act on other places than ours, or drive a target into a state.
_UNWANTED_VARIABLES = ("LG_ENV", "LG_PLACE", "PLACE", "LG_STATE", "STATE", "LG_INITIAL_STATE", "LG_TOKEN")


class LabgridError(Exception):
    """The message goes on from "the place cannot be had: "."""


class NoAnswer(LabgridError):
    """What was asked may have been done all the same."""


@dataclass(frozen=True)
class PlaceStatus:
    """A place as the coordinator has it."""

    holder: str | None
    changed: str  # tells one acquisition from the next
    reservation: str | None
    resources: frozenset[tuple[str, str, str]]  # those acquired with it: exporter, group and name
    gone_exporters: list[str]


def rest() -> None:
    time.sleep(POLL_S)


@dataclass(frozen=True)
class Client:
    """For a process with one thread, since its children are set up between fork and exec."""

    program: str
    coordinator: str
    place: str

    def call(self, *words: str, pause: Pause = rest, timeout_s: float = CALL_TIMEOUT_S) -> str:
        deadline = time.monotonic() + timeout_s
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            process = self.start(words, output, errors)
            try:
                while process.poll() is None:
                    if time.monotonic() >= deadline:
                        raise NoAnswer(f"the coordinator {self.coordinator} did not answer within {timeout_s:.0f} s")
                    pause()
            finally:
                end_process(process)
            said = _read(errors).strip().splitlines() or [f"it ended with status {process.returncode}"]
            if process.returncode and "Could not connect" in said[-1]:
                raise NoAnswer(f"the coordinator {self.coordinator} cannot be reached")
            if process.returncode:
                complaint = re.sub(r"^(\S+: Error|Server error): (Error: )?", "", said[-1]).rstrip(".")
                raise LabgridError(f"`labgrid-client {words[0]}` says: {complaint}")
            return _read(output)

    def show(self, pause: Pause = rest, timeout_s: float = CALL_TIMEOUT_S) -> PlaceStatus:
        text = self.call("show", pause=pause, timeout_s=timeout_s)
        # The last of each wins, since a comment comes first and may have several lines.
        fields = dict(re.findall(r"^  (acquired|changed|reservation): (.*)$", text, re.MULTILINE))
        named = re.search(r"^Place '(.*)':$", text, re.MULTILINE)
        if not named or not {"acquired", "changed"} <= fields.keys():
            raise LabgridError(f"{self.program} does not describe a place as labgrid-client does")
        if named[1] != self.place:  # the client takes any part of a name, and so might take the next bench
            raise LabgridError(f"the coordinator has no place of just that name, though it has {named[1]}")
        listed = re.findall(r"^(Acquired|Orphaned) resource '.*' \((.*?)/(.*?)/.*?/(.*)\):?$", text, re.MULTILINE)
        return PlaceStatus(
            None if fields["acquired"] == "None" else fields["acquired"],
            fields["changed"],
            fields.get("reservation"),
            frozenset((exporter, group, name) for _, exporter, group, name in listed),
            [exporter for state, exporter, _, _ in listed if state == "Orphaned"],
        )

    def reserve(self) -> str:
        if not (token := re.search(r"LG_TOKEN=(\w+)", self.call("reserve", "--shell", f"name={self.place}"))):
            raise LabgridError("`labgrid-client reserve` gave no token")
        return token[1]

    def owner_of(self, token: str, pause: Pause) -> str | None:
        listing = self.call("reservations", pause=pause)
        owner = re.search(rf"^Reservation '{re.escape(token)}':\n  owner: (.*)$", listing, re.MULTILINE)
        return owner[1] if owner else None

    def start(
        self, words: tuple[str, ...], output: IO[bytes] | int, errors: IO[bytes] | int
    ) -> subprocess.Popen[bytes]:
        environment = {name: value for name, value in os.environ.items() if name not in _UNWANTED_VARIABLES}
        try:
            return subprocess.Popen(
                [self.program, "-x", self.coordinator, "-p", self.place, *words],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env=environment | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "TZ": "UTC"},
                preexec_fn=lambda: signal_when_parent_dies(signal.SIGKILL),
            )
        except OSError as error:
            raise LabgridError(f"{self.program} cannot be started: {error.strerror}") from error


@dataclass(frozen=True)
class HolderChanged:
    before: str
    after: str | None


@dataclass(frozen=True)
class ResourceGone:
    resource: tuple[str, str, str]


class Monitor:
    """One client that stays connected, and is told of each change as it happens."""

    def __init__(self, client: Client) -> None:
        self._heading = f"Place {client.place} changed:"
        self._process = client.start(("monitor",), subprocess.PIPE, subprocess.DEVNULL)
        self._unfinished, self._is_about_place = b"", False
        self.has_ended = False

    def listen(self, timeout_s: float) -> list[HolderChanged | ResourceGone]:
        assert self._process.stdout
        if not select.select([] if self.has_ended else [self._process.stdout], [], [], timeout_s)[0]:
            return []
        heard = os.read(self._process.stdout.fileno(), 2**16)
        self.has_ended = not heard
        *lines, self._unfinished = (self._unfinished + heard).split(b"\n")
        return [change for line in lines if (change := self._read_line(line.decode(errors="replace")))]

    def close(self) -> None:
        assert self._process.stdout
        end_process(self._process)
        self._process.stdout.close()
        self.has_ended = True

    def _read_line(self, line: str) -> HolderChanged | ResourceGone | None:
        if line.startswith(("Place ", "Resource ")):
            self._is_about_place = line == self._heading
        if gone := re.fullmatch(r"Resource (.*?)/(.*?)/.*?/(.*) deleted", line):
            return ResourceGone((gone[1], gone[2], gone[3]))
        if self._is_about_place and (holders := re.fullmatch(r"  acquired: (.*) -> (.*)", line)):
            return HolderChanged(holders[1], None if holders[2] == "None" else holders[2])
        return None


def end_process(process: subprocess.Popen[bytes]) -> None:
    """Gently at first, so that it can close its tunnel to a proxy."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(0.3)
    process.kill()
    process.wait()


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
