"""A log in a CSV file.

Dates and times of day in a column of text, as seconds from the first.
"""

import contextlib
import re
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from twinrig.config.units import DAY_S, parse_unit
from twinrig.formats.csv_reader import BadCell, Sheet, matching, refuse_any
from twinrig.formats.headings import find_column, is_unit, respell
from twinrig.logs.log import (
    CLEAN_TIME,
    IMPORTED,
    OWN_SOURCES,
    Log,
    Timeline,
    Values,
    describe_gaps,
    describe_unevenness,
    from_unix,
    source_of,
    spread,
)
from twinrig.util.errors import ConfigError

DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}"
STAMP = (
    rf"^(?:(?P<date>{DATE})(?:T|_|,? +))?(?:(?P<hours>\d{{1,4}}):)?(?P<minutes>\d\d?):(?P<seconds>\d\d?)"
    r"(?:[.,:](?P<fraction>\d+))? ?(?P<half>[AaPp][Mm])? ?(?P<zone>Z|UTC|[-+]\d\d(?::?\d\d)?)?$"
)
_FIELDS = ("hours", "minutes", "seconds")

_MAX_STEPS_BACK = 10  # more than a logger's threads could explain
_SAMPLE_ROWS = 2000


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


def read_csv_log(path: Path, time_column: str | None, time_unit: str | None) -> Log:
    """Raises Problem."""
    sheet = Sheet(path)
    column = _named_time(sheet, time_column) if time_column else _find_time(sheet)
    if len(sheet.lines) < 2:
        raise ConfigError("has one row of data, and a log needs two or more.")
    stamps = _read_times(sheet, column, time_unit)
    notes = [*sheet.notes, *stamps.notes]
    timeline = _put_in_order(sheet, column, stamps.time_s, notes)
    notes += describe_gaps(timeline.time_s) + describe_unevenness(timeline.time_s)
    source, started = _provenance(sheet)
    kept = [n for n, heading in enumerate(sheet.headings) if not (source and heading.text in ("source", "started"))]
    is_clock = bool(re.match(STAMP, _first_cell(sheet, column)))

    def read(index: int) -> Values:
        if kept[index] == column and is_clock:
            return timeline.time_s.copy()
        return timeline.place(sheet.numbers(kept[index]))

    headings = [sheet.headings[index] for index in kept]
    return Log(
        path, timeline.time_s, started or stamps.started, source or IMPORTED, notes, headings, read, kept.index(column)
    )


def _first_cell(sheet: Sheet, column: int) -> str:
    return str(sheet.cells(column, [0])[0].as_py())


def _named_time(sheet: Sheet, name: str) -> int:
    try:
        return find_column(sheet.headings, name, sheet.path)
    except ConfigError as problem:
        raise ConfigError(f"--time-column {problem}") from None


def _find_time(sheet: Sheet) -> int:
    if sheet.headings[0].text == CLEAN_TIME:
        return 0
    columns = list(enumerate(sheet.headings))
    named = [n for n, heading in columns if heading.is_time and _first_cell(sheet, n)]
    clocks = [n for n, _ in columns if re.match(STAMP, _first_cell(sheet, n))]
    in_seconds = [n for n, heading in columns if heading.is_in_seconds and (n == 0 or "time" in heading.name.lower())]
    for found in ([n for n in named if n in in_seconds], [n for n in named if n in clocks], named, in_seconds, clocks):
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(sheet.headings[n].text for n in found)
            raise ConfigError(f"has several columns that could be the time: {names}. Name one, as with --time-column.")
    if not sheet.has_header:
        return 0
    names = ", ".join(heading.text for heading in sheet.headings[:12])
    raise ConfigError(f"has no column that looks like the time, among {names}. Name it, as with --time-column.")


