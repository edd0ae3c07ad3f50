"""Published measurements: the EMPS stage (Janot, Gautier and Brunot) and a DC motor (Bermeo)."""

import importlib
import json
import math

import numpy as np
import pytest

from support.calibration import calibrated, medians, recordings, validated
from support.cli import twinrig
from support.lab import EXAMPLES, ROOT, shared_data
from twinrig.calibration.twin_file import load_twin_file

EMPS = EXAMPLES / "emps.twin.yaml"


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.emps")


@pytest.fixture
def held_out():
    return recordings(EMPS, shared_data("emps/validation.csv"))[0]


def test_the_benchmark_reproduces_the_published_scores(benchmark, held_out):
    model = load_twin_file(EMPS).model
    assert benchmark.force_error_percent(benchmark.PUBLISHED, held_out) == pytest.approx(5.9824, abs=0.005)
    values = np.array([benchmark.PUBLISHED[name] for name in model.names])
    assert benchmark.open_loop_rmse_mm(model, values, held_out) == pytest.approx(9.22, abs=0.15)


@pytest.mark.slow
def test_emps_estimates_match_the_published_parameters(tmp_path, benchmark):
    command = twinrig("calibrate", EMPS, shared_data("emps/estimation.csv"), "--out", tmp_path / "emps.json", "--json")
    assert command.exit_code == 0, command.output
    posterior = json.loads(command.stdout)
    estimates = posterior["parameters"]
    for name, share in (("inertia", 0.02), ("viscous_friction", 0.1), ("coulomb_friction", 0.1)):
        assert estimates[name]["median"] == pytest.approx(benchmark.PUBLISHED[name], rel=share)
    assert 0.7 < estimates["inertia"]["high"] - estimates["inertia"]["low"] < 10
    assert (estimates["inertia"]["unit"], posterior["source"]) == ("kg", "imported")
    assert [row["form"] for row in posterior["forms"] if row["best"]] == ["directional"]


@pytest.mark.slow
def test_the_best_form_beats_the_published_force_error_on_emps(tmp_path, benchmark, held_out):
    twin = calibrated(EMPS, shared_data("emps/estimation.csv"), out=tmp_path / "emps.json", form="best")
    assert benchmark.force_error_percent(twin.document.model.parameters, held_out) < 5.98
    assert benchmark.open_loop_rmse_mm(twin.model, twin.predictor.best_fit, held_out) < 9.2
    result = validated(twin, shared_data("emps/validation.csv"))
    assert result.passed, result.reasons
    assert 0.85 < result.signals["position"].coverage < 0.99


@pytest.mark.slow
def test_a_motor_that_was_fitted_on_prbs_fails_on_the_step_record(tmp_path):
    twin = calibrated(EXAMPLES / "undcmotor.twin.yaml", shared_data("undcmotor/prbs.csv"), out=tmp_path / "dc.json")
    estimates = medians(twin)
    assert math.degrees(1 / estimates["viscous_friction"]) == pytest.approx(1748.87, rel=0.1)  # the published gain
    assert math.degrees(twin.document.fit["velocity"].rmse) < 6.5
    command = twinrig("validate", tmp_path / "dc.json", shared_data("undcmotor/step.csv"))
    assert command.exit_code == 1
    assert "FAIL validation of undcmotor" in command.stdout
    assert "velocity: the RMS error is" in command.stdout
