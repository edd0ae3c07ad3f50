"""A scenario's `bus:` messages, as received at the far end of the link."""

import math

import numpy as np
import pytest

import twinrig
from support.far_bus import DBC_RIG, VEHICLE, VEHICLE_DBC, Listener, crc8, has_valid_crc
from support.lab import frames_with_id, shared_data
from support.roles import EXTERNAL, GATEWAY, SERVED

PACK = {"Pack": {"signals": {"Voltage": "48000 mV", "Temperature": "-5 degC", "State": "Closed", "Charge": "80 %"}}}
FAST = {"Pack": {"period": "2 ms"}, "Cells": {"period": "2 ms"}}
RAMP = {"volts": {"points": [["0 s", "40 V"], ["0.6 s", "52 V"]]}}
HALF_RAMP = {"volts": {"points": [["0 s", "40 V"], ["0.3 s", "46 V"]]}}


def bus(messages=PACK, **keys):
    return [VEHICLE | {"messages": messages} | keys]


def pack(**signals):
    return {"Pack": {"signals": signals}}


def test_the_tests_own_checksum_gives_the_published_check_value():
    assert crc8(b"123456789") == 0x4B


@pytest.mark.parametrize("role", [SERVED, GATEWAY], ids=["served", "gateway"])
def test_constant_messages_arrive_on_time_with_counter_and_checksum_and_never_reach_the_drive(lab, role):
    ecu = Listener(lab, role, bus=bus(nodes="Battery"))
    run = ecu.finish()
    assert run.verdict == "pass", run.reasons
    times, frames, decoded = zip(*ecu.frames("Pack"), strict=True)
    assert len(times) > 55 and np.diff(times) == pytest.approx(0.01)
    assert {(s["Voltage"], s["Temperature"], str(s["State"]), s["Charge"]) for s in decoded} == {(48, -5, "Closed", 80)}
    assert set(np.diff([signals["Alive"] for signals in decoded]) % 15) == {1}
    assert all(map(has_valid_crc, frames))
    assert np.diff([time for time, _, _ in ecu.frames("Cells")]) == pytest.approx(0.05)
    assert {frame["direction"] for frame in frames_with_id(run, 1024)} == {"feedback"}


def test_signals_follow_inputs_and_the_shaft_and_multiplexed_messages_alternate(lab):
    messages = pack(Voltage="inputs.volts") | {"Cells": {"signals": {"First": "3.7 V", "Second": "3.9 V"}}}
    pedal = {"value": "inputs.volts", "unit": "0.1 V"}
    messages["Speeds"] = {"period": "7 ms", "signals": {"Wheel": "wheel.velocity", "Pedal": pedal}}
    ecu = Listener(lab, SERVED, inputs=RAMP, bus=bus(messages))
    run = ecu.finish()
    for time_s, _, signals in ecu.frames("Pack", 0):
        assert signals["Voltage"] == pytest.approx(40 + 20 * time_s, abs=0.1)
    speeds = ecu.frames("Speeds")
    assert (speeds[-1][0] - speeds[0][0]) / (len(speeds) - 1) == pytest.approx(0.007, rel=0.01)
    assert speeds[-1][2]["Wheel"] == pytest.approx(run.result["final"]["wheel.velocity"] * 60 / math.tau, rel=0.02)
    assert speeds[-1][2]["Wheel"] > 100 and speeds[-1][2]["Pedal"] == pytest.approx(520, abs=3)
    assert set(np.diff(ecu.values("Cells.Cell")) % 2) == {1}
    assert {*ecu.values("Cells.First"), *ecu.values("Cells.Second")} == {3.7, 3.9}


def on_the_drives_link(lab, messages, **scenario):
    lab.write("vehicle.dbc", VEHICLE_DBC)
    run = lab.run(lab.scenario(duration="0.3 s", inputs=HALF_RAMP, bus=bus(messages), **scenario))
    assert run.verdict == "pass", run.reasons
    return run.frames.to_pylist()


