"""Tests written in Python, in virtual and in real time."""

import math

import pytest

from support.lab import LOOSE_TIMING, ODRIVE, assignments
from twinrig import Bench, FileError, RunNotPassed
from twinrig.runner.options import Options
from twinrig.util.reason_codes import ReasonCode

MANUAL = {"kind": "manual", "axis": "wheel", "command": "velocity"}
WEAK = {"kind": "saturation", "name": "weak", "torque": "0 N*m", "on_demand": True}


@pytest.fixture
def bench_in(lab):
    benches = []

    def make(form="lockstep", rig=ODRIVE, **options):
        benches.append(
            Bench(Options(rig, form, overrides=assignments(LOOSE_TIMING), runs=lab.runs, **options), lab.folder)
        )
        return benches[-1]

    yield make
    for bench in benches:
        bench.close("the test is over", ReasonCode.RUN_ABANDONED)


@pytest.mark.parametrize("form", ["sim", "lockstep", pytest.param("emulated", marks=pytest.mark.realtime)])
def test_command_inject_read_and_wait(lab, bench_in, form):
    live = bench_in(form).start(lab.scenario(policy=MANUAL, faults=[WEAK], checks=None, duration="60 s"))
    live.wait_until(0.1)
    assert abs(live.read("wheel.velocity")) < 0.5
    live.command("200 rpm")
    reached_s = live.wait_for("wheel.velocity > 20 rad/s", 2)
    live.inject("weak")
    slowed_s = live.wait_for("wheel.velocity < 10 rad/s", 2)
    live.withdraw("weak")
    live.wait_for("wheel.velocity > 20 rad/s", 2)
    run = live.finish()
    assert reached_s == run["time"][run["wheel.velocity"] > 20][0]
    assert 0.2 < slowed_s - reached_s < 1.5
    assert run["time"][-1] < 10
    assert run.result["faults"][0]["applied"] > 100


def test_a_wait_that_times_out_fails_the_run(lab, bench_in):
    live = bench_in().start(lab.scenario(policy=MANUAL, duration="60 s"))
    with pytest.raises(RunNotPassed) as caught:
        live.wait_for("wheel.velocity > 20 rad/s", 0.3)
    assert (caught.value.run.verdict, caught.value.run["time"][-1]) == ("fail", pytest.approx(0.3, abs=0.01))


def test_a_fault_that_is_never_injected_invalidates(lab, bench_in):
    bench_in().run(lab.scenario(faults=[WEAK]), verdict="invalid", reason="never injected")


def test_a_test_cannot_pass_on_the_harnesss_own_stop(lab, bench_in):
    live = bench_in().start(lab.scenario())
    with pytest.raises(AssertionError, match="ended at"):
        live.wait_until(1.05)
    assert live.read("wheel.velocity") == pytest.approx(20, abs=1)


def test_a_silent_drive_reads_as_nan(lab, bench_in):
    rig = lab.rig(changes={"actions.mute": {"emulate": "mute"}})
    live = bench_in(rig=rig).start(lab.scenario(expect=[{"event": "silence"}]), verdict="aborted")
    live.action("mute")
    live.wait_until(0.5)
    assert math.isnan(live.read("wheel.velocity"))
    with pytest.raises(RunNotPassed, match="NOT CONFIRMED"):  # though the verdict is the one that was asked for
        live.wait()


def test_the_reason_must_be_the_expected_one(lab, bench_in):
    with pytest.raises(RunNotPassed, match="for the reason 'never injected'"):
        bench_in().run(lab.scenario(checks=None), verdict="invalid", reason="never injected")


def test_a_test_cannot_raise_a_real_rigs_limits(lab, bench_in):
    bench = bench_in(None, lab.rig(changes={"links.can0.channel": str(lab.folder / "absent")}))
    with pytest.raises(FileError, match="cannot change a real rig"):
        bench.run(lab.scenario(), set={"axes.wheel.limits.velocity": "200 rad/s"})


def test_the_control_is_added_to_a_tests_run(lab, bench_in):
    run = bench_in(control=True).run("lossy-link")
    assert [fault["name"] for fault in run.result["control"]["faults"]] == [
        fault["name"] for fault in run.result["faults"]
    ]


def test_finishing_early_does_not_pass_a_window_that_was_barely_entered(lab, bench_in):
    checks = [{"name": "long", "always": "wheel.velocity < 30 rad/s", "between": ["1 s", "4 s"]}]
    live = bench_in().start(lab.scenario(checks=checks, duration="4 s"), verdict="invalid", reason="was to last until")
    live.wait_until(1.01)
    assert live.finish()["time"][-1] < 1.1


def test_a_steered_run_has_no_control_and_its_replay_is_not_green(lab, bench_in):
    live = bench_in(control=True).start(lab.scenario(policy=MANUAL))
    live.command(5)
    run = live.wait()
    assert any("no negative control" in note for note in run.result["notes"])
    assert lab.command("replay", run.path).returncode == 3


def test_waiting_until_an_earlier_time_is_an_error(lab, bench_in):
    live = bench_in().start(lab.scenario())
    live.wait_until(0.5)
    live.wait_until(0.5)
    with pytest.raises(ValueError, match="in the past"):
        live.wait_until(0.05)


@pytest.mark.parametrize("changes", [{"timing.max_gap": "50 ms"}, {"timing": "{max_missed: 1 %}"}])
def test_a_test_cannot_silently_replace_a_value_from_the_command_line(lab, bench_in, changes):
    assert bench_in().run(lab.scenario(), set=LOOSE_TIMING).verdict == "pass"
    with pytest.raises(FileError, match="--set timing"):
        bench_in().run(lab.scenario(), set=changes)
