"""Quirks of the drives' real firmware that a host must handle, tested on emulators that reproduce them."""

import math
import struct

import numpy as np
import pytest

from support.lab import EMULATED_RIGS, ODRIVE, frames_with_id, on_wheel, profile, while_stopping
from twinrig import FileError
from twinrig.drivers.links.can import socketcan
from twinrig.drivers.vesc import stored_config
from twinrig.record.events import AxisArmed
from twinrig.schema.rig import load_rig, load_stored_rig
from twinrig.tools.doctor import examine

OLD_ODRIVE, ASCII, MOTEUS, CIA402 = "emulated-odrive-0.5", "emulated-odrive-ascii", "emulated-moteus", "emulated-cia402"
VESC, VESC_CAN = "emulated-vesc", "emulated-vesc-can"
on_vescs = pytest.mark.parametrize("rig", [VESC, VESC_CAN])
FAST = profile("velocity", ("0 s", "0 rad/s"), ("0.5 s", "55 rad/s"))
BLACKOUT = {"kind": "blackout", "direction": "command", "start": "0.6 s", "duration": "0.3 s"}
TRIPS = {"faults": [BLACKOUT], "expect": [{"event": "watchdog"}], "duration": "1.5 s"}
LONG_READBACK_AGE = on_wheel(limits__readback_age="2 s")


def trace(live, row, until_s, step_s=0.002):
    values = []
    while live.session.is_running and live.session.time_s < until_s:
        live.session.advance(until_s=live.session.time_s + step_s)
        values.append(live.emulator(row))
    return np.array(values)


def problems(lab, rig, **keys):
    findings = examine(load_rig(lab.rig(rig, on_wheel(**keys)), "lockstep"))
    return {finding.subject.removeprefix("wheel ") for finding in findings if finding.level == "problem"}


@pytest.mark.parametrize(
    ("rig", "keys", "words"),
    [
        (ASCII, {"emulator__current_limit": "5 A"}, "current limit is 5 A, but the rig's limits need 10 A"),
        (ASCII, {"emulator__velocity_limit": "2 turn/s"}, "velocity limit is 2 turn/s"),
        (VESC_CAN, {"emulator__motor_current": "8 A"}, "Motor Current Max is 8 A"),
        (VESC, {"emulator__motor_current": "100 A"}, "but the rig's `motor_current` is 60 A"),
        (CIA402, {"emulator__max_torque": 100}, "max_torque (0x6072:0) is 100"),
    ],
)
def test_a_run_does_not_raise_the_drives_own_limit(lab, rig, keys, words):
    live = lab.start(rig=rig, changes=on_wheel(**keys))
    limits = [live.emulator(f"firmware.{name}_limit") for name in ("torque", "velocity")]
    run = live.wait()
    assert (run.verdict, words in run.reasons[0]) == ("blocked", True), run.reasons
    assert min(limits[0] / 0.4, limits[1] / 60) != pytest.approx(1)


@pytest.mark.parametrize(
    ("rig", "keys", "own_nm"),
    [
        (ASCII, {"emulator__current_limit": "5 A", "configure": {"axis0.motor.config.current_lim": "10"}}, 0.2),
        (CIA402, {"emulator__max_torque": 100, "configure": {"0x6072": "900", "0x6073": "900"}}, 0.05),
    ],
)
def test_a_limit_that_the_rig_raises_explicitly_is_restored(lab, rig, keys, own_nm):
    live = lab.start(rig=rig, changes=on_wheel(**keys))
    assert live.wait().reasons == []
    assert live.emulator("firmware.torque_limit") == pytest.approx(own_nm)


def test_a_vesc_on_can_needs_motor_current_and_has_its_limits_restored(lab):
    with pytest.raises(FileError, match=r"100 A.*motor_current"):
        lab.prepare(rig=VESC_CAN, changes=on_wheel(torque_constant="0.004 N*m/A"))
    text = "".join(line for line in lab.rig(VESC_CAN).open() if "motor_current" not in line)
    with pytest.raises(FileError, match="motor_current is missing"):
        load_rig(lab.write("bare.rig.yaml", text))
    live = lab.start(rig=VESC_CAN)
    assert live.wait().reasons == []
    assert live.emulator("firmware.torque_limit") == pytest.approx(60 * 0.04)


