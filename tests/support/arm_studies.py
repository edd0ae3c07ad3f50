"""A two-joint arm in MuJoCo with an ONNX policy, and short studies of it."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from twinrig.studies.study import load_study

MODEL = """<mujoco>
  <compiler angle="radian"/>
  <default>
    <joint axis="0 1 0" armature="0.02" damping="0.1" frictionloss="0.1"/>
    <geom type="capsule" size="0.02" fromto="0 0 0 0 0 -0.25" mass="0.6"/>
  </default>
  <include file="links.xml"/>
  <sensor><framepos name="tip" objtype="site" objname="tip"/></sensor>
  <keyframe><key name="bent" qpos="0.3 0.6"/></keyframe>
</mujoco>
"""
LINKS = """<mujoco><worldbody>
  <body name="upper" pos="0 0 1">
    <joint name="shoulder"/> <geom/>
    <body name="lower" pos="0 0 -0.25">
      <joint name="elbow"/> <geom name="forearm"/> <site name="tip" pos="0 0 -0.25"/>
    </body>
  </body>
</worldbody></mujoco>
"""
DRIVE = {
    "driver": "damiao",
    "model": "8009",
    "link": "can0",
    "watchdog": "200 ms",
    "limits": {"velocity": "20 rad/s", "torque": "20 N*m"},
    "stop": {"method": "damp", "kd": "1 N*m*s/rad"},
}
RIG = {
    "version": 1,
    "name": "arm",
    "plant": {"kind": "mujoco", "model": "./arm.xml", "keyframe": "bent"},
    "links": {"can0": {"interface": "slcan", "bitrate": 1000000}},
    "axes": {"shoulder": DRIVE | {"node": 1}, "elbow": DRIVE | {"node": 2}},
    "groups": {"arm": ["shoulder", "elbow"]},
}
POLICY = {
    "kind": "onnx",
    "model": "./lift.onnx",
    "rate": "100 Hz",
    "observation": [{"signal": "arm.seen.position", "offset": "bent"}, {"values": ["inputs.lift"]}],
    "action": {
        "signal": "arm.command.position",
        "offset": "bent",
        "scale": "1 rad",
        "kp": "30 N*m/rad",
        "kd": "1.5 N*m*s/rad",
    },
}
SCENARIO = {
    "version": 1,
    "name": "lift",
    "rate": "500 Hz",
    "duration": "0.5 s",
    "inputs": {"lift": {"step": {"to": "0.2 rad", "at": "0.05 s"}}},
    "policy": POLICY,
    "faults": [{"kind": "delay", "axis": "arm", "direction": "command", "delay": "4 ms"}],
    "checks": [{"name": "raised", "finally": "shoulder.position > 0.4 rad"}],
}
STUDY = {
    "version": 1,
    "name": "lift",
    "scenario": "lift.scenario.yaml",
    "rig": "arm.rig.yaml",
    "envelope": {"variables": {"plant.masses.lower": ["0.4 kg", "1 kg"]}},
    "accept": {"violation_probability": 0.1},
    "effort": {"draws": 64, "rare": 0, "most": 64},
}


def write_network(path, feedback=-0.1):
    """Write a network whose action for each joint is the wanted lift, plus `feedback` times the joint's own."""
    weights = np.array([[feedback, 0], [0, feedback], [1, 1]], np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["observation", "weights"], ["action"])],
        "lift",
        [helper.make_tensor_value_info("observation", TensorProto.FLOAT, [1, 3])],
        [helper.make_tensor_value_info("action", TensorProto.FLOAT, [1, 2])],
        [numpy_helper.from_array(weights, "weights")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def write_arm(folder, rig=None, scenario=None, **study):
    """Write the arm's files, with changes to the top-level keys of each. Return the study's path."""
    (folder / "arm.xml").write_text(MODEL)
    (folder / "links.xml").write_text(LINKS)
    write_network(folder / "lift.onnx")
    (folder / "arm.rig.yaml").write_text(json.dumps(RIG | (rig or {}), indent=1))
    (folder / "lift.scenario.yaml").write_text(json.dumps(SCENARIO | (scenario or {}), indent=1))
    (folder / "lift.study.yaml").write_text(json.dumps(STUDY | study, indent=1))
    return folder / "lift.study.yaml"


def arm_study(folder, variables=None, **keys):
    envelope = {} if variables is None else {"envelope": {"variables": variables}}
    return load_study(write_arm(folder, **keys | envelope))
