"""Validity of a drive's scale factors: its velocity must add up to the change in its position."""

from collections.abc import Iterator

import numpy as np

from twinrig.analysis.judge.temporal import Values
from twinrig.analysis.validity.data import frozen_feedback
from twinrig.loop.axis import State
from twinrig.record.reader import RunFolder
from twinrig.record.result import RunResult

_TOLERANCE = 0.1
_MAX_LAG_S = 0.05  # of the velocity behind the position, or the reverse
# A shorter move says more about the velocity's filter and noise than about its scale.
_MIN_MOVE_RAD, _MIN_MOVE_S, _MIN_MOVE_SAMPLES = 0.1, 0.2, 8
_MIN_UNREPORTED_SPEED = 1.0  # rad/s; a coarse velocity may read zero below this
_MAX_INTERVAL_RATIO = 5.0  # to the usual time between samples; the velocity in a longer gap is unknown


def velocity_scale_wrong(record: RunFolder, _result: RunResult) -> Iterator[str]:
    signals = record.running
    for name, axis in record.plan.axes.items():
        if axis.is_twin or axis.role == "served" or frozen_feedback(record, name):
            continue
        owner = f"{name}.drive" if f"{name}.drive.position" in signals else name
        is_fresh = signals[f"{owner}.age"] == 0
        times_s, position, velocity, state = (
            signals[one][is_fresh] for one in ("time", f"{owner}.position", f"{owner}.velocity", f"{name}.state")
        )
        # A drive that is not enabled may restart, or move its origin.
        is_measured = (state == State.ENABLED) & (np.abs(velocity) >= axis.min_measured_speed) & np.isfinite(position)
        velocity_rad_s = np.where(is_measured, velocity, np.nan) / axis.radian
        if (ratio := _mismatch(times_s, position / axis.radian, velocity_rad_s)) is not None:
            yield (
                f"the velocity that {name} reports is {ratio:.3g} times the rate at which its position changes. "
                "One of the two has a wrong scale: check the rig's model, ranges or units for this drive"
            )


def _mismatch(times_s: Values, position: Values, velocity: Values) -> float | None:
    """Return the integral of the velocity over the travel, if they differ by more than the measurement explains."""
    if len(times_s) <= _MIN_MOVE_SAMPLES:
        return None
    intervals_s, steps, changes = np.diff(times_s), np.diff(position), np.diff(velocity)
    integrals = (velocity[1:] + velocity[:-1]) / 2 * intervals_s
    is_usable = np.isfinite(integrals) & (intervals_s <= _MAX_INTERVAL_RATIO * np.median(intervals_s))
    # A move is a series of intervals in which the velocity keeps its sign. A velocity that is stuck at zero, or is only
    # noise, shows no move, so the position's moves are tried too.
    is_fast = np.abs(steps) >= _MIN_UNREPORTED_SPEED * intervals_s
    for signs in (np.where(is_usable, np.sign(integrals), 0.0), np.where(is_usable & is_fast, np.sign(steps), 0.0)):
        if (ratio := _ratio_in_moves(signs, intervals_s, steps, changes, integrals)) is not None:
            return ratio
    return None


def _ratio_in_moves(
    signs: Values, intervals_s: Values, steps: Values, changes: Values, integrals: Values
) -> float | None:
    starts = np.flatnonzero(np.diff(signs, prepend=np.nan) != 0)
    integral, travel, change, duration_s, count = (
        np.add.reduceat(np.where(signs != 0, values, 0.0), starts)
        for values in (integrals * signs, steps * signs, changes, intervals_s, np.ones_like(steps))
    )
    is_move = (np.maximum(integral, np.abs(travel)) >= _MIN_MOVE_RAD) & (duration_s >= _MIN_MOVE_S)
    is_move &= count >= _MIN_MOVE_SAMPLES
    # Each end of a move is uncertain by a step of the position, and each sample by a step of the velocity.
    error = _MAX_LAG_S * np.abs(change) + 2 * _resolution(steps) + _resolution(changes) * duration_s
    integral_rad, travel_rad = integral[is_move].sum(), travel[is_move].sum()
    if not travel_rad or abs(integral_rad - travel_rad) <= _TOLERANCE * abs(travel_rad) + error[is_move].sum():
        return None
    return float(integral_rad / travel_rad)


def _resolution(steps: Values) -> float:
    sizes = np.abs(steps[np.isfinite(steps) & (steps != 0)])
    return float(sizes.min()) if len(sizes) else 0.0
