"""The tracker follows changes that a parameter can explain, and raises an alarm for any other."""

import dataclasses
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from support import known_twins
from support.changes import calibrated, changing_speeds
from support.lab import EXAMPLES, SAMPLES, shared_data
from twinrig.calibration.loaders import read_recordings
from twinrig.calibration.predictor import ResidualThreshold, load_calibrated_twin
from twinrig.calibration.tracking.tracker import Tracker, track
from twinrig.cli import app
from twinrig.record.analyses.track import TrackDocument
from twinrig.report.rendering import write_page
from twinrig.util.documents import read_stored, sha256_of

FLEXIBLE = {"load_share": 0.5, "resonance_hz": 6.0}


class Motor:
    """A motor with parameters drawn from the prior, and a posterior fitted to one log of it."""

    def __init__(self, folder, seed):
        self.folder, rng = folder, np.random.default_rng(seed)
        self.true_values = known_twins.draw_truth(rng)
        log = known_twins.noisy_log(folder / "fitted.csv", rng, self.true_values)
        self.path = calibrated(folder, known_twins.twin_text(more="rivals: {}\n"), [log])
        self.twin = load_calibrated_twin(self.path)

    def log(self, seed, rows=2500, noise=0.5, **changes):
        rng = np.random.default_rng([seed, 1])
        torque = known_twins.steps_of_torque(rng, rows)
        speed = changing_speeds(torque, **self.true_values | changes) + known_twins.coloured_noise(rng, rows, noise)
        return known_twins.write_log(self.folder / f"log{seed}.csv", torque, speed)

    def track(self, *logs, false_alarms=0.01):
        return tracked(self.twin, logs, false_alarms)


def tracked(twin, paths, false_alarms=0.01):
    return track(Tracker(twin, false_alarms), read_recordings(paths, twin.reading, twin.model))


def command(*arguments):
    return CliRunner().invoke(app, ["track", *map(str, arguments)])


@pytest.fixture(scope="module")
def motor(tmp_path_factory):
    return Motor(tmp_path_factory.mktemp("motor"), 1000)


def test_healthy_runs_show_no_alarm_or_drift(motor):
    result = motor.track(motor.log(0), motor.log(1))
    assert result.alarms == result.drifted == []
    assert 0.4 < result.statistic < 1
    assert np.all(np.diff(result.traces.time_s) > 0)
    assert result.traces.time_s[-1] == pytest.approx(9.5)


def test_a_friction_step_is_tracked_without_an_alarm(motor):
    friction = np.where(np.arange(4000) < 1560, motor.true_values["coulomb_friction"], 0.0145)
    result = motor.track(motor.log(2, 4000, coulomb_friction=friction))
    estimate, trace = result.parameters["coulomb_friction"], result.traces
    assert result.alarms == []
    assert result.drifted == ["coulomb_friction"]
    assert estimate.median == pytest.approx(0.0145, rel=0.06)
    assert 3.12 < estimate.drifted_since_s < 4.5
    before = np.array(trace.parameters["coulomb_friction"].median)[np.array(trace.time_s) < 3.1]
    assert before == pytest.approx(friction[0], rel=0.1)


def test_a_step_beyond_the_prior_is_an_alarm(motor):
    assert motor.track(motor.log(3, 1000, inertia=0.7e-4)).alarms


def test_a_flexible_load_alarms_and_the_result_is_stored(motor, tmp_path):
    log, out = motor.log(4, 1200, **FLEXIBLE), tmp_path / "track.json"
    result = command(motor.path, log, "--out", out, "--json")
    document = read_stored(out, "track")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["alarms"] == document["alarms"]
    assert document["alarms"][0]["kind"] == "new_residual_mode"
    assert (document["posterior_sha256"], document["data"][0]["sha256"]) == (sha256_of(motor.path), sha256_of(log))
    assert document["source"] == "imported"


@pytest.mark.slow
def test_a_gap_in_a_log_raises_no_alarm(motor):
    log = motor.log(5, 1800)
    lines = log.read_text().splitlines()
    log.write_text("\n".join(lines[:700] + lines[1000:]))
    assert motor.track(log).statistic < 1


