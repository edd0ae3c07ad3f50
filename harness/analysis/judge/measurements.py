"""Takes a scenario's measurements from the recorded rows, and compares them with their limits."""

import math
from collections.abc import Callable

import numpy as np

from twinrig.analysis.judge.tautologies import can_fail_in
from twinrig.analysis.judge.temporal import EPSILON_S, Timeline, Values, rising_edges
from twinrig.analysis.judge.values import describe_unknown, extremes_of, is_vacuous, values_of
from twinrig.config.expressions import parse_condition, parse_value
from twinrig.record.plan import PlannedMeasurement
from twinrig.record.reader import RunFolder
from twinrig.record.result import MeasurementResult
from twinrig.schema.measurement import unit_of_result

_RISE_LEVELS = (0.1, 0.9)
_TRUE_AT_THE_START = "was already true when the run began. Start its `between` later"


class _NotTaken(Exception):
    """The measurement could not be taken. The message says why."""


class _Measurer:
    """Takes one measurement, over a window that has rows."""

    def __init__(self, record: RunFolder, planned: PlannedMeasurement) -> None:
        self._record, self._planned, self._timeline = record, planned, Timeline.of(record)
        self._times, self._rows = self._timeline.times, self._timeline.rows(planned.between_s)
        self._target = planned.target or 0.0
        if not len(self._rows):
            raise _NotTaken("its window has no data")

    def value(self) -> float:
        if (at_s := self._planned.at_s) is None:
            if not (row := self._event(str(self._planned.when), self._rows[0])):
                raise _NotTaken(f"`{self._planned.when}` {_TRUE_AT_THE_START}")
        elif (row := self._timeline.row_at(at_s)) < 0 or not self._timeline.covers((at_s, at_s)):
            raise _NotTaken(f"the run has no data at {at_s:.4g} s")
        return float(self._values(row, row)[0])

    def time_from(self) -> float:
        first = self._event(self._planned.expression, self._rows[0])
        if not (last := self._event(str(self._planned.to), first)):
            raise _NotTaken(f"`{self._planned.to}` {_TRUE_AT_THE_START}")
        return self._elapsed_s(self._times[first], last)

    def rise_time(self) -> float:
        start_s, end_s = self.rise_interval_s()
        return end_s - start_s

    def rise_interval_s(self) -> tuple[float, float]:
        progress, times = self._progress(), self._times[self._rows]
        if progress[0] > _RISE_LEVELS[0]:
            raise _NotTaken("it is past 10 % of the step when its window opens")
        crossings_s = []
        for level in _RISE_LEVELS:
            if not (progress >= level).any():
                raise _NotTaken(f"it never gets {100 * level:g} % of the way to its target")
            after = int(np.argmax(progress >= level))
            around = slice(max(after - 1, 0), after + 1)
            crossings_s.append(float(np.interp(level, progress[around], times[around])))
        return crossings_s[0], crossings_s[1]

    def settling_time(self) -> float:
        if (band := self._planned.band) is None:
            band = (self._planned.band_of_step or 0.0) * abs(self._step()[1])
        outside = np.any([np.abs(self._window(sign) - self._target) > band for sign in (-1, 1)], axis=0)
        if outside[-max(len(outside) // 10, 1) :].any():  # or a signal that is just passing through would count
            raise _NotTaken("it is still outside its band in the last tenth of its window")
        if not outside.any() and self._planned.initial is not None:
            raise _NotTaken("it has already settled when its window opens")
        if not outside.any():  # as after a disturbance that the controller rejects
            return 0.0
        return self._elapsed_s((self._planned.between_s or [0.0])[0], self._rows[outside][-1] + 1)

    def overshoot(self) -> float:
        initial, size = self._step()
        progress = (self._window(1 if size > 0 else -1) - initial) / size
        if (peak := float(progress.max())) < _RISE_LEVELS[1]:
            raise _NotTaken(f"it never gets {100 * _RISE_LEVELS[1]:g} % of the way to its target")
        has_been_low = np.logical_or.accumulate(self._progress() <= _RISE_LEVELS[0])
        if not (progress[has_been_low] >= _RISE_LEVELS[1]).any():  # the peak may have come before the window
            raise _NotTaken("it is past 10 % of the step when its window opens")
        return max(peak - 1, 0.0)

    def rms(self) -> float:
        return float(np.sqrt(np.mean(self._each_tick() ** 2)))

    def mean(self) -> float:
        return float(self._each_tick().mean())

    def lowest(self) -> float:
        return float(self._window(-1).min())

    def highest(self) -> float:
        return float(self._window(1).max())

    def percentile(self) -> float:
        return float(np.quantile(self._each_tick(), self._planned.rank or 0.0))

    def _elapsed_s(self, start_s: float, row: int) -> float:
        """Round to the nanosecond, so that 0.8 s minus 0.7 s is within a limit of 100 ms."""
        return round(float(self._times[row] - start_s), 9)

    def _event(self, condition: str, first: int) -> int:
        """Return the first row of the window, from `first` on, in which the condition turns true."""
        parsed = parse_condition(condition, self._record.running.units)
        margins = extremes_of(self._record, parsed, 1, is_condition=True).values
        edges = first + np.flatnonzero(rising_edges(margins)[first : self._rows[-1] + 1])
        searched = slice(max(first - 1, 0), edges[0] if len(edges) else self._rows[-1] + 1)
        if (unknown := np.isnan(margins[searched])).any():
            raise _NotTaken(describe_unknown(self._times[searched][unknown]))
        if not len(edges):
            raise _NotTaken(f"`{condition}` never turns true")
        return int(edges[0])

    def _values(self, first: int, last: int, sign: int = 0) -> Values:
        """Return each tick's newest sample, or with `sign` +1 its greatest and with -1 its least."""
        record, expression = self._record, parse_value(self._planned.expression, self._record.running.units)
        values = (
            extremes_of(record, expression, sign, is_condition=False).values if sign else values_of(record, expression)
        )
        values = values[first : last + 1]
        if (unknown := ~np.isfinite(values)).any():
            raise _NotTaken(describe_unknown(self._times[first : last + 1][unknown]))
        return values

    def _window(self, sign: int = 0) -> Values:
        if not self._timeline.covers(self._planned.between_s):
            raise _NotTaken("the run ended before its window did")
        return self._values(self._rows[0], self._rows[-1], sign)

    def _each_tick(self) -> Values:
        """Return a value for every tick. Each is held through missed ticks, so that statistics are weighted by time."""
        ticks = self._timeline.ticks()
        spans = np.diff(ticks, append=ticks[-1] + 1)[self._rows]
        if between_s := self._planned.between_s:
            left_s = between_s[1] - self._times[self._rows[-1]] + EPSILON_S
            spans[-1] = min(spans[-1], int(left_s / self._timeline.period_s) + 1)
        return np.repeat(self._window(), spans)

    def _step(self) -> tuple[float, float]:
        """Return the value before the step, and the step's size with its sign."""
        initial = self._window()[0] if self._planned.initial is None else self._planned.initial
        if initial == self._target:
            raise _NotTaken("it starts at its target, so there is no step")
        return initial, self._target - initial

    def _progress(self) -> Values:
        """Return the signal scaled to 0 before the step and 1 at its target."""
        initial, size = self._step()
        return (self._window() - initial) / size


_KINDS: dict[str, Callable[[_Measurer], float]] = {
    "value": _Measurer.value,
    "time_from": _Measurer.time_from,
    "rise_time": _Measurer.rise_time,
    "settling_time": _Measurer.settling_time,
    "overshoot": _Measurer.overshoot,
    "rms": _Measurer.rms,
    "mean": _Measurer.mean,
    "lowest": _Measurer.lowest,
    "highest": _Measurer.highest,
    "percentile": _Measurer.percentile,
}


def rise_ends_at_s(record: RunFolder, planned: PlannedMeasurement) -> float | None:
    """Return when the signal of a `rise_time` reached 90 % of its step, if it did."""
    try:
        return _Measurer(record, planned).rise_interval_s()[1]
    except _NotTaken:
        return None


def take_measurement(record: RunFolder, planned: PlannedMeasurement) -> MeasurementResult:
    parse = parse_condition if planned.kind == "time_from" else parse_value
    expression = parse(planned.expression, record.running.units)
    result = MeasurementResult(
        **{key: given for key, given in planned.to_json().items() if given is not None},
        value=None,
        unit=unit_of_result(planned.kind, expression.unit),
        passed=None,
        failed=False,
        margin=None,
        vacuous=is_vacuous(record, expression.signals, planned.when, planned.to) or not can_fail_in(record, planned),
    )
    try:
        result.value = value = _KINDS[planned.kind](_Measurer(record, planned))
    except _NotTaken as reason:
        result.passed, result.missing = False, str(reason)
        return result
    if planned.has_limits:
        above_min = math.inf if planned.min is None else value - planned.min
        below_max = math.inf if planned.max is None else planned.max - value
        result.margin = margin = min(above_min, below_max)
        result.passed, result.failed = margin >= 0, margin < 0
    return result
