"""Holding a rig's labgrid place: for a run, for the doctor, or for all the runs of a campaign."""

import contextlib
import fcntl
import getpass
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from twinrig.bench.claims import DirtyMarks
from twinrig.bench.flags import is_raised, try_lock
from twinrig.bench.keeping import Keeping
from twinrig.bench.labgrid_client import Client
from twinrig.bench.place_state import Order, PlaceFiles
from twinrig.bench.wording import AFTER_PLACE_LOST, PLACE_LOST
from twinrig.files.errors import Blocked, Problem
from twinrig.files.place import Place, read_address
from twinrig.files.reason_codes import ReasonCode
from twinrig.files.rig import Rig
from twinrig.files.state import state_path

_HELD_VARIABLE = "TWINRIG_HELD_PLACE"
_KEEPER_GRACE_S = 2.0  # so that a keeper which is well gives its own reason first
_held_for_children: dict[int, "HeldPlace"] = {}  # by the identity of the rig


class HeldPlace:
    """A place that a keeper holds. The keeper cannot release it while `files.users` is locked."""

    def __init__(self, order: Order, files: PlaceFiles, owner_pid: int) -> None:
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
        if status.keeper_pid != self._keeper_pid or not is_raised(self.files.status):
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
) -> HeldPlace | None:
    """Take the rig's place until `cleanup`, or join the campaign that holds it for this process. Raises Blocked.

    A place that was lost since `began_ns` is not taken again. `note` is told if the place could not be released.
    """
    if not rig.place:
        return None
    order = _order(rig, rig.place, wait_s, time.time_ns() if began_ns is None else began_ns)
    owner_pid, _, stem = os.environ.get(_HELD_VARIABLE, "").partition(" ")
    try:
        files = PlaceFiles(order.stem)
        cleanup.callback(files.close)
        if stem == order.stem.name and owner_pid.isdigit():
            cleanup.callback(fcntl.flock, files.users, fcntl.LOCK_UN)
            if not try_lock(files.users, shared=True):
                raise Blocked(f"{PLACE_LOST}: {order.client.place}: it is being released.", ReasonCode.PLACE_LOST)
            held = HeldPlace(order, files, int(owner_pid))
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
def _kept(order: Order, files: PlaceFiles, purpose: str, note: Callable[[str], None] | None) -> Iterator[HeldPlace]:
    keeping, held = Keeping(order, files), None
    try:
        keeping.begin(purpose)
        held = HeldPlace(order, files, os.getpid())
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


def _order(rig: Rig, place: Place, wait_s: float, began_ns: int) -> Order:
    given = place.client or os.environ.get("TWINRIG_LABGRID_CLIENT") or "labgrid-client"
    if not (program := shutil.which(given)):
        raise Blocked(
            f"the labgrid place {place.place} cannot be had: there is no program {given}. Install labgrid in a virtual "
            "environment of its own, and give its labgrid-client as labgrid.client or TWINRIG_LABGRID_CLIENT."
        )
    client = Client(os.path.abspath(program), _coordinator(place), place.place)
    dirty_patterns = DirtyMarks(rig, rig.links).patterns
    return Order(client, _user(), place.max_silence, wait_s, began_ns, _stem(place), dirty_patterns)


def _coordinator(place: Place) -> str:
    """labgrid would assume one on this computer, where a place of the same name could be another bench."""
    refusal = f"the labgrid place {place.place} cannot be had"
    if not (given := place.coordinator or os.environ.get("LG_COORDINATOR")):
        raise Blocked(f"{refusal}: no coordinator is named. Give labgrid.coordinator, or set LG_COORDINATOR.")
    try:
        return read_address(given)
    except Problem as problem:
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
