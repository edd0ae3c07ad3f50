"""A shadow policy's commands are recorded and estimated, and never reach the wire."""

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


def test_the_frames_are_identical_with_and_without_a_shadow(lab):
    without = lab.run(lab.scenario(faults=[LOSS]))
    for candidate in (cruise("-500 rad/s"), profile("torque", ("0 s", "0.3 N*m"))):
        with_shadow = lab.run(lab.scenario(faults=[LOSS], shadow=candidate))
        assert with_shadow.frames.num_rows > 500
        assert with_shadow.frames.equals(without.frames)
        assert np.abs(with_shadow["shadow.estimate.wheel.velocity"]).max() > 50


def test_divergence_is_measured_on_the_live_inputs(lab):
    shadow_result = lab.run(lab.scenario(shadow=cruise("25 rad/s")), **SIM).result["shadow"]
    gap = shadow_result["divergence"]["wheel.command.velocity"]
    assert (gap["max"], gap["first_at_s"]) == (pytest.approx(5), 0.002)
    assert not lab.run(lab.scenario(shadow=cruise()), **SIM).result["shadow"]["divergence"]["wheel.command.velocity"][
        "share"
    ]


def test_the_estimate_matches_a_run_that_the_candidate_drives(lab):
    run = lab.run("crossing-shadow", changes={"shadow": RECKLESS}, **SIM)
    driven = lab.run("crossing", changes={"policy": RECKLESS}, **SIM)
    shadow_result = run.result["shadow"]
    assert (run.verdict, driven.verdict, shadow_result["label"]) == ("pass", "fail", "the twin's estimate")
    assert (
        shadow_result["candidate_fingerprint"]
        == json.loads((driven.path / "identities.json").read_text())["policy_fingerprint"]
    )
    failed = {check["name"]: check["margin"] for check in driven.result["checks"] if check["broken"]}
    assert {check["name"]: check["margin"] for check in shadow_result["would_be_violations"]} == pytest.approx(
        failed, abs=0.01
    )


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
def test_nothing_on_the_path_to_the_wire_may_read_a_shadow_signal(lab, keys):
    with pytest.raises(FileError, match=r"(is|names) shadow\."):
        prepare(lab.scenario(shadow=cruise(), **keys), Options())
