"""Behaviour specific to CiA 402, checked against the emulator in lockstep."""

import math
import re

import numpy as np
import pytest

from support.cia402 import assert_restored, run_procedure, sdo_downloads
from support.lab import frames_with_id, profile
from twinrig.drivers.cia402.objects import Nmt, Obj
from twinrig.drivers.cia402.sdo import SdoClient
from twinrig.record.events import AxisArmed
from twinrig.schema.rig import load_rig

RIG = "emulated-cia402"
KEPT_MAP = {
    "mapping": "keep",
    "pdos": {
        "rpdo2": ["controlword", "target_velocity"],
        "rpdo4": ["target_torque", "controlword"],
        "tpdo2": ["velocity_actual", "position_actual"],
        "tpdo3": ["0x60FD:0/32", "statusword", "torque_actual"],
    },
}
MAPS = pytest.mark.parametrize("keys", [{}, KEPT_MAP], ids=["default map", "kept map"])


def wheel(keys=None, **emulator):
    changes = {f"axes.wheel.{key}": value for key, value in (keys or {}).items()}
    return changes | {f"axes.wheel.emulator.{key}": value for key, value in emulator.items()}


def test_the_map_and_every_setting_are_restored(lab):
    run = lab.run(rig=RIG)
    assert run.verdict == "pass", run.reasons
    assert {
        Obj.CONSUMER_HEARTBEAT_TIME,
        Obj.MAX_TORQUE,
        Obj.INTERPOLATION_PERIOD,
        0x160001,
        0x180301,
    } <= assert_restored(run).keys()
    assert (Obj.CONSUMER_HEARTBEAT_TIME, 127 << 16 | 100) in sdo_downloads(run)


@pytest.mark.parametrize(
    ("rate", "keys", "mantissa", "exponent"),
    [
        ("500 Hz", {}, 2, -3),
        ("400 Hz", {}, 25, -4),
        ("500 Hz", {"feedback_rate": "100 Hz"}, 10, -3),
        ("25 Hz", {}, 40, -3),
    ],
)
def test_the_sync_period_is_written_to_the_drive(lab, rate, keys, mantissa, exponent):
    run = lab.run(lab.scenario(rate=rate), RIG, changes=wheel(keys))
    assert run.verdict == "pass", run.reasons
    assert {(Obj.INTERPOLATION_PERIOD, mantissa), (Obj.INTERPOLATION_EXPONENT, exponent % 256)} <= set(
        sdo_downloads(run)
    )
    times = [frame["time"] for frame in frames_with_id(run, 0x80) if 0.1 < frame["time"] < 0.9]
    assert np.diff(times) == pytest.approx(mantissa * 10.0**exponent)


def test_a_kept_pdo_map_is_used_and_not_written(lab):
    live = lab.start(rig=RIG, changes=wheel(KEPT_MAP)).until(0.9)
    assert live.emulator("motor.true_velocity") == pytest.approx(20, abs=1)
    run = live.wait()
    assert run.verdict == "pass", run.reasons
    assert not [key for key, _ in sdo_downloads(run) if 0x1400 <= key >> 8 < 0x1C00]


def test_a_kept_map_that_differs_from_the_drives_is_refused(lab):
    axis = load_rig(lab.rig(RIG, wheel(KEPT_MAP))).axes["wheel"]
    live = lab.start(lab.scenario(duration="9 s"), RIG)
    refusal = run_procedure(live, axis.prepare()).error
    assert re.search(r"RPDO2 .*0x607A:0.*0x60B1:0.*rig.*controlword", refusal)


def test_an_aborted_remapping_blocks_the_run_and_is_undone(lab):
    run = lab.run(rig=RIG, changes=wheel(fixed_mapping=True))
    assert run.verdict == "blocked"
    assert "RPDO1 cannot be mapped" in run.reasons[0]
    assert "read-only (abort 0x06010002)" in run.reasons[0]
    assert dict(sdo_downloads(run))[0x140001] == 0x201
    assert dict(sdo_downloads(run))[0x140002] == 255


