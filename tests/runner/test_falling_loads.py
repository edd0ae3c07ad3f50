"""An arm under gravity must not be dropped by the stop, or by the proof of its watchdog."""

import os
import signal

import numpy as np
import pytest

from support.lab import EMULATED_RIGS, profile, while_stopping
from support.retries import must_stop
from support.waiting import wait_for
from twinrig import FileError
from twinrig.tools.stop import load_rig_to_stop

ARM = {"axes.wheel.twin.gravity_torque": "0.1 N*m", "axes.wheel.twin.velocity_integrator_gain": "0.5 N*m/rad"}
PARK = ARM | {"axes.wheel.stop.park": {"position": "0 rad", "velocity": "3 rad/s"}}
BRAKE = ARM | {
    "axes.wheel.twin.gravity_angle": "90 deg",
    "axes.wheel.stop.brake": {"engage": "clamp", "release": "free"},
    "actions.clamp": {"emulate": "brake_on", "takes": "0 s"},
    "actions.free": {"emulate": "brake_off", "takes": "0 s"},
}
LIFT = profile("position", ("0 s", "0 rad"), ("0.5 s", "1.5 rad"))
FORMS = pytest.mark.parametrize("form", ["sim", "lockstep"])


@FORMS
def test_an_arm_is_lowered_to_its_park_pose_before_its_power_goes(lab, form):
    dropped, parked = (lab.run(lab.scenario(policy=LIFT), lab.rig(changes=keys), form) for keys in (ARM, PARK))
    assert np.abs(while_stopping(dropped, "wheel.velocity")).max() > 12
    assert parked.reasons == []
    assert np.abs(while_stopping(parked, "wheel.velocity")).max() < 5
    assert abs(while_stopping(parked, "wheel.position")[while_stopping(parked, "wheel.sent.enabled") == 0][0]) < 0.05


def test_the_watchdog_is_proved_only_at_the_park_pose(lab):
    live = lab.start(rig=lab.rig(changes=PARK | {"axes.wheel.emulator.position": "0.1 rad"}))
    assert "park position" in live.wait().reasons[0]
    assert live.emulator("firmware.watchdog_trips") == 0


@FORMS
def test_a_brake_holds_the_load_whenever_the_drive_does_not(lab, form):
    live = lab.start(lab.scenario(policy=LIFT), lab.rig(changes=BRAKE), form)
    assert abs(live.emulator("motor.position")) < 0.05
    run = live.wait()
    assert run.reasons == []
    assert [action["name"] for action in run.result["actions"]] == ["clamp", "free", "clamp"]
    assert live.emulator("motor.position") == pytest.approx(run["wheel.position"][-1], abs=0.1)


SLOW_BRAKE = {key: value for key, value in BRAKE.items() if "gravity" not in key} | {
    "axes.wheel.twin.offset": "-0.1 N*m"
}
SLOW_BRAKE |= {f"actions.{name}.takes": "0.3 s" for name in ("clamp", "free")}


@pytest.mark.parametrize("command", ["velocity", "position"])
@pytest.mark.parametrize("rig", [rig for rig in EMULATED_RIGS if "vesc" not in rig])
def test_every_drive_holds_its_load_while_a_slow_brake_opens_and_closes(lab, rig, command):
    still = lab.scenario(policy=profile(command, ("0 s", "0 rad" if command == "position" else "0 rad/s")))
    live = lab.start(still, lab.rig(rig, SLOW_BRAKE))
    assert live.emulator("motor.true_position") > -0.21  # a moteus has only its spring, of 0.5 N*m/rad
    before = live.until(0.99).emulator("motor.true_position")
    assert live.wait().reasons == []
    has_only_a_spring = rig.split("-")[1] in ("moteus", "damiao", "robstride")
    assert live.emulator("motor.true_position") > before - (0.21 if has_only_a_spring else 0.02)


@pytest.mark.parametrize("rig", ["emulated-vesc", "emulated-vesc-can"])
@pytest.mark.parametrize("keys", [BRAKE, PARK], ids=["brake", "park"])
def test_a_drive_that_cannot_hold_is_refused_a_load(lab, rig, keys):
    with pytest.raises(FileError, match="needs a drive that can hold a load still"):
        lab.prepare(rig=lab.rig(rig, keys), form="sim")


