"""Validation, verification, the model discrepancy, and the stored samples."""

import json

import numpy as np
import pytest

from support import known_twins
from support.calibration import STORED, WHEEL_POSTERIOR, calibrated, recordings, validated
from support.cli import twinrig
from twinrig import FileError
from twinrig.calibration.fit.discrepancy import fit_discrepancy
from twinrig.calibration.predictor import Predictor, load_calibrated_twin
from twinrig.calibration.summary import describe_posterior, describe_validation
from twinrig.calibration.twin_file import load_twin_file
from twinrig.calibration.validation import verify
from twinrig.record.analyses.posterior import PosteriorDocument
from twinrig.record.analyses.suggestion import SuggestionDocument
from twinrig.record.analyses.track import TrackDocument
from twinrig.record.analyses.validation import ValidationDocument
from twinrig.util.documents import sha256_of

TRUE_VALUES = {"inertia": 5e-4, "viscous_friction": 6e-4, "coulomb_friction": 0.008, "delay": 0.006}
EULER = """
import twinrig
from twinrig.models.servo import MOTION


@twinrig.twin(parameters={"inertia": "kg*m^2", "drag": "N*m*s/rad"}, reads={"torque": "N*m"}, writes=MOTION)
def euler(drive, shaft, model, state, clock):
    shaft.velocity += (drive.torque - model.drag * shaft.velocity) / model.inertia * clock.dt_s
"""


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return known_twins.noisy_log(
        tmp_path_factory.mktemp("fitted") / "fitted.csv", np.random.default_rng(0), TRUE_VALUES, 0.1
    )


@pytest.fixture(scope="module")
def calibrated_twin(log):
    twin = log.with_name("known.twin.yaml")
    twin.write_text(
        known_twins.twin_text(more="rivals: {}\ntolerances: {velocity: {rmse: 0.3 rad/s}, extrapolation: 20 %}\n")
    )
    return calibrated(twin, log)


def test_the_same_motor_passes_on_another_excitation(calibrated_twin, tmp_path):
    result = validated(
        calibrated_twin, known_twins.noisy_log(tmp_path / "other.csv", np.random.default_rng(1), TRUE_VALUES, 0.1)
    )
    velocity = result.signals["velocity"]
    assert result.passed, result.reasons
    assert velocity.rmse == pytest.approx(0.1, rel=0.3)
    assert velocity.rmse < velocity.p99 < velocity.max
    assert 0.9 < velocity.coverage < 1
    assert velocity.whiteness.autocorrelation == pytest.approx(0.9, abs=0.05)
    assert not velocity.whiteness.is_white
    assert sum(region.share for region in velocity.regions) == pytest.approx(1)
    assert [form.passed for form in result.verification.closed_forms] == [True, True]


def test_a_changed_motor_fails_and_the_result_is_stored(calibrated_twin, tmp_path):
    worn = known_twins.noisy_log(
        tmp_path / "worn.csv", np.random.default_rng(1), TRUE_VALUES | {"coulomb_friction": 0.011}, 0.1
    )
    command = twinrig("validate", calibrated_twin.posterior.path, worn, "--out", tmp_path / "validation.json")
    document = ValidationDocument.read(tmp_path / "validation.json")
    assert (command.exit_code, document.passed, document.posterior_sha256) == (
        1,
        False,
        calibrated_twin.posterior.sha256,
    )
    assert "over the tolerance of 0.3 rad/s" in document.reasons[0]
    assert "95% band" in document.reasons[1]


def test_extrapolation_is_reported(calibrated_twin, tmp_path):
    rng = np.random.default_rng(1)
    torque = known_twins.steps_of_torque(rng, largest=0.2)
    speed = known_twins.speeds(torque, **TRUE_VALUES) + rng.normal(0, 0.1, len(torque))
    result = validated(calibrated_twin, known_twins.write_log(tmp_path / "hard.csv", torque, speed))
    assert result.signals["velocity"].extrapolation.share > 0.9
    assert any("outside the calibrated range" in reason for reason in result.reasons)


def test_data_without_motion_fails_validation(calibrated_twin, tmp_path):
    idle = known_twins.write_log(tmp_path / "idle.csv", np.zeros(800), np.random.default_rng(1).normal(0, 0.1, 800))
    reasons = validated(calibrated_twin, idle).reasons
    assert any("never moves" in reason for reason in reasons)


def test_closed_loop_data_is_refused_without_the_loop_gains(calibrated_twin, lab):
    with pytest.raises(FileError, match="closes its own loop, and the posterior has no velocity_gain"):
        validated(calibrated_twin, lab.run("commissioning", "sim", None).path)


