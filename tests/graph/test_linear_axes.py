"""Linear axes: alone, on a plant's slide joint, and in a group with a rotary axis."""

import json
import math

import numpy as np
import pytest
import yaml

import twinrig
from support.cli import twinrig as command
from twinrig.runner.options import Options, prepare
from twinrig.schema.rig import load_rig
from twinrig.tools.monitor.jog import jog_graph
from twinrig.util.errors import FileError

LEAD_M, MASS_KG = 0.04, 5.0
RADIUS_M = LEAD_M / math.tau
ON_BUS = {"link": "can0", "node": 1, "watchdog": "100 ms", "lead": "40 mm"}
DRIVES = {
    "damiao": {"driver": "damiao", "model": "4310", **ON_BUS},
    "odrive": {
        "driver": "odrive",
        "firmware": "0.6",
        "torque_constant": "0.04 N*m/A",
        "gear_ratio": 2,
        "direction": "reverse",
        **ON_BUS,
    },
}
LIMITS = {"velocity": "150 mm/s", "torque": "60 N"}
FORMS = [("damiao", "sim"), ("damiao", "lockstep"), ("odrive", "sim"), ("odrive", "lockstep")]
GRIPPER = """
<mujoco>
  <compiler angle="radian"/>
  <option timestep="0.001"/>
  <worldbody>
    <body><joint name="wrist" axis="0 0 1" armature="0.02" damping="0.05"/><geom size="0.05" mass="1" contype="0"/>
      <body pos="0.1 0 0">
        <joint name="slide" type="slide" axis="1 0 0" armature="4" damping="20" stiffness="200"/>
        <geom size="0.02" mass="1" contype="0"/>
      </body>
    </body>
  </worldbody>
</mujoco>
"""
WRIST = {"driver": "damiao", "model": "4310", "link": "can0", "node": 2, "watchdog": "100 ms"}
WRIST["limits"] = {"velocity": "10 rad/s", "torque": "5 N*m"}
OWN_CODE = """
import twinrig

@twinrig.plant(
    reads={"torque": (("N*m", "N"), 2)}, writes={"position": (("rad", "m"), 2), "velocity": (("rad/s", "m/s"), 2)}
)
def masses(inputs, outputs, _p, _s, clock):
    for joint in range(2):
        outputs.velocity[joint] += inputs.torque[joint] / (5.0 if joint else 0.1) * clock.dt_s
        outputs.position[joint] += outputs.velocity[joint] * clock.dt_s

@twinrig.policy(writes={"torque": (("N*m", "N"), 2)}, connect={"torque": "hand.command.torque"})
def push(_i, outputs, _p, _s, _c):
    outputs.torque[0] = 0.2
    outputs.torque[1] = 1.0
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gripper.xml").write_text(GRIPPER)
    (tmp_path / "own.py").write_text(OWN_CODE)


def write(kind, keys):
    with open(path := f"test.{kind}.yaml", "w") as file:
        yaml.safe_dump(json.loads(json.dumps({"version": 1, "name": "test", **keys})), file, sort_keys=False)
    return path


def rig_of(axes, **keys):
    links = {"can0": {"interface": "slcan", "bitrate": 1000000}} if any("link" in one for one in axes.values()) else {}
    return write("rig", {"clock": "virtual", "links": links, "axes": axes, **keys})


def slide(driver="damiao", **keys):
    return rig_of({"slide": {**DRIVES[driver], "limits": LIMITS, "twin": {"inertia": f"{MASS_KG} kg"}, **keys}})


def gripper(drive, **keys):
    axes = {"wrist": WRIST, "slide": {**drive, "limits": LIMITS, **keys}}
    return rig_of(axes, plant={"kind": "mujoco", "model": "./gripper.xml"}, groups={"hand": ["wrist", "slide"]})


def scenario(**keys):
    usual = {"rate": "500 Hz", "checks": [{"name": "slow", "always": "abs(slide.velocity) < 150 mm/s"}]}
    return write("scenario", usual | ({} if "steps" in keys else {"duration": "0.5 s"}) | keys)


def constant(field, value):
    return {"kind": "profile", "axis": "slide", "command": field, "points": [["0 s", value]]}


def step(commands, duration="0.5 s"):
    return [{"name": "move", "duration": duration, "command": commands}]


def passing(scenario_file, rig, form):
    run = twinrig.run(scenario_file, rig, form=form)
    assert run.verdict == "pass", run.result
    return run


@pytest.mark.parametrize(("driver", "form"), FORMS)
def test_a_force_accelerates_the_mass(driver, form):
    run = passing(scenario(policy=constant("torque", "8 N")), slide(driver, twin={"inertia": "40 kg"}), form)
    time_s, position = run.signals["time"], run.signals["slide.position"]
    assert 2 * np.polyfit(time_s, position, 2)[0] == pytest.approx(8 / 40, rel=0.06)  # Damiao's step is 0.77 N
    names = ("position", "seen.velocity", "torque", "command.torque", "sent.position")
    assert [run.record.plan.signals[f"slide.{name}"] for name in names] == ["m", "m/s", "N", "N", "m"]


@pytest.mark.parametrize("driver", DRIVES)
def test_it_moves_as_the_same_machine_described_at_its_shaft(driver):
    """This covers every default: encoder, cogging, friction, loop gains and the stop."""
    twin = {"inertia": f"{MASS_KG * 8} kg", "coulomb_friction": "4 N"}
    linear = passing(scenario(policy=constant("velocity", "50 mm/s")), slide(driver, twin=twin), "lockstep")
    rotary_keys = {
        "limits": {"velocity": f"{0.15 / RADIUS_M} rad/s", "torque": f"{60 * RADIUS_M} N*m"},
        "twin": {"inertia": f"{MASS_KG * 8 * RADIUS_M**2} kg*m^2", "coulomb_friction": f"{4 * RADIUS_M} N*m"},
    }
    rig = rig_of({"slide": {key: value for key, value in DRIVES[driver].items() if key != "lead"} | rotary_keys})
    checks = [{"name": "moves", "finally": "slide.velocity > 1 rad/s"}]
    rotary = passing(scenario(policy=constant("velocity", f"{0.05 / RADIUS_M} rad/s"), checks=checks), rig, "lockstep")
    assert linear.signals["slide.position"] == pytest.approx(RADIUS_M * rotary.signals["slide.position"], abs=1e-6)
    assert linear.signals["slide.torque"] == pytest.approx(rotary.signals["slide.torque"] / RADIUS_M, abs=0.05)
    assert "lead" not in json.loads((rotary.path / "identities.json").read_text())["axes"]["slide"]


@pytest.mark.parametrize("lead", ["40 mm", "40 mm/turn"])
@pytest.mark.parametrize("form", ["sim", None])
def test_defaults_apply_at_the_output_shaft(lead, form):
    stop = {"park": {"position": "0 mm", "velocity": "10 mm/s"}}
    axis = load_rig(slide(lead=lead, stop=stop), form).axes["slide"]
    assert axis.as_written.ratio == pytest.approx(1 / RADIUS_M)
    assert (axis.stop.rest_velocity, axis.stop.park.tolerance) == pytest.approx((0.5 * RADIUS_M, 0.05 * RADIUS_M))
    assert (axis.limits.max_kp, axis.limits.max_kd) == pytest.approx((6000 / RADIUS_M, 60 / RADIUS_M))


@pytest.mark.parametrize(("driver", "form"), [*FORMS[1:], ("direct", "sim")])
def test_a_slide_joint_moves_as_in_plain_mujoco(driver, form):
    mujoco = pytest.importorskip("mujoco")
    commands = {"slide.torque": "4 N", "wrist.torque": "0.1 N*m"}
    run = passing(scenario(steps=step(commands)), gripper(DRIVES.get(driver, {"driver": "direct"})), form)
    model = mujoco.MjModel.from_xml_string(GRIPPER)
    data = mujoco.MjData(model)
    data.qfrc_applied[:] = [run.signals[f"{axis}.sent.torque"][100] for axis in ("wrist", "slide")]
    mujoco.mj_step(model, data, round(run.signals["time"][-1] / model.opt.timestep))
    assert data.qfrc_applied == pytest.approx([0.1, 4], rel=0.1)
    assert [run.signals[f"{axis}.position"][-1] for axis in ("wrist", "slide")] == pytest.approx(data.qpos, rel=0.03)


@pytest.mark.parametrize("form", ["sim", "lockstep"])
def test_a_mixed_group_starts_in_its_pose_and_holds_it(form):
    pytest.importorskip("mujoco")
    start = {"pose": {"hand": ["0.2 rad", "10 mm"]}, "within": "1 s"}
    start |= {"kp": ["10 N*m/rad", "20000 N/m"], "kd": ["1 N*m*s/rad", "500 N*s/m"]}
    commands = {"hand.position": "0.2 rad", "hand.kp": "10 N*m/rad", "hand.kd": "1 N*m*s/rad"}
    commands |= {"slide.position": "10 mm", "slide.kp": "20 N/mm", "slide.kd": "500 N*s/m"}
    rig = gripper(DRIVES["damiao"], stop={"method": "damp", "kd": "500 N*s/m"})
    run = passing(scenario(start=start, steps=step(commands)), rig, form)
    assert run.signals["slide.position"][[0, -1]] == pytest.approx(0.01, abs=2e-4)
    assert run.signals["wrist.position"][-1] == pytest.approx(0.2, abs=0.01)
    with pytest.raises(FileError, match=r"start\.kp has no value for slide, which is linear"):
        prepare(scenario(start=start | {"kp": "10 N*m/rad"}, steps=step(commands)), Options(rig, form))


def test_a_compiled_plant_and_an_array_port_mix_both_kinds():
    axes = {
        "wrist": {"driver": "direct", "limits": WRIST["limits"], "twin": {"inertia": "0.05 kg*m^2"}},
        "slide": {"driver": "direct", "limits": LIMITS, "twin": {"inertia": "2 kg"}},
    }
    rig = rig_of(axes, plant={"kind": "./own.py:masses"}, groups={"hand": ["wrist", "slide"]})
    run = passing(scenario(policy={"kind": "./own.py:push"}), rig, "sim")
    assert [run.signals[f"{axis}.velocity"][-1] for axis in axes] == pytest.approx([1.0, 0.1], rel=0.02)


def test_a_network_commands_a_mixed_group():
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("mujoco")
    ports = ([onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 2])] for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Tanh", ["x"], ["y"])], "net", *ports)
    onnx.save(onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 17)]), "net.onnx")
    action = {"signal": "hand.command.position", "offset": ["0.1 rad", "2 mm"], "scale": ["0.01 rad", "0.1 mm"]}
    action |= {"kp": ["10 N*m/rad", "5 N/mm"], "kd": ["1 N*m*s/rad", "300 N*s/m"]}
    observation = [{"signal": "hand.seen.position", "offset": ["0.1 rad", "2 mm"]}]
    policy = {"kind": "onnx", "rate": "100 Hz", "model": "./net.onnx", "observation": observation, "action": action}
    run = passing(scenario(policy=policy), gripper({"driver": "direct"}), "sim")
    assert run.signals["slide.position"][-1] == pytest.approx(0.002 * 5000 / 5200, rel=0.01)


def test_a_pid_works_through_faults_in_linear_units():
    policy = {"kind": "pid", "axis": "slide", "controls": "position", "setpoint": "5 mm"}
    policy |= {"kp": "2 N/mm", "kd": "200 N*s/m", "limit": "20 N"}
    faults = [
        {"kind": "bias", "signal": "slide.position", "offset": "1 mm"},
        {"kind": "saturation", "torque": "4 N"},
        {"kind": "rate_limit", "rate": "1000 N/s"},
    ]
    run = passing(scenario(policy=policy, faults=faults, duration="1 s"), slide(), "sim")
    assert run.signals["slide.position"][-1] == pytest.approx(0.004, rel=0.01)
    assert run.signals["slide.torque"].max() == pytest.approx(4)
    assert command("lint", "test.scenario.yaml").exit_code == 0


def test_a_test_commands_in_linear_units(lab):
    manual = scenario(policy={"kind": "manual", "axis": "slide", "command": "velocity"})
    live = lab.start(manual, slide("odrive"), form="sim")
    live.command("30 mm/s")
    assert live.wait().signals["slide.velocity"][-1] == pytest.approx(0.03, rel=0.03)


def test_an_overspeed_is_reported_in_the_unit_of_the_limit():
    rig = slide(twin={"inertia": "5 kg", "coulomb_friction": "2 N"})
    run = twinrig.run(scenario(policy=constant("torque", "20 N")), rig, form="lockstep")
    assert run.verdict == "aborted"
    assert "beyond the rig's limit of 150 mm/s" in json.dumps(run.result)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"limits": LIMITS | {"torque": "1 N*m"}}, r"limits\.torque is 1 N\*m.* linear\. Write it in N\."),
        ({"stop": {"rest_velocity": "1 rad/s"}}, r"rest_velocity .* Write it in m/s"),
        ({"twin": {"inertia": "1 kg*m^2"}}, r"twin\.inertia .* Write it in kg\."),
        ({"twin": {"inertia": "1 kg", "gravity_torque": "1 N"}}, "Give its weight as `offset`"),
        ({"emulator": {"backlash": "1 deg"}}, r"emulator\.backlash .* Write it in m\."),
        ({"kp": "1 N*m/rad"}, r"slide\.kp .* Write it in N/m"),
        ({"lead": "0 mm"}, r"slide\.lead is 0 mm; it must be more than 0"),
        ({"lead": "1 rad"}, r"slide\.lead is 1 rad"),
    ],
)
def test_a_linear_axis_refuses_rotary_keys(keys, message):
    with pytest.raises(FileError, match=rf"test\.rig\.yaml:\d+: .*{message}"):
        prepare(scenario(policy=constant("torque", "1 N")), Options(slide(**keys), "lockstep"))


@pytest.mark.parametrize(
    "keys",
    [
        {"policy": constant("torque", "1 N*m")},
        {"steps": step({"slide.velocity": "1 rad/s"})},
        {"steps": step({"slide.position": {"step": {"by": "1 rad"}}})},
        {"faults": [{"kind": "noise", "deviation": "1 rad/s"}]},
        {"faults": [{"kind": "saturation", "torque": "1 N*m"}]},
        {"faults": [{"kind": "dead_zone", "width": "1 N*m"}]},
        {"start": {"pose": {"slide": "1 mm"}, "tolerance": "1 deg"}},
    ],
)
def test_a_scenario_in_rotary_units_is_refused(keys):
    policy = {} if "steps" in keys else {"policy": constant("torque", "1 N")}
    with pytest.raises(FileError, match=r"test\.scenario\.yaml:\d+: .* in (N|m|m/s)\b[ .,]"):
        prepare(scenario(**policy | keys), Options(slide(), "sim"))


@pytest.mark.parametrize(
    "keys",
    [
        {"steps": step({"wheel.velocity": "1 m/s"})},
        {"faults": [{"kind": "bias", "offset": "1 m/s"}]},
        {"faults": [{"kind": "saturation", "torque": "1 N"}]},
        {"faults": [{"kind": "rate_limit", "rate": "1 m/s^2"}]},
    ],
)
def test_a_rotary_axis_refuses_linear_units(keys):
    checks = [{"name": "slow", "always": "wheel.velocity < 9 rad/s"}]
    with pytest.raises(FileError, match="but wheel is rotary"):
        prepare(scenario(**{"steps": step({"wheel.velocity": "1 rad/s"}), "checks": checks} | keys), Options("sim"))


def test_an_axis_must_move_as_its_joint_does():
    pytest.importorskip("mujoco")
    with pytest.raises(FileError, match=r"slide\.lead is missing, and a motor on the linear joint slide needs it"):
        load_rig(gripper({key: value for key, value in DRIVES["damiao"].items() if key != "lead"}))
    with pytest.raises(FileError, match=r"wrist\.lead makes the axis linear, but its joint wrist is rotary"):
        load_rig(gripper(DRIVES["damiao"]), overrides=["axes.wrist.lead=10 mm"])


def test_commands_for_rotary_axes_refuse_a_linear_one():
    result = command("measure", slide(), "--as", "lockstep")
    assert result.exit_code != 0
    assert "slide is linear" in result.output
    with pytest.raises(FileError, match="it is linear"):
        jog_graph(load_rig(slide(), "sim"), "slide")


@pytest.mark.slow
def test_calibration_finds_the_mass_and_a_rig_takes_the_posterior():
    sine = {"amplitude": "30 N", "frequency": "1.5 Hz"}
    shaking = scenario(policy={"kind": "profile", "axis": "slide", "command": "torque", "sine": sine}, duration="2 s")
    run = passing(shaking, slide("odrive", twin={"inertia": "80 kg"}), "lockstep")
    twin = write("twin", {"model": {"kind": "rigid", "motion": "linear"}, "priors": {"inertia": ["20 kg", "200 kg"]}})
    result = command("calibrate", twin, run.path, "--out", "fit.posterior.json")
    assert result.exit_code == 0, result.output
    rig = slide("odrive", twin={"posterior": "./fit.posterior.json"})
    assert load_rig(rig).twins["slide"].inertia == pytest.approx(80, rel=0.03)
    assert passing(shaking, rig, "lockstep").record.plan.signals["slide.twin.position"] == "m"


def test_a_bench_joint_is_coupled_to_the_plant_in_linear_units():
    pytest.importorskip("mujoco")
    axes = {"wrist": {"driver": "direct", "limits": WRIST["limits"]}}
    axes["slide"] = {**DRIVES["odrive"], "limits": LIMITS, "twin": {"inertia": "4 kg", "coulomb_friction": "0.1 N"}}
    plant = {"kind": "mujoco", "model": "./gripper.xml", "coupling": {"tolerance": "20 mm"}}
    pushing = scenario(steps=step({"slide.torque": "2 N", "wrist.torque": "0 N*m"}, "2 s"))
    run = passing(pushing, rig_of(axes, plant=plant), "lockstep")
    assert run.signals["slide.plant.load"][-1] == pytest.approx(-2, rel=0.15)
    assert [run.record.plan.signals[f"slide.plant.{name}"] for name in ("load", "slip")] == ["N", "m"]
