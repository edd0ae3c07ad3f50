"""The complete release workflow on emulated drives, and common mistakes that the gate must refuse."""

import contextlib
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from support.cli import twinrig
from support.evidence import edit_json, gap_texts, unanswered
from support.lab import EXAMPLES
from twinrig import open_run
from twinrig.release.gate.decision import decide

pytestmark = pytest.mark.slow
BENCH = ("--rig", "base.rig.yaml", "--as", "lockstep", "--label", "asset=amr-1")
WAIVER = {"author": "test lead", "reason": "agreed at the review", "expires": "2999-01-01"}


def do(*words, codes=(0,)):
    done = twinrig(*words)
    assert done.exit_code in codes, done.output
    return done


def run(*words, codes=(0,)):
    do("run", *words, *BENCH, codes=codes)


def runs_of(scenario):
    return sorted(Path("runs").glob(f"*-{scenario}-*"))


def replace(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def calibrate(wheel):
    do("calibrate", "wheel.twin.yaml", *runs_of(f"identify-{wheel}"), "--out", f"runs/{wheel}.json")
    do("validate", f"runs/{wheel}.json", *runs_of(f"check-{wheel}"), "--out", f"runs/{wheel}-validation.json")


def make_map(*changes):
    do("map", "dock.study.yaml", "--out", "runs/map", *(f"--set={change}" for change in changes))
    fingerprint = json.loads(Path("runs/map/map.json").read_text())["policy_fingerprint"]
    edit_json(Path("release.json"), lambda keys: keys.update(policy_fingerprint=fingerprint))


def gate(*waivers, **options):
    edit_json(Path("release.json"), lambda keys: keys.update(waivers=[WAIVER | waiver for waiver in waivers]))
    return decide("release.json", "runs", **options)


def complete(*without):
    """Run what the gate still needs, apart from the scenarios that the test runs in its own way."""
    files = {"candidates": sorted(Path("runs/map/candidates").glob("*.scenario.yaml"))}
    files |= {name: [f"{name}.scenario.yaml"] for name in ("shadow", "pilot")}
    run(*(file for name, own in files.items() if name not in without for file in own), codes=(0, 1))


def assert_refused(answer, questions, words):
    assert (answer.decision, unanswered(answer)) == ("refusal", questions), gap_texts(answer.missing)
    assert words in gap_texts(answer.missing) + "\n".join(answer.caveats)


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    folder = Path(shutil.copytree(EXAMPLES / "dock", tmp_path_factory.mktemp("mapped") / "dock"))
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TWINRIG_STATE", str(folder.parent / "state"))
        for name in ("identify", "check"):
            text = Path(f"{name}-left.scenario.yaml").read_text()
            Path(f"{name}-right.scenario.yaml").write_text(text.replace("left", "right"))
        edit_json(Path("release.json"), lambda keys: keys["authority"].update(valid_from=f"{datetime.now(UTC):%F}"))
        do("ledger", "init")
        run(*sorted(Path().glob("[ic]*-*t.scenario.yaml")), codes=(0, 1))
        calibrate("left")
        calibrate("right")
        make_map()
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(mapped, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(mapped, tmp_path / "dock"))


def test_complete_evidence_is_a_rehearsal_with_a_posterior_for_each_wheel():
    complete()
    answer = gate()
    assert (answer.decision, unanswered(answer)) == ("rehearsal", [])
    posteriors = {found.path: found.sha256 for found in answer.analyses if found.kind == "posterior"}
    assert answer.subject.posterior_sha256 == {wheel: posteriors[f"{wheel}.json"] for wheel in ("left", "right")}
    assert "The map does not sample a posterior of right: it uses the rig's twin" in answer.caveats


def test_a_wheel_that_was_never_calibrated_is_refused():
    complete()
    for name in ("right.json", "right-validation.json"):
        Path("runs", name).unlink()
    assert_refused(gate(), [3], "calibration of right: there is no posterior")
    # Nor does the other wheel's posterior stand in, even if the manifest says so.
    left = gate().subject.posterior_sha256["left"]
    edit_json(Path("release.json"), lambda keys: keys.update(posterior_sha256={"left": left, "right": left}))
    assert_refused(gate(), [3], "calibration of right: there is no posterior")


def test_a_wheel_that_failed_its_validation_is_refused():
    complete()
    run("check-right.scenario.yaml", "--set", "axes.right.emulator.inertia=1.5e-3 kg*m^2", codes=(1,))
    do("validate", "runs/right.json", runs_of("check-right")[-1], "--out", "runs/again.json", codes=(1,))
    assert_refused(gate(), [3], "validation of right: again.json (emulated) failed")


def test_a_wheel_is_not_validated_by_the_other_wheels_data():
    complete()
    do("validate", "runs/right.json", *runs_of("check-left"), "--out", "runs/right-validation.json", codes=(0, 1))
    assert_refused(gate(), [3], "its data is from left, but its posterior is for right")


@pytest.mark.parametrize(
    "change",
    ["checks[0].between=[0 s, 0.5 s]", "effects[0].postcondition=world.range < 0.69 m", "axes.left.gear_ratio=2"],
)
def test_an_overridden_pilot_counts_only_with_a_waiver(change):
    complete("pilot")
    run("pilot.scenario.yaml", "--set", change)
    assert_refused(gate(), [7, 8], f"overridden on the command line: {change}")
    if change.startswith("checks"):
        assert gate({"run": runs_of("pilot")[0].name}).decision == "rehearsal"


def test_a_pilot_that_went_into_the_dock_is_refused_whatever_its_own_checks_say():
    complete("pilot")
    replace("pilot.scenario.yaml", "{payload: 100 kg}", "{payload: 100 kg, friction: 0.12}")
    replace("pilot.scenario.yaml", "within: 2 s}", "within: 2 s, postcondition: abs(left.velocity) < 1 rad/s}")
    replace("pilot.scenario.yaml", "effects:", "checks: [{name: clear, always: world.clearance > -9 m}]\neffects:")
    run("pilot.scenario.yaml")
    assert_refused(gate(), [7, 8], "it fails the map's check clear (world.clearance >= 0.25 m)")


def test_a_pilot_must_read_back_the_manifests_outcome():
    complete("pilot")
    replace("pilot.scenario.yaml", "within: 2 s}", "within: 2 s, postcondition: world.range < 0.69 m}")
    run("pilot.scenario.yaml")
    assert_refused(gate(), [8], "confirmed by the manifest's outcome_readback")


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        (
            "base.rig.yaml",
            "    node: 1\n",
            "    node: 1\n    gear_ratio: 2\n",
            "left differs from the map in gear_ratio",
        ),
        ("aisle.py", "9.81 *", "19.81 *", "is not the code that was mapped"),
        (
            "dock.scenario.yaml",
            "aisle.py:aisle,",
            "aisle.py:aisle, wheel_share: 0.5,",
            "differs from the map in world.wheel_share",
        ),
        (
            "dock.scenario.yaml",
            "right: right.velocity",
            "right: left.velocity",
            "differs from the map in world.connect.right",
        ),
        ("dock.scenario.yaml", "100 Hz", "200 Hz", "differs from the map in rate"),
    ],
)
def test_a_pilot_on_other_equipment_or_in_another_world_does_not_count(file, old, new, words):
    complete("pilot")
    replace(file, old, new)
    run("pilot.scenario.yaml")
    assert_refused(gate(), [7, 8], words)


