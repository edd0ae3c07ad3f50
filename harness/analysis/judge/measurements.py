"""Takes a scenario's measurements from the recorded rows, and compares them with their limits."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis import frequency
from twinrig.analysis.curves import Line, Ripple, fit_line
from twinrig.analysis.judge.checks import NO_DATA
from twinrig.analysis.judge.passes import Pass, Windowed, windows_of
from twinrig.analysis.judge.settling import opens_during_response
from twinrig.analysis.judge.tautologies import can_fail_in
from twinrig.analysis.judge.temporal import EPSILON_S, Timeline, Values
from twinrig.analysis.judge.values import (
    describe_unknown,
    events_of,
    extremes_of,
    is_vacuous,
    sample_times_s,
    values_of,
)
from twinrig.config.expressions import Expression, parse_condition, parse_value
from twinrig.record.events import Measured
from twinrig.record.plan import PlannedMeasurement
from twinrig.record.reader import RunFolder
from twinrig.record.result import SUPPLIED, MeasurementResult, Series
from twinrig.schema.measurement import FREQUENCY_KINDS, unit_of_result
from twinrig.util.errors import NotMeasurable

_RISE_LEVELS = (0.1, 0.9)
_TRUE_AT_THE_START = "was already true when the run began. Start its `between` later"


class Taken(NamedTuple):
    """A measurement in one window."""

    within: Pass | None
    value: float
    missing: str | None = None


def rise_interval_s(times: Values, progress: Values) -> tuple[float, float]:
    """Return when a step response, scaled from 0 to 1, first reached 10 % and 90 %."""
    if progress[0] > _RISE_LEVELS[0]:
        raise NotMeasurable("it is past 10 % of the step when its window opens")
    crossings_s = []
    for level in _RISE_LEVELS:
        if not (progress >= level).any():
            raise NotMeasurable(f"it never gets {100 * level:g} % of the way to its target")
        after = int(np.argmax(progress >= level))
        around = slice(max(after - 1, 0), after + 1)
        crossings_s.append(float(np.interp(level, progress[around], times[around])))
    return crossings_s[0], crossings_s[1]


class Measurer:
    """Takes one measurement, in one window after another. Each method raises NotMeasurable if it cannot."""

    def __init__(self, record: RunFolder, planned: PlannedMeasurement) -> None:
        self._record, self._planned, self._timeline = record, planned, Timeline.of(record)
        self._times, self._rows = self._timeline.times, np.empty(0, np.intp)
        self._target = planned.target or 0.0
        self._recorded, self._margins = functools.cache(self._evaluate), functools.cache(self._evaluate_condition)
        self._sample_times_s = functools.cache(lambda text: sample_times_s(record, self._parse(text)))

    def select(self, window: Windowed[PlannedMeasurement]) -> Self:
        self._planned, at_s = window.planned, window.planned.at_s
        self._rows = self._timeline.rows(window.planned.between_s if at_s is None else (at_s, at_s))
        if window.missing or not len(self._rows if at_s is None else self._times):
            raise NotMeasurable(window.missing or NO_DATA)
        return self

    def take(self) -> float:
        kind = self._planned.kind
        return self.feature().value if kind in FREQUENCY_KINDS else float(getattr(self, kind)())

    def take_in(self, window: Windowed[PlannedMeasurement]) -> Taken:
        try:
            return Taken(window.within, self.select(window).take())
        except NotMeasurable as reason:
            return Taken(window.within, math.nan, str(reason))

    def value(self) -> float:
        if (at_s := self._planned.at_s) is None:
            if not (row := self._event(str(self._planned.when), self._rows[0])):
                raise NotMeasurable(f"`{self._planned.when}` {_TRUE_AT_THE_START}")
        elif (row := self._timeline.row_at(at_s)) < 0 or not self._timeline.covers((at_s, at_s)):
            raise NotMeasurable(f"the run has no data at {at_s:.4g} s")
        return float(self._values(row, row)[0])

    def time_from(self) -> float:
        first = self._event(self._planned.expression, self._rows[0])
        if not (last := self._event(str(self._planned.to), first)):
            raise NotMeasurable(f"`{self._planned.to}` {_TRUE_AT_THE_START}")
        return self._elapsed_s(self._times[first], last)

    def rise_time(self) -> float:
        start_s, end_s = self.rise_interval_s()
        return end_s - start_s

    def rise_interval_s(self) -> tuple[float, float]:
        return rise_interval_s(self._times[self._rows], self._progress())

    def settling_time(self) -> float:
        if (band := self._planned.band) is None:
            band = (self._planned.band_of_step or 0.0) * abs(self._step()[1])
        outside = np.any([np.abs(self._window(sign) - self._target) > band for sign in (-1, 1)], axis=0)
        if outside[-max(len(outside) // 10, 1) :].any():  # or a signal that is just passing through would count
            raise NotMeasurable("it is still outside its band in the last tenth of its window")
        if not outside.any() and self._planned.initial is not None:
            raise NotMeasurable("it has already settled when its window opens")
        if not outside.any():  # as after a disturbance that the controller rejects
            return 0.0
        values, settled = self._recorded(self._planned.expression, 0), int(self._rows[outside][-1]) + 1
        if opens_during_response(self._record, self._planned, values, band, int(self._rows[0]), settled):
            raise NotMeasurable("its response had begun before its window opened. Start the window at the step")
        return self._elapsed_s((self._planned.between_s or [0.0])[0], settled)

    def overshoot(self) -> float:
        initial, size = self._step()
        progress = (self._window(1 if size > 0 else -1) - initial) / size
        if (peak := float(progress.max())) < _RISE_LEVELS[1]:
            raise NotMeasurable(f"it never gets {100 * _RISE_LEVELS[1]:g} % of the way to its target")
        has_been_low = np.logical_or.accumulate(self._progress() <= _RISE_LEVELS[0])
        if not (progress[has_been_low] >= _RISE_LEVELS[1]).any():  # the peak may have come before the window
            raise NotMeasurable("it is past 10 % of the step when its window opens")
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

    def slope(self) -> float:
        return self.line().slope

    def order(self) -> float:
        ripple = self.ripple()
        return abs(ripple.component(self._planned.per_turn or ripple.largest_order()))

    def line(self) -> Line:
        return fit_line(*self._pairs())

    def ripple(self) -> Ripple:
        return Ripple(*self._pairs())

    def response(self) -> frequency.FrequencyResponse:
        """Return the frequency response. For a margin, that is the loop gain."""
        from scipy.interpolate import CubicSpline

        planned, period_s = self._planned, self._timeline.period_s
        samples = [self._samples(text) for text in (planned.input, planned.expression)]
        if (count := min(len(times_s) for times_s, _ in samples)) < 2:
            raise NotMeasurable("its window has too few samples")
        grid_s = np.arange(max(times_s[0] for times_s, _ in samples), min(one[-1] for one, _ in samples), period_s)
        # Holding each sample until the next would add a delay, and joining them by lines would lower the gain.
        inputs, outputs = (CubicSpline(*one)(grid_s) for one in samples)
        response = frequency.estimate_response(inputs, outputs, period_s, count / (len(self._rows) * period_s))
        response = response.without_delay(planned.delay_s or 0.0)
        return response.open_loop() if planned.kind.endswith("_margin") and planned.loop != "open" else response

    def feature(self) -> frequency.Feature:
        planned, response = self._planned, self.response()
        if planned.kind == "bandwidth":
            is_same_unit = self._parse(planned.expression).unit == self._parse(str(planned.input)).unit
            return frequency.bandwidth(response, has_unity_gain=is_same_unit)
        margins = {"phase_margin": frequency.phase_margin, "gain_margin": frequency.gain_margin}
        return margins.get(planned.kind, frequency.resonance)(response)

    def _samples(self, text: str | None) -> tuple[Values, Values]:
        """Return the time and the value of each sample of an expression in the window."""
        values, times_s = self._window(0, text), self._sample_times_s(text or self._planned.expression)[self._rows]
        is_new = np.diff(times_s, prepend=-np.inf) > 0
        return times_s[is_new], values[is_new]

    def _pairs(self) -> tuple[Values, Values]:
        """Return `against` and the expression, at the times when the slower of the two was sampled."""
        samples = [self._samples(text) for text in (self._planned.against or "time", self._planned.expression)]
        times_s = min((times_s for times_s, _ in samples), key=len)
        times_s = times_s[times_s >= max(own[0] for own, _ in samples)]
        return np.interp(times_s, *samples[0]), np.interp(times_s, *samples[1])

    def _elapsed_s(self, start_s: float, row: int) -> float:
        """Round to the nanosecond, so that 0.8 s minus 0.7 s is within a limit of 100 ms."""
        return round(float(self._times[row] - start_s), 9)

    def _event(self, condition: str, first: int) -> int:
        """Return the first row of the window, from `first` on, in which the condition turns true."""
        margins, is_edge = self._margins(condition)
        edges = first + np.flatnonzero(is_edge[first : self._rows[-1] + 1])
        searched = slice(max(first - 1, 0), edges[0] if len(edges) else self._rows[-1] + 1)
        if (unknown := np.isnan(margins[searched])).any():
            raise NotMeasurable(describe_unknown(self._times[searched][unknown]))
        if not len(edges):
            raise NotMeasurable(f"`{condition}` never turns true")
        return int(edges[0])

    def _parse(self, text: str) -> Expression:
        return parse_value(text, self._record.running.units)

    def _evaluate_condition(self, text: str) -> tuple[Values, NDArray[np.bool_]]:
        parsed = parse_condition(text, self._record.running.units)
        margins = extremes_of(self._record, parsed, 1, is_condition=True).values
        return margins, events_of(self._record, parsed, margins)

    def _evaluate(self, text: str, sign: int) -> Values:
        if sign:
            return extremes_of(self._record, self._parse(text), sign, is_condition=False).values
        return values_of(self._record, self._parse(text))

    def _values(self, first: int, last: int, sign: int = 0, text: str | None = None) -> Values:
        """Return each tick's newest sample, or with `sign` +1 its greatest and with -1 its least."""
        values = self._recorded(text or self._planned.expression, sign)[first : last + 1]
        if (unknown := ~np.isfinite(values)).any():
            raise NotMeasurable(describe_unknown(self._times[first : last + 1][unknown]))
        return values

    def _window(self, sign: int = 0, text: str | None = None) -> Values:
        if not self._timeline.covers(self._planned.between_s):
            raise NotMeasurable("the run ended before its window did")
        return self._values(self._rows[0], self._rows[-1], sign, text)

    def _each_tick(self) -> Values:
        """Return a value for every tick. Each is held through missed ticks, so that statistics are weighted by time."""
        times_s, period_s = self._times[self._rows[0] : self._rows[-1] + 2], self._timeline.period_s
        spans = np.rint(np.diff(times_s, append=times_s[-1] + period_s) / period_s).astype(np.intp)[: len(self._rows)]
        if between_s := self._planned.between_s:
            left_s = between_s[1] - self._times[self._rows[-1]] + EPSILON_S
            spans[-1] = min(spans[-1], int(left_s / self._timeline.period_s) + 1)
        return np.repeat(self._window(), spans)

    def _step(self) -> tuple[float, float]:
        """Return the value before the step, and the step's size with its sign."""
        initial = self._window()[0] if self._planned.initial is None else self._planned.initial
        if initial == self._target:
            raise NotMeasurable("it starts at its target, so there is no step")
        return initial, self._target - initial

    def _progress(self) -> Values:
        """Return the signal scaled to 0 before the step and 1 at its target."""
        initial, size = self._step()
        return (self._window() - initial) / size


