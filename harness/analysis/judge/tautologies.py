"""Recognises the checks and limits that no values of their signals could fail."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Mapping

from twinrig.analysis.judge.temporal import EPSILON_S, Rows, Timeline
from twinrig.config.expressions import Expression, names_in, parse_condition, parse_value
from twinrig.config.satisfiable import is_possible
from twinrig.loop.evaluator import Op
from twinrig.record.plan import PlannedCheck, PlannedMeasurement, Window, is_progress_signal
from twinrig.record.reader import RunFolder

_WITHIN_THE_SIGNALS_RANGE = ("value", "mean", "lowest", "highest", "percentile")  # kinds of measurement
_NEVER_NEGATIVE = ("time_from", "rise_time", "settling_time", "overshoot")
_Ranges = Mapping[str, tuple[float, float]]


def can_fail_in(record: RunFolder, planned: PlannedCheck | PlannedMeasurement) -> bool:
    """Return False only if it is certain that it could not have failed in that run."""
    end_s = record.running.last().get("time") if record.ran_to_its_end else None
    if isinstance(planned, PlannedCheck) and planned.pass_of:  # it can fail if it could in any of its passes
        planned = planned.model_copy(update={"during": planned.pass_of, "between_s": None})
    if _is_fixed_step_time(record, planned):
        return False
    ranges = {**_ranges_in_window(record, planned), **_step_ranges(record, planned.during)}
    return can_fail(planned, record.running.units, record.plan.axes, end_s, ranges, record.plan.period_s)


def _is_fixed_step_time(record: RunFolder, planned: PlannedCheck | PlannedMeasurement) -> bool:
    """Whether it only reads `step.time`, where the scenario alone decides that: at a start, or without an `until`."""
    if not (procedure := record.plan.procedure) or not planned.during or names_in(planned.expression) != {"step.time"}:
        return False
    if isinstance(planned, PlannedMeasurement) and (planned.when or planned.to or not planned.has_limits):
        return False
    spans = procedure.spans[planned.during].numbers
    has_until = any(step.until for first, last in spans for step in procedure.steps[first : last + 1])
    return planned.kind == "lowest" or not (has_until or getattr(planned, "trigger", None))


def _step_ranges(record: RunFolder, during: str | None) -> _Ranges:
    """Return the ranges that a procedure gives `step.time`, `step.cycle` and its variables, in one step or in all."""
    if not (procedure := record.plan.procedure) or not record.running.last().get("step.done"):
        return {}
    spans = procedure.spans[during].numbers if during else [(0, len(procedure.steps) - 1)]
    steps = [step for first, last in spans for step in procedure.steps[first : last + 1]]
    ranges = {"step.time": (0.0, max(step.length_s for step in steps))}
    ranges["step.cycle"] = (0.0, record.running.last()["step.cycle"])
    for name in procedure.units:
        if levels := [step.variables[name] for step in steps if name in step.variables]:
            ranges[f"step.{name}"] = (min(levels), max(levels))
    return ranges


def is_scheduled(record: RunFolder, signal: str) -> bool:
    """Whether neither the device nor a fault can change the signal. A waveform follows the policy's clock."""
    if signal.startswith("step."):
        return (procedure := record.plan.procedure) is not None and not any(step.until for step in procedure.steps)
    return signal == "time" or (
        signal.startswith("inputs.") and all(one.stage != "clock" for one in record.plan.faults)
    )


def is_guard(record: RunFolder, signal: str) -> bool:
    """Whether the signal tells where the test is, so that a condition on it turns a check on and off."""
    return (is_progress_signal(signal) and signal.startswith(("step.", "fault."))) or is_scheduled(record, signal)


def guard_ranges(record: RunFolder, signals: Iterable[str], rows: Rows) -> dict[str, tuple[float, float]]:
    """Return the range in those rows of each guard. A step with an `until` could have lasted up to its `within`."""
    values = {name: record.running[name][rows] for name in signals if is_guard(record, name)}
    ranges = {name: (float(one.min()), float(one.max())) for name, one in values.items()}
    if "step.time" in ranges:  # as the checks read it
        ranges["step.time"] = (round(ranges["step.time"][0], 9), round(ranges["step.time"][1], 9))
    if (procedure := record.plan.procedure) and (clocks := ranges.keys() & {"time", "step.time"}):
        numbers = set(record.running["step.number"][rows].tolist())
        waits_s = [step.length_s for number, step in enumerate(procedure.steps) if step.until and number in numbers]
        if waits_s and "step.time" in clocks:
            ranges["step.time"] = (ranges["step.time"][0], max(ranges["step.time"][1], *waits_s))
        if waits_s and "time" in clocks:
            ranges["time"] = (ranges["time"][0], ranges["time"][1] + sum(waits_s))
    return ranges


def may_be(record: RunFolder, condition: Expression, result: bool, rows: Rows) -> bool:
    """Return False if the guards alone keep the condition from having that result in those rows."""
    ranges = guard_ranges(record, condition.signals, rows)
    return not ranges or is_possible((condition, result), axes=record.plan.axes, ranges=ranges)


def is_guarded(record: RunFolder, check: PlannedCheck) -> bool:
    """Whether its guards alone satisfied a check in this window, which only a procedure's record can tell."""
    names = names_in(check.expression)
    if not (check.pass_of or any(name.startswith("step.") for name in names)):
        return False
    if not any(is_guard(record, name) for name in names):
        return False
    from_s, until_s = check.between_s or (0.0, math.inf)
    if not len(rows := Timeline.of(record).rows((from_s, until_s + check.within_s + check.held_for_s))):
        return False
    spans = [rows[-1:] if check.kind == "finally" else rows]
    if check.is_met_by_one_tick:
        spans = [rows[:1], rows[-1:]]
    condition = parse_condition(check.expression, record.running.units)
    return not all(may_be(record, condition, check.kind == "never", span) for span in spans)


