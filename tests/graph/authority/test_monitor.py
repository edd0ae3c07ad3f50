"""The authority monitor in whole runs: what it refuses, what then has control, and the verdict."""

import json
import shutil

import numpy as np
import pytest

from support.authority import pilot, reasons_refused
from support.lab import ODRIVE, cruise, profile
from twinrig.analysis.judge.verdict import judge
from twinrig.record.reader import RunFolder
from twinrig.runner.options import Options, prepare
from twinrig.schema.authority import InControl
from twinrig.util.errors import FileError

UNTIL_HALFWAY = "time < 0.5 s"
PAIR = """import twinrig

@twinrig.policy(writes={"left": "rad/s", "right": "rad/s"})
def pair(inputs, outputs, parameters, state, clock):
    outputs.left, outputs.right = 10.0, -100.0 * clock.time_s
"""
SIM = {"rig": "sim", "form": "sim"}


@pytest.mark.parametrize("rig", ["sim", ODRIVE])
@pytest.mark.parametrize("name", ["crossing-pilot", "crossing-shadow"])
def test_the_shipped_scenarios_pass_and_get_the_same_result_from_a_copied_folder(lab, name, rig):
    run = lab.run(name, rig)
    assert run.verdict == "pass", run.reasons
    copy = shutil.copytree(run.path, lab.folder / "elsewhere")
    stored = json.loads((run.path / "run.json").read_text())
    assert judge(RunFolder.read(copy)).to_json() == stored | {"path": str(copy)}
    assert stored.keys() & {"authority", "shadow"}


def test_a_granted_policy_drives_as_it_would_alone_and_keeps_its_fingerprint(lab):
    alone, guarded = lab.run(lab.scenario(), **SIM), lab.run(pilot(lab), **SIM)
    assert np.array_equal(alone["wheel.velocity"], guarded["wheel.velocity"])
    identities = json.loads((alone.path / "identities.json").read_text())
    assert guarded.result["authority"]["policy_fingerprint"] == identities["policy_fingerprint"]
    assert guarded.result["authority"]["greatest"]["speed_mps"] == pytest.approx(0.5, rel=0.05)


def test_a_scenario_without_authority_effects_or_shadow_has_none_of_their_rows(lab):
    session = lab.start(lab.scenario(), **SIM).session
    words = ("authority", "effect", "shadow", "formulas", "fallback", "proposed")
    assert not [row for row in session.instance.compiled.rows if any(word in row for word in words)]
    assert not session.raise_event("new_residual_mode")
    assert not session.wait().result.keys() & {"authority", "effects", "shadow"}
    assert not (lab.runs / "ledger.sqlite").exists()


@pytest.mark.parametrize(
    ("reason", "changes"),
    [
        ("asset", {"grant": {"rigs": ["another"]}}),
        ("policy_version", {"grant": {"policy": cruise("20.1 rad/s")}}),
        ("policy_version", {"manifest": {"policy_fingerprint": "0123456789abcdef"}}),
        ("zone", {"grant": {"zones": ["dock"]}, "context": {"zone": "yard"}}),
        ("payload", {"grant": {"permitted_payload_kg": [0, 180]}, "context": {"payload": "0.2 t"}}),
        ("hours", {"grant": {"hours": "22:00-06:00"}}),
        ("hours", {"grant": {"hours": "09:00-17:00", "time_zone": "Asia/Tokyo"}}),
        ("expired", {"grant": {"valid_for": "7 d"}}),
        ("expired", {"grant": {"valid_from": "2026-02-01"}}),
        ("expired", {"grant": {"valid_from": "2020-01-01"}, "context": {"date": None}}),
        ("command_schema", {"grant": {"commands": {"wheel.torque": ["-1 N*m", "1 N*m"]}}}),
        ("emergency_stop", {"context": {"emergency_stop": "false"}}),
    ],
)
def test_a_policy_that_never_had_authority_moves_nothing_and_is_invalid(lab, reason, changes):
    run = lab.run(pilot(lab, duration="0.1 s", **changes), **SIM)
    assert (run.verdict, reasons_refused(run)) == ("invalid", {reason})
    assert run["wheel.proposed.velocity"].max() > 5
    assert not run["wheel.sent.velocity"].any()


