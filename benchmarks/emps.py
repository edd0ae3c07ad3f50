"""The EMPS benchmark (Janot, Gautier and Brunot, 2019), scored as its authors score it.

    OPENBLAS_NUM_THREADS=1 python -m benchmarks.emps

Every choice is made on the estimation record. The validation record is only scored.
"""

import dataclasses
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from scipy import signal

from twinrig.calibration.dataset import Recording
from twinrig.calibration.estimate import calibrate
from twinrig.calibration.fit.least_squares import DEFAULT_HORIZON_S, extend_horizon, search
from twinrig.calibration.fit.model_selection import default_alternatives
from twinrig.calibration.loaders import read_recordings
from twinrig.calibration.model import Floats, Model
from twinrig.calibration.predictor import CalibratedTwin, load_calibrated_twin
from twinrig.calibration.rollout import Rollouts
from twinrig.calibration.twin_file import CalibrationConfig, load_twin_file
from twinrig.calibration.validation import validate
from twinrig.util.tables import aligned

ROOT = Path(__file__).parents[1]
TWIN_FILE = ROOT / "tests" / "examples" / "emps.twin.yaml"
# The authors' offset is -3.1648 N, on the other side of the equation.
PUBLISHED = {"inertia": 95.1089, "viscous_friction": 203.5034, "coulomb_friction": 20.3935, "offset": 3.1648}
HORIZONS_S = (0.1, 0.5, 2.0, 30.0)  # the last is longer than the record
_DROPPED_ROWS, _DECIMATION, _UNSCORED_ROWS = 49, 10, 20
_FITTED_FRACTION = 0.7


def force_error_percent(parameters: Mapping[str, float], recording: Recording) -> float:
    """Return the relative error of the force that the model needs for the measured motion, filtered and decimated."""
    position = signal.filtfilt(*signal.butter(4, 100, fs=1 / recording.period_s), recording.measured["position"])
    velocity = np.gradient(position, recording.period_s)
    direction, friction = np.sign(velocity), parameters["coulomb_friction"]
    if parameters.get("breakaway_friction"):
        friction += (parameters["breakaway_friction"] - friction) * np.exp(
            -((velocity / parameters["stribeck_velocity"]) ** 2)
        )
    viscous = parameters["viscous_friction"] * (1 + parameters.get("viscous_asymmetry", 0.0) * direction)
    needed = (
        parameters["inertia"] * np.gradient(velocity, recording.period_s) + viscous * velocity + friction * direction
    )
    modelled, applied = _decimated(needed - parameters["offset"]), _decimated(recording.inputs["torque"])
    return float(100 * np.linalg.norm(modelled - applied) / np.linalg.norm(applied))


def _decimated(force: Floats) -> Floats:
    smooth = signal.filtfilt(*signal.cheby1(8, 0.05, 0.8 / _DECIMATION), force[_DROPPED_ROWS:], padlen=24)
    return np.asarray(smooth[::-_DECIMATION])


def open_loop_rmse_mm(
    model: Model, values: Floats, recording: Recording, *, from_rest: bool = True, first_row: int = _UNSCORED_ROWS
) -> float:
    rollouts = Rollouts(model, recording)
    if from_rest:
        rollouts.restarts[0, 1] = 0.0
    errors = rollouts.predict(values[None])["position"][0] - recording.measured["position"]
    return 1e3 * math.sqrt(np.mean(errors[first_row:] ** 2))


def held_out_drifts_mm(model: Model, estimation: Recording) -> dict[tuple[str, float], float]:
    """Fit each friction law and horizon to the start of the record, and return its open-loop RMSE on the rest."""
    start = estimation.first(round(_FITTED_FRACTION * estimation.rows))
    rigid_fit, drifts_mm = search(model, [start], DEFAULT_HORIZON_S), {}
    for form in [
        model,
        *(alternative for alternative in default_alternatives(rigid_fit) if alternative.form != "flexible"),
    ]:
        fit = search(form, [start], DEFAULT_HORIZON_S, rigid_fit.point)
        for horizon_s in HORIZONS_S:
            fit = extend_horizon(fit, horizon_s)
            drift_mm = open_loop_rmse_mm(form, fit.values, estimation, from_rest=False, first_row=start.rows)
            drifts_mm[form.form, horizon_s] = drift_mm
    return drifts_mm


