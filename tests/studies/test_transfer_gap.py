"""The model of the gap between a rig and simulation."""

import numpy as np
import pytest

from twinrig.studies.transfer.gap_model import CLASSES, GapModel


def model_of(points, gaps, trips=()):
    return GapModel(np.ones(2), np.reshape(points, (-1, 2)), np.array(gaps, float), np.reshape(trips, (-1, 2)), 0.05)


def classes(model, point, margins):
    return [CLASSES[n] for n in model.classify(np.tile(point, (len(margins), 1)), np.array(margins))]


def test_uncertainty_grows_away_from_the_runs_until_there_is_no_prediction():
    model = model_of([(0, 0)], [0.01])
    prediction = model.predict(np.array([(x, 0) for x in (0, 0.1, 0.3, 1, 5)]))
    assert np.all(np.diff(prediction.half_width) > 0)
    assert prediction.is_near_runs.tolist() == [True, True, False, False, False]
    assert classes(model, (1, 0), [100.0]) == ["unknown"]


def test_runs_that_agree_exactly_do_not_validate_distant_points():
    model = model_of(np.random.default_rng(0).uniform(0, 0.2, (30, 2)), np.zeros(30))
    assert classes(model, (0.1, 0.1), [0.05]) + classes(model, (0.9, 0.9), [0.05]) == ["believable", "unknown"]


def test_the_same_gap_matters_only_where_it_reaches_the_pass_fail_boundary():
    model = model_of([(0, 0)] * 4, [-0.3, -0.31, -0.29, -0.3])
    assert classes(model, (0, 0), [1.0, 0.3, 0.05, -0.2]) == ["believable", "doubtful", "contradicted", "believable"]


def test_a_missed_trip_outweighs_good_runs_beside_it():
    model = model_of([(0, 0), (0.2, 0), (0.5, 0)], [0, 0, 0], trips=[(0, 0)])
    assert [classes(model, (x, 0), [1.0])[0] for x in (0, 0.2, 0.5)] == ["contradicted", "doubtful", "believable"]


@pytest.mark.parametrize("count", [3, 10, 30])
def test_the_intervals_cover_a_smooth_gap_with_noise(count):
    rng, covered = np.random.default_rng(1), []
    for _ in range(60):
        slopes, phase, points = rng.normal(0, 3, 2), rng.uniform(0, 6.3), rng.random((count + 100, 2))
        gaps = 0.1 * np.sin(points @ slopes + phase) + rng.normal(0, 0.01, len(points))
        prediction = model_of(points[:count], gaps[:count]).predict(points[count:])
        covered += (np.abs(gaps[count:] - prediction.gap) <= prediction.half_width)[prediction.is_near_runs].tolist()
    assert 0.92 <= np.mean(covered) < 1
