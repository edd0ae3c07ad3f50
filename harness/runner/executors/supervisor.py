"""Starts the engine process, and the guard thread that runs the standby if the engine dies or hangs."""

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
_SEQUENCER_TIMEOUT_S = 10.0  # how long the engine waits for Python, before and after the run


def hang_timeout_s(max_gap_s: float, period_s: float) -> float:
    """Return the time without a tick after which the engine counts as hung. It exceeds the rig's `max_gap`."""
    return max(1.5 * max_gap_s, 0.05) + 2 * period_s


def engine_settings(max_gap_s: float, period_ns: int) -> dict[str, int]:
    period_s = period_ns / 1e9
    # The guard's thread may lack priority and share its core, so its time-out is twice the engine's.
    hang_ticks = math.ceil(2 * hang_timeout_s(max_gap_s, period_s) / period_s)
    timing = {
        "spin_ns": scheduling.spin_ns(period_ns),
        "sequencer_timeout_ticks": math.ceil(_SEQUENCER_TIMEOUT_S / period_s),
    }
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

    def launch(self, stop_flags: Sequence[int], shutdown: bytes) -> dict[str, Any]:
        self._guard_ended.clear()
        threading.Thread(target=self._run_guard, name="twinrig guard", daemon=True).start()
        while not self._instance.header.supervisor_beat:  # the engine would read a free mutex as our death
            time.sleep(0.001)
        granted = self.engine.launch(stop_flags, shutdown)
        self._guard.engine_thread = granted.pop("thread")
        return granted

    @property
    def has_ended(self) -> bool:
        """Whether the tick has closed, or the standby has finished the stop."""
        if not self._instance.header.sequence and self.engine.has_ended():
            self._guard.dismissed = 1
        return self._guard_ended.is_set()

    @property
    def took_over(self) -> bool:
        return self._guard.status in (EngineStatus.DIED, EngineStatus.HUNG)

    def describe_takeover(self) -> str:
        step = self._instance.header.current_step
        labels = self._instance.compiled.step_labels
        location = f" in the block `{labels[step]}`" if 0 <= step < len(labels) else ""
        if self._guard.status == EngineStatus.HUNG:
            return f"the engine hung{location}; the supervisor killed it and stopped the rig"
        return f"the engine died ({describe_exit(self.end())}){location}; the supervisor stopped the rig"

    def end(self) -> int:
        """Kill the engine, and return its exit status. If its tick was still running, the standby stops the motors."""
        self._guard.dismissed = 1
        if not self._guard_ended.is_set():
            self.engine.kill()
            self._guard_ended.wait()
        return self.engine.end()

    def _run_guard(self) -> None:
        try:
            scheduling.take_priority(scheduling.GUARD_PRIORITY)
            loader.call(self._guard_entry, self._instance.address, self._guard_memory.ctypes.data)
        finally:
            self._guard_ended.set()
