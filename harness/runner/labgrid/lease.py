"""Holding a rig's labgrid place: for a run, for the doctor, or for all the runs of a campaign.

Starts the keeper of a labgrid place, and sees it off.

Ends a run whose labgrid place is lost.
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
from twinrig.runner.labgrid.client import CALL_TIMEOUT_S, POLL_S, Client, rest
from twinrig.runner.labgrid.lease_file import LeaseFiles, LeaseRequest
from twinrig.runner.messages import AFTER_PLACE_LOST, PLACE_LOST
from twinrig.runner.rig_lock import UnconfirmedStops
from twinrig.schema.rig import Place, Rig, read_address
from twinrig.util.errors import Blocked, ConfigError
from twinrig.util.locks import is_locked, try_lock
from twinrig.util.reason_codes import ReasonCode
from twinrig.util.state_dir import state_path

_NOTICE_S = 0.2  # for a keeper to notice that its users have gone
_LEAVE_S = 3 * CALL_TIMEOUT_S  # it may have a reservation to cancel, a look to take, and the place to release

_HELD_VARIABLE = "TWINRIG_HELD_PLACE"
_KEEPER_GRACE_S = 2.0  # so that a keeper which is well gives its own reason first
_held_for_children: dict[int, "Lease"] = {}  # by the identity of the rig


class LeaseClient:
    """labgrid cannot tell two processes of one user apart, so a lock on this computer lets only one of them ask."""

    def __init__(self, order: LeaseRequest, files: LeaseFiles) -> None:
        self._order, self._files = order, files
        self._keeper: subprocess.Popen[bytes] | None = None
        self._answers: list[str | None] = []

    def begin(self, purpose: str) -> None:
        """Raises Blocked. `end` is due even then."""
        name = f"the labgrid place {self._order.client.place}"
        with contextlib.closing(LeaseFiles(self._order.stem)) as own:  # the lock is to be the keeper's alone
            if not self._lock(own, self._order.wait_s):
                status = own.read()
                raise Blocked(
                    f"{name} is in use by {self._order.user}, process {status.owner_pid}, for {status.purpose}. "
                    "Try again later, or give --wait."
                )
            if self._order.began_ns < own.read().lost_at_ns <= time.time_ns():  # or we would outrun whoever kicked us
                lost = f"{PLACE_LOST}: {self._order.client.place}: this command does not take it again."
                raise Blocked(f"{lost} {AFTER_PLACE_LOST}", ReasonCode.PLACE_LOST)
            own.update(state="asking", owner_pid=os.getpid(), keeper_pid=0, purpose=purpose, loss=None)
            fcntl.flock(self._files.users, fcntl.LOCK_SH)
            self._start_keeper(own)
        if not self._hear(1, None):
            raise Blocked(f"{name} cannot be had: its keeper died. Try again.")
        if refusal := self._answers[0]:
            raise Blocked(f"{name} {refusal}")

    def end(self, is_keeper_lost: bool) -> str | None:
        """Returns why the place is still acquired, if it is. This process must have stopped using it."""
        if not self._keeper:
            return None
        if is_keeper_lost:
            self._keeper.kill()
        if not self._hear(2, _LEAVE_S) and self._keeper.poll() is not None:
            self._replace_keeper()
        assert self._keeper.stdout
        self._keeper.stdout.close()
        threading.Thread(target=self._keeper.wait, name="twinrig keeper", daemon=True).start()  # it may linger
        return self._answers[1] if len(self._answers) == 2 else "its keeper has not released it yet"

    def _replace_keeper(self) -> None:
        with contextlib.closing(LeaseFiles(self._order.stem)) as own:
            if not self._lock(own, 0.0):  # another twinrig has taken it over
                self._answers = [None, None]
                return
            assert self._keeper and self._keeper.stdout
            self._keeper.stdout.close()
            own.update(state="leaving")
            self._start_keeper(own)
        self._hear(2, _LEAVE_S)

    def _lock(self, own: LeaseFiles, wait_s: float) -> bool:
        began_s = time.monotonic()
        while not try_lock(own.status):
            patience_s = _LEAVE_S if own.read().state == "leaving" else _NOTICE_S
            if time.monotonic() - began_s >= max(wait_s, patience_s):
                return False
            rest()
        return True

    def _start_keeper(self, own: LeaseFiles) -> None:
        self._answers = []
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "twinrig.runner.labgrid.daemon", self._order.client.place],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # while it lingers it must hold no pipe of a CI job open
            pass_fds=[own.status],
            start_new_session=True,
        )
        assert self._keeper.stdin
        with contextlib.suppress(BrokenPipeError), self._keeper.stdin as orders:
            orders.write(pickle.dumps((self._order, own.status)))

    def _hear(self, count: int, timeout_s: float | None) -> bool:
        assert self._keeper and self._keeper.stdout
        answers = select.poll()
        answers.register(self._keeper.stdout, select.POLLIN)
        while len(self._answers) < count:
            if not answers.poll(None if timeout_s is None else 1000 * timeout_s):
                return False
            if not (line := self._keeper.stdout.readline()):
                self._keeper.wait()
                return False
            self._answers.append(json.loads(line))
        return True


class Lease:
    """A place that a keeper holds. The keeper cannot release it while `files.users` is locked."""

    def __init__(self, order: LeaseRequest, files: LeaseFiles, owner_pid: int) -> None:
        self.name, self.coordinator, self.user = order.client.place, order.client.coordinator, order.user
        self.files, status = files, files.read()
        self.acquired_by = "campaign" if owner_pid != os.getpid() else "run" if status.is_ours else "hand"
        self._keeper_pid = status.keeper_pid
        self._how_lost = None if status.owner_pid == owner_pid else "the campaign holds it no longer"
        self.is_keeper_lost = False

    def loss(self) -> str | None:
        """Once lost, it stays lost."""
        self._how_lost = self._how_lost or self._look()
        return self._how_lost and f"{PLACE_LOST}: {self.name}: {self._how_lost}"

    def refuse_if_lost(self) -> None:
        if loss := self.loss():
            raise Blocked(f"{loss}. {AFTER_PLACE_LOST}", ReasonCode.PLACE_LOST)

    def _look(self) -> str | None:
        status = self.files.read()
        if status.keeper_pid == self._keeper_pid and (status.loss or status.state != "held"):
            return status.loss or "it has been released"
        if status.keeper_pid != self._keeper_pid or not is_locked(self.files.status):
            return "the process that watched it died"
        self.is_keeper_lost = time.monotonic() > status.known_until_s + _KEEPER_GRACE_S
        return "the process that watched it hangs" if self.is_keeper_lost else None


def use_place(
    rig: Rig,
    purpose: str,
    wait_s: float,
    cleanup: ExitStack,
    began_ns: int | None = None,
    note: Callable[[str], None] | None = None,
) -> Lease | None:
    """Take the rig's place until `cleanup`, or join the campaign that holds it for this process. Raises Blocked.

    A place that was lost since `began_ns` is not taken again. `note` is told if the place could not be released.
    """
    if not rig.place:
        return None
    order = _order(rig, rig.place, wait_s, time.time_ns() if began_ns is None else began_ns)
    owner_pid, _, stem = os.environ.get(_HELD_VARIABLE, "").partition(" ")
    try:
        files = LeaseFiles(order.stem)
        cleanup.callback(files.close)
        if stem == order.stem.name and owner_pid.isdigit():
            cleanup.callback(fcntl.flock, files.users, fcntl.LOCK_UN)
            if not try_lock(files.users, shared=True):
                raise Blocked(f"{PLACE_LOST}: {order.client.place}: it is being released.", ReasonCode.PLACE_LOST)
            held = Lease(order, files, int(owner_pid))
        else:
            held = cleanup.enter_context(_kept(order, files, purpose, note))
    except OSError as error:
        raise _unlockable(error) from error
    held.refuse_if_lost()
    return held


@contextmanager
def holding_place(rig: Rig, wait_s: float) -> Iterator[None]:
    """Hold the rig's place, if it has one, for runs in child processes. Raises Blocked if it cannot be had in time.

    A wait that runs out keeps its turn in labgrid's queue for the next call, for a minute.
    """
    with ExitStack() as cleanup:
        if held := use_place(rig, "a campaign", wait_s, cleanup):
            _held_for_children[id(rig)] = held
            cleanup.callback(_held_for_children.pop, id(rig))
        yield


def place_environment(rig: Rig) -> dict[str, str]:
    """What those children need in their environment."""
    return {_HELD_VARIABLE: f"{os.getpid()} {_stem(rig.place).name}"} if rig.place else {}


def refuse_if_place_lost(rig: Rig) -> None:
    """Inside `holding_place`, and with the same rig. Raises Blocked."""
    if held := _held_for_children.get(id(rig)):
        held.refuse_if_lost()


@contextmanager
def _kept(order: LeaseRequest, files: LeaseFiles, purpose: str, note: Callable[[str], None] | None) -> Iterator[Lease]:
    keeping, held = LeaseClient(order, files), None
    try:
        keeping.begin(purpose)
        held = Lease(order, files, os.getpid())
        yield held
    finally:
        is_keeper_lost = bool(held and held.loss() and held.is_keeper_lost)
        fcntl.flock(files.users, fcntl.LOCK_UN)  # outright, since a child that a test forked may have a copy
        if remains := keeping.end(is_keeper_lost):
            words = f"the labgrid place {order.client.place} may still be acquired: {remains}"
            with contextlib.suppress(OSError):
                print(f"twinrig: {words}", file=sys.stderr)
            if note:
                note(words)


def _order(rig: Rig, place: Place, wait_s: float, began_ns: int) -> LeaseRequest:
    given = place.client or os.environ.get("TWINRIG_LABGRID_CLIENT") or "labgrid-client"
    if not (program := shutil.which(given)):
        raise Blocked(
            f"the labgrid place {place.place} cannot be had: there is no program {given}. Install labgrid in a virtual "
            "environment of its own, and give its labgrid-client as labgrid.client or TWINRIG_LABGRID_CLIENT."
        )
    client = Client(os.path.abspath(program), _coordinator(place), place.place)
    dirty_patterns = UnconfirmedStops(rig, rig.links).patterns
    return LeaseRequest(client, _user(), place.max_silence, wait_s, began_ns, _stem(place), dirty_patterns)


def _coordinator(place: Place) -> str:
    """labgrid would assume one on this computer, where a place of the same name could be another bench."""
    refusal = f"the labgrid place {place.place} cannot be had"
    if not (given := place.coordinator or os.environ.get("LG_COORDINATOR")):
        raise Blocked(f"{refusal}: no coordinator is named. Give labgrid.coordinator, or set LG_COORDINATOR.")
    try:
        return read_address(given)
    except ConfigError as problem:
        raise Blocked(f"{refusal}: LG_COORDINATOR {problem}") from problem


def _user() -> str:
    try:
        user = os.environ["LG_USERNAME"] if "LG_USERNAME" in os.environ else getpass.getuser()
    except (KeyError, OSError) as error:
        raise Blocked("labgrid needs a name for this user, who has none. Set LG_USERNAME.") from error
    return f"{os.environ.get('LG_HOSTNAME', socket.gethostname())}/{user}"


def _stem(place: Place) -> Path:
    """One for each user, so that it is labgrid's queue that decides between users."""
    try:
        return state_path(f"{_coordinator(place)} {_user()} {place.place}", "").absolute()
    except OSError as error:
        raise _unlockable(error) from error


def _unlockable(error: OSError) -> Blocked:
    return Blocked(f"the labgrid place cannot be kept: {error}. Set TWINRIG_STATE to a folder all users can write.")


class LeaseWatch:
    """The engine sees the keeper's flag by itself. This gives the reason, and notices a keeper that has failed."""

    def __init__(self, place: Lease, instance: Instance, writer: RunWriter) -> None:
        self._place, self._instance, self._writer = place, instance, writer
        self._ended, self._is_lost = threading.Event(), False
        self._thread = threading.Thread(target=self._watch, name="twinrig place", daemon=True)
        self._thread.start()

    def end(self) -> bool:
        """Returns whether the place was lost, after a last look."""
        self._ended.set()
        self._thread.join()
        return self._is_lost

    def _watch(self) -> None:
        is_last_look = False
        while not (loss := self._place.loss()):
            if is_last_look:
                return
            is_last_look = self._ended.wait(POLL_S)
        self._is_lost = True
        self._instance.request_stop()
        self._writer.add_abort(ReasonCode.PLACE_LOST, loss)
