import base64
import json
import shutil
import sys
from pathlib import Path

import mujoco
import numpy as np
import pyarrow.parquet
import pytest

from support.lab import Lab, shared_data
from support.pages import MARKUP, Page, in_browser
from twinrig.analysis.comparison import compare
from twinrig.analysis.exports.formats import export_run
from twinrig.analysis.kinematics import body_poses
from twinrig.analysis.run import Run, open_run
from twinrig.models.foreign.mujoco_geometry import geometry_of, simplified_hull
from twinrig.models.foreign.mujoco_model import read_model
from twinrig.record.geometry import GEOMETRY_FILE, read_geometry
from twinrig.report.playback import playback_of
from twinrig.report.robot_plots import RobotPlots, axis_sets
from twinrig.report.run_page import write_report
from twinrig.util.errors import FileError

# Every kind of joint and shape, with offset anchors, references, and two joints in one body.
MODEL = """<mujoco>
  <asset><mesh name="wedge" vertex="0 0 0  .2 0 0  0 .1 0  0 0 .1  .02 .02 .02"/></asset>
  <default><geom contype="0" conaffinity="0"/><joint armature="0.02" damping="0.1"/></default>
  <worldbody>
    <geom type="plane" size="1 1 1"/>
    <body name="base" pos="0.1 0.2 1" euler="10 0 20">
      <freejoint/> <inertial pos="0 0 0" mass="2" diaginertia="0.1 0.1 0.1"/>
      <geom type="box" size=".1 .08 .04" rgba="1 0 0 1"/> <geom size=".2" group="3"/>
      <body name="upper" pos="0 0.1 0" euler="0 15 5">
        <inertial pos="0 0 -.1" mass=".5" diaginertia=".01 .01 .01"/>
        <joint name="shoulder" axis="0 1 0.2" pos="0.02 0 0.03" ref="10"/>
        <geom type="capsule" size=".02" fromto="0 0 0 0 0 -.25" group="3"/>
        <body name="lower" pos="0 0 -0.25">
          <inertial pos="0 0 -.1" mass=".5" diaginertia=".01 .01 .01"/>
          <joint name="elbow" axis="0 1 0"/> <joint type="slide" axis="1 0 1" ref="0.05" stiffness="900" damping="20"/>
          <geom type="mesh" mesh="wedge"/> <geom type="cylinder" size=".03 .02" euler="90 0 0"/>
          <site name="tip" pos="0 0 -.2"/>
          <body name="hand" pos="0 0 -.2">
            <inertial pos="0 0 -.05" mass=".1" diaginertia=".001 .001 .001"/>
            <joint type="ball" pos="0 0.01 0.02"/> <geom type="ellipsoid" size=".03 .02 .05"/>
            <body name="finger" pos="0 0 -.05"><inertial pos="0 0 -.05" mass=".1" diaginertia=".001 .001 .001"/></body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <sensor><framepos name="tip" objtype="site" objname="tip"/><gyro name="gyro" site="tip"/></sensor>
</mujoco>"""
COMMAND = {"arm.position": "0.5 rad", "arm.kp": "20 N*m/rad", "arm.kd": "1 N*m*s/rad"}
SLOW = "abs(arm.velocity) < 0.5 rad/s"
DRIVE_THE_PAGE = """
const part = (name) => document.querySelector(name), clock = () => part(".player output").value;
const picture = () => part(".scene").toDataURL(), cursor = () => part(".trace .cursor").style.transform;
function drag(element, from, to) {
  const {left, top, width} = element.getBoundingClientRect();
  for (const [type, share] of [["down", from], ["move", to], ["up", to]]) {
    const place = {clientX: left + share * width, clientY: top, bubbles: true};
    element.dispatchEvent(new PointerEvent(`pointer${type}`, place));
  }
}
function changes(name, read, act) { const before = read(); act(); console.log(`${name} ${read() !== before}`); }
changes("pose", picture, () => drag(part(".track"), 0.2, 0.5));
console.log(clock());
changes("camera", picture, () => drag(part(".scene"), 0.2, 0.3));
part(".track button.failed").click();
console.log(`${clock()} ${part(".track button.failed").textContent.length}`);
const [first, second] = document.querySelectorAll(".trace");
changes("zoom", () => second.querySelector("canvas").toDataURL(), () => {
  drag(first, 0.3, 0.6);
  dispatchEvent(new Event("beforeprint"));
});
changes("cursor", cursor, () => { drag(first, 0.5, 0.5); dispatchEvent(new Event("beforeprint")); });
part(".play").click();
console.log(part(".play").textContent);
"""


