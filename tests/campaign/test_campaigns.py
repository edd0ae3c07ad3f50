"""Complete campaigns in virtual time, as a user runs them."""

import shutil
import signal
import subprocess
import sys
import textwrap

import pytest

from support.campaigns import TOO_FAST, junit_totals, latest, outcomes, run_campaign, spawn_campaign, write_campaign
from support.lab import ODRIVE
from support.pages import in_browser
from support.served import is_alive
from support.waiting import wait_for

pytestmark = pytest.mark.slow

TESTS = """
    import os, time, pytest

    @pytest.mark.parametrize("word", ["a::b ]"])
    def test_passes(bench, word):
        assert bench.run("ok.yaml").result["seed"] == 4

    def test_expects_a_failure(bench):
        bench.run("bad.yaml", verdict="fail")

    def test_asserts(bench):
        assert bench.run("ok.yaml")["wheel.velocity"].max() < 3

    def test_hides_an_invalid_run(bench):
        try:
            bench.run("unchecked.yaml")
        except AssertionError:
            pytest.skip("never mind")

    def test_skips(bench):
        pytest.skip("no load cell")

    @pytest.mark.xfail(run=False)
    def test_never_runs(bench): ...

    def test_exits_quietly(bench):
        os._exit(0)

    @pytest.fixture
    def warmed_up(bench):
        bench.run("bad.yaml")

    @pytest.mark.xfail(reason="known")
    def test_has_a_fixture_that_fails(warmed_up): ...

    def test_is_deselected(): ...

    def test_hangs(bench):
        bench.start("ok.yaml")
        try:
            time.sleep(600)
        except KeyboardInterrupt:
            pass
"""


def test_pytest_tests_are_judged_one_by_one_whatever_they_do(lab):
    for name, keys in {"ok": {}, "bad": {"checks": TOO_FAST}, "unchecked": {"checks": []}}.items():
        lab.scenario(**keys).rename(lab.folder / f"{name}.yaml")
    before, _, hanging = textwrap.dedent(TESTS).partition("def test_hangs")
    lab.write("test_it.py", before)
    lab.write("test_slow.py", f"import time\ndef test_hangs{hanging}")
    lab.write("pytest.ini", "[pytest]\naddopts = -x -n 2 --as lockstep -k 'not deselected'")
    tests = [{"test": "test_slow.py::test_hangs", "timeout": "10 s"}, "test_it.py"]
    results = run_campaign(lab, write_campaign(lab, tests, seeds=[4]))
    found = {test["test"].partition("::")[2]: (test["outcome"], *test["reasons"][:1]) for test in results["tests"]}
    assert found.pop("test_asserts")[1].startswith("assert ")
    outcome, reason = found.pop("test_hides_an_invalid_run")
    assert (outcome, reason.partition(".")[0]) == ("invalid", "the scenario has no checks")
    assert found == {
        "test_hangs": ("aborted", "it exceeded its time-out of 10 s"),
        "test_passes[a::b ]]": ("pass",),
        "test_expects_a_failure": ("pass",),
        "test_skips": ("not run", "pytest skipped it: no load cell"),
        "test_never_runs": ("not run", "it is marked xfail: [NOTRUN] "),
        "test_has_a_fixture_that_fails": ("not run", "it is marked xfail: known"),
        "test_exits_quietly": ("aborted", "its process ended unexpectedly (exit status 0)"),
    }
    assert junit_totals(latest(lab, "junit.xml")) == [9, 1, 6, 0]
    assert results["source"] == "simulated"
    assert results["remarks"] == ["Deselected on sim by the project's pytest options: test_it.py::test_is_deselected."]


def test_where_hardware_is_required_no_test_passes_without_it(lab):
    lab.scenario().rename(lab.folder / "ok.yaml")
    lab.write("test_it.py", "def test_idles(bench): ...\ndef test_it(bench): bench.run('ok.yaml', verdict='blocked')")
    campaign = write_campaign(lab, ["test_it.py"])
    assert outcomes(run_campaign(lab, campaign)) == ["not run", "fail"]
    results = run_campaign(lab, campaign, "--require", "hardware")
    assert (outcomes(results), results["exit_code"]) == (["not run", "blocked"], 4)