@pytest.mark.parametrize(("serial_number", "refused"), [("3a61", set()), ("3A62", {"asset"})])
def test_the_asset_is_identified_by_the_reported_serial_number(lab, serial_number, refused):
    scenario = pilot(lab, {"devices": {"wheel": f"00000000{serial_number}"}}, duration="0.1 s")
    run = lab.run(scenario, changes={"axes.wheel.serial_number": "3A61"})
    assert reasons_refused(run) == refused


def test_a_refusal_hands_control_to_the_fallback_in_the_same_tick_though_the_policy_is_stalled(lab):
    fallback = profile("velocity", ("0 s", "0 rad/s"), ("1 s", "10 rad/s"))
    stall = {"kind": "policy_stall", "start": "0.49 s", "duration": "30 ms"}
    run = lab.run(
        pilot(lab, None, {"emergency_stop": UNTIL_HALFWAY}, None, {"fallback": fallback}, faults=[stall]), **SIM
    )
    late = run["time"] >= 0.5
    assert np.array_equal(run["authority.granted"] == 0, late)
    assert run["wheel.sent.velocity"][late] == pytest.approx(10 * run["time"][late])
    assert run.verdict == "fail"
    assert run.reason_codes == ["authority_violated"]
    assert "0.5 s" in run.reasons[0] and "emergency_stop" in run.reasons[0]


@pytest.mark.parametrize(
    "policy",
    [
        cruise(),
        profile("torque", ("0 s", "0.03 N*m"), ("1 s", "0.03 N*m")),
        profile("position", ("0 s", "0 rad"), ("1 s", "20 rad")),
    ],
    ids=lambda policy: policy["command"],
)
def test_the_built_in_fallback_brings_each_mode_to_rest(lab, policy):
    authority = {"expect": ["emergency_stop"], "deceleration": "100 rad/s^2"}
    run = lab.run(pilot(lab, None, {"emergency_stop": UNTIL_HALFWAY}, None, authority, policy=policy), **SIM)
    assert run.verdict == "pass", run.reasons
    speeds = run["wheel.velocity"][run["time"] >= 0.5]
    assert speeds[0] > 15
    assert speeds.max() < 1.05 * speeds[0]
    assert abs(speeds[-1]) < 0.5


def test_a_fallback_that_exceeds_the_grant_is_replaced_by_the_built_in_stop(lab):
    authority = {"fallback": profile("velocity", ("0 s", "0 rad/s"), ("1 s", "60 rad/s"))}
    run = lab.run(pilot(lab, None, {"emergency_stop": UNTIL_HALFWAY}, None, authority), **SIM)
    assert 47 < run["wheel.sent.velocity"].max() <= 48
    assert (run["authority.in_control"][-1], run["wheel.sent.velocity"][-1]) == (InControl.STOP, 0)


def test_stale_feedback_causes_a_refusal(lab):
    live = lab.start(pilot(lab, expect=[{"event": "silence"}])).until(0.5)
    live.override("muted", 1)
    run = live.until(0.7).session.abort("the test has seen enough")
    assert run["authority.granted"][run["time"] <= 0.5].all()
    assert not run["authority.granted"][run["wheel.age"] > run.record.plan.axes["wheel"].max_ages_s["age"]].max()


def test_a_jump_of_position_counts_as_speed(lab):
    jump = profile("position", ("0 s", "0 rad"), ("0.5 s", "0 rad"), ("0.502 s", "30 rad"))
    run = lab.run(pilot(lab, policy=jump), **SIM)
    assert reasons_refused(run) == {"commanded_speed"}
    assert np.abs(run["wheel.position"]).max() < 0.01


def test_overspeed_causes_a_refusal_and_authority_returns_only_after_a_pause(lab):
    run = lab.run(pilot(lab, policy=profile("torque", ("0 s", "0.1 N*m"), ("1 s", "0.1 N*m"))), **SIM)
    first, pause, *_ = run.result["authority"]["refusals"]
    assert (first["reason"], pause["reason"]) == ("speed", "recovering")
    assert pause["to_s"] - first["to_s"] == pytest.approx(0.2, abs=0.003)
    assert run["wheel.velocity"].max() < 49.5


