"""Drive errors, overrides, frozen counters, wrong checksums and missing nodes, as an external controller gets them."""

import math
import struct

import numpy as np
import pytest

import twinrig
from support.far_bus import DBC_RIG, DRIVE_DBC, J1850, VEHICLE, VEHICLE_DBC, Listener, has_valid_crc
from support.lab import ODRIVE, frames_with_id
from support.roles import ESTIMATES, EXTERNAL, GATEWAY, HEARTBEAT, NODE, SERVED

served_and_gateway = pytest.mark.parametrize(
    "role", [SERVED, pytest.param(GATEWAY, marks=pytest.mark.slow)], ids=["served", "gateway"]
)
INSIDE, AFTER = (0.205, 0.4), (0.405, 0.6)
BUS = [VEHICLE | {"nodes": "Battery", "messages": {"Speeds": {"period": "20 ms"}}}]
REAL = {"links.can0.channel": "never-opened"}


def fault(kind, **keys):
    return {"kind": kind, "start": "0.2 s", "duration": "0.2 s"} | keys


def finish_passing(ecu, **keys):
    run = ecu.finish(**keys)
    assert run.verdict == "pass", run.reasons
    return run


def odrive_frames(ecu, command, start_s, end_s):
    received = zip(ecu.times, ecu.received, strict=True)
    return [data for time, (frame_id, data) in received if frame_id == NODE << 5 | command and start_s <= time < end_s]


@served_and_gateway
def test_a_frozen_counter_keeps_its_checksum_and_its_content(lab, role):
    ecu = Listener(lab, role, DBC_RIG, faults=[fault("frozen_counter", message="Motion")])
    run = finish_passing(ecu)
    assert len(set(ecu.values("Motion.Counter", 0.2, 0.4))) == 1
    assert len(set(ecu.values("Motion.Counter", *AFTER))) == len(set(ecu.values("Status.Counter", *INSIDE))) == 16
    assert all(has_valid_crc(data) for _, data, _ in ecu.frames("Motion"))
    assert np.diff(ecu.values("Motion.Position", *INSIDE)).min() > 0
    assert (run.result["faults"][0]["applied"], run.result["faults"][0]["family"]) == (100, "observation")
    assert run["wheel.age"].max() < 0.005


@served_and_gateway
def test_a_wrong_checksum_changes_nothing_else(lab, role):
    plain, corrupted = (Listener(lab, role, DBC_RIG, faults=faults) for faults in ([], [fault("wrong_checksum")]))
    finish_passing(plain), finish_passing(corrupted)
    assert [data[:-1] for _, data in corrupted.received] == [data[:-1] for _, data in plain.received]
    for name in ("Motion", "Status", "Health"):
        assert {has_valid_crc(data) for _, data, _ in corrupted.frames(name, *INSIDE)} == {False}
        assert {has_valid_crc(data) for _, data, _ in corrupted.frames(name, *AFTER)} == {True}


@pytest.mark.parametrize("kind", ["frozen_counter", "wrong_checksum"])
@pytest.mark.slow
def test_a_drive_rejects_corrupted_commands_and_its_stop_is_unaffected(lab, kind):
    faults = [fault(kind, direction="command", duration="0.3 s")]
    run = lab.run(lab.scenario(duration="0.5 s", faults=faults, expect=[{"event": "watchdog"}]), DBC_RIG)
    assert run.verdict == "pass", run.reasons
    assert [event["event"] for event in run.result["events"]] == ["watchdog"]
    assert run.result["faults"][0]["family"] == "actuation" and run.result["stop"]["confirmed"]
    assert {frame["fate"] for frame in run.frames.to_pylist() if frame["role"] == "stop"} == {"delivered"}