def test_a_run_whose_world_reads_only_twins_is_invalid():
    replace(
        "dock.scenario.yaml", "left.velocity, right: right.velocity", "left.twin.velocity, right: right.twin.velocity"
    )
    run("dock.scenario.yaml", codes=(3,))
    assert open_run(runs_of("dock")[0]).reason_codes == ["no_checks"]


@pytest.mark.parametrize(
    "term",
    [
        {"commands": {f"{wheel}.velocity": ["0 rad/s", "10 rad/s"] for wheel in ("left", "right")}},
        {"devices": {"lft": "E00000000001"}},
        {"maximum_traffic": 1},
    ],
    ids=lambda term: next(iter(term)),
)
def test_a_pilot_does_not_count_for_a_grant_that_would_have_refused_it(term):
    complete()
    edit_json(Path("release.json"), lambda keys: keys["authority"].update(term))
    assert_refused(gate(), [7, 8], "no pilot run under this manifest's authority has passed")


def test_a_pilot_counts_for_a_grant_whose_commands_it_kept_to():
    complete()
    commands = {f"{wheel}.velocity": ["-50 rad/s", "50 rad/s"] for wheel in ("left", "right")}
    edit_json(Path("release.json"), lambda keys: keys["authority"].update(commands=commands))
    assert gate().decision == "rehearsal"


