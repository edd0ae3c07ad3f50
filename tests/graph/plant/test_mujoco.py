"""The MuJoCo plant, against plain MuJoCo."""

import contextlib
import json

import numpy as np
import pytest

import twinrig
from support.lab import while_stopping
from support.robots import ARM, DRIVE, PERIOD_S, arm_rig, arm_scenario, in_plain_mujoco, joint_signals
from twinrig.loop.layout import PlantFailure
from twinrig.record.identities import read_identities
from twinrig.studies.batch.job import SimulationJob, SweptParameter
from twinrig.studies.batch.simulator import Simulator
from twinrig.util.errors import FileError

LIMP = {"arm.torque": "0 N*m"}


def swing(lab, model=ARM, **keys):
    run = lab.run(arm_scenario(lab, LIMP), arm_rig(lab, model, **keys), "sim")
    assert run.verdict == "pass", run.reasons
    return joint_signals(run, "position")


def free_swing(model, steps):
    return in_plain_mujoco(model, lambda *_: 0.0, steps)


def test_a_limp_arm_swings_as_in_plain_mujoco_without_the_models_actuators(lab):
    positions = swing(lab)
    assert np.ptp(positions[:, 0]) > 0.3
    assert positions == pytest.approx(free_swing(ARM, len(positions)), abs=1e-9)


@pytest.mark.parametrize(
    ("keys", "old", "new"),
    [
        ({"drive": {"twin": {"inertia": "0.1 kg*m^2"}}}, 'armature="0.02"', 'armature="0.1"'),
        ({"drive": {"twin": {"viscous_friction": "0.5 N*m*s/rad"}}}, 'damping="0.1"', 'damping="0.5"'),
        ({"drive": {"twin": {"coulomb_friction": "0 N*m"}}}, 'frictionloss="0.1"', 'frictionloss="0"'),
    ],
)
def test_a_twins_keys_give_the_motion_of_a_model_that_has_them(lab, keys, old, new):
    positions = swing(lab, **keys)
    assert positions == pytest.approx(free_swing(ARM.replace(old, new), len(positions)), abs=1e-9)
    assert np.abs(positions - free_swing(ARM, len(positions))).max() > 0.02


def test_a_mass_replaces_the_bodys_own(lab):
    def with_mass(mass):
        inertial = f'<inertial pos="0 0 -0.2" mass="{mass}" diaginertia="0.003 0.003 0.001"/>'
        return ARM.replace('<joint name="elbow"/>', f'{inertial}<joint name="elbow"/>')

    positions = swing(lab, with_mass(0.6), plant={"masses": {"lower": "3 kg"}})
    assert positions == pytest.approx(free_swing(with_mass(3), len(positions)), abs=1e-9)


@pytest.mark.parametrize(("timestep", "plant", "substeps"), [("0.0007", {}, 3), ("0.01", {"step": "0.5 ms"}, 4)])
def test_the_plant_steps_at_a_whole_fraction_of_the_period(lab, timestep, plant, substeps):
    positions = swing(lab, ARM.replace('"0.002"', f'"{timestep}"'), plant=plant)
    finer = free_swing(ARM.replace('"0.002"', f'"{PERIOD_S / substeps!r}"'), substeps * len(positions))
    assert positions == pytest.approx(finer[substeps - 1 :: substeps], abs=1e-9)


