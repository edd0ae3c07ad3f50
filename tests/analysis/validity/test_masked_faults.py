"""A fault counts only if it changes something that a drive follows, on an axis that a check can see."""

import pytest

from support.lab import profile
from support.robots import DRIVE, arm_rig, arm_scenario, write_rig
from twinrig.analysis.history import CAMPAIGN
from twinrig.analysis.judge.verdict import judge
from twinrig.analysis.summary import describe_injection
from twinrig.config.document import Document
from twinrig.record.reader import RunFolder
from twinrig.runner.options import Options, prepare
from twinrig.util.errors import FileError

whole_and_in_segments = pytest.mark.parametrize("record", [None, {"segment": "1 s", "around": "20 ms"}])
AXIS = {"driver": "direct", "limits": {"velocity": "60 rad/s", "torque": "0.4 N*m"}, "twin": {"inertia": "4e-4 kg*m^2"}}
KP, KD = {"wheel.kp": "0.05 N*m/rad"}, {"wheel.kd": "0.005 N*m*s/rad"}
FROZEN = {"kind": "frozen_frames", "direction": "command"}


def ramp(to, duration="0.2 s"):
    return {"ramp": {"to": to, "duration": duration}}


def bounded(axis="wheel", **keys):
    return {"name": axis, "always": f"abs({axis}.velocity) < 55 rad/s"} | keys


def procedure(lab, *commands, **keys):
    steps = [{"name": f"s{n}", "duration": "0.6 s", "command": command} for n, command in enumerate(commands)]
    return lab.scenario(**{"policy": None, "duration": None, "steps": steps, "checks": [bounded()]} | keys)


def assert_effect(run, effect):
    result = run.evaluation
    assert (result.faults[0].effect, result.reason_codes) == (effect, ["fault_no_effect"] * (effect == "none"))


@whole_and_in_segments
@pytest.mark.parametrize("fault", [FROZEN, FROZEN | {"kind": "stale_frames", "age": "20 ms"}], ids=["frozen", "stale"])
@pytest.mark.parametrize("later", [[], ["5 rad/s"]], ids=["last", "followed"])
@pytest.mark.parametrize(("held", "effect"), [("10 rad/s", "none"), (ramp("12 rad/s"), "observed")])
def test_old_frames_need_a_change_inside_their_window(lab, record, fault, later, held, effect):
    commands = [{"wheel.velocity": speed} for speed in ("10 rad/s", held, *later)]
    scenario = procedure(lab, *commands, faults=[fault | {"during": "s1"}], record=record)
    assert_effect(lab.run(scenario, "sim", None), effect)


def run_wheels(lab, fault, checks, right, **keys):
    rig = write_rig(lab, clock="virtual", axes={"left": AXIS, "right": AXIS}, groups={"wheels": ["left", "right"]})
    commands = [{"left.velocity": ramp(left), "right.velocity": right} for left in ("20 rad/s", "-20 rad/s")]
    return lab.run(procedure(lab, *commands, faults=[{"axis": "wheels"} | fault], checks=checks, **keys), rig, None)


SATURATION = {"kind": "saturation", "torque": "0.02 N*m"}


@whole_and_in_segments
@pytest.mark.parametrize(
    ("fault", "right"),
    [
        (SATURATION, ramp("1 rad/s")),
        ({"kind": "gain", "factor": 1.1}, "0 rad/s"),
        (FROZEN | {"start": "0.1 s"}, "0 rad/s"),
    ],
    ids=["saturation", "gain", "frozen"],
)
@pytest.mark.parametrize(("checked", "effect"), [("right", "none"), ("left", "observed"), ("wheels", "observed")])
def test_a_fault_on_uncoupled_axes_must_act_on_one_that_is_checked(lab, record, fault, right, checked, effect):
    assert_effect(run_wheels(lab, fault, [bounded(checked)], right, record=record), effect)


@whole_and_in_segments
def test_a_check_on_another_member_does_not_outlast_the_effect(lab, record):
    checks = [bounded("left", during="s0"), bounded("right")]
    assert_effect(run_wheels(lab, SATURATION | {"during": "s1"}, checks, ramp("1 rad/s"), record=record), "none")


def test_the_time_at_the_limit_is_that_of_the_member_with_the_longest(lab):
    run = run_wheels(lab, SATURATION, [bounded("wheels")], ramp("20 rad/s"))
    fault = run.evaluation.faults[0]
    left, right = fault.members.values()
    assert 0 < right.bound_s < left.bound_s == fault.bound_s <= 1.2
    assert (left.eligible, right.eligible, left.applied + right.applied) == (600, 600, fault.applied)
    assert run["fault.saturation.bound_s"][-1] == fault.bound_s
    assert "on left (2 of 2 axes reached it)" in describe_injection(fault)


def test_a_folder_without_the_members_counters_is_still_judged(lab):
    record = RunFolder.read(run_wheels(lab, SATURATION, [bounded("left")], ramp("1 rad/s")).path)
    record.plan.faults[0].counts_members, record.closing.faults["saturation"].members = False, {}
    result = judge(record)
    assert (result.verdict, result.faults[0].effect, result.faults[0].members) == ("pass", "observed", {})


def test_a_plant_couples_the_joint_that_saturates_to_the_one_that_is_checked(lab):
    fault = {"kind": "saturation", "axis": "arm", "torque": "2 N*m"}
    command = {"shoulder.torque": "3 N*m", "elbow.torque": "0.5 N*m"}
    run = lab.run(arm_scenario(lab, command, "0.2 s", faults=[fault], checks=[bounded("elbow")]), arm_rig(lab), "sim")
    assert_effect(run, "observed")
    assert run.evaluation.faults[0].members["elbow"].bound_s == 0