DIRECT_RUNS = f"""
    import twinrig

    def test_on_sim():
        twinrig.run("ok.yaml")

    def test_on_a_copy_with_other_links():
        twinrig.run("ok.yaml", "copy.rig.yaml", form="lockstep")

    def test_on_the_rig(tmp_path):
        twinrig.run("ok.yaml", "{ODRIVE}", form="lockstep", runs=tmp_path)

    def test_on_both(bench):
        twinrig.run("ok.yaml")
        bench.run("ok.yaml")
"""


def test_a_test_passes_on_a_rig_only_if_one_of_its_runs_was_on_that_rig(lab):
    lab.scenario().rename(lab.folder / "ok.yaml")
    lab.rig(changes={"links.can0.bitrate": 500_000}).rename(lab.folder / "copy.rig.yaml")
    lab.write("test_it.py", textwrap.dedent(DIRECT_RUNS))
    results = run_campaign(lab, write_campaign(lab, ["test_it.py"], [{"rig": ODRIVE, "as": "lockstep"}]))
    assert [(test["outcome"], test["source"], len(test["runs"])) for test in results["tests"]] == [
        ("not run", None, 0),
        ("not run", None, 0),
        ("pass", "emulated", 1),
        ("pass", "emulated", 1),
    ]
    assert "sim (simulated)" in results["tests"][0]["reasons"][0]
    assert f"{ODRIVE} (emulated)" in results["tests"][1]["reasons"][0]
    assert (results["exit_code"], junit_totals(latest(lab, "junit.xml"))) == (4, [4, 0, 2, 0])


IGNORES_INTERRUPTION = """
    import os, pathlib, subprocess, time, pytest

    @pytest.fixture
    def supply():
        yield
        pathlib.Path("off").touch()

    def test_it(supply):
        tool = subprocess.Popen(["sleep", "600"])
        try:
            pathlib.Path("draft").write_text(f"{os.getpid()} {tool.pid}")
            os.rename("draft", "pids")
            time.sleep(600)
        except KeyboardInterrupt:
            pass
"""


def test_a_killed_campaign_leaves_no_process_and_no_pass_of_an_interrupted_test(lab):
    lab.write("test_it.py", textwrap.dedent(IGNORES_INTERRUPTION))
    campaign = spawn_campaign(lab, write_campaign(lab, ["test_it.py"]))
    try:
        wait_for((lab.folder / "pids").exists, "the test is running", 180)
    finally:
        campaign.kill()
        campaign.wait()
    pids = (lab.folder / "pids").read_text().split()
    wait_for(lambda: not any(map(is_alive, pids)), "its processes have ended")
    assert (lab.folder / "off").exists() and not latest(lab, "logs/1-1.answer").exists()


