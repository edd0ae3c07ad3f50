"""The conformance suite: requirements on every driver and link, checked against the emulator in lockstep."""

import math
import os
import random

import numpy as np
import pytest

from support.lab import EMULATED_RIGS, profile
from twinrig import FileError
from twinrig.loop.axis import Mode
from twinrig.record.events import AxisArmed
from twinrig.schema.rig import load_rig

pytestmark = pytest.mark.parametrize("rig", EMULATED_RIGS)
BLACKOUT = {
    "kind": "packet_loss",
    "direction": "command",
    "probability": "100 %",
    "start": "0.5 s",
    "duration": "0.4 s",
}
# Some drives send no feedback in a blackout: their polls are dropped too, since those would reset the watchdog.
LONG_FEEDBACK_TIMEOUT = {"axes.wheel.limits.readback_age": "2 s"}
REARM = [{"at": "1.2 s", "do": "rearm"}]


def axis_of(rig):
    return load_rig(rig).axes["wheel"]


def assert_stopped(live, run):
    assert run.result["stop"]["confirmed"], run.reasons
    assert not live.emulator("firmware.enabled")
    assert abs(live.emulator("motor.true_velocity")) < 1
    assert live.emulator("firmware.forbidden_frames") == 0


def test_the_drive_is_identified_armed_and_stopped(lab, rig):
    live = lab.start(rig=rig).until(0.9)
    assert live.emulator("motor.true_velocity") == pytest.approx(20, abs=1)
    assert live.emulator("firmware.watchdog_trips") == 1  # the watchdog test
    run = live.wait()
    assert (run.verdict, run.source) == ("pass", "emulated"), run.reasons
    assert run.record.events_of(AxisArmed)[0].watchdog_verified
    assert run.result["stop"]["axes"]["wheel"]["took_s"] < 0.6  # coasting would take longer
    assert_stopped(live, run)


@pytest.mark.parametrize("gearing", [{}, {"gear_ratio": 2, "direction": "reverse"}], ids=["direct", "geared"])
@pytest.mark.parametrize(
    ("command", "target", "motor_signal", "expected"),
    [
        ("torque", "-0.03 N*m", "torque", pytest.approx(-0.03, abs=0.003)),
        ("velocity", "-15 rad/s", "true_velocity", pytest.approx(-15, abs=1)),
        ("position", "8 rad", "true_position", pytest.approx(3 + 8, abs=0.1)),
    ],
)
def test_each_mode_reaches_the_shaft_in_si_units(lab, rig, command, target, motor_signal, expected, gearing):
    scenario = lab.scenario(
        policy=profile(command, ("0 s", f"0 {target.split()[1]}"), ("0.5 s", target)), duration="1.3 s"
    )
    changes = {"axes.wheel.emulator.position": "3 rad", **{f"axes.wheel.{key}": v for key, v in gearing.items()}}
    if Mode[command.upper()] not in axis_of(rig).modes:
        with pytest.raises(FileError, match=f"{command} mode"):
            lab.prepare(scenario, rig)
        return
    live = lab.start(scenario, rig, changes=changes).until(1.2)
    assert live.emulator(f"motor.{motor_signal}") == expected
    assert live.read("wheel.velocity") == pytest.approx(live.emulator("motor.true_velocity"), abs=1.5)
    assert live.read("wheel.position") == pytest.approx(live.emulator("motor.true_position") - 3, abs=0.5)
    assert live.read("wheel.torque") == pytest.approx(live.emulator("motor.torque"), abs=0.015)
    assert live.wait().verdict == "pass"


def test_the_four_faults_pass_at_their_nominal_levels_and_fail_at_extreme_ones(lab, rig):
    assert lab.run("lossy-link", rig).reasons == []
    extreme_levels = {"faults[1].age": "1 s", "faults[2].skew": "50 %", "faults[3].torque": "0 N*m"}
    for key, level in ({"faults[0].probability": "100 %"} | extreme_levels).items():
        run = lab.run("lossy-link", rig, changes={key: level} | LONG_FEEDBACK_TIMEOUT)
        assert run.verdict == "fail", (key, run.reasons)


