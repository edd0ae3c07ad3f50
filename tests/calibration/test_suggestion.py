"""A suggested manoeuvre fits the rig, runs, and tells apart what the data could not."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from support import known_twins
from support.changes import calibrated
from support.lab import ODRIVE
from twinrig.calibration.design.excitation import manoeuvres
from twinrig.calibration.design.search import LimitCheck, expected_information
from twinrig.calibration.predictor import load_belief
from twinrig.cli import app
from twinrig.loop.axis import Mode
from twinrig.schema.rig import load_rig
from twinrig.util.documents import read_stored

TRUTH = {"inertia": 4.6e-4, "viscous_friction": 2.5e-4, "coulomb_friction": 0.012}  # of the rig's emulator
PRIORS = {
    "inertia": (2e-4, 8e-4, "kg*m^2"),
    "viscous_friction": (0, 1e-3, "N*m*s/rad"),
    "coulomb_friction": (0, 0.03, "N*m"),
}
TWIN = known_twins.twin_text(PRIORS, "model: {delay: 2 ms}\nrivals: {}\n")


@pytest.fixture(scope="module")
def posterior(tmp_path_factory):
    """Of a log at one speed."""
    folder, speed = tmp_path_factory.mktemp("steady"), 30.0
    torque = np.full(1000, TRUTH["coulomb_friction"] + TRUTH["viscous_friction"] * speed)
    noise = known_twins.coloured_noise(np.random.default_rng(0), len(torque), 0.1)
    return calibrated(folder, TWIN, [known_twins.write_log(folder / "steady.csv", torque, speed + noise)])


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def suggested(lab, posterior, rig, *words):
    result = command("suggest", posterior, "--rig", rig, "--out", lab.folder / "next.scenario.yaml", "--json", *words)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_a_log_at_one_speed_is_confounded(posterior):
    before = read_stored(posterior, "posterior")
    assert before["confounded"] == [["viscous_friction", "coulomb_friction"]]
    assert before["uninformed"] == ["inertia"]
    viscous = before["parameters"]["viscous_friction"]
    assert viscous["high"] - viscous["low"] > 0.8 * (0.012 / 30 + 2.5e-4)  # of all that the torque allows


@pytest.mark.slow
def test_the_suggestion_resolves_what_was_confounded(lab, posterior):
    before = read_stored(posterior, "posterior")
    suggestion = suggested(lab, posterior, ODRIVE, "--duration", "3 s")
    assert command("lint", suggestion["path"], "--rig", ODRIVE).exit_code == 0
    as_logged = {"axes.wheel.emulator.breakaway_friction": "0.012 N*m", "axes.wheel.emulator.cogging": "0 N*m"}
    run = lab.run(suggestion["path"], changes=as_logged)
    assert run.verdict == "pass", run.reasons
    assert np.abs(run["wheel.velocity"]).max() < 0.8 * 60
    after = read_stored(calibrated(lab.folder, TWIN, [posterior.parent / "steady.csv", run.path]), "posterior")
    assert after["confounded"] == after["uninformed"] == []
    for name, value in TRUTH.items():
        assert suggestion["parameters"][name]["narrowing"] > 3
        assert after["parameters"][name]["sd"] < before["parameters"][name]["sd"] / 3
        assert after["parameters"][name]["low"] < value < after["parameters"][name]["high"], after["parameters"]
    reasons = {row["reason"] for row in suggestion["ruled_out"]}
    assert "by the velocity limit" in reasons
    assert any("velocity_gain" in reason for reason in reasons)


def test_repeating_what_is_known_gains_nothing_even_on_a_bent_ridge():
    first = np.random.default_rng(0).uniform(0.5, 2, 200)
    draws = np.column_stack([first, 1 / first])
    again, apart = (expected_information(draws, 100 * seen[:, None]) for seen in (draws.prod(axis=1), first))
    assert again[0] == pytest.approx(0, abs=1e-6)
    assert again[1] == pytest.approx(draws.std(axis=0, ddof=1))
    assert apart[0] == pytest.approx(np.log2(1 + 1e4 * first.var(ddof=1)) / 2)
    assert apart[1][0] == pytest.approx(0.01, rel=0.01)


def test_what_is_rehearsed_is_what_a_run_commands(lab):
    for manoeuvre in manoeuvres([Mode.TORQUE], 1.0, 0.002):
        if manoeuvre.cycles == 3:
            policy = {"kind": "profile", "axis": "wheel", "command": "torque", **manoeuvre.keys(0.02)}
            run = lab.run(lab.scenario(policy=policy), rig="sim", form=None)
            differs = np.abs(run["wheel.command.torque"] - 0.02 * manoeuvre.unit_commands(run["time"])) > 1e-5
            assert differs.sum() <= 3, manoeuvre  # a tick may fall on either side of an edge


@pytest.mark.slow
def test_position_limits_are_kept_with_room_to_brake(lab, posterior):
    rig = lab.rig(changes={"axes.wheel.limits.position": ["-6 rad", "6 rad"]})
    suggestion = suggested(lab, posterior, rig, "--duration", "1 s")
    assert "by the position limit" in {row["reason"] for row in suggestion["ruled_out"]}
    run = lab.run(suggestion["path"], rig=rig)
    assert run.verdict == "pass", run.reasons
    assert 0.1 < np.abs(run["wheel.position"]).max() < 0.8 * 6
    assert lab.run(suggestion["path"], rig=rig, changes={"axes.wheel.emulator.position": "1 rad"}).verdict != "pass"


@pytest.mark.slow
def test_a_stuck_axis_does_not_pass(lab, posterior):
    suggestion = suggested(lab, posterior, ODRIVE, "--duration", "1 s")
    assert lab.run(suggestion["path"], changes={"axes.wheel.emulator.coulomb_friction": "1 N*m"}).verdict == "fail"


def test_a_load_that_could_fall_gets_no_torque_mode(lab, posterior):
    rig = load_rig(lab.rig(changes={"axes.wheel.stop.park": {"position": "0 rad", "velocity": "1 rad/s"}}))
    rehearsal = LimitCheck(load_belief(posterior).belief, rig, "wheel", np.arange(10.0), 0.0)
    assert "could fall" in rehearsal.objection(Mode.TORQUE)


@pytest.mark.parametrize(
    ("words", "changes", "complaint"),
    [
        (["--axis", "whel"], {}, "has no axis whel"),
        (["--duration", "5"], {}, "--duration"),
        (["--duration", "1 h"], {}, "from 1 s to 60 s"),
        (["--start", "1 rad"], {}, "counts its position"),
        (["--duration", "1 s"], {"axes.wheel.limits.torque": "0.005 N*m"}, "may hardly move"),
    ],
)
def test_what_cannot_be_done_is_refused(lab, posterior, words, changes, complaint):
    result = command("suggest", posterior, "--rig", lab.rig(changes=changes), "--out", lab.folder / "s.yaml", *words)
    assert result.exit_code == 2
    assert complaint in result.stderr
    assert not (lab.folder / "s.yaml").exists()


def test_a_scenario_of_the_users_is_not_replaced(lab, posterior):
    own = lab.scenario()
    text = own.read_text()
    assert command("suggest", posterior, "--rig", ODRIVE, "--out", own).exit_code == 2
    assert own.read_text() == text