def through_a_gateway(lab, faults, seal=True):
    ecu = Listener(lab, GATEWAY, faults=faults)
    send = ecu.send_message if seal else lambda name, **signals: ecu.send(1280, bytes([7, signals["Alive"], 0]))
    run = ecu.finish(also=lambda count: send("Request", Lamp=7, Alive=count % 16))
    frames = [frame for frame in frames_with_id(run, 1280) if frame["link"] == "can0"]
    return run, [frame["data"] for frame in frames if INSIDE[0] <= frame["time"] < INSIDE[1]]


@pytest.mark.slow
def test_faults_act_on_a_message_that_only_passes_through_a_gateway(lab):
    on_commands = VEHICLE | {"direction": "command"}
    faults = [
        fault("frozen_counter", message="Request", **on_commands),
        fault("override", signal="Request.Lamp", value=9, **on_commands),
    ]
    run, frames = through_a_gateway(lab, faults)
    assert run.verdict == "pass", run.reasons
    assert len(frames) > 15 and len(set(frames)) == 1 and frames[0][0] == 9 and has_valid_crc(frames[0])


def test_frames_that_do_not_match_the_dbc_are_unchanged_and_the_run_is_invalid(lab):
    run, frames = through_a_gateway(
        lab, [fault("wrong_checksum", message="Request", direction="command", **VEHICLE)], False
    )
    assert run.verdict == "invalid" and "wrong_checksum" in run.reasons[0]
    assert {data[2] for data in frames} == {0}


@served_and_gateway
def test_an_override_changes_only_its_signal_and_only_in_its_multiplexed_message(lab, role):
    faults = [
        fault("override", name="still", signal="Motion.Velocity", value="-1 turn/s"),
        {"kind": "override", "signal": "Health.BusVoltage", "value": "9 V", "when": "wheel.velocity > 5 rad/s"},
    ]
    ecu = Listener(lab, role, DBC_RIG, faults=faults)
    run = finish_passing(ecu)
    assert set(ecu.values("Motion.Velocity", *INSIDE)) == {-60} and min(ecu.values("Motion.Velocity", *AFTER)) > 100
    assert set(ecu.values("Health.BusVoltage", *INSIDE)) == {9}
    assert set(ecu.values("Health.MotorTemperature")) == {25}
    assert all(has_valid_crc(data) for _, data in ecu.received)
    assert run["wheel.velocity"][100:].min() > 10 and np.abs(run["wheel.bus_voltage"][50:] - 24).max() < 0.1


def test_an_override_on_a_served_drive_is_given_at_the_output_shaft(lab):
    faults = [fault("override", name="slow", signal="velocity", value="1 rad/s")]
    faults += [
        fault("override", signal="position", value="-3 rad"),
        fault("override", name="later", signal="velocity", value="1 rad/s", duration="50 ms"),
    ]
    ecu = Listener(lab, SERVED | {"axes.wheel.gear_ratio": 2}, faults=faults)
    run = finish_passing(ecu)
    reported = np.array([struct.unpack("<ff", data) for data in odrive_frames(ecu, ESTIMATES, *INSIDE)]) * math.tau
    assert len(reported) > 10 and reported[:, 1] == pytest.approx(2) and np.ptp(reported[:, 0]) == 0
    assert run["wheel.seen.position"][150] == pytest.approx(-3)
    assert (
        ecu.speeds_received()[-1] > 10 and run["wheel.velocity"][100:].min() > 5 and run["wheel.position"].min() > -0.1
    )


@pytest.mark.parametrize(
    ("signal", "value", "dbc_signal", "number"),
    [
        ("torque", "0.2 N*m", "Status.Current", 5),
        ("temperature", "180 degC", "Health.MotorTemperature", 180),
        ("bus_voltage", "3 V", "Health.BusVoltage", 3),
    ],
)
@pytest.mark.slow
def test_the_recorded_feedback_is_not_affected_by_an_override(lab, signal, value, dbc_signal, number):
    ecu = Listener(lab, SERVED, DBC_RIG, faults=[fault("override", signal=signal, value=value)])
    run = finish_passing(ecu)
    assert set(ecu.values(dbc_signal, *INSIDE)) == {number} and number not in ecu.values(dbc_signal, *AFTER)
    assert run[f"wheel.{signal}"][100:200] != pytest.approx(float(value.split()[0]), rel=0.3)
    assert not (run["wheel.current"][100:] > 4).any()


