"""Calibration from emulated runs, of a user's own model, and with alternative model forms."""

import json
import shutil

import numpy as np
import pytest
from scipy.signal import lsim

from support import known_twins
from support.calibration import WHEEL_TWIN, calibrated, medians, recordings, validated
from support.cli import twinrig
from support.evidence import edit_events, edit_json, relabel_as_hardware
from support.lab import ODRIVE, on_wheel, profile
from support.pages import Page
from twinrig import FileError
from twinrig.calibration.estimate import prepare_inputs
from twinrig.calibration.fit.least_squares import search
from twinrig.calibration.fit.model_selection import compare_forms
from twinrig.calibration.twin_file import load_twin_file
from twinrig.graph.emulation.wiring import emulator_settings
from twinrig.record.analyses.posterior import PosteriorDocument
from twinrig.schema.rig import load_rig

FAN = """
import twinrig
from air import drag_of
from twinrig.models.servo import MOTION


@twinrig.twin(parameters={"inertia": "kg*m^2", "drag": "N*m*s^2/rad^2"}, reads={"torque": "N*m"}, writes=MOTION)
def fan(drive, shaft, model, state, clock):
    shaft.torque = drive.torque
    shaft.velocity += (shaft.torque - drag_of(model.drag, shaft.velocity)) / model.inertia * clock.dt_s
    shaft.position += shaft.velocity * clock.dt_s
"""
FAN_PRIORS = {"inertia": (1e-4, 1e-3, "kg*m^2"), "drag": (0, 1e-3, "N*m*s^2/rad^2")}
TORQUE_STEPS = profile(
    "torque",
    ("0 s", "0.04 N*m"),
    ("0.5 s", "0.04 N*m"),
    ("0.6 s", "-0.04 N*m"),
    ("1.2 s", "-0.04 N*m"),
    ("1.3 s", "0 N*m"),
)


@pytest.mark.slow
@pytest.mark.parametrize("rig", [ODRIVE, "emulated-vesc"])
def test_an_emulators_parameters_are_recovered_from_its_feedback(lab, rig):
    twin = lab.write("wheel.twin.yaml", WHEEL_TWIN.read_text() + "rivals: {}\n")
    fitted, true_values = calibrated(twin, lab.run("identify", rig).path), emulator_settings(load_rig(rig), "wheel")
    assert fitted.document.source == "emulated"
    for name, share in (("inertia", 0.04), ("viscous_friction", 0.1), ("coulomb_friction", 0.06)):
        assert medians(fitted)[name] == pytest.approx(getattr(true_values, name), rel=share)
    other, with_posterior = lab.scenario(policy=TORQUE_STEPS, duration="2 s"), {"posterior": str(fitted.posterior.path)}
    before, after = (lab.run(other, rig, changes=changes) for changes in ({}, {"axes.wheel.twin": with_posterior}))
    assert after["wheel.velocity"].tolist() == before["wheel.velocity"].tolist()  # the emulated plant is unchanged
    errors = [run.result["residuals"]["wheel.velocity"]["rmse"] for run in (before, after)]
    assert errors[1] <= errors[0] / 2
    assert validated(fitted, lab.run("commissioning", rig).path).passed


def fan_speeds(torque):
    speed, history = 0.0, []
    for applied in torque.tolist():
        history.append(speed)
        for _ in range(10):
            speed += (applied - 1e-4 * speed * abs(speed)) / 4e-4 * known_twins.PERIOD_S / 10
    return np.array(history)


