"""The profile, vl and interpolated modes of CiA 402, node guarding, and two vendors' device files, in lockstep."""

import math
import os
import struct

import numpy as np
import pytest
from graph.external.test_every_driver import PERIOD_S, play

from support.blocks import BlockBench
from support.cia402 import assert_restored, run_procedure, sdo_downloads
from support.lab import frames_with_id, on_wheel, profile, shared_data, while_stopping
from support.roles import EXTERNAL
from twinrig.drivers.cia402.modes import OperationMode
from twinrig.drivers.cia402.objects import Obj
from twinrig.loop.axis import Activity, Mode, State
from twinrig.loop.io.frames import Flag, FrameClass, Hazard, Message
from twinrig.loop.layout import Phase
from twinrig.record.events import AxisArmed, DeviceIdentified
from twinrig.schema.rig import load_rig

RIG = "emulated-cia402"
MOVES = {
    "torque": (profile("torque", ("0 s", "0 N*m"), ("0.5 s", "-0.02 N*m")), "torque", -0.02, 0.003),
    "velocity": (profile("velocity", ("0 s", "0 rad/s"), ("0.5 s", "-15 rad/s")), "true_velocity", -15, 1),
    "position": (profile("position", ("0.1 s", "0 rad"), ("0.5 s", "4 rad")), "true_position", 3 + 4, 0.1),
}
OPERATIONS = ["profile_torque", "profile_velocity", "vl_velocity", "profile_position", "interpolated_position"]
IPOS = {"eds": "technosoft_ipos.eds", "limit_by": "none", "profile_acceleration": "400 rad/s^2"}
PRBT = {"eds": "pilz_prbt.dcf", "limit_by": "max_current"}
IN_RPM = {"configure": {"0x604C:2": "1"}}  # the file's own unit reaches only 0.57 rad/s
NO_MODE_IN_PDOS = {
    "pdos": {
        "rpdo1": ["controlword", "vl_target_velocity"],
        "tpdo1": ["statusword", "position_actual", "torque_actual"],
        "tpdo2": ["velocity_actual"],
    }
}
GUARDED = {"watchdog_by": "node_guarding"}
BLACKOUT = {
    "kind": "packet_loss",
    "direction": "command",
    "probability": "100 %",
    "start": "0.4 s",
    "duration": "0.2 s",
}


def rig_with(lab, keys):
    if "eds" in keys:
        keys = keys | {"eds": str(shared_data(f"bus/{keys['eds']}"))}
    return lab.rig(RIG, on_wheel(**keys))


def axis_with(lab, keys):
    return load_rig(rig_with(lab, keys)).axes["wheel"]


def only(operation):
    return {"use_modes": [operation]}


def move(lab, operation, **keys):
    return lab.scenario(policy=MOVES[operation.split("_")[1]][0], duration="1.2 s", **keys)


def assert_runs(lab, keys, operation):
    """Run a move, and check the mode, the motion, the watchdog test, `sent`, the stop and the restored settings."""
    command = operation.split("_")[1]
    _, signal, expected, tolerance = MOVES[command]
    live = lab.start(move(lab, operation), rig_with(lab, keys | {"emulator__position": "3 rad"}))
    assert live.until(0.002).emulator("motor.true_position") == pytest.approx(3, abs=0.005)  # no lurch on enabling
    assert live.until(1.19).emulator(f"motor.{signal}") == pytest.approx(expected, abs=tolerance)
    assert live.emulator("firmware.watchdog_trips") == 1
    run = live.wait()
    assert (run.verdict, run.reasons) == ("pass", [])
    assert run.record.events_of(AxisArmed)[0].watchdog_verified
    displays = [f["data"][4] for f in frames_with_id(run, 0x581) if f["data"][1:3] == b"\x61\x60" and f["time"] > 0.1]
    assert set(displays) == {OperationMode[operation.upper()]}
    assert run[f"wheel.sent.{command}"][-1] == pytest.approx(run[f"wheel.command.{command}"][-1], rel=0.01)
    if command != "torque":  # in open loop, the twin's lower friction makes it faster
        assert run["wheel.twin.position"][-1] == pytest.approx(run["wheel.position"][-1], rel=0.05)
    assert run.result["stop"]["confirmed"] and not live.emulator("firmware.enabled")
    assert_restored(run)
    return run


