"""The tracker follows what a parameter can explain, and alarms for the rest."""

import dataclasses
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from support import known_twins
from support.changes import calibrated, changing_speeds
from support.lab import EXAMPLES, SAMPLES, shared_data
from twinrig.calibration.loaders import read_recordings
from twinrig.calibration.predictor import ResidualThreshold, load_belief
from twinrig.calibration.tracking.tracker import Tracker, track
from twinrig.cli import app
from twinrig.report.rendering import write_page
from twinrig.util.documents import read_stored, sha256_of

FLEXIBLE = {"load_share": 0.5, "resonance_hz": 6.0}


class Machine:
    """Drawn from the prior, and calibrated on one log."""

    def __init__(self, folder, seed):
        self.folder, rng = folder, np.random.default_rng(seed)
        self.truth = known_twins.draw_truth(rng)
        log = known_twins.noisy_log(folder / "fitted.csv", rng, self.truth)
        self.path = calibrated(folder, known_twins.twin_text(more="rivals: {}\n"), [log])
        self.stored = load_belief(self.path)

    def log(self, seed, rows=2500, noise=0.5, **changes):
        rng = np.random.default_rng([seed, 1])
        torque = known_twins.steps_of_torque(rng, rows)
        speed = changing_speeds(torque, **self.truth | changes) + known_twins.coloured_noise(rng, rows, noise)
        return known_twins.write_log(self.folder / f"log{seed}.csv", torque, speed)

    def track(self, *logs, false_alarms=0.01):
        return tracked(self.stored, logs, false_alarms)


def tracked(stored, paths, false_alarms=0.01):
    return track(Tracker(stored, false_alarms), read_recordings(paths, stored.reading, stored.belief.model))


def command(*words):
    return CliRunner().invoke(app, ["track", *map(str, words)])


@pytest.fixture(scope="module")
def instance(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("machine"), 1000)


def test_healthy_runs_are_quiet(instance):
    result = instance.track(instance.log(0), instance.log(1))
    assert result["alarms"] == result["drifted"] == []
    assert 0.4 < result["statistic"] < 1
    assert np.all(np.diff(result["traces"]["time_s"]) > 0)
    assert result["traces"]["time_s"][-1] == pytest.approx(9.5)


def test_a_friction_step_is_tracked_and_is_no_alarm(instance):
    friction = np.where(np.arange(4000) < 1560, instance.truth["coulomb_friction"], 0.0145)
    result = instance.track(instance.log(2, 4000, coulomb_friction=friction))
    found, trace = result["parameters"]["coulomb_friction"], result["traces"]
    assert result["alarms"] == []
    assert result["drifted"] == ["coulomb_friction"]
    assert found["median"] == pytest.approx(0.0145, rel=0.06)
    assert 3.12 < found["left_at_s"] < 4.5
    before = np.array(trace["parameters"]["coulomb_friction"]["median"])[np.array(trace["time_s"]) < 3.1]
    assert before == pytest.approx(friction[0], rel=0.1)


def test_a_step_beyond_the_prior_is_an_alarm(instance):
    assert instance.track(instance.log(3, 1000, inertia=0.7e-4))["alarms"]


def test_a_flexible_load_alarms_and_the_result_is_kept(instance, tmp_path):
    log, out = instance.log(4, 1200, **FLEXIBLE), tmp_path / "track.json"
    result = command(instance.path, log, "--out", out, "--json")
    kept = read_stored(out, "track")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["alarms"] == kept["alarms"]
    assert kept["alarms"][0]["kind"] == "new_residual_mode"
    assert (kept["posterior_sha256"], kept["data"][0]["sha256"]) == (sha256_of(instance.path), sha256_of(log))
    assert kept["source"] == "imported"


@pytest.mark.slow
def test_a_gap_in_a_log_is_no_alarm(instance):
    log = instance.log(5, 1800)
    lines = log.read_text().splitlines()
    log.write_text("\n".join(lines[:700] + lines[1000:]))
    assert instance.track(log)["statistic"] < 1


def test_too_little_data_is_never_quiet(instance):
    result = command(instance.path, instance.log(6, 400))
    assert result.exit_code == 2
    assert "too short to track" in result.stderr


