"""Minima and maxima over sliding time windows. Rows may be unevenly spaced, and the cost is linear in their number."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from twinrig.loop.evaluator import TIE_MARGIN
from twinrig.record.reader import RunFolder

Values = NDArray[np.float64]
Rows = NDArray[np.intp]

EPSILON_S = 1e-9


def reported(margin: float) -> float:
    """Return a margin as it is stored, with an exact tie as 0."""
    return 0.0 if abs(margin) == TIE_MARGIN else float(margin)


def rising_edges(margins: Values) -> NDArray[np.bool_]:
    """Flag the rows in which a condition turns true. Being true in the first row counts."""
    is_true = margins > 0
    was_true: NDArray[np.bool_] = np.append(False, is_true[:-1])
    return is_true & ~was_true


def _min_ahead(values: Values, span: int, beyond: float) -> Values:
    """Return the minimum of values[i : i + span + 1] for each i, from running minima within blocks of that length."""
    size = min(span, len(values)) + 1
    padded = np.pad(values, (0, size + -len(values) % size), constant_values=beyond).reshape(-1, size)
    heads = np.minimum.accumulate(padded, axis=1).ravel()
    tails = np.minimum.accumulate(padded[:, ::-1], axis=1)[:, ::-1].ravel()
    return np.minimum(tails[: len(values)], heads[size - 1 : size - 1 + len(values)])


def max_before(values: Values, span: int) -> Values:
    """Return the greatest of values[i - span : i + 1] for each i. What precedes the first counts as infinite."""
    return -_min_ahead(-values[::-1], span, -math.inf)[::-1]


def window_means(values: NDArray[np.float64 | np.bool_], size: int) -> Values:
    """Return the mean of each `size` values in a row. NaN counts as 0."""
    sums = np.cumsum(np.append(0.0, np.nan_to_num(values)))
    means: Values = (sums[size:] - sums[:-size]) / size
    return means


@dataclass(frozen=True)
class Timeline:
    """The times of the running rows. A missed tick has no row."""

    times: Values
    period_s: float
    ran_to_its_end: bool

    @classmethod
    def of(cls, record: RunFolder) -> "Timeline":
        return cls(record.running["time"], record.plan.period_s, record.ran_to_its_end)

    def rows(self, between_s: tuple[float, float] | None) -> Rows:
        start_s, end_s = between_s or (0.0, math.inf)
        return np.arange(np.searchsorted(self.times, start_s - EPSILON_S), self.row_at(end_s) + 1)

    def row_at(self, time_s: float) -> int:
        """Return the last row at or before that time, or -1."""
        return int(np.searchsorted(self.times, time_s + EPSILON_S)) - 1

    def covers(self, between_s: tuple[float, float] | None) -> bool:
        """Whether the record reaches the window's end. The last tick of a complete run lasts for a period."""
        if between_s is None or not len(self.times):
            return self.ran_to_its_end
        return bool(between_s[1] <= self.times[-1] + self.ran_to_its_end * self.period_s + EPSILON_S)

    def ticks(self) -> Rows:
        """Return each row's tick number, counted from the first row."""
        ticks: Rows = np.rint((self.times - self.times[0]) / self.period_s).astype(np.intp)
        return ticks

    def min_over(self, values: Values, duration_s: float, beyond: float) -> Values:
        """Return the minimum over at least `duration_s` from each row. `beyond` is the value after the run's end."""
        ticks = self.ticks()
        filled = np.repeat(values, np.diff(ticks, prepend=-1))  # a missed tick takes the row after it
        return _min_ahead(filled, math.ceil((duration_s - EPSILON_S) / self.period_s), beyond)[ticks]

    def max_within(self, values: Values, duration_s: float, beyond: float) -> Values:
        """Return the maximum over at most `duration_s` from each row."""
        ticks = self.ticks()
        filled = np.full(ticks[-1] + 1, -np.inf)
        filled[ticks] = values
        return -_min_ahead(-filled, math.floor((duration_s + EPSILON_S) / self.period_s), -beyond)[ticks]
