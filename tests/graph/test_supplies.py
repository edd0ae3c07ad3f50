"""Sensors that supply a plant's signals: emulated, and on a real robot."""

import numpy as np
import pytest

from support.go1_bench import IMU, LEGS, go1_rig, walk
from support.lab import assignments
from twinrig.record.freshness import age_limits_s
from twinrig.runner.options import Options, prepare
from twinrig.schema.rig import load_rig
from twinrig.util.errors import FileError

# These ports are never opened: the files are only loaded.
ON_PORTS = {f"links.{link}.channel": f"/nonexistent/{link}" for link in (*LEGS, "uart")}
BIAS = {"kind": "bias", "offset": "0.05 rad/s", "start": "0.1 s"}


@pytest.mark.parametrize("form", ["sim", pytest.param("lockstep", marks=pytest.mark.slow)])
def test_the_policy_walks_on_what_was_decoded_and_the_plant_keeps_its_true_values(lab, form):
    faults = [BIAS | {"signal": "plant.gyro[0]"}, BIAS | {"signal": "imu.gy", "name": "other"}]
    run = lab.run(walk(lab, faults=faults), go1_rig(lab), form)
    assert run.verdict == "pass", run.reasons
    assert run["plant.position[0]"][-1] > 0.4
    bias_rad_s = 0.05 * (run["time"] > 0.099)
    assert run["plant.seen.gyro[0]"] == pytest.approx(run["imu.gx"] + bias_rad_s)
    assert run["plant.seen.gyro[1]"] == pytest.approx(run["imu.gy"] + bias_rad_s)
    assert np.array_equal(run["plant.seen.gyro[2]"], run["imu.gz"])
    assert np.array_equal(run["plant.seen.local_linvel[0]"], run["estimator.vx"])
    assert run["imu.gz"] == pytest.approx(run["imu.gz"].round(3))  # the wire's resolution
    assert run["plant.gyro[2]"] != pytest.approx(run["plant.gyro[2]"].round(3))
    for signal, measured in (("plant.gyro[2]", "imu.gz"), ("plant.local_linvel[0]", "estimator.vx")):
        assert np.std(run[signal] - run[measured]) < 0.3 * np.std(run[signal])
    assert age_limits_s(run.record.plan, "plant.seen.gyro[2]") == {"imu.age": 0.4}
    assert age_limits_s(run.record.plan, "plant.gyro[2]") == {}


def test_a_policy_does_not_go_on_with_a_stale_sample(lab):
    rig = go1_rig(lab, {"imu": IMU | {"period": "1 s", "max_age": "0.1 s"}})
    run = lab.run(walk(lab), rig, "sim")
    assert run.verdict == "aborted"
    assert "gx is an input of the policy, and its last sample" in run.reasons[0]
    assert run["time"][-1] < 0.11


def test_with_one_real_joint_the_sensors_are_simulated(lab):
    changes = {"links.bench": {"interface": "slcan", "bitrate": 1_000_000, "channel": "/nonexistent/bench"}}
    changes |= {"axes.FR_hip_joint.link": "bench", "axes.FR_hip_joint.twin": {"inertia": "0.05 kg*m^2"}}
    graph = prepare(walk(lab), Options(go1_rig(lab), overrides=assignments(changes)))
    assert set(graph.rig.links_of(graph.parts.members)) == {"bench"}
    assert not graph.parts.link_of("imu").port
    assert not graph.rig.supplier_of("plant.gyro[0]")


def test_a_check_on_a_stale_sample_does_not_pass(lab):
    rig = go1_rig(lab, {"imu": IMU | {"period": "1 s", "max_age": "0.1 s"}})
    steps = [{"name": "limp", "duration": "0.3 s", "command": {"legs.torque": "0 N*m"}}]
    for signal, verdict in (("plant.gyro[2]", "pass"), ("plant.seen.gyro[2]", "invalid")):
        checks = [{"name": "still", "always": f"abs({signal}) < 5 rad/s"}]
        run = lab.run(lab.scenario(policy=None, duration=None, steps=steps, checks=checks), rig, "sim")
        assert run.verdict == verdict, run.reasons


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sensors.imu.supplies.giro": ["gx"]}, "giro is not a signal of the plant.*gyro"),
        ({"sensors.imu.supplies.gyro": ["gx", "gy"]}, "lists 2 signals, but plant.gyro has 3"),
        ({"sensors.imu.supplies.gyro": ["gx", "gy", "gw"]}, "gw, which is not a signal of this sensor"),
        ({"sensors.imu.supplies.gyro": ["gx", "gy", "gy"]}, "names gy again"),
        ({"sensors.imu.supplies.gyro": ["gx", "gy", "qw"]}, r"qw, which has no unit, but plant.gyro\[2\] is in rad/s"),
        ({"sensors.spare": IMU | {"link": "FL"}}, "is also supplied by imu"),
        ({"links.uart.channel": "/nonexistent/uart"}, "names a port, but the robot is simulated"),
        (dict(list(ON_PORTS.items())[:4]), "the sensor is emulated, but the robot is real"),
    ],
)
def test_supplies_must_fit_the_plant(lab, changes, message):
    with pytest.raises(FileError, match=message):
        load_rig(go1_rig(lab), None, assignments(changes))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"checks": [{"name": "far", "finally": "plant.position[0] > 1 m"}]}, r"checks\[0\] reads plant.position\[0\]"),
        ({"faults": [BIAS | {"signal": "imu.gx", "when": "plant.upvector[2] < 0"}]}, r"when reads plant.upvector"),
    ],
)
def test_a_real_robot_is_not_armed_for_a_signal_that_nothing_supplies(lab, keys, message):
    options = Options(go1_rig(lab), overrides=assignments(ON_PORTS))
    assert set(prepare(walk(lab), options).parts.needed_members) >= {"imu", "estimator"}
    with pytest.raises(FileError, match=message):
        prepare(walk(lab, **keys), options)
