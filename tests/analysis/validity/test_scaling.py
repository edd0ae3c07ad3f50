"""A wrong scale of the velocity is found and measured. Lag, noise and coarse sensors are not taken for one."""

import numpy as np
import pytest

from support import sabotage
from support.lab import EMULATED_RIGS, ODRIVE
from twinrig.analysis.validity.scaling import _mismatch

TIMES_S = np.arange(0, 3, 0.005)
MOTIONS = {
    "ramp": lambda t: 5 * t**2,
    "cruise": lambda t: -2 * t,
    "sine": lambda t: 0.6 * np.sin(np.pi * t),
    "fast sine": lambda t: 0.3 * np.sin(4 * np.pi * t),
}


def measured(motion, lag_s=0.0, position_step=1e-4, velocity_step=1e-3, noise=0.0):
    position = np.round(motion(TIMES_S) / position_step) * position_step
    velocity = (motion(TIMES_S - lag_s + 1e-6) - motion(TIMES_S - lag_s)) / 1e-6
    velocity += np.random.default_rng(1).normal(0, noise, len(TIMES_S))
    return position, np.trunc(velocity / velocity_step) * velocity_step


@pytest.mark.parametrize("motion", MOTIONS)
@pytest.mark.parametrize("scale", [0.8, 1.25, 3, -1])
def test_the_ratio_is_measured(motion, scale):
    position, velocity = measured(MOTIONS[motion], lag_s=0.005, noise=0.02)
    assert _mismatch(TIMES_S, position, scale * velocity) == pytest.approx(scale, rel=0.02)


@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_velocity_that_is_stuck_at_zero_is_found(noise):
    position, _ = measured(MOTIONS["cruise"])
    velocity = np.random.default_rng(2).normal(0, noise, len(TIMES_S))
    assert _mismatch(TIMES_S, position, velocity) == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("motion", MOTIONS)
@pytest.mark.parametrize(
    "flaw", [{"lag_s": 0.03}, {"position_step": 0.15}, {"velocity_step": 0.5}, {"noise": 0.5}], ids=str
)
def test_a_poor_sensor_with_the_right_scale_passes(motion, flaw):
    assert _mismatch(TIMES_S, *measured(MOTIONS[motion], **flaw)) is None


@pytest.mark.parametrize(
    "rig", [rig if rig == ODRIVE else pytest.param(rig, marks=pytest.mark.slow) for rig in EMULATED_RIGS]
)
def test_a_velocity_that_is_a_fifth_too_low_makes_the_run_invalid(lab, monkeypatch, rig):
    sabotage.add_overrides(monkeypatch)
    run = lab.start(lab.scenario(duration="2 s"), rig, emulator={"velocity_error": -0.2}).wait()
    # With no integrator the speed is a little low as well, which puts the reported one more than a fifth off.
    further = ["command_not_followed"] if rig in ("emulated-damiao", "emulated-robstride") else []
    assert (run.verdict, run.reason_codes) == ("invalid", ["velocity_scale_wrong", *further])
    assert float(run.reasons[0].split(" times")[0].split()[-1]) == pytest.approx(0.8, abs=0.02)