def test_a_load_that_sinks_while_it_is_held_is_not_green(lab):
    soft = SLOW_BRAKE | {"axes.wheel.kp": "0.05 N*m/rad"}
    run = lab.run(lab.scenario(policy=profile("velocity", ("0 s", "0 rad/s"))), lab.rig("emulated-moteus", soft))
    assert (run.verdict, "while the drive held it" in run.reasons[0]) == ("aborted", True)


def test_the_brake_is_engaged_at_once_when_the_drive_faults(lab):
    live = lab.start(lab.scenario(policy=profile("position", ("0 s", "0 rad"))), lab.rig(changes=BRAKE)).until(0.8)
    live.override("injected_fault", 1)
    assert live.wait().result["stop"]["confirmed"]
    assert abs(live.emulator("motor.position")) < 0.5


@pytest.mark.realtime
@pytest.mark.parametrize("role", ["supervisor", "engine"])
def test_the_survivor_engages_the_brake(serve, role):
    brake = {"axes.wheel.stop.brake": {"engage": "clamp", "release": "free"}}
    brake |= {"actions.clamp": {"command": "touch clamped"}, "actions.free": {"command": "rm clamped"}}
    bench = serve(changes=brake)
    bench["braked"] = 0
    bench.spawn("twinrig", "run", bench.lab.scenario(duration="60 s"))
    _, processes = bench.wait_until_turning()
    wait_for(lambda: not (bench.lab.folder / "clamped").exists(), "it is released")
    os.kill(processes[role], signal.SIGKILL)
    with must_stop():
        wait_for((bench.lab.folder / "clamped").exists, "the brake is engaged", 20)
    bench.wait_until_stopped()


def test_a_park_that_does_not_arrive_is_not_green(lab):
    run = lab.run(
        lab.scenario(policy=LIFT), lab.rig(changes=PARK), changes={"axes.wheel.stop.park.velocity": "0.1 rad/s"}
    )
    assert (run.verdict, "may have fallen" in run.reasons[0]) == ("aborted", True)


def test_the_brake_catches_the_load_after_an_excused_trip_and_rearm_frees_it(lab):
    blackout = {"kind": "blackout", "direction": "command", "start": "0.7 s", "duration": "0.2 s"}
    keys = {"actions": [{"at": "1.5 s", "do": "rearm"}], "expect": [{"event": "watchdog"}]}
    scenario = lab.scenario(policy=LIFT, faults=[blackout], duration="3 s", **keys)
    run = lab.run(scenario, lab.rig(changes=BRAKE), "sim")
    assert [action["name"] for action in run.result["actions"]] == ["clamp", "free", "clamp", "free", "rearm", "clamp"]
    assert run["wheel.position"][run["time"] > 0.6].min() > 1.2
    assert run.reasons == []


def test_a_brake_that_fails_to_engage_is_an_unconfirmed_stop(lab):
    once = {"clock": "virtual", "actions.clamp": {"command": "mkdir clamped", "emulate": "brake_on"}}
    run = lab.run(lab.scenario(policy=LIFT), lab.rig(changes=BRAKE | once), None, arm=True)
    assert (run.verdict, run.result["stop"]["confirmed"]) == ("aborted", False)


def test_a_mistake_elsewhere_in_the_rig_does_not_cost_a_stop_its_brake(lab):
    rig, mistake = load_rig_to_stop(str(lab.rig(changes=BRAKE)), ["axes.wheel.twin.inertai=1"])
    assert (rig.axes["wheel"].stop.brake.engage, "inertai" in mistake) == ("clamp", True)


def test_an_engaged_brake_does_not_creep_at_a_low_rate(lab):
    assert lab.run(lab.scenario(policy=LIFT, rate="100 Hz"), lab.rig(changes=SLOW_BRAKE)).reasons == []


def test_a_brake_that_is_slower_than_the_stop_waits_is_found_before_any_motion(lab):
    run = lab.run(lab.scenario(policy=LIFT), lab.rig(changes=SLOW_BRAKE | {"actions.clamp.takes": "3 s"}))
    assert (run.verdict, "Raise stop.brake.within" in run.reasons[0]) == ("blocked", True)


@pytest.mark.realtime
def test_a_served_brake_opens_with_its_drive(serve):
    brake = {"axes.wheel.stop.brake": {"engage": "clamp", "release": "free"}}
    bench = serve(changes=brake | {"actions.clamp": {"command": "true"}, "actions.free": {"command": "true"}})
    bench.emulation.let_brakes_follow_drives()
    assert bench.run()["wheel.velocity"][-1] == pytest.approx(20, abs=2)
    assert bench["is_held"] == 1
