"""Layouts from mjlab's metadata and from Unitree's deploy.yaml."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.networks import (
    HOME,
    answer_rows,
    columns,
    leg_files,
    policy_on_leg,
    refusal_on_leg,
    run_leg,
    save_network,
    stacked,
)
from twinrig.runner.options import Options
from twinrig.tools.lint import lint_file

# The network's joints are hip, knee and ankle, and the SDK's motors are knee, ankle and hip.
DEPLOY = """joint_ids_map: [2,0,1,]
step_dt: 0.02
stiffness: [6.0, 7.0, 5.0]
damping: [0.2, 0.3, 0.1]
default_joint_pos: [0.1,0.2, -0.3]
commands:
  base_velocity:
    ranges: {lin_vel_x: [-0.5, 1.0], lin_vel_y: [-0.3, 0.3], ang_vel_z: [-1.0, 1.0], heading: null}
actions:
  JointPositionAction:
    clip: [[-1, 0.11], [-.inf, .inf], [-1, 1]]
    joint_names: [.*]
    scale: [0.1, 0.2, 0.3]
    offset: [0.15, 0.25, -0.35]
    joint_ids: !!python/object/apply:builtins.slice [null, null,
      null]
observations:
  base_ang_vel: {params: {}, clip: [-0.4, 0.4], scale: [0.2, 0.2, 0.2], history_length: 2}
  projected_gravity: {params: {}, clip: null, scale: [1.0, 1.0, 1.0], history_length: 2}
  velocity_commands: {params: {command_name: base_velocity}, clip: null, scale: [2, 1, 1], history_length: 2}
  gait_phase: {params: {period: 0.6}, clip: null, scale: [1.0, 1.0], history_length: 2}
  joint_pos_rel: {params: {}, clip: null, scale: [1.0, 1.0, 1.0], history_length: 2}
  joint_vel_rel: {params: {}, clip: null, scale: [0.05, 0.05, 0.05], history_length: 2}
  last_action: {params: {}, clip: null, scale: null, history_length: 2}