@pytest.mark.parametrize("form", ["sim", "lockstep"])
def test_a_spring_command_moves_the_arm_as_in_plain_mujoco_and_its_twin_predicts_that(lab, form):
    checks = [{"name": "twin", "follows_twin": "arm.position", "band": "0.03 rad"}]
    checks += [{"name": "lifted", "finally": "plant.tip[2] > 0.7 m"}]
    run = lab.run(arm_scenario(lab, checks=checks), arm_rig(lab), form)
    assert run.verdict == "pass", run.reasons
    assert [check["name"] for check in run.result["checks"]] == ["twin[shoulder]", "lifted", "twin[elbow]"]
    positions = joint_signals(run, "position")
    assert positions[0] == pytest.approx([0.3, 0.6], abs=1e-3)  # it was held while its drives were armed
    expected = in_plain_mujoco(ARM, lambda q, v: 20 * (0.8 - q) - v, len(positions))
    assert positions == pytest.approx(expected, abs=0.03)
    assert positions[-1] == pytest.approx(expected[-1], abs=0.01)
    assert run.result["final"]["plant.tip[2]"] == run["plant.tip[2]"][-1]
    assert "plant.effort" not in run.signals  # it would always be 0


def test_a_stiff_drive_on_a_light_link_is_stable(lab):
    light = ARM.replace('armature="0.02"', 'armature="0.001"').replace('mass="0.6"', 'mass="0.02"')
    light = light.replace('damping="0.1" frictionloss="0.1"', "")
    command = {"arm.position": "0.5 rad", "arm.kp": "40 N*m/rad", "arm.kd": "4 N*m*s/rad"}
    held_for_a_step = in_plain_mujoco(light, lambda q, v: np.clip(40 * (0.5 - q) - 4 * v, -20, 20), 500)
    assert np.abs(np.diff(held_for_a_step[-50:], axis=0)).max() / PERIOD_S > 5
    run = lab.run(arm_scenario(lab, command), arm_rig(lab, light), "sim")
    assert np.abs(joint_signals(run, "velocity")[-50:]).max() < 0.01
    assert joint_signals(run, "position")[-1] == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize("form", ["sim", "lockstep", pytest.param("emulated", marks=pytest.mark.realtime)])
def test_a_diverged_simulation_aborts_with_its_cause_and_writes_no_log(lab, form, monkeypatch):
    monkeypatch.chdir(lab.folder)
    model = ARM.replace('timestep="0.002"', 'timestep="0.002" gravity="0 0 -1e13"')
    run = lab.run(arm_scenario(lab), arm_rig(lab, model), form)
    assert (run.verdict, run.reason_codes[0], run.result["stop"]["confirmed"]) == ("aborted", "plant_failed", True)
    assert "diverged" in run.reasons[0]
    assert not list(lab.folder.glob("MUJOCO_LOG*"))


def test_a_fixed_base_holds_a_floating_robot_and_keeps_its_keyframes(lab):
    floating = ARM.replace("<worldbody>", '<worldbody><body name="base"><freejoint/><geom/>')
    floating = floating.replace("</worldbody>", "</body></worldbody>").replace('qpos="', 'qpos="0 0 0 1 0 0 0 ')
    positions = swing(lab, floating, plant={"base": "fixed"})
    assert positions == pytest.approx(free_swing(ARM, len(positions)), abs=1e-9)


def test_a_urdf_is_read_and_an_axis_may_name_its_joint(lab):
    inertia = '<inertia ixx="1e-3" iyy="1e-3" izz="1e-3" ixy="0" ixz="0" iyz="0"/>'
    urdf = f"""<robot name="pendulum"><link name="base"/>
      <link name="rod"><inertial><origin xyz="0.2 0 0"/><mass value="1"/>{inertia}</inertial></link>
      <joint name="rod/pivot" type="continuous"><parent link="base"/><child link="rod"/><axis xyz="0 1 0"/></joint>
    </robot>"""
    plant = {"kind": "mujoco", "model": str(lab.write("pendulum.urdf", urdf))}
    axes = {"shoulder": DRIVE | {"joint": "rod/pivot"}}
    rig = arm_rig(lab, axes=axes, groups={"arm": ["shoulder"]}, plant=plant | {"keyframe": None})
    run = lab.run(arm_scenario(lab, LIMP, "0.02 s"), rig, "sim")
    assert run["shoulder.velocity"][4] == pytest.approx(5 * PERIOD_S * 9.81 * 0.2 / (1e-3 + 0.2**2), rel=1e-3)