@pytest.mark.parametrize("rig", [ODRIVE, OLD_ODRIVE, MOTEUS, VESC, VESC_CAN, "emulated-dbc"])
def test_a_stop_does_not_overvolt_a_supply_that_cannot_sink_current(lab, rig):
    changes = on_wheel(emulator__supply_sink_current="0 A", emulator__inertia="1e-3 kg*m^2")
    live = lab.start(lab.scenario(policy=FAST, duration="2 s"), rig, changes=changes)
    run = live.wait()
    assert run.verdict == "pass", run.reasons
    assert 25 < live.emulator("supply.voltage") < 33  # all of the shaft's energy would make it 46 V
    assert run.result["stop"]["axes"]["wheel"]["braking_abandoned"] == "bus_voltage"
    assert any("braking energy" in note for note in run.result["notes"])


def test_a_stop_keeps_the_bus_below_the_rigs_own_limit(lab):
    keys = on_wheel(emulator__supply_sink_current="0 A", limits__bus_voltage=["20 V", "27 V"])
    live = lab.start(lab.scenario(policy=FAST), changes=keys | on_wheel(emulator__inertia="1e-3 kg*m^2"))
    assert live.wait().reasons == []
    assert 25 < live.emulator("supply.voltage") < 27


@pytest.mark.parametrize("rig", [OLD_ODRIVE, ASCII])
def test_an_odrive_without_a_brake_resistor_is_refused_or_aborts(lab, rig):
    run = lab.run(rig=rig, changes=on_wheel(emulator__brake_resistor=False))
    if rig == ASCII:
        assert (run.verdict, "no brake resistor" in run.reasons[0]) == ("blocked", True)
    else:  # its settings cannot be read
        assert (run.verdict, run.reason_codes) == ("aborted", ["fault_during_stop"])
    coasting = on_wheel(emulator__brake_resistor=False, stop__method="coast")
    assert lab.run(rig=rig, changes=coasting).reasons == []


@pytest.mark.parametrize("rig", [OLD_ODRIVE, ASCII])
def test_an_idle_odrive_has_no_torque_though_it_repeats_its_last_current(lab, rig):
    push = profile("torque", ("0 s", "0.03 N*m"))
    live = lab.start(lab.scenario(policy=push, **TRIPS), rig, changes=LONG_READBACK_AGE).until(1.4)
    assert live.emulator("firmware:state.current") == pytest.approx(0.75, rel=0.1)
    assert live.read("wheel.torque") == 0


@pytest.mark.parametrize("rig", [OLD_ODRIVE, ASCII])
def test_a_trip_under_power_does_not_latch_a_spin_out(lab, rig):
    heavy = LONG_READBACK_AGE | on_wheel(emulator__inertia="5e-3 kg*m^2")
    climb = profile("velocity", ("0 s", "55 rad/s"))
    live = lab.start(lab.scenario(policy=climb, **TRIPS), rig, changes=heavy).until(1.4)
    assert live.emulator("firmware:state.electrical_w") > 10
    assert live.emulator("firmware:state.controller_error") == 0


@pytest.mark.parametrize("rig", [OLD_ODRIVE, ASCII])
def test_a_saturation_under_load_does_not_disarm_an_odrive(lab, rig):
    fault = {"kind": "saturation", "torque": "0.05 N*m", "start": "0.2 s"}
    scenario = lab.scenario(policy=profile("velocity", ("0 s", "50 rad/s")), faults=[fault], duration="0.5 s")
    run = lab.run(scenario, rig, changes=on_wheel(emulator__inertia="5e-3 kg*m^2"))
    assert run.reasons == []
    assert run["wheel.torque"][[90, -1]] == pytest.approx([0.4, 0.05], abs=0.005)


def test_an_odrive_on_autobaud_is_woken_by_beacons(lab):
    assert lab.run(changes=on_wheel(emulator__autobaud=True)).reasons == []
    assert problems(lab, ODRIVE, emulator__autobaud=True) == set()