def test_too_little_data_is_refused(motor):
    result = command(motor.path, motor.log(6, 400))
    assert result.exit_code == 2
    assert "too short to track" in result.stderr


def test_data_without_motion_is_refused(motor, tmp_path):
    noise = known_twins.coloured_noise(np.random.default_rng(0), 700, 0.5)
    result = command(motor.path, known_twins.write_log(tmp_path / "idle.csv", np.zeros(700), noise))
    assert result.exit_code == 2
    assert "moves too little" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "exactly one"),
        (["log.csv", "--follow", "runs"], "exactly one"),
        (["log.csv", "--arm"], "only with --scenario"),
        (["log.csv", "--false-alarms", "1"], "Write 1%"),
        (["log.csv", "--false-alarms", "0%"], "Write 1%"),
        (["--follow", "no-such-folder"], "not a folder"),
        (["--scenario", "commissioning"], "closes its own loop"),
    ],
)
def test_bad_usage_is_refused(motor, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = command(motor.path, *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_false_alarm_rate_is_met_under_correlated_noise():
    rng, exceeded = np.random.default_rng(0), []
    for _ in range(400):
        fitted, later = (known_twins.coloured_noise(rng, rows, 1.0) for rows in (2500, 625))
        time_s = np.arange(2500) * 0.002
        baseline = ResidualThreshold(np.mean(fitted**2), 5.0, 0.002, 19 * 0.002, [(time_s, fitted)])
        exceeded.append(np.mean(later**2) / baseline.variance > baseline.threshold(0.25, 1.25, 0.2))
    assert 0.05 < np.mean(exceeded) <= 0.2
    bursts = dataclasses.replace(baseline, traces=[(time_s, fitted * (np.arange(2500) % 1250 < 100))])
    assert bursts.threshold(0.25, 1.25, 0.01) > 2 * baseline.threshold(0.25, 1.25, 0.01)


def test_a_track_of_format_1_opens(tmp_path):
    document = TrackDocument.read(SAMPLES / "calibration-1" / "track.json")
    assert "new_residual_mode" in write_page(document, tmp_path / "track.html").read_text()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_few_healthy_runs_alarm_and_most_flexible_ones_do(tmp_path):
    healthy, flexible = [], []
    for number in range(5):
        motor = Motor(tmp_path, number)
        healthy += [motor.track(motor.log(100 * number + n)) for n in range(20)]
        flexible += [motor.track(motor.log(100 * number + n, **FLEXIBLE)) for n in range(20, 24)]
    false_alarms, detections = (sum(bool(result.alarms) for result in results) for results in (healthy, flexible))
    false_drifts = sum(bool(result.drifted) for result in healthy)
    print(false_alarms, detections, false_drifts, max(result.statistic for result in healthy))
    assert false_alarms <= 4
    assert detections >= 18
    assert false_drifts <= 4


@pytest.mark.slow
def test_slow_drift_is_followed(motor):
    friction = np.linspace(motor.true_values["coulomb_friction"], 0.012, 15000)
    result = motor.track(motor.log(7, 15000, coulomb_friction=friction))
    assert (result.alarms, result.drifted) == ([], ["coulomb_friction"])
    assert (
        friction.mean() < result.parameters["coulomb_friction"].median < friction[-1]
    )  # a random-walk filter lags a ramp


@pytest.mark.slow
def test_emps_alarms_only_with_an_unmodelled_force(tmp_path):
    twin = (EXAMPLES / "emps.twin.yaml").read_text() + "rivals: {}\n"
    twin = load_calibrated_twin(calibrated(tmp_path, twin, [shared_data("emps/estimation.csv")]))
    result = tracked(twin, [shared_data("emps/validation.csv")])
    assert result.alarms == result.drifted == []
    table = np.genfromtxt(shared_data("emps/validation.csv"), delimiter=",", names=True, max_rows=4000)
    table["voltage_V"] -= table["pulse_V"]
    np.savetxt(tmp_path / "hidden.csv", table, "%.12g", ",", header=",".join(table.dtype.names), comments="")
    assert tracked(twin, [tmp_path / "hidden.csv"]).alarms
