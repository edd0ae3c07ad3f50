"""Validation and verification of a calibrated twin.

Validation compares its predictions with independent data, against the tolerances stored in the posterior.
Verification checks that the model's code solves its equations accurately, whether or not they are the right ones.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.stats import chi2

from twinrig.calibration.dataset import Recording, weakest_source
from twinrig.calibration.display_units import Units, unit_for_display
from twinrig.calibration.fit.covariance import autocorrelation_time, autocovariance
from twinrig.calibration.model import Floats, Model
from twinrig.calibration.predictor import CalibratedTwin, Prediction, Predictor
from twinrig.calibration.rollout import Rollouts
from twinrig.config.units import DisplayUnit, show
from twinrig.loop.axis import Mode
from twinrig.models.plants.rigid import MAX_STEP_S
from twinrig.models.servo import DRIVE_INPUTS
from twinrig.record.analyses.posterior import Tolerances
from twinrig.record.analyses.validation import (
    ClosedFormCheck,
    Extrapolation,
    SignalResult,
    StepSizeCheck,
    ValidationDocument,
    VelocityRegion,
    Verification,
    Whiteness,
)
from twinrig.sdk.fingerprint import differs_from_stored, identify_code
from twinrig.util.errors import FileError

_REGIONS, _WHITENESS_LAGS = 6, 20
_STATISTIC_NAMES = {"rmse": "RMS error", "p99": "99th percentile of the error", "max": "largest error"}
_INTEGRATION_ERROR_FRACTION = 0.25  # of the tolerance
_STEP_CHECK_DURATION_S = 30.0
_CLOSED_FORM_TOLERANCE = 0.01  # relative
_CLOSED_FORM_ROWS = 2000


def validate(twin: CalibratedTwin, recordings: Sequence[Recording], units: Units | None = None) -> ValidationDocument:
    """Validate and verify the twin. Raises FileError for data that cannot be used, such as the calibration data.

    The reasons for a failure are worded in `units`, which by default are the posterior's.
    """
    predictor, posterior, tolerances = twin.predictor, twin.document, twin.document.tolerances
    for recording in recordings:
        twin.check_modes(recording.name, np.unique(recording.inputs["mode"]))
        for fitted in posterior.recordings:
            if recording.shares_samples_with(fitted):
                raise FileError(
                    f"{recording.name}: has the same samples as {fitted.name}, which the posterior was fitted to. "
                    "Validate on independent data."
                )
    signals, traces, reasons = {}, [], []
    for signal, discrepancy in twin.discrepancies.items():
        relevant = [recording for recording in recordings if signal in recording.measured]
        if not relevant:
            reasons.append(f"{signal} has tolerances, but the data has no samples of it")
            continue
        predictions = [predictor.predict(recording, signal) for recording in relevant]
        pooled = Prediction(*map(np.concatenate, zip(*(vars(p).values() for p in predictions), strict=True)))
        free_run = np.concatenate([predictor.predict(recording, signal, math.inf).residuals for recording in relevant])
        signals[signal] = _evaluate(twin, signal, pooled)
        signals[signal].free_run_rmse = _rms(free_run)
        unit = unit_for_display(units or posterior.display_units, signal, signals[signal].unit)
        for recording, prediction in zip(relevant, predictions, strict=True):
            traces.append(prediction.trace(recording.name, signal, discrepancy))
            # Each recording must pass by itself, or a long easy one would hide a short bad one.
            where = f" in {recording.name}" if len(relevant) > 1 else ""
            violations = _violations(_evaluate(twin, signal, prediction), signal, tolerances, unit)
            reasons += [f"{signal}{where}: {violation}" for violation in violations]
    if signals and not any(_standstill_model_fails(twin, recording) for recording in recordings):
        reasons.append(
            "a model that never moves would also meet the tolerances, so this data tests nothing; "
            "give data with more motion, or calibrate with tighter tolerances"
        )
    most_dynamic = max(recordings, key=lambda recording: np.nanstd(recording.motion[:, 1]))
    tightest = {signal: min(limits.values()) for signal, limits in tolerances.signals.items()}
    verification = verify(predictor, most_dynamic, tightest)
    if not verification.passed:
        reasons.append("the model failed its self-checks")
    if not posterior.diagnostics.converged:
        reasons.append("the posterior's sampler had not converged")
    code = identify_code(twin.model.kind, twin.model.spec)
    has_changed = differs_from_stored(posterior.model.to_json(), "code_hash", code)
    return ValidationDocument.create(
        name=posterior.name,
        source=weakest_source(recordings),
        passed=not reasons,
        reasons=reasons,
        warnings=["The model's code has changed since the calibration."] if has_changed else [],
        posterior_sha256=twin.posterior.sha256,
        form=posterior.form,
        tolerances=tolerances,
        signals=signals,
        velocity_unit=twin.model.unit("velocity"),
        torque_unit=twin.model.unit("torque"),
        verification=verification,
        recordings=[recording.info for recording in recordings],
        traces=traces,
    )


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _error_statistics(residuals: Floats) -> dict[str, float]:
    return {"rmse": _rms(residuals), "p99": np.quantile(np.abs(residuals), 0.99), "max": np.abs(residuals).max()}


def _standstill_model_fails(twin: CalibratedTwin, recording: Recording) -> bool:
    """Whether a model that predicts no motion would exceed a tolerance on this recording."""
    return any(
        _error_statistics(recording.standstill_residuals(signal, twin.predictor.horizons_s[signal]))[statistic] > limit
        for signal, limits in twin.document.tolerances.signals.items()
        if signal in recording.measured
        for statistic, limit in limits.items()
    )


def _evaluate(twin: CalibratedTwin, signal: str, prediction: Prediction) -> SignalResult:
    discrepancy, residuals, points = twin.discrepancies[signal], prediction.residuals, prediction.operating_points
    centre, half_width = prediction.band(discrepancy)
    in_band, extrapolated = np.abs(prediction.measured - centre) <= half_width, discrepancy.is_extrapolating(points)
    extrapolated_ranges = {
        name: [values.min(), values.max()]
        for name, values in zip(("velocity", "torque"), points[extrapolated].T, strict=True)
        if len(values)
    }
    velocity = np.nan_to_num(points[:, 0])
    edges = np.linspace(velocity.min(), velocity.max(), _REGIONS + 1)
    region_of = np.searchsorted(edges[1:-1], velocity)
    regions = [
        VelocityRegion.of(
            velocity=edges[n : n + 2],
            share=in_region.mean(),
            rmse=_rms(residuals[in_region]),
            bias=residuals[in_region].mean(),
            coverage=in_band[in_region].mean(),
            extrapolating=extrapolated[in_region].mean(),
        )
        for n in range(_REGIONS)
        if (in_region := region_of == n).any()
    ]
    return SignalResult.of(
        unit=twin.model.unit(signal),
        horizon_s=twin.predictor.horizons_s[signal],
        samples=len(residuals),
        **_error_statistics(residuals),
        bias=residuals.mean(),
        rmse_with_discrepancy=_rms(prediction.measured - centre),
        coverage=in_band.mean(),
        band_half_width=np.median(half_width),
        whiteness=_test_whiteness(np.nan_to_num(residuals)),
        regions=regions,
        extrapolation=Extrapolation.of(share=extrapolated.mean(), **extrapolated_ranges),
    )


def _test_whiteness(residuals: Floats) -> Whiteness:
    """Apply the test of Ljung and Box (1978)."""
    count, lagged = len(residuals), autocovariance(residuals - residuals.mean())
    correlations = lagged[1 : min(_WHITENESS_LAGS, count // 4) + 1] / (lagged[0] or 1.0)
    statistic = count * (count + 2) * np.sum(correlations**2 / (count - np.arange(1, len(correlations) + 1)))
    p_value = chi2.sf(statistic, len(correlations))
    return Whiteness.of(
        autocorrelation=correlations[0],
        independent_samples=count / autocorrelation_time(residuals),
        p_value=p_value,
        is_white=p_value >= 0.01,
    )


def _violations(result: SignalResult, signal: str, tolerances: Tolerances, unit: DisplayUnit) -> Iterator[str]:
    for statistic, limit in tolerances.signals[signal].items():
        if not (value := getattr(result, statistic)) <= limit:  # NaN fails too
            name = _STATISTIC_NAMES[statistic]
            yield f"the {name} is {show(value, unit)}, over the tolerance of {show(limit, unit)}"
    if result.coverage < tolerances.coverage:
        yield f"the 95% band covers {result.coverage:.1%} of the samples, under the {tolerances.coverage:.0%} required"
    if abs(correlation := result.whiteness.autocorrelation) > tolerances.autocorrelation:
        yield f"the residual autocorrelation is {correlation:.2f}, over the tolerance of {tolerances.autocorrelation:g}"
    if (share := result.extrapolation.share) > (allowed := tolerances.extrapolation):
        yield f"{share:.1%} of the samples are outside the calibrated range, over the {allowed:.0%} allowed"


def verify(predictor: Predictor, recording: Recording, tolerances: Mapping[str, float]) -> Verification:
    """Check the numerical accuracy of the model. `tolerances` has the smallest error that matters in each signal."""
    recording = recording.first(round(_STEP_CHECK_DURATION_S / recording.period_s))
    steps = {signal: _check_step_size(predictor, recording, signal, limit) for signal, limit in tolerances.items()}
    closed_forms = list(_check_closed_forms(predictor)) if predictor.model.kind == "rigid" else []
    passed = all(check.passed for check in steps.values()) and all(check.passed for check in closed_forms)
    return Verification(passed=passed, step_size=steps, closed_forms=closed_forms)


def _check_step_size(predictor: Predictor, recording: Recording, signal: str, tolerance: float) -> StepSizeCheck:
    """Refine the integration step, and check that the prediction converges."""
    # The built-in model subdivides each period itself, so refinement must start below its own step.
    built_in = math.ceil(recording.period_s / MAX_STEP_S - 1e-9) if predictor.model.kind == "rigid" else 1
    substeps = [1, 2 * built_in, 4 * built_in, 16 * built_in]
    rollouts = Rollouts(predictor.model, recording, predictor.horizons_s[signal])
    *coarser, finest = (rollouts.predict(predictor.best_fit[None], substeps=count)[signal][0] for count in substeps)
    errors = [_rms(values - finest) for values in coarser]
    is_negligible, limit = errors[0] <= 1e-3 * tolerance, _INTEGRATION_ERROR_FRACTION * tolerance
    return StepSizeCheck.of(
        steps_s=[recording.period_s / max(count, built_in) for count in substeps[:-1]],
        errors=errors,
        order=math.log(errors[0] / errors[2], 4) if min(errors) > 0 else None,
        limit=limit,
        passed=is_negligible or errors[2] < errors[0] <= limit,
    )


def _check_closed_forms(predictor: Predictor) -> Iterator[ClosedFormCheck]:
    """Compare the rigid model with analytical solutions at the best fit, without the terms that have none."""
    model, rows = predictor.model, _CLOSED_FORM_ROWS
    best = model.numbers | dict(zip(model.names, predictor.best_fit, strict=True))
    best |= dict.fromkeys(("gravity_torque", "offset", "breakaway_friction", "viscous_asymmetry", "delay"), 0.0)
    best |= {"gain": 1.0, "end_stop_low": -math.inf, "end_stop_high": math.inf}
    inertia, coulomb = best["inertia"] + best["load_inertia"], best["coulomb_friction"]
    rate = max(best["viscous_friction"] / inertia, 1e-9)
    time_s = np.arange(rows) * min(3 / rate, 2.0) / rows
    rigid = best | {"inertia": inertia, "load_inertia": 0.0}
    exact = -np.expm1(-rate * time_s) / rate
    yield _compare("torque step response", _step_response(model, rigid, coulomb + inertia, time_s), exact)
    if coulomb > 0:
        yield _compare(
            "standstill below Coulomb friction", 1 + _step_response(model, rigid, 0.9 * coulomb, time_s), np.ones(rows)
        )
    if best["load_inertia"]:
        motor, load = best["inertia"], best["load_inertia"]
        resonance_rad_s = math.sqrt(best["stiffness"] * inertia / (motor * load))
        time_s = np.arange(rows) * 2 * math.tau / resonance_rad_s / rows
        lossless = best | dict.fromkeys(("viscous_friction", "coulomb_friction", "damping"), 0.0)
        exact = time_s + load / motor * np.sin(resonance_rad_s * time_s) / resonance_rad_s
        yield _compare("two-mass resonance", _step_response(model, lossless, inertia, time_s), exact)


def _step_response(model: Model, numbers: dict[str, float], torque: float, time_s: Floats) -> Floats:
    """Simulate the velocity from rest under a constant torque."""
    constants = {"enabled": 1.0, "mode": Mode.TORQUE, "torque": torque, "torque_limit": math.inf}
    inputs = {name: np.full(len(time_s), constants.get(name, 0.0), np.float64) for name in DRIVE_INPUTS}
    recording = Recording.of_arrays("", time_s[1], time_s, inputs, {})
    fixed = dataclasses.replace(model, numbers=numbers, priors={})
    return np.asarray(Rollouts(fixed, recording).predict(np.empty((1, 0)))["velocity"][0])


def _compare(name: str, simulated: Floats, exact: Floats) -> ClosedFormCheck:
    error, limit = float(np.abs(simulated - exact).max() / np.abs(exact).max()), _CLOSED_FORM_TOLERANCE
    return ClosedFormCheck.of(name=name, relative_error=error, limit=limit, passed=error <= limit)