def test_ascii_firmware_that_misprints_numbers_is_refused_by_name(lab):
    assert "firmware 0.5.3" in lab.run(rig=ASCII, changes=on_wheel(emulator__version="0.5.3")).reasons[0]


@pytest.mark.parametrize("rig", [ODRIVE, OLD_ODRIVE, ASCII, MOTEUS])
def test_a_large_accumulated_position_is_zeroed_or_refused(lab, rig):
    far = on_wheel(emulator__position="3000 turn", emulator__encoder_noise=0)
    far |= on_wheel(emulator__position_before_arming=True) if rig == OLD_ODRIVE else {}
    move = lab.scenario(policy=profile("position", ("0 s", "0 rad"), ("0.3 s", "1 rad")))
    live = lab.start(move, rig, changes=far).until(0.9)
    assert live.emulator("sensed.position") == pytest.approx(1, abs=0.05)
    run = lab.run(move, rig, changes=far | on_wheel(origin="drive"))
    assert (run.verdict, "it has counted 3000 turns" in run.reasons[0]) == ("blocked", True)
    assert lab.run(rig=rig, changes=far | on_wheel(origin="drive")).verdict == "blocked"  # a test may read it


def test_a_moteus_position_is_unwrapped(lab, monkeypatch):
    monkeypatch.setattr("twinrig.drivers.moteus.driver.Moteus.exact_position_rad", math.inf)  # as after an hour's run
    run = lab.run(rig=MOTEUS, changes=on_wheel(emulator__position="32767 turn", origin="drive"))
    assert run.reasons == []
    assert run["wheel.position"][-1] > 32769 * math.tau
    assert np.abs(np.diff(run["wheel.position"])).max() < 0.1


def test_a_moteus_follows_small_steps_without_torque_pulses_and_a_far_one_at_its_speed_limit(lab):
    run = lab.run(lab.scenario(policy=profile("position", ("0 s", "0 rad"), ("1 s", "2 rad"))), MOTEUS)
    assert np.abs(run["wheel.torque"]).max() < 0.05
    live = lab.start(lab.scenario(policy=profile("position", ("0 s", "15 rad"))), MOTEUS).until(0.02)
    assert live.emulator("firmware.velocity") == pytest.approx(60)


def test_a_moteus_is_refused_on_a_real_slcan_adapter(lab):
    link = {"interface": "slcan", "channel": "/dev/ttyACM0", "bitrate": 1000000, "data_bitrate": 5000000}
    with pytest.raises(FileError, match="cannot be set to the bit timing of a moteus"):
        load_rig(lab.rig(MOTEUS, {"links.can0": link}))


def test_the_command_that_brings_a_link_up_has_the_timing_of_a_moteus(lab, monkeypatch):
    monkeypatch.setattr("twinrig.drivers.links.can.socketcan.interface_source", lambda _: "hardware")
    link = {"interface": "socketcan", "channel": "can0", "fd": True}
    command = load_rig(lab.rig(MOTEUS, {"links.can0": link})).links["can0"]._bring_up_command
    assert command.endswith(
        "dbitrate 5000000 sjw 10 dsjw 5 sample-point 0.666 dsample-point 0.666 fd on restart-ms 100"
    )


def test_a_transmit_queue_that_is_too_short_is_refused_and_stop_frames_go_first(lab):
    rig = "emulated-odrive-socketcan"
    axis = load_rig(rig).document.tree["axes"]["wheel"]
    changes = {"axes.other": axis | {"node": 4}}
    lab.write(
        "both.py",
        'import twinrig\n\n@twinrig.policy(writes={"a": "rad/s", "b": "rad/s"})\n'
        "def both(i, o, p, s, c):\n    o.a = o.b = 10.0\n",
    )
    policy = {"kind": "./both.py:both", "connect": {"a": "wheel.command.velocity", "b": "other.command.velocity"}}
    scenario = lab.scenario(policy=policy, rate="250 Hz")
    run = lab.run(scenario, rig, changes=changes)
    assert (run.verdict, "holds 10 frames, and one tick may write 16" in run.reasons[0]) == ("blocked", True)
    run = lab.run(scenario, rig, changes=changes | {"links.can0.txqueuelen": 16})
    assert (run.reasons, run.result["links"]["can0"]["unsent"]) == ([], 0)
    commands = [frame for frame in run.frames.to_pylist() if frame["direction"] == "command"]
    first_s = next(frame["time"] for frame in commands if frame["role"] == "stop" and frame["time"] > 0)
    roles = [frame["role"] for frame in commands if frame["time"] == first_s]
    assert roles[:4] == ["stop"] * 4 and "stop" not in roles[4:]


