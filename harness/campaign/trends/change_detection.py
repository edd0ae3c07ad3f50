"""Detects steps and drifts in a series with one value per night, allowing for autocorrelated noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
# The significance level of one test. It is so small because hundreds of series are tested every night.
_ALPHA = 1e-5
MIN_NIGHTS, _MAX_NIGHTS = 9, 60  # a shorter series is monotonic by chance with a probability above _ALPHA
_DRIFT_WINDOWS = (MIN_NIGHTS, 14, 20, 30, 45, _MAX_NIGHTS)
_MIN_BEFORE_STEP, _MIN_AFTER_STEP, _LOCAL_NIGHTS = 3, 2, 20
_MIN_STEADY_NIGHTS = 6  # before a steep ramp, to estimate the noise
_RELATIVE_TOLERANCE = 1e-9
_OUTLIER_SIGMAS = 5.0
# Without these bounds a smooth curve, whose residuals are strongly autocorrelated, would never be significant.
_MAX_AUTOCORRELATION, _MIN_DEGREES_OF_FREEDOM = 0.8, 5
_STEP_DEVIANCE_PENALTY = 4.0  # by which a step must fit better than a ramp, unless it is at a firmware change


@dataclass(frozen=True)
class Step:
    at: int  # the index of the first value at the new level
    before: float
    after: float


@dataclass(frozen=True)
class Drift:
    nights: int
    level: float  # of the fitted line, in the last night
    slope: float  # per night
    slope_interval: tuple[float, float]  # 95%


def detect_changes(values: Sequence[float], firmware_changes: Sequence[int] = ()) -> tuple[Step | None, Drift | None]:
    """Return the last step, and the drift since then. `firmware_changes` has the first index of each new firmware."""
    start = max(len(values) - _MAX_NIGHTS, 0)
    series = np.array(values, np.float64)
    if _is_constant(series[start:]):
        return None, None
    series[start:] = _replace_outliers(series[start:])
    last_step = None
    while step := _find_step(series, start, firmware_changes):
        last_step, start = step, step.at
    ramp, at = _find_steep_ramp(series[start:]), len(series) - _MIN_AFTER_STEP
    if ramp and at in firmware_changes:  # two values fit a ramp or a step, and the new firmware suggests a step
        return Step(at, float(np.median(series[start:at][-_LOCAL_NIGHTS:])), float(np.median(series[at:]))), None
    return last_step, ramp or _find_drift(series[start:])


def _is_constant(values: Floats) -> bool:
    return bool(np.ptp(values) <= _RELATIVE_TOLERANCE * np.abs(values).max())


def _replace_outliers(values: Floats) -> Floats:
    """Apply a Hampel filter. Its median of five values preserves steps and ramps."""
    if len(values) < MIN_NIGHTS:
        return values
    medians = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(values, 2, "edge"), 5), axis=1)
    sigma = np.median(np.abs(np.diff(values)))  # close to the standard deviation, for normal noise
    return np.where(np.abs(values - medians) > _OUTLIER_SIGMAS * sigma, medians, values)


def _find_step(values: Floats, start: int, firmware_changes: Sequence[int]) -> Step | None:
    """Find a step after `start`. Several steps resemble a ramp, so recent firmware changes get shorter windows too."""
    changes, end = [at for at in firmware_changes if at > start], len(values)
    for first in dict.fromkeys([start, max(start, end - _LOCAL_NIGHTS), *changes[-3:-1]]):
        if step := _fit_step(values[first:], [at - first for at in changes], anywhere=first == start):
            return Step(first + step.at, step.before, step.after)
    return None


def _fit_step(values: Floats, changes: Sequence[int], anywhere: bool) -> Step | None:
    """Return the best step, if it is significant and fits better than any flat line that turns into a ramp."""
    count = len(values)
    allowed = range(_MIN_BEFORE_STEP, count - _MIN_AFTER_STEP + 1)
    candidates = np.array([at for at in allowed if anywhere or at in changes])
    if not len(candidates) or _is_constant(values):
        return None
    errors = _residual_sums_of_squares(values, (np.arange(count) >= candidates[:, None]).astype(np.float64))
    penalised = errors * np.where(np.isin(candidates, changes), 1.0, math.exp(_STEP_DEVIANCE_PENALTY / count))
    best = int(np.argmin(penalised))
    if penalised[best] >= _residual_sums_of_squares(values, _ramps(count)).min():
        return None
    at = int(candidates[best])
    before, after = values[:at], values[at:]
    residuals = np.concatenate([before - before.mean(), after - after.mean()])
    comparisons = 1 if at in changes and len(changes) < count / 4 else len(candidates)  # Bonferroni correction
    if comparisons * _p_value(after.mean() - before.mean(), 1 / len(before) + 1 / len(after), residuals) > _ALPHA:
        return None
    return Step(at, float(np.median(before[-_LOCAL_NIGHTS:])), float(np.median(after[:_LOCAL_NIGHTS])))


def _ramps(count: int) -> Floats:
    """Return a matrix whose row k is 0 up to index k, and then rises by 1 per index."""
    indices = np.arange(count)
    return np.asarray(np.maximum(indices - indices[:-1, None], 0.0))


def _residual_sums_of_squares(values: Floats, regressors: Floats) -> Floats:
    """Return the residual sum of squares of a linear regression on each row of `regressors`."""
    values, regressors = values - values.mean(), regressors - regressors.mean(axis=1, keepdims=True)
    sums = values @ values - (regressors @ values) ** 2 / np.sum(regressors**2, axis=1)
    return np.asarray(np.maximum(sums, _RELATIVE_TOLERANCE * (values @ values)))


def _p_value(effect: float, variance_factor: float, residuals: Floats) -> float:
    """Return the one-sided p-value of a t-test on a fit with two parameters.

    Neighbouring nights are correlated, for example by the weather, so the sample size is reduced as for AR(1) noise.
    """
    from scipy.special import stdtr

    if not (sum_of_squares := float(residuals @ residuals)):
        return 0.0
    autocorrelation, degrees = float(residuals[1:] @ residuals[:-1]) / sum_of_squares, len(residuals) - 2
    autocorrelation += (2 + 4 * autocorrelation) / len(residuals)  # the estimate is biased low in a short series
    autocorrelation = min(max(autocorrelation, 0.0), _MAX_AUTOCORRELATION)
    inflation = (1 + autocorrelation) / (1 - autocorrelation)
    standard_error = math.sqrt(inflation * sum_of_squares / degrees * variance_factor)
    effective_degrees = max(degrees / inflation, min(degrees, _MIN_DEGREES_OF_FREEDOM))
    return float(stdtr(effective_degrees, -abs(effect) / standard_error))


def _find_steep_ramp(values: Floats) -> Drift | None:
    """Find a recent ramp that is too short for the drift test. Each of its last two values must be significant."""
    values = values[-_LOCAL_NIGHTS - MIN_NIGHTS :]
    if len(values) < MIN_NIGHTS or _is_constant(values):
        return None
    knee = int(np.argmin(_residual_sums_of_squares(values, _ramps(len(values)))))
    steady, ramp = values[: knee + 1], values[knee:]
    if len(steady) < _MIN_STEADY_NIGHTS or not _MIN_AFTER_STEP < len(ramp) <= MIN_NIGHTS:
        return None
    previous, last = np.sign(ramp[-1] - steady.mean()) * (ramp[-2:] - steady.mean())
    if not 0 < previous < last or _p_value(previous, 1 + 1 / len(steady), steady - steady.mean()) > _ALPHA:
        return None
    return _fit_line(ramp)


def _fit_line(values: Floats) -> Drift | None:
    from scipy.stats import theilslopes

    slope, level, low, high = map(float, theilslopes(values, np.arange(1 - len(values), 1), method="joint"))
    return Drift(len(values), level, slope, (low, high)) if slope else None


def _find_drift(values: Floats) -> Drift | None:
    """Find a drift in the shortest window that shows one, so that accelerating wear gets its current rate."""
    for count in dict.fromkeys(min(window, len(values)) for window in _DRIFT_WINDOWS if len(values) >= MIN_NIGHTS):
        if _has_significant_slope(recent := values[-count:]):
            from scipy.stats import kendalltau

            if kendalltau(np.arange(count), recent).pvalue / 2 <= _ALPHA and (drift := _fit_line(recent)):
                return drift
    return None


def _has_significant_slope(values: Floats) -> bool:
    """Test the least-squares slope. Unlike Kendall's test, this allows for autocorrelation."""
    nights = np.arange(len(values)) - (len(values) - 1) / 2
    slope = float(nights @ values / (nights @ nights))
    residuals = values - values.mean() - slope * nights
    if abs(slope) <= _RELATIVE_TOLERANCE * np.abs(values).max():
        return False
    return _p_value(slope, 1 / float(nights @ nights), residuals) <= 10 * _ALPHA