def test_the_rigs_torque_limit_applies_in_velocity_mode(lab, rig):
    step = lab.scenario(policy=profile("velocity", ("0 s", "40 rad/s")), duration="0.3 s")
    live = lab.start(step, rig, changes={"axes.wheel.limits.torque": "0.05 N*m"})
    torques = [live.until(time_s).emulator("motor.torque") for time_s in np.arange(0.02, 0.28, 0.02)]
    assert max(torques) == pytest.approx(0.05, rel=0.05)


def test_overspeed_aborts_and_stops(lab, rig):
    live = lab.start(rig=rig).until(0.5)
    live.override("asked.load_torque", 0.6)
    live.session.advance()
    live.override("asked.load_torque", 0)
    run = live.wait()
    assert run.verdict == "aborted"
    assert "velocity" in run.reasons[0]
    assert_stopped(live, run)


def test_a_drive_with_no_watchdog_is_refused_before_it_moves(lab, rig):
    live = lab.start(rig=rig, changes={"axes.wheel.emulator.watchdog": "0 s"})
    run = live.wait()
    assert run.verdict == "blocked"
    assert "watchdog" in run.reasons[0]
    assert abs(live.emulator("motor.true_position")) < 0.01
    assert_stopped(live, run)


def test_a_watchdog_trip_under_a_fault_is_a_result_and_stays_latched(lab, rig):
    check = {"name": "keeps-going", "always": "wheel.velocity > 15 rad/s", "between": ["0.4 s", "2 s"]}
    live = lab.start(
        lab.scenario(faults=[BLACKOUT], duration="2 s", checks=[check]), rig, changes=LONG_FEEDBACK_TIMEOUT
    ).until(1.9)
    assert not live.emulator("firmware.enabled")
    assert abs(live.emulator("motor.true_velocity")) < 1
    run = live.wait()
    assert run.verdict == "fail", run.reasons
    assert [event["event"] for event in run.result["events"]] == ["watchdog"]
    later = [f for f in run.frames.to_pylist() if f["time"] > run.result["events"][0]["time_s"]]
    assert not [frame for frame in later if frame["role"] == "setpoint"]


def test_the_drive_can_be_rearmed_after_an_expected_watchdog_trip(lab, rig):
    scenario = lab.scenario(faults=[BLACKOUT], duration="2.6 s", expect=[{"event": "watchdog"}], actions=REARM)
    live = lab.start(scenario, rig, changes=LONG_FEEDBACK_TIMEOUT).until(2.5)
    assert live.emulator("motor.true_velocity") == pytest.approx(20, abs=1)
    assert live.wait().reasons == []


def test_a_reboot_aborts_and_the_drive_is_not_armed_again(lab, rig):
    live = lab.start(
        lab.scenario(duration="3 s"), rig, changes=LONG_FEEDBACK_TIMEOUT | {"axes.wheel.emulator.boot_time": "20 ms"}
    )
    live.until(0.5).override("powered", 0)
    live.until(0.51).override("powered", 1)
    run = live.wait()
    assert run.verdict == "aborted"
    assert "reboot" in run.reasons[0]
    assert run["time"][-1] < 0.9
    assert_stopped(live, run)


def test_the_drive_can_be_rearmed_after_an_expected_reboot(lab, rig):
    actions = [{"at": "0.5 s", "do": "power_cycle"}, *REARM]
    live = lab.start(lab.scenario(duration="2.6 s", expect=[{"event": "reboot", "by": "1.5 s"}], actions=actions), rig)
    assert not live.until(1.19).emulator("firmware.enabled")
    assert live.until(2.5).emulator("motor.true_velocity") == pytest.approx(20, abs=1)
    assert live.wait().reasons == []


