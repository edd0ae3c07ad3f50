"""Finds a settling time whose window opens after the response has begun, so that the time would be too short."""

import numpy as np

from twinrig.analysis.judge.temporal import EPSILON_S, Values
from twinrig.loop.axis import SETPOINT
from twinrig.record.events import ActionDone, TestRequest
from twinrig.record.plan import PlannedMeasurement
from twinrig.record.reader import RunFolder

LOOK_BACK_S = 1.0  # before the window
_BEGUN_FRACTION = 0.1  # of the step, as for a rise time
_PARTS, _LEAST_SHARE = 4, 0.1  # steady motion covers at least that share of its way in each part of its time
_TREND_TICKS = 10  # longer than the period of a slow policy, whose ramp is a staircase


def stimulus_signals(record: RunFolder) -> list[str]:
    """Return the signals that the scenario alone determines, and to which the device responds."""
    plan, signals = record.plan, record.running
    names = [name for name in signals if name.startswith("inputs.") or name == "policy.target"]
    if plan.open_loop or plan.procedure:
        names += [f"{axis}.command.{field}" for axis in plan.axes for field in SETPOINT]
    return [name for name in names if name in signals]


def has_other_source(record: RunFolder) -> bool:
    """Whether something besides the scenario's stimulus, faults and actions may disturb a signal."""
    plan = record.plan
    has_coupled_axes = not plan.open_loop and sum(axis.is_driven for axis in plan.axes.values()) > 1
    has_world = any(name.startswith("world.") for name in record.running)
    return bool(plan.external or plan.authority or has_world or has_coupled_axes)


def opens_during_response(
    record: RunFolder, planned: PlannedMeasurement, values: Values, band: float, first: int, settled: int
) -> bool:
    """`values` is the signal in every row. The window opens in row `first`, and the signal has settled in `settled`."""
    if not first:
        return False
    times_s, plan, target = record.running["time"], record.plan, planned.target or 0.0
    earliest = min(int(np.searchsorted(times_s, times_s[first] - LOOK_BACK_S - EPSILON_S)), first - 1)
    rows = slice(earliest, settled + 1)
    stimuli = (record.running[name][rows] for name in stimulus_signals(record))
    if any(_has_new_change(times_s[rows], stimulus, first - earliest) for stimulus in stimuli):
        return False
    if _is_disturbed(record, first - 1, first + 1):
        return False
    error = abs(values[first] - target)
    # Noise that lets the signal settle spans no more than the band's full width.
    if _is_moving(values[earliest : first + 1], max(2 * band, _BEGUN_FRACTION * error)):
        return True
    if error <= band or _is_disturbed(record, first, settled):
        return False
    if planned.initial is not None and error < (1 - _BEGUN_FRACTION) * abs(target - planned.initial):
        return True
    # Nothing in the window can have brought it into the band, so the cause came earlier, as with a dead time.
    return bool(plan.open_loop or plan.procedure) and not has_other_source(record)


def _has_new_change(times_s: Values, stimulus: Values, first: int) -> bool:
    """Whether a change of the stimulus ends as the window opens, or one begins from then on."""
    rates = np.diff(np.nan_to_num(stimulus), prepend=np.nan_to_num(stimulus[0])) / np.diff(times_s, prepend=-np.inf)
    if rates[first - 1 : first + 2].any() and not rates[first + 2 :].any():
        return True
    earlier = np.lib.stride_tricks.sliding_window_view(np.append(np.zeros(_TREND_TICKS), rates[:-1]), _TREND_TICKS)
    is_new = (rates > 2 * earlier.max(axis=1, initial=0.0)) | (rates < 2 * earlier.min(axis=1, initial=0.0))
    return bool(is_new[first - 1 :].any())


def _is_disturbed(record: RunFolder, first: int, last: int) -> bool:
    """Whether a fault begins or ends in those rows, or an action or a test's request falls in them."""
    rows = slice(max(first - 1, 0), last + 1)
    from_s, until_s = record.running["time"][rows][[0, -1]]
    times_s = (event.time_s for event in record.events if isinstance(event, ActionDone | TestRequest))
    if any(time_s is not None and from_s - EPSILON_S <= time_s <= until_s + EPSILON_S for time_s in times_s):
        return True
    return any(np.ptp(record.running[fault.active_signal][rows]) > 0 for fault in record.plan.faults)


def _is_moving(values: Values, least: float) -> bool:
    """Whether the values end in a steady motion, of any duration, over more than that distance."""
    strides = np.arange(1, (len(values) - 1) // _PARTS + 1)
    parts = np.diff(values[len(values) - 1 - np.outer(strides, np.arange(_PARTS + 1))], axis=1)
    ways = parts.sum(axis=1, keepdims=True)
    is_steady = (parts * np.sign(ways) >= _LEAST_SHARE * np.abs(ways)).all(axis=1)
    return bool((is_steady & (np.abs(ways[:, 0]) > least)).any())
