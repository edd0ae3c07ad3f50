"""The `shared_crossing` world and the `crossing` policy."""

import numpy as np
import pytest

from support.batches import build_test_batch, episode_values
from twinrig.schema.rig import load_rig
from twinrig.schema.scenario import load_scenario

MIXED_ACTORS = {"world:forklift_share": 0.3, "world:arrival": 3.0, "world:arrival_spread": 2.0}


def roll_out(lanes, rows, ticks=5001):
    instance = build_test_batch(load_scenario("crossing"), load_rig("sim"), lanes)
    for row, values in rows.items():
        instance[row] = values
    instance.run(ticks)
    return instance


def cross(lab, **changes):
    return lab.run("crossing", "sim", None, {key.replace("__", "."): value for key, value in changes.items()})


@pytest.mark.parametrize(("rig", "form"), [("sim", None), ("emulated-odrive", "lockstep")])
def test_the_robot_waits_for_a_person_and_crosses(lab, rig, form):
    run = lab.run("crossing", rig, form)
    assert run.verdict == "pass"
    assert abs(run["world.speed"][(run["time"] > 2.5) & (run["time"] < 3)]).max() < 0.03
    final = run.result["final"]
    assert (final["world.done"], final["world.violation"]) == (1, 0)
    assert final["world.least_clearance"] == run["world.clearance"].min()
    assert final["world.travel_time"] == pytest.approx(run["time"][-1])


@pytest.mark.parametrize(("payload_kg", "wetness", "friction"), [(0, 0, 0.61), (180, 0, 0.61), (180, 1, 0.34)])
def test_a_skid_slows_the_chassis_at_the_limit_of_grip(lab, payload_kg, wetness, friction):
    changes = {"world__payload": f"{payload_kg} kg", "world__wetness": wetness, "world__rolling_resistance": 0}
    run = cross(lab, policy__deceleration="15 m/s^2", **changes)
    grip_n = friction * 9.81 * (0.8 * 60 + 0.5 * payload_kg)
    assert np.diff(run["world.speed"]).min() / 0.002 == pytest.approx(-grip_n / (60 + payload_kg))
    assert run["world.needed_torque"].min() == pytest.approx(-grip_n * 0.1 / 4 / 2)
    assert run["world.slip_speed"].min() < -0.5
    assert run["world.friction"][-1] == pytest.approx(0.34 if wetness else 0.52)


@pytest.mark.parametrize("latency_s", [0, 0.003, 0.062, 0.141, 0.5])
def test_the_tyre_follows_the_wheel_after_the_latency(lab, latency_s):
    run = cross(lab, world__latency=f"{latency_s} s", world__actor_probability=0)
    expected = np.interp(run["time"] - latency_s, run["time"], 0.025 * run["wheel.velocity"])
    assert run["world.speed"] + run["world.slip_speed"] == pytest.approx(expected, abs=1e-9 + 0.01 * latency_s)


def test_energy_on_an_empty_crossing_is_kinetic_energy_plus_rolling_loss(lab):
    final = cross(lab, world__actor_probability=0, world__peak_slip="0.1 %").result["final"]
    assert final["world.travel_time"] == pytest.approx(5 / 1.2 + 1.2 / (2 * 0.8) + 0.1, abs=0.02)
    assert final["world.energy"] == pytest.approx(0.5 * 180 * 1.2**2 + 0.015 * 180 * 9.81 * 5, rel=0.03)


def test_the_detector_has_the_configured_latency_noise_and_miss_rate(lab):
    run = cross(lab, world__person_speed="0.5 m/s", world__speed_spread=0, world__detector_period="4 ms")
    gap, detected, shown = (run[f"world.{name}"][::2] for name in ("actor_gap", "detected", "detected_gap"))
    earlier_gap = gap + 0.5 * 0.15
    in_view = earlier_gap >= -1.3
    assert not detected[~in_view].any()
    assert detected[in_view].mean() == pytest.approx(0.9, abs=0.03)
    error = (shown - earlier_gap)[detected == 1]
    assert (error.mean(), error.std()) == pytest.approx((0, 0.05), abs=0.005)


def test_a_robot_that_detects_nothing_collides(lab):
    changes = {"world__arrival": "3.1 s", "world__arrival_spread": "0 s", "world__speed_spread": 0}
    run = cross(lab, world__miss_probability=1, **changes)
    final = run.result["final"]
    assert (run.verdict, final["world.collision"], final["world.violation"], final["world.done"]) == ("fail", 1, 1, 1)
    assert final["world.position"] == pytest.approx(2.9, abs=0.005)
    assert final["world.clearance"] < -0.2


def test_an_actor_waits_for_a_robot_that_is_already_in_the_lane(lab):
    final = cross(lab, world__miss_probability=1, world__arrival="4 s").result["final"]
    assert (final["world.least_clearance"], final["world.violation"], final["world.done"]) == (0.5, 0, 1)


def test_false_alarms_cause_needless_stops():
    rows = {"world:actor_probability": 0, "world:false_alarm_probability": np.repeat([0, 0.02], 16), "policy:hold": 1}
    stops = episode_values(roll_out(32, rows), "world.needless_stop")
    assert not stops[:16].any() and stops[16:].sum() > 4


def test_actors_are_drawn_with_the_configured_probabilities_from_the_stream():
    rows = MIXED_ACTORS | {"world:actor_probability": 0.7}
    actors = [
        episode_values(roll_out(1000, rows | {"world:stream": stream}, ticks=5), "world.actor") for stream in (1, 2)
    ]
    assert np.bincount(actors[0].astype(int)) / 1000 == pytest.approx([0.3, 0.49, 0.21], abs=0.05)
    assert (actors[0] != actors[1]).mean() > 0.5


def test_a_fast_approach_fails_in_a_hard_world_and_a_slow_one_passes():
    def violations(speed, rows):
        """Count the violations with fast forklifts that arrive at about the same time as the robot."""
        arrival_s = 2.9 / speed + speed / (2 * 0.8) + np.linspace(-0.5, 1, 64)
        forklifts = {"world:forklift_share": 1, "world:forklift_speed": 2.4, "world:arrival": arrival_s}
        certain = {f"world:{key}": 0 for key in ("arrival_spread", "speed_spread", "miss_probability")}
        instance = roll_out(64, rows | forklifts | certain | {"policy:approach_speed": speed})
        return episode_values(instance, "world.violation").sum()

    hard = {"world:wetness": 1, "world:payload": 180, "world:latency": 0.141}
    easy = {"world:wetness": 0, "world:payload": 0, "world:latency": 0.062}
    assert violations(1.2, hard) > violations(1.2, easy)
    assert violations(0.4, hard) == 0


def test_an_episode_in_a_batch_matches_a_single_run_bit_for_bit():
    latency_s = np.linspace(0.062, 0.141, 8)
    batch = roll_out(8, MIXED_ACTORS | {"world:latency": latency_s})
    alone = roll_out(1, MIXED_ACTORS | {"world:latency": latency_s[5], "run:episode": 5})
    for signal in ("world.least_clearance", "world.energy", "world.travel_time"):
        assert alone[signal] == episode_values(batch, signal)[5]
    assert len(set(episode_values(batch, "world.energy"))) == 8
