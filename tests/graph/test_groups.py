"""Groups, array ports, faults on any signal, and the starting pose."""

import numpy as np
import pytest

from support.robots import DRIVE, JOINTS, arm_rig, arm_scenario, joint_signals, write_rig
from twinrig.util.errors import FileError

CODE = """
import twinrig

@twinrig.policy(
    parameters={"count": ""},
    reads={"q": ("rad", 2), "tip": ("m", 3)},
    writes={"torque": ("N*m", 2), "saw": ("m", 3)},
    state={"target": [0.5, 0.7]},
    connect={"q": "arm.seen.position", "tip": "plant.seen.tip", "torque": "arm.command.torque"},
)
def spring(inputs, outputs, given, state, clock):
    for joint in range(int(given.count)):
        outputs.torque[joint] = 2.0 * (state.target[joint] - inputs.q[joint])
    for axis in range(3):
        outputs.saw[axis] = inputs.tip[axis]

@twinrig.world(writes={"goal": ("m", 3)})
def course(inputs, outputs, given, state, clock):
    for axis in range(3):
        outputs.goal[axis] = axis + clock.time_s

def in_python(inputs, time_s):
    return {"torque": 2.0 * ([0.5, 0.7] - inputs.q)}
"""
SLOW = [{"name": "slow", "always": "abs(arm.velocity) < 25 rad/s"}]


def with_spring(lab, policy=None, **keys):
    code = lab.write("code.py", CODE)
    keys["world"] = {"kind": f"{code}:course"}
    return lab.scenario(**{"policy": {"kind": f"{code}:spring", "count": 2} | (policy or {}), "checks": SLOW} | keys)


def simulate(lab, scenario, **keys):
    return lab.run(scenario, arm_rig(lab), "sim", **keys)


def test_array_ports_follow_the_order_of_the_group(lab):
    run = lab.run(with_spring(lab), arm_rig(lab, groups={"arm": JOINTS[::-1]}), "sim")
    assert run.verdict == "pass", run.reasons
    assert joint_signals(run, "command.torque") == pytest.approx(2 * ([0.7, 0.5] - joint_signals(run, "position")))
    assert np.array_equal(run["policy.saw[2]"], run["plant.tip[2]"])


def test_a_python_policy_gets_and_returns_arrays(lab):
    policy = {"kind": "python", "function": f"{lab.write('code.py', CODE)}:in_python", "rate": "500 Hz"}
    policy |= {"reads": {"q": ["rad", 2]}, "writes": {"torque": ["N*m", 2]}}
    policy |= {"connect": {"q": "arm.seen.position", "torque": "arm.command.torque"}}
    run = simulate(lab, lab.scenario(policy=policy, checks=SLOW, duration="0.1 s"))
    expected = 2 * ([0.5, 0.7] - joint_signals(run, "position"))
    assert joint_signals(run, "command.torque")[1:] == pytest.approx(expected[:-1])


def test_an_index_beyond_an_array_aborts_the_run(lab):
    run = simulate(lab, with_spring(lab, {"count": 3}))
    assert (run.verdict, run.reason_codes[0]) == ("aborted", "policy_raised")


@pytest.mark.parametrize(
    "check", [{"always": "arm.position < 0.95 rad"}, {"never": "arm.position >= 0.95 rad"}], ids=["always", "never"]
)
def test_one_member_fails_a_check_and_is_named(lab, check):
    command = {"arm.position": "0.3 rad", "elbow.position": "1.2 rad", "arm.kp": "20 N*m/rad", "arm.kd": "1 N*m*s/rad"}
    run = simulate(lab, arm_scenario(lab, command, checks=[{"name": "low"} | check]))
    assert run["shoulder.position"].max() < 0.95
    assert (run.verdict, run.result["checks"][0]["written"]) == ("fail", {"expression": next(iter(check.values()))})


