"""One run for each validity condition, which that condition alone keeps from passing."""

import json

import pytest

from support import sabotage
from support.authority import STOP, pilot
from support.evidence import edit_events, edit_json
from support.lab import ROOT, cruise, profile
from support.robots import DRIVE, arm_rig, arm_scenario
from support.roles import EXTERNAL, GATEWAY, SERVED, SET_STATE, Controller
from twinrig import open_run
from twinrig.analysis.judge.verdict import judge
from twinrig.analysis.validity import conditions
from twinrig.record.reader import RunFolder
from twinrig.util.reason_codes import ReasonCode

LOSS = {"kind": "packet_loss", "direction": "command", "probability": "20 %"}
BLACKOUT = {"kind": "blackout", "direction": "command", "start": "0.4 s", "duration": "0.3 s"}
UNDER_30 = {"name": "overspeed", "always": "wheel.velocity < 30 rad/s"}
BRAKING = {"kind": "braking", "assumed_friction": 0.35, "assumed_latency": "180 ms", "margin": "0.2 m"}
READS_SEEN = {"name": "seen", "always": "wheel.seen.velocity < 30 rad/s"}
BIAS = {"kind": "bias", "offset": "1 rad/s"}
TRIPS = {"faults": [BLACKOUT], "expect": [{"event": "watchdog"}]}
RUNS = {}


def breaks(code):
    return lambda make: RUNS.setdefault(code, make)


def with_keys(code, **keys):
    RUNS[code] = lambda lab: lab.run(lab.scenario(**keys))


def with_knob(code, override, from_s=0.0, value=1, **keys):
    @breaks(code)
    def make(lab):
        live = lab.start(lab.scenario(**keys)).until(from_s)
        live.override(override, value)
        return live.wait()


def with_closing(code, change):
    """For what only an overloaded computer brings about. The tests of links make the same counts for real."""

    @breaks(code)
    def make(lab):
        folder = lab.run().path
        edit_events(folder, lambda events: change(next(event for event in events if event["kind"] == "closed")))
        return open_run(folder)


def python_policy(lab, text, **keys):
    lab.write("mine.py", text)
    policy = {"kind": "python", "function": "./mine.py:policy", "rate": "50 Hz", "writes": {"speed": "rad/s"}}
    return policy | {"connect": {"speed": "wheel.command.velocity"}} | keys


with_knob("velocity_scale_wrong", "velocity_error", value=-0.2)
with_keys("stimulus_incomplete", duration="0.2 s")
with_keys(
    "steps_incomplete",
    policy=None,
    steps=[{"name": "go", "until": "time > 2 s", "within": "3 s", "command": {"wheel.velocity": "5 rad/s"}}],
)
with_keys("window_incomplete", checks=[UNDER_30 | {"between": ["0.5 s", "8 s"]}])
with_keys("world_not_done", world={"kind": "braking_lab"}, policy=BRAKING, duration="0.1 s")
with_keys("action_not_done", actions=[{"at": "5 s", "do": "alert"}])
with_keys("effect_not_tested", effects=[STOP | {"when": "wheel.velocity > 50 rad/s", "within": "0.2 s"}])
with_keys("drive_dropped_out", faults=[BLACKOUT], checks=[UNDER_30])
with_keys("fault_not_injected", faults=[LOSS | {"when": "wheel.velocity > 50 rad/s"}])
with_keys("fault_no_effect", faults=[{"kind": "bias", "offset": "1 rad/s"}])
with_keys(
    "data_missing",
    checks=[{"name": "never", "whenever": "wheel.velocity > 50 rad/s", "then": "wheel.age < 1 s", "within": "1 ms"}],
)
with_keys("no_checks", checks=None)
with_keys(
    "fault_level_missed",
    faults=[{"kind": "stale_frames", "direction": "feedback", "age": "9 s"}],
    checks=[{"name": "seen", "always": "wheel.seen.velocity < 30 rad/s"}],
)
with_knob("command_not_followed", "ignores_setpoint", checks=[UNDER_30])
with_knob("fault_contradicted", "ignores_limit", faults=[{"kind": "saturation", "torque": "0.005 N*m"}])
with_closing("record_lost", lambda closing: closing.update(lost={"rows": 3}))
with_closing("receive_backlog", lambda closing: closing["links"]["can0"].update(backlog_s=0.5))
with_closing("queue_overflow", lambda closing: closing["links"]["can0"].update(overflow=2))
with_closing("frames_unsent", lambda closing: closing["links"]["can0"].update(unsent=900))


