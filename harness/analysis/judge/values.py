"""Evaluates signals and expressions over the recorded rows. An unknown value is NaN."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.temporal import EPSILON_S, Rows, Values, rising_edges
from twinrig.config.expressions import Expression, parse_condition
from twinrig.loop.axis import MEASURED
from twinrig.loop.evaluator import TIE_MARGIN, evaluate_table
from twinrig.record.freshness import age_signal_of, is_stale
from twinrig.record.reader import RunFolder

_MAX_SIGNALS_SHOWN = 5


def known_values(record: RunFolder, signal: str) -> Values:
    """Return a signal, with NaN where its readback is too old to count."""
    values = record.running[signal]
    values[is_stale(record.plan, signal, record.running.__getitem__)] = np.nan
    # A step's start is a sum of durations, whose rounding error must not decide `step.time >= 0 s` in its first tick.
    return np.round(values, 9) if signal == "step.time" else values


def _table(record: RunFolder, expression: Expression) -> Values:
    table = np.empty((len(expression.signals), record.running.rows))
    for row, name in zip(table, expression.signals, strict=True):
        row[:] = known_values(record, name)
    return table


def values_of(record: RunFolder, expression: Expression) -> Values:
    return evaluate_table(expression.code, _table(record, expression))[0]


def margins_of(record: RunFolder, condition: Expression) -> Values:
    """Return a condition's margin: above 0 where it is true, below 0 where it is false, and NaN where unknown."""
    return _margins(condition, _table(record, condition))


def events_of(record: RunFolder, condition: Expression, margins: Values) -> NDArray[np.bool_]:
    """Flag the rows in which a condition turns true. One on the step's own time begins anew with each step."""
    events, signals = rising_edges(margins), record.running
    if "step.time" in condition.signals and all(name.startswith("step.") for name in condition.signals):
        begins_step = (np.diff(signals["step.count"], prepend=0.0) != 0) & (signals["step.done"] == 0)
        events |= begins_step & (margins > 0)
    return events


def _margins(condition: Expression, table: Values) -> Values:
    margins, is_true = evaluate_table(condition.code, table)
    ties = margins == 0
    margins[ties] = np.where(
        is_true[ties], TIE_MARGIN, -TIE_MARGIN
    )  # so that min, max and negation keep the condition's result
    return margins


def deciding_values(expression: Expression, row: Mapping[str, float]) -> dict[str, float]:
    """Return an expression's signals in a row. Of many, as in a vector, keep those that its result depends on there."""
    values = {name: row[name] for name in expression.signals}
    if len(values) <= _MAX_SIGNALS_SHOWN:
        return values
    column = np.array(list(values.values()))[:, None]
    nudges = np.diag(1e-6 * np.maximum(np.abs(np.nan_to_num(column[:, 0])), 1.0))
    results = evaluate_table(expression.code, np.hstack([column, column + nudges, column - nudges]))[0]
    decides = (results[1:] != results[0]).reshape(2, -1).any(axis=0)
    return dict(itertools.compress(values.items(), decides)) or values


@dataclass(frozen=True)
class Extremes:
    """An expression's least or greatest value in each tick, over all the samples that arrived for it."""

    values: Values
    signals: Sequence[str] = ()
    rows: Rows = field(default_factory=lambda: np.empty(0, np.intp))  # those whose extreme a replaced sample gave
    samples: Values = field(default_factory=lambda: np.empty((0, 0)))  # its signals, in one column for each such row

    def sample_in(self, row: int) -> dict[str, float]:
        """Return the signals of the replaced sample that gave a row's extreme, if one did."""
        columns = np.flatnonzero(self.rows == row)
        return dict(zip(self.signals, self.samples[:, columns[0]].tolist(), strict=True)) if len(columns) else {}


