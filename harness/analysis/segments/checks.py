"""Judges a check in one segment after another, and combines the findings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from twinrig.analysis.judge import checks
from twinrig.analysis.judge.checks import LARGEST_MARGIN, NO_DATA, NO_NEW_SAMPLE, TRUE_FROM_THE_START
from twinrig.analysis.judge.tautologies import is_guarded
from twinrig.analysis.segments.buffer import Segment
from twinrig.analysis.segments.windows import Piece, WindowCursor
from twinrig.record.findings import CheckFinding
from twinrig.record.plan import PlannedCheck, RunPlan


@dataclass
class _OpenWindow:
    """What the earlier pieces of a window have shown."""

    has_rows: bool = False
    has_samples: bool = False
    triggers: int = 0
    was_true_from_the_start: bool = False
    best: CheckFinding | None = None  # of an `eventually`


class CheckJudge:
    def __init__(self, plan: RunPlan, check: PlannedCheck) -> None:
        self.planned = check
        self._cursor = WindowCursor(plan, check, check.within_s + check.held_for_s)
        self._open: dict[float, _OpenWindow] = {}
        self.watching: list[PlannedCheck] = []  # the windows in which it looked at the latest segment
        self.closed: list[PlannedCheck] = []  # and those that ended there
        self.last_window: PlannedCheck | None = None

    @property
    def needs_rows_from_s(self) -> float:
        return self._cursor.time_s

    @property
    def undecided_worst_at_s(self) -> float | None:
        """The time of the margin so far in an open window of an `eventually`."""
        return next((state.best.worst_at_s for state in self._open.values() if state.best), None)

    def advance(self, segment: Segment) -> CheckFinding | None:
        """Return what the segment adds. A failure in it is certain, whatever follows."""
        rows = segment.since(self._cursor.time_s, earlier_rows=1)
        pieces = self._cursor.advance(segment)
        self.watching, self.closed = [], [piece.window.planned for piece in pieces if piece.is_closing]
        if not pieces:
            return None
        self.last_window = pieces[-1].window.planned
        evaluator = checks.CheckEvaluator(rows, self.planned)
        findings = [found for piece in pieces for found in self._judge(rows, evaluator, piece)]
        return combined([*findings, CheckFinding(passes=len(self.closed))])

    def _judge(self, rows: Segment, evaluator: checks.CheckEvaluator, piece: Piece[PlannedCheck]) -> list[CheckFinding]:
        kind, state = self.planned.kind, self._open.setdefault(piece.key, _OpenWindow())
        if piece.is_closing:
            del self._open[piece.key]
        elif kind == "finally":
            return []
        if not (state.best and _is_met(state.best)):
            self.watching.append(piece.window.planned)
        window = piece.window if kind == "finally" else piece.clipped()
        found = evaluator.find(window)
        if found.missing == TRUE_FROM_THE_START:  # that matters only if no other trigger follows
            state.was_true_from_the_start, found = True, evaluator.find(window, is_whole=False)
        state.has_rows |= found.missing != NO_DATA
        state.has_samples |= found.missing not in (NO_DATA, NO_NEW_SAMPLE)
        state.triggers += found.triggers or 0
        findings = []
        if found.missing not in (NO_DATA, NO_NEW_SAMPLE):
            findings = [_storable(checks.finding_of(rows, evaluator, found))]
            findings[0].is_guarded = is_guarded(rows, window.planned)
        if kind == "eventually":
            guards = [one.is_guarded for one in (*filter(None, [state.best]), *findings)]
            state.best = _best_of([*filter(None, [state.best]), *findings])
            if state.best:
                state.best.is_guarded = any(guards) if self.planned.is_met_by_one_tick else all(guards)
            findings = [state.best] if state.best and piece.is_closing else []
        if piece.is_closing and (missing := _why_unjudged(state, piece)):
            unjudged = CheckFinding(missing=missing, has_rows=state.has_rows)
            return [unjudged] if kind == "eventually" else [*findings, unjudged]
        return findings


def _why_unjudged(state: _OpenWindow, piece: Piece[PlannedCheck]) -> str | None:
    if not state.has_samples:
        return NO_NEW_SAMPLE if state.has_rows else NO_DATA
    return piece.window.missing or (
        TRUE_FROM_THE_START if state.was_true_from_the_start and state.triggers == 1 else None
    )


def _storable(finding: CheckFinding) -> CheckFinding:
    if finding.margin is not None:
        finding.margin = min(max(finding.margin, -LARGEST_MARGIN), LARGEST_MARGIN)
    return finding


def _is_met(finding: CheckFinding) -> bool:
    return finding.failed_at_s is None and not finding.missing


def _best_of(pieces: Sequence[CheckFinding]) -> CheckFinding | None:
    """Join the pieces of one window of an `eventually`. It fails at its end, and only if it failed in each piece."""
    if not pieces:
        return None
    best = max(pieces, key=lambda one: (_is_met(one), bool(one.missing), one.margin or 0.0))
    if best.failed_at_s is None:
        return best
    return best.model_copy(
        update={"failed_at_s": pieces[-1].failed_at_s, "faults_at_failure": pieces[-1].faults_at_failure}
    )


def combined(findings: Sequence[CheckFinding]) -> CheckFinding:
    """Return the worst of the findings, which are in order of time, with the first failure and the totals."""
    worst = min(findings, key=lambda one: (one.failed_at_s is None, math.inf if one.margin is None else one.margin))
    totals: dict[str, object] = {
        "passes": sum(one.passes for one in findings),
        "has_rows": any(one.has_rows for one in findings),
        "is_guarded": all(one.is_guarded for one in findings if one.has_rows),
    }
    if missing := next(filter(None, (one.missing for one in findings)), None):
        totals["missing"] = missing
    if triggers := [one.triggers for one in findings if one.triggers is not None]:
        totals["triggers"] = sum(triggers)
    if failed := [one for one in findings if one.failed_at_s is not None]:
        totals |= {"failed_at_s": failed[0].failed_at_s, "faults_at_failure": failed[0].faults_at_failure}
    return worst.model_copy(update=totals)