@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_mode_runs_and_is_close_to_sim(lab, operation):
    run = assert_runs(lab, only(operation), operation)
    simulated = lab.run(move(lab, operation), rig_with(lab, only(operation)), "sim")
    signal, tolerance = {"torque": ("torque", 0.01), "velocity": ("velocity", 1), "position": ("position", 0.15)}[
        operation.split("_")[1]
    ]
    assert np.abs(run[f"wheel.{signal}"] - simulated[f"wheel.{signal}"]).max() < tolerance


@pytest.mark.parametrize(
    ("keys", "operation"),
    [
        (IPOS, "profile_position"),
        (IPOS, "profile_velocity"),
        (IPOS | only("interpolated_position"), "interpolated_position"),
        (PRBT, "interpolated_position"),
        (PRBT | IN_RPM, "vl_velocity"),
        (PRBT | only("profile_position"), "profile_position"),
        (PRBT | {"mapping": "keep"}, "interpolated_position"),
        (PRBT | {"mapping": "keep", "use_modes": ["velocity", "profile_position"]}, "profile_position"),
    ],
)
def test_a_vendor_file_runs_each_mode_that_it_lists(lab, keys, operation):
    assert_runs(lab, keys, operation)


def test_the_run_and_doctor_name_the_modes_and_the_missing_torque_limit(lab):
    rig = rig_with(lab, IPOS)
    axis, live = load_rig(rig).axes["wheel"], lab.start(rig=rig)
    assert axis.sent_limits == {"velocity_limit"}
    findings = {finding.subject: finding for finding in run_procedure(live, axis.check_settings()).result}
    assert findings["modes"].found == "runs use profile velocity (3), profile position (1)"
    assert (findings["torque limit"].level, "node guarding" in findings["settings"].found) == ("warning", True)
    assert "in profile velocity (3), profile position (1)" in live.wait().record.events_of(DeviceIdentified)[0].model


def test_a_drive_without_a_file_or_cyclic_modes_is_told_which_modes_to_use(lab):
    supported = {"emulator__supported_modes": ["profile_position", "vl_velocity", "profile_velocity"]}
    assert "`use_modes: [profile_velocity, profile_position]`" in lab.run(rig=rig_with(lab, supported)).reasons[0]


@pytest.mark.parametrize("operation", OPERATIONS[1:])
def test_the_rigs_limits_apply_to_a_step(lab, operation):
    command = operation.split("_")[1]
    step = profile(command, ("0 s", {"velocity": "15 rad/s", "position": "30 rad"}[command]))
    keys = only(operation) | {"limits__torque": "0.05 N*m", "limits__velocity": "30 rad/s"}
    live = lab.start(lab.scenario(policy=step, duration="0.15 s"), rig_with(lab, keys))
    torques = [live.until(time_s).emulator("motor.torque") for time_s in np.arange(0.01, 0.14, 0.01)]
    assert max(torques) == pytest.approx(0.05, rel=0.05)


def test_without_a_torque_limit_the_ramp_bounds_a_step_and_the_stop(lab):
    step = lab.scenario(policy=profile("velocity", ("0 s", "50 rad/s")), duration="0.4 s")
    run = lab.run(step, rig_with(lab, IPOS))
    assert run.reasons == []
    assert 0.15 < run["wheel.torque"].max() < 0.3
    assert -0.3 < while_stopping(run, "wheel.torque").min() < -0.1
    too_steep = lab.run(step, rig_with(lab, IPOS | {"profile_acceleration": "9000 rad/s^2"}))
    assert (too_steep.verdict, "torque" in too_steep.reasons[0]) == ("aborted", True)


def test_saturation_of_a_drive_without_a_torque_limit_is_not_counted_as_injected(lab):
    fault = {"kind": "saturation", "torque": "0.005 N*m", "start": "0.5 s"}
    run = lab.run(lab.scenario(faults=[fault]), rig_with(lab, IPOS))
    assert (run.verdict, "never injected" in run.reasons[0]) == ("invalid", True)
    assert run["wheel.sent.torque_limit"][-1] == math.inf