@pytest.mark.parametrize(
    ("firmware", "words"),
    [
        ({"supported_modes": ["velocity", "position"]}, ["no cyclic torque (10)", "0x06090030"]),
        ({"ignored_mode": "velocity"}, ["(9) was requested", "stays in cyclic position (8)"]),
    ],
)
def test_an_unavailable_mode_blocks_the_run_and_is_named(lab, firmware, words):
    run = lab.run(rig=RIG, changes=wheel(**firmware))
    assert run.verdict == "blocked"
    assert all(part in run.reasons[0] for part in words), run.reasons
    assert_restored(run)


@MAPS
def test_an_ignored_mode_change_aborts_and_names_both_modes(lab, keys):
    run = lab.run(rig=RIG, changes=wheel(keys, changes_mode_while_enabled=False))
    assert run.verdict == "aborted"
    assert re.search(r"\(9\) was requested.*\(10\) is active", run.reasons[0])
    assert run["time"][-1] < 0.3


def test_a_position_only_drive_holds_position_until_commanded(lab):
    scenario = lab.scenario(policy=profile("position", ("0.3 s", "0 rad"), ("0.6 s", "2 rad")))
    changes = wheel({"use_modes": ["position"]}, supported_modes=["position"], position="7 rad")
    live = lab.start(scenario, RIG, changes=changes | wheel(changes_mode_while_enabled=False))
    assert live.until(0.25).emulator("motor.true_position") == pytest.approx(7, abs=0.01)
    assert live.until(0.99).emulator("motor.true_position") == pytest.approx(9, abs=0.1)
    assert live.wait().verdict == "pass"


@MAPS
def test_a_stale_target_has_no_effect_on_enabling(lab, keys):
    scenario = lab.scenario(policy=profile("velocity", ("0 s", "0 rad/s")), duration="0.2 s")
    live = lab.start(scenario, RIG, changes=wheel(keys, old_target_velocity="30 rad/s"))
    assert live.wait().verdict == "pass"
    assert abs(live.emulator("motor.true_position")) < 0.01


@MAPS
@pytest.mark.parametrize("option", [0, 2, 6], ids=["disables at once", "ramps, then disables", "ramps, then holds"])
def test_every_quick_stop_option_stops_the_drive_and_no_enable_follows(lab, keys, option):
    live = lab.start(rig=RIG, changes=wheel(keys, quick_stop_option=option))
    run = live.wait()
    assert run.verdict == "pass", run.reasons
    assert not live.emulator("firmware.enabled")
    assert (run.result["stop"]["axes"]["wheel"]["took_s"] < 0.2) == bool(option)
    words = [value for key, value in sdo_downloads(run) if key == Obj.CONTROLWORD]
    assert set(words[words.index(0x02) :]) == {0x02, 0x00}
    if keys:
        words = [frame["data"][0] for frame in frames_with_id(run, 0x301)]
        assert set(words[words.index(0x02) :]) == {0x02, 0x00}


def test_an_unrequested_quick_stop_aborts_the_run(lab):
    live = lab.start(rig=RIG, changes=wheel(quick_stop_option=6)).until(0.5)
    run_procedure(live, SdoClient(1).write(Obj.CONTROLWORD, 2, 0x0B))
    assert "quick stop" in live.wait().reasons[0]


def test_a_drive_that_ignores_sync_is_detected_within_a_few_cycles(lab):
    live = lab.start(rig=RIG, changes=wheel({"limits.readback_age": "8 ms"})).until(0.5)
    live.override("firmware:hears_sync", 0)
    run = live.wait()
    assert run.verdict == "aborted"
    assert "silent" in run.reasons[0]
    assert run["time"][-1] < 0.52
    assert run.result["stop"]["confirmed"]  # by SDO


def test_a_node_in_nmt_stopped_is_still_disabled(lab):
    live = lab.start(rig=RIG).until(0.5)
    run_procedure(live, SdoClient(1).command(Nmt.STOP))
    assert live.wait().result["stop"]["confirmed"]
    assert not live.emulator("firmware.enabled")