def rise_ends_at_s(record: RunFolder, planned: PlannedMeasurement) -> float | None:
    """Return when the signal of a `rise_time` first reached 90 % of its step, if it did."""
    with contextlib.suppress(NotMeasurable):
        for window in windows_of(record, planned):
            return Measurer(record, planned).select(window).rise_interval_s()[1]
    return None


def take_measurement(record: RunFolder, planned: PlannedMeasurement) -> MeasurementResult:
    measurer = Measurer(record, planned)
    return measurement_result(record, planned, [measurer.take_in(window) for window in windows_of(record, planned)])


def first_response(record: RunFolder, output: str, input: str, during: str | None) -> frequency.FrequencyResponse:
    """Return the response in the first pass through a step, or in the whole run. Raises NotMeasurable."""
    planned = PlannedMeasurement(name=output, kind="bandwidth", expression=output, input=input, during=during)
    return Measurer(record, planned).select(windows_of(record, planned)[0]).response()


def measurement_result(record: RunFolder, planned: PlannedMeasurement, windows: Sequence[Taken]) -> MeasurementResult:
    parse, units = parse_condition if planned.kind == "time_from" else parse_value, record.running.units
    expression = parse(planned.expression, units)
    result = MeasurementResult(
        **{key: given for key, given in planned.to_json().items() if given is not None},
        value=None,
        unit=unit_of_result(planned.kind, expression.unit, parse_value(planned.against or "time", units).unit),
        passed=None,
        failed=False,
        margin=None,
        vacuous=is_vacuous(record, expression.signals, planned.when, planned.to) or not can_fail_in(record, planned),
    )
    values = np.array([window.value for window in windows])
    if window := next((window for window in windows if window.missing), None):
        where = f"in the pass from {window.within.first_s:.6g} s, " if window.within and len(windows) > 1 else ""
        result.missing = f"{where}{window.missing}"
    if not windows:
        result.missing = NO_DATA
    if len(windows) > 1 and np.isfinite(values).any():
        result.series = _series_of(record, [window.within for window in windows if window.within], values)
    return _judged(result, values[np.isfinite(values)])


