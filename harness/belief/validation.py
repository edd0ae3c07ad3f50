"""Holds a posterior against data that it was not fitted to, by the tolerances that were sealed in it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import chi2

from twinrig.belief.belief import Prediction, StoredBelief
from twinrig.belief.discrepancy import Discrepancy
from twinrig.belief.model import Floats
from twinrig.belief.recording import Recording, weakest_source
from twinrig.belief.scatter import autocovariance, correlation_rows
from twinrig.belief.verification import verify
from twinrig.files.errors import FileError
from twinrig.files.identity import differs_from_stored, identify_code
from twinrig.files.stored import stamped
from twinrig.files.units import show

_REGIONS, _LAGS = 6, 20
_STATISTICS = {"rmse": "RMS error", "p99": "99th percentile of the error", "max": "largest error"}


def validate(stored: StoredBelief, recordings: Sequence[Recording]) -> dict[str, Any]:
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


def _rejects_stillness(stored: StoredBelief, recording: Recording) -> bool:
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