def arm_run(lab, **keys):
    lab.write("arm.xml", MODEL)
    axis = {"driver": "direct", "limits": {"velocity": "50 rad/s", "torque": "20 N*m"}}
    rig = {"version": 1, "name": "arm", "plant": {"kind": "mujoco", "model": "./arm.xml", "base": "fixed"}}
    rig |= {"axes": {"shoulder": axis, "elbow": axis}, "groups": {"arm": ["elbow", "shoulder"]}}
    usual = {"policy": None, "duration": None, "steps": [{"name": "lift", "duration": "0.5 s", "command": COMMAND}]}
    usual["checks"] = [{"name": MARKUP, "always": SLOW}, {"name": "high", "always": "plant.tip[2] > 0 m"}]
    usual["faults"] = [{"kind": "delay", "axis": "arm", "direction": "command", "delay": "4 ms", "start": "0.1 s"}]
    return lab.run(lab.scenario(**usual | keys), lab.write("arm.rig.yaml", json.dumps(rig)), "sim")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("arm"))
    yield arm_run(lab)
    lab.close()


def floats(text):
    return np.frombuffer(base64.b64decode(text), "<f4")


def mujoco_poses(model, rows):
    data, poses = mujoco.MjData(model), []
    for qpos in rows:
        data.qpos = qpos
        mujoco.mj_kinematics(model, data)
        poses.append(np.hstack([data.xpos, data.xquat]))
    return np.array(poses)


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("robot", ["arm", "go1"])
def test_the_kinematics_agree_with_mujoco(lab, robot, is_fixed):
    path = lab.write("arm.xml", MODEL) if robot == "arm" else shared_data("go1/scene_mjx_feetonly_flat_terrain.xml")
    read = read_model(path, is_fixed)
    qpos = np.random.default_rng(1).uniform(-2, 2, (20, read.model.nq))
    geometry = geometry_of(path, is_fixed, None, read.joints)
    np.testing.assert_allclose(body_poses(geometry, qpos), mujoco_poses(read.model, qpos), atol=1e-12)


def test_visual_geoms_are_kept_and_every_link_has_a_shape(lab):
    geometry = geometry_of(lab.write("arm.xml", MODEL), False, None, ["elbow"])
    kinds = [(geometry.bodies[shape.body].name, shape.kind) for shape in geometry.shapes]
    assert kinds == [
        *[("world", "plane"), ("base", "box"), ("upper", "capsule"), ("lower", "hull"), ("lower", "cylinder")],
        *[("hand", "ellipsoid"), ("finger", "capsule")],
    ]
    assert (geometry.base, geometry.shapes[1].colour, len(geometry.hulls[0].faces)) == (1, (1, 0, 0), 4)


def test_limbs_of_a_urdf_that_are_fixed_to_the_world_have_it_as_their_base(lab):
    shape = '<origin xyz="0 0 -.1"/><geometry><box size=".1 .1 .2"/></geometry>'
    limbs = [
        f'<link name="{side}"><collision>{shape}</collision></link><joint name="{side}_hip" type="continuous">'
        f'<parent link="trunk"/><child link="{side}"/><origin xyz="0 {y} 0"/></joint>'
        for side, y in (("left", 0.2), ("right", -0.2))
    ]
    path = lab.write("legs.urdf", f'<robot name="legs"><link name="trunk"/>{"".join(limbs)}</robot>')
    geometry, qpos = geometry_of(path, False, None, ["left_hip", "right_hip"]), np.array([[0.3, -0.7]])
    assert (geometry.base, [shape.kind for shape in geometry.shapes]) == (0, ["box", "box"])
    np.testing.assert_allclose(
        body_poses(geometry, qpos), mujoco_poses(read_model(path, False).model, qpos), atol=1e-12
    )


def test_a_stored_geometry_of_format_1_is_still_read(lab):
    geometry = read_geometry(Path(__file__).parents[1] / "stored" / "geometry-1")
    model = read_model(lab.write("arm.xml", MODEL), True).model
    qpos = np.full((1, model.nq), 0.5)
    np.testing.assert_allclose(body_poses(geometry, qpos), mujoco_poses(model, qpos), atol=1e-12)


def test_a_hull_is_small_faces_outwards_and_keeps_the_extent():
    points = np.random.default_rng(1).normal(size=(20_000, 3))
    points = points / np.linalg.norm(points, axis=1, keepdims=True) * [0.3, 0.02, 0.05]
    hull = simplified_hull(points)
    first, second, third = np.array(hull.vertices)[hull.faces].transpose(1, 0, 2)
    volumes = (np.cross(second, third) * first).sum(axis=1) / 6
    assert len(hull.vertices) <= 48
    assert volumes.min() > 0
    assert volumes.sum() > 0.8 * 4 / 3 * np.pi * 0.3 * 0.02 * 0.05
    np.testing.assert_allclose(np.ptp(hull.vertices, axis=0), np.ptp(points, axis=0), atol=2e-5)
    assert simplified_hull(points * [1, 1, 0]).faces