@pytest.mark.slow
def test_a_users_own_model_is_fitted_and_stored_with_a_run(lab):
    (lab.folder / "models").mkdir()
    lab.write("models/fan.py", FAN)
    lab.write("models/air.py", "def drag_of(drag, speed):\n    return drag * speed * abs(speed)\n")
    twin = lab.write("fan.twin.yaml", known_twins.twin_text(FAN_PRIORS, "model: {kind: ./models/fan.py:fan}\n"))
    rng = np.random.default_rng(0)
    torque = known_twins.steps_of_torque(rng)
    log = known_twins.write_log(lab.folder / "fan.csv", torque, fan_speeds(torque) + rng.normal(0, 0.1, len(torque)))
    fitted = calibrated(twin, log, out=lab.folder / "results" / "fan.json")
    assert medians(fitted) == pytest.approx({"inertia": 4e-4, "drag": 1e-4}, rel=0.03)

    rig = lab.rig(changes={"axes.wheel.twin": {"posterior": "results/fan.json"}})
    run = lab.run(
        lab.scenario(policy=TORQUE_STEPS | {"points": TORQUE_STEPS["points"][:2]}, duration="0.5 s"), rig, "sim"
    )
    assert run["wheel.velocity"] == pytest.approx(20 * np.tanh(5 * run["time"]), abs=0.4)
    assert (run["wheel.twin.velocity_low"] < run["wheel.twin.velocity_high"]).all()
    for folder in ("models", "results"):
        shutil.rmtree(lab.folder / folder)
    result = twinrig("replay", run.path, "--runs", lab.runs)
    assert result.exit_code == 0, result.output


def flexible_speeds(torque, motor=3e-4, load=3e-4, stiffness=0.5, damping=5e-4, viscous=8e-4):
    """Simulate a two-mass system, whose states are the two velocities and the shaft twist."""
    rates = [
        np.array([-viscous - damping, damping, -stiffness]) / motor,
        np.array([damping, -damping, stiffness]) / load,
        [1, -1, 0],
    ]
    time_s = np.arange(len(torque)) * known_twins.PERIOD_S
    return lsim((rates, [[1 / motor], [0], [0]], [[1, 0, 0]], [[0]]), torque, time_s, interp=False)[1]


@pytest.mark.slow
def test_the_flexible_form_is_selected_only_for_a_flexible_load(lab):
    priors = {"inertia": (1e-4, 1e-3, "kg*m^2"), "viscous_friction": (0, 2e-3, "N*m*s/rad")}
    twin, rng = lab.write("load.twin.yaml", known_twins.twin_text(priors)), np.random.default_rng(0)
    torque = known_twins.steps_of_torque(rng)
    noise = rng.normal(0, 0.05, len(torque))
    flexible = known_twins.write_log(lab.folder / "flexible.csv", torque, flexible_speeds(torque) + noise)
    rigid = known_twins.write_log(lab.folder / "rigid.csv", torque, known_twins.speeds(torque, 6e-4, 8e-4, 0.0) + noise)
    fitted = calibrated(twin, flexible, form="best")
    assert fitted.document.form == "flexible"
    expected = {"inertia": 3e-4, "load_inertia": 3e-4, "stiffness": 0.5}
    assert {name: medians(fitted)[name] for name in expected} == pytest.approx(expected, rel=0.05)
    assert calibrated(twin, rigid, form="best").document.form == "given"


def test_a_resaved_copy_does_not_count_twice(lab):
    rng = np.random.default_rng(0)
    log = known_twins.noisy_log(lab.folder / "log.csv", rng, known_twins.draw_truth(rng))
    copy = lab.write("copy.csv", log.read_text().replace(",", ";"))
    cut = lab.write("cut.csv", "\n".join(log.read_text().splitlines()[:900]))
    twin = lab.write("known.twin.yaml", known_twins.twin_text())
    inputs = prepare_inputs(load_twin_file(twin), recordings(twin, log, copy, cut))
    assert [recording.name for recording in inputs.recordings] == ["log.csv", "cut.csv"]
    assert "copy.csv has the same samples as log.csv" in inputs.warnings[0]
    assert "cut.csv repeats samples of log.csv" in inputs.warnings[1]


