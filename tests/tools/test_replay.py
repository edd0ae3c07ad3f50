"""`twinrig replay`: running again, and trying other checks or another policy on a recording."""

import json
import os
import pty
import select

import numpy as np
import pytest
from typer.testing import CliRunner

from support.lab import LOOSE_TIMING, cruise
from twinrig.analysis.run import open_run
from twinrig.cli import app

LOSS = {"kind": "packet_loss", "direction": "command", "probability": "30 %"}
WHEN_FAST = {"kind": "saturation", "torque": "0.02 N*m", "when": "wheel.velocity > 10 rad/s", "duration": "0.1 s"}
SKEW = {"kind": "clock_skew", "skew": "-10 %", "start": "0.1 s"}
SLOW = {"name": "slow", "always": "wheel.velocity <= 30 rad/s"}
GENTLE = {"name": "gentle", "always": "abs(wheel.command.torque) <= 0.25 N*m"}
HOLD = """
import twinrig

@twinrig.policy(
    parameters={"kp": "N*m*s/rad"},
    state=["integral"],
    reads={"speed": "rad/s", "last": "N*m"},
    writes={"torque": "N*m"},
    connect={"speed": "wheel.seen.velocity", "last": "wheel.sent.torque", "torque": "wheel.command.torque"},
)
def hold(inputs, outputs, gains, state, clock):
    state.integral += (20.0 - inputs.speed) * clock.dt_s
    outputs.torque = gains.kp * (20.0 - inputs.speed) + 0.01 * state.integral + 0.01 * inputs.last
"""


@pytest.fixture
def replay(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)

    def invoke(run, *words, as_json=True):
        done = CliRunner().invoke(app, ["replay", str(run.path), *map(str, words), *["--json"] * as_json])
        return done.exit_code, json.loads(done.stdout) if as_json else done.stdout

    return invoke


def speed_loop_scenario(lab, kp=0.01, **keys):
    policy = {"kind": f"{lab.write('hold.py', HOLD)}:hold", "kp": f"{kp} N*m*s/rad"}
    return lab.scenario(**{"policy": policy, "checks": [SLOW, GENTLE], **keys})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("rig", "form"), [("sim", None), ("emulated-odrive", "lockstep")])
def test_a_virtual_run_replays_bit_for_bit(lab, replay, rig, form):
    run = lab.run(lab.scenario(faults=[LOSS, WHEN_FAST, SKEW], checks=[SLOW]), rig, form, seed=41)
    code, again = replay(run)
    assert (code, again["seed"], again["labels"]) == (0, 41, {"replay_of": run.path.name})
    found = again["replay"]
    assert found["identical"] and found["verdict_agrees"] and found["margins_agree"] and not found["caveats"]
    new = open_run(again["path"])
    assert new.path != run.path and new.record.signal_table.num_rows == run.record.signal_table.num_rows
    assert new.frames.select(["rig_time", "data", "fate"]).equals(run.frames.select(["rig_time", "data", "fate"]))
    assert "bit for bit" in replay(run, as_json=False)[1]


def test_a_conditional_fault_acts_when_it_did_unless_its_window_is_changed(lab, replay):
    run = lab.run(lab.scenario(faults=[WHEN_FAST], checks=[SLOW]), "sim", None)
    _, slower = replay(run, "--set", "policy.points[1][1]=5 rad/s")
    assert open_run(slower["path"])["wheel.velocity"].max() < 10
    assert np.array_equal(open_run(slower["path"])["fault.saturation.active"], run["fault.saturation.active"])
    assert not slower["replay"]["margins_agree"] and slower["replay"]["first_difference"]["time_s"] < 0.01
    assert slower["replay"]["margins"]["slow"]["change"] > 10
    _, longer = replay(run, "--set", "faults[0].duration=0.2 s")
    assert open_run(longer["path"])["fault.saturation.active"].sum() == 100