def test_a_moved_folder_is_played_back_without_mujoco_or_the_model(run, tmp_path, monkeypatch):
    expected = mujoco_poses(read_model(run.path.parents[1] / "arm.xml", True).model, run["plant.qpos"])
    shutil.copytree(run.path, tmp_path / "run", ignore=shutil.ignore_patterns("rig-files"))
    monkeypatch.setitem(sys.modules, "mujoco", None)
    page = Page.read(write_report([open_run(tmp_path / "run")], tmp_path / "report.html"))
    data = next(data for data in page.data if "poses" in data)
    rows = np.round(floats(data["times"]) / run.record.plan.period_s).astype(int)
    assert rows.tolist() == list(range(0, run.signals.rows, 5))
    np.testing.assert_allclose(floats(data["poses"]), expected[rows].ravel(), atol=1e-6)
    assert data["failures"] == [{"name": f"{MARKUP} failed", "at_s": run.evaluation.checks[0].first_failed_at_s}]


def test_real_joints_are_played_back_from_their_measured_positions(run):
    plan, record = run.record.plan, type(run.record).read(run.path)
    record.plan = plan.model_copy(update={"plant": plan.plant.model_copy(update={"is_simulated": False})})
    playback = playback_of(Run(record, run.evaluation), 100_000)
    model = read_model(run.path.parents[1] / "arm.xml", True).model
    qpos = np.r_[run["shoulder.position"][-1], run["elbow.position"][-1], model.qpos0[2:]]
    expected = mujoco_poses(model, [qpos]).ravel()
    np.testing.assert_allclose(floats(playback.data["poses"])[-len(expected) :], expected, atol=1e-6)
    assert "measured positions" in playback.notes[0]


@pytest.mark.parametrize(
    ("change", "words"), [(None, "is cut off"), ({"format": 2}, "Upgrade twinrig"), ({"base": 99}, "is damaged")]
)
def test_a_geometry_that_cannot_be_read_costs_only_the_playback(run, tmp_path, change, words):
    file = shutil.copytree(run.path, tmp_path / "run") / GEOMETRY_FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | change) if change else "{")
    page = Page.read(write_report([open_run(file.parent)], tmp_path / "report.html"))
    assert page.is_in_order("cannot be played back", words, "arm.position")


def test_joints_are_in_the_order_of_their_group_with_command_and_feedback(run, tmp_path):
    page = Page.read(write_report([run], tmp_path / "report.html"))
    assert f"always: {SLOW}" in page.words
    assert page.is_in_order("arm.position", "arm.torque", "checks or the policy read", "plant's other", "plant.gyro")
    plots = [{line["role"]: floats(line["y"]) for line in data["series"]} for data in page.data if "series" in data]
    for role, signal in (("readback", "arm.position"), ("command", "arm.command.position")):
        np.testing.assert_array_equal(np.c_[plots[0][role], plots[1][role]], run[signal].astype("f4"))
    assert [(one.title, len(one.lines)) for one in RobotPlots(run, 10_000).plant] == [("plant.tip", 3)]


def test_thinned_plots_keep_their_peaks(run):
    plots = RobotPlots(run, 100)
    drawn = floats(plots.draw(plots.motion[1].panels[0])["series"][-1]["y"])
    velocity = run["elbow.velocity"].astype("f4")
    assert len(drawn) <= 60
    assert (drawn.min(), drawn.max()) == (velocity.min(), velocity.max())


def test_an_axis_in_several_groups_is_drawn_once(run):
    groups = {"front": ["a", "b"], "legs": ["c", "b", "a"], "mixed": ["e", "a"]}
    plan = run.record.plan.model_copy(update={"groups": groups, "axes": dict.fromkeys("abcde")})
    assert axis_sets(plan) == {"legs": ["c", "b", "a"], "": ["e", "d"]}


def test_many_stops_share_a_line_but_an_unconfirmed_one_has_its_own(run, tmp_path):
    stop = run.evaluation.stop
    axes = {f"joint{n}": stop.axes["elbow"].model_copy(update={"confirmed": n != 3}) for n in range(12)}
    result = run.evaluation.model_copy(update={"stop": stop.model_copy(update={"axes": axes})})
    page = Page.read(write_report([Run(run.record, result)], tmp_path / "report.html"))
    assert page.is_in_order("11 axes confirmed", "joint3 not confirmed")
    assert "joint4" not in page.words


