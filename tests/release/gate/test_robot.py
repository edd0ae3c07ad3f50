"""A robot's runs as evidence: its plant's identity, shadow and pilot runs, and the tools that take such a run."""

import json
from pathlib import Path

import pytest

from support.arm_studies import DRIVE, LINKS, POLICY, SCENARIO, write_arm, write_network
from support.cli import twinrig
from support.evidence import edit_events, gap_texts
from support.lab import SAMPLES
from twinrig import open_run
from twinrig.release.gate.decision import decide

pytestmark = pytest.mark.slow
POSTERIOR = SAMPLES / "calibration-1" / "posterior.json"


@pytest.fixture(autouse=True)
def _in_the_arms_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write_arm(tmp_path).parent)


def run(*options, form="lockstep", **scenario):
    if scenario:
        Path("lift.scenario.yaml").write_text(json.dumps(SCENARIO | scenario))
    words = ("--rig", "arm.rig.yaml", "--as", form, "--label", "build=1", "--json", *options)
    result = twinrig("run", "lift.scenario.yaml", *words)
    assert result.exit_code != 2, result.output
    return open_run(json.loads(result.stdout)[0]["path"])


def fingerprint_of(finished):
    return json.loads((finished.path / "identities.json").read_text())["policy_fingerprint"]


def gate(finished, policy=None, **keys):
    manifest = {"version": 1, "policy_version": "v1", "policy_fingerprint": fingerprint_of(finished)} | keys
    Path("release.json").write_text(json.dumps({"profile": "transfer"} | manifest))
    return decide("release.json", "runs", policy=policy)


def test_a_map_and_its_runs_must_have_one_plant():
    finished = run()
    assert twinrig("map", "lift.study.yaml").exit_code in (0, 1)
    answer = gate(finished)
    assert "the plant" not in gap_texts(answer.missing)
    assert "calibration of elbow, shoulder: there is no posterior" in gap_texts(answer.missing)
    assert twinrig("transfer", "lift.study.yaml", finished.path).exit_code == 0
    Path("links.xml").write_text(LINKS.replace('pos="0 0 1"', 'pos="0 0 1.1"'))
    other = run()
    gaps = gap_texts(gate(finished).missing)
    assert "the plant was tested in 2 versions" in gaps and "Map the plant that the runs have" in gaps
    assert twinrig("map", "lift.study.yaml").exit_code in (0, 1)
    assert "its plant differs" in twinrig("transfer", "lift.study.yaml", finished.path).output
    assert twinrig("transfer", "lift.study.yaml", other.path).exit_code == 0


def test_the_network_that_ships_must_be_the_tested_one():
    finished = run()
    assert gate(finished, "lift.onnx").subject.policy_file.matches
    write_network("lift.onnx", feedback=-0.2)
    assert not gate(finished, "lift.onnx").subject.policy_file.matches


def test_a_map_is_bound_to_each_of_its_posteriors(tmp_path):
    finished, hashes = run(), {}
    for axis in ("shoulder", "elbow"):
        content = json.loads(POSTERIOR.read_text())
        content["data"] = [recording | {"axis": axis} for recording in content["data"]]
        Path("runs", f"{axis}.json").write_text(json.dumps(content))

    def mapped(**files):
        write_arm(tmp_path, posterior=[{"file": f"runs/{file}.json", "axis": axis} for axis, file in files.items()])
        result = twinrig("map", "lift.study.yaml", "--json")
        hashes.update(json.loads(result.stdout)["envelope"]["posteriors"])

    mapped(shoulder="shoulder", elbow="elbow")
    answer = gate(finished)
    assert answer.subject.posterior_sha256 == hashes and "applies the posterior" not in gap_texts(answer.missing)
    assert "samples the posterior" not in gap_texts(answer.needs_hardware)
    recalibrated = gate(finished, posterior_sha256=hashes | {"elbow": "f" * 64})
    assert any(one.kind == "map" and "another posterior" in one.reason for one in recalibrated.excluded)
    mapped(arm="shoulder")
    assert "applies the posterior of shoulder to elbow" in gap_texts(gate(finished).missing)
    mapped(shoulder="shoulder")
    assert "a map that samples the posterior of elbow" in gap_texts(gate(finished).needs_hardware)


def test_one_real_joint_is_not_hardware(tmp_path):
    elbow = DRIVE | {"node": 2, "twin": {"inertia": "0.05 kg*m^2"}}
    write_arm(tmp_path, rig={"axes": {"shoulder": {"driver": "direct", "limits": DRIVE["limits"]}, "elbow": elbow}})
    finished = run()

    def relabel(events):
        for event in (event for event in events if event["kind"] == "identified" and event["axis"] == "elbow"):
            event["source"] = "hardware"

    edit_events(finished.path, relabel)
    assert open_run(finished.path).evaluation.sources["elbow"] == "hardware"
    assert [row.source for row in gate(finished).runs] == ["simulated"]