def test_a_drive_fault_aborts_the_run_and_is_named(lab, rig):
    live = lab.start(rig=rig).until(0.5)
    live.override("injected_fault", 1)
    run = live.wait()
    assert run.verdict == "aborted"
    assert "the drive faulted: " in run.reasons[0]
    assert run.reasons[0].split("faulted: ")[1][0].isalpha()
    assert_stopped(live, run)


def test_a_persistent_drive_fault_makes_rearming_fail(lab, rig):
    live = lab.start(lab.scenario(duration="9 s", expect=[{"event": "drive_fault"}], actions=REARM), rig).until(0.5)
    live.override("injected_fault", 1)
    run = live.wait()
    assert run.verdict == "aborted"
    assert "rearm failed" in run.reasons[0]
    assert_stopped(live, run)


def test_a_faulted_drive_is_refused(lab, rig):
    live = lab.start(rig=rig, emulator={"injected_fault": 1})
    assert live.wait().verdict == "blocked"
    assert live.emulator("motor.true_position") == 0


def test_lost_feedback_aborts_and_the_stop_is_sent_but_unconfirmed(lab, rig):
    live = lab.start(rig=rig).until(0.5)
    live.override("muted", 1)
    run = live.wait()
    assert run.verdict == "aborted"
    assert "silent" in run.reasons[0]
    assert not run.result["stop"]["confirmed"]
    assert not live.emulator("firmware.enabled")
    assert live.emulator("firmware.watchdog_trips") == 1  # only the watchdog test, so the stop disabled the drive


@pytest.mark.parametrize("override", ["deaf", "muted"])
def test_a_drive_that_does_not_receive_or_transmit_is_refused(lab, rig, override):
    live = lab.start(rig=rig, emulator={override: 1})
    run = live.wait()
    assert run.verdict == "blocked", run.reasons
    assert not live.emulator("firmware.enabled")


def test_a_turning_shaft_is_refused(lab, rig):
    run = lab.run(
        rig=rig, changes={"axes.wheel.emulator.velocity": "55 rad/s", "axes.wheel.emulator.inertia": "2e-3 kg*m^2"}
    )
    assert run.verdict == "blocked"
    assert "turning" in run.reasons[0]


def test_garbage_on_the_line_is_counted_and_never_decoded(lab, rig):
    live, noise = lab.start(lab.scenario(duration="1.5 s"), rig), random.Random(1)
    for time_s in np.arange(0.5, 1.4, 0.05):
        live.until(time_s)
        os.write(live.far_end, b"\xff" + noise.randbytes(noise.choice([0, 2, 9, 40])))
    run = live.wait()
    assert run.verdict == "pass", run.reasons
    assert np.abs(run["wheel.velocity"][run["time"] > 0.5] - 20).max() < 2
    assert next(iter(run.result["links"].values()))["garbled"] >= 10


def test_nan_feedback_never_passes(lab, rig):
    """If the protocol cannot carry NaN, the emulator reports an error instead."""
    live = lab.start(rig=rig).until(0.5)
    live.override("nan_feedback", 1)
    assert live.wait().verdict == "aborted"
    assert not live.emulator("firmware.enabled")


def test_the_stop_restores_the_torque_limit_after_a_saturation_fault(lab, rig):
    fault = {"kind": "saturation", "torque": "0.02 N*m", "start": "0.5 s"}
    live = lab.start(lab.scenario(faults=[fault]), rig).until(0.9)
    assert live.emulator("asked.torque_limit") == pytest.approx(0.02, rel=0.05)
    run = live.wait()
    assert run.result["stop"]["axes"]["wheel"]["took_s"] < 0.3  # it braked with the rig's full torque limit
    assert math.isclose(run.record.signal_table["wheel.sent.torque_limit"][-1].as_py(), 0.4, rel_tol=0.02)


def test_lockstep_repeats_bit_for_bit(lab, rig):
    first, second = (lab.run("lossy-link", rig) for _ in range(2))
    for name in ("signals.arrows", "frames.arrows"):
        assert (first.path / name).read_bytes() == (second.path / name).read_bytes()
