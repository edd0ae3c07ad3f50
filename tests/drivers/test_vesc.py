"""VESC-specific behaviour, in complete runs."""

import pytest

from support.lab import on_wheel, profile
from twinrig import FileError
from twinrig.schema.rig import load_rig

UART, CAN = "emulated-vesc", "emulated-vesc-can"
both = pytest.mark.parametrize("rig", [UART, CAN])


@pytest.mark.parametrize(
    ("rig", "keys", "words"),
    [
        (UART, {"node": 3}, "node has no use"),
        (CAN, {"motor_current": "5 A"}, "needs 10 A"),
        (CAN, {"host_id": 10}, "own `node`"),
        (UART, {"motor_current": "5 A"}, "needs 10 A"),
        (UART, {"feedback_rate": "1 Hz"}, "at least 10 Hz"),
        (UART, {"configure": {"l_max_erpms": "1"}}, "l_max_erpm"),
        (UART, {"configure": {"l_max_erpm": "nan"}}, "bare number"),
        (CAN, {"configure": {"l_current_max_scale": "1"}}, "limits.torque"),
    ],
)
def test_bad_keys_are_named(lab, rig, keys, words):
    with pytest.raises(FileError, match=words):
        load_rig(lab.rig(rig, on_wheel(**keys)))


@pytest.mark.parametrize(
    ("rig", "keys", "words"),
    [
        (UART, {"emulator__version": '"5.02"'}, "firmware 5.02"),
        (CAN, {"emulator__status_rate": "0 Hz"}, "turn on CAN status messages"),
        (CAN, {"emulator__node": 11}, "but node 11"),
        (CAN, {"serial_number": "AB12", "emulator__serial_number": "CD34"}, "CD34"),
    ],
)
def test_the_wrong_drive_is_refused(lab, rig, keys, words):
    run = lab.run(rig=rig, changes=on_wheel(**keys))
    assert run.verdict == "blocked"
    assert words in run.reasons[0]


@both
def test_a_fault_that_clears_itself_does_not_restart_the_motor(lab, rig):
    live = lab.start(lab.scenario(duration="2 s", expect=[{"event": "drive_fault"}]), rig).until(0.5)
    live.override("injected_fault", 5)
    live.until(0.504).override("injected_fault", 0)
    assert error_of(live.until(0.6)) == 5
    assert error_of(live.until(1.9)) == 0
    assert not live.emulator("firmware.enabled")
    assert abs(live.emulator("motor.true_velocity")) < 1


def error_of(live):
    return live.read("wheel.error")


@both
def test_a_timeout_is_reported_even_if_the_gap_ends_before_the_drive_checks(lab, rig):
    gap = {
        "kind": "packet_loss",
        "direction": "command",
        "probability": "100 %",
        "start": "0.5 s",
        "duration": "102 ms",
    }
    live = lab.start(lab.scenario(faults=[gap]), rig).until(0.9)
    assert not live.emulator("firmware.enabled")
    assert [event["event"] for event in live.wait().result["events"]] == ["watchdog"]


@both
def test_torque_keeps_its_sign_while_braking_in_reverse(lab, rig):
    points = ("0 s", "-0.06 N*m"), ("0.3 s", "-0.06 N*m"), ("0.31 s", "0.04 N*m")
    live = lab.start(lab.scenario(policy=profile("torque", *points), duration="0.4 s"), rig).until(0.35)
    assert live.read("wheel.velocity") < -10
    assert live.read("wheel.torque") == pytest.approx(0.04, abs=0.005)


def test_the_drives_own_limit_is_restored_after_a_run_on_a_uart(lab):
    live = lab.start(rig=UART).until(0.5)
    assert live.emulator("firmware.torque_limit") == pytest.approx(0.4)
    assert live.wait().verdict == "pass"
    assert live.emulator("firmware.torque_limit") == pytest.approx(60 * 0.04)


@both
def test_a_configured_setting_persists_while_the_tick_changes_the_limit(lab, rig):
    scenario = lab.scenario(faults=[{"kind": "saturation", "torque": "0.2 N*m", "start": "0.2 s"}])
    live = lab.start(scenario, rig, changes=on_wheel(configure={"l_max_erpm": "700"})).until(0.9)
    assert live.emulator("motor.true_velocity") == pytest.approx(10.5, abs=0.7)  # 100 rpm, not the requested 20 rad/s


def test_the_factory_minimum_erpm_gives_no_torque_at_slow_setpoints(lab):
    slow = lab.scenario(policy=profile("velocity", ("0 s", "10 rad/s")), duration="0.3 s")
    live = lab.start(slow, UART, changes=on_wheel(emulator__s_pid_min_erpm=900)).until(0.25)
    assert live.emulator("motor.true_velocity") == 0


def test_two_drives_share_a_bus(lab):
    second = load_rig(CAN).document.tree["axes"]["wheel"] | {"node": 11}
    rig = lab.rig(CAN, {"axes.other": second, "links.can0.bitrate": 1000000})
    check = {"name": "other-rests", "always": "abs(other.velocity) < 0.1 rad/s and other.error == 0"}
    live = lab.start(lab.scenario(checks=[check]), str(rig)).until(0.9)
    assert live.read("wheel.velocity") == pytest.approx(20, abs=1)
    assert live.wait().reasons == []
