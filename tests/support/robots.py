"""A two-joint arm for the tests of plants and groups, and the Go1 with its trained policy."""

import json

import numpy as np
import pytest

from support.lab import LOOSE_TIMING, shared_data

mujoco = pytest.importorskip("mujoco")

JOINTS = ["shoulder", "elbow"]
PERIOD_S = 0.002
ARM = """<mujoco>
  <compiler angle="radian"/>
  <option timestep="0.002"/>
  <default>
    <joint axis="0 1 0" armature="0.02" damping="0.1" frictionloss="0.1"/>
    <geom type="capsule" size="0.02" fromto="0 0 0 0 0 -0.25" mass="0.6"/>
  </default>
  <worldbody>
    <body name="upper" pos="0 0 1">
      <joint name="shoulder"/> <geom/>
      <body name="lower" pos="0 0 -0.25">
        <joint name="elbow"/> <geom/> <site name="tip" pos="0 0 -0.25"/>
      </body>
    </body>
  </worldbody>
  <actuator><position name="own" joint="elbow" kp="500"/></actuator>
  <sensor><framepos name="tip" objtype="site" objname="tip"/><actuatorfrc name="effort" actuator="own"/></sensor>
  <keyframe><key name="bent" qpos="0.3 0.6"/><key name="raised" qpos="0.9 0.2"/></keyframe>
</mujoco>"""
DRIVE = {
    "driver": "damiao",
    "model": "8009",
    "link": "can0",
    "watchdog": "200 ms",
    "limits": {"velocity": "30 rad/s", "torque": "20 N*m"},
    "stop": {"method": "damp", "kd": "1 N*m*s/rad"},
}
BUS = {"interface": "slcan", "bitrate": 1000000}


def write_rig(lab, **keys):
    timing = {key.removeprefix("timing."): value for key, value in LOOSE_TIMING.items()}
    tree = {key: value for key, value in ({"version": 1, "name": "robot", "timing": timing} | keys).items() if value}
    return lab.write(f"robot{len(list(lab.folder.iterdir()))}.rig.yaml", json.dumps(tree, indent=1))


def arm_rig(lab, model=ARM, drive=None, plant=None, **keys):
    """Write the arm's model and a rig for it. `drive` and `plant` change keys of each axis and of the plant."""
    path = lab.write(f"arm{len(list(lab.folder.iterdir()))}.xml", model)
    usual = {
        "plant": {"kind": "mujoco", "model": str(path), "keyframe": "bent"} | (plant or {}),
        "links": {"can0": BUS},
        "axes": {name: DRIVE | {"node": number + 1} | (drive or {}) for number, name in enumerate(JOINTS)},
        "groups": {"arm": JOINTS},
    }
    return write_rig(lab, **usual | keys)


def arm_scenario(lab, command=None, duration="1 s", **keys):
    """Write a scenario in which the arm gets one command: by default, a spring towards 0.8 rad."""
    command = command or {"arm.position": "0.8 rad", "arm.kp": "20 N*m/rad", "arm.kd": "1 N*m*s/rad"}
    usual = {"policy": None, "duration": None, "steps": [{"name": "move", "duration": duration, "command": command}]}
    return lab.scenario(**usual | {"checks": [{"name": "slow", "always": "abs(arm.velocity) < 25 rad/s"}]} | keys)


def joint_signals(run, field):
    return np.column_stack([run[f"{name}.{field}"] for name in JOINTS])


def in_plain_mujoco(model, torque_of, steps, keyframe="bent"):
    """Return qpos after each step, with `torque_of(qpos, qvel)` in place of the model's actuators."""
    model = mujoco.MjModel.from_xml_string(model)
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION
    data, positions = mujoco.MjData(model), []
    mujoco.mj_resetDataKeyframe(model, data, model.key(keyframe).id)
    for _ in range(steps):
        data.qfrc_applied = torque_of(data.qpos, data.qvel)
        mujoco.mj_step(model, data)
        positions.append(data.qpos.copy())
    return np.array(positions)


def go1_example(name):
    """Return one of the Go1's example files, which lie beside the folder of its data."""
    return shared_data("go1").parents[1] / "examples" / name
