"""The negative control (`--control`): simulating a scenario again without each fault."""

import pytest

from twinrig.analysis.run import open_run
from twinrig.record.events import ControlSimulated
from twinrig.runner.options import Options, prepare
from twinrig.runner.results import amend_run
from twinrig.tools.replay.ablation import negative_control

WEAK = {"kind": "saturation", "name": "weak", "torque": "0.02 N*m", "duration": "0.3 s"}
LATE = {"kind": "packet_loss", "name": "late", "direction": "command", "probability": "20 %", "start": "0.6 s"}
TRACKS = {"name": "tracks", "always": "wheel.velocity >= 15 rad/s", "between": ["0.3 s", "0.5 s"]}


def with_control(graph, run):
    return amend_run(run, negative_control(graph, run))


def run_with_control(lab, scenario, rig="sim", form=None):
    run = lab.run(scenario, rig, form)
    return run, with_control(prepare(scenario, Options(rig, form)), run)


@pytest.mark.parametrize(("rig", "form"), [("sim", "sim"), ("emulated-odrive", "lockstep")])
def test_each_effect_equals_the_margin_change_from_deleting_the_fault(lab, rig, form):
    before, after = run_with_control(lab, lab.scenario(faults=[WEAK, LATE], checks=[TRACKS]), rig, form)
    assert len(list(lab.runs.iterdir())) == 1
    deleted = lab.run(lab.scenario(faults=[LATE], checks=[TRACKS]), rig, form)
    effect = before.result["checks"][0]["margin"] - deleted.result["checks"][0]["margin"]
    (event,) = open_run(after.path).record.events_of(ControlSimulated)
    assert effect < -5 and event.form == form
    assert event.to_json()["faults"] == [
        {"name": "weak", "changed": True, "margins": {"tracks": effect}},
        {"name": "late", "changed": False, "margins": {"tracks": 0.0}},
    ]
    assert open_run(after.path).verdict == before.verdict == "fail"


def test_a_check_may_name_the_fault_that_is_left_out(lab):
    excused = {"name": "excused", "always": "fault.weak.active > 0.5 or time > 0.1 s"}
    _, after = run_with_control(lab, lab.scenario(faults=[WEAK], checks=[excused]))
    assert after.record.events_of(ControlSimulated)[0].faults[0].margins["excused"] > 0


def test_the_control_for_a_real_time_rig_is_simulated(lab):
    scenario = lab.scenario(faults=[WEAK], checks=[TRACKS])
    after = with_control(prepare(scenario, Options("emulated-odrive")), lab.run(scenario))
    assert after.record.events_of(ControlSimulated)[0].form == "sim"


def test_a_blocked_run_notes_that_it_has_no_control(lab):
    scenario = lab.scenario(faults=[WEAK])
    after = with_control(prepare(scenario, Options()), lab.run(scenario, require="hardware"))
    assert after.verdict == "blocked" and not after.record.events_of(ControlSimulated)
    assert "no negative control" in after.result["notes"][-1]
