"""Holds a posterior against data that it was not fitted to, by the tolerances that were sealed in it.

Whether a model's code solves its equations. That is another question than whether they are the right ones.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import chi2

from twinrig.calibration.dataset import Recording, weakest_source
from twinrig.calibration.fit.covariance import autocovariance, correlation_rows
from twinrig.calibration.fit.discrepancy import Discrepancy
from twinrig.calibration.model import Floats, Model
from twinrig.calibration.predictor import CalibratedTwin, Prediction, Predictor
from twinrig.calibration.rollout import Rollouts
from twinrig.config.units import show
from twinrig.loop.axis import Mode
from twinrig.models.plants.rigid import MAX_STEP_S
from twinrig.models.servo import DRIVE_INPUTS
from twinrig.sdk.fingerprint import differs_from_stored, identify_code
from twinrig.util.documents import stamped
from twinrig.util.errors import FileError

_ERROR_SHARE = 0.25  # of the tolerance, that the step's size may use up
_CLOSED_FORM_SHARE = 0.01
_LONGEST_S = 30.0
_ROWS = 2000

_REGIONS, _LAGS = 6, 20
_STATISTICS = {"rmse": "RMS error", "p99": "99th percentile of the error", "max": "largest error"}


def verify(belief: Predictor, recording: Recording, scales: Mapping[str, float]) -> dict[str, Any]:
    """`scales` has, for each signal, an error that would matter."""
    recording = recording.first(round(_LONGEST_S / recording.period_s))
    steps = {signal: _refine(belief, recording, signal, scale) for signal, scale in scales.items()}
    closed = list(_closed_forms(belief)) if belief.model.kind == "rigid" else []
    passed = all(item["passed"] for item in (*steps.values(), *closed))
    return {"passed": passed, "step_size": steps, "closed_forms": closed}


def _refine(belief: Predictor, recording: Recording, signal: str, scale: float) -> dict[str, Any]:
    """The shipped model takes short steps of its own, so refining starts below those."""
    own = math.ceil(recording.period_s / MAX_STEP_S - 1e-9) if belief.model.kind == "rigid" else 1
    rollouts, divisions = Rollouts(belief.model, recording, belief.horizons_s[signal]), [1, 2 * own, 4 * own, 16 * own]
    *coarser, finest = (rollouts.predict(belief.best[None], divisions=count)[signal][0] for count in divisions)
    errors = [float(np.sqrt(np.mean((values - finest) ** 2))) for values in coarser]
    is_exact, limit = errors[0] <= 1e-3 * scale, _ERROR_SHARE * scale
    return {
        "steps_s": [recording.period_s / max(count, own) for count in divisions[:-1]],
        "errors": errors,
        "order": math.log(errors[0] / errors[2], 4) if min(errors) > 0 else None,
        "limit": limit,
        "passed": bool(is_exact or errors[2] < errors[0] <= limit),
    }


def _closed_forms(belief: Predictor) -> Iterator[dict[str, Any]]:
    """At the fitted numbers, with the terms that have no closed form left out."""
    model = belief.model
    best = model.numbers | dict(zip(model.names, belief.best, strict=True))
    best |= dict.fromkeys(("gravity_torque", "offset", "breakaway_friction", "viscous_asymmetry", "delay"), 0.0)
    best |= {"gain": 1.0, "end_stop_low": -math.inf, "end_stop_high": math.inf}
    inertia, dry = best["inertia"] + best["load_inertia"], best["coulomb_friction"]
    rate = max(best["viscous_friction"] / inertia, 1e-9)
    time_s = np.arange(_ROWS) * min(3 / rate, 2.0) / _ROWS
    rigid = best | {"inertia": inertia, "load_inertia": 0.0}
    exact = -np.expm1(-rate * time_s) / rate
    yield _compared("spin-up against friction", _pushed(model, rigid, dry + inertia, time_s), exact)
    if dry > 0:
        yield _compared("dry friction holds", 1 + _pushed(model, rigid, 0.9 * dry, time_s), np.ones(_ROWS))
    if best["load_inertia"]:
        first, second = best["inertia"], best["load_inertia"]
        frequency = math.sqrt(best["stiffness"] * inertia / (first * second))
        time_s = np.arange(_ROWS) * 2 * math.tau / frequency / _ROWS
        lossless = best | dict.fromkeys(("viscous_friction", "coulomb_friction", "damping"), 0.0)
        exact = time_s + second / first * np.sin(frequency * time_s) / frequency
        yield _compared("two masses ring", _pushed(model, lossless, inertia, time_s), exact)


def _pushed(model: Model, numbers: dict[str, float], torque: float, time_s: Floats) -> Floats:
    """The velocity from rest, under a steady torque."""
    given = {"enabled": 1.0, "mode": Mode.TORQUE, "torque": torque, "torque_limit": math.inf}
    inputs = {name: np.full(len(time_s), given.get(name, 0.0), np.float64) for name in DRIVE_INPUTS}
    recording = Recording.of_arrays("", time_s[1], time_s, inputs, {})
    fixed = dataclasses.replace(model, numbers=numbers, priors={})
    return np.asarray(Rollouts(fixed, recording).predict(np.empty((1, 0)))["velocity"][0])


def _compared(name: str, found: Floats, exact: Floats) -> dict[str, Any]:
    error = float(np.abs(found - exact).max() / np.abs(exact).max())
    return {"name": name, "relative_error": error, "limit": _CLOSED_FORM_SHARE, "passed": error <= _CLOSED_FORM_SHARE}


def validate(stored: CalibratedTwin, recordings: Sequence[Recording]) -> dict[str, Any]:
    """Raises FileError."""
    belief, content, tolerances = stored.belief, stored.content, stored.content["tolerances"]
    for recording in recordings:
        stored.check_modes(recording.name, np.unique(recording.inputs["mode"]))
        for fitted in content["data"]:
            if recording.shares_samples_with(fitted):
                raise FileError(
                    f"{recording.name}: holds the same samples as {fitted['name']}, which the posterior was fitted to. "
                    "Validate on another manoeuvre."
                )
    signals, traces, reasons = {}, [], []
    for signal, discrepancy in stored.discrepancies.items():
        having = [recording for recording in recordings if signal in recording.measured]
        if not having:
            reasons.append(f"{signal} has tolerances, and the data has no samples of it")
            continue
        predictions = [belief.predict(recording, signal) for recording in having]
        whole = Prediction(*map(np.concatenate, zip(*(vars(p).values() for p in predictions), strict=True)))
        free = np.concatenate([belief.predict(recording, signal, math.inf).errors for recording in having])
        signals[signal] = {"unit": belief.model.unit(signal), "horizon_s": belief.horizons_s[signal]}
        signals[signal] |= _measure(whole, discrepancy) | {"free_run_rmse": _rms(free)}
        for recording, prediction in zip(having, predictions, strict=True):
            traces.append({"data": recording.name, "signal": signal, **prediction.trace(discrepancy)})
            # Each by itself, or a long easy record would hide a short bad one.
            name = f" in {recording.name}" if len(having) > 1 else ""
            found = _measure(prediction, discrepancy) | {"unit": belief.model.unit(signal)}
            reasons += [f"{signal}{name}: {breach}" for breach in _breaches(found, signal, tolerances)]
    scales = {signal: min(limits.values()) for signal, limits in tolerances["signals"].items()}
    if signals and not any(_rejects_stillness(stored, recording) for recording in recordings):
        reasons.append(
            "a twin that never moves would meet the tolerances too, so this tests nothing; "
            "give livelier data, or calibrate with tighter tolerances"
        )
    liveliest = max(recordings, key=lambda recording: np.nanstd(recording.motion[:, 1]))
    verification = verify(belief, liveliest, scales)
    reasons += [] if verification["passed"] else ["the model's code fails its verification"]
    reasons += [] if content["diagnostics"]["converged"] else ["the posterior's sampler had not converged"]
    changed = differs_from_stored(content["model"], "code_hash", identify_code(belief.model.kind, belief.model.design))
    result = {
        "name": content["name"],
        "source": weakest_source(list(recordings)),
        "passed": not reasons,
        "reasons": reasons,
        "warnings": ["The model's code has changed since the calibration."] if changed else [],
        "posterior_sha256": stored.posterior.sha256,
        "form": content["form"],
        "tolerances": tolerances,
        "signals": signals,
        "velocity_unit": belief.model.unit("velocity"),
        "torque_unit": belief.model.unit("torque"),
        "verification": verification,
        "data": [recording.described() for recording in recordings],
        "traces": traces,
    }
    return stamped("validation", result)


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _sizes(errors: Floats) -> dict[str, float]:
    return {"rmse": _rms(errors), "p99": np.quantile(np.abs(errors), 0.99), "max": np.abs(errors).max()}


def _rejects_stillness(stored: CalibratedTwin, recording: Recording) -> bool:
    return any(
        _sizes(recording.still_errors(signal, stored.belief.horizons_s[signal]))[statistic] > limit
        for signal, limits in stored.content["tolerances"]["signals"].items()
        if signal in recording.measured
        for statistic, limit in limits.items()
    )


def _measure(prediction: Prediction, discrepancy: Discrepancy) -> dict[str, Any]:
    errors, (middle, half) = prediction.errors, prediction.band(discrepancy)
    is_inside, is_beyond = np.abs(prediction.measured - middle) <= half, discrepancy.is_extrapolating(prediction.places)
    beyond = prediction.places[is_beyond]
    velocity = np.nan_to_num(prediction.places[:, 0])
    edges = np.linspace(velocity.min(), velocity.max(), _REGIONS + 1)
    region_of = np.searchsorted(edges[1:-1], velocity)
    return {
        "samples": len(errors),
        **_sizes(errors),
        "bias": errors.mean(),
        "rmse_with_discrepancy": _rms(prediction.measured - middle),
        "coverage": is_inside.mean(),
        "band": np.median(half),
        "whiteness": _whiteness(np.nan_to_num(errors)),
        "regions": [
            {"velocity": edges[n : n + 2], "share": own.mean(), "rmse": _rms(errors[own]), "bias": errors[own].mean()}
            | {"coverage": is_inside[own].mean(), "extrapolating": is_beyond[own].mean()}
            for n in range(_REGIONS)
            if (own := region_of == n).any()
        ],
        "extrapolation": {"share": is_beyond.mean()}
        | {
            name: [own.min(), own.max()] for name, own in zip(("velocity", "torque"), beyond.T, strict=True) if len(own)
        },
    }


def _whiteness(errors: Floats) -> dict[str, Any]:
    """By the test of Ljung and Box (1978)."""
    count, lagged = len(errors), autocovariance(errors - errors.mean())
    correlations = lagged[1 : min(_LAGS, count // 4) + 1] / (lagged[0] or 1.0)
    statistic = count * (count + 2) * np.sum(correlations**2 / (count - np.arange(1, len(correlations) + 1)))
    chance = chi2.sf(statistic, len(correlations))
    return {
        "autocorrelation": correlations[0],
        "independent_samples": count / correlation_rows(errors),
        "p_value": chance,
        "is_white": bool(chance >= 0.01),
    }


def _breaches(found: Mapping[str, Any], signal: str, tolerances: Mapping[str, Any]) -> Iterator[str]:
    for statistic, limit in tolerances["signals"][signal].items():
        if not found[statistic] <= limit:
            values = (show(value, found["unit"]) for value in (found[statistic], limit))
            yield "the {} is {}, over the tolerance of {}".format(_STATISTICS[statistic], *values)
    if found["coverage"] < (least := tolerances["coverage"]):
        yield f"the 95% band holds {found['coverage']:.1%} of the samples, under the {least:.0%} required"
    if abs(correlation := found["whiteness"]["autocorrelation"]) > (most := tolerances["autocorrelation"]):
        yield f"the errors' autocorrelation is {correlation:.2f}, over the tolerance of {most:g}"
    if (share := found["extrapolation"]["share"]) > (most := tolerances["extrapolation"]):
        yield f"{share:.1%} of the samples lie beyond the fitted data, over the {most:.0%} allowed"