@pytest.mark.parametrize(("rig", "key"), [(VESC, "feedback_rate"), (VESC_CAN, "status_rate")])
@pytest.mark.parametrize("rate", ["10 Hz", "15 Hz"])
def test_a_vesc_with_slow_feedback_passes_the_watchdog_test(lab, rig, key, rate):
    gentle = lab.scenario(policy=profile("torque", ("0 s", "0.017 N*m")))
    assert lab.run(gentle, rig, changes={f"axes.wheel.{key}": rate}).reasons == []


@on_vescs
def test_a_vesc_has_the_rigs_torque_in_velocity_mode_and_under_a_saturation(lab, rig):
    fault = {"kind": "saturation", "torque": "0.05 N*m", "start": "0.2 s"}
    scenario = lab.scenario(policy=profile("velocity", ("0 s", "50 rad/s")), faults=[fault], duration="0.5 s")
    live = lab.start(scenario, rig, changes=on_wheel(emulator__inertia="5e-3 kg*m^2"))
    assert [live.until(time_s).emulator("motor.torque") for time_s in (0.15, 0.45)] == pytest.approx(
        [0.4, 0.05], rel=0.01
    )
    run = live.wait()
    assert run.reasons == []
    assert np.abs(while_stopping(run, "wheel.torque")).max() < 0.42


@on_vescs
def test_a_vescs_lagging_speed_does_not_hide_an_overshoot(lab, rig):
    check = {"name": "overspeed", "always": "wheel.velocity < 35 rad/s"}
    scenario = lab.scenario(policy=profile("velocity", ("0 s", "25 rad/s")), checks=[check], duration="0.5 s")
    live = lab.start(scenario, rig, changes=on_wheel(emulator__speed_loop_lags=True))
    peak = trace(live, "motor.true_velocity", 0.49).max()
    run = live.wait()
    assert (run.verdict, peak > 38) == ("fail", True)
    assert run["wheel.velocity"].max() == pytest.approx(peak, abs=1.5)


@on_vescs
def test_a_vescs_speed_limit_trips_in_time_and_its_stop_brakes(lab, rig):
    push = lab.scenario(policy=profile("torque", ("0 s", "0.4 N*m")))
    live = lab.start(push, rig)
    assert trace(live, "motor.true_velocity", 1).max() < 72  # the lag alone would allow 110
    assert live.wait().verdict == "aborted"
    stop = lab.run(lab.scenario(policy=profile("torque", ("0 s", "0.4 N*m")), duration="0.05 s"), rig).result["stop"]
    assert "braking_abandoned" not in stop["axes"]["wheel"] and stop["axes"]["wheel"]["took_s"] < 0.3


@on_vescs
def test_a_vesc_whose_speed_lag_differs_from_the_rigs_is_refused(lab, rig):
    assert "Write `speed_lag: 10 ms`" in lab.run(rig=rig, changes=on_wheel(emulator__speed_lag="10 ms")).reasons[0]
    assert lab.run(rig=rig, changes=on_wheel(speed_lag="10 ms")).reasons == []


def test_a_vesc_brakes_below_its_minimum_speed(lab):
    down = profile("velocity", ("0 s", "20 rad/s"), ("0.5 s", "20 rad/s"), ("0.52 s", "12 rad/s"))
    live = lab.start(lab.scenario(policy=down), VESC, changes=on_wheel(emulator__s_pid_min_erpm=900))
    assert abs(live.until(0.6).emulator("motor.true_velocity")) < 1


