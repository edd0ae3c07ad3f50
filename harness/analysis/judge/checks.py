"""Judges checks and expected events over the recorded rows."""

import dataclasses
import math
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from twinrig.analysis.judge.frame_checks import frame_margins, judge_frames
from twinrig.analysis.judge.passes import Windowed, windows_of
from twinrig.analysis.judge.tautologies import can_fail_in, is_guarded
from twinrig.analysis.judge.temporal import EPSILON_S, Rows, Timeline, Values, reported
from twinrig.analysis.judge.values import (
    Extremes,
    deciding_values,
    describe_unknown,
    events_of,
    extremes_of,
    is_vacuous,
    margins_of,
)
from twinrig.config.expressions import parse_condition
from twinrig.record.findings import CheckFinding
from twinrig.record.plan import PlannedCheck
from twinrig.record.reader import RunFolder
from twinrig.record.result import CheckResult, DriveEvent, ExpectationResult

NO_DATA, NEVER_TRIGGERED = "its window has no data", "it was never triggered"
NO_NEW_SAMPLE = "its window has no new sample"
TRUE_FROM_THE_START = "its only trigger is the first tick, in which its response was already true"
LARGEST_MARGIN = sys.float_info.max  # stored in place of an infinite margin, since JSON has no infinity
_UNKNOWN = (-np.inf, np.inf)  # the worst and the best that a margin may be where it is not recorded


@dataclass
class Finding:
    missing: str | None = None  # why the check could not be judged
    margin: float | None = None
    worst: int = 0  # the row that has that margin
    failed: int | None = None  # the row in which the failure was first seen
    triggers: int | None = None
    worst_trigger_at_s: float | None = None


