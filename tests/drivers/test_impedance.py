"""Runs on the emulated Damiao and RobStride: the limits that twinrig enforces for them, and their pitfalls."""

import can
import numpy as np
import pytest

from support.impedance import DAMIAO, RIGS, ROBSTRIDE
from support.lab import cruise, on_wheel, profile
from support.links import write_can_log
from twinrig import FileError
from twinrig.logs.log import Decoding
from twinrig.logs.reading import read_log
from twinrig.schema.rig import load_rig
from twinrig.tools.doctor import examine

BOTH = pytest.mark.parametrize("rig", RIGS)
H3510 = {"position": "12.5 rad", "velocity": "280 rad/s", "torque": "1 N*m"}


def impedance(lab, duration="0.6 s", **values):
    units = {"position": "rad", "kp": "N*m/rad", "kd": "N*m*s/rad"}
    lab.write("spring.py", f"def policy(inputs, time_s):\n    return {values}\n")
    keys = {"writes": units, "connect": {name: f"wheel.command.{name}" for name in units}}
    policy = {"kind": "python", "function": "./spring.py:policy", "rate": "500 Hz", **keys}
    return lab.scenario(policy=policy, duration=duration)


def commands(run):
    return [frame for frame in run.frames.to_pylist() if frame["direction"] == "command"]


@BOTH
@pytest.mark.parametrize(("mode", "end"), [("torque", "0.02 N*m"), ("velocity", "20 rad/s"), ("position", "2 rad")])
def test_the_translation_of_a_mode_is_not_a_clamp(lab, rig, mode, end):
    policy = profile(mode, ("0 s", f"0 {end.split()[1]}"), ("0.3 s", end))
    run = lab.run(lab.scenario(policy=policy, duration="0.4 s"), rig)
    assert run.reasons == [] and not run["wheel.clamped"].any()
    assert run[f"wheel.sent.{mode}"] == pytest.approx(run[f"wheel.command.{mode}"], abs=0.015 * float(end.split()[0]))


@BOTH
def test_the_default_gains_follow_from_the_limits(lab, rig):
    changes = on_wheel(kp=None, kd=None, limits__velocity="40 rad/s")
    live = lab.start(lab.scenario(policy=profile("position", ("0 s", "3 rad"))), rig, changes=changes).until(0.9)
    assert (live.emulator("firmware.kp"), live.emulator("firmware.kd")) == pytest.approx((0.8, 0.04), rel=0.08)
    assert live.emulator("motor.true_position") == pytest.approx(3, abs=0.03) and live.wait().reasons == []


@BOTH
def test_an_impedance_command_passes_through(lab, rig):
    run = lab.run(impedance(lab, position=0.15, kp=2.0, kd=0.03), rig)
    assert run.reasons == [] and not run["wheel.clamped"].any()
    assert (run["wheel.sent.kp"][-1], run["wheel.sent.kd"][-1]) == pytest.approx((2, 0.03), rel=0.04)
    assert run["wheel.position"][-1] == pytest.approx(0.15, abs=0.015)


@BOTH
def test_a_gain_beyond_the_frames_range_is_refused_or_recorded(lab, rig):
    with pytest.raises(FileError, match=r"kd is 10, but the motor's frame carries .* to 5"):
        lab.prepare(rig=rig, changes=on_wheel(kd="10 N*m*s/rad"))
    heavy = on_wheel(limits__kd="20 N*m*s/rad", limits__velocity="25 rad/s", emulator__inertia="0.1 kg*m^2")
    heavy |= on_wheel(emulator__model="4310") if rig == DAMIAO else {}
    run = lab.run(impedance(lab, "0.1 s", position=0.0, kp=0.0, kd=10.0), rig, changes=heavy)
    assert run.reasons == [] and run["wheel.clamped"][1:].all() and run["wheel.sent.kd"].max() == pytest.approx(5)


