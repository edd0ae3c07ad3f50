"""Served axes and gateways, tick by tick."""

import os
import struct

import numpy as np
import pytest

import twinrig
from support.lab import ODRIVE, frames_with_id
from support.roles import (
    EXTERNAL,
    GATEWAY,
    NODE,
    SERVED,
    SET_MODE,
    SET_POSITION,
    SET_STATE,
    SET_VELOCITY,
    Controller,
)
from twinrig.loop.io.stream import Port

served_and_gateway = pytest.mark.parametrize("role", [SERVED, GATEWAY], ids=["served", "gateway"])
BRAKE = {"axes.wheel.stop.brake": {"engage": "alert", "release": "alert"}}
FOLLOWS = [{"name": "follows", "finally": "abs(wheel.velocity - wheel.command.velocity) < 1 rad/s"}]


@served_and_gateway
def test_the_controller_drives_and_is_decoded_and_predicted(lab, role):
    checks = [*FOLLOWS, {"name": "twin", "follows_twin": "wheel.velocity", "band": "5 rad/s"}]
    controller = Controller(lab, role, checks=checks)
    controller.enable()
    controller.hold(20, 2)
    run = controller.live.wait()
    assert run.verdict == "pass", run.reasons
    assert run["wheel.command.velocity"][-1] == pytest.approx(20)
    assert controller.speeds_received()[-1] == pytest.approx(20, abs=1)
    assert run.result["sources"] == {"wheel": "emulated", "policy": "emulated"}
    assert run["wheel.command.age"].max() <= 0.0121


@pytest.mark.parametrize(("role", "states", "turns"), [(SERVED, [8], 1), (SERVED, [8, 1], 0), (GATEWAY, [8], 0)])
def test_only_a_served_drive_gets_what_was_sent_before_it_was_ready(lab, role, states, turns):
    prepared, ports = lab.prepare(lab.scenario(policy=EXTERNAL, duration="0.3 s"), ODRIVE, changes=role), []

    def send(command, layout, *values):
        os.write(ports[0].descriptor, Controller.line(NODE << 5 | command, struct.pack(layout, *values)))

    def send_early(live):
        ports.extend(open_far_end() for open_far_end in live.session.executor.ports.far_ends.values())
        send(SET_MODE, "<II", 2, 1)
        for state in states:
            send(SET_STATE, "<I", state)

    session = prepared.start(send_early).session
    while session.is_running:
        send(SET_VELOCITY, "<ff", 2, 0)
        session.advance(until_s=session.time_s + 0.01)
    run = session.wait()
    ports[0].close()
    assert run["wheel.velocity"][-1] == pytest.approx(12.57 * turns, abs=1)
    assert ("drive_not_enabled" in run.reason_codes) != turns


@served_and_gateway
def test_a_controller_that_never_sends_does_not_pass(lab, role):
    assert Controller(lab, role).live.wait().reason_codes[0] == "controller_silent"
    waiting = lab.run(lab.scenario(policy=EXTERNAL | {"wait": "0.2 s"}), changes=role)
    assert waiting.verdict == "blocked"
    assert "no command" in waiting.reasons[0]


@served_and_gateway
def test_faults_act_in_both_directions(lab, role):
    faults = [
        {"kind": "delay", "direction": "command", "delay": "40 ms"},
        {"kind": "blackout", "direction": "feedback", "start": "0.5 s", "duration": "0.3 s"},
    ]
    controller = Controller(lab, role, faults=faults)
    controller.enable()
    controller.hold(20, 0.52)
    received_count = len(controller.received)
    controller.hold(20, 0.78)
    assert len(controller.received) == received_count
    controller.hold(20, 2)
    run = controller.live.wait()
    assert run.verdict == "pass", run.reasons
    commanded, sent = (run["time"][np.argmax(run[f"wheel.{name}.velocity"] > 0)] for name in ("command", "sent"))
    assert sent - commanded == pytest.approx(0.04)
    assert run["wheel.age"].max() < 0.02


