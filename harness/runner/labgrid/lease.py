"""Hold a rig's labgrid place during a run, `twinrig doctor` or a whole campaign.

The place itself is acquired, monitored and released by a separate process, the lease daemon.
"""

import contextlib
import fcntl
import getpass
import json
import os
import pickle
import select
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from twinrig.loop.instance import Instance
from twinrig.record.writer import RunWriter
from twinrig.runner.labgrid.client import CALL_TIMEOUT_S, POLL_S, Client, sleep_briefly
from twinrig.runner.labgrid.lease_file import LeaseFiles, LeaseRequest
from twinrig.runner.messages import AFTER_PLACE_LOST, PLACE_LOST
from twinrig.runner.rig_lock import UnconfirmedStops
from twinrig.schema.rig import Place, Rig, read_address
from twinrig.util.errors import Blocked, ConfigError
from twinrig.util.locks import is_locked, try_lock
from twinrig.util.reason_codes import ReasonCode
from twinrig.util.state_dir import state_path

_NOTICE_TIMEOUT_S = 0.2  # for a daemon to notice that its users have ended
_RELEASE_TIMEOUT_S = 3 * CALL_TIMEOUT_S  # three calls: cancel the reservation, query, release
_HELD_VARIABLE = "TWINRIG_HELD_PLACE"
_DAEMON_GRACE_S = 2.0  # so that a working daemon reports its own reason first
_campaign_leases: dict[int, "Lease"] = {}  # by id(rig)


class Lease:
    """A place that a lease daemon holds. The daemon does not release it while `files.users` is locked."""

    def __init__(self, request: LeaseRequest, files: LeaseFiles, owner_pid: int) -> None:
        self.name, self.coordinator, self.user = request.client.place, request.client.coordinator, request.user
        self.files, status = files, files.read()
        self.acquired_by = "campaign" if owner_pid != os.getpid() else "run" if status.is_ours else "hand"
        self._daemon_pid = status.daemon_pid
        self._loss_reason = None if status.owner_pid == owner_pid else "the campaign no longer holds it"
        self.is_daemon_hung = False

    def loss(self) -> str | None:
        """Return why the place was lost, or None. A loss is permanent."""
        self._loss_reason = self._loss_reason or self._check_status()
        return self._loss_reason and f"{PLACE_LOST}: {self.name}: {self._loss_reason}"

    def refuse_if_lost(self) -> None:
        if loss := self.loss():
            raise Blocked(f"{loss}. {AFTER_PLACE_LOST}", ReasonCode.PLACE_LOST)

    def _check_status(self) -> str | None:
        status = self.files.read()
        if status.daemon_pid == self._daemon_pid and (status.loss or status.state != "held"):
            return status.loss or "it has been released"
        if status.daemon_pid != self._daemon_pid or not is_locked(self.files.status):
            return "the lease daemon died"
        self.is_daemon_hung = time.monotonic() > status.known_until_s + _DAEMON_GRACE_S
        return "the lease daemon hangs" if self.is_daemon_hung else None


class LeaseWatch:
    """A thread that aborts a run when its place is lost.

    The engine stops by itself when the daemon locks `.lost`. This records the reason, and detects a failed daemon.
    """

    def __init__(self, place: Lease, instance: Instance, writer: RunWriter) -> None:
        self._place, self._instance, self._writer = place, instance, writer
        self._ended, self._was_lost = threading.Event(), False
        self._thread = threading.Thread(target=self._watch, name="twinrig place", daemon=True)
        self._thread.start()

    def end(self) -> bool:
        """Check once more, end the thread, and return whether the place was lost."""
        self._ended.set()
        self._thread.join()
        return self._was_lost

    def _watch(self) -> None:
        is_last_check = False
        while not (loss := self._place.loss()):
            if is_last_check:
                return
            is_last_check = self._ended.wait(POLL_S)
        self._was_lost = True
        self._instance.request_stop()
        self._writer.add_abort(ReasonCode.PLACE_LOST, loss)


def use_place(
    rig: Rig,
    purpose: str,
    wait_s: float,
    cleanup: ExitStack,
    began_ns: int | None = None,
    note: Callable[[str], None] | None = None,
) -> Lease | None:
    """Hold the rig's place until `cleanup` closes, or join the lease of the parent campaign. Raises Blocked.

    A place that was lost since `began_ns` is not acquired again. `note` is called if the place cannot be released.
    """
    if not rig.place:
        return None
    request = _make_request(rig, rig.place, wait_s, time.time_ns() if began_ns is None else began_ns)
    owner_pid, _, stem = os.environ.get(_HELD_VARIABLE, "").partition(" ")
    try:
        files = LeaseFiles(request.stem)
        cleanup.callback(files.close)
        if stem == request.stem.name and owner_pid.isdigit():
            cleanup.callback(fcntl.flock, files.users, fcntl.LOCK_UN)
            if not try_lock(files.users, shared=True):
                raise Blocked(f"{PLACE_LOST}: {request.client.place}: it is being released.", ReasonCode.PLACE_LOST)
            lease = Lease(request, files, int(owner_pid))
        else:
            lease = cleanup.enter_context(_own_lease(request, files, purpose, note))
    except OSError as error:
        raise _state_folder_error(error) from error
    lease.refuse_if_lost()
    return lease


