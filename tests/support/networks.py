"""Small ONNX models, and a robot of three joints for them to drive."""

import numpy as np
import pytest

from twinrig.runner.options import Options, prepare
from twinrig.util.errors import FileError

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
node = onnx.helper.make_node

JOINTS = ["hip", "knee", "ankle"]
HOME = [0.1, 0.2, -0.3]
MODEL = """<mujoco>
  <compiler angle="radian"/>
  <option gravity="0 0 0"/>
  <default>
    <joint armature="0.02"/>
    <geom type="capsule" size="0.02" fromto="0 0 0 0 0 -0.2" mass="0.5" contype="0"/>
  </default>
  <worldbody><body name="trunk"><freejoint/><geom/><site name="imu"/>
    <body pos="0 0 -0.2"><joint name="hip" axis="1 0 0"/><geom/>
      <body pos="0 0 -0.2"><joint name="knee" axis="0 1 0"/><geom/>
        <body pos="0 0 -0.2"><joint name="ankle" axis="1 1 0"/><geom/></body></body></body></body>
  </worldbody>
  <sensor>
    <gyro name="gyro" site="imu"/><velocimeter name="speed" site="imu"/>
    <framequat name="orientation" objtype="site" objname="imu"/>
  </sensor>
  <keyframe><key name="home" qpos="0 0 1 0.8 0.2 -0.4 0.4 0.1 0.2 -0.3"/></keyframe>
</mujoco>"""
RIG = """version: 1
name: leg
plant: {kind: mujoco, model: ./leg.xml, keyframe: home}
links: {can0: {interface: slcan, bitrate: 1000000}}
axes:
  hip: &drive {driver: damiao, model: "8009", link: can0, node: 1, watchdog: 200 ms,
               limits: {velocity: 40 rad/s, torque: 30 N*m}}
  knee: {<<: *drive, node: 2}
  ankle: {<<: *drive, node: 3}
groups: {leg: [hip, knee, ankle], motors: [knee, ankle, hip], pair: [hip, knee]}
"""


def save_model(path, nodes, constants, inputs, outputs, opset=17, metadata=None):
    """`inputs` and `outputs` map names to shapes. Constants of floats are stored with 32 bits."""
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    stored = [
        onnx.numpy_helper.from_array(a.astype(np.float32) if a.dtype == float else a, name)
        for name, a in arrays.items()
    ]
    ports = (
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in side.items()]
        for side in (inputs, outputs)
    )
    graph = onnx.helper.make_graph(nodes, "test", *ports, stored)
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", opset)])
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def save_network(lab, size, metadata=None, outputs=3):
    """Save a seeded network of one layer as net.onnx, and return it as a function."""
    rng = np.random.default_rng(size)
    weights, bias = rng.normal(0, 0.1, (size, outputs)), rng.normal(0, 0.5, outputs)
    nodes = [node("Gemm", ["obs", "w", "b"], ["sum"]), node("Tanh", ["sum"], ["act"])]
    shapes = {"obs": ["batch", size]}, {"act": ["batch", outputs]}
    save_model(lab.folder / "net.onnx", nodes, {"w": weights, "b": bias}, *shapes, metadata=metadata)
    return lambda observation: np.tanh(observation @ weights + bias)


def leg_files(lab, policy, **keys):
    """Write a scenario of 0.2 s with this ONNX policy, and the rig. Return their paths."""
    pytest.importorskip("mujoco")
    lab.write("leg.xml", MODEL)
    policy = {key: one for key, one in {"kind": "onnx", "model": "net.onnx", **policy}.items() if one is not None}
    usual = {"duration": "0.2 s", "checks": [{"name": "slow", "always": "abs(leg.velocity) < 30 rad/s"}]}
    usual["inputs"] = {"forward": {"step": {"to": "2 m/s", "at": "0.1 s"}}}
    return lab.scenario(policy=policy, **usual | keys), str(lab.write("leg.rig.yaml", RIG))


def run_leg(lab, policy, **keys):
    return lab.run(*leg_files(lab, policy, **keys), "sim")


def policy_on_leg(lab, policy):
    scenario, rig = leg_files(lab, policy)
    return next(part for part in prepare(scenario, Options(rig, "sim")).binding.components if part.key == "policy")


def refusal_on_leg(lab, policy):
    with pytest.raises(FileError) as caught:
        policy_on_leg(lab, policy)
    return str(caught.value)


def columns(run, pattern, names=JOINTS):
    """Return a column for each name, which replaces the braces in the pattern."""
    return np.column_stack([run[pattern.format(name)] for name in names])


def answer_rows(run):
    return np.flatnonzero(np.diff(run["policy.answers"], prepend=0))


def stacked(steps, history):
    """Put before each row the earlier ones, oldest first. The first row stands in for those before it."""
    return np.hstack([steps[np.maximum(np.arange(len(steps)) - age, 0)] for age in range(history - 1, -1, -1)])
