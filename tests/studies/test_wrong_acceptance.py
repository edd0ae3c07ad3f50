"""Ways in which a map could accept a policy that it has not tested."""

import numpy as np
import pytest

from support import studies
from twinrig import FileError
from twinrig.studies.batch.episodes import play
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.envelope import ParameterSamples
from twinrig.studies.map.build import make_map
from twinrig.studies.map.probability import assess
from twinrig.studies.map.sampler import Sampler
from twinrig.studies.workdir import claimed
from twinrig.util.errors import Blocked

LEAST = {"draws": 64, "rare": 0, "coverage": 16, "most": 64, "repeats": 1}
INERTIA = {"variables": {"axes.wheel.twin.inertia": ["4e-4 kg*m^2", "5e-4 kg*m^2"]}}
LENIENT = {"name": "lenient", "always": "wheel.velocity < 1000 rad/s"}
LOSS = {"kind": "packet_loss", "direction": "command", "probability": "20 %"}


def wheel(folder, **changes):
    changes = {"duration": "0.2 s", "checks": [LENIENT], "faults": [LOSS]} | changes
    keys = {"envelope": INERTIA, "effort": LEAST, "accept": {"violation_probability": 0.1}, "candidates": 0}
    return studies.study(folder, scenario="lossy-link", set=changes, **keys)


def one_episode(study):
    with WorkerPool() as runner:
        return play(runner, study.subject, ParameterSamples.of(np.array([study.subject.nominal])), np.zeros(1))


def test_a_fault_that_never_applies_rejects_the_map_and_covers_no_family(tmp_path):
    idle = {"kind": "clock_skew", "skew": "1 %", "when": "wheel.velocity > 500 rad/s"}
    found = make_map(wheel(tmp_path, faults=[LOSS, idle]), tmp_path / "out")
    assert found["reasons"] == ["the fault clock_skew never applied, in 64 episodes"]
    assert found["fault_shares"] == {"packet_loss": 1, "clock_skew": 0}
    assert [name for about in found["families"].values() for name in about["faults"]] == ["packet_loss"]


@pytest.mark.parametrize(
    "check",
    [
        {"follows_twin": "wheel.velocity", "band": "1 rad/s"},
        {"always": "abs(wheel.velocity - wheel.twin.velocity) < 1 rad/s"},
    ],
)
def test_checks_against_the_twin_alone_are_refused(tmp_path, check):
    with pytest.raises(FileError, match="only checks against the twin"):
        wheel(tmp_path, checks=[{"name": "alike", **check}])


def test_a_measurement_that_cannot_be_taken_is_a_violation(tmp_path):
    never = {"name": "late", "mean": "wheel.velocity", "between": ["5 s", "6 s"], "max": "100 rad/s"}
    episodes = one_episode(wheel(tmp_path, measurements=[never]))
    assert np.isnan(episodes.columns["check.late"]).all() and episodes.violated.all()


def test_a_check_that_is_never_triggered_is_a_violation(tmp_path):
    check = {"name": "idle", "whenever": "wheel.velocity > 500 rad/s", "then": "wheel.velocity < 0 rad/s"}
    assert one_episode(wheel(tmp_path, checks=[LENIENT, check | {"within": "10 ms"}])).violated.all()


def test_a_run_that_is_invalid_though_its_checks_held_is_a_violation(tmp_path):
    episodes = one_episode(wheel(tmp_path, actions=[{"at": "5 s", "do": "power_cycle"}]))
    assert episodes.columns["check.lenient"] > 0 and episodes.columns["unsound"] == 1 and episodes.violated.all()


def test_a_surprising_plain_failure_is_followed_up(tmp_path, monkeypatch):
    """One episode in 300 fails whatever its world, and the importance sample has the luck to meet none."""
    study = studies.study(tmp_path, set={"policy.margin": "0.6 m"}, effort=studies.QUICK | {"draws": 300})
    honest = Sampler.play

    def spoilt(survey, worlds, numbers, stage, *others, **options):
        episodes = honest(survey, worlds, numbers, stage, *others, **options)
        episodes.columns["unsound"][(numbers % 300 == 0) & (stage == "plain")] = 1
        return episodes

    monkeypatch.setattr(Sampler, "play", spoilt)
    with WorkerPool() as runner:
        found = assess(Sampler(study, runner), "policy")
    assert found.rare.interval[2] < 1e-5
    assert found.draws == 1024 and found.probability["low"] < 1 / 300 < found.probability["high"]


def test_a_second_study_in_one_folder_is_blocked(tmp_path):
    with claimed(tmp_path / "out"), pytest.raises(Blocked, match="another study is at work"):
        make_map(studies.study(tmp_path), tmp_path / "out")


def test_clearing_up_takes_only_finished_tasks(tmp_path):
    with claimed(tmp_path) as unfinished:
        for name in ("notes.npz", "0" * 64 + ".npz"):
            (unfinished / name).touch()
    assert [path.name for path in unfinished.iterdir()] == ["notes.npz"]