@contextmanager
def holding_place(rig: Rig, wait_s: float) -> Iterator[None]:
    """Hold the rig's place, if it has one, for runs in child processes. Raises Blocked after `wait_s`.

    After a time-out, the position in labgrid's queue is kept for a minute, for the next call.
    """
    with ExitStack() as cleanup:
        if lease := use_place(rig, "a campaign", wait_s, cleanup):
            _campaign_leases[id(rig)] = lease
            cleanup.callback(_campaign_leases.pop, id(rig))
        yield


def place_environment(rig: Rig) -> dict[str, str]:
    """Return the environment variables with which a child process joins the lease of `holding_place`."""
    return {_HELD_VARIABLE: f"{os.getpid()} {_files_stem(rig.place).name}"} if rig.place else {}


def refuse_if_place_lost(rig: Rig) -> None:
    """Raise Blocked if the place that `holding_place` holds for this rig object has been lost."""
    if lease := _campaign_leases.get(id(rig)):
        lease.refuse_if_lost()


@contextmanager
def _own_lease(
    request: LeaseRequest, files: LeaseFiles, purpose: str, note: Callable[[str], None] | None
) -> Iterator[Lease]:
    daemon, lease = LeaseClient(request, files), None
    try:
        daemon.acquire(purpose)
        lease = Lease(request, files, os.getpid())
        yield lease
    finally:
        is_daemon_hung = bool(lease and lease.loss() and lease.is_daemon_hung)
        fcntl.flock(files.users, fcntl.LOCK_UN)  # explicitly, since a forked child may have a copy of it
        if problem := daemon.release(is_daemon_hung):
            message = f"the labgrid place {request.client.place} may still be acquired: {problem}"
            with contextlib.suppress(OSError):
                print(f"twinrig: {message}", file=sys.stderr)
            if note:
                note(message)