@pytest.mark.parametrize(
    ("condition", "is_enforced"),
    [
        ("plant.clearance[2] >= 0.25 m", True),
        ("min(plant.clearance[2], plant.clearance[0] + 1 m) >= 0.25 m", False),
        ("plant.seen.clearance[2] >= 0.25 m", False),
        ("plant.clearance[2] >= 0.2 m", False),
    ],
)
def test_a_plants_sensor_can_enforce_the_clearance(condition, is_enforced):
    Path("arm.xml").write_text(Path("arm.xml").read_text().replace('framepos name="tip"', 'framepos name="clearance"'))
    answer = gate(run(checks=[{"name": "clear", "always": condition}]), policy_acceptance={"minimum_clearance_m": 0.25})
    assert ("Add `always: plant.clearance" not in gap_texts(answer.missing)) == is_enforced


def test_a_shadow_is_estimated_on_a_copy_of_the_plant():
    weak = POLICY | {"action": POLICY["action"] | {"scale": "0.1 rad"}}
    checks = [*SCENARIO["checks"], {"name": "high", "finally": "plant.tip[2] > 0.67 m"}]
    alone = run(form="sim", faults=[], checks=checks, policy=weak)
    shadowed = run(form="sim", faults=[], checks=checks, shadow=weak)
    shadow = shadowed.evaluation.shadow
    assert shadowed.verdict == "pass" and shadow.loop == "closed"
    assert [check.name for check in shadow.would_be_violations] == ["raised", "high"]
    for signal in ("plant.tip[2]", "elbow.position"):
        assert shadowed[f"shadow.estimate.{signal}"] == pytest.approx(alone[signal], abs=2e-3)


@pytest.mark.parametrize(("elbow_limit", "refusals"), [("1 rad", set()), ("0.7 rad", {"command_schema"})])
def test_a_grant_can_name_a_group(elbow_limit, refusals):
    commands = {"elbow.position": ["0 rad", elbow_limit], "arm.position": ["0 rad", "1 rad"]}
    commands |= {"arm.kp": ["0 N*m/rad", "40 N*m/rad"], "arm.kd": ["0 N*m*s/rad", "2 N*m*s/rad"]}
    grant = {"valid_from": "2026-01-05", "valid_for": "90 d", "maximum_speed_mps": 10, "fallback": "braking"}
    manifest = {"version": 1, "policy_version": "v1", "asset_id": "arm", "policy_fingerprint": fingerprint_of(run())}
    Path("pilot.json").write_text(json.dumps(manifest | {"authority": grant | {"commands": commands}}))
    context = {"travel": "0.1 m/rad", "emergency_stop": "true", "date": "2026-01-12T10:00"}
    finished = run(authority={"manifest": "pilot.json", "context": context})
    found = {refusal["reason"] for refusal in finished.result["authority"]["refusals"]}
    assert found - {"recovering"} == refusals, finished.reasons
    assert (finished["elbow.position"][-1] > 0.7) == (not refusals) and finished["elbow.position"][-1] > 0.5


def test_a_robots_run_is_replayed_bit_for_bit():
    finished = run()
    assert json.loads(twinrig("replay", finished.path, "--json").stdout)["replay"]["identical"]
    result = twinrig("replay", finished.path, "--policy", "lift.scenario.yaml")
    assert "elbow.command.position is as recorded in all 250 ticks" in result.output


def test_a_joint_is_not_analysed_as_a_lone_axis():
    finished = run()
    twin = {"version": 1, "name": "elbow", "axis": "elbow", "model": {"kind": "rigid"}}
    twin["priors"] = {"inertia": ["0.001 kg*m^2", "1 kg*m^2"]}
    Path("elbow.twin.yaml").write_text(json.dumps(twin))
    for words in (
        ("calibrate", "elbow.twin.yaml", finished.path, "--out", "posterior.json"),
        ("track", POSTERIOR, finished.path, "--axis", "elbow", "--out", "track.json"),
        ("suggest", POSTERIOR, "--rig", "arm.rig.yaml", "--axis", "elbow", "--out", "next.scenario.yaml"),
        ("measure", "arm.rig.yaml", "--as", "lockstep", "--axis", "elbow"),
    ):
        result = twinrig(*words)
        assert result.exit_code == 2 and "elbow as a joint of a plant" in result.output, result.output
