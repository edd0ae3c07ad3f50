"""Faults are injected at the requested level, as measured in the frame log or at the policy's input."""

import math
import struct

import numpy as np
import pytest

from support.lab import profile

FORMS = pytest.mark.parametrize("form", ["sim", "lockstep"])
LOSS = {"kind": "packet_loss", "direction": "command", "probability": "30 %", "start": "0.2 s", "duration": "0.6 s"}
RAMP = profile("velocity", ("0 s", "0 rad/s"), ("2 s", "40 rad/s"))


def frames_of(run, role):
    return [frame for frame in run.frames.to_pylist() if frame["role"] == role]


def dropped_at(run):
    return [frame["time"] for frame in frames_of(run, "setpoint") if frame["fault"] == "packet_loss"]


@FORMS
def test_packet_loss_drops_the_requested_fraction_within_its_window(lab, form):
    run = lab.run(lab.scenario(faults=[LOSS], policy=RAMP), form=form)
    dropped = dropped_at(run)
    assert 0.2 <= min(dropped) <= max(dropped) < 0.8
    assert len(dropped) == pytest.approx(90, abs=24)
    assert run.result["faults"][0]["applied"] == run.frames["fate"].to_pylist().count("dropped")
    unchanged = run["time"][1:][np.diff(run["wheel.sent.velocity"]) == 0]
    assert list(unchanged) == pytest.approx(dropped)


def test_packet_loss_also_drops_polls_that_feed_the_watchdog(lab):
    run = lab.run(lab.scenario(faults=[LOSS | {"probability": "100 %"}]))
    assert {frame["fate"] for frame in frames_of(run, "poll") if 0.2 <= frame["time"] < 0.8} == {"dropped"}
    assert [event["event"] for event in run.result["events"]] == ["watchdog"]


@FORMS
def test_feedback_loss_affects_the_policy_but_not_the_harness(lab, form):
    run = lab.run(lab.scenario(faults=[LOSS | {"direction": "feedback", "probability": "100 %"}]), form=form)
    assert run["wheel.seen.age"].max() == pytest.approx(0.6)
    assert run["wheel.age"].max() == 0


def test_random_draws_depend_only_on_the_seed_and_the_fault_name(lab):
    alone = dropped_at(lab.run(lab.scenario(faults=[LOSS])))
    combined = [{"kind": "stale_frames", "direction": "command", "age": "4 ms"}, LOSS]
    combined.insert(0, LOSS | {"name": "other", "direction": "feedback"})
    assert dropped_at(lab.run(lab.scenario(faults=combined))) == alone
    assert dropped_at(lab.run(lab.scenario(faults=[LOSS]), form="sim")) == alone
    assert dropped_at(lab.run(lab.scenario(faults=[LOSS]), seed=1)) != alone


@FORMS
def test_stale_feedback_equals_earlier_feedback(lab, form):
    stale = {"kind": "stale_frames", "direction": "feedback", "age": "40 ms", "start": "0.5 s"}
    run = lab.run(lab.scenario(faults=[stale], policy=RAMP), form=form)
    assert list(run["wheel.seen.velocity"][250:]) == list(run["wheel.velocity"][230:-20])
    assert list(run["wheel.seen.velocity"][:250]) == list(run["wheel.velocity"][:250])
    assert run["wheel.seen.age"].max() == 0
    ages = [frame["content_age"] for frame in frames_of(run, "feedback") if frame["fate"] == "stale"]
    assert np.median(ages) == pytest.approx(0.04)


@FORMS
def test_stale_frames_repeat_the_oldest_content_until_there_is_enough_history(lab, form):
    stale = {"kind": "stale_frames", "direction": "command", "age": "0.6 s", "start": "0.1 s"}
    run = lab.run(lab.scenario(faults=[stale], policy=RAMP), form=form)
    assert run["wheel.sent.velocity"][50:300] == pytest.approx(0)
    assert run["wheel.sent.velocity"][300:] == pytest.approx(run["wheel.command.velocity"][:-300], rel=1e-6)


@pytest.mark.parametrize("skew", [0.25, -0.25])
def test_skew_shifts_the_policy_clock_and_the_offset_remains(lab, skew):
    fault = {"kind": "clock_skew", "skew": skew, "start": "0.2 s", "duration": "0.4 s"}
    run = lab.run(lab.scenario(faults=[fault], policy=RAMP))
    offset_s = run["policy.time"] - run["time"]
    assert offset_s[:100] == pytest.approx(0, abs=1e-12)
    assert offset_s[300:] == pytest.approx(0.4 * skew)
    assert np.diff(run["time"]) == pytest.approx(0.002)
    assert np.count_nonzero(run["wheel.command.age"]) == (50 if skew < 0 else 0)
    last = frames_of(run, "setpoint")[-1]
    assert last["policy_time"] - last["time"] == pytest.approx(0.4 * skew)
    assert struct.unpack("<ff", last["data"])[0] * math.tau == pytest.approx(20 * last["policy_time"])


def test_saturation_lowers_the_drives_own_limit_and_restores_it(lab):
    fault = {"kind": "saturation", "torque": "0.02 N*m", "start": "0.1 s", "duration": "0.3 s"}
    live = lab.start(lab.scenario(faults=[fault]))
    assert live.until(0.25).emulator("motor.torque") == pytest.approx(0.02)
    run = live.wait()
    limits = [
        (f["time"], struct.unpack("<ff", f["data"])[1] * 0.04) for f in frames_of(run, "setup") if f["id"] == 0x6F
    ]
    steps = [
        (0.1, 0.24),
        (0.102, 0.08),
        (0.104, 0.02),
        (0.4, 0.4),
    ]  # steps of 4 A, which the drive's current can follow
    assert [one for one in limits if 0 <= one[0] < 1] == [pytest.approx(step) for step in steps]
    assert run.result["faults"][0]["bound_s"] == pytest.approx(0.3, abs=0.01)


@FORMS
def test_saturation_clamps_a_torque_command(lab, form):
    rising = profile("torque", ("0 s", "0 N*m"), ("1 s", "0.04 N*m"))
    run = lab.run(lab.scenario(faults=[{"kind": "saturation", "torque": "0.03 N*m"}], policy=rising), form=form)
    assert run["wheel.sent.torque"] == pytest.approx(np.minimum(run["wheel.command.torque"], 0.03))
    assert run.result["faults"][0]["bound_s"] == pytest.approx(0.25, abs=0.003)