def test_an_unresponsive_node_is_distinguished_from_a_wrong_node_id(lab):
    assert "listen-only" in lab.run(rig=RIG, emulator={"deaf": 1}).reasons[0]
    assert "but node 9" in lab.run(rig=RIG, changes=wheel(node=9)).reasons[0]


def test_a_device_with_the_masters_id_is_refused(lab):
    assert "master_node" in lab.run(rig=RIG, changes=wheel(node=127)).reasons[0]


def test_a_wrong_rated_torque_is_refused(lab):
    axis = load_rig(lab.rig(RIG, wheel({"rated_torque": "0.6 N*m"}))).axes["wheel"]
    refusal = run_procedure(lab.start(rig=RIG), axis.identify()).error
    assert re.search(r"0x6076:0.* 0\.5 N\*m.*rig.* 0\.6 N\*m", refusal)


def test_an_emcy_is_named_and_polled_values_are_received(lab):
    live = lab.start(rig=RIG).until(0.5)
    assert live.read("wheel.bus_voltage") == pytest.approx(24, abs=0.02)
    assert live.read("wheel.temperature") == pytest.approx(25, abs=0.2)
    assert live.read("wheel.current") == pytest.approx(live.read("wheel.torque") / 0.04, abs=0.1)
    live.override("bus_voltage", 70)
    assert "bus overvoltage (0x3210)" in live.wait().reasons[0]


def test_position_is_unwrapped_beyond_32_bits(lab):
    scenario = lab.scenario(policy=profile("position", ("0 s", "0 rad"), ("0.6 s", "10 rad")), duration="1.2 s")
    keys = {"counts_per_turn": 2**30, "velocity_unit": "0.1 rpm"}  # so it wraps at two turns
    live = lab.start(scenario, RIG, changes=wheel(keys, position=f"{3 * math.pi} rad")).until(1.19)
    assert live.emulator("motor.true_position") == pytest.approx(3 * math.pi + 10, abs=0.1)
    assert live.read("wheel.position") == pytest.approx(10, abs=0.1)
    assert live.read("wheel.sent.position") == pytest.approx(10)


def test_parameters_can_be_read_and_written_during_a_run(lab):
    live, axis = lab.start(lab.scenario(duration="3 s"), RIG).until(0.3), load_rig(RIG).axes["wheel"]
    assert run_procedure(live, axis.write_parameter("0x6065:0", "0x1234")).error is None
    assert run_procedure(live, axis.read_parameter("6065")).result == "4660"
    assert run_procedure(live, axis.read_parameter("0x1008:0")).result == "twinrig emulator"
    assert "no such object (abort 0x06020000)" in run_procedure(live, axis.read_parameter("0x2345")).error
    assert "read-only" in run_procedure(live, axis.write_parameter("0x1000", "1")).error
    assert "from -32768 to 65535" in run_procedure(live, axis.write_parameter("0x605A", "70000")).error
    assert "never" in run_procedure(live, axis.write_parameter("0x1010:1", "0x65766173")).error
    assert live.wait().verdict == "pass"
    assert live.emulator("firmware.forbidden_frames") == 0


def two_nodes(lab, **second):
    axis = load_rig(RIG).document.tree["axes"]["wheel"]
    return lab.rig(RIG, {"axes.other": axis | {"node": 2} | second})


def two_speeds(lab, **keys):
    source = """
import twinrig

@twinrig.policy(writes={"first": "rad/s", "second": "rad/s"})
def speeds(inputs, outputs, parameters, state, clock):
    outputs.first, outputs.second = 20.0, -10.0
"""
    lab.write("speeds.py", source)
    connect = {"first": "wheel.command.velocity", "second": "other.command.velocity"}
    return lab.scenario(policy={"kind": "./speeds.py:speeds", "connect": connect}, **keys)


