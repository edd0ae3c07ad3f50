"""The default twin, and how the emulator's motor differs from it."""

import numpy as np
import pytest

from support.lab import profile

INERTIA, VISCOUS, COULOMB = 4e-4, 2e-4, 0.01


def push(lab, torque, form="sim", **changes):
    scenario = lab.scenario(policy=profile("torque", ("0 s", f"{torque} N*m")), duration="0.5 s")
    return lab.run(
        scenario, form=form, changes={f"axes.wheel.{key.replace('__', '.')}": v for key, v in changes.items()}
    )


@pytest.mark.parametrize("delay_s", [0, 0.002, 0.01])
def test_a_torque_step_follows_the_closed_form(lab, delay_s):
    run = push(lab, 0.03, twin__delay=f"{delay_s} s", twin__gain=1.2)
    moving_s = np.maximum(run["time"] - delay_s, 0)
    expected = (1.2 * 0.03 - COULOMB) / VISCOUS * (1 - np.exp(-VISCOUS / INERTIA * moving_s))
    assert run["wheel.velocity"] == pytest.approx(expected, abs=0.005)


def test_friction_holds_the_shaft_exactly_still(lab):
    assert not push(lab, 0.0099)["wheel.position"].any()


def test_in_simulation_the_twin_equals_the_axis_even_through_a_watchdog_trip(lab):
    run = lab.run("lossy-link", form="sim", changes={"faults[0].probability": "100 %"})
    assert list(run["wheel.twin.velocity"]) == list(run["wheel.velocity"])


def test_the_twin_models_the_watchdog(lab):
    run = lab.run("lossy-link", changes={"faults[0].probability": "100 %"})
    assert run["time"][np.flatnonzero(run["wheel.twin.torque"])[-1]] == pytest.approx(0.3, abs=0.006)


def test_the_twin_is_independent_of_the_emulator_and_the_ahead_prediction_drifts_less(lab):
    light, heavy = (push(lab, 0.03, "lockstep", emulator__inertia=f"{value} kg*m^2") for value in (4e-4, 8e-4))
    assert list(light["wheel.twin.velocity"]) == list(heavy["wheel.twin.velocity"])
    residual = heavy.result["residuals"]["wheel.velocity"]
    assert residual["rmse"] > 3 * residual["ahead_rmse"] > 0


def test_the_emulators_motor_has_effects_that_the_twin_does_not_model(lab):
    stuck = push(lab, 0.014, "lockstep")  # above Coulomb friction, and below breakaway
    assert abs(stuck["wheel.position"][-1]) < 1e-3 < stuck["wheel.twin.position"][-1]
    lagging = push(lab, 0.1, "lockstep", emulator__current_lag="20 ms")
    assert lagging["wheel.torque"][11] == pytest.approx(0.1 * (1 - np.exp(-1)), rel=0.02)
    assert lagging["wheel.temperature"][-1] > 25

    def ripple(**changes):
        run = lab.run(changes={f"axes.wheel.emulator.{key}": value for key, value in changes.items()})
        return np.diff(run["wheel.velocity"][-100:]).std()

    smooth = {"cogging": "0 N*m", "encoder_counts": 2**30}
    assert ripple(**smooth) * 20 < min(ripple(**smooth | {"cogging": "0.002 N*m"}), ripple(cogging="0 N*m"))


def test_residuals_use_fresh_samples_only(lab):
    run = lab.run(changes={"axes.wheel.feedback_rate": "100 Hz", "axes.wheel.emulator.feedback_period": "0 s"})
    assert run.result["residuals"]["wheel.velocity"]["samples"] == 100


def test_transfer_time_delays_frames_on_the_emulated_wire(lab):
    def lag_s(transfer_time):
        changes = {
            "links.can0.bitrate": 50000,
            "links.can0.transfer_time": transfer_time,
            "axes.wheel.feedback_rate": "5 Hz",
        }
        changes |= {"axes.wheel.emulator.feedback_period": "0 s"}
        frames = lab.run(lab.scenario(rate="100 Hz"), changes=changes).frames.to_pylist()
        requests_s = [f["time"] for f in frames if f["id"] == 0x74 and f["remote"] and f["time"] > 0]
        replies_s = [f["time"] for f in frames if f["id"] == 0x74 and not f["remote"] and f["time"] > requests_s[0]]
        return replies_s[0] - requests_s[0]

    assert (lag_s(False), lag_s(True)) == (pytest.approx(0.01), pytest.approx(0.02))
