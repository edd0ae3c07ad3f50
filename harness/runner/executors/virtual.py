"""Ticks a machine in virtual time. A block that loops for ever must not make the process deaf to signals."""

import threading

from twinrig.loop.instance import Instance

_STALLED_S = 1.0


class LocalTick:
    def __init__(self, instance: Instance, may_hang: bool) -> None:
        """Python handles a signal only between its own steps, so a tick that `may_hang` runs in another thread."""
        self._instance, self._may_hang = instance, may_hang
        self._idle = threading.Event()
        self._idle.set()
        self.hung_in: str | None = None

    def run(self, ticks: int) -> None:
        self._await_interrupted_stride()
        if self.hung_in:
            return
        if not self._may_hang:
            self._instance.run(ticks)
            return
        self._idle.clear()
        threading.Thread(target=self._stride, args=(ticks,), name="twinrig tick", daemon=True).start()
        self._idle.wait()

    def _await_interrupted_stride(self) -> None:
        header = self._instance.header
        while not self._idle.is_set() and not self.hung_in:
            seen = header.sequence
            if not self._idle.wait(_STALLED_S) and seen == header.sequence:
                self.hung_in = self._instance.compiled.step_labels[header.current_step]

    def _stride(self, ticks: int) -> None:
        try:
            self._instance.run(ticks)
        finally:
            self._idle.set()
