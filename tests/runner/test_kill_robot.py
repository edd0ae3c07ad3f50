"""twinrig is killed while a Go1 walks. The outcome is judged from the emulators, which outlive the run."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL

import pytest

from support.go1_bench import JOINTS, go1_rig, walk
from support.retries import must_stop
from support.served import ServedBench, is_alive, kill_together
from support.waiting import TIMEOUT_S, wait_for
from twinrig import open_run
from twinrig.record.events import EngineLaunched
from twinrig.record.reader import RunFolder
from twinrig.schema.rig import load_rig
from twinrig.tools.stop import stop_rig

pytestmark = [pytest.mark.realtime, pytest.mark.slow]
DRIVEN, DAMPED, DISABLED = "driven", "damped", "disabled"


@pytest.fixture
def bench(lab):
    served = ServedBench(lab, go1_rig(lab), axis=JOINTS[0])
    yield served
    served.close()


def start_walking(bench):
    victim = bench.spawn("twinrig", "run", walk(bench.lab, duration="60 s"))
    plant = bench.emulation.instance
    wait_for(lambda: plant["plant.position[0]"] > 0.25 or victim.poll() is not None, "it walks")
    assert victim.poll() is None, bench.output
    assert plant["plant.position[2]"] > 0.2
    folder = max(bench.lab.runs.iterdir())
    return victim, folder, RunFolder.read(folder).events_of(EngineLaunched)[0].processes


def state_of(bench, joint):
    kp, kd, torque, enabled = (bench.emulation[joint, f"firmware.{row}"] for row in ("kp", "kd", "torque", "enabled"))
    is_damped = kp == 0 and kd == pytest.approx(2, abs=0.01) and abs(torque) < 0.05
    return DISABLED if not enabled else DAMPED if is_damped else DRIVEN


def watch_until_disabled(bench):
    """Return the states through which each drive goes. One that is seen only once may have been read half-written."""
    histories, last = {joint: [DRIVEN] for joint in JOINTS}, {}
    deadline_s = time.monotonic() + 15
    while any(history[-1] != DISABLED for history in histories.values()) and time.monotonic() < deadline_s:
        for joint, history in histories.items():
            state = state_of(bench, joint)
            history += [state] if state == last.get(joint) != history[-1] else []
            last[joint] = state
        time.sleep(0.005)
    return histories


def watchdog_trips(bench):
    return [bench.emulation[joint, "firmware.watchdog_trips"] for joint in JOINTS]


@pytest.mark.parametrize("role", ["supervisor", "engine"])
def test_the_other_process_damps_and_then_disables_every_drive(bench, role):
    victim, folder, processes = start_walking(bench)
    trips = watchdog_trips(bench)
    os.kill(processes[role], SIGKILL)
    with must_stop():
        assert watch_until_disabled(bench) == {joint: [DRIVEN, DAMPED, DISABLED] for joint in JOINTS}, bench.output
        assert watchdog_trips(bench) == trips
    assert victim.wait(TIMEOUT_S) != 0
    wait_for(lambda: not any(map(is_alive, processes.values())), "no process is left")
    run = open_run(folder)
    assert (run.verdict, run.reason_codes[0], run.result["stop"]["confirmed"]) == ("aborted", "process_lost", True)
    assert (run["plant.gyro[1]"] == run["imu.gy"]).all() and run["plant.gyro[1]"].std() > 0.05


def test_the_watchdogs_disable_every_drive_if_both_processes_die(bench):
    _, _, processes = start_walking(bench)
    trips = watchdog_trips(bench)
    kill_together([processes["supervisor"], processes["engine"]])
    with must_stop():
        assert watch_until_disabled(bench) == {joint: [DRIVEN, DISABLED] for joint in JOINTS}
        assert watchdog_trips(bench) == [count + 1 for count in trips]


def test_twinrig_stop_lets_the_run_damp_every_drive(bench, monkeypatch):
    monkeypatch.setattr("twinrig.tools.stop._HOLDER_TIMEOUT_S", 0.1)  # so that this short stop outlasts it
    victim, folder, _ = start_walking(bench)
    with ThreadPoolExecutor(1) as threads:
        stopping = threads.submit(stop_rig, load_rig(bench.rig))
        with must_stop():
            assert watch_until_disabled(bench) == {joint: [DRIVEN, DAMPED, DISABLED] for joint in JOINTS}, bench.output
    report = stopping.result()
    assert report.confirmed and list(report.axes) == JOINTS, report
    assert report.notes[0].endswith("told to stop, and did")
    assert victim.wait(TIMEOUT_S) != 0
    assert open_run(folder).result["stop"]["confirmed"], bench.output
