"""Starts the keeper of a labgrid place, and sees it off."""

import contextlib
import fcntl
import json
import os
import pickle
import select
import subprocess
import sys
import threading
import time

from twinrig.bench.flags import try_lock
from twinrig.bench.labgrid_client import CALL_TIMEOUT_S, rest
from twinrig.bench.place_state import Order, PlaceFiles
from twinrig.bench.wording import AFTER_PLACE_LOST, PLACE_LOST
from twinrig.files.errors import Blocked
from twinrig.files.reason_codes import ReasonCode

_NOTICE_S = 0.2  # for a keeper to notice that its users have gone
_LEAVE_S = 3 * CALL_TIMEOUT_S  # it may have a reservation to cancel, a look to take, and the place to release


class Keeping:
    """labgrid cannot tell two processes of one user apart, so a lock on this computer lets only one of them ask."""

    def __init__(self, order: Order, files: PlaceFiles) -> None:
        self._order, self._files = order, files
        self._keeper: subprocess.Popen[bytes] | None = None
        self._answers: list[str | None] = []

    def begin(self, purpose: str) -> None:
        """Raises Blocked. `end` is due even then."""
        name = f"the labgrid place {self._order.client.place}"
        with contextlib.closing(PlaceFiles(self._order.stem)) as own:  # the lock is to be the keeper's alone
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
        with contextlib.closing(PlaceFiles(self._order.stem)) as own:
            if not self._lock(own, 0.0):  # another twinrig has taken it over
                self._answers = [None, None]
                return
            assert self._keeper and self._keeper.stdout
            self._keeper.stdout.close()
            own.update(state="leaving")
            self._start_keeper(own)
        self._hear(2, _LEAVE_S)

    def _lock(self, own: PlaceFiles, wait_s: float) -> bool:
        began_s = time.monotonic()
        while not try_lock(own.status):
            patience_s = _LEAVE_S if own.read().state == "leaving" else _NOTICE_S
            if time.monotonic() - began_s >= max(wait_s, patience_s):
                return False
            rest()
        return True

    def _start_keeper(self, own: PlaceFiles) -> None:
        self._answers = []
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "twinrig.bench.keeper", self._order.client.place],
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