def test_a_configured_ramp_is_kept(lab):
    run = lab.run(rig=rig_with(lab, only("profile_velocity") | {"configure": {"0x6083": "26076"}}))  # 10 rad/s^2
    assert run["wheel.velocity"][-1] == pytest.approx(10, abs=1)


def test_a_vl_factor_that_differs_from_the_files_is_refused(lab):
    axis, live = axis_with(lab, PRBT), lab.start(rig=rig_with(lab, only("vl_velocity")))
    assert axis.setpoint_fields(Mode.VELOCITY)["velocity"].high == pytest.approx(math.radians(32.767))
    findings = run_procedure(live, axis.check_settings()).result
    assert ("problem", "velocity unit") in [(finding.level, finding.subject) for finding in findings]


def test_doctor_warns_of_a_vl_range_below_the_speed_limit(lab):
    live = lab.start(move(lab, "interpolated_position"), rig_with(lab, PRBT))
    findings = run_procedure(live, axis_with(lab, PRBT).check_settings()).result
    assert [finding.subject for finding in findings if finding.level != "ok"] == ["velocity unit"]


def test_a_stale_vl_target_has_no_effect_on_enabling(lab):
    assert_runs(lab, only("vl_velocity") | {"emulator__old_target_velocity": "30 rad/s"}, "vl_velocity")


def test_the_setpoint_handshake_survives_lost_frames(lab):
    faults = [
        {"kind": "packet_loss", "name": way, "direction": way, "probability": "30 %"} for way in ("command", "feedback")
    ]
    live = lab.start(move(lab, "profile_position", faults=faults), rig_with(lab, only("profile_position")))
    assert live.until(1.19).emulator("motor.true_position") == pytest.approx(4, abs=0.1)


def test_an_unacknowledged_setpoint_is_offered_again(lab):
    axis = axis_with(lab, only("profile_position"))
    encode = BlockBench(
        axis.blocks().encode, {"watchdog_s": 0.1, "poll_every": 1} | axis.constants(), axis.blocks().tables
    )
    inputs = {"activity": Activity.COMMAND, "mode": Mode.POSITION, "sent_mode": Mode.POSITION}
    encode.step(
        inputs | {"drive_state": State.ENABLED, "drive_status_bits": 1},
        [write(Obj.CONTROLWORD, 0x0F)],
        FrameClass.SETUP,
    )
    words = [message.data[1] for _ in range(150) for message in encode.step() if message.id == 0x201]
    assert (words[0], words.count(0x2F), words[-1]) == (0x3F, 1, 0x3F)


@pytest.mark.parametrize("keys", [GUARDED, IPOS], ids=["chosen", "the file's only watchdog"])
def test_life_guarding_trips_under_a_fault_and_the_drive_is_rearmed(lab, keys):
    scenario = lab.scenario(faults=[BLACKOUT], duration="2.6 s", actions=[{"at": "1.4 s", "do": "rearm"}])
    live = lab.start(scenario, rig_with(lab, keys))
    assert live.until(0.48).emulator("firmware.enabled")
    assert not live.until(0.52).emulator("firmware.enabled")
    assert live.until(2.5).emulator("motor.true_velocity") == pytest.approx(20, abs=1)
    run = live.wait()
    assert [event["event"] for event in run.result["events"]] == ["watchdog"]
    assert {(Obj.GUARD_TIME, 10), (Obj.LIFE_TIME_FACTOR, 10), (Obj.PRODUCER_HEARTBEAT_TIME, 0)} <= set(
        sdo_downloads(run)
    )
    assert not frames_with_id(run, 0x77F)
    assert assert_restored(run)[Obj.PRODUCER_HEARTBEAT_TIME] == 100


def test_life_guarding_that_never_trips_blocks_the_run(lab):
    run = lab.run(rig=rig_with(lab, GUARDED | {"emulator__watchdog": "0 s"}))
    assert (run.verdict, "watchdog did not trip" in run.reasons[0]) == ("blocked", True)


def write(key, value):
    return Message(0x601, struct.pack("<BHBI", 0x22, key >> 8, key & 0xFF, value))


