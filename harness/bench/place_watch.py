"""Ends a run whose labgrid place is lost."""

import threading

from twinrig.bench.labgrid_client import POLL_S
from twinrig.bench.places import HeldPlace
from twinrig.evidence.writer import RunWriter
from twinrig.files.reason_codes import ReasonCode
from twinrig.loop.machine import Machine


class PlaceWatch:
    """The engine sees the keeper's flag by itself. This gives the reason, and notices a keeper that has failed."""

    def __init__(self, place: HeldPlace, machine: Machine, writer: RunWriter) -> None:
        self._place, self._machine, self._writer = place, machine, writer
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
        self._machine.request_stop()
        self._writer.event("aborted", code=ReasonCode.PLACE_LOST, reason=loss)