def test_messages_on_a_drives_link_begin_with_arming_and_end_at_the_stop(lab):
    messages = pack(Voltage={"value": "inputs.volts", "initial": "12 V"})
    messages["Cells"] = {"signals": {"First": {"value": "inputs.volts", "unit": "100 V"}}}
    frames = on_the_drives_link(lab, messages)
    packs, cells = ([frame for frame in frames if frame["id"] == frame_id] for frame_id in (1024, 1025))
    stop = next(n for n, frame in enumerate(frames) if frame["role"] == "stop" and (frame["time"] or 0) > 0)
    assert not [frame for frame in frames[stop:] if frame["id"] in (1024, 1025)]
    assert frames.index(packs[0]) > next(
        n for n, frame in enumerate(frames) if frame["id"] == 3 << 5
    )  # the version query
    volts = [int.from_bytes(frame["data"][:2], "little") / 100 for frame in packs]
    assert set(volts[:-30]) == {12} and 40 <= min(volts[-30:]) < max(volts) <= 46
    assert len(cells) == 6  # it has no initial value, so it waits for the run


def test_link_faults_act_on_rest_bus_messages(lab):
    loss = {"kind": "blackout", "direction": "feedback", "message": 1024, "start": "0.2 s", "duration": "0.2 s"}
    ecu = Listener(lab, SERVED, bus=bus(), faults=[loss])
    assert ecu.finish().result["faults"][0]["applied"] == 20
    assert not ecu.frames("Pack", 0.205, 0.4) and ecu.frames("Pack", 0.4)


def test_the_same_scenario_runs_where_there_is_no_bus(lab):
    lab.write("vehicle.dbc", VEHICLE_DBC)
    run = lab.run(lab.scenario(duration="0.3 s", bus=bus()), form="sim")
    assert run.verdict == "pass" and 1024 not in run.frames["id"].to_pylist()


def test_a_real_port_needs_arming(lab):
    lab.write("vehicle.dbc", VEHICLE_DBC)
    run = lab.run(lab.scenario(bus=bus()), form=None, changes={"links.can0.channel": str(lab.folder / "port")})
    assert run.verdict == "blocked" and run.reason_codes == ["not_armed"]


def test_a_real_robots_dbc_file_works_with_message_faults(lab):
    path = shared_data("bus/comma_body.dbc")
    checksum = {"signal": "CHECKSUM", "kind": "crc8", "polynomial": "0xD5", "start": "0xFF", "order": "backward"}
    speeds = {"SPEED_L": {"value": "wheel.velocity", "unit": "rpm"}, "SPEED_R": "-120"}
    messages = {"MOTORS_DATA": {"period": "10 ms", "signals": speeds}}
    messages["BODY_DATA"] = {"period": "100 ms", "signals": {"BATT_VOLTAGE": {"value": "41.5 V", "unit": "V"}}}
    faults = [
        {"kind": "frozen_counter", "start": "0.1 s", "duration": "0.1 s"},
        {"kind": "override", "signal": "MOTORS_DATA.SPEED_R", "value": "-999", "start": "0.15 s", "duration": "0.2 s"},
        {"kind": "wrong_checksum", "message": "MOTORS_DATA", "start": "0.4 s", "duration": "0.1 s"},
    ]
    described = {"file": str(path), "counter": "COUNTER", "checksum": checksum, "messages": messages}
    ecu = Listener(lab, SERVED, dbc=path, bus=[described], faults=faults)
    run = ecu.finish()
    assert run.verdict == "pass", run.reasons
    wrong = [time for time, data, _ in ecu.frames("MOTORS_DATA") if crc8(data[-2::-1], 0xD5, 0xFF, 0) != data[-1]]
    assert len(wrong) == 10 and 0.4 <= min(wrong) < max(wrong) <= 0.502
    assert len(set(ecu.values("MOTORS_DATA.COUNTER", 0.105, 0.2))) == 1
    assert ecu.values("MOTORS_DATA.SPEED_R").count(-999) == 20
    assert set(ecu.values("MOTORS_DATA.SPEED_R", 0.36)) == {-120}
    assert ecu.values("MOTORS_DATA.SPEED_L")[-1] == pytest.approx(120, abs=15)
    assert set(ecu.values("BODY_DATA.BATT_VOLTAGE")) == {41.5}


