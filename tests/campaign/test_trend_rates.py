"""The false alarm rate and the warning time of trend flags, on seeded series. With -s the figures are printed."""

import numpy as np
import pytest
from scipy.signal import lfilter

from support.history import past
from twinrig.campaign.trends.grouping import group_by_test
from twinrig.campaign.trends.metrics import Metric
from twinrig.campaign.trends.model import MARGIN
from twinrig.campaign.trends.series import Value, build_series

pytestmark = pytest.mark.slow
NOISES = {
    "normal": lambda rng, count: rng.standard_normal(count),
    "heavy-tailed": lambda rng, count: rng.standard_t(3, count) / 3**0.5,
    "quantised": lambda rng, count: rng.standard_normal(count).round(),
    "autocorrelated": lambda rng, count: lfilter([0.8], [1, -0.6], rng.standard_normal(count + 20))[20:],
}


@pytest.fixture(scope="module")
def points():
    """Points with a new firmware every 20 nights."""
    return group_by_test([past(night, firmware=str(night // 20)) for night in range(150)])[0].points


def flagged(points, margins):
    values = {night: Value(margin, margin, margin) for night, margin in enumerate(margins.tolist())}
    series = build_series(Metric(MARGIN, "margin", ""), points, values)
    return {
        kind: change for kind, change in (("step", series.step), ("drift", series.drift)) if change and change.flagged
    }


@pytest.mark.parametrize(
    ("noise", "max_alarms"), [("normal", 2), ("heavy-tailed", 2), ("quantised", 2), ("autocorrelated", 6)]
)
def test_hundreds_of_steady_margins_are_seldom_flagged(points, noise, max_alarms):
    """Each margin is only five standard deviations from zero, so that a small slope would matter."""
    rng, lengths = np.random.default_rng(1), (15, 30, 45, 60)
    margins = [5 + NOISES[noise](rng, 60) for _ in range(300)]
    alarms = [sum(bool(flagged(points, one[:night])) for one in margins) for night in lengths]
    print(f"{noise}: {sum(alarms)} false flags in {len(margins) * len(lengths)} evaluations; by length {alarms}")
    assert sum(alarms) <= max_alarms


@pytest.mark.parametrize(("noise_share", "min_nights"), [(0.02, 20), (0.05, 14), (0.1, 5)])
def test_erosion_is_flagged_well_before_the_first_failure(points, noise_share, min_nights):
    """The margin is steady for 30 nights, and then gone in 40."""
    rng, leads, errors = np.random.default_rng(2), [], []
    for _ in range(40):
        margins = np.minimum(1, (70 - np.arange(100)) / 40) + noise_share * rng.standard_normal(100)
        fails = int(np.argmax(margins < 0))
        drifts = ((night, flagged(points, margins[: night + 1]).get("drift")) for night in range(30, fails))
        night, drift = next((pair for pair in drifts if pair[1]), (fails, None))
        leads.append(fails - night)
        errors += [drift.nights_left.estimate / (70 - night)] if drift else []
    print(f"{noise_share:.0%}: leads {np.quantile(leads, [0, 0.1, 0.5])}, predicted / true {np.median(errors):.2f}")
    assert np.quantile(leads, 0.1) >= min_nights
    assert 0.7 < np.median(errors) < 2


def test_a_steep_fall_is_flagged_before_the_first_failure(points):
    """The margin is steady for 30 nights, and below zero in the sixth after them."""
    rng = np.random.default_rng(4)
    series = [np.minimum(1, (34.5 - np.arange(35)) / 5.5) + 0.05 * rng.standard_normal(35) for _ in range(100)]
    warned = [sum(bool(flagged(points, margins[:end])) for margins in series) for end in (32, 33, 34)]
    print(f"flagged after two, three and four nights of it: {warned} of {len(series)}")
    assert warned[-1] >= 90


def test_a_step_at_a_firmware_change_is_seldom_taken_for_erosion(points):
    rng, nights = np.random.default_rng(3), np.arange(54)
    series = [np.where(nights < 40, 1, 0.6) + 0.05 * rng.standard_normal(54) for _ in range(100)]
    found = [list(flagged(points, margins[:end])) for margins in series for end in (42, 47, 54)]
    print(f"{found.count(['step'])} steps and {sum('drift' in kinds for kinds in found)} drifts in {len(found)} cases")
    assert found.count(["step"]) >= 0.9 * len(found)
    assert sum("drift" in kinds for kinds in found) <= 0.01 * len(found)