@breaks("readback_frozen")
def frozen_for_a_while(lab):
    live = lab.start(lab.scenario(checks=[UNDER_30])).until(0.5)
    live.override("freezes_feedback", 1)
    live.until(0.9).override("freezes_feedback", 0)
    return live.wait()


@breaks("run_incomplete")
def shorter_than_planned(lab):
    folder = lab.run().path
    edit_json(folder / "plan.json", lambda plan: plan.update(duration_s=2.0))
    edit_events(folder, lambda _: None)
    return open_run(folder)


@breaks("timing_budget_exceeded")
def late_ticks(lab):
    folder = lab.run(form="sim").path  # it has no link, whose conditions read the same budget
    edit_json(folder / "plan.json", lambda plan: plan["timing"].update(max_gap=-1.0))
    edit_events(folder, lambda _: None)
    return open_run(folder)


@breaks("test_incomplete")
def skipped_halfway(lab):
    folder = lab.run().path
    edit_events(folder, lambda events: events.append({"kind": "undelivered", "reason": "the test was skipped"}))
    return open_run(folder)


@breaks("policy_silent")
def policy_that_is_never_asked(lab):
    policy = python_policy(lab, "def policy(inputs, time_s):\n    return 0.0\n")
    return lab.run(lab.scenario(policy=policy, faults=[{"kind": "policy_stall"}], duration="0.2 s"))


@breaks("no_authority")
def outside_its_zone(lab):
    return lab.run(pilot(lab, {"zones": ["dock"]}, {"zone": "yard"}))


@breaks("drive_not_enabled")
def controller_that_never_enables(lab):
    controller = Controller(lab, SERVED, duration="0.3 s")
    controller.hold(5, 1)
    return controller.live.wait()


@breaks("controller_silent")
def controller_that_never_commands(lab):
    controller = Controller(lab, SERVED | {"axes.wheel.watchdog": "900 ms"}, duration="0.3 s")
    controller.enable()
    return controller.live.wait()


@breaks("frames_blocked")
def controller_that_reboots_its_drive(lab):
    controller = Controller(lab, GATEWAY, duration="0.3 s")
    controller.enable()
    controller.send_command(0x16, "B", 0)
    controller.hold(5, 1)
    return controller.live.wait()


@breaks("command_not_sent")
def torque_limit_next_to_zero(lab):
    policy = profile("torque", ("0 s", "0.1 N*m"))
    return lab.run(lab.scenario(policy=policy), changes={"axes.wheel.limits.torque": "1e-6 N*m"})


@breaks("load_not_applied")
def load_motor_that_is_too_weak(lab):
    real = DRIVE | {"node": 1, "twin": {"inertia": "0.05 kg*m^2"}, "stop": {"method": "brake"}}
    weak = real | {"node": 2, "shaft": "shoulder", "limits": DRIVE["limits"] | {"torque": "2 N*m"}}
    axes = {"shoulder": real, "elbow": {"driver": "direct", "limits": DRIVE["limits"]}, "load": weak}
    return lab.run(arm_scenario(lab, start={"pose": {"arm": "0.6 rad"}}), arm_rig(lab, axes=axes))


@breaks("no_readback")
def silent_observed_drive(lab):
    return lab.run(lab.scenario(policy=EXTERNAL), changes={"axes.wheel.role": "observed"}, emulator={"muted": 1})


@breaks("no_sample_in_window")
def window_between_two_samples(lab):
    scenario = lab.scenario(checks=[UNDER_30 | {"between": ["0.510 s", "0.514 s"]}])
    return lab.run(
        scenario, changes={"axes.wheel.feedback_rate": "20 Hz", "axes.wheel.emulator.feedback_period": "50 ms"}
    )


@breaks("unlisted_policy_file")
def table_that_the_grant_does_not_cover(lab):
    table = lab.write("table.txt", "5")
    policy = python_policy(lab, f"def policy(inputs, time_s):\n    return float(open({str(table)!r}).read())\n")
    fingerprint = lab.prepare(lab.scenario(policy=policy)).graph.binding.components[0].identity.fingerprint
    return lab.run(pilot(lab, {"policy": None}, None, {"policy_fingerprint": fingerprint}, policy=policy))