class LeaseClient:
    """The parent's side of a lease daemon.

    labgrid cannot tell two processes of one user apart, so a file lock lets only one on this computer have a daemon.
    """

    def __init__(self, request: LeaseRequest, files: LeaseFiles) -> None:
        self._request, self._files = request, files
        self._daemon: subprocess.Popen[bytes] | None = None
        self._replies: list[str | None] = []

    def acquire(self, purpose: str) -> None:
        """Start the daemon, and wait until it has the place. Raises Blocked; call `release` even then."""
        name = f"the labgrid place {self._request.client.place}"
        with contextlib.closing(LeaseFiles(self._request.stem)) as daemon_files:  # only the daemon may keep the lock
            if not self._lock(daemon_files, self._request.wait_s):
                status = daemon_files.read()
                raise Blocked(
                    f"{name} is in use by {self._request.user}, process {status.owner_pid}, for {status.purpose}. "
                    "Try again later, or give --wait."
                )
            # Otherwise a command's next run could take the place back before the user who needs it acquires it.
            if self._request.began_ns < daemon_files.read().lost_at_ns <= time.time_ns():
                lost = f"{PLACE_LOST}: {self._request.client.place}: this command does not take it again."
                raise Blocked(f"{lost} {AFTER_PLACE_LOST}", ReasonCode.PLACE_LOST)
            daemon_files.update(state="asking", owner_pid=os.getpid(), daemon_pid=0, purpose=purpose, loss=None)
            fcntl.flock(self._files.users, fcntl.LOCK_SH)
            self._start_daemon(daemon_files)
        if not self._read_replies(1, None):
            raise Blocked(f"{name} cannot be acquired: the lease daemon died. Try again.")
        if problem := self._replies[0]:
            raise Blocked(f"{name} {problem}")

    def release(self, is_daemon_hung: bool) -> str | None:
        """Wait for the daemon to release the place, which this process must no longer use.

        Returns why the place is still acquired, or None.
        """
        if not self._daemon:
            return None
        if is_daemon_hung:
            self._daemon.kill()
        if not self._read_replies(2, _RELEASE_TIMEOUT_S) and self._daemon.poll() is not None:
            self._replace_daemon()
        assert self._daemon.stdout
        self._daemon.stdout.close()
        # The daemon may go on retrying the release, so it is reaped in the background.
        threading.Thread(target=self._daemon.wait, name="twinrig lease daemon", daemon=True).start()
        return self._replies[1] if len(self._replies) == 2 else "the lease daemon has not released it yet"

    def _replace_daemon(self) -> None:
        """Start a new daemon, only to release the place of one that died."""
        with contextlib.closing(LeaseFiles(self._request.stem)) as daemon_files:
            if not self._lock(daemon_files, 0.0):  # another twinrig has taken it over
                self._replies = [None, None]
                return
            assert self._daemon and self._daemon.stdout
            self._daemon.stdout.close()
            daemon_files.update(state="leaving")
            self._start_daemon(daemon_files)
        self._read_replies(2, _RELEASE_TIMEOUT_S)

    def _lock(self, daemon_files: LeaseFiles, wait_s: float) -> bool:
        started_s = time.monotonic()
        while not try_lock(daemon_files.status):
            timeout_s = _RELEASE_TIMEOUT_S if daemon_files.read().state == "leaving" else _NOTICE_TIMEOUT_S
            if time.monotonic() - started_s >= max(wait_s, timeout_s):
                return False
            sleep_briefly()
        return True

    def _start_daemon(self, daemon_files: LeaseFiles) -> None:
        self._replies = []
        self._daemon = subprocess.Popen(
            [sys.executable, "-P", "-m", "twinrig.runner.labgrid.daemon", self._request.client.place],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # it may outlive a CI job, and must not keep that job's pipe open
            pass_fds=[daemon_files.status],
            start_new_session=True,
        )
        assert self._daemon.stdin
        with contextlib.suppress(BrokenPipeError), self._daemon.stdin as stdin:
            stdin.write(pickle.dumps((self._request, daemon_files.status)))

    def _read_replies(self, count: int, timeout_s: float | None) -> bool:
        """Wait until the daemon has sent `count` replies in all. Returns False on a time-out, or if it has died."""
        assert self._daemon and self._daemon.stdout
        poller = select.poll()
        poller.register(self._daemon.stdout, select.POLLIN)
        while len(self._replies) < count:
            if not poller.poll(None if timeout_s is None else 1000 * timeout_s):
                return False
            if not (line := self._daemon.stdout.readline()):
                self._daemon.wait()
                return False
            self._replies.append(json.loads(line))
        return True


def _make_request(rig: Rig, place: Place, wait_s: float, began_ns: int) -> LeaseRequest:
    given = place.client or os.environ.get("TWINRIG_LABGRID_CLIENT") or "labgrid-client"
    if not (program := shutil.which(given)):
        raise Blocked(
            f"the labgrid place {place.place} cannot be acquired: there is no program {given}. Install labgrid in "
            "its own virtual environment, and give its labgrid-client as labgrid.client or TWINRIG_LABGRID_CLIENT."
        )
    client = Client(os.path.abspath(program), _coordinator(place), place.place)
    lockout_patterns = UnconfirmedStops(rig, rig.links).patterns
    return LeaseRequest(client, _user(), place.max_silence, wait_s, began_ns, _files_stem(place), lockout_patterns)


def _coordinator(place: Place) -> str:
    """Return the coordinator's address. labgrid's default, localhost, could have another bench of the same name."""
    prefix = f"the labgrid place {place.place} cannot be acquired"
    if not (given := place.coordinator or os.environ.get("LG_COORDINATOR")):
        raise Blocked(f"{prefix}: no coordinator is named. Give labgrid.coordinator, or set LG_COORDINATOR.")
    try:
        return read_address(given)
    except ConfigError as error:
        raise Blocked(f"{prefix}: LG_COORDINATOR {error}") from error


def _user() -> str:
    try:
        user = os.environ["LG_USERNAME"] if "LG_USERNAME" in os.environ else getpass.getuser()
    except (KeyError, OSError) as error:
        raise Blocked("labgrid needs a user name, and this account has none. Set LG_USERNAME.") from error
    return f"{os.environ.get('LG_HOSTNAME', socket.gethostname())}/{user}"


def _files_stem(place: Place) -> Path:
    """Return the path of the lease's files. Each user has their own, so labgrid's queue decides between users."""
    try:
        return state_path(f"{_coordinator(place)} {_user()} {place.place}", "").absolute()
    except OSError as error:
        raise _state_folder_error(error) from error


def _state_folder_error(error: OSError) -> Blocked:
    return Blocked(f"the labgrid lease cannot be stored: {error}. Set TWINRIG_STATE to a folder all users can write.")