def test_a_failure_among_many_members_shows_the_one_that_decides_it(lab):
    axes = {
        f"a{n}": {"driver": "direct", "limits": DRIVE["limits"], "twin": {"inertia": "1 kg*m^2"}} for n in range(30)
    }
    checks = [{"name": "slow", "always": "abs(arm.velocity) < 1 rad/s"}]
    faults = [{"kind": "gain", "axis": "arm", "factor": 0.9, "when": "arm.velocity > 0.01 rad/s"}]
    scenario = arm_scenario(lab, {"arm.torque": "0.5 N*m", "a17.torque": "3 N*m"}, checks=checks, faults=faults)
    run = lab.run(scenario, write_rig(lab, axes=axes, groups={"arm": list(axes)}), "sim")
    assert (run.verdict, list(run.result["checks"][0]["values_at_worst"])) == ("fail", ["a17.velocity"])
    assert run["time"][np.argmax(run["fault.gain.active"])] == pytest.approx(0.024, abs=0.003)


def test_a_fault_on_a_group_reaches_each_member_with_its_own_random_numbers(lab):
    noise = {"kind": "noise", "axis": "arm", "signal": "position", "deviation": "0.01 rad"}
    run = simulate(lab, with_spring(lab, faults=[noise]))
    errors = joint_signals(run, "seen.position") - joint_signals(run, "position")
    assert (run.verdict, errors.std(axis=0)) == ("pass", pytest.approx(0.01, rel=0.15))
    assert abs(np.corrcoef(errors.T)[0, 1]) < 0.2


@pytest.mark.parametrize(("members", "delayed"), [(JOINTS, JOINTS), (["elbow"], ["elbow"])])
def test_a_link_fault_on_a_group_spares_other_axes_on_the_bus(lab, members, delayed):
    delay = {"kind": "delay", "axis": "late", "direction": "command", "delay": "10 ms"}
    command = {"arm.torque": {"step": {"to": "0.5 N*m", "at": "0.1 s"}}}
    rig = arm_rig(lab, groups={"arm": JOINTS, "late": members})
    run = lab.run(arm_scenario(lab, command, "0.3 s", faults=[delay]), rig)
    stepped_s = run["time"][np.argmax(joint_signals(run, "sent.torque") > 0.25, axis=0)]
    assert stepped_s == pytest.approx([0.1 + 0.01 * (name in delayed) for name in JOINTS])


def test_a_drive_error_reaches_each_member(lab):
    fault, expect = {"kind": "drive_error", "axis": "arm", "start": "0.5 s"}, [{"event": "drive_fault", "axis": "arm"}]
    run = lab.run(arm_scenario(lab, faults=[fault], expect=expect), arm_rig(lab))
    assert [(one["axis"], one["passed"]) for one in run.result["expect"]] == [(name, True) for name in JOINTS]


@pytest.mark.parametrize(
    ("signal", "read", "biased"),
    [
        ("plant.tip", "plant.seen.tip", [1, 1, 1]),
        ("plant.seen.tip[1]", "plant.seen.tip", [0, 1, 0]),
        ("world.goal", "world.goal", [1, 1, 1]),
    ],
)
def test_a_sensor_fault_alters_what_the_policy_reads_and_not_the_true_signal(lab, signal, read, biased):
    fault = {"kind": "bias", "signal": signal, "offset": "5 cm"}
    run = simulate(lab, with_spring(lab, {"connect": {"tip": read}}, faults=[fault]))
    true = read.replace(".seen", "")
    errors = [(run[f"policy.saw[{n}]"] - run[f"{true}[{n}]"]).mean() for n in range(3)]
    assert (run.verdict, errors) == ("pass", pytest.approx(0.05 * np.array(biased)))


def test_a_fault_that_the_policy_bypasses_makes_the_run_invalid(lab):
    fault = {"kind": "stale_state", "signal": "plant.tip", "age": "20 ms"}
    run = simulate(lab, with_spring(lab, {"connect": {"tip": "plant.tip"}}, faults=[fault]))
    assert (run.verdict, run.reason_codes) == ("invalid", ["fault_no_effect"])


def test_set_on_a_group_reaches_each_member(lab):
    graph = lab.prepare(arm_scenario(lab), arm_rig(lab), "sim", {"axes.arm.twin.delay": "6 ms"}).graph
    assert [graph.rig.twins[name].delay for name in JOINTS] == [0.006, 0.006]
    assert graph.rig.overrides == ["axes.arm.twin.delay=6 ms"]


