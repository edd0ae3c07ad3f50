"""The supervisor's half of a real-time run: the engine's process, and the guard that takes over from it."""

import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from twinrig.loop.guard import BEAT_NS, EngineStatus, Guard, guard_engine
from twinrig.loop.instance import Instance
from twinrig.loop.jit import loader
from twinrig.loop.jit.cache import object_code
from twinrig.loop.jit.structs import view
from twinrig.runner.executors import scheduling
from twinrig.runner.executors.engine_process import EngineProcess
from twinrig.runner.messages import describe_exit

ENTRIES = {"loop.guard": guard_engine}
_PATIENCE_S = 10.0  # how long the engine waits for Python, before and after the run


def hang_timeout_s(max_gap_s: float, period_s: float) -> float:
    """Longer than any gap that the rig tolerates."""
    return max(1.5 * max_gap_s, 0.05) + 2 * period_s


def engine_settings(max_gap_s: float, period_ns: int) -> dict[str, int]:
    period_s = period_ns / 1e9
    # The guard's thread may lack priority and share its core, so its silence is given longer than the engine's.
    hang_ticks = math.ceil(2 * hang_timeout_s(max_gap_s, period_s) / period_s)
    timing = {"spin_ns": scheduling.spin_ns(period_ns), "patience_ticks": math.ceil(_PATIENCE_S / period_s)}
    return {"realtime": 1, "guarded": 1, "hang_ticks": hang_ticks, **timing}


class Supervisor:
    def __init__(self, instance: Instance, standby: Instance, descriptors: Sequence[int], max_gap_s: float) -> None:
        self._instance, self.standby = instance, standby
        self.engine = EngineProcess(instance, descriptors, "engine")
        self._guard_memory = np.zeros((), Guard.dtype)
        self._guard = view(Guard, self._guard_memory.data)
        self._guard.engine_pid, self._guard.standby = self.engine.pid, standby.address
        self._guard.tick_entry = standby.link_here()
        self._guard.hang_beats = math.ceil(hang_timeout_s(max_gap_s, instance.period_s) * 1e9 / BEAT_NS)
        self._guard_entry = loader.load(object_code(ENTRIES)["loop.guard"])
        self._guard_ended = threading.Event()
        self._guard_ended.set()

    def launch(self, stop_flags: Sequence[int], handover: bytes) -> dict[str, Any]:
        self._guard_ended.clear()
        threading.Thread(target=self._stand_guard, name="twinrig guard", daemon=True).start()
        while not self._instance.header.supervisor_beat:  # the engine would take a free mutex for a death
            time.sleep(0.001)
        granted = self.engine.launch(stop_flags, handover)
        self._guard.engine_thread = granted.pop("thread")
        return granted

    @property
    def has_ended(self) -> bool:
        """The tick has closed, or the guard has finished stopping in its place."""
        if not self._instance.header.sequence and self.engine.has_ended():
            self._guard.dismissed = 1
        return self._guard_ended.is_set()

    @property
    def took_over(self) -> bool:
        return self._guard.status in (EngineStatus.DIED, EngineStatus.HUNG)

    def describe_takeover(self) -> str:
        step = self._instance.header.current_step
        labels = self._instance.compiled.step_labels
        place = f" in the block `{labels[step]}`" if 0 <= step < len(labels) else ""
        if self._guard.status == EngineStatus.HUNG:
            return f"the engine hung{place}; the supervisor killed it and stopped the rig"
        return f"the engine died ({describe_exit(self.end())}){place}; the supervisor stopped the rig"

    def end(self) -> int:
        """If the tick is still going, the guard stops the motors as for any other death."""
        self._guard.dismissed = 1
        if not self._guard_ended.is_set():
            self.engine.kill()
            self._guard_ended.wait()
        return self.engine.end()

    def _stand_guard(self) -> None:
        try:
            scheduling.take_priority(scheduling.GUARD_PRIORITY)
            loader.call(self._guard_entry, self._instance.address, self._guard_memory.ctypes.data)
        finally:
            self._guard_ended.set()
