"""Many runs in one process, as in a long pytest session, leave nothing behind."""

import gc
import os
import threading
import time
from pathlib import Path

import pytest

import twinrig
from support.lab import LOOSE_TIMING, ODRIVE

LOSS = {"kind": "packet_loss", "direction": "command", "probability": "20 %"}
CHECKS = [
    {"name": "sane", "always": "wheel.age >= 0 s"},
    {"name": "sent", "frames": {"message": "0x6D", "counter": "0|4@1", "tolerate": 1000}},
]


def inventory(lab):
    """Threads are Python's, since Arrow starts its own when it likes."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    children = [path.read_text().split() for path in Path("/proc/self/task").glob("*/children")]
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "children": sum(map(len, children)),
        "maps": sum("memfd:twinrig" in line or str(lab.folder) in line for line in maps),
    }


def assert_nothing_is_left(lab, runs, times):
    """Each run is (form, options, verdict). The collector is off, since a session may go long without it."""
    scenario = lab.scenario(duration="0.3 s", faults=[LOSS], checks=CHECKS)

    def run_each():
        for form, options, verdict in runs:
            run = twinrig.run(scenario, ODRIVE, form=form, runs=lab.runs, **options)
            assert run.verdict == verdict, run.reasons
            assert len(run["time"]) == twinrig.open_run(run.path).signals.rows <= run.frames.num_rows

    run_each()
    gc.collect()
    before = inventory(lab)
    gc.disable()
    try:
        for _ in range(times):
            run_each()
        deadline = time.monotonic() + 10  # a run's last thread ends just after it has returned
        while (more := {key: n - before[key] for key, n in inventory(lab).items() if n > before[key]}) and (
            time.monotonic() < deadline
        ):
            time.sleep(0.05)
    finally:
        gc.enable()
    assert more == {}


def test_runs_in_virtual_time_leave_nothing(lab):
    runs = [("lockstep", {}, "pass"), ("sim", {}, "invalid"), ("lockstep", {"require": "hardware"}, "blocked")]
    assert_nothing_is_left(lab, runs, times=4)


@pytest.mark.realtime
def test_runs_in_real_time_leave_nothing(lab):
    patient = LOOSE_TIMING | {"axes.wheel.limits.readback_age": "1 s", "axes.wheel.watchdog": "400 ms"}
    assert_nothing_is_left(lab, [("emulated", {"set": patient}, "pass")], times=2)