def test_a_fault_on_demand_is_repeated_and_a_live_action_gives_a_caveat(lab, replay):
    live = lab.start(lab.scenario(faults=[LOSS | {"on_demand": True}]), "sim", None).until(0.1)
    live.session.instance.request_value("fault.packet_loss.demanded_s", 0.1)
    live.until(0.5).rearm()
    run = live.wait()
    code, again = replay(run)
    assert code == 0 and again["faults"] == run.result["faults"] and again["faults"][0]["eligible"] == 50
    assert "cannot repeat: the action rearm" in again["replay"]["caveats"][0]


def test_timed_faults_continue_after_the_recording_ends(lab, replay):
    run = lab.start(lab.scenario(faults=[LOSS | {"start": "0.5 s"}]), "sim", None).until(0.2).session.abort("enough")
    code, again = replay(run)
    assert code == 0 and not again["replay"]["verdict_agrees"] and "ends early" in again["replay"]["caveats"][0]


def test_changed_policy_code_gives_a_caveat(lab, replay):
    run = lab.run(lab.scenario(), "sim", None)
    identities = json.loads((run.path / "identities.json").read_text())
    (run.path / "identities.json").write_text(json.dumps(identities | {"policy_hash": "0" * 64}))
    (caveat,) = replay(run)[1]["replay"]["caveats"]
    assert "policy" in caveat and identities["policy_hash"][:12] in caveat and "0" * 12 in caveat
    assert caveat in replay(run, as_json=False)[1]


def test_a_real_port_is_not_used_without_rig_and_arm(lab, replay):
    far_end, port = pty.openpty()
    try:
        rig = lab.rig(changes={"links.can0.channel": os.ttyname(port)})
        run = lab.run(lab.scenario(), rig, None)
        assert (run.verdict, run.result["form"]) == ("blocked", "bench")
        for words in ([], ["--rig", rig]):
            code, again = replay(run, *words)
            assert (code, again["form"], again["timing"]["clock"]) == (0, "lockstep", "virtual")
        for words in (["--arm"], ["--as", "emulated"]):
            code, refusal = replay(run, *words)
            assert code == 2 and "--rig" in refusal["error"]
        assert not select.select([far_end], [], [], 0)[0]
    finally:
        os.close(far_end), os.close(port)


@pytest.mark.realtime
def test_rig_and_arm_run_in_real_time_and_that_run_can_be_replayed(lab, replay):
    scenario = speed_loop_scenario(lab, duration="0.5 s", faults=[SKEW])
    _, again = replay(lab.run(scenario), "--rig", lab.rig(changes=LOOSE_TIMING), "--arm")
    assert again["form"] == "emulated" and not again["replay"]["identical"]
    real = open_run(again["path"])
    assert replay(real)[1]["form"] == "lockstep"
    cut_short = not real.record.ran_to_its_end  # the policy did not run in the tick of a trip
    assert replay(real, "--policy", scenario)[1]["recording"]["commands"][0]["differing"] <= cut_short


def test_other_checks_are_judged_as_a_run_would_and_nothing_is_stored(lab, replay):
    run = lab.run(lab.scenario(checks=[SLOW]), "sim", None)
    stricter = lab.scenario(checks=[SLOW | {"always": "wheel.velocity <= 10 rad/s"}])
    expected, before = lab.run(stricter, "sim", None).result, contents(lab.folder)
    code, judged = replay(run, "--checks", stricter)
    assert code == 1 and judged["checks"] == expected["checks"] and judged["recording"]["original_verdict"] == "pass"
    assert "From a recording, open-loop" in replay(run, "--checks", stricter, as_json=False)[1]
    assert contents(lab.folder) == before
    assert replay(open_run(expected["path"]), "--checks", lab.scenario(checks=[SLOW]))[0] == 0
    code, refusal = replay(run, "--checks", lab.scenario(checks=[SLOW | {"always": "world.gap > 0 m"}]))
    assert code == 2 and "checks[0].always" in refusal["error"]
    assert replay(run, "--checks", stricter, "--arm")[0] == 2


