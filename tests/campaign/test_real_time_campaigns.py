"""Campaigns in real time, on emulators that the test owns and can watch, heat and kill."""

import contextlib
import json
import os
import signal
import sys

import pytest

from support.campaigns import junit_totals, latest, outcomes, run_campaign, spawn_campaign, write_campaign
from support.lab import cruise
from support.labgrid import PLACE, US, Labgrid
from support.pages import Page
from support.retries import must_stop
from support.served import NO_WATCHDOG
from support.waiting import wait_for
from twinrig.analysis.run import open_run
from twinrig.record.events import EngineLaunched
from twinrig.record.reader import RunFolder

pytestmark = pytest.mark.realtime


@pytest.fixture
def spawn(lab):
    started = []

    def start(campaign, *arguments):
        started.append(spawn_campaign(lab, campaign, "--arm", *arguments))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def scenario(lab, name, duration=None):
    """Write a scenario. Only one with a duration reaches the speed that `wait_until_turning` waits for."""
    policy = cruise("20 rad/s" if duration else "8 rad/s")
    return lab.scenario(name=name, duration=duration or "0.3 s", rate="200 Hz", policy=policy)


def wait_until_turning(served, campaign):
    wait_for(lambda: served["motor.true_velocity"] > 15 or campaign.poll() is not None, "it turns", 180)
    assert campaign.poll() is None, (served.lab.folder / "campaign.txt").read_text()


def final_results(lab, campaign):
    code, results = campaign.wait(240), json.loads(latest(lab, "night.json").read_text())
    assert code == results["exit_code"]
    return results


