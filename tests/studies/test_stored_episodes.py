"""A map's episodes in format 1 can be read for a replay, and by the gate."""

import pytest

from support.lab import SAMPLES
from twinrig.release.gate.episodes import Episodes
from twinrig.release.gate.inventory import search
from twinrig.studies.batch.episodes import read_episode

FOLDER = SAMPLES / "map-folder-1"


def test_one_episode_is_read_by_its_id():
    episode = read_episode(FOLDER, 5)
    assert (episode["stage"], episode["episode"], episode["outcome"]) == ("plain", 507940012294149, "done_well")
    assert (episode["world.friction"], episode["margin"]) == pytest.approx((0.4264616, 0.9397754))


def test_the_gate_recomputes_the_maps_figures():
    inventory = search(FOLDER)
    (analysis,) = inventory.analyses
    episodes = Episodes.read(inventory, analysis)
    assert episodes.violation() == pytest.approx((0, 0, 0.0560091, 64))
    assert episodes.coverage() == pytest.approx((0.875, 0.6165238, 0.9844864, 16))
