"""Every way of losing a place stops the motor. The emulator's own state confirms the stop."""

import os
import signal
import time
from types import SimpleNamespace

import pytest

from support.labgrid import OTHER, PLACE, SILENCE_S, US
from support.retries import must_stop
from support.waiting import wait_for
from twinrig.analysis.run import open_run
from twinrig.api import ExpectedVerdict
from twinrig.record.verdict import Verdict
from twinrig.runner.labgrid import lease

pytestmark = pytest.mark.realtime

# This test holds the GIL from when the motor turns until its stdin is closed.
GIL_HOLDER = """
import ctypes

def test_busy(bench):
    live = bench.start({scenario!r}, verdict="aborted")
    live.wait_until(0.3)
    open("busy", "w").close()
    ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)
    live.wait()
"""
# Advances the lease daemon's clock by one second for each byte of a file.
SKIPPING_CLOCK = """
import os, sys, time

if "twinrig.runner.labgrid.daemon" in sys.orig_argv:
    time.monotonic = lambda real=time.monotonic: real() + os.stat({skipped!r}).st_size
"""


def turning(lab, served):
    live = lab.start(lab.scenario(duration="100 s"), served.rig, None, arm=True).until(0.1)
    wait_for(lambda: served["motor.true_velocity"] > 15, "it turns")
    return live


def assert_stopped_for(served, run, cause):
    with must_stop():
        assert not served["firmware.enabled"] and abs(served["motor.true_velocity"]) < 1
    assert (run.verdict, run.reason_codes) == ("aborted", ["place_lost"])
    assert PLACE in run.reasons[0] and cause in run.reasons[0]
    assert run.result["stop"]["confirmed"]
    assert not ExpectedVerdict(Verdict.ABORTED).is_met_by(run)


def test_a_kick_stops_the_motor_while_the_test_holds_the_gil_and_cannot_be_expected(lab, labgrid, placed):
    served = placed()
    test = lab.write("test_busy.py", GIL_HOLDER.format(scenario=str(lab.scenario(duration="100 s"))))
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w"):
        process = served.spawn("pytest", test, "-s", stdin=stdin)
        folder, _ = served.wait_until_turning()
        wait_for((lab.folder / "busy").exists, "it holds the GIL")
        labgrid.call("release", "--kick")
        served.wait_until_stopped()
    labgrid.call("acquire")
    assert process.wait(60) != 0
    assert_stopped_for(served, open_run(folder), "released")
    assert labgrid.holder == OTHER


def test_a_place_that_its_user_releases_and_acquires_by_hand_is_no_longer_ours(lab, labgrid, placed):
    served = placed()
    live = turning(lab, served)
    os.kill(labgrid.daemon_pid, signal.SIGSTOP)  # so that it receives both changes at once
    labgrid.call("release", who=US)
    labgrid.call("acquire", who=US)
    os.kill(labgrid.daemon_pid, signal.SIGCONT)
    assert_stopped_for(served, live.wait(), "released")
    assert labgrid.holder == US


def test_a_coordinator_that_restarts(lab, labgrid, placed):
    served = placed()
    live = turning(lab, served)
    labgrid.restart()
    assert_stopped_for(served, live.wait(), f"connection to the coordinator {labgrid.address}")
    assert not labgrid.holders


def test_a_coordinator_that_answers_keeps_the_run_going_and_one_that_hangs_ends_it(lab, labgrid, placed, monkeypatch):
    skipped = lab.write("skipped", "")
    lab.write("sitecustomize.py", SKIPPING_CLOCK.format(skipped=str(skipped)))
    monkeypatch.setenv("PYTHONPATH", str(lab.folder), prepend=os.pathsep)
    served = placed()
    live = turning(lab, served)
    for halves in (1, 2, 3):
        known_until_s = labgrid.status["known_until_s"]
        os.truncate(skipped, halves * SILENCE_S // 2)
        wait_for(lambda before=known_until_s: labgrid.status.get("known_until_s", 0) > before, "it is confirmed again")
    assert live.session.is_running
    labgrid.coordinator.send_signal(signal.SIGSTOP)
    os.truncate(skipped, 5 * SILENCE_S // 2)
    assert_stopped_for(served, live.wait(), f"{labgrid.address} has not confirmed it for {SILENCE_S} s")
    labgrid.coordinator.send_signal(signal.SIGCONT)
    wait_for(lambda: labgrid.holder is None, "the place is free")


def test_an_exporter_that_goes_offline(lab, labgrid, placed):
    labgrid.export()
    served = placed()
    live = turning(lab, served)
    labgrid.exporter.kill()
    assert_stopped_for(served, live.wait(), "exporter rack")
    assert labgrid.holder is None
    later = served.run(began_ns=live.session.options.began_ns)  # as the next run of the same command
    assert (later.verdict, later.reason_codes[0]) == ("blocked", "place_lost")


@pytest.mark.parametrize(("number", "failure"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "hangs")])
def test_a_lease_daemon_that_fails(lab, labgrid, placed, monkeypatch, number, failure):
    served = placed()
    live = turning(lab, served)
    os.kill(labgrid.daemon_pid, number)
    if failure == "hangs":
        monkeypatch.setattr(lease, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + SILENCE_S + 2))
    assert_stopped_for(served, live.wait(), f"daemon {failure}")
    assert labgrid.holder is None