def test_one_of_three_rigs_is_lost_midway_and_the_summary_is_correct(lab, serve, spawn):
    quick = {"axes.wheel.stop.rest_within": "1 s"}
    benches = [serve(changes={"name": name, **quick}) for name in ("left", "middle", "right")]
    tests = [scenario(lab, "first"), scenario(lab, "second", "3 s"), scenario(lab, "third")]
    campaign = spawn(write_campaign(lab, tests, [served.rig for served in benches], cool_down="0.2 s"))
    wait_until_turning(benches[1], campaign)
    benches[1].emulation.process.kill()
    results = final_results(lab, campaign)

    assert (results["verdict"], results["exit_code"], results["source"]) == ("aborted", 5, "emulated")
    assert outcomes(results, "left") == outcomes(results, "right") == ["pass"] * 3
    assert outcomes(results, "middle") == ["pass", "aborted", "not run"]
    assert [bool(rig["quarantined"]) for rig in results["rigs"]] == [False, True, False]
    runs = [open_run(folder) for folder in lab.runs.glob("2*")]
    assert sorted(run.verdict for run in runs) == ["aborted", *["pass"] * 7]
    started = {rig: [run.result["started"] for run in runs if run.result["rig"] == rig] for rig in ("left", "right")}
    assert min(started["left"]) < max(started["right"]) and min(started["right"]) < max(started["left"])
    assert junit_totals(latest(lab, "junit.xml")) == [9, 0, 2, 0]
    for text in (latest(lab, "summary.md").read_text(), Page.read(latest(lab, "index.html")).words):
        assert "7 pass, 1 aborted, 1 not run" in text and "middle is quarantined: STOP NOT CONFIRMED" in text
    with must_stop():
        assert not benches[0]["firmware.enabled"] and not benches[2]["firmware.enabled"]

    again = run_campaign(lab, write_campaign(lab, tests[:1], [benches[1].rig]), "--arm")
    assert outcomes(again) == ["not run"] and "locked out" in again["rigs"][0]["quarantined"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_campaign_stops_its_motor_and_resumes(lab, serve, spawn, number):
    served = serve(changes=NO_WATCHDOG)
    tests = [scenario(lab, "first"), scenario(lab, "second", "4 s"), scenario(lab, "third")]
    path = write_campaign(lab, tests, [served.rig])
    campaign = spawn(path)
    wait_until_turning(served, campaign)
    campaign.send_signal(number)
    served.wait_until_stopped()
    assert campaign.wait(60) == (5 if number == signal.SIGTERM else -number)
    assert junit_totals(latest(lab, "junit.xml"))[2] >= 3

    results = run_campaign(lab, path, "--arm")
    assert (outcomes(results), results["resumed"], results["unfinished"]) == (["pass", "aborted", "pass"], 1, None)
    assert [other["outcome"] for other in results["tests"][1]["other_tries"]] == ["pass"]
    results = [open_run(folder).result for folder in sorted(lab.runs.glob("2*"))]
    assert [result["scenario"] for result in results] == ["first", "second", "second", "third"]
    assert results[1]["verdict"] == "aborted" and results[1]["timing"]["ticks"] < 800


def test_resuming_stops_a_motor_that_lost_every_process_at_once(lab, serve, spawn):
    served = serve(changes=NO_WATCHDOG)
    path = write_campaign(lab, [scenario(lab, "long", "60 s")], [served.rig])
    campaign = spawn(path)
    wait_until_turning(served, campaign)
    (launched,) = RunFolder.read(next(lab.runs.glob("2*"))).events_of(EngineLaunched)
    pids = [campaign.pid, *(launched.processes[role] for role in ("engine", "supervisor"))]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
    campaign.wait()
    assert served["firmware.enabled"]
    results = run_campaign(lab, path, "--arm")
    served.wait_until_stopped()
    assert outcomes(results) == ["aborted"] and "A second stop was" in results["rigs"][0]["quarantined"]


def test_an_operators_stop_quarantines_the_rig_and_a_second_campaign_is_refused(lab, serve, spawn):
    served = serve()
    path = write_campaign(lab, [scenario(lab, "long", "60 s"), scenario(lab, "next")], [served.rig])
    campaign = spawn(path)
    wait_until_turning(served, campaign)
    second = lab.command("nightly", path, "--arm")
    assert second.returncode == 4 and "already running" in second.stderr
    assert lab.command("stop", served.rig).returncode == 0
    assert outcomes(final_results(lab, campaign)) == ["aborted", "not run"]


def test_a_hot_rig_is_waited_for_and_its_tests_can_be_resumed_later(lab, serve):
    served = serve(changes={"axes.wheel.emulator.cooling_time": "10000 s"})
    path = write_campaign(lab, [scenario(lab, "only")], [served.rig], cool_below="50 degC", patience="1 s")
    served["motor.temperature"] = 70.0
    hot = run_campaign(lab, path, "--arm")
    assert (outcomes(hot), hot["exit_code"]) == (["not run"], 4)
    assert "must be below 50 °C (waited 1 s)" in hot["rigs"][0]["quarantined"]
    wait_for(lambda: served.__setitem__("motor.temperature", 30.0) or served["motor.temperature"] < 31, "it is cool")
    cool = run_campaign(lab, path, "--arm", "--resume")
    assert (outcomes(cool), cool["exit_code"], cool["night"]) == (["pass"], 0, hot["night"])


def test_a_test_that_does_not_fit_the_budget_is_not_run_and_a_flash_is_done_once(lab, serve):
    flash = [sys.executable, "-c", "open('flashes', 'a').write('x')"]
    served = serve(changes={"actions": {"flash": {"command": flash}}, "before_arming": "flash"})
    tests = [scenario(lab, "first"), scenario(lab, "long", "20 min"), scenario(lab, "last")]
    results = run_campaign(lab, write_campaign(lab, tests, [served.rig], budget="10 min"), "--arm")
    assert (outcomes(results), results["exit_code"]) == (["pass", "not run", "pass"], 4)
    assert "budget" in results["tests"][1]["reasons"][0]
    assert (lab.folder / "flashes").read_text() == "x"


def test_without_arm_nothing_moves_and_nothing_passes(lab, serve):
    served = serve()
    results = run_campaign(lab, write_campaign(lab, [scenario(lab, "a")], [served.rig], seeds=[1, 2]))
    assert outcomes(results) == ["blocked", "not run"] and served["motor.true_position"] == 0


def test_a_place_is_held_for_the_whole_campaign_and_its_loss_quarantines_the_rig(lab, serve, spawn, monkeypatch):
    with contextlib.closing(Labgrid(lab.folder / "labgrid", monkeypatch)) as labgrid:
        labgrid.start()
        served = serve(changes=labgrid.keys() | NO_WATCHDOG)
        tests = [scenario(lab, "first"), scenario(lab, "long", "60 s"), scenario(lab, "last")]
        campaign = spawn(write_campaign(lab, tests, [served.rig]))
        wait_until_turning(served, campaign)
        labgrid.call("release", "--kick")
        served.wait_until_stopped()
        results = final_results(lab, campaign)
        assert outcomes(results) == ["pass", "aborted", "not run"] and PLACE in results["rigs"][0]["quarantined"]
        assert (labgrid.holders, labgrid.holder) == ([US], None)


def test_an_unconfirmed_stop_is_retried_even_if_the_place_is_lost(lab, serve, spawn, monkeypatch):
    with contextlib.closing(Labgrid(lab.folder / "labgrid", monkeypatch)) as labgrid:
        labgrid.start()
        served = serve(changes=labgrid.keys() | NO_WATCHDOG)
        campaign = spawn(write_campaign(lab, [scenario(lab, "long", "60 s")], [served.rig]))
        wait_until_turning(served, campaign)
        served["muted"] = 1
        labgrid.call("release", "--kick")
        assert "STOP NOT CONFIRMED" in final_results(lab, campaign)["rigs"][0]["quarantined"]
        assert any(latest(lab, "logs").glob("*stop*"))
