"""Dates and times of day in a column of text, as seconds from the first."""

import contextlib
import re
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from twinrig.files.cells import BadCell, refuse_any
from twinrig.files.units import DAY_S
from twinrig.logs.log import Values

DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}"
STAMP = (
    rf"^(?:(?P<date>{DATE})(?:T|_|,? +))?(?:(?P<hours>\d{{1,4}}):)?(?P<minutes>\d\d?):(?P<seconds>\d\d?)"
    r"(?:[.,:](?P<fraction>\d+))? ?(?P<half>[AaPp][Mm])? ?(?P<zone>Z|UTC|[-+]\d\d(?::?\d\d)?)?$"
)
_FIELDS = ("hours", "minutes", "seconds")


@dataclass(frozen=True)
class Stamps:
    time_s: Values
    started: str | None
    notes: list[str]


def read_stamps(cells: Any) -> Stamps:
    """Raises BadCell."""
    parts = pc.extract_regex(cells, STAMP)
    unlike = "where a time like 14:03:07.250 or 2025-06-30T14:03:07.250 is needed. Correct that row."
    refuse_any(parts.is_null().to_numpy(zero_copy_only=False), unlike)
    hours, minutes, seconds = (_each(parts, name, lambda text: int(text or 0)) for name in _FIELDS)
    refuse_any((minutes > 59) | (seconds > 60), unlike)
    has_date, has_hours = (_each(parts, name, bool) > 0 for name in ("date", "hours"))
    refuse_any(has_date != has_date[0], "which is not written like the first row's. Correct that row.")
    refuse_any(has_date & ~has_hours, "which has no seconds. Save the times with seconds and their fractions.")
    half = _each(parts, "half", lambda text: ("", "am", "pm").index(text.lower()))
    hours = np.where(half > 0, hours % 12 + 12 * (half == 2), hours)
    zones_s = _each(parts, "zone", _offset_s)
    whole_s = (hours * 60 + minutes) * 60 + seconds
    started, notes = None, []
    if has_date[0]:
        days, is_sure = _days(parts)
        if is_sure:
            zone = timezone(timedelta(seconds=int(zones_s[0]))) if parts.field("zone")[0].as_py() else None
            midnight = datetime.fromordinal(int(days[0])).replace(tzinfo=zone)
            started = (midnight + timedelta(seconds=int(whole_s[0]))).isoformat()
        else:
            notes.append(f"{parts.field('date')[0]} could have its day or its month first, so the log has no date.")
        whole_s += days * DAY_S - zones_s
    else:  # midnight; or the full hour, where a spreadsheet shows only minutes and seconds
        lap_s = DAY_S if has_hours.any() else 3600
        whole_s += lap_s * np.cumsum(np.diff(whole_s, prepend=whole_s[0]) < -0.9 * lap_s)
    digits = pc.utf8_slice_codeunits(pc.utf8_rpad(parts.field("fraction"), 9, "0"), 0, 9)
    time_ns = (whole_s - whole_s.min()) * 10**9 + pc.cast(digits, pa.int64()).to_numpy()
    return Stamps((time_ns - time_ns.min()) / 1e9, started, notes)


def _each(parts: Any, name: str, convert: Any) -> NDArray[np.int64]:
    """Each different text is converted once."""
    encoded = parts.field(name).dictionary_encode()
    converted = np.array([convert(text) for text in encoded.dictionary.to_pylist()], np.int64)
    return np.asarray(converted[encoded.indices.to_numpy()])


def _offset_s(zone: str) -> int:
    digits = re.sub(r"\D", "", zone).ljust(4, "0")
    return (-60 if zone.startswith("-") else 60) * (int(digits[:2]) % 24 * 60 + int(digits[2:]))


def _days(parts: Any) -> tuple[NDArray[np.int64], bool]:
    """Each row's day, and whether the order of day and month is certain."""
    readings = []
    for day_first in (True, False):
        with contextlib.suppress(ValueError):
            readings.append(_each(parts, "date", lambda text, order=day_first: _ordinal(text, order)))
    if not readings:
        raise BadCell(0, "and not every date in that column is a real one. Write dates like 2025-06-30.")
    readings.sort(key=np.ptp)  # a log that passes midnight has gone on for a day, not for a month
    best, other = readings[0], readings[-1]
    return best, bool(np.array_equal(best, other) or np.ptp(best) < np.ptp(other))


def _ordinal(text: str, day_first: bool) -> int:
    first, second, third = map(int, re.split(r"\D", text))
    if first > 31:
        return date(first, second, third).toordinal()
    day, month = (first, second) if day_first or "." in text else (second, first)
    return date(third + 2000 if third < 100 else third, month, day).toordinal()
