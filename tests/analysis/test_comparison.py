"""Firmware regression: the shipped suite, `compare`, and the hook that flashes."""

import json
import math
import sys

import pytest

import twinrig
from support.lab import EMULATED_RIGS, ODRIVE
from twinrig.analysis.comparison import Tolerance, compare, runs_in

SLOWER = {"axes.wheel.emulator.watchdog": "130 ms"}
TIMED = {"name": "start", "time_from": "time >= 0 s", "to": "wheel.velocity > 10 rad/s"}


def watchdog_runs(folder, seeds=(0,), changes=None, form="lockstep", **labels):
    return [
        twinrig.run("firmware-watchdog", ODRIVE, form=form, seed=s, set=changes, labels=labels, runs=folder)
        for s in seeds
    ]


def test_a_slower_watchdog_is_caught_and_its_cause_is_listed(lab):
    watchdog_runs(lab.folder / "a", build="1"), watchdog_runs(lab.folder / "same", build="1")
    watchdog_runs(lab.folder / "b", changes=SLOWER, build="2")
    done = lab.command("compare", "a", "b", "--json")
    found = json.loads(done.stdout)
    assert done.returncode == 1
    assert {f["name"]: f["change"] for f in found["figures"] if f["changed"]} == {
        "watchdog-time": pytest.approx(0.03, abs=0.0041)
    }
    assert {one["key"]: one["after"] for one in found["settings"]} == {
        "label.build": "2",
        "rig.axes.wheel.emulator.watchdog": "130 ms",
    }
    first, same, slower = (runs_in(lab.folder / name) for name in ("a", "same", "b"))
    assert compare(first, same).verdict == "unchanged"
    for text, verdict in (("watchdog*=35 ms", "unchanged"), ("watchdog-time=25 ms", "changed"), ("50 %", "unchanged")):
        assert compare(first, slower, [Tolerance.parse(text)]).verdict == verdict
    for text, words in (
        ("wachdog-time=1 ms", "Did you mean watchdog-time"),
        ("watchdog-time=1 V", "does not convert"),
        ("3 ms", "NAME="),
    ):
        with pytest.raises(twinrig.FileError, match=words):
            compare(first, slower, [Tolerance.parse(text)])


def test_two_runs_a_side_do_not_pass_a_change_far_beyond_their_spread(lab):
    runs = watchdog_runs(lab.folder / "a", seeds=range(4))

    def verdict(*times_s):
        for run, time_s in zip(runs, times_s, strict=True):
            first = run.evaluation.measurements[0]
            changes = [{"name": f"time-{n}", "value": time_s} for n in range(10)]
            run.evaluation.measurements = [first.model_copy(update=one) for one in changes]
        return compare(runs[:2], runs[2:]).verdict

    assert verdict(0.100, 0.102, 0.130, 0.132) == "incomplete"
    assert verdict(0.100, 0.102, 0.103, 0.105) == "unchanged"


def test_a_forgotten_arm_is_no_change(lab):
    before, after = (watchdog_runs(lab.folder / name) for name in "ab")
    bench = lab.rig(changes={"links.can0.channel": str(lab.folder / "absent")})
    unarmed = [twinrig.run("firmware-watchdog", bench, seed=0, runs=lab.folder / "b")]
    assert "not armed" in unarmed[0].reasons[0]
    assert compare(before, unarmed + after).verdict == "unchanged"
    assert compare(before, unarmed).verdict == "incomplete"


def test_the_spread_between_seeds_is_no_change_and_one_run_has_none(lab):
    noise = {"kind": "noise", "signal": "velocity", "deviation": "5 rad/s"}
    policy = {
        "kind": "profile",
        "axis": "wheel",
        "command": "velocity",
        "feedback_gain": 0.5,
        "ramp": {"to": "20 rad/s", "duration": "0.3 s"},
    }
    scenario = lab.scenario(
        policy=policy,
        faults=[noise],
        measurements=[{"name": "mean", "mean": "wheel.velocity"}],
        checks=[{"name": "slow", "always": "wheel.velocity < 40 rad/s"}],
    )
    runs = [twinrig.run(scenario, seed=seed, runs=lab.runs) for seed in range(8)]
    assert len({run.result["measurements"][0]["value"] for run in runs}) == 8
    assert compare(runs[:4], runs[4:]).verdict == "unchanged"
    assert compare(runs[:1], runs[1:2]).verdict == "incomplete"


