"""Gravity, end stops and flexible loads, against closed-form solutions."""

import math

import numpy as np
import pytest

from support.lab import profile
from twinrig import FileError

INERTIA = 4e-4
FRICTIONLESS = {"viscous_friction": "0 N*m*s/rad", "coulomb_friction": "0 N*m"}
FORMS = pytest.mark.parametrize("form", ["sim", "lockstep"])


def start(lab, form, torque=0.0, duration="1 s", emulator=None, **twin):
    """Start a run in which the twin and the emulator's motor are the same frictionless load."""
    changes = {f"axes.wheel.twin.{key}": value for key, value in (FRICTIONLESS | twin).items()}
    if form != "sim":
        changes["axes.wheel.emulator"] = {"encoder_counts": 2**24, "heating": "0 K/s", **(emulator or {})}
    scenario = lab.scenario(policy=profile("torque", ("0 s", f"{torque} N*m")), duration=duration)
    return lab.start(scenario, form=form, changes=changes)


def period_s(time, values):
    rising = np.flatnonzero((values[:-1] < 0) & (values[1:] >= 0))
    crossings = time[rising] - values[rising] * (time[1] - time[0]) / (values[rising + 1] - values[rising])
    return np.diff(crossings).mean()


def spring(load_inertia, stiffness, damping=0.0):
    return {
        "load_inertia": f"{load_inertia} kg*m^2",
        "stiffness": f"{stiffness} N*m/rad",
        "damping": f"{damping} N*m*s/rad",
    }


@pytest.mark.parametrize("load_inertia", [0, 6e-4])
def test_a_pendulum_has_the_exact_period_and_keeps_its_amplitude(lab, load_inertia):
    load = spring(load_inertia, 1e4) if load_inertia else {}
    run = start(lab, "sim", duration="3 s", gravity_torque="0.05 N*m", gravity_angle="1 rad", **load).wait()
    mean, geometric = 1.0, math.cos(0.5)  # exact period = small-angle period / arithmetic-geometric mean of these
    for _ in range(5):
        mean, geometric = (mean + geometric) / 2, math.sqrt(mean * geometric)
    exact_s = math.tau * math.sqrt((INERTIA + load_inertia) / 0.05) / mean
    assert period_s(run["time"], run["wheel.velocity"]) == pytest.approx(exact_s, rel=1e-3)
    assert np.ptp(run["wheel.position"][-500:]) == pytest.approx(2.0, abs=2e-3)


def test_the_emulators_arm_swings_with_the_period_of_a_pendulum(lab):
    run = start(lab, "lockstep", 0.001, "3 s", gravity_torque="0.05 N*m").wait()
    swing = run["wheel.position"] - 0.02
    assert period_s(run["time"], swing) == pytest.approx(math.tau * math.sqrt(INERTIA / 0.05), rel=1e-3)
    assert np.ptp(swing[-500:]) == pytest.approx(0.04, rel=0.01)


def test_an_arm_settles_where_gravity_balances_the_torque(lab):
    run = start(lab, "sim", 0.025, gravity_torque="0.05 N*m", viscous_friction="8e-3 N*m*s/rad", duration="2 s").wait()
    assert run["wheel.position"][-1] == pytest.approx(math.asin(0.5), abs=1e-4)


@FORMS
@pytest.mark.parametrize(("torque", "stop"), [(0.02, 0.5), (-0.02, -0.25)])
def test_an_end_stop_holds_the_shaft(lab, form, torque, stop):
    run = start(lab, form, torque, "0.4 s", end_stops=["-0.25 rad", "0.5 rad"]).wait()
    for signal in ("wheel.position", "wheel.twin.position"):
        assert run[signal][-50:] == pytest.approx(stop, abs=1e-5)
    assert not run["wheel.twin.velocity"][-50:].any()


def test_a_shaft_leaves_a_stop_freely_and_does_not_jump_into_range(lab):
    run = start(lab, "sim", 0.02, "0.3 s", end_stops=["0.5 rad", "9 rad"], delay="0 s").wait()
    assert run["wheel.position"] == pytest.approx(0.5 * 0.02 / INERTIA * run["time"] ** 2, abs=1e-6)


def test_two_masses_follow_the_closed_form(lab):
    run = start(lab, "sim", 0.02, delay="0 s", **spring(6e-4, 0.6)).wait()
    time, resonance = run["time"], math.sqrt(0.6 * (1 / INERTIA + 1 / 6e-4))
    twist = 0.02 / INERTIA / resonance**2 * (1 - np.cos(resonance * time))
    assert run["wheel.position"] - run["wheel.twin.load_position"] == pytest.approx(twist, abs=3e-5)
    momentum = INERTIA * run["wheel.velocity"] + 6e-4 * run["wheel.twin.load_velocity"]
    assert momentum == pytest.approx(0.02 * time, abs=1e-8)
    assert run["wheel.ahead.load_position"] == pytest.approx(run["wheel.twin.load_position"], abs=1e-5)


def test_the_emulator_rings_at_the_resonance_and_decays_by_its_damping(lab):
    run = start(lab, "lockstep", 0.02, **spring(6e-4, 0.6, 1e-3)).wait()
    reduced = 1 / (1 / INERTIA + 1 / 6e-4)
    decay = 1e-3 / (2 * reduced)
    ringing_s = math.tau / math.sqrt(0.6 / reduced - decay**2)
    time, swing = run["time"][10:-1], np.diff(run["wheel.velocity"][10:]) / 0.002 - 0.02 / 1e-3
    assert period_s(time, swing) == pytest.approx(ringing_s, rel=3e-3)
    envelope = [np.ptp(swing[(time >= t) & (time < t + ringing_s)]) for t in (0.05, 0.05 + 5 * ringing_s)]
    assert envelope[1] / envelope[0] == pytest.approx(math.exp(-5 * decay * ringing_s), rel=0.03)


@FORMS
def test_a_spring_too_stiff_for_the_step_acts_as_a_rigid_load(lab, form):
    run = start(lab, form, 0.02, **spring(6e-4, 1e9)).wait()
    assert run["wheel.velocity"][-1] == pytest.approx(0.02 / 1e-3, rel=0.01)


def test_a_stop_holds_the_load_and_the_shaft_winds_the_spring(lab):
    live = start(lab, "lockstep", 0.03, end_stops=["-1 rad", "0.2 rad"], **spring(6e-4, 0.6, 0.02)).until(0.9)
    assert live.emulator("motor.load_position") == pytest.approx(0.2, abs=1e-9)
    run = live.wait()
    assert run["wheel.twin.load_position"].max() == pytest.approx(0.2, abs=1e-9)
    for signal in ("wheel.position", "wheel.twin.position"):
        assert run[signal][-1] == pytest.approx(0.2 + 0.03 / 0.6, abs=1e-4)


def test_the_emulator_can_be_rigid_under_a_flexible_twin(lab):
    run = start(lab, "lockstep", 0.01, emulator={"load_inertia": "0 kg*m^2"}, **spring(6e-4, 0.6, 0.02)).wait()
    assert (run["wheel.velocity"][-1], run["wheel.twin.velocity"][-1]) == pytest.approx((25, 10), rel=0.01)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"end_stops": ["1 rad", "-1 rad"]}, "twin.end_stops must be .LOW, HIGH."),
        ({"load_inertia": "1 kg*m^2"}, "twin.stiffness is missing"),
        ({"stiffness": "1 N*m/rad"}, "twin.load_inertia is missing"),
    ],
)
def test_inconsistent_load_keys_are_refused(lab, keys, words):
    with pytest.raises(FileError, match=words):
        start(lab, "sim", **keys)
