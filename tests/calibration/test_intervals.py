"""Intervals hold the truth as often as they claim."""

import numpy as np
import pytest

from support import known_twins
from twinrig.calibration.estimate import calibrate
from twinrig.calibration.loaders import read_recordings
from twinrig.calibration.twin_file import load_specification


def fitted(folder, logs, **options):
    (folder / "known.twin.yaml").write_text(known_twins.twin_text(more="rivals: {}\n"))
    specification = load_specification(folder / "known.twin.yaml")
    return calibrate(
        specification, read_recordings(logs, specification.reading, specification.model), folder, **options
    )


def study(folder, seeds, **options):
    """For each parameter: how many intervals held the truth, and the RMS of error over deviation."""
    held, scores = [], []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        truth = known_twins.draw_truth(rng)
        found = fitted(folder, [known_twins.noisy_log(folder / "log.csv", rng, truth)], **options)["parameters"]
        held.append([found[name]["low"] <= value <= found[name]["high"] for name, value in truth.items()])
        scores.append([(found[name]["median"] - value) / found[name]["sd"] for name, value in truth.items()])
    return np.sum(held, axis=0), np.sqrt(np.mean(np.square(scores), axis=0))


def test_a_few_truths_are_held(tmp_path):
    held, scores = study(tmp_path, range(3))
    assert held.sum() >= 10
    assert 0.3 < np.mean(scores) < 2


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_hundred_truths_are_held(tmp_path):
    held, scores = study(tmp_path, range(100))
    print(held, scores)
    assert held.min() >= 85
    assert 0.7 <= scores.min() <= scores.max() <= 1.35


@pytest.mark.slow
def test_errors_that_are_taken_as_independent_miss_the_truth(tmp_path):
    held, scores = study(tmp_path, range(20), correlated=False)
    print(held, scores)
    assert held.max() < 17
    assert scores.min() > 1.35


@pytest.mark.slow
def test_a_machine_that_differs_between_runs_widens_only_what_differs(tmp_path):
    rng = np.random.default_rng(1)
    truth = known_twins.draw_truth(rng)
    frictions = truth["coulomb_friction"] * np.array([0.8, 1.1, 0.95, 1.25])
    steady = [known_twins.noisy_log(tmp_path / f"steady{n}.csv", rng, truth, 0.1) for n in range(4)]
    varying = [
        known_twins.noisy_log(tmp_path / f"varying{n}.csv", rng, truth | {"coulomb_friction": friction}, 0.1)
        for n, friction in enumerate(frictions)
    ]
    tight, wide = (fitted(tmp_path, logs)["parameters"] for logs in (steady, varying))
    assert wide["coulomb_friction"]["low"] < frictions.min() < frictions.max() < wide["coulomb_friction"]["high"]
    assert tight["coulomb_friction"]["sd"] < 0.03 * truth["coulomb_friction"]
    assert wide["inertia"]["sd"] < 0.03 * truth["inertia"]