def test_a_bad_recording_never_passes(lab, replay):
    easy = lab.scenario(checks=[SLOW])
    aborted = lab.start(easy, "sim", None).until(0.5).session.abort("enough")
    invalid = lab.run(lab.scenario(checks=[SLOW | {"between": ["5 s", "6 s"]}]), "sim", None)
    assert [replay(run, "--checks", easy)[0] for run in (aborted, invalid)] == [5, 3]


def test_the_recorded_policy_gives_the_recorded_commands(lab, replay):
    scenario = speed_loop_scenario(lab, faults=[SKEW, LOSS | {"direction": "feedback"}])
    run = lab.run(scenario)
    code, judged = replay(run, "--policy", scenario)
    assert code == 0 and judged["recording"]["commands"][0]["differing"] == 0
    assert judged["checks"] == run.result["checks"][1:] and judged["recording"]["not_judged"] == ["slow"]


def test_a_changed_policy_is_compared_and_judged(lab, replay):
    run, changed = lab.run(speed_loop_scenario(lab), "sim", None), speed_loop_scenario(lab, kp=0.02)
    before = contents(lab.runs)
    code, judged = replay(run, "--policy", changed)
    (command,), more = judged["recording"]["commands"], 0.01 * (20 - run["wheel.seen.velocity"])
    assert (command["rms"], command["max"]) == pytest.approx((np.sqrt(np.mean(more**2)), np.abs(more).max()))
    assert code == 1 and judged["checks"][0]["margin"] == pytest.approx(0.25 - max(run["wheel.command.torque"] + more))
    assert "wheel.command.torque differs in" in replay(run, "--policy", changed, as_json=False)[1]
    assert contents(lab.runs) == before


def test_a_policy_whose_outputs_have_no_check_does_not_pass(lab, replay):
    code, judged = replay(
        lab.run(speed_loop_scenario(lab), "sim", None), "--policy", lab.scenario(policy=cruise(), checks=[SLOW])
    )
    assert code == 3 and "no check names an output" in judged["reasons"][-1]
    differing = {command["signal"] for command in judged["recording"]["commands"] if command["differing"]}
    assert differing == {"wheel.command.torque", "wheel.command.velocity"}


def test_a_python_policy_has_one_tick_of_delay_and_its_error_aborts(lab, replay):
    run = lab.run(speed_loop_scenario(lab), "sim", None)
    lab.write("plain.py", "def push(inputs, time_s, until):\n    assert time_s < until\n    return 0.01 * inputs.speed")
    policy = {
        "kind": "python",
        "function": f"{lab.folder}/plain.py:push",
        "rate": "500 Hz",
        "parameters": {"until": "2 s"},
    }
    policy |= {"reads": {"speed": "rad/s"}, "writes": {"torque": "N*m"}}
    policy["connect"] = {"speed": "wheel.seen.velocity", "torque": "wheel.command.torque"}
    scenario = lab.scenario(policy=policy, measurements=[{"name": "usual", "mean": "wheel.command.torque"}])
    expected = np.append(0, 0.01 * run["wheel.seen.velocity"][:-1])
    _, judged = replay(run, "--policy", scenario)
    assert judged["measurements"][0]["value"] == pytest.approx(expected.mean(), rel=2e-3)
    rms = np.sqrt(np.mean((expected - run["wheel.command.torque"]) ** 2))
    assert judged["recording"]["commands"][0]["rms"] == pytest.approx(rms)
    assert replay(lab.run(scenario, "sim", None), "--policy", scenario)[1]["recording"]["commands"][0]["max"] == 0
    code, judged = replay(run, "--policy", scenario, "--set", "policy.parameters.until=0.5 s")
    assert code == 5 and "at 0.5 s, the policy raised AssertionError" in judged["reasons"][0]
