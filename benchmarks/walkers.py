"""The robots that the benchmarks time: generated ones with any number of legs, and the Go1 if its data is there."""

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.workbench import ROOT, Workbench

_LEG = """<body pos="{x:.3f} {y:.3f} 0" euler="0 0 {angle:.4f}">
  <joint name="hip{n}" axis="0 0 1"/><geom fromto="0 0 0 0.05 0 0"/>
  <body pos="0.05 0 0"><joint name="thigh{n}"/><geom fromto="0 0 0 0.14 0 0"/>
    <body pos="0.14 0 0"><joint name="knee{n}"/><geom fromto="0 0 0 0 0 -0.2"/>
      <geom type="sphere" size="0.025" pos="0 0 -0.2" conaffinity="1"/></body></body></body>"""
_WALKER = """<mujoco><compiler angle="radian"/><option timestep="0.002" integrator="implicitfast"/>
<default><joint axis="0 1 0" armature="0.01" damping="0.2" frictionloss="0.1" range="-1 1"/>
  <geom type="capsule" size="0.02" contype="0" conaffinity="0"/></default>
<worldbody><geom type="plane" size="0 0 1" contype="1"/>
  <body pos="0 0 0.23"><freejoint/><site name="imu"/>
    <geom type="cylinder" size="0.2 0.04" mass="4" conaffinity="1"/>{legs}</body></worldbody>
<sensor><gyro name="gyro" site="imu"/><velocimeter name="local_linvel" site="imu"/>
  <framequat name="orientation" objtype="site" objname="imu"/></sensor>
<keyframe><key name="home"/></keyframe></mujoco>"""
_DRIVE = {"driver": "damiao", "model": "8009", "watchdog": "200 ms"}
_DRIVE |= {"limits": {"velocity": "44 rad/s", "torque": "30 N*m"}, "stop": {"method": "damp", "kd": "1 N*m*s/rad"}}
ACTION_SCALE, KP, POLICY_TICKS, PERIOD_S = 0.5, 35.0, 10, 0.002


@dataclass(frozen=True)
class Walker:
    name: str
    model: Path
    policy: Path
    joints: Sequence[str]

    def rig(self) -> dict[str, object]:
        """Return a rig with three drives on each bus."""
        axes = {name: _DRIVE | {"link": f"can{n // 3}", "node": n % 3 + 1} for n, name in enumerate(self.joints)}
        return {
            "version": 1,
            "name": self.name,
            "plant": {"kind": "mujoco", "model": str(self.model), "keyframe": "home"},
            "links": {axis["link"]: {"interface": "slcan", "bitrate": 1_000_000} for axis in axes.values()},
            "axes": axes,
            "groups": {"legs": self.joints},
            "timing": {"max_missed": "100 %", "max_gap": "200 ms"},
        }

    def scenario(self, duration_s: float) -> dict[str, object]:
        terms = ["plant.seen.local_linvel", "plant.seen.gyro", {"projected_gravity": "plant.seen.orientation"}]
        terms += [{"signal": "legs.seen.position", "offset": "home"}, "legs.seen.velocity", "last_action"]
        action = {"signal": "legs.command.position", "offset": "home", "scale": ACTION_SCALE, "kp": KP, "kd": 0}
        policy = {"kind": "onnx", "model": str(self.policy), "rate": "50 Hz", "action": action}
        return {
            "version": 1,
            "name": "walk",
            "rate": "500 Hz",
            "duration": f"{duration_s} s",
            "policy": policy | {"observation": [*terms, {"values": [0.8, 0, 0]}]},
            "faults": [{"kind": "delay", "axis": "legs", "direction": "command", "delay": "4 ms"}],
            "checks": [{"name": "joint-speed", "always": "abs(legs.velocity) < 40 rad/s"}],
        }


def write_network(path: Path, sizes: Sequence[int], activation: str, gain: float) -> list[np.ndarray]:
    """Write a seeded network with these layer sizes and no biases, and return its weights."""
    random, nodes, last = np.random.default_rng(0), [], "observation"
    weights = [(random.normal(size=pair) / math.sqrt(pair[0])).astype("f4") for pair in itertools.pairwise(sizes)]
    weights[-1] *= gain
    for number in range(len(weights)):
        nodes.append(helper.make_node("MatMul", [last, f"w{number}"], [last := f"sum{number}"]))
        if number < len(weights) - 1:
            nodes.append(helper.make_node(activation, [last], [last := f"layer{number}"]))
    ends = [
        helper.make_tensor_value_info(name, 1, [1, n]) for name, n in (("observation", sizes[0]), (last, sizes[-1]))
    ]
    stored = [numpy_helper.from_array(one, f"w{number}") for number, one in enumerate(weights)]
    graph = helper.make_graph(nodes, "network", ends[:1], ends[1:], stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return weights


def generated(bench: Workbench, leg_count: int) -> Walker:
    """Return a round robot whose untrained network makes it shift about on its feet."""
    angles = np.arange(leg_count) * math.tau / leg_count
    legs = (_LEG.format(n=n, x=0.2 * math.cos(a), y=0.2 * math.sin(a), angle=a) for n, a in enumerate(angles))
    joints = [f"{name}{n}" for n in range(leg_count) for name in ("hip", "thigh", "knee")]
    policy = bench.new_folder() / "policy.onnx"
    write_network(policy, [12 + 3 * len(joints), 256, 128, 128, len(joints)], "Elu", 0.08)
    return Walker(f"{len(joints)} joints", bench.write(".xml", _WALKER.format(legs="".join(legs))), policy, joints)


def go1() -> Walker | None:
    folder = Path(os.environ.get("TWINRIG_DATA", ROOT.parent / "shared" / "data")) / "go1"
    joints = [f"{leg}_{part}_joint" for leg in ("FR", "FL", "RR", "RL") for part in ("hip", "thigh", "calf")]
    walker = Walker("Go1", folder / "scene_mjx_feetonly_flat_terrain.xml", folder / "go1_policy.onnx", joints)
    return walker if folder.is_dir() else None