def test_a_wrong_travel_does_not_raise_the_speed_that_a_pilot_reached():
    edit_json(Path("release.json"), lambda keys: keys["authority"].update(maximum_speed_mps=2.1))
    replace("pilot.scenario.yaml", "0.025 m/rad", "0.05 m/rad")
    complete()
    assert "the best had 1 m/s" in gap_texts(gate().missing)


def test_a_map_with_one_wheels_posterior_on_the_other_is_refused():
    make_map("posterior.axis=right")
    complete()
    assert "the map applies the posterior of left to right" in gap_texts(gate().missing)


def test_a_stop_that_is_confirmed_before_anything_moved_is_not_tested():
    replace("pilot.scenario.yaml", "world.range <= 0.7 m", "world.range >= 0.7 m")
    run("pilot.scenario.yaml", codes=(3,))
    assert open_run(runs_of("pilot")[0]).reason_codes == ["effect_not_tested"]


def test_a_calibration_of_other_drives_does_not_count():
    complete()
    edit_json(Path("release.json"), lambda keys: keys["authority"].update(devices={"right": "E0000000000D"}))
    assert "is from another asset: right has the serial number" in gap_texts(gate().missing)


def test_a_policy_that_shadows_itself_is_refused():
    complete("shadow")
    replace("shadow.scenario.yaml", "policy: {gain: 0.7 1/s}\n", "")
    run("shadow.scenario.yaml")
    assert_refused(gate(), [7], "the same policy was in control")


def test_a_shadow_run_of_a_few_ticks_does_not_count():
    complete("shadow")
    replace("shadow.scenario.yaml", "name: shadow\n", "name: shadow\nduration: 0.05 s\nfaults: []\n")
    run("shadow.scenario.yaml")
    assert_refused(gate(), [7], "it lasted 0.04 s, but the map's scenario lasts 5 s")


def test_a_pilot_that_was_faster_than_the_speed_limit_does_not_count_for_it():
    complete()
    edit_json(Path("release.json"), lambda keys: keys["authority"].update(maximum_speed_mps=0.5))
    assert_refused(gate(), [7, 8], "no pilot run under this manifest's authority has passed")


def test_a_rejected_map_that_was_entered_and_deleted_is_refused():
    complete()
    replace("dock.study.yaml", "high: 140 ms, range: [40 ms, 140 ms]", "high: 900 ms, range: [40 ms, 1 s]")
    do("map", "dock.study.yaml", "--out", "runs/first", codes=(1,))
    (entry,) = json.loads(do("ledger", "add", "runs/first", "--json").stdout)
    shutil.rmtree("runs/first")
    assert_refused(gate({"question": 8}), [8], "is a map that rejected the policy (map.json), whose file is missing")
    assert gate({"entry": entry["number"]}).decision == "rehearsal"


@pytest.mark.parametrize(
    ("rivals", "words"),
    [
        ("{casters: {world.wheel_share: 0.28}, same: {world.wheel_share: 0.6001}}", "given and same predict the same"),
        ("{casters: {world.wheel_share: 0.28}, twin: {world.wheel_share: 0.28}}", "casters and twin predict the same"),
    ],
)
def test_alternative_models_with_the_same_predictions_are_refused(rivals, words):
    make_map(f"rivals={rivals}")
    complete()
    assert_refused(gate(), [6], words)


def test_the_file_that_ships_must_be_the_one_that_was_tested():
    complete()
    shipped = Path(shutil.copy("dock.py", "dock_v1.py"))
    replace(shipped, "import twinrig\n", "# A comment changes nothing.\nimport twinrig\n")
    assert gate(policy=shipped).decision == "rehearsal"
    replace(shipped, "0.6", "0.3")
    assert_refused(gate(policy=shipped), [], "dock_v1.py is not the policy that was tested")
    assert "dock_v1.py is NOT as it was tested" in do("gate", "release.json", "--policy", shipped, codes=(1,)).stdout
    assert "is not a file" in do("gate", "release.json", "--policy", "absent.py", codes=(2,)).stderr


