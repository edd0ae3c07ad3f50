"""The study files that ship with twinrig."""

import numpy as np
import pytest

from twinrig.studies.batch.episodes import episode_numbers, simulate
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.map.build import make_map
from twinrig.studies.study import load_study
from twinrig.studies.tuning.problem import tuning_problem


@pytest.mark.slow
def test_the_crossing_accepts_its_policy_and_neither_the_nominal_nor_the_refusing_one(tmp_path, lab):
    study = load_study("crossing", ["effort.most=2048", "effort.grid=17"])
    del study.policies["adaptive"], study.policies["randomised"]
    mapped = make_map(study, tmp_path)
    nominal, refusing = mapped.policies["nominal"], mapped.policies["refusing"]
    assert mapped.accepted and mapped.coverage.low >= 0.999
    assert mapped.against_baseline.metrics["travel_time"].high < -0.5
    assert nominal.violation_probability.low > 1e-4
    assert (refusing.accepted, refusing.useful_share, refusing.outcomes["failed"]) == (False, 0, 0)
    assert all(family.covered for family in mapped.families.values())
    assert sum(candidate.disagree for candidate in mapped.candidates) >= 3
    run = lab.run(tmp_path / mapped.candidates[0].file, "emulated-odrive", "lockstep")
    assert run.verdict in ("pass", "fail") and abs(run.result["checks"][0]["margin"]) < 0.3


@pytest.mark.slow
def test_the_crossings_coarse_twin_and_rate_change_little():
    def margins(*changes):
        study = load_study("crossing", [*changes, "policies={}", "rivals={}", "baseline="])
        _, samples = study.envelope.draw(np.random.default_rng(0), 128)
        with WorkerPool() as pool:
            return simulate(pool, study.job, samples, episode_numbers(0, "test", 128)).margin

    difference = margins() - margins("set={rate: 1 kHz}")
    assert abs(difference.mean()) < 0.01 and np.percentile(abs(difference), 80) < 0.01


@pytest.mark.parametrize("name", ["braking-lab", pytest.param("crossing", marks=pytest.mark.slow)])
def test_a_shipped_study_can_be_tuned(name):
    assert tuning_problem(load_study(name)).reserves["clear"] > 0