class CheckEvaluator:
    """Evaluates one check, in one window after another. What does not depend on the window is computed once."""

    def __init__(self, record: RunFolder, check: PlannedCheck) -> None:
        self._record, self._check, self._timeline = record, check, Timeline.of(record)
        self._rows, self._between_s = np.empty(0, np.intp), check.between_s
        self.times, self._held_for_s = self._timeline.times, check.held_for_s
        self.expression = parse_condition(check.expression, record.running.units)
        if check.kind == "finally":
            self.extremes = Extremes(margins_of(record, self.expression))
        else:  # one sample is enough to fail `never`, or to meet a condition that need not hold for any time
            any_sample = check.kind == "never" or (check.kind in ("eventually", "whenever") and not self._held_for_s)
            self.extremes = extremes_of(record, self.expression, 1 if any_sample else -1, is_condition=True)
        self._margins = self.extremes.values * (-1 if check.kind == "never" else 1)

    def find(self, window: Windowed[PlannedCheck], is_whole: bool = True) -> Finding:
        """Judge a window, or with `is_whole` false a part of one."""
        if not self._select(window.planned):
            return Finding(NO_DATA)
        kinds: dict[str, Callable[[], Finding]] = {
            "eventually": self._eventually,
            "whenever": partial(self._whenever, is_whole),
        }
        finding = kinds.get(self._check.kind, self._throughout)()
        if window.missing and self._check.kind not in ("always", "never"):  # those fail however short the window is
            return Finding(window.missing)
        finding.missing = finding.missing or window.missing
        return finding

    def _select(self, check: PlannedCheck) -> bool:
        """Move to the check's window, and return whether that has rows."""
        self._rows, self._between_s = self._timeline.rows(check.between_s), check.between_s
        if check.kind == "finally":
            self._rows = self._rows[-1:] if self._timeline.covers(check.between_s) else self._rows[:0]
        return bool(len(self._rows))

    def margins_over_time(self) -> Values:
        counted = [
            self._triggers()[0] if self._check.kind == "whenever" else self._rows
            for window in windows_of(self._record, self._check)
            if self._select(window.planned)
        ]
        starts_s = self.times[np.concatenate([self._rows[:0], *counted])]
        reach_s = self._held_for_s + self._check.within_s
        latest_start_s = np.append(-np.inf, starts_s)[np.searchsorted(starts_s, self.times, "right")]
        margins = self._margins
        if self._check.age:  # the last new sample is held until the next
            fresh = self._is_fresh
            margins = np.append(np.nan, margins[fresh])[np.cumsum(fresh)]
        return np.where(self.times <= latest_start_s + reach_s + EPSILON_S, margins, np.nan)

    def _throughout(self) -> Finding:
        finding = Finding(self._unknown(self._margins, self._rows))
        rows = self._rows[~np.isnan(self._margins[self._rows])]
        if self._check.age:
            rows = rows[self._is_fresh[rows]]
        if not len(rows):
            return Finding(finding.missing or NO_NEW_SAMPLE)
        finding.worst = int(rows[np.argmin(self._margins[rows])])
        finding.margin = self._margins[finding.worst]
        if finding.margin < 0:
            finding.failed = int(rows[np.argmax(self._margins[rows] < 0)])
        return finding

    def _eventually(self) -> Finding:
        at_worst, at_best = self._sustained
        if at_worst[self._rows].max() > 0:
            return self._best(at_worst, self._rows)
        if at_best[self._rows].max() < 0 and self._timeline.covers(self._between_s):
            return self._best(at_best, self._rows, failed=int(self._rows[-1]))
        rows = self._timeline.rows((self.times[self._rows[0]], self.times[self._rows[-1]] + self._held_for_s))
        return Finding(self._unknown(self._margins, rows) or "the run ended before it was decided")

    def _whenever(self, is_whole: bool) -> Finding:
        (triggers, missing), within_s = self._triggers(), self._check.within_s
        if not len(triggers):
            return Finding(missing or NEVER_TRIGGERED, triggers=0)
        at_worst, at_best = self._sustained
        if is_whole and triggers[-1] == 0 and at_worst[0] > 0 and not self._held_for_s:
            return Finding(TRUE_FROM_THE_START, triggers=1)
        lows, highs = (best[triggers] for best in self._best_responses)

        def allowed(trigger: int, longer_s: float = 0.0) -> Rows:
            return self._timeline.rows((self.times[trigger], self.times[trigger] + within_s + longer_s))

        if len(undecided := triggers[(lows < 0) & (highs > 0)]) and not missing:
            missing = self._unknown(self._margins, allowed(undecided[0], self._held_for_s))
            missing = (
                missing or f"the run ended before its trigger at {self.times[undecided[0]]:.4g} s got its response"
            )
        if len(unanswered := triggers[highs < 0]):
            worst = triggers[np.argmin(highs)]
            finding = self._best(at_best, allowed(worst), failed=int(allowed(unanswered[0])[-1]))
        elif missing:
            return Finding(missing, triggers=len(triggers))
        else:
            worst = triggers[np.argmin(lows)]
            finding = self._best(at_worst, allowed(worst))
        finding.missing = missing
        finding.triggers, finding.worst_trigger_at_s = len(triggers), float(self.times[worst])
        return finding

    def _triggers(self) -> tuple[Rows, str | None]:
        """Return the rows in which the trigger turned true, and why others may have been missed."""
        margins, is_sure = self._trigger
        looked_at = np.arange(max(self._rows[0] - 1, 0), self._rows[-1] + 1)
        return self._rows[is_sure[self._rows]], self._unknown(margins, looked_at)

    @cached_property
    def _trigger(self) -> tuple[Values, NDArray[np.bool_]]:
        """The trigger's margins, and the rows in which it is known to have turned true."""
        trigger = parse_condition(str(self._check.trigger), self._record.running.units)
        margins = extremes_of(self._record, trigger, 1, is_condition=True).values
        return margins, events_of(self._record, trigger, margins) & ~np.append(False, np.isnan(margins[:-1]))

    @cached_property
    def _is_fresh(self) -> NDArray[np.bool_]:
        return np.asarray(self._record.running[str(self._check.age)] == 0)

    @cached_property
    def _sustained(self) -> list[Values]:
        """The least margin over `held_for` from each row, if what is not recorded was at its worst, and at its best."""
        return [
            self._timeline.min_over(
                np.where(np.isnan(self._margins), unknown, self._margins), self._held_for_s, unknown
            )
            for unknown in _UNKNOWN
        ]

    @cached_property
    def _best_responses(self) -> list[Values]:
        """The best of each of `_sustained` in the time that `within` allows from each row."""
        pairs = zip(self._sustained, _UNKNOWN, strict=True)
        return [self._timeline.max_within(margins, self._check.within_s, unknown) for margins, unknown in pairs]

    def _best(self, sustained: Values, rows: Rows, failed: int | None = None) -> Finding:
        start = int(rows[np.argmax(sustained[rows])])
        held = self._margins[start : start + math.ceil(self._held_for_s / self._timeline.period_s) + 1]
        return Finding(None, sustained[start], start + int(np.argmax(held == sustained[start])), failed)

    def _unknown(self, margins: Values, rows: Rows) -> str | None:
        unknown = rows[np.isnan(margins[rows])]
        return describe_unknown(self.times[unknown]) if len(unknown) else None


def _combined(findings: list[Finding]) -> Finding:
    """Return the worst of the findings in several passes. A `whenever` need not be triggered in each."""
    findings = [one for one in findings if one.missing != NEVER_TRIGGERED] or findings
    worst = min(findings, key=lambda one: (one.failed is None, math.inf if one.margin is None else one.margin))
    return dataclasses.replace(
        worst,
        missing=next(filter(None, (one.missing for one in findings)), None),
        failed=min((one.failed for one in findings if one.failed is not None), default=None),
        triggers=None if worst.triggers is None else sum(one.triggers or 0 for one in findings),
    )


def margins_over_time(record: RunFolder, check: PlannedCheck) -> Values:
    """Return a check's margin in each running row, for a plot. It is NaN in the rows that do not count."""
    if check.frames:
        return frame_margins(record, check)
    return CheckEvaluator(record, check).margins_over_time() if record.running.rows else np.empty(0)


def active_faults(record: RunFolder, *rows: int) -> list[str]:
    """Return the names of the faults whose windows are open in any of the rows."""
    ticks = [record.running.row(row) for row in rows]
    names = (fault.name for values in ticks for fault in record.plan.faults if values[fault.active_signal])
    return list(dict.fromkeys(names))