"""
COMMAND = ["inputs.forward", "0.1 m/s", "0 rad/s"]
SENSORS = {"base_ang_vel": "plant.seen.gyro", "projected_gravity": "plant.seen.orientation"}
FROM_FILE = {"file": "deploy.yaml", "group": "motors", "terms": SENSORS | {"velocity_commands": COMMAND}}

METADATA = {
    "run_path": "local",
    "joint_names": "hip,knee,ankle",
    "joint_stiffness": "5.000,6.000,7.000",
    "joint_damping": "0.100,0.200,0.333",
    "default_joint_pos": "0.100,0.200,-0.300",
    "command_names": "twist",
    "observation_names": "base_ang_vel,projected_gravity,joint_pos,joint_vel,actions,command",
    "observation_terms_scale": "0.250,1.000,1.000,0.050;0.100;0.200,1.000,1.000",
    "observation_terms_flatten_history_dim": "1.000,1.000,1.000,1.000,1.000,1.000",
    "observation_terms_history_length": "0.000,0.000,2.000,0.000,0.000,0.000",
    "observation_terms_clip": "-2.000;2.000,-inf;inf,-inf;inf,-inf;inf,-inf;inf,-inf;inf",
    "action_scale": "0.25",
}
FROM_METADATA = {"terms": SENSORS | {"command": COMMAND}}
TERMS = [
    {"signal": "plant.seen.gyro", "scale": 0.25, "clip": "2 rad/s"},
    {"projected_gravity": "plant.seen.orientation"},
    {"signal": "leg.seen.position", "offset": "home", "history": 2},
    {"signal": "leg.seen.velocity", "scale": [0.05, 0.1, 0.2]},
    "last_action",
    {"values": COMMAND},
]
ACTION = {"signal": "leg.command.position", "offset": "home", "scale": 0.25, "kp": [5, 6, 7], "kd": [0.1, 0.2, 1 / 3]}


def deployed(lab, old="", new="", size=40, **layout):
    assert old in DEPLOY
    lab.write("deploy.yaml", DEPLOY.replace(old, new, 1))
    save_network(lab, size)
    return {"layout": {key: value for key, value in (FROM_FILE | layout).items() if value is not None}}


def exported(lab, size=21, metadata=None, **layout):
    save_network(lab, size, {key: text for key, text in (METADATA | (metadata or {})).items() if text is not None})
    return {"rate": "50 Hz", "layout": FROM_METADATA | layout}


def by_hand(lab, terms=None, metadata=None, **action):
    exported(lab, metadata=metadata)
    observation = [(terms or {}).get(number, term) for number, term in enumerate(TERMS)]
    action = {key: value for key, value in (ACTION | action).items() if value is not None}
    return {"rate": "50 Hz", "observation": observation, "action": action}


def notes_on(lab, policy):
    return list(policy_on_leg(lab, policy).spec.notes)


@pytest.mark.parametrize("options", ["", "  use_gym_history: true\n", "  scale_first: true\n"])
def test_a_deploy_file_is_applied_as_on_the_robot(lab, options):
    policy = deployed(lab, "observations:\n", f"observations:\n{options}")
    network, run = save_network(lab, 40), run_leg(lab, policy)
    assert run.verdict == "pass", run.reasons
    rows = answer_rows(run)[:10]
    assert list(rows) == list(range(0, 100, 10))
    gyro, angle = columns(run, "plant.seen.gyro[{}]", range(3))[rows], 2 * np.pi * rows * 0.002 / 0.6
    assert np.abs(gyro).max() > 0.4
    terms = [
        np.clip(gyro * 0.2, -0.4, 0.4) if "scale_first" in options else np.clip(gyro, -0.4, 0.4) * 0.2,
        Rotation.from_quat(columns(run, "plant.seen.orientation[{}]", (1, 2, 3, 0))[rows]).inv().apply([0, 0, -1]),
        np.minimum(run["inputs.forward"][rows, None], 1.0) * [2, 0, 0] + [0, 0.1, 0],
        np.column_stack([np.sin(angle), np.cos(angle)]),
        columns(run, "{}.seen.position")[rows] - HOME,
        columns(run, "{}.seen.velocity")[rows] * 0.05,
        last_actions := np.zeros((10, 3)),
    ]
    for _ in rows:  # each pass makes one more step right
        whole = stacked(np.hstack(terms), 2) if "gym" in options else np.hstack([stacked(one, 2) for one in terms])
        last_actions[1:] = (actions := network(whole))[:-1]
    expected = np.minimum([0.15, 0.25, -0.35] + actions * [0.1, 0.2, 0.3], [0.11, 9, 9])
    assert columns(run, "{}.command.position")[rows] == pytest.approx(expected, abs=1e-5)
    assert list(columns(run, "{}.command.kp")[0]) == [5, 6, 7]
    assert list(columns(run, "{}.command.kd")[0]) == [0.1, 0.2, 0.3]


def test_lint_lists_the_layout(lab):
    scenario, rig = leg_files(lab, deployed(lab))
    notes = lint_file(str(scenario), Options(rig, "sim"))["notes"]
    assert {
        "The layout is from deploy.yaml, at 50 Hz.",
        "observation[0] = plant.seen.gyro[0], 1 step before",
        "observation[3] = plant.seen.gyro[0] * 0.2, within -0.08 and 0.08",
        "observation[15] = inputs.forward * 2, within -1 and 2",
        "observation[20] = sine of the phase 0, at 1.66667 Hz",
        "observation[27] = ankle.seen.position + 0.3",
        "hip.command.position = 0.15 + 0.1 * action[0], within -1 and 0.11, kp 5, kd 0.1",
    } <= set(notes)


def test_the_fingerprint_covers_the_deploy_file(lab):
    before = policy_on_leg(lab, deployed(lab)).identity.code_hash
    assert policy_on_leg(lab, deployed(lab, "6.0", "6.5")).identity.code_hash != before


@pytest.mark.parametrize(
    ("old", "new", "group", "gains"),
    [
        ("[2,0,1,]", "[0, 1, 5]", "leg", [6, 7, 5]),
        ("[2,0,1,]\nstep_dt: 0.02\nstiffness: [6.0, 7.0, 5.0]\ndamping: [", "", "motors", [5, 6, 7]),
    ],
)
def test_a_robot_may_lack_some_of_the_sdks_motors(lab, old, new, group, gains):
    new = new or "[3, 0, 2]\nstep_dt: 0.02\nstiffness: [6, 0, 7, 5]\ndamping: [0, "
    spec = policy_on_leg(lab, deployed(lab, old, new, group=group)).spec
    assert [spec.connect[f"kp[{n}]"] for n in range(3)] == ["hip.command.kp", "knee.command.kp", "ankle.command.kp"]
    assert [spec.fixed_outputs[f"kp[{n}]"] for n in range(3)] == gains


def test_a_term_may_have_some_joints_or_be_the_users_own(lab):
    own = "  joint_pos: {params: {asset_cfg: {joint_ids: [2]}}, clip: null, scale: [3]}\n"
    own += "  height: {params: {}, clip: null, scale: [0.5]}\n  last_action:"
    notes = notes_on(lab, deployed(lab, "  last_action:", own, 42, terms=FROM_FILE["terms"] | {"height": ["30 cm"]}))
    assert {"observation[34] = ankle.seen.position * 3", "observation[35] = 30 cm * 0.5"} <= set(notes)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("gait_phase", "height_scan", "Add `height_scan: SIGNAL`. twinrig does not know height_scan"),
        ("[2,0,1,]", "[2, 0, 0]", "deploy.yaml:1: joint_ids_map has a motor twice"),
        ("[2,0,1,]", "[5, 0, 1]", "deploy.yaml:3: stiffness has 3 values, but joint_ids_map names the motor 5"),
        ("0.02", "0", "deploy.yaml:2: step_dt"),
        ("6.0", "6,5", "deploy.yaml:3: stiffness has 4 values, but damping has 3"),
        ("6.0", "600", "policy.layout.kp is 600 for knee"),
        ("0.1,0.2,", "0.1,", "deploy.yaml:5: default_joint_pos has 2 values"),
        ("clip: [-0.4", "clp: [-0.4", "deploy.yaml:18: observations.base_ang_vel.clip is missing"),
        ("[-0.4, 0.4]", "[0.4, -0.4]", "must be [LOW, HIGH]"),
        ("[0.05, 0.05, 0.05]", "[0.05]", "deploy.yaml:23: observations.joint_vel_rel.scale has 1 values"),
        ("period: 0.6", "", "lacks period"),
        ("JointPositionAction", "JointVelocityAction", "must have JointPositionAction and nothing else"),
        ("null, history_length: 2", "null, history_length: 1", "but deploy.yaml has 37 values: base_ang_vel (6)"),
        (DEPLOY, "", "has no keys"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_deploy_file_is_refused(lab, old, new, words):
    assert words in refusal_on_leg(lab, deployed(lab, old, new))


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ({"group": None}, "layout.group is missing, and deploy.yaml has no names of joints"),
        ({"group": "moters"}, "Did you mean motors?"),
        ({"group": "pair"}, "has 2 axes, but deploy.yaml has 3 joints"),
        ({"file": None}, "policy.rate is missing"),
        ({"terms": SENSORS}, "Add `velocity_commands: [inputs.forward, 0 m/s, 0 rad/s]`"),
        ({"terms": {"base_ang_vl": "plant.seen.gyro"}}, "Did you mean base_ang_vel?"),
        ({"terms": FROM_FILE["terms"] | {"base_ang_vel": "plant.seen.speed"}}, "layout.terms.base_ang_vel"),
        ({"terms": FROM_FILE["terms"] | {"velocity_commands": "inputs.forward"}}, "in deploy.yaml it has 3"),
        ({"terms": FROM_FILE["terms"] | {"last_action": {"signal": "last_action", "scale": 2}}}, "comes from deploy"),
    ],
)
def test_wrong_keys_beside_a_deploy_file_are_refused(lab, layout, words):
    assert words in refusal_on_leg(lab, deployed(lab, **layout))


def test_the_rate_must_be_that_of_the_deploy_file(lab):
    assert "step_dt in deploy.yaml gives 50 Hz" in refusal_on_leg(lab, deployed(lab) | {"rate": "100 Hz"})
    assert policy_on_leg(lab, deployed(lab) | {"rate": "50 Hz"}).spec.parameters["period"] == 0.02


def test_metadata_gives_the_layout_that_would_be_written_by_hand(lab):
    read, written = (policy_on_leg(lab, policy).spec for policy in (exported(lab), by_hand(lab, kd=[0.1, 0.2, 0.333])))
    assert (read.connect, read.parameters, read.tables[0]) == (written.connect, written.parameters, written.tables[0])


def test_the_gains_of_a_layout_can_be_replaced(lab):
    assert notes_on(lab, exported(lab, kd=0))[-1] == "ankle.command.position = -0.3 + 0.25 * action[2], kp 7, kd 0"


def test_older_metadata_is_read_and_lint_says_what_it_lacks(lab):
    notes = notes_on(lab, exported(lab, 18, {key: None for key in METADATA if "_terms_" in key}))
    assert any("records no scale, clip or history" in note for note in notes)
    assert "observation[9] = hip.seen.velocity" in notes


def test_history_that_is_not_flattened_stacks_the_whole_observation(lab):
    rows = {"observation_terms_flatten_history_dim": "0,0,0,0,0,0", "observation_terms_history_length": "2,2,2,2,2,2"}
    assert "observation[17] = 0 rad/s, 1 step before" in notes_on(lab, exported(lab, 36, rows))


def test_joints_with_other_names_are_taken_from_a_group(lab):
    renamed = {"joint_names": "a,b,c"}
    assert "none for a, b, c" in refusal_on_leg(lab, exported(lab, metadata=renamed))
    notes = notes_on(lab, exported(lab, metadata=renamed, group="motors"))
    assert notes[-1].startswith("hip.command.position = -0.3")
    assert any("order of hip, knee, ankle is not checked" in note for note in notes_on(lab, by_hand(lab, {}, renamed)))


def test_passive_joints_are_left_out_of_the_action(lab):
    passive = {"joint_names": "hip,spring,knee,ankle", "default_joint_pos": "0.1,9,0.2,-0.3"}
    assert "lacks joint_pos, joint_vel" in refusal_on_leg(lab, exported(lab, metadata=passive))
    terms = FROM_METADATA["terms"] | {"joint_pos": "leg.seen.position", "joint_vel": "leg.seen.velocity"}
    assert notes_on(lab, exported(lab, metadata=passive, terms=terms))[-2].startswith("knee.command.position = 0.2")


@pytest.mark.parametrize(
    ("metadata", "layout", "words"),
    [
        ({}, {"group": "motors"}, "layout.group has knee at index 0, where the model's metadata has hip"),
        ({"joint_names": None}, {}, "has no metadata from mjlab"),
        ({"joint_damping": "1,2"}, {}, "joint_damping has 2 values, and not 3"),
        ({"joint_stiffness": "1,nan,3"}, {}, "not finite"),
        ({"action_scale": "{'.*': 0.5}"}, {}, "action_scale is not a list of numbers"),
        ({"joint_stiffness": "5,6,700"}, {}, "policy.layout.kp is 700 for ankle"),
    ],
)
def test_wrong_metadata_is_refused(lab, metadata, layout, words):
    assert words in refusal_on_leg(lab, exported(lab, metadata=metadata, **layout))


def test_a_deploy_file_must_agree_with_the_joint_order_of_the_metadata(lab):
    right, wrong = deployed(lab), deployed(lab, group="leg")
    save_network(lab, 40, METADATA)
    assert policy_on_leg(lab, right).spec.connect["action[0]"] == "hip.command.position"
    assert "has ankle at index 0, where the model's metadata has hip" in refusal_on_leg(lab, wrong)


@pytest.mark.parametrize(
    ("terms", "action", "key"),
    [
        ({}, {"signal": "motors.command.position"}, "action.signal"),
        ({3: TERMS[3] | {"signal": "motors.seen.velocity"}}, {}, "observation[3]"),
    ],
)
def test_a_joint_order_that_contradicts_the_metadata_is_always_refused(lab, terms, action, key):
    meant = {"differs_from_metadata": ["offset", "scale", "clip", "history", "kp", "kd", "terms"]}
    refusal = refusal_on_leg(lab, by_hand(lab, terms, **action) | meant)
    assert f"{key} has knee at index 0, where the model's metadata has hip" in refusal


@pytest.mark.parametrize(
    ("terms", "action", "aspect", "words"),
    [
        ({}, {"offset": 0}, "offset", "action.offset is 0 for hip, but the model's metadata has 0.1"),
        ({}, {"scale": 0.5}, "scale", "action.scale is 0.5 for hip"),
        ({}, {"kp": [5, 6, 7.01]}, "kp", "action.kp is 7.01 for ankle"),
        ({}, {"kd": 0}, "kd", "action.kd is 0 for hip"),
        ({2: TERMS[2] | {"offset": 0}}, {}, "offset", "observation[2].offset is 0 for hip"),
        ({3: "leg.seen.velocity"}, {}, "scale", "observation[3].scale is 1 for hip.seen.velocity"),
        ({0: TERMS[0] | {"clip": 2}}, {}, "clip", "gives -0.5 and 0.5"),
        ({2: TERMS[2] | {"history": 1}, 4: {"signal": "last_action", "history": 2}}, {}, "history", "is 1, but"),
        ({1: TERMS[4], 4: TERMS[1]}, {}, "terms", "begins with last_action[0], but the model's metadata has projected"),
    ],
)
def test_other_contradictions_are_refused_unless_they_are_meant(lab, terms, action, aspect, words):
    policy = by_hand(lab, terms, **action)
    refusal = refusal_on_leg(lab, policy)
    assert words in refusal
    assert f"differs_from_metadata: [{aspect}]" in refusal
    assert f"These may differ from the model's metadata: {aspect}." in notes_on(
        lab, policy | {"differs_from_metadata": [aspect]}
    )


def test_gains_that_the_metadata_has_cannot_be_forgotten(lab):
    assert "action.kp is missing, but" in refusal_on_leg(lab, by_hand(lab, kp=None, kd=None))


def test_the_metadatas_rounding_is_no_contradiction(lab):
    assert not [note for note in notes_on(lab, by_hand(lab)) if "metadata" in note]