def onnx_dock(file, gain):
    onnx = pytest.importorskip("onnx")
    make, floats = onnx.helper, onnx.TensorProto.FLOAT
    constants = {"stop": 0.6, "gain": [[40 * gain, 40 * gain]], "low": 0.0, "high": 40.0}
    nodes = [
        ("Sub", ["range", "stop"], ["gap"]),
        ("MatMul", ["gap", "gain"], ["raw"]),
        ("Clip", ["raw", "low", "high"], ["out"]),
    ]
    graph = make.make_graph(
        [make.make_node(*node) for node in nodes],
        "dock",
        [make.make_tensor_value_info("range", floats, [1, 1])],
        [make.make_tensor_value_info("out", floats, [1, 2])],
        [onnx.numpy_helper.from_array(np.array(value, np.float32), name) for name, value in constants.items()],
    )
    onnx.save(make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 17)]), file)
    wiring = {"range": "world.range", "l": "left.command.velocity", "r": "right.command.velocity"}
    ports = {"reads": {"range": "m"}, "writes": {"l": "rad/s", "r": "rad/s"}, "connect": wiring}
    return json.dumps({"kind": "onnx", "model": file, "rate": "100 Hz", **ports})


def test_a_safe_onnx_policy_is_not_refused_for_its_open_loop_estimate():
    # A network that is compiled into the tick would be copied, and estimated in closed loop.
    policy = onnx_dock("dock.onnx", 2.5).replace("{", "{runtime: onnxruntime, ", 1)
    replace("dock.scenario.yaml", "{kind: ./dock.py:dock, gain: 2.5 1/s}", policy)
    shadow = f"extends: dock.scenario.yaml\nname: shadow\npolicy: {onnx_dock('slow.onnx', 0.7)}\nshadow: {policy}\n"
    Path("shadow.scenario.yaml").write_text(shadow)
    run("shadow.scenario.yaml")
    fingerprint = open_run(runs_of("shadow")[0]).result["shadow"]["candidate_fingerprint"]
    edit_json(Path("release.json"), lambda keys: keys.update(policy_fingerprint=fingerprint))
    run("pilot.scenario.yaml")
    answer = gate(policy="dock.onnx")
    assert not {7, 8} & set(unanswered(answer))  # it has no map, which is slow to make for such a policy
    assert any("open-loop estimate" in caveat and "fails clear" in caveat for caveat in answer.caveats)
    assert [gate(policy=file).subject.policy_file.matches for file in ("dock.onnx", "slow.onnx")] == [
        True,
        False,
    ]


def test_a_map_withdraws_authority_once_the_posterior_has_left_the_region():
    complete()
    check = ("map", "dock.study.yaml", "--manifest", "release.json", "--out", "check", "--set", "duration=2.8 s")
    assert "no authority is withdrawn" in do(*check).stdout
    # The bearing drags so much that the robot no longer reaches the dock in time.
    run("identify-left.scenario.yaml", "--set", "axes.left.emulator.viscous_friction=0.05 N*m*s/rad", codes=(0, 1))
    replace("wheel.twin.yaml", "2e-3 N*m*s/rad", "0.1 N*m*s/rad")
    do("calibrate", "wheel.twin.yaml", runs_of("identify-left")[-1], "--out", "worn.json", codes=(0, 1))
    done = do(*check, "--set", "posterior.file=worn.json", "--json", codes=(1,))
    assert json.loads(done.stdout)["withdrawal"]["event"] == "posterior_outside_acceptance"
    assert "amr-1: authority is withdrawn" in do("authority", "status", codes=(1,)).stdout
    assert_refused(gate(), [7], "authority was withdrawn on posterior_outside_acceptance")
    run("pilot.scenario.yaml", codes=(3,))


def test_a_map_that_was_made_under_a_lower_speed_limit_supports_no_faster_run():
    edit_json(Path("runs/map/map.json"), lambda found: found["limits"]["left"].update(velocity=25.0))
    complete()
    assert_refused(gate(), [1, 6, 7, 8], "but the map was made with a limit of 25 rad/s")


@pytest.mark.parametrize(
    ("old", "new", "questions", "words"),
    [
        ("{payload: 100 kg}", "{payload: 100 kg, friction: 5}", [7, 8], "its world.friction is 5, outside the mapped"),
        ("{payload: 100 kg}", "{payload: 100 kg, latency: 0.08 ms}", [7, 8], "outside the mapped range of 0.04 to"),
    ],
)
def test_a_pilot_outside_the_envelope_does_not_count(old, new, questions, words):
    complete("pilot")
    replace("pilot.scenario.yaml", old, new)
    run("pilot.scenario.yaml")
    assert_refused(gate(), questions, words)


