"""moteus-specific behaviour, in complete runs against the emulator."""

import math

import numpy as np
import pytest

from support.lab import on_wheel, profile
from twinrig import FileError
from twinrig.graph.emulation.wiring import emulator_row

RIG = "emulated-moteus"
BLACKOUT = {"kind": "packet_loss", "direction": "command", "probability": "100 %", "start": "0.5 s"}
SPRING = """
import twinrig

@twinrig.policy(
    writes={"position": "rad", "velocity": "rad/s", "torque": "N*m", "kp": "N*m/rad", "kd": "N*m*s/rad"}
)
def spring(inputs, outputs, parameters, state, clock):
    outputs.position, outputs.velocity, outputs.torque = 0.2, 0.5, 0.04
    outputs.kp, outputs.kd = 0.2, 0.04
"""


def spring(lab):
    lab.write("spring.py", SPRING)
    connect = {name: f"wheel.command.{name}" for name in ("position", "velocity", "torque", "kp", "kd")}
    return lab.scenario(policy={"kind": "./spring.py:spring", "connect": connect}, duration="2 s")


def console_text(run):
    """Return all text that the host wrote to the diagnostic stream."""
    payloads = [frame["data"] for frame in run.frames.to_pylist()]
    return b"".join(data[3 : 3 + data[2]] for data in payloads if data[:2] == b"\x40\x01").decode()


@pytest.mark.parametrize("gearing", [{}, on_wheel(gear_ratio=3, direction="reverse")], ids=["direct", "geared"])
def test_an_impedance_settles_where_its_five_terms_balance(lab, gearing):
    live = lab.start(spring(lab), RIG, changes=gearing | on_wheel(emulator__coulomb_friction="0 N*m")).until(1.9)
    assert live.emulator("motor.true_position") == pytest.approx(0.2 + (0.04 + 0.04 * 0.5) / 0.2, abs=0.01)
    assert [live.read(f"wheel.sent.{gain}") for gain in ("kp", "kd")] == pytest.approx([0.2, 0.04])
    assert live.read("wheel.twin.position") == pytest.approx(0.5, abs=0.07)
    assert live.wait().verdict == "pass"


def test_without_gains_impedance_mode_is_refused_and_the_drives_tuning_is_kept(lab):
    rig = lab.write(
        "plain.rig.yaml",
        "".join(line for line in lab.rig(RIG).open() if line.split(":")[0].strip() not in ("kp", "kd")),
    )
    with pytest.raises(FileError, match="impedance mode"):
        lab.prepare(spring(lab), rig)
    run = lab.run(rig=rig)
    assert run.verdict == "pass", run.reasons
    assert "pid_position" not in console_text(run)


def test_settings_are_changed_for_the_run_and_restored(lab):
    changes = [line.split()[2:] for line in console_text(lab.run(rig=RIG)).splitlines() if line.startswith("conf set")]
    names = ["servo.timeout_mode", "servo.pid_position.kp", "servo.pid_position.kd"]
    assert [name for name, _ in changes] == names + names[::-1]
    assert [float(value) for _, value in changes] == pytest.approx([0, math.pi, 0.05 * math.pi, 0.05, 4, 12])


def test_max_position_slip_limits_the_catch_up_speed_and_is_restored(lab):
    held_back = {"kind": "saturation", "torque": "0.016 N*m", "start": "0.1 s", "duration": "0.5 s"}
    assert "velocity" in lab.run(lab.scenario(faults=[held_back]), RIG).reasons[0]
    run = lab.run(
        lab.scenario(faults=[held_back]), RIG, changes=on_wheel(configure={"servo.max_position_slip": "0.03"})
    )
    assert run.verdict == "pass", run.reasons
    assert run["wheel.velocity"].max() < 30
    assert "conf set servo.max_position_slip nan" in console_text(run)


@pytest.mark.parametrize(("on_timeout", "hardest_nm"), [("coast", 0), ("damp", 0.4)])
def test_a_timeout_keeps_within_the_rigs_torque(lab, on_timeout, hardest_nm):
    """The drive receives nothing, as after a host failure. By default it would brake with kd * speed, 1 N*m."""
    scenario = lab.scenario(policy=profile("velocity", ("0 s", "0 rad/s"), ("0.3 s", "40 rad/s")), duration="2 s")
    live = lab.start(scenario, RIG, changes=on_wheel(on_timeout=on_timeout, limits__readback_age="1 s")).until(0.6)
    live.override("deaf", 1)
    torques = [live.until(time_s).emulator("motor.torque") for time_s in np.arange(0.71, 0.75, 0.002)]
    assert live.emulator("firmware.reported_mode") == 11
    assert min(torques) == pytest.approx(-hardest_nm, abs=0.005)
    live.override("deaf", 0)
    run = live.wait()
    assert run.verdict == "aborted"
    assert "watchdog" in run.reasons[0]
    assert run.result["stop"]["confirmed"]