def test_a_sensorless_vesc_measures_nothing_at_low_speed(lab):
    sensorless = on_wheel(emulator__sensor="sensorless")
    assert "Write `sensorless_below: 22.4 rad/s`" in lab.run(rig=VESC, changes=sensorless).reasons[0]
    sensorless |= on_wheel(sensorless_below="22.4 rad/s")
    speed = {"name": "speed", "always": "wheel.velocity < 58 rad/s"}
    ramp = profile("velocity", ("0 s", "0 rad/s"), ("0.5 s", "40 rad/s"))
    for check, codes in (
        (speed, ["data_missing"]),
        (speed | {"between": ["0.6 s", "0.9 s"]}, []),
        ({"name": "far", "finally": "wheel.position > 1 rad"}, ["data_missing"]),
    ):
        assert lab.run(lab.scenario(policy=ramp, checks=[check]), VESC, changes=sensorless).reason_codes == codes


def test_a_brake_that_no_longer_slows_the_shaft_is_released(lab):
    live = lab.start(rig=VESC).until(0.9)
    live.override("asked.load_torque", 0.08)  # which the brake balances at about 1 rad/s
    run = live.wait()
    assert run.result["stop"]["axes"]["wheel"]["braking_abandoned"] == "not_slowing"
    assert while_stopping(run, "wheel.sent.enabled").sum() * 0.002 < 2  # 0.5 s after the speed stops falling, not 10 s


def test_a_coarse_noisy_encoder_at_rest_is_not_read_as_motion(lab):
    coarse = on_wheel(emulator__encoder_counts=1024, emulator__encoder_noise=0.8)
    for position in range(5):
        assert lab.run(changes=coarse | on_wheel(emulator__position=f"{position / 1000} rad")).reasons == []


def test_current_noise_does_not_trip_a_low_torque_limit(lab):
    low = on_wheel(limits__torque="0.04 N*m", emulator__torque_noise="0.004 N*m", emulator__inertia="5e-3 kg*m^2")
    run = lab.run(changes=low)
    assert (run.reasons, run["wheel.torque"].max() > 0.044) == ([], True)
    assert lab.run(changes=low | on_wheel(limits__torque_tolerance="10 %")).verdict == "aborted"


@pytest.mark.parametrize(
    ("rate", "keys"),
    [
        ("500 Hz", {}),
        ("20 Hz", {}),
        ("10 Hz", {"watchdog": "400 ms"}),
        ("500 Hz", {"emulator__loop_period": "20 ms"}),
        ("50 Hz", {"emulator__loop_period": "10 ms"}),
    ],
)
def test_a_cia402_drive_never_has_two_requests_outstanding(lab, rate, keys):
    live = lab.start(lab.scenario(rate=rate), CIA402, changes=on_wheel(**keys))
    assert live.wait().reasons == []
    assert live.emulator("firmware.dropped_requests") == 0


@pytest.mark.parametrize(
    "keys", [{"has_error_behaviour": False}, {"watches_master": True}, {"sync_period": "2 ms"}], ids=str
)
def test_a_cia402_drive_with_unusual_communication_settings_runs(lab, keys):
    run = lab.run(rig=CIA402, changes={f"axes.wheel.emulator.{key}": value for key, value in keys.items()})
    assert (run.reasons, run.record.events_of(AxisArmed)[0].watchdog_verified) == ([], True)
    if "sync_period" in keys:
        written = [frame["data"] for frame in frames_with_id(run, 0x601) if frame["data"][:3] == b"\x23\x06\x10"]
        assert [struct.unpack("<I", data[4:])[0] for data in (written[0], written[-1])] == [0, 2000]


def test_a_cia402_map_without_the_torque_polls_it(lab):
    pdos = {"rpdo1": ["controlword", "target_velocity"], "tpdo1": ["position_actual", "velocity_actual"]}
    scenario = lab.scenario(duration="2 s", checks=[{"name": "effort", "always": "wheel.torque < 0.3 N*m"}])
    run = lab.run(scenario, CIA402, changes=on_wheel(mapping="keep", pdos=pdos | {"tpdo2": ["statusword"]}))
    assert run.reasons == []
    assert run["wheel.torque_age"].max() < 0.1


