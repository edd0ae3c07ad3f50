"""An observed bus, in virtual time: the test puts the frames of a driven run on it."""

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


def overhear(lab, frames, **scenario):
    """With its own emulator muted."""
    live = lab.start(lab.scenario(**scenario), changes=OBSERVED, emulator={"muted": 1})
    ticks = defaultdict(bytes)
    for frame in frames:
        line = f"r{frame['id']:03X}0\r".encode() if frame["remote"] else Controller.line(frame["id"], frame["data"])
        ticks[round(frame["time"] / 0.002)] += line
    for tick in range(500):
        os.write(live.far_end, ticks[tick])
        live.session.advance(until_s=live.session.time_s + 0.002)
    return live.wait()


def test_a_machine_that_is_already_running_is_decoded_predicted_and_left_alone(lab):
    frames = [frame for frame in lab.run().frames.to_pylist() if 0.05 <= frame["time"] < 0.99]
    checks = [CHECKS[0], CHECKS[1] | {"twin": "ahead", "between": ["0.3 s", "0.9 s"]}]
    run = overhear(lab, frames, policy=EXTERNAL | {"mode": "velocity"}, checks=checks)
    assert run.verdict == "pass", run.reasons
    assert [(frame["id"], frame["direction"]) for frame in run.frames.to_pylist()] == [
        (frame["id"], frame["direction"]) for frame in frames
    ]
    assert {frame["direction"] for frame in frames} == {"command", "feedback"}
    assert run.result["notes"][-2:] == [
        f"twinrig only listened on can0: it received {len(frames)} frames, and sent 0; "
        "its adapter may have acknowledged them",
        "twinrig neither limited nor stopped wheel, which may still be running",
    ]


def test_a_silent_bus_is_not_green(lab):
    checks = [{"name": "gentle", "never": "wheel.command.velocity > 30 rad/s"}]
    run = overhear(lab, [], policy=EXTERNAL, checks=checks)
    assert (run.verdict, run.reasons) == ("invalid", ["no feedback of wheel was received during the run"])
    waiting = lab.run(lab.scenario(policy=EXTERNAL | {"wait": "0.2 s"}), changes=OBSERVED, emulator={"muted": 1})
    assert waiting.verdict == "blocked"
    assert "no readback was heard" in waiting.reasons[0]


@pytest.mark.parametrize(("adapter", "sent"), [("canable", 1), ("lawicel", 0)])
def test_either_kind_of_adapter_hears_and_only_a_lawicel_is_silenced(lab, adapter, sent):
    live = lab.start(lab.scenario(policy=EXTERNAL), changes=OBSERVED | {"links.can0.emulated_adapter": adapter})
    session = live.session
    os.write(session.executor.ports.open_ports["can0"].descriptor, Controller.line(NODE << 5 | CLEAR_ERRORS, b"\0"))
    live.until(0.5)
    assert session.instance.array(session.graph.parts.emulator_ports["can0"], Port.dtype)["received"] == sent
    assert live.wait()["wheel.age"][-1] < 0.02


def test_doctor_only_listens_and_stop_claims_nothing():
    rig = load_rig("ecu-observed", "lockstep")
    findings = {finding.subject: finding for finding in examine(rig)}
    assert findings["wheel readback"].found.startswith("heard by listening: idle, at ")
    assert findings["wheel controller"].level == "warning"
    report = stop_rig(rig)
    assert not report.confirmed
    assert not report.axes["wheel"]["confirmed"]
