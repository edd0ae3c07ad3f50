"""The `differential_drive` world."""

import numpy as np
import pytest

from support.batches import episode_values
from twinrig.loop.layout import Phase
from twinrig.loop.program import Program
from twinrig.models.worlds import differential_drive

CHASSIS = {"kind": "differential_drive", "wheel_radius": "0.1 m", "track": "0.5 m", "gear_ratio": 4}


def test_steady_wheels_give_exact_arcs_even_at_a_slow_rate():
    left, right = np.array([20.0, 10.0, -10.0]), np.array([20.0, 30.0, 10.0])  # straight on, a circle, on the spot
    program = Program(100_000_000, lanes=3)
    wheels = {"left": program.set("left", left), "right": program.set("right", right)}
    numbers = {"wheel_radius": 0.1, "track": 0.5, "gear_ratio": 4, "start_x": 1, "start_y": 2, "start_heading": 0.5}
    program.add("world", differential_drive.block, wheels, "world.", numbers)
    instance = program.build(batch=1, phase=Phase.RUNNING, start_tick=0)
    instance.run(21)
    assert episode_values(instance, "world.speed") == pytest.approx([0.5, 0.5, 0])
    assert episode_values(instance, "world.yaw_rate") == pytest.approx([0, 1, 1])
    assert episode_values(instance, "world.heading") == pytest.approx([0.5, 2.5, 2.5])
    assert episode_values(instance, "world.x") == pytest.approx(
        [1 + np.cos(0.5), 1 + 0.5 * (np.sin(2.5) - np.sin(0.5)), 1]
    )
    assert episode_values(instance, "world.y") == pytest.approx(
        [2 + np.sin(0.5), 2 - 0.5 * (np.cos(2.5) - np.cos(0.5)), 2]
    )


def test_the_pose_follows_a_measured_wheel(lab):
    world = CHASSIS | {"start_heading": "90 deg", "connect": {"left": "wheel.velocity", "right": "wheel.velocity"}}
    run = lab.run(lab.scenario(world=world), form="sim")
    assert run["world.y"] == pytest.approx(0.025 * run["wheel.position"], abs=1e-4)
    assert run["world.y"][-1] > 0.4 and abs(run["world.x"]).max() < 1e-12
