"""The model of the gap between bench and simulation."""

import numpy as np
import pytest

from twinrig.studies.transfer.gap_model import CLASSES, GapModel


def model_of(places, gaps, trips=()):
    return GapModel(np.ones(2), np.reshape(places, (-1, 2)), np.array(gaps, float), np.reshape(trips, (-1, 2)), 0.05)


def classes(model, place, margins):
    return [CLASSES[n] for n in model.classes(np.tile(place, (len(margins), 1)), np.array(margins))]


def test_doubt_grows_away_from_the_runs_until_nothing_is_said():
    model = model_of([(0, 0)], [0.01])
    forecast = model.forecast(np.array([(x, 0) for x in (0, 0.1, 0.3, 1, 5)]))
    assert np.all(np.diff(forecast.doubt) > 0)
    assert forecast.is_familiar.tolist() == [True, True, False, False, False]
    assert classes(model, (1, 0), [100.0]) == ["unknown"]


def test_runs_that_agree_exactly_do_not_vouch_for_far_worlds():
    model = model_of(np.random.default_rng(0).uniform(0, 0.2, (30, 2)), np.zeros(30))
    assert classes(model, (0.1, 0.1), [0.05]) + classes(model, (0.9, 0.9), [0.05]) == ["believable", "unknown"]


def test_the_same_gap_matters_only_where_it_reaches_the_cliff():
    model = model_of([(0, 0)] * 4, [-0.3, -0.31, -0.29, -0.3])
    assert classes(model, (0, 0), [1.0, 0.3, 0.05, -0.2]) == ["believable", "doubtful", "contradicted", "believable"]


def test_a_missed_trip_outweighs_good_runs_beside_it():
    model = model_of([(0, 0), (0.2, 0), (0.5, 0)], [0, 0, 0], trips=[(0, 0)])
    assert [classes(model, (x, 0), [1.0])[0] for x in (0, 0.2, 0.5)] == ["contradicted", "doubtful", "believable"]


@pytest.mark.parametrize("count", [3, 10, 30])
def test_its_intervals_hold_a_smooth_gap_with_scatter(count):
    rng, held = np.random.default_rng(1), []
    for _ in range(60):
        slopes, phase, places = rng.normal(0, 3, 2), rng.uniform(0, 6.3), rng.random((count + 100, 2))
        gaps = 0.1 * np.sin(places @ slopes + phase) + rng.normal(0, 0.01, len(places))
        forecast = model_of(places[:count], gaps[:count]).forecast(places[count:])
        held += (np.abs(gaps[count:] - forecast.gap) <= forecast.doubt)[forecast.is_familiar].tolist()
    assert 0.92 <= np.mean(held) < 1