@pytest.mark.parametrize(
    ("rig", "frame_id"),
    [
        ("emulated-odrive", 3 << 5 | 0x16),  # reboot, save or erase
        ("emulated-odrive", 63 << 5 | 0x06),  # every node's address
        ("emulated-cia402", 0x000),
        ("emulated-cia402", 0x7E5),
        ("emulated-moteus", 0x7F),
        (DBC_RIG, 257),
    ],
)
def test_no_id_of_the_drives_protocol_is_sent(lab, rig, frame_id):
    lab.write("other.dbc", f'VERSION ""\nBO_ {frame_id} Other: 8 Node\n SG_ A : 0|8@1+ (1,0) [0|0] "" Node\n')
    with pytest.raises(twinrig.FileError, match="which the protocol of wheel uses"):
        lab.prepare(lab.scenario(bus=[{"file": "other.dbc", "messages": {"Other": {"period": "1 s"}}}]), rig)


@pytest.mark.parametrize(
    ("entries", "changes", "expected"),
    [
        (bus({}), {}, "sends nothing"),
        (bus({"Pak": None}), {}, "Did you mean Pack"),
        (bus({"Speeds": None}), {}, r"messages.Speeds has no cycle time"),
        (bus({}, nodes="Body"), {}, "none of whose messages has a cycle time"),
        (bus({"Pack": {"period": "1 ms"}}), {}, "Raise the rate to 1000 Hz"),
        (bus(pack(Voltage="48")), {}, r"signals.Voltage is 48; it needs a unit"),
        (bus(pack(Voltage="700 V")), {}, "does not fit the 16 bits"),
        (bus(pack(State="Close")), {}, "Did you mean Closed"),
        (bus(pack(State="1 V")), {}, "no known unit"),
        (bus(pack(Alive="1")), {}, "shares bits"),
        (bus(pack(Voltage="wheel.velocty")), {}, "Did you mean wheel.velocity"),
        (bus(pack(Voltage="wheel.velocity")), {}, "in rad/s, but the message has V"),
        (bus(counter="Alife"), {}, "Did you mean Alive"),
        (bus() + bus(), {}, "gives Pack the id of Pack"),
        (bus(axis="arm"), {}, "does not use"),
        (bus(FAST) + bus(FAST, id_offset=2), {"links.can0.bitrate": 500000}, "load of the link can0 to"),
        (bus(), {"axes.wheel.role": "observed"}, "only observed"),
    ],
)
def test_a_message_that_cannot_be_sent_is_refused(lab, entries, changes, expected):
    lab.write("vehicle.dbc", VEHICLE_DBC)
    policy = {"policy": EXTERNAL} if "axes.wheel.role" in changes else {}
    with pytest.raises(twinrig.FileError, match=rf"scenario.yaml:\d+: bus\[.*{expected}"):
        lab.prepare(lab.scenario(bus=entries, **policy), changes=changes)


@pytest.mark.slow
def test_a_flood_is_added_to_the_rest_bus_load(lab):
    lab.write("vehicle.dbc", VEHICLE_DBC)
    flood = [{"kind": "flood", "rate": "4800 Hz"}]
    lab.prepare(lab.scenario(faults=flood))
    with pytest.raises(twinrig.FileError, match="load of the link can0 to"):
        lab.prepare(lab.scenario(faults=flood, bus=bus(FAST)))