def _ranges_in_window(record: RunFolder, planned: PlannedCheck | PlannedMeasurement) -> _Ranges:
    """Return the range in the check's window of each waveform, and of the `active` of each fault that was injected."""
    if isinstance(planned, PlannedMeasurement) or planned.frames or planned.during or not record.ran_to_its_end:
        return {}
    from_s, until_s = planned.between_s or (0.0, math.inf)
    if not len(rows := Timeline.of(record).rows((from_s, until_s + planned.within_s + planned.held_for_s))):
        return {}
    names = [name for name in names_in(planned.expression) if name in record.running]
    active = {
        one.active_signal: record.running[one.active_signal] for one in record.plan.faults if one.active_signal in names
    }
    ranges = {signal: (float(one[rows].min()), float(one[rows].max())) for signal, one in active.items() if one.any()}
    return ranges | guard_ranges(record, [name for name in names if name.startswith("inputs.")], rows)


def can_fail(
    planned: PlannedCheck | PlannedMeasurement,
    units: Mapping[str, str],
    axes: Collection[str],
    end_s: float | None,
    ranges: _Ranges | None = None,
    period_s: float = math.inf,
) -> bool:
    """`units` lists the signals, and `axes` the drives. `end_s` is the time of the last tick, if that is known."""
    if isinstance(planned, PlannedMeasurement):
        return _can_exceed_limits(planned, units, axes)
    if planned.frames:
        return True
    condition = parse_condition(planned.expression, units)
    outcomes = [(condition, planned.kind == "never")]
    if planned.trigger:
        trigger = parse_condition(planned.trigger, units)
        if not _can_miss_deadline(planned, trigger, condition, period_s):
            return False
        if not planned.held_for_s:  # a response in the trigger's own tick is enough
            outcomes.append((trigger, True))
    spans = [] if end_s is None or planned.during else _spans_to_fail_in(planned, condition, end_s, period_s)
    times = [{"time": (first - EPSILON_S, last + EPSILON_S)} for first, last in spans]
    return all(is_possible(*outcomes, axes=axes, ranges={**(ranges or {}), **time}) for time in times or [{}])


def _can_miss_deadline(check: PlannedCheck, trigger: Expression, response: Expression, period_s: float) -> bool:
    """Whether the response could still be false in the last tick that a trigger allows for it."""
    if "time" not in response.signals or check.during or not math.isfinite(period_s):
        return True
    later = dataclasses.replace(response, signals=tuple(f"later {name}" for name in response.signals))
    delay = ((Op.SIGNAL, 1.0), (Op.SIGNAL, 0.0), (Op.SUBTRACT, 0.0))
    least_s = math.floor((check.within_s + EPSILON_S) / period_s) * period_s - EPSILON_S
    is_due = Expression("", (*delay, (Op.CONSTANT, least_s), (Op.AT_LEAST, 0.0)), ("time", "later time"), "s")
    from_s, until_s = check.between_s or (0.0, math.inf)
    ranges = {"time": (from_s - EPSILON_S, until_s + EPSILON_S)}
    return is_possible((trigger, True), (later, False), (is_due, True), ranges=ranges)


def _spans_to_fail_in(check: PlannedCheck, condition: Expression, end_s: float, period_s: float) -> list[Window]:
    """Return spans of time, in each of which the check's condition must be violated for it to fail."""
    from_s, until_s = check.between_s or (0.0, end_s)
    if check.kind == "finally":
        return [(end_s, end_s)]
    spans = [(from_s, max(from_s, min(until_s + check.held_for_s + check.within_s, end_s)))]
    if check.kind != "eventually" or "time" not in condition.signals:
        return spans
    if not (check.held_for_s or check.between_s):
        spans += [(0.0, 0.0), (end_s, end_s)]
    # One interval in which the time alone makes it true is enough, and such an interval ends at a constant.
    until_s = min(until_s, end_s)
    constants = (value for op, value in condition.code if op == Op.CONSTANT and from_s < value < until_s)
    for first, last in itertools.pairwise(sorted({from_s, until_s, *constants})):
        if last - first > check.held_for_s + 2 * period_s:
            spans.append((first + 2 * EPSILON_S, last - 2 * EPSILON_S))
    return spans


def _can_exceed_limits(planned: PlannedMeasurement, units: Mapping[str, str], axes: Collection[str]) -> bool:
    if not planned.has_limits:
        return True
    if planned.kind in _NEVER_NEGATIVE and planned.max is None and (planned.min or 0.0) <= 0:
        return False
    if planned.kind == "time_from":
        start, end = (parse_condition(str(text), units) for text in (planned.expression, planned.to))
        return _can_be_apart(start, end, axes)
    if planned.kind not in (*_WITHIN_THE_SIGNALS_RANGE, "rms"):
        return True
    value = parse_value(planned.expression, units)
    code = (*value.code, (Op.ABS, 0.0)) if planned.kind == "rms" else value.code
    event = [(parse_condition(planned.when, units), True)] if planned.when else []
    beyond = [
        dataclasses.replace(value, code=(*code, (Op.CONSTANT, limit), (op, 0.0)))
        for limit, op in ((planned.min, Op.BELOW), (planned.max, Op.ABOVE))
        if limit is not None
    ]
    return any(is_possible((condition, True), *event, axes=axes) for condition in beyond)


def _can_be_apart(start: Expression, end: Expression, axes: Collection[str]) -> bool:
    """Whether `end` can turn true later than `start`. It cannot if it only adds the threshold, as `>=` does to `>`."""
    is_later = is_possible((start, True), (end, False), axes=axes)
    return is_later or is_possible((start, False), (end, True), axes=axes, without_ties=True)
