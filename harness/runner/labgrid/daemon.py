"""The process that takes a labgrid place, watches it, and releases it once nothing can drive the rig any more.

labgrid's locks never expire, so this outlives whoever started it, however that one ends. It answers twice on stdout:
with why the place cannot be had, and later with why it is still acquired; each is null if all went well.

Acquires a labgrid place, queueing if need be, and gives it back.
"""

import contextlib
import fcntl
import json
import os
import pickle
import re
import signal
import sys
import time

from twinrig.runner.labgrid.client import (
    POLL_S,
    LabgridError,
    Monitor,
    NoAnswer,
    Pause,
    PlaceStatus,
    ResourceGone,
    rest,
)
from twinrig.runner.labgrid.lease_file import LeaseFiles, LeaseRequest
from twinrig.util.locks import try_lock

_LOOK_AGAIN_S = 30.0  # while queueing, since `wait` does not notice a coordinator that hangs


_LINGER_POLL_S = 0.25
_RETRY_S = 1.0
_RELEASE_RETRIES = 12  # at doubling intervals, so for over an hour
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Busy(Exception):
    """The message goes on from "the place "."""


class Reservation:
    def __init__(self, order: LeaseRequest, files: LeaseFiles) -> None:
        self._order, self._client, self._files = order, order.client, files
        self.monitor: Monitor | None = None
        self._keeps_turn = False

    @property
    def is_dirty(self) -> bool:
        return any(any(pattern.parent.glob(pattern.name)) for pattern in self._order.dirty_patterns)

    def take(self, pause: Pause) -> PlaceStatus:
        """Leaves the monitor listening. Raises Busy or LabgridError."""
        deadline = time.monotonic() + self._order.wait_s
        while True:
            try:
                return self._try(pause)
            except Busy:
                self.stop_listening()
                if not self._order.wait_s:
                    raise
                if not self._await_turn(deadline, pause):
                    self._keeps_turn = True  # a campaign asks again and again, and must not go to the back each time
                    raise

    def give_back(self, is_watched: bool) -> None:
        """Unless it was watched until now, it may since have been acquired by hand. Raises LabgridError."""
        if not self._keeps_turn:
            self._leave_queue()
        if self._files.read().is_ours and not is_watched:
            self._look()
        if self._files.read().is_ours:
            self._client.call("release-from", self._order.user)  # unlike `release`, it can throw nobody else out
            self._files.update(is_ours=False)

    def stop_listening(self) -> None:
        if self.monitor:
            self.monitor.close()
        self.monitor = None

    def _look(self, pause: Pause = rest) -> PlaceStatus:
        seen = self._client.show(pause)
        status = self._files.read()
        is_same = seen.holder == self._order.user and status.changed in (None, seen.changed)
        self._files.update(is_ours=status.is_ours and is_same, changed=seen.changed)
        return seen

    def _try(self, pause: Pause) -> PlaceStatus:
        seen = self._look(pause)
        self._refuse_if_busy(seen, pause)
        self.monitor = Monitor(self._client)
        failure = None if seen.holder else self._acquire()
        seen = self._look(pause)
        self._refuse_if_busy(seen, pause)
        if not seen.holder:
            raise failure or LabgridError("it was released as soon as it was acquired")
        if seen.gone_exporters:
            raise LabgridError(f"its exporter {seen.gone_exporters[0]} is gone")
        self._leave_queue()  # or after a kick the place would fall back to us, and not to whoever needs it
        return seen

    def _acquire(self) -> LabgridError | None:
        self._files.update(is_ours=True, changed=None, was_dirty=self.is_dirty)  # first, in case we are killed
        try:
            self._client.call("acquire")
        except NoAnswer:
            raise
        except LabgridError as failure:
            self._files.update(is_ours=False)
            return failure
        return None

    def _refuse_if_busy(self, seen: PlaceStatus, pause: Pause) -> None:
        if seen.holder not in (None, self._order.user):
            raise Busy(f"is held by {seen.holder}")
        if not seen.holder and seen.reservation and seen.reservation != self._files.read().token:
            owner = self._client.owner_of(seen.reservation, pause)
            if owner not in (None, self._order.user):
                raise Busy(f"is reserved for {owner}")

    def _await_turn(self, deadline: float, pause: Pause) -> bool:
        """Returns whether there is reason, and time, to look again."""
        token = self._files.read().token or self._client.reserve()
        self._files.update(token=token)
        timeout_s = min(_LOOK_AGAIN_S, deadline - time.monotonic())
        try:
            said = self._client.call("wait", token, pause=pause, timeout_s=timeout_s)
        except NoAnswer:
            return time.monotonic() < deadline
        except LabgridError:  # the coordinator has forgotten it
            said = ""
        if re.findall(r"^state: (\w+)", said, re.MULTILINE)[-1:] == ["allocated"]:
            return True
        self._leave_queue()
        return time.monotonic() < deadline

    def _leave_queue(self) -> None:
        if token := self._files.read().token:
            with contextlib.suppress(LabgridError):  # one that nobody asks after lapses by itself
                self._client.call("cancel-reservation", token)
            self._files.update(token=None)


class _Deserted(Exception):
    """The last user has gone."""


