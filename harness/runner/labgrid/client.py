"""A wrapper for the `labgrid-client` command. labgrid is never imported, since its fork of pyserial conflicts."""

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

Pause = Callable[[], None]  # waits briefly between two polls; an exception from it cancels the call

CALL_TIMEOUT_S = 30.0  # the coordinator itself waits 10 s for an exporter
POLL_S = 0.02
# With these the client would act on other places, or switch a target to a labgrid state.
_HIDDEN_VARIABLES = ("LG_ENV", "LG_PLACE", "PLACE", "LG_STATE", "STATE", "LG_INITIAL_STATE", "LG_TOKEN")


class LabgridError(Exception):
    """A failed call. The message continues the sentence "the place cannot be acquired: "."""


class NoReply(LabgridError):
    """The coordinator did not reply. The request may have been carried out anyway."""


@dataclass(frozen=True)
class PlaceStatus:
    """The state of a place, as the coordinator reports it."""

    holder: str | None
    changed: str  # a time stamp, which distinguishes one acquisition from the next
    reservation: str | None
    resources: frozenset[tuple[str, str, str]]  # those acquired with it: exporter, group and name
    missing_exporters: list[str]


def sleep_briefly() -> None:
    time.sleep(POLL_S)


@dataclass(frozen=True)
class Client:
    """Calls of `labgrid-client` for one place. Use it only in a single-threaded process, since it uses preexec_fn."""

    program: str
    coordinator: str
    place: str

    def call(self, *arguments: str, pause: Pause = sleep_briefly, timeout_s: float = CALL_TIMEOUT_S) -> str:
        """Run one subcommand, and return its output. Raises LabgridError."""
        deadline = time.monotonic() + timeout_s
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            process = self.start(arguments, output, errors)
            try:
                while process.poll() is None:
                    if time.monotonic() >= deadline:
                        raise NoReply(f"the coordinator {self.coordinator} did not reply within {timeout_s:.0f} s")
                    pause()
            finally:
                end_process(process)
            error_lines = _read(errors).strip().splitlines() or [f"it exited with status {process.returncode}"]
            if process.returncode and "Could not connect" in error_lines[-1]:
                raise NoReply(f"the coordinator {self.coordinator} cannot be reached")
            if process.returncode:
                message = re.sub(r"^(\S+: Error|Server error): (Error: )?", "", error_lines[-1]).rstrip(".")
                raise LabgridError(f"`labgrid-client {arguments[0]}` failed: {message}")
            return _read(output)

    def show(self, pause: Pause = sleep_briefly, timeout_s: float = CALL_TIMEOUT_S) -> PlaceStatus:
        text = self.call("show", pause=pause, timeout_s=timeout_s)
        # The last match wins, since the place's comment comes first and could contain similar lines.
        fields = dict(re.findall(r"^  (acquired|changed|reservation): (.*)$", text, re.MULTILINE))
        heading = re.search(r"^Place '(.*)':$", text, re.MULTILINE)
        if not heading or not {"acquired", "changed"} <= fields.keys():
            raise LabgridError(f"{self.program} does not describe a place as labgrid-client does")
        if heading[1] != self.place:  # the client accepts part of a name, which could match another bench
            raise LabgridError(f"the coordinator has no place with exactly that name, only {heading[1]}")
        resources = re.findall(r"^(Acquired|Orphaned) resource '.*' \((.*?)/(.*?)/.*?/(.*)\):?$", text, re.MULTILINE)
        return PlaceStatus(
            None if fields["acquired"] == "None" else fields["acquired"],
            fields["changed"],
            fields.get("reservation"),
            frozenset((exporter, group, name) for _, exporter, group, name in resources),
            [exporter for state, exporter, _, _ in resources if state == "Orphaned"],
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
        self, arguments: tuple[str, ...], output: IO[bytes] | int, errors: IO[bytes] | int
    ) -> subprocess.Popen[bytes]:
        environment = {name: value for name, value in os.environ.items() if name not in _HIDDEN_VARIABLES}
        try:
            return subprocess.Popen(
                [self.program, "-x", self.coordinator, "-p", self.place, *arguments],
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
class ResourceDeleted:
    resource: tuple[str, str, str]


class Monitor:
    """A `labgrid-client monitor` process, which stays connected and reports each change at once."""

    def __init__(self, client: Client) -> None:
        self._heading = f"Place {client.place} changed:"
        self._process = client.start(("monitor",), subprocess.PIPE, subprocess.DEVNULL)
        self._partial_line, self._is_about_place = b"", False
        self.has_ended = False

    def read_changes(self, timeout_s: float) -> list[HolderChanged | ResourceDeleted]:
        assert self._process.stdout
        if not select.select([] if self.has_ended else [self._process.stdout], [], [], timeout_s)[0]:
            return []
        data = os.read(self._process.stdout.fileno(), 2**16)
        self.has_ended = not data
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        return [change for line in lines if (change := self._parse_line(line.decode(errors="replace")))]

    def close(self) -> None:
        assert self._process.stdout
        end_process(self._process)
        self._process.stdout.close()
        self.has_ended = True

    def _parse_line(self, line: str) -> HolderChanged | ResourceDeleted | None:
        if line.startswith(("Place ", "Resource ")):
            self._is_about_place = line == self._heading
        if deleted := re.fullmatch(r"Resource (.*?)/(.*?)/.*?/(.*) deleted", line):
            return ResourceDeleted((deleted[1], deleted[2], deleted[3]))
        if self._is_about_place and (holders := re.fullmatch(r"  acquired: (.*) -> (.*)", line)):
            return HolderChanged(holders[1], None if holders[2] == "None" else holders[2])
        return None


def end_process(process: subprocess.Popen[bytes]) -> None:
    """Terminate a client, and kill it if it has not exited after a moment in which to close its proxy tunnel."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(0.3)
    process.kill()
    process.wait()


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
