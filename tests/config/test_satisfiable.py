"""Only a condition that no values can make false is said to be always true."""

import numpy as np
import pytest

from twinrig.config.expressions import parse_condition
from twinrig.config.satisfiable import is_possible
from twinrig.loop.evaluator import evaluate_table

UNITS = dict.fromkeys(["v", "w", "wheel.state", "world.state"], "")


def can_be_false(text):
    return is_possible((parse_condition(text, UNITS), False), axes=["wheel"])


@pytest.mark.parametrize(
    "text",
    [
        "abs(v - v) < 0.1",
        "not (v > 10 and v < -10)",
        "v > 29 or v < 31",
        "not abs(v) < -5",
        "not 25 < v < 5",
        "wheel.state != 8",
        "v - w > 1 or 2 * w > 2 * v - 3",
        "abs(v) + abs(w) >= 0",
    ],
)
def test_a_condition_that_is_always_true_is_recognised(text):
    assert not can_be_false(text)


@pytest.mark.parametrize(
    "text",
    [
        "v > 29 or v < 29",
        "abs(v) > 0",
        "abs(v) - abs(w) >= 0",
        "abs(v * w - 7.3) > 1e-12",
        "v != 3.25 or w != 1e30",
        "wheel.state != busy",
        "world.state != 8",
        "v / 0 < 1",
        " or ".join(f"v + {n} * w != {n}" for n in range(20)),
    ],
)
def test_a_condition_that_is_false_for_any_values_however_rare_can_fail(text):
    assert can_be_false(text)


def test_no_random_condition_that_is_said_to_be_always_true_is_ever_false():
    rng, recognised = np.random.default_rng(0), 0
    terms = ["v", "w", "-v", "abs(v)", "abs(v - w)", "2 * v", "w / 2", "v * w", "min(v, w)", "0", "1", "-1"]
    grid = np.array(np.meshgrid(*[np.arange(-3, 3.1, 0.25)] * 2)).reshape(2, -1)
    for _ in range(600):
        parts = [f"{rng.choice(terms[:9])} {rng.choice(['<', '>=', '!=', '=='])} {rng.choice(terms)}" for _ in range(3)]
        text = f"{parts[0]} or not ({parts[1]} {rng.choice(['and', 'or'])} {parts[2]})"
        if not can_be_false(text):
            recognised += 1
            assert evaluate_table(parse_condition(text, UNITS).code, grid)[1].all(), text
    assert recognised > 20
