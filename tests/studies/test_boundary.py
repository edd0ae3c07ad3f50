"""The search for the boundary of the acceptance region."""

import numpy as np
import pytest

from support import studies
from twinrig.studies.batch.pool import WorkerPool
from twinrig.studies.map.plane import PlaneSearch, search_grid
from twinrig.studies.sampler import Sampler


@pytest.mark.slow
def test_the_braking_lab_is_classified_with_a_tenth_of_the_episodes(tmp_path):
    plane = {"x": "world.friction", "x_range": [0.2, 0.8], "y": "world.latency", "y_range": ["0 s", "0.3 s"]}
    with WorkerPool() as pool:
        grid, _ = PlaneSearch(Sampler(studies.study(tmp_path, plane=plane, effort={}), pool), []).search("policy")
    exact = studies.clearance(*np.meshgrid(np.linspace(0.2, 0.8, 129), np.linspace(0, 0.3, 129))) > 0
    print(f"{np.sum(np.array(grid.safe) != exact)} wrong, with {pool.episode_count} episodes")
    assert 0.05 < exact.mean() < 0.95
    assert np.mean(np.array(grid.safe) != exact) <= 0.001
    assert pool.episode_count <= 129**2 / 10


def test_islands_and_thin_tails_are_found_on_any_grid_size():
    for size in (3, 50, 129):
        y, x = np.meshgrid(*[np.linspace(0, 1, size)] * 2, indexing="ij")
        is_island, is_tail = np.hypot(x - 0.3, y - 0.3) < 0.1, (np.abs(y - 0.31) < 0.008) & (x > 0.3) & (size > 50)
        margins, useful = np.where(is_island | is_tail, -1.0, 1.0), 0.8 - x * y
        grid = search_grid(size, lambda rows, columns: (margins[rows, columns], useful[rows, columns]))  # noqa: B023
        assert np.array_equal(grid.classes, np.select([margins < 0, useful <= 0], [0, 1], 2))