@pytest.mark.parametrize("code", RUNS)
def test_the_condition_alone_keeps_its_run_from_passing(lab, monkeypatch, code):
    sabotage.add_overrides(monkeypatch)
    run = RUNS[code](lab)
    assert (run.verdict, set(run.reason_codes)) == ("invalid", {code}), run.reasons
    assert json.loads((run.path / "run.json").read_text())["reason_codes"] == run.reason_codes
    monkeypatch.setattr(conditions, "CONDITIONS", [one for one in conditions.CONDITIONS if one.code != code])
    assert judge(RunFolder.read(run.path)).verdict == "pass"


def test_each_condition_has_such_a_run():
    assert sorted(condition.code for condition in conditions.CONDITIONS) == sorted(RUNS)


def test_the_manual_lists_each_code_and_each_condition():
    manual = (ROOT / "docs" / "validity.md").read_text()
    assert [code for code in ReasonCode if f"`{code}`" not in manual] == []
    assert [one.code for one in conditions.CONDITIONS if f"| `{one.code}` | {one.statement} |" not in manual] == []


@pytest.mark.parametrize(
    "keys",
    [
        {"expect": [{"event": "watchdog"}]},
        {"checks": [{"name": "off", "finally": "wheel.state != enabled"}]},
        {"checks": [{"name": "tripped", "finally": "wheel.events.watchdog == 1"}]},
    ],
)
def test_a_dropout_that_the_scenario_expects_or_checks_is_valid(lab, keys):
    assert lab.run(lab.scenario(faults=[BLACKOUT], **keys)).verdict == "pass"


@pytest.mark.parametrize(
    "check",
    [
        {"always": "wheel.state == enabled", "between": ["0 s", "0.2 s"]},
        {"eventually": "wheel.state == enabled"},
        {"whenever": "0.05 s < time < 0.1 s", "then": "wheel.state == enabled", "within": "10 ms"},
        {"always": "wheel.events.reboot == 0"},
        {"eventually": "wheel.sent.enabled == 1"},
    ],
)
def test_a_check_that_cannot_see_the_dropout_excuses_nothing(lab, check):
    run = lab.run(lab.scenario(faults=[BLACKOUT], checks=[UNDER_30, {"name": "on", **check}]))
    assert run.reason_codes == ["drive_dropped_out"]


def test_a_state_check_does_not_excuse_a_drive_that_ignores_its_commands(lab, monkeypatch):
    sabotage.add_overrides(monkeypatch)
    run = lab.run(
        lab.scenario(checks=[{"name": "on", "always": "wheel.state == enabled"}]), emulator={"ignores_setpoint": 1}
    )
    assert run.reason_codes == ["command_not_followed"]


@pytest.mark.parametrize(
    ("from_s", "until_s", "verdict"), [(0, 0.05, "invalid"), (0.8, 2, "invalid"), (0.2, 2, "pass")]
)
def test_a_served_drive_must_be_enabled_for_most_of_a_checks_window(lab, from_s, until_s, verdict):
    controller = Controller(lab, SERVED, checks=[UNDER_30])
    controller.hold(20, from_s)
    controller.enable()
    controller.hold(20, until_s)
    if controller.live.session.is_running:
        controller.send_command(SET_STATE, "I", 1)
        controller.hold(20, 2)
    assert controller.live.wait().verdict == verdict


def test_a_failed_check_still_fails_when_the_drive_drops_out(lab):
    holds = {"name": "holds", "finally": "wheel.velocity > 19 rad/s"}
    run = lab.run(lab.scenario(faults=[BLACKOUT], checks=[holds]))
    assert (run.verdict, run.reason_codes) == ("fail", ["check_failed", "drive_dropped_out"])


