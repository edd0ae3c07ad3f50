"""Checks on frames, in whole runs in virtual time."""

import json

import pytest

from support.lab import ROOT
from support.roles import ESTIMATES, GATEWAY, HEARTBEAT, NODE, SERVED, SET_VELOCITY, Controller
from twinrig import FileError
from twinrig.analysis.summary import summarise
from twinrig.release.gate.decision import decide
from twinrig.schema.scenario import load_scenario
from twinrig.studies.batch.vectorised import NotVectorisable, check_reductions
from twinrig.tools.replay.rejudge import rejudge

SETPOINT, BEAT, ESTIMATE = (NODE << 5 | command for command in (SET_VELOCITY, HEARTBEAT, ESTIMATES))
DBC = str(ROOT / "rigs" / "example-drive.dbc")
J1850 = {"signal": "Crc", "kind": "crc8", "polynomial": 0x1D, "start": 0xFF, "final_xor": 0xFF}
EVERY_10_MS = {"message": SETPOINT, "period": ["7 ms", "13 ms"]}


def checks(**frames):
    return [{"name": name, "between": keys.pop("between", None), "frames": keys} for name, keys in frames.items()]


def by_name(result):
    return {check["name"]: check for check in result["checks"]}


def outcome(check):
    return "broken" if check["broken"] else "held" if check["passed"] else check["missing"]


@pytest.mark.parametrize("role", [SERVED, GATEWAY], ids=["served", "gateway"])
def test_a_controllers_cadence_is_judged_on_its_own_side(lab, role):
    faults = [{"kind": "blackout", "direction": "command", "start": "0.3 s", "duration": "50 ms"}]
    wanted = checks(cadence=dict(EVERY_10_MS), steady={"message": SETPOINT, "jitter": "2 ms"})
    wanted += checks(passed_on=EVERY_10_MS | {"side": "drive"})
    controller = Controller(lab, role, checks=wanted, faults=faults)
    controller.enable()
    controller.hold(20, 2)
    found = by_name(controller.live.wait().result)
    assert [outcome(found[name]) for name in ("cadence", "steady")] == ["held", "held"]
    assert (found["cadence"]["margin"], found["cadence"]["unit"]) == (pytest.approx(0.003), "s")
    assert (found["cadence"]["stamps"], found["cadence"]["resolution_s"]) == ("tick", 0.002)
    if role is SERVED:
        assert "no link on the drive's side" in outcome(found["passed_on"])
    else:
        assert found["passed_on"]["margin"] == pytest.approx(0.013 - 0.06)
        assert found["passed_on"]["first_broken_at_s"] == pytest.approx(0.292 + 0.013)
        assert found["passed_on"]["active_faults"] == ["blackout"]


def test_a_message_that_stops_or_never_comes_does_not_pass(lab):
    rules = {"period": ["7 ms", "13 ms"], "jitter": "4 ms", "counter": "0|4@1"}
    rules["checksum"] = {"signal": "8|8@1", "kind": "xor"}
    wanted = checks(
        **{f"{i:x} {rule}": {"message": i, rule: keys} for rule, keys in rules.items() for i in (0x30, 0x31)}
    )
    wanted += checks(early={"message": 0x30, "counter": "0|4@1", "between": ["0 s", "0.5 s"]})
    controller = Controller(lab, SERVED, checks=wanted)
    for count in range(50):
        controller.send(0x30, bytes([count % 16] * 2))
        controller.hold(0, 0.01 * count + 0.005)
    found = {name: outcome(check) for name, check in by_name(controller.live.wait().result).items()}
    assert found == {
        "early": "held",
        **dict.fromkeys(["30 period", "31 period", "30 jitter"], "broken"),
        **dict.fromkeys(["30 counter", "30 checksum"], "0x30 stopped at 0.492 s"),
        **dict.fromkeys(["31 jitter", "31 counter", "31 checksum"], "0x31 never came on can0"),
    }


def test_a_limit_finer_than_the_tick_is_undelivered_unless_it_is_surely_broken(lab):
    fine = {"message": SETPOINT, "period": ["9.5 ms", "10.5 ms"]}
    wanted = checks(fine=dict(fine), near=fine | {"period": ["8 ms", "9 ms"]}, far=fine | {"period": ["4 ms", "5 ms"]})
    controller = Controller(lab, SERVED, checks=wanted)
    controller.hold(0, 2)
    run = controller.live.wait()
    fine, near, far = run.result["checks"]
    assert run.verdict == "invalid"
    assert "0.5 ms is finer than the tick's time stamps, which resolve 2 ms" in outcome(fine) == outcome(near)
    assert (outcome(far), far["margin"]) == ("broken", pytest.approx(-0.005))


def test_each_request_needs_a_reply_of_its_own(lab):
    asked = {"message": 0x30, "reply": 0x31, "latency": "30 ms"}
    wanted = checks(
        first=asked | {"between": ["0 s", "0.1 s"]},
        shared=asked | {"between": ["0.2 s", "0.3 s"]},
        none=asked | {"between": ["0.4 s", "0.6 s"]},
        last=asked | {"between": ["0.9 s", "1 s"]},
    )
    controller = Controller(lab, SERVED, checks=wanted)
    for frame_id, time_s in [(0x30, 0.05), (0x31, 0.07), (0x30, 0.25), (0x30, 0.26), (0x31, 0.27), (0x30, 0.5)]:
        controller.hold(0, time_s - 0.001)
        controller.send(frame_id)
    controller.hold(0, 0.979)
    controller.send(0x30)
    first, shared, none, last = controller.live.wait().result["checks"]
    assert (outcome(first), first["margin"]) == ("held", pytest.approx(0.01))
    assert (outcome(shared), outcome(none)) == ("broken", "broken")
    assert "1 of 2 requests" in shared["expression"]
    assert outcome(last) == "the run ended before it was decided"