@BOTH
@pytest.mark.parametrize("rate", ["200 Hz", "1000 Hz"])
def test_a_large_position_step_keeps_within_the_torque_and_speed_limits(lab, rig, rate):
    step = lab.scenario(policy=profile("position", ("0 s", "10 rad")), rate=rate)
    run = lab.run(step, rig, changes=on_wheel(limits__velocity="25 rad/s"))
    assert run.reasons == []
    assert 0.3 < np.abs(run["wheel.torque"]).max() < 0.41 and 18 < run["wheel.velocity"].max() < 25
    assert run["wheel.position"][-1] == pytest.approx(10, abs=0.03)


@BOTH
def test_the_last_frame_before_a_blackout_does_not_run_away(lab, rig):
    blackout = {"kind": "blackout", "direction": "command", "start": "0.106 s", "duration": "0.09 s"}
    step = profile("velocity", ("0.1 s", "0 rad/s"), ("0.1 s", "30 rad/s"))
    live = lab.start(lab.scenario(policy=step, faults=[blackout]), rig, changes=on_wheel(limits__readback_age="1 s"))
    assert 15 < live.until(0.194).emulator("motor.true_velocity") < 30  # the torque limit alone would give 75


@BOTH
@pytest.mark.parametrize("beyond_range", ["wrap", "clamp"])
def test_a_position_beyond_the_range_is_counted_and_reached_without_stiffness(lab, rig, beyond_range):
    there_and_back = profile("position", ("0 s", "0 rad"), ("1.2 s", "42 rad"), ("1.6 s", "42 rad"), ("3 s", "1 rad"))
    changes = on_wheel(emulator__beyond_range=beyond_range)
    live = lab.start(lab.scenario(policy=there_and_back, duration="3.4 s"), rig, changes=changes).until(1.59)
    assert (live.emulator("motor.true_position"), live.emulator("firmware.kp")) == (pytest.approx(42, abs=0.05), 0)
    assert (live.read("wheel.position"), live.read("wheel.sent.position")) == pytest.approx((42, 42), abs=0.05)
    assert live.until(3.39).emulator("motor.true_position") == pytest.approx(1, abs=0.05)
    assert live.emulator("firmware.kp") > 1
    run = live.wait()
    assert run.reasons == [] and np.abs(np.diff(run["wheel.position"])).max() < 0.2


@BOTH
@pytest.mark.parametrize("is_reverse", [False, True])
def test_no_link_fault_makes_a_forbidden_frame(lab, rig, is_reverse):
    kinds = {
        "packet_loss": {"probability": "30 %"},
        "burst_loss": {"probability": "20 %", "length": "6 ms"},
        "blackout": {"duration": "20 ms"},
        "delay": {"delay": "6 ms"},
        "duplicate": {"probability": "50 %"},
        "reordering": {"probability": "50 %"},
        "stale_frames": {"age": "20 ms"},
        "frozen_frames": {"duration": "30 ms"},
        "flood": {"rate": "500 Hz"},
    }
    direction = "feedback" if is_reverse else "command"
    faults = [
        {"kind": kind, "start": f"{0.05 * (number + 1):.2f} s", "duration": "0.2 s", "direction": direction, **keys}
        for number, (kind, keys) in enumerate(kinds.items())
        if not (kind == "flood" if is_reverse else rig == ROBSTRIDE and kind.endswith("_frames"))
    ]
    sine = {
        "kind": "profile",
        "axis": "wheel",
        "command": "torque",
        "sine": {"amplitude": "9 N*m", "frequency": "40 Hz"},
    }
    changes = on_wheel(limits__readback_age="1 s", emulator__inertia="0.01 kg*m^2")
    live = lab.start(lab.scenario(policy=sine, faults=faults), rig, changes=changes)
    run = live.wait()
    assert all(fault["applied"] for fault in run.result["faults"]) and run.result["stop"]["confirmed"]
    assert live.emulator("firmware.forbidden_frames") == 0


