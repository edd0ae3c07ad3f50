"""A recording made elsewhere, whatever its format was.

A log as the plainest of CSV files, which `read_log` reads back equal.

Makes a log's times increase strictly, and says what was odd about them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from twinrig.config.units import show
from twinrig.formats.csv_writer import heading_of, provenance_columns, write_sheet
from twinrig.formats.headings import Heading, find_column
from twinrig.util.atomic import drafting

CLEAN_TIME = "time [s]"  # the first heading of the CSV files that twinrig writes
IMPORTED = "imported"
OWN_SOURCES = ("simulated", "emulated", IMPORTED, "hardware")  # from the weakest
Values = NDArray[np.float64]


_UNIX_TIMES_S = (6e8, 4.2e9)  # 1989 to 2103; no machine has been up for that long
_GAP_STEPS = 4.5
_UNEVEN_SHARE = 0.1


def source_of(words: Iterable[str]) -> str:
    """The weakest that a log says of itself. Nothing signs that, so it is `imported` at best."""
    return min([IMPORTED, *(word for word in words if word in OWN_SOURCES)], key=OWN_SOURCES.index)


@dataclass(frozen=True)
class Decoding:
    """How the frames of a CAN log become signals: by a DBC file, or by the drivers of a rig."""

    dbc: Path | None = None
    rig: str | Path | None = None
    axis: str | None = None  # without it, every axis on a CAN link


@dataclass(frozen=True)
class Samples:
    """One signal of a CAN log."""

    heading: Heading
    rows: NDArray[np.intp]  # the frames that it was decoded from
    values: Values


@dataclass(frozen=True, eq=False)
class Log:
    path: Path
    time_s: Values  # strictly increasing
    started: str | None  # ISO 8601
    source: str
    notes: list[str]
    headings: Sequence[Heading]
    read: Callable[[int], Values] = field(repr=False)  # a column, by its place among the headings
    time_column: int | None = None  # the one that `time_s` came from

    @property
    def names(self) -> list[str]:
        """Of the columns other than the time. Those that share a name keep their units."""
        plain = [heading.name for heading in self.headings]
        return [
            heading.name if plain.count(heading.name) == 1 else heading.text
            for index, heading in enumerate(self.headings)
            if index != self.time_column
        ]

    def column(self, name: str) -> tuple[Values, str | None]:
        """The values as written, with NaN where a row has no sample, and the file's unit. Raises Problem."""
        index = find_column(self.headings, name, self.path)
        return self.read(index), self.headings[index].unit


def write_clean(log: Log, columns: list[tuple[str, Values, str | None]], target: Path) -> None:
    """`columns` are names, values and units."""
    cells = [(CLEAN_TIME, pa.array(log.time_s))]
    cells += [(heading_of(name, unit), pa.array(values)) for name, values, unit in columns]
    with drafting(target) as draft:
        write_sheet(draft, [*cells, *provenance_columns(len(log.time_s), log.source, log.started)])


@dataclass(frozen=True)
class Timeline:
    time_s: Values
    slots: NDArray[np.intp]  # for each row or frame, its place in `time_s`

    @classmethod
    def merging(cls, stamps_s: Values) -> "Timeline":
        """Rows with the same stamp become one."""
        return cls(*np.unique(stamps_s, return_inverse=True))

    def place(self, values: Values, rows: NDArray[np.intp] | None = None) -> Values:
        """Of several samples at one time, the last holds. `rows` are those that `values` are from, if not all."""
        slots = self.slots if rows is None else self.slots[rows]
        sampled = np.flatnonzero(~np.isnan(values))
        last = np.full(len(self.time_s), -1)
        np.maximum.at(last, slots[sampled], sampled)
        return np.asarray(np.append(values, np.nan)[last])


def spread(stamps_s: Values) -> Values:
    """For a clock that is coarser than the sampling: the rows of each stamp share the time until the next."""
    ticks_s, firsts, counts = np.unique(stamps_s, return_index=True, return_counts=True)
    resolution_s = np.diff(ticks_s).min()
    usual = np.median(counts[1:-1] if len(counts) > 2 else counts.max())
    shares, skipped = counts.astype(float), np.zeros(len(counts))
    shares[[0, -1]] = np.maximum(counts[[0, -1]], usual)  # the log began and ended in the middle of a tick
    skipped[0] = shares[0] - counts[0]
    within = np.arange(len(stamps_s)) - np.repeat(firsts - skipped, counts)
    spread_s: Values = stamps_s + within * resolution_s / np.repeat(shares, counts)
    return spread_s


def from_unix(stamps_s: Values) -> tuple[Values, str | None]:
    """Unix times are counted from the first, whose date is returned. Others stay."""
    first_s = float(stamps_s.min())
    if not _UNIX_TIMES_S[0] < first_s < _UNIX_TIMES_S[1]:
        return stamps_s, None
    # A float holds such a time to a quarter of a microsecond.
    return np.round(stamps_s - first_s, 6), datetime.fromtimestamp(first_s, UTC).isoformat(timespec="seconds")


def describe_gaps(time_s: Values) -> list[str]:
    steps_s = np.diff(time_s)
    if not (count := np.count_nonzero(_are_gaps(steps_s))):
        return []
    words = "There is a gap" if count == 1 else f"There are {count} gaps, the longest"
    return [f"{words} of {show(steps_s.max(), 's')}, after {time_s[steps_s.argmax()]:.6g} s."]


def describe_unevenness(time_s: Values) -> list[str]:
    steps_s = np.diff(time_s)
    others_s, usual_s = steps_s[~_are_gaps(steps_s)], float(np.median(steps_s))
    if np.abs(others_s - usual_s).max() <= _UNEVEN_SHARE * usual_s:
        return []
    span = f"from {show(others_s.min(), 's')} to {show(others_s.max(), 's')}"
    return [f"The time steps are uneven: {span}, with a median of {show(usual_s, 's')}."]


def _are_gaps(steps_s: Values) -> NDArray[np.bool_]:
    """Frames come in bursts, so the pause between two bursts must count as a usual step."""
    return np.asarray(steps_s > _GAP_STEPS * np.quantile(steps_s, 0.97, method="lower"))
