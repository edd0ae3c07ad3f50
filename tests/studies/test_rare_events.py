"""Estimates of small probabilities, compared with the braking lab's closed form."""

import dataclasses

import numpy as np
import pytest
from scipy.special import ndtr

from support import studies
from twinrig.schema.distribution import Distribution
from twinrig.studies.batch.episodes import Episodes
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.envelope import Envelope, Variable
from twinrig.studies.map.assessment import assess
from twinrig.studies.map.importance_sampling import ImportanceSampler
from twinrig.studies.sampler import Sampler

CORRELATED = {
    "variables": {"world.friction": studies.FRICTION, "world.latency": studies.LATENCY},
    "correlations": [["world.friction", "world.latency", -0.3]],
}
EFFORT = {"draws": 1024, "rare": 2048}


def estimates(study, seeds):
    """Return rows of estimates, lower bounds, upper bounds and episode counts, with a column for each seed."""
    rows = []
    with WorkerPool() as pool:
        for seed in seeds:
            before = pool.episode_count
            seeded = dataclasses.replace(study, keys=study.keys.model_copy(update={"seed": seed}))
            result = assess(Sampler(seeded, pool), "policy").probability
            rows.append([result.estimate, result.low, result.high, pool.episode_count - before])
    return np.array(rows, float).T


def one_region(folder, margin):
    study = studies.study(folder, envelope=CORRELATED, set={"policy.margin": f"{margin} m"}, effort=EFFORT)
    return study, studies.crash_probability(margin, -0.3)


def two_regions(folder):
    """Return a study whose one check fails in two regions: a crash at low friction, and an early stop at high."""
    check = {"name": "near", "finally": "world.clearance > 0 m and world.clearance < 1.43 m"}
    envelope = {"variables": {"world.friction": studies.FRICTION, "world.latency": studies.LATENCY}}
    study = studies.study(folder, envelope=envelope, set={"checks": [check]}, effort=EFFORT)
    deviates = np.linspace(-9, 9, 400_001)
    room = studies.clearance(np.inf, 0.095 * np.exp(0.2 * deviates)) - 1.43
    threshold = np.log(studies.SPEED**2 / (2 * studies.GRAVITY * np.maximum(room, 1e-9)) / 0.48) / 0.14
    early, late = np.average(ndtr(-threshold), weights=np.exp(-0.5 * deviates**2)), studies.crash_probability()
    assert 0.1 < early / late < 10
    return study, early + late


def test_a_probability_far_below_the_accepted_one_is_still_estimated(tmp_path):
    study, exact = one_region(tmp_path, 0.6)
    estimate, low, high, _ = estimates(study, range(2))
    assert exact < 1e-5
    assert np.all((low < estimate) & (estimate < high) & (np.abs(estimate / exact - 1) < 0.25))


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("case", "near"), [(0.2, 1e-4), (0.52, 1e-6), ("two regions", None)])
def test_the_interval_covers_the_exact_probability(tmp_path, case, near):
    study, exact = one_region(tmp_path, case) if near else two_regions(tmp_path)
    estimate, low, high, episodes = estimates(study, range(100))
    covered, error = np.sum((low <= exact) & (exact <= high)), np.sqrt(np.mean((estimate / exact - 1) ** 2))
    saving = 1 / (exact * error**2) / episodes.mean()
    print(f"exact {exact:.3g}: covered {covered}, high/low {np.median(high / low):.2f}")
    print(f"error {error:.3f}, saving {saving:.0f}")
    assert 0.5 < exact / (near or exact) < 2
    assert covered >= 85
    assert error < 0.2
    assert np.median(high / low) <= 5
    assert saving >= 300 or near != 1e-6


def test_no_failure_seen_is_a_bound_and_never_zero(tmp_path):
    safe = {"variables": {"world.friction": [0.5, 0.6]}}
    study = studies.study(tmp_path, envelope=safe, accept={"violation_probability": 0.005})
    with WorkerPool() as pool:
        result = assess(Sampler(study, pool), "policy").probability
    assert result.estimate is None
    assert 0.004 < result.high <= 0.005


def test_an_exclusion_conditions_the_probability(tmp_path):
    variables = {"world.friction": studies.FRICTION, "world.latency": studies.LATENCY}
    study = studies.study(
        tmp_path, envelope={"variables": variables, "exclusions": ["world.friction > 0.48"]}, effort=EFFORT
    )
    estimate, *_ = estimates(study, [0])
    assert estimate[0] == pytest.approx(2 * studies.crash_probability(), rel=0.2)


@pytest.mark.slow
def test_irrelevant_variables_do_not_degrade_the_estimate(tmp_path):
    irrelevant = {
        f"world.{name}": [f"{value} {unit}", f"{value + 1e-9} {unit}"]
        for name, value, unit in [("speed", 3.2, "m/s"), ("obstacle", 5.5, "m")]
    }
    irrelevant |= {f"axes.wheel.twin.{name}": [0.5, 0.9] for name in ("gain", "viscous_asymmetry")}
    irrelevant |= {
        f"axes.wheel.twin.{name}": ["0 N*m", "1 N*m"] for name in ("offset", "gravity_torque", "coulomb_friction")
    }
    study = studies.study(
        tmp_path, envelope=CORRELATED | {"variables": CORRELATED["variables"] | irrelevant}, effort=EFFORT
    )
    _, low, high, _ = estimates(study, range(20))
    exact = studies.crash_probability(correlation=-0.3)
    assert np.sum((low <= exact) & (exact <= high)) >= 16
    assert np.median(high / low) <= 2


@pytest.mark.slow
def test_two_regions_among_ten_variables_at_low_effort():
    """No simulator: one region lies along the first variable, and the other across all ten."""
    normal = Distribution("normal", (0.0, 1.0))
    envelope = Envelope(tuple(Variable(f"z{n}", "", (normal,)) for n in range(10)), np.eye(10))

    def simulate(samples, *_):
        margins = 4.75 - np.maximum(samples.values.sum(axis=1) / np.sqrt(10), -samples.values[:, 0])
        return Episodes(samples, np.zeros(len(samples)), {"check.clear": margins, "tripped": np.zeros(len(samples))})

    rows, exact = [], 2 * ndtr(-4.75)
    for rng in map(np.random.default_rng, range(20)):
        points, samples = envelope.draw(rng, 512)
        result = ImportanceSampler(envelope, simulate, rng, 1024).estimate(points, simulate(samples))
        rows.append([*result.interval, result.effective_failures])
    estimate, low, high, effective = np.array(rows).T
    assert np.median(effective) > 60
    assert np.sum((low <= exact) & (exact <= high)) >= 14  # below the nominal 95%, as the manual states
    assert np.sqrt(np.mean((estimate / exact - 1) ** 2)) < 0.25
