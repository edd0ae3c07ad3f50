"""Many episodes side by side, for tests of worlds and policies."""

from twinrig.graph.build import assemble, build_batch


def batch_machine(scenario, rig, lanes):
    """On a simulated rig. Set rows such as `world:friction` lane by lane, then run it."""
    return build_batch(assemble(scenario, rig, lanes=lanes, logs=False))


def lanes_of(machine, row):
    return machine.table[machine.blueprint.rows[row]].copy()