def _read_times(sheet: Sheet, column: int, time_unit: str | None) -> Stamps:
    heading = sheet.headings[column]
    with sheet.locating(column):
        if re.match(STAMP, _first_cell(sheet, column)):
            cells = sheet.cells(column)
            dates = [n for n in range(len(sheet.headings)) if re.fullmatch(DATE, _first_cell(sheet, n))]
            if len(dates) == 1 and not re.match(DATE, _first_cell(sheet, column)):
                days = sheet.cells(dates[0]).cast("string")
                cells = pc.binary_join_element_wise(days, cells.cast("string"), " ")
            return read_stamps(cells)
        written = sheet.numbers(column)
        refuse_any(~np.isfinite(written), "where a time is needed. Correct that row.")
    own = heading.unit if heading.unit and is_unit(heading.unit) else None
    unit = respell(time_unit) if time_unit else own
    if unit is None:
        raise ConfigError(
            f"does not give the unit of its time column, {heading.name}. "
            f"Give it, as with --time-unit, or write it in the header, as `{heading.name} [ms]`."
        )
    if not is_unit(unit) or parse_unit(unit)[1] != parse_unit("s")[1]:
        raise ConfigError(f"cannot have its time, {heading.name}, in {unit}. Give a time unit like s, ms or us.")
    if own and parse_unit(own) != parse_unit(unit):
        raise ConfigError(f"has {heading.name} in {own}, by its header, and not in {unit}. Leave out the time unit.")
    factor = parse_unit(unit)[0]
    # Divided, so that 140 ms is the same float as 0.14 s.
    return Stamps(*from_unix(written / round(1 / factor) if factor < 1 else written * factor), [])


def _put_in_order(sheet: Sheet, column: int, stamps_s: Values, notes: list[str]) -> Timeline:
    steps_s = np.diff(stamps_s)
    if not steps_s.any():
        raise ConfigError(f"has the same {sheet.headings[column].name} in every row. Name another time column.")
    if (steps_s <= 0).all():
        notes.append("The newest row comes first, so the rows are reversed.")
    elif (steps_s < 0).any():
        behind_s = np.maximum.accumulate(stamps_s) - stamps_s
        if (is_far := behind_s > _MAX_STEPS_BACK * np.median(np.diff(np.unique(stamps_s)))).any() or (
            is_far := (behind_s > 0) & (stamps_s <= stamps_s[0]) & (np.arange(len(stamps_s)) > 1)
        ).any():
            raise ConfigError(
                f"has a time at {sheet.place(int(is_far.argmax()))} that is {behind_s[is_far][0]:.6g} s earlier than "
                "one before it. If the clock was reset, split the file there; otherwise sort the rows."
            )
        first = sheet.lines[(steps_s < 0).argmax() + 1]
        notes.append(f"Rows that were a little out of order are sorted: {(steps_s < 0).sum()}, from line {first} on.")
    timeline = Timeline.merging(stamps_s)
    repeats = len(stamps_s) - len(timeline.time_s)
    if repeats > len(stamps_s) / 10 and _are_different_samples(sheet, timeline):
        order = np.argsort(timeline.slots, kind="stable")
        if (steps_s <= 0).all():
            order = np.arange(len(stamps_s))[::-1]
        notes.append("The clock is coarser than the sampling, so rows that share a time stamp are spread evenly.")
        return Timeline(spread(stamps_s[order]), np.argsort(order))
    if repeats:
        notes.append(f"Rows that repeat a time stamp are merged, and the last value holds: {repeats} of them.")
    return timeline


def _are_different_samples(sheet: Sheet, timeline: Timeline) -> bool:
    """As against copies, or rows that each bring other columns. Raises Problem if they are of several things."""
    order = np.argsort(timeline.slots, kind="stable")[:_SAMPLE_ROWS]
    is_repeat = np.diff(timeline.slots[order]) == 0
    counts = np.bincount(timeline.slots[order])[:-1]
    differs = np.zeros(len(is_repeat), bool)
    for column, heading in enumerate(sheet.headings):
        cells = sheet.cells(column, order)
        codes, is_filled = cells.dictionary_encode().indices.to_numpy(), matching(cells, ".")
        changes = is_repeat & (np.diff(codes) != 0) & is_filled[1:] & is_filled[:-1]
        differs |= changes
        if len(counts) >= 3 and changes.any() and not np.ptp(counts):
            groups = codes[: counts.sum()].reshape(len(counts), -1)
            if (groups == groups[0]).all() and len(set(groups[0])) == counts[0]:
                raise ConfigError(
                    f"has a row for each {heading.name} at each time. Give each signal a column of its own, "
                    f"or keep the rows of one {heading.name}."
                )
    return bool(differs.sum() > is_repeat.sum() / 10)


def _provenance(sheet: Sheet) -> tuple[str | None, str | None]:
    """The weakest source and the date that a file of our own gives in its last columns."""
    texts = [heading.text for heading in sheet.headings]
    said = set(sheet.cells(texts.index("source")).unique().to_pylist()) if "source" in texts else set()
    if not said & set(OWN_SOURCES):
        return None, None
    started = _first_cell(sheet, texts.index("started")) if "started" in texts else ""
    return source_of(said), started if re.match(r"\d{4}-\d\d-\d\d", started) else None
