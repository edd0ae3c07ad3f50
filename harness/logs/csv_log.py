"""Reading of a log from a CSV file: finding its time column, and putting its rows in order."""

import re
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from twinrig.config.units import parse_unit
from twinrig.formats.csv_reader import CsvTable, matches, refuse_any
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
    spread_evenly,
)
from twinrig.logs.timestamps import DATE, TIMESTAMP, Timestamps, parse_timestamps
from twinrig.util.errors import ConfigError

_MAX_STEPS_BACK = 10  # a logger's threads may reorder rows slightly; more than this means a clock reset
_SAMPLE_ROWS = 2000


def read_csv_log(path: Path, text: str, time_column: str | None, time_unit: str | None) -> Log:
    """Parse the text of a CSV log. Raises ConfigError."""
    table = CsvTable(path, text)
    column = _named_time_column(table, time_column) if time_column else _find_time_column(table)
    if len(table.lines) < 2:
        raise ConfigError("has one row of data, and a log needs two or more.")
    stamps = _read_times(table, column, time_unit)
    notes = [*table.notes, *stamps.notes]
    timeline = _build_timeline(table, column, stamps.time_s, notes)
    notes += describe_gaps(timeline.time_s) + describe_unevenness(timeline.time_s)
    source, started = _provenance(table)
    kept = [n for n, heading in enumerate(table.headings) if not (source and heading.text in ("source", "started"))]
    is_clock_time = bool(re.match(TIMESTAMP, _first_cell(table, column)))

    def read(index: int) -> Values:
        if kept[index] == column and is_clock_time:
            return timeline.time_s.copy()
        return timeline.align(table.numbers(kept[index]))

    headings = [table.headings[index] for index in kept]
    return Log(
        path, timeline.time_s, started or stamps.started, source or IMPORTED, notes, headings, read, kept.index(column)
    )


def _first_cell(table: CsvTable, column: int) -> str:
    return str(table.cells(column, [0])[0].as_py())


def _named_time_column(table: CsvTable, name: str) -> int:
    try:
        return find_column(table.headings, name, table.path)
    except ConfigError as error:
        raise ConfigError(f"--time-column {error}") from None


def _find_time_column(table: CsvTable) -> int:
    """Identify the time column by its name, its unit or its content. Raises ConfigError if there is no clear one."""
    if table.headings[0].text == CLEAN_TIME:
        return 0
    columns = list(enumerate(table.headings))
    by_name = [n for n, heading in columns if heading.is_time and _first_cell(table, n)]
    by_content = [n for n, _ in columns if re.match(TIMESTAMP, _first_cell(table, n))]
    by_unit = [n for n, heading in columns if heading.has_time_unit and (n == 0 or "time" in heading.name.lower())]
    for found in (
        [n for n in by_name if n in by_unit],
        [n for n in by_name if n in by_content],
        by_name,
        by_unit,
        by_content,
    ):
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(table.headings[n].text for n in found)
            raise ConfigError(f"has several columns that could be the time: {names}. Name one with --time-column.")
    if not table.has_header:
        return 0
    names = ", ".join(heading.text for heading in table.headings[:12])
    raise ConfigError(f"has no column that looks like the time, among {names}. Name it with --time-column.")


def _read_times(table: CsvTable, column: int, time_unit: str | None) -> Timestamps:
    heading = table.headings[column]
    with table.locating(column):
        if re.match(TIMESTAMP, _first_cell(table, column)):
            cells = table.cells(column)
            dates = [n for n in range(len(table.headings)) if re.fullmatch(DATE, _first_cell(table, n))]
            if len(dates) == 1 and not re.match(DATE, _first_cell(table, column)):
                days = table.cells(dates[0]).cast("string")
                cells = pc.binary_join_element_wise(days, cells.cast("string"), " ")
            return parse_timestamps(cells)
        times = table.numbers(column)
        refuse_any(~np.isfinite(times), "where a time is needed. Correct that row.")
    header_unit = heading.unit if heading.unit and is_unit(heading.unit) else None
    unit = respell(time_unit) if time_unit else header_unit
    if unit is None:
        raise ConfigError(
            f"does not give the unit of its time column, {heading.name}. "
            f"Give it with --time-unit, or write it in the header, as `{heading.name} [ms]`."
        )
    if not is_unit(unit) or parse_unit(unit)[1] != parse_unit("s")[1]:
        raise ConfigError(f"has its time column, {heading.name}, in {unit}. Give a unit of time: s, ms or us.")
    if header_unit and parse_unit(header_unit) != parse_unit(unit):
        raise ConfigError(f"has {heading.name} in {header_unit} by its header, not in {unit}. Leave out the time unit.")
    factor = parse_unit(unit)[0]
    # Divided, so that 140 ms is the same float as 0.14 s.
    return Timestamps(*from_unix(times / round(1 / factor) if factor < 1 else times * factor), [])