def test_the_run_folder_has_the_model_and_what_it_includes(lab):
    (lab.folder / "parts").mkdir()
    (lab.folder / "scenes").mkdir()
    lab.write("parts/arm.xml", ARM)
    scene = lab.write("scenes/scene.xml", '<mujoco><include file="../parts/arm.xml"/></mujoco>')
    run = lab.run(arm_scenario(lab, LIMP), arm_rig(lab, plant={"model": str(scene)}), "sim")
    (lab.folder / "parts" / "arm.xml").unlink()
    again = twinrig.run(run.path / "scenario.yaml", rig=run.path / "rig.yaml", form="sim", runs=lab.runs)
    assert np.array_equal(again["plant.tip[0]"], run["plant.tip[0]"])
    assert read_identities(again.path).plant_fingerprint == read_identities(run.path).plant_fingerprint


def test_an_edited_model_is_read_again_and_has_another_fingerprint(lab):
    rig, scenario = arm_rig(lab), arm_scenario(lab, LIMP)
    before = lab.run(scenario, rig, "sim")
    next(lab.folder.glob("arm*.xml")).write_text(ARM.replace('mass="0.6"', 'mass="0.9"'))
    after = lab.run(scenario, rig, "sim")
    assert read_identities(after.path).plant_fingerprint != read_identities(before.path).plant_fingerprint
    assert after["elbow.position"][-1] != before["elbow.position"][-1]


def test_a_batch_gives_each_episode_its_own_model(lab):
    checks = [{"name": "lifted", "finally": "plant.tip[2] > 0.7 m"}]
    graph = lab.prepare(arm_scenario(lab, checks=checks), arm_rig(lab), "sim").graph
    policy = {"kind": "profile", "axis": "elbow", "command": "torque", "points": [["0 s", "0.5 N*m"]]}
    scenario = lab.prepare(lab.scenario(policy=policy, checks=checks), graph.rig.document.path, "sim").graph.scenario
    inertia = SweptParameter("axes.arm.twin.inertia", "kg*m^2", 0.01, 0.05, 0.2, "test")
    simulator = Simulator(SimulationJob(scenario.document, graph.rig.document, (inertia,)))
    values = np.linspace(0.01, 0.2, 7)[:, None]
    margins = simulator.run(values, np.arange(7.0))["check.lifted"]
    assert (simulator.sequential_reason, len(set(margins))) == ("", 7)
    assert margins[5] == pytest.approx(simulator.run_in_full(values[5], 5)["check.lifted"][0], abs=1e-9)


def test_a_damped_robot_sinks_and_all_its_drives_are_then_disabled_together(lab):
    live = lab.start(arm_scenario(lab), arm_rig(lab))
    run = live.wait()
    enabled = np.array([while_stopping(run, f"{name}.sent.enabled") for name in ("shoulder", "elbow")])
    assert np.array_equal(*enabled) and enabled[0, 0] and not enabled[0, -1]
    damped = slice(1, int(enabled[0].sum()))
    assert while_stopping(run, "shoulder.sent.kd")[damped] == pytest.approx(1, abs=0.002)
    assert not while_stopping(run, "shoulder.sent.kp")[damped].any()
    assert abs(while_stopping(run, "shoulder.position")[damped][-1]) < 0.15  # it hangs before it loses power
    assert (run.verdict, live.emulator("firmware.enabled", "elbow")) == ("pass", 0)