def test_a_world_may_stay_unfinished_if_the_scenario_checks_that(lab):
    keys = {"world": {"kind": "braking_lab"}, "policy": BRAKING, "duration": "0.1 s"}
    assert lab.run(lab.scenario(**keys, checks=[{"name": "going", "finally": "world.done == 0"}])).verdict == "pass"
    once_done = {"name": "clear", "always": "world.done == 0 or world.clearance >= 0.25 m"}
    assert lab.run(lab.scenario(**keys, checks=[once_done])).reason_codes == ["world_not_done"]


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ({"policy": {"kind": "manual", "axis": "wheel", "command": "velocity"}}, "policy_silent"),
        ({"checks": [{"name": "twin", "always": "wheel.twin.velocity < 30 rad/s"}]}, "no_checks"),
        (
            {"faults": [LOSS | {"start": "0.8 s"}], "checks": [UNDER_30 | {"between": ["0 s", "0.7 s"]}]},
            "fault_no_effect",
        ),
        ({**TRIPS, "faults": [BLACKOUT, BIAS | {"start": "0.8 s"}], "checks": [READS_SEEN]}, "fault_no_effect"),
        ({**TRIPS, "policy": profile("velocity", ("0.8 s", "0 rad/s"), ("1 s", "40 rad/s"))}, "stimulus_incomplete"),
        ({"faults": [BIAS, {"kind": "stuck", "value": "3 rad/s"}], "checks": [READS_SEEN]}, "fault_no_effect"),
        ({**TRIPS, "actions": [{"at": "0.3 s", "do": "rearm"}]}, "action_not_done"),
        ({"faults": [{"kind": "policy_restart", "start": "0.8 s", "downtime": "0.4 s"}]}, "window_incomplete"),
        (
            {"faults": [{"kind": "delay", "direction": "command", "delay": "60 ms", "start": "0.96 s"}]},
            "window_incomplete",
        ),
        *(
            ({"faults": [LOSS | {"start": "0.7 s"}], "checks": None} | judged, "fault_no_effect")
            for judged in (
                {"checks": [{"name": "fast", "eventually": "wheel.velocity > 15 rad/s"}]},
                {"checks": [{"name": "fast", "eventually": "wheel.velocity > 15 rad/s", "held_for": "0.1 s"}]},
                {
                    "measurements": [
                        {"name": "rise", "time_from": "time > 0 s", "to": "wheel.velocity > 15 rad/s", "max": "1 s"}
                    ]
                },
            )
        ),
        ({"inputs": {"unused": {"step": {"to": "5 rad/s"}}}}, "stimulus_incomplete"),
        *(
            (
                {"policy": profile("velocity", ("0.8 s", "5 rad/s"), ("0.9 s", "50 rad/s")), "faults": [fault]},
                "stimulus_incomplete",
            )
            for fault in (
                {"kind": "clock_skew", "skew": "-20 %"},
                {"kind": "policy_stall", "start": "0.7 s"},
                {"kind": "policy_restart", "start": "0.5 s", "duration": "0.1 s"},
            )
        ),
    ],
)
def test_ordinary_mistakes_do_not_pass(lab, keys, code):
    assert lab.run(lab.scenario(**keys)).reason_codes == [code]


@pytest.mark.parametrize(
    ("injections", "codes"),
    [
        ([(0.4, 0.3)], []),
        ([(0.8, 5.0), (0.9, -1.0)], []),
        ([(0.8, 0.5)], ["window_incomplete"]),
        ([(0.4, 0.5), (0.5, 0.1)], ["window_incomplete"]),
    ],
    ids=["whole", "withdrawn", "past the end", "replaced"],
)
def test_an_injected_fault_must_last_as_long_as_was_asked(lab, injections, codes):
    live = lab.start(lab.scenario(faults=[LOSS | {"on_demand": True}]))
    for time_s, duration_s in injections:
        live.until(time_s).inject("packet_loss", duration_s)
    assert live.wait().reason_codes == codes


def test_a_pulse_between_two_ticks_is_refused(lab):
    pulse = profile("velocity", ("0.5003 s", "0 rad/s"), ("0.5006 s", "50 rad/s"), ("0.5009 s", "0 rad/s"))
    assert "falls between two ticks" in lab.refusal(policy=pulse)


def test_finishing_a_live_run_before_its_waveform_ends_is_invalid(lab):
    live = lab.start().until(0.1)
    live.finish()
    assert live.wait().reason_codes == ["stimulus_incomplete"]


@pytest.mark.parametrize(
    "fault",
    [LOSS | {"probability": "0 %"}, {"kind": "clock_skew", "skew": "0 %"}, {"kind": "gain", "factor": 1}],
)
def test_a_fault_at_level_zero_is_a_labelled_baseline(lab, fault):
    run = lab.run(lab.scenario(faults=[fault]))
    assert (run.verdict, run.result["faults"][0]["effect"]) == ("pass", "baseline")


def test_a_level_with_no_effect_is_valid_only_in_a_matrix(lab):
    limit = {"kind": "saturation", "torque": "0.3 N*m"}
    assert lab.run(lab.scenario(faults=[limit])).verdict == "invalid"
    swept = lab.scenario(faults=[limit], matrix={"faults[0].torque": ["0.3 N*m", "0.02 N*m"]}, policy=cruise())
    runs = [lab.run(swept, changes={"faults[0].torque": level}) for level in ("0.3 N*m", "0.02 N*m")]
    assert [(run.verdict, run.result["faults"][0]["effect"]) for run in runs] == [
        ("pass", "none"),
        ("pass", "observed"),
    ]
