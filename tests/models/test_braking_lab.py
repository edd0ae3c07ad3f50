"""The braking lab against its closed-form solution, alone and in batches."""

import math

import numpy as np
import pytest

from support.batches import build_test_batch, episode_values
from twinrig.schema.rig import load_rig
from twinrig.schema.scenario import load_scenario

NOMINAL, COVERAGE = (0.60, 0.05, 0.05), (0.35, 0.18, 0.20)
TABLE = [
    (0.60, 0.05, 0.0445, 1.2317),
    (0.62, 0.04, 0.1046, 1.2918),
    (0.42, 0.14, None, 0.5709),
    (0.25, 0.25, None, None),
]


def closed_form(friction, latency_s, assumed):
    needed = 3.2**2 / (2 * assumed[0] * 9.81) + 3.2 * assumed[1] + assumed[2]
    steps = math.ceil((5.5 - needed) / 0.0032) + math.ceil(latency_s / 0.001 - 1e-9)
    return 5.5 - 0.0032 * steps - 3.2**2 / (2 * friction * 9.81)


def roll_out(name, lanes, rows):
    instance = build_test_batch(load_scenario(name), load_rig("sim"), lanes)
    for row, values in rows.items():
        instance[row] = values
    instance.run(10_000)
    return instance


@pytest.mark.parametrize(("friction", "latency_s", "nominal", "coverage"), TABLE)
def test_the_published_table(lab, friction, latency_s, nominal, coverage):
    for assumed, clearance in ((NOMINAL, nominal), (COVERAGE, coverage)):
        changes = {"world.friction": friction, "world.latency": f"{latency_s} s", "policy.assumed_friction": assumed[0]}
        changes |= {"policy.assumed_latency": f"{assumed[1]} s", "policy.margin": f"{assumed[2]} m"}
        run = lab.run("braking-lab", "sim", None, changes)
        final = run.result["final"]
        assert (run.verdict, final["world.crashed"]) == (("fail", 1) if clearance is None else ("pass", 0))
        assert final["world.clearance"] == pytest.approx(closed_form(friction, latency_s, assumed), abs=2e-5)
        assert clearance is None or final["world.clearance"] == pytest.approx(clearance, abs=0.004)


def test_a_batch_of_256_episodes_matches_single_runs_bit_for_bit(lab):
    draws = np.random.default_rng(0)
    friction, latency_s = draws.uniform(0.2, 0.8, 256), draws.uniform(0, 0.3, 256)
    friction[0], latency_s[0] = 0.42, 0.14
    batch = roll_out("braking-lab", 256, {"world:friction": friction, "world:latency": latency_s})
    clearances = episode_values(batch, "world.clearance")
    assert clearances == pytest.approx(
        [closed_form(*pair, COVERAGE) for pair in zip(friction, latency_s, strict=True)], abs=6e-4
    )
    assert 0 < episode_values(batch, "world.crashed").sum() < 256
    for lane in range(256):
        alone = roll_out("braking-lab", 1, {"world:friction": friction[lane], "world:latency": latency_s[lane]})
        assert alone["world.clearance"] == clearances[lane]
    assert lab.run("braking-lab", "sim", None).result["final"]["world.clearance"] == clearances[0]


def test_each_episode_of_a_batch_has_its_own_frames_and_random_draws(lab):
    batch = roll_out("lossy-link", 8, {})
    assert len(set(episode_values(batch, "fault.packet_loss.applied"))) > 4
    assert roll_out("lossy-link", 1, {"run:episode": 5})["wheel.position"] == episode_values(batch, "wheel.position")[5]
    assert lab.run("lossy-link", "sim", None).result["final"]["wheel.position"] == batch["wheel.position"]
