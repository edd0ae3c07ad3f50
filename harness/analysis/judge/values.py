"""Signals and expressions over the recorded rows, as far as they are known."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.temporal import EPSILON_S, Rows, Values
from twinrig.config.expressions import Expression, names_in, parse_condition
from twinrig.loop.axis import MEASURED
from twinrig.loop.evaluator import HAIR, evaluate_table
from twinrig.record.freshness import is_stale
from twinrig.record.reader import RunFolder


def known_values(record: RunFolder, signal: str) -> Values:
    """NaN where readback is too old to count."""
    values = record.running[signal]
    values[is_stale(record.plan, signal, record.running.__getitem__)] = np.nan
    return values


def _table(record: RunFolder, expression: Expression) -> Values:
    table = np.empty((len(expression.signals), record.running.rows))
    for row, name in zip(table, expression.signals, strict=True):
        row[:] = known_values(record, name)
    return table


def values_of(record: RunFolder, expression: Expression) -> Values:
    return evaluate_table(expression.code, _table(record, expression))[0]


def margins_of(record: RunFolder, condition: Expression) -> Values:
    """Above 0 where it is true, below 0 where it is false, and NaN where that is not known."""
    return _margins(condition, _table(record, condition))


def _margins(condition: Expression, table: Values) -> Values:
    margins, truths = evaluate_table(condition.code, table)
    ties = margins == 0
    margins[ties] = np.where(truths[ties], HAIR, -HAIR)  # so that min, max and negation carry the truth along
    return margins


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
    names, log = record.plan.get("sampled_signals", []), record.replaced_samples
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


def is_vacuous(record: RunFolder, expression: "Expression | Reading") -> bool:
    """Whether it says nothing of the drive: it reads only a twin, or on `sim` compares the twin with itself."""
    twins = tuple(
        f"{name}.{kind}."
        for name, axis in record.plan["axes"].items()
        if not axis["is_twin"]
        for kind in ("twin", "ahead")
    )
    twins += ("world.",) if record.plan.get("world_reads_twin") else ()
    if expression.signals and all(signal.startswith(twins) for signal in expression.signals):
        return True
    return any(
        axis["is_twin"] and f"{name}.{quantity}" in expression.signals
        for name, axis in record.plan["axes"].items()
        for quantity in MEASURED
        if any(
            signal.startswith((f"{name}.twin.{quantity}", f"{name}.ahead.{quantity}")) for signal in expression.signals
        )
    )


def describe_unknown(times: Values) -> str:
    advice = ". If the first sample comes late, start its `between` later" if times[0] == 0 else ""
    return f"its signals are missing or not numbers in {len(times)} ticks, from {times[0]:.4g} s{advice}"


class Reading(NamedTuple):
    """The signals that a check, a measurement or a wait reads, and when."""

    name: str
    signals: Sequence[str]
    from_s: float
    until_s: float
    is_window: bool  # as opposed to one instant, for which a recent sample is enough
    is_judged: bool  # as opposed to a measurement without limits
    planned: Mapping[str, Any] | None = None  # of a check or a measurement


def readings_of(record: RunFolder) -> Iterator[Reading]:
    def signals_in(item: Mapping[str, Any], *keys: str) -> list[str]:
        names = (name for key in keys if item.get(key) for name in names_in(item[key]))
        return [name for name in dict.fromkeys(names) if name in record.running]

    end_s = record.running.last().get("time", 0.0)
    for check in (check for check in record.plan["checks"] if check["kind"] != "frames"):
        is_final = check["kind"] == "finally"
        from_s, until_s = check["between_s"] or (end_s if is_final else 0.0, end_s)
        until_s += check.get("within_s", 0.0) + check.get("held_for_s", 0.0)
        signals = signals_in(check, "trigger", "expression")
        yield Reading(f"the check {check['name']}", signals, from_s, until_s, not is_final, True, check)
    for item in record.plan.get("measurements", ()):
        is_instant = item["at_s"] is not None
        from_s, until_s = (item["at_s"],) * 2 if is_instant else item["between_s"] or (0.0, end_s)
        has_limits = item["min"] is not None or item["max"] is not None
        signals = signals_in(item, "expression", "when", "to")
        yield Reading(f"the measurement {item['name']}", signals, from_s, until_s, not is_instant, has_limits, item)
    for wait in (wait for wait in record.events_of("waited") if "frame" not in wait):
        signals = signals_in(wait, "condition")
        yield Reading(f"the wait for `{wait['condition']}`", signals, wait["time_s"], wait["time_s"], False, True)


def times_when_true(record: RunFolder, condition: str, from_s: float, until_s: float) -> Values:
    times, margins = record.running["time"], margins_of(record, parse_condition(condition, record.running.units))
    return times[(times >= from_s - EPSILON_S) & (times <= until_s + EPSILON_S) & (margins > 0)]


def decided_at_s(record: RunFolder, reading: Reading) -> float:
    """Return when later data stops mattering: once an `eventually` is met, or a `time_from` has reached its `to`."""
    planned, until_s = reading.planned or {}, reading.until_s
    if planned.get("kind") not in ("eventually", "time_from"):
        return until_s
    true_s = times_when_true(record, planned["expression"], reading.from_s, until_s)
    if planned.get("to") and len(true_s):
        true_s = times_when_true(record, planned["to"], true_s[0], until_s)
    if planned.get("held_for_s"):
        return min(_first_lasting_s(true_s, planned["held_for_s"], record.plan["period_s"]), until_s)
    return float(true_s.min(initial=until_s))


def _first_lasting_s(true_s: Values, held_for_s: float, period_s: float) -> float:
    """Return the first time at which a condition had been true for that long without a break."""
    ticks = max(round(held_for_s / period_s), 1)
    is_unbroken = true_s[ticks:] - true_s[:-ticks] < (ticks + 0.5) * period_s
    return float(true_s[ticks:][is_unbroken].min(initial=np.inf))
