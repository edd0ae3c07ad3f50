"""Acquires a labgrid place, queueing if need be, and gives it back."""

import contextlib
import re
import time

from twinrig.bench.labgrid_client import LabgridError, Monitor, NoAnswer, Pause, Sight, rest
from twinrig.bench.place_state import Order, PlaceFiles

_LOOK_AGAIN_S = 30.0  # while queueing, since `wait` does not notice a coordinator that hangs


class Busy(Exception):
    """The message goes on from "the place "."""


class Tenancy:
    def __init__(self, order: Order, files: PlaceFiles) -> None:
        self._order, self._client, self._files = order, order.client, files
        self.monitor: Monitor | None = None
        self._keeps_turn = False

    @property
    def is_dirty(self) -> bool:
        return any(any(pattern.parent.glob(pattern.name)) for pattern in self._order.dirty_patterns)

    def take(self, pause: Pause) -> Sight:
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

    def _look(self, pause: Pause = rest) -> Sight:
        seen = self._client.show(pause)
        status = self._files.read()
        is_same = seen.holder == self._order.user and status.changed in (None, seen.changed)
        self._files.update(is_ours=status.is_ours and is_same, changed=seen.changed)
        return seen

    def _try(self, pause: Pause) -> Sight:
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

    def _refuse_if_busy(self, seen: Sight, pause: Pause) -> None:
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