def test_a_machine_that_stands_still_is_never_quiet(instance, tmp_path):
    noise = known_twins.coloured_noise(np.random.default_rng(0), 700, 0.5)
    result = command(instance.path, known_twins.write_log(tmp_path / "idle.csv", np.zeros(700), noise))
    assert result.exit_code == 2
    assert "moves too little" in result.stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "Give one thing"),
        (["log.csv", "--follow", "runs"], "Give one thing"),
        (["log.csv", "--arm"], "only with --scenario"),
        (["log.csv", "--false-alarms", "1"], "Write 1%"),
        (["log.csv", "--false-alarms", "0%"], "Write 1%"),
        (["--follow", "no-such-folder"], "is no folder"),
        (["--scenario", "commissioning"], "closes its own loop"),
    ],
)
def test_bad_usage_is_refused(instance, monkeypatch, tmp_path, words, complaint):
    monkeypatch.chdir(tmp_path)
    result = command(instance.path, *words)
    assert result.exit_code == 2
    assert complaint in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_threshold_keeps_its_chance_under_correlated_noise():
    rng, exceeded = np.random.default_rng(0), []
    for _ in range(400):
        fitted, later = (known_twins.coloured_noise(rng, rows, 1.0) for rows in (2500, 625))
        trace = {"time_s": np.arange(2500) * 0.002, "measured": fitted, "twin": 0.0}
        usual = ResidualThreshold(np.mean(fitted**2), 5.0, 0.002, 19 * 0.002, [trace])
        exceeded.append(np.mean(later**2) / usual.variance > usual.threshold(0.25, 1.25, 0.2))
    assert 0.05 < np.mean(exceeded) <= 0.2
    bursts = dataclasses.replace(usual, traces=[trace | {"measured": fitted * (np.arange(2500) % 1250 < 100)}])
    assert bursts.threshold(0.25, 1.25, 0.01) > 2 * usual.threshold(0.25, 1.25, 0.01)


def test_a_track_of_format_1_opens(tmp_path):
    kept = read_stored(SAMPLES / "calibration-1" / "track.json", "track")
    assert "new_residual_mode" in write_page(kept, tmp_path / "track.html").read_text()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_few_healthy_runs_alarm_and_most_flexible_ones_do(tmp_path):
    healthy, flexible = [], []
    for number in range(5):
        instance = Machine(tmp_path, number)
        healthy += [instance.track(instance.log(100 * number + n)) for n in range(20)]
        flexible += [instance.track(instance.log(100 * number + n, **FLEXIBLE)) for n in range(20, 24)]
    false_alarms, caught = (sum(bool(result["alarms"]) for result in results) for results in (healthy, flexible))
    false_drifts = sum(bool(result["drifted"]) for result in healthy)
    print(false_alarms, caught, false_drifts, max(result["statistic"] for result in healthy))
    assert false_alarms <= 4
    assert caught >= 18
    assert false_drifts <= 4


@pytest.mark.slow
def test_slow_drift_is_followed(instance):
    friction = np.linspace(instance.truth["coulomb_friction"], 0.012, 15000)
    result = instance.track(instance.log(7, 15000, coulomb_friction=friction))
    assert (result["alarms"], result["drifted"]) == ([], ["coulomb_friction"])
    assert friction.mean() < result["parameters"]["coulomb_friction"]["median"] < friction[-1]  # a random walk lags


@pytest.mark.slow
def test_emps_is_quiet_until_a_force_is_hidden_from_the_twin(tmp_path):
    twin = (EXAMPLES / "emps.twin.yaml").read_text() + "rivals: {}\n"
    stored = load_belief(calibrated(tmp_path, twin, [shared_data("emps/estimation.csv")]))
    result = tracked(stored, [shared_data("emps/validation.csv")])
    assert result["alarms"] == result["drifted"] == []
    table = np.genfromtxt(shared_data("emps/validation.csv"), delimiter=",", names=True, max_rows=4000)
    table["voltage_V"] -= table["pulse_V"]
    np.savetxt(tmp_path / "hidden.csv", table, "%.12g", ",", header=",".join(table.dtype.names), comments="")
    assert tracked(stored, [tmp_path / "hidden.csv"])["alarms"]
