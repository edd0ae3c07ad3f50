"""Measurements that other people made: the EMPS stage (Janot, Gautier and Brunot) and a DC motor (Bermeo)."""

import importlib
import json
import math

import numpy as np
import pytest

from support.calibration import calibrated, medians, recordings, validated
from support.cli import twinrig
from support.lab import EXAMPLES, ROOT, shared_data
from twinrig.calibration.twin_file import load_specification

EMPS = EXAMPLES / "emps.twin.yaml"


@pytest.fixture
def recipes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.emps")


@pytest.fixture
def held_out():
    return recordings(EMPS, shared_data("emps/validation.csv"))[0]


def test_the_recipes_give_the_published_model_its_published_scores(recipes, held_out):
    model = load_specification(EMPS).model
    assert recipes.force_error_percent(recipes.PUBLISHED, held_out) == pytest.approx(5.9824, abs=0.005)
    values = np.array([recipes.PUBLISHED[name] for name in model.names])
    assert recipes.open_loop_rmse_mm(model, values, held_out) == pytest.approx(9.22, abs=0.15)


@pytest.mark.slow
def test_emps_agrees_with_its_makers(tmp_path, recipes):
    done = twinrig("calibrate", EMPS, shared_data("emps/estimation.csv"), "--out", tmp_path / "emps.json", "--json")
    assert done.exit_code == 0, done.output
    posterior = json.loads(done.stdout)
    found = posterior["parameters"]
    for name, share in (("inertia", 0.02), ("viscous_friction", 0.1), ("coulomb_friction", 0.1)):
        assert found[name]["median"] == pytest.approx(recipes.PUBLISHED[name], rel=share)
    assert 0.7 < found["inertia"]["high"] - found["inertia"]["low"] < 10
    assert (found["inertia"]["unit"], posterior["source"]) == ("kg", "imported")
    assert [row["form"] for row in posterior["forms"] if row["best"]] == ["directional"]


@pytest.mark.slow
def test_the_best_form_beats_the_published_force_error_on_emps(tmp_path, recipes, held_out):
    stored = calibrated(EMPS, shared_data("emps/estimation.csv"), out=tmp_path / "emps.json", form="best")
    assert recipes.force_error_percent(stored.content["model"]["parameters"], held_out) < 5.98
    assert recipes.open_loop_rmse_mm(stored.belief.model, stored.belief.best, held_out) < 9.2
    result = validated(stored, shared_data("emps/validation.csv"))
    assert result["passed"], result["reasons"]
    assert 0.85 < result["signals"]["position"]["coverage"] < 0.99


@pytest.mark.slow
def test_a_motor_that_was_fitted_on_prbs_fails_on_the_step_record(tmp_path):
    stored = calibrated(EXAMPLES / "undcmotor.twin.yaml", shared_data("undcmotor/prbs.csv"), out=tmp_path / "dc.json")
    found = medians(stored)
    assert math.degrees(1 / found["viscous_friction"]) == pytest.approx(1748.87, rel=0.1)  # the maker's gain
    assert math.degrees(stored.content["fit"]["velocity"]["rmse"]) < 6.5
    done = twinrig("validate", tmp_path / "dc.json", shared_data("undcmotor/step.csv"))
    assert done.exit_code == 1
    assert "FAIL validation of undcmotor" in done.stdout
    assert "velocity: the RMS error is" in done.stdout