def _build_timeline(table: CsvTable, column: int, stamps_s: Values, notes: list[str]) -> Timeline:
    """Sort, merge or spread the rows so that time increases strictly, and add a note for each repair."""
    steps_s = np.diff(stamps_s)
    if not steps_s.any():
        raise ConfigError(f"has the same {table.headings[column].name} in every row. Name another time column.")
    if (steps_s <= 0).all():
        notes.append("The newest row comes first, so the rows are reversed.")
    elif (steps_s < 0).any():
        behind_s = np.maximum.accumulate(stamps_s) - stamps_s
        is_reset = behind_s > _MAX_STEPS_BACK * np.median(np.diff(np.unique(stamps_s)))
        if not is_reset.any():  # in a short log, a reset shows as a return to the first time
            is_reset = (behind_s > 0) & (stamps_s <= stamps_s[0]) & (np.arange(len(stamps_s)) > 1)
        if is_reset.any():
            raise ConfigError(
                f"has a time at {table.place(int(is_reset.argmax()))} that is {behind_s[is_reset][0]:.6g} s earlier "
                "than one before it. If the clock was reset, split the file there; otherwise sort the rows."
            )
        first = table.lines[(steps_s < 0).argmax() + 1]
        notes.append(f"Rows that were a little out of order are sorted: {(steps_s < 0).sum()}, from line {first} on.")
    timeline = Timeline.from_stamps(stamps_s)
    repeats = len(stamps_s) - len(timeline.time_s)
    if repeats > len(stamps_s) / 10 and _are_different_samples(table, timeline):
        order = np.argsort(timeline.indices, kind="stable")
        if (steps_s <= 0).all():
            order = np.arange(len(stamps_s))[::-1]
        notes.append("The clock is coarser than the sampling, so rows that share a time stamp are spread evenly.")
        return Timeline(spread_evenly(stamps_s[order]), np.argsort(order))
    if repeats:
        notes.append(f"Rows that repeat a time stamp are merged, and the last value is kept: {repeats} of them.")
    return timeline


def _are_different_samples(table: CsvTable, timeline: Timeline) -> bool:
    """Whether rows that share a time stamp are separate samples, and not duplicates or parts of one sample.

    Raises ConfigError if they belong to different nodes or signals.
    """
    order = np.argsort(timeline.indices, kind="stable")[:_SAMPLE_ROWS]
    is_repeat = np.diff(timeline.indices[order]) == 0
    counts = np.bincount(timeline.indices[order])[:-1]
    differs = np.zeros(len(is_repeat), bool)
    for column, heading in enumerate(table.headings):
        cells = table.cells(column, order)
        codes, is_filled = cells.dictionary_encode().indices.to_numpy(), matches(cells, ".")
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


def _provenance(table: CsvTable) -> tuple[str | None, str | None]:
    """Return the source and start time that a file written by twinrig states in its last columns."""
    texts = [heading.text for heading in table.headings]
    sources = set(table.cells(texts.index("source")).unique().to_pylist()) if "source" in texts else set()
    if not sources & set(OWN_SOURCES):
        return None, None
    started = _first_cell(table, texts.index("started")) if "started" in texts else ""
    return source_of(sources), started if re.match(r"\d{4}-\d\d-\d\d", started) else None