def extremes_of(record: RunFolder, expression: Expression, sign: int, *, is_condition: bool) -> Extremes:
    """Return the greatest in each tick for `sign` +1, and the least for -1. A condition gives its margin."""

    def evaluate(table: Values) -> Values:
        return _margins(expression, table) if is_condition else evaluate_table(expression.code, table)[0]

    table = _table(record, expression)
    values = evaluate(table)
    rows, replaced, is_given = _replaced_samples(record, expression)
    if not len(rows):
        return Extremes(values)
    # A replaced sample came between two ticks, so other signals may have had the value of either. The milder counts.
    is_given &= ~np.isnan(table[:, rows])
    tables = [np.where(is_given, replaced, table[:, others]) for others in (rows, np.maximum(rows - 1, 0))]
    now, before = (sign * evaluate(np.ascontiguousarray(one)) for one in tables)
    signed, of_samples = sign * values, np.where(np.isnan(now), now, np.fmin(now, before))
    beyond = np.flatnonzero(~(of_samples <= signed[rows]))
    np.maximum.at(signed, rows[beyond], of_samples[beyond])
    decisive = beyond[of_samples[beyond] == signed[rows[beyond]]]
    return Extremes(sign * signed, expression.signals, rows[decisive], tables[0][:, decisive])


def _replaced_samples(record: RunFolder, expression: Expression) -> tuple[Rows, Values, NDArray[np.bool_]]:
    """Return each replaced sample's row, its values of the expression's signals, and which of those it has."""
    names, log = record.plan.sampled_signals, record.replaced_samples
    places = np.array([expression.signals.index(name) if name in expression.signals else -1 for name in names], np.intp)
    if not log.rows or not (places >= 0).any():
        return np.empty(0, np.intp), np.empty((0, 0)), np.empty((0, 0), bool)
    times, place_of, log_times = record.running["time"], places[log["signal"].astype(np.intp)], log["time"]
    kept = (place_of >= 0) & (log_times <= times.max(initial=-1.0) + EPSILON_S)
    _, first, sample_of = np.unique(log["sample"][kept], return_index=True, return_inverse=True)
    values = np.zeros((len(expression.signals), len(first)))
    is_given = np.zeros(values.shape, bool)
    values[place_of[kept], sample_of], is_given[place_of[kept], sample_of] = log["value"][kept], True
    return np.searchsorted(times, log_times[kept][first] - EPSILON_S), values, is_given


def sample_times_s(record: RunFolder, expression: Expression) -> Values:
    """Return, for each row, when the slowest of the expression's signals was last sampled."""
    times_s = record.running["time"]
    ages = {age for signal in expression.signals if (age := age_signal_of(record.plan, signal))}
    sampled_s = [np.round(times_s - record.running[age], 9) for age in sorted(ages)]
    return min(sampled_s, key=lambda one: np.count_nonzero(one[1:] != one[:-1]), default=times_s)


def _is_stimulus(signal: str) -> bool:
    """Whether the scenario alone determines the signal."""
    return signal == "time" or signal.startswith(("inputs.", "step."))


def is_vacuous(record: RunFolder, signals: Sequence[str], *events: str | None) -> bool:
    """Whether an expression with these signals says nothing about the device.

    That is so if it reads only a twin, the scenario's own stimulus and the timing of virtual time, or if it compares a
    twin with itself. `events` are the conditions that choose when it is evaluated.
    """
    if "step.time" in signals and record.plan.procedure and any(step.until for step in record.plan.procedure.steps):
        return False  # the device decides how long such a step lasts
    if all(map(_is_stimulus, signals)):  # the time of an event does say something, if the event does
        conditions = (parse_condition(text, record.running.units) for text in events if text)
        signals = [*signals, *(signal for condition in conditions for signal in condition.signals)]
    plan = record.plan
    modelled = [f"{name}.{kind}." for name, axis in plan.axes.items() if not axis.is_twin for kind in ("twin", "ahead")]
    if plan.world_reads_twin:
        modelled.append("world.")
    if not plan.realtime:
        modelled += ["tick.late", "tick.work", "tick.missed"]
    if signals and all(_is_stimulus(signal) or signal.startswith(tuple(modelled)) for signal in signals):
        return True
    return any(
        signal.startswith((f"{name}.twin.{quantity}", f"{name}.ahead.{quantity}"))
        for name, axis in plan.axes.items()
        for quantity in MEASURED
        if axis.is_twin and f"{name}.{quantity}" in signals
        for signal in signals
    )


def describe_unknown(times: Values) -> str:
    advice = ". If the first sample comes late, start its `between` later" if times[0] == 0 else ""
    return f"its signals are missing or not numbers in {len(times)} ticks, from {times[0]:.4g} s{advice}"
