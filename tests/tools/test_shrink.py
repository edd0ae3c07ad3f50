"""`twinrig shrink`."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from twinrig.cli import app
from twinrig.schema.scenario import load_scenario

WEAK = {"kind": "saturation", "torque": "0.005 N*m", "start": "0.1 s"}
HARMLESS = [
    {"kind": "packet_loss", "direction": "command", "probability": "10 %"},
    {"kind": "clock_skew", "skew": "1 %"},
]
TRACKS = {"name": "tracks", "always": "wheel.velocity >= 15 rad/s", "between": ["0.4 s", "0.6 s"]}
OWN_POLICY = """
import twinrig

@twinrig.policy(writes={"speed": "rad/s"}, connect={"speed": "wheel.command.velocity"})
def go(inputs, outputs, gains, state, clock):
    outputs.speed = 20.0
"""


@pytest.fixture
def twinrig(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)

    def invoke(*words, as_json=True):
        done = CliRunner().invoke(app, [*map(str, words), *["--json"] * as_json])
        return done.exit_code, json.loads(done.stdout) if as_json else done.stdout

    return invoke


def failing(lab, **keys):
    return lab.scenario(**{"rate": "100 Hz", "duration": "0.7 s", "faults": [WEAK], "checks": [TRACKS], **keys})


def test_only_the_fault_that_causes_the_failure_remains_and_a_milder_one_passes(lab, twinrig):
    lab.write("go.py", OWN_POLICY)
    scenario = failing(lab, faults=[HARMLESS[0], WEAK, HARMLESS[1]], policy={"kind": "./go.py:go"})
    code, shrunk = twinrig("shrink", scenario, "--out", "else/where/small.scenario.yaml")
    assert (code, shrunk["check"]) == (0, "tracks") and not lab.runs.exists()
    (fault,) = load_scenario(shrunk["out"]).faults
    assert fault.kind == "saturation" and fault.duration < 0.4
    again = shlex.split(shrunk["command"])[1:]
    code, (result,) = twinrig(*again)
    assert code == 1 and result["checks"][0]["broken"]
    for milder in (f"duration={fault.duration - 0.01:.2f} s", f"torque={fault.torque * 1.05} N*m"):
        assert twinrig(*again, "--set", f"faults[0].{milder}")[0] == 0


def test_a_fault_level_is_bisected_to_the_pass_fail_boundary(lab, twinrig):
    always = {"kind": "saturation", "torque": "0.012 N*m", "when": "time >= 0 s"}
    _, shrunk = twinrig("shrink", failing(lab, faults=[always]), "--out", "small.scenario.yaml")
    (fault,) = load_scenario(shrunk["out"]).faults
    assert fault.torque > 0.02
    assert [
        twinrig("run", shrunk["out"], "--set", f"faults[0].torque={fault.torque * k} N*m")[0] for k in (1, 1.04)
    ] == [1, 0]


def test_the_failure_of_another_check_does_not_count(lab, twinrig):
    loss = HARMLESS[0] | {"start": "0.6 s", "probability": "50 %"}
    lossless = {"name": "lossless", "always": "fault.packet_loss.applied < 0.5"}
    _, shrunk = twinrig("shrink", failing(lab, faults=[WEAK, loss], checks=[lossless, TRACKS]), "--out", "s.yaml")
    assert shrunk["check"] == "tracks" and twinrig("run", shrunk["out"])[1][0]["checks"][1]["broken"]


def test_a_run_is_shrunk_with_its_seed_its_rig_and_what_its_test_injected(lab, twinrig):
    demanded = {"kind": "saturation", "torque": "0.005 N*m", "on_demand": True}
    live = lab.start(failing(lab, faults=[demanded]), seed=9).until(0.1)
    live.session.instance.request_value("fault.saturation.demanded_s", 0.4)
    code, shrunk = twinrig("shrink", live.wait().path, "--out", "small.scenario.yaml")
    assert code == 0 and "on_demand" not in shrunk["faults"][0]
    code, (result,) = twinrig(*shlex.split(shrunk["command"])[1:])
    assert (code, result["seed"], result["rig"], result["form"]) == (1, 9, "emulated-odrive", "lockstep")


def test_a_scenario_that_does_not_fail_is_not_shrunk(lab, twinrig):
    code, text = twinrig("shrink", failing(lab, faults=HARMLESS), "--out", "small.yaml", as_json=False)
    assert code == 1 and "does not fail: its verdict is pass" in text
    assert twinrig("shrink", failing(lab, checks=None), "--out", "small.yaml")[0] == 3
    assert not (lab.folder / "small.yaml").exists()


def test_a_failure_that_needs_no_fault_is_shrunk_to_no_faults(lab, twinrig):
    scenario = failing(lab, checks=[TRACKS | {"always": "wheel.velocity >= 50 rad/s"}])
    code, text = twinrig("shrink", scenario, "--out", "small.yaml", as_json=False)
    assert code == 0 and "fails with no faults at all" in text and not load_scenario("small.yaml").faults


def test_bad_usage_is_refused_before_any_run(lab, twinrig):
    scenario = failing(lab)
    for words, message in (
        (["--out", "small.yaml", "--as", "emulated"], "virtual time"),
        (["--out", scenario], "is the scenario that is being shrunk"),
        (["--out", lab.folder], "is a folder"),
    ):
        code, refusal = twinrig("shrink", scenario, *words)
        assert code == 2 and message in refusal["error"]