def test_what_twinrig_sends_counts_when_it_left_and_what_it_hears_before_the_faults(lab):
    faults = [
        {"kind": "delay", "direction": "command", "delay": "9 ms", "start": "0.2 s", "duration": "0.2 s"},
        {"kind": "blackout", "direction": "feedback", "start": "0.5 s", "duration": "0.3 s"},
    ]
    wanted = checks(
        sent={"message": SETPOINT, "period": ["0 ms", "4 ms"]},
        heard={"message": BEAT, "period": ["90 ms", "110 ms"]},
        polled={"message": ESTIMATE, "remote": True, "reply": ESTIMATE, "latency": "6 ms"},
    )
    run = lab.run(lab.scenario(checks=wanted, faults=faults))
    sent, heard, polled = run.result["checks"]
    assert (run.verdict, outcome(heard), outcome(polled)) == ("fail", "held", "held")
    assert sent["margin"] == pytest.approx(0.004 - 0.012)
    assert "0x6d is sent every 0 ms to 4 ms (found: intervals of 0 ms to 12 ms" in summarise(run.evaluation)
    wider = lab.scenario(checks=checks(sent={"message": SETPOINT, "period": ["0 ms", "14 ms"]}))
    assert rejudge(run, load_scenario(wider))[0].checks[0].margin == 0


def test_counters_and_checksums_are_found_by_name_in_a_dbc(lab):
    named = {"file": DBC, "message": "Setpoints"}
    wanted = checks(
        counts=named | {"counter": "Counter"},
        lenient=named | {"counter": "Counter", "tolerate": 3},
        big_endian=named | {"message": "Motion", "counter": "Counter"},
        crc=named | {"checksum": J1850},
        other_crc=named | {"checksum": J1850 | {"start": 0}},
    )
    faults = [{"kind": "blackout", "direction": "command", "start": "0.1 s", "duration": "10 ms"}]
    found = by_name(lab.run(lab.scenario(checks=wanted, faults=faults, duration="0.2 s"), "emulated-dbc").result)
    margins = {name: check["margin"] for name, check in found.items()}
    assert margins == {"counts": -1, "lenient": 2, "big_endian": 0, "crc": 0, "other_crc": -found["crc"]["count"]}
    assert [name for name in found if found[name]["broken"]] == ["counts", "other_crc"]
    assert found["counts"]["frames"]["bits"] == [52, 53, 54, 55]


@pytest.mark.slow
def test_the_gate_the_report_and_shrinking_take_it_like_any_check(lab):
    faults = [
        {"kind": "blackout", "direction": "command", "start": "0.1 s", "duration": "40 ms"},
        {"kind": "delay", "direction": "feedback", "delay": "4 ms"},
    ]
    wanted = checks(cadence={"message": SETPOINT, "period": ["0 ms", "13 ms"]})
    scenario = lab.scenario(checks=wanted, faults=faults, duration="0.3 s", requirements=["BUS-1"])
    run = lab.run(scenario, labels={"build": "1"})
    lab.write("requirements.csv", "id,text\nBUS-1,Keeps its cadence\n")
    manifest = {"version": 1, "profile": "requirements", "build": "1", "requirements": "requirements.csv"}
    gate = decide(lab.write("release.json", json.dumps(manifest)), lab.runs).to_json()
    assert gate["decision"] == "refusal"
    assert "the check cadence failed at 0.111 s" in json.dumps(gate)
    assert lab.command("report", run.path).returncode == 0
    assert "intervals of 2 ms to 42 ms" in (run.path / "report.html").read_text()
    assert (
        "the check cadence with 1 of 2 faults" in lab.command("shrink", run.path, "--out", "less.scenario.yaml").stdout
    )


def test_there_is_no_wire_in_sim_and_no_lanes_for_such_a_check(lab):
    scenario = lab.scenario(checks=checks(cadence=dict(EVERY_10_MS)), duration="0.1 s")
    run = lab.run(scenario, form="sim")
    assert run.verdict == "invalid"
    assert "wheel has no wire on this rig" in run.reasons[0]
    with pytest.raises(NotVectorisable):
        check_reductions(load_scenario(scenario))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"message": 1}, "frames needs exactly one of period"),
        ({"message": "6D", "jitter": "1 ms"}, "frames.message is 6D; it must be an id"),
        ({"message": "Motion", "jitter": "1 ms"}, "Add `file:`"),
        ({"message": "Moton", "file": DBC, "jitter": "1 ms"}, "Did you mean Motion"),
        ({"message": 1, "period": ["11 ms", "9 ms"]}, r"frames.period must be \[shortest, longest\]"),
        ({"message": 1, "latency": "1 ms"}, "frames.reply is missing"),
        ({"message": 1, "jitter": "1 ms", "tolerate": 1}, "frames.tolerate cannot be used with jitter"),
        ({"message": 1, "counter": "Counter"}, "no DBC describes the message"),
        ({"message": "Health", "file": DBC, "counter": "FanSpeed"}, "multiplexed"),
        ({"message": 256, "file": DBC, "checksum": {"signal": "Crc", "kind": "crc8"}}, "polynomial is missing"),
        ({"message": 1, "jitter": "1 ms", "axis": "whel"}, "frames.axis is whel.*Did you mean wheel"),
    ],
)
def test_bad_keys_are_refused_with_their_place(lab, keys, said):
    with pytest.raises(FileError, match=rf"scenario.yaml:\d+: checks\[0\].*{said}"):
        lab.prepare(lab.scenario(checks=checks(bad=dict(keys))))