@BOTH
@pytest.mark.parametrize("park_rad", [0, 0.5])
def test_a_heavy_arm_is_parked_although_the_motor_has_no_integrator(lab, rig, park_rad):
    arm = on_wheel(kd="0.025 N*m*s/rad", twin__gravity_torque="0.3 N*m", stop__rest_velocity="1 rad/s")
    arm |= on_wheel(stop__park={"position": f"{park_rad} rad", "velocity": "3 rad/s"})
    if park_rad:  # friction holds it there
        arm |= on_wheel(emulator__position="0.5 rad", emulator__coulomb_friction="0.15 N*m")
        arm |= on_wheel(twin__gravity_torque="0.2 N*m")
    lift = profile("position", ("0 s", f"{park_rad} rad"), ("0.8 s", "1.7 rad"))
    live = lab.start(lab.scenario(policy=lift, duration="1.5 s"), rig, changes=arm)
    assert live.wait().reasons == []
    assert live.emulator("motor.true_position") == pytest.approx(park_rad, abs=0.08)


def test_a_damiaos_mode_and_watchdog_are_set_for_the_run_and_restored(lab):
    changes = on_wheel(emulator__settings="factory", emulator__mode=3)
    run = lab.run(lab.scenario(duration="0.4 s"), DAMIAO, changes=changes)
    writes = [
        (one["data"][3], one["data"][4:]) for one in commands(run) if one["id"] == 0x7FF and one["data"][2] == 0x55
    ]
    assert run.reasons == []
    assert [(register, int.from_bytes(data, "little")) for register, data in writes] == [
        (10, 1),
        (9, 2000),
        (9, 0),
        (10, 3),
    ]


def test_a_robstrides_torque_limit_and_watchdog_are_set_for_the_run_and_restored(lab):
    run = lab.run(lab.scenario(duration="0.4 s"), ROBSTRIDE, changes=on_wheel(emulator__settings="factory"))
    writes = [one["data"].hex() for one in commands(run) if one["id"] >> 24 == 18 and one["data"][0] != 0x0A]
    assert run.reasons == []
    assert writes == ["0b700000cdcccc3e", "28700000d0070000", "2870000000000000", "0b7000000000b040"]


@pytest.mark.parametrize("model", ["4310", "3507"])
def test_a_damiaos_ranges_are_read_from_the_motor(lab, model):
    live = lab.start(rig=DAMIAO, changes=on_wheel(emulator__model=model, limits__velocity="25 rad/s")).until(0.6)
    assert (live.emulator("motor.true_velocity"), live.read("wheel.velocity")) == pytest.approx((20, 20), abs=0.6)


@pytest.mark.parametrize(
    ("rig", "keys", "words"),
    [
        (DAMIAO, {"ranges": H3510 | {"velocity": "200 rad/s"}}, "280 rad/s, 1 N*m, but the rig gives 12.5 rad, 200"),
        (DAMIAO, {"emulator__reply_id": 0}, "answers on id 0x0, not 0x11"),
        (DAMIAO, {"emulator__model": "4310"}, "reports speeds only up to 30 rad/s"),
        (DAMIAO, {"limits__torque": "2 N*m"}, "torques only up to 1 N*m"),
        (ROBSTRIDE, {"limits__velocity": "50 rad/s"}, "Lower limits.velocity to 49 rad/s"),
        (ROBSTRIDE, {"model": "RS02", "limits__velocity": "40 rad/s", "emulator__version": "0.2.3.5"}, "1.4 times"),
    ],
)
def test_a_motor_that_does_not_fit_the_rig_is_refused(lab, rig, keys, words):
    run = lab.run(rig=rig, changes=on_wheel(**keys))
    assert run.verdict == "blocked" and words in run.reasons[0]


