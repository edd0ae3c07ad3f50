"""A candidate in shadow proposes, and nothing of it reaches the wire."""

import json

import numpy as np
import pytest

from support.lab import cruise, profile
from twinrig.runner.options import Options, prepare
from twinrig.util.errors import FileError

SIM = {"rig": "sim", "form": "sim"}
LOSS = {"kind": "packet_loss", "direction": "command", "probability": "20 %"}
RECKLESS = {"kind": "crossing", "approach_speed": "1.4 m/s", "brake_onset": "-1.2 m"}
PYTHON = "def wild(inputs, time_s):\n    return {'velocity': float('nan') if time_s > 0.5 else 500.0}\n"


def test_the_frames_are_the_same_to_the_byte_with_and_without_it(lab):
    without = lab.run(lab.scenario(faults=[LOSS]))
    for candidate in (cruise("-500 rad/s"), profile("torque", ("0 s", "0.3 N*m"))):
        beside = lab.run(lab.scenario(faults=[LOSS], shadow=candidate))
        assert beside.frames.num_rows > 500
        assert beside.frames.equals(without.frames)
        assert np.abs(beside["shadow.estimate.wheel.velocity"]).max() > 50


def test_divergence_is_measured_on_the_live_inputs(lab):
    found = lab.run(lab.scenario(shadow=cruise("25 rad/s")), **SIM).result["shadow"]
    gap = found["divergence"]["wheel.command.velocity"]
    assert (gap["max"], gap["first_at_s"]) == (pytest.approx(5), 0.002)
    assert not lab.run(lab.scenario(shadow=cruise()), **SIM).result["shadow"]["divergence"]["wheel.command.velocity"][
        "share"
    ]


def test_the_estimate_finds_what_the_candidate_does_when_it_really_drives(lab):
    run = lab.run("crossing-shadow", changes={"shadow": RECKLESS}, **SIM)
    really = lab.run("crossing", changes={"policy": RECKLESS}, **SIM)
    found = run.result["shadow"]
    assert (run.verdict, really.verdict, found["label"]) == ("pass", "fail", "the twin's estimate")
    assert (
        found["candidate_fingerprint"]
        == json.loads((really.path / "identities.json").read_text())["policy_fingerprint"]
    )
    broken = {check["name"]: check["margin"] for check in really.result["checks"] if check["broken"]}
    assert {check["name"]: check["margin"] for check in found["would_be_violations"]} == pytest.approx(broken, abs=0.01)


def test_the_estimate_of_a_world_without_an_axis_follows_the_candidate(lab):
    nominal = {"kind": "braking", "assumed_friction": 0.6, "assumed_latency": "50 ms", "margin": "0.05 m"}
    run = lab.run("braking-lab", changes={"shadow": nominal}, **SIM)
    assert run.verdict == "pass"
    assert [check["name"] for check in run.result["shadow"]["would_be_violations"]] == ["clear"]


def test_a_candidate_in_plain_python_steers_the_twin_and_nothing_else(lab):
    lab.write("wild.py", PYTHON)
    candidate = {"kind": "python", "function": "./wild.py:wild", "rate": "50 Hz", "writes": {"velocity": "rad/s"}}
    run = lab.run(lab.scenario(shadow=candidate | {"connect": {"velocity": "wheel.command.velocity"}}))
    assert run.verdict == "pass", run.reasons
    assert run.frames.equals(lab.run(lab.scenario()).frames)
    assert run.result["shadow"]["loop"] == "open"
    assert [check["name"] for check in run.result["shadow"]["would_be_violations"]] == ["the rig's limits on wheel"]


@pytest.mark.parametrize(
    "keys",
    [
        {"policy": cruise() | {"connect": {"seen": "shadow.wheel.command.velocity"}}},
        {"faults": [LOSS | {"when": "shadow.wheel.command.velocity > 1 rad/s"}]},
        {
            "effects": [
                {"name": "e", "when": "shadow.target > 1 rad/s", "postcondition": "wheel.error == 0", "within": "1 s"}
            ]
        },
    ],
)
def test_nothing_on_the_way_to_the_wire_may_read_it(lab, keys):
    with pytest.raises(FileError, match=r"(is|names) shadow\."):
        prepare(lab.scenario(shadow=cruise(), **keys), Options())
