"""The commands `run`, `demo`, `show`, `report`, `export`, `lint`, `list`, `init` and `emulate`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from support.lab import EXAMPLES, LOOSE_TIMING, assignments
from twinrig import open_run
from twinrig.cli import app


@pytest.fixture
def twinrig(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    return lambda *words: CliRunner().invoke(app, [str(word) for word in words])


def test_help_and_the_plugin_import_nothing_heavy():
    script = "import sys, twinrig.cli, twinrig.pytest_plugin; print({'numba', 'pint', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_run_names_the_default_rig_and_prints_one_json_document(twinrig):
    done = twinrig("run", "lossy-link", "braking-lab", "--json", "--seed", 3, "--label", "build=a=b")
    first, second = json.loads(done.stdout)
    assert (done.exit_code, "shipped rig `sim`" in done.stderr) == (0, True)
    assert (first["seed"], first["labels"], second["source"]) == (3, {"build": "a=b"}, "simulated")
    assert {"ticks", "missed", "late_p99_us", "work_p50_us", "realtime_priority"} <= set(first["timing"])
    assert json.loads(twinrig("show", first["path"], "--json").stdout) == first
    assert json.loads(twinrig("export", first["path"], "--to", "out.csv", "--json").stdout)["rows"] == 2000
    assert Path(json.loads(twinrig("report", first["path"], second["path"], "--json").stdout)["report"]).is_file()


def test_the_highest_exit_code_wins(twinrig, lab):
    failing, invalid = lab.scenario(checks=[{"name": "x", "always": "wheel.age < 0 s"}]), lab.scenario(checks=None)
    assert twinrig("run", failing, "lossy-link").exit_code == 1
    assert twinrig("run", invalid, failing).exit_code == 3
    assert twinrig("run", failing, "--rig", EXAMPLES / "bench.rig.yaml").exit_code == 4


@pytest.mark.parametrize(
    "words", [["absent"], ["lossy-link", "--as", "real"], ["lossy-link", "--rig", "lossy-link"], ["sim"]]
)
def test_one_bad_argument_runs_nothing(twinrig, lab, words):
    done = twinrig("run", "braking-lab", *words, "--json")
    assert (done.exit_code, list(json.loads(done.stdout))) == (2, ["error"])
    assert not lab.runs.exists()


def test_lint_warns_and_checks_axes_only_against_a_given_rig(twinrig, lab):
    assert twinrig("lint", *EXAMPLES.glob("*.*")).exit_code == 0
    assert "no checks" in twinrig("lint", lab.scenario(checks=None)).stdout
    other_axis = lab.scenario(
        checks=[{"name": "sane", "always": "arm.age >= 0 s"}],
        policy={"kind": "profile", "axis": "arm", "command": "torque", "points": [["0 s", "0 Nm"]]},
    )
    assert twinrig("lint", other_axis).exit_code == 0
    assert twinrig("lint", other_axis, "--rig", "sim").exit_code == 2


def test_list_names_what_is_installed(twinrig):
    found = json.loads(twinrig("list", "--json").stdout)
    assert {"lossy-link", "sim", "odrive", "slcan", "packet_loss", "profile"} <= {
        n for names in found.values() for n in names
    }
    assert all(text for names in found.values() for text in names.values())


def test_init_makes_a_project_that_passes_and_overwrites_nothing(twinrig, lab):
    assert twinrig("init").exit_code == 0
    for options in ([], ["--rig", "bench.rig.yaml", "--as", "lockstep"]):
        done = subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True, text=True)
        assert "2 passed" in done.stdout, done.stdout
    lab.write("hold.py", "mine")
    assert twinrig("init").exit_code == 2
    assert (lab.folder / "hold.py").read_text() == "mine"


@pytest.mark.realtime
def test_demo_runs_in_real_time_and_writes_a_report(lab):
    done = lab.command("demo", "--out", "out")
    assert done.returncode == 0, done.stdout + done.stderr
    first = open_run(min((lab.folder / "out/runs").glob("*-lossy-link-*")))
    assert first.result["form"] == "emulated" and (
        first.verdict == "pass" or "timing_budget_exceeded" in first.reason_codes
    )
    assert Path(done.stdout.splitlines()[-1].removeprefix("Report: ")).is_file()


@pytest.mark.realtime
def test_a_late_demo_is_reported_and_repeated_in_virtual_time(twinrig, lab, monkeypatch):
    too_strict = {
        "timing.max_gap": "0.001 us",
        "axes.wheel.watchdog": "400 ms",
        "axes.wheel.limits.readback_age": "400 ms",
    }
    monkeypatch.setattr("twinrig.cli.run.DEMO_RIG", str(lab.rig(changes=too_strict)))
    done = twinrig("demo", lab.scenario(), "--json")
    found = json.loads(done.stdout)
    late = open_run(found["late_run"])
    assert (late.verdict, late.result["form"]) == ("invalid", "emulated")
    assert (done.exit_code, found["verdict"], found["form"]) == (0, "pass", "lockstep")
    assert "INVALID" in done.stderr and "did not keep real time" in done.stderr
    assert late.path.name in Path(found["report"]).read_text()


def test_a_demo_that_is_invalid_for_another_reason_is_not_repeated(twinrig, lab, monkeypatch):
    monkeypatch.setattr("twinrig.cli.run.DEMO_RIG", "sim")
    done = twinrig("demo", lab.scenario(checks=None), "--json")
    assert (done.exit_code, json.loads(done.stdout)["late_run"]) == (3, None)


@pytest.mark.realtime
def test_emulate_serves_a_rig_for_another_program(lab):
    words = [sys.executable, "-m", "twinrig", "emulate", "emulated-odrive", "--out", lab.folder / "served.rig.yaml"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            channel = server.stdout.readline().split()[1]
            loose = [f"--set={change}" for change in assignments(LOOSE_TIMING)]
            assert lab.command("run", lab.scenario(), "--rig", "served.rig.yaml", "--arm", *loose).returncode == 0
        finally:
            server.terminate()
    assert (server.returncode, os.path.exists(channel)) == (0, False)


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("lossy-link", "faults[0].probability=120 %", "faults[0].probability"),
        ("lossy-link", "duraton=1 s", "Did you mean duration"),
        ("lossy-link", "axes.wheel.limits.velocity=fast", "axes.wheel.limits.velocity"),
        ("emulated-odrive", "duration=1 s", "duration"),
        (EXAMPLES / "braking-lab.study.yaml", "effort.draws=many", "effort.draws"),
        (EXAMPLES / "release.json", "asset_id=other", "no command applies --set"),
    ],
)
def test_lint_checks_a_set_value_as_strictly_as_one_in_the_file(file, change, words):
    done = CliRunner().invoke(app, ["lint", str(file), "--set", change])
    assert (done.exit_code, words in done.stdout) == (2, True), done.stdout


def test_emulate_overwrites_no_file_that_it_did_not_write(twinrig, lab):
    mine = lab.write("bench.rig.yaml", "# my only copy\n")
    done = twinrig("emulate", "emulated-odrive", "--out", mine)
    assert (done.exit_code, mine.read_text()) == (2, "# my only copy\n")
