"""Link faults, measured at the emulator, in the frame log, or at the policy's input."""

import binascii
import re

import numpy as np
import pytest

from support.lab import profile
from twinrig import FileError
from twinrig.runner.options import Options, prepare

FORMS = pytest.mark.parametrize("form", ["sim", "lockstep"])
SERIAL_RIGS = pytest.mark.parametrize("rig", ["emulated-vesc", "emulated-odrive-ascii"])
RAMP = profile("velocity", ("0 s", "0 rad/s"), ("1 s", "20 rad/s"))
READS_FEEDBACK = [{"name": "seen", "always": "abs(wheel.seen.velocity) < 99 rad/s"}]
STEP = 0.04  # the ramp's increase in one tick
SET_INPUT_VELOCITY = 3 << 5 | 0x0D


def start(lab, *faults, duration="1 s", **options):
    return lab.start(
        lab.scenario(faults=list(faults), policy=RAMP, duration=duration, checks=READS_FEEDBACK), **options
    )


def run_with(lab, *faults, **options):
    run = start(lab, *faults, **options).wait()
    assert run.verdict == "pass", run.reasons
    return run


def fault(kind, direction="command", **keys):
    return {"kind": kind, "direction": direction, **keys}


def frames_of(run, role):
    return [frame for frame in run.frames.to_pylist() if frame["role"] == role and frame["time"] >= 0]


def ticks_behind(run):
    return np.round((run["wheel.command.velocity"] - run["wheel.sent.velocity"]) / STEP)


@FORMS
def test_bursts_have_the_requested_fraction_and_mean_length(lab, form):
    run = run_with(lab, fault("burst_loss", "feedback", probability="25 %", length="10 ms"), duration="8 s", form=form)
    is_stale = run["wheel.seen.age"] > 0
    assert is_stale.mean() == pytest.approx(0.25, abs=0.06)
    assert is_stale.sum() / np.count_nonzero(np.diff(is_stale.astype(int)) == 1) == pytest.approx(5, abs=1)


@FORMS
def test_a_blackout_drops_every_frame(lab, form):
    run = run_with(lab, fault("blackout", start="0.2 s", duration="40 ms"), form=form)
    assert list(ticks_behind(run)) == [0] * 100 + list(range(1, 21)) + [0] * 380


@FORMS
def test_a_delayed_command_reaches_the_wire_late(lab, form):
    run = run_with(lab, fault("delay", delay="60 ms"), form=form)
    assert set(ticks_behind(run)[30:]) == {30}
    assert {frame["delay"] for frame in frames_of(run, "setpoint") if frame["fate"] == "delayed"} == {0.06}


@FORMS
def test_delayed_feedback_equals_earlier_feedback(lab, form):
    run = run_with(lab, fault("delay", "feedback", delay="20 ms"), form=form)
    assert list(run["wheel.seen.velocity"][10:]) == list(run["wheel.velocity"][:-10])


def test_jitter_is_uniformly_distributed(lab):
    run = run_with(lab, fault("delay", delay="30 ms", jitter="20 ms"))
    delays = np.array([frame["delay"] for frame in frames_of(run, "setpoint")])
    assert (delays.min(), delays.max()) == (0.01, 0.05)
    assert (delays.mean(), delays.std()) == pytest.approx((0.03, 0.02 / 3**0.5), abs=0.002)


@FORMS
def test_a_reordered_command_follows_the_next_one(lab, form):
    run = run_with(lab, fault("reordering", probability="20 %", duration="0.9 s"), form=form)
    ticks = [round(frame["time"] / 0.002) for frame in frames_of(run, "setpoint")]
    assert sorted(ticks) == list(range(500))
    assert np.diff(ticks).min() == -1
    swaps = np.count_nonzero(np.diff(ticks) < 0)
    assert swaps / (450 - swaps) == pytest.approx(0.2, abs=0.07)
    assert np.count_nonzero(ticks_behind(run)) == pytest.approx(2 * swaps, abs=1)