def supplied_measurement(event: Measured) -> MeasurementResult:
    """Return a figure from `run.measure` as a measurement."""
    fields = {key: given for key, given in event.to_json().items() if given is not None} | {"kind": SUPPLIED}
    result = MeasurementResult.of(
        **fields | {"expression": "", "value": None, "passed": None, "broken": False, "margin": None}
    )
    if event.value is None:
        result.missing = "the test supplied a value that is not a number"
    return _judged(result, np.array([] if event.value is None else [event.value]))


def _judged(result: MeasurementResult, values: Values) -> MeasurementResult:
    """Set the result's value, and compare it with its limits. A value that fails counts even if others are missing."""
    if len(values) and result.has_limits:
        low, high = -math.inf if result.min is None else result.min, math.inf if result.max is None else result.max
        margins = np.minimum(values - low, high - values)
        result.value, result.margin = float(values[np.argmin(margins)]), float(margins.min())
        result.passed, result.failed = result.margin >= 0, result.margin < 0
    elif len(values):
        result.value = float(values.mean())
    if result.missing:
        result.passed = False
    return result


def _series_of(record: RunFolder, passes: list[Pass], values: Values) -> Series:
    assert record.plan.procedure
    steps, is_known = [record.plan.procedure.steps[one.number] for one in passes], np.isfinite(values)
    variables = {name: [step.variables[name] for step in steps] for name in steps[0].variables}
    variables = {name: levels for name, levels in variables.items() if len(set(levels)) > 1}
    indices, known = np.flatnonzero(is_known), values[is_known]
    has_drift = not variables and len(known) > 2
    return Series.of(
        values=values,
        times_s=[one.first_s for one in passes],
        cycles=[one.cycle for one in passes],
        variables=variables,
        mean=known.mean(),
        deviation=known.std(ddof=1) if len(known) > 1 else 0.0,
        drift=fit_line(indices.astype(float), known).slope * np.ptp(indices) if has_drift else None,
    )
