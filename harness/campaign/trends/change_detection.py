"""Whether one value a night has stepped or is drifting, beyond what its noise would do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
# For one look at one series. It is so small because hundreds are looked at, every night.
_CHANCE = 1e-5
LEAST_NIGHTS, MOST_NIGHTS = 9, 60  # fewer nights fall into order by luck more often than that
_WINDOWS = (LEAST_NIGHTS, 14, 20, 30, 45, MOST_NIGHTS)
_LEAST_BEFORE, _LEAST_AFTER, _NEAR_NIGHTS = 3, 2, 20
_LEAST_STEADY = 6  # nights before a plunge, from which its noise is known
_ROUNDING = 1e-9
_SPIKE_SPREADS = 5.0
_MOST_ALIKE, _LEAST_FREEDOM = 0.8, 5  # or a smooth curve, whose residuals are all alike, would never count
_UNEXPLAINED_DEVIANCE = 4.0  # by which a step must beat a ramp, where no firmware change tells where to look


@dataclass(frozen=True)
class Step:
    at: int  # the first night of the new level
    before: float
    after: float


@dataclass(frozen=True)
class Drift:
    nights: int
    level: float  # of its line, in the last night
    slope: float  # a night
    slopes: tuple[float, float]  # the 95% interval


def movement_of(values: Sequence[float], firmware_changes: Sequence[int] = ()) -> tuple[Step | None, Drift | None]:
    """The last step, and the drift since then. `firmware_changes` are the first nights of each new firmware."""
    start = max(len(values) - MOST_NIGHTS, 0)
    every = np.array(values, np.float64)
    if np.ptp(every[start:]) <= _ROUNDING * np.abs(every[start:]).max():
        return None, None
    every[start:] = _without_spikes(every[start:])
    last = None
    while step := _find_step(every, start, firmware_changes):
        last, start = step, step.at
    plunge, at = _find_plunge(every[start:]), len(every) - _LEAST_AFTER
    if plunge and at in firmware_changes:  # two nights cannot tell a ramp from a step, but the firmware can
        return Step(at, float(np.median(every[start:at][-_NEAR_NIGHTS:])), float(np.median(every[at:]))), None
    return last, plunge or _find_drift(every[start:])


def _without_spikes(values: Floats) -> Floats:
    """Hampel's filter. A median of five keeps steps and ramps."""
    if len(values) < LEAST_NIGHTS:
        return values
    around = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(values, 2, "edge"), 5), axis=1)
    spread = np.median(np.abs(np.diff(values)))  # near one deviation, for normal noise
    return np.where(np.abs(values - around) > _SPIKE_SPREADS * spread, around, values)


def _find_step(values: Floats, start: int, firmware_changes: Sequence[int]) -> Step | None:
    """A staircase looks like a ramp from afar, so the last firmware changes are also looked at from near by."""
    changes, end = [at for at in firmware_changes if at > start], len(values)
    for first in dict.fromkeys([start, max(start, end - _NEAR_NIGHTS), *changes[-3:-1]]):
        if step := _step_among(values[first:], [at - first for at in changes], anywhere=first == start):
            return Step(first + step.at, step.before, step.after)
    return None


def _step_among(values: Floats, changes: Sequence[int], anywhere: bool) -> Step | None:
    """Two levels must fit better than any line that is flat at first and then a ramp."""
    count, nights = len(values), np.arange(len(values))
    places = np.array([at for at in range(_LEAST_BEFORE, count - _LEAST_AFTER + 1) if anywhere or at in changes])
    if not len(places) or np.ptp(values) <= _ROUNDING * np.abs(values).max():
        return None
    misfits = _misfits(values, (nights >= places[:, None]).astype(np.float64))
    handicapped = misfits * np.where(np.isin(places, changes), 1.0, math.exp(_UNEXPLAINED_DEVIANCE / count))
    best = int(np.argmin(handicapped))
    if handicapped[best] >= _misfits(values, np.maximum(nights - nights[:-1, None], 0.0)).min():
        return None
    at = int(places[best])
    before, after = values[:at], values[at:]
    residuals = np.concatenate([before - before.mean(), after - after.mean()])
    looks = 1 if at in changes and len(changes) < count / 4 else len(places)
    if looks * _chance_of(after.mean() - before.mean(), 1 / len(before) + 1 / len(after), residuals) > _CHANCE:
        return None
    return Step(at, float(np.median(before[-_NEAR_NIGHTS:])), float(np.median(after[:_NEAR_NIGHTS])))