@pytest.mark.parametrize(
    ("rig", "changes", "words"),
    [
        (DAMIAO, on_wheel(node=16), "node"),
        (DAMIAO, on_wheel(reply_id=0x102), "node 2 would take for a command"),
        (DAMIAO, on_wheel(configure={"velocity_range": "10"}), "not set for a run"),
        (ROBSTRIDE, on_wheel(model=None), "model"),
        (ROBSTRIDE, {"links.can0": {"interface": "damiao_serial"}}, "only 11-bit ids"),
    ],
)
def test_a_bad_rig_is_refused(lab, rig, changes, words):
    with pytest.raises(FileError, match=words):
        lab.prepare(rig=rig, changes=changes)


@pytest.mark.parametrize("fault", [{"kind": "frozen_frames"}, {"kind": "stale_frames", "age": "20 ms"}])
def test_old_content_cannot_be_put_into_a_robstrides_commands(lab, fault):
    with pytest.raises(FileError, match="in its CAN id"):
        lab.prepare(lab.scenario(faults=[fault | {"direction": "command"}]), ROBSTRIDE)


def test_a_robstride_of_another_model_makes_the_run_invalid(lab):
    run = lab.run(lab.scenario(duration="2 s"), ROBSTRIDE, changes=on_wheel(emulator__model="RS00"))
    assert (run.verdict, run.reason_codes) == ("invalid", ["velocity_scale_wrong"])


def test_doctor_warns_of_a_robstride_that_is_too_strong_or_may_wake_a_turn_away(lab):
    changes = on_wheel(emulator__model="RS06", emulator__settings="factory", origin="drive")
    findings = examine(load_rig(lab.rig(ROBSTRIDE, changes), "lockstep"))
    assert {"wheel model", "wheel zero"} <= {one.subject for one in findings if one.level == "warning"}


def test_a_robstride_that_powers_up_a_turn_away_is_outside_its_limits(lab):
    keys = {"emulator__settings": "factory", "emulator__position": "-0.1 rad", "limits__position": ["-1 rad", "1 rad"]}
    run = lab.run(lab.scenario(policy=profile("position", ("0 s", "0 rad"))), ROBSTRIDE, changes=on_wheel(**keys))
    assert run.verdict == "blocked" and "6.18" in run.reasons[0]


def test_two_damiaos_share_a_reply_id_and_a_bus_is_not_overloaded(lab):
    wheel = load_rig(DAMIAO).document.tree["axes"]["wheel"] | {"reply_id": 0}
    axes = {name: wheel | {"node": node} for node, name in enumerate(["wheel", "b", "c", "d"], 1)}
    checks = [{"name": name, "always": f"abs({name}.velocity) < 0.5 rad/s"} for name in "bcd"]
    with pytest.raises(FileError, match="of the link can0"):
        lab.prepare(lab.scenario(checks=checks, rate="1000 Hz"), DAMIAO, changes={"axes": axes})
    run = lab.run(lab.scenario(checks=checks, duration="0.4 s"), DAMIAO, changes={"axes": axes})
    assert run.reasons == [] and run["wheel.velocity"][-1] == pytest.approx(20, abs=1)


def test_a_damiao_log_is_decoded_with_the_ranges_in_it_or_in_the_rig(lab):
    frames = lab.run(lab.scenario(policy=cruise(), duration="0.4 s"), DAMIAO).frames.to_pylist()

    def read(from_s, **keys):
        messages = [
            can.Message(one["rig_time"], one["id"], is_extended_id=False, data=one["data"])
            for one in frames
            if one["rig_time"] >= from_s
        ]
        path = write_can_log(lab.folder / "a.log", messages)
        return read_log(path, decoding=Decoding(rig=lab.rig(DAMIAO, on_wheel(**keys))))

    late_s = frames[-1]["rig_time"] - 0.3
    for log in (read(0), read(late_s, ranges=H3510)):
        assert np.nanmax(log.column("wheel.velocity")[0]) == pytest.approx(20, abs=0.6)
    with pytest.raises(FileError, match="no feedback from wheel"):
        read(late_s)
    assert np.nanmax(read(0, ranges=H3510 | {"torque": "2 N*m"}).column("wheel.error")[0]) == 16