@served_and_gateway
def test_a_controller_that_falls_silent_trips_the_watchdog(lab, role):
    controller = Controller(lab, role, expect=[{"event": "watchdog", "after": "0.3 s", "by": "0.6 s"}])
    controller.enable()
    controller.hold(20, 0.3)
    controller.hold(None, 2)
    run = controller.live.wait()
    assert run.verdict == "pass", run.reasons


def test_a_gateway_forwards_ids_that_it_does_not_know(lab):
    controller = Controller(lab, GATEWAY)
    controller.enable()
    controller.send(0x555, b"\x01\x02")
    controller.hold(5, 2)
    frames = frames_with_id(controller.live.wait(), 0x555)
    assert {(frame["link"], frame["data"], frame["time"]) for frame in frames} == {
        (link, b"\x01\x02", frames[0]["time"]) for link in ("ecu", "can0")
    }


def test_a_command_beyond_a_limit_never_reaches_the_drive_and_the_stop_is_not_overwritten(lab):
    controller = Controller(lab, GATEWAY)
    controller.enable()
    controller.hold(20, 0.5)
    controller.hold(61, 0.52)
    for _ in range(50):
        controller.enable()
    run = controller.live.wait()
    assert run.verdict == "aborted"
    assert "velocity of 61 rad/s" in run.reasons[0]
    assert run["wheel.sent.velocity"].max() == pytest.approx(20)
    assert run.result["stop"]["confirmed"]
    assert not controller.live.emulator("firmware.enabled")


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([(SET_VELOCITY, "ff", 10, 0), (SET_VELOCITY, "ff", 0, 0)], "a velocity of 62.83"),
        ([(SET_VELOCITY, "ff", 0, float("nan")), (SET_VELOCITY, "ff", 0, 0)], "not a finite number"),
        ([(SET_MODE, "II", 3, 1), (SET_POSITION, "fhh", 1, 0, 0), (SET_POSITION, "fhh", 0, 0, 0)], "position of 6.28"),
    ],
    ids=["velocity", "nan", "position"],
)
def test_every_frame_of_a_tick_is_checked_against_the_limits(lab, frames, expected):
    controller = Controller(lab, GATEWAY | {"axes.wheel.limits.position": ["-5 rad", "5 rad"]})
    controller.enable()
    controller.hold(0, 0.1)
    sent_s = controller.live.session.time_s
    for frame in frames:
        controller.send_command(*frame)
    run = controller.live.wait()
    assert run.verdict == "aborted"
    assert expected in run.reasons[0]
    later = [frame for frame in run.frames.to_pylist() if frame["link"] == "can0" and frame["time"] > sent_s]
    assert {frame["role"] for frame in later if frame["direction"] == "command"} <= {"stop", "poll", "setup"}


@served_and_gateway
def test_a_fault_on_one_axis_drops_only_its_commands(lab, role):
    fault = {"kind": "blackout", "direction": "command", "axis": "wheel", "start": "0.2 s", "duration": "50 ms"}
    controller = Controller(lab, role, faults=[fault], duration="0.3 s")
    controller.enable()
    controller.hold(5, 0.22)
    controller.send(0x555)
    controller.hold(5, 1)
    dropped = [frame["id"] for frame in controller.live.wait().frames.to_pylist() if frame["fate"] == "dropped"]
    assert dropped == [NODE << 5 | SET_VELOCITY] * 5


def test_a_gateway_stops_a_silent_drive_whose_commands_it_cannot_decode(lab):
    link = {"interface": "serial", "baudrate": 460800}
    changes = GATEWAY | {
        "links.ecu": link,
        "axes.wheel.gateway_allows": ["unknown"],
        "axes.wheel.motor_current": "10 A",
    }
    controller = Controller(lab, changes, "emulated-vesc")
    session, set_duty = controller.live.session, bytes.fromhex("02 05 05 00 00 27 10 AE 17 03")
    while session.is_running:
        controller.write(set_duty)
        session.advance(until_s=session.time_s + 0.01)
    run = controller.live.wait()
    assert "fell silent" in run.reasons[0]
    assert run["time"][-1] < 0.15
    assert run.result["stop"]["confirmed"]