def _misfits(values: Floats, shapes: Floats) -> Floats:
    """The sum of squares that is left by each row of `shapes`, scaled and shifted at its best."""
    values, shapes = values - values.mean(), shapes - shapes.mean(axis=1, keepdims=True)
    left = values @ values - (shapes @ values) ** 2 / np.sum(shapes**2, axis=1)
    return np.asarray(np.maximum(left, _ROUNDING * (values @ values)))


def _chance_of(effect: float, variance_share: float, residuals: Floats) -> float:
    """Student's test of a fit with two parameters. A warm week moves several nights alike, so they count as fewer."""
    from scipy.special import stdtr

    if not (power := float(residuals @ residuals)):
        return 0.0
    alike, freedom = float(residuals[1:] @ residuals[:-1]) / power, len(residuals) - 2
    alike += (2 + 4 * alike) / len(residuals)  # a fit to a short series takes up some of the likeness
    alike = min(max(alike, 0.0), _MOST_ALIKE)
    as_one = (1 + alike) / (1 - alike)
    error = math.sqrt(as_one * power / freedom * variance_share)
    return float(stdtr(max(freedom / as_one, min(freedom, _LEAST_FREEDOM)), -abs(effect) / error))


def _find_plunge(values: Floats) -> Drift | None:
    """A steep ramp would be over before it had the nights of a drift. Its last two must each stand out by itself."""
    values = values[-_NEAR_NIGHTS - LEAST_NIGHTS :]
    if len(values) < LEAST_NIGHTS or np.ptp(values) <= _ROUNDING * np.abs(values).max():
        return None
    nights = np.arange(len(values))
    knee = int(np.argmin(_misfits(values, np.maximum(nights - nights[:-1, None], 0.0))))
    steady, ramp = values[: knee + 1], values[knee:]
    if len(steady) < _LEAST_STEADY or not _LEAST_AFTER < len(ramp) <= LEAST_NIGHTS:
        return None
    away = np.sign(ramp[-1] - steady.mean()) * (ramp[-2:] - steady.mean())
    if not 0 < away[0] < away[1] or _chance_of(away[0], 1 + 1 / len(steady), steady - steady.mean()) > _CHANCE:
        return None
    return _line_through(ramp)


def _line_through(values: Floats) -> Drift | None:
    from scipy.stats import theilslopes

    slope, level, low, high = map(float, theilslopes(values, np.arange(1 - len(values), 1), method="joint"))
    return Drift(len(values), level, slope, (low, high)) if slope else None


def _find_drift(values: Floats) -> Drift | None:
    """Over the fewest nights that show it, so that wear which speeds up is given its present rate."""
    for count in dict.fromkeys(min(window, len(values)) for window in _WINDOWS if len(values) >= LEAST_NIGHTS):
        if _outgrows_its_noise(recent := values[-count:]):
            from scipy.stats import kendalltau

            if kendalltau(np.arange(count), recent).pvalue / 2 <= _CHANCE and (drift := _line_through(recent)):
                return drift
    return None


def _outgrows_its_noise(values: Floats) -> bool:
    """Kendall's test takes nights to be independent. This one does not."""
    nights = np.arange(len(values)) - (len(values) - 1) / 2
    slope = float(nights @ values / (nights @ nights))
    residuals = values - values.mean() - slope * nights
    if abs(slope) <= _ROUNDING * np.abs(values).max():
        return False
    return _chance_of(slope, 1 / float(nights @ nights), residuals) <= 10 * _CHANCE
