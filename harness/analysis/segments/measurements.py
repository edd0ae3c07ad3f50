"""Takes a measurement in one segment after another.

A mean, an RMS value or an extreme is accumulated, so its window may be of any length. Any other kind is taken in the
segment in which its window ends, so the rows of the whole window are held until then.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from twinrig.analysis.judge.checks import NO_DATA
from twinrig.analysis.judge.measurements import Measurer, Taken
from twinrig.analysis.judge.passes import Pass
from twinrig.analysis.judge.settling import LOOK_BACK_S
from twinrig.analysis.segments.buffer import Segment
from twinrig.analysis.segments.windows import Piece, WindowCursor
from twinrig.record.findings import MeasurementFinding
from twinrig.record.plan import PlannedMeasurement, RunPlan
from twinrig.schema.record import ACCUMULATED_KINDS
from twinrig.util.errors import NotMeasurable


class _PieceMeasurer(Measurer):
    def ticks(self) -> int:
        """Return the weight of the selected window in a mean."""
        return len(self._each_tick())


@dataclass
class _Accumulator:
    kind: str
    value: float = math.nan
    ticks: int = 0
    missing: str | None = None

    def add(self, value: float, ticks: int) -> None:
        share, self.ticks = ticks / (self.ticks + ticks), self.ticks + ticks
        if share == 1:
            self.value = value
        elif self.kind == "mean":
            self.value += share * (value - self.value)
        elif self.kind == "rms":
            self.value = math.sqrt(self.value**2 + share * (value**2 - self.value**2))
        else:
            self.value = min(self.value, value) if self.kind == "lowest" else max(self.value, value)


class MeasurementJudge:
    def __init__(self, plan: RunPlan, planned: PlannedMeasurement) -> None:
        self.planned, self._cursor = planned, WindowCursor(plan, planned)
        self._is_accumulated = planned.kind in ACCUMULATED_KINDS
        self._open: dict[float, _Accumulator] = {}
        self.needs_rows_from_s = -math.inf
        self.watching: list[PlannedMeasurement] = []  # the windows that overlap the latest segment
        self.closed: list[PlannedMeasurement] = []  # and those that ended there
        self.last_window: PlannedMeasurement | None = None

    def advance(self, segment: Segment) -> list[Taken]:
        """Return its value in each window that ends in this segment."""
        rows, pieces = segment.since(self.needs_rows_from_s, earlier_rows=1), self._cursor.advance(segment)
        self.watching = [piece.window.planned for piece in pieces]
        self.closed = [piece.window.planned for piece in pieces if piece.is_closing]
        self.last_window = pieces[-1].window.planned if pieces else self.last_window
        measurer = _PieceMeasurer(rows, self.planned)
        self.needs_rows_from_s = self._cursor.time_s
        if self._is_accumulated:
            return [taken for piece in pieces if (taken := self._accumulate(rows, measurer, piece))]
        for piece in (piece for piece in pieces if not piece.is_closing and piece.window.planned.at_s is None):
            self.needs_rows_from_s = min(self.needs_rows_from_s, (piece.window.planned.between_s or (0.0,))[0])
        if self.planned.kind == "settling_time":
            self.needs_rows_from_s -= LOOK_BACK_S
        return [measurer.take_in(piece.window) for piece in pieces if piece.is_closing]

    def _accumulate(self, rows: Segment, measurer: _PieceMeasurer, piece: Piece[PlannedMeasurement]) -> Taken | None:
        total, window = self._open.setdefault(piece.key, _Accumulator(self.planned.kind)), piece.clipped()
        if not piece.is_closing:  # its last row is held through the missed ticks after it, as far as the window goes
            times_s = rows.rows[:, 0]
            held_until_s = times_s[np.searchsorted(times_s, piece.until_s)] - rows.plan.period_s / 2
            end_s = (piece.window.planned.between_s or (0.0, math.inf))[1]
            window.planned.between_s = (piece.from_s, min(float(held_until_s), end_s))
        try:
            total.add(measurer.select(window).take(), measurer.ticks())
        except NotMeasurable as reason:
            total.missing = total.missing or (None if str(reason) == NO_DATA else str(reason))
        if not piece.is_closing:
            return None
        del self._open[piece.key]
        missing = piece.window.missing or total.missing or (None if total.ticks else NO_DATA)
        return Taken(piece.window.within, math.nan if missing else total.value, missing)


def is_outside_limits(planned: PlannedMeasurement, value: float) -> bool:
    return (planned.min is not None and value < planned.min) or (planned.max is not None and value > planned.max)


def finding_of(taken: Sequence[Taken]) -> MeasurementFinding:
    return MeasurementFinding.of(
        values=[one.value for one in taken],
        passes=[dataclasses.astuple(one.within) for one in taken if one.within],
        missing={str(index): one.missing for index, one in enumerate(taken) if one.missing},
    )


def taken_in(finding: MeasurementFinding) -> Iterator[Taken]:
    for index, (value, within) in enumerate(zip_longest(finding.values, finding.passes)):
        yield Taken(Pass(*within) if within else None, math.nan if value is None else value, finding.missing.get(index))