def test_a_group_or_a_vector_is_a_table_of_ticks_by_members(run):
    np.testing.assert_array_equal(run["arm.velocity"], np.c_[run["elbow.velocity"], run["shoulder.velocity"]])
    np.testing.assert_array_equal(run["arm.velocity[1]"], run["shoulder.velocity"])
    np.testing.assert_array_equal(run["plant.gyro"].T, [run[f"plant.gyro[{index}]"] for index in range(3)])
    for wrong, meant in (("arm.velocty", "arm.velocity"), ("plant.gyr", "plant.gyro"), ("arm.velocity[2]", "arm.vel")):
        with pytest.raises(KeyError, match=rf"not a signal\..*{meant}"):
            run[wrong]


def test_every_export_takes_groups_and_vectors(run, tmp_path):
    from asammdf import MDF
    from mcap.reader import make_reader

    patterns = ["plant.gyro", "arm.torque", "plant.tip[2]"]
    names = ["time", *(f"plant.gyro[{index}]" for index in range(3)), "elbow.torque", "shoulder.torque", "plant.tip[2]"]
    for suffix in ("csv", "parquet", "mf4", "mcap"):
        assert export_run(run, tmp_path / f"run.{suffix}", patterns=patterns) == run.signals.rows
    assert pyarrow.parquet.read_table(tmp_path / "run.parquet").to_pydict() == {
        **{name: run[name].tolist() for name in names},
        "source": ["simulated"] * run.signals.rows,
    }
    assert (tmp_path / "run.csv").read_text().replace('"', "").startswith("time [s],plant.gyro[0] [rad/s],")
    with MDF(tmp_path / "run.mf4") as file:
        np.testing.assert_array_equal(file.get("plant.gyro[1]").samples, run["plant.gyro[1]"])
    with (tmp_path / "run.mcap").open("rb") as file:
        *_, (_, _, last) = make_reader(file).iter_messages(["/plant"])
    assert json.loads(last.data) == {
        "gyro": run["plant.gyro"][-1].tolist(),
        "tip": [None, None, run["plant.tip[2]"][-1]],
    }
    with pytest.raises(FileError, match=r"--signal arm\.torqe: .*arm\.torque"):
        export_run(run, tmp_path / "run.csv", patterns=["arm.torqe"])
    with pytest.raises(FileError, match="an export of frames"):
        export_run(run, tmp_path / "run.csv", frames=True, patterns=patterns)


def test_record_keeps_groups_and_vectors(lab):
    run = arm_run(lab, record={"rate": "50 Hz", "signals": ["arm.torque", "plant.gyro"]})
    assert len(run.record.plan.reduction.signals) == 5
    assert (run["arm.torque.max"].shape[1], run["plant.gyro.min"].shape[1]) == (2, 3)
    page = Page.read(write_report([run], lab.folder / "report.html"))
    assert page.is_in_order("Add plant.qpos to", "arm.torque")
    torque = floats(next(data for data in page.data if "series" in data)["series"][0]["y"])
    assert torque.max() == run["elbow.torque.max"].astype("f4").max()
    export_run(run, lab.folder / "run.parquet", patterns=["plant.gyro"])
    assert "plant.gyro[2].max" in pyarrow.parquet.read_schema(lab.folder / "run.parquet").names
    assert playback_of(arm_run(lab, record={"rate": "50 Hz"}), 10_000).data


def test_robot_runs_can_be_compared(run, lab):
    assert compare([run], [arm_run(lab)]).verdict == "unchanged"
    changed = compare(
        [run], [arm_run(lab, faults=[{"kind": "delay", "axis": "arm", "direction": "command", "delay": "20 ms"}])]
    )
    assert changed.verdict == "changed"
    assert {figure.name for figure in changed.figures} == {MARKUP, "high"}


@pytest.mark.slow
def test_in_a_browser_the_controls_work_and_markup_stays_text(run, tmp_path):
    page, console = in_browser(write_report([run], tmp_path / "report.html"), DRIVE_THE_PAGE)
    failure = f"{run.evaluation.checks[0].first_failed_at_s:.3f} s {len(f'{MARKUP} failed')}"
    assert console == [
        "pose true",
        f"{run.signals.rows / 1000:.3f} s",
        "camera true",
        failure,
        "zoom true",
        "cursor true",
        "Pause",
    ]
    assert f"{MARKUP} failed" in page.text
