import numpy as np
import pytest

from twinrig.analysis.intervals import binomial_interval, weighted_interval


def test_binomial_interval_matches_the_closed_forms_and_the_tables():
    assert binomial_interval(0, 59) == pytest.approx((0, 1 - 0.025 ** (1 / 59)))
    assert binomial_interval(20, 20, 0.99) == pytest.approx((0.005 ** (1 / 20), 1))
    assert binomial_interval(5, 10) == pytest.approx((0.1871, 0.8129), abs=1e-4)
    assert binomial_interval(0, 0) == (0, 1)
    with pytest.raises(ValueError, match="3 of 2"):
        binomial_interval(3, 2)


def test_weighted_interval_holds_a_known_tail_as_often_as_it_says():
    rng, truth, held = np.random.default_rng(1), 3.167124e-5, 0  # the normal tail beyond 4
    for _ in range(400):
        draws = rng.normal(4, 1, 500)
        _, low, high = weighted_interval(np.exp(8 - 4 * draws) * (draws > 4))
        held += low <= truth <= high
    assert 368 <= held <= 392


@pytest.mark.parametrize("terms", [[], [0.0] * 100, [0.25] * 10, [1e-200, 0], [1.0, 0, 0], [3.0, 3.0]])
def test_weighted_interval_never_claims_certainty(terms):
    estimate, low, high = weighted_interval(terms)
    assert 0 <= low <= estimate <= high <= 1
    assert low < high


def test_a_weight_that_is_no_number_is_refused():
    with pytest.raises(ValueError, match="finite"):
        weighted_interval([0.1, np.nan])