class LeaseDaemon:
    def __init__(self, order: LeaseRequest, files: LeaseFiles) -> None:
        self._order, self._files, self._tenancy = order, files, Reservation(order, files)
        self._resources: frozenset[tuple[str, str, str]] = frozenset()
        self._is_lost = self._is_watched = self._is_silent = False

    def keep(self) -> None:
        self._files.update(keeper_pid=os.getpid())
        try:
            while self._files.read().state != "asking":  # it replaces one that died, and only clears up
                self._rest()
            seen = self._tenancy.take(self._rest)
        except _Deserted:
            _answer("was given up")
        except Busy as busy:
            _answer(f"{busy}. Try again later, or give --wait.")
        except LabgridError as error:
            self._is_silent = isinstance(error, NoAnswer)
            _answer(f"cannot be had: {error}. Check the rig's `labgrid` key, the coordinator and the exporter.")
        else:
            with contextlib.suppress(_Deserted):
                self._watch(seen)
        self._files.update(state="leaving")
        fcntl.flock(self._files.lost, fcntl.LOCK_UN)
        self._tenancy.stop_listening()
        self._leave()

    def _watch(self, seen: PlaceStatus) -> None:
        """The monitor tells of a change at once. Asking now and then finds a coordinator, or a monitor, that hangs."""
        silence_s, client = self._order.max_silence_s, self._order.client
        self._resources, self._is_watched = seen.resources, True
        deadline = time.monotonic() + silence_s
        self._files.update(state="held", known_until_s=deadline)
        _answer(None)
        ask_at_s = deadline - silence_s / 2
        while True:
            self._listen()
            if self._is_lost or time.monotonic() < min(ask_at_s, deadline):
                continue
            if time.monotonic() >= deadline:
                self._is_silent, self._is_watched = True, False
                self._lose(f"the coordinator {client.coordinator} has not confirmed it for {silence_s:g} s")
                continue
            try:
                seen = client.show(self._listen, deadline - time.monotonic())
            except LabgridError:
                ask_at_s = time.monotonic() + _RETRY_S
                continue
            if seen.holder != self._order.user:
                self._lose_to(seen.holder)
            elif seen.gone_exporters:
                self._lose(f"its exporter {seen.gone_exporters[0]} went away")
            deadline = time.monotonic() + silence_s
            ask_at_s = deadline - silence_s / 2
            self._files.update(known_until_s=deadline, changed=seen.changed)

    def _listen(self) -> None:
        monitor = self._tenancy.monitor
        assert monitor
        for change in monitor.listen(POLL_S):
            if isinstance(change, ResourceGone):
                if change.resource in self._resources:
                    self._lose(f"its exporter {change.resource[0]} went away")
            elif change.before == self._order.user:
                self._lose_to(change.after)
        if monitor.has_ended:  # a coordinator that comes back has forgotten every lock
            self._is_watched = False
            self._lose(f"the connection to the coordinator {self._order.client.coordinator} broke")
        self._heed_desertion()

    def _lose_to(self, holder: str | None) -> None:
        self._lose(f"{holder} holds it now" if holder else "somebody released it, or kicked us out")
        self._files.update(is_ours=False)

    def _lose(self, how: str) -> None:
        if not self._is_lost:
            self._is_lost = True
            self._files.update(loss=how, lost_at_ns=time.time_ns())
            fcntl.flock(self._files.lost, fcntl.LOCK_EX)

    def _rest(self) -> None:
        rest()
        self._heed_desertion()

    def _heed_desertion(self) -> None:
        if try_lock(self._files.users):
            self._files.update(state="leaving")  # before another can join
            fcntl.flock(self._files.users, fcntl.LOCK_UN)
            raise _Deserted

    def _leave(self) -> None:
        remains: str | None
        if self._must_guard:
            remains = "a stop is not confirmed. It is released once `twinrig stop` has confirmed one"
        elif self._is_silent:  # nobody should wait for it a second time
            remains = "the coordinator does not answer" if self._files.read().is_ours else None
        else:
            remains = self._give_back(self._is_watched)
        fcntl.flock(self._files.status, fcntl.LOCK_UN)
        _answer(remains)
        if remains:
            self._linger()

    @property
    def _must_guard(self) -> bool:
        """labgrid's other users know nothing of dirty marks, and must not be handed a motor that may be running."""
        status = self._files.read()
        return status.is_ours and not status.was_dirty and self._tenancy.is_dirty

    def _give_back(self, is_watched: bool) -> str | None:
        try:
            self._tenancy.give_back(is_watched)
        except LabgridError as error:
            return str(error)
        return None

    def _linger(self) -> None:
        """Until the place can be released, or another keeper has taken that duty over."""
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        failures, retry_at_s = 0, 0.0
        while failures < _RELEASE_RETRIES and self._is_responsible:
            time.sleep(_LINGER_POLL_S)
            if time.monotonic() < retry_at_s or self._must_guard or not try_lock(self._files.status):
                continue
            if self._is_responsible and self._give_back(is_watched=False):
                failures, retry_at_s = failures + 1, time.monotonic() + _RETRY_S * 2 ** (failures + 1)
            fcntl.flock(self._files.status, fcntl.LOCK_UN)

    @property
    def _is_responsible(self) -> bool:
        status = self._files.read()
        return status.is_ours and status.keeper_pid == os.getpid() and os.fstat(self._files.status).st_nlink > 0


def _answer(words: str | None) -> None:
    with contextlib.suppress(OSError):  # whoever asked may be dead
        os.write(sys.stdout.fileno(), json.dumps(words).encode() + b"\n")


def main() -> None:
    for number in _SIGNALS:  # whatever ends a whole service ends the runs too, and then there is work to do
        signal.signal(number, lambda *_: None)
    order, status = pickle.load(sys.stdin.buffer)
    LeaseDaemon(order, LeaseFiles(order.stem, status)).keep()


if __name__ == "__main__":
    main()
