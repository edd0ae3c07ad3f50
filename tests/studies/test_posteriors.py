"""A posterior in a study."""

import json

import numpy as np
import pytest
from scipy.special import ndtr, ndtri

from support import studies
from support.lab import SAMPLES
from twinrig import FileError
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.map.probability import coverage
from twinrig.studies.map.sampler import Sampler

STORED = SAMPLES / "calibration-1" / "posterior.json"
SURE = {"world.friction": {"distribution": "fixed", "value": 0.48}}


def as_latency(folder, mean_s, sd_s, **keys):
    """The braking lab, whose latency is the delay of a posterior with 1,000 evenly spread normal draws."""
    content = json.loads(STORED.read_text())
    content["draws"] = {name: draws * 10 for name, draws in content["draws"].items()}
    content["draws"]["delay"] = list(mean_s + sd_s * ndtri((np.arange(1000) + 0.5) / 1000))
    content["model"]["priors"]["delay"]["numbers"] = [0.0, 1.0]
    (folder / "posterior.json").write_text(json.dumps(content))
    usual = {"posterior": {"file": "posterior.json", "as": {"delay": "world.latency"}}, "envelope": {"variables": SURE}}
    return studies.study(folder, **usual | keys)


def covered(study):
    with WorkerPool() as runner:
        return coverage(Sampler(study, runner))[0]


@pytest.mark.slow
def test_the_coverage_is_the_posteriors_mass_on_the_safe_side(tmp_path):
    cliff_s = studies.clearance(0.48, 0.0) / studies.SPEED
    found = covered(as_latency(tmp_path, cliff_s - 0.02, 0.02, effort={"coverage": 1024}))
    assert found["of"] == "posterior" and found["estimate"] == pytest.approx(ndtr(1), abs=0.04)


def test_a_thousand_draws_do_not_end_the_posteriors_tail(tmp_path):
    """The greatest is at 3.29 deviations, and 5 in 10,000 lie beyond."""
    deviates = (as_latency(tmp_path, 0.1, 0.01).envelope.joint.rows[:, 0] - 0.1) / 0.01
    assert 4e-4 < np.mean(deviates > 3.3) < 1e-3
    assert 1 < deviates.std() < 1.05


@pytest.mark.slow
def test_a_posterior_alone_can_show_a_coverage_of_999_in_1000(tmp_path):
    found = covered(as_latency(tmp_path, 0.1, 0.01, envelope={}, effort={}))
    assert found["estimate"] == 1 and found["low"] >= 0.999


def test_a_machine_that_the_envelope_excludes_is_not_covered(tmp_path):
    envelope = {"variables": SURE, "exclusions": ["world.latency > 100 ms"]}
    found = covered(as_latency(tmp_path, 0.1, 0.01, envelope=envelope))
    assert found["low"] < 0.5 < found["high"] and found["out_of_range_share"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
def test_a_rule_for_using_the_machine_is_left_out_and_counted(tmp_path):
    rule = "world.latency > 100 ms and world.friction < 0.55"
    envelope = {"variables": {"world.friction": [0.5, 0.6]}, "exclusions": [rule]}
    found = covered(as_latency(tmp_path, 0.1, 0.01, envelope=envelope))
    assert found["estimate"] == 1 and found["excluded_share"] == pytest.approx(0.25, abs=0.01)


@pytest.mark.slow
def test_the_twin_is_drawn_with_its_correlations_and_within_its_priors(tmp_path):
    study = studies.study(tmp_path, scenario="lossy-link", posterior=str(STORED), envelope={})
    draws = np.array(list(json.loads(STORED.read_text())["draws"].values()))
    values = study.envelope.draw(np.random.default_rng(0), 20_000)[1].values
    assert study.envelope.keys[0] == "axes.wheel.twin.inertia" and values.min() > 0
    assert np.corrcoef(values.T) == pytest.approx(np.corrcoef(draws), abs=0.03)
    assert values.mean(axis=0) == pytest.approx(draws.mean(axis=1), rel=0.01)


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        ({"delay": "world.friction"}, "another unit"),
        ({"delay": "world.latency", "inertia": "world.latency"}, "two parameters to one key"),
        ({"dealy": "world.latency"}, "Did you mean delay"),
    ],
)
def test_a_wrong_target_is_refused(tmp_path, targets, words):
    with pytest.raises(FileError, match=words):
        studies.study(tmp_path, posterior={"file": str(STORED), "as": targets})