def test_unspecified_drive_parameters_come_from_the_runs_rig(lab):
    priors = {name: prior for name, prior in known_twins.PRIORS.items() if name != "delay"}
    twin = lab.write("bare.twin.yaml", known_twins.twin_text(priors, "rivals: {}\n"))
    run = lab.run("commissioning", "sim", None, changes={"axes.wheel.twin.viscous_friction": "3e-4 N*m*s/rad"})
    fitted = calibrated(twin, run.path)
    assert medians(fitted) == pytest.approx({"inertia": 4e-4, "viscous_friction": 3e-4, "coulomb_friction": 0.01})
    assert "velocity_gain 0.025 N*m*s/rad" in fitted.document.warnings[0]
    other = lab.run("identify", "sim", None, changes={"axes.wheel.twin.viscous_friction": "3e-4 N*m*s/rad"})
    assert validated(fitted, other.path).reasons == []  # although the residuals are only rounding errors

    retuned = lab.run("commissioning", "sim", None, changes={"axes.wheel.twin.velocity_gain": "0.03 N*m*s/rad"})
    with pytest.raises(FileError, match=r"model\.velocity_gain is missing"):
        calibrated(twin, run.path, retuned.path)


def gains_of(lab, run):
    twin = lab.write("bare.twin.yaml", known_twins.twin_text())
    model = prepare_inputs(load_twin_file(twin), recordings(twin, run.path)).config.model
    return [model.numbers[gain] for gain in ("velocity_gain", "velocity_integrator_gain")]


NO_GAINS = {"axes.wheel.twin": {"inertia": "4e-4 kg*m^2"}, "axes.wheel.emulator": {"inertia": "5e-4 kg*m^2"}}


@pytest.mark.parametrize(("form", "inertia"), [("lockstep", 5e-4), ("sim", 4e-4)])
def test_default_gains_are_those_that_the_runs_drive_had(lab, form, inertia):
    assert gains_of(lab, lab.run(rig=lab.rig(changes=NO_GAINS), form=form)) == pytest.approx(
        [60 * inertia, 120 * inertia]
    )


def test_a_real_drives_gains_come_only_from_its_recorded_parameters(lab):
    run = lab.run(changes=NO_GAINS)
    relabel_as_hardware(run.path)
    with pytest.raises(FileError, match=r"`model: \{velocity_gain: VALUE N\*m\*s/rad, velocity_integrator_gain: "):
        gains_of(lab, run)
    values = {"axis0.controller.config.vel_gain": "0.16", "axis0.controller.config.vel_integrator_gain": "0.32"}
    edit_events(run.path, lambda events: events.insert(1, {"kind": "parameters", "axis": "wheel", "values": values}))
    assert gains_of(lab, run) == pytest.approx([0.16 / (2 * np.pi), 0.32 / (2 * np.pi)])


@pytest.mark.slow
def test_a_moteus_has_the_gains_that_its_rig_sets_and_not_its_emulated_motors(lab):
    assert gains_of(lab, lab.run(rig="emulated-moteus", changes=NO_GAINS)) == pytest.approx([0.025, 0.5])
    with pytest.raises(FileError, match=r"model\.velocity_gain is missing"):
        gains_of(lab, lab.run(rig="emulated-moteus", changes=NO_GAINS | on_wheel(kp=None, kd=None)))


def test_in_closed_loop_the_held_out_error_is_near_the_fits(lab):
    twin = lab.write("wheel.twin.yaml", WHEEL_TWIN.read_text())
    model, data = load_twin_file(twin).model, recordings(twin, lab.run("identify", "sim", None).path)
    fit = search(model, data, 0.1)
    (score,) = compare_forms([model], data, 0.1, lambda _: None)
    assert score.held_out_rmse["velocity"] < 2 * fit.rms_residuals(fit.point[None])["velocity"][0]


@pytest.mark.parametrize(("delay", "at_bounds"), [(0.0, ["delay"]), (0.006, [])])
def test_an_estimate_at_a_bound_of_its_prior_is_named(lab, delay, at_bounds):
    true_values = {"inertia": 5e-4, "viscous_friction": 6e-4, "coulomb_friction": 0.008, "delay": delay}
    log = known_twins.noisy_log(lab.folder / "log.csv", np.random.default_rng(0), true_values, 0.1)
    text = known_twins.twin_text(known_twins.PRIORS | {"delay": (0, 20, "ms")}, "rivals: {}\n")
    summary = twinrig("calibrate", lab.write("known.twin.yaml", text), log, "--out", lab.folder / "p.json").stdout
    posterior = PosteriorDocument.read(lab.folder / "p.json")
    assert posterior.at_bounds == [warning.split()[0] for warning in posterior.warnings] == at_bounds
    assert ("WARNING" in summary) == ("at a bound" in Page.read(lab.folder / "p.html").words) == bool(at_bounds)


