"""Conditions: their results, their margins and their error messages."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twinrig.config.expressions import parse_condition
from twinrig.loop.evaluator import evaluate_table
from twinrig.util.errors import ConfigError

UNITS = {"time": "s", "w.velocity": "rad/s", "w.state": "", "a.x": "", "a.y": ""}


def evaluate(text, values):
    expression = parse_condition(text, UNITS)
    margins, results = evaluate_table(expression.code, np.array([[values[name]] for name in expression.signals], float))
    return margins[0], results[0]


@pytest.mark.parametrize(
    ("text", "margin", "is_true"),
    [
        ("abs(w.velocity - 30 rad/s) <= 2 rad/s", -18, False),
        ("w.velocity < 600 rpm and time >= 1500ms", 0.5, True),
        ("w.velocity >= 10 rad/s", 0, True),
        ("w.velocity > 10 rad/s", 0, False),
        ("not w.velocity > 10 rad/s", 0, True),
        ("1 rad/s < w.velocity < 12 rad/s", 2, True),
        ("w.velocity * time > 5 rad or time > 9 s", 15, True),
        ("4 rad/time < w.velocity", 8, True),
        ("min(time, 1 min, 1 s) <= 3 s", 2, True),
        ("sqrt(time * time) == 2 s", 0, True),
        ("w.state != enabled", 0, False),
    ],
)
def test_margins(text, margin, is_true):
    assert evaluate(text, {"time": 2, "w.velocity": 10, "w.state": 2}) == (pytest.approx(margin), is_true)


@pytest.mark.parametrize("text", ["a.x < 1", "not a.x < 1", "a.x != 1", "a.y < 1 or a.x < 1", "max(a.y, a.x) < 1"])
def test_every_condition_is_false_on_nan(text):
    margin, is_true = evaluate(text, {"a.x": math.nan, "a.y": 0})
    assert math.isnan(margin)
    assert not is_true


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("w.velocity < 30", "compares rad/s and a bare number"),
        ("w.velocity < 2,5 rad/s", "decimal comma, in 2,5"),
        ("abs(w.velocity - 29,75 rad/s) < 1 rad/s", "decimal comma, in 29,75"),
        ("max(w.velocity,0,5 rad/s) < 1 rad/s", "decimal comma, in 0,5"),
        ("w.velocity < 5 Hz", "compares rad/s and 1/s"),
        ("w.velocty < 1 rad/s", "Did you mean w.velocity"),
        ("w.velocity", "not a condition"),
        ("1 < 2", "names no signal"),
        ("a.x = 1", "=="),
        ("(a.x < 1", "ends too early"),
        ("(a.x < 1) + 1 < 2", "calculates with a condition"),
        ("__import__('os') < 1", "not a function"),
        ("(" * 500 + "a.x < 1" + ")" * 500, "nests"),
        ("-" * 1500 + "a.x < 1", "nests"),
    ],
)
def test_an_invalid_expression_is_refused_with_the_cause(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_condition(text, UNITS)


numbers = st.recursive(
    st.sampled_from(["a.x", "a.y", "2", "0.5"]),
    lambda inner: (
        st.tuples(inner, st.sampled_from([" + ", " - ", " * "]), inner).map("".join)
        | inner.map("abs({})".format)
        | inner.map("-({})".format)
        | st.tuples(inner, inner).map(lambda pair: "max({}, {})".format(*pair))
    ),
    max_leaves=5,
)
conditions = st.recursive(
    st.tuples(numbers, st.sampled_from([" < ", " <= ", " > ", " >= ", " == ", " != "]), numbers).map("".join),
    lambda inner: (
        st.tuples(inner, st.sampled_from([" and ", " or "]), inner).map("".join) | inner.map("not ({})".format)
    ),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(conditions, st.integers(-3, 3), st.integers(-3, 3))
def test_the_result_agrees_with_python_and_with_the_sign_of_the_margin(text, x, y):
    margin, is_true = evaluate(f"({text}) and a.x < 100", {"a.x": x, "a.y": y})
    assert is_true == eval(text.replace("a.", ""), {"x": x, "y": y})
    assert margin >= 0 if is_true else margin <= 0