def test_a_command_fault_keeps_feedback_and_queries_do_not_hide_the_timeout(lab):
    run = lab.run(lab.scenario(faults=[BLACKOUT]), RIG)
    (event,) = run.result["events"]
    assert (event["event"], event["time_s"]) == ("watchdog", pytest.approx(0.6, abs=0.01))
    assert run["wheel.age"].max() < 0.005


def test_a_reboot_between_two_queries_is_detected_after_commands_have_rearmed_the_drive(lab):
    changes = on_wheel(feedback_rate="10 Hz", emulator__boot_time="4 ms")
    live = lab.start(lab.scenario(duration="3 s"), RIG, changes=changes).until(0.5)
    live.session.advance(lambda: live.read("wheel.age") == 0)
    live.session.instance[emulator_row("wheel", "firmware.restart")] = 1
    assert live.until(live.session.time_s + 0.05).emulator("firmware.enabled")
    run = live.wait()
    assert run.verdict == "aborted"
    assert "reboot" in run.reasons[0]
    assert run["time"][-1] < 0.75


def test_limiting_is_recorded_and_is_not_a_fault(lab):
    step = lab.scenario(policy=profile("velocity", ("0 s", "10 rad/s")), duration="0.1 s")
    run = lab.run(step, RIG, changes=on_wheel(limits__torque="0.05 N*m"))
    assert run.verdict == "pass", run.reasons
    assert run["wheel.limiting"].max() == 102
    assert not run["wheel.error"].any()


def test_the_stop_ignores_a_control_position_that_is_ahead_of_the_shaft(lab):
    held_back = {"kind": "saturation", "torque": "0.016 N*m", "start": "0.1 s"}
    live = lab.start(lab.scenario(faults=[held_back]), RIG).until(0.99)
    position = live.emulator("motor.true_position")
    assert 1 < live.emulator("motor.true_velocity") < 15
    assert live.wait().result["stop"]["confirmed"]
    assert live.emulator("motor.true_position") - position < 0.5


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (on_wheel(emulator__position_bounds=["-1 rad", "1 rad"], emulator__position="2 rad"), "position_max (code 39)"),
        (on_wheel(emulator__calibrated=False), "not calibrated"),
        (on_wheel(emulator__node=9), "but node 9"),
        (on_wheel(emulator__register_map=4), "has register map 4"),
        (on_wheel(emulator__version="0.1.9"), "Flash release 0.1-20250327"),
        (on_wheel(serial_number="12", emulator__serial_number="A" * 24), "A" * 24),
    ],
)
def test_an_unsuitable_drive_is_refused_with_the_reason(lab, keys, words):
    live = lab.start(rig=RIG, changes=keys)
    run = live.wait()
    assert run.verdict == "blocked"
    assert words in run.reasons[0]
    assert not live.emulator("firmware.enabled")


@pytest.mark.parametrize(
    "changes",
    [{"links.can0.checksum": True}, on_wheel(node=126, prefix=0x123, host_node=5, bit_rate_switch=False)],
    ids=["checksum", "addresses"],
)
def test_other_links_and_addresses_work(lab, changes):
    run = lab.run(rig=RIG, changes=changes)
    assert run.verdict == "pass", run.reasons
    assert run["wheel.velocity"][-1] == pytest.approx(20, abs=1)
    assert run.result["links"]["can0"]["garbled"] == run.result["links"]["can0"]["refused"] == 0


def test_a_classic_can_link_is_refused_when_the_rig_is_read(lab):
    with pytest.raises(FileError, match="needs CAN FD"):
        lab.prepare(rig="emulated-moteus-socketcan", changes={"links.can0": {"interface": "socketcan"}})


def test_the_oldest_accepted_firmware_runs_forwards_and_the_one_before_would_not(lab, monkeypatch):
    monkeypatch.setattr("twinrig.drivers.moteus.driver.OLDEST_FIRMWARE", 0)
    new, old = (lab.run(rig=RIG, changes=on_wheel(emulator__version=version)) for version in ("0.1.10", "0.1.9"))
    assert new["wheel.velocity"][-1] == pytest.approx(20, abs=1)
    assert old["wheel.velocity"][-1] < -5
