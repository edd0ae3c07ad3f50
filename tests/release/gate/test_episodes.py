"""The gate's recomputed figures agree with those of a real map."""

import numpy as np
import pytest

from support.lab import EXAMPLES
from twinrig.release.gate.episodes import Episodes
from twinrig.release.gate.inventory import search
from twinrig.studies.map.build import make_map
from twinrig.studies.study import load_study


@pytest.mark.slow
def test_a_real_maps_episodes_give_its_figures(tmp_path):
    study = load_study(str(EXAMPLES / "braking-lab.study.yaml"), ["effort.grid=5", "candidates=0"])
    stated = make_map(study, tmp_path / "map", workers=1).to_json()
    inventory = search(tmp_path)
    episodes = Episodes.read(inventory, inventory.analyses[0])
    assert stated["violation_probability"]["method"] == "importance sampling"
    for found, name in ((episodes.violation(), "violation_probability"), (episodes.coverage(), "coverage")):
        assert found[:3] == pytest.approx([stated[name][key] for key in ("estimate", "low", "high")], rel=1e-9)

    # The crashes are on slippery floors: that half has twice the probability, and the other is bounded, but not by 0.
    is_slippery = episodes["world.friction"] < np.median(episodes["world.friction"][episodes.rows("plain")])
    whole, slippery, dry = (episodes.violation(within=part) for part in (None, is_slippery, ~is_slippery))
    assert slippery.estimate == pytest.approx(2 * whole.estimate, rel=0.01)
    assert 0 < dry.high < 3 * whole.high