@pytest.mark.parametrize("form", ["sim", "lockstep"])
def test_a_held_robot_stays_up_until_all_its_drives_are_disabled_together(lab, form):
    drive = {"stop": {"method": "hold"}, "kp": "80 N*m/rad", "kd": "2 N*m*s/rad"}
    run = lab.run(arm_scenario(lab), arm_rig(lab, drive=drive), form)
    enabled = np.array([while_stopping(run, f"{name}.sent.enabled") for name in ("shoulder", "elbow")])
    assert np.array_equal(*enabled) and 0.25 - PERIOD_S <= enabled[0].sum() * PERIOD_S < 1
    assert while_stopping(run, "shoulder.position")[enabled[0] == 1].min() > run["shoulder.position"][-1] - 0.1
    assert run.verdict == "pass", run.reasons


def test_a_joint_that_falls_beyond_its_speed_limit_while_damped_aborts_the_run(lab):
    drive = {"limits": DRIVE["limits"] | {"velocity": "3 rad/s"}, "stop": {"method": "damp", "kd": "0.3 N*m*s/rad"}}
    command = {"arm.position": "1.5 rad", "arm.kp": "60 N*m/rad", "arm.kd": "3 N*m*s/rad"}
    run = lab.run(arm_scenario(lab, command, start={"pose": {"arm": "1.5 rad"}}), arm_rig(lab, drive=drive))
    assert run.verdict == "aborted"
    assert "exceeded its limit of 3 rad/s while it was damped" in run.reasons[0]


def test_a_damped_axis_brakes_before_its_position_limit(lab):
    drive = DRIVE | {"node": 1, "twin": {"inertia": "0.05 kg*m^2"}, "stop": {"method": "damp", "kd": "0.1 N*m*s/rad"}}
    drive["limits"] = DRIVE["limits"] | {"position": ["-2 rad", "2 rad"]}
    rig = arm_rig(lab, axes={"shoulder": drive}, groups={"arm": ["shoulder"]})
    rig.write_text(json.dumps({key: value for key, value in json.loads(rig.read_text()).items() if key != "plant"}))
    run = lab.run(arm_scenario(lab, {"arm.velocity": "5 rad/s"}, "0.38 s"), rig)
    positions, speeds = (while_stopping(run, f"shoulder.{field}") for field in ("position", "velocity"))
    assert speeds[0] > 4  # damping alone would let it run on for 2 rad
    assert positions.max() < 2.1


@pytest.mark.parametrize(
    ("floor", "friction", "is_refused"),
    [
        ('priority="1"', {"hand": 2}, True),
        ('priority="1"', {"floor": 0.1}, False),
        ("", {"hand": 0.1}, True),
        ("", {"floor": 0.1}, True),
        ("", {"hand": 2}, False),
        ("", {"hand": 0.1, "floor": 0.1}, False),
    ],
)
def test_a_friction_that_mujoco_would_ignore_is_refused(lab, floor, friction, is_refused):
    model = f"""<mujoco><worldbody><geom name="floor" type="plane" size="1 1 1" {floor}/>
      <body pos="0 0 1"><joint name="shoulder"/><joint name="elbow" axis="1 0 0"/><geom name="hand" size="0.1"/></body>
    </worldbody></mujoco>"""
    rig = arm_rig(lab, model, plant={"keyframe": None, "friction": friction})
    with pytest.raises(FileError, match="has no effect against") if is_refused else contextlib.nullcontext():
        assert lab.prepare(arm_scenario(lab), rig)


def test_a_joint_whose_drive_fails_is_disabled_while_the_other_damps(lab):
    live = lab.start(arm_scenario(lab), arm_rig(lab)).until(0.5)
    live.override("injected_fault", 1, "elbow")
    run = live.wait()
    assert (run.verdict, run.result["stop"]["confirmed"]) == ("aborted", True)
    assert not while_stopping(run, "elbow.sent.enabled")[5:].any()
    assert while_stopping(run, "shoulder.sent.enabled")[:100].all()