@FORMS
def test_reordered_feedback_leaves_the_policy_with_the_older_sample(lab, form):
    run = run_with(lab, fault("reordering", "feedback", probability="100 %", start="0.5 s"), form=form)
    measured, seen = run["wheel.velocity"], run["wheel.seen.velocity"]
    lags = [tick - np.flatnonzero(measured[: tick + 1] == seen[tick])[-1] for tick in range(250, 500)]
    assert max(lags) == 2 and np.count_nonzero(lags) >= 200  # an ODrive may send two samples in one tick


@FORMS
def test_duplicates_are_on_the_wire_twice(lab, form):
    frames = frames_of(run_with(lab, fault("duplicate", probability="100 %"), form=form), "setpoint")
    assert [frame["fate"] for frame in frames] == ["delivered", "duplicated"] * 500
    assert [frame["data"] for frame in frames[::2]] == [frame["data"] for frame in frames[1::2]]


@FORMS
def test_frozen_feedback_looks_fresh(lab, form):
    run = run_with(lab, fault("frozen_frames", "feedback", start="0.4 s", duration="0.2 s"), form=form)
    assert set(run["wheel.seen.velocity"][200:300]) == {run["wheel.velocity"][199]}
    assert list(run["wheel.seen.velocity"][300:]) == list(run["wheel.velocity"][300:])
    assert run["wheel.seen.age"].max() == 0


@pytest.mark.parametrize("message", [SET_INPUT_VELOCITY, [1, 2, 3, 4, 5, 6, 7, hex(SET_INPUT_VELOCITY)]])
def test_a_fault_can_be_restricted_to_listed_messages(lab, message):
    run = run_with(lab, fault("packet_loss", probability="30 %", message=message))
    assert {frame["id"] for frame in run.frames.to_pylist() if frame["fault"]} == {SET_INPUT_VELOCITY}


def test_other_faults_neither_restore_a_dropped_frame_nor_shift_the_draws(lab):
    def dropped(run):
        return [(frame["time"], frame["fault"]) for frame in frames_of(run, "setpoint") if frame["fate"] == "dropped"]

    loss = fault("packet_loss", probability="30 %")
    later = [fault(kind, probability="50 %") for kind in ("duplicate", "reordering")]
    later += [fault("delay", delay="4 ms"), fault("frozen_frames", start="0.9 s")]
    alone = dropped(run_with(lab, loss))
    assert alone and dropped(run_with(lab, fault("flood", rate="1000 Hz"), loss, *later)) == alone


@SERIAL_RIGS
def test_a_drive_never_accepts_a_corrupted_command(lab, rig):
    twice = [fault("corruption", probability="20 %", name=name, duration="0.9 s") for name in ("one", "other")]
    live = start(lab, *twice, rig=rig)
    accepted = [live.until(0.002 * tick).emulator("firmware.velocity") for tick in range(10, 300)]
    assert live.emulator("firmware.forbidden_frames") == 0
    run = live.wait()
    assert run.verdict == "pass", run.reasons
    frames = frames_of(run, "setpoint")
    is_intact = np.array([frame["fate"] == "delivered" for frame in frames])
    assert 1 - is_intact[:450].mean() == pytest.approx(0.36, abs=0.08)
    intact_commands = np.append(run["wheel.command.velocity"][is_intact], 0)
    assert np.abs(np.subtract.outer(accepted, intact_commands)).min(axis=1).max() < 0.4 * STEP
    for data in (frame["data"] for frame in frames if frame["fate"] == "corrupted"):
        if rig == "emulated-vesc":
            assert binascii.crc_hqx(data[2:-1], 0) and not {2, 3, 4} & set(data[1:-1])
        else:
            text, checksum = re.fullmatch(rb"(v [-\d. ]+)\*(\d+)\n", data).groups()
            assert np.bitwise_xor.reduce(list(text)) != int(checksum)


@pytest.mark.parametrize("rig", ["sim", "emulated-vesc", "emulated-odrive-ascii"])
def test_corrupted_feedback_is_rejected_and_never_misread(lab, rig):
    corruption = fault("corruption", "feedback", probability="100 %", start="0.2 s")
    run = run_with(lab, corruption, rig=rig, form="sim" if rig == "sim" else "lockstep")
    for signal in ("position", "velocity", "torque"):
        assert set(run[f"wheel.seen.{signal}"][100:]) == {run[f"wheel.{signal}"][99]}
    assert run["wheel.seen.age"][-1] >= 0.799


