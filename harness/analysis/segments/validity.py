"""Evaluates, in one segment after another, the validity conditions that need consecutive rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from twinrig.analysis.judge.checks import judge_expectations
from twinrig.analysis.judge.temporal import Timeline, Values
from twinrig.analysis.segments.buffer import Segment
from twinrig.analysis.segments.checks import CheckJudge
from twinrig.analysis.segments.measurements import MeasurementJudge
from twinrig.analysis.validity import data, device, faults
from twinrig.analysis.validity.conditions import CONDITIONS
from twinrig.analysis.validity.guards import judges_in, may_be_triggered
from twinrig.analysis.validity.members import parts_of
from twinrig.analysis.validity.placeholders import settled_before_window_s
from twinrig.analysis.validity.readings import decided_at_s, readings_of, times_when_true
from twinrig.config.units import show
from twinrig.record.findings import FaultFindings
from twinrig.record.plan import PlannedCheck
from twinrig.record.result import DriveEvent, FaultResult, RunResult
from twinrig.util.reason_codes import ReasonCode as Code

OVERLAP_S = 2.0  # longer than the windows in which following, scale and torque are averaged


class SegmentValidity:
    def __init__(self, checks: Sequence[CheckJudge], measurements: Sequence[MeasurementJudge]) -> None:
        self._checks, self._measurements = checks, measurements
        self._events: list[DriveEvent] = []
        self._open_dropouts: list[DriveEvent] = []  # the first event of each kind in the dropouts that still last
        self._intended: list[DriveEvent] = []  # those of them that the scenario expects or checks
        self._still: dict[str, data.StillInterval | None] = {}  # by axis: the last interval
        self._coverage: dict[str, faults.PassCoverage] = {}  # by fault
        self._effects: dict[str, faults.EffectTimes] = {}
        self.faults = FaultFindings(hidden={}, excess_torque={}, effects_s={})
        self.decided_s: dict[str, float] = {}
        self.settled_early_s: dict[str, float | None] = {}

    def advance(self, segment: Segment, from_s: float, events: list[DriveEvent]) -> dict[str, list[str]]:
        """Return the unmet conditions in the rows from that time on. The checks and measurements have seen them."""
        self._events += events
        expect = list(judge_expectations(segment, self._events)) if segment.plan.expect else []
        result = RunResult.model_construct(events=[*self._open_dropouts, *events], expect=expect, checks=[])
        closed = segment.with_plan(
            checks=[one for check in self._checks for one in check.closed],
            measurements=[one for measurement in self._measurements for one in measurement.closed],
        )
        watched, own = self._watched(segment), self._watched(segment.since(from_s))
        overlapping = watched.since(from_s - OVERLAP_S, earlier_rows=1)
        where = f"from {show(from_s, 's')} to {show(segment.end_s, 's')}, "
        gaps = {
            Code.DRIVE_NOT_ENABLED: [where + gap for gap in device.drives_not_enabled(own, result)],
            Code.DRIVE_DROPPED_OUT: list(self._dropouts(watched, result)),
            Code.READBACK_FROZEN: list(self._frozen_feedback(segment)),
            Code.NO_SAMPLE_IN_WINDOW: list(data.windows_without_sample(closed, result)),
            Code.DATA_MISSING: list(data.unmeasured_motion(own)),
        }
        for condition in (one for one in CONDITIONS if one.needs_consecutive_rows and one.code not in gaps):
            gaps[condition.code] = list(condition.find_gaps(overlapping, result))
        if segment.plan.faults:
            self._follow_faults(watched.since(from_s, earlier_rows=1), overlapping, events)
            self._follow_decisions(segment)
            self._follow_coverage(segment)
        return {str(code): list(dict.fromkeys(messages)) for code, messages in gaps.items() if messages}

    def _watched(self, rows: Segment) -> Segment:
        """Return the rows with a plan that has only the undecided windows in which a check looked at them."""
        return rows.with_plan(
            checks=[one for check in self._checks for one in check.watching if _looks(rows, one)],
            measurements=[one for measurement in self._measurements for one in measurement.watching],
        )

    def _dropouts(self, rows: Segment, result: RunResult) -> Iterator[str]:
        """Report a dropout once it is over, unless any segment has shown that it was intended."""
        intended, self._open_dropouts, self._intended = self._intended, [], []
        for name in device.commanded_axes(rows):
            unintended = []
            for event, until_s in device.dropouts(rows, result, name):
                is_open = until_s > rows.end_s and not rows.is_last
                seen_s = rows.end_s if is_open else until_s
                is_intended = event in intended or device.is_dropout_intended(rows, result, event, seen_s)
                if is_open:
                    since = [one for one in result.events if one.axis == name and one.time_s >= event.time_s]
                    kinds = [one.event for one in since]
                    self._open_dropouts += [since[kinds.index(kind)] for kind in dict.fromkeys(kinds)]
                    self._intended += [event] * is_intended
                elif not is_intended:
                    unintended.append(event)
            yield from map(device.describe_dropout, unintended[:1])

    def _frozen_feedback(self, segment: Segment) -> Iterator[str]:
        for axis in segment.plan.axes:
            earlier = self._still.get(axis)
            rows = segment.since(earlier.last_s) if earlier else segment
            frozen, self._still[axis] = data.still_intervals(rows, axis, earlier)
            if frozen:
                yield data.describe_frozen(axis, frozen, segment.plan.axes[axis].unit("rad"))

    def _follow_faults(self, rows: Segment, overlapping: Segment, events: list[DriveEvent]) -> None:
        hidden, excess = self.faults.hidden, self.faults.excess_torque
        for planned in (one for one in rows.plan.faults if rows.running[one.active_signal].any()):
            fault = FaultResult(**planned.to_json(), applied=1)  # its counters are known only at the end
            for part in (one for one in (fault, *parts_of(fault)) if hidden.get(one.key, "so far")):
                hidden[part.key] = faults.why_hidden_in_its_window(rows, part, events)
            if fault.name not in excess and (found := faults.excess_torque(overlapping, fault)):
                excess[fault.name] = found

    def _follow_decisions(self, segment: Segment) -> None:
        """Note until when each check and measurement could still see a fault."""
        judging = ((one for one in reversed(check.watching) if _may_judge(segment, one)) for check in self._checks)
        latest = segment.with_plan(
            checks=[last for windows in judging if (last := next(windows, None))],
            measurements=[one for measurement in self._measurements for one in measurement.watching[-1:]],
        )
        self.decided_s |= {reading.name: float(decided_at_s(latest, reading)) for reading in readings_of(latest)}

    def _follow_coverage(self, segment: Segment) -> None:
        judged = segment.with_plan(
            checks=[one for check in self._checks for one in check.watching if _may_judge(segment, one)],
            measurements=[one for measurement in self._measurements for one in measurement.watching],
        )
        for fault in (one for whole in segment.plan.faults for one in (whole, *parts_of(whole))):
            coverage = self._coverage.setdefault(fault.key, faults.PassCoverage(segment.plan, fault))
            coverage.advance(judged)
            effects = self._effects.setdefault(fault.key, faults.EffectTimes(fault))
            effects.advance(judged)
            if times_s := effects.times_s:
                self.faults.effects_s[fault.key] = times_s
            if segment.is_last and (why := self.faults.hidden.get(fault.key) or coverage.why_unchecked):
                self.faults.hidden[fault.key] = why

    def follow_settling(self, segment: Segment, earlier_rows: Values) -> None:
        """Note each settling time whose signal had settled before a window. `earlier_rows` are the digest's."""
        for one in (one for one in self._measurements if one.planned.kind == "settling_time"):
            name = one.planned.name
            if not one.closed or self.settled_early_s.get(name) is not None:
                continue
            rows = np.concatenate([earlier_rows[earlier_rows[:, 0] < segment.rows[0, 0]], segment.rows])
            longer = Segment(segment.plan, segment.events, rows, segment.samples, {}, segment.is_last)
            times_s = (settled_before_window_s(longer, window) for window in one.closed)
            self.settled_early_s[name] = next((time_s for time_s in times_s if time_s is not None), None)


def _may_judge(segment: Segment, check: PlannedCheck) -> bool:
    """Return False if the scenario's own signals alone keep the check from failing in this segment."""
    rows = Timeline.of(segment).rows(check.between_s)
    if not check.trigger:
        return not len(rows) or judges_in(segment, check, rows)
    rows = rows[rows > 0] if segment.rows[0, 0] else rows  # a trigger that is true in the first row turned so earlier
    return bool(len(rows)) and may_be_triggered(segment, check, rows)


def _looks(segment: Segment, check: PlannedCheck) -> bool:
    """Whether the check read its condition in this segment, which a `whenever` does only after a trigger."""
    if not check.trigger:
        return _may_judge(segment, check)
    return bool(len(times_when_true(segment, check.trigger, *(check.between_s or (0.0, segment.end_s)))))