def judge_check(record: RunFolder, check: PlannedCheck) -> CheckResult:
    if check.frames:
        judge_frames(record, result := _unjudged(check))
        if result.failed:
            times_s = (result.first_failed_at_s or 0.0, result.worst_at_s or 0.0)
            result.active_faults = active_faults(record, *(max(Timeline.of(record).row_at(s), 0) for s in times_s))
        return result
    if not (windows := windows_of(record, check) if record.running.rows else []):
        return check_result(record, check, None, None)
    evaluator = CheckEvaluator(record, check)
    findings = [evaluator.find(window) for window in windows]
    found = finding_of(record, evaluator, _combined(findings))
    found.has_rows, found.passes = any(one.missing != NO_DATA for one in findings), len(windows)
    found.is_guarded = all(is_guarded(record, window.planned) for window in windows)
    return check_result(record, check, found, windows[-1].planned)


def _unjudged(check: PlannedCheck) -> CheckResult:
    return CheckResult(**check.to_json(), passed=False, failed=False, margin=None, worst_at_s=None)


def finding_of(record: RunFolder, evaluator: CheckEvaluator, found: Finding) -> CheckFinding:
    """Return a finding with times and values in place of rows, so that it can be read without the record."""
    finding = CheckFinding(has_rows=True)
    if found.missing and found.missing != NEVER_TRIGGERED:
        finding.missing = found.missing
    if found.triggers is not None:
        finding.triggers, finding.worst_trigger_at_s = found.triggers, found.worst_trigger_at_s
    if found.margin is not None:
        at_worst = record.running.row(found.worst) | evaluator.extremes.sample_in(found.worst)
        finding.margin, finding.worst_at_s = float(found.margin), at_worst["time"]
        finding.values_at_worst = {**deciding_values(evaluator.expression, at_worst)}
    if found.failed is not None:
        finding.failed_at_s = float(evaluator.times[found.failed])
        finding.faults_at_failure = active_faults(record, found.failed)
        finding.faults_at_worst = active_faults(record, found.worst)
    return finding


def check_result(
    record: RunFolder, check: PlannedCheck, found: CheckFinding | None, last_window: PlannedCheck | None
) -> CheckResult:
    """Return the result of a check from its combined findings."""
    result = _unjudged(check)
    if not (found and found.has_rows):
        result.missing = NO_DATA
        return result
    if check.during:
        result.passes = found.passes
    expression = parse_condition(check.expression, record.running.units)
    result.unit, result.vacuous = expression.unit, is_vacuous(record, expression.signals, check.trigger)
    result.vacuous |= last_window is not None and not can_fail_in(record, last_window)
    if found.is_guarded and found.failed_at_s is None:
        result.vacuous = result.is_guarded = True
    if missing := found.missing or (NEVER_TRIGGERED if found.triggers == 0 else None):
        result.missing = missing
    result.passed = found.failed_at_s is None and not missing
    if found.triggers is not None:
        result.triggers = found.triggers
    if found.worst_trigger_at_s is not None:
        result.worst_trigger_at_s = found.worst_trigger_at_s
    if found.margin is not None:
        result.margin = None if abs(found.margin) == LARGEST_MARGIN else reported(found.margin)
        result.worst_at_s, result.values_at_worst = found.worst_at_s, found.values_at_worst
    if found.failed_at_s is not None:
        result.failed, result.first_failed_at_s = True, found.failed_at_s
        result.active_faults = list(dict.fromkeys([*found.faults_at_failure, *found.faults_at_worst]))
        result.units_at_worst = {name: record.running.units[name] for name in expression.signals}
    return result


def drive_events(record: RunFolder) -> list[DriveEvent]:
    """Return each watchdog trip, reboot, drive fault and silence, in order of time."""
    found, times = [], record.running["time"]
    for signal in record.running:
        axis, is_event, event = signal.partition(".events.")
        if is_event and axis in record.plan.axes:
            rows = np.flatnonzero(np.diff(record.running[signal], prepend=0.0))
            found += [DriveEvent(axis=axis, event=event, time_s=time_s) for time_s in times[rows].tolist()]
    return sorted(found, key=lambda event: event.time_s)


def judge_expectations(record: RunFolder, events: list[DriveEvent]) -> Iterator[ExpectationResult]:
    """Match each expected event with the first one of its kind that is not too early, and is not yet matched."""
    unmatched: dict[tuple[str, str], deque[float]] = defaultdict(deque)
    for event in events:
        unmatched[event.axis, event.event].append(event.time_s)
    for expected in sorted(record.plan.expect, key=lambda expected: expected.after_s):
        times_s = unmatched[expected.axis, expected.event]
        while times_s and times_s[0] < expected.after_s:
            times_s.popleft()
        at_s = times_s.popleft() if times_s else None
        is_in_time = at_s is not None and at_s <= (expected.by_s or math.inf) + EPSILON_S
        yield ExpectationResult(**expected.to_json(), passed=is_in_time, at_s=at_s)
