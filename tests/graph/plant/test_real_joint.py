"""One joint on a bench, which is emulated here, with the rest of the arm simulated."""

import numpy as np
import pytest

from support.robots import BUS, DRIVE, arm_rig, arm_scenario, joint_signals
from twinrig.schema.rig import load_rig
from twinrig.util.errors import FileError

ON_BENCH = DRIVE | {"node": 1, "twin": {"inertia": "0.05 kg*m^2"}, "stop": {"method": "brake"}}
SIMULATED = {"driver": "direct", "limits": DRIVE["limits"]}
LOAD_MOTOR = {"load": ON_BENCH | {"node": 2, "shaft": "shoulder"}}
LIFT = {"arm.position": {"points": [["0 s", "0.3 rad"], ["0.7 s", "0.9 rad"]]}, "arm.kp": "30 N*m/rad"}
LIFT |= {"arm.kd": "2 N*m*s/rad"}


def lift(lab, **start):
    return arm_scenario(lab, LIFT, "1.5 s", start={"pose": {"arm": "0.3 rad"}, "within": "0.5 s"} | start)


@pytest.mark.parametrize("load_motor", [LOAD_MOTOR, {}])
def test_the_real_joint_carries_the_plants_load(lab, load_motor):
    rig = arm_rig(lab, axes={"shoulder": ON_BENCH, "elbow": SIMULATED} | load_motor)
    run, simulated = lab.run(lift(lab), rig), lab.run(lift(lab), rig, "sim")
    assert (run.verdict, simulated.verdict) == ("pass", "pass"), run.reasons
    assert joint_signals(run, "position") == pytest.approx(joint_signals(simulated, "position"), abs=0.05)
    gravity_nm = simulated["shoulder.torque"][-100:].mean()
    assert gravity_nm > 2
    assert run["shoulder.plant.load"][-100:].mean() == pytest.approx(-gravity_nm, rel=0.1)
    assert run["shoulder.torque"][-100:].mean() == pytest.approx(gravity_nm if load_motor else 0, abs=0.3)
    assert run.result["plant"]["real_joints"] == {"shoulder": "load" if load_motor else "virtual"}
    assert run.result["load"] == ("dynamometer" if load_motor else "virtual")
    assert [run.result["sources"][name] for name in ("shoulder", "elbow")] == ["emulated", "simulated"]
    assert (run.result["source"], simulated.result["plant"]["real_joints"]) == ("simulated", {})


def test_the_measured_motion_drives_the_plant_even_if_the_bench_differs_from_the_model(lab):
    stiff = ON_BENCH | {"emulator": {"coulomb_friction": "6 N*m", "cogging": "0 N*m"}}
    run = lab.run(
        lift(lab, kp="200 N*m/rad", kd="3 N*m*s/rad"), arm_rig(lab, axes={"shoulder": stiff, "elbow": SIMULATED})
    )
    assert run["shoulder.position"][-1] < 0.7  # a free joint reaches 0.8 rad
    assert np.abs(run["plant.qpos[0]"] - run["shoulder.position"]).max() < 0.06


def test_a_coupling_that_is_too_soft_aborts_the_run(lab):
    coupling = {"coupling": {"stiffness": "2 N*m/rad"}}
    run = lab.run(lift(lab), arm_rig(lab, axes={"shoulder": ON_BENCH, "elbow": SIMULATED}, plant=coupling))
    assert (run.verdict, run.reason_codes[0]) == ("aborted", "plant_failed")


def test_a_channel_makes_its_joints_real_and_the_others_simulated(lab):
    links = {"can0": BUS | {"channel": "/dev/ttyNONE"}, "can1": BUS}
    rig = load_rig(arm_rig(lab, links=links, axes={"shoulder": ON_BENCH, "elbow": DRIVE | {"link": "can1"}}))
    assert (rig.form, list(rig.links), rig.plant.real, rig.axes["elbow"].driver) == (
        "bench",
        ["can0"],
        ["shoulder"],
        "direct",
    )


@pytest.mark.realtime
def test_it_runs_in_real_time(lab):
    rig = arm_rig(lab, axes={"shoulder": ON_BENCH, "elbow": SIMULATED} | LOAD_MOTOR)
    run = lab.run(lift(lab), rig, "emulated")
    assert run.verdict == "pass", run.reasons
    assert run["shoulder.plant.load"][-100:].mean() < -2


def test_a_real_joint_that_is_far_from_the_plants_pose_is_not_loaded(lab):
    run = lab.run(arm_scenario(lab), arm_rig(lab, axes={"shoulder": ON_BENCH, "elbow": SIMULATED} | LOAD_MOTOR))
    assert run.verdict == "blocked"
    assert "the plant begins with it at 0.3 rad" in run.reasons[0]


@pytest.mark.parametrize("record", [{}, {"record": {"rate": "50 Hz"}}])
@pytest.mark.parametrize("weak", ["shoulder", "load"])
def test_a_load_beyond_the_torque_limit_makes_the_run_invalid(lab, weak, record):
    axes = {"shoulder": ON_BENCH, "elbow": SIMULATED} | (LOAD_MOTOR if weak == "load" else {})
    axes[weak] = axes[weak] | {"limits": DRIVE["limits"] | {"torque": "2 N*m", "torque_tolerance": "100 %"}}
    scenario = arm_scenario(lab, LIFT, "1.5 s", start={"pose": {"arm": "0.3 rad"}, "within": "0.5 s"}, **record)
    run = lab.run(scenario, arm_rig(lab, axes=axes))
    assert (run.verdict, "load_not_applied" in run.reason_codes) == ("invalid", True), run.reasons


def test_a_torque_fault_on_a_virtually_loaded_joint_is_refused(lab):
    scenario = arm_scenario(lab, faults=[{"kind": "saturation", "axis": "arm", "torque": "1 N*m"}])
    with pytest.raises(FileError, match="limits the torque of shoulder"):
        lab.prepare(scenario, arm_rig(lab, axes={"shoulder": ON_BENCH, "elbow": SIMULATED}))
