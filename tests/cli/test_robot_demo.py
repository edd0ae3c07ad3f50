"""`twinrig demo robot`, and the biped that it ships."""

import json
import re
import sys
from pathlib import Path

import pytest

from support.cli import twinrig
from support.lab import ROOT
from twinrig import open_run
from twinrig.cli import robot_demo
from twinrig.cli.robot_demo import RIG, SCENARIO


@pytest.mark.slow
def test_the_robot_walks_and_the_sweep_finds_where_it_falls(lab):
    done = twinrig("demo", "robot", "--out", lab.folder / "my demo", "--json")
    assert done.exit_code == 0, done.output
    found = json.loads(done.stdout)
    walk, sweep = found["walk"], found["sweep"]
    assert (walk["verdict"], walk["form"]) == ("pass", "lockstep")
    assert 1.2 < found["distance_m"] < 1.6
    assert (sweep["outcome"], sweep["converged"]) == ("boundary", True)
    assert 0.008 <= sweep["passes_at"] < sweep["fails_at"] <= 0.02

    runs = [open_run(path) for path in (lab.folder / "my demo/runs").glob(f"*-{SCENARIO}-*")]
    assert {run.verdict.value for run in runs} == {"pass", "fail"}  # no fall trips a limit of the rig
    for run in runs:
        assert (run["plant.position[2]"].min() < 0.2) == (run.verdict == "fail")

    paths = re.findall(r"^  [A-Z][a-z ]+  (/.*)$", done.stderr, re.MULTILINE)
    assert paths[:2] == [found["report"], sweep["report"]]
    assert [Path(path).is_file() for path in paths] == [True] * 6
    # A fall is chaotic, so the last digits may differ between computers.
    (conclusion,) = re.findall(r"The robot walked.*", done.stderr)
    assert re.search(re.sub(r"\d+", r"\\d+", conclusion), (ROOT / "README.md").read_text())


@pytest.mark.parametrize("signal", ["plant.gyro", "plant.orientation"])
def test_the_controller_needs_a_fresh_imu(lab, signal):
    faults = [{"kind": "stale_state", "signal": signal, "age": "300 ms"}]
    run = lab.run(SCENARIO, RIG, "sim", {"faults": faults})
    assert run.verdict == "fail" and run["plant.position[2]"].min() < 0.2


def test_a_walk_that_fails_ends_the_demo(lab, monkeypatch):
    too_late = "faults: [{kind: delay, axis: legs, direction: command, delay: 40 ms}]"
    scenario = lab.write("late.scenario.yaml", f"extends: {SCENARIO}\nname: late\n{too_late}\n")
    monkeypatch.setattr(robot_demo, "SCENARIO", str(scenario))
    done = twinrig("demo", "robot", "--out", lab.folder, "--json")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["walk"]["verdict"], found["sweep"]) == (1, "fail", None)
    assert Path(found["report"]).is_file()


def test_without_mujoco_it_says_how_to_install_it_and_the_robot_is_still_listed(lab, monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    done = twinrig("demo", "robot", "--out", lab.folder / "out")
    assert done.exit_code == 2 and "pip install 'twinrig[mujoco]'" in done.stderr
    assert not (lab.folder / "out").exists()
    listed = json.loads(twinrig("list", "--json").stdout)
    assert SCENARIO in listed["scenarios"] and RIG in listed["rigs"]