@pytest.mark.parametrize(("length", "per_tick"), [(8, 10), (0, 22)], ids=["longest", "shortest"])
def test_no_frame_of_a_full_bus_is_lost_or_late(lab, length, per_tick):
    """Fill the bus in both directions. At 1 Mbit/s a frame takes at least 47 + 8 * length us."""
    controller = Controller(lab, GATEWAY | {"links.can0.transfer_time": False}, rate="1000 Hz", duration="0.3 s")
    session = controller.live.session
    at_drive = session.instance.array(session.graph.parts.emulator_ports["can0"], Port.dtype)
    controller.hold(0, 0.01)
    expected = []
    for tick in range(250):
        numbers = range(tick * per_tick, (tick + 1) * per_tick)
        frames = [(0x400 + number % 0x300, number.to_bytes(8, "little")[:length]) for number in numbers]
        before, controller.received = int(at_drive["received"]), []
        for frame in frames:
            controller.send(*frame)
        os.write(controller.live.far_end, b"".join(controller.line(*frame) for frame in frames))
        session.advance(until_s=session.time_s + 0.001)
        controller.listen()
        assert at_drive["received"] - before == per_tick
        assert [frame for frame in controller.received if frame[0] >= 0x400] == frames
        expected += frames
    run = controller.live.wait()
    assert run.reason_codes == ["drive_not_enabled"]  # this controller only fills the bus, and no frame was lost
    logged = [frame for frame in run.frames.to_pylist() if (frame["link"], frame["direction"]) == ("can0", "command")]
    assert [(frame["id"], frame["data"]) for frame in logged if frame["id"] >= 0x400] == expected


def test_the_world_loads_a_served_shaft(lab):
    lab.write(
        "hill.py",
        'import twinrig\n@twinrig.world(writes={"torque": "N*m"})\ndef hill(i, o, p, s, c):\n    o.torque = -0.1\n',
    )
    policy = EXTERNAL | {"load": {"wheel": "world.torque"}}
    controller = Controller(lab, SERVED, policy=policy, world={"kind": "./hill.py:hill"}, duration="3 s")
    controller.enable()
    controller.hold(20, 4)
    assert controller.live.wait()["wheel.torque"][-200:].mean() == pytest.approx(0.117, abs=0.005)


@pytest.mark.parametrize(
    ("changes", "scenario", "expected"),
    [
        ({}, {"policy": EXTERNAL}, "twinrig itself drives every axis"),
        (GATEWAY | BRAKE, {}, "stop.brake needs `role: driven`"),
        ({"axes.wheel.role": "observed", "axes.wheel.serial_number": "1A"}, {}, "needs frames to be sent"),
        (SERVED, {}, "an external controller commands it"),
        ({"axes.wheel.role": "gateway"}, {}, "ecu_link is missing"),
        (GATEWAY | {"axes.wheel.ecu_link": "can0"}, {}, "ecu_link is the drive's own link"),
        (SERVED, {"policy": EXTERNAL, "faults": [{"kind": "clock_skew", "skew": "1 %"}]}, "Use a fault on frames"),
        (SERVED, {"policy": EXTERNAL | {"load": {"wheel": "wheel.velocity"}}}, "not a torque"),
        (
            {"axes.wheel.role": "observed"},
            {"policy": EXTERNAL, "faults": [{"kind": "blackout", "direction": "command"}]},
            "only observed",
        ),
    ],
)
def test_an_invalid_combination_of_role_and_scenario_is_refused(lab, changes, scenario, expected):
    with pytest.raises(twinrig.FileError, match=expected):
        lab.prepare(lab.scenario(**scenario), changes=changes)