def test_an_override_that_the_controller_never_polls_makes_the_run_invalid(lab):
    run = Listener(lab, SERVED, faults=[fault("override", signal="temperature", value="90 degC")]).finish()
    assert run.verdict == "invalid" and run.result["faults"][0]["applied"] == 0


@served_and_gateway
@pytest.mark.parametrize("rig", [ODRIVE, DBC_RIG])
def test_a_drive_error_is_reported_in_its_protocol_and_the_run_goes_on(lab, role, rig):
    ecu = Listener(lab, role, rig, faults=[fault("drive_error", duration="4 ms")], expect=[{"event": "drive_fault"}])
    run = finish_passing(ecu)
    if rig == ODRIVE:
        errors = [{data[:5] for data in odrive_frames(ecu, HEARTBEAT, *span)} for span in ((0.02, 0.2), AFTER)]
        assert errors == [{struct.pack("<IB", 0, 8)}, {struct.pack("<IB", 0x20, 1)}]
    else:
        assert [set(map(str, ecu.values("Status.Error", *span))) for span in ((0, 0.2), AFTER)] == [
            {"NoError"},
            {"GateDriver"},
        ]
    assert [event["event"] for event in run.result["events"]] == ["drive_fault"]
    assert run["wheel.events.drive_fault"][-1] == 1
    assert run.result["faults"][0]["applied"] == 2 and abs(run["wheel.torque"][-1]) < 1e-3


@pytest.mark.slow
def test_a_canopen_drive_sends_an_emergency(lab):
    scenario = lab.scenario(duration="0.4 s", faults=[fault("drive_error")], expect=[{"event": "drive_fault"}])
    run = lab.run(scenario, "emulated-cia402")
    assert run.verdict == "pass", run.reasons
    first = next(f for f in run.frames.to_pylist() if 0x80 < f["id"] < 0x100 and (f["time"] or 0) > 0)
    assert 0.2 <= first["time"] < 0.21 and any(first["data"][:2])


def test_a_drive_fault_before_the_injected_one_aborts_the_run(lab):
    live = lab.start(lab.scenario(faults=[fault("drive_error", start="0.8 s")]), form="sim")
    live.until(0.1).override("injected_fault", 1)
    assert live.wait().verdict == "aborted"


@pytest.mark.slow
def test_a_drive_fault_after_the_controller_has_recovered_aborts_the_run(lab):
    ecu = Listener(lab, GATEWAY, duration="1 s", faults=[fault("drive_error", duration="50 ms")])

    def recover_and_fault(count):
        if count == 40:
            ecu.enable()
        if count == 70:
            assert ecu.live.emulator("firmware.enabled")
            ecu.live.override("injected_fault", 1)
        if count == 71:
            ecu.live.override("injected_fault", 0)

    run = ecu.finish(also=recover_and_fault)
    assert run.verdict == "aborted" and "the drive faulted" in run.reasons[0] and run["time"][-1] > 0.7


@served_and_gateway
def test_a_missing_axis_leaves_the_rest_of_the_bus(lab, role):
    ecu = Listener(lab, role, bus=BUS, faults=[fault("missing_node")])
    run = finish_passing(ecu)
    received = {
        frame_id for time, (frame_id, _) in zip(ecu.times, ecu.received, strict=True) if INSIDE[0] <= time < INSIDE[1]
    }
    assert received == {1024, 1025, 1040} and odrive_frames(ecu, ESTIMATES, *AFTER)
    assert run["wheel.age"].max() < 0.02