def saved(table, header="time [s],torque [N*m],speed [rad/s]", digits=9):
    return "\n".join([header, *(",".join(f"{value:.{digits}g}" for value in row) for row in table)])


@pytest.mark.parametrize(
    "resave",
    [
        saved,
        lambda table: "Bench export\r\n" + saved(table).replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        lambda table: saved(table[1000:1400]),
        lambda table: saved(table * [1e3, 1e3, 30 / np.pi], "time [ms],torque [mN*m],speed [rpm]", digits=6),
        lambda table: saved(table + np.array([100, 0, 0]), digits=7),
    ],
    ids=["same", "spreadsheet", "cut", "other-units", "later"],
)
def test_the_fitted_data_is_refused_however_it_is_saved(calibrated_twin, log, lab, resave):
    copy = lab.write("copy.csv", resave(np.loadtxt(log, delimiter=",", skiprows=1)))
    with pytest.raises(FileError, match=r"copy\.csv: has the same samples as fitted\.csv"):
        validated(calibrated_twin, copy)


def test_a_repeat_of_the_same_excitation_counts_as_independent_data(calibrated_twin, log, tmp_path):
    torque = np.loadtxt(log, delimiter=",", skiprows=1)[:, 1]
    speed = known_twins.speeds(torque, **TRUE_VALUES) + known_twins.coloured_noise(
        np.random.default_rng(2), len(torque), 0.1
    )
    assert validated(calibrated_twin, known_twins.write_log(tmp_path / "again.csv", torque, speed)).passed


def test_the_discrepancy_fits_the_error_and_is_less_certain_far_from_the_data():
    rng = np.random.default_rng(0)
    operating_points = rng.uniform(-1, 1, (4000, 2)) * [10, 0.1]
    discrepancy = fit_discrepancy(
        operating_points, np.sin(operating_points[:, 0] / 4) + rng.normal(0, 0.1, len(operating_points))
    )
    probes = np.array([[speed, 0.0] for speed in (5, 13, 19, 40, 400)])
    mean, sd = discrepancy.at(probes)
    assert mean[0] == pytest.approx(np.sin(5 / 4), abs=0.06)
    assert discrepancy.noise == pytest.approx(0.1, rel=0.2)
    assert (sd[1:] > 1.5 * sd[:-1]).all()
    assert discrepancy.is_extrapolating(probes).tolist() == [False, True, True, True, True]


@pytest.mark.slow
@pytest.mark.parametrize(("inertia", "passes"), [(5e-3, True), (2e-6, False)])
def test_verification_fails_a_model_whose_step_is_too_long_for_it(lab, log, inertia, passes):
    lab.write("euler.py", EULER)
    priors = {"inertia": (1e-6, 1e-2, "kg*m^2"), "drag": (0, 1e-2, "N*m*s/rad")}
    twin = lab.write("euler.twin.yaml", known_twins.twin_text(priors, "model: {kind: ./euler.py:euler}\n"))
    best = np.array([inertia, 1.5e-3])
    predictor = Predictor(load_twin_file(twin).model, best, best[None], {"velocity": np.inf})
    result = verify(predictor, recordings(twin, log)[0], {"velocity": 0.3})
    assert result.passed == passes
    assert (result.step_size["velocity"].errors[0] > 0.3) != passes


def test_the_stored_samples_still_open(lab):
    posterior, validation = load_calibrated_twin(WHEEL_POSTERIOR), ValidationDocument.read(STORED / "validation.json")
    assert "inertia           0.0004687 kg*m^2" in describe_posterior(posterior.document)
    assert describe_validation(validation).startswith("PASS validation of wheel, model as specified (emulated)")
    assert "Model self-checks passed" in describe_validation(validation)
    validation.verification.step_size["torque"].passed = False
    assert "FAILED: step size for torque" in describe_validation(validation)
    assert validation.posterior_sha256 == sha256_of(WHEEL_POSTERIOR)
    command = twinrig("validate", WHEEL_POSTERIOR, lab.run("commissioning").path, "--json")
    assert command.exit_code == 0, command.output
    assert json.loads(command.stdout)["signals"]["velocity"]["rmse"] < 0.12


@pytest.mark.parametrize("model", [PosteriorDocument, ValidationDocument, TrackDocument, SuggestionDocument])
def test_a_stored_sample_is_written_back_unchanged(model):
    path = STORED / f"{model.KIND}.json"
    assert model.read(path).to_json() == json.loads(path.read_text())
