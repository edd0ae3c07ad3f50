"""The diagnosis of a run that did not pass: its frames, and what has changed."""

import re

import pytest

from support.campaigns import TOO_FAST
from support.lab import EMULATED_RIGS, ODRIVE, cruise
from twinrig.analysis.history import read_history
from twinrig.campaign.diagnosis import diagnose
from twinrig.schema.rig import load_rig


def diagnosis_of(lab, run, rig=ODRIVE, form="lockstep"):
    return diagnose(run, load_rig(rig, form), read_history(lab.runs)[0])


def speeds(frames, direction):
    found = [re.search(r"velocity (\S+) rad/s", f.meaning) for f in frames if f.direction == direction]
    return [float(match[1]) for match in found if match]


@pytest.mark.parametrize(
    ("rig", "form"),
    [
        (ODRIVE, "sim"),
        (ODRIVE, "lockstep"),
        *(pytest.param(rig, "lockstep", marks=pytest.mark.slow) for rig in EMULATED_RIGS if rig != ODRIVE),
    ],
)
def test_the_frames_at_a_failed_check_agree_with_the_signals(lab, rig, form):
    run = lab.run(lab.scenario(checks=TOO_FAST, rate="200 Hz"), rig, form)
    diagnosis = diagnosis_of(lab, run, rig, form)
    assert diagnosis.event_s == run.result["checks"][0]["first_broken_at_s"]
    first_after = next(number for number, frame in enumerate(diagnosis.frames) if frame.is_first_after)
    before, row = diagnosis.frames[:first_after], round(diagnosis.event_s * 200)
    assert before[-1].time_s <= diagnosis.event_s < diagnosis.frames[first_after].time_s
    assert speeds(before, "feedback")[-1] == pytest.approx(run["wheel.velocity"][row], rel=1e-3)
    assert speeds(before, "command")[-1] == pytest.approx(run["wheel.sent.velocity"][row], rel=1e-3)
    assert diagnosis.last_pass is None


@pytest.mark.parametrize(
    ("measurement", "is_at"),
    [
        ({"rise_time": "wheel.velocity", "target": "20 rad/s"}, lambda speeds: speeds >= 18),
        ({"settling_time": "wheel.velocity", "target": "20 rad/s", "band": "4 rad/s"}, lambda speeds: speeds >= 16),
    ],
    ids=["rise", "settling"],
)
def test_the_frames_of_a_slow_step_response_are_from_its_end(lab, measurement, is_at):
    run = lab.run(lab.scenario(measurements=[{"name": "slow", "max": "1 ms", **measurement}]))
    diagnosis, reached_s = diagnosis_of(lab, run), run["time"][is_at(run["wheel.velocity"])][0]
    assert diagnosis.event_s == pytest.approx(reached_s, abs=0.01)
    assert [frame.time_s for frame in diagnosis.frames] == pytest.approx([reached_s] * len(diagnosis.frames), abs=0.05)


def test_a_failure_with_no_single_time_shows_no_frames(lab):
    run = lab.run(lab.scenario(measurements=[{"name": "average", "mean": "wheel.velocity", "max": "1 rad/s"}]))
    diagnosis = diagnosis_of(lab, run)
    assert (run.verdict, diagnosis.event_s, diagnosis.frames) == ("fail", None, [])


def test_a_silent_drive_shows_its_last_frame(lab):
    live = lab.start().until(0.5)
    live.override("muted", 1)
    feedback = [frame for frame in diagnosis_of(lab, live.wait()).frames if frame.direction == "feedback"]
    assert [frame.is_last_feedback for frame in feedback] == [True]
    assert feedback[0].time_s == pytest.approx(0.5, abs=0.01)


def test_what_changed_since_the_last_pass_is_listed_and_nothing_else(lab):
    checks = [{"name": "overspeed", "always": "wheel.velocity <= 25 rad/s"}]
    lab.run(lab.scenario(name="rest"))
    passed = lab.run(lab.scenario(checks=checks), labels={"build": "7"})
    lab.run(lab.scenario(checks=checks), form="sim")  # another form is another rig
    lab.run(lab.scenario(name="warm-up"))
    changes = {"axes.wheel.emulator.version": "0.6.9", "axes.wheel.emulator.ambient_temperature": "60 degC"}
    failed = lab.run(lab.scenario(checks=checks, policy=cruise("30 rad/s")), changes=changes, labels={"build": "8"})
    last = diagnosis_of(lab, failed).last_pass
    assert last.run == passed.path.name
    assert [(row.topic, row.before.partition(",")[0], row.after.partition(",")[0]) for row in last.differences] == [
        ("firmware", "0.6.11", "0.6.9"),
        ("labels", "7", "8"),
        ("scenario", "20 rad/s", "30 rad/s"),
        ("rig", "not set", "60 degC"),
        ("rig", "not set", "0.6.9"),
        ("temperature", "25 °C", "60 °C"),
        ("previous run", "rest (pass)", "warm-up (pass)"),
    ]
    assert last.unchanged_topics == ["code"]