@pytest.mark.slow
def test_a_poor_fit_gives_a_warning_and_fails_validation(lab):
    rng, logs = np.random.default_rng(0), []
    for name in ("fitted.csv", "other.csv"):
        torque = known_twins.steps_of_torque(rng, 1200)
        logs.append(known_twins.write_log(lab.folder / name, -torque, known_twins.speeds(torque, 5e-4, 6e-4, 0.008)))
    fitted = calibrated(lab.write("known.twin.yaml", known_twins.twin_text(more="rivals: {}\n")), logs[0])
    assert "never moves" in fitted.document.warnings[0]
    assert any("never moves" in reason for reason in validated(fitted, logs[1]).reasons)


def test_the_command_does_not_overwrite_data_and_suggests_a_form(lab):
    rng = np.random.default_rng(0)
    log = known_twins.noisy_log(lab.folder / "log.csv", rng, known_twins.draw_truth(rng))
    twin, before = lab.write("known.twin.yaml", known_twins.twin_text()), log.read_bytes()
    result = twinrig("calibrate", twin, log, "--out", log, "--json")
    assert result.exit_code == 2
    assert "not a posterior" in json.loads(result.stdout)["error"]
    assert log.read_bytes() == before
    result = twinrig("calibrate", twin, log, "--out", lab.folder / "p.json", "--form", "flexibel")
    assert result.exit_code == 2
    assert "Did you mean flexible?" in result.output


def test_results_are_shown_in_the_users_units_and_stored_in_si(lab):
    true_values = {"inertia": 5e-4, "viscous_friction": 6e-4, "coulomb_friction": 0.008, "delay": 0.006}
    log, other = (
        known_twins.noisy_log(lab.folder / f"log{seed}.csv", np.random.default_rng(seed), true_values, 0.1)
        for seed in (0, 1)
    )
    priors = known_twins.PRIORS | {"delay": (2, 20, "ms")}
    more = "rivals: {}\ntolerances: {velocity: {rmse: 3 rpm}}\n"
    twin, out = lab.write("known.twin.yaml", known_twins.twin_text(priors, more)), lab.folder / "posterior.json"

    summary = twinrig("calibrate", twin, log, "--out", out).stdout
    posterior = PosteriorDocument.read(out)
    delay, velocity = posterior.parameters["delay"], posterior.fit["velocity"]
    assert (delay.unit, delay.median, velocity.unit) == ("s", pytest.approx(0.006, rel=0.1), "rad/s")
    for text in (summary, out.with_suffix(".html").read_text()):
        assert f"{1e3 * delay.median:.4g} ms" in text
        assert f"{velocity.rmse * 30 / np.pi:.4g} rpm" in text

    worn_values = true_values | {"coulomb_friction": 0.012}
    worn = known_twins.noisy_log(lab.folder / "worn.csv", np.random.default_rng(2), worn_values, 0.1)
    summary = twinrig("validate", out, worn).stdout
    assert "over the tolerance of 3 rpm" in summary and "rad/s" not in summary
    assert " ms " in twinrig("track", out, other).stdout
    suggest = ("suggest", out, "--rig", "sim", "--duration", "1 s", "--out", lab.folder / "next.scenario.yaml")
    assert " ms " in twinrig(*suggest).stdout

    in_degrees = lab.write("degrees.twin.yaml", twin.read_text().replace("3 rpm", "18 deg/s"))
    assert "rmse 18 deg/s" in twinrig("validate", out, other, "--twin", in_degrees).stdout
    edit_json(out, lambda content: content.pop("display_units"))
    table = np.loadtxt(other, delimiter=",", skiprows=1) * [1, 1, 30 / np.pi]
    np.savetxt(other, table, "%.9g", ",", header="time [s],torque [N*m],speed [rpm]", comments="")
    assert "rmse 3 rpm" in twinrig("validate", out, other).stdout  # the unit of the log's column