@pytest.mark.parametrize(
    ("writes", "hazard"),
    [
        ([(Obj.MODE, 1), (Obj.CONTROLWORD, 0x3F)], Hazard.NONE),
        ([(Obj.MODE, 2), (Obj.CONTROLWORD, 0x7F)], Hazard.NONE),
        ([(Obj.MODE, 1), (Obj.CONTROLWORD, 0x5F)], Hazard.UNKNOWN),  # a relative move
        ([(Obj.MODE, 2), (Obj.CONTROLWORD, 0x7F), (Obj.MODE, 1)], Hazard.UNKNOWN),
        ([(Obj.MODE, 1), (Obj.CONTROLWORD, 0x5F), (Obj.CONTROLWORD, 0x5B)], Hazard.NONE),  # a stop always passes
        ([(Obj.MODE, 7)], Hazard.UNKNOWN),
        ([(Obj.MODE, 6)], Hazard.UNKNOWN),
        ([(Obj.PROFILE_VELOCITY, 156456)], Hazard.NONE),
        ([(Obj.PROFILE_VELOCITY, 156460)], Hazard.RAISED_LIMIT),
        ([(Obj.VL_MAX_VELOCITY, 573)], Hazard.NONE),
        ([(Obj.VL_MAX_VELOCITY, 575)], Hazard.RAISED_LIMIT),
        ([(Obj.VL_DENOMINATOR, 1)], Hazard.CONFIGURE | Hazard.UNKNOWN),
    ],
)
def test_a_gateway_classifies_the_writes_of_the_new_modes(lab, writes, hazard):
    axis = axis_with(lab, {"use_modes": ["vl_velocity", "profile_position"]})
    limits = {"max_torque_nm": 0.4, "max_velocity_rad_s": 60}
    bench = BlockBench(axis.blocks().mark_hazards, axis.constants() | limits, axis.blocks().tables)
    bench.step(messages=[write(*each) for each in writes])
    assert bench.frames()[-1]["hazards"] == hazard


@pytest.mark.slow
@pytest.mark.parametrize("role", ["served", "gateway"])
@pytest.mark.parametrize("keys", [IPOS, PRBT], ids=["profile position", "interpolated position"])
def test_an_external_controller_moves_a_vendors_drive(lab, keys, role):
    """The controller replays the frames of a run that twinrig drove."""
    keys = keys | {"watchdog": "400 ms", "limits__readback_age": "1 s"}
    driven = lab.run(move(lab, "profile_position", rate="250 Hz"), rig_with(lab, keys | {"watchdog_waiver": "replay"}))
    script = [[] for _ in range(round(driven["tick.rig_time"][-1] / PERIOD_S) + 1)]
    for frame in driven.frames.to_pylist():
        if frame["direction"] == "command" and (tick := round(frame["rig_time"] / PERIOD_S)) < len(script):
            script[tick].append(Message(frame["id"], frame["data"], Flag.REMOTE * frame["remote"]))
    changes = on_wheel(role=role)
    if role == "gateway":
        changes |= on_wheel(ecu_link="ecu", gateway_allows=["configure", "unknown"])
        changes["links.ecu"] = {"interface": "slcan", "bitrate": 1000000}
    checks = [
        {"name": "moves", "finally": "abs(wheel.position - 4 rad) < 0.1 rad"},
        {"name": "predicted", "finally": "abs(wheel.twin.position - 4 rad) < 0.1 rad"},
        {"name": "decoded", "finally": "abs(wheel.command.position - 4 rad) < 0.01 rad"},
    ]
    scenario = lab.scenario(rate="250 Hz", duration=f"{len(script) * PERIOD_S:.3f} s", policy=EXTERNAL, checks=checks)
    run, _ = play(
        lab.start(scenario, rig_with(lab, keys), changes=changes), "ecu" if role == "gateway" else "can0", script
    )
    assert run.verdict == "pass", run.reasons
    assert run.result["stop"]["confirmed"]


