"""Logs with only a noisy position, from which the instantaneous velocity is hard to estimate."""

import numpy as np
import pytest

from support import known_twins
from support.calibration import calibrated, medians, validated
from twinrig.calibration.loaders import read_recordings
from twinrig.calibration.tracking.tracker import Tracker, track

pytestmark = pytest.mark.slow
TRUE_VALUES = {"inertia": 5e-4, "viscous_friction": 6e-4, "coulomb_friction": 0.008}
NOISE_RAD = 0.01


def log(folder, seed, **changes):
    rng = np.random.default_rng(seed)
    torque = known_twins.steps_of_torque(rng)
    speed = known_twins.speeds(torque, **TRUE_VALUES | changes)
    angle = (np.cumsum(speed) - speed / 2) * known_twins.PERIOD_S + known_twins.coloured_noise(
        rng, len(speed), NOISE_RAD
    )
    path = known_twins.write_log(folder / f"log{seed}.csv", torque, angle)
    path.write_text(path.read_text().replace("speed [rad/s]", "angle [rad]"))
    return path


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    text = known_twins.twin_text({name: known_twins.PRIORS[name] for name in TRUE_VALUES}, "rivals: {}\n")
    (folder / "known.twin.yaml").write_text(text.replace("velocity: speed", "position: angle"))
    return calibrated(folder / "known.twin.yaml", log(folder, 1))


def test_the_residuals_reach_the_noise_level(twin):
    assert medians(twin) == pytest.approx(TRUE_VALUES, rel=0.01)
    assert twin.document.fit["position"].rmse == pytest.approx(NOISE_RAD, rel=0.15)


def test_validation_passes_the_same_motor_and_fails_a_worn_one(twin, tmp_path):
    assert [validated(twin, log(tmp_path, seed)).reasons for seed in (11, 12)] == [[], []]
    assert not validated(twin, log(tmp_path, 15, coulomb_friction=0.009)).passed


@pytest.mark.parametrize("friction", [0.008, 0.012])
def test_wear_is_reported_as_drift_without_an_alarm(twin, tmp_path, friction):
    recordings = read_recordings([log(tmp_path, 5, coulomb_friction=friction)], twin.reading, twin.model)
    result = track(Tracker(twin), recordings)
    assert (result.alarms, bool(result.drifted)) == ([], friction > 0.008)