@pytest.mark.parametrize("rig", ["emulated-odrive", "emulated-moteus", "emulated-cia402", "emulated-vesc-can"])
def test_drives_ignore_a_flood(lab, rig):
    live = start(lab, fault("flood", rate="1000 Hz", start="0.2 s", duration="0.5 s"), rig=rig)
    assert live.until(0.8).emulator("firmware.forbidden_frames") == 0
    run = live.wait()
    assert run.verdict == "pass", run.reasons
    flood = [(frame["id"], frame["extended"]) for frame in run.frames.to_pylist() if frame["fault"] == "flood"]
    assert flood == [(0x7E0, False)] * 500
    assert run["wheel.velocity"][-1] == pytest.approx(20, abs=2)


def test_a_flood_in_bursts_delays_the_commands(lab):
    live = start(lab, fault("flood", rate="1000 Hz", burst=32, start="0.2 s"))
    lags_s = [0.002 * tick - live.until(0.002 * tick).emulator("firmware.velocity") / 20 for tick in range(50, 170)]
    assert max(lags_s[50:]) - max(lags_s[:50]) == pytest.approx(32 * 120e-6, abs=0.0019)


@pytest.mark.parametrize(
    ("kind", "mild", "severe"),
    [
        ("blackout", {"duration": "50 ms"}, {"duration": "0.3 s"}),
        ("delay", {"delay": "60 ms"}, {"delay": "60 ms", "jitter": "50 ms"}),
        ("burst_loss", {"probability": "20 %", "length": "6 ms"}, {"probability": "20 %", "length": "50 ms"}),
    ],
)
def test_a_fault_that_would_leave_the_harness_without_feedback_is_blocked(lab, kind, mild, severe):
    polled = {"axes.wheel.emulator.feedback_period": "0 s"}
    run_with(lab, fault(kind, **mild), changes=polled)
    run = start(lab, fault(kind, **severe), changes=polled).wait()
    assert run.verdict == "blocked" and "polls" in run.reasons[0]


@pytest.mark.parametrize(
    ("rig", "bad", "words"),
    [
        ("emulated-odrive", fault("corruption", probability="1 %"), "needs a serial link"),
        ("emulated-vesc", fault("flood", rate="100 Hz"), "needs a CAN bus"),
        ("emulated-odrive", fault("flood", rate="7000 Hz"), "rate.*no bandwidth"),
        ("emulated-odrive", fault("flood", rate="100 Hz", message="0x7FF"), "message.*its own frames"),
        ("emulated-odrive", fault("delay", delay="5 ms", jitter="6 ms"), "more than the delay"),
        ("emulated-odrive", fault("delay", delay="0.1 ms"), "delay.*zero ticks"),
        ("emulated-odrive", fault("burst_loss", probability="95 %", length="4 ms"), "no tick between"),
    ],
)
def test_an_unsafe_or_impossible_fault_is_refused(lab, rig, bad, words):
    with pytest.raises(FileError, match=words):
        start(lab, bad, rig=rig)


@pytest.mark.parametrize("name", ["link-faults", "clock-faults", "actuator-faults", "sensor-faults"])
def test_severities_name_the_faults_own_keys_and_values(lab, name):
    graph = prepare(name, Options("sim", None, runs=lab.runs))
    for placed in graph.binding.faults:
        levels = placed.fault.levels(graph.rig, placed.axes)
        assert levels
        for key, (value, baseline, _) in levels.items():
            given = getattr(placed.fault, key)
            assert value == getattr(given, "value", given) != baseline


def test_a_flood_is_refused_only_if_the_drives_description_has_its_id(lab):
    scenario = lab.scenario(faults=[fault("flood", rate="100 Hz")])
    assert lab.run(scenario, "emulated-dbc").verdict == "pass"
    with pytest.raises(FileError, match="not known to ignore"):
        lab.prepare(scenario, "emulated-dbc", changes={"axes.wheel.id_offset": 0x7E0 - 0x180})