def test_a_missing_node_leaves_the_other_nodes(lab):
    ecu = Listener(lab, SERVED, bus=BUS, faults=[fault("missing_node", node="Battery")])
    assert finish_passing(ecu).result["faults"][0]["applied"] == 24
    assert [len(ecu.frames(name, *INSIDE)) > 0 for name in ("Pack", "Cells", "Speeds")] == [False, False, True]
    assert ecu.frames("Pack", *AFTER) and odrive_frames(ecu, ESTIMATES, *INSIDE)


@pytest.mark.parametrize(
    "inactive",
    [fault(kind) for kind in ("drive_error", "frozen_counter", "wrong_checksum", "missing_node")]
    + [fault("override", signal="Motion.Velocity", value="0 rpm")],
    ids=lambda inactive: inactive["kind"],
)
def test_a_fault_that_was_never_injected_makes_the_run_invalid(lab, inactive):
    faults = [inactive | {"start": "0 s", "when": "wheel.velocity > 50 rad/s"}]
    run = Listener(lab, SERVED, DBC_RIG, duration="0.1 s", faults=faults).finish()
    assert run.verdict == "invalid" and inactive["kind"] in run.reasons[0]


FALSE_CHECKSUM = {"file": str(DRIVE_DBC), "checksum": J1850 | {"signal": "Velocity", "kind": "sum", "polynomial": None}}


@pytest.mark.parametrize(
    ("rig", "changes", "bad", "expected"),
    [
        (ODRIVE, REAL, fault("drive_error"), "real drive"),
        (ODRIVE, REAL | GATEWAY, fault("drive_error"), "real drive"),
        (DBC_RIG, REAL, fault("override", direction="command", signal="Setpoints.Torque", value="0 N*m"), "real drive"),
        (DBC_RIG, REAL | GATEWAY, fault("override", direction="command", signal="Control.Mode", value=1), "real drive"),
        (
            DBC_RIG,
            REAL,
            fault("wrong_checksum", direction="command", message="Setpoints", **FALSE_CHECKSUM),
            "real drive",
        ),
        (DBC_RIG, GATEWAY, fault("override", signal="velocity", value="0 rpm"), "only a served drive"),
        (DBC_RIG, SERVED, fault("override", signal="velocty", value="0 rpm"), "Did you mean velocity"),
        (DBC_RIG, SERVED, fault("override", signal="velocity", value="0 V"), "value is 0 V"),
        (DBC_RIG, SERVED, fault("override", signal="Motion.Crc", value=0), "Use wrong_checksum"),
        (DBC_RIG, SERVED, fault("frozen_counter", message="Setpoints"), "Write command"),
        (DBC_RIG, SERVED, fault("frozen_counter", message="Shaft"), "which nothing sends"),
        (DBC_RIG, SERVED, fault("frozen_counter", message="Moton"), "Did you mean Motion"),
        (DBC_RIG, SERVED, fault("frozen_counter", counter="Counter"), "only with `file`"),
        (ODRIVE, SERVED, fault("frozen_counter"), "file is missing"),
        (ODRIVE, GATEWAY, fault("frozen_counter", message="Cells", **VEHICLE), "no counter is known"),
        (DBC_RIG, SERVED, fault("missing_node", node="Driv"), "Did you mean Drive"),
        (DBC_RIG, {"axes.wheel.role": "observed"}, fault("missing_node"), "only observed"),
    ],
)
def test_a_fault_that_is_unsafe_or_cannot_be_injected_is_refused(lab, rig, changes, bad, expected):
    lab.write("vehicle.dbc", VEHICLE_DBC)
    policy = {"policy": EXTERNAL} if "axes.wheel.role" in changes else {}
    with pytest.raises(twinrig.FileError, match=rf"scenario.yaml:\d+: faults\[0\].*{expected}"):
        lab.prepare(lab.scenario(faults=[bad], **policy), rig, None, changes)
