"""Expressions with groups and arrays mean what numpy gives for their members."""

import numpy as np
import pytest

from twinrig.config.expressions import parse_condition, parse_value
from twinrig.config.vectors import Vectors
from twinrig.loop.evaluator import evaluate_table
from twinrig.util.errors import ConfigError

RANDOM = np.random.default_rng(5)
SPEEDS, GYRO = RANDOM.normal(size=(2, 3, 400))
SIGNALS = {f"{axis}.velocity": row for axis, row in zip("abc", SPEEDS, strict=True)}
SIGNALS |= {f"plant.gyro[{index}]": row for index, row in enumerate(GYRO)}
UNITS = dict.fromkeys(SIGNALS, "rad/s")
VECTORS = Vectors({"legs": list("abc"), "pair": list("ca"), "one": ["b"]}).with_signals(SIGNALS)


def evaluated(expression):
    return evaluate_table(expression.code, np.array([SIGNALS[name] for name in expression.signals]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abs(legs.velocity) < 1 rad/s", (abs(SPEEDS) < 1).all(0)),
        ("not (legs.velocity > 1 rad/s)", (SPEEDS <= 1).all(0)),
        ("legs.velocity > 1 rad/s or legs.velocity < 0 rad/s", ((SPEEDS > 1) | (SPEEDS < 0)).all(0)),
        ("legs.velocity < plant.gyro", (SPEEDS < GYRO).all(0)),
        ("legs.velocity ≤ plant.gyro[1]", (GYRO[1] >= SPEEDS).all(0)),
        ("any(legs.velocity > 1 rad/s)", (SPEEDS > 1).any(0)),
        (
            "not any(legs.velocity > 1 rad/s) and all(pair.velocity > -1 rad/s)",
            (SPEEDS <= 1).all(0) & (SPEEDS[::2] > -1).all(0),
        ),
        ("legs.velocity - mean(legs.velocity) < 1 rad/s", (SPEEDS - SPEEDS.mean(0) < 1).all(0)),
        ("max(legs.velocity, 0 rad/s) < 1 rad/s", (SPEEDS < 1).all(0)),
        ("pair.velocity[0] > 0 rad/s", SPEEDS[2] > 0),
        ("any(one.velocity > 0 rad/s)", SPEEDS[1] > 0),
    ],
)
def test_a_condition(text, expected):
    assert 0 < expected.sum() < len(expected)
    assert np.array_equal(evaluated(parse_condition(VECTORS.condition(text), UNITS))[1], expected)


def test_a_forbidden_condition_is_met_by_any_member():
    written = VECTORS.condition("legs.velocity > 1 rad/s", "any")
    assert np.array_equal(evaluated(parse_condition(written, UNITS))[1], (SPEEDS > 1).any(0))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("max(abs(legs.velocity))", abs(SPEEDS).max(0)),
        ("2 * sum(legs.velocity - plant.gyro)", 2 * (SPEEDS - GYRO).sum(0)),
        ("-mean(legs.velocity) + min(plant.gyro)", GYRO.min(0) - SPEEDS.mean(0)),
        ("norm(plant.gyro - mean(pair.velocity))", np.linalg.norm(GYRO - SPEEDS[::2].mean(0), axis=0)),
        ("min(max(legs.velocity), a.velocity * 2)", np.minimum(SPEEDS.max(0), 2 * SPEEDS[0])),
        ("norm(one.velocity)", abs(SPEEDS[1])),
    ],
)
def test_a_value(text, expected):
    expression = parse_value(VECTORS.value(text), UNITS)
    assert (evaluated(expression)[0], expression.unit) == (pytest.approx(expected), "rad/s")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("abs(legs.velocity)", "one number is needed"),
        ("max(legs.velocity - pair.velocity)", "different sizes"),
        ("plant.gyro[3]", "has 3 elements"),
        ("max(legs.velocity + " * 12 + "a.velocity" + ")" * 12, "with its vectors written out"),
        ("max(legs.velocity", "one number is needed"),
    ],
)
def test_a_wrong_value_is_refused(text, words):
    with pytest.raises(ConfigError, match=words):
        VECTORS.value(text)
