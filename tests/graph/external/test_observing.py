"""An observed bus in virtual time. The test puts the frames of a driven run on it."""

import os
from collections import defaultdict

import pytest

from support.roles import CLEAR_ERRORS, EXTERNAL, NODE, Controller
from twinrig.loop.io.stream import Port
from twinrig.schema.rig import load_rig
from twinrig.tools.doctor import examine
from twinrig.tools.stop import stop_rig

OBSERVED = {"axes.wheel.role": "observed"}
CHECKS = [
    {"name": "decoded", "finally": "abs(wheel.command.velocity - 20 rad/s) < 0.01 rad/s"},
    {"name": "twin", "follows_twin": "wheel.velocity", "band": "3 rad/s"},
]


def observe(lab, frames, **scenario):
    """Run the scenario on an observed bus that carries only these frames. The rig's own emulator is muted."""
    live = lab.start(lab.scenario(**scenario), changes=OBSERVED, emulator={"muted": 1})
    ticks = defaultdict(bytes)
    for frame in frames:
        line = f"r{frame['id']:03X}0\r".encode() if frame["remote"] else Controller.line(frame["id"], frame["data"])
        ticks[round(frame["time"] / 0.002)] += line
    for tick in range(500):
        os.write(live.far_end, ticks[tick])
        live.session.advance(until_s=live.session.time_s + 0.002)
    return live.wait()


def test_a_drive_that_is_already_running_is_decoded_and_predicted_and_nothing_is_sent(lab):
    frames = [frame for frame in lab.run().frames.to_pylist() if 0.05 <= frame["time"] < 0.99]
    checks = [CHECKS[0], CHECKS[1] | {"twin": "ahead", "between": ["0.3 s", "0.9 s"]}]
    run = observe(lab, frames, policy=EXTERNAL | {"mode": "velocity"}, checks=checks)
    assert run.verdict == "pass", run.reasons
    assert [(frame["id"], frame["direction"]) for frame in run.frames.to_pylist()] == [
        (frame["id"], frame["direction"]) for frame in frames
    ]
    assert {frame["direction"] for frame in frames} == {"command", "feedback"}
    link_note, axis_note = run.result["notes"][-2:]
    assert all(part in link_note for part in ("can0", f"{len(frames)} frames", "sent 0", "acknowledged"))
    assert "wheel" in axis_note and "may still be running" in axis_note


def test_a_silent_bus_does_not_pass(lab):
    checks = [{"name": "gentle", "never": "wheel.command.velocity > 30 rad/s"}]
    run = observe(lab, [], policy=EXTERNAL, checks=checks)
    assert (run.verdict, run.reason_codes) == ("invalid", ["no_readback"])
    waiting = lab.run(lab.scenario(policy=EXTERNAL | {"wait": "0.2 s"}), changes=OBSERVED, emulator={"muted": 1})
    assert waiting.verdict == "blocked"
    assert "no feedback was received" in waiting.reasons[0]


@pytest.mark.parametrize(("adapter", "sent"), [("canable", 1), ("lawicel", 0)])
def test_both_kinds_of_adapter_receive_and_only_a_lawicel_is_listen_only(lab, adapter, sent):
    live = lab.start(lab.scenario(policy=EXTERNAL), changes=OBSERVED | {"links.can0.emulated_adapter": adapter})
    session = live.session
    os.write(session.executor.ports.open_ports["can0"].descriptor, Controller.line(NODE << 5 | CLEAR_ERRORS, b"\0"))
    live.until(0.5)
    assert session.instance.array(session.graph.parts.emulator_ports["can0"], Port.dtype)["received"] == sent
    assert live.wait()["wheel.age"][-1] < 0.02


def test_doctor_only_listens_and_stop_is_not_confirmed():
    rig = load_rig("ecu-observed", "lockstep")
    findings = {finding.subject: finding for finding in examine(rig)}
    assert findings["wheel readback"].level == "ok" and "idle, at " in findings["wheel readback"].found
    assert findings["wheel controller"].level == "warning"
    report = stop_rig(rig)
    assert not report.confirmed
    assert not report.axes["wheel"]["confirmed"]
