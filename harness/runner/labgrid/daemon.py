"""The lease daemon: a process that acquires a labgrid place, monitors it, and releases it when no run can use it.

labgrid's locks never expire, so the daemon outlives its parent, however that one ends. It writes two lines of JSON to
stdout: why the place cannot be acquired, and later why it is still acquired. Each is null if there is no problem.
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
    NoReply,
    Pause,
    PlaceStatus,
    ResourceDeleted,
    sleep_briefly,
)
from twinrig.runner.labgrid.lease_file import LeaseFiles, LeaseRequest
from twinrig.util.locks import try_lock

_QUEUE_POLL_S = 30.0  # while queueing, since `wait` does not notice a coordinator that hangs
_RELEASE_POLL_S = 0.25
_RETRY_S = 1.0
_RELEASE_RETRIES = 12  # at doubling intervals, so for over an hour
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class PlaceBusy(Exception):
    """Another user has the place. The message continues the sentence "the place "."""


class Reservation:
    """The calls to the coordinator that queue for a place, acquire it and release it."""

    def __init__(self, request: LeaseRequest, files: LeaseFiles) -> None:
        self._request, self._client, self._files = request, request.client, files
        self.monitor: Monitor | None = None
        self._keeps_queue_position = False

    @property
    def is_locked_out(self) -> bool:
        return any(any(pattern.parent.glob(pattern.name)) for pattern in self._request.lockout_patterns)

    def acquire(self, pause: Pause) -> PlaceStatus:
        """Acquire the place, queueing for up to `wait_s`, and start the monitor. Raises PlaceBusy or LabgridError."""
        deadline = time.monotonic() + self._request.wait_s
        while True:
            try:
                return self._try_to_acquire(pause)
            except PlaceBusy:
                self.close_monitor()
                if not self._request.wait_s:
                    raise
                if not self._wait_in_queue(deadline, pause):
                    self._keeps_queue_position = True  # a campaign retries, and must not start from the back
                    raise

    def release(self, was_monitored: bool) -> None:
        """Release the place if twinrig acquired it. Raises LabgridError.

        Unless it was monitored until now, it is queried first, since the user may have acquired it by hand meanwhile.
        """
        if not self._keeps_queue_position:
            self._leave_queue()
        if self._files.read().is_ours and not was_monitored:
            self._query()
        if self._files.read().is_ours:
            self._client.call("release-from", self._request.user)  # unlike `release`, this cannot affect another holder
            self._files.update(is_ours=False)

    def close_monitor(self) -> None:
        if self.monitor:
            self.monitor.close()
        self.monitor = None

    def _query(self, pause: Pause = sleep_briefly) -> PlaceStatus:
        place = self._client.show(pause)
        status = self._files.read()
        is_same = place.holder == self._request.user and status.changed in (None, place.changed)
        self._files.update(is_ours=status.is_ours and is_same, changed=place.changed)
        return place

    def _try_to_acquire(self, pause: Pause) -> PlaceStatus:
        place = self._query(pause)
        self._refuse_if_busy(place, pause)
        self.monitor = Monitor(self._client)
        failure = None if place.holder else self._call_acquire()
        place = self._query(pause)
        self._refuse_if_busy(place, pause)
        if not place.holder:
            raise failure or LabgridError("it was released as soon as it was acquired")
        if place.missing_exporters:
            raise LabgridError(f"its exporter {place.missing_exporters[0]} is offline")
        self._leave_queue()  # otherwise, after a kick, the place would be allocated to us again
        return place

    def _call_acquire(self) -> LabgridError | None:
        # Written first, in case this process is killed during the call.
        self._files.update(is_ours=True, changed=None, was_locked_out=self.is_locked_out)
        try:
            self._client.call("acquire")
        except NoReply:
            raise
        except LabgridError as failure:
            self._files.update(is_ours=False)
            return failure
        return None

    def _refuse_if_busy(self, place: PlaceStatus, pause: Pause) -> None:
        if place.holder not in (None, self._request.user):
            raise PlaceBusy(f"is held by {place.holder}")
        if not place.holder and place.reservation and place.reservation != self._files.read().token:
            owner = self._client.owner_of(place.reservation, pause)
            if owner not in (None, self._request.user):
                raise PlaceBusy(f"is reserved for {owner}")

    def _wait_in_queue(self, deadline: float, pause: Pause) -> bool:
        """Wait for our reservation to be allocated. Return whether to try again."""
        token = self._files.read().token or self._client.reserve()
        self._files.update(token=token)
        timeout_s = min(_QUEUE_POLL_S, deadline - time.monotonic())
        try:
            output = self._client.call("wait", token, pause=pause, timeout_s=timeout_s)
        except NoReply:
            return time.monotonic() < deadline
        except LabgridError:  # the coordinator no longer has the reservation
            output = ""
        if re.findall(r"^state: (\w+)", output, re.MULTILINE)[-1:] == ["allocated"]:
            return True
        self._leave_queue()
        return time.monotonic() < deadline

    def _leave_queue(self) -> None:
        if token := self._files.read().token:
            with contextlib.suppress(LabgridError):  # a reservation that is not polled expires anyway
                self._client.call("cancel-reservation", token)
            self._files.update(token=None)


class _NoUsers(Exception):
    """The last process that used the place has ended."""


class LeaseDaemon:
    """The life cycle of one lease: acquire, monitor, release."""

    def __init__(self, request: LeaseRequest, files: LeaseFiles) -> None:
        self._request, self._files, self._reservation = request, files, Reservation(request, files)
        self._resources: frozenset[tuple[str, str, str]] = frozenset()
        self._is_lost = self._is_monitored = self._is_unreachable = False

    def run(self) -> None:
        self._files.update(daemon_pid=os.getpid())
        try:
            while self._files.read().state != "asking":  # this daemon replaces one that died, and only releases
                self._pause()
            place = self._reservation.acquire(self._pause)
        except _NoUsers:
            _reply("was not acquired, since the request was cancelled")
        except PlaceBusy as busy:
            _reply(f"{busy}. Try again later, or give --wait.")
        except LabgridError as error:
            self._is_unreachable = isinstance(error, NoReply)
            _reply(f"cannot be acquired: {error}. Check the `labgrid` key, the coordinator and the exporter.")
        else:
            with contextlib.suppress(_NoUsers):
                self._monitor_place(place)
        self._files.update(state="leaving")
        fcntl.flock(self._files.lost, fcntl.LOCK_UN)
        self._reservation.close_monitor()
        self._finish()

    def _monitor_place(self, place: PlaceStatus) -> None:
        """Watch for the loss of the place until it has no users.

        The monitor reports a change at once. Periodic queries detect a coordinator or a monitor that hangs.
        """
        silence_s, client = self._request.max_silence_s, self._request.client
        self._resources, self._is_monitored = place.resources, True
        deadline = time.monotonic() + silence_s
        self._files.update(state="held", known_until_s=deadline)
        _reply(None)
        query_at_s = deadline - silence_s / 2
        while True:
            self._read_monitor()
            if self._is_lost or time.monotonic() < min(query_at_s, deadline):
                continue
            if time.monotonic() >= deadline:
                self._is_unreachable, self._is_monitored = True, False
                self._mark_lost(f"the coordinator {client.coordinator} has not confirmed it for {silence_s:g} s")
                continue
            try:
                place = client.show(self._read_monitor, deadline - time.monotonic())
            except LabgridError:
                query_at_s = time.monotonic() + _RETRY_S
                continue
            if place.holder != self._request.user:
                self._mark_lost_to(place.holder)
            elif place.missing_exporters:
                self._mark_lost(f"its exporter {place.missing_exporters[0]} went offline")
            deadline = time.monotonic() + silence_s
            query_at_s = deadline - silence_s / 2
            self._files.update(known_until_s=deadline, changed=place.changed)

    def _read_monitor(self) -> None:
        monitor = self._reservation.monitor
        assert monitor
        for change in monitor.read_changes(POLL_S):
            if isinstance(change, ResourceDeleted):
                if change.resource in self._resources:
                    self._mark_lost(f"its exporter {change.resource[0]} went offline")
            elif change.before == self._request.user:
                self._mark_lost_to(change.after)
        if monitor.has_ended:  # a coordinator that restarts loses every lock
            self._is_monitored = False
            self._mark_lost(f"the connection to the coordinator {self._request.client.coordinator} was lost")
        self._check_users()

    def _mark_lost_to(self, holder: str | None) -> None:
        self._mark_lost(f"{holder} holds it now" if holder else "it was released, or taken with --kick")
        self._files.update(is_ours=False)

    def _mark_lost(self, reason: str) -> None:
        if not self._is_lost:
            self._is_lost = True
            self._files.update(loss=reason, lost_at_ns=time.time_ns())
            fcntl.flock(self._files.lost, fcntl.LOCK_EX)

    def _pause(self) -> None:
        sleep_briefly()
        self._check_users()

    def _check_users(self) -> None:
        if try_lock(self._files.users):
            self._files.update(state="leaving")  # before a new user can join
            fcntl.flock(self._files.users, fcntl.LOCK_UN)
            raise _NoUsers

    def _finish(self) -> None:
        problem: str | None
        if self._must_keep_place:
            problem = "a stop is not confirmed. It is released once `twinrig stop` has confirmed one"
        elif self._is_unreachable:  # do not make the caller wait for a second time-out
            problem = "the coordinator does not reply" if self._files.read().is_ours else None
        else:
            problem = self._release(self._is_monitored)
        fcntl.flock(self._files.status, fcntl.LOCK_UN)
        _reply(problem)
        if problem:
            self._retry_release()

    @property
    def _must_keep_place(self) -> bool:
        """Whether a motor may still be running. labgrid's other users cannot see twinrig's lockout."""
        status = self._files.read()
        return status.is_ours and not status.was_locked_out and self._reservation.is_locked_out

    def _release(self, was_monitored: bool) -> str | None:
        try:
            self._reservation.release(was_monitored)
        except LabgridError as error:
            return str(error)
        return None

    def _retry_release(self) -> None:
        """Keep trying until the place is released, or another daemon has taken it over."""
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        failures, retry_at_s = 0, 0.0
        while failures < _RELEASE_RETRIES and self._is_responsible:
            time.sleep(_RELEASE_POLL_S)
            if time.monotonic() < retry_at_s or self._must_keep_place or not try_lock(self._files.status):
                continue
            if self._is_responsible and self._release(was_monitored=False):
                failures, retry_at_s = failures + 1, time.monotonic() + _RETRY_S * 2 ** (failures + 1)
            fcntl.flock(self._files.status, fcntl.LOCK_UN)

    @property
    def _is_responsible(self) -> bool:
        status = self._files.read()
        return status.is_ours and status.daemon_pid == os.getpid() and os.fstat(self._files.status).st_nlink > 0


def _reply(problem: str | None) -> None:
    with contextlib.suppress(OSError):  # the parent may be dead
        os.write(sys.stdout.fileno(), json.dumps(problem).encode() + b"\n")


def main() -> None:
    # A signal to a whole service ends the runs too. The daemon must survive it to release the place.
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
    request, status = pickle.load(sys.stdin.buffer)
    LeaseDaemon(request, LeaseFiles(request.stem, status)).run()


if __name__ == "__main__":
    main()