def test_an_expected_refusal_that_never_comes_fails(lab):
    run = lab.run(pilot(lab, authority={"expect": ["zone"]}, duration="0.3 s"), **SIM)
    assert (run.verdict, run.reason_codes) == ("fail", ["authority_violated"])
    assert "expected" in run.reasons[0] and "zone" in run.reasons[0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"grant": {"zones": ["dock"]}}, r"yaml:\d+: authority.context.zone is missing"),
        ({"grant": {"permitted_payload_kg": [0, 1]}}, "context.payload is missing"),
        ({"grant": {"maximum_traffic": 0}}, "context.traffic is missing"),
        ({"grant": {"envelope": {"slope": ["0 deg", "2 deg"]}}}, "context.envelope.slope is missing"),
        ({"context": {"emergency_stop": None}}, "context.emergency_stop is missing"),
        ({"context": {"travel": None}}, "context.travel is missing"),
        ({"context": {"speed": "wheel.velocity"}}, "it must be in m/s"),
        ({"grant": {"valid_from": None}}, r"json:\d+: authority.valid_from is missing"),
        ({"grant": {"policy": None}}, "policy_fingerprint is missing.* is [0-9a-f]{64}"),
        ({"grant": {"fallback": "creep"}}, "names the fallback creep"),
        ({"grant": {"hours": "6-22"}}, "such as 06:00-22:00"),
        ({"grant": {"commands": {"wheel.velocity": ["0 m", "1 m"]}}}, "does not convert to rad/s"),
        ({"authority": {"fallback": profile("torque", ("0 s", "0 N*m"))}}, "wheel in velocity mode"),
        ({"authority": {"expect": ["zones"]}}, "Did you mean zone"),
    ],
)
def test_missing_or_invalid_grant_inputs_are_refused(lab, changes, words):
    with pytest.raises(FileError, match=words):
        prepare(pilot(lab, **changes), Options())


def test_a_bench_needs_an_alert_and_a_fingerprint_and_uses_the_real_date(lab):
    port = {"links.can0.channel": str(lab.folder / "no-such-port")}
    with pytest.raises(FileError, match=r"actions\.alert is missing"):
        prepare(pilot(lab), Options(lab.rig(changes=port | {"actions": {}})))
    bench = Options(lab.rig(changes=port | {"actions.alert": {"command": "true"}}))
    with pytest.raises(FileError, match="policy_fingerprint is missing"):
        prepare(pilot(lab), bench)
    assert prepare(pilot(lab, manifest={"policy_fingerprint": "0" * 12}), bench).parts.grant.date is None


def test_a_policy_in_plain_python_that_gives_nan_is_refused_before_the_rig_trips(lab):
    lab.write("odd.py", "def odd(inputs, time_s):\n    return {'speed': float('nan') if time_s > 0.5 else 20.0}\n")
    policy = {"kind": "python", "function": "./odd.py:odd", "rate": "50 Hz", "writes": {"speed": "rad/s"}}
    policy["connect"] = {"speed": "wheel.command.velocity"}
    fingerprint = prepare(lab.scenario(policy=policy), Options()).binding.components[0].identity.fingerprint
    run = lab.run(pilot(lab, {"policy": None}, None, {"policy_fingerprint": fingerprint}, policy=policy), **SIM)
    assert (run.verdict, reasons_refused(run)) == ("fail", {"command_schema", "commanded_speed"})
    assert (run["wheel.sent.velocity"].max(), run["wheel.sent.velocity"][-1]) == (20, 0)


@pytest.mark.slow
def test_one_axis_outside_the_grant_stops_them_all(lab):
    lab.write("pair.py", PAIR)
    axis = {"driver": "direct", "limits": {"velocity": "60 rad/s", "torque": "0.4 N*m"}}
    axis["twin"] = {"inertia": "4e-4 kg*m^2", "velocity_gain": "0.025 N*m*s/rad"}
    tree = {"version": 1, "name": "sim", "clock": "virtual", "axes": {"left": axis, "right": axis}}
    rig = lab.write("pair.rig.yaml", json.dumps(tree))
    policy = {"kind": "./pair.py:pair", "connect": {name: f"{name}.command.velocity" for name in ("left", "right")}}
    keys = {"policy": policy, "checks": [{"name": "sane", "always": "left.age >= 0 s"}]}
    fingerprint = prepare(lab.scenario(**keys), Options(rig)).binding.components[0].identity.fingerprint
    run = lab.run(pilot(lab, {"policy": None}, None, {"policy_fingerprint": fingerprint}, **keys), rig, "sim")
    assert reasons_refused(run) == {"commanded_speed", "command_schema"}  # it ends up beyond the rig's limit too
    assert (run["left.sent.velocity"].max(), run["right.sent.velocity"].min()) == (10, pytest.approx(-48, abs=0.21))
    assert run["left.sent.velocity"][-1] == run["right.sent.velocity"][-1] == 0
