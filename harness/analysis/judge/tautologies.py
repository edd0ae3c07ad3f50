"""Recognises the checks and limits that no values of their signals could fail."""

import dataclasses
from collections.abc import Collection, Mapping

from twinrig.config.expressions import parse_condition, parse_value
from twinrig.config.satisfiable import is_possible
from twinrig.loop.evaluator import Op
from twinrig.record.plan import PlannedCheck, PlannedMeasurement

_WITHIN_THE_SIGNALS_RANGE = ("value", "mean", "lowest", "highest", "percentile")  # kinds of measurement


def can_fail(planned: PlannedCheck | PlannedMeasurement, units: Mapping[str, str], axes: Collection[str]) -> bool:
    """Return False only if it is certain that it cannot fail. `units` lists the signals, and `axes` the drives."""
    if isinstance(planned, PlannedMeasurement):
        return _can_exceed_limits(planned, units, axes)
    if planned.frames:
        return True
    outcomes = [(parse_condition(planned.expression, units), planned.kind == "never")]
    if planned.trigger and not planned.held_for_s:  # a response in the trigger's own tick is enough
        outcomes.append((parse_condition(planned.trigger, units), True))
    return is_possible(*outcomes, axes=axes)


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
