"""Credible intervals cover the true values at their nominal rate."""

import numpy as np
import pytest

from support import known_twins
from twinrig.calibration.estimate import calibrate
from twinrig.calibration.loaders import read_recordings
from twinrig.calibration.twin_file import load_twin_file


def fitted(folder, logs, **options):
    (folder / "known.twin.yaml").write_text(known_twins.twin_text(more="rivals: {}\n"))
    config = load_twin_file(folder / "known.twin.yaml")
    return calibrate(config, read_recordings(logs, config.reading, config.model), folder, **options)


def coverage_study(folder, seeds, **options):
    """Return, for each parameter, how many intervals covered the true value, and the RMS z-score."""
    covered, z_scores = [], []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        true_values = known_twins.draw_truth(rng)
        estimates = fitted(folder, [known_twins.noisy_log(folder / "log.csv", rng, true_values)], **options).parameters
        covered.append([estimates[name].low <= value <= estimates[name].high for name, value in true_values.items()])
        z_scores.append([(estimates[name].median - value) / estimates[name].sd for name, value in true_values.items()])
    return np.sum(covered, axis=0), np.sqrt(np.mean(np.square(z_scores), axis=0))


def test_intervals_cover_a_few_truths(tmp_path):
    covered, z_scores = coverage_study(tmp_path, range(3))
    assert covered.sum() >= 10
    assert 0.3 < np.mean(z_scores) < 2


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_intervals_cover_a_hundred_truths(tmp_path):
    covered, z_scores = coverage_study(tmp_path, range(100))
    print(covered, z_scores)
    assert covered.min() >= 85
    assert 0.7 <= z_scores.min() <= z_scores.max() <= 1.35


@pytest.mark.slow
def test_intervals_undercover_if_residuals_are_assumed_independent(tmp_path):
    covered, z_scores = coverage_study(tmp_path, range(20), correlated=False)
    print(covered, z_scores)
    assert covered.max() < 17
    assert z_scores.min() > 1.35


@pytest.mark.slow
def test_run_to_run_variation_widens_only_the_parameter_that_varies(tmp_path):
    rng = np.random.default_rng(1)
    true_values = known_twins.draw_truth(rng)
    frictions = true_values["coulomb_friction"] * np.array([0.8, 1.1, 0.95, 1.25])
    steady = [known_twins.noisy_log(tmp_path / f"steady{n}.csv", rng, true_values, 0.1) for n in range(4)]
    varying = [
        known_twins.noisy_log(tmp_path / f"varying{n}.csv", rng, true_values | {"coulomb_friction": friction}, 0.1)
        for n, friction in enumerate(frictions)
    ]
    tight, wide = (fitted(tmp_path, logs).parameters for logs in (steady, varying))
    assert wide["coulomb_friction"].low < frictions.min() < frictions.max() < wide["coulomb_friction"].high
    assert tight["coulomb_friction"].sd < 0.03 * true_values["coulomb_friction"]
    assert wide["inertia"].sd < 0.03 * true_values["inertia"]
