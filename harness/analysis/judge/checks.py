"""Judges checks and expected events over the recorded rows."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from twinrig.analysis.judge.frame_checks import frame_margins, judge_frames
from twinrig.analysis.judge.temporal import EPSILON_S, Rows, Timeline, Values, reported, rising_edges
from twinrig.analysis.judge.values import Extremes, describe_unknown, extremes_of, is_vacuous, margins_of
from twinrig.config.expressions import parse_condition
from twinrig.record.reader import RunFolder


@dataclass
class _Finding:
    missing: str | None = None
    margin: float | None = None
    worst: int = 0  # the row that has that margin
    broken: int | None = None  # the row in which it was first seen to be broken
    more: dict[str, Any] = field(default_factory=dict)


class _Judging:
    """One check, over a window that has rows."""

    def __init__(self, record: RunFolder, check: Mapping[str, Any], timeline: Timeline, rows: Rows) -> None:
        self._record, self._check, self._timeline, self._rows = record, check, timeline, rows
        self.times, self._held_for_s = timeline.times, check.get("held_for_s", 0.0)
        self.expression = parse_condition(check["expression"], record.running.units)
        if check["kind"] == "finally":
            self.extremes = Extremes(margins_of(record, self.expression))
        else:  # one sample is enough to fail `never`, or to meet a condition that need not hold for any time
            any_sample = check["kind"] == "never" or (
                check["kind"] in ("eventually", "whenever") and not self._held_for_s
            )
            self.extremes = extremes_of(record, self.expression, 1 if any_sample else -1, is_condition=True)
        self._margins = self.extremes.values * (-1 if check["kind"] == "never" else 1)

    def find(self) -> _Finding:
        kinds = {"eventually": self._eventually, "whenever": self._whenever}
        return kinds.get(self._check["kind"], self._throughout)()

    def margins_over_time(self) -> Values:
        """Of its condition, in the rows that count, and NaN elsewhere."""
        starts_s, reach_s = self.times[self._rows], self._held_for_s + self._check.get("within_s", 0.0)
        if self._check["kind"] == "whenever":
            starts_s = self.times[self._triggers()[0]]
        latest_start_s = np.append(-np.inf, starts_s)[np.searchsorted(starts_s, self.times, "right")]
        margins = self._margins
        if "age" in self._check:  # the last fresh sample stands until the next
            fresh = self._record.running[self._check["age"]] == 0
            margins = np.append(np.nan, margins[fresh])[np.cumsum(fresh)]
        return np.where(self.times <= latest_start_s + reach_s + EPSILON_S, margins, np.nan)

    def _throughout(self) -> _Finding:
        finding = _Finding(self._unknown(self._margins, self._rows))
        rows = self._rows[~np.isnan(self._margins[self._rows])]
        if "age" in self._check:
            rows = rows[self._record.running[self._check["age"]][rows] == 0]
        if not len(rows):
            return _Finding(finding.missing or "its window has no fresh sample")
        finding.worst = int(rows[np.argmin(self._margins[rows])])
        finding.margin = self._margins[finding.worst]
        if finding.margin < 0:
            finding.broken = int(rows[np.argmax(self._margins[rows] < 0)])
        return finding

    def _eventually(self) -> _Finding:
        surely, at_best = self._held(-np.inf), self._held(np.inf)
        if surely[self._rows].max() > 0:
            return self._best(surely, self._rows)
        if at_best[self._rows].max() < 0 and self._timeline.covers(self._check["between_s"]):
            return self._best(at_best, self._rows, broken=int(self._rows[-1]))
        rows = self._timeline.rows((self.times[self._rows[0]], self.times[self._rows[-1]] + self._held_for_s))
        return _Finding(self._unknown(self._margins, rows) or "the run ended before it was decided")

    def _whenever(self) -> _Finding:
        (triggers, missing), within_s = self._triggers(), self._check["within_s"]
        if not len(triggers):
            return _Finding(missing or "it was never triggered", more={"triggers": 0})
        surely, at_best = self._held(-np.inf), self._held(np.inf)
        lows = self._timeline.greatest_within(surely, within_s, -np.inf)[triggers]
        highs = self._timeline.greatest_within(at_best, within_s, np.inf)[triggers]

        def allowed(trigger: int, longer_s: float = 0.0) -> Rows:
            return self._timeline.rows((self.times[trigger], self.times[trigger] + within_s + longer_s))

        if len(undecided := triggers[(lows < 0) & (highs > 0)]) and not missing:
            missing = self._unknown(self._margins, allowed(undecided[0], self._held_for_s))
            missing = missing or f"the run ended before its trigger at {self.times[undecided[0]]:.4g} s was answered"
        if len(unanswered := triggers[highs < 0]):
            worst = triggers[np.argmin(highs)]
            finding = self._best(at_best, allowed(worst), broken=int(allowed(unanswered[0])[-1]))
        elif missing:
            return _Finding(missing, more={"triggers": len(triggers)})
        else:
            worst = triggers[np.argmin(lows)]
            finding = self._best(surely, allowed(worst))
        finding.missing = missing
        finding.more = {"triggers": len(triggers), "worst_trigger_at_s": float(self.times[worst])}
        return finding

    def _triggers(self) -> tuple[Rows, str | None]:
        """Their rows, and why there may have been others."""
        trigger = parse_condition(self._check["trigger"], self._record.running.units)
        margins = extremes_of(self._record, trigger, 1, is_condition=True).values
        is_sure = rising_edges(margins) & ~np.append(False, np.isnan(margins[:-1]))
        looked_at = np.arange(max(self._rows[0] - 1, 0), self._rows[-1] + 1)
        return self._rows[is_sure[self._rows]], self._unknown(margins, looked_at)

    def _held(self, unknown: float) -> Values:
        """The margin of a hold that starts in each row, taking the worst or the best of all that is not on record."""
        margins = np.where(np.isnan(self._margins), unknown, self._margins)
        return self._timeline.least_for(margins, self._held_for_s, unknown)

    def _best(self, held: Values, rows: Rows, broken: int | None = None) -> _Finding:
        start = int(rows[np.argmax(held[rows])])
        return _Finding(None, held[start], start + int(np.argmax(self._margins[start:] == held[start])), broken)

    def _unknown(self, margins: Values, rows: Rows) -> str | None:
        unknown = rows[np.isnan(margins[rows])]
        return describe_unknown(self.times[unknown]) if len(unknown) else None


def _judging(record: RunFolder, check: Mapping[str, Any]) -> _Judging | None:
    timeline = Timeline.of(record)
    rows = timeline.rows(check["between_s"])
    if check["kind"] == "finally":
        rows = rows[-1:] if record.ran_to_its_end else rows[:0]
    return _Judging(record, check, timeline, rows) if len(rows) else None


def margins_over_time(record: RunFolder, check: Mapping[str, Any]) -> Values:
    if check["kind"] == "frames":
        return frame_margins(record, check)
    judging = _judging(record, check)
    return judging.margins_over_time() if judging else np.full(record.running.rows, np.nan)


def active_faults(record: RunFolder, row: int) -> list[str]:
    values = record.running.row(row)
    return [fault["name"] for fault in record.plan["faults"] if values[f"fault.{fault['name']}.active"]]


def judge_check(record: RunFolder, check: Mapping[str, Any]) -> dict[str, Any]:
    """`passed` needs data, and `broken` needs proof. A check that is neither makes the run invalid."""
    result: dict[str, Any] = {**check, "passed": False, "broken": False, "margin": None, "worst_at_s": None}
    if check["kind"] == "frames":
        result |= judge_frames(record, check)
        if result["broken"]:
            rows = (max(Timeline.of(record).row_at(result[key]), 0) for key in ("first_broken_at_s", "worst_at_s"))
            result["active_faults"] = list(dict.fromkeys(name for row in rows for name in active_faults(record, row)))
        return result
    if not (judging := _judging(record, check)):
        return result | {"missing": "its window has no data"}
    found, expression, times = judging.find(), judging.expression, judging.times
    result |= {"unit": expression.unit, "vacuous": is_vacuous(record, expression), **found.more}
    if found.missing:
        result["missing"] = found.missing
    if found.margin is not None:
        result |= {"margin": reported(found.margin), "worst_at_s": float(times[found.worst])}
        at_worst = record.running.row(found.worst) | judging.extremes.sample_in(found.worst)
        result["values_at_worst"] = {name: at_worst[name] for name in expression.signals}
    if found.broken is not None:
        faults = dict.fromkeys(active_faults(record, found.broken) + active_faults(record, found.worst))
        result |= {"broken": True, "first_broken_at_s": float(times[found.broken]), "active_faults": list(faults)}
    return result | {"passed": found.broken is None and not found.missing}


def drive_events(record: RunFolder) -> list[dict[str, Any]]:
    """Each watchdog trip, reboot, fault and silence, when the harness learnt of it."""
    found, times = [], record.running["time"]
    for signal in record.running:
        axis, is_event, event = signal.partition(".events.")
        if is_event and axis in record.plan["axes"]:
            rows = np.flatnonzero(np.diff(record.running[signal], prepend=0.0))
            found += [{"axis": axis, "event": event, "time_s": time_s} for time_s in times[rows].tolist()]
    return sorted(found, key=lambda event: event["time_s"])


def judge_expectations(record: RunFolder, events: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Each claims the first event of its kind that is not too early, and that no other has claimed."""
    unclaimed: dict[tuple[str, str], deque[float]] = defaultdict(deque)
    for event in events:
        unclaimed[event["axis"], event["event"]].append(event["time_s"])
    for expected in sorted(record.plan["expect"], key=lambda expected: expected["after_s"]):
        times_s = unclaimed[expected["axis"], expected["event"]]
        while times_s and times_s[0] < expected["after_s"]:
            times_s.popleft()
        came_s = times_s.popleft() if times_s else None
        in_time = came_s is not None and came_s <= (expected["by_s"] or math.inf) + EPSILON_S
        yield {**expected, "passed": in_time, "at_s": came_s}
