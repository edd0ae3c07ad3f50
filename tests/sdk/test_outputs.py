"""A block must assign each output that it declares."""

import pytest

from twinrig.schema.scenario import load_scenario

WORLD = """import twinrig

def crash(o):
    o.crashed = 1.0

@twinrig.world(reads={}, writes={"gap": "m", "crashed": ""})
def aisle(i, o, p, s, clock):
    o.gap += o.crashed
    %s
"""


def test_an_output_that_is_never_assigned_is_refused_with_its_line(lab):
    lab.write("aisle.py", WORLD % "crashed = o.gap < 0")
    assert "aisle.py:9: the output crashed is never assigned" in lab.refusal(world={"kind": "./aisle.py:aisle"})


@pytest.mark.parametrize("line", ["crash(o)", "o.gap, o.crashed = 1.0, 0.0", "other = o; other.crashed = 1.0"])
def test_an_output_may_be_assigned_indirectly(lab, line):
    lab.write("aisle.py", WORLD % line)
    world = load_scenario(lab.scenario(world={"kind": "./aisle.py:aisle"})).components["world",]
    assert list(world.block_spec().writes) == ["gap", "crashed"]