def test_a_stop_that_holds_a_load_keeps_an_external_controllers_drive_enabled(lab):
    axis = axis_with(lab, only("profile_position"))
    encode = BlockBench(
        axis.blocks().encode, {"watchdog_s": 0.1, "poll_every": 1} | axis.constants(), axis.blocks().tables
    )
    encode.instance.header.phase = Phase.STOPPING
    inputs = {"activity": Activity.HOLD, "mode": Mode.POSITION, "sent_mode": Mode.POSITION, "sent_enabled": 1}
    assert [m.data[1] for m in encode.step(inputs | {"drive_state": State.ENABLED}) if m.id == 0x201] == [0x0F]
    assert [m.data[1] for m in encode.step({"drive_state": State.IDLE}) if m.id == 0x201] == [0x00]


@pytest.mark.parametrize(
    ("writes", "signal", "expected"),
    [
        ([(Obj.MODE, 1), (Obj.TARGET_POSITION, 8192), (Obj.CONTROLWORD, 0x3F)], "position", math.pi),
        ([(Obj.MODE, 1), (Obj.TARGET_POSITION, 8192), (Obj.CONTROLWORD, 0x5F)], "position", math.nan),
        ([(Obj.MODE, 2), (Obj.CONTROLWORD, 0x7F), (Obj.TARGET_POSITION, 8192), (Obj.MODE, 1)], "position", math.pi),
        ([(Obj.MODE, 7), (Obj.INTERPOLATION_DATA, 4096), (Obj.TARGET_POSITION, 8192)], "position", math.pi / 2),
        ([(Obj.MODE, 2), (Obj.VL_TARGET_VELOCITY, 65536 - 60), (Obj.TARGET_VELOCITY, 5)], "velocity", -math.tau),
        ([(Obj.MODE, 3), (Obj.VL_TARGET_VELOCITY, 5), (Obj.TARGET_VELOCITY, 16384)], "velocity", math.tau),
        ([(Obj.MODE, 4), (Obj.TARGET_TORQUE, 100)], "torque", 0.05),
    ],
)
def test_commands_are_decoded_in_whichever_mode_a_controller_selects(writes, signal, expected):
    axis = load_rig(RIG).axes["wheel"]
    bench = BlockBench(axis.blocks().decode_commands, axis.constants(), axis.blocks().tables)
    bench.step(messages=[Message(0, b"\1\1"), *(write(*each) for each in writes)])
    assert (bench["mode"], bench[signal]) == (Mode[signal.upper()], pytest.approx(expected, nan_ok=True))


@pytest.mark.parametrize("operation", ["profile_position", "interpolated_position"])
def test_a_position_scenario_is_parked_in_profile_velocity_mode(lab, operation):
    park = {"stop__park": {"position": "0 rad", "velocity": "10 rad/s"}, "use_modes": ["velocity", operation]}
    live = lab.start(move(lab, operation), rig_with(lab, IPOS | park))
    assert live.until(1.19).emulator("motor.true_position") == pytest.approx(4, abs=0.1)
    assert live.wait().reasons == []
    assert live.emulator("motor.true_position") == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(
    ("keys", "operation"),
    [
        (IPOS, "profile_position"),
        (PRBT, "interpolated_position"),
        (only("vl_velocity") | NO_MODE_IN_PDOS, "vl_velocity"),
    ],
)
def test_a_drive_that_is_already_running_is_observed(lab, keys, operation):
    command, driven = operation.split("_")[1], lab.run(move(lab, operation), rig_with(lab, keys))
    lines = [b""] * 500
    for frame in (frame for frame in driven.frames.to_pylist() if 0.09 <= frame["time"] < 0.99):
        line = f"{'r' if frame['remote'] else 't'}{frame['id']:03X}{len(frame['data'])}{frame['data'].hex()}\r"
        lines[round(frame["time"] / 0.002)] += line.encode()
    keys = {key: value for key, value in keys.items() if key in ("eds", "pdos", "use_modes")} | {"role": "observed"}
    live = lab.start(lab.scenario(policy=EXTERNAL | {"mode": command}), rig_with(lab, keys), emulator={"muted": 1})
    for line in lines:
        os.write(live.far_end, line)
        live.session.advance(until_s=live.session.time_s + 0.002)
    run = live.wait()
    assert run.verdict == "pass", run.reasons
    for signal in (f"wheel.command.{command}", f"wheel.{command}"):
        assert run[signal][-1] == pytest.approx(driven[signal][-1], rel=0.05)
