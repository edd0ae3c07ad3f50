"""Chooses the rows of a `Digest`. Choosing again among earlier choices and new rows gives those of the whole run."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.temporal import Rows, Values
from twinrig.analysis.validity.acting import unaltered_signal
from twinrig.analysis.validity.readings import TICKS_TO_SHOW, is_between
from twinrig.config.expressions import names_in
from twinrig.loop.axis import State
from twinrig.record.plan import PlannedCheck, RunPlan
from twinrig.record.reader import Signals

_LAST_ROWS = 8  # and as many of the last steps of the policy's clock
Flags = NDArray[np.bool_]


def digest_rows(plan: RunPlan, rows: Values, windows: Iterable[PlannedCheck]) -> Values:
    """`windows` has each check in its latest window."""
    signals, count = Signals.of_rows(plan.signals, rows), len(rows)
    chosen = [np.arange(min(count, 1)), np.arange(max(count - _LAST_ROWS, 0), count)]
    # Leaving out the very last rows shows whether a signal changed before them.
    chosen += [_extremes(column) for column in rows[:-TICKS_TO_SHOW].T.copy()]
    for names, flags in _selections(plan, signals, windows):
        if len(among := np.flatnonzero(flags)):
            chosen += [among[[0, -1]], *(among[_extremes(signals[name][among])] for name in names if name in signals)]
    if "policy.time" in signals:
        steps = np.flatnonzero(np.diff(signals["policy.time"]) > 0)[-_LAST_ROWS:]
        chosen += [steps, steps + 1]
        is_skipped = np.diff(signals["policy.time"], prepend=np.nan) == 0
        for fault in plan.faults:  # the first tick of each in which the policy did not run
            skips = np.flatnonzero(is_skipped & (signals[fault.active_signal] != 0))[:1]
            chosen += [skips - 1, skips]
    return rows[np.unique(np.concatenate(chosen))]


def _extremes(values: Values) -> Rows:
    """Return the first rows that have the least and the greatest finite value."""
    if not (is_finite := np.isfinite(values)).any():
        return np.empty(0, np.intp)
    if is_finite.all():
        return np.array([values.argmin(), values.argmax()])
    return np.array([np.where(is_finite, values, np.inf).argmin(), np.where(is_finite, values, -np.inf).argmax()])


def _selections(plan: RunPlan, signals: Signals, windows: Iterable[PlannedCheck]) -> Iterator[tuple[list[str], Flags]]:
    """Yield sets of rows of which the first, the last, and the extremes of some signals are needed."""
    for axis in (axis for axis in plan.axes if f"{axis}.clamped" in signals):
        setpoints = [
            f"{axis}.{kind}.{field}" for kind in ("command", "sent") for field in ("position", "velocity", "torque")
        ]
        yield setpoints, signals[f"{axis}.state"] == State.ENABLED
        modes = signals[f"{axis}.command.mode"] if f"{axis}.command.mode" in signals else np.zeros(signals.rows)
        for mode in np.unique(modes):
            yield setpoints, modes == mode
            yield setpoints, (modes == mode) & (signals[f"{axis}.clamped"] != 0)
    for fault in plan.faults:
        is_active = signals[fault.active_signal] != 0
        yield [], is_active
        for seen in fault.read_through or ():
            altered, unaltered = signals[seen], signals[unaltered_signal(plan, signals, seen)]
            yield [], is_active & (altered != unaltered) & ~(np.isnan(altered) & np.isnan(unaltered))
    for check in windows:
        names = [name for name in names_in(check.expression) if name.startswith(("fault.", "inputs."))]
        if names and check.between_s:
            until_s = check.between_s[1] + check.within_s + check.held_for_s
            yield names, is_between(signals["time"], check.between_s[0], until_s)
