"""Conversion of a column of dates and times of day to seconds from the earliest.

Arrow splits the cells into fields, and `datetime` parses each distinct date and time zone once. General-purpose
date parsers are slower by far on millions of rows, and silently guess the order of day and month.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from twinrig.config.units import DAY_S
from twinrig.formats.csv_reader import CellError, refuse_any
from twinrig.logs.log import Values

DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}"
TIMESTAMP = (
    rf"^(?:(?P<date>{DATE})(?:T|_|,? +))?(?:(?P<hours>\d{{1,4}}):)?(?P<minutes>\d\d?):(?P<seconds>\d\d?)"
    r"(?:[.,:](?P<fraction>\d+))? ?(?P<am_pm>[AaPp][Mm])? ?(?P<zone>Z|UTC|[-+](?:[01]\d|2[0-3])(?::?[0-5]\d)?)?$"
)
# With points, the day always comes before the month. With slashes or hyphens, either order is in use.
_DATE_FORMATS = ("%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%d/%m/%Y", "%d/%m/%y", "%m/%d/%Y", "%m/%d/%y")


@dataclass(frozen=True)
class Timestamps:
    time_s: Values
    started: str | None  # ISO 8601
    notes: list[str]


def parse_timestamps(cells: pa.Array) -> Timestamps:
    """Parse a column of times of day, with or without dates. Raises CellError."""
    fields = pc.extract_regex(cells, TIMESTAMP)
    not_a_time = "where a time like 14:03:07.250 or 2025-06-30T14:03:07.250 is needed. Correct that row."
    refuse_any(fields.is_null().to_numpy(zero_copy_only=False), not_a_time)
    hours, minutes, seconds = (
        _convert(fields.field(name), lambda text: int(text or 0)) for name in ("hours", "minutes", "seconds")
    )
    refuse_any((minutes > 59) | (seconds > 60), not_a_time)
    has_date, has_hours = (_convert(fields.field(name), bool) > 0 for name in ("date", "hours"))
    refuse_any(has_date != has_date[0], "which is not in the format of the first row. Correct that row.")
    refuse_any(has_date & ~has_hours, "which has no seconds. Save the times with seconds and their fractions.")
    am_pm = _convert(fields.field("am_pm"), lambda text: ("", "am", "pm").index(text.lower()))
    hours = np.where(am_pm > 0, hours % 12 + 12 * (am_pm == 2), hours)
    whole_s = (hours * 60 + minutes) * 60 + seconds
    started, notes = None, []
    if has_date[0]:
        days, is_certain = _parse_dates(fields.field("date"))
        offsets_s = _convert(fields.field("zone"), _utc_offset_s)
        if is_certain:
            zone = timezone(timedelta(seconds=int(offsets_s[0]))) if fields.field("zone")[0].as_py() else None
            midnight = datetime.fromordinal(int(days[0])).replace(tzinfo=zone)
            started = (midnight + timedelta(seconds=int(whole_s[0]))).isoformat()
        else:
            notes.append(f"{fields.field('date')[0]} could have its day or its month first, so the log has no date.")
        whole_s += days * DAY_S - offsets_s
    else:  # the clock wraps at midnight, or at the full hour if a spreadsheet shows only minutes and seconds
        wrap_s = DAY_S if has_hours.any() else 3600
        whole_s += wrap_s * np.cumsum(np.diff(whole_s, prepend=whole_s[0]) < -0.9 * wrap_s)
    nanoseconds = pc.utf8_slice_codeunits(pc.utf8_rpad(fields.field("fraction"), 9, "0"), 0, 9)
    time_ns = (whole_s - whole_s.min()) * 10**9 + pc.cast(nanoseconds, pa.int64()).to_numpy()
    return Timestamps((time_ns - time_ns.min()) / 1e9, started, notes)


def _convert(cells: pa.Array, convert: Callable[[str], int]) -> NDArray[np.int64]:
    """Convert a column of text, calling `convert` once for each distinct value."""
    encoded = cells.dictionary_encode()
    converted = np.array([convert(text) for text in encoded.dictionary.to_pylist()], np.int64)
    return np.asarray(converted[encoded.indices.to_numpy()])


def _utc_offset_s(zone: str) -> int:
    offset = datetime.fromisoformat(f"2000-01-01T00:00{zone.replace('UTC', 'Z')}").utcoffset()
    return int(offset.total_seconds()) if offset else 0


def _parse_dates(cells: pa.Array) -> tuple[NDArray[np.int64], bool]:
    """Return each row's day number, and whether the order of day and month is certain. Raises CellError."""
    readings = []
    for date_format in _DATE_FORMATS:
        with contextlib.suppress(ValueError):
            readings.append(_convert(cells, partial(_day_number, date_format)))
    if not readings:
        raise CellError(0, "and the dates in that column are not all valid in one format. Write them like 2025-06-30.")
    # A log that passes midnight spans a day, not a month.
    shortest_span = min(map(np.ptp, readings))
    best, *others = (days for days in readings if np.ptp(days) == shortest_span)
    if any(not np.array_equal(days - days[0], best - best[0]) for days in others):
        raise CellError(0, "which could have its day or its month first. Write dates like 2025-06-30.")
    return best, all(np.array_equal(days, best) for days in others)


def _day_number(date_format: str, text: str) -> int:
    return datetime.strptime(text.replace("-", "/"), date_format).toordinal()
