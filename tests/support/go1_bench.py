"""A Go1 with Damiao drives, an IMU on the first leg's bus, and a velocity estimator on a serial line."""

import json

from support.lab import EXAMPLES, shared_data

LEGS = ("FR", "FL", "RR", "RL")
JOINTS = [f"{leg}_{part}_joint" for leg in LEGS for part in ("hip", "thigh", "calf")]
IMU = {
    "kind": "dbc",
    "link": "FR",
    "file": str(EXAMPLES / "go1" / "imu.dbc"),
    "period": "4 ms",
    "max_age": "400 ms",
    "signals": {f"g{axis}": f"Rates.{axis.upper()}" for axis in "xyz"}
    | {f"q{axis}": {"signal": f"Attitude.{axis.upper()}", "unit": "1"} for axis in "wxyz"},
    "supplies": {"gyro": ["gx", "gy", "gz"], "orientation": ["qw", "qx", "qy", "qz"]},
}
ESTIMATOR = {
    "kind": "lines",
    "link": "uart",
    "period": "4 ms",
    "max_age": "400 ms",
    "columns": [{"name": name, "unit": "m/s"} for name in ("vx", "vy", "vz")],
    "supplies": {"local_linvel": ["vx", "vy", "vz"]},
}


def go1_rig(lab, sensors=None, **axis_keys):
    """Write the rig, by default with both sensors."""
    sensors = {"imu": IMU, "estimator": ESTIMATOR} if sensors is None else sensors
    drive = {"driver": "damiao", "model": "8009", "watchdog": "500 ms"}
    drive["limits"] = {"velocity": "44 rad/s", "torque": "35 N*m", "readback_age": "400 ms"}
    # Only this model's feet touch the floor, so its body sinks through it, and swings there for seconds.
    drive["stop"] = {"method": "damp", "kd": "2 N*m*s/rad", "rest_velocity": "15 rad/s"}
    links = {leg: {"interface": "slcan", "bitrate": 1_000_000} for leg in LEGS}
    if "estimator" in sensors:
        links["uart"] = {"interface": "serial", "baudrate": 921600}
    model = shared_data("go1/scene_mjx_feetonly_flat_terrain.xml")
    tree = {"version": 1, "name": "go1", "plant": {"kind": "mujoco", "model": str(model), "keyframe": "home"}}
    tree["axes"] = {name: drive | {"link": name[:2], "node": i % 3 + 1} | axis_keys for i, name in enumerate(JOINTS)}
    tree |= {"links": links, "sensors": sensors, "groups": {"legs": JOINTS}}
    tree["timing"] = {"max_missed": "100 %", "max_gap": "200 ms"}
    return lab.write("go1.rig.yaml", json.dumps(tree, indent=1))


def walk(lab, **keys):
    """Write a scenario in which the trained policy walks at 0.8 m/s."""
    observation = ["plant.seen.local_linvel", "plant.seen.gyro", {"projected_gravity": "plant.seen.orientation"}]
    observation += [{"signal": "legs.seen.position", "offset": "home"}, "legs.seen.velocity", "last_action"]
    observation += [{"values": ["0.8 m/s", "0 m/s", "0 rad/s"]}]
    action = {"signal": "legs.command.position", "offset": "home", "scale": "0.5 rad"}
    action |= {"kp": "35 N*m/rad", "kd": "0 N*m*s/rad"}
    policy = {"kind": "onnx", "model": str(shared_data("go1/go1_policy.onnx")), "rate": "50 Hz"}
    policy |= {"observation": observation, "action": action}
    checks = [{"name": "upright", "always": "abs(plant.orientation[1]) + abs(plant.orientation[2]) < 0.3"}]
    return lab.scenario(**{"policy": policy, "checks": checks} | keys)
