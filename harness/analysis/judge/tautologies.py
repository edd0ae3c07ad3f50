"""Recognises the checks and limits that no values of their signals could fail."""

import dataclasses
from collections.abc import Collection, Mapping

from twinrig.config.expressions import parse_condition, parse_value
from twinrig.config.satisfiable import is_possible
from twinrig.loop.evaluator import Op
from twinrig.record.plan import PlannedCheck, PlannedMeasurement
from twinrig.record.reader import RunFolder

_WITHIN_THE_SIGNALS_RANGE = ("value", "mean", "lowest", "highest", "percentile")  # kinds of measurement


def can_fail_in(record: RunFolder, planned: PlannedCheck | PlannedMeasurement) -> bool:
    """Return False only if it is certain that it could not have failed in that run."""
    end_s = record.running.last().get("time") if record.ran_to_its_end else None
    return can_fail(planned, record.running.units, record.plan.axes, end_s)


def can_fail(
    planned: PlannedCheck | PlannedMeasurement, units: Mapping[str, str], axes: Collection[str], end_s: float | None
) -> bool:
    """`units` lists the signals, and `axes` the drives. `end_s` is the time of the last tick, if that is known."""
    if isinstance(planned, PlannedMeasurement):
        return _can_exceed_limits(planned, units, axes)
    if planned.frames:
        return True
    outcomes = [(parse_condition(planned.expression, units), planned.kind == "never")]
    if planned.trigger and not planned.held_for_s:  # a response in the trigger's own tick is enough
        outcomes.append((parse_condition(planned.trigger, units), True))
    return all(is_possible(*outcomes, axes=axes, between_s=span_s) for span_s in _spans_to_fail_in(planned, end_s))


def _spans_to_fail_in(check: PlannedCheck, end_s: float | None) -> list[tuple[float, float] | None]:
    """Return spans of time, in each of which the check's condition must be violated for it to fail."""
    if end_s is None:
        return [None]
    from_s, until_s = check.between_s or (0.0, end_s)
    if check.kind == "finally":
        return [(end_s, end_s)]
    if check.kind == "eventually" and not (check.held_for_s or check.between_s):
        return [(0.0, 0.0), (end_s, end_s)]
    return [(from_s, max(from_s, min(until_s + check.held_for_s + check.within_s, end_s)))]


def _can_exceed_limits(planned: PlannedMeasurement, units: Mapping[str, str], axes: Collection[str]) -> bool:
    if not planned.has_limits:
        return True
    if planned.kind == "time_from":  # between equivalent conditions it is always 0
        start, end = (parse_condition(str(text), units) for text in (planned.expression, planned.to))
        return any(is_possible((start, result), (end, not result), axes=axes) for result in (True, False))
    if planned.kind not in (*_WITHIN_THE_SIGNALS_RANGE, "rms"):
        return True
    value = parse_value(planned.expression, units)
    code = (*value.code, (Op.ABS, 0.0)) if planned.kind == "rms" else value.code
    return any(
        is_possible((dataclasses.replace(value, code=(*code, (Op.CONSTANT, limit), (beyond, 0.0))), True), axes=axes)
        for limit, beyond in ((planned.min, Op.BELOW), (planned.max, Op.ABOVE))
        if limit is not None
    )
