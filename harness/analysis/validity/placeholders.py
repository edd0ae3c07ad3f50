"""Finds checks and measurements whose value was never measured: it is only what the record holds by default."""

from collections.abc import Iterator, Sequence

import numpy as np

from twinrig.analysis.judge.passes import windows_of
from twinrig.analysis.judge.settling import has_other_source, stimulus_signals
from twinrig.analysis.judge.temporal import EPSILON_S, Rows, Timeline
from twinrig.analysis.judge.values import values_of
from twinrig.analysis.validity.acting import acting_flags
from twinrig.analysis.validity.readings import TICKS_TO_SHOW, readings_of
from twinrig.config.expressions import parse_value
from twinrig.config.units import show
from twinrig.record.digest import Digest
from twinrig.record.events import ActionDone, TestRequest
from twinrig.record.plan import PlannedMeasurement
from twinrig.record.reader import RunFolder
from twinrig.record.result import RunResult


def placeholder_readings(record: RunFolder, result: RunResult) -> Iterator[str]:
    yield from _unreported_signals(record)
    for one in result.measurements:
        values = one.series.values if one.series else [one.value]
        if one.kind != "settling_time" or 0 not in values:
            continue
        if (settled_s := _settled_early_s(record, one.name, values)) == 0:
            yield (
                f"the measurement {one.name} could not be taken: it was within its band from the start of the run, "
                "and nothing disturbs it in its window. Move its window to the step"
            )
        elif settled_s:
            yield (
                f"the measurement {one.name} could not be taken: it had settled at {show(settled_s, 's')}, before its "
                "window opened, and nothing disturbs it in the window. Start its `between` at the step"
            )


def _settled_early_s(record: RunFolder, name: str, values: Sequence[float | None]) -> float | None:
    """Return when that measurement's signal settled, if it did so before one of its windows."""
    if isinstance(record, Digest):
        return record.settled_early_s.get(name)
    planned = next(planned for planned in record.plan.measurements if planned.name == name)
    at_zero = (window.planned for window, value in zip(windows_of(record, planned), values, strict=False) if value == 0)
    times_s = (settled_before_window_s(record, one) for one in at_zero)
    return next((time_s for time_s in times_s if time_s is not None), None)


def _unreported_signals(record: RunFolder) -> Iterator[str]:
    unreported = {
        f"{name}.{view}{field}": name
        for name, axis in record.plan.axes.items()
        for field in axis.unreported
        for view in ("", "seen.", "drive.")
    }
    for reading in {reading.name: reading for reading in readings_of(record)}.values() if unreported else ():
        for signal in (signal for signal in reading.signals if signal in unreported):
            yield (
                f"{reading.name} reads {signal}, which the drive of {unreported[signal]} does not report. "
                "Map it under the axis's `feedback`, or check another signal"
            )


def settled_before_window_s(record: RunFolder, settling: PlannedMeasurement) -> float | None:
    """Return when the signal entered its band, if that was before the window and the window has no stimulus."""
    signals, rows = record.running, Timeline.of(record).rows(settling.between_s)
    if not len(rows) or _may_be_disturbed(record, rows):
        return None
    errors = np.abs(values_of(record, parse_value(settling.expression, signals.units)) - (settling.target or 0.0))
    band = settling.band if settling.band is not None else (settling.band_of_step or 0.0) * errors[rows[0]]
    if (errors[rows] > band).any():
        return None
    outside = np.flatnonzero(errors[: rows[0]] > band)
    return float(signals["time"][outside[-1] + 1]) if len(outside) else 0.0


def _may_be_disturbed(record: RunFolder, rows: Rows) -> bool:
    """Whether anything that the scenario or its test controls could have moved a signal in those rows."""
    plan, signals = record.plan, record.running
    if has_other_source(record):
        return True
    if not rows[0] and any(np.nan_to_num(signals[name][0]) for name in stimulus_signals(record)):
        return True  # the first command is a step from rest
    around = slice(max(rows[0] - 1, 0), max(rows[-1] - TICKS_TO_SHOW, rows[0]) + 1)  # what comes later cannot show
    from_s, until_s = signals["time"][around][[0, -1]]
    steps_s = [event.time_s for event in record.events if isinstance(event, ActionDone | TestRequest)]
    if any(time_s is None or from_s - EPSILON_S <= time_s <= until_s for time_s in steps_s):
        return True
    has_fault = any(acting_flags(record, fault)[around].any() for fault in plan.faults)
    return has_fault or any(np.ptp(signals[name][around]) > 0 for name in stimulus_signals(record))
