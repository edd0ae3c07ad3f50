"""An imported log, independent of its file format, and its time base."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from twinrig.config.units import show
from twinrig.formats.csv_writer import heading_of, provenance_columns, write_csv_table
from twinrig.formats.headings import Heading, find_column
from twinrig.util.atomic import replacing_output

CLEAN_TIME = "time [s]"  # the first heading of the CSV files that twinrig writes
IMPORTED = "imported"
OWN_SOURCES = ("simulated", "emulated", IMPORTED, "hardware")  # from the weakest evidence to the strongest
Values = NDArray[np.float64]

_UNIX_TIMES_S = (6e8, 4.2e9)  # 1989 to 2103; no computer's uptime is that long
_GAP_STEPS = 4.5  # a pause of this many usual steps is a gap
_UNEVEN_FRACTION = 0.1  # of the median step


def source_of(claims: Iterable[str]) -> str:
    """Return the weakest source that a log claims. A log is not signed, so the result is `imported` at best."""
    return min([IMPORTED, *(claim for claim in claims if claim in OWN_SOURCES)], key=OWN_SOURCES.index)


@dataclass(frozen=True)
class Decoding:
    """The means of decoding a CAN log into signals: a DBC file, or the drivers of a rig."""

    dbc: Path | None = None
    rig: str | Path | None = None
    axis: str | None = None  # by default, every axis on a CAN link


@dataclass(frozen=True)
class Samples:
    """One signal of a CAN log."""

    heading: Heading
    rows: NDArray[np.intp]  # the frames that it was decoded from
    values: Values


@dataclass(frozen=True, eq=False)
class Log:
    """A table of signals over time. Columns are converted to numbers when they are requested."""

    path: Path
    time_s: Values  # strictly increasing
    started: str | None  # ISO 8601
    source: str
    notes: list[str]
    headings: Sequence[Heading]
    read: Callable[[int], Values] = field(repr=False)  # returns the column at an index of `headings`
    time_column: int | None = None  # the index of the column that `time_s` came from

    @property
    def names(self) -> list[str]:
        """The names of the columns other than the time. Columns that share a name are listed with their units."""
        plain = [heading.name for heading in self.headings]
        return [
            heading.name if plain.count(heading.name) == 1 else heading.text
            for index, heading in enumerate(self.headings)
            if index != self.time_column
        ]

    def column(self, name: str) -> tuple[Values, str | None]:
        """Return a column's values as written, with NaN where there is no sample, and its unit. Raises ConfigError."""
        index = find_column(self.headings, name, self.path)
        return self.read(index), self.headings[index].unit


def write_clean(log: Log, columns: list[tuple[str, Values, str | None]], target: Path) -> None:
    """Write columns (name, values, unit) as a plain CSV file that `read_log` reads back unchanged."""
    cells = [(CLEAN_TIME, pa.array(log.time_s))]
    cells += [(heading_of(name, unit), pa.array(values)) for name, values, unit in columns]
    with replacing_output(target) as draft:
        write_csv_table(draft, [*cells, *provenance_columns(len(log.time_s), log.source, log.started)])


@dataclass(frozen=True)
class Timeline:
    """A strictly increasing time base, and the mapping of a file's rows or frames onto it."""

    time_s: Values
    indices: NDArray[np.intp]  # for each row or frame, its index in `time_s`

    @classmethod
    def from_stamps(cls, stamps_s: Values) -> "Timeline":
        """Return the timeline in which rows with the same time stamp are merged."""
        return cls(*np.unique(stamps_s, return_inverse=True))

    def align(self, values: Values, rows: NDArray[np.intp] | None = None) -> Values:
        """Map values onto `time_s`, keeping the last at each time. `rows` are their source rows, if not all."""
        indices = self.indices if rows is None else self.indices[rows]
        sampled = np.flatnonzero(~np.isnan(values))
        last = np.full(len(self.time_s), -1)
        np.maximum.at(last, indices[sampled], sampled)
        return np.asarray(np.append(values, np.nan)[last])


def spread_evenly(stamps_s: Values) -> Values:
    """Spread rows that share a time stamp evenly up to the next, for a clock that is coarser than the sampling."""
    distinct_s, firsts, counts = np.unique(stamps_s, return_index=True, return_counts=True)
    resolution_s = np.diff(distinct_s).min()
    usual = np.median(counts[1:-1] if len(counts) > 2 else counts.max())
    divisions, skipped = counts.astype(float), np.zeros(len(counts))
    divisions[[0, -1]] = np.maximum(counts[[0, -1]], usual)  # the log began and ended between two clock steps
    skipped[0] = divisions[0] - counts[0]
    within = np.arange(len(stamps_s)) - np.repeat(firsts - skipped, counts)
    spread_s: Values = stamps_s + within * resolution_s / np.repeat(divisions, counts)
    return spread_s


def from_unix(stamps_s: Values) -> tuple[Values, str | None]:
    """Make Unix times relative to the earliest, and return its date. Other times are returned unchanged."""
    first_s = float(stamps_s.min())
    if not _UNIX_TIMES_S[0] < first_s < _UNIX_TIMES_S[1]:
        return stamps_s, None
    # A float holds such a time to a quarter of a microsecond.
    return np.round(stamps_s - first_s, 6), datetime.fromtimestamp(first_s, UTC).isoformat(timespec="seconds")


def describe_gaps(time_s: Values) -> list[str]:
    """Return a note on the gaps in a time base, if it has any."""
    steps_s = np.diff(time_s)
    if not (count := np.count_nonzero(_are_gaps(steps_s))):
        return []
    subject = "There is a gap" if count == 1 else f"There are {count} gaps, the longest"
    return [f"{subject} of {show(steps_s.max(), 's')}, after {time_s[steps_s.argmax()]:.6g} s."]


def describe_unevenness(time_s: Values) -> list[str]:
    """Return a note if the time steps, apart from gaps, are uneven."""
    steps_s = np.diff(time_s)
    others_s, usual_s = steps_s[~_are_gaps(steps_s)], float(np.median(steps_s))
    if np.abs(others_s - usual_s).max() <= _UNEVEN_FRACTION * usual_s:
        return []
    span = f"from {show(others_s.min(), 's')} to {show(others_s.max(), 's')}"
    return [f"The time steps are uneven: {span}, with a median of {show(usual_s, 's')}."]


def _are_gaps(steps_s: Values) -> NDArray[np.bool_]:
    """Mark the gaps. A high quantile is the usual step, so that pauses between bursts of frames are not gaps."""
    return np.asarray(steps_s > _GAP_STEPS * np.quantile(steps_s, 0.97, method="lower"))