@whole_and_in_segments
@pytest.mark.parametrize(("message", "codes"), [(1, ["fault_not_injected"]), ([1, 2], [])])
def test_a_fault_must_reach_each_member(lab, record, message, codes):
    fault = {"kind": "blackout", "axis": "arm", "direction": "command", "message": message}
    faults = [fault | {"start": "0.1 s", "duration": "0.1 s"}]
    result = lab.run(arm_scenario(lab, duration="0.3 s", faults=faults, record=record), arm_rig(lab)).evaluation
    assert (result.reason_codes, result.faults[0].effect) == (codes, "none" if codes else "observed")


def test_a_sync_write_reaches_each_member(lab):
    rig = lab.rig("emulated-dynamixel")
    joint = Document.read(rig).tree["axes"]["joint"]
    changes = {"axes.other": joint | {"node": 9}, "groups.both": ["joint", "other"]}
    fault = {"kind": "delay", "axis": "both", "direction": "command", "delay": "20 ms"}
    keys = {"faults": [fault], "checks": [bounded("other")], "rate": "100 Hz"}
    run = lab.run(procedure(lab, {"both.position": ramp("0.2 rad")}, **keys), lab.rig(rig, changes))
    assert_effect(run, "observed")
    assert [counts.applied > 0 for counts in run.evaluation.faults[0].members.values()] == [True, True]


@whole_and_in_segments
@pytest.mark.parametrize(
    "fault", [{"kind": "bias", "offset": "10 rad/s"}, {"kind": "blackout", "direction": "feedback", "name": "lost"}]
)
@pytest.mark.parametrize(
    ("start", "checked", "effect"),
    [
        ("0.97 s", "wheel", "none"),
        ("1 s", "wheel", "observed"),
        ("0.97 s", "wheel.command", "observed"),
        ("0.97 s", "wheel.seen", "observed"),
    ],
)
def test_a_command_blackout_masks_feedback_that_only_the_policy_reads(lab, record, fault, start, checked, effect):
    policy = profile("velocity", ("0 s", "10 rad/s"), ("1 s", "10 rad/s"), feedback_gain=0.5)
    blackout = {"kind": "blackout", "direction": "command", "start": start, "duration": "70 ms"}
    faults, checks = [fault | {"start": "0.98 s", "duration": "50 ms"}, blackout], [bounded(checked, name="it")]
    scenario = lab.scenario(policy=policy, duration="1.2 s", faults=faults, checks=checks, record=record)
    assert_effect(lab.run(scenario, "sim", None), effect)


@whole_and_in_segments
@pytest.mark.parametrize(
    ("fault", "field", "other_gain"),
    [
        ({"kind": "gain", "factor": 1.5}, "position", KD),
        ({"kind": "rate_limit", "rate": "1 rad/s"}, "position", KD),
        (FROZEN | {"start": "20 ms"}, "position", KD),
        ({"kind": "dead_zone", "width": "0.1 rad/s"}, "velocity", KP),
    ],
    ids=["gain", "rate_limit", "frozen", "dead_zone"],
)
@pytest.mark.parametrize("effect", ["none", "observed"])
def test_a_setpoint_acts_only_through_its_gain(lab, record, fault, field, other_gain, effect):
    moves = {f"wheel.{field}": ramp("1 rad" if field == "position" else "1 rad/s")}
    commands = {"wheel.position": "0 rad"} | KP | KD, moves | (other_gain if effect == "none" else KP | KD)
    scenario = procedure(lab, *commands, faults=[fault | {"during": "s1"}], record=record)
    assert_effect(lab.run(scenario, "sim", None), effect)
    assert len(list(prepare(scenario, Options("sim")).warnings())) == (effect == "none")


@whole_and_in_segments
def test_a_gain_in_a_step_that_the_fault_does_not_change_is_no_effect(lab, record):
    rest = {"wheel.position": "0 rad"} | KP | KD
    commands = rest, rest, {"wheel.position": ramp("1 rad")} | KD
    assert_effect(
        lab.run(procedure(lab, *commands, faults=[{"kind": "gain", "factor": 2}], record=record), "sim"), "none"
    )


FRICTION = "axes.arm.emulator.coulomb_friction=5 N*m"


@pytest.mark.parametrize("key", ["overrides", "test_values"])
@pytest.mark.parametrize(("form", "state"), [("sim", "simulated"), (None, "real")])
def test_a_change_to_an_emulator_that_is_not_in_the_run_is_refused(lab, key, form, state):
    link = {"interface": "slcan", "bitrate": 1000000, "channel": str(lab.folder / "no-port")}
    axes = {name: DRIVE | {"node": n + 1, "twin": AXIS["twin"]} for n, name in enumerate(["shoulder", "elbow"])}
    rig = write_rig(lab, links={"can0": link}, axes=axes, groups={"arm": list(axes)})
    with pytest.raises(FileError, match=f"shoulder is {state}.*--as lockstep"):
        prepare(arm_scenario(lab), Options(rig, form, **{key: [FRICTION]}))
    assert not prepare(arm_scenario(lab), Options(rig, "lockstep", **{key: [FRICTION]})).rig.unused_emulators(FRICTION)


def test_a_campaign_notes_a_change_to_an_emulator_that_is_not_in_the_run(lab):
    changes = dict([FRICTION.split("=")])
    run = lab.run(arm_scenario(lab, duration="0.1 s"), arm_rig(lab), "sim", changes, labels={CAMPAIGN: "night"})
    assert run.record.plan.unused_overrides == {FRICTION: ["shoulder", "elbow"]}
    assert any("NO EFFECT on shoulder, elbow" in note for note in run.evaluation.notes)
