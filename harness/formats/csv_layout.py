"""Detection of a CSV file's separator, header and first data row, from the first lines of the file."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from clevercsv import Detector

from twinrig.formats.headings import Heading, read_heading, unit_in
from twinrig.util.errors import ConfigError

MAX_COLUMNS = 20_000  # a spreadsheet may save all its 16,384; far more take minutes, and mean a transposed table
BLANKS = " "  # as a separator, it stands for any run of spaces and tabs
COMMENT = r"#(?:[^A-Z]|[A-Z][a-z]|$)|//|%"  # but #N/A and #DIV/0! are cells
# A loose match of a number, a date or a time of day. The cell is checked strictly when its column is read.
NUMERIC = (
    r"(?:[-+]?[.,]?\d(?:[\d.,:/'TZ+-]*\d)?\.?(?:[eE][-+]?\d+)?(?: \d[\d:.,]*)*(?: ?[AaPp][Mm]| ?UTC|Z| ?[-+][\d:]+)?)"
)
_NUMERIC = re.compile(NUMERIC)
_SEPARATORS = ["\t", ";", "|", ",", BLANKS]
_DIALECT_LINES, _DIALECT_CHARACTERS = 50, 500  # the lines, and how much of each, from which the separator is detected
_BLANK_INSIDE_CELL = re.compile(
    r"""
    \d+[-./ ]\w+[-./ ]\d+[ ](?=\d+:)        # a date before a time of day
    | (?<=[,;|\t])[ ] | [ ](?=[,;|\t])      # padding around another separator
    | (?<=[^\W\d])[ ] | [ ](?=[^\W\d])      # next to a word
    | (?<=,\d)[ ](?=\d{3}(?![\d,]))         # between thousands, as in 0,1 250.5
    """,
    re.VERBOSE,
)
_DECIMAL_COMMA = re.compile(r"(?<![^\t;| ])([-+]?[\d:]+),(?=\d+(?:[eE][-+]?\d+)?(?![^\t;| ]))")  # in a whole cell
_MAX_SETTINGS_ROWS = 30  # between a row of settings that looks like data and the real header
_TIME_UNITS = ("s", "ms", "us", "µs", "ns", "min", "h")
_Row = tuple[int, list[str]]  # the line, counted from 0, and its cells


@dataclass(frozen=True)
class Layout:
    separator: str
    headings: list[Heading]
    header: list[list[str]]  # the cells of its one or two rows; empty if there is no header
    first_line: int  # of the data, counted from 0
    key_column: int  # the leftmost column that is mostly numeric; final rows without a number in it are a footer


def find_layout(lines: list[str], path: Path) -> Layout | None:
    """Return the layout, skipping title rows and comments, or None if no row has two numbers. Raises ConfigError."""
    declared = re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)
    numbered = [(n, line) for n, line in enumerate(lines) if line.strip() and not (declared and n == 0)]
    content = [(number, line) for number, line in numbered if not re.match(COMMENT, line.lstrip())]
    separator = declared[1] if declared else _detect_separator([line for _, line in content])
    for number, line in content:
        check_width(len(line.split(None if separator == BLANKS else separator, MAX_COLUMNS)), f"{path}:{number + 1}")
    rows = [(number, cells) for number, line in content if any(cells := _split(line, separator))]
    counts = Counter(column for _, cells in rows[-200:] for column in _numeric_columns(cells))
    if not counts:
        return None
    key_column = min(column for column, count in counts.items() if 2 * count >= max(counts.values()))
    first = _first_data_row(rows, key_column)
    if first is None:
        return None
    width = Counter(_width(cells) for _, cells in rows[first:]).most_common(1)[0][0]
    above = [cells for _, cells in rows[:first]]
    if not above or _width(above[-1]) < 2:  # numpy writes the header as a comment
        comments = [line.lstrip("#%/ ") for number, line in numbered if number < rows[first][0]][-1:]
        above += [cells for line in comments if _width(cells := _split(line, separator)) == width]
    header = _header_rows([cells for cells in above if _width(cells) >= 2][-3:], width, separator)
    names = header[0][: max(_width(header[0]), min(width, len(header[0])))] if header else [""] * width
    units = (header[1] if len(header) > 1 else []) + [""] * len(names)
    headings = [read_heading(name or f"column {n + 1}", units[n]) for n, name in enumerate(names)]
    return Layout(separator, headings, header, rows[first][0], key_column)


def check_width(cells: int, place: str) -> None:
    """Raise ConfigError if a row has too many cells."""
    if cells > MAX_COLUMNS:
        raise ConfigError(f"has over {MAX_COLUMNS} cells at {place}. Give each signal a column, and each sample a row.")


def _detect_separator(lines: list[str]) -> str:
    """Detect the separator from the last lines that look like data, since titles and footers may use another."""
    with_digits = [line for line in lines if re.search(r"\d", line)]
    data = [line for line in with_digits if re.match(r'["\s]*[-+.]?\d', line)] or with_digits
    sample = "".join(f"{_mask_false_separators(line[:_DIALECT_CHARACTERS])}\n" for line in data[-_DIALECT_LINES:])
    dialect = Detector().detect(sample, delimiters=_SEPARATORS)
    return (dialect and dialect.delimiter) or ("," if "," in sample else BLANKS)


def _mask_false_separators(line: str) -> str:
    """Remove blanks and commas that are part of a cell. clevercsv favours whichever separator gives the most cells."""
    line = _BLANK_INSIDE_CELL.sub("", re.sub("[ \0]+", " ", line).strip(" "))
    return _DECIMAL_COMMA.sub(r"\1.", line) if re.search(r"[\t;| ]", line) else line


def _split(line: str, separator: str) -> list[str]:
    line = " ".join(line.split()) if separator == BLANKS else line
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return [line]


def _numeric_columns(cells: list[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if _NUMERIC.fullmatch(cell)]


def _width(cells: list[str]) -> int:
    """Return the number of cells, without empty ones at the end."""
    return max((column + 1 for column, cell in enumerate(cells) if cell), default=0)


def _first_data_row(rows: list[_Row], key_column: int) -> int | None:
    numeric = [_numeric_columns(cells) for _, cells in rows]
    candidates = [index for index, columns in enumerate(numeric) if key_column in columns and len(columns) > 1]
    if not candidates:
        return None
    # A row of settings may look like data, but then the header follows it.
    headers = [n for n, (_, cells) in enumerate(rows[: candidates[-1]]) if _is_time_header(cells, key_column)]
    header = headers[0] if headers and headers[0] < candidates[0] + _MAX_SETTINGS_ROWS else -1
    first = next(index for index in candidates if index > header)
    while first and numeric[first - 1] and first - 1 not in headers:  # a data row with a bad cell is not a header
        first -= 1
    return first


def _is_time_header(cells: list[str], key_column: int) -> bool:
    """Whether a row is a header with the time in the key column, and not a setting such as `Time,14:03:07`."""
    return (
        _width(cells) > max(key_column, 1)
        and read_heading(cells[key_column]).is_time
        and not any(re.search(r"\d[:.,/-]\d", cells[column]) for column in _numeric_columns(cells))
    )


def _header_rows(above: list[list[str]], width: int, separator: str) -> list[list[str]]:
    """Of the rows above the data, return the row of names, followed by the row of units if there is one."""
    if not above or (separator == BLANKS and len(above[-1]) < width):
        return []
    if separator == BLANKS:  # `speed [rpm]` is one heading
        above = [re.split(r"\0(?![\[(])", "\0".join(cells)) if cells[0][0] not in "[(" else cells for cells in above]
        above = [[cell.replace("\0", " ") for cell in cells] for cells in above]
    *earlier, last = above
    units = [unit_in(cell) for cell in last if cell]
    # `t,V,A` are names, although each is also a unit. A row of units has a unit of time, or no name for the time.
    are_units = 2 * sum(unit is not None for unit in units) >= len(units) and (
        any(unit in _TIME_UNITS for unit in units) or not any(read_heading(cell).is_time for cell in last)
    )
    return [earlier[-1], last] if are_units and earlier and _width(earlier[-1]) >= _width(last) else [last]