def short_eds(lab, widths=(), without=()):
    kinds = {0x6040: 6, 0x6041: 6, 0x6060: 2, 0x6061: 2, 0x6064: 4, 0x606C: 4, 0x6071: 3, 0x6072: 6, 0x6077: 3}
    kinds |= {0x607A: 4, 0x60FF: 4, 0x60B2: 3} | dict(widths)
    text = "[FileInfo]\n[DeviceInfo]\n[1016]\nParameterName=Consumer\nObjectType=8\nSubNumber=1\n"
    text += "[1016sub1]\nParameterName=First\nObjectType=7\nDataType=7\nAccessType=rw\n"
    for index in kinds.keys() - set(without):
        text += f"[{index:X}]\nParameterName=Object {index:X}\nObjectType=7\nDataType={kinds[index]}\n"
        text += "AccessType=rw\nPDOMapping=1\n"
    return on_wheel(eds=str(lab.write("drive.eds", text)))


def test_the_emulator_has_only_what_the_eds_has(lab):
    run = lab.run(rig=CIA402, changes=short_eds(lab, {0x60B2: 4}, without=[0x6077]))
    assert run.reasons == []
    assert np.isnan(run["wheel.torque"]).all() and np.isnan(run["wheel.bus_voltage"]).all()
    assert not [frame for frame in frames_with_id(run, 0x601) if frame["data"][6:] == b"\xb2\x60"]  # never mapped


def test_an_eds_that_contradicts_the_driver_is_refused_at_load(lab):
    with pytest.raises(FileError, match=r"gives position_actual \(0x6064:0\) 16 bits.* It has no mode_display"):
        lab.prepare(rig=CIA402, changes=short_eds(lab, {0x6064: 3}, without=[0x6061]))


@pytest.mark.parametrize(
    ("rig", "subjects"),
    [
        (ASCII, {"calibration", "watchdog", "velocity limit", "regeneration"}),
        (MOTEUS, {"calibration", "position bounds"}),
        (VESC, {"watchdog", "sensor"}),
        (VESC_CAN, {"status", "watchdog", "sensor"}),
    ],
)
def test_doctor_lists_all_problems_of_a_factory_default_drive_in_one_pass(lab, rig, subjects):
    assert problems(lab, rig, emulator__settings="factory") == subjects


@pytest.mark.parametrize("rig", EMULATED_RIGS)
def test_a_factory_default_drive_runs_only_if_it_needs_no_change(lab, rig):
    live = lab.start(rig=rig, changes=on_wheel(emulator__settings="factory"))
    needs_no_change = rig in (CIA402, "emulated-damiao", "emulated-robstride")
    assert live.wait().verdict == ("pass" if needs_no_change else "blocked")
    assert needs_no_change or abs(live.emulator("motor.true_position")) < 0.01


def test_an_adapter_with_a_slow_latency_timer_delivers_in_batches(lab):
    ages = [lab.run(changes={"links.can0.usb_latency": late})["wheel.age"].max() for late in ("1 ms", "16 ms")]
    assert ages == pytest.approx([0, 0.014], abs=0.0021)


@on_vescs
@pytest.mark.parametrize("latency", ["3 ms", "8 ms", "16 ms"])
def test_a_vescs_speed_is_right_when_usb_delivers_it_in_batches(lab, rig, latency):
    changes = {f"links.{'uart' if rig == VESC else 'can0'}.usb_latency": latency}
    ramp = profile("velocity", ("0 s", "0 rad/s"), ("0.1 s", "45 rad/s"))
    live = lab.start(lab.scenario(policy=ramp, duration="0.6 s"), rig, changes=changes)
    peak = trace(live, "motor.true_velocity", 0.59).max()
    run = live.wait()
    assert (run.reasons, "braking_abandoned" in run.result["stop"]["axes"]["wheel"]) == ([], False)
    assert run["wheel.velocity"].max() == pytest.approx(peak, abs=2)
    assert run.result["stop"]["axes"]["wheel"]["took_s"] < 0.3  # coasting from 19 rad/s would take twice that