def test_a_test_that_did_not_happen_is_not_unchanged(lab):
    first, second = lab.scenario(name="first", measurements=[TIMED]), lab.scenario(name="second", measurements=[TIMED])
    before = [twinrig.run(scenario, runs=lab.runs) for scenario in (first, second)]
    again = twinrig.run(first, runs=lab.runs)
    assert compare(before, [again]).gaps == ["second has no valid run in B"]
    tripped = twinrig.run(second, runs=lab.runs, set={"axes.wheel.twin.offset": "1 N*m"})
    assert "second was pass, and is now aborted" in compare(before, [again, tripped]).verdicts[0]
    with pytest.raises(twinrig.FileError, match="share runs"):
        compare(before, before[:1])


@pytest.mark.slow
@pytest.mark.parametrize("rig", [ODRIVE, "emulated-cia402", "emulated-dbc"])
def test_the_suite_runs_by_its_pattern(lab, rig):
    assert rig in EMULATED_RIGS
    done = lab.command("run", "firmware-*", "--rig", rig, "--as", "lockstep", "--json")
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)) == 4


@pytest.mark.slow
@pytest.mark.realtime
def test_in_real_time_the_slower_watchdog_shows_and_the_same_one_does_not(lab):
    loose = {"timing.max_missed": "100 %", "timing.max_gap": "200 ms"}
    first, same = (watchdog_runs(lab.folder / name, range(3), loose, "emulated") for name in "ab")
    slower = watchdog_runs(lab.folder / "c", range(3), loose | {"axes.wheel.watchdog": "130 ms"}, "emulated")
    assert compare(first, same).verdict == "unchanged"
    assert compare(first + same, slower, [Tolerance.parse("watchdog-time=15 ms")]).verdict == "changed"


@pytest.mark.slow
@pytest.mark.realtime
def test_the_hook_has_the_port_to_itself_once_and_its_failure_blocks(serve):
    tool = (
        "import os, sys, serial; serial.Serial(os.environ['TWINRIG_PORT_CAN0'], exclusive=True).close();"
        "build = os.environ['TWINRIG_LABEL_BUILD']; print(build, file=open('flashed', 'a')); sys.exit(build == 'bad')"
    )
    bench = serve(changes={"actions.flash": {"command": [sys.executable, "-c", tool]}, "before_arming": "flash"})
    scenario = bench.lab.scenario(duration="0.3 s")
    arguments = ("run", scenario, scenario, "--rig", bench.rig, "--label")
    assert bench.lab.command(*arguments, "build=2").returncode == 4
    assert bench.lab.command(*arguments, "build=2", "--arm").returncode == 0
    assert (bench.lab.folder / "flashed").read_text() == "2\n"
    failed = bench.lab.command(*arguments, "build=bad", "--arm")
    assert failed.returncode == 4
    assert "failed before arming" in failed.stdout


def test_the_table_uses_the_scenarios_units_and_the_json_uses_si(lab):
    for folder, limit in (("a", "600 rpm"), ("b", "660 rpm")):
        scenario = lab.scenario(checks=[{"name": "overspeed", "always": f"wheel.velocity < {limit}"}])
        twinrig.run(scenario, ODRIVE, form="lockstep", runs=lab.folder / folder)
    (figure,) = compare(runs_in(lab.folder / "a"), runs_in(lab.folder / "b")).figures
    assert figure.change == pytest.approx(2 * math.pi)
    shown = lab.command("compare", "a", "b").stdout
    assert f"{figure.after * 30 / math.pi:.4g} rpm" in shown
