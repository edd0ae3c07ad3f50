"""The adaptive policy's estimator, in a batch of 32 worlds: under faults, and at the limits of what it observes."""

import json

import numpy as np
import pytest

from support.batches import build_test_batch, episode_values
from twinrig.schema.rig import load_rig
from twinrig.schema.scenario import load_scenario
from twinrig.sdk.component import load_component

POLICY = {"kind": "adaptive", "approach_speed": "1.2 m/s", "brake_onset": "0.7 m", "stopping_distance": "0.7 m"}
PAYLOAD_KG, WETNESS, LATENCY_S = np.random.default_rng(0).uniform([0, 0, 0.062], [180, 1, 0.141], (32, 3)).T
# The effective friction of the whole robot, whose casters carry some of its weight.
GRIP = (0.61 + WETNESS * (0.34 - 0.61)) * (0.8 * 60 + 0.5 * PAYLOAD_KG) / (60 + PAYLOAD_KG)
FALLBACK_SPEED_M_S = 0.924


class Drive:
    def __init__(self, *faults, changes=(), rows=None):
        quiet = ["world.actor_probability=0", "world.false_alarm_probability=0"]
        given = [f"policy={json.dumps(POLICY)}", f"faults={json.dumps(faults)}", *quiet, *changes]
        self.instance = build_test_batch(load_scenario("crossing-encounter", given), load_rig("sim"), len(GRIP))
        worlds = {"world:payload": PAYLOAD_KG, "world:wetness": WETNESS, "world:latency": LATENCY_S}
        for row, values in (worlds | (rows or {})).items():
            self.instance[row] = values
        self.instance.run(160)

    def __getattr__(self, output):
        return episode_values(self.instance, f"policy.{output}")

    def has_fallen_back(self):
        return not self.measured.any() and self.safe_speed == pytest.approx(FALLBACK_SPEED_M_S, abs=1e-3)


def test_the_policy_reads_only_sensors():
    spec = load_component(
        load_scenario("crossing-encounter", [f"policy={json.dumps(POLICY)}"]).document, ("policy",), "policy"
    ).block_spec()
    sensors = {"world.to_boundary", "world.detected", "world.detected_gap", "world.ground_speed", "wheel.seen.velocity"}
    assert {spec.connect[name] for name in spec.reads} == sensors


def test_the_policy_measures_grip_and_latency_and_sets_its_speed_from_them():
    drive = Drive()
    assert drive.measured.all()
    assert drive.friction / GRIP == pytest.approx(0.94, abs=0.09)
    assert drive.latency == pytest.approx(LATENCY_S, abs=0.015)
    assert episode_values(drive.instance, "world.speed") == pytest.approx(drive.safe_speed, abs=0.05)
    assert FALLBACK_SPEED_M_S < drive.safe_speed[GRIP.argmin()] < drive.safe_speed[GRIP.argmax()] - 0.05


def test_link_delay_is_measured_as_latency_and_lowers_the_speed():
    drive, nominal = Drive({"kind": "delay", "direction": "command", "delay": "60 ms"}), Drive()
    assert drive.latency == pytest.approx(LATENCY_S + 0.06, abs=0.015)
    assert (drive.safe_speed <= nominal.safe_speed).all() and drive.safe_speed.mean() < nominal.safe_speed.mean() - 0.04


@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "packet_loss", "direction": "command", "probability": "30 %"},
        {"kind": "packet_loss", "direction": "feedback", "probability": "30 %"},
        {"kind": "delay", "direction": "feedback", "delay": "60 ms"},
        {"kind": "noise", "deviation": "2 rad/s"},
    ],
)
def test_estimates_stay_accurate_under_loss_delay_and_noise(fault):
    drive = Drive(fault)
    assert drive.measured.all()
    assert drive.friction / GRIP == pytest.approx(0.94, abs=0.11)
    assert (drive.latency > LATENCY_S - 0.015).all()


def test_ground_speed_noise_lowers_the_estimate_and_then_causes_the_fallback():
    nominal, noisy, useless = (Drive(rows={"world:ground_speed_noise": noise}) for noise in (0.01, 0.03, 0.3))
    assert noisy.friction.mean() < 0.95 * nominal.friction.mean()
    assert useless.has_fallen_back()


def test_a_stuck_wheel_speed_causes_the_fallback():
    assert Drive({"kind": "stuck", "start": "0.1 s"}, changes=["faults[0].value=0 rad/s"]).has_fallen_back()


@pytest.mark.parametrize("stuck_at", ["0 m/s", "0.3 m/s", "1 m/s"])
def test_a_stuck_ground_speed_causes_the_fallback(stuck_at):
    stuck = [
        f"inputs.stuck={{points: [[0 s, {stuck_at}], [1 s, {stuck_at}]]}}",
        "policy.connect.ground_speed=inputs.stuck",
    ]
    assert Drive(changes=stuck).has_fallen_back()


def test_a_change_of_floor_after_the_launch_is_not_detected():
    dry = {"world:wetness": 0}
    nominal, oily = Drive(rows=dry), Drive(rows=dry | {"world:crossing_friction": 0.1})
    oily.instance.run(150)
    assert (episode_values(oily.instance, "world.friction") == 0.1).all()
    assert oily.measured.all() and (oily.friction == nominal.friction).all()


def test_link_delay_that_starts_after_the_launch_is_not_detected():
    drive = Drive({"kind": "delay", "direction": "command", "delay": "60 ms", "start": "1 s"})
    assert drive.measured.all() and (drive.latency == Drive().latency).all()


def test_detector_latency_is_not_measured_and_can_cause_a_violation():
    def violations(latency_s):
        rows = {"world:actor_probability": 1, "world:arrival_distance": 1.1, "world:detector_latency": latency_s}
        drive = Drive(rows=rows)
        drive.instance.run(400)
        return episode_values(drive.instance, "world.violation").mean()

    assert violations(0.15) == 0 and violations(0.6) > 0.9


@pytest.mark.slow
def test_the_estimator_works_through_an_emulated_drive(lab):
    run = lab.run("crossing-encounter", "emulated-odrive", "lockstep", {"policy": POLICY})
    assert run.verdict == "pass"
    assert run["policy.measured"][100] == 1
    assert run["policy.friction"][100] == pytest.approx(0.61 * (48 + 45) / 150, rel=0.15)
    assert run["policy.latency"][100] == pytest.approx(0.1, abs=0.03)
