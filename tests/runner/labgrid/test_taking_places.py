"""Acquiring and releasing a place. The coordinator's log shows who holds it."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.lab import LOOSE_TIMING
from support.labgrid import OTHER, PLACE, US, find_client
from support.retries import must_stop
from support.served import is_alive
from support.waiting import wait_for
from twinrig.record.events import EngineLaunched, PlaceAcquired
from twinrig.runner.labgrid.lease import holding_place, place_environment, refuse_if_place_lost
from twinrig.schema.rig import load_rig
from twinrig.tools.doctor import examine
from twinrig.tools.stop import stop_rig
from twinrig.util.errors import Blocked

pytestmark = pytest.mark.realtime

HOLDER = """
import sys
from twinrig.runner.labgrid.lease import holding_place
from twinrig.schema.rig import load_rig
with holding_place(load_rig(sys.argv[1]), 0.0):
    input()
"""


def test_a_run_holds_the_place_from_before_its_pre_arm_action_until_after_its_stop(lab, labgrid, monkeypatch):
    monkeypatch.setenv("LG_ENV", "a file that the client must not read")
    look = {"command": ["grep", "-q", f"acquired by {US}", str(lab.folder / "labgrid" / "coordinator.log")]}
    keys = labgrid.keys(client=str(find_client()))
    rig = lab.rig(changes=LOOSE_TIMING | keys | {"actions.look": look, "before_arming": "look"})
    run = lab.run(lab.scenario(duration="0.3 s"), rig, None, arm=True)
    assert run.verdict == "pass", run.reasons
    assert (labgrid.holders, labgrid.holder) == ([US], None)
    (event,) = run.record.events_of(PlaceAcquired)
    assert event.to_json() == {
        "kind": "place",
        "name": PLACE,
        "coordinator": labgrid.address,
        "user": US,
        "acquired_by": "run",
    }
    wait_for(lambda: not is_alive(labgrid.daemon_pid), "the lease daemon has ended")


def test_another_holder_blocks_a_run_and_the_doctor_and_a_wait_can_be_given_up(lab, labgrid, placed):
    served = placed()
    labgrid.call("acquire")
    run = served.run()
    assert run.verdict == "blocked" and f"{PLACE} is held by {OTHER}" in run.reasons[0]
    assert not run.record.events_of(EngineLaunched)
    findings = {finding.subject: finding for finding in examine(load_rig(served.rig))}
    assert findings["labgrid"].level == "problem" and OTHER in findings["labgrid"].found
    assert not [subject for subject in findings if subject.startswith(("can0", "wheel"))]
    waiter = served.spawn("twinrig", "run", lab.scenario(), "--wait")
    wait_for(lambda: labgrid.status.get("token"), "it queues")
    waiter.terminate()
    assert waiter.wait(60) == 5, served.output
    assert not labgrid.call("reservations") and (labgrid.holders, labgrid.holder) == ([OTHER], OTHER)


def test_waiting_takes_its_turn_in_the_queue_and_keeps_it_between_attempts(lab, labgrid):
    rig = load_rig(lab.rig(changes=labgrid.keys()))
    earlier = labgrid.call("reserve", "--shell", f"name={PLACE}").strip().partition("=")[2]
    with pytest.raises(Blocked, match=f"is reserved for {OTHER}"), holding_place(rig, 0.1):
        pass
    ours = labgrid.status["token"]
    later = labgrid.call("reserve", "--shell", f"name={PLACE}", who="laptop/late").strip().partition("=")[2]

    def hold():
        with holding_place(rig, 60.0):
            return labgrid.holder

    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(hold)
        labgrid.call("acquire")
        labgrid.call("cancel-reservation", earlier)
        assert not held.done()
        labgrid.call("release")
        assert held.result() == US
    assert re.findall(r"reservation \(.*/(\w+)\) is now allocated", labgrid.log) == [earlier, ours, later]


def test_a_place_acquired_by_hand_stays_acquired_and_serves_one_twinrig_at_a_time(lab, labgrid):
    rig = lab.rig(changes=LOOSE_TIMING | labgrid.keys())
    labgrid.call("acquire", who=US)
    first = lab.start(lab.scenario(duration="60 s"), rig, None).until(0.1)
    second = lab.run(rig=rig, form=None)
    assert second.verdict == "blocked" and f"is in use by {US}, process {os.getpid()}" in second.reasons[0]
    assert first.session.abort("that will do").record.events_of(PlaceAcquired)[0].acquired_by == "hand"
    assert (labgrid.holders, labgrid.holder) == ([US], US)


def test_the_doctor_frees_a_place_whose_lease_daemon_was_killed_with_its_parent(lab, labgrid):
    rig = lab.rig(changes=LOOSE_TIMING | labgrid.keys())
    process = subprocess.Popen([sys.executable, "-c", HOLDER, rig], stdin=subprocess.PIPE)
    wait_for(lambda: labgrid.status.get("state") == "held" or process.poll() is not None, "it holds the place")
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in (process.pid, labgrid.daemon_pid):
            os.kill(pid, number)
    process.communicate()
    assert labgrid.holder == US
    findings = {finding.subject: finding for finding in examine(load_rig(rig))}
    assert findings["labgrid"].level == findings["wheel device"].level == "ok"
    assert (labgrid.holders, labgrid.holder) == ([US], None)


def test_part_of_a_name_or_a_missing_server_gives_no_place(lab, labgrid):
    def refusal(**keys):
        with pytest.raises(Blocked) as raised, holding_place(load_rig(lab.rig(changes=labgrid.keys(**keys))), 0.0):
            pass
        return str(raised.value)

    assert f"only {PLACE}" in refusal(place="bench")
    labgrid.export()
    labgrid.exporter.kill()
    wait_for(lambda: "rack/bench/" not in labgrid.call("resources"), "the coordinator has dropped the resource")
    assert "rack/bench/* has no matching remote resource" in refusal()
    labgrid.coordinator.kill()
    labgrid.coordinator.wait()
    assert f"the coordinator {labgrid.address} cannot be reached" in refusal()
    assert not labgrid.holders


def test_a_killed_twinrig_frees_the_place_once_the_motor_has_stopped(lab, labgrid, placed):
    served = placed()
    process = served.spawn("twinrig", "run", lab.scenario(duration="60 s"))
    served.wait_until_turning()
    os.killpg(process.pid, signal.SIGKILL)
    wait_for(lambda: labgrid.holder is None, "the place is free")
    with must_stop():
        assert not served["firmware.enabled"] and abs(served["motor.true_velocity"]) < 1


def test_a_motor_that_may_be_running_keeps_the_place_until_it_is_stopped(lab, labgrid, placed):
    served = placed()
    process = served.spawn("twinrig", "run", lab.scenario(duration="60 s"))
    _, processes = served.wait_until_turning()
    for number in (signal.SIGSTOP, signal.SIGKILL):  # frozen first, so that neither stops the motor
        for pid in (process.pid, processes["engine"]):
            os.kill(pid, number)
    run = served.run(wait=True)
    assert (run.verdict, run.reason_codes[0]) == ("blocked", "rig_locked_out")
    assert any("may still be acquired: a stop is not confirmed" in note for note in run.result["notes"])
    assert served["firmware.enabled"] and (labgrid.holders, labgrid.holder) == ([US], US)
    labgrid.coordinator.send_signal(signal.SIGSTOP)  # a stop must not need it
    with must_stop():
        assert stop_rig(load_rig(served.rig)).confirmed and not served["firmware.enabled"]
    labgrid.coordinator.send_signal(signal.SIGCONT)
    wait_for(lambda: labgrid.holder is None, "the place is free")


def test_the_runs_of_a_campaign_use_its_place_and_never_take_it_again(lab, labgrid, placed):
    served = placed()
    rig = load_rig(served.rig)
    with holding_place(rig, 0.0):
        environment = os.environ | place_environment(rig)
        assert served.spawn("twinrig", "run", lab.scenario(duration="0.3 s"), env=environment).wait(120) == 0
        assert labgrid.holder == US
        child = served.spawn("twinrig", "run", lab.scenario(duration="60 s"), env=environment)
        served.wait_until_turning()
        labgrid.call("release", "--kick")
        served.wait_until_stopped()
        assert child.wait(60) == 5
        assert served.spawn("twinrig", "run", lab.scenario(), env=environment).wait(120) == 4, served.output
        with pytest.raises(Blocked, match="was lost"):
            refuse_if_place_lost(rig)
    assert labgrid.holders == [US]
