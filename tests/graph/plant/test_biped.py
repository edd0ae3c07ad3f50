"""A biped whose ONNX policy has a gait phase and a gain for each joint moves as it does in a plain MuJoCo loop."""

import json

import mujoco
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

JOINTS = [f"{side}_{joint}" for side in ("left", "right") for joint in ("hip", "knee", "ankle")]
KP, KD = [14.0, 20.0, 8.0, 18.0, 12.0, 10.0], [0.3, 0.5, 0.2, 0.6, 0.4, 0.25]
HOME_RAD = [-0.3, 0.6, -0.3] * 2
GAIT_HZ, SCALE_RAD, TICKS, TICKS_PER_ACTION, TICK_S = 1.5, 0.15, 1000, 10, 0.002
TOLERANCE_RAD = 0.003
OBSERVED = 3 + 3 + 6 + 6 + 4
_LEG = """
<body pos="0 {y} 0">
  <joint name="{side}_hip"/> <geom class="link"/>
  <body pos="0 0 -0.1">
    <joint name="{side}_knee"/> <geom class="link"/>
    <body pos="0 0 -0.1">
      <joint name="{side}_ankle"/> <geom type="box" size="0.08 0.05 0.01" mass="0.1" contype="1"/>
    </body>
  </body>
</body>"""
# Its feet are large, so that it shuffles forward without having to balance.
MODEL = f"""
<mujoco>
  <compiler angle="radian"/>
  <option timestep="{TICK_S}" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0" armature="0.005" damping="0.05"/> <geom contype="0" conaffinity="0"/>
    <default class="link"><geom type="capsule" size="0.01" fromto="0 0 0 0 0 -0.1" mass="0.1"/></default>
  </default>
  <worldbody>
    <geom type="plane" size="0 0 1" conaffinity="1"/>
    <body name="torso">
      <freejoint/> <geom size="0.05" mass="1"/> <site name="imu"/>
      {_LEG.format(side="left", y=0.04)} {_LEG.format(side="right", y=-0.04)}
    </body>
  </worldbody>
  <actuator>{"".join(f'<position joint="{joint}"/>' for joint in JOINTS)}</actuator>
  <sensor><gyro name="gyro" site="imu"/> <framequat name="orientation" objtype="site" objname="imu"/></sensor>
  <keyframe><key name="home" qpos="0 0 0.201 1 0 0 0 {" ".join(map(str, HOME_RAD))}"/></keyframe>
</mujoco>"""


def network():
    """Each leg follows its own phase. Small random weights make every observed value count."""
    weights = np.random.default_rng(0).normal(0, 0.04, (OBSERVED, 6))
    for leg in range(2):
        weights[OBSERVED - 4 + leg, 3 * leg : 3 * leg + 3] += [0.6, 0.0, -0.6]  # the cosine swings the leg
        weights[OBSERVED - 2 + leg, 3 * leg : 3 * leg + 3] += [-0.25, 0.5, -0.25]  # the sine shortens it
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["obs", "weights"], ["sum"]), helper.make_node("Tanh", ["sum"], ["action"])],
        "gait",
        [helper.make_tensor_value_info("obs", TensorProto.FLOAT, [1, OBSERVED])],
        [helper.make_tensor_value_info("action", TensorProto.FLOAT, [1, 6])],
        [numpy_helper.from_array(weights.astype(np.float32), "weights")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def plain_loop(kp=KP, kd=KD, offsets_rad=(0, np.pi)):
    """Return qpos at each tick, with MuJoCo's own position actuators and ONNX Runtime."""
    model = mujoco.MjModel.from_xml_string(MODEL)
    model.actuator_gainprm[:, 0] = kp
    model.actuator_biasprm[:, 1:3] = -np.column_stack([kp, kd])
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    mujoco.mj_forward(model, data)
    session = onnxruntime.InferenceSession(network().SerializeToString(), providers=["CPUExecutionProvider"])
    action, rotation, poses = np.zeros(6), np.zeros(9), []
    for tick in range(TICKS):
        poses.append(data.qpos.copy())
        if tick % TICKS_PER_ACTION == 0:
            mujoco.mju_quat2Mat(rotation, data.sensor("orientation").data)
            phase = 2 * np.pi * GAIT_HZ * tick * TICK_S + np.array(offsets_rad)
            terms = data.sensor("gyro").data, -rotation[6:], data.qpos[7:] - HOME_RAD, action
            observed = np.hstack([*terms, np.cos(phase), np.sin(phase)]).astype(np.float32)
            action = session.run(None, {"obs": observed[None]})[0][0]
            data.ctrl = HOME_RAD + SCALE_RAD * action
        mujoco.mj_step(model, data)
    return np.array(poses)


def run_in_twinrig(lab, form):
    lab.write("biped.xml", MODEL)
    onnx.save(network(), lab.folder / "gait.onnx")
    drive = {"driver": "damiao", "model": "4310", "watchdog": "200 ms", "origin": "drive"}
    drive |= {"limits": {"velocity": "25 rad/s", "torque": "9 N*m"}, "stop": {"method": "hold"}}
    rig = {
        "version": 1,
        "name": "tiny-biped",
        "plant": {"kind": "mujoco", "model": "./biped.xml", "keyframe": "home"},
        "links": {side: {"interface": "slcan", "bitrate": 1000000} for side in ("left", "right")},
        "axes": {name: drive | {"link": name.split("_")[0], "node": n + 1} for n, name in enumerate(JOINTS)},
        "groups": {"legs": JOINTS},
    }
    policy = {
        "kind": "onnx",
        "model": "./gait.onnx",
        "rate": "50 Hz",
        "observation": [
            "plant.seen.gyro",
            {"projected_gravity": "plant.seen.orientation"},
            {"signal": "legs.seen.position", "offset": "home"},
            "last_action",
            {"phase": f"{GAIT_HZ} Hz", "offsets": ["0 deg", "180 deg"]},
        ],
        "action": {"signal": "legs.command.position", "offset": "home", "scale": SCALE_RAD, "kp": KP, "kd": KD},
    }
    checks = [{"name": "stays-up", "always": "plant.qpos[2] > 0.15"}]
    scenario = lab.scenario(policy=policy, checks=checks, duration=f"{TICKS * TICK_S} s")
    return lab.run(scenario, lab.write("biped.rig.yaml", json.dumps(rig)), form)


def joint_error_rad(poses, others):
    """The median over time, since a foot that lands a tick earlier makes a large difference for a moment."""
    return np.median(np.abs(poses - others)[:, 7:].mean(axis=1))


@pytest.mark.parametrize("form", ["sim", "lockstep"])
def test_a_gait_phase_and_a_gain_for_each_joint_need_only_files(lab, form):
    run = run_in_twinrig(lab, form)
    assert run.reasons == []
    poses, expected = np.column_stack([run[f"plant.qpos[{n}]"] for n in range(13)]), plain_loop()
    assert joint_error_rad(poses, expected) < TOLERANCE_RAD
    assert abs(expected[-1, 0]) > 0.05
    assert poses[-1, 0] == pytest.approx(expected[-1, 0], rel=0.05)
    # The tolerance is narrow enough to show gains or phases in the wrong order.
    for mistake in ({"kp": KP[::-1]}, {"kd": KD[::-1]}, {"offsets_rad": (np.pi, 0)}):
        assert joint_error_rad(poses, plain_loop(**mistake)) > 2 * TOLERANCE_RAD