FAILS_BEFORE_ITS_RUN = """
    import pathlib, time, pytest

    @pytest.fixture
    def supply():
        is_on = pathlib.Path("on").exists()
        yield is_on
        pathlib.Path("on").touch()
        time.sleep(0 if is_on else 600)

    def test_it(supply, bench):
        assert supply
        bench.run("ok.yaml")
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_resuming_does_not_pass_a_test_that_had_failed_before_any_run(lab, number):
    lab.scenario().rename(lab.folder / "ok.yaml")
    lab.write("test_it.py", textwrap.dedent(FAILS_BEFORE_ITS_RUN))
    campaign = write_campaign(lab, ["test_it.py"])
    process = spawn_campaign(lab, campaign)
    try:
        wait_for((lab.folder / "on").exists, "the test has failed", 180)
    finally:
        process.send_signal(number)
        process.wait()
    (test,) = run_campaign(lab, campaign)["tests"]
    assert (test["outcome"], [one["outcome"] for one in test["other_tries"]]) == ("aborted", ["pass"])


def test_a_process_that_ignores_sigterm_is_killed_with_its_children():
    program = """
        import os, pathlib, signal, subprocess, time
        from twinrig.campaign.child.process_tree import fork_supervised
        fork_supervised(pathlib.Path("/nonexistent"), 0.2)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, flush=True)
        time.sleep(600)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as supervisor:
        pids = supervisor.stdout.readline().split()
        supervisor.terminate()
        assert supervisor.wait(60) == -signal.SIGKILL
    wait_for(lambda: not any(map(is_alive, pids)), "they have ended")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import nothing_of_the_kind", "ModuleNotFoundError"),
        ("import pytest\npytest.importorskip('nothing_of_the_kind')", "is skipped as a whole"),
        ("", "finds no test"),
    ],
)
def test_a_file_whose_tests_cannot_be_collected_refuses_the_campaign(lab, text, message):
    lab.write("test_it.py", text)
    earlier = [lab.write(name, "PASS") for name in ("junit.xml", "summary.md", "index.html", "night.json")]
    done = lab.command("nightly", write_campaign(lab, ["test_it.py"]), "--out", ".")
    assert (done.returncode, message in done.stderr, lab.runs.exists()) == (2, True, False)
    assert all(message in path.read_text() for path in earlier) and junit_totals(earlier[0]) == [1, 0, 1, 0]


def test_the_second_campaign_run_shows_what_changed_and_the_third_prunes(lab):
    scenario = lab.scenario(checks=[{"name": "overspeed", "always": "wheel.velocity <= 25 rad/s"}])
    campaign = write_campaign(lab, [scenario], ["sim", {"rig": ODRIVE, "as": "lockstep"}], prune={"after": "0 s"})
    clean = scenario.read_text()
    first = run_campaign(lab, campaign, "--out", "out")
    assert (first["exit_code"], first["pruned"], junit_totals(lab.folder / "out/junit.xml")) == (0, [], [2, 0, 0, 0])
    scenario.write_text(clean.replace("20 rad/s", "31 rad/s"))
    second = run_campaign(lab, campaign, "--out", "out")
    assert (outcomes(second), second["pruned"]) == (["fail", "fail"], [])
    assert [(cause["words"], cause["tests"]) for cause in second["causes"]] == [("the check overspeed failed", [1, 2])]
    scenario.write_text(clean)
    third = run_campaign(lab, campaign)
    assert sorted(third["pruned"]) == sorted(test["runs"][0] for test in first["tests"])
    assert all((lab.runs / test["runs"][0]).is_dir() for test in second["tests"] + third["tests"])
    assert (lab.folder / "out/plots.html").exists()
    index = shutil.copy(lab.folder / "out/index.html", lab.folder / "index.html")
    index.write_text(index.read_text().replace('href="plots.html#run-1"', 'href="#night"'))
    page, console = in_browser(index)
    assert console == []
    assert page.is_in_order(
        "Tests that did not pass", "Changes since the last pass", "20 rad/s 31 rad/s", "Frames around", "All tests"
    )


def test_a_rig_whose_port_is_missing_is_quarantined_and_the_others_continue(lab):
    port = lab.folder / "ttyMissing"
    rigs = [lab.rig(changes={"links.can0.channel": str(port)}), "sim"]
    results = run_campaign(lab, write_campaign(lab, [lab.scenario()], rigs))
    assert (outcomes(results), results["exit_code"]) == (["not run", "pass"], 4)
    assert str(port) in results["rigs"][0]["quarantined"]


def test_a_seed_that_the_test_replaces_is_not_run(lab):
    lab.scenario().rename(lab.folder / "ok.yaml")
    lab.write("test_it.py", "def test_it(bench):\n    bench.run('ok.yaml', seed=7)\n")
    assert outcomes(run_campaign(lab, write_campaign(lab, ["test_it.py"], seeds=[1, 7]))) == ["not run", "pass"]
