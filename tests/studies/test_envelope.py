"""Sampling from an envelope, and errors in its keys."""

import numpy as np
import pytest

from support import studies
from twinrig import FileError
from twinrig.studies.study import load_study


def draw_samples(folder, variables, **envelope):
    study = studies.study(folder, envelope={"variables": variables, **envelope})
    return study.envelope.draw(np.random.default_rng(0), 20_000)[1]


def test_marginals_and_correlations_are_as_given(tmp_path):
    variables = {
        "world.friction": studies.FRICTION,
        "world.latency": studies.LATENCY,
        "world.speed": ["9 km/h", "3 m/s"],
    }
    values = draw_samples(tmp_path, variables, correlations=[["world.latency", "world.friction", -0.6]]).values
    logs = np.log(values[:, :2])
    assert np.exp(logs.mean(axis=0)) == pytest.approx([0.48, 0.095], rel=0.01)
    assert logs.std(axis=0) == pytest.approx([0.14, 0.2], rel=0.03)
    assert np.corrcoef(logs.T)[0, 1] == pytest.approx(-0.6, abs=0.02)
    assert [values[:, 2].min(), values[:, 2].max()] == pytest.approx([2.5, 3], abs=0.001)


def test_modes_exclusions_and_discrete_values(tmp_path):
    speeds = {"distribution": "discrete", "values": ["1 m/s", "3 m/s"], "weights": [1, 3]}
    modes = [
        {"name": "dry", "probability": 0.8},
        {"name": "wet", "probability": 0.2, "variables": {"world.friction": [0.2, 0.3]}},
    ]
    exclusions = ["world.friction < 0.4 and world.speed > 2 m/s"]
    friction, speed = draw_samples(
        tmp_path, {"world.friction": [0.5, 0.6], "world.speed": speeds}, modes=modes, exclusions=exclusions
    ).values.T
    assert set(speed[friction < 0.4]) == {1.0}
    assert np.mean(friction < 0.4) == pytest.approx(0.05 / 0.85, abs=0.006)


@pytest.mark.parametrize(
    ("rule", "flag", "share"),
    [("violation", "is_out_of_range", 0.25), ("clip", "is_clipped", 0.25), ("exclude", "is_out_of_range", 0)],
)
def test_each_out_of_range_rule_flags_or_removes_its_samples(tmp_path, rule, flag, share):
    variable = {"distribution": "uniform", "low": 0.4, "high": 0.8, "range": [0.5, 1], "out_of_range": rule}
    samples = draw_samples(tmp_path, {"world.friction": variable})
    assert getattr(samples, flag).mean() == pytest.approx(share, abs=0.01)
    assert samples.values[~samples.is_out_of_range].min() >= 0.5


@pytest.mark.parametrize(
    ("keys", "fragment"),
    [
        ({"variables": {"world.frition": [0.4, 0.5]}}, "Did you mean friction"),
        ({"variables": {"world.latency": [0.1, 0.2]}}, "it needs a unit"),
        ({"variables": {"world.latency": ["1 ms", "2 m"]}}, "does not convert"),
        ({"variables": {"world.friction": [0.5, 0.4]}}, "The first must be the lower"),
        (
            {"variables": {"world.friction": {"distribution": "normal", "mean": 0.5, "sd": 0.2}}},
            "`range`",
        ),
        ({"variables": {"world.friction": {"distribution": "normal", "mean": 0.5, "sigma": 0.2}}}, "takes mean and sd"),
        ({"variables": {}}, "has no variables"),
        ({"correlations": [["world.friction", "world.speed", 0.2]]}, "not one of the envelope's variables"),
        ({"correlations": [["world.friction", "world.latency", 1]]}, "positive definite"),
        ({"modes": [{"name": "a", "probability": 0.5}]}, "add up to 0.5"),
        ({"exclusions": ["world.latency > 1 m"]}, "exclusions[0]"),
        ({"exclusions": ["world.friction > 0"]}, "0.00%"),
    ],
)
def test_a_bad_envelope_is_refused_with_its_line(tmp_path, keys, fragment):
    variables = {"world.friction": studies.FRICTION, "world.latency": studies.LATENCY}
    with pytest.raises(FileError, match=r"lab\.study\.yaml:\d+") as error:
        studies.study(tmp_path, envelope={"variables": variables} | keys)
    assert fragment in str(error.value)


def test_a_variable_is_limited_to_the_values_that_its_key_accepts(tmp_path):
    """A latency of zero is 6.3 standard deviations from the mean, where the tail probability is 1e-10."""
    latency = {"distribution": "normal", "mean": "95 ms", "sd": "15 ms"}
    [variable] = studies.study(tmp_path, envelope={"variables": {"world.latency": latency}}).envelope.variables
    assert 0 <= variable.limits[0] < 0.0005


def test_set_reaches_a_variable_and_the_scenario(tmp_path):
    changes = ["envelope.variables.world.friction.median=0.6", "policy.margin=0.5 m", "set.world.speed=2 m/s"]
    study = load_study(studies.write_study(tmp_path), changes)
    assert study.envelope.nominal[0] == pytest.approx(0.6, rel=1e-3)
    assert [study.job.scenario.at(key) for key in (("policy", "margin"), ("world", "speed"))] == ["0.5 m", "2 m/s"]
    with pytest.raises(FileError, match="would overwrite it"):
        load_study(studies.write_study(tmp_path), ["world.friction=0.3"])


def test_an_alternative_model_may_not_change_the_checks(tmp_path):
    with pytest.raises(FileError, match="may change only models"):
        studies.study(tmp_path, rivals={"lax": {"checks": [{"name": "other", "always": "world.clearance > -1 m"}]}})
