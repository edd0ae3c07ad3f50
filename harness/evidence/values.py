"""Signals and expressions over the recorded rows, as far as they are known."""

import numpy as np

from twinrig.evidence.freshness import is_stale
from twinrig.evidence.record import Record
from twinrig.evidence.temporal import Values
from twinrig.files.expressions import Expression
from twinrig.loop.axis import MEASURED
from twinrig.loop.evaluator import HAIR, evaluate_table


def known_values(record: Record, signal: str) -> Values:
    """NaN where readback is too old to count."""
    values = record.running[signal]
    values[is_stale(record.plan, signal, record.running.__getitem__)] = np.nan
    return values


def _table(record: Record, expression: Expression) -> Values:
    table = np.empty((len(expression.signals), record.running.rows))
    for row, name in zip(table, expression.signals, strict=True):
        row[:] = known_values(record, name)
    return table


def values_of(record: Record, expression: Expression) -> Values:
    return evaluate_table(expression.code, _table(record, expression))[0]


def margins_of(record: Record, condition: Expression) -> Values:
    """Above 0 where it is true, below 0 where it is false, and NaN where that is not known."""
    margins, truths = evaluate_table(condition.code, _table(record, condition))
    ties = margins == 0
    margins[ties] = np.where(truths[ties], HAIR, -HAIR)  # so that min, max and negation carry the truth along
    return margins


def is_vacuous(record: Record, expression: Expression) -> bool:
    """On `sim` the axis is its twin, so the two cannot but agree."""
    return any(
        axis["is_twin"] and f"{name}.{field}" in expression.signals
        for name, axis in record.plan["axes"].items()
        for field in MEASURED
        if any(signal.startswith((f"{name}.twin.{field}", f"{name}.ahead.{field}")) for signal in expression.signals)
    )


def describe_unknown(times: Values) -> str:
    return f"its signals are missing or not numbers in {len(times)} ticks, from {times[0]:.4g} s"
