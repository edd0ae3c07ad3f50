"""Similar episodes are grouped into batches, and their results are returned in the requested order."""

import numpy as np
import pytest

from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.batch.vectorised import LANES, group_similar
from twinrig.studies.study import load_study


@pytest.mark.parametrize("shape", [(0, 2), (LANES + 1, 0), (LANES + 1, 1), (5 * LANES - 7, 3)])
def test_every_episode_appears_once(shape):
    assert sorted(group_similar(np.random.default_rng(0).random(shape))) == list(range(shape[0]))


def test_a_batch_covers_a_narrow_range_of_each_parameter():
    values = np.random.default_rng(0).random((16 * LANES, 2))
    assert np.ptp(values[group_similar(values)].reshape(16, LANES, 2), axis=1).max() < 0.35


def test_the_order_does_not_change_the_results():
    study, count = load_study("braking-lab"), 2 * LANES + 5
    values, numbers = study.envelope.draw(np.random.default_rng(0), count)[1].values, np.arange(count, dtype=float)
    with WorkerPool() as runner:
        sorted_first = runner.run(study.job, values, numbers)
        as_given = runner.simulator(study.job).run(values, numbers)
    assert len(set(as_given["check.clear"])) > LANES
    np.testing.assert_equal(sorted_first, as_given)
