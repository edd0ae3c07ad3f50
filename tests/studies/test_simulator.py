"""A batch episode gives the same results as a full run."""

import numpy as np
import pytest

from support import studies
from twinrig.studies.batch.episodes import simulate
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.batch.simulator import Simulator
from twinrig.studies.envelope import ParameterSamples

CHECKS = [
    {"name": "always", "always": "abs(wheel.velocity) <= 31 rad/s"},
    {"name": "never", "never": "wheel.velocity < 20 rad/s", "between": ["1 s", "1.4 s"]},
    {"name": "eventually", "eventually": "wheel.velocity > 29 rad/s and time < 1.2 s"},
    {"name": "finally", "finally": "wheel.velocity > 30 rad/s"},
]
FAULTS = [
    {"kind": "packet_loss", "direction": "command", "probability": "20 %"},
    {"kind": "delay", "direction": "feedback", "delay": "5 ms"},
]
VARIABLES = {
    "axes.wheel.twin.inertia": ["2e-4 kg*m^2", "9e-4 kg*m^2"],
    "axes.wheel.twin.delay": ["0 ms", "30 ms"],
    "faults[packet_loss].probability": ["5 %", "50 %"],
    "faults[1].delay": ["1 ms", "40 ms"],
}


def lossy_study(folder, variables=VARIABLES, **changes):
    changes = {"duration": "1.5 s", "checks": CHECKS, "faults": FAULTS} | changes
    metrics = {"fastest": {"of": "wheel.velocity", "take": "greatest"}, "turned": {"of": "wheel.position"}}
    return studies.study(folder, scenario="lossy-link", set=changes, envelope={"variables": variables}, metrics=metrics)


def test_batch_episodes_agree_with_full_runs_under_faults(tmp_path):
    study = lossy_study(tmp_path)
    simulator, values = Simulator(study.job), study.envelope.draw(np.random.default_rng(0), 3)[1].values
    assert not simulator.sequential_reason
    batch = simulator.run(values, np.array([5.0, 6.0, 2.0**45]))
    for lane, episode in enumerate((5, 6, 2**45)):
        single = simulator.run_in_full(values[lane], episode)
        assert {name: one[0] for name, one in single.items()} == pytest.approx({n: v[lane] for n, v in batch.items()})
    assert len(set(batch["metric.turned"])) == 3


@pytest.mark.parametrize(
    ("changes", "variables", "reason"),
    [
        (
            {"checks": [{"name": "settles", "eventually": "wheel.velocity > 25 rad/s", "held_for": "0.1 s"}]},
            VARIABLES,
            "signal history",
        ),
        ({}, {"policy.points[1][1]": ["10 rad/s", "30 rad/s"]}, "part of a table"),
    ],
)
def test_a_job_that_cannot_be_vectorised_runs_one_episode_at_a_time(tmp_path, changes, variables, reason):
    study = lossy_study(tmp_path, variables, **changes)
    with WorkerPool() as pool:
        episodes = simulate(pool, study.job, study.envelope.draw(np.random.default_rng(0), 2)[1], np.arange(2.0))
        assert reason in pool.simulator(study.job).sequential_reason
    assert np.isfinite(episodes.margin).all()
    assert len(set(episodes.columns["metric.turned"])) == 2


def test_a_tripped_limit_is_a_violation_though_every_check_passed(tmp_path):
    checks = [{"name": "lenient", "always": "wheel.velocity < 1000 rad/s"}]
    study = lossy_study(tmp_path, {"axes.wheel.twin.offset": ["0 N*m", "1 N*m"]}, checks=checks)
    with WorkerPool() as pool:
        episodes = simulate(pool, study.job, ParameterSamples.of(np.array([[0.0], [1.0]])), np.arange(2.0))
    assert (episodes.columns["check.lenient"] > 0).all()
    assert episodes.violated.tolist() == [False, True]


def test_a_check_whose_window_never_opens_does_not_pass(tmp_path):
    checks = [{"name": "late", "always": "world.clearance > 0 m", "between": ["3 s", "8 s"]}]
    study = studies.study(
        tmp_path, set={"checks": checks}, envelope={"variables": {"world.speed": ["1 m/s", "3.2 m/s"]}}
    )
    with WorkerPool() as pool:
        episodes = simulate(pool, study.job, ParameterSamples.of(np.array([[1.0], [3.2]])), np.arange(2.0))
    assert episodes.violated.tolist() == [False, True]
