"""Ways in which a map could accept a policy that it has not tested."""

import numpy as np
import pytest

from support import studies
from twinrig import FileError
from twinrig.studies.batch.episodes import simulate
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.envelope import ParameterSamples
from twinrig.studies.map.assessment import assess
from twinrig.studies.map.build import make_map
from twinrig.studies.sampler import Sampler
from twinrig.studies.workdir import lock_folder
from twinrig.util.errors import Blocked

MINIMAL_EFFORT = {"draws": 64, "rare": 0, "coverage": 16, "most": 64, "repeats": 1}
INERTIA = {"variables": {"axes.wheel.twin.inertia": ["4e-4 kg*m^2", "5e-4 kg*m^2"]}}
LENIENT = {"name": "lenient", "always": "wheel.velocity < 1000 rad/s"}
LOSS = {"kind": "packet_loss", "direction": "command", "probability": "20 %"}


def wheel_study(folder, **changes):
    changes = {"duration": "0.2 s", "checks": [LENIENT], "faults": [LOSS]} | changes
    keys = {"envelope": INERTIA, "effort": MINIMAL_EFFORT, "accept": {"violation_probability": 0.1}, "candidates": 0}
    return studies.study(folder, scenario="lossy-link", set=changes, **keys)


def one_episode(study):
    with WorkerPool() as pool:
        return simulate(pool, study.job, ParameterSamples.of(np.array([study.job.nominal])), np.zeros(1))


def test_a_fault_that_is_never_injected_rejects_the_map_and_covers_no_family(tmp_path):
    untriggered = {"kind": "clock_skew", "skew": "1 %", "when": "wheel.velocity > 500 rad/s"}
    result = make_map(wheel_study(tmp_path, faults=[LOSS, untriggered]), tmp_path / "out")
    [reason] = result.reasons
    assert "clock_skew" in reason and "never injected" in reason and "64" in reason
    assert result.fault_shares == {"packet_loss": 1, "clock_skew": 0}
    assert [name for family in result.families.values() for name in family.faults] == ["packet_loss"]


@pytest.mark.parametrize(
    "check",
    [
        {"follows_twin": "wheel.velocity", "band": "1 rad/s"},
        {"always": "abs(wheel.velocity - wheel.twin.velocity) < 1 rad/s"},
    ],
)
def test_checks_against_the_twin_alone_are_refused(tmp_path, check):
    with pytest.raises(FileError, match="only checks against the twin"):
        wheel_study(tmp_path, checks=[{"name": "alike", **check}])


def test_a_measurement_that_cannot_be_taken_is_a_violation(tmp_path):
    never = {"name": "late", "mean": "wheel.velocity", "between": ["5 s", "6 s"], "max": "100 rad/s"}
    episodes = one_episode(wheel_study(tmp_path, measurements=[never]))
    assert np.isnan(episodes.columns["check.late"]).all() and episodes.violated.all()


def test_a_check_that_is_never_triggered_is_a_violation(tmp_path):
    check = {"name": "idle", "whenever": "wheel.velocity > 500 rad/s", "then": "wheel.velocity < 0 rad/s"}
    assert one_episode(wheel_study(tmp_path, checks=[LENIENT, check | {"within": "10 ms"}])).violated.all()


def test_a_run_that_is_invalid_though_its_checks_passed_is_a_violation(tmp_path):
    episodes = one_episode(wheel_study(tmp_path, actions=[{"at": "5 s", "do": "power_cycle"}]))
    assert episodes.columns["check.lenient"] > 0 and episodes.columns["other_failure"] == 1 and episodes.violated.all()


def test_an_unexpected_monte_carlo_failure_causes_more_sampling(tmp_path, monkeypatch):
    """One episode in 300 fails whatever its sample is, and the importance sample happens to contain none of them."""
    study = studies.study(tmp_path, set={"policy.margin": "0.6 m"}, effort=studies.QUICK | {"draws": 300})
    original = Sampler.simulate

    def with_failures(sampler, samples, numbers, stage, *others, **options):
        episodes = original(sampler, samples, numbers, stage, *others, **options)
        episodes.columns["other_failure"][(numbers % 300 == 0) & (stage == "plain")] = 1
        return episodes

    monkeypatch.setattr(Sampler, "simulate", with_failures)
    with WorkerPool() as pool:
        result = assess(Sampler(study, pool), "policy")
    assert result.importance_sample.interval[2] < 1e-5
    assert result.episode_count == 1024 and result.probability.low < 1 / 300 < result.probability.high


def test_a_second_study_in_one_folder_is_blocked(tmp_path):
    with lock_folder(tmp_path / "out"), pytest.raises(Blocked, match="another study"):
        make_map(studies.study(tmp_path), tmp_path / "out")


def test_cleanup_deletes_only_checkpoints(tmp_path):
    with lock_folder(tmp_path) as checkpoints:
        for name in ("notes.npz", "0" * 64 + ".npz"):
            (checkpoints / name).touch()
    assert [path.name for path in checkpoints.iterdir()] == ["notes.npz"]
