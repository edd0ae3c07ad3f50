"""A posterior in a study."""

import json

import numpy as np
import pytest
from scipy.special import ndtr, ndtri

from support import studies
from support.lab import SAMPLES
from twinrig import FileError
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.map.assessment import estimate_coverage
from twinrig.studies.sampler import Sampler

STORED = SAMPLES / "calibration-1" / "posterior.json"
FIXED_FRICTION = {"world.friction": {"distribution": "fixed", "value": 0.48}}


def latency_study(folder, mean_s, sd_s, **keys):
    """Return a braking-lab study whose latency comes from a posterior of 1,000 evenly spaced normal quantiles."""
    content = json.loads(STORED.read_text())
    content["draws"] = {name: draws * 10 for name, draws in content["draws"].items()}
    content["draws"]["delay"] = list(mean_s + sd_s * ndtri((np.arange(1000) + 0.5) / 1000))
    content["model"]["priors"]["delay"]["numbers"] = [0.0, 1.0]
    (folder / "posterior.json").write_text(json.dumps(content))
    defaults = {
        "posterior": {"file": "posterior.json", "as": {"delay": "world.latency"}},
        "envelope": {"variables": FIXED_FRICTION},
    }
    return studies.study(folder, **defaults | keys)


def coverage_of(study):
    with WorkerPool() as pool:
        return estimate_coverage(Sampler(study, pool))[0]


@pytest.mark.slow
def test_the_coverage_is_the_posteriors_mass_on_the_safe_side(tmp_path):
    boundary_s = studies.clearance(0.48, 0.0) / studies.SPEED
    coverage = coverage_of(latency_study(tmp_path, boundary_s - 0.02, 0.02, effort={"coverage": 1024}))
    assert coverage.population == "posterior" and coverage.estimate == pytest.approx(ndtr(1), abs=0.04)


def test_smoothing_extends_the_tail_beyond_the_stored_samples(tmp_path):
    """The largest stored sample is at 3.29 standard deviations, and a probability of 5e-4 lies beyond it."""
    deviates = (latency_study(tmp_path, 0.1, 0.01).envelope.posteriors[0].rows[:, 0] - 0.1) / 0.01
    assert 4e-4 < np.mean(deviates > 3.3) < 1e-3
    assert 1 < deviates.std() < 1.05


@pytest.mark.slow
def test_a_posterior_alone_can_show_a_coverage_of_999_in_1000(tmp_path):
    coverage = coverage_of(latency_study(tmp_path, 0.1, 0.01, envelope={}, effort={}))
    assert coverage.estimate == 1 and coverage.low >= 0.999


def test_equipment_that_the_envelope_excludes_is_not_covered(tmp_path):
    envelope = {"variables": FIXED_FRICTION, "exclusions": ["world.latency > 100 ms"]}
    coverage = coverage_of(latency_study(tmp_path, 0.1, 0.01, envelope=envelope))
    assert coverage.low < 0.5 < coverage.high and coverage.out_of_range_share == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
def test_an_excluded_way_of_using_the_equipment_is_omitted_and_reported(tmp_path):
    rule = "world.latency > 100 ms and world.friction < 0.55"
    envelope = {"variables": {"world.friction": [0.5, 0.6]}, "exclusions": [rule]}
    coverage = coverage_of(latency_study(tmp_path, 0.1, 0.01, envelope=envelope))
    assert coverage.estimate == 1 and coverage.excluded_share == pytest.approx(0.25, abs=0.01)


@pytest.mark.slow
def test_the_twin_is_drawn_with_its_correlations_and_within_its_priors(tmp_path):
    study = studies.study(tmp_path, scenario="lossy-link", posterior=str(STORED), envelope={})
    draws = np.array(list(json.loads(STORED.read_text())["draws"].values()))
    values = study.envelope.draw(np.random.default_rng(0), 20_000)[1].values
    assert study.envelope.keys[0] == "axes.wheel.twin.inertia" and values.min() > 0
    assert np.corrcoef(values.T) == pytest.approx(np.corrcoef(draws), abs=0.03)
    assert values.mean(axis=0) == pytest.approx(draws.mean(axis=1), rel=0.01)


@pytest.mark.parametrize(
    ("targets", "fragment"),
    [
        ({"delay": "world.friction"}, "different unit"),
        ({"delay": "world.latency", "inertia": "world.latency"}, "two parameters to one key"),
        ({"dealy": "world.latency"}, "Did you mean delay"),
    ],
)
def test_a_wrong_target_is_refused(tmp_path, targets, fragment):
    with pytest.raises(FileError, match=fragment):
        studies.study(tmp_path, posterior={"file": str(STORED), "as": targets})