@on_vescs
def test_a_vesc_of_an_unknown_layout_keeps_its_limits(lab, monkeypatch, rig):
    parse = stored_config.parse
    monkeypatch.setattr(stored_config, "parse", lambda payload: parse(payload + b"\0"))
    assert "may be sensorless" in lab.run(rig=rig).reasons[0]
    sensed = on_wheel(sensorless_below="0 rad/s")
    assert "is 8 A" in lab.run(rig=rig, changes=sensed | on_wheel(emulator__motor_current="8 A")).reasons[0]
    live = lab.start(rig=rig, changes=sensed)
    assert (live.wait().reasons, live.emulator("firmware.torque_limit")) == ([], pytest.approx(2.4))
    monkeypatch.setattr(stored_config, "parse", lambda _: {})
    assert "current limits cannot be read" in lab.run(rig=rig, changes=sensed).reasons[0]


def test_inconsistent_vesc_keys_are_refused_at_load(lab):
    with pytest.raises(FileError, match="loses count at low speed"):
        lab.prepare(rig=VESC, changes=on_wheel(sensorless_below="20 rad/s", limits__position=["-1 rad", "1 rad"]))
    with pytest.raises(FileError, match="Write 10 A"):
        load_rig(lab.rig(VESC, on_wheel(role="served")))


def test_a_raised_supply_voltage_is_not_mistaken_for_regeneration(lab):
    live = lab.start(lab.scenario(policy=FAST)).until(0.6)
    live.override("bus_voltage", 28)
    assert "braking_abandoned" not in live.wait().result["stop"]["axes"]["wheel"]


def test_an_idle_odrive_that_is_turned_too_fast_latches_an_error(lab):
    live = lab.start(lab.scenario(**TRIPS), OLD_ODRIVE, changes=LONG_READBACK_AGE).until(1.0)
    live.override("asked.load_torque", 0.3)
    assert live.wait().verdict == "aborted"
    assert live.emulator("firmware:state.controller_error") == 1


def test_a_real_interfaces_transmit_queue_is_read(tmp_path, monkeypatch):
    (tmp_path / "can7").mkdir()
    (tmp_path / "can7" / "tx_queue_len").write_text("10\n")
    monkeypatch.setattr(socketcan, "_INTERFACES", tmp_path)
    monkeypatch.setattr(socketcan, "interface_source", lambda _: "hardware")
    link = socketcan.SocketCan(interface="socketcan", channel="can7", txqueuelen=99)
    assert [finding.fix for finding in link.examine_adapter(16)] == ["Run: sudo ip link set can7 txqueuelen 32"]
    assert list(link.examine_adapter(10)) == []


LABORATORY = on_wheel(emulator__supply_sink_current="0 A", limits__bus_voltage=["20 V", "28 V"])
LABORATORY |= on_wheel(emulator__inertia="1e-3 kg*m^2", twin__inertia="1e-3 kg*m^2")


@pytest.mark.parametrize("rig", [ODRIVE, MOTEUS])
def test_a_stop_reduces_braking_only_while_a_position_limit_is_far(lab, rig):
    far = lab.run(lab.scenario(policy=FAST), rig, changes=LABORATORY | on_wheel(limits__position=["-1 rad", "500 rad"]))
    assert (far.reasons, while_stopping(far, "wheel.bus_voltage").max() < 28) == ([], True)
    near = lab.run(lab.scenario(policy=FAST), rig, changes=LABORATORY | on_wheel(limits__position=["-1 rad", "60 rad"]))
    assert while_stopping(near, "wheel.position").max() < 60
    assert (near.verdict, "the stop raised the bus voltage of wheel" in near.reasons[0]) == ("aborted", True)


@pytest.mark.parametrize(
    ("rig", "keys"),
    [
        (VESC_CAN, {"stop__park": {"position": "0 rad", "velocity": "3 rad/s"}, "origin": "drive"}),
        (VESC, {"role": "served"}),
    ],
)
def test_a_vesc_rig_stored_by_release_0_1_still_opens(lab, rig, keys):
    lines = lab.rig(rig, on_wheel(**keys)).read_text().splitlines(keepends=True)
    path = lab.write("rig.yaml", "".join(line for line in lines if rig == VESC or "motor_current" not in line))
    with pytest.raises(FileError):
        load_rig(path)
    assert load_stored_rig(path, "lockstep").axes["wheel"].motor_current == pytest.approx(10)


def test_no_position_counts_as_sent_in_velocity_mode(lab):
    assert not lab.run(changes=on_wheel(emulator__position="2 rad"))["wheel.sent.position"].any()