def test_the_watchdogs_of_all_joints_are_tested_in_the_same_tick(lab):
    links = {"can0": {"interface": "slcan", "bitrate": 1000000}, "can1": {"interface": "slcan", "bitrate": 1000000}}
    other = {key: value for key, value in DRIVE.items() if key != "model"} | {"driver": "robstride", "model": "RS06"}
    rig = arm_rig(lab, links=links, axes={"shoulder": DRIVE, "elbow": other | {"link": "can1"}})
    live = lab.start(arm_scenario(lab), rig)
    ends_s = [live.session.instance[f"{name}:silent_until_s"] for name in ("shoulder", "elbow")]
    assert ends_s[0] == ends_s[1] > 0
    assert [live.emulator("firmware.watchdog_trips", name) for name in ("shoulder", "elbow")] == [1, 1]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"plant": {"keyframe": "bend"}}, "plant.keyframe names bend, which is not a keyframe of the model. Did you"),
        ({"plant": {"masses": {"lowr": "1 kg"}}}, "plant.masses.lowr names lowr"),
        ({"plant": {"friction": {"floor": 1}}}, "not a colliding geom"),
        ({"model": ARM.replace('name="elbow"', 'name="knee"').replace('"elbow"', '"knee"')}, "axes.elbow drives elbow"),
        ({"model": ARM.replace("<geom/>", "<gem/>")}, "plant.model cannot be loaded by MuJoCo"),
        ({"model": ARM[:200]}, "plant.model cannot be loaded by MuJoCo"),
        ({"model": ARM.replace('<framepos name="tip"', '<framepos name="qpos"')}, "plant.qpos is taken"),
        ({"drive": {"joint": "elbow"}}, "axes.elbow drives elbow, as shoulder does"),
        ({"drive": {"origin": "start"}}, "axes.shoulder.origin is start"),
        ({"drive": {"twin": {"gravity_torque": "1 N*m"}}}, "twin.gravity_torque cannot be used on a joint"),
        ({"drive": {"emulator": {"end_stops": ["0 rad", "1 rad"]}}}, "emulator.end_stops cannot be used on a joint"),
        ({"drive": {"stop": {"method": "damp"}}}, "stop.kd is missing"),
        ({"drive": {"stop": {"method": "damp", "kd": "6 N*m*s/rad"}}}, "allows at most 5"),
        ({"groups": {"arm": ["shoulder", "elbo"]}}, "groups.arm[1] is elbo, which is not an axis"),
        ({"groups": {"arm": ["elbow", "elbow"]}}, "listed twice"),
        ({"groups": {"elbow": ["elbow"]}}, "has a name that signals already use"),
    ],
)
def test_a_rig_that_does_not_fit_its_plant_is_refused(lab, keys, words):
    with pytest.raises(FileError, match=r"\.rig\.yaml:\d+: ") as caught:
        lab.prepare(arm_scenario(lab), arm_rig(lab, **keys))
    assert words in str(caught.value)


def test_sim_refuses_a_torque_limit_that_the_motor_cannot_reach(lab):
    rig = arm_rig(lab, drive={"driver": "robstride", "model": "RS02"})
    with pytest.raises(FileError, match="torques only up to 17 N"):
        lab.prepare(arm_scenario(lab), rig, "sim")


@pytest.mark.parametrize(("instance", "verdict"), [("plant.twin", "aborted"), ("shadow.estimate.plant", "pass")])
def test_a_failed_prediction_aborts_the_run_but_a_shadows_failure_does_not(lab, instance, verdict):
    hold = {"kind": "profile", "axis": "shoulder", "command": "torque", "step": {"to": "1 N*m"}}
    scenario = lab.scenario(policy=hold, shadow=hold, checks=[{"name": "slow", "always": "arm.velocity < 25 rad/s"}])
    live = lab.start(scenario, arm_rig(lab)).until(0.2)
    live.session.instance[f"{instance}:failure"] = PlantFailure.UNSTABLE
    run = live.wait()
    assert run.verdict == verdict, run.reasons
    if verdict == "pass":
        assert "the simulation of the plant" in [check.name for check in run.evaluation.shadow.would_be_violations]
