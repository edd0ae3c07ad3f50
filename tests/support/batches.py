"""Many episodes side by side, for tests of worlds and policies."""

from twinrig.graph.build import build_batch, build_graph


def batch_machine(scenario, rig, lanes):
    """On a simulated rig. Set rows such as `world:friction` lane by lane, then run it."""
    return build_batch(build_graph(scenario, rig, lanes=lanes, logs=False))


def lanes_of(instance, row):
    return instance.table[instance.compiled.rows[row]].copy()