@pytest.mark.parametrize("second", [{}, KEPT_MAP | {"watchdog": "400 ms"}], ids=["same settings", "different settings"])
def test_two_nodes_arm_concurrently_and_share_one_sync(lab, second):
    live = lab.start(two_speeds(lab), two_nodes(lab, **second)).until(0.9)
    for axis, speed in (("wheel", 20), ("other", -10)):
        assert live.emulator("motor.true_velocity", axis) == pytest.approx(speed, abs=1)
        assert live.emulator("firmware.watchdog_trips", axis) == 1
    run = live.wait()
    assert run.verdict == "pass", run.reasons
    assert [event.watchdog_verified for event in run.record.events_of(AxisArmed)] == [True, True]
    sent = [f for f in run.frames.to_pylist() if f["direction"] == "command" and 0.099 < f["time"] < 0.899]
    last_of_each_tick = {frame["time"]: frame["id"] for frame in sent}
    assert list(last_of_each_tick.values()) == [0x80] * 400 == [f["id"] for f in sent if f["id"] == 0x80]


def test_a_command_fault_trips_only_the_targeted_nodes_watchdog(lab):
    fault = {"kind": "packet_loss", "direction": "command", "axis": "wheel", "probability": "100 %", "start": "0.4 s"}
    live = lab.start(two_speeds(lab, faults=[fault]), two_nodes(lab)).until(0.45)
    assert live.read("wheel.age") < 0.005  # the fault skips SYNC, so feedback continues
    assert not live.until(0.52).emulator("firmware.enabled")
    assert live.until(0.9).emulator("motor.true_velocity", "other") == pytest.approx(-10, abs=1)
    assert [(event["axis"], event["event"]) for event in live.wait().result["events"]] == [("wheel", "watchdog")]


def test_a_second_node_with_no_watchdog_blocks_the_run(lab):
    emulator = {"watchdog": "0 s"}
    run = lab.run(two_speeds(lab), two_nodes(lab, emulator=emulator))
    assert run.verdict == "blocked"
    assert run.reasons[0].startswith("other: its watchdog did not trip")


def test_a_stale_position_offset_is_zeroed_before_enabling(lab):
    written = list(sdo_downloads(lab.run(rig=RIG)))
    assert written.index((0x60B000, 0)) < written.index((Obj.CONTROLWORD, 0x0F))


def test_a_configured_parameter_is_set_for_the_run_and_restored(lab):
    run = lab.run(rig=RIG, changes=wheel({"configure": {"0x605A:0": "6"}, "snapshot": ["0x1008:0"]}))
    assert run.verdict == "pass", run.reasons
    options = [value for key, value in sdo_downloads(run) if key == Obj.QUICK_STOP_OPTION]
    assert (options[0], options[-1]) == (6, 2)


@MAPS
@pytest.mark.parametrize("reaction", [1, 2, 3], ids=["fault", "disable voltage", "quick stop"])
def test_every_reaction_to_a_lost_heartbeat_counts_as_a_watchdog_trip(lab, keys, reaction):
    fault = {
        "kind": "packet_loss",
        "direction": "command",
        "probability": "100 %",
        "start": "0.4 s",
        "duration": "0.2 s",
    }
    scenario = lab.scenario(faults=[fault], duration="2 s", actions=[{"at": "0.8 s", "do": "rearm"}])
    live = lab.start(scenario, RIG, changes=wheel(keys, quick_stop_option=6)).until(0.3)
    run_procedure(live, SdoClient(1).write(Obj.ABORT_CONNECTION_OPTION, 2, reaction))
    run_procedure(live, SdoClient(1).write(Obj.ERROR_BEHAVIOUR, 1, 0))
    assert not live.until(0.79).emulator("firmware.enabled")
    assert live.until(1.9).emulator("motor.true_velocity") == pytest.approx(20, abs=1)
    assert [event["event"] for event in live.wait().result["events"]] == ["watchdog"]


@pytest.mark.parametrize("watchdog", ["50 ms", "300 ms", "700 ms", "1 s"])
def test_the_heartbeat_consumer_is_monitoring_before_the_drive_is_enabled(lab, watchdog):
    run = lab.run(rig=RIG, changes={"axes.wheel.watchdog": watchdog})
    assert (run.verdict, run.record.events_of(AxisArmed)[0].watchdog_verified) == ("pass", True), run.reasons
