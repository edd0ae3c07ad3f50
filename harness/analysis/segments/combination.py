"""Combines the stored findings of a run's segments, reading one segment at a time."""

import math
import statistics
from collections import Counter, defaultdict

from twinrig.analysis.judge import metrics
from twinrig.analysis.judge.checks import check_result
from twinrig.analysis.judge.figures import Figures
from twinrig.analysis.judge.measurements import Taken, measurement_result
from twinrig.analysis.segments.checks import combined
from twinrig.analysis.segments.measurements import taken_in
from twinrig.record.digest import Digest
from twinrig.record.findings import CheckFinding, SegmentFindings, read_segments
from twinrig.record.reader import RunFolder
from twinrig.record.result import (
    CheckResult,
    Clamping,
    DriveEvent,
    Excerpt,
    MeasurementResult,
    Reduction,
    Residual,
    Timing,
)
from twinrig.util.reason_codes import ReasonCode


class _Totals:
    def __init__(self, record: RunFolder) -> None:
        self.checks: dict[str, CheckFinding] = {}
        self.taken: dict[str, list[Taken]] = defaultdict(list)
        self.gaps: dict[str, list[str]] = {}
        self.events: list[DriveEvent] = []
        self.timings: list[Timing] = []
        self.clamps: dict[str, Clamping] = {}
        self.residuals: dict[str, Residual] = {}
        self.excerpts: list[Excerpt] = []
        self.not_kept: Counter[str] = Counter()
        last = None
        for last in read_segments(record.path):
            self._add(last)
        if (
            ReasonCode.READBACK_FROZEN in self.gaps
        ):  # until a freeze has lasted long enough, it looks like a wrong scale
            self.gaps.pop(ReasonCode.VELOCITY_SCALE_WRONG, None)
        self.conclusion = last.conclusion if last else None
        self.digest = Digest(record, last.last_row if last else "", self.conclusion, self.gaps)

    def _add(self, segment: SegmentFindings) -> None:
        for name, found in segment.checks.items():
            self.checks[name] = combined([self.checks.get(name, CheckFinding()), found])
        for name, measured in segment.measurements.items():
            self.taken[name] += taken_in(measured)
        for code, messages in segment.gaps.items():
            self.gaps.setdefault(code, messages)  # later segments would only repeat them
        for axis, clamp in segment.clamps.items():
            self.clamps.setdefault(axis, Clamping(ticks=0, first_at_s=clamp.first_at_s)).ticks += clamp.ticks
        for name, residual in segment.residuals.items():
            self.residuals[name] = _pooled(self.residuals[name], residual) if name in self.residuals else residual
        self.events += segment.events
        self.timings.append(segment.timing)
        self.excerpts += segment.excerpts
        self.not_kept.update(segment.not_kept)


def extremes_view(record: RunFolder) -> RunFolder:
    """Return a record that has every signal's extremes and last value: the record itself, unless it is reduced."""
    return _Totals(record).digest if record.plan.reduction else record


def combine(record: RunFolder) -> tuple[Digest, Figures]:
    """Return the figures of a run with `record`, and its digest, whose plan has each window as it last was."""
    plan, totals = record.plan, _Totals(record)
    assert plan.reduction
    digest, conclusion = totals.digest, totals.conclusion
    check_windows, measurement_windows = (conclusion.checks, conclusion.measurements) if conclusion else ([], [])
    digest.plan = plan.model_copy(update={"checks": check_windows, "measurements": measurement_windows})
    last_windows = {window.name: window for window in check_windows}
    checks = [check_result(digest, one, totals.checks.get(one.name), last_windows.get(one.name)) for one in plan.checks]
    measurements = [measurement_result(digest, one, totals.taken[one.name]) for one in plan.measurements]
    if not digest.is_complete:  # what failed still did, but nothing can have passed
        items: list[CheckResult | MeasurementResult] = [*checks, *measurements]
        for item in (item for item in items if not item.failed):
            item.passed, item.missing = False, item.missing or "some of the run's segments are missing"
    reduction = Reduction(
        signals=plan.reduction.signals,
        interval_s=plan.reduction.interval_ticks * plan.period_s,
        segments=len(totals.timings),
        cycles=record.cycles.rows,
        excerpts=sorted(totals.excerpts, key=lambda one: one.time_s),
        not_kept=dict(totals.not_kept),
    )
    timing = _timing(metrics.timing(digest), totals.timings)
    return digest, Figures(checks, measurements, totals.events, timing, totals.clamps, totals.residuals, reduction)


def _timing(of_digest: Timing, timings: list[Timing]) -> Timing:
    """The counts and the longest gap are exact. The percentiles are the worst segment's, and the median segment's."""
    if not timings:
        return of_digest
    totals = {
        "missed": sum(one.missed for one in timings),
        "longest_gap_s": max(one.longest_gap_s for one in (of_digest, *timings)),
        "late_p99_us": max(one.late_p99_us for one in timings),
        "work_p50_us": statistics.median(one.work_p50_us for one in timings),
    }
    return of_digest.model_copy(update=totals)


def _pooled(first: Residual, second: Residual) -> Residual:
    samples = first.samples + second.samples

    def rms(one: float | None, other: float | None) -> float | None:
        if one is None or other is None:
            return None
        return math.sqrt((first.samples * one**2 + second.samples * other**2) / samples)

    return Residual(
        rmse=rms(first.rmse, second.rmse),
        max=None if first.max is None or second.max is None else max(first.max, second.max),
        ahead_rmse=rms(first.ahead_rmse, second.ahead_rmse),
        samples=samples,
        unit=first.unit,
    )
