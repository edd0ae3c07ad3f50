"""A rig whose twin is given by a posterior."""

import hashlib
import json
import shutil

import numpy as np
import pytest

from support.calibration import WHEEL_POSTERIOR, edited_posterior
from support.cli import twinrig
from support.lab import ODRIVE, assignments, profile
from twinrig import FileError
from twinrig.calibration.loaders import read_recordings
from twinrig.calibration.predictor import load_calibrated_twin
from twinrig.graph.build import build_graph
from twinrig.graph.emulation.wiring import emulator_settings
from twinrig.schema.posterior import read_posterior
from twinrig.schema.rig import load_rig
from twinrig.schema.scenario import load_cases
from twinrig.sdk.fingerprint import HASH_VERSION

IN_BAND = {"name": "in-band", "follows_twin": "wheel.velocity", "band": "posterior"}
BEST = json.loads(WHEEL_POSTERIOR.read_text())["model"]["parameters"]


def with_posterior(posterior=WHEEL_POSTERIOR, **keys):
    return {"axes.wheel.twin": {"posterior": str(posterior), **keys}}


def rig_with(changes, form=None):
    return load_rig(ODRIVE, form, assignments(changes))


def test_the_twin_takes_the_best_fit_and_keys_that_were_not_fitted():
    rig = rig_with(with_posterior(horizon="50 ms"))
    twin = rig.twins["wheel"]
    assert (twin.inertia, twin.delay) == pytest.approx((BEST["inertia"], BEST["delay"]))
    assert (twin.velocity_gain, twin.horizon) == (0.025, 0.05)
    assert rig.posterior_hash("wheel") == hashlib.sha256(WHEEL_POSTERIOR.read_bytes()).hexdigest()
    assert load_rig(ODRIVE).posterior_hash("wheel") is None
    rig_with(
        with_posterior() | {"axes.wheel.limits.position": ["-1 rad", "1 rad"]}
    )  # position limits need the inertia, for the braking distance


def test_an_emulator_with_its_own_inertia_inherits_no_fitted_values():
    before, after = (emulator_settings(rig, "wheel") for rig in (load_rig(ODRIVE), rig_with(with_posterior())))
    assert before.motor_numbers(0.4) == after.motor_numbers(0.4)
    bare = emulator_settings(rig_with(with_posterior() | {"axes.wheel.emulator": {"inertia": "5e-4 kg*m^2"}}), "wheel")
    assert (bare.inertia, bare.coulomb_friction, bare.velocity_gain) == (5e-4, 0.0, 0.025)
    copy = emulator_settings(rig_with(with_posterior() | {"axes.wheel.emulator": {}}), "wheel")
    assert (copy.inertia, copy.coulomb_friction) == pytest.approx((BEST["inertia"], BEST["coulomb_friction"]))


def widen_draws(content):
    """Spread the draws so widely that parameter uncertainty dominates the band."""
    for name in ("inertia", "coulomb_friction"):
        content["draws"][name] = [BEST[name] + 20 * (value - BEST[name]) for value in content["draws"][name]]


@pytest.mark.parametrize(("edit", "share"), [(dict, 0.1), (widen_draws, 0.3)])
def test_the_band_in_the_tick_matches_the_offline_prediction(lab, edit, share):
    twin = load_calibrated_twin(edited_posterior(lab.folder, edit))
    # No noise, because an offline prediction corrects the first sample's noise and the tick cannot.
    run = lab.run(
        "commissioning", changes=with_posterior(twin.posterior.path) | {"axes.wheel.emulator.encoder_noise": 0}
    )
    (recording,) = read_recordings([run.path], twin.reading, twin.model)
    for signal, discrepancy in twin.discrepancies.items():
        centre, half_width = twin.predictor.predict(recording, signal).band(discrepancy)
        low, high = (run[f"wheel.twin.{signal}_{side}"] for side in ("low", "high"))
        assert (low + high) / 2 == pytest.approx(centre, abs=1e-9)
        assert np.quantile(np.abs((high - low) / 2 / half_width - 1), 0.98) < share
        assert np.mean((low <= run[f"wheel.{signal}"]) & (run[f"wheel.{signal}"] <= high)) > 0.9


def test_a_band_over_a_horizon_restarts_after_it_has_predicted(lab):
    posterior = edited_posterior(lab.folder, lambda content: content["horizons_s"].update(velocity=0.002))
    scenario = lab.scenario(policy=profile("torque", ("0 s", "0.03 N*m")), duration="0.4 s")
    run = lab.run(scenario, changes=with_posterior(posterior) | {"axes.wheel.emulator.inertia": "9e-4 kg*m^2"})
    centre = (run["wheel.twin.velocity_low"] + run["wheel.twin.velocity_high"]) / 2
    assert np.abs(run["wheel.twin.velocity"] - run["wheel.velocity"]).max() > 5
    assert np.abs(centre - run["wheel.velocity"]).max() < 1


