"""Finds when a check stops judging because of its guards: its conditions on the time, steps, waveforms and faults."""

import bisect
import math

import numpy as np

from twinrig.analysis.judge.tautologies import is_guard, is_scheduled, may_be
from twinrig.analysis.judge.temporal import Rows, Timeline
from twinrig.analysis.judge.values import events_of, margins_of
from twinrig.config.expressions import Expression, names_in, parse_condition
from twinrig.record.plan import PlannedCheck
from twinrig.record.reader import RunFolder

_NEVER_JUDGED_S = 0.0  # a window that is guarded throughout covers nothing, not even what came before it


def judges_in(record: RunFolder, check: PlannedCheck, rows: Rows) -> bool:
    """Return False if its guards alone satisfy the check's condition in all of those rows."""
    if check.kind not in ("always", "never"):
        return True
    return may_be(record, parse_condition(check.expression, record.running.units), check.kind == "never", rows)


def may_be_triggered(record: RunFolder, check: PlannedCheck, rows: Rows) -> bool:
    """Return False if its guards alone keep a `whenever` from being triggered in those rows."""
    trigger = parse_condition(str(check.trigger), record.running.units)
    if all(is_scheduled(record, name) for name in trigger.signals):
        return bool(events_of(record, trigger, margins_of(record, trigger))[rows].any())
    return may_be(record, trigger, True, rows)


def guarded_from_s(record: RunFolder, check: PlannedCheck) -> float:
    """Return the time after which its guards alone keep the check from failing, or infinity."""
    if not any(is_guard(record, name) for name in names_in(check.trigger or check.expression)):
        return math.inf
    units, timeline = record.running.units, Timeline.of(record)
    if not len(rows := timeline.rows(check.between_s)):
        return math.inf
    if check.kind in ("always", "never"):
        last = _last_row_that_may_be(record, parse_condition(check.expression, units), check.kind == "never", rows)
        return _NEVER_JUDGED_S if last is None else math.inf if last == rows[-1] else float(timeline.times[last])
    if not check.trigger:
        return math.inf
    trigger = parse_condition(check.trigger, units)
    if all(is_scheduled(record, name) for name in trigger.signals):  # no fault can add an event
        events = rows[events_of(record, trigger, margins_of(record, trigger))[rows]]
        if len(events):
            return _responded_at_s(record, check, int(events[-1]))
        return _NEVER_JUDGED_S if check.pass_of else math.inf
    if (last := _last_row_that_may_be(record, trigger, True, rows)) is None:
        return _NEVER_JUDGED_S
    return math.inf if last == rows[-1] else float(timeline.times[last] + check.within_s + check.held_for_s)


def _last_row_that_may_be(record: RunFolder, condition: Expression, result: bool, rows: Rows) -> int | None:
    """Return the last of the rows from which on the condition could have that result."""
    if may_be(record, condition, result, rows[-1:]):
        return int(rows[-1])
    count = bisect.bisect(range(len(rows)), False, key=lambda n: not may_be(record, condition, result, rows[n:]))
    return int(rows[count - 1]) if count else None


def _responded_at_s(record: RunFolder, check: PlannedCheck, trigger_row: int) -> float:
    """Return when the response to that trigger was complete, or else when it was due."""
    timeline = Timeline.of(record)
    margins = np.nan_to_num(margins_of(record, parse_condition(check.expression, record.running.units)), nan=-1.0)
    responses_s = timeline.times[trigger_row:][timeline.min_over(margins, check.held_for_s, -1.0)[trigger_row:] > 0]
    return float(responses_s.min(initial=timeline.times[trigger_row] + check.within_s)) + check.held_for_s
