"""Batches of episodes, for tests of worlds and policies."""

from twinrig.graph.build import build_batch, build_graph


def build_test_batch(scenario, rig, lanes):
    """Build a batch on a simulated rig. Set rows such as `world:friction` for each episode, and then run it."""
    return build_batch(build_graph(scenario, rig, lanes=lanes, logs=False))


def episode_values(instance, row):
    """Return a row's value in each episode of the batch."""
    return instance.table[instance.compiled.rows[row]].copy()