def test_a_declared_payload_does_not_outweigh_the_worlds():
    complete("pilot")
    replace("pilot.scenario.yaml", "{payload: 100 kg}", "{payload: 50 kg}")
    replace("pilot.scenario.yaml", "payload: world.payload", "payload: 100 kg")
    run("pilot.scenario.yaml")
    assert "with 50 kg" in gap_texts(gate().missing) + json.dumps(gate().to_json())


@pytest.mark.parametrize("source", ["twin", "command"])
def test_a_run_whose_world_reads_no_readback_does_not_count(source):
    replace("dock.scenario.yaml", "right: right.velocity", f"right: right.{source}.velocity")
    run("pilot.scenario.yaml")
    answer = gate()
    assert answer.decision == "refusal"
    assert f"its world reads right.{source}.velocity" in "".join(answer.caveats)


def test_a_rejected_map_that_was_superseded_is_a_caveat():
    text = Path("dock.study.yaml").read_text()
    Path("wider.study.yaml").write_text(text.replace("high: 140 ms, range: [40 ms, 140 ms]", "high: 900 ms"))
    do("map", "wider.study.yaml", "--out", "runs/first", codes=(1,))
    shutil.rmtree("runs/map")
    make_map()
    assert any("first/map.json did not accept this policy" in caveat for caveat in gate().caveats)


def test_a_shadow_run_in_which_the_robot_hardly_moves_is_a_caveat():
    complete()
    assert "proposed commands never changed" not in "".join(gate().caveats)
    replace("shadow.scenario.yaml", "0.7 1/s", "0.7 1/min")
    run("shadow.scenario.yaml")
    assert "proposed commands never changed" in "".join(gate().caveats)


def test_a_wrong_travel_does_not_hide_a_speed_above_the_grant():
    edit_json(Path("release.json"), lambda keys: keys["authority"].update(maximum_speed_mps=0.55))
    replace("pilot.scenario.yaml", "0.025 m/rad, speed: world.speed", "0.0125 m/rad")
    complete()
    assert open_run(runs_of("pilot")[0]).verdict == "pass"
    answer = gate()
    assert_refused(answer, [7, 8], "no pilot run under this manifest's authority has passed")
    assert "excluded" not in gap_texts(answer.missing)  # only the calibration's runs were


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("40 ms, high: 140 ms, range: [40 ms, 140 ms]", "10 ms, high: 50 ms, range: [0 ms, 500 ms]", "mapped range"),
        ("world.friction < 0.31", "world.friction < 0.61", "one that the map excludes"),
    ],
)
def test_a_pilot_in_a_world_that_the_map_never_sampled_does_not_count(old, new, words):
    replace("dock.study.yaml", old, new)
    make_map()
    complete()
    assert_refused(gate(), [7, 8], words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("faults[0].start=4.98 s", "starts too late"),
        ("checks[0].always=abs(world.clearance) > -1 m", "true for any values"),
    ],
)
def test_a_map_that_could_not_show_a_failure_is_refused(change, words):
    assert words in do("map", "dock.study.yaml", "--out", "runs/other", "--set", change, codes=(2,)).stderr


def test_a_calibration_whose_runs_are_absent_is_of_an_unknown_asset():
    assert not [caveat for caveat in gate().caveats if "asset is unknown" in caveat]
    shutil.rmtree(runs_of("identify-left")[0])
    assert [caveat.split()[0] for caveat in gate().caveats if "asset is unknown" in caveat] == ["left.json"]


def test_a_rehearsal_says_if_it_is_also_narrower():
    edit_json(Path("release.json"), lambda keys: keys["authority"].update(maximum_speed_mps=2.1))
    complete()
    headline = do("gate", "release.json", codes=(1,)).stdout.splitlines()[0]
    assert headline.startswith("REHEARSAL") and "only narrower limits" in headline


def test_a_validations_test_that_has_failed_since_is_refused_until_a_later_one_validates():
    complete()
    replace("base.rig.yaml", "4.6e-4", "9e-4")
    run("check-left.scenario.yaml", codes=(1,))
    assert_refused(gate(), [3], "its test has failed since")
    replace("base.rig.yaml", "9e-4", "4.6e-4")
    run("check-left.scenario.yaml", "--seed", "5", codes=(0, 1))
    do("validate", "runs/left.json", runs_of("check-left")[-1], "--out", "runs/left-again.json")
    assert gate().decision == "rehearsal"