def calibrated(config: CalibrationConfig, data: Recording, folder: Path, form: str, **keys: float) -> CalibratedTwin:
    """Calibrate one model form. `keys` override keys of the twin file."""
    changed = dataclasses.replace(config, keys=config.keys.model_copy(update=keys))
    return load_calibrated_twin(calibrate(changed, [data], folder, form=form).write(folder / "posterior.json"))


def _scores(parameters: Mapping[str, float], model: Model, validation: Recording) -> list[str]:
    values = np.array([parameters[name] for name in model.names])
    drifts_mm = [open_loop_rmse_mm(model, values, validation, from_rest=from_rest) for from_rest in (True, False)]
    return [f"{force_error_percent(parameters, validation):.2f} %", *(f"{drift_mm:.2f} mm" for drift_mm in drifts_mm)]


def figures(data: Path, folder: Path) -> Iterator[str]:
    config = load_twin_file(TWIN_FILE)
    model, paths = config.model, [data / "estimation.csv", data / "validation.csv"]
    estimation, validation = read_recordings(paths, config.reading, model)
    drifts_mm = held_out_drifts_mm(model, estimation)
    yield "Open-loop RMSE on the held-out end of estimation.csv, by form and fitting horizon (imported)"
    forms = dict.fromkeys(form for form, _ in drifts_mm)
    table = [[form, *(f"{drifts_mm[form, horizon_s]:.2f} mm" for horizon_s in HORIZONS_S)] for form in forms]
    yield from aligned([["", *(f"{horizon_s:g} s" for horizon_s in HORIZONS_S)], *table])
    best_form, horizon_s = min(drifts_mm, key=drifts_mm.__getitem__)
    rows = [["published parameters", *_scores(PUBLISHED, model, validation), "", ""]]
    for form, keys in (("given", {}), ("best", {}), (best_form, {"horizon": horizon_s})):
        start_s = time.monotonic()
        stored = calibrated(config, estimation, folder, form, **keys)
        posterior, elapsed_s = stored.posterior.document, time.monotonic() - start_s
        name = f"{posterior.form}, {posterior.diagnostics.fit_horizon_s:g} s"
        state = "converged" if posterior.diagnostics.converged else "NOT CONVERGED"
        yield f"\n{name}: calibrated in {elapsed_s:.0f} s, {state}"
        for parameter, estimate in posterior.parameters.items():
            yield f"  {parameter} {estimate.median:.4g} ({estimate.low:.4g} to {estimate.high:.4g}) {estimate.unit}"
        result = validate(stored, [validation])
        outcome = [f"{result.signals['position'].coverage:.1%}", "pass" if result.passed else "fail"]
        best_fit = {key: value for key, value in posterior.model.parameters.items() if value is not None}
        rows.append([name, *_scores(best_fit, stored.model, validation), *outcome])
    yield "\nOn validation.csv (imported). The best published open-loop RMSE that we know is dynoNet's 2.64 mm."
    header = ["", "force error", "open loop, from rest", "from the measured speed", "95% band coverage", "validation"]
    yield from aligned([header, *rows])


def main() -> int:
    data = Path(os.environ.get("TWINRIG_DATA", ROOT.parent / "shared" / "data")) / "emps"
    if not (data / "estimation.csv").is_file():
        print(f"NOT MEASURED: there is no {data}/estimation.csv. TWINRIG_DATA names the folder that contains emps.")
        return 1
    with tempfile.TemporaryDirectory(prefix="twinrig-emps-") as folder:
        for line in figures(data, Path(folder)):
            print(line, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
