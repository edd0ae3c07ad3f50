"""A test that did not happen is never green."""

import json
import os
import signal
import time

import pytest

from support.lab import EXAMPLES, LOOSE_TIMING, profile
from twinrig import open_run
from twinrig.record.events import EngineLaunched

OVERDOSES = {
    "faults[0].probability": "100 %",
    "faults[1].age": "1 s",
    "faults[2].skew": "50 %",
    "faults[3].torque": "0 N*m",
}
FORMS = ["sim", "lockstep", pytest.param("emulated", marks=pytest.mark.realtime)]
LOSS = {"kind": "packet_loss", "direction": "command", "probability": "20 %"}
BROKEN = {"name": "slow", "always": "wheel.velocity <= 5 rad/s"}


def run_example(lab, form, changes=None):
    changes = (changes or {}) | (LOOSE_TIMING if form == "emulated" else {})
    return lab.run(EXAMPLES / "lossy-link.scenario.yaml", EXAMPLES / "emulated.rig.yaml", form, changes)


@pytest.mark.parametrize("form", FORMS)
def test_the_example_passes_in_every_form(lab, form):
    run = run_example(lab, form)
    assert (run.reasons, run.source) == ([], "simulated" if form == "sim" else "emulated")
    assert [check.get("vacuous") for check in run.result["checks"]] == [False, False, form == "sim", False]
    assert run.result["stop"]["confirmed"]
    assert json.loads((run.path / "run.json").read_text()) == run.result == open_run(run.path).result


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("key", OVERDOSES)
def test_each_overdose_alone_fails(lab, form, key):
    run = run_example(lab, form, {key: OVERDOSES[key]})
    assert run.verdict == "fail", run.reasons


@pytest.mark.parametrize("form", ["sim", "lockstep"])
def test_the_bench_rig_stands_in_and_repeats_bit_for_bit(lab, form):
    runs = [lab.run("lossy-link", EXAMPLES / "bench.rig.yaml", form, seed=seed) for seed in (3, 3, 4)]
    streams = [[(run.path / name).read_bytes() for name in ("signals.arrows", "frames.arrows")] for run in runs]
    assert [run.verdict for run in runs] == ["pass"] * 3
    assert streams[0] == streams[1] != streams[2]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"checks": None}, "no checks"),
        ({"checks": [{"name": "x", "always": "abs(wheel.velocity - wheel.twin.velocity) < 1 rad/s"}]}, "with itself"),
        ({"checks": [{"name": "x", "always": "time > 0 s", "between": ["5 s", "6 s"]}]}, "no data"),
        ({"checks": [{"name": "x", "always": "not wheel.temperature > 80 degC"}]}, "not numbers"),
        ({"faults": [LOSS | {"start": "5 s"}]}, "did not start"),
        ({"faults": [LOSS | {"start": "0.9 s", "duration": "30 s"}]}, "was to last until"),
        ({"faults": [LOSS | {"probability": "0.0001 %"}]}, "never injected"),
        ({"faults": [{"kind": "stale_frames", "direction": "feedback", "age": "9 s"}]}, "was injected at"),
    ],
)
def test_a_test_that_did_not_take_place_is_invalid(lab, keys, words):
    run = lab.run(lab.scenario(**keys), form="sim")
    assert (run.verdict, words in run.reasons[0]) == ("invalid", True), run.reasons


def test_the_highest_verdict_wins_and_broken_checks_are_still_listed(lab):
    run = lab.run(lab.scenario(checks=[BROKEN], faults=[LOSS | {"start": "5 s"}]))
    assert (run.verdict, run.reason_codes[-1]) == ("invalid", "check_failed")
    aborted = lab.start(lab.scenario(checks=[BROKEN])).until(0.5).session.abort("enough")
    assert (aborted.verdict, aborted.reason_codes[-1]) == ("aborted", "check_failed")


def test_margins_are_signed_and_timed(lab):
    checks = [
        {"name": "under", "always": "wheel.command.velocity <= 12 rad/s"},
        {"name": "over", "always": "wheel.command.velocity <= 7 rad/s"},
        {"name": "touches", "always": "wheel.command.velocity < 10 rad/s"},
        {"name": "early", "always": "wheel.command.velocity <= 7 rad/s", "between": ["0 s", "0.25 s"]},
        {"name": "end", "finally": "wheel.command.velocity >= 1 rad/s"},
    ]
    peak = profile("velocity", ("0 s", "0 rad/s"), ("0.5 s", "10 rad/s"), ("0.9 s", "2 rad/s"))
    found = lab.run(lab.scenario(policy=peak, checks=checks), form="sim").result["checks"]
    expected = [(True, 2, 0.5), (False, -3, 0.5), (False, 0, 0.5), (True, 2, 0.25), (True, 1, 0.998)]
    assert [(check["passed"], check["margin"], check["worst_at_s"]) for check in found] == expected


def test_finally_is_judged_before_the_harness_stops_the_motor(lab):
    assert lab.run(lab.scenario(checks=[{"name": "x", "finally": "abs(wheel.velocity) < 1 rad/s"}])).verdict == "fail"


def test_lost_rows_invalidate(lab):
    live = lab.start(lab.scenario(duration="30 s"), form="sim")
    live.session.instance.run(12_000)  # with nobody collecting
    run = live.wait()
    assert (run.verdict, "were lost" in run.reasons[0]) == ("invalid", True)


@pytest.mark.realtime
@pytest.mark.parametrize("process", ["engine", "emulator"])
def test_a_stall_breaks_the_timing_budget_and_nothing_is_sent_in_a_burst(lab, process):
    changes = {"timing.max_missed": "1 %", "timing.max_gap": "1 s", "axes.wheel.limits.readback_age": "1 s"}
    changes |= {"axes.wheel.watchdog_waiver": "it would trip", "axes.wheel.emulator.watchdog": "0 s"}
    live = lab.start(lab.scenario(duration="2 s"), form="emulated", changes=changes).until(0.1)
    pid = live.session.writer.record().events_of(EngineLaunched)[0].processes[process]
    os.kill(pid, signal.SIGSTOP)
    time.sleep(0.1)
    os.kill(pid, signal.SIGCONT)
    run = live.wait()
    timing = run.result["timing"]
    assert (run.verdict, run.reasons[0][:7]) == ("invalid", "timing:"), run.reasons
    assert timing["missed" if process == "engine" else "emulator_missed"] >= 45
    assert timing["ticks"] - timing["missed"] <= run.signals.rows == run.frames["role"].to_pylist().count("setpoint")
    assert run["policy.time"] == pytest.approx(run["time"])
    assert run["wheel.twin.position"][-1] == pytest.approx(run["wheel.position"][-1], abs=3)