def test_representative_draws_match_the_posterior_covariance():
    posterior = read_posterior(WHEEL_POSTERIOR)
    best, draws = [BEST[name] for name in posterior.fitted], posterior.draws(posterior.fitted)
    few = np.array([list(draw.values()) for draw in posterior.representative(8)])
    assert all(row in draws.tolist() for row in few.tolist())
    moments = [(part - best).T @ (part - best) / len(part) for part in (draws, few)]
    assert np.sqrt(np.linalg.eigvals(np.linalg.solve(*moments)).real) == pytest.approx(1, abs=0.25)


def test_the_check_passes_for_the_calibrated_motor_and_fails_for_a_heavier_one(lab):
    scenario = lab.scenario(checks=[IN_BAND])
    heavier = {"axes.wheel.emulator.inertia": "9e-4 kg*m^2"}
    assert lab.run(scenario, changes=with_posterior()).verdict == "pass"
    assert lab.run(scenario, changes=with_posterior() | heavier).verdict == "fail"
    assert lab.run(lab.scenario(checks=[IN_BAND | {"widen": 0.2}]), changes=with_posterior()).verdict == "fail"


def test_on_sim_the_check_is_vacuous(lab):
    run = lab.run(lab.scenario(checks=[IN_BAND]), form="sim", changes=with_posterior())
    assert run.result["checks"][0]["vacuous"]
    assert run.verdict == "invalid"


def test_a_batch_runs_no_draws(lab):
    (scenario,) = load_cases(lab.scenario(checks=[IN_BAND]), [])
    programs = [build_graph(scenario, rig_with(with_posterior(), "sim"), lanes=lanes).program for lanes in (1, 4)]
    assert ["models.plants.prediction.prediction_band" in program.entries() for program in programs] == [True, False]


def test_lint_warns_of_a_posterior_that_cannot_be_trusted(lab):
    def make_untrustworthy(content):
        content["diagnostics"]["converged"], content["model"]["code_hash"] = False, "other"
        content["model"]["hash_version"] = HASH_VERSION

    result = twinrig("lint", lab.rig(changes=with_posterior(edited_posterior(lab.folder, make_untrustworthy))))
    assert result.exit_code == 0
    assert "had not converged" in result.stdout
    assert "twin.posterior was fitted with a different version" in result.stdout


def test_a_run_replays_when_its_posterior_is_gone(lab):
    posterior = shutil.copy(WHEEL_POSTERIOR, lab.folder / "wheel.json")
    run = lab.run(lab.scenario(checks=[IN_BAND]), lab.rig(changes=with_posterior(posterior)))
    posterior.unlink()
    result = twinrig("replay", run.path, "--runs", lab.runs)
    assert result.exit_code == 0, result.output
    identities = json.loads((run.path / "identities.json").read_text())
    assert identities["twins"]["wheel"]["posterior"] == read_posterior(WHEEL_POSTERIOR).sha256


@pytest.mark.parametrize(
    ("edit", "keys", "pattern"),
    [
        (dict, {"inertia": "1 kg*m^2"}, "twin.inertia was fitted, so the posterior gives it. Delete inertia"),
        (dict, {"kind": "./fan.py:fan"}, "twin.kind is ./fan.py:fan, but .* rigid"),
        (dict, {"horizn": "1 s"}, "twin.horizn is not a known key. Did you mean horizon"),
        (dict, {"posterior": "gone.json"}, "twin.posterior is gone.json, but there is no file"),
        (lambda c: c["model"].update(motion="linear"), {}, "twin.posterior describes linear motion"),
        (lambda c: c.pop("draws"), {}, "twin.posterior cannot be used. .*edited.json: is damaged at draws"),
    ],
)
def test_an_incompatible_posterior_is_refused(tmp_path, edit, keys, pattern):
    with pytest.raises(FileError, match=pattern):
        rig_with({"axes.wheel.twin": {"posterior": str(edited_posterior(tmp_path, edit))} | keys})


@pytest.mark.parametrize(
    ("check", "changes", "pattern"),
    [
        (IN_BAND, {}, "band is posterior, but the rig's twin has no posterior"),
        (IN_BAND | {"follows_twin": "wheel.position"}, with_posterior(), "no posterior fitted to wheel.position"),
        (IN_BAND | {"twin": "ahead"}, with_posterior(), "twin cannot be used with `band: posterior`"),
        (IN_BAND | {"band": "1 rad/s", "widen": 2}, with_posterior(), "widen can be used only with `band: posterior`"),
    ],
)
def test_a_check_without_a_band_is_refused(lab, check, changes, pattern):
    with pytest.raises(FileError, match=pattern):
        lab.prepare(lab.scenario(checks=[check]), changes=changes)