@pytest.mark.parametrize(
    ("pose", "expected"),
    [
        ("raised", [0.9, 0.2]),
        ({"elbow": "-30 deg"}, [0.3, -0.5236]),
        ({"elbow": "0.7 rad", "arm": "0.1 rad"}, [0.1, 0.7]),
    ],
)
@pytest.mark.parametrize("form", ["sim", "lockstep"])
def test_a_simulated_plant_begins_in_the_starting_pose(lab, form, pose, expected):
    run = lab.run(arm_scenario(lab, start={"pose": pose, "within": "0.2 s"}), arm_rig(lab), form)
    assert joint_signals(run, "position")[0] == pytest.approx(expected, abs=2e-3), run.reasons


def loaded_axes(lab, gravity="0 N*m"):
    """Two drives with motors of their own, as on a bench."""
    twin = {"inertia": "0.02 kg*m^2", "viscous_friction": "0.05 N*m*s/rad", "gravity_torque": gravity}
    axes = {name: DRIVE | {"node": n + 1, "origin": "drive", "twin": twin} for n, name in enumerate(JOINTS)}
    return write_rig(lab, links={"can0": {"interface": "slcan", "bitrate": 1000000}}, axes=axes, groups={"arm": JOINTS})


def test_real_axes_are_moved_gently_to_the_starting_pose(lab):
    speeds, start = [], {"pose": {"arm": [1.0, -0.5]}, "within": "1 s"}

    def watch(live):
        executor = live.session.executor
        step = executor.step
        executor.step = lambda *ticks: (step(*ticks), speeds.append(live.emulator("motor.true_velocity")))

    live = lab.prepare(arm_scenario(lab, start=start), loaded_axes(lab)).start(watch)
    assert max(speeds) == pytest.approx(1.5, rel=0.1)
    assert joint_signals(live.wait(), "position")[0] == pytest.approx([1.0, -0.5], abs=0.02)
    simulated = lab.run(arm_scenario(lab, start=start), loaded_axes(lab), "sim")
    assert joint_signals(simulated, "position")[0] == pytest.approx([1.0, -0.5])


@pytest.mark.parametrize(
    ("start", "words"),
    [
        ({"within": "0.1 s"}, "too far for a gentle move"),
        ({}, "did not come to rest at its starting pose"),
        ({"kp": "100 N*m/rad", "kd": "2 N*m*s/rad"}, None),
    ],
)
def test_a_start_that_is_fast_or_does_not_arrive_blocks_the_run(lab, start, words):
    run = lab.run(arm_scenario(lab, start={"pose": {"arm": "1 rad"}} | start), loaded_axes(lab, "5 N*m"))
    assert (run.verdict, run.result["stop"]["confirmed"]) == ("blocked" if words else "pass", True)
    assert not words or words in run.reasons[0]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"policy": {"connect": {"q": "elbow.seen.position"}}}, "one value, but the port is a vector of 2"),
        ({"policy": {"connect": {"q": "arm.seen.velocity"}}}, "policy.connect.q is shoulder.seen.velocity, in rad/s"),
        ({"faults": [{"kind": "bias", "signal": "plant.tap", "offset": "1 m"}]}, "Did you mean plant.tip?"),
        ({"faults": [{"kind": "bias", "signal": "plant.tip", "offset": "1 rad"}]}, "offset is 1 rad"),
        ({"faults": [{"kind": "bias", "offset": "1 rad/s"}]}, "or a group such as arm"),
        ({"measurements": [{"name": "peak", "highest": "arm.torque"}]}, "measurements[0].highest is a vector"),
        ({"checks": [{"name": "up", "finally": "plant.tip[3] > 0 m"}]}, "checks[0].finally names plant.tip[3]"),
        ({"start": {"pose": "rased"}}, "Did you mean raised?"),
        ({"start": {"pose": {"arm": [1, 2, 3]}}}, "has 3 values for 2 axes"),
        ({"start": {"pose": "bent", "kp": "900 N*m/rad", "kd": "0 N*m*s/rad"}}, "start.kp is above the 500"),
    ],
)
def test_a_mistake_is_refused_with_its_line(lab, keys, words):
    with pytest.raises(FileError, match=r"\.scenario\.yaml:\d+: ") as caught:
        lab.prepare(with_spring(lab, **keys), arm_rig(lab), "sim")
    assert words in str(caught.value)
